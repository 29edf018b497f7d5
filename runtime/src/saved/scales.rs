//! The scales and zero points of a file's quantised tensors, for which safetensors has no place.
//!
//! A quantised tensor holds its integers: 8-bit ones as `I8` or `U8`, and 4-bit ones as one row of
//! `U8`, two to a byte, the first in the low half. The metadata's key `rankwise.quantization` has
//! the version, a space, and a JSON object with an entry for each:
//!
//! ```json
//! {"b": {"type": {"kind": "u4", "scale": "0.5", "zero_point": 1}, "shape": [2, 3]}}
//! ```

use std::collections::{BTreeMap, HashMap};

use rankwise_devices::{DType, ElementType};
use serde::{Deserialize, Serialize};

use super::version::after_version;
use crate::{Error, Fact, Result, codec};

const VERSION: u32 = 1;
/// In the metadata: `VERSION JSON`.
const KEY: &str = "rankwise.quantization";

/// The type and shape of each quantised tensor. The file's other tensors are plain.
#[derive(Serialize, Deserialize)]
pub struct Scales(BTreeMap<String, Entry>);

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    #[serde(rename = "type", with = "codec::element_type")]
    element_type: ElementType,
    /// A 4-bit tensor is stored without it.
    shape: Vec<usize>,
}

impl Entry {
    fn of(fact: &Fact) -> Option<Self> {
        let element_type = Some(fact.element_type).filter(|it| it.dtype().is_none())?;
        Some(Self { element_type, shape: fact.fixed_shape()? })
    }
}

impl Scales {
    pub fn of(tensors: impl IntoIterator<Item = (String, Fact)>) -> Self {
        let entry = |(name, fact): (String, Fact)| Some((name, Entry::of(&fact)?));
        Self(tensors.into_iter().filter_map(entry).collect())
    }

    /// The metadata for these tensors. There is none unless one could be taken for a quantised one.
    pub fn metadata(tensors: Vec<(String, Fact)>) -> Result<Option<(String, String)>> {
        let is_bytes = |it: ElementType| matches!(it.dtype(), None | Some(DType::I8 | DType::U8));
        if !tensors.iter().any(|(_, fact)| is_bytes(fact.element_type)) {
            return Ok(None);
        }
        let text = serde_json::to_string(&Self::of(tensors))
            .map_err(|it| Error::Format(it.to_string()))?;
        Ok(Some((KEY.into(), format!("{VERSION} {text}"))))
    }

    /// `None` if the file doesn't say, as one from another program.
    pub fn read(metadata: Option<&HashMap<String, String>>) -> Result<Option<Self>> {
        let Some(value) = metadata.and_then(|it| it.get(KEY)) else { return Ok(None) };
        let text = after_version(value, VERSION)?;
        serde_json::from_str(text)
            .map_err(|it| Error::Format(format!("its scales can't be read: {it}")))
    }

    /// Checks that the integers of a tensor stand for the numbers that `fact` takes them for.
    pub fn check(&self, name: &str, fact: &Fact) -> Result<()> {
        let stored = match self.0.get(name) {
            stored if stored == Entry::of(fact).as_ref() => return Ok(()),
            Some(Entry { element_type, shape }) => format!("{element_type}{shape:?}"),
            None => "plain integers".into(),
        };
        Err(Error::Format(format!("its {name} is {stored}, and not {fact}")))
    }
}
