//! Protocol Buffers' wire format, read in place, so that passing over weights costs nothing.

use std::iter;

use super::invalid;
use crate::Result;

#[derive(Clone, Copy, Debug)]
pub(super) enum Value<'a> {
    Integer(u64),
    Float(f32),
    /// A string or a message.
    Bytes(&'a [u8]),
}

/// Calls `visit` with the number and value of each field. Doubles are left out.
pub(super) fn fields<'a>(
    mut message: &'a [u8],
    mut visit: impl FnMut(u64, Value<'a>) -> Result<()>,
) -> Result<()> {
    while !message.is_empty() {
        let field = next_field(&mut message);
        let damaged = || invalid("it is not an ONNX file, or is damaged or cut short");
        if let (number, Some(value)) = field.ok_or_else(damaged)? {
            visit(number, value)?;
        }
    }
    Ok(())
}

/// Visits each string or message that has this field number.
pub(super) fn each<'a>(
    message: &'a [u8],
    wanted: u64,
    mut visit: impl FnMut(&'a [u8]) -> Result<()>,
) -> Result<()> {
    fields(message, |number, value| match value {
        Value::Bytes(bytes) if number == wanted => visit(bytes),
        _ => Ok(()),
    })
}

impl Value<'_> {
    /// What this adds to a repeated field of integers, packed or not.
    pub(super) fn integers(self) -> Vec<i64> {
        match self {
            Self::Integer(one) => vec![one as i64],
            Self::Bytes(mut rest) => iter::from_fn(|| Some(varint(&mut rest)? as i64)).collect(),
            Self::Float(_) => Vec::new(),
        }
    }

    /// Likewise for floats.
    pub(super) fn floats(self) -> Vec<f32> {
        match self {
            Self::Float(one) => vec![one],
            Self::Bytes(all) => {
                all.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it)).collect()
            }
            Self::Integer(_) => Vec::new(),
        }
    }
}

fn next_field<'a>(rest: &mut &'a [u8]) -> Option<(u64, Option<Value<'a>>)> {
    let key = varint(rest).filter(|key| key >> 3 != 0)?;
    let value = match key & 7 {
        0 => Some(Value::Integer(varint(rest)?)),
        1 => rest.split_off(..8).map(|_| None)?,
        2 => {
            let len = usize::try_from(varint(rest)?).ok()?;
            Some(Value::Bytes(rest.split_off(..len)?))
        }
        5 => Some(Value::Float(f32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?))),
        _ => return None,
    };
    Some((key >> 3, value))
}

fn varint(rest: &mut &[u8]) -> Option<u64> {
    let len = rest.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    let bytes = rest.split_off(..len)?.iter().rev();
    Some(bytes.fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}

pub(super) fn text(bytes: &[u8]) -> Result<String> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let damaged =
        || invalid(format!("the name {:.80?} is damaged", String::from_utf8_lossy(bytes)));
    text.map(str::to_owned).ok_or_else(damaged)
}

pub(super) fn put_bytes(message: &mut Vec<u8>, number: u64, bytes: &[u8]) {
    for mut value in [number << 3 | 2, bytes.len() as u64] {
        while value >= 0x80 {
            message.push(value as u8 | 0x80);
            value >>= 7;
        }
        message.push(value as u8);
    }
    message.extend_from_slice(bytes);
}
