use std::fs;

use super::breaches;

/// What is said of a crate of these files.
fn report(files: &[(&str, &str)]) -> String {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = root.path().join("c/src").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    breaches(root.path(), "c").unwrap().join("\n")
}

/// What is said if `b` needs `a`, and `a` has this code.
fn with_a(code: &str) -> String {
    let a = format!("pub struct A;\n{code}");
    let lib = "mod a; mod b; pub use a::A; pub use b::{B, make as b_make}; pub use std::mem::drop;";
    report(&[("lib.rs", lib), ("a.rs", &a), ("b.rs", "pub struct B(crate::A); pub fn make() {}")])
}

#[test]
fn a_cycle_is_shown_with_its_imports() {
    let expected = "c/src/lib.rs: a cycle among a, b\n  \
        a -> b: B (c/src/a.rs:2)\n  \
        b -> a: A (c/src/b.rs:1)";
    assert_eq!(with_a("use crate::B;"), expected);
}

#[test]
fn every_way_to_name_an_item_counts() {
    for code in [
        "use super::b::{B as Other};",
        "use crate::b::*;",
        "use crate::b; #[serde(with = \"b\")] struct S;",
        "use crate::b; fn f() { b::make() }",
        "use crate::b::{self as c}; fn f() { c::make() }",
        "fn f() { use crate::B; }",
        "fn f() { crate::b_make() }",
        "fn f(_: Vec<crate::B>) {}",
        "fn f() { println!(\"{:?}\", [crate::b::make()]) }",
        "macro_rules! m { () => { $crate::b_make() } }",
        "pub use crate::B; fn f(_: B) {}",
        "use crate::b::MadeByAMacro;",
    ] {
        assert!(with_a(code).contains("a cycle among a, b"), "{code}");
    }
}

#[test]
fn tests_links_re_exports_and_namesakes_do_not_count() {
    for code in [
        "#[cfg(test)] mod tests { use crate::B; }",
        "#[cfg(all(test, loom))] mod absent;",
        "#[cfg(test)] use crate::B;",
        "impl A { #[cfg(test)] fn f(_: crate::B) {} }",
        "/// [`B`](crate::B)\npub(crate) fn f() {}",
        "pub use crate::B;",
        "use crate::drop;",
        "pub(in crate::b) fn f() {}",
        "pub use crate::b::make; fn f(x: X) { assert!(x.make() && X::<u8>::make()) }",
    ] {
        assert_eq!(with_a(code), "", "{code}");
    }
}

#[test]
fn a_cycle_may_be_long_and_pass_through_folders() {
    let found = report(&[
        (
            "lib.rs",
            "mod a; mod b { use crate::c::C; pub struct B; } mod c; mod d { use crate::c::C; }",
        ),
        ("a/mod.rs", "#[cfg_attr(unix, path = \"x.rs\")] mod os; mod y; pub use y::Y;"),
        ("a/x.rs", "use crate::b::B;"),
        ("a/y.rs", "pub struct Y;"),
        ("c.rs", "pub struct C(crate::a::Y);"),
    ]);
    assert!(found.starts_with("c/src/lib.rs: a cycle among a, b, c\n"), "{found}");
    assert_eq!(found.lines().count(), 4, "{found}");
}

#[test]
fn only_a_child_that_continues_its_parent_may_use_it() {
    let with_child = |code| report(&[("main.rs", "mod a; struct P(a::A);"), ("a.rs", code)]);
    assert!(with_child("pub struct A(super::P);").contains("a cycle among (its own code), a"));
    assert_eq!(with_child("use super::P; pub struct A; impl P {}"), "");
}

#[test]
fn an_error_may_hold_what_it_is_about_but_not_call_it() {
    let with_error = |code| {
        let a = "pub struct A; impl A { pub fn new() -> crate::error::Error {} }";
        report(&[("lib.rs", "mod a; mod error;"), ("a.rs", a), ("error.rs", code)])
    };
    assert_eq!(with_error("use crate::a::A; pub enum Error { Bad(A) }"), "");
    assert!(
        with_error("use crate::a::A; pub struct Error; fn f() { A::new(); }").contains("cycle")
    );
}

#[test]
fn hidden_items_are_refused() {
    for code in [
        "#[doc(hidden)] pub fn f() {}",
        "#[doc(hidden)] pub mod m {}",
        "#[doc(hidden)] pub use std::mem;",
        "impl A { #[doc(hidden)] pub fn f() {} }",
        "macro_rules! m { () => { #[doc(hidden)] pub fn f() {} } }",
    ] {
        assert_eq!(with_a(code), "c/src/a.rs:2: a hidden item", "{code}");
    }
}
