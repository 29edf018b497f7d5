//! The format of a store file: a header, then a journal of changes.
//!
//! Integers are little-endian, and `bytes` is a `u64` length and then that many bytes. This is not
//! the format of PyTorch's `FileStore`. `tests/startup/samples/version-1.store` is a sample.
//!
//! | Part | Field | Contents |
//! |---|---|---|
//! | Header | 16 bytes | [`MAGIC`] |
//! | | `u32` | The version |
//! | | 16 bytes | A random id, by which a reader notices that the file was replaced |
//! | Each record | `u32`, `u32` | The body's length, and its bitwise complement |
//! | | Body | `u8` kind (1 set, 2 append, 3 delete), `bytes` key, `bytes` value |
//! | | 8 bytes | The start of the body's SHA-256 |
//!
//! A last record or a header that stops short is from a writer that was killed: readers ignore it,
//! and the next writer cuts it off. Any other damage is an error. The journal is never compacted.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rankwise_wire::{Encoder, Fields};

use super::error::check_size;
use super::table::Table;
use super::{MAX_KEY_BYTES, MAX_VALUE_BYTES};
use crate::sys::host::random_bytes;

const MAGIC: &[u8; 16] = b"rankwise store\n\0";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = MAGIC.len() + 4 + 16;
const FILE_LIMIT: usize = 1 << 30;

const SET: u8 = 1;
const APPEND: u8 = 2;
const DELETE: u8 = 3;

#[derive(Clone, Copy, Debug)]
pub(super) enum Change<'a> {
    Set(&'a [u8]),
    Append(&'a [u8]),
    Delete,
}

/// The contents of a store file, as far as it has been read.
#[derive(Debug, Default)]
pub(super) struct Journal {
    pub(super) table: Table,
    /// Tells this file from a later one at the same path.
    file_id: [u8; 16],
    /// The end of the last whole record, or 0 while there is no header.
    end: usize,
}

impl Journal {
    /// Applies what others have written since the last call. The caller holds a lock on `file`.
    pub(super) fn catch_up(&mut self, file: &File) -> io::Result<()> {
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let length = usize::try_from(metadata.len()).unwrap_or(usize::MAX);
        check_size("its size in bytes", length, FILE_LIMIT).map_err(io::Error::other)?;
        let Some(file_id) = parse_header(&read(file, 0, length.min(HEADER_BYTES))?)? else {
            *self = Self::default();
            return Ok(());
        };
        if file_id != self.file_id || !(HEADER_BYTES..=length).contains(&self.end) {
            *self = Self { table: Table::default(), file_id, end: HEADER_BYTES };
        }
        let bytes = read(file, self.end, length)?;
        let mut fields = Fields::new(&bytes);
        loop {
            match self.apply_record(&mut fields) {
                Some(true) => self.end = length - fields.rest().len(),
                // A record that stops short is from a writer that was killed; the next cuts it off.
                None => return Ok(()),
                Some(false) => {
                    let reason = format!("it is damaged at byte {}. Delete it", self.end);
                    return Err(io::Error::other(reason));
                }
            }
        }
    }

    /// Returns whether the record was sound, or `None` if the bytes ran out.
    fn apply_record(&mut self, fields: &mut Fields) -> Option<bool> {
        // The length is there twice, so that a damaged one is not taken for a short record.
        let [length, inverse] = fields.value::<[u32; 2]>().ok()?;
        if length != !inverse {
            return Some(false);
        }
        let body = fields.bytes(length as usize).ok()?;
        let sum = fields.value::<[u8; 8]>().ok()?;
        Some(sum == checksum(body) && self.apply_body(&mut Fields::new(body)).is_some())
    }

    fn apply_body(&mut self, body: &mut Fields) -> Option<()> {
        let kind = body.value::<u8>().ok()?;
        let (key, value) =
            (body.byte_vec(MAX_KEY_BYTES).ok()?, body.byte_vec(MAX_VALUE_BYTES).ok()?);
        match kind {
            SET => self.table.set(key, value).ok(),
            APPEND => self.table.append(key, value).ok(),
            DELETE => self.table.delete(key).then_some(()),
            _ => None,
        }
    }

    /// Writes down a change that was made to the table. The caller holds the exclusive lock.
    pub(super) fn record(&mut self, file: &File, key: &str, change: Change) -> io::Result<()> {
        let mut bytes = Encoder::new();
        if self.end == 0 {
            self.file_id = random_bytes()?;
            bytes.bytes(MAGIC).value(VERSION).value(self.file_id);
        }
        let (kind, value) = match change {
            Change::Set(value) => (SET, value),
            Change::Append(value) => (APPEND, value),
            Change::Delete => (DELETE, &[][..]),
        };
        let body = Encoder::new().value(kind).str(key).vec(value).into_bytes();
        let length = body.len() as u32;
        let bytes = bytes.value([length, !length]).bytes(&body).value(checksum(&body)).as_bytes();
        let end = self.end + bytes.len();
        check_size("its size in bytes", end, FILE_LIMIT).map_err(io::Error::other)?;
        crate::limits::check_file_size(end as u64)?;
        if file.metadata()?.len() > self.end as u64 {
            file.set_len(self.end as u64)?;
        }
        file.write_all_at(bytes, self.end as u64)?;
        self.end = end;
        Ok(())
    }
}

/// The file's id, or `None` if the header is not whole yet.
fn parse_header(header: &[u8]) -> io::Result<Option<[u8; 16]>> {
    if !MAGIC.starts_with(&header[..header.len().min(MAGIC.len())]) {
        return Err(io::Error::other("it is some other kind of file"));
    }
    let mut fields = Fields::new(header);
    match fields.bytes(MAGIC.len()).and_then(|_| fields.value::<u32>()) {
        Ok(VERSION) => Ok(fields.value().ok()),
        Ok(other) => Err(io::Error::other(format!(
            "its format is version {other}, and this build reads version {VERSION}"
        ))),
        Err(_) => Ok(None),
    }
}

fn read(file: &File, start: usize, end: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; end - start];
    file.read_exact_at(&mut bytes, start as u64)?;
    Ok(bytes)
}

fn checksum(body: &[u8]) -> [u8; 8] {
    let hash = hmac_sha256::Hash::hash(body);
    std::array::from_fn(|index| hash[index])
}
