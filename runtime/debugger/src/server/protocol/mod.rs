//! The server's edge of MindSpore's protocol. Nothing else in the server knows its messages.

mod calls;
mod commands;
mod graph;
mod tensors;
mod uploads;

pub use self::calls::serve;
