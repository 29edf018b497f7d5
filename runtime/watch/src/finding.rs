//! What a watch found. As JSON it is a dump's report, so fields may be added, and never renamed.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::operation::Phase;

pub(crate) const VERSION: u32 = 1;
pub(crate) const REPORT: &str = "report.json";

/// The rank, step and node at which a job's numbers went wrong. It prints as a whole sentence.
///
/// # Which node is blamed
///
/// | What happened | The finding names |
/// |---|---|
/// | A node made a NaN from finite inputs | That node, also inside a fusion |
/// | A node overflowed, and a later one made a NaN of that | The node that overflowed |
/// | An input, a scalar or a parameter held a NaN, which reached an output | That source |
/// | A mask met an overflow | The overflow |
/// | A mask alone gave a NaN, as in the softmax of a row that is all masked | The node that made the NaN, and the mask |
/// | It came through a collective | The node on the rank that made it |
/// | The sum of finite shares overflowed | The all-reduce |
/// | Several ranks found something | The earliest step, then the earliest node, then the lowest rank |
///
/// A *mask* is an infinite constant or literal, or a fed `-inf` that stays out of parameters and
/// sums over ranks. An infinity from `log`, or from a node whose infinities were harmless in
/// earlier steps, is the last to be blamed. A hosted engine is one node. A rank with a finding
/// waits up to 10 s for the others to show whether they have an earlier one.
///
/// # Dumps
///
/// A finding leaves a folder `step-S-rank-R` on its rank's host, which only the job's user can
/// read. It holds the tensors as `.npy` files, and `report.json`, which has these fields and a
/// `version`. Once there are 32 dumps in [`Options::folder`](crate::Options::folder), further
/// findings get none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    pub(crate) version: u32,
    /// The rank in the whole job.
    pub rank: usize,
    /// That rank's host. It is empty with no group.
    pub host: String,
    /// The run since the watch was attached, or the step of the probe, from 1. It is 0 before the first.
    pub step: u64,
    /// The function that was running. It is empty for a probe.
    pub function: String,
    /// The node's name, or the name under which the tensor was reported.
    pub node: String,
    /// What the node does, such as `exp` or `input`.
    pub kind: String,
    /// The part of the step, if it is a probe's operation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub phase: Option<Phase>,
    /// The call that made the node, as `file:line:column`. An operation has no column.
    pub location: String,
    /// The text of that line, if its file could be read.
    pub code: Option<String>,
    /// The watch that was hit, as it was written.
    pub watch: String,
    /// What the node did, such as `made a NaN from finite inputs`.
    pub deed: String,
    /// The scalars and literals that it read, each with its name and its value as text.
    pub numbers: Vec<(String, String)>,
    /// The tensors that it read. For a node that reads none, or a threshold, its own value.
    pub tensors: Vec<SavedTensor>,
    /// The dump, on the rank's host.
    pub folder: Option<PathBuf>,
    /// Why there is none.
    pub unsaved: Option<String>,
}

/// A tensor of a [`Finding`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SavedTensor {
    /// The node that gave it.
    pub name: String,
    /// Its type in the job. A file holds `bf16` and quantised values as `f32`.
    pub element_type: String,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// Its `.npy` file in the dump, unless it was over the dump's limit.
    pub file: Option<String>,
}

impl Finding {
    pub(crate) fn new(step: u64, node: String, kind: &str, location: String) -> Self {
        Self {
            version: VERSION,
            rank: 0,
            host: String::new(),
            step,
            function: String::new(),
            node,
            kind: kind.into(),
            phase: None,
            location,
            code: None,
            watch: String::new(),
            deed: String::new(),
            numbers: Vec::new(),
            tensors: Vec::new(),
            folder: None,
            unsaved: None,
        }
    }

    pub(crate) fn without_folder(&self) -> Self {
        Self { folder: None, ..self.clone() }
    }
}

/// What goes before an operation's owner. The children of a `Sequential` have only numbers.
pub(crate) fn noun(owner: &str) -> &'static str {
    if owner.bytes().all(|it| b"0123456789.".contains(&it)) { "module " } else { "" }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, step, node, kind, location, deed, watch, .. } = self;
        let is_operation = self.phase.is_some();
        let noun = if is_operation { noun(node) } else { "" };
        write!(f, "rank {rank}, step {step}: {noun}{node} (")?;
        // A model goes by its class.
        if !is_operation || node.trim_start_matches("the ") != kind {
            write!(f, "{kind}, ")?;
        }
        write!(f, "at {location}) {deed}")?;
        write!(f, ", and the job watches for {watch}")?;
        if let Some(code) = &self.code {
            write!(f, "\n    {code}")?;
        }
        for (name, value) in &self.numbers {
            write!(f, "\n  {name} is {value}")?;
        }
        for SavedTensor { name, element_type, shape, file } in &self.tensors {
            write!(f, "\n  {name}, {element_type}{shape:?}, ")?;
            match (&self.folder, file) {
                (Some(folder), Some(file)) => write!(f, "is in {}", folder.join(file).display())?,
                (Some(_), None) => f.write_str("is over the dump's limit")?,
                (None, _) => f.write_str("is not saved")?,
            }
        }
        match (&self.folder, &self.unsaved) {
            (Some(folder), _) => write!(f, "\n  the report is {}", folder.join(REPORT).display())?,
            (None, reason) => {
                write!(f, "\n  there is no dump: {}", reason.as_deref().unwrap_or("?"))?
            }
        }
        if self.host.is_empty() { Ok(()) } else { write!(f, ", on {}", self.host) }
    }
}

impl std::error::Error for Finding {}
