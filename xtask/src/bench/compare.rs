//! Comparisons on one host.

use anyhow::Result;

use super::chart::{self, Series};
use super::contender::Contender::{
    self, FillAndRead, Mpich, OneCclOnLibfabric, OneCclOnMpi, OpenMpi, Rankwise, Torch,
};
use super::contender::{Case, race};
use super::page::Section;
use super::table::{self, KIB, MIB, Table, figure, geometric_mean};
use crate::lab::Lab;

const SIZES: &[usize] = &[8, KIB, 64 * KIB, MIB, 25 * MIB, 128 * MIB];
/// The columns of the page's tables.
pub const FEW_SIZES: &[usize] = &[8, 64 * KIB, MIB, 25 * MIB];
pub const TWO_RANKS: Case =
    Case { op: "allreduce", ranks: 2, over_tcp: false, fresh: false, sizes: SIZES };
const FRESH: Case = Case {
    fresh: true,
    sizes: &[8, KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 25 * MIB],
    ..TWO_RANKS
};

pub const OURS: Contender = Rankwise("rankwise", &[]);
pub const SHARED: Contender = Rankwise("rankwise, shared buffers", &["--shared-buffers"]);
/// The field of [`all_reduce`], and the places of the MPIs in it.
const FIELD: [Contender; 6] = [OURS, SHARED, OpenMpi, Mpich, Torch("Gloo", "gloo"), FillAndRead];
const MPIS: [usize; 2] = [2, 3];
/// The rows of [`collectives`]: a label, the operation, and whether it goes over TCP.
const COLLECTIVES: [(&str, &str, bool); 5] = [
    ("Broadcast", "broadcast", false),
    ("All-gather", "allgather", false),
    ("Reduce-scatter", "reduce_scatter", false),
    ("All-to-all", "alltoall", false),
    ("All-reduce, TCP", "allreduce", true),
];

/// The times of one race.
pub struct Comparison {
    case: Case,
    /// In the order of the contenders.
    times: Vec<Vec<f64>>,
    table: Table,
    rounds: usize,
}

impl Comparison {
    pub fn run(lab: &Lab, rounds: usize, case: Case, field: &[Contender]) -> Result<Self> {
        Ok(Self::new(rounds, case, field, race(lab, case, field, rounds)?))
    }

    fn new(rounds: usize, case: Case, field: &[Contender], times: Vec<Vec<f64>>) -> Self {
        let mut table = Table::new("µs a call", case.sizes.iter().map(|&size| table::size(size)));
        for (contender, times) in field.iter().zip(&times) {
            table.row(contender.label(), times.iter().copied().map(figure));
        }
        Self { case, times, table, rounds }
    }

    /// Microseconds a call, at each size.
    pub fn times(&self, contender: usize) -> &[f64] {
        &self.times[contender]
    }

    /// The best time among `peers` over that of `ours`, at each size.
    pub fn ratios(&self, ours: usize, peers: &[usize]) -> Vec<f64> {
        let best =
            |size| peers.iter().fold(f64::MAX, |best, &peer| best.min(self.times[peer][size]));
        (0..self.case.sizes.len()).map(|size| best(size) / self.times[ours][size]).collect()
    }

    fn ratio_row(&mut self, label: &str, ours: usize, peers: &[usize]) {
        let ratios = self.ratios(ours, peers);
        self.table.row(label, ratios.iter().map(|ratio| format!("**{ratio:.2}**")));
    }

    /// Adds the time of the best of the others over that of the first contender.
    pub fn against_the_rest(mut self) -> Section {
        self.ratio_row("**Ratio**", 0, &Vec::from_iter(1..self.times.len()));
        self.text().into()
    }

    fn text(&self) -> String {
        let Self { case: Case { op, ranks, fresh, .. }, table, rounds, .. } = self;
        let data = if *fresh { " with fresh data" } else { "" };
        format!("`{op}` on {ranks} ranks{data}, {}.\n\n{table}", table::rounds(*rounds))
    }
}

pub fn all_reduce(lab: &Lab, rounds: usize) -> Result<Section> {
    Ok(all_reduce_section(Comparison::run(lab, rounds, FRESH, &FIELD)?))
}

fn all_reduce_section(mut race: Comparison) -> Section {
    let mut table = Table::new("µs", FEW_SIZES.iter().map(|&size| table::size(size)));
    for (contender, times) in FIELD.iter().zip(&race.times).filter(|it| *it.0 != FillAndRead) {
        let shown = FRESH.sizes.iter().zip(times).filter(|(size, _)| FEW_SIZES.contains(size));
        table.row(contender.label(), shown.map(|(_, &time)| figure(time)));
    }
    let [ordinary, shared] = [0, 1].map(|ours| geometric_mean(&race.ratios(ours, &MPIS)));
    let text = format!(
        "{table}\nIn the geometric mean over the chart's sizes, rankwise is {ordinary:.2} times as \
         fast as the faster MPI, or {shared:.2} times with shared buffers.\n"
    );
    let series = [4, 2, 3, 0, 1]
        .map(|index| Series { label: FIELD[index].label(), speeds: race.ratios(index, &MPIS) });
    let chart = chart::speeds(FRESH.sizes, &series, &super::page::hardware());

    race.ratio_row("**Ratio**", 0, &MPIS);
    race.ratio_row("**Ratio, shared buffers**", 1, &MPIS);
    // The fill and the read are the same for every program, so they limit the ratio.
    race.ratio_row("Ratio, if a call took no time", 5, &MPIS);
    Section { text, details: race.text(), chart: Some(chart) }
}

/// Over TCP the peer is Open MPI alone, and neither side encrypts.
pub fn collectives(lab: &Lab, rounds: usize) -> Result<Section> {
    let mut ratios = Vec::new();
    for (_, op, over_tcp) in COLLECTIVES {
        let field = if over_tcp { &[OURS, OpenMpi][..] } else { &[OURS, OpenMpi, Mpich] };
        let case = Case { op, over_tcp, sizes: FEW_SIZES, ..TWO_RANKS };
        let race = Comparison::run(lab, rounds, case, field)?;
        ratios.extend(race.ratios(0, &Vec::from_iter(1..field.len())));
    }
    Ok(collectives_table(&ratios).into())
}

fn collectives_table(ratios: &[f64]) -> Table {
    let table = Table::new("Speed-up", FEW_SIZES.iter().map(|&size| table::size(size)));
    table.with_rows(&COLLECTIVES.map(|row| row.0), ratios)
}

/// Intel's build for CPUs, called from C++, over Intel MPI's shared memory and over libfabric's.
/// Where a rank has one core, oneCCL turns its worker thread off.
pub fn oneccl(lab: &Lab, rounds: usize, ranks: usize) -> Result<Section> {
    let field = [OURS, OneCclOnMpi, OneCclOnLibfabric];
    Ok(Comparison::run(lab, rounds, Case { ranks, ..FRESH }, &field)?.against_the_rest())
}

/// The direct calls skip the Python that each library has around its operator.
pub fn deepspeed(lab: &Lab, rounds: usize) -> Result<Section> {
    let field = [
        Torch("`dist.all_reduce` on rankwise", "rankwise"),
        Torch("DeepSpeed's `inference_all_reduce`", "deepspeed"),
        Torch("`rankwise.ProcessGroup`", "rankwise-direct"),
        Torch("DeepSpeed's operator", "deepspeed-direct"),
    ];
    let mut race = Comparison::run(lab, rounds, FRESH, &field)?;
    for (ours, calls) in [(0, "usual calls"), (2, "direct calls")] {
        race.ratio_row(&format!("**Ratio, {calls}**"), ours, &[ours + 1]);
    }
    Ok(race.text().into())
}

pub fn collective(lab: &Lab, rounds: usize, op: &'static str) -> Result<Section> {
    let case = Case { op, ..TWO_RANKS };
    Ok(Comparison::run(lab, rounds, case, &[OURS, OpenMpi, Mpich])?.against_the_rest())
}

pub fn barrier(lab: &Lab, rounds: usize) -> Result<Section> {
    let case = Case { op: "barrier", sizes: &[0], ..TWO_RANKS };
    Ok(Comparison::run(lab, rounds, case, &[OURS, OpenMpi, Mpich])?.against_the_rest())
}

/// MPICH never yields its core, so with more ranks than cores it would measure only the scheduler.
pub fn crowded(lab: &Lab, rounds: usize) -> Result<Section> {
    confine_to_two_cores()?;
    let race = Comparison::run(lab, rounds, Case { ranks: 4, ..TWO_RANKS }, &[OURS, OpenMpi])?;
    Ok(race.against_the_rest())
}

/// A round takes nearly a minute, so there are a third as many.
pub fn many_ranks(lab: &Lab, rounds: usize) -> Result<Section> {
    on_two_cores(lab, rounds.div_ceil(3), [16, 32, 64], &[KIB, 64 * KIB, MIB, 25 * MIB])
}

/// Group sizes that are no power of two, and lengths that neither they nor a vector divide.
pub fn awkward(lab: &Lab, rounds: usize) -> Result<Section> {
    on_two_cores(lab, rounds, [3, 5, 8], &[4 * 251, 4 * 25_013, 4 * 1_000_003])
}

fn on_two_cores(
    lab: &Lab,
    rounds: usize,
    groups: [usize; 3],
    sizes: &'static [usize],
) -> Result<Section> {
    confine_to_two_cores()?;
    let mut table = Table::new("µs a call", sizes.iter().map(|&size| table::size(size)));
    for ranks in groups {
        let (case, field) = (Case { ranks, sizes, ..TWO_RANKS }, [OURS, OpenMpi]);
        let race = Comparison::run(lab, rounds, case, &field)?;
        for (contender, times) in field.iter().zip(&race.times) {
            let label = format!("{ranks} ranks, {}", contender.label());
            table.row(&label, times.iter().copied().map(figure));
        }
        let row = race.ratios(0, &[1]);
        table.row("**Ratio**", row.iter().map(|ratio| format!("**{ratio:.2}**")));
    }
    let text = format!("`allreduce` on 2 cores, {}.\n\n{table}", table::rounds(rounds));
    Ok(text.into())
}

fn confine_to_two_cores() -> Result<()> {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
    let (allowed, mut two) = (sched_getaffinity(None)?, CpuSet::new());
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).take(2).for_each(|cpu| two.set(cpu));
    Ok(sched_setaffinity(None, &two)?)
}

/// Both programs spend most of their time in the kernel, so the margin is smaller than the effect of
/// where two virtual cores lie. It takes about ten rounds to see it.
pub fn tcp(lab: &Lab, rounds: usize) -> Result<Section> {
    let case = Case { over_tcp: true, ..TWO_RANKS };
    Ok(Comparison::run(lab, rounds, case, &[OURS, OpenMpi])?.against_the_rest())
}

/// Each dtype has the same number of bytes.
pub fn half_precision(lab: &Lab, rounds: usize) -> Result<Section> {
    let field = [
        Rankwise("f32", &[]),
        Rankwise("bf16", &["--dtype=bf16"]),
        Rankwise("f16", &["--dtype=f16"]),
    ];
    let case = Case { sizes: &[MIB, 25 * MIB, 128 * MIB], ..TWO_RANKS };
    let mut race = Comparison::run(lab, rounds, case, &field)?;
    for (index, dtype) in field.map(Contender::label).into_iter().enumerate().skip(1) {
        race.ratio_row(&format!("**Ratio, {dtype}**"), index, &[0]);
    }
    Ok(race.text().into())
}

pub fn asynchronous(lab: &Lab, rounds: usize) -> Result<Section> {
    let field = [Rankwise("blocking", &[]), Rankwise("start, then wait", &["--async"])];
    Ok(Comparison::run(lab, rounds, Case { sizes: &[KIB], ..TWO_RANKS }, &field)?.text().into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::page::assert_published;

    #[test]
    fn a_new_run_changes_only_the_pages_numbers() {
        let times = [2.0, 1.0, 8.0, 6.0, 90.0, 0.5].map(|time| vec![time; FRESH.sizes.len()]);
        let section = all_reduce_section(Comparison::new(3, FRESH, &FIELD, times.into()));
        assert!(section.text.contains("is 3.00 times as fast as the faster MPI, or 6.00 times"));
        assert_published("allreduce", section.text);
        assert_published("collectives", collectives_table(&[1.0; 20]));
    }
}
