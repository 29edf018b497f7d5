//! The layers of networks and classical models, which treat each sample of a batch by itself.

use super::indexing::same;
use super::layout::steps;
use crate::rows::call::{Call, Shapes};
use crate::rows::value::{Axis, Found, Int, MIXES, Shape, UNCLEAR, broadcast, no_rows, place};

/// The shape of an input whose samples lie along its first axis.
fn samples(call: &Call, index: usize) -> Found<Shape> {
    let shape = call.shape(index)?;
    no_rows(shape.get(1..).ok_or(UNCLEAR)?)?;
    Ok(shape)
}

/// Checks that those of these inputs that are given have the same samples as the first.
fn alongside(call: &Call, indices: &[usize]) -> Found<()> {
    let first = samples(call, 0)?[0];
    let mut given = indices.iter().filter(|&&index| call.has(index));
    given.try_for_each(|&index| same(first, samples(call, index)?[0]).map(drop))
}

/// The same for an input that may instead be broadcast to the samples of a tensor of this rank.
fn alongside_or_broadcast(call: &Call, index: usize, rank: usize) -> Found<()> {
    match call.weight(index) {
        Ok(shape) if shape.len() < rank || shape[0] == Axis::Fixed(1) => Ok(()),
        _ => alongside(call, &[index]),
    }
}

fn axis_of(shape: &[Axis], at: usize) -> Found<Axis> {
    shape.get(at).copied().ok_or(UNCLEAR)
}

/// A kernel's way along one of the spatial axes.
struct Window {
    /// The kernel's length with its dilation.
    extent: Int,
    stride: Int,
    before: Int,
    after: Int,
    is_same: bool,
}

/// Gives each spatial axis of `shape` the length that `len` works out from its old one.
fn slide(
    call: &Call,
    shape: &mut [Axis],
    kernel: &[Axis],
    len: impl Fn(usize, Int, Window) -> Option<Int>,
) -> Found<()> {
    let spatial = shape.get_mut(2..).filter(|it| it.len() == kernel.len()).ok_or(UNCLEAR)?;
    let setting = |name, at: usize, default| match call.integers(name) {
        Some(list) => Axis::of(*list.get(at)?).len(),
        None => Some(default),
    };
    let padding = call.text("auto_pad");
    let pad =
        |at| if matches!(padding, b"" | b"NOTSET") { setting("pads", at, 0) } else { Some(0) };
    for (at, axis) in spatial.iter_mut().enumerate() {
        *axis = axis.resized(|old| {
            let window = Window {
                extent: (kernel[at].len()? - 1) * setting("dilations", at, 1)? + 1,
                stride: setting("strides", at, 1).filter(|&stride| stride > 0)?,
                before: pad(at)?,
                after: pad(at + kernel.len())?,
                is_same: padding.starts_with(b"SAME"),
            };
            len(at, old, window)
        })?;
    }
    Ok(())
}

/// How many places a kernel takes along an axis.
fn places(len: Int, window: &Window, rounds_up: bool) -> Option<Int> {
    let &Window { extent, stride, before, after, is_same } = window;
    let room = Some(len + before + after - extent).filter(|&room| room >= 0 || is_same)?;
    match (is_same, rounds_up) {
        (true, false) => steps(0, len, stride),
        (false, false) => Some(room / stride + 1),
        // Versions differ on a last place that starts in the padding.
        (false, true) => {
            steps(0, room, stride).filter(|it| it * stride < len + before).map(|it| it + 1)
        }
        (true, true) => None,
    }
}

pub(super) fn convolution(call: &Call, weights: usize) -> Shapes {
    let (mut shape, weights) = (samples(call, 0)?, call.weight(weights)?);
    let kernel = weights.get(2..).ok_or(UNCLEAR)?;
    slide(call, &mut shape, kernel, |_, len, window| places(len, &window, false))?;
    shape[1] = weights[0];
    Ok(vec![shape])
}

pub(super) fn transposed_convolution(call: &Call) -> Shapes {
    let (mut shape, weights) = (samples(call, 0)?, call.weight(1)?);
    let extra = call.integers("output_padding").unwrap_or_default();
    slide(call, &mut shape, weights.get(2..).ok_or(UNCLEAR)?, |at, len, window| {
        let Window { extent, stride, before, after, is_same } = window;
        let len = stride * (len - 1) + extra.get(at).unwrap_or(&0) + extent - before - after;
        (!is_same && call.attribute("output_shape").is_none()).then_some(len)
    })?;
    shape[1] = weights[1].resized(|len| Some(len * call.integer("group", 1)))?;
    Ok(vec![shape])
}

fn channels_first(call: &Call) -> Found<Shape> {
    if call.is_set("channels_last") { Err(UNCLEAR) } else { samples(call, 0) }
}

pub(super) fn pool(call: &Call) -> Shapes {
    let (mut shape, kernel) =
        (channels_first(call)?, call.integers("kernel_shape").ok_or(UNCLEAR)?);
    let is_dilated = call.integers("dilations").is_some_and(|all| all.iter().any(|&it| it != 1));
    let kernel = Vec::from_iter(kernel.into_iter().map(Axis::of));
    slide(call, &mut shape, &kernel, |_, len, window| {
        // ONNX Runtime works out that padding without the dilation.
        places(len, &window, call.is_set("ceil_mode")).filter(|_| !(window.is_same && is_dilated))
    })?;
    Ok(vec![shape])
}

pub(super) fn global_pool(call: &Call) -> Shapes {
    let mut shape = channels_first(call)?;
    shape.get_mut(2..).ok_or(UNCLEAR)?.fill(Axis::Fixed(1));
    Ok(vec![shape])
}

pub(super) fn grid_sample(call: &Call) -> Shapes {
    alongside(call, &[1])?;
    let (image, grid) = (call.shape(0)?, call.shape(1)?);
    let (channels, places) = image.get(..2).zip(grid.get(1..grid.len() - 1)).ok_or(UNCLEAR)?;
    Ok(vec![[channels, places].concat()])
}

pub(super) fn batch_norm(call: &Call) -> Shapes {
    // Before the attribute existed, further outputs asked for training.
    if call.is_set("training_mode") || call.outputs > 1 { Err(MIXES) } else { each_sample(call) }
}

pub(super) fn each_sample(call: &Call) -> Shapes {
    Ok(vec![samples(call, 0)?])
}

pub(super) fn layer_norm(call: &Call) -> Shapes {
    let mut shape = call.shape(0)?;
    let axis = call.axis(-1, shape.len())?;
    no_rows(&shape[axis..])?;
    let mut statistics = shape.clone();
    statistics[axis..].fill(Axis::Fixed(1));
    for index in [1, 2].into_iter().filter(|&index| call.has(index)) {
        shape = broadcast(&shape, call.weight(index)?)?;
    }
    Ok(vec![shape, statistics.clone(), statistics])
}

pub(super) fn skip_layer_norm(call: &Call) -> Shapes {
    let shape = broadcast(&call.shape(0)?, &call.shape(1)?)?;
    let (&last, leading) = shape.split_last().ok_or(UNCLEAR)?;
    no_rows(&[last])?;
    let statistics = [leading, &[Axis::Fixed(1)]].concat();
    Ok(vec![shape.clone(), statistics.clone(), statistics, shape])
}

pub(super) fn recurrent(call: &Call) -> Shapes {
    const STEPS: &str = "runs along the rows, as steps in time";
    let (&[time, batch, features], false) = (&call.shape(0)?[..], call.is_set("layout")) else {
        return Err(UNCLEAR);
    };
    no_rows(&[time]).or(Err(STEPS)).and(no_rows(&[features]))?;
    // The lengths of the sequences, and the first states.
    for (index, at) in [(4, 0), (5, 1), (6, 1)].into_iter().filter(|it| call.has(it.0)) {
        let mut shape = call.shape(index)?;
        same(batch, axis_of(&shape, at)?)?;
        shape.remove(at);
        no_rows(&shape)?;
    }
    let directions = Axis::Fixed(if call.text("direction") == b"bidirectional" { 2 } else { 1 });
    let state = vec![directions, batch, Axis::of(call.integer("hidden_size", -1))];
    Ok(vec![[&[time], &state[..]].concat(), state.clone(), state])
}

pub(super) fn reverse_sequence(call: &Call) -> Shapes {
    let mut others = call.shape(0)?;
    let batch = others.remove(place(call.integer("batch_axis", 1), others.len())?);
    no_rows(&others)?;
    same(batch, axis_of(&call.shape(1)?, 0)?)?;
    Ok(vec![call.shape(0)?])
}

pub(super) fn spectrogram(call: &Call) -> Shapes {
    let signal = samples(call, 0)?;
    let number = |index| call.elements(index)?.first()?.integer().filter(|&it| it > 0);
    let frame = if call.has(3) { number(3) } else { axis_of(call.weight(2)?, 0)?.len() };
    let frames = axis_of(&signal, 1)?.resized(|len| Some((len - frame?) / number(1)? + 1))?;
    let bins = frame.map(|it| if call.integer("onesided", 1) == 0 { it } else { it / 2 + 1 });
    Ok(vec![vec![signal[0], frames, bins.map_or(Axis::Unknown, Axis::of), Axis::Fixed(2)]])
}

pub(super) fn attention(call: &Call) -> Shapes {
    alongside(call, &[1, 2, 4, 5, 6]).and(alongside_or_broadcast(call, 3, 4))?;
    let (mut shape, values) = (call.shape(0)?, call.shape(2)?);
    let last = shape.len() - 1;
    shape[last] = match values[..] {
        [_, _, _, width] => width,
        [_, _, all] => all.resized(|all| {
            Some(
                all.checked_div(call.integer("kv_num_heads", 0))? * call.integer("q_num_heads", -1),
            )
        })?,
        _ => return Err(UNCLEAR),
    };
    Ok(vec![shape])
}

pub(super) fn rotary(call: &Call) -> Shapes {
    // Without positions, the cosines and sines are given for each sample.
    alongside(call, if call.has(3) { &[3] } else { &[1, 2] })?;
    each_sample(call)
}

/// ONNX Runtime's attention with its projections. `mask` is that input's place.
pub(super) fn fused_attention(call: &Call, mask: usize) -> Shapes {
    alongside(call, &[mask])?;
    if mask != 5 {
        alongside_or_broadcast(call, 5, 4)?;
    }
    let [batch, time, _] = call.shape(0)?[..] else { return Err(UNCLEAR) };
    let width =
        axis_of(call.weight(1)?, 1)?.resized(|all| match call.integers("qkv_hidden_sizes") {
            Some(sizes) => sizes.get(2).copied(),
            None => Some(all / 3),
        })?;
    Ok(vec![vec![batch, time, width]])
}

pub(super) fn multi_head_attention(call: &Call) -> Shapes {
    alongside(call, &[1, 2, 4]).and(alongside_or_broadcast(call, 5, 4))?;
    match (&call.shape(0)?[..], &call.shape(2)?[..]) {
        (&[batch, time, _], &[_, _, width]) => Ok(vec![vec![batch, time, width]]),
        _ => Err(UNCLEAR),
    }
}

pub(super) fn embedding(call: &Call) -> Shapes {
    alongside(call, &[1, 7]).and(alongside_or_broadcast(call, 8, 2))?;
    let [batch, time] = call.shape(0)?[..] else { return Err(UNCLEAR) };
    let shape = vec![batch, time, axis_of(call.weight(2)?, 1)?];
    Ok(vec![shape.clone(), vec![batch], shape])
}

/// A classical model reads a tensor with one axis as one sample.
fn table(call: &Call) -> Found<Shape> {
    Some(samples(call, 0)?).filter(|shape| shape.len() == 2).ok_or(MIXES)
}

pub(super) fn features(call: &Call) -> Shapes {
    Ok(vec![table(call)?])
}

pub(super) fn classifier(call: &Call) -> Shapes {
    let samples = table(call)?[0];
    Ok(vec![vec![samples], vec![samples, Axis::Unknown]])
}

pub(super) fn regressor(call: &Call) -> Shapes {
    let targets = call.integer("n_targets", call.integer("targets", 1));
    Ok(vec![vec![table(call)?[0], Axis::of(targets)]])
}
