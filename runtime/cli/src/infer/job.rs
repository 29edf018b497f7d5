//! The model, inputs and outputs that the arguments name.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use rankwise_onnx::{OnnxModel, Options};
use rankwise_runtime::engine::Port;

use super::args::Split;
use super::inputs::Inputs;
use super::opened::Opened;
use super::plan::Plan;
use super::{Args, outputs};

const SHARED_SCALES: &str = "the model quantises dynamically, with a scale for each batch, so its \
    results depend on --batch-size, as in ONNX Runtime";

#[derive(Debug)]
pub struct Job {
    pub model: Arc<OnnxModel>,
    /// The model's own file, and then those of its weights.
    pub model_files: Vec<Opened>,
    pub inputs: Inputs,
    pub outputs: Vec<Port>,
}

impl Job {
    pub fn open(args: &Args, threads: usize) -> Result<Self> {
        let mut options = Options::default();
        // Many files declare shapes that are false, and nothing here has to know them beforehand.
        (options.threads, options.trust_shapes) = (threads, false);
        let model = OnnxModel::open(&args.model, &options);
        let model = model.with_context(|| args.model.display().to_string())?;
        let open = |path: PathBuf| Opened::new(&path).with_context(|| path.display().to_string());
        let model_files = [args.model.clone()].into_iter().chain(model.weight_files()).map(open);
        let job = Self {
            model_files: model_files.collect::<Result<_>>()?,
            inputs: Inputs::open(&model, args)?,
            outputs: outputs::choose(&model, args)?,
            model: Arc::new(model),
        };
        outputs::check_spares(&args.out, &job.outputs, &job.files())?;
        Ok(job)
    }

    /// Every file that is read, and what it is to the job.
    pub fn files(&self) -> Vec<(String, &Opened)> {
        let role = |index| match index {
            0 => "the model".into(),
            _ => format!("the model's weight file {index}"),
        };
        let inputs = self.inputs.0.iter();
        let inputs = inputs.map(|it| (format!("the input {:?}", it.port.name), &it.file.opened));
        (0..).map(role).zip(&self.model_files).chain(inputs).collect()
    }

    /// With it comes what the user should be told.
    pub fn plan(&self, args: &Args, ranks: usize) -> Result<(Plan, Option<String>)> {
        match Plan::new(args, &self.model, &self.inputs, &self.outputs) {
            Ok(plan) => {
                let shares_scales = matches!(&plan, Plan::Batches(it) if it.shares_scales);
                Ok((plan, shares_scales.then(|| SHARED_SCALES.into())))
            }
            Err(reason) if ranks > 1 => bail!("{reason}. Run it on one rank, not {ranks}"),
            Err(reason) => {
                let is_news =
                    args.split != Split::Never && self.inputs.longest() > args.batch_rows();
                Ok((
                    Plan::Whole,
                    is_news.then(|| format!("{reason}; running it on the whole input")),
                ))
            }
        }
    }
}
