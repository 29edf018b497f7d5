//! The server on real sockets, with ranks and a page whose every call the tests make.

mod access;
mod control;
mod evidence;
mod health;
mod job;
mod misbehaviour;
mod outcome;
mod plain;
mod relay;
mod repeats;
mod support;
