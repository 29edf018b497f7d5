//! The mesh, its channels and the mailbox, used without a process group.

mod channel;
mod control;
mod junk;
mod mailbox;
mod support;
mod tampering;
