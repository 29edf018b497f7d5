//! Writes a finding's tensors and report into a new folder, and reads the report back.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{self, Path, PathBuf};

use rankwise_devices::{Tensor, TensorRef};
use rankwise_runtime::npy;

use crate::error::Error;
use crate::finding::{Finding, REPORT, VERSION};
use crate::numbers::{dtype_of, for_each_piece};

/// A job that is restarted again and again must not fill the disk.
const MAX_DUMPS: usize = 32;
const MAX_NAME_CHARS: usize = 80;

type Failure = Box<dyn std::error::Error>;

impl Finding {
    /// Reads the report of a dump, wherever that has been moved.
    ///
    /// # Errors
    /// If it is missing or damaged, or a later release wrote it in another form.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self, Error> {
        let path = folder.as_ref().join(REPORT);
        let read = || -> Result<Self, Failure> {
            let report: serde_json::Value = serde_json::from_slice(&fs::read(&path)?)?;
            match &report["version"] {
                version if *version == VERSION => Ok(serde_json::from_value(report)?),
                other => Err(format!("its version is {other}, and this release reads {VERSION}"))?,
            }
        };
        let finding =
            read().map_err(|it| Error::Dump { path: path.clone(), reason: it.to_string() })?;
        Ok(Self { folder: Some(folder.as_ref().into()), ..finding })
    }
}

/// `values` has one for each of the finding's tensors. A failure is noted in the finding.
pub(crate) fn save(finding: &mut Finding, values: &[Option<Tensor>], home: &Path, limit: usize) {
    if home.as_os_str().is_empty() {
        finding.unsaved = Some("dumps are turned off".into());
        return;
    }
    let outcome = new_folder(finding, home).and_then(|folder| {
        finding.folder = Some(folder.clone());
        fill(&folder, finding, values, limit)
    });
    if let Err(reason) = outcome {
        discard(finding);
        finding.unsaved = Some(format!("cannot write in {}: {reason}", home.display()));
    }
}

pub(crate) fn discard(finding: &mut Finding) {
    if let Some(folder) = finding.folder.take() {
        let _a_spare_dump_does_no_harm = fs::remove_dir_all(folder);
    }
    finding.tensors.iter_mut().for_each(|tensor| tensor.file = None);
}

fn new_folder(finding: &Finding, home: &Path) -> Result<PathBuf, Failure> {
    fs::create_dir_all(home)?;
    // Other ranks' dumps of this step are about to be discarded, unless they win.
    let rivals = format!("step-{}-rank-", finding.step);
    let is_dump = |it: &fs::DirEntry| {
        !it.file_name().to_string_lossy().starts_with(&rivals) && it.path().join(REPORT).exists()
    };
    let dumps = fs::read_dir(home)?.flatten().filter(is_dump).count();
    let name = format!("step-{}-rank-{}", finding.step, finding.rank);
    for number in (1..=MAX_DUMPS).filter(|_| dumps < MAX_DUMPS) {
        let name = if number == 1 { name.clone() } else { format!("{name}-{number}") };
        let folder = path::absolute(home.join(name))?;
        match DirBuilder::new().mode(0o700).create(&folder) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => return Ok(made.map(|()| folder)?),
        }
    }
    Err(format!("it has {MAX_DUMPS} dumps already").into())
}

fn fill(
    folder: &Path,
    finding: &mut Finding,
    values: &[Option<Tensor>],
    mut room: usize,
) -> Result<(), Failure> {
    for (index, (saved, value)) in finding.tensors.iter_mut().zip(values).enumerate() {
        let Some(value) = value else { continue };
        let size = dtype_of(value.element_type(), false).size();
        let Some(left) = room.checked_sub(value.layout().len().saturating_mul(size)) else {
            continue;
        };
        let safe = |it: char| if it.is_ascii_alphanumeric() || it == '_' { it } else { '-' };
        let name: String = saved.name.chars().map(safe).take(MAX_NAME_CHARS).collect();
        let file = format!("{index}-{name}.npy");
        write_npy(&folder.join(&file), value.as_ref())?;
        (saved.file, room) = (Some(file), left);
    }
    // Last, so that a folder with a report is whole. It doesn't say where it is: it may be moved.
    let report = serde_json::to_string_pretty(&finding.without_folder())? + "\n";
    Ok(create_private(&folder.join(REPORT))?.write_all(report.as_bytes())?)
}

/// A dump holds weights and training data, and is often left in a folder that others can read.
fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

fn write_npy(path: &Path, tensor: TensorRef<'_>) -> Result<(), npy::Error> {
    let dtype = dtype_of(tensor.element_type(), false);
    let mut writer =
        npy::Writer::new(BufWriter::new(create_private(path)?), dtype, tensor.shape())?;
    for_each_piece(tensor, false, 4 << 20, |piece| writer.write(piece))?;
    writer.finish().map(drop)
}
