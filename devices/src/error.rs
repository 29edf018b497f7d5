//! The crate's error type.

use crate::{DType, DeviceId, ElementType, MAX_RANK};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a device, allocator, stream, layout, tensor or buffer refused a call.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text is not the name of a dtype.
    #[error("unknown dtype {name:?}; expected one of {}", Vec::from_iter(DType::ALL.iter().map(|it| it.name())).join(", "))]
    UnknownDType {
        /// The text that was given.
        name: String,
    },
    /// The size overflows the address space, or the allocator refused it.
    #[error("cannot allocate {len} elements of {dtype}")]
    OutOfMemory {
        /// The type of the elements.
        dtype: DType,
        /// How many were asked for.
        len: usize,
    },
    /// A buffer was read as a type other than its own.
    #[error("the buffer holds {actual}, not {requested}")]
    WrongDType {
        /// The buffer's type.
        actual: DType,
        /// The type that was asked for.
        requested: DType,
    },
    /// The text is not the name of a device.
    #[error("unknown device {name:?}; expected cpu or cuda:N")]
    UnknownDevice {
        /// The text that was given.
        name: String,
    },
    /// The device has a valid name but cannot be used.
    #[error("cannot open {device}: {reason}")]
    DeviceUnavailable {
        /// The device.
        device: DeviceId,
        /// What it lacks.
        reason: String,
    },
    /// The CUDA driver refused a call, or reported that earlier work had failed.
    #[error("{call} failed: {reason}")]
    Cuda {
        /// The driver's function.
        call: &'static str,
        /// Its `CUresult`.
        code: i32,
        /// The name and the meaning of that code.
        reason: String,
    },
    /// One of NVIDIA's libraries was not found, or lacks a function.
    #[error("cannot use {name}: {reason}")]
    MissingLibrary {
        /// The library.
        name: &'static str,
        /// What is missing, and where it was looked for.
        reason: String,
    },
    /// A GPU's memory was borrowed without the stream that orders its contents.
    #[error("this memory on {device} has no stream; borrow it with `from_raw_parts_on`")]
    NoStream {
        /// Where the memory is.
        device: DeviceId,
    },
    /// Memory or an allocator belongs to another device.
    #[error("expected memory on {expected}, but it is on {actual}")]
    WrongDevice {
        /// Where it had to be.
        expected: DeviceId,
        /// Where it is.
        actual: DeviceId,
    },
    /// An allocator is out of memory.
    #[error("out of memory on {device}: cannot allocate {bytes} bytes ({reason})")]
    AllocationFailed {
        /// The allocator's device.
        device: DeviceId,
        /// The size of the request.
        bytes: usize,
        /// Who refused, and why.
        reason: String,
    },
    /// An alignment is not a power of two.
    #[error("the alignment {alignment} is not a power of two")]
    BadAlignment {
        /// The alignment that was asked for.
        alignment: usize,
    },
    /// An address is not aligned as its use requires.
    #[error("the address {address:#x} is not a multiple of {alignment}")]
    Misaligned {
        /// The address.
        address: usize,
        /// The alignment that is needed.
        alignment: usize,
    },
    /// A scale or zero point is out of range.
    #[error("bad quantisation: {reason}")]
    BadQuantization {
        /// Which, and its value.
        reason: String,
    },
    /// A shape has more than [`MAX_RANK`] axes.
    #[error("a shape has {rank} axes; the limit is {MAX_RANK}")]
    TooManyAxes {
        /// The number of axes.
        rank: usize,
    },
    /// A layout cannot be made, or cannot be used in this way.
    #[error("{reason}")]
    BadLayout {
        /// What was asked of which shape.
        reason: String,
    },
    /// Two shapes had to be equal.
    #[error("expected the shape {expected:?}, not {actual:?}")]
    WrongShape {
        /// The shape that is needed.
        expected: Vec<usize>,
        /// The shape that was given.
        actual: Vec<usize>,
    },
    /// A tensor has another element type than the call needs.
    #[error("the tensor holds {actual}, not {requested}")]
    WrongElementType {
        /// The tensor's type.
        actual: ElementType,
        /// The type that was asked for.
        requested: ElementType,
    },
    /// The call needs a quantised tensor.
    #[error("the tensor holds {actual}, which is not quantised")]
    NotQuantized {
        /// The tensor's type.
        actual: DType,
    },
    /// A byte that was to be read as a `bool` is neither 0 nor 1.
    #[error("byte {index} is {value}, which is not a bool")]
    InvalidBool {
        /// The place of the byte.
        index: usize,
        /// Its value.
        value: u8,
    },
    /// Writing `bool`s as another type could leave values that are not `bool`s.
    #[error("a tensor of bool cannot be written as another type")]
    BoolWrittenAsBytes,
    /// A tensor that shares its memory was to be written.
    #[error("cannot write a tensor whose memory has {handles} handles; drop the others or copy it")]
    Shared {
        /// How many tensors use the memory.
        handles: usize,
    },
    /// A [`View`](crate::View) or [`ViewMut`](crate::ViewMut) stands for elements that the host
    /// cannot borrow.
    #[error("the tensor has no view on the host: {reason}")]
    UnusableView {
        /// What is in the way.
        reason: &'static str,
    },
    /// A task on a stream panicked.
    #[error("a task on the stream panicked: {message}")]
    TaskPanicked {
        /// The panic's message.
        message: String,
    },
    /// A task waited for work that is behind it on its own stream.
    #[error("a task waited for later work on its own stream, which would never end")]
    Deadlock,
    /// A child process waited for a task that had not ended when it was forked.
    #[error("the task was submitted before this process was forked, and runs only in its parent")]
    Forked,
    /// The system would not start a stream's thread.
    #[error("cannot start the stream's thread: {reason}")]
    NoThread {
        /// The system's error.
        reason: String,
    },
}

/// The message, since `unwrap` and `main` show errors this way.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self}")
    }
}

impl Error {
    /// Whether memory ran out, so that a smaller request or a later one may succeed.
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory { .. } | Self::AllocationFailed { .. })
    }

    #[cold]
    pub(crate) fn layout(reason: std::fmt::Arguments<'_>) -> Self {
        Self::BadLayout { reason: reason.to_string() }
    }
}

impl std::str::FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|it| it.name() == name || it.long_name() == name);
        found.copied().ok_or_else(|| Error::UnknownDType { name: name.to_owned() })
    }
}
