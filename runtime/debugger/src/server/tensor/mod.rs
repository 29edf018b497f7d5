//! The tensors that ranks have sent, and the ways to look at them.

mod array;
mod grid;
mod slice;
mod store;
mod summary;

use rankwise_devices::DType;
use serde::{Deserialize, Serialize, Serializer};

pub use self::array::{Array, Values};
pub use self::grid::Grid;
pub use self::store::Store;
use self::summary::{Histograms, summarise};
pub use self::summary::{Statistics, compare};
use super::job::Point;
use super::limits::{self, clip};
use crate::proto::{DataType, TensorProto, TensorSummary};

/// One output of a node.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Name {
    pub node: String,
    #[serde(default)]
    pub slot: u32,
}

/// In JSON, what isn't finite is a string that JavaScript's `Number` reads.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Number(pub f64);

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            f64::INFINITY => serializer.serialize_str("Infinity"),
            f64::NEG_INFINITY => serializer.serialize_str("-Infinity"),
            value if value.is_nan() => serializer.serialize_str("NaN"),
            value => serializer.serialize_f64(value),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Held {
    pub id: u64,
    pub rank: u32,
    #[serde(flatten)]
    pub name: Name,
    /// The step that the value is from.
    pub step: u64,
    /// Where the rank was when it sent it.
    #[serde(rename = "takenIn", serialize_with = "step_of")]
    pub taken_at: Point,
    pub is_previous: bool,
    #[serde(flatten)]
    pub content: Content,
}

fn step_of<S: Serializer>(point: &Point, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(point.step)
}

#[derive(Serialize)]
pub struct Content {
    pub dtype: String,
    pub shape: Vec<usize>,
    pub statistics: Option<Statistics>,
    /// This and the array are absent if the value is too large to hold.
    pub histograms: Option<Histograms>,
    #[serde(skip)]
    pub array: Option<Array>,
}

impl Content {
    /// From a tensor's last piece and all its bytes, unless they were more than `limit`.
    pub fn of_value(
        last: &TensorProto,
        bytes: Option<Vec<u8>>,
        limit: usize,
    ) -> Result<Self, String> {
        let name = type_name(last.element_type(), last.data_type());
        let absent = || match last.absent() {
            "" => "the rank holds no such value".to_owned(),
            reason => clip(reason),
        };
        let is_empty = bytes.as_ref().is_some_and(Vec::is_empty);
        let Ok(dtype) = name.parse::<DType>() else {
            return Err(if is_empty { absent() } else { format!("{name} values can't be shown") });
        };
        // MindSpore writes a scalar's shape as [0].
        let shape = shape(if last.dims == [0] && !is_empty { &[] } else { &last.dims })?;
        let size = shape.iter().try_fold(dtype.size(), |size, &axis| size.checked_mul(axis));
        let outline = Self { dtype: name, shape, statistics: None, histograms: None, array: None };
        match (size, bytes) {
            (Some(size), Some(mut bytes)) if size == bytes.len() && last.absent().is_empty() => {
                bytes.shrink_to_fit();
                let array = Array { dtype, shape: outline.shape.clone(), bytes };
                let (statistics, histograms) = summarise(Values::of(&array));
                let (statistics, histograms) = (Some(statistics), Some(histograms));
                Ok(Self { statistics, histograms, array: Some(array), ..outline })
            }
            (Some(size), _) if size > limit => Ok(outline),
            _ if is_empty => Err(absent()),
            _ => Err(format!("the bytes sent are not those of {dtype}{:?}", outline.shape)),
        }
    }

    pub fn of_summary(summary: &TensorSummary) -> Result<Self, String> {
        let (Some(base), Some(statistics)) = (&summary.tensor_base, &summary.statistics) else {
            return Err("the rank has no statistics of it".into());
        };
        Ok(Self {
            dtype: type_name(&base.element_type, base.data_type.try_into().unwrap_or_default()),
            shape: shape(&base.shape)?,
            statistics: Some(statistics.into()),
            histograms: None,
            array: None,
        })
    }
}

fn shape(dims: &[i64]) -> Result<Vec<usize>, String> {
    if dims.len() > limits::AXES {
        return Err(format!("a tensor may have {} axes, not {}", limits::AXES, dims.len()));
    }
    let shape: Option<Vec<usize>> = dims.iter().map(|&size| size.try_into().ok()).collect();
    // An axis of 0 must not hide that the others overflow.
    let fits = |shape: &Vec<usize>| {
        shape.iter().try_fold(1isize, |len, &size| len.checked_mul(size.max(1) as isize)).is_some()
    };
    shape.filter(fits).ok_or_else(|| format!("no tensor has the shape {dims:?}"))
}

/// rankwise's name for a type: the one that was sent, or else that of the protocol's number.
pub fn type_name(sent: &str, number: DataType) -> String {
    if !sent.is_empty() {
        return clip(sent);
    }
    let name = number.as_str_name().trim_start_matches("DT_").to_lowercase();
    name.parse::<DType>().map_or(name, |dtype| dtype.to_string())
}
