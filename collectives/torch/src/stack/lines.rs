//! The two formats of a code object's line table.

#[derive(Clone, Copy, Debug)]
pub(super) enum Format {
    /// Python 3.10: pairs of a length in bytes and a change of line.
    Pairs,
    /// Later: entries of varying size, of which only the first byte has its high bit set.
    Locations,
}

/// How many bytes of code an entry covers, how it changes the line, and its own size. Code that the
/// compiler has added has no line.
type Entry = (usize, Option<i64>, usize);

impl Format {
    /// The line of the instruction at `offset`, and how many bytes of the table decide that.
    pub(super) fn find(self, table: &[u8], first_line: i32, offset: usize) -> Option<(u32, usize)> {
        let (mut line, mut end, mut used) = (i64::from(first_line), 0, 0);
        loop {
            let (len, change, size) = self.entry(&table[used..])?;
            (line, end, used) = (line + change.unwrap_or(0), end + len, used + size);
            if offset < end {
                return Some((change.and(line.try_into().ok())?, used));
            }
        }
    }

    fn entry(self, table: &[u8]) -> Option<Entry> {
        let (&head, rest) = table.split_first()?;
        if let Self::Pairs = self {
            let change = Some(rest.first()?.cast_signed()).filter(|&it| it != i8::MIN);
            return Some((head.into(), change.map(i64::from), 2));
        }
        let body = &rest[..rest.iter().position(|byte| byte & 0x80 != 0).unwrap_or(rest.len())];
        let change = match head >> 3 & 15 {
            0..10 => Some(0),
            kind @ 10..13 => Some(i64::from(kind - 10)),
            13 | 14 => Some(signed_varint(body)?),
            _ => None,
        };
        Some((2 * usize::from((head & 7) + 1), change, 1 + body.len()))
    }
}

/// Six bits a byte, the lowest first. The number's own lowest bit is its sign.
fn signed_varint(bytes: &[u8]) -> Option<i64> {
    let last = bytes.iter().take(6).position(|byte| byte & 0x40 == 0)?;
    let number = bytes[..=last].iter().rfold(0, |number, byte| number << 6 | i64::from(byte & 63));
    Some(if number & 1 == 0 { number >> 1 } else { -(number >> 1) })
}
