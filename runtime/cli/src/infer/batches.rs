//! The ranks take the batches in turn, and rank 0 writes the results in order.

use std::ops::Range;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rankwise_collectives::{Buffer, Dynamic, ProcessGroup, View, Work};
use rankwise_devices::{MAX_RANK, Tensor};

use super::file_types::dtype_written;
use super::hosted::Hosted;
use super::inputs::Inputs;
use super::outputs::Outputs;
use super::plan::{Batches, Plan};

const BAR: &str = "{wide_bar} {human_pos}/{human_len} rows, {elapsed}, {eta} left";
const SHAPE: u64 = 0;
const ELEMENTS: u64 = 1;

fn run(
    batches: &Batches,
    rows: Range<usize>,
    hosted: &mut Hosted,
    inputs: &mut Inputs,
) -> Result<Vec<Tensor>> {
    let batch = inputs.read_rows(&batches.is_split, &rows, hosted.device())?;
    hosted.run(&batch).with_context(|| format!("rows {} to {}", rows.start, rows.end - 1))
}

/// Rank 0's part.
pub fn collect(
    plan: &Plan,
    group: &ProcessGroup,
    hosted: &mut Hosted,
    inputs: &mut Inputs,
    outputs: &mut Outputs,
) -> Result<()> {
    let Plan::Batches(batches) = plan else {
        let whole = inputs.read_all(hosted.device())?;
        return outputs.write_whole(&hosted.run(&whole)?);
    };
    let bar = ProgressBar::new(batches.rows as u64).with_style(ProgressStyle::with_template(BAR)?);
    let bar = bar.with_finish(ProgressFinish::Abandon);
    bar.tick();
    for (rows, rank) in batches.each().zip((0..group.size()).cycle()) {
        let results = match rank {
            0 => run(batches, rows.clone(), hosted, inputs)?,
            _ => receive(group, rank, hosted)?,
        };
        outputs.write_rows(&results, &rows, batches.rows)?;
        bar.set_position(rows.end as u64);
    }
    Ok(())
}

fn receive(group: &ProcessGroup, from: usize, hosted: &Hosted) -> Result<Vec<Tensor>> {
    let receive_one = |element_type| {
        let mut shape = [0u64; MAX_RANK];
        let rank = group.recv(&mut shape, from, SHAPE)?.len;
        let (dtype, shape) = (dtype_written(element_type), shape.map(|size| size as usize));
        let mut tensor = Tensor::for_overwrite(hosted.device(), dtype, &shape[..rank])?;
        group.recv(&mut tensor.as_mut()?.view_mut()?, from, ELEMENTS)?;
        Ok(tensor)
    };
    hosted.outputs().iter().map(|port| receive_one(port.element_type)).collect()
}

/// The part of any other rank. One batch travels while the next is computed.
pub fn contribute(
    plan: &Plan,
    group: &ProcessGroup,
    hosted: &mut Hosted,
    inputs: &mut Inputs,
) -> Result<()> {
    let Plan::Batches(batches) = plan else { return Ok(()) };
    let mut travelling = Vec::new();
    let finish = |(shape, elements): (Work<Vec<u64>>, Work<Elements>)| {
        shape.wait()?;
        elements.wait()?;
        Ok::<(), rankwise_collectives::Error>(())
    };
    for rows in batches.each().skip(group.rank()).step_by(group.size()) {
        let results = run(batches, rows, hosted, inputs)?;
        travelling.drain(..).try_for_each(finish)?;
        for tensor in results {
            let shape = tensor.shape().iter().map(|&size| size as u64).collect();
            let elements = Elements::new(&tensor)?;
            travelling
                .push((group.start_send(shape, 0, SHAPE), group.start_send(elements, 0, ELEMENTS)));
        }
    }
    Ok(travelling.into_iter().try_for_each(finish)?)
}

/// A tensor that is known to have a view.
struct Elements(Tensor);

impl Elements {
    fn new(tensor: &Tensor) -> Result<Self> {
        let tensor = tensor.contiguous()?;
        tensor.as_ref().view()?;
        Ok(Self(tensor))
    }
}

impl Buffer for Elements {
    type Element = Dynamic;

    fn view(&self) -> View<'_> {
        self.0.as_ref().view().expect("`new` got this view")
    }
}
