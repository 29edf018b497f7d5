//! The cache and the variables, across processes. Each job is this test program, started again.

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use rankwise_jit::native::{Cache, Compiler, Error, Key, Language, WorkFolder};

use crate::{ANSWER, answer, assert_says, c, files, scratch, scripted, wait_until};

const JOB: &str = "NATIVE_TEST_JOB";

fn perform(job: &str) -> Result<String, Error> {
    let cache = Cache::from_env()?;
    let result = if job == "kernel" {
        let compiler = Compiler::from_env(Language::C)?.freestanding();
        println!("ready");
        // SAFETY: the source runs nothing when loaded.
        answer(&unsafe { cache.load(&compiler, ANSWER)? }) as usize
    } else if job == "exit" {
        let mut folders = [WorkFolder::from_env()?, WorkFolder::from_env()?];
        folders[1].write("kept", "")?;
        folders[1].keep();
        std::process::exit(0)
    } else {
        cache
            .get_or_build(&Key::new(job), || Ok(vec![1; 1 << 20]))?
            .iter()
            .map(|&one| one as usize)
            .sum()
    };
    Ok(format!("result {result}, built {}", cache.stats().compilations))
}

/// A job whose home is `root`, after the shell command `setup`.
fn job(root: &Path, name: &str, setup: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", &format!("{setup}\nexec \"$@\""), "sh"]).arg(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", "processes::a_later_process_finds_the_kernel"]);
    for name in rankwise_jit::Options::VARIABLES.iter().chain(&["XDG_CACHE_HOME"]) {
        command.env_remove(name);
    }
    command.env(JOB, name).env("HOME", root).env("TMPDIR", root).current_dir(root);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn kernel(root: &Path) -> Command {
    job(root, "kernel", "")
}

fn finish(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{text}");
    text
}

fn run(command: &mut Command) -> String {
    finish(command.spawn().unwrap())
}

/// A compiler that notes each start in `runs`, and waits while `hold` exists.
fn counting(root: &Path) -> String {
    let wait = r#"echo run >> "$HERE/runs"; while [ -e "$HERE/hold" ]; do sleep 0.02; done"#;
    scripted(root, &format!("{wait}\nexec '{}' \"$@\"", c().program().display()))
}

fn runs(root: &Path) -> usize {
    fs::read_to_string(root.join("runs")).unwrap_or_default().lines().count()
}

#[test]
fn a_later_process_finds_the_kernel() {
    if let Ok(job) = env::var(JOB) {
        return println!("{}", perform(&job).unwrap_or_else(|error| error.to_string()));
    }
    let root = scratch();
    let (root, compiler) = (root.path(), counting(root.path()));
    assert_says(run(kernel(root).env("CC", &compiler)), "result 42, built 1");
    assert_says(run(kernel(root).env("CC", &compiler)), "result 42, built 0");
    assert_eq!(runs(root), 1);
    assert_eq!(files(&root.join(".cache/rankwise/jit/v1"), ".entry").len(), 1);
    // The cache, the script and its notes: no work folder is left.
    assert_eq!(files(root, "").len(), 3);
    assert_says(run(kernel(root).env("CC", &compiler).env("CPATH", root)), "result 42, built 1");
}

#[test]
fn eight_processes_compile_once() {
    let root = scratch();
    let (root, compiler) = (root.path(), counting(root.path()));
    fs::write(root.join("hold"), "").unwrap();
    let logs = Vec::from_iter((0..8).map(|rank| root.join(format!("{rank}.log"))));
    let start =
        |log| kernel(root).env("CC", &compiler).stdout(fs::File::create(log).unwrap()).spawn();
    let jobs = Vec::from_iter(logs.iter().map(|log| start(log).unwrap()));
    let read = |log| fs::read_to_string(log).unwrap();
    wait_until(|| logs.iter().all(|log| read(log).contains("ready")) && runs(root) > 0);
    fs::remove_file(root.join("hold")).unwrap();
    jobs.into_iter().for_each(|job| drop(finish(job)));
    let count = |text| logs.iter().filter(|log| read(log).contains(text)).count();
    assert_eq!((count("result 42, built 1"), count("result 42, built 0"), runs(root)), (1, 7, 1));
}

#[test]
fn a_waiter_takes_over_from_a_builder_that_is_killed() {
    let root = scratch();
    let (root, compiler) = (root.path(), counting(root.path()));
    fs::write(root.join("hold"), "").unwrap();
    let mut builder = kernel(root).env("CC", &compiler).spawn().unwrap();
    wait_until(|| runs(root) == 1);
    let waiter = kernel(root).env("CC", &compiler).spawn().unwrap();
    builder.kill().unwrap();
    builder.wait().unwrap();
    // The dead builder's compiler is still running, and must not be holding the lock.
    wait_until(|| runs(root) == 2);
    fs::remove_file(root.join("hold")).unwrap();
    assert_says(finish(waiter), "result 42, built 1");
    assert!(files(&root.join(".cache/rankwise/jit/v1"), ".draft").is_empty());
}

fn work_folders(root: &Path) -> Vec<PathBuf> {
    let is_work = |path: &PathBuf| path.to_string_lossy().contains("/rankwise_jit_");
    files(root, "").into_iter().filter(is_work).collect()
}

#[test]
fn a_work_folder_that_is_never_dropped_goes_at_exit_unless_it_is_kept() {
    let root = scratch();
    run(&mut job(root.path(), "exit", ""));
    let left = work_folders(root.path());
    assert!(left.len() == 1 && left[0].join("kept").exists(), "{left:?}");
}

#[test]
fn a_killed_builders_folder_goes_with_the_next_build_but_no_live_or_kept_one() {
    let root = scratch();
    let (root, compiler) = (root.path(), counting(root.path()));
    run(&mut job(root, "exit", ""));
    fs::write(root.join("hold"), "").unwrap();
    let start = |count| {
        let child = kernel(root).env("CC", &compiler).env("RANKWISE_JIT_CACHE", "off").spawn();
        wait_until(|| runs(root) == count);
        child.unwrap()
    };
    let living = start(1);
    let before = work_folders(root);
    let mut killed = start(2);
    killed.kill().unwrap();
    killed.wait().unwrap();
    assert_eq!((before.len(), work_folders(root).len()), (2, 3));
    assert_says(run(&mut kernel(root)), "result 42, built 1");
    assert!(work_folders(root).len() == 2 && before.iter().all(|folder| folder.exists()));
    fs::remove_file(root.join("hold")).unwrap();
    assert_says(finish(living), "result 42");
}

#[test]
fn a_kill_in_the_middle_of_a_write_leaves_no_entry() {
    let root = scratch();
    let (root, entries) = (root.path(), root.path().join(".cache/rankwise/jit/v1"));
    let status = job(root, "bytes", "ulimit -c 0; ulimit -f 100").output().unwrap().status;
    assert_eq!(status.signal(), Some(libc::SIGXFSZ));
    assert!(fs::metadata(&files(&entries, ".draft")[0]).unwrap().len() > 0);
    assert!(files(&entries, ".entry").is_empty());
    assert_says(run(&mut job(root, "bytes", "")), "result 1048576, built 1");
    assert_says(run(&mut job(root, "bytes", "")), "result 1048576, built 0");
    assert!(files(&entries, ".draft").is_empty());
}

#[test]
fn a_write_that_fails_costs_a_warning() {
    let root = scratch();
    let output = run(&mut job(root.path(), "bytes", "trap '' XFSZ; ulimit -f 100"));
    assert_says(&output, "result 1048576, built 1");
    assert_says(&output, "File too large");
    assert!(files(&root.path().join(".cache/rankwise/jit/v1"), "").is_empty());
}

#[test]
fn the_variables_are_honoured() {
    let root = scratch();
    let root = root.path();
    let variables = [
        ("RANKWISE_JIT_CACHE", "~/a b "),
        ("RANKWISE_JIT_WORK", "work"),
        ("RANKWISE_JIT_KEEP", "Yes"),
    ];
    let wrapped = format!("env '{}'", c().program().display());
    assert_says(run(kernel(root).envs(variables).env("CC", wrapped)), "result 42");
    assert_eq!(files(&root.join("a b/v1"), ".entry").len(), 1);
    let kept = |ending| {
        files(&root.join("work"), "").iter().flat_map(|folder| files(folder, ending)).count()
    };
    assert_eq!((kept(".c"), kept("kernel.so")), (1, 1));

    let odd = [("RANKWISE_JIT_CACHE", "off"), ("TMPDIR", "/no/such/folder"), ("CC", " ")];
    assert_says(run(kernel(root).envs(odd)), "result 42");
    assert!(!root.join(".cache").exists() && !root.join("off").exists());
    assert_says(
        run(job(root, "bytes", "").env("RANKWISE_JIT_CACHE_SIZE", "64 KiB")),
        "limit of 65536",
    );
    let slow = [("CC", "sh -c 'sleep 600'"), ("RANKWISE_JIT_TIMEOUT", "0.05")];
    assert_says(run(kernel(root).envs(slow)), "time limit of 50ms");
}

#[test]
fn a_switch_names_no_folder() {
    for (value, entries) in [("1", 1), ("true", 1), ("0", 0), ("false", 0)] {
        let root = scratch();
        let root = root.path();
        let variables = [("RANKWISE_JIT_CACHE", value), ("RANKWISE_JIT_WORK", value)];
        assert_says(run(kernel(root).envs(variables)), "result 42");
        assert!(!root.join(value).exists());
        assert_eq!(files(&root.join(".cache/rankwise/jit/v1"), ".entry").len(), entries);
    }
}

#[test]
fn a_misspelt_variable_gets_one_warning() {
    let root = scratch();
    let output = run(kernel(root.path()).env("RANKWISE_JIT_CACH", "s3cret"));
    assert_eq!(output.matches("RANKWISE_JIT_CACH is set").count(), 1, "{output}");
    assert_says(&output, "the nearest is RANKWISE_JIT_CACHE\n");
    assert!(!output.contains("s3cret"));
}

#[test]
fn bad_variables_are_named() {
    let root = scratch();
    for (name, value, expected) in [
        ("CC", "no-such-cc -O1", "no C compiler: CC is \"no-such-cc -O1\", which names no program"),
        ("PATH", "/nowhere", "none of cc, gcc, clang is on PATH"),
        (
            "RANKWISE_JIT_CACHE_SIZE",
            "1,5G",
            "RANKWISE_JIT_CACHE_SIZE is \"1,5G\", but must be a size",
        ),
        ("RANKWISE_JIT_TIMEOUT", "-1", "RANKWISE_JIT_TIMEOUT is \"-1\""),
        ("RANKWISE_JIT_KEEP", "maybe", "RANKWISE_JIT_KEEP is \"maybe\""),
    ] {
        assert_says(run(kernel(root.path()).env_remove("CC").env(name, value)), expected);
    }
}

#[test]
fn an_unsafe_default_folder_is_passed_over_and_a_chosen_one_is_an_error() {
    let root = scratch();
    let folder = root.path().join("rankwise/jit");
    fs::create_dir_all(&folder).unwrap();
    crate::set_mode(&folder, 0o777);
    let output = run(job(root.path(), "bytes", "").env("XDG_CACHE_HOME", root.path()));
    assert_says(&output, "kernels will not be cached: refusing");
    assert_says(&output, "result 1048576");
    let output = run(job(root.path(), "bytes", "").env("RANKWISE_JIT_CACHE", &folder));
    assert!(output.contains("refusing") && !output.contains("result 1048576"), "{output}");
    assert!(files(&folder, "").is_empty());
}
