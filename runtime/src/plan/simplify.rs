//! Passes that merge, drop and add whole items.

use std::collections::HashMap;

use super::builder::Builder;
use super::item::{Action, Flow, Item, ItemId, Source};
use crate::Result;

/// Rebuilds the list. `place` gets each item with its operands renumbered, and says which item of
/// the new list stands for it, if any.
fn rebuild(
    flow: Flow,
    mut place: impl FnMut(ItemId, Item, &mut Vec<Item>) -> Option<ItemId>,
) -> Flow {
    let (mut items, mut places) = (Vec::new(), Vec::new());
    for (id, mut item) in flow.items.into_iter().enumerate() {
        item.inputs.iter_mut().for_each(|input| *input = places[*input]);
        // The verifier refuses a list in which something still names a dropped item.
        places.push(place(id, item, &mut items).unwrap_or(ItemId::MAX));
    }
    Flow {
        items,
        results: flow.results.iter().map(|&(value, item)| (value, places[item])).collect(),
        updates: flow.updates.iter().map(|&(old, new)| (places[old], places[new])).collect(),
        watched: flow.watched.iter().map(|&item| places[item]).collect(),
        resume: flow.resume,
    }
}

/// Computes once what several items compute from the same operands.
pub fn merge_equal(flow: Flow) -> Flow {
    let mut known = HashMap::new();
    rebuild(flow, |_, item, items| {
        let Item { element_type, device, layout, .. } = item;
        let key = (item.action.clone(), item.inputs.clone(), element_type, device, layout);
        let place = *known.entry(key).or_insert(items.len());
        match items.get_mut(place) {
            Some(equal) => equal.values.extend(item.values),
            None => items.push(item),
        }
        Some(place)
    })
}

/// Drops what nothing reads, such as a value of which only the shape was wanted. Returns the
/// new place of each item too.
pub fn drop_dead(flow: Flow) -> (Flow, Vec<Option<ItemId>>) {
    let mut is_live = Vec::from_iter(flow.items.iter().map(|item| item.action.has_effect()));
    flow.kept().chain(flow.updates.iter().map(|it| it.0)).for_each(|item| is_live[item] = true);
    for (id, item) in flow.items.iter().enumerate().rev() {
        if is_live[id] {
            item.inputs.iter().for_each(|&input| is_live[input] = true);
        }
    }
    let mut places = Vec::new();
    let flow = rebuild(flow, |id, item, items| {
        // An engine writes all its outputs, whether or not anyone reads them.
        let is_written =
            matches!(item.action, Action::EngineOutput(_)) && item.inputs[0] < items.len();
        places.push((is_live[id] || is_written).then(|| {
            items.push(item);
            items.len() - 1
        }));
        places[id]
    });
    (flow, places)
}

/// `flow`, followed by those of the `earlier` items that have no place in it.
pub fn with_dropped(flow: &Flow, earlier: Vec<Item>, places: &[Option<ItemId>]) -> Flow {
    let (mut whole, mut ids) = (flow.clone(), Vec::new());
    for (mut item, place) in earlier.into_iter().zip(places) {
        item.inputs.iter_mut().for_each(|input| *input = ids[*input]);
        ids.push(place.unwrap_or_else(|| {
            whole.items.push(item);
            whole.items.len() - 1
        }));
    }
    whole
}

/// Gives each result a storage of its own, which can then be the tensor that is returned, and
/// keeps updates from reading a parameter that another has already changed.
pub fn separate_results(flow: &mut Flow) -> Result<()> {
    let copy = |flow: &mut Flow, id: ItemId| {
        let Item { origin, device, .. } = flow.items[id];
        Builder { flow, origin, device, optimize: false }.copy(id)
    };
    let mut is_taken = vec![false; flow.items.len()];
    for index in 0..flow.results.len() {
        let id = flow.results[index].1;
        let storage = flow.storage(id);
        let is_ours = !matches!(flow.items[storage].action, Action::Source(_));
        if is_ours && flow.fills_storage(id) && !is_taken[storage] {
            is_taken[storage] = true;
        } else {
            flow.results[index].1 = copy(flow, id)?;
        }
    }
    flow.updates.retain(|(old, new)| old != new);
    for index in 0..flow.updates.len() {
        let id = flow.updates[index].1;
        if matches!(flow.items[flow.storage(id)].action, Action::Source(Source::Held(_))) {
            flow.updates[index].1 = copy(flow, id)?;
        }
    }
    Ok(())
}
