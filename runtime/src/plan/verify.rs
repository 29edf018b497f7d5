//! Checks what each pass left, by rules that don't share its reasoning.

use std::collections::{BTreeMap, HashSet};

use rankwise_devices::broadcast_shapes;

use super::fuse::{Unit, extent, reduced_axis};
use super::item::{Action, Compute, Flow, Item, ItemId};
use super::memory::{Block, Place, Placement};
use super::steps::{Step, Task};
use crate::error::require;

/// Operands come first, and have the types and shapes that their readers need.
pub fn flow(flow: &Flow) -> Result<(), String> {
    for (id, item) in flow.items.iter().enumerate() {
        require!(item.inputs.iter().all(|&input| input < id), "item {id} reads ahead");
        let inputs = Vec::from_iter(item.inputs.iter().map(|&input| &flow.items[input]));
        require!(is_sound(item, &inputs), "item {id} doesn't fit its operands: {item:?}");
    }
    for id in flow.kept().chain(flow.updates.iter().map(|&(old, _)| old)) {
        let is_stored = |item: &Item| !matches!(item.action, Action::Number(_));
        require!(flow.items.get(id).is_some_and(is_stored), "the result {id} is not in memory");
    }
    Ok(())
}

fn is_sound(item: &Item, inputs: &[&Item]) -> bool {
    let has_number = inputs.iter().any(|input| matches!(input.action, Action::Number(_)));
    let is_alike = |input: &Item| input.element_type == item.element_type;
    let fits = match (&item.action, inputs) {
        (Action::View, [whole]) => {
            let is_inside = item.layout.is_empty() || item.layout.span().end <= whole.layout.len();
            let has_same_size = item.element_type.bits() == whole.element_type.bits();
            return is_inside && has_same_size && whole.action != Action::View && !has_number;
        }
        (Action::Source(_) | Action::Number(_) | Action::Positions, []) => true,
        (&Action::Compute(Compute::Reduce(_, axis)), [x]) => {
            let size = |(at, &size): (usize, _)| if at == axis { 1 } else { size };
            is_alike(x) && x.shape().iter().enumerate().map(size).eq(item.shape().iter().copied())
        }
        (Action::Compute(compute), [_, ..]) => {
            let shape = inputs.iter().try_fold(vec![], |all, x| broadcast_shapes(&all, x.shape()));
            let dtypes = Vec::from_iter(inputs.iter().map(|input| input.dtype()));
            let gives_type = match compute {
                Compute::Apply(op) => op.result_dtype(&dtypes).is_ok_and(|it| it == item.dtype()),
                _ => inputs.len() == 1,
            };
            gives_type && shape.is_ok_and(|shape| shape == item.shape())
        }
        (Action::Copy { windows, .. }, _) => {
            let shapes = windows.iter().map(|window| window.shape());
            inputs.iter().all(|x| is_alike(x)) && shapes.eq(inputs.iter().map(|x| x.shape()))
        }
        (Action::Matmul, [a, b]) => match (a.shape(), b.shape(), item.shape()) {
            ([.., m, k], [.., l, n], [.., p, q]) => is_alike(a) && (m, k, n) == (p, l, q),
            _ => false,
        },
        (Action::Lookup | Action::Scatter | Action::Pick, [x, indices]) => {
            is_alike(x) && x.layout.is_contiguous() && indices.layout.is_contiguous()
        }
        (Action::Repack, [x]) => x.layout.is_contiguous() && x.shape() == item.shape(),
        (Action::Collective(_), [x]) => is_alike(x),
        (&Action::Update { targets, .. }, [gradient, rest @ ..]) => {
            let len = item.layout.len();
            let suits = |operand: &&Item| [1, len].contains(&operand.layout.len());
            inputs.iter().all(|input| input.layout.is_contiguous())
                && gradient.shape() == item.shape()
                && rest.first().is_some_and(|old| is_alike(old) && old.shape() == item.shape())
                && rest.get(targets..).is_some_and(|operands| operands.iter().all(suits))
        }
        (Action::Engine { .. }, _) => inputs.iter().all(|input| input.layout.is_contiguous()),
        (Action::EngineOutput(_), [maker]) => {
            matches!(maker.action, Action::Engine { .. } | Action::Update { .. })
        }
        _ => false,
    };
    fits && item.layout.is_contiguous() && (item.action.reads_numbers() || !has_number)
}

/// Each unit reads only its own members and what earlier ones have stored.
pub fn units(flow: &Flow, units: &[Unit]) -> Result<(), String> {
    let is_given = |item: &Item| matches!(item.action, Action::Source(_) | Action::Number(_));
    let mut is_stored = Vec::from_iter(flow.items.iter().map(is_given));
    for unit in units {
        for (at, &id) in unit.members.iter().enumerate() {
            let item = &flow.items[id];
            let is_ready =
                |&it: &ItemId| is_stored[flow.storage(it)] || unit.members[..at].contains(&it);
            require!(item.inputs.iter().all(is_ready), "item {id} runs before an operand");
            let (Some(shape), axis) = (&unit.shape, reduced_axis(item)) else { continue };
            let needs_all = axis.is_some() || unit.outputs.contains(&id);
            require!(!needs_all || extent(flow, item) == shape, "item {id} is in a wrong shape");
            require!(axis.is_none() || axis == unit.axis, "item {id} reduces along a wrong axis");
        }
        for &id in &unit.outputs {
            require!(!std::mem::replace(&mut is_stored[id], true), "item {id} is stored twice");
        }
    }
    match flow.kept().find(|&id| !is_stored[flow.storage(id)]) {
        Some(id) => Err(format!("the result {id} is never stored")),
        None => Ok(()),
    }
}

/// Plays the steps through, noting which item each byte holds. Whatever a step reads must still be
/// there after its writes, so no step's writes overlap its reads, each other, or a buffer in flight.
pub fn memory(flow: &Flow, steps: &[Step], placement: &Placement) -> Result<(), String> {
    let mut contents = Contents { flow, placement, ranges: BTreeMap::new() };
    for (id, item) in flow.items.iter().enumerate() {
        if matches!(item.action, Action::Source(_)) {
            contents.write(id)?;
        }
    }
    let mut in_flight = HashSet::<ItemId>::new();
    for step in steps {
        let is_finish = matches!(step.task, Task::Finish);
        require!(
            !is_finish || step.writes.iter().all(|id| in_flight.remove(id)),
            "{step:?} ends nothing"
        );
        let replaced = step.replaces.iter().map(|(_, old)| old);
        replaced.clone().try_for_each(|&old| contents.check(old))?;
        for &id in step.writes.iter().filter(|_| !is_finish) {
            let block = placement.blocks[contents.write(id)?.block];
            require!(!matches!(block, Block::Source(_)), "item {id} overwrites a source");
        }
        step.reads.iter().chain(&step.writes).try_for_each(|&id| contents.check(id))?;
        for &id in step.reads.iter().chain(&step.writes).chain(replaced) {
            require!(!in_flight.contains(&flow.storage(id)), "item {id} is used while in flight");
        }
        let is_update = |&id: &ItemId| {
            let block = placement.places[id].map(|place| placement.blocks[place.block]);
            matches!(block, Some(Block::Updated(_)))
        };
        let is_sharded = matches!(flow.items[step.item()].action, Action::Update { .. });
        let is_quiet = in_flight.is_empty() || is_sharded || !step.writes.iter().any(is_update);
        require!(is_quiet, "{step:?} updates a parameter while a collective runs");
        if matches!(step.task, Task::Start) {
            in_flight.extend(step.writes.iter().copied());
        }
    }
    require!(in_flight.is_empty(), "a collective is never waited for");
    flow.results.iter().try_for_each(|&(_, id)| contents.check(id))
}

struct Contents<'a> {
    flow: &'a Flow,
    placement: &'a Placement,
    /// By block and offset: where a range ends, and what it holds.
    ranges: BTreeMap<(usize, usize), (usize, ItemId)>,
}

impl Contents<'_> {
    fn place(&self, id: ItemId) -> Result<Place, String> {
        self.placement.places[id].ok_or_else(|| format!("item {id} has no place"))
    }

    fn write(&mut self, id: ItemId) -> Result<Place, String> {
        let (place @ Place { block, offset }, bytes) =
            (self.place(id)?, self.flow.items[id].bytes());
        let end = offset.saturating_add(bytes);
        if bytes > 0 {
            while let Some((&key, &(other_end, _))) = self.ranges.range(..(block, end)).next_back()
                && key.0 == block
                && other_end > offset
            {
                self.ranges.remove(&key);
            }
            self.ranges.insert((block, offset), (end, id));
        }
        Ok(place)
    }

    fn check(&self, id: ItemId) -> Result<(), String> {
        let storage = self.flow.storage(id);
        let Place { block, offset } = self.place(storage)?;
        let is_there = self.ranges.get(&(block, offset)).is_some_and(|it| it.1 == storage);
        require!(
            is_there || self.flow.items[storage].bytes() == 0,
            "item {id} is not in its place"
        );
        Ok(())
    }
}
