//! Transcendental functions, written once for the interpreter and for generated code.

mod real;

pub(crate) use real::Real;
