//! Everything that happens before ranks exchange data: sockets, stores, launchers and rendezvous.

mod admission;
mod contact;
mod file_store;
mod launch;
mod net;
mod processes;
mod rendezvous;
mod server;
mod stores;
mod support;
