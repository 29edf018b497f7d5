//! Programs from the documentation of rankwise 0.1.0 (commit e77bc4e), which must keep working.
//!
//! `blocks.md` has the Rust blocks of that release's manual and READMEs, which run as doc tests.
//! `examples` has three of its programs, which `cargo xtask interop first-release` runs as jobs.
//! Change one of them only by following an upgrade step of `CHANGELOG.md`.

#[cfg(doctest)]
#[doc = include_str!("blocks.md")]
struct Blocks;
