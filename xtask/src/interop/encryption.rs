//! What a tap in the cables between two hosts can read, and what comes of its altering that.

use std::process::Output;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::expect::expect;
use crate::lab::Lab;
use crate::lab::job::{Job, number, start_all};
use crate::lab::network::{Family, Network, Shape};

const TEXT: &str = "for the job's eyes";
/// It has a job encrypted.
pub const TOKEN: (&str, &str) = ("RANKWISE_TOKEN", "a test's long secret");
/// Rank 2 tells rank 0. Rank 1 only has to hear of a failure.
const SHAPE: Shape = &[2, 1];
const WAYS: [&str; 4] = ["collective", "long-collective", "message", "control"];

struct Outcome {
    ranks: Vec<Value>,
    /// What each host's tap has counted.
    taps: Vec<Value>,
}

/// Runs a job, and once it is under way makes the `alteration` to one segment that h1 sends.
fn tapped(lab: &Lab, way: &str, alteration: &str, encrypt: &str) -> Result<Outcome> {
    let network = Network::new(lab, 2, Family::V4)?;
    let tap = |(host, alteration)| network.interpose(lab, host, "tap", &[TEXT, alteration]);
    let taps = [(0, "none"), (1, alteration)].map(tap).into_iter().collect::<Result<_>>()?;
    confide(lab, &network, SHAPE, taps, way, encrypt)
}

fn confide(
    lab: &Lab,
    network: &Network,
    shape: Shape,
    mut taps: Vec<Job>,
    way: &str,
    encrypt: &str,
) -> Result<Outcome> {
    let mut ranks = network.ranks(shape, "h0", lab.probe(), &["confide", way, TEXT]);
    ranks.iter_mut().for_each(|rank| _ = rank.envs([TOKEN, ("RANKWISE_ENCRYPT", encrypt)]));
    let mut ranks = start_all(ranks)?;
    ranks.iter_mut().try_for_each(|rank| rank.report().map(drop))?;
    step(&mut taps)?;
    Ok(Outcome { ranks: step(&mut ranks)?, taps: step(&mut taps)? })
}

fn step(jobs: &mut [Job]) -> Result<Vec<Value>> {
    jobs.iter_mut().try_for_each(Job::proceed)?;
    jobs.iter_mut().map(Job::report).collect()
}

/// Nothing shows by default. That all shows with encryption off proves that the tap can see.
pub fn capture(lab: &Lab) -> Result<()> {
    for way in WAYS {
        for (encrypt, is_readable) in [("", false), ("0", true)] {
            let Outcome { ranks, taps } = tapped(lab, way, "none", encrypt)?;
            ranks.iter().try_for_each(|report| expect(report, &json!({ "intact": true })))?;
            let sightings = number(&taps[0], "sightings")? + number(&taps[1], "sightings")?;
            ensure!(
                number(&taps[1], "bytes")? > 4096.0 && (sightings > 0.0) == is_readable,
                "a {way} with RANKWISE_ENCRYPT={encrypt:?}: the taps saw {taps:?}"
            );
        }
    }
    Ok(())
}

/// Every rank names the link. With encryption off, the same flip gives wrong data and no error.
pub fn tampering(lab: &Lab) -> Result<()> {
    let flips = WAYS.map(|way| (way, "flip"));
    let replays = ["collective", "message", "control"].map(|way| (way, "replay"));
    for (way, alteration) in flips.into_iter().chain(replays) {
        let Outcome { ranks, taps } = tapped(lab, way, alteration, "")?;
        expect(&taps[1]["altered"], &json!(1))?;
        let connection = if way == "control" { "control connection" } else { "link" };
        for report in &ranks {
            expect(&json!([report["cause"], report["ranks"][0]]), &json!(["Tampered", 2]))?;
            let to = &report["ranks"][1];
            let name =
                format!("the {connection} from rank 2 on h1 to rank {to} on h0 was tampered");
            ensure!(report["error"].to_string().contains(&name), "{name:?} is not in {report}");
        }
    }
    let clear = tapped(lab, "message", "flip", "0")?;
    expect(&clear.ranks[0], &json!({ "intact": false }))?;
    tampering_with_stripes(lab)
}

/// A round trip of 16 ms gives a link four connections, each with keys of its own.
fn tampering_with_stripes(lab: &Lab) -> Result<()> {
    for alteration in ["flip", "replay"] {
        let network = Network::new(lab, 2, Family::V4)?;
        let _delay = network.interpose(lab, 0, "delay", &["16000"])?;
        let tap = network.interpose(lab, 1, "tap", &[TEXT, alteration])?;
        let Outcome { ranks, taps } =
            confide(lab, &network, &[1, 1], vec![tap], "long-collective", "")?;
        expect(&json!([taps[0]["altered"], taps[0]["sightings"]]), &json!([1, 0]))?;
        ensure!(number(&taps[0], "connections")? >= 3.0, "the tap saw no stripes: {taps:?}");
        for report in &ranks {
            expect(&json!([report["cause"], report["ranks"]]), &json!(["Tampered", [1, 0]]))?;
        }
    }
    Ok(())
}

/// A job that insists on encryption needs a token. The doctor doesn't blame the cipher for a slow link.
pub fn advice(lab: &Lab) -> Result<()> {
    let network = Network::new(lab, 2, Family::V4)?;
    let doctor = |variable: (&str, &str)| {
        let mut ranks = network.ranks(&[1, 1], "h0", lab.rankwise(), &["doctor"]);
        let _second = Job::start(ranks[1].envs([variable]))?;
        let Output { stdout, stderr, .. } = ranks[0].envs([variable]).output()?;
        anyhow::Ok(String::from_utf8([stdout, stderr].concat())?)
    };
    let text = doctor(("RANKWISE_ENCRYPT", "1"))?;
    ensure!(text.contains("RANKWISE_ENCRYPT=1 needs a RANKWISE_TOKEN"), "{text}");

    network.limit_rate(4e8)?;
    let text = doctor(("RANKWISE_TOKEN", "short"))?;
    let says =
        ["Noise_NNpsk0", "the token is short", "the cipher limits"].map(|it| text.contains(it));
    ensure!(says == [true, true, false], "{text}");
    Ok(())
}
