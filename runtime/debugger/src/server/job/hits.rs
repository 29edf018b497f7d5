//! A hit, and the list of those that are kept.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::model::Name;
use crate::server::graph::Label;
use crate::server::limits;
use crate::server::tensor::{Number, Statistics};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Hit {
    /// Counts arrivals.
    pub id: u64,
    pub rank: u32,
    pub step: u64,
    #[serde(skip)]
    pub order: u64,
    #[serde(flatten)]
    pub label: Label,
    pub watchpoint: i32,
    pub condition: &'static str,
    pub is_origin: bool,
    pub is_passed_on: bool,
    pub error_code: i32,
    /// The parameters that hit: the name, the threshold and the value found.
    pub findings: Vec<(String, Number, Number)>,
    pub statistics: Option<Statistics>,
    /// The one that hit, then those that its node read.
    pub tensors: Vec<Evidence>,
}

#[derive(Serialize)]
pub struct Evidence {
    #[serde(flatten)]
    pub name: Name,
    /// Its id in the store, once it has been fetched.
    pub id: Option<u64>,
}

impl Hit {
    pub(super) fn is_repeated_by(&self, other: &Self) -> bool {
        (self.rank, self.step, self.watchpoint) == (other.rank, other.step, other.watchpoint)
            && self.tensors[0].name == other.tensors[0].name
    }
}

#[derive(Default)]
pub struct Hits {
    /// In the order of arrival.
    pub(super) list: Vec<Hit>,
    pub dropped: u64,
    /// Rises with every change.
    pub version: u64,
    /// The earliest that has paused the job since the user's last order.
    pub pausing: Option<u64>,
    /// When the user last let the job go on: the latest id, and the id, step and order of the origin shown.
    pub(super) seen: (u64, Option<(u64, u64, u64)>),
    /// For each watchpoint, the last step in which it hit.
    pub(super) last_steps: BTreeMap<i32, u64>,
}

impl Hits {
    pub fn clear(&mut self) {
        *self = Self { version: self.version + 1, ..Self::default() };
    }

    /// When full, it keeps the first half, the origins and the latest.
    pub(super) fn push(&mut self, mut hit: Hit) -> u64 {
        if self.list.len() == limits::HITS {
            let half = limits::HITS / 2;
            let spared = self.list[half..].iter().position(|hit| !hit.is_origin);
            self.list.remove(half + spared.unwrap_or(0));
            self.dropped += 1;
        }
        self.version += 1;
        hit.id = self.version;
        self.list.push(hit);
        self.version
    }

    pub(super) fn attach(&mut self, hit: u64, place: usize, tensor: u64) {
        if let Ok(found) = self.list.binary_search_by_key(&hit, |hit| hit.id) {
            self.list[found].tensors[place].id = Some(tensor);
            self.version += 1;
        }
    }
}
