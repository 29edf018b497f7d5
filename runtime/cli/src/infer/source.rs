//! An array's bytes, wherever in its file they lie, and whether or not they are compressed.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use flate2::read::DeflateDecoder;

/// A part of a file, with a position of its own.
#[derive(Clone, Debug)]
pub struct Span {
    file: Rc<File>,
    start: u64,
    place: Place,
}

#[derive(Clone, Copy, Debug)]
struct Place {
    at: u64,
    len: u64,
}

impl Place {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let at = match to {
            SeekFrom::Start(at) => Some(at),
            SeekFrom::Current(by) => self.at.checked_add_signed(by),
            SeekFrom::End(by) => self.len.checked_add_signed(by),
        };
        self.at = at.ok_or(ErrorKind::InvalidInput)?;
        Ok(self.at)
    }
}

impl Span {
    pub fn new(file: Rc<File>, len: u64) -> Self {
        Self { file, start: 0, place: Place { at: 0, len } }
    }

    /// As much of `range` as there is.
    pub fn part(&self, range: Range<u64>) -> Self {
        let [start, end] = [range.start, range.end].map(|it| it.min(self.place.len));
        let place = Place { at: 0, len: end.saturating_sub(start) };
        Self { file: self.file.clone(), start: self.start + start, place }
    }
}

impl Read for Span {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Place { at, len } = self.place;
        let wanted = len.saturating_sub(at).min(buffer.len() as u64) as usize;
        let read = self.file.read_at(&mut buffer[..wanted], self.start + at.min(len))?;
        self.place.at += read as u64;
        Ok(read)
    }
}

impl Seek for Span {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.place.seek(to)
    }
}

/// Deflated bytes, unpacked as they are read. To go back, it starts again.
#[derive(Debug)]
pub struct Inflated {
    packed: Span,
    decoder: DeflateDecoder<Span>,
    place: Place,
}

impl Inflated {
    pub fn new(packed: Span, len: u64) -> Self {
        Self { decoder: DeflateDecoder::new(packed.clone()), packed, place: Place { at: 0, len } }
    }
}

impl Read for Inflated {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.place.at < self.decoder.total_out() {
            self.decoder = DeflateDecoder::new(self.packed.clone());
        }
        let gap = self.place.at - self.decoder.total_out();
        io::copy(&mut (&mut self.decoder).take(gap), &mut io::sink())?;
        let read = self.decoder.read(buffer)?;
        self.place.at += read as u64;
        Ok(read)
    }
}

impl Seek for Inflated {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.place.seek(to)
    }
}

pub trait Bytes: Read + Seek + std::fmt::Debug {}

impl Bytes for Span {}
impl Bytes for Inflated {}

pub type Source = Box<dyn Bytes>;
