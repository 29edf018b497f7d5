//! `cargo xtask package`: packs what would be published, and uses it as a new user would.
//! Nothing is uploaded.

mod consumer;
mod crates;
mod environment;
mod installed;
mod manylinux;
pub mod prebuilt;
mod registry;
mod wheel;

use std::time::Instant;

use anyhow::Result;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Part {
    /// The libraries and the command, from their packages and from git.
    Crates,
    /// The wheel and the sdist, which are left in target/dist.
    Wheel,
}

pub fn main(only: Option<Part>) -> Result<()> {
    let mut summary = String::new();
    for part in only.map_or(vec![Part::Crates, Part::Wheel], |part| vec![part]) {
        let start = Instant::now();
        let said = match part {
            Part::Crates => crates::check()?,
            Part::Wheel => wheel::check()?,
        };
        summary += &format!("== {part:?}, in {} s\n{said}\n", start.elapsed().as_secs());
    }
    print!("{summary}");
    Ok(())
}
