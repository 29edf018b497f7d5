//! `rankwise bench`: checks one operation at each size, then times it.

mod args;
mod buffer;
mod case;
mod check;
mod fusion;
mod pattern;
mod report;
mod timing;

use anyhow::{Context, Result, bail};
use rankwise_collectives::{Options, ProcessGroup, Transport};
use rankwise_devices::{DType, Device, Element, ElementVisitor};

use self::args::{Args, Op, TransportArg};
use self::case::Case;
pub use self::case::round_trips;
use self::pattern::Sample;
use self::report::{Report, Row};
use crate::exit::{SUCCESS, Usage};
use crate::place::Place;
use crate::{group, run};

const DEFAULT_SIZES: [usize; 6] = [8, 1 << 10, 64 << 10, 1 << 20, 25 << 20, 128 << 20];

#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(disable_help_subcommand = true)]
#[command(after_long_help = include_str!("help.txt"))]
pub struct Command {
    #[command(flatten)]
    collective: Option<Args>,

    #[command(subcommand)]
    other: Option<Other>,
}

#[derive(Debug, clap::Subcommand)]
enum Other {
    /// Check four of the JIT's fused kernels, then time them.
    Fusion(fusion::Args),
}

pub fn main(command: &Command) -> Result<u8> {
    match (&command.other, &command.collective) {
        (Some(Other::Fusion(args)), _) => fusion::main(args),
        (None, Some(args)) => collective(args),
        (None, None) => bail!(Usage("name an operation, or fusion".into())),
    }
}

fn collective(args: &Args) -> Result<u8> {
    if args.asynchronous && args.op != Op::AllReduce {
        bail!(Usage(format!("--async is for allreduce, not {}", args.op)));
    }
    if args.compress.is_some() && !matches!(args.op, Op::AllReduce | Op::ReduceScatter) {
        bail!(Usage(format!("--compress is for allreduce and reduce_scatter, not {}", args.op)));
    } else if args.compress.is_some()
        && !matches!(args.dtype, DType::F32 | DType::BF16 | DType::F16)
    {
        bail!(Usage(format!("--compress is for f32, bf16 and f16, not {}", args.dtype)));
    }
    for (is_set, option) in [(args.shared_buffers, "--shared-buffers"), (args.fresh, "--fresh")] {
        if is_set && args.device != Place::HOST {
            bail!(Usage(format!("{option} is for the CPU, not {}", args.device)));
        }
    }
    if args.op == Op::Nothing && !args.fresh {
        bail!(Usage("none has nothing to time without --fresh".into()));
    }
    let mut options = Options::from_env()?;
    if let Some(ranks) = args.ranks.filter(|_| !args.as_rank) {
        args.op.check_ranks(ranks)?;
        return run::relaunch(ranks, args.pin);
    }
    match args.transport {
        Some(TransportArg::Auto) => options.transport = Transport::Auto,
        Some(TransportArg::Tcp) => options.transport = Transport::Tcp,
        Some(TransportArg::Fabric) => options.transport = Transport::Fabric,
        None => {}
    }
    let group = ProcessGroup::from_env_with(options)?;
    args.op.check_ranks(group.size())?;

    let (measure, gpu) = (args.dtype.visit(Measure), open_gpu(args.device, &group)?);
    let report = Report::begin(&group, args)?;
    let sizes = match (&args.sizes[..], args.op) {
        ([], Op::Barrier) => &[0],
        ([], _) => &DEFAULT_SIZES[..],
        (sizes, _) => sizes,
    };
    for &bytes in sizes {
        let row = measure(&group, args, gpu.as_ref(), bytes);
        report.print(&row.with_context(|| format!("{} of {bytes} bytes", args.op))?)?;
    }
    report.end()?;
    group.close()?;
    Ok(SUCCESS)
}

/// Picks the [`measure`] for a dtype.
struct Measure;

impl ElementVisitor for Measure {
    type Output = fn(&ProcessGroup, &Args, Option<&Device>, usize) -> Result<Row>;

    fn visit<T: Element>(self) -> Self::Output {
        measure::<T>
    }
}

fn measure<T: Sample>(
    group: &ProcessGroup,
    args: &Args,
    gpu: Option<&Device>,
    bytes: usize,
) -> Result<Row> {
    let mut case = Case::<T>::new(group, args, gpu, bytes)?;
    check::check(&mut case)?;
    case.fill_for_timing()?;
    let repeat = if args.fresh { Case::repeat_fresh } else { Case::repeat };
    let seconds = timing::median_seconds(group, &mut |calls| repeat(&mut case, calls))?;
    Ok(Row { bytes, count: case.full.len(), seconds })
}

/// This rank's GPU, if it is to use one.
fn open_gpu(place: Place, group: &ProcessGroup) -> Result<Option<Device>, rankwise_devices::Error> {
    (place != Place::HOST).then(|| Device::open(place.id(group::local_rank(group)))).transpose()
}
