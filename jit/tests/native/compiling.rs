//! Folders, compilers, libraries and templates.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankwise_jit::native::{
    Compiler, Error, Language, Library, Template, WorkFolder, WorkOptions, unique_name,
};

use crate::{ANSWER, answer, assert_says, c, files, scratch, scripted, set_mode, wait_until};

fn open(path: impl AsRef<Path>) -> Result<Library, Error> {
    // SAFETY: the tests' sources do nothing unsound when loaded.
    unsafe { Library::open(path) }
}

fn is_mapped(path: &Path) -> bool {
    let name = path.file_name().unwrap().to_str().unwrap();
    String::from_utf8_lossy(&fs::read("/proc/self/maps").unwrap()).contains(name)
}

#[test]
fn c_and_cpp_objects_link_and_run_in_a_folder_with_an_awkward_name() {
    let root = scratch();
    let name = OsStr::from_bytes(b"-it's a \"folder\"; $(false) $LIB \xff");
    let folder = WorkFolder::at(root.path().join(name)).unwrap();
    let cpp = Compiler::from_env(Language::Cpp).unwrap();
    folder.write("base.h", "#define BASE 40").unwrap();
    let c_part = "#include \"base.h\"\nint base = BASE;";
    let cpp_part = r#"extern "C" { extern int base; int answer() {
        try { throw 2; } catch (int more) { return base + more; } } }"#;
    let objects = [c().compile(&folder, c_part).unwrap(), cpp.compile(&folder, cpp_part).unwrap()];
    let library = open(cpp.link(&folder, "my kernel's", &objects).unwrap()).unwrap();
    assert_eq!(answer(&library), 42);

    // SAFETY: `base` is an int, which nothing else is using.
    unsafe { library.symbol::<*mut i32>("base").unwrap().write(1) };
    assert_eq!(answer(&library), 3);
    for name in ["missing", "nul\0inside", ""] {
        // SAFETY: it is never used.
        let error = unsafe { library.symbol::<*const u8>(name) }.unwrap_err();
        assert!(matches!(error, Error::NoSymbol { .. }), "{error}");
    }
}

#[test]
fn objects_are_named_by_content_and_a_reused_name_never_gives_old_code() {
    let folder = WorkFolder::temporary().unwrap();
    let source = "int answer(void) { return N; }";
    let objects =
        ["-DN=1", "-DN=2", "-DN=1"].map(|flag| c().flags([flag]).compile(&folder, source).unwrap());
    assert!(objects[0] != objects[1] && objects[0] == objects[2]);
    let libraries =
        [0, 1].map(|i| open(c().link(&folder, "same", &objects[i..=i]).unwrap()).unwrap());
    assert_eq!(libraries.each_ref().map(answer), [1, 2]);
}

#[test]
fn a_library_calls_its_own_functions_and_the_maths_library() {
    let folder = WorkFolder::temporary().unwrap();
    let source = "double cbrt(double); volatile double cube = 8; int getpid(void) { return 40; }
                  int answer(void) { return getpid() + (int)(cbrt(cube) + 0.5); }";
    assert_eq!(answer(&open(c().build(&folder, source).unwrap()).unwrap()), 42);
}

#[test]
fn loading_fast_math_leaves_the_threads_denormals_alone() {
    let folder = WorkFolder::temporary().unwrap();
    let _library = open(c().flags(["-ffast-math"]).build(&folder, ANSWER).unwrap()).unwrap();
    assert_ne!((std::hint::black_box(f32::MIN_POSITIVE) / 2.0).to_bits(), 0);
}

#[test]
fn unloading_tells_whether_the_library_left() {
    let folder = WorkFolder::temporary().unwrap();
    for (flags, leaves) in [(&[][..], true), (&["-Wl,-z,nodelete"], false)] {
        let path = c().freestanding().flags(flags).build(&folder, ANSWER).unwrap();
        let library = open(&path).unwrap();
        assert!(is_mapped(&path));
        assert_eq!((library.unload(), !is_mapped(&path)), (Ok(leaves), leaves));
    }
}

#[test]
fn failures_carry_the_tools_own_words() {
    let folder = WorkFolder::temporary().unwrap();
    assert_says(c().compile(&folder, "int x = not_declared;").unwrap_err(), "not_declared");
    let object = c().compile(&folder, ANSWER).unwrap();
    assert_says(c().link(&folder, "twice", &[object.clone(), object]).unwrap_err(), "answer");
    let unresolved = c().build(&folder, "int absent(void); int f(void) { return absent(); }");
    assert_says(open(unresolved.unwrap()).unwrap_err(), "absent");
    assert_says(open(folder.write("text.so", "text").unwrap()).unwrap_err(), "text.so");
    let idle = Compiler::new(Language::C, "true").unwrap();
    assert_says(idle.build(&folder, ANSWER).unwrap_err(), "the compiler's result");
}

#[test]
fn a_hung_compiler_is_ended_with_its_children() {
    let (root, folder) = (scratch(), WorkFolder::temporary().unwrap());
    let script =
        r#"echo thinking; sleep 600 & echo $! > "$HERE/new"; mv "$HERE/new" "$HERE/pid"; wait"#;
    let compiler = Compiler::new(Language::C, scripted(root.path(), script)).unwrap();
    // On a busy machine a short limit can pass before there is a child to end.
    let mut limits = (0..).map(|power| Duration::from_millis(200 << power));
    let (error, child) = limits
        .find_map(|limit| {
            let error = compiler.clone().timeout(limit).build(&folder, ANSWER).unwrap_err();
            Some((error, fs::read_to_string(root.path().join("pid")).ok()?))
        })
        .unwrap();
    assert!(matches!(&error, Error::Timeout { output, .. } if output == "thinking"), "{error}");
    let status = || fs::read_to_string(format!("/proc/{}/stat", child.trim()));
    wait_until(|| status().map_or(true, |status| status.contains(") Z")));
}

#[test]
fn neither_a_flood_of_output_nor_a_daemon_holds_up_a_compilation() {
    let (root, folder) = (scratch(), WorkFolder::temporary().unwrap());
    let script = r#"(while [ -d "$HERE" ]; do sleep 0.1; done) & yes | head -c 3000000; exit 1"#;
    let compiler = Compiler::new(Language::C, scripted(root.path(), script)).unwrap();
    let error = compiler.timeout(Duration::MAX).build(&folder, ANSWER).unwrap_err();
    let Error::Compile { output, .. } = error else { panic!("{error}") };
    assert!(output.len() < 66_000 && output.ends_with("left out]"));
}

#[test]
fn commands_are_read_as_people_type_them() {
    let root = scratch();
    let program = root.path().join("my tools/it's cc");
    fs::create_dir(program.parent().unwrap()).unwrap();
    symlink("/bin/echo", &program).unwrap();
    let path = program.to_str().unwrap();
    let escaped = path.replace(' ', "\\ ").replace('\'', "\\'");
    let key = |command: &str| {
        let compiler = Compiler::new(Language::C, command).unwrap();
        assert_eq!(compiler.program(), program, "{command}");
        compiler.key("")
    };
    for command in [format!(" {path}\r\n"), format!("\"{path}\""), escaped.clone()] {
        assert_eq!(key(&command), key(path));
    }
    for command in [format!("{path}  '-DA=b c'"), format!("\"{path}\"\t-DA=\"b c\"")] {
        assert_eq!(key(&command), key(&format!("{escaped} -DA=b\\ c")));
        assert_ne!(key(&command), key(path));
    }
    for (command, fault) in
        [("no-such-cc", "no program"), ("/", "no program"), ("'cc", "quote"), (" ", "empty")]
    {
        assert_says(Compiler::new(Language::C, command).unwrap_err(), fault);
    }
}

#[test]
fn a_private_folder_goes_unless_it_is_kept() {
    let root = scratch();
    let mut options = WorkOptions::default();
    options.parent = Some(root.path().join("made/on/demand"));
    for keep in [false, true] {
        options.keep = keep;
        let folder = WorkFolder::new(&options).unwrap();
        let file = folder.write("a.c", "text").unwrap();
        assert_eq!(fs::metadata(folder.path()).unwrap().permissions().mode() & 0o77, 0);
        drop(folder);
        assert_eq!((file.exists(), file.parent().unwrap().exists()), (keep, keep));
    }
    let file = WorkFolder::at(root.path()).unwrap().write("b.c", "text").unwrap();
    let given = WorkFolder::at(root.path()).unwrap();
    assert!(file.exists());
    assert_eq!(
        (given.remove("b.c"), given.remove("b.c"), file.exists()),
        (Ok(true), Ok(false), false)
    );
}

#[test]
fn names_cannot_leave_the_folder() {
    let root = scratch();
    let (folder, outside) =
        (WorkFolder::at(root.path().join("in")).unwrap(), root.path().join("out"));
    fs::write(&outside, "precious").unwrap();
    for name in ["../out", outside.to_str().unwrap(), "a/b", "..", ".", "", "a\0"] {
        let refusal = Error::BadName { name: name.into() };
        assert_eq!(folder.write(name, "").unwrap_err(), refusal);
        assert_eq!(folder.remove(name).unwrap_err(), refusal);
        assert_eq!(c().link(&folder, name, &[]).unwrap_err(), refusal);
    }
    symlink(&outside, folder.path().join("link")).unwrap();
    folder.write("link", "other").unwrap();
    assert_eq!(fs::read_to_string(&outside).unwrap(), "precious");
    assert_eq!(files(folder.path(), "").len(), 1);
}

#[test]
fn a_work_folder_that_others_could_write_or_replace_is_refused() {
    let root = scratch();
    set_mode(root.path(), 0o777);
    assert_says(WorkFolder::at(root.path()).unwrap_err(), "other users can write it (mode 777)");
    assert!(matches!(WorkFolder::at(root.path().join("in")), Err(Error::UnsafeFolder { .. })));
    set_mode(root.path(), 0o1777);
    assert!(WorkFolder::at(root.path()).is_err() && WorkFolder::at(root.path().join("in")).is_ok());
}

#[test]
fn templates_fill_their_gaps_once() {
    let template = Template::new("${type} a[] = {{${ n }}}; // $${n} $5 ${type}");
    let text = template.render(&[("type", &"${n}"), ("n", &7), ("unused", &0)]).unwrap();
    assert_eq!(text, "${n} a[] = {{7}}; // ${n} $5 ${n}");
    assert_says(
        Template::new("\n${a}").render(&[]).unwrap_err(),
        "line 2 of the template: no value for \"a\"",
    );
    assert_says(
        Template::new("${a\n}").render(&[]).unwrap_err(),
        "line 1 of the template: `${` is not closed",
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_text_can_be_escaped_for_a_template(text in "[${}aé\n]{0,12}") {
        prop_assert_eq!(Template::new(text.replace("${", "$${")).render(&[]), Ok(text));
    }

    #[test]
    fn unique_names_are_distinct_identifiers(prefix in ".{0,6}") {
        let names = HashSet::from([unique_name(&prefix), unique_name(&prefix)]);
        prop_assert_eq!(names.len(), 2);
        for name in names {
            prop_assert!(name.starts_with(|first: char| first.is_ascii_alphabetic()));
            prop_assert!(name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_'));
        }
    }
}
