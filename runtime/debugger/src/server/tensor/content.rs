//! What the server has of one tensor.

use serde::{Serialize, Serializer};

use super::array::{Array, Values};
use super::summary::{Histograms, Statistics, summarise};
use crate::model::{Name, Point};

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
    pub fn of(array: Array) -> Self {
        let (statistics, histograms) = summarise(Values::of(&array));
        let outline = Self::outline(array.dtype.to_string(), array.shape.clone(), Some(statistics));
        Self { histograms: Some(histograms), array: Some(array), ..outline }
    }

    /// Of a value that is not held.
    pub fn outline(dtype: String, shape: Vec<usize>, statistics: Option<Statistics>) -> Self {
        Self { dtype, shape, statistics, histograms: None, array: None }
    }
}
