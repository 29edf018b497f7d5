//! Reads frames, code objects and strings. Whatever is not what it should be gives `None`.

use std::borrow::Cow;

use super::layout::{FrameFields, Layout, Objects, TAG};
use super::lines::Format;
use super::memory::{Memory, WORD, int_at, word_at};

/// A chain that is read while it changes may be a loop.
const MAX_FRAMES: usize = 1024;
const MAX_TEXT_CHARS: usize = 4096;
const MAX_TABLE_BYTES: usize = 4 << 20;

// The same in every version: an object's type and length, and what follows in bytes and strings.
const TYPE: usize = WORD;
const LEN: usize = 2 * WORD;
const CONTENT: usize = 4 * WORD;

pub(super) struct Reader<'a, M> {
    pub(super) layout: &'a Layout,
    pub(super) memory: &'a M,
}

impl<M> Clone for Reader<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for Reader<'_, M> {}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Frame {
    /// The address of its code. In a frame for a call from C, that may be another object.
    pub(super) code: usize,
    /// Of its instruction, in bytes.
    pub(super) offset: usize,
}

/// The addresses of a code object's parts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Code {
    pub(super) file: usize,
    pub(super) function: usize,
    pub(super) line_table: usize,
    pub(super) first_line: i32,
}

impl<'a, M: Memory> Reader<'a, M> {
    /// Those of the thread whose state is at `thread`, the innermost first.
    #[inline]
    pub(super) fn frames(self, thread: usize) -> impl Iterator<Item = Frame> {
        let Self { layout: &Layout { innermost, through, frame, objects }, memory } = self;
        let FrameFields { code, previous, instruction } = frame;
        let field = |at: usize, offset| memory.word(at.checked_add(offset).filter(|_| at != 0)?);
        let first = field(thread, innermost);
        let mut next = through.map_or(first, |offset| field(first?, offset));
        let read = move || {
            let bytes = memory.bytes(next?, code.max(previous).max(instruction) + WORD)?;
            next = word_at(&bytes, previous);
            let code = word_at(&bytes, code)? & !TAG;
            let offset = match objects.format {
                Format::Pairs => (int_at(&bytes, instruction)? as usize).wrapping_mul(2),
                Format::Locations => {
                    word_at(&bytes, instruction)?.wrapping_sub(code).wrapping_sub(objects.code_size)
                }
            };
            Some(Frame { code, offset })
        };
        std::iter::from_fn(read).take(MAX_FRAMES)
    }

    #[inline]
    pub(super) fn code(self, frame: Frame) -> Option<Code> {
        let objects = &self.layout.objects;
        let bytes = object(self.memory, frame.code, objects.code_type, objects.code_size)?;
        Some(Code {
            file: word_at(&bytes, objects.file)?,
            function: word_at(&bytes, objects.function)?,
            line_table: word_at(&bytes, objects.line_table)?,
            first_line: int_at(&bytes, objects.first_line)?,
        })
    }

    #[inline]
    pub(super) fn text(self, address: usize) -> Option<Cow<'a, str>> {
        self.layout.objects.text(self.memory, address)
    }

    #[inline]
    pub(super) fn line_table(self, code: Code) -> Option<Cow<'a, [u8]>> {
        let head = object(self.memory, code.line_table, self.layout.objects.bytes_type, CONTENT)?;
        self.memory.bytes(code.line_table + CONTENT, word_at(&head, LEN)?.min(MAX_TABLE_BYTES))
    }

    /// `None` also for the frames that Python hides.
    pub(super) fn line(self, frame: Frame) -> Option<u32> {
        let (code, format) = (self.code(frame)?, self.layout.objects.format);
        Some(format.find(&self.line_table(code)?, code.first_line, frame.offset)?.0)
    }
}

/// The first `len` bytes of an object, if it is of the type `kind`.
#[inline]
fn object(memory: &impl Memory, address: usize, kind: usize, len: usize) -> Option<Cow<'_, [u8]>> {
    let found = memory.word(address.checked_add(TYPE).filter(|_| address != 0)?)?;
    if found == kind { memory.bytes(address, len) } else { None }
}

impl Objects {
    #[inline]
    pub(super) fn text<'a>(&self, memory: &'a impl Memory, address: usize) -> Option<Cow<'a, str>> {
        let head = object(memory, address, self.str_type, CONTENT + WORD)?;
        let (len, state) = (word_at(&head, LEN)?.min(MAX_TEXT_CHARS), head[CONTENT]);
        let (width, is_inline, is_ascii) = (state >> 2 & 7, state & 32 != 0, state & 64 != 0);
        if !is_inline || !matches!(width, 1 | 2 | 4) {
            return None;
        }
        let start = address + if is_ascii { self.ascii_size } else { self.unicode_size };
        match memory.bytes(start, len * usize::from(width))? {
            Cow::Borrowed(bytes) if is_ascii => str::from_utf8(bytes).ok().map(Cow::from),
            bytes => {
                let character = |unit: &[u8]| {
                    let number = unit.iter().rfold(0, |number, &it| number << 8 | u32::from(it));
                    char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
                };
                Some(bytes.chunks(width.into()).map(character).collect())
            }
        }
    }
}
