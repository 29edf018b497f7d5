//! Whether a model can take its inputs a batch of rows at a time.

use std::cmp::Reverse;
use std::fmt;
use std::ops::Range;

use rankwise_onnx::{OnnxModel, Rows};
use rankwise_runtime::engine::{Dimension, Port};

use super::args::{Args, Split};
use super::inputs::{Input, Inputs};

#[derive(Debug)]
pub enum Plan {
    /// One run, on rank 0.
    Whole,
    /// Two or more.
    Batches(Batches),
}

/// The batches don't depend on the number of ranks, so neither do the results.
#[derive(Debug)]
pub struct Batches {
    pub rows: usize,
    batch_rows: usize,
    /// For each input. The others go whole into every batch.
    pub is_split: Vec<bool>,
    /// The model quantises dynamically.
    pub shares_scales: bool,
}

impl Batches {
    pub fn each(&self) -> impl Iterator<Item = Range<usize>> {
        let Self { rows, batch_rows, .. } = *self;
        (0..rows).step_by(batch_rows).map(move |start| start..start + batch_rows.min(rows - start))
    }
}

/// Why a model can't be split.
#[derive(Debug)]
pub struct Unsplittable(pub String);

impl fmt::Display for Unsplittable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the model cannot be split along its first axis: {}", self.0)
    }
}

impl std::error::Error for Unsplittable {}

impl Plan {
    pub fn new(
        args: &Args,
        model: &OnnxModel,
        inputs: &Inputs,
        outputs: &[Port],
    ) -> Result<Self, Unsplittable> {
        if args.split == Split::Never {
            return Err(Unsplittable("--split never says so".into()));
        }
        let free = Vec::from_iter(inputs.0.iter().filter_map(|it| Some((it, free_rows(it)?))));
        let Some(&(first, rows)) = free.first() else {
            return Err(Unsplittable(match inputs.0.first() {
                Some(input) => format!("no input has a first axis of free length ({})", input.port),
                None => "it has no input".into(),
            }));
        };
        let batch_rows = args.batch_rows();
        // Such a model has no whole run, and the user has asked for batches of its size.
        let is_fixed = free.iter().any(|(input, _)| input.fixed_rows().is_some());
        if free.iter().all(|it| it.1 <= batch_rows) && !is_fixed {
            return Ok(Self::Whole);
        }
        let difference = free.iter().find(|it| it.1 != rows).map(|(other, other_rows)| {
            let (first, other) = (&first.port.name, &other.port.name);
            format!("{first:?} has {rows} rows, but {other:?} has {other_rows}")
        });
        if args.split == Split::Always || is_fixed {
            if let Some(difference) = difference {
                return Err(Unsplittable(difference));
            }
            let is_split = inputs.0.iter().map(|input| free_rows(input).is_some()).collect();
            return Ok(Self::Batches(Batches { rows, batch_rows, is_split, shares_scales: false }));
        }

        let outputs = Vec::from_iter(outputs.iter().map(|port| port.name.as_str()));
        let mut first_doubt = None;
        for (rows, is_split) in choices(inputs).into_iter().filter(|it| it.0 > batch_rows) {
            let shapes = inputs.0.iter().map(Input::shape).zip(is_split.iter().copied());
            let shares_scales = match model.rows(&Vec::from_iter(shapes), &outputs) {
                Ok(Rows::Independent) => false,
                Ok(Rows::SharingScales) => true,
                Ok(Rows::Unproven(doubt)) => {
                    first_doubt.get_or_insert(doubt);
                    continue;
                }
                Err(error) => return Err(Unsplittable(error.to_string())),
            };
            return Ok(Self::Batches(Batches { rows, batch_rows, is_split, shares_scales }));
        }
        let doubt = first_doubt.unwrap_or_default();
        // Files of different lengths are the likelier mistake, and `--split always` would refuse them.
        Err(Unsplittable(match difference {
            Some(difference) => format!("{difference}, and {doubt}"),
            None => doubt + " (--split always overrides this)",
        }))
    }
}

/// The length of the first axis, unless it is the one that the model demands.
fn free_rows(input: &Input) -> Option<usize> {
    input.shape().first().copied().filter(|&rows| input.fixed_rows() != Some(rows))
}

/// The sets of inputs that may be the ones with rows, longest first. An input with a free first
/// axis may as well be a table that every row needs, even if it happens to be as long.
fn choices(inputs: &Inputs) -> Vec<(usize, Vec<bool>)> {
    fn axis(input: &Input) -> Option<&Dimension> {
        input.port.shape.as_ref()?.first()
    }
    let mut found = Vec::new();
    for by_name in [false, true] {
        for (input, rows) in inputs.0.iter().filter_map(|it| Some((it, free_rows(it)?))) {
            let is_like = |it| free_rows(it) == Some(rows) && (!by_name || axis(it) == axis(input));
            let choice = (rows, inputs.0.iter().map(is_like).collect());
            if !found.contains(&choice) {
                found.push(choice);
            }
        }
    }
    found.sort_by_key(|choice| Reverse(choice.0));
    found
}
