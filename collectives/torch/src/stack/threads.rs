//! The stacks of threads that may be running meanwhile.

use std::time::Instant;

use super::frames::{Frame, Reader};
use super::libraries::Libraries;
use super::memory::{Checked, Memory, WORD};

// A thread's state begins with these.
const NEWER: usize = 0;
const OLDER: usize = WORD;

const MAX_THREADS: usize = 1024;
const MAX_DEPTH: usize = 256;
const READINGS: usize = 32;
const CUT: &str = "  ...\n";

fn chain(memory: &Checked, first: usize, link: usize) -> impl Iterator<Item = usize> {
    let next = move |&thread: &usize| memory.word(thread.checked_add(link)?).filter(|&it| it != 0);
    std::iter::successors(Some(first), next).take(MAX_THREADS)
}

pub(super) fn oldest(memory: &Checked, thread: usize) -> usize {
    chain(memory, thread, OLDER).last().unwrap_or(thread)
}

/// The main thread's stack, and then those of the others that are in the user's code.
pub(super) fn describe(
    reader: Reader<'_, Checked>,
    libraries: &Libraries,
    main: usize,
    max_bytes: usize,
    deadline: Instant,
) -> String {
    let mut text = String::new();
    for thread in chain(reader.memory, main, NEWER) {
        if thread != main && Instant::now() >= deadline {
            return text + "There was no time to read further threads.";
        }
        let frames = whole_stack(reader, thread);
        let (mut lines, mut is_users) = (Vec::new(), false);
        for &frame in &frames {
            let Some(code) = reader.code(frame) else { continue };
            let names = reader.text(code.file).zip(reader.text(code.function));
            let Some(((file, function), line)) = names.zip(reader.line(frame)) else { continue };
            is_users |= !libraries.contain(&file);
            lines.push(format!("  File \"{file}\", line {line}, in {function}\n"));
        }
        if !lines.is_empty() && (thread == main || is_users) {
            let name = if thread == main { "Main" } else { "Another" };
            let heading = format!("{name} thread (most recent call last):\n");
            append(&mut text, &heading, &lines, frames.len() == MAX_DEPTH, max_bytes);
        }
    }
    if text.is_empty() { "it is running no Python code".into() } else { text.trim_end().into() }
}

/// A thread that runs cuts a reading short when it leaves a generator, so the longest counts.
fn whole_stack(reader: Reader<'_, Checked>, thread: usize) -> Vec<Frame> {
    let read = || Vec::from_iter(reader.frames(thread).take(MAX_DEPTH));
    std::iter::repeat_with(read).take(READINGS).max_by_key(Vec::len).unwrap_or_default()
}

/// Adds as many of the `lines` as fit. They come innermost first.
fn append(text: &mut String, heading: &str, lines: &[String], is_cut: bool, max_bytes: usize) {
    let mut len = text.len() + heading.len() + CUT.len();
    let fits = |line: &&String| {
        len += line.len();
        len <= max_bytes
    };
    let count = lines.iter().take_while(fits).count();
    if count > 0 {
        *text += heading;
        *text += if is_cut || count < lines.len() { CUT } else { "" };
        text.extend(lines[..count].iter().rev().map(String::as_str));
    }
}
