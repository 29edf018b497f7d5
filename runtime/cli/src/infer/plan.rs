//! Whether a model can take its inputs a batch of rows at a time.

use std::fmt;
use std::ops::Range;

use anyhow::Result;
use rankwise_devices::{DType, Tensor, f16};

use super::Args;
use super::hosted::Hosted;
use super::inputs::{Input, Inputs};

pub const DEFAULT_BATCH_ROWS: usize = 32;
/// If the trial fails, the data may be at fault, so only this much is then tried whole.
const MAX_RETRIED_BYTES: usize = 16 << 20;
/// How far rounding, even in half precision, may move a row, as a share of its length.
const ROUNDING: f64 = 0.02;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Split {
    /// If the shapes allow it, and a trial shows that rows don't affect each other.
    Auto,
    /// Without the trial.
    Always,
    /// Run the model once, on the whole input.
    Never,
}

#[derive(Clone, Debug)]
pub enum Plan {
    /// One run, on rank 0.
    Whole,
    Batches(Batches),
}

/// The batches don't depend on the number of ranks, so neither do the results.
#[derive(Clone, Debug)]
pub struct Batches {
    pub rows: usize,
    batch_rows: usize,
    /// For each input. The others go whole into every batch.
    pub is_split: Vec<bool>,
    /// The model takes no other number of rows.
    is_fixed: bool,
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

impl Unsplittable {
    /// Fails unless one rank is all there is.
    pub fn refuse_for(&self, ranks: usize) -> Result<()> {
        anyhow::ensure!(ranks == 1, "{self}. Run it on one rank, not {ranks}");
        Ok(())
    }
}

impl fmt::Display for Unsplittable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the model cannot be split along its first axis: {}", self.0)
    }
}

impl std::error::Error for Unsplittable {}

impl Plan {
    pub fn from_shapes(args: &Args, inputs: &Inputs) -> Result<Self, Unsplittable> {
        if args.split == Split::Never {
            return Err(Unsplittable("--split never says so".into()));
        }
        let rows_of =
            |it: &Input| it.shape().first().copied().filter(|&rows| it.fixed_rows() != Some(rows));
        let split: Vec<_> = inputs.0.iter().filter_map(|it| Some((it, rows_of(it)?))).collect();
        let Some(&(first, rows)) = split.first() else {
            return Err(Unsplittable(match inputs.0.first() {
                Some(input) => format!("no input has a first axis of free length ({})", input.port),
                None => "it has no input".into(),
            }));
        };
        if let Some((other, other_rows)) = split.iter().find(|it| it.1 != rows) {
            let (first, other) = (&first.port.name, &other.port.name);
            return Err(Unsplittable(format!(
                "{first:?} has {rows} rows, but {other:?} has {other_rows}"
            )));
        }
        let batches = Batches {
            rows,
            batch_rows: args.batch_size.map_or(DEFAULT_BATCH_ROWS, usize::from),
            is_split: inputs.0.iter().map(|input| rows_of(input).is_some()).collect(),
            is_fixed: split.iter().any(|(input, _)| input.fixed_rows().is_some()),
        };
        Ok(if rows == 0 { Self::Whole } else { Self::Batches(batches) })
    }

    /// Whether the model could take the whole input instead.
    pub fn is_optional(&self) -> bool {
        matches!(self, Self::Batches(batches) if !batches.is_fixed)
    }

    /// What all ranks must agree on.
    pub fn fingerprint(&self) -> [u64; 2] {
        match self {
            Self::Whole => [0, 0],
            Self::Batches(batches) => [batches.rows as u64, batches.batch_rows as u64],
        }
    }

    /// Runs three rows together and alone. Shapes can't tell whether rows affect each other.
    pub fn try_out(
        &self,
        args: &Args,
        ranks: usize,
        hosted: &mut Hosted,
        inputs: &mut Inputs,
    ) -> Result<Result<(), Unsplittable>> {
        let Self::Batches(batches) = self else { return Ok(Ok(())) };
        let is_one_run = batches.rows <= batches.batch_rows && ranks == 1;
        if args.split == Split::Always || batches.is_fixed || is_one_run {
            return Ok(Ok(()));
        }
        let mut rows = vec![0, batches.rows / 2, batches.rows - 1];
        rows.dedup();
        let rows = Vec::from_iter(rows.into_iter().map(|row| row..row + 1));
        // All together, each alone, and the first again to see whether the model is random.
        let mut results = Vec::new();
        for rows in [&rows[..]].into_iter().chain(rows.chunks(1)).chain([&rows[..1]]) {
            let batch = inputs.read(&batches.is_split, rows, hosted.device())?;
            match hosted.run(&batch) {
                Ok(outputs) => results.push(outputs),
                Err(error) if inputs.bytes() <= MAX_RETRIED_BYTES => {
                    return Ok(Err(Unsplittable(format!("it fails on a few rows: {error:#}"))));
                }
                Err(error) => anyhow::bail!(
                    "the model fails on a few rows: {error:#} (if it needs them all, pass --split never)"
                ),
            }
        }
        Ok(compare(hosted, &results).map_err(|error| Unsplittable(format!("{error:#}"))))
    }
}

fn compare(hosted: &Hosted, results: &[Vec<Tensor>]) -> Result<()> {
    let [together, alone @ .., again] = results else { return Ok(()) };
    // Such a model scales each batch by its own range, which is noise that its user has accepted.
    let is_noisy = hosted.model().operators().any(|it| it.starts_with("DynamicQuantize"));
    for (index, port) in hosted.outputs().iter().enumerate() {
        let (name, together, rows) = (&port.name, &together[index], alone.len());
        let is_random = differ(&alone[0][index], &again[index])?;
        for (row, alone) in alone.iter().map(|outputs| &outputs[index]).enumerate() {
            let (many, one) = (together.shape(), alone.shape());
            anyhow::ensure!(
                many.first() == Some(&rows) && one.first() == Some(&1) && many[1..] == one[1..],
                "the output {name:?} has the shape {many:?} for {rows} rows, and {one:?} for one"
            );
            anyhow::ensure!(
                is_noisy || is_random || !differ(alone, &together.slice(0, row..row + 1, 1)?)?,
                "a row of the output {name:?} depends on the other rows (--split always overrides this)"
            );
        }
    }
    Ok(())
}

fn differ(a: &Tensor, b: &Tensor) -> Result<bool> {
    if !a.element_type().dtype().is_some_and(DType::is_float) {
        return Ok(a.contiguous()?.as_ref().bytes()? != b.contiguous()?.as_ref().bytes()?);
    }
    let (mut distance, mut length) = (0.0, 1e-8);
    for (a, b) in numbers(a)?.into_iter().zip(numbers(b)?) {
        if a.is_finite() && b.is_finite() {
            distance += (a - b).powi(2);
            length += a.abs().max(b.abs()).powi(2);
        } else if a != b && !(a.is_nan() && b.is_nan()) {
            return Ok(true);
        }
    }
    Ok(distance > ROUNDING.powi(2) * length)
}

fn numbers(floats: &Tensor) -> Result<Vec<f64>> {
    Ok(match floats.element_type().dtype() {
        Some(DType::F16) => floats.to_vec::<f16>()?.into_iter().map(f64::from).collect(),
        Some(DType::F32) => floats.to_vec::<f32>()?.into_iter().map(f64::from).collect(),
        _ => floats.to_vec()?,
    })
}
