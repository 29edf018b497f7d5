//! The folders in which NVIDIA's libraries get installed.

use std::env;
use std::path::{Path, PathBuf};

pub(super) use rankwise_settings::cuda::LIBRARIES as FOLDERS;

/// The `RANKWISE_*` variables that this module reads.
pub const VARIABLES: &[&str] = rankwise_settings::cuda::NAMES;

/// Those that the user named, which come before the loader's own.
pub(super) fn chosen_folders() -> Vec<PathBuf> {
    let list = FOLDERS.read().unless_off();
    let folders = env::split_paths(list.os_str().unwrap_or_default());
    folders.filter(|it| !it.as_os_str().is_empty()).map(rankwise_settings::expand_home).collect()
}

/// Those of toolkits, and of pip's `nvidia-*` packages in the likely Python environments.
pub(super) fn usual_folders() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let in_toolkit = |root: PathBuf| [root.join("lib64"), root.join("lib")];
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let prefixes = [
        variable("VIRTUAL_ENV"),
        variable("CONDA_PREFIX"),
        own_prefix(),
        variable("HOME").map(|home| home.join(".local")),
        Some("/usr/local".into()),
    ];
    let packages = prefixes
        .into_iter()
        .flatten()
        .flat_map(|prefix| entries(&prefix.join("lib"), "python3"))
        .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)))
        .flat_map(|packages| entries(&packages.join("nvidia"), ""))
        .map(|package| package.join("lib"));
    let folders = toolkits.flat_map(in_toolkit).chain(packages);
    folders.chain(in_toolkit("/usr/local/cuda".into())).collect()
}

/// The environment that this program is installed in, which need not have been activated.
fn own_prefix() -> Option<PathBuf> {
    let program = env::current_exe().ok()?;
    Some(program.parent().filter(|folder| folder.ends_with("bin"))?.parent()?.into())
}

/// What is in `folder` under a name that starts with `prefix`, in order.
pub(super) fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let wanted = all.filter(|it| it.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
    let mut paths = Vec::from_iter(wanted.map(|entry| entry.path()));
    paths.sort();
    paths
}
