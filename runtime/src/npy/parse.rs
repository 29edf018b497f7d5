//! Reading a header. `ndarray-npy` parses it, and leaves the type's name to us.

use std::io::{Read, Seek};

use ndarray_npy::npy::header::{self, ParseHeaderError, ReadHeaderError};
use rankwise_devices::DType;

use super::header::{IS_BIG_ENDIAN, code_of};
use super::{Error, Header};

/// The most that version 1 can hold, and far more than NumPy reads by default.
const MAX_HEADER_BYTES: u64 = 10 + u16::MAX as u64;
/// All that an array of numbers needs. Each level of nesting multiplies the parser's time.
const MAX_BRACKETS: usize = 2;
const RECORDS: &str = "it holds records; save each field as an array";

/// What else `numpy.dtype` takes for each code, on a 64-bit machine.
const SPELLINGS: [(&str, &str); 12] = [
    ("b1", "? bool bool_"),
    ("i1", "b int8 byte"),
    ("i2", "h int16 short"),
    ("i4", "i int32 intc"),
    ("i8", "l q int64 int int_ intp long longlong"),
    ("u1", "B uint8 ubyte"),
    ("u2", "H uint16 ushort"),
    ("u4", "I uint32 uintc"),
    ("u8", "L Q uint64 uint uintp ulong ulonglong"),
    ("f2", "e float16 half"),
    ("f4", "f float32 single"),
    ("f8", "d float64 float double"),
];

/// Leaves `source` at the first element.
pub(super) fn header(source: &mut (impl Read + Seek)) -> Result<Header, Error> {
    let malformed = |reason: &str| Error::Malformed(reason.into());
    let mut start = Vec::new();
    source.take(MAX_HEADER_BYTES).read_to_end(&mut start)?;
    if let [0x93, _, _, _, _, _, 2 | 3, 0, _, _, third, fourth, ..] = start[..]
        && [third, fourth] != [0, 0]
    {
        return Err(malformed("its header is too long; the limit is 64 KiB"));
    }
    if let [0x93, _, _, _, _, _, version, _, low, high, rest @ ..] = &mut start[..] {
        let len = usize::from(u16::from_le_bytes([*low, *high])) + if *version > 1 { 2 } else { 0 };
        let len = len.min(rest.len());
        prepare(&mut rest[..len])?;
    }
    let mut rest = &start[..];
    let parsed = header::Header::from_reader(&mut rest).map_err(|error| match error {
        ReadHeaderError::Io(_) => malformed("it ends before a .npy header would"),
        ReadHeaderError::Parse(ParseHeaderError::MagicString) => {
            malformed("it is not a .npy file, as numpy.save writes")
        }
        ReadHeaderError::Parse(ParseHeaderError::Version { major, minor }) => {
            Error::Unsupported(format!("its .npy version is {major}.{minor}, not 1, 2 or 3"))
        }
        ReadHeaderError::Parse(error) => {
            malformed(&format!("its header is damaged: {:.200?}", error.to_string()))
        }
    })?;
    source.seek_relative(-(rest.len() as i64))?;
    let descr = parsed.type_descriptor.as_string().ok_or(Error::Unsupported(RECORDS.into()))?;
    let big_endian = descr.starts_with('>') || (IS_BIG_ENDIAN && !descr.starts_with('<'));
    let fortran_order = parsed.layout.is_fortran();
    Ok(Header { dtype: dtype(descr)?, shape: parsed.shape, fortran_order, big_endian })
}

/// Makes a header's text fit for the parser.
fn prepare(text: &mut [u8]) -> Result<(), Error> {
    if text.iter().filter(|byte| b"([{".contains(byte)).count() > MAX_BRACKETS {
        return Err(Error::Unsupported(format!("its header is damaged, or {RECORDS}")));
    }
    // Python 2 put a `u` before some strings, and an `L` after some integers.
    for at in 1..text.len() {
        match text[at - 1..=at] {
            [b'u', b'\''] => text[at - 1] = b' ',
            [b'0'..=b'9', b'L'] => text[at] = b' ',
            _ => {}
        }
    }
    Ok(())
}

fn dtype(descr: &str) -> Result<DType, Error> {
    let name = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr);
    let spelt = SPELLINGS.iter().find(|row| row.1.split(' ').any(|it| it == name));
    let code = spelt.map_or(name, |row| row.0);
    let found = DType::ALL.iter().copied().find(|&it| code_of(it).as_deref() == Some(code));
    found.ok_or_else(|| {
        let what = match code.chars().next() {
            Some('O') => "Python objects, perhaps rows of different lengths",
            Some('U' | 'S') => "strings",
            Some('c') => "complex numbers",
            Some('M' | 'm') => "times",
            Some('V') => "raw bytes, as NumPy saves bfloat16",
            _ => "an unknown type",
        };
        Error::Unsupported(format!(
            "it holds {what} ({descr:.40}), not integers, floats of up to 64 bits or bools"
        ))
    })
}
