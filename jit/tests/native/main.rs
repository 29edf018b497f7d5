//! Compiling, loading and caching, with real compilers and real processes.
#![allow(unsafe_code)]

mod cache;
mod compiling;
mod inputs;
mod processes;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rankwise_jit::native::{Cache, Compiler, Language, Library};
use tempfile::TempDir;

const ANSWER: &str = "int answer(void) { return 42; }";

fn c() -> Compiler {
    Compiler::from_env(Language::C).unwrap()
}

/// A folder that only this user can write, whatever the umask.
fn scratch() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    set_mode(folder.path(), 0o700);
    folder
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

fn load(cache: &Cache, compiler: &Compiler, source: &str) -> Library {
    // SAFETY: the tests' sources do nothing unsound when loaded.
    unsafe { cache.load(compiler, source) }.unwrap_or_else(|error| panic!("{error}"))
}

fn answer(library: &Library) -> i32 {
    // SAFETY: every `answer` in these tests has this type.
    unsafe { library.symbol::<extern "C" fn() -> i32>("answer") }.unwrap()()
}

/// The files in `folder` whose names end so.
fn files(folder: &Path, ending: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().map(|item| item.unwrap().path());
    paths.filter(|path| path.to_string_lossy().ends_with(ending)).collect()
}

/// A compiler's command that runs `script`, in which `$HERE` is `folder`.
fn scripted(folder: &Path, script: &str) -> String {
    let path = folder.join("compiler.sh");
    fs::write(&path, format!("HERE=$(dirname \"$0\")\n{script}\n")).unwrap();
    format!("sh '{}'", path.display())
}

fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(120), "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
fn assert_says(text: impl ToString, expected: &str) {
    let text = text.to_string();
    assert!(text.contains(expected), "{expected:?} is not in: {text}");
}
