//! The cache never gives other code than the compiler would, whatever file has changed.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use rankwise_jit::native::{Cache, CacheOptions, Compiler, Language, Library, WorkFolder};
use tempfile::TempDir;

use crate::{ANSWER, answer, c, load, scratch, scripted};

const INCLUDES: &str = "#include <n.h>\nint answer(void) { return N; }";
const CALLS: &str = "int part(void); int answer(void) { return part(); }";

/// A user's files, in a folder whose name needs escapes in a makefile, and a cache.
struct Project {
    root: TempDir,
    cache: Cache,
}

impl Project {
    fn new() -> Self {
        let root = scratch();
        Self {
            cache: Cache::open(root.path().join("cache"), CacheOptions::default()).unwrap(),
            root,
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("my $files #1").join(name)
    }

    fn flag(&self, flag: &str, name: &str) -> String {
        format!("{flag}{}", self.path(name).display())
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    fn define(&self, name: &str, value: i32) {
        self.write(name, format!("#define N {value}\n"));
    }

    /// Writes an object or an archive whose `part` returns `value`.
    fn part(&self, name: &str, value: i32) {
        let folder = WorkFolder::temporary().unwrap();
        let object =
            c().compile(&folder, &format!("int part(void) {{ return {value}; }}")).unwrap();
        let mut file = object.path().to_owned();
        if name.ends_with(".a") {
            file = folder.file("part.a").unwrap();
            assert!(
                Command::new("ar")
                    .arg("rc")
                    .args([&file, object.path()])
                    .status()
                    .unwrap()
                    .success()
            );
        }
        self.write(name, fs::read(file).unwrap());
    }

    /// Loads twice, and the second time must be a hit.
    #[track_caller]
    fn gives(&self, compiler: &Compiler, source: &str, expected: i32) {
        assert_eq!(answer(&load(&self.cache, compiler, source)), expected);
        let hits = self.cache.stats().hits;
        assert_eq!(answer(&load(&self.cache, compiler, source)), expected);
        assert_eq!(self.cache.stats().hits, hits + 1);
    }
}

#[test]
fn a_header_that_changes_or_is_shadowed_is_read_again() {
    let project = Project::new();
    let compiler = c().flags(["missing", "near", "far"].map(|it| project.flag("-I", it)));
    project.write("far/n.h", "#include <sub/outer.h>\n");
    project.write("far/sub/outer.h", "#include \"inner.h\"\n");
    project.write("near/unrelated.h", "");
    let places = ["far/inner.h", "far/inner.h", "near/inner.h", "far/sub/inner.h"];
    let places = places.into_iter().chain(["near/sub/outer.h", "near/n.h", "missing/n.h"]);
    for (place, value) in places.zip(1..) {
        project.define(place, value);
        project.gives(&compiler, INCLUDES, value);
    }
    fs::remove_file(project.path("missing/n.h")).unwrap();
    project.gives(&compiler, INCLUDES, 6);

    let built = project.cache.stats().compilations;
    project.write("near/job.log", "");
    project.define("near/n.h", 6);
    project.gives(&compiler, INCLUDES, 6);
    assert_eq!(project.cache.stats().compilations, built);
}

#[test]
fn a_system_folder_may_be_a_link_that_is_moved() {
    let project = Project::new();
    let compiler = c().flags([project.flag("-isystem", "the current one")]);
    for value in [1, 2] {
        project.define(&format!("{value}/n.h"), value);
        let _none_at_first = fs::remove_file(project.path("the current one"));
        symlink(value.to_string(), project.path("the current one")).unwrap();
        project.gives(&compiler, INCLUDES, value);
    }
}

#[test]
fn headers_that_are_forced_asked_for_or_named_by_a_macro_count() {
    let project = Project::new();
    let compiler = c().flags(["near", "far"].map(|it| project.flag("-I", it)));
    let optional = format!(
        "#if !__has_include(<n.h>)\n{ANSWER}\n#else\n#define NAME <n.h>\n#include NAME\nint answer(void) {{ return N; }}\n#endif"
    );
    project.write("near/unrelated.h", "");
    project.write("far/unrelated.h", "");
    let indirect = format!(
        "#define ASKED <m.h>\n#if __has_include(ASKED)\n{ANSWER}\n#else\nint answer(void) {{ return 0; }}\n#endif"
    );
    project.gives(&compiler, &indirect, 0);
    project.write("far/m.h", "");
    project.gives(&compiler, &indirect, 42);
    project.gives(&compiler, &optional, 42);
    let forced = compiler.clone().flags(["-include", "n.h"]);
    for (place, value) in [("far/n.h", 1), ("far/n.h", 2), ("near/n.h", 3)] {
        project.define(place, value);
        project.gives(&compiler, &optional, value);
        project.gives(
            &compiler,
            &INCLUDES.replace("#include <n.h>", "#define H <n.h>\n#include H"),
            value,
        );
        project.gives(&forced, "int answer(void) { return N; }", value);
    }
}

#[test]
fn a_precompiled_header_counts_as_the_compiler_takes_it() {
    let (project, folder) = (Project::new(), WorkFolder::temporary().unwrap());
    let compiler = c().flags([project.flag("-I", "")]);
    for value in [1, 2] {
        project.define("n.h", value);
        let mut precompile = Command::new(compiler.program());
        precompile.args(["-O2", "-fPIC", "-ffp-contract=off"]);
        precompile.args(cfg!(target_arch = "x86_64").then_some("-march=native"));
        assert!(precompile.arg(project.path("n.h")).status().unwrap().success());
        project.define("n.h", 0);
        // SAFETY: the source runs nothing when loaded.
        let fresh = unsafe { Library::open(compiler.build(&folder, INCLUDES).unwrap()) }.unwrap();
        project.gives(&compiler, INCLUDES, answer(&fresh));
    }
}

#[test]
fn a_library_or_object_that_changes_or_is_shadowed_is_linked_again() {
    let project = Project::new();
    let folders = ["near", "far"].map(|it| project.flag("-L", it));
    let searching = c().flags(folders).flags(["-lpart"]);
    for (place, value) in [("far/libpart.a", 1), ("far/libpart.a", 2), ("near/libpart.a", 3)] {
        project.part(place, value);
        project.gives(&searching, CALLS, value);
    }
    for value in [4, 5] {
        project.part("part.o", value);
        project.gives(&c().flags([project.path("part.o")]), CALLS, value);
    }
}

#[test]
fn files_of_flags_and_of_the_assembler_count() {
    let project = Project::new();
    let embeds = format!(
        r#"__asm__(".pushsection .rodata\n byte: .incbin \"{}\"\n .popsection");
           extern const char byte __attribute__((visibility("hidden")));
           int answer(void) {{ return byte; }}"#,
        project.path("byte").display()
    );
    for value in [1, 2] {
        project.write("flags", format!("-DN={value}"));
        let compiler = c().flags([project.flag("@", "flags")]);
        project.gives(&compiler, "int answer(void) { return N; }", value);
        project.write("byte", [value as u8]);
        project.gives(&c(), &embeds, value);
    }
}

#[test]
fn a_header_that_changes_during_the_build_leaves_no_stale_entry() {
    let project = Project::new();
    project.define("n.h", 1);
    let (cc, header) = (c().program().display().to_string(), project.flag("", "n.h"));
    let script = format!("'{cc}' \"$@\" && echo '#define N 2' > '{header}'");
    let compiler = Compiler::new(Language::C, scripted(project.root.path(), &script)).unwrap();
    project.gives(&compiler.flags([project.flag("-I", "")]), INCLUDES, 2);
}

#[test]
fn a_build_whose_inputs_are_unknown_works_and_is_not_stored() {
    let project = Project::new();
    let cc = c().program().display().to_string();
    let script = format!("case \"$*\" in *-MD*) exit 1;; esac; exec '{cc}' \"$@\"");
    let plain = Compiler::new(Language::C, scripted(project.root.path(), &script)).unwrap();
    project.write("part.c", "#include \"n.h\"\nint part(void) { return N; }");
    for value in [1, 2] {
        project.define("n.h", value);
        let compiler = plain.clone().flags([project.flag("-I", "")]);
        assert_eq!(answer(&load(&project.cache, &compiler, INCLUDES)), value);
        assert_eq!(
            answer(&load(&project.cache, &c().flags([project.path("part.c")]), CALLS)),
            value
        );
    }
    assert_eq!(project.cache.stats().failed_stores, 4);
}

#[test]
fn step_by_step_a_changed_header_or_archive_gives_another_file() {
    let (project, folder) = (Project::new(), WorkFolder::temporary().unwrap());
    let linked = |compiler: &Compiler, object| {
        // SAFETY: the sources run nothing when loaded.
        unsafe { Library::open(compiler.link(&folder, "same", &[object]).unwrap()) }.unwrap()
    };
    let objects = [1, 2].map(|value| {
        folder.write("n.h", format!("#define N {value}")).unwrap();
        c().compile(&folder, &INCLUDES.replace("<n.h>", "\"n.h\"")).unwrap()
    });
    assert_eq!(objects.map(|object| answer(&linked(&c(), object))), [1, 2]);
    let libraries = [3, 4].map(|value| {
        project.part("part.a", value);
        linked(&c().flags([project.path("part.a")]), c().compile(&folder, CALLS).unwrap())
    });
    assert_eq!(libraries.each_ref().map(answer), [3, 4]);
}
