//! Development tasks for the rankwise workspace.

fn main() {}
