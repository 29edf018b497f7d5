//! Which file feeds which of the model's inputs, and whether it fits.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rankwise_devices::{Device, Tensor};
use rankwise_runtime::engine::{Dimension, Port};
use rankwise_runtime::npy::Reader;

use super::files::ArrayFile;
use super::plan::Split;
use super::{Args, hosted};
use crate::status::Usage;

#[derive(Debug)]
pub struct Input {
    pub port: Port,
    path: PathBuf,
    reader: Reader<File>,
    /// The array, once it has been read whole.
    whole: Option<Tensor>,
}

/// In the model's order.
#[derive(Debug)]
pub struct Inputs(pub Vec<Input>);

impl Inputs {
    pub fn open(ports: &[Port], args: &Args) -> Result<Self> {
        let misuse = |problem: String| {
            let ports: Vec<String> = ports.iter().map(|port| format!("\n  {port}")).collect();
            let ports = if ports.is_empty() { " nothing".into() } else { ports.concat() };
            Usage(format!("{problem}. The model takes:{ports}"))
        };
        let mut found = HashMap::new();
        for argument in &args.inputs {
            let (port, path) = split_argument(ports, argument).map_err(misuse)?;
            let in_file = || path.display().to_string();
            let file = ArrayFile::open(path).with_context(in_file)?;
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
                let input = Input { port: port.clone(), path: path.into(), reader, whole: None };
                input.check(args).map_err(misuse)?;
                if found.insert(&port.name, input).is_some() {
                    bail!(misuse(format!("the input {:?} is given twice", port.name)));
                }
            }
        }
        let missing = |port: &Port| misuse(format!("--input {}=FILE is missing", port.name));
        let inputs = ports.iter().map(|port| found.remove(&port.name).ok_or_else(|| missing(port)));
        let inputs = Self(inputs.collect::<Result<_, _>>()?);
        if args.split != Split::Never {
            inputs.check_named_axes().map_err(misuse)?;
        }
        Ok(inputs)
    }

    fn check_named_axes(&self) -> Result<(), String> {
        let mut seen = HashMap::new();
        for input in &self.0 {
            for (axis, size) in input.port.shape.iter().flatten().zip(input.shape()) {
                let Dimension::Named(name) = axis else { continue };
                let (first, first_size) = *seen.entry(name).or_insert((&input.path, size));
                if size != first_size {
                    let path = &input.path;
                    return Err(format!(
                        "the axis {name} is {first_size} long in {first:?}, but {size} in {path:?}"
                    ));
                }
            }
        }
        Ok(())
    }

    /// The most rows that any has.
    pub fn longest(&self) -> usize {
        self.0.iter().filter_map(|input| input.shape().first().copied()).max().unwrap_or(0)
    }

    /// The size of all elements.
    pub fn bytes(&self) -> usize {
        let bytes =
            |it: &Input| it.shape().iter().product::<usize>() * it.reader.header().dtype.size();
        self.0.iter().map(bytes).sum()
    }

    /// These rows of the inputs that `is_split` marks, and all of the others.
    pub fn read(
        &mut self,
        is_split: &[bool],
        rows: &[Range<usize>],
        device: &Device,
    ) -> Result<Vec<Tensor>> {
        let read = |(index, input): (usize, &mut Input)| {
            let rows = (is_split.get(index) == Some(&true)).then_some(rows);
            input.read(rows, device).with_context(|| input.path.display().to_string())
        };
        self.0.iter_mut().enumerate().map(read).collect()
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
        let (Self { port, path, .. }, dtype, shape) =
            (self, self.reader.header().dtype, self.shape());
        let unfit = format!("the input {:?} cannot be {dtype}{shape:?}, as {path:?} is", port.name);
        let wanted = hosted::dtype_in_files(port.element_type);
        if dtype != wanted {
            return Err(format!("{unfit}: it must be {wanted}"));
        }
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

    fn read(&mut self, rows: Option<&[Range<usize>]>, device: &Device) -> Result<Tensor> {
        let element_type = self.port.element_type;
        match (rows, &self.whole) {
            (Some([rows]), _) => {
                hosted::from_file(self.reader.read_rows(rows.clone(), device)?, element_type)
            }
            (Some(runs), _) => {
                let (mut shape, mut bytes) = (self.shape().to_vec(), Vec::new());
                shape[0] = runs.iter().map(Range::len).sum();
                for rows in runs {
                    bytes.extend(self.reader.read_rows(rows.clone(), device)?.as_ref().bytes()?);
                }
                let dtype = self.reader.header().dtype;
                hosted::from_file(Tensor::from_bytes(device, dtype, &shape, &bytes)?, element_type)
            }
            (None, Some(whole)) => Ok(whole.clone()),
            (None, None) => {
                let whole = hosted::from_file(self.reader.read_all(device)?, element_type)?;
                Ok(self.whole.insert(whole).clone())
            }
        }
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
