//! The output files, which get their names only once all are whole.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rankwise_devices::{DType, Tensor};
use rankwise_onnx::OnnxModel;
use rankwise_runtime::engine::{Model, Port};
use rankwise_runtime::npy::Writer;
use tempfile::{Builder, TempPath};

use super::Args;
use super::file_types::dtype_written;
use super::opened::Opened;
use super::plan::Unsplittable;
use crate::exit::Usage;
use crate::sys;

/// Leaves room for a number and `.npy` in a file name's 255 bytes.
const MAX_STEM_BYTES: usize = 240;

#[derive(Debug)]
pub struct Written {
    pub name: String,
    pub path: PathBuf,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

#[derive(Debug)]
pub struct Outputs {
    folder: PathBuf,
    drafts: Vec<Draft>,
}

#[derive(Debug)]
struct Draft {
    result: Written,
    file: File,
    /// `None` while the file has no name, so that not even SIGKILL leaves it behind.
    temporary: Option<TempPath>,
    writer: Option<Writer<BufWriter<File>>>,
}

fn temporaries() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(".rankwise-");
    builder
}

/// The outputs to write, in the model's order.
pub fn choose(model: &OnnxModel, args: &Args) -> Result<Vec<Port>, Usage> {
    let ports = model.outputs();
    let names = Vec::from_iter(ports.iter().map(|port| &port.name));
    if let Some(name) = args.only.iter().find(|name| !names.contains(name)) {
        return Err(Usage(format!("there is no output {name:?} to write, but {names:?}")));
    }
    let is_wanted = |port: &&Port| args.only.is_empty() || args.only.contains(&port.name);
    Ok(ports.iter().filter(is_wanted).cloned().collect())
}

fn paths(folder: &Path, ports: &[Port]) -> Vec<PathBuf> {
    let names = file_names(&Vec::from_iter(ports.iter().map(|port| &*port.name)));
    names.into_iter().map(|name| folder.join(name)).collect()
}

/// Fails if an output would take the place of a file that is read, under any of its names.
pub fn check_spares(
    folder: &Path,
    ports: &[Port],
    read: &[(String, &Opened)],
) -> Result<(), Usage> {
    for (port, path) in ports.iter().zip(paths(folder, ports)) {
        if let Some((role, file)) = read.iter().find(|(_, file)| file.is_at(&path)) {
            return Err(Usage(format!(
                "the output {:?} would replace {path:?}, which is {role} ({:?}). Choose another --out",
                port.name, file.path
            )));
        }
    }
    Ok(())
}

impl Outputs {
    pub fn create(folder: &Path, ports: &[Port], read: &[(String, &Opened)]) -> Result<Self> {
        let unwritable = || format!("cannot write into the folder {folder:?}");
        fs::create_dir_all(folder).with_context(unwritable)?;
        // Again, as a path such as `new/..` leads somewhere only now.
        check_spares(folder, ports, read)?;
        let draft = |(port, path): (&Port, PathBuf)| {
            ensure!(
                !path.is_dir(),
                "the output {:?} would be {path:?}, which is a folder",
                port.name
            );
            let (file, temporary) = sys::nameless_file(folder)
                .map(|file| (file, None))
                .or_else(|_| {
                    let named = temporaries()
                        .permissions(Permissions::from_mode(0o666))
                        .tempfile_in(folder);
                    named.map(|named| named.into_parts()).map(|(file, path)| (file, Some(path)))
                })
                .with_context(unwritable)?;
            let dtype = dtype_written(port.element_type);
            let result = Written { name: port.name.clone(), path, dtype, shape: Vec::new() };
            Ok(Draft { result, file, temporary, writer: None })
        };
        let drafts = ports.iter().zip(paths(folder, ports)).map(draft).collect::<Result<_>>()?;
        Ok(Self { folder: folder.into(), drafts })
    }

    pub fn write_whole(&mut self, results: &[Tensor]) -> Result<()> {
        self.drafts.iter_mut().zip(results).try_for_each(|(draft, it)| draft.write(it, it.shape()))
    }

    /// Appends the results for `rows`, out of `total`.
    pub fn write_rows(
        &mut self,
        results: &[Tensor],
        rows: &Range<usize>,
        total: usize,
    ) -> Result<()> {
        for (draft, tensor) in self.drafts.iter_mut().zip(results) {
            let (Written { name, shape: so_far, .. }, shape) = (&draft.result, tensor.shape());
            let unfit = format!(
                "the output {name:?} has the shape {shape:?} for rows {} to {}",
                rows.start,
                rows.end - 1
            );
            if shape.first() != Some(&rows.len()) {
                bail!(Unsplittable(unfit));
            } else if draft.writer.is_some() && shape[1..] != so_far[1..] {
                bail!(Unsplittable(format!("{unfit}, but earlier rows were {:?}", &so_far[1..])));
            }
            draft.write(tensor, &[&[total], &shape[1..]].concat())?;
        }
        Ok(())
    }

    /// Replaces the earlier files. All that may well fail is done before the first of them goes.
    pub fn commit(self) -> Result<Vec<Written>> {
        let finish = |Draft { result, file, temporary, writer }: Draft| {
            let named = || {
                writer.context("nothing was computed")?.finish()?;
                file.sync_all()?;
                let link =
                    || temporaries().make_in(&self.folder, |path| sys::give_name(&file, path));
                anyhow::Ok(
                    temporary
                        .map_or_else(|| link().map(|it| it.into_temp_path()), Ok::<_, io::Error>)?,
                )
            };
            Ok((named().with_context(|| format!("cannot write {:?}", result.path))?, result))
        };
        let finished = self.drafts.into_iter().map(finish).collect::<Result<Vec<_>>>()?;
        let rename = |(temporary, result): (TempPath, Written)| {
            temporary
                .persist(&result.path)
                .with_context(|| format!("cannot write {:?}", result.path))?;
            Ok(result)
        };
        let written = finished.into_iter().map(rename).collect::<Result<_>>()?;
        let synced = File::open(&self.folder).and_then(|folder| folder.sync_all());
        synced.with_context(|| format!("cannot write {:?}", self.folder))?;
        Ok(written)
    }
}

impl Draft {
    /// `shape` is that of the whole file.
    fn write(&mut self, tensor: &Tensor, shape: &[usize]) -> Result<()> {
        let mut write = || {
            if self.writer.is_none() {
                let sink = BufWriter::new(self.file.try_clone()?);
                self.writer = Some(Writer::new(sink, self.result.dtype, shape)?);
                self.result.shape = shape.into();
            }
            self.writer.iter_mut().try_for_each(|writer| writer.write(tensor.as_ref()))
        };
        write().with_context(|| format!("cannot write {:?}", self.result.path))
    }
}

/// A different file for each name. Those that are file names already have the first choice.
fn file_names(names: &[&str]) -> Vec<String> {
    let stem = |name: &str| {
        let mut stem = name.replace(|it: char| it == '/' || it.is_control(), "_");
        while stem.len() > MAX_STEM_BYTES {
            stem.pop();
        }
        // A name that had to be changed doesn't become a hidden file.
        if stem != name && stem.starts_with('.') {
            stem.replace_range(..1, "_");
        }
        stem
    };
    let kept: HashSet<&str> = names.iter().copied().filter(|name| stem(name) == *name).collect();
    let mut taken = HashSet::new();
    let choose = |name: &&str| {
        let stem = stem(name);
        let mut choices =
            (1..).map(|count| if count == 1 { stem.clone() } else { format!("{stem}-{count}") });
        let is_free =
            |it: &String| (it == name || !kept.contains(&**it)) && taken.insert(it.clone());
        choices.find(is_free).unwrap_or_default() + ".npy"
    };
    names.iter().map(choose).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn file_names_stay_and_others_give_way() {
        let found = file_names(&["a/b", "a_b", "../up", "/abs", "é:0", "é:0"]);
        assert_eq!(
            found,
            ["a_b-2.npy", "a_b.npy", "_._up.npy", "_abs.npy", "é:0.npy", "é:0-2.npy"]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(8),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_names_get_different_files_inside_the_folder(
            names in prop::collection::vec("(水{79,90})?[./_2\n-]{0,3}", 1..8),
        ) {
            let found = file_names(&names.iter().map(String::as_str).collect::<Vec<_>>());
            assert_eq!(found.iter().collect::<HashSet<_>>().len(), names.len());
            assert!(found.iter().all(|name| name.len() <= 255 && !name.contains('/')));
        }
    }
}
