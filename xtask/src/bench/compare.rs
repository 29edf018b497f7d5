//! Comparisons on one host, and the target that each is held to.

use anyhow::Result;

use super::chart::{self, Chart, Series};
use super::contender::Contender::{
    self, FillAndRead, Mpich, OneCclOnLibfabric, OneCclOnMpi, OpenMpi, Rankwise, Torch,
};
use super::contender::{Case, race};
use super::page::{Section, Target};
use super::table::{self, KIB, MIB, Table, figure, geometric_mean};
use crate::lab::Lab;

const SIZES: &[usize] = &[8, KIB, 64 * KIB, MIB, 25 * MIB, 128 * MIB];
pub const TWO_RANKS: Case =
    Case { op: "allreduce", ranks: 2, over_tcp: false, fresh: false, sizes: SIZES };
const FRESH: Case = Case {
    fresh: true,
    sizes: &[8, KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 25 * MIB],
    ..TWO_RANKS
};

pub const OURS: Contender = Rankwise("rankwise", &[]);
pub const SHARED: Contender = Rankwise("rankwise, shared buffers", &["--shared-buffers"]);
pub const FASTER_MPI: &str = "the faster MPI";

/// The times of one race, and what has been concluded from them.
pub struct Comparison {
    case: Case,
    /// In the order of the contenders.
    times: Vec<Vec<f64>>,
    table: Table,
    rounds: usize,
    targets: Vec<Target>,
}

/// The least that the geometric mean of some ratios, and each of them, should be.
#[derive(Clone, Copy)]
pub struct Floors {
    mean: Option<f64>,
    each: Option<f64>,
}

impl Floors {
    pub fn mean(mean: f64) -> Self {
        Self { mean: Some(mean), each: None }
    }

    pub fn each(each: f64) -> Self {
        Self { mean: None, each: Some(each) }
    }

    pub fn and_each(self, each: f64) -> Self {
        Self { each: Some(each), ..self }
    }

    pub fn judge(self, case: &str, peer: &str, ratios: &[f64]) -> Target {
        let (mean, lowest) =
            (geometric_mean(ratios), ratios.iter().fold(f64::MAX, |a, b| b.min(a)));
        let (wanted, measured) = match (self.mean, self.each, ratios) {
            (None, Some(each), [only]) => (format!("at least {each}"), format!("{only:.2}")),
            _ => {
                let mean_floor = self.mean.map(|floor| format!("mean at least {floor}"));
                let each_floor = self.each.map(|floor| format!("no size under {floor}"));
                let wanted: Vec<_> = mean_floor.into_iter().chain(each_floor).collect();
                (wanted.join(", "), format!("mean {mean:.2}, lowest {lowest:.2}"))
            }
        };
        let is_met = mean >= self.mean.unwrap_or(0.0) && lowest >= self.each.unwrap_or(0.0);
        Target { case: case.into(), peer: peer.into(), wanted, measured, is_met }
    }
}

impl Comparison {
    pub fn run(lab: &Lab, rounds: usize, case: Case, field: &[Contender]) -> Result<Self> {
        let times = race(lab, case, field, rounds)?;
        let mut table = Table::new("µs a call", case.sizes.iter().map(|&size| table::size(size)));
        for (contender, times) in field.iter().zip(&times) {
            table.row(contender.label(), times.iter().copied().map(figure));
        }
        Ok(Self { case, times, table, rounds, targets: Vec::new() })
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

    fn ratio_row(&mut self, label: &str, ours: usize, peers: &[usize]) -> Vec<f64> {
        let ratios = self.ratios(ours, peers);
        self.table.row(label, ratios.iter().map(|ratio| format!("**{ratio:.2}**")));
        ratios
    }

    /// Holds the first contender to `floors` against the best of the others.
    pub fn against_the_rest(mut self, case: &str, peer: &str, floors: Floors) -> Section {
        let ratios = self.ratio_row("**Ratio**", 0, &Vec::from_iter(1..self.times.len()));
        self.targets.push(floors.judge(case, peer, &ratios));
        self.section()
    }

    fn section(self) -> Section {
        let Self { case: Case { op, ranks, fresh, .. }, table, rounds, targets, .. } = self;
        let data = if fresh { " with fresh data" } else { "" };
        let text = format!("`{op}` on {ranks} ranks{data}, {}.\n\n{table}", table::rounds(rounds));
        Section { text, targets, chart: None }
    }
}

pub fn all_reduce(lab: &Lab, rounds: usize) -> Result<Section> {
    let field = [OURS, SHARED, OpenMpi, Mpich, Torch("Gloo", "gloo"), FillAndRead];
    let mut race = Comparison::run(lab, rounds, FRESH, &field)?;
    let mpis = [2, 3];
    let ordinary = race.ratio_row("**Ratio**", 0, &mpis);
    let shared = race.ratio_row("**Ratio, shared buffers**", 1, &mpis);
    race.table.row("Ratio, if a call took no time", race.ratios(5, &mpis).into_iter().map(figure));
    race.table
        .row("Our time over the fill and the read", race.ratios(5, &[0]).into_iter().map(figure));
    let judge = |label, ratios| Floors::mean(2.5).and_each(1.5).judge(label, FASTER_MPI, ratios);
    race.targets = vec![
        judge("fresh all-reduce, 2 ranks", &ordinary),
        judge("fresh all-reduce, 2 ranks, shared buffers", &shared),
    ];
    let series = [4, 2, 3, 0, 1]
        .map(|index| Series { label: field[index].label(), speeds: race.ratios(index, &mpis) });
    let svg = chart::speeds(FRESH.sizes, &series, &super::page::hardware());
    let chart = Chart { file: "performance.svg".into(), svg };
    Ok(Section { chart: Some(chart), ..race.section() })
}

pub fn oneccl(lab: &Lab, rounds: usize, ranks: usize) -> Result<Section> {
    let field = [OURS, OneCclOnMpi, OneCclOnLibfabric];
    let race = Comparison::run(lab, rounds, Case { ranks, ..FRESH }, &field)?;
    Ok(race.against_the_rest("fresh all-reduce, beside oneCCL", "oneCCL", Floors::each(1.0)))
}

pub fn deepspeed(lab: &Lab, rounds: usize) -> Result<Section> {
    let field = [
        Torch("`dist.all_reduce` on rankwise", "rankwise"),
        Torch("DeepSpeed's `inference_all_reduce`", "deepspeed"),
        Torch("`rankwise.ProcessGroup`", "rankwise-direct"),
        Torch("DeepSpeed's operator", "deepspeed-direct"),
    ];
    let mut race = Comparison::run(lab, rounds, FRESH, &field)?;
    for (ours, calls) in [(0, "usual calls"), (2, "direct calls")] {
        let ratios = race.ratio_row(&format!("**Ratio, {calls}**"), ours, &[ours + 1]);
        let label = format!("fresh all-reduce of a PyTorch tensor, {calls}");
        race.targets.push(Floors::each(1.0).judge(&label, "DeepSpeed", &ratios));
    }
    Ok(race.section())
}

pub fn collective(lab: &Lab, rounds: usize, op: &'static str) -> Result<Section> {
    let race = Comparison::run(lab, rounds, Case { op, ..TWO_RANKS }, &[OURS, OpenMpi, Mpich])?;
    let name = op.replace("allgather", "all-gather").replace("alltoall", "all-to-all");
    let label = format!("{}, 2 ranks", name.replace('_', "-"));
    Ok(race.against_the_rest(&label, FASTER_MPI, Floors::mean(1.3)))
}

pub fn barrier(lab: &Lab, rounds: usize) -> Result<Section> {
    let case = Case { op: "barrier", sizes: &[0], ..TWO_RANKS };
    let race = Comparison::run(lab, rounds, case, &[OURS, OpenMpi, Mpich])?;
    Ok(race.against_the_rest("barrier, 2 ranks", FASTER_MPI, Floors::each(1.0)))
}

pub fn ping_pong(lab: &Lab, rounds: usize) -> Result<Section> {
    let case = Case { op: "pingpong", ..TWO_RANKS };
    let race = Comparison::run(lab, rounds, case, &[OURS, OpenMpi, Mpich])?;
    Ok(race.against_the_rest("ping-pong", FASTER_MPI, Floors::mean(1.0)))
}

/// MPICH never yields its core, so with more ranks than cores it would measure only the scheduler.
pub fn crowded(lab: &Lab, rounds: usize) -> Result<Section> {
    confine_to_two_cores()?;
    let race = Comparison::run(lab, rounds, Case { ranks: 4, ..TWO_RANKS }, &[OURS, OpenMpi])?;
    Ok(race.against_the_rest("all-reduce, 4 ranks on 2 cores", "Open MPI", Floors::mean(1.5)))
}

/// A round takes nearly a minute, so there are a third as many.
pub fn many_ranks(lab: &Lab, rounds: usize) -> Result<Section> {
    let (sizes, label) = (&[KIB, 64 * KIB, MIB, 25 * MIB], "16, 32 and 64 ranks on 2 cores");
    on_two_cores(lab, rounds.div_ceil(3), [16, 32, 64], sizes, (label, Floors::each(2.0)))
}

/// Group sizes that are no power of two, and lengths that neither they nor a vector divide.
pub fn awkward(lab: &Lab, rounds: usize) -> Result<Section> {
    let sizes = &[4 * 251, 4 * 25_013, 4 * 1_000_003];
    let label = "3, 5 and 8 ranks on 2 cores, odd lengths";
    on_two_cores(lab, rounds, [3, 5, 8], sizes, (label, Floors::each(1.0)))
}

fn on_two_cores(
    lab: &Lab,
    rounds: usize,
    groups: [usize; 3],
    sizes: &'static [usize],
    (label, floors): (&str, Floors),
) -> Result<Section> {
    confine_to_two_cores()?;
    let mut table = Table::new("µs a call", sizes.iter().map(|&size| table::size(size)));
    let mut ratios = Vec::new();
    for ranks in groups {
        let (case, field) = (Case { ranks, sizes, ..TWO_RANKS }, [OURS, OpenMpi]);
        let race = Comparison::run(lab, rounds, case, &field)?;
        for (contender, times) in field.iter().zip(&race.times) {
            let label = format!("{ranks} ranks, {}", contender.label());
            table.row(&label, times.iter().copied().map(figure));
        }
        let row = race.ratios(0, &[1]);
        table.row("**Ratio**", row.iter().map(|ratio| format!("**{ratio:.2}**")));
        ratios.extend(row);
    }
    let targets = vec![floors.judge(&format!("all-reduce, {label}"), "Open MPI", &ratios)];
    let text = format!("`allreduce` on 2 cores, {}.\n\n{table}", table::rounds(rounds));
    Ok(Section { text, targets, chart: None })
}

fn confine_to_two_cores() -> Result<()> {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
    let (allowed, mut two) = (sched_getaffinity(None)?, CpuSet::new());
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).take(2).for_each(|cpu| two.set(cpu));
    Ok(sched_setaffinity(None, &two)?)
}

pub fn tcp(lab: &Lab, rounds: usize) -> Result<Section> {
    let race =
        Comparison::run(lab, rounds, Case { over_tcp: true, ..TWO_RANKS }, &[OURS, OpenMpi])?;
    let floors = Floors::mean(1.3).and_each(0.95);
    Ok(race.against_the_rest("all-reduce, 2 ranks, TCP", "Open MPI over TCP", floors))
}

pub fn half_precision(lab: &Lab, rounds: usize) -> Result<Section> {
    let field = [
        Rankwise("f32", &[]),
        Rankwise("bf16", &["--dtype=bf16"]),
        Rankwise("f16", &["--dtype=f16"]),
    ];
    let case = Case { sizes: &[MIB, 25 * MIB, 128 * MIB], ..TWO_RANKS };
    let mut race = Comparison::run(lab, rounds, case, &field)?;
    for (index, dtype) in field.map(Contender::label).into_iter().enumerate().skip(1) {
        let ratios = race.ratio_row(&format!("**Ratio, {dtype}**"), index, &[0]);
        let label = format!("{dtype} all-reduce, 1 MiB and up");
        race.targets.push(Floors::each(0.8).judge(&label, "f32, same bytes", &ratios));
    }
    Ok(race.section())
}

pub fn asynchronous(lab: &Lab, rounds: usize) -> Result<Section> {
    let field = [Rankwise("blocking", &[]), Rankwise("start, then wait", &["--async"])];
    let mut race = Comparison::run(lab, rounds, Case { sizes: &[KIB], ..TWO_RANKS }, &field)?;
    let extra = race.times[1][0] - race.times[0][0];
    race.targets.push(Target {
        case: "start, then wait at once, 1 KiB".into(),
        peer: "the blocking call".into(),
        wanted: "at most 2 µs more".into(),
        measured: format!("{extra:+.2} µs"),
        is_met: extra <= 2.0,
    });
    Ok(race.section())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_needs_both_its_floors() {
        let judge = |ratios: &[f64]| Floors::mean(2.0).and_each(1.0).judge("", "", ratios);
        assert!(judge(&[1.0, 9.0]).is_met);
        assert!(!judge(&[0.99, 9.0]).is_met);
        assert!(!judge(&[1.0, 3.5]).is_met, "only the arithmetic mean is over 2");
        assert_eq!(judge(&[1.0, 9.0]).measured, "mean 3.00, lowest 1.00");
    }
}
