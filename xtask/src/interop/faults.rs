//! Hosts that vanish, firewalls and switches that part a job, and what must not be taken for those.

use std::ops::Range;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::encryption::TOKEN;
use super::expect::{expect, expect_exercised};
use crate::lab::Lab;
use crate::lab::job::{Job, all_reports, number, start_all};
use crate::lab::network::{Family, Network, Shape};

const TIMEOUT_SECONDS: f64 = 4.0;
/// For a shrink that must find no majority.
const PATIENCE: f64 = 4.0;
/// For a deadline or a patience that must play no part. It is above the suite's limit.
const FOR_EVER: f64 = 3600.0;
/// The promised time for naming a host that has vanished.
const NAMED_WITHIN: Duration = Duration::from_secs(30);

/// Ranks of the probe, which take one step for each line of input.
struct Partition {
    ranks: Vec<Job>,
    network: Network,
}

impl Partition {
    fn start(lab: &Lab, shape: Shape, args: &[&str], transport: &str) -> Result<Self> {
        let network = Network::new(lab, shape.len(), Family::V4)?;
        let mut ranks = network.ranks(shape, "h0", lab.probe(), args);
        ranks.iter_mut().for_each(|rank| _ = rank.envs([("RANKWISE_TRANSPORT", transport), TOKEN]));
        let mut ranks = start_all(ranks)?;
        ranks.iter_mut().try_for_each(|rank| rank.report().map(drop))?;
        Ok(Self { ranks, network })
    }

    /// A job that only a fault can end.
    fn patient(lab: &Lab, shape: Shape, patience: f64) -> Result<Self> {
        Self::start(
            lab,
            shape,
            &["partition", &FOR_EVER.to_string(), &patience.to_string()],
            "auto",
        )
    }

    /// Parts the hosts from `first_host` on from the rest, and checks whom each of 4 ranks blames.
    fn new(lab: &Lab, shape: Shape, first_host: usize) -> Result<Self> {
        let args = ["partition", &TIMEOUT_SECONDS.to_string()];
        let mut partition = Self::start(lab, shape, &args, "auto")?;
        partition.network.split(first_host)?;

        let first_rank: usize = shape[..first_host].iter().sum();
        let mut longest_wait = 0.0;
        for (rank, report) in partition.step(0..4)?.iter().enumerate() {
            let far = if rank < first_rank { first_rank..4 } else { 0..first_rank };
            expect_blame(report, "Unresponsive", far)?;
            longest_wait = number(report, "seconds")?.max(longest_wait);
        }
        ensure!(longest_wait >= TIMEOUT_SECONDS, "the ranks gave up after {longest_wait} s");
        Ok(partition)
    }

    fn signal(&self, ranks: Range<usize>, signal: Signal) -> Result<()> {
        self.ranks[ranks].iter().try_for_each(|rank| {
            Ok(kill_process(Pid::from_raw(rank.id() as i32).context("no pid")?, signal)?)
        })
    }

    fn proceed(&mut self, ranks: Range<usize>) -> Result<()> {
        self.ranks[ranks].iter_mut().try_for_each(Job::proceed)
    }

    fn reports(&mut self, ranks: Range<usize>) -> Result<Vec<Value>> {
        self.ranks[ranks].iter_mut().map(Job::report).collect()
    }

    fn step(&mut self, ranks: Range<usize>) -> Result<Vec<Value>> {
        self.proceed(ranks.clone())?;
        self.reports(ranks)
    }

    /// Has `ranks` shrink the group, and checks that all get `outcome`.
    fn shrink(&mut self, ranks: Range<usize>, outcome: &Value) -> Result<()> {
        self.step(ranks)?.iter().try_for_each(|report| expect(report, outcome))
    }
}

fn expect_blame(report: &Value, cause: &str, ranks: Range<usize>) -> Result<()> {
    expect(&json!([report["cause"], report["ranks"]]), &json!([cause, Vec::from_iter(ranks)]))
}

/// Checks that all `reports` name the host of `ranks`, which vanished at `cut`.
fn expect_named(reports: &[Value], ranks: Range<usize>, cut: Instant) -> Result<()> {
    let taken = cut.elapsed();
    eprintln!("ranks {ranks:?} were named after {taken:.1?}");
    ensure!(taken < NAMED_WITHIN, "it took {taken:?} to name the host");
    reports.iter().try_for_each(|report| expect_blame(report, "Unresponsive", ranks.clone()))
}

type Case<'a> = (&'a str, &'a (dyn Fn(&Lab) -> Result<()> + Sync));

/// Runs cases that mostly wait for the kernel.
fn side_by_side(lab: &Lab, cases: &[Case]) -> Result<()> {
    thread::scope(|scope| {
        let running =
            Vec::from_iter(cases.iter().map(|(name, case)| (name, scope.spawn(|| case(lab)))));
        let failures = running.into_iter().filter_map(|(name, case)| {
            let outcome = case.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            outcome.err().map(|error| format!("{name}: {error:#}"))
        });
        let failures = Vec::from_iter(failures);
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        Ok(())
    })
}

pub fn cut_link(lab: &Lab) -> Result<()> {
    Partition::new(lab, &[2, 2], 1)?;
    Partition::new(lab, &[1, 3], 1).map(drop)
}

pub fn even_split(lab: &Lab) -> Result<()> {
    let mut partition = Partition::new(lab, &[1, 1, 1, 1], 2)?;
    let sides = [[0, 1], [0, 1], [2, 3], [2, 3]];
    let expected = sides.map(|side| json!({"no_majority": side, "possible": 4}));
    expect(&partition.step(0..4)?.into(), &expected.into())
}

/// The side that goes on lacks rank 0, and so the store.
pub fn uneven_split(lab: &Lab) -> Result<()> {
    let mut partition = Partition::new(lab, &[1, 1, 1, 1], 1)?;
    partition.shrink(1..4, &json!({"went_on_with": [1, 2, 3]}))?;
    partition.shrink(0..1, &json!({"no_majority": [0], "possible": 4}))?;

    partition.network.drop_frames(&[])?;
    // TCP has been backing off, and takes about as long as the cut lasted to notice its end.
    let mut outcomes = std::iter::repeat_with(|| partition.step(0..1)).take(15);
    let told = outcomes.find(|outcome| !matches!(outcome, Ok(all) if all[0]["possible"] == 4));
    expect(&told.transpose()?.into(), &json!([{"excluded_by": [1, 2, 3]}]))?;
    // The three are still a working group.
    partition.shrink(1..4, &json!({"went_on_with": [1, 2, 3]}))
}

pub fn silence(lab: &Lab) -> Result<()> {
    side_by_side(
        lab,
        &[
            ("a host vanishes", &|lab| vanish(lab, |job| job.network.split(2))),
            ("a cable is pulled", &|lab| vanish(lab, |job| job.network.set_plugged(2, false))),
            ("a frozen host vanishes", &|lab| {
                vanish(lab, |job| {
                    job.signal(3..5, Signal::STOP)?;
                    job.network.split(2)
                })
            }),
            ("before the links are made", &vanish_at_start),
            ("while all compute, and back", &vanish_and_return),
            ("a frozen rank", &|lab| endure_freeze(lab, 1..2)),
            ("a suspended job", &|lab| endure_freeze(lab, 0..2)),
            ("a cable is out for 8 s", &|lab| {
                endure_outage(lab, |net, is_up| net.set_plugged(1, is_up))
            }),
            ("frames are lost for 8 s", &|lab| {
                endure_outage(
                    lab,
                    |net, is_up| if is_up { net.drop_frames(&[]) } else { net.split(1) },
                )
            }),
            ("one path of three is cut", &endure_unused_path),
            ("a firewall sends ICMP", &|lab| firewall(lab, &[1, 1], "icmp port-unreachable")),
            ("only the tripwire is reset", &reset_tripwire),
            ("a firewall prohibits", &|lab| firewall(lab, &[2, 2], "icmp admin-prohibited")),
        ],
    )
}

fn vanish(lab: &Lab, cut_off_last_host: fn(&Partition) -> Result<()>) -> Result<()> {
    let mut job = Partition::patient(lab, &[2, 1, 2], FOR_EVER)?;
    cut_off_last_host(&job)?;
    let cut = Instant::now();
    expect_named(&job.step(0..3)?, 3..5, cut)?;
    job.shrink(0..3, &json!({"went_on_with": [0, 1, 2]}))?;
    job.signal(3..5, Signal::KILL)
}

/// Only the store is ever reached.
fn vanish_at_start(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 2, Family::V4)?;
    network.drop_frames(&["tcp flags & (syn | ack) == syn tcp dport != 29500".into()])?;
    let args = ["partition", &FOR_EVER.to_string()];
    let ranks = start_all(network.ranks(&[2, 1], "h0", lab.probe(), &args))?;
    let (cut, mut job) = (Instant::now(), Partition { ranks, network });
    expect_named(&job.reports(0..2)?, 2..3, cut)?;
    expect_named(&job.reports(2..3)?, 0..2, cut)
}

fn vanish_and_return(lab: &Lab) -> Result<()> {
    let mut job = Partition::patient(lab, &[2, 2], PATIENCE)?;
    job.network.split(1)?;
    let cut = Instant::now();
    sleep(Duration::from_secs(25));
    let reports = job.step(0..4)?;
    expect_named(&reports[..2], 2..4, cut)?;
    expect_named(&reports[2..], 0..2, cut)?;
    let sides =
        [[0, 1], [0, 1], [2, 3], [2, 3]].map(|side| json!({"no_majority": side, "possible": 4}));
    expect(&job.step(0..4)?.into(), &sides.into())?;

    job.network.drop_frames(&[])?;
    // All four have offered themselves already, which the others hear when TCP next tries.
    let whole = json!({"went_on_with": [0, 1, 2, 3]});
    thread::scope(|scope| {
        let retry = |rank: &mut Job| loop {
            rank.proceed()?;
            let outcome = rank.report()?;
            if outcome["no_majority"].is_null() {
                return expect(&outcome, &whole);
            }
        };
        let ranks =
            Vec::from_iter(job.ranks.iter_mut().map(|rank| scope.spawn(move || retry(rank))));
        ranks.into_iter().try_for_each(|rank| rank.join().ok().context("a panic")?)
    })
}

/// Rank 0 fills the window of a frozen rank 1, and keeps asking it where it is.
fn endure_freeze(lab: &Lab, frozen: Range<usize>) -> Result<()> {
    let mut job = Partition::start(lab, &[1, 1], &["endure"], "auto")?;
    job.signal(1..2, Signal::STOP)?;
    job.proceed(0..2)?;
    sleep(Duration::from_secs(2));
    job.signal(frozen.clone(), Signal::STOP)?;
    sleep(NAMED_WITHIN);
    job.signal(frozen, Signal::CONT)?;
    job.reports(0..2).map(drop)
}

fn endure_outage(lab: &Lab, set_up: fn(&Network, bool) -> Result<()>) -> Result<()> {
    let mut job = Partition::start(lab, &[1, 1], &["endure"], "auto")?;
    set_up(&job.network, false)?;
    job.proceed(0..2)?;
    sleep(Duration::from_secs(8));
    set_up(&job.network, true)?;
    job.reports(0..2)?;
    sleep(NAMED_WITHIN - Duration::from_secs(8));
    job.step(0..2).map(drop)
}

/// Hosts 1 and 2 lose each other while all compute, but host 0 hears from both.
fn endure_unused_path(lab: &Lab) -> Result<()> {
    let mut job = Partition::start(lab, &[1, 1, 1], &["endure"], "auto")?;
    let between = |from, to| format!("iifname \"h{from}-eth0\" oifname \"h{to}-eth0\"");
    job.network.drop_frames(&[between(1, 2), between(2, 1)])?;
    job.proceed(0..1)?;
    sleep(NAMED_WITHIN);
    job.network.drop_frames(&[])?;
    job.proceed(1..3)?;
    job.reports(0..3).map(drop)
}

pub fn resets(lab: &Lab) -> Result<()> {
    side_by_side(
        lab,
        &[
            ("between two ranks", &|lab| firewall(lab, &[1, 1], "tcp reset")),
            ("between two pairs", &|lab| firewall(lab, &[2, 2], "tcp reset")),
            ("on loopback", &firewall_on_loopback),
            ("one of two is killed", &|lab| kill(lab, &[1, 1])),
            ("two of three are killed", &|lab| kill(lab, &[1, 1, 1])),
            ("three of four are killed", &|lab| kill(lab, &[1, 3])),
        ],
    )
}

/// Neither of two equal hosts may go on.
fn firewall(lab: &Lab, shape: Shape, answer: &str) -> Result<()> {
    let mut job = Partition::patient(lab, shape, PATIENCE)?;
    (0..2)
        .try_for_each(|host| job.network.reject(host, &[job.network.address(1 - host)], answer))?;
    expect_halves(&mut job)
}

/// As when the other host's kernel gives up first, and its reset gets through a firewall.
fn reset_tripwire(lab: &Lab) -> Result<()> {
    let mut job = Partition::patient(lab, &[1, 1], PATIENCE)?;
    // Lets the last acknowledgements pass, after which only the kernels' probes are bare ones.
    sleep(Duration::from_secs(1));
    for host in 0..2 {
        job.network.reject(host, &[job.network.address(1 - host)], "icmp port-unreachable")?;
        let rule =
            "insert rule ip faults input tcp flags == ack ip length 52 reject with tcp reset";
        crate::shell::output(job.network.command(host, "nft").arg(rule))?;
    }
    expect_halves(&mut job)
}

fn firewall_on_loopback(lab: &Lab) -> Result<()> {
    let mut job = Partition::start(lab, &[2], &["partition", &FOR_EVER.to_string()], "tcp")?;
    job.network.reject(0, &["127.0.0.1".into()], "tcp reset")?;
    expect_halves(&mut job)
}

fn expect_halves(job: &mut Partition) -> Result<()> {
    let size = job.ranks.len();
    let failures = job.step(0..size)?;
    let sides = [0..size / 2, size / 2..size]
        .map(|side| vec![json!({"no_majority": Vec::from_iter(side), "possible": size}); size / 2]);
    expect(&job.step(0..size)?.into(), &sides.concat().into())?;
    ensure!(failures.iter().all(|report| report["cause"] != "Died"), "a live rank was called dead");
    Ok(())
}

/// All but rank 0 are killed with data unread, which resets their connections.
fn kill(lab: &Lab, shape: Shape) -> Result<()> {
    let mut job = Partition::patient(lab, shape, FOR_EVER)?;
    let victims = 1..job.ranks.len();
    job.signal(victims.clone(), Signal::STOP)?;
    job.proceed(0..1)?;
    sleep(Duration::from_secs(2));
    job.signal(victims, Signal::KILL)?;
    expect(&job.reports(0..1)?[0]["cause"], &json!("Died"))?;
    job.shrink(0..1, &json!({"went_on_with": [0]}))
}

/// Clones are as many hosts as they are.
pub fn clones(lab: &Lab) -> Result<()> {
    let (network, shape) = (Network::new(lab, 2, Family::V4)?, &[2, 2]);
    network.make_clones()?;
    let ranks = network.ranks(shape, &network.address(0), lab.probe(), &["exercise"]);
    expect_exercised(&all_reports(ranks)?, shape)
}
