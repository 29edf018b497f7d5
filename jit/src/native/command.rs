//! The command that starts a compiler, from text such as `CC` holds.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use rankwise_settings::expand_home;

use super::Key;

/// Programs that pose as a compiler under its name, and run the next of that name on `PATH`.
const STAND_INS: [&str; 5] = ["ccache", "sccache", "distcc", "icecc", "buildcache"];

#[derive(Clone, Debug)]
pub(super) struct Invocation {
    /// Absolute, but with links kept: a compiler reads its own name.
    pub(super) program: PathBuf,
    pub(super) arguments: Vec<OsString>,
    /// The files whose change means another compiler.
    files: Vec<PathBuf>,
}

impl Invocation {
    /// Takes words as a shell would, but expands only `~`. The program's path may also have
    /// spaces that are not quoted.
    pub(super) fn parse(text: &OsStr) -> Result<Self, &'static str> {
        let text = text.as_bytes().trim_ascii();
        let split = |text| {
            let words = shlex::bytes::split(text)?.into_iter().map(OsString::from_vec);
            Some(words.map(|word| expand_home(word).into_os_string()).collect::<Vec<_>>())
        };
        let ends =
            (1..=text.len()).rev().filter(|&end| text.get(end).is_none_or(|&next| next == b' '));
        for (name, rest) in ends.map(|end| text.split_at(end)) {
            let program = find(&expand_home(OsStr::from_bytes(name))).next();
            if let (Some(program), Some(arguments)) = (program, split(rest)) {
                return Ok(Self::new(program, arguments));
            }
        }
        let words = split(text).ok_or("has a quote that is not closed")?;
        let (name, arguments) = words.split_first().ok_or("is empty")?;
        let program = find(Path::new(name)).next().ok_or("names no program that can be run")?;
        Ok(Self::new(program, arguments.to_vec()))
    }

    fn new(program: PathBuf, arguments: Vec<OsString>) -> Self {
        let mut files = vec![program.clone()];
        // After a wrapper come the real compiler, or a script's name.
        for word in arguments.iter().filter(|word| !word.as_bytes().starts_with(b"-")) {
            let script = path::absolute(word).ok().filter(|path| path.is_file());
            files.extend(find(Path::new(word)).next().or(script));
        }
        for file in files.clone() {
            let real = fs::canonicalize(&file).unwrap_or_default();
            if STAND_INS.iter().any(|name| real.ends_with(name)) {
                files.extend(find(Path::new(file.file_name().unwrap_or_default())));
            }
        }
        Self { program, arguments, files }
    }

    /// Tells compilers apart without running one: by name, real path, size and time of change.
    pub(super) fn key(&self) -> Key {
        let key = Key::new("command").with(self.program.file_name().unwrap_or_default().as_bytes());
        let key = self.arguments.iter().fold(key, |key, word| key.with(word.as_bytes()));
        self.files.iter().fold(key, |key, file| {
            let real = fs::canonicalize(file).unwrap_or_default();
            let stamp =
                fs::metadata(&real).map(|file| (file.len(), file.mtime(), file.mtime_nsec()));
            key.with(real.as_os_str().as_bytes()).with(format!("{:?}", stamp.ok()))
        })
    }
}

/// Every program that `name` could mean, the one that a shell would choose first.
pub(super) fn find(name: &Path) -> impl Iterator<Item = PathBuf> {
    let candidates = if name.as_os_str().as_bytes().contains(&b'/') {
        vec![name.to_owned()]
    } else {
        let folders = env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
        let folders = env::split_paths(&folders).filter(|folder| !folder.as_os_str().is_empty());
        folders.map(|folder| folder.join(name)).collect()
    };
    let can_run = |path: &PathBuf| {
        path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok()
    };
    candidates.into_iter().filter(can_run).filter_map(|path| path::absolute(path).ok())
}
