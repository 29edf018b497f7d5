//! Stores, rendezvous and tagged messages over TCP and shared memory.
