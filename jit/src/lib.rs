#![doc = include_str!("../README.md")]

#[allow(dead_code, unused_imports)]
mod math;
pub mod native;
