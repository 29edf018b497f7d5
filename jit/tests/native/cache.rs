//! The cache, within one process.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, SystemTime};

use rankwise_jit::native::{Cache, CacheOptions, Compiler, Error, Key, Language};

use crate::{ANSWER, answer, assert_says, c, files, load, scratch, scripted, set_mode};

fn open(folder: impl AsRef<Path>) -> Cache {
    Cache::open(folder, CacheOptions::default()).unwrap()
}

fn key(name: &str) -> Key {
    Key::new("sample").with(name)
}

fn entry(cache: &Cache, name: &str) -> PathBuf {
    cache.folder().unwrap().join(format!("v1/{}.entry", key(name)))
}

/// What is stored under `name`, which becomes `payload` if nothing is.
fn get(cache: &Cache, name: &str, payload: &[u8]) -> Vec<u8> {
    cache.get_or_build(&key(name), || Ok::<_, Error>(payload.to_vec())).unwrap()
}

fn age(path: &Path, seconds: u64) {
    File::open(path)
        .unwrap()
        .set_modified(SystemTime::now() - Duration::from_secs(seconds))
        .unwrap();
}

#[test]
fn the_key_covers_source_flags_language_and_compiler() {
    let root = scratch();
    let wrapped =
        |script| Compiler::new(Language::C, scripted(root.path(), script)).unwrap().key("");
    let same_program = Compiler::new(Language::Cpp, c().program()).unwrap();
    let keys = [
        c().key(""),
        c().key(" "),
        c().flags(["-O3"]).key(""),
        c().flags(["-O", "3"]).key(""),
        same_program.key(""),
        wrapped("version 1"),
        wrapped("version 1.1"),
    ];
    assert_eq!(HashSet::from(keys).len(), keys.len());
    assert_eq!(c().timeout(Duration::MAX).key(""), keys[0]);
}

#[test]
fn cpp_is_cached_and_each_load_has_statics_of_its_own() {
    let (root, cpp) = (scratch(), Compiler::from_env(Language::Cpp).unwrap());
    let source = r#"static int* count = new int(0); extern "C" int answer() { return ++*count; }"#;
    let cache = open(&root);
    let (first, second) = (load(&cache, &cpp, source), load(&cache, &cpp, source));
    assert_eq!([&first, &first, &second].map(answer), [1, 2, 1]);
    assert_eq!((cache.stats().compilations, cache.stats().hits), (1, 1));
    assert_eq!(first.unload(), Ok(true));
}

#[test]
fn a_loaded_library_survives_whatever_happens_to_its_entry() {
    let root = scratch();
    let (folder, compiler) = (root.path().join("cache"), c().freestanding());
    let cache = open(&folder);
    let first = load(&cache, &compiler, ANSWER);
    let entry = files(&folder.join("v1"), ".entry").remove(0);
    File::options().write(true).open(entry).unwrap().set_len(1000).unwrap();
    let second = load(&cache, &compiler, ANSWER);
    fs::remove_dir_all(&folder).unwrap();
    let (third, fourth) = (load(&cache, &compiler, ANSWER), load(&cache, &compiler, ANSWER));
    assert_eq!([&first, &second, &third, &fourth].map(answer), [42; 4]);
    let stats = cache.stats();
    assert_eq!((stats.compilations, stats.rejected, stats.hits), (3, 1, 1));
}

#[test]
fn every_truncation_and_every_flipped_byte_is_noticed_and_mended() {
    let root = scratch();
    let cache = open(&root);
    get(&cache, "other", b"payload");
    get(&cache, "one", b"payload");
    let whole = fs::read(entry(&cache, "one")).unwrap();
    let flipped = |at: usize| [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat();
    let damaged = (0..whole.len()).flat_map(|at| [whole[..at].to_vec(), flipped(at)]);
    for bytes in damaged.chain([fs::read(entry(&cache, "other")).unwrap()]) {
        fs::write(entry(&cache, "one"), bytes).unwrap();
        assert_eq!(get(&cache, "one", b"new"), b"new");
        assert_eq!(get(&cache, "one", b"newer"), b"new");
    }
    assert_eq!(cache.stats().rejected, 2 * whole.len() as u64 + 1);
}

#[test]
fn format_1_is_read_and_written_and_other_versions_are_left_alone() {
    let (root, sample) = (scratch(), include_bytes!("samples/v1.entry"));
    let cache = open(&root);
    let (path, later) = (
        root.path()
            .join("v1/56daab1d69f0b313e10f00d9ee6477afddc58d5f34fde8e8212f52f0763e13bf.entry"),
        root.path().join("v2"),
    );
    fs::write(&path, sample).unwrap();
    set_mode(&path, 0o644);
    assert_eq!(get(&cache, "one", b"not this"), b"stored by format 1\n");

    fs::create_dir(&later).unwrap();
    fs::copy(&path, later.join("a.entry")).unwrap();
    cache.clear().unwrap();
    assert!(!path.exists() && later.join("a.entry").exists());
    get(&cache, "one", b"stored by format 1\n");
    assert_eq!(fs::read(path).unwrap(), sample);
}

#[test]
fn a_wipe_during_a_build_loses_nothing() {
    let root = scratch();
    let cache = open(root.path().join("cache"));
    let build = || {
        fs::remove_dir_all(cache.folder().unwrap()).unwrap();
        Ok::<_, Error>(b"built".to_vec())
    };
    assert_eq!(cache.get_or_build(&key("one"), build).unwrap(), b"built");
    assert_eq!(get(&cache, "one", b"again"), b"built");
}

#[test]
fn constant_wiping_never_fails_a_request() {
    let root = scratch();
    let cache = open(root.path().join("cache"));
    thread::scope(|scope| {
        let work = || {
            for name in (0..300).map(|round| (round % 5).to_string()) {
                assert_eq!(get(&cache, &name, name.as_bytes()), name.as_bytes());
            }
        };
        let workers = [(); 3].map(|()| scope.spawn(work));
        while !workers.iter().all(|worker| worker.is_finished()) {
            let _it_may_be_gone_or_refilled = fs::remove_dir_all(cache.folder().unwrap());
            thread::sleep(Duration::from_micros(300));
        }
    });
    assert_eq!(cache.stats().hits + cache.stats().compilations, 900);
}

#[test]
fn a_failed_build_leaves_nothing_and_a_frozen_one_is_not_waited_for_for_ever() {
    let root = scratch();
    let cache = open(&root);
    // SAFETY: it does not compile.
    assert_says(unsafe { cache.load(&c(), "#error on purpose") }.unwrap_err(), "on purpose");
    assert_eq!(files(&root.path().join("v1"), ""), [] as [PathBuf; 0]);

    let mut options = CacheOptions::default();
    options.max_wait = Duration::from_millis(30);
    let impatient = Cache::open(&root, options).unwrap();
    let (thaw, frozen) = mpsc::channel::<()>();
    let builder = thread::spawn(move || {
        cache.get_or_build(&key("one"), || Ok::<_, Error>(frozen.iter().map(|()| 0).collect()))
    });
    crate::wait_until(|| !files(&root.path().join("v1"), ".draft").is_empty());
    assert_eq!(get(&impatient, "one", b"mine"), b"mine");
    drop(thaw);
    assert_eq!(builder.join().unwrap(), Ok(Vec::new()));
}

#[test]
fn the_size_is_limited_and_what_is_in_use_stays() {
    let root = scratch();
    let (entries, mut options) = (root.path().join("v1"), CacheOptions::default());
    options.max_bytes = 100_000;
    let cache = Cache::open(&root, options).unwrap();
    for name in ["abandoned.draft", "someone else's"] {
        fs::write(entries.join(name), [0; 9000]).unwrap();
        age(&entries.join(name), 7200);
    }
    get(&cache, "favourite", &[1; 8000]);
    for round in 0..60 {
        let name = round.to_string();
        get(&cache, &name, &[2; 8000]);
        age(&entry(&cache, &name), 1000 - round);
        age(&entry(&cache, "favourite"), 5000);
        assert_eq!(get(&cache, "favourite", &[])[0], 1);
        let sizes =
            files(&entries, ".entry").into_iter().map(|path| fs::metadata(path).unwrap().len());
        assert!(sizes.sum::<u64>() <= 100_000);
        if round == 30 {
            fs::remove_file(entries.join("tally")).unwrap();
        }
    }
    assert!(entry(&cache, "52").exists() && !entry(&cache, "40").exists());
    assert_eq!(cache.stats().evictions as usize, 61 - files(&entries, ".entry").len());
    assert!(files(&entries, ".draft").is_empty() && entries.join("someone else's").exists());

    assert_eq!(get(&cache, "huge", &[3; 100_000]).len(), 100_000);
    assert!(!entry(&cache, "huge").exists() && cache.stats().failed_stores == 1);
}

#[test]
fn nothing_comes_from_where_others_can_write() {
    let root = scratch();
    let cache = open(&root);
    get(&cache, "one", b"stored");
    for (folder, mode) in [("", 0o777), ("", 0o1777), ("v1", 0o757), ("v1", 0o775)] {
        let folder = root.path().join(folder);
        set_mode(&folder, mode);
        assert_says(
            Cache::open(&root, CacheOptions::default()).unwrap_err(),
            "other users can write",
        );
        let later = cache.get_or_build(&key("one"), || Ok(Vec::new()));
        assert!(matches!(later, Err(Error::UnsafeFolder { .. })), "{later:?}");
        set_mode(&folder, 0o755);
    }
    assert_eq!(get(&cache, "one", b"rebuilt"), b"stored");
    set_mode(&entry(&cache, "one"), 0o666);
    assert_eq!(get(&cache, "one", b"rebuilt"), b"rebuilt");

    let elsewhere = root.path().join("elsewhere");
    fs::rename(entry(&cache, "one"), &elsewhere).unwrap();
    symlink(&elsewhere, entry(&cache, "one")).unwrap();
    assert_eq!(get(&cache, "one", b"once more"), b"once more");
    assert_says(Cache::open(elsewhere, CacheOptions::default()).unwrap_err(), "not a directory");
}
