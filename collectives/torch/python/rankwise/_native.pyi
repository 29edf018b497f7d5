"""The native half of this package. `src/lib.rs` defines it."""

VERSION: str
