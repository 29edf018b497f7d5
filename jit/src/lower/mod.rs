//! Turns a program into straight-line primitives. Nothing here knows of loops or of a device.

mod cast;
mod ops;
mod primitive;
mod schedule;
mod trace;

pub(crate) use self::cast::{cast, load, narrow, store, to_scratch};
pub(crate) use self::ops::apply;
pub(crate) use self::primitive::{Body, Instruction, Lane, Primitive};
pub(crate) use self::schedule::{BLOCK, Fold, Operand, PARTIALS, Pass, Place, Schedule, Stage};
pub(crate) use self::trace::{Value, trace};
