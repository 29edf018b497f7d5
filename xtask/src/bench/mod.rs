//! `cargo xtask bench`: times rankwise beside its peers, and writes `docs/performance.md`.
//!
//! The page holds the [`PUBLISHED`] benchmarks. The [`OTHERS`] run by name, and only print. The
//! peers are installed on first use, into `$PEERS` or `~/.cache/rankwise-peers`.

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

const USUAL_ROUNDS: NonZero<u16> = NonZero::new(3).unwrap();
const ROUND_LIMIT: Duration = Duration::from_secs(600);
/// Where a benchmark leaves its [`Section`], in the scratch folder.
const SECTION_FILE: &str = "section.json";

const CC: Need = Tool("cc", "gcc");
const CXX: Need = Tool("g++", "g++");
const MPIS: &[Need] = &[CC, Peer(OPEN_MPI), Peer(MPICH)];
const TC: Need = Tool("tc", "iproute2");
const LINKS: &[Need] = &[Hosts, TC];
const LINKS_AND_GLOO: &[Need] = &[Hosts, TC, Peer(TORCH)];

const BACKEND: &[Need] = &[Peer(TORCH), Need::Backend(contender::PROFILE)];
const BESIDE_ONECCL: &[Need] = &[CC, CXX, Peer(ONECCL), Peer(ONECCL_GPU)];
const BESIDE_DEEPSPEED: &[Need] =
    &[CXX, Peer(TORCH), Peer(DEEPSPEED), Need::Backend(contender::PROFILE)];

struct Benchmark(&'static str, &'static [Need], fn(&Lab, usize) -> Result<Section>);

const PUBLISHED: &[Benchmark] = &[
    Benchmark("allreduce", &[CC, Peer(OPEN_MPI), Peer(MPICH), Peer(TORCH)], compare::all_reduce),
    Benchmark("collectives", MPIS, compare::collectives),
    Benchmark("torch-allreduce", BACKEND, torch::all_reduce),
    Benchmark("torch-training", BACKEND, steps::training),
    Benchmark("link-gigabit", LINKS_AND_GLOO, slow_links::gigabit),
    Benchmark("encryption", &[Hosts], encryption::cost),
    Benchmark("torch-compression", lossy_training::STEP_NEEDS, lossy_training::step),
    Benchmark("elastic-recovery", elastic::RECOVERY, elastic::recovery),
    Benchmark("elastic-step", BACKEND, elastic::step),
    Benchmark("torch-watch", BACKEND, debugger::under_pytorch),
    Benchmark("fusion", &[CC, CXX, Peer(TORCH)], fusion::kernels),
    Benchmark("link-long", LINKS_AND_GLOO, slow_links::long),
    Benchmark("elastic-diloco", elastic::JOIN_NEEDS, diloco::slow_link),
    Benchmark("compression-loss", BACKEND, lossy_training::loss),
];

const OTHERS: &[Benchmark] = &[
    Benchmark("oneccl", BESIDE_ONECCL, |lab, rounds| compare::oneccl(lab, rounds, 2)),
    Benchmark("deepspeed", BESIDE_DEEPSPEED, compare::deepspeed),
    Benchmark("broadcast", MPIS, |lab, rounds| compare::collective(lab, rounds, "broadcast")),
    Benchmark("allgather", MPIS, |lab, rounds| compare::collective(lab, rounds, "allgather")),
    Benchmark("reduce_scatter", MPIS, |lab, n| compare::collective(lab, n, "reduce_scatter")),
    Benchmark("alltoall", MPIS, |lab, rounds| compare::collective(lab, rounds, "alltoall")),
    Benchmark("barrier", MPIS, compare::barrier),
    Benchmark("pingpong", MPIS, |lab, rounds| compare::collective(lab, rounds, "pingpong")),
    Benchmark("crowded", &[CC, Peer(OPEN_MPI)], compare::crowded),
    Benchmark("many-ranks", &[CC, Peer(OPEN_MPI)], compare::many_ranks),
    Benchmark("awkward", &[CC, Peer(OPEN_MPI)], compare::awkward),
    Benchmark("tcp", &[CC, Peer(OPEN_MPI)], compare::tcp),
    Benchmark("dtypes", &[], compare::half_precision),
    Benchmark("async", &[], compare::asynchronous),
    Benchmark("link-prediction", LINKS, link::prediction),
    Benchmark("link-bf16", LINKS, link::half_precision),
    Benchmark("link-overlap", LINKS, link::overlap),
    Benchmark("link-leaders", LINKS, link::leaders),
    Benchmark("arrays-allreduce", arrays::NEEDS, arrays::all_reduce),
    Benchmark("arrays-others", arrays::NEEDS, arrays::others),
    Benchmark("torch-collectives", BACKEND, torch::collectives),
    Benchmark("torch-overhead", BACKEND, torch::overhead),
    Benchmark("torch-memory", BACKEND, training_memory::peaks),
    Benchmark("torch-jobs", BACKEND, steps::jobs),
    Benchmark("torch-decoding", decoding::NEEDS, decoding::tokens),
    Benchmark("elastic-join", elastic::JOIN_NEEDS, elastic::join),
    Benchmark("elastic-finetune", elastic::FINETUNE, elastic::finetune),
    Benchmark("onnx", lab::WITH_MINILM, onnx::minilm),
    Benchmark("startup", &[], resources::startup),
    Benchmark("memory", &[], resources::memory),
    Benchmark("graph", &[CC, Peer(TORCH), Need::Example(graph::EXAMPLE)], graph::step),
    Benchmark("optimizer", &[CC, Peer(TORCH), Need::Example(optimizer::EXAMPLE)], optimizer::step),
    Benchmark("debugger", &[CC, Need::Example(debugger::EXAMPLE)], debugger::watch),
];

fn all() -> impl Iterator<Item = &'static Benchmark> {
    PUBLISHED.iter().chain(OTHERS)
}

fn is_published(name: &str) -> bool {
    PUBLISHED.iter().any(|benchmark| benchmark.0 == name)
}

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The benchmarks to run [default: those of docs/performance.md].
    names: Vec<String>,
    /// How often each program takes its turn. Figures are medians.
    #[arg(long, default_value_t = USUAL_ROUNDS)]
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
    let all = Vec::from_iter(all());
    let mut benchmarks = lab::select(&all, |benchmark| benchmark.0, &args.names)?;
    if args.list {
        for Benchmark(name, ..) in benchmarks {
            println!("{name}{}", if is_published(name) { " (published)" } else { "" });
        }
        return Ok(());
    }
    benchmarks.retain(|benchmark| !args.names.is_empty() || is_published(benchmark.0));
    let programs = lab::build("release")?;
    let mut unmeasured = Vec::new();
    for Benchmark(name, needs, _) in benchmarks {
        let start = Instant::now();
        let scratch = tempfile::tempdir()?;
        match measure(name, needs, &Lab::new(&programs, scratch.path()), args) {
            Ok(section) => {
                println!("## {name} (took {:.0?})\n\n{}", start.elapsed(), section.text);
                if !section.details.is_empty() {
                    println!("{}", section.details);
                }
                if is_published(name) && !args.no_write {
                    page::write(&root().join("docs"), name, &section)?;
                }
            }
            Err(error) => {
                println!("## {name} was not measured: {error:#}\n");
                unmeasured.push(*name);
            }
        }
    }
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
    let rounds = (args.rounds != USUAL_ROUNDS).then_some(args.rounds);
    section.text += &page::footer(name, rounds, &page::conditions(needs)?);
    Ok(section)
}

/// Runs a benchmark in this process.
pub fn run_benchmark(name: &str, lab: &Lab, rounds: usize) -> Result<()> {
    let benchmark = all().find(|benchmark| benchmark.0 == name);
    let section = benchmark.context("no such benchmark")?.2(lab, rounds)?;
    Ok(fs::write(lab.scratch.join(SECTION_FILE), serde_json::to_vec(&section)?)?)
}
