//! From a thread's frames to the line that its call is credited to.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use rankwise_collectives::site::{Caller, Site};

use super::frames::{Code, Frame, Reader};
use super::libraries::{Libraries, in_package};
use super::memory::Memory;

const MAX_KNOWN: usize = 1024;

/// All that decides a site. Addresses don't, since code is freed and other code takes its place.
struct Known {
    file: String,
    first_line: i32,
    /// As far as the instruction.
    line_table: Vec<u8>,
    through: Option<(String, u32)>,
    caller: Caller,
}

/// A frame's code and offset, and the line in a package that it has led to, or 0.
type Key = (usize, usize, u32);

thread_local! {
    static KNOWN: RefCell<BTreeMap<Key, Known>> = const { RefCell::new(BTreeMap::new()) };
    /// What [`find_again`] last found, and in which frames.
    static LAST: Cell<Option<(Found, Vec<Frame>)>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
pub(super) struct Found {
    pub(super) caller: Caller,
    /// False if the thread has only libraries' frames, and no Python code has started it.
    pub(super) is_own: bool,
    /// The outermost frame that it depends on.
    frame: Option<Frame>,
}

/// [`find`] where each read is a system call. All calls of a backward pass find the same frames.
pub(super) fn find_again(
    reader: Reader<'_, impl Memory>,
    libraries: &Libraries,
    thread: usize,
) -> Option<Found> {
    let is_current = |(_, frames): &(Found, Vec<Frame>)| {
        reader.frames(thread).take(frames.len()).eq(frames.iter().copied())
    };
    let (found, frames) = match LAST.try_with(Cell::take).ok().flatten().filter(is_current) {
        Some(last) => last,
        None => {
            let found = find(reader, libraries, thread)?;
            let mut frames = Vec::from_iter(reader.frames(thread));
            let Some(last) = frames.iter().position(|&it| Some(it) == found.frame) else {
                return Some(found);
            };
            frames.truncate(last + 1);
            (found, frames)
        }
    };
    let _thread_is_ending = LAST.try_with(|last| last.set(Some((found, frames))));
    Some(found)
}

/// The innermost line outside the installed packages, or else outside the libraries, or else of all.
#[inline]
pub(super) fn find(
    reader: Reader<'_, impl Memory>,
    libraries: &Libraries,
    thread: usize,
) -> Option<Found> {
    let frames = || {
        reader.frames(thread).filter_map(|frame| {
            let code = reader.code(frame)?;
            Some((frame, code, reader.text(code.file)?))
        })
    };
    let mut users = frames().filter(|(.., file)| !libraries.contain(file));
    let inner = users.find_map(|(frame, code, file)| {
        Some((caller(reader, frame, code, &file, None)?, frame, file))
    });
    if let Some((inner, frame, file)) = inner {
        let Some(file) = in_package(&file) else {
            return Some(Found { caller: inner, is_own: true, frame: Some(frame) });
        };
        // Under a trainer both sides have the program's one line, and only this tells them apart.
        let through = reader.line(frame).map(|line| (file, line));
        let outer = users.filter(|(.., file)| libraries.is_program(file)).find_map(
            |(frame, code, file)| Some((caller(reader, frame, code, &file, through)?, Some(frame))),
        );
        let (caller, frame) = outer.unwrap_or_else(|| (inner, reader.frames(thread).last()));
        return Some(Found { caller, is_own: true, frame });
    }
    let caller =
        frames().find_map(|(frame, code, file)| caller(reader, frame, code, &file, None))?;
    let is_own = frames().any(|(.., file)| libraries.starts_threads(&file));
    Some(Found { caller, is_own, frame: None })
}

fn caller(
    reader: Reader<'_, impl Memory>,
    frame: Frame,
    code: Code,
    file: &str,
    through: Option<(&str, u32)>,
) -> Option<Caller> {
    let (table, first_line) = (reader.line_table(code)?, code.first_line);
    let key = (frame.code, frame.offset, through.map_or(0, |(_, line)| line));
    let look_up = |all: &mut BTreeMap<_, Known>| {
        let is_same = |it: &&Known| {
            it.first_line == first_line
                && it.file == file
                && table.starts_with(&it.line_table)
                && it.through.as_ref().map(|(file, line)| (&**file, *line)) == through
        };
        if let Some(known) = all.get(&key).filter(is_same) {
            return Some(known.caller);
        }
        let (line, used) = reader.layout.objects.format.find(&table, first_line, frame.offset)?;
        let place = through.map(|(file, line)| format!("{file}:{line}")).unwrap_or_default();
        let caller = Caller::of(Site::new(file, line).with_through(&place))?;
        let (line_table, through) =
            (table[..used].into(), through.map(|(file, line)| (file.into(), line)));
        if all.len() == MAX_KNOWN {
            all.clear();
        }
        all.insert(key, Known { file: file.into(), first_line, line_table, through, caller });
        Some(caller)
    };
    // Exit handlers run after the thread-locals have gone.
    KNOWN
        .try_with(|all| look_up(&mut all.borrow_mut()))
        .unwrap_or_else(|_| look_up(&mut BTreeMap::new()))
}
