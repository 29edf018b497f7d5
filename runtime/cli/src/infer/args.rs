//! The arguments of `rankwise infer`.

use std::ffi::OsString;
use std::num::NonZero;
use std::path::PathBuf;

use crate::place::Place;
use crate::run;

const DETAILS: &str = "\
It needs ONNX Runtime: `pip install onnxruntime`, or set ORT_DYLIB_PATH to the library.

Inputs:
  Every rank must be able to read the model and the inputs, and only rank 0 writes the outputs. The
  ranks first check that their files have the same contents. An array of another dtype is converted
  if that changes no value, so int32 serves for int64, but a float64 0.1 doesn't for float32. Save a
  large compressed .npz in C order, since Fortran order makes it slow to read.

Splitting:
  Inputs are cut into batches along their first axis, and the ranks take the batches in turn.
  Scalars, inputs whose first axis is fixed, and tables of another length go whole into every batch.
  A model that fixes its first axis takes a longer file if --batch-size is that size.

  A model is split only if its graph shows that each row of each output depends on that row of the
  inputs alone. An operation along the rows, random numbers, a shape that depends on the data or an
  unknown operator prevents that, and the command names the node. Such a model runs once on the
  whole input with one rank, and is refused with several. --only can leave out the output at fault.

  A dynamically quantised model is split, but each batch gets its own scale. Its results depend on
  --batch-size, and those of an LSTM on --threads too.

Outputs:
  The files get their names only when all are whole, and never replace an input or the model. In a
  name, / and control characters become _. bf16 is written as f32, and 4-bit integers as 8-bit ones.
  An output that is not a tensor of numbers is left out. For a classifier's probabilities, convert
  it with skl2onnx's options={'zipmap': False}.";

#[derive(Debug, clap::Args)]
#[command(after_long_help = DETAILS)]
pub struct Args {
    /// The model's .onnx file.
    pub model: PathBuf,

    /// Start this many local ranks. Without it, be one rank of the launcher's job.
    #[arg(short = 'n', long, value_name = "N", value_parser = run::count)]
    pub ranks: Option<usize>,

    /// An input, as a .npy, .npz or safetensors file. NAME= may be left out if the model has one
    /// input, or the file has the inputs under their names.
    #[arg(long = "input", value_name = "NAME=FILE", num_args = 1..)]
    pub inputs: Vec<OsString>,

    /// The folder that gets NAME.npy for each output.
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,

    /// Write only these outputs.
    #[arg(long, value_name = "NAME", num_args = 1..)]
    pub only: Vec<String>,

    /// Rows in one run of the model [default: 32]
    #[arg(long, visible_alias = "batch", value_name = "ROWS")]
    pub batch_size: Option<NonZero<usize>>,

    /// Whether to split the inputs along their first axis.
    #[arg(long, ignore_case = true, default_value = "auto")]
    pub split: Split,

    /// Where the model runs: cpu, cuda:N, or cuda for each host's GPUs in turn.
    #[arg(long, default_value = "cpu")]
    pub device: Place,

    /// Threads for each rank [default: the host's cores, shared among its ranks]
    #[arg(long, value_name = "N", value_parser = run::count)]
    pub threads: Option<usize>,

    /// Print one line of JSON, with `ranks`, `seconds` and `outputs`.
    #[arg(long)]
    pub json: bool,

    /// Marks the ranks that -n started.
    #[arg(long, hide = true)]
    pub as_rank: bool,
}

impl Args {
    pub fn batch_rows(&self) -> usize {
        self.batch_size.map_or(32, usize::from)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Split {
    /// If the model's graph shows that rows don't affect each other.
    Auto,
    /// Even if it doesn't.
    Always,
    /// Run the model once, on the whole input.
    Never,
}
