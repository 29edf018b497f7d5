//! Checkpoint files: safetensors with a stamp, written and read a part at a time.
//!
//! A file holds every parameter whole, so nothing in it depends on the number of ranks.
//!
//! The stamp is under the key `rankwise.checkpoint`, in the same form as a [graph's](super). The
//! names of the [optimisers'](crate::optimizer) state are part of the format. Version 1 has no
//! scales and no `remainder`, which loads as zero.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use rankwise_devices::{Device, Tensor};
use safetensors::tensor::TensorInfo;

use super::container::{self, Header};
use super::file::{self, Unfinished};
use super::scales::Scales;
use crate::{Error, Fact, Node, Result};

pub const VERSION: u32 = 2;
/// In the metadata: `VERSION CHECKSUM`.
pub const STAMP: &str = "rankwise.checkpoint";

/// A file that appears under its name only once it is [finished](Self::finish).
pub struct Writer {
    file: Unfinished,
    tensors: Vec<(String, TensorInfo)>,
    scales: Option<(String, String)>,
    checksum: crc32fast::Hasher,
}

impl Writer {
    /// The bytes of `parameters` must follow, in this order.
    pub fn create(path: &Path, parameters: &[&Node]) -> io::Result<Self> {
        let (mut tensors, mut end) = (Vec::new(), 0);
        for node in parameters {
            let info = container::describe(&node.outputs[0], end).map_err(io::Error::other)?;
            end = info.data_offsets.1;
            tensors.push((node.name(), info));
        }
        let facts = parameters.iter().map(|node| (node.name(), node.outputs[0].clone()));
        let scales = Scales::metadata(facts.collect()).map_err(io::Error::other)?;
        let mut writer =
            Self { file: Unfinished::beside(path)?, tensors, scales, checksum: Default::default() };
        writer.write_header()?;
        Ok(writer)
    }

    /// It has one length, whatever the checksum.
    fn write_header(&mut self) -> io::Result<()> {
        let stamp = format!("{VERSION} {:08x}", self.checksum.clone().finalize());
        let mut metadata = HashMap::from([(STAMP.into(), stamp)]);
        metadata.extend(self.scales.clone());
        let header = container::encode_header(Some(metadata), self.tensors.clone());
        self.file.writer.rewind()?;
        self.file.writer.write_all(&header.map_err(io::Error::other)?)
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.checksum.update(bytes);
        self.file.writer.write_all(bytes)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.write_header()?;
        self.file.finish()
    }
}

/// An open file, whose version and checksum are right.
pub struct Reader<'a> {
    path: &'a Path,
    file: File,
    header: Header,
    data_start: u64,
}

impl<'a> Reader<'a> {
    /// Gives `read` the file, and puts its name into what is wrong with its contents.
    pub fn with<T>(path: &'a Path, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        Self::open(path).and_then(|mut it| read(&mut it)).map_err(|it| file::name_file(path, it))
    }

    fn open(path: &'a Path) -> Result<Self> {
        let unreadable = file::unreadable(path);
        let mut file = file::open(path).map_err(&unreadable)?;
        let mut head = Vec::new();
        (&file).take(8).read_to_end(&mut head).map_err(&unreadable)?;
        (&file).take(Header::len(&head)? as u64).read_to_end(&mut head).map_err(&unreadable)?;
        let (data_start, len) = (head.len() as u64, file.metadata().map_err(&unreadable)?.len());
        let header = Header::parse(&head, len.saturating_sub(data_start))?;
        let expected = header.stamp(STAMP, VERSION, "it holds tensors, but is no checkpoint")?;

        let (mut checksum, mut buffer) = (crc32fast::Hasher::new(), vec![0; 1 << 18]);
        loop {
            match file.read(&mut buffer) {
                Ok(0) => break,
                Ok(count) => checksum.update(&buffer[..count]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(unreadable(error)),
            }
        }
        container::check_sum(expected, checksum.finalize())?;
        Ok(Self { path, file, header, data_start })
    }

    /// A tensor that must be as `fact` says, or else one row of some `elements` of it.
    pub fn tensor(
        &mut self,
        name: &str,
        fact: &Fact,
        elements: Option<Range<usize>>,
        device: &Device,
    ) -> Result<Tensor> {
        if self.header.omits(name) {
            let shape = elements.map(|it| vec![it.len()]).or_else(|| fact.fixed_shape());
            return Ok(Tensor::zeros(device, fact.element_type, &shape.unwrap_or_default())?);
        }
        let (mut place, mut shape) = self.header.locate(name, fact)?;
        if let Some(elements) = elements {
            let size = fact.dtype().map_err(Error::Format)?.size();
            place = place.start + elements.start * size..place.start + elements.end * size;
            shape = vec![elements.len()];
        }
        let mut bytes = vec![0; place.len()];
        let start = SeekFrom::Start(self.data_start + place.start as u64);
        let read = self.file.seek(start).and_then(|_| self.file.read_exact(&mut bytes));
        read.map_err(file::unreadable(self.path))?;
        Tensor::from_bytes(device, fact.element_type, &shape, &bytes).map_err(Error::from)
    }
}
