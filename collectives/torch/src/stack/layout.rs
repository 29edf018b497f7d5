//! Where this interpreter keeps the fields of its frames and code objects.

use super::lines::Format;

/// The low bits of a frame's reference to its code are flags.
pub(super) const TAG: usize = 3;

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    /// In a thread's state, the pointer to its innermost frame.
    pub(super) innermost: usize,
    /// Or, in 3.11 and 3.12, to a record that has that pointer at this offset.
    pub(super) through: Option<usize>,
    pub(super) frame: FrameFields,
    pub(super) objects: Objects,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct FrameFields {
    pub(super) code: usize,
    pub(super) previous: usize,
    /// A pointer into the code object, or in 3.10 the number of the instruction.
    pub(super) instruction: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Objects {
    /// The addresses of the three types.
    pub(super) code_type: usize,
    pub(super) str_type: usize,
    pub(super) bytes_type: usize,
    /// From 3.11 the instructions begin here.
    pub(super) code_size: usize,
    pub(super) file: usize,
    pub(super) function: usize,
    pub(super) line_table: usize,
    pub(super) first_line: usize,
    pub(super) format: Format,
    /// Where the characters begin, in an ASCII string and in any other.
    pub(super) ascii_size: usize,
    pub(super) unicode_size: usize,
}
