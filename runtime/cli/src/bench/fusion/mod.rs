//! `rankwise bench fusion`: checks four fused kernels at each size, then times them.
//!
//! `xtask/peers/fusion_bench.py` times PyTorch in the same way.

mod case;

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::ValueEnum;
use rankwise_devices::{Device, DeviceId};
use rankwise_jit::native::{Cache, CacheOptions};
use rankwise_jit::{Jit, Options};

use self::case::{Case, Tensors};
use super::timing::{BATCH_SECONDS, BATCHES};
use crate::exit::SUCCESS;

#[derive(Debug, clap::Args)]
#[command(after_long_help = include_str!("help.txt"))]
pub struct Args {
    /// Elements in a tensor, in rows of 1024; K, M and G are powers of 1024.
    #[arg(long, value_delimiter = ',', default_value = "65536,16777216", value_parser = elements)]
    elements: Vec<usize>,

    /// Where the tensors lie: cpu or cuda:N. A GPU's kernels are also compared with a copy.
    #[arg(long, default_value = "cpu")]
    device: DeviceId,

    /// The most threads that a call on the CPU uses.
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
    let count = rankwise_settings::size(text).map_err(|error| error.to_string())?;
    Some(count).filter(|&count| count > 0).ok_or("expected at least 1".into())
}

pub fn main(args: &Args) -> Result<u8> {
    let mut options = Options::from_env()?;
    options.threads = Some(args.threads.into());
    if !args.cached {
        options.cache = Some(Cache::disabled(CacheOptions::from_env()?));
    }
    let (device, is_gpu) = (Device::open(args.device)?, args.device != DeviceId::Cpu);
    // Nothing will run on the CPU, so no C compiler need be there.
    options.interpret |= is_gpu;
    let mut out = io::stdout();
    if !args.json {
        if cfg!(debug_assertions) {
            writeln!(out, "# This is a debug build. Build with --release for real figures.")?;
        }
        write!(
            out,
            "# {:<10}{:>12}{:>18}{:>14}",
            "case", "elements", "first call (us)", "time (us)"
        )?;
        if is_gpu {
            write!(out, "{:>10}{:>14}{:>8}", "GB/s", "copy (GB/s)", "share")?;
        }
        writeln!(out)?;
    }
    for &elements in &args.elements {
        let mut tensors = Tensors::new(&device, elements)?;
        let gigabytes = tensors.bytes() as f64 / 1e9;
        let copy =
            is_gpu.then(|| median_seconds(|calls| tensors.repeat_copy(calls))).transpose()?;
        for &case in Case::value_variants() {
            let Timing { peer, first, median } = measure(case, args.device, &mut tensors, &options)
                .with_context(|| format!("{case} of {elements} elements"))?;
            // Both count the bytes that are read and those that are written.
            let rates = copy
                .map(|copy| (case.traffic() as f64 * gigabytes / median, 2.0 * gigabytes / copy));
            let (first, median) = ((first * 1e6).round() as u64, (median * 1e9).round() / 1e3);
            if args.json {
                let mut row = serde_json::json!({
                    "peer": peer,
                    "case": case.to_string(),
                    "elements": elements,
                    "first_call_us": first,
                    "median_us": median,
                });
                if let Some((rate, copy)) = rates {
                    row["device"] = args.device.to_string().into();
                    row["gb_per_s"] = rate.into();
                    row["copy_gb_per_s"] = copy.into();
                    row["share_of_copy"] = (rate / copy).into();
                }
                writeln!(out, "{row}")?;
            } else {
                write!(out, "  {case:<10}{elements:>12}{first:>18}{median:>14.3}")?;
                if let Some((rate, copy)) = rates {
                    write!(out, "{rate:>10.1}{copy:>14.1}{:>7.0}%", 100.0 * rate / copy)?;
                }
                writeln!(out)?;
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

fn measure(
    case: Case,
    device: DeviceId,
    tensors: &mut Tensors,
    options: &Options,
) -> Result<Timing> {
    let expected = tensors.interpret_last_row(case)?;
    let start = Instant::now();
    let kernel = Jit::new(options.clone())?.kernel_for(&case.program()?, device)?;
    tensors.repeat(case, &kernel, 1)?;
    let first = start.elapsed().as_secs_f64();
    tensors.check_last_row(&expected)?;

    let median = median_seconds(|calls| tensors.repeat(case, &kernel, calls))?;
    let is_compiled = kernel.is_compiled() || device != DeviceId::Cpu;
    Ok(Timing {
        peer: if is_compiled { "rankwise" } else { "rankwise-interpreted" },
        first,
        median,
    })
}

/// Seconds a call, in the median batch.
fn median_seconds(mut repeat: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let mut batch = |calls: usize| {
        let start = Instant::now();
        repeat(calls)?;
        anyhow::Ok(start.elapsed().as_secs_f64() / calls as f64)
    };
    let calls = 2 + (BATCH_SECONDS / batch(2)?) as usize;
    let mut batches = (0..BATCHES).map(|_| batch(calls)).collect::<Result<Vec<_>>>()?;
    batches.sort_by(f64::total_cmp);
    Ok(batches[BATCHES / 2])
}
