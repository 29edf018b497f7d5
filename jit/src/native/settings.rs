//! The environment variables of the compiler, its folder and the cache.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

/// Another program's variable without surrounding space, unless that is blank. Quotes stay, since
/// they mean something in `CC`.
pub(super) fn variable(name: &str) -> Option<OsString> {
    let value = env::var_os(name)?.as_encoded_bytes().trim_ascii().to_vec();
    (!value.is_empty()).then(|| OsString::from_vec(value))
}

pub(super) fn usual_cache() -> PathBuf {
    let home = env::home_dir().map(|home| home.join(".cache"));
    let mut bases = variable("XDG_CACHE_HOME").map(PathBuf::from).into_iter().chain(home);
    match bases.find(|base| base.is_absolute() && base != Path::new("/.cache")) {
        Some(base) => base.join("rankwise/jit"),
        None => env::temp_dir().join(format!("rankwise-jit-{}", super::trust::user())),
    }
}
