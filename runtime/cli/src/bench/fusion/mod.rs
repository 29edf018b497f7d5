//! `rankwise bench fusion`: checks four fused kernels at each size, then times them.
//!
//! `xtask/peers/fusion_bench.py` times PyTorch in the same way.

mod case;

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::ValueEnum;
use rankwise_jit::native::{Cache, CacheOptions};
use rankwise_jit::{Jit, Options};

use self::case::{Case, Tensors};
use super::size;
use super::timing::{BATCH_SECONDS, BATCHES};
use crate::status::SUCCESS;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Elements in a tensor, in rows of 1024; K, M and G are powers of 1024.
    #[arg(long, value_delimiter = ',', default_value = "65536,16777216", value_parser = elements)]
    elements: Vec<usize>,

    /// The most threads that a call uses.
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: u16,

    /// Use the kernel cache. Without this, every first call runs the compiler.
    #[arg(long)]
    cached: bool,

    /// Print one line of JSON for each case and size.
    #[arg(long)]
    json: bool,
}

fn elements(text: &str) -> Result<usize, String> {
    Some(size::parse(text)?).filter(|&count| count > 0).ok_or("expected at least 1".into())
}

pub fn main(args: &Args) -> Result<u8> {
    let mut options = Options::from_env()?;
    options.threads = Some(args.threads.into());
    if !args.cached {
        options.cache = Some(Cache::disabled(CacheOptions::from_env()?));
    }
    let mut out = io::stdout();
    if !args.json {
        if cfg!(debug_assertions) {
            writeln!(out, "# This is a debug build. Build with --release for real figures.")?;
        }
        writeln!(
            out,
            "# {:<10}{:>12}{:>18}{:>14}",
            "case", "elements", "first call (us)", "time (us)"
        )?;
    }
    for &elements in &args.elements {
        let mut tensors = Tensors::new(elements)?;
        for &case in Case::value_variants() {
            let Timing { peer, first, median } = measure(case, &mut tensors, &options)
                .with_context(|| format!("{case} of {elements} elements"))?;
            let (first, median) = ((first * 1e6).round() as u64, (median * 1e9).round() / 1e3);
            if args.json {
                let row = serde_json::json!({
                    "peer": peer,
                    "case": case.to_string(),
                    "elements": elements,
                    "first_call_us": first,
                    "median_us": median,
                });
                writeln!(out, "{row}")?;
            } else {
                writeln!(out, "  {case:<10}{elements:>12}{first:>18}{median:>14.3}")?;
            }
        }
    }
    Ok(SUCCESS)
}

/// In seconds.
struct Timing {
    peer: &'static str,
    first: f64,
    median: f64,
}

fn measure(case: Case, tensors: &mut Tensors, options: &Options) -> Result<Timing> {
    let expected = tensors.interpret_last_row(case)?;
    let start = Instant::now();
    let kernel = Jit::new(options.clone())?.kernel(&case.program()?)?;
    tensors.repeat(case, &kernel, 1)?;
    let first = start.elapsed().as_secs_f64();
    tensors.check_last_row(&expected)?;

    let mut batch = |calls: usize| {
        let start = Instant::now();
        tensors.repeat(case, &kernel, calls)?;
        anyhow::Ok(start.elapsed().as_secs_f64() / calls as f64)
    };
    let calls = 2 + (BATCH_SECONDS / batch(2)?) as usize;
    let mut batches = (0..BATCHES).map(|_| batch(calls)).collect::<Result<Vec<_>>>()?;
    batches.sort_by(f64::total_cmp);
    let peer = if kernel.is_compiled() { "rankwise" } else { "rankwise-interpreted" };
    Ok(Timing { peer, first, median: batches[BATCHES / 2] })
}
