//! `cargo xtask bench`: times rankwise beside its peers, and writes `docs/performance.md`.

mod arrays;
mod chart;
mod compare;
mod contender;
mod debugger;
mod decoding;
mod diloco;
mod elastic;
mod encryption;
mod fusion;
mod graph;
mod link;
mod lossy_training;
pub mod many_cores;
mod onnx;
mod optimizer;
mod page;
mod resources;
mod slow_links;
mod steps;
mod table;
mod torch;
mod training_memory;

use std::fs;
use std::num::NonZero;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use self::page::Section;
use crate::lab::Need::{self, Hosts, Peer, Tool};
use crate::lab::peers::{DEEPSPEED, MPICH, ONECCL, ONECCL_GPU, OPEN_MPI, TORCH};
use crate::lab::{self, Lab, sandbox};
use crate::shell::root;

const ROUND_LIMIT: Duration = Duration::from_secs(600);
/// Where a benchmark leaves its [`Section`], in the scratch folder.
const SECTION_FILE: &str = "section.json";

const CC: Need = Tool("cc", "gcc");
const CXX: Need = Tool("g++", "g++");
const MPIS: &[Need] = &[CC, Peer(OPEN_MPI), Peer(MPICH)];

const BACKEND: &[Need] = &[Peer(TORCH), Need::Backend(contender::PROFILE)];
const BESIDE_ONECCL: &[Need] = &[CC, CXX, Peer(ONECCL), Peer(ONECCL_GPU)];
const BESIDE_DEEPSPEED: &[Need] =
    &[CXX, Peer(TORCH), Peer(DEEPSPEED), Need::Backend(contender::PROFILE)];

struct Benchmark(&'static str, &'static [Need], fn(&Lab, usize) -> Result<Section>);

const BENCHMARKS: &[Benchmark] = &[
    Benchmark("allreduce", &[CC, Peer(OPEN_MPI), Peer(MPICH), Peer(TORCH)], compare::all_reduce),
    Benchmark("oneccl", BESIDE_ONECCL, |lab, rounds| compare::oneccl(lab, rounds, 2)),
    Benchmark("deepspeed", BESIDE_DEEPSPEED, compare::deepspeed),
    Benchmark("broadcast", MPIS, |lab, rounds| compare::collective(lab, rounds, "broadcast")),
    Benchmark("allgather", MPIS, |lab, rounds| compare::collective(lab, rounds, "allgather")),
    Benchmark("reduce_scatter", MPIS, |lab, n| compare::collective(lab, n, "reduce_scatter")),
    Benchmark("alltoall", MPIS, |lab, rounds| compare::collective(lab, rounds, "alltoall")),
    Benchmark("barrier", MPIS, compare::barrier),
    Benchmark("pingpong", MPIS, compare::ping_pong),
    Benchmark("crowded", &[CC, Peer(OPEN_MPI)], compare::crowded),
    Benchmark("many-ranks", &[CC, Peer(OPEN_MPI)], compare::many_ranks),
    Benchmark("awkward", &[CC, Peer(OPEN_MPI)], compare::awkward),
    Benchmark("tcp", &[CC, Peer(OPEN_MPI)], compare::tcp),
    Benchmark("dtypes", &[], compare::half_precision),
    Benchmark("async", &[], compare::asynchronous),
    Benchmark("encryption", &[Hosts, Tool("tc", "iproute2")], encryption::cost),
    Benchmark("link", &[Hosts, Tool("tc", "iproute2"), Peer(TORCH)], link::shaped),
    Benchmark("link-long", &[Hosts, Tool("tc", "iproute2"), Peer(TORCH)], slow_links::long),
    Benchmark("link-compressed", &[Hosts, Tool("tc", "iproute2")], slow_links::compression),
    Benchmark("arrays-allreduce", arrays::NEEDS, arrays::all_reduce),
    Benchmark("arrays-others", arrays::NEEDS, arrays::others),
    Benchmark("torch-collectives", BACKEND, torch::collectives),
    Benchmark("torch-overhead", BACKEND, torch::overhead),
    Benchmark("torch-memory", BACKEND, training_memory::peaks),
    Benchmark("torch-training", BACKEND, steps::training),
    Benchmark("torch-sharded", BACKEND, steps::sharded),
    Benchmark("torch-jobs", BACKEND, steps::jobs),
    Benchmark("torch-compression", lossy_training::STEP_NEEDS, lossy_training::step),
    Benchmark("compression-loss", BACKEND, lossy_training::loss),
    Benchmark("torch-decoding", decoding::NEEDS, decoding::tokens),
    Benchmark("elastic-recovery", elastic::RECOVERY, elastic::recovery),
    Benchmark("elastic-step", BACKEND, elastic::step),
    Benchmark("elastic-join", elastic::JOIN_NEEDS, elastic::join),
    Benchmark("elastic-diloco", elastic::JOIN_NEEDS, diloco::slow_link),
    Benchmark("elastic-finetune", elastic::FINETUNE, elastic::finetune),
    Benchmark("onnx", lab::WITH_MINILM, onnx::minilm),
    Benchmark("startup", &[], resources::startup),
    Benchmark("memory", &[], resources::memory),
    Benchmark("graph", &[CC, Peer(TORCH), Need::Example(graph::EXAMPLE)], graph::step),
    Benchmark("optimizer", &[CC, Peer(TORCH), Need::Example(optimizer::EXAMPLE)], optimizer::step),
    Benchmark("debugger", &[CC, Need::Example(debugger::EXAMPLE)], debugger::watch),
    Benchmark("torch-watch", BACKEND, debugger::under_pytorch),
    Benchmark("fusion", &[CC, CXX, Peer(TORCH)], fusion::kernels),
];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The benchmarks to run, or all.
    names: Vec<String>,
    /// How often each program takes its turn. Figures are medians.
    #[arg(long, default_value = "3")]
    rounds: NonZero<u16>,
    /// Print the results, and leave docs/ as it is.
    #[arg(long)]
    no_write: bool,
    /// Print the benchmarks' names, and run nothing.
    #[arg(long)]
    list: bool,
    /// Print each command and its output.
    #[arg(long)]
    verbose: bool,
}

pub fn main(args: &Args) -> Result<()> {
    let benchmarks = lab::select(BENCHMARKS, |benchmark| benchmark.0, &args.names)?;
    if args.list {
        benchmarks.iter().for_each(|benchmark| println!("{}", benchmark.0));
        return Ok(());
    }
    let programs = lab::build("release")?;
    let (mut targets, mut unmeasured) = (Vec::new(), Vec::new());
    for Benchmark(name, needs, _) in benchmarks {
        let start = Instant::now();
        let scratch = tempfile::tempdir()?;
        match measure(name, needs, &Lab::new(&programs, scratch.path()), args) {
            Ok(section) => {
                println!("## {name} (took {:.0?})\n\n{}", start.elapsed(), section.text);
                if !args.no_write {
                    page::write(&root().join("docs"), name, &section)?;
                }
                targets.extend(section.targets);
            }
            Err(error) => {
                println!("## {name} was not measured: {error:#}\n");
                unmeasured.push(*name);
            }
        }
    }
    print!("{}", page::summary("", &targets));
    ensure!(unmeasured.is_empty(), "not measured: {}", unmeasured.join(", "));
    Ok(())
}

fn measure(name: &str, needs: &[Need], lab: &Lab, args: &Args) -> Result<Section> {
    if let Some(reason) = lab::obstacle(needs)? {
        anyhow::bail!(reason);
    }
    let mut command = sandbox::command("benchmark", name, lab)?;
    command.arg(format!("--rounds={}", args.rounds));
    sandbox::supervise(&mut command, ROUND_LIMIT * args.rounds.get().into(), args.verbose)?;
    let mut section: Section = serde_json::from_slice(&fs::read(lab.scratch.join(SECTION_FILE))?)?;
    section.text += &format!("\n*{}*\n", page::conditions(needs)?);
    Ok(section)
}

/// Runs a benchmark in this process.
pub fn run_benchmark(name: &str, lab: &Lab, rounds: usize) -> Result<()> {
    let benchmark = BENCHMARKS.iter().find(|benchmark| benchmark.0 == name);
    let section = benchmark.context("no such benchmark")?.2(lab, rounds)?;
    Ok(fs::write(lab.scratch.join(SECTION_FILE), serde_json::to_vec(&section)?)?)
}
