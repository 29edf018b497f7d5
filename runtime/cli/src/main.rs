//! Launch, benchmark and diagnose rankwise jobs.

fn main() {}
