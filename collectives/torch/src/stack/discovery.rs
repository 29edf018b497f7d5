//! Finds the layout of this interpreter's frames.
//!
//! Their fields move with each version, and the stable ABI hides them. So they are searched for
//! once, and used only if they give the very stack that Python reports.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use super::frames::Reader;
use super::layout::{FrameFields, Layout, Objects, TAG};
use super::lines::Format;
use super::memory::{self, Checked, Memory, WORD, int_at, word_at};

/// How many of the importing thread's frames must come out right.
const SAMPLES: usize = 5;
/// How far into a thread's state and into a frame the search goes.
const THREAD_BYTES: usize = 32 * WORD;
const FRAME_BYTES: usize = 14 * WORD;

/// What Python says of a frame.
struct Sample<'py> {
    code: Bound<'py, PyAny>,
    offset: usize,
    line: u32,
}

fn address<T>(object: &Bound<'_, T>) -> usize {
    object.as_ptr().expose_provenance()
}

impl Layout {
    pub(super) fn discover(py: Python<'_>) -> PyResult<Option<Self>> {
        let (mut frame, mut samples) = (py.import("sys")?.call_method0("_getframe")?, Vec::new());
        while !frame.is_none() && samples.len() < SAMPLES {
            let (offset, line) = (frame.getattr("f_lasti")?, frame.getattr("f_lineno")?);
            let code = frame.getattr("f_code")?;
            samples.push(Sample { code, offset: offset.extract()?, line: line.extract()? });
            frame = frame.getattr("f_back")?;
        }
        let memory = Checked::new()?;
        let objects = Objects::discover(&memory, &samples)?.filter(|_| samples.len() > 1);
        Ok(objects.and_then(|objects| Self::search(&memory, objects, &samples)))
    }

    fn search(memory: &Checked, objects: Objects, samples: &[Sample<'_>]) -> Option<Self> {
        let offsets = |end, step| (0..end).step_by(step);
        let (thread, innermost_code) = (memory::thread_state(), address(&samples[0].code));
        let paths = offsets(THREAD_BYTES, WORD)
            .flat_map(|innermost| [None, Some(0), Some(WORD)].map(|through| (innermost, through)));
        for (innermost, through) in paths {
            let first = memory.word(thread + innermost);
            let first = through.map_or(first, |it| memory.word(first?.checked_add(it)?));
            let field = |offset| memory.word(first?.checked_add(offset)?);
            let is_code =
                |&offset: &usize| field(offset).map(|it| it & !TAG) == Some(innermost_code);
            let Some(code) = offsets(FRAME_BYTES, WORD).find(is_code) else { continue };
            let layout = |previous, instruction| Self {
                innermost,
                through,
                frame: FrameFields { code, previous, instruction },
                objects,
            };
            let is_instruction = |&it: &usize| layout(code, it).gives(memory, &samples[..1]);
            let instructions = offsets(FRAME_BYTES, size_of::<i32>()).filter(is_instruction);
            let mut layouts = instructions.flat_map(|it| {
                offsets(FRAME_BYTES, WORD).map(move |previous| layout(previous, it))
            });
            if let Some(layout) = layouts.find(|it| it.gives(memory, samples)) {
                return Some(layout);
            }
        }
        None
    }

    fn gives(&self, memory: &Checked, samples: &[Sample<'_>]) -> bool {
        let reader = Reader { layout: self, memory };
        // A frame for a call from C may lie between any two.
        let frames = reader.frames(memory::thread_state()).take(2 * samples.len() - 1);
        let found = frames.filter_map(|it| Some((it.code, it.offset, reader.line(it)?)));
        found
            .take(samples.len())
            .eq(samples.iter().map(|it| (address(&it.code), it.offset, it.line)))
    }
}

impl Objects {
    fn discover(memory: &Checked, samples: &[Sample<'_>]) -> PyResult<Option<Self>> {
        let (py, code_type) = (samples[0].code.py(), samples[0].code.get_type());
        let code_size: usize = code_type.getattr("__basicsize__")?.extract()?;
        let codes = samples.iter().map(|it| memory.bytes(address(&it.code), code_size));
        let Some(codes) = codes.collect::<Option<Vec<_>>>() else { return Ok(None) };
        let find = |name, is_at: fn(&[u8], usize, &Bound<'_, PyAny>) -> bool| {
            let values = samples.iter().map(|it| it.code.getattr(name));
            let values = values.collect::<PyResult<Vec<_>>>().ok()?;
            let fits =
                |&at: &usize| codes.iter().zip(&values).all(|(code, it)| is_at(code, at, it));
            (0..code_size).step_by(size_of::<i32>()).find(fits)
        };
        let pointer =
            |name| find(name, |code, at, value| word_at(code, at) == Some(address(value)));
        let first_line =
            find("co_firstlineno", |code, at, it| int_at(code, at) == it.extract().ok());

        // Each has two characters of one byte, and a null after them.
        let header = |text| -> PyResult<usize> {
            Ok(PyString::new(py, text).call_method0("__sizeof__")?.extract::<usize>()? - 3)
        };
        let (ascii_size, unicode_size) = (header("ab")?, header("é\u{fc}")?);
        let objects = || {
            Some(Self {
                code_type: address(&code_type),
                str_type: address(&py.get_type::<PyString>()),
                bytes_type: address(&py.get_type::<PyBytes>()),
                code_size,
                file: pointer("co_filename")?,
                function: pointer("co_name")?,
                line_table: pointer("co_linetable")?,
                first_line: first_line?,
                format: if py.version_info() < (3, 11) { Format::Pairs } else { Format::Locations },
                ascii_size,
                unicode_size,
            })
        };
        let reads = |objects: &Self, text| {
            let string = PyString::new(py, text);
            objects.text(memory, address(&string)).is_some_and(|found| found == text)
        };
        Ok(objects().filter(|it| ["ab", "aé", "a語", "a🦀"].iter().all(|text| reads(it, text))))
    }
}
