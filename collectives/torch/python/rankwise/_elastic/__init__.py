"""`rankwise.Elastic`. What it decides is in the Rust crate `rankwise-elastic`."""
