//! Safetensors files, which hold both weights and whole graphs.

use std::collections::HashMap;
use std::io::{self, Write};
use std::ops::Range;

use rankwise_devices::{Device, ElementType, Tensor};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::scales::Scales;
use super::version::after_version;
use crate::packed::packed_on;
use crate::{Error, Fact, Result, optimizer};

const _: () = assert!(cfg!(target_endian = "little"), "safetensors are little-endian");

/// The limit that other readers have.
const MAX_HEADER_BYTES: usize = 100_000_000;
/// In the metadata: `VERSION CHECKSUM` for a graph.
pub const STAMP: &str = "rankwise.graph";

/// A file's list of tensors, which has been checked against its length.
pub struct Header {
    tensors: Metadata,
    scales: Option<Scales>,
}

fn not_safetensors(why: impl std::fmt::Display) -> Error {
    Error::Format(format!("not a safetensors file: {why}"))
}

impl Header {
    /// How many bytes of it follow the first 8 of a file.
    pub fn len(file: &[u8]) -> Result<usize> {
        let len = file.first_chunk().ok_or_else(|| not_safetensors("it is too short"))?;
        let len =
            usize::try_from(u64::from_le_bytes(*len)).ok().filter(|&it| it <= MAX_HEADER_BYTES);
        len.ok_or_else(|| not_safetensors("its header's length is wrong"))
    }

    /// `present` bytes follow the header, with which `file` starts.
    pub fn parse(file: &[u8], present: u64) -> Result<Self> {
        let text = file.get(8..8 + Self::len(file)?);
        let text = text.ok_or_else(|| not_safetensors("its header's length is wrong"))?;
        let header: Metadata = serde_json::from_slice(text).map_err(not_safetensors)?;
        let listed = header.data_len() as u64;
        if listed != present {
            return Err(not_safetensors(format!(
                "it lists {listed} bytes of tensors, and has {present}"
            )));
        }
        Ok(Self { scales: Scales::read(header.metadata().as_ref())?, tensors: header })
    }

    fn metadata(&self, key: &str) -> Option<&str> {
        Some(self.tensors.metadata().as_ref()?.get(key)?)
    }

    /// The checksum in the stamp under `key`, which must be of this version or an earlier one.
    pub fn stamp(&self, key: &str, version: u32, if_missing: &str) -> Result<&str> {
        after_version(self.metadata(key).ok_or_else(|| Error::Format(if_missing.into()))?, version)
    }

    /// Whether the tensor of this name is left out because it is zero.
    pub fn omits(&self, name: &str) -> bool {
        optimizer::is_remainder(name) && self.tensors.info(name).is_none()
    }

    fn entry(&self, name: &str) -> Result<(&TensorInfo, Range<usize>)> {
        let is_inside = |it: &&TensorInfo| {
            it.data_offsets.0 <= it.data_offsets.1 && it.data_offsets.1 <= self.tensors.data_len()
        };
        let info = self.tensors.info(name).filter(is_inside);
        let info = info.ok_or_else(|| Error::Format(format!("it has no tensor named {name:?}")))?;
        Ok((info, info.data_offsets.0..info.data_offsets.1))
    }

    /// The place after the header, and the shape, of a tensor that must be as `fact` says.
    pub fn locate(&self, name: &str, fact: &Fact) -> Result<(Range<usize>, Vec<usize>)> {
        let (info, place) = self.entry(name)?;
        let fits = |shape: &Vec<usize>| {
            stored_form(fact.element_type, shape, place.len())
                == Some((info.dtype, info.shape.clone()))
        };
        let shape = fact.fixed_shape().filter(fits).ok_or_else(|| {
            Error::Format(format!("its {name} is {:?}{:?}, and not {fact}", info.dtype, info.shape))
        })?;
        self.scales.as_ref().map_or(Ok(()), |scales| scales.check(name, fact))?;
        Ok((place, shape))
    }
}

pub fn check_sum(stamped: &str, computed: u32) -> Result<()> {
    let wrong = || Error::Format("it is damaged: its checksum is wrong".into());
    (stamped == format!("{computed:08x}")).then_some(()).ok_or_else(wrong)
}

/// A file in memory.
pub struct Container<'a> {
    header: Header,
    data: &'a [u8],
}

impl<'a> Container<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let data = bytes.get(8 + Header::len(bytes)?..).unwrap_or_default();
        Ok(Self { header: Header::parse(bytes, data.len() as u64)?, data })
    }

    pub fn has_stamp(&self, key: &str) -> bool {
        self.header.metadata(key).is_some()
    }

    /// Checks that it has this [stamp](Header::stamp), and is undamaged.
    pub fn check_stamp(&self, key: &str, version: u32, if_missing: &str) -> Result<()> {
        check_sum(self.header.stamp(key, version, if_missing)?, crc32fast::hash(self.data))
    }

    pub fn set_scales(&mut self, scales: Scales) {
        self.header.scales = Some(scales);
    }

    pub fn bytes(&self, name: &str) -> Result<&'a [u8]> {
        Ok(&self.data[self.header.entry(name)?.1])
    }

    /// A tensor that must be as `fact` says. It takes no more memory than it does in the file.
    pub fn tensor(&self, name: &str, fact: &Fact, device: &Device) -> Result<Tensor> {
        let (place, shape) = self.header.locate(name, fact)?;
        Ok(Tensor::from_bytes(device, fact.element_type, &shape, &self.data[place])?)
    }

    /// [`tensor`](Self::tensor) for a session's parameter, which the file may [omit](Header::omits).
    pub fn parameter(&self, name: &str, fact: &Fact, device: &Device) -> Result<Tensor> {
        match fact.fixed_shape().filter(|_| self.header.omits(name)) {
            Some(shape) => Ok(Tensor::zeros(device, fact.element_type, &shape)?),
            None => self.tensor(name, fact, device),
        }
    }
}

/// The format has no scales, and no 4-bit integers: those are stored as a row of bytes.
fn stored_form(of: ElementType, shape: &[usize], bytes: usize) -> Option<(Dtype, Vec<usize>)> {
    let Some(dtype) = of.stored_as() else { return Some((Dtype::U8, vec![bytes])) };
    // It names dtypes as we do, but in capitals.
    let dtype = serde_json::from_value(dtype.to_string().to_uppercase().into()).ok()?;
    Some((dtype, shape.to_vec()))
}

/// The entry of a tensor of a fixed shape, whose bytes begin at `start`.
pub fn describe(fact: &Fact, start: usize) -> Result<TensorInfo> {
    let info = || {
        let shape = fact.fixed_shape()?;
        let bytes = fact.element_type.bytes(shape.iter().product())?;
        let (dtype, shape) = stored_form(fact.element_type, &shape, bytes)?;
        Some(TensorInfo { dtype, shape, data_offsets: (start, start.checked_add(bytes)?) })
    };
    info().ok_or_else(|| Error::Format(format!("{fact} can't be saved")))
}

/// All that comes before a file's tensors.
pub fn encode_header(
    metadata: Option<HashMap<String, String>>,
    tensors: Vec<(String, TensorInfo)>,
) -> Result<Vec<u8>> {
    let header = Metadata::new(metadata, tensors).map_err(|it| Error::Format(it.to_string()))?;
    let mut header = serde_json::to_vec(&header).map_err(|it| Error::Format(it.to_string()))?;
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() > MAX_HEADER_BYTES {
        return Err(Error::Format(format!("the list of tensors is over {MAX_HEADER_BYTES} bytes")));
    }
    Ok([&(header.len() as u64).to_le_bytes()[..], &header].concat())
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
        let facts = Vec::from_iter(named.iter().map(|(name, it)| (name.clone(), Fact::of(it))));
        let (mut infos, mut tensors, mut end) = (Vec::new(), Vec::new(), 0);
        let mut checksum = crc32fast::Hasher::new();
        let host = Device::cpu();
        for (name, tensor) in named {
            let tensor = packed_on(&tensor, &host)?;
            let info = describe(&Fact::of(&tensor), end)?;
            end = info.data_offsets.1;
            infos.push((name, info));
            if version.is_some() {
                checksum.update(tensor.as_ref().bytes()?);
            }
            tensors.push(tensor);
        }
        let metadata = match version {
            // A graph has its parameters' types in its text.
            Some(version) => Some((STAMP.into(), format!("{version} {:08x}", checksum.finalize()))),
            None => Scales::metadata(facts)?,
        };
        Ok(Self { header: encode_header(metadata.map(|it| HashMap::from([it])), infos)?, tensors })
    }

    pub fn write(&self, to: &mut impl Write) -> io::Result<()> {
        to.write_all(&self.header)?;
        let write = |it: &Tensor| to.write_all(it.as_ref().bytes().map_err(io::Error::other)?);
        self.tensors.iter().try_for_each(write)
    }
}
