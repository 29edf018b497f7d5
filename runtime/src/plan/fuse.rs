//! Gathers elementwise operations and reductions into kernels.
//!
//! Items are visited from last to first. A unit runs at the place of its last item. An item may
//! join the earliest unit that reads it: every other reader runs later still, so the order stays
//! valid and no cycle can form. If it has other readers, it becomes one more output of the kernel.

use rankwise_jit::Op;

use super::item::{Action, Compute, Flow, Item, ItemId};

/// Bounds the time that the C compiler takes over one kernel, and the registers that it needs.
const MAX_MEMBERS: usize = 64;

/// Items that run as one step.
#[derive(Debug)]
pub struct Unit {
    /// In order.
    pub members: Vec<ItemId>,
    /// The members that are put into memory.
    pub outputs: Vec<ItemId>,
    /// For a kernel, the shape that it iterates over.
    pub shape: Option<Vec<usize>>,
    /// The axis of its reductions.
    pub axis: Option<usize>,
}

/// Who reads an item's memory. Units are numbered backwards, so the highest runs first.
#[derive(Clone, Copy, Default)]
struct Readers {
    earliest: Option<usize>,
    /// Whether the earliest reads it through a view, which it can't do within a kernel.
    is_viewed: bool,
    has_others: bool,
}

impl Readers {
    fn add(&mut self, unit: usize, is_view: bool) {
        self.has_others |= self.earliest.is_some_and(|earliest| earliest != unit);
        if self.earliest < Some(unit) {
            (self.earliest, self.is_viewed) = (Some(unit), is_view);
        } else if self.earliest == Some(unit) {
            self.is_viewed |= is_view;
        }
    }
}

/// The units, in the order in which they run.
pub fn fuse(flow: &Flow, optimize: bool) -> Vec<Unit> {
    let mut readers = vec![Readers::default(); flow.items.len()];
    let mut stands_alone = vec![!optimize; flow.items.len()];
    flow.kept().for_each(|item| readers[flow.storage(item)].has_others = true);
    flow.watched.iter().for_each(|&item| stands_alone[flow.storage(item)] = true);
    let lines = lines(flow);

    let mut units: Vec<Unit> = Vec::new();
    for (id, item) in flow.items.iter().enumerate().rev() {
        use Action::*;
        if matches!(item.action, Source(_) | Number(_) | View | EngineOutput(_)) {
            continue;
        }
        let Readers { earliest, is_viewed, has_others } = readers[id];
        let host = earliest.filter(|&unit| {
            let fits = || fits(flow, &units[unit], item, has_others, lines[id]);
            !is_viewed && !stands_alone[id] && fits()
        });
        let number = host.unwrap_or_else(|| {
            let shape = matches!(item.action, Compute(_)).then(|| extent(flow, item).to_vec());
            units.push(Unit { members: Vec::new(), outputs: Vec::new(), shape, axis: None });
            units.len() - 1
        });
        let unit = &mut units[number];
        unit.axis = unit.axis.or(reduced_axis(item));
        let is_output = |&next: &ItemId| matches!(flow.items[next].action, EngineOutput(_));
        unit.outputs.extend((id + 1..flow.items.len()).take_while(is_output));
        unit.outputs.extend((host.is_none() || has_others).then_some(id));
        unit.members.push(id);
        for &input in &item.inputs {
            let storage = flow.storage(input);
            readers[storage].add(number, storage != input);
        }
    }
    units.reverse();
    for unit in &mut units {
        unit.members.reverse();
        unit.outputs.sort_unstable();
    }
    units
}

pub fn reduced_axis(item: &Item) -> Option<usize> {
    match item.action {
        Action::Compute(Compute::Reduce(_, axis)) => Some(axis),
        _ => None,
    }
}

/// The shape that an item iterates over.
pub fn extent<'a>(flow: &'a Flow, item: &'a Item) -> &'a [usize] {
    if reduced_axis(item).is_some() { flow.items[item.inputs[0]].shape() } else { item.shape() }
}

/// For each item that is made of reductions along one axis and of numbers alone, that axis. A
/// kernel computes such an item once for each line, and not for each element.
fn lines(flow: &Flow) -> Vec<Option<usize>> {
    let mut lines: Vec<Option<usize>> = Vec::with_capacity(flow.items.len());
    for item in &flow.items {
        let is_tensor = |&&input: &&ItemId| !matches!(flow.items[input].action, Action::Number(_));
        let mut axes = item.inputs.iter().filter(is_tensor).map(|&input| lines[input]);
        let shared = axes.next().flatten().filter(|&first| axes.all(|axis| axis == Some(first)));
        let inherited = shared.filter(|_| matches!(item.action, Action::Compute(_)));
        lines.push(reduced_axis(item).or(inherited));
    }
    lines
}

fn fits(flow: &Flow, unit: &Unit, item: &Item, is_output: bool, line: Option<usize>) -> bool {
    let (Some(shape), Action::Compute(compute)) = (&unit.shape, &item.action) else { return false };
    let takes_axis = |axis| unit.axis.is_none_or(|own| own == axis);
    if unit.members.len() >= MAX_MEMBERS {
        return false;
    }
    if extent(flow, item) == shape {
        return reduced_axis(item).is_none_or(takes_axis);
    }
    // A smaller item would be computed again for every element, so it has to be nearly free.
    let is_cheap = matches!(
        compute,
        Compute::Cast | Compute::Apply(Op::Add | Op::Sub | Op::Mul | Op::Div | Op::Negate)
    );
    let is_line = line.is_some_and(|axis| {
        let size = |at| if at == axis { 1 } else { shape[at] };
        takes_axis(axis) && item.shape().iter().copied().eq((0..shape.len()).map(size))
    });
    !is_output && reduced_axis(item).is_none() && (is_line || (is_cheap && item.shape().is_empty()))
}
