//! What a server may ask for at any time: where the rank is, and its last two steps' values.

use std::collections::{HashMap, VecDeque};

use rankwise_collectives::Brake;
use rankwise_devices::Tensor;
use rankwise_runtime::{Absence, NodeId, Recording, ValueId};

use super::outline::{Dialect, Outline};
use crate::model::{Name, Point};

#[derive(Debug)]
pub(super) enum Values {
    Recorded(Recording),
    Reported(Reported),
}

/// A probe's tensors by their nodes. `None` stands for one that was over the limit.
#[derive(Debug, Default)]
pub(super) struct Reported {
    pub tensors: HashMap<usize, Option<Tensor>>,
    /// The parameters, as the optimiser has left them.
    pub updated: HashMap<usize, Option<Tensor>>,
    pub is_complete: bool,
}

/// One step's values.
#[derive(Debug)]
pub(super) struct Frame {
    pub step: u64,
    pub values: Values,
    /// The origins of NaNs and infinities with their inputs, which are kept beyond the limit.
    pub evidence: HashMap<ValueId, Tensor>,
}

impl Frame {
    pub fn new(step: u64, values: Values) -> Self {
        Self { step, values, evidence: HashMap::new() }
    }

    fn reported(&self) -> Option<&Reported> {
        let Values::Reported(reported) = &self.values else { return None };
        Some(reported)
    }
}

#[derive(Debug)]
pub(super) struct Graph {
    pub outline: Outline,
    pub last: Option<Frame>,
    pub now: Option<Frame>,
    /// Between steps: the parameters, as the last has left them.
    pub settled: Option<Frame>,
}

impl Graph {
    /// The value with its step, or why there is none.
    pub fn value(&self, value: ValueId, is_previous: bool) -> Result<(Tensor, u64), String> {
        if let Some(found) = self.parameter(value.node.0, is_previous) {
            return Ok(found);
        }
        let is_settled = self.settled.is_some()
            && (self.now.is_none() || self.outline.entries[value.node.0].is_parameter());
        let frame = match (is_settled, is_previous) {
            (true, false) => &self.settled,
            (true, true) | (false, false) => &self.now,
            (false, true) => &self.last,
        };
        let frame = frame.as_ref().ok_or("no step has computed it yet")?;
        let found = match &frame.values {
            Values::Recorded(recording) => recording.find(value).map_err(|it| it.to_string())?,
            Values::Reported(all) => match all.tensors.get(&value.node.0) {
                // What is left of such a parameter is not the value that is asked for.
                Some(_) if !is_previous && all.updated.contains_key(&value.node.0) => {
                    Err(Absence::LeftOut)
                }
                Some(copy) => copy.clone().ok_or(Absence::LeftOut),
                None if all.is_complete => {
                    return Err(format!("step {} did not compute it", frame.step));
                }
                None => Err(Absence::NotReached),
            },
        };
        let step = frame.step - u64::from(is_settled && is_previous);
        match found.or_else(|absence| frame.evidence.get(&value).cloned().ok_or(absence)) {
            Ok(tensor) => Ok((tensor, step)),
            Err(_) if step == 0 => Err("no step has computed it yet".into()),
            Err(Absence::NotReached) => Err(format!("step {step} has not come to it")),
            Err(absence) => Err(format!("in step {step}, {absence}")),
        }
    }

    /// Whether the optimiser has changed a reported parameter in this step.
    pub fn is_updated(&self, node: usize) -> bool {
        self.now.as_ref().and_then(Frame::reported).is_some_and(|it| it.updated.contains_key(&node))
    }

    /// A reported parameter that has been updated in this step, or has yet to be used in it.
    fn parameter(&self, node: usize, is_previous: bool) -> Option<(Tensor, u64)> {
        let (step, now) = (self.now.as_ref()?.step, self.now.as_ref()?.reported()?);
        let (copy, step) = match (now.updated.get(&node), is_previous) {
            (Some(_), true) => (now.tensors.get(&node)?, step - 1),
            (Some(updated), false) => (updated, step),
            (None, false) if !now.tensors.contains_key(&node) => {
                let last = self.last.as_ref()?.reported()?;
                let last = last.updated.get(&node).or(last.tensors.get(&node));
                (last.filter(|_| self.outline.entries[node].is_parameter())?, step)
            }
            (None, _) => return None,
        };
        Some((copy.clone()?, step))
    }

    pub fn forget(&mut self) {
        (self.last, self.now, self.settled) = (None, None, None);
    }

    pub fn begin(&mut self, frame: Frame) {
        self.last = self.now.replace(frame);
        self.settled = None;
    }
}

#[derive(Debug, Default)]
pub(super) struct Held {
    pub dialect: Dialect,
    pub graphs: Vec<Graph>,
    pub at: Point,
    /// The node that has just run.
    pub node: String,
    /// The collectives that have started and not ended.
    pub collectives: VecDeque<String>,
    pub stop_at: Option<Point>,
    pub is_ended: bool,
    /// Of the group that the rank is in now.
    pub brake: Option<Brake>,
}

impl Held {
    pub fn is_stop_due(&self) -> bool {
        self.stop_at.is_some_and(|stop| self.at >= stop)
    }

    /// The graph and the node that a server means.
    pub fn find(&self, name: &str) -> Option<(usize, usize)> {
        let mut graphs = self.graphs.iter().enumerate();
        graphs.find_map(|(number, graph)| Some((number, graph.outline.find(name, self.dialect)?)))
    }

    pub fn look_up(&self, name: &Name, is_previous: bool) -> Result<(Tensor, u64), String> {
        let (graph, node) = self.find(&name.node).ok_or("the job has no such node")?;
        let (graph, output) = (&self.graphs[graph], name.slot as usize);
        if output >= graph.outline.entries[node].outputs.len() {
            return Err(format!("the node has no output {output}"));
        }
        graph.value(ValueId { node: NodeId(node), output }, is_previous)
    }
}
