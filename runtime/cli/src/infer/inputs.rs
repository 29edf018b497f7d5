//! Which file feeds which of the model's inputs, and whether it fits.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use rankwise_devices::{Device, Tensor};
use rankwise_onnx::OnnxModel;
use rankwise_runtime::engine::{Dimension, Port};
use rankwise_runtime::npy::Reader;

use super::args::Split;
use super::files::ArrayFile;
use super::source::Source;
use super::{Args, convert};
use crate::exit::Usage;

#[derive(Debug)]
pub struct Input {
    pub port: Port,
    pub file: Rc<ArrayFile>,
    reader: Reader<Source>,
    /// The array, once it has been read whole.
    whole: Option<Tensor>,
}

/// In the model's order.
#[derive(Debug)]
pub struct Inputs(pub Vec<Input>);

impl Inputs {
    pub fn open(model: &OnnxModel, args: &Args) -> Result<Self> {
        let ports = model.declared_inputs();
        let misuse = |problem: String| {
            let ports: Vec<String> = ports.iter().map(|port| format!("\n  {port}")).collect();
            let ports = if ports.is_empty() { " nothing".into() } else { ports.concat() };
            Usage(format!("{problem}. The model takes:{ports}"))
        };
        let mut found = HashMap::new();
        for argument in &args.inputs {
            let (port, path) = split_argument(ports, argument).map_err(misuse)?;
            let in_file = || path.display().to_string();
            let file = Rc::new(ArrayFile::open(path).with_context(in_file)?);
            let mut offered = file.names().filter(|_| port.is_none()).into_iter().flatten();
            if let Some(name) = offered.find(|name| model.inputs_left_out().contains(name)) {
                bail!(misuse(format!(
                    "{path:?} has an array {name:?}, but the model's own value for that input \
                     cannot be replaced. To use that value, name the others, as in --input NAME=FILE"
                )));
            }
            let fed: Vec<&Port> = match (port, file.names(), ports) {
                (Some(port), ..) | (_, _, [port]) => vec![port],
                (None, Some(names), _) => {
                    ports.iter().filter(|it| names.contains(&it.name)).collect()
                }
                (None, None, _) => Vec::new(),
            };
            if fed.is_empty() {
                bail!(misuse(format!("say which input {path:?} is, as in --input NAME=FILE")));
            }
            for port in fed {
                let reader = file.reader(&port.name).with_context(in_file)?;
                let input = Input { port: port.clone(), file: file.clone(), reader, whole: None };
                input.check(args).map_err(misuse)?;
                if found.insert(&port.name, input).is_some() {
                    bail!(misuse(format!("the input {:?} is given twice", port.name)));
                }
            }
        }
        let missing = |port: &Port| misuse(format!("--input {}=FILE is missing", port.name));
        let inputs = ports.iter().map(|port| found.remove(&port.name).ok_or_else(|| missing(port)));
        Ok(Self(inputs.collect::<Result<_, _>>()?))
    }

    /// The most rows that any has.
    pub fn longest(&self) -> usize {
        self.0.iter().filter_map(|input| input.shape().first().copied()).max().unwrap_or(0)
    }

    /// These rows of the inputs that `is_split` marks, and all of the others.
    pub fn read_rows(
        &mut self,
        is_split: &[bool],
        rows: &Range<usize>,
        device: &Device,
    ) -> Result<Vec<Tensor>> {
        let inputs = self.0.iter_mut().zip(is_split);
        inputs.map(|(input, is_split)| input.read(is_split.then_some(rows), device)).collect()
    }

    pub fn read_all(&mut self, device: &Device) -> Result<Vec<Tensor>> {
        self.0.iter_mut().map(|input| input.read(None, device)).collect()
    }
}

impl Input {
    pub fn shape(&self) -> &[usize] {
        &self.reader.header().shape
    }

    /// The length that the model fixes for the first axis.
    pub fn fixed_rows(&self) -> Option<usize> {
        self.port.shape.as_ref()?.first()?.fixed()
    }

    /// The shape of the fewest rows that the model takes.
    pub fn least_shape(&self) -> Vec<usize> {
        let mut shape = self.shape().to_vec();
        shape.iter_mut().take(1).for_each(|rows| *rows = self.fixed_rows().unwrap_or(1));
        shape
    }

    fn check(&self, args: &Args) -> Result<(), String> {
        let (port, path) = (&self.port, &self.file.opened.path);
        let (dtype, shape) = (self.reader.header().dtype, self.shape());
        let unfit = format!("the input {:?} cannot be {dtype}{shape:?}, as {path:?} is", port.name);
        let Some(axes) = &port.shape else { return Ok(()) };
        let fits = |(axis, &size): (&Dimension, _)| axis.fixed().is_none_or(|it| it == size);
        if axes.len() != shape.len() || !axes.iter().zip(shape).skip(1).all(fits) {
            return Err(unfit);
        }
        let is_asked_for =
            |rows| args.split != Split::Never && args.batch_size.is_some_and(|it| it.get() == rows);
        match self.fixed_rows().filter(|&rows| rows != shape[0]) {
            None => Ok(()),
            Some(rows) if shape[0] == 0 || !shape[0].is_multiple_of(rows) => Err(unfit),
            Some(rows) if is_asked_for(rows) => Ok(()),
            Some(rows) => Err(format!("{unfit}, unless you pass --batch-size {rows}")),
        }
    }

    fn read(&mut self, rows: Option<&Range<usize>>, device: &Device) -> Result<Tensor> {
        let mut read = || {
            let (first, found) = match (rows, &self.whole) {
                (Some(rows), _) => (rows.start, self.reader.read_rows(rows.clone(), device)),
                (None, Some(whole)) => return Ok(whole.clone()),
                (None, None) => (0, self.reader.read_all(device)),
            };
            self.file.opened.check_unchanged()?;
            let tensor = convert::exactly(found?, first, &self.port)?;
            self.whole = rows.is_none().then(|| tensor.clone());
            anyhow::Ok(tensor)
        };
        read().with_context(|| self.file.opened.path.display().to_string())
    }
}

/// Both names and paths may hold a `=`.
fn split_argument<'a>(
    ports: &'a [Port],
    argument: &'a OsStr,
) -> Result<(Option<&'a Port>, &'a Path), String> {
    let named = ports.iter().filter_map(|port| {
        let path = argument.as_bytes().strip_prefix(port.name.as_bytes())?.strip_prefix(b"=")?;
        Some((Some(port), Path::new(OsStr::from_bytes(path))))
    });
    let (text, path) = (argument.to_string_lossy(), Path::new(argument));
    match (named.min_by_key(|(_, path)| path.as_os_str().len()), text.split_once('=')) {
        (Some(named), _) => Ok(named),
        (None, Some((name, _))) if !path.exists() => Err(format!("there is no input {name:?}")),
        (None, _) => Ok((None, path)),
    }
}
