//! The conditions that the page offers, and the watchpoints made from them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::graph::{Graph, Label};
use super::limits;

const MOST_NAMES: usize = 256;

#[derive(Serialize)]
pub struct Condition {
    pub id: &'static str,
    label: &'static str,
    /// In their order on the wire, each with the value that the editor starts from.
    pub parameters: &'static [(&'static str, Option<f64>)],
}

const fn condition(
    id: &'static str,
    label: &'static str,
    parameters: &'static [(&'static str, Option<f64>)],
) -> Condition {
    Condition { id, label, parameters }
}

const THRESHOLD: &[(&str, Option<f64>)] = &[("param", None)];
/// These qualify a test, and are none themselves.
const SETTINGS: [&str; 4] =
    ["epsilon", "equal_nan", "range_start_inclusive", "range_end_inclusive"];

#[rustfmt::skip]
pub const CONDITIONS: &[Condition] = &[
    condition("non_finite", "NaN or infinity", &[]),
    condition("nan", "NaN", &[]),
    condition("inf", "Infinity", &[]),
    condition("too_large", "Too large",
        &[("abs_mean_gt", None), ("max_gt", None), ("min_gt", None), ("mean_gt", None)]),
    condition("too_small", "Too small",
        &[("abs_mean_lt", None), ("max_lt", None), ("min_lt", None), ("mean_lt", None)]),
    condition("all_zero", "All zero", &[("zero_percentage_ge", Some(100.0))]),
    condition("range", "Range", &[
        ("range_start_inclusive", None), ("range_end_inclusive", None),
        ("range_percentage_lt", None), ("range_percentage_gt", None),
        ("max_min_lt", None), ("max_min_gt", None)]),
    condition("change_too_large", "Changed too much",
        &[("abs_mean_update_ratio_gt", Some(0.1)), ("epsilon", Some(1e-9))]),
    condition("change_too_small", "Changed too little",
        &[("abs_mean_update_ratio_lt", Some(1e-4)), ("epsilon", Some(1e-9))]),
    condition("not_changed", "Not changed",
        &[("rtol", Some(1e-5)), ("atol", Some(1e-8)), ("equal_nan", None)]),
    condition("initialization", "Badly initialised, before step 1",
        &[("zero_percentage_ge", Some(100.0)), ("max_gt", None), ("min_lt", None)]),
    condition("max_gt", "Maximum above", THRESHOLD),
    condition("max_lt", "Maximum below", THRESHOLD),
    condition("min_gt", "Minimum above", THRESHOLD),
    condition("min_lt", "Minimum below", THRESHOLD),
    condition("max_min_gt", "Spread above", THRESHOLD),
    condition("max_min_lt", "Spread below", THRESHOLD),
    condition("mean_gt", "Mean above", THRESHOLD),
    condition("mean_lt", "Mean below", THRESHOLD),
    condition("sd_gt", "Standard deviation above", THRESHOLD),
    condition("sd_lt", "Standard deviation below", THRESHOLD),
    condition("overflow", "Operator overflow", &[]),
];

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Watchpoint {
    condition: String,
    /// Those left out are disabled.
    #[serde(default)]
    pub parameters: BTreeMap<String, f64>,
    target: Target,
    /// Whether a hit pauses the job, or is only listed.
    pub pauses: bool,
    /// Its names that mean nothing in the job's graphs. They may be typos, or come later.
    #[serde(skip_deserializing)]
    unmatched: Vec<String>,
}

#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum Target {
    All,
    Parameters,
    /// Nodes and scopes. A final `/` tells a scope from a node of the same name.
    Names(Vec<String>),
}

/// A part of a target, as a rank is told of it.
pub enum Covered {
    All,
    Scope(String),
    /// It has no operation if no graph has it yet.
    Node {
        name: String,
        op: Option<String>,
    },
}

impl Watchpoint {
    pub fn condition(&self) -> Option<&'static Condition> {
        CONDITIONS.iter().find(|condition| condition.id == self.condition)
    }

    pub fn label(&self) -> &'static str {
        self.condition().map_or("", |condition| condition.label)
    }

    pub fn tests_the_same(&self, other: &Self) -> bool {
        let is_same_target = match (&self.target, &other.target) {
            (Target::Names(ours), Target::Names(theirs)) => {
                BTreeSet::from_iter(ours) == BTreeSet::from_iter(theirs)
            }
            (ours, theirs) => ours == theirs,
        };
        is_same_target && self.condition == other.condition && self.parameters == other.parameters
    }

    /// A rank tests this only when it is told to check again before its first step.
    pub fn is_for_initial_values(&self) -> bool {
        self.condition == "initialization"
    }

    pub fn check(&self) -> Result<(), String> {
        let Condition { label, parameters, .. } = self
            .condition()
            .ok_or_else(|| format!("no condition is named {:?}", self.condition))?;
        let is_known = |name: &&String| parameters.iter().any(|known| known.0 == **name);
        if let Some(name) = self.parameters.keys().find(|name| !is_known(name)) {
            return Err(format!("\"{label}\" has no parameter {name:?}"));
        }
        if !parameters.is_empty() && self.parameters.keys().all(|it| SETTINGS.contains(&&**it)) {
            return Err(format!("\"{label}\" needs a threshold"));
        }
        let given = |name: &str| self.parameters.get(name);
        let (start, end) = (given("range_start_inclusive"), given("range_end_inclusive"));
        let share = given("range_percentage_lt").or(given("range_percentage_gt"));
        if share.is_some() && start.or(end).is_none() {
            return Err("a share inside a range needs the range's start or end".into());
        }
        if let Some((start, end)) = start.zip(end).filter(|(start, end)| start > end) {
            return Err(format!("the range starts at {start}, after its end at {end}"));
        }
        match &self.target {
            Target::Names(names) if !(1..=MOST_NAMES).contains(&names.len()) => {
                Err(format!("name 1 to {MOST_NAMES} nodes or scopes, not {}", names.len()))
            }
            Target::Names(names) if names.iter().any(|name| name.len() > limits::TEXT) => {
                Err(format!("a name may have {} bytes", limits::TEXT))
            }
            _ => Ok(()),
        }
    }

    pub fn match_names(&mut self, graphs: &[Arc<Graph>]) {
        let Target::Names(names) = &self.target else { return };
        let is_unmatched = |name: &&String| {
            !graphs.is_empty() && label_of(name, graphs).is_none() && !is_scope(name, graphs)
        };
        self.unmatched = names.iter().filter(is_unmatched).cloned().collect();
    }

    /// MindSpore's client knows no scope but `*`, so it gets a scope's nodes.
    pub fn covered(&self, graphs: &[Arc<Graph>], knows_scopes: bool) -> Vec<Covered> {
        let node = |name: &String, op: Option<&String>| Covered::Node {
            name: name.clone(),
            op: op.cloned(),
        };
        let matching = |is_wanted: &dyn Fn(&str, &str) -> bool| {
            let nodes = graphs.iter().flat_map(|graph| &graph.nodes);
            let wanted = nodes.filter(|(name, label)| is_wanted(name, &label.op));
            let by_name = BTreeMap::from_iter(wanted.map(|(name, label)| (name, &label.op)));
            Vec::from_iter(by_name.into_iter().map(|(name, op)| node(name, Some(op))))
        };
        let named = |name: &String| match label_of(name, graphs) {
            Some(label) => vec![node(name, Some(&label.op))],
            None if !name.ends_with('/') && !is_scope(name, graphs) => vec![node(name, None)],
            None if knows_scopes => vec![Covered::Scope(name.trim_end_matches('/').into())],
            None => matching(&|node, _| is_under(node, name)),
        };
        match &self.target {
            Target::All => vec![Covered::All],
            Target::Parameters => matching(&|_, op| op == "Parameter"),
            Target::Names(names) => names.iter().flat_map(named).collect(),
        }
    }
}

fn label_of<'a>(node: &str, graphs: &'a [Arc<Graph>]) -> Option<&'a Label> {
    graphs.iter().find_map(|graph| graph.nodes.get(node))
}

fn is_under(node: &str, scope: &str) -> bool {
    node.strip_prefix(scope.trim_end_matches('/')).is_some_and(|rest| rest.starts_with('/'))
}

fn is_scope(name: &str, graphs: &[Arc<Graph>]) -> bool {
    graphs.iter().flat_map(|graph| graph.nodes.keys()).any(|node| is_under(node, name))
}
