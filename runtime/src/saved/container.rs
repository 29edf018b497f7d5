//! Safetensors files, which hold both weights and whole graphs.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use rankwise_devices::{DType, Device, ElementType, Tensor};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::{Error, Fact, Result};

const _: () = assert!(cfg!(target_endian = "little"), "safetensors are little-endian");

/// The limit that other readers have.
const MAX_HEADER_BYTES: usize = 100_000_000;
/// In the metadata: `VERSION CHECKSUM` for a graph.
const STAMP: &str = "rankwise.graph";

/// A file in memory, whose header has been checked against its length.
pub struct Container<'a> {
    header: Metadata,
    data: &'a [u8],
}

impl<'a> Container<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let refuse =
            |why: &dyn std::fmt::Display| damaged(format!("not a safetensors file: {why}"));
        let (len, rest) = bytes.split_first_chunk().ok_or_else(|| refuse(&"it is too short"))?;
        let len =
            usize::try_from(u64::from_le_bytes(*len)).ok().filter(|&it| it <= MAX_HEADER_BYTES);
        let parts = len.and_then(|len| rest.split_at_checked(len));
        let (header, data) = parts.ok_or_else(|| refuse(&"its header's length is wrong"))?;
        let header: Metadata = serde_json::from_slice(header).map_err(|error| refuse(&error))?;
        let (listed, present) = (header.data_len(), data.len());
        if listed != present {
            return Err(refuse(&format!("it lists {listed} bytes of tensors, and has {present}")));
        }
        Ok(Self { header, data })
    }

    /// Checks that it is an undamaged graph of this version.
    pub fn check_stamp(&self, version: u32) -> Result<()> {
        let stamp = self.header.metadata().as_ref().and_then(|metadata| metadata.get(STAMP));
        let stamp = stamp.ok_or_else(|| damaged("it holds tensors, but no graph".into()))?;
        let (found, checksum) = stamp.split_once(' ').unwrap_or((stamp, ""));
        if found != version.to_string() {
            return Err(damaged(format!(
                "it has version {found:.20}; this release reads {version}"
            )));
        }
        if checksum != format!("{:08x}", crc32fast::hash(self.data)) {
            return Err(damaged("it is damaged: its checksum is wrong".into()));
        }
        Ok(())
    }

    fn entry(&self, name: &str) -> Result<(&TensorInfo, &'a [u8])> {
        let info = self.header.info(name);
        let entry =
            info.and_then(|it| Some((it, self.data.get(it.data_offsets.0..it.data_offsets.1)?)));
        entry.ok_or_else(|| damaged(format!("it has no tensor named {name:?}")))
    }

    pub fn bytes(&self, name: &str) -> Result<&'a [u8]> {
        Ok(self.entry(name)?.1)
    }

    /// A tensor that must be as `fact` says. It takes no more memory than it does in the file.
    pub fn tensor(&self, name: &str, fact: &Fact, device: &Device) -> Result<Tensor> {
        let (info, bytes) = self.entry(name)?;
        let fits = |shape: &Vec<usize>| {
            stored_form(fact.element_type, shape, bytes.len())
                == Some((info.dtype, info.shape.clone()))
        };
        let shape = fact.fixed_shape().filter(fits).ok_or_else(|| {
            damaged(format!("its {name} is {:?}{:?}, and not {fact}", info.dtype, info.shape))
        })?;
        Ok(Tensor::from_bytes(device, fact.element_type, &shape, bytes)?)
    }
}

pub fn damaged(reason: String) -> Error {
    Error::Format(reason)
}

/// The format has no scales, and no 4-bit integers: those are stored as a row of bytes.
fn stored_form(of: ElementType, shape: &[usize], bytes: usize) -> Option<(Dtype, Vec<usize>)> {
    let Some(dtype) = of.stored_as() else { return Some((Dtype::U8, vec![bytes])) };
    let dtype = match dtype {
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        DType::I8 => Dtype::I8,
        DType::I16 => Dtype::I16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::U8 => Dtype::U8,
        DType::U16 => Dtype::U16,
        DType::U32 => Dtype::U32,
        DType::U64 => Dtype::U64,
        DType::Bool => Dtype::BOOL,
        _ => return None,
    };
    Some((dtype, shape.to_vec()))
}

/// A file's header and its tensors, contiguous in host memory.
pub struct Draft {
    header: Vec<u8>,
    tensors: Vec<Tensor>,
}

impl Draft {
    /// With a `version`, the file is stamped as a graph.
    pub fn new(mut named: Vec<(String, Tensor)>, version: Option<u32>) -> Result<Self> {
        // The widest first, so that each is aligned for readers that map the file.
        named.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.element_type().bits()));
        let (mut infos, mut tensors, mut end) = (Vec::new(), Vec::new(), 0);
        let mut checksum = crc32fast::Hasher::new();
        let host = Device::cpu();
        for (name, tensor) in named {
            let tensor = crate::run::settle(&tensor, &host)?;
            let bytes = tensor.as_ref().bytes()?;
            let form = stored_form(tensor.element_type(), tensor.shape(), bytes.len());
            let (dtype, shape) =
                form.ok_or_else(|| damaged(format!("{tensor:?} can't be saved")))?;
            infos.push((name, TensorInfo { dtype, shape, data_offsets: (end, end + bytes.len()) }));
            end += bytes.len();
            if version.is_some() {
                checksum.update(bytes);
            }
            tensors.push(tensor);
        }
        let checksum = checksum.finalize();
        let stamp = |version| HashMap::from([(STAMP.into(), format!("{version} {checksum:08x}"))]);
        let header =
            Metadata::new(version.map(stamp), infos).map_err(|it| damaged(it.to_string()))?;
        let mut header = serde_json::to_vec(&header).map_err(|it| damaged(it.to_string()))?;
        header.resize(header.len().next_multiple_of(8), b' ');
        if header.len() > MAX_HEADER_BYTES {
            return Err(damaged(format!("the list of tensors is over {MAX_HEADER_BYTES} bytes")));
        }
        Ok(Self { header, tensors })
    }

    pub fn write(&self, to: &mut impl Write) -> io::Result<()> {
        to.write_all(&(self.header.len() as u64).to_le_bytes())?;
        to.write_all(&self.header)?;
        let write = |it: &Tensor| to.write_all(it.as_ref().bytes().map_err(io::Error::other)?);
        self.tensors.iter().try_for_each(write)
    }
}

/// Writes beside `path`, and renames once all is on the disk.
pub fn save(path: &Path, named: Vec<(String, Tensor)>, version: Option<u32>) -> Result<()> {
    let draft = Draft::new(named, version)?;
    let write = || {
        let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref());
        // Not tempfile's own way to open it, which would leave the file for its owner alone.
        let mut file = tempfile::Builder::new().make_in(folder, |it| File::create_new(it))?;
        let mut writer = BufWriter::new(&mut file);
        draft.write(&mut writer)?;
        writer.into_inner()?.as_file().sync_all()?;
        file.persist(path)?;
        File::open(folder)?.sync_all()
    };
    write().map_err(|error| Error::File { action: "write", path: path.into(), error })
}

/// Reads a file, and puts its name into what `parse` has to say about its contents.
pub fn load<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let read = || match fs::metadata(path)?.is_file() {
        true => fs::read(path),
        // A device or a pipe may never end.
        false => Err(io::Error::other("it is not a regular file")),
    };
    let bytes = read().map_err(|error| Error::File { action: "read", path: path.into(), error })?;
    parse(&bytes).map_err(|error| match error {
        Error::Format(reason) => damaged(format!("cannot load {}: {reason}", path.display())),
        error => error,
    })
}
