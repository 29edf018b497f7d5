//! Little-endian values, strings and vectors over any Read or Write.
