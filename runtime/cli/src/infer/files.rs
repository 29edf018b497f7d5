//! The arrays in a .npy, .npz or safetensors file.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use rankwise_runtime::npy::{Header, Reader};
use safetensors::tensor::Metadata;
use zip::{CompressionMethod, ZipArchive};

use super::opened::Opened;
use super::source::{Inflated, Source, Span};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const DAMAGED_ZIP: &str = "its zip archive is damaged or cut short";

#[derive(Debug)]
pub struct ArrayFile {
    pub opened: Opened,
    kind: Kind,
}

#[derive(Debug)]
enum Kind {
    Npy,
    Npz(ZipArchive<Span>),
    /// The header, and what follows it.
    Safetensors(Metadata, Span),
}

impl ArrayFile {
    /// Goes by the contents, whatever the file is called.
    pub fn open(path: &Path) -> Result<Self> {
        let (opened, mut start) = (Opened::new(path)?, Vec::new());
        let bytes = opened.bytes();
        bytes.part(0..9).read_to_end(&mut start)?;
        let kind =
            match start.split_first_chunk().map(|(len, rest)| (u64::from_le_bytes(*len), rest)) {
                Some((len @ ..=MAX_HEADER_BYTES, b"{")) => {
                    let mut text = Vec::new();
                    bytes.part(8..8 + len).read_to_end(&mut text)?;
                    let index = serde_json::from_slice(&text);
                    let index = index.context("its safetensors header is damaged")?;
                    Kind::Safetensors(index, bytes.part(8 + len..u64::MAX))
                }
                _ if start.starts_with(b"PK") => {
                    Kind::Npz(ZipArchive::new(bytes).context(DAMAGED_ZIP)?)
                }
                _ => Kind::Npy,
            };
        Ok(Self { opened, kind })
    }

    /// The names of its arrays, if they have names.
    pub fn names(&self) -> Option<Vec<String>> {
        match &self.kind {
            Kind::Npy => None,
            Kind::Npz(archive) => {
                let members = archive.file_names().flatten();
                Some(members.filter_map(|it| Some(it.strip_suffix(".npy")?.into())).collect())
            }
            Kind::Safetensors(index, _) => Some(index.offset_keys()),
        }
    }

    /// The array of that name, or the only one.
    pub fn reader(&self, wanted: &str) -> Result<Reader<Source>> {
        let name = match self.names().as_deref() {
            Some([only]) => only.clone(),
            Some(names) if !names.iter().any(|name| name == wanted) => {
                bail!("it has no array {wanted:?}, but {:?}", &names[..names.len().min(20)]);
            }
            _ => wanted.into(),
        };
        match &self.kind {
            Kind::Npy => Ok(Reader::new(Box::new(self.opened.bytes()) as Source)?),
            Kind::Npz(archive) => {
                let read = || anyhow::Ok(Reader::new(self.member(archive.clone(), &name)?)?);
                read().with_context(|| format!("its array {name:?}"))
            }
            Kind::Safetensors(index, data) => {
                let info = index.info(&name).context("its safetensors header is damaged")?;
                let dtype = format!("{:?}", info.dtype).to_lowercase().parse().ok();
                let unknown = || format!("{name:?} is {:?}, which is not supported", info.dtype);
                let header = Header::new(dtype.with_context(unknown)?, &info.shape);
                let (start, end) = info.data_offsets;
                let source: Source = Box::new(data.part(start as u64..end as u64));
                Ok(Reader::with_header(source, header)?)
            }
        }
    }

    fn member(&self, mut archive: ZipArchive<Span>, name: &str) -> Result<Source> {
        let mut member = archive.by_name(&format!("{name}.npy"))?;
        // Batches skip what other ranks read, so only this pass can check the checksum.
        let len = io::copy(&mut member, &mut io::sink()).context(DAMAGED_ZIP)?;
        let start = member.data_start().context(DAMAGED_ZIP)?;
        let packed =
            self.opened.bytes().part(start..start.saturating_add(member.compressed_size()));
        match member.compression() {
            CompressionMethod::Stored => Ok(Box::new(packed)),
            CompressionMethod::Deflated => Ok(Box::new(Inflated::new(packed, len))),
            other => bail!("it is compressed with {other}, which NumPy does not write"),
        }
    }
}
