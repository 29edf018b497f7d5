//! A tap in a lab host's cable, which looks for a text in what the host sends, and can alter that.
//!
//! As in the [delay line](crate::delay), checksums are left to an offload that never comes, so TCP
//! takes an altered segment as it is.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::Result;
use serde_json::json;

use crate::delay::{FRAME_LIMIT, open};
use crate::lines::{report, told_to_proceed};

/// Where a frame's IP header starts, after virtio's and Ethernet's.
const IP: usize = 10 + 14;
/// Shorter segments, such as a handshake's or a receiver's credit, are left alone.
const LEAST_ALTERED: usize = 500;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Alteration {
    None,
    /// Flip a bit in a segment's last byte.
    Flip,
    /// Put the bytes of the connection's previous segment in place of one that is as long.
    Replay,
}

#[derive(Debug, Default)]
struct Tally {
    bytes: usize,
    sightings: usize,
    altered: usize,
    /// How many have carried a segment that could be altered.
    connections: usize,
    due: Option<Alteration>,
}

/// Passes frames on. Each line of input gets a report, and has one further segment altered.
pub fn run(from: &str, to: &str, text: String, alteration: Alteration) -> Result<()> {
    let (input, output) = (open(from, libc::ETH_P_ALL)?, open(to, 0)?);
    let tally = Arc::<Mutex<Tally>>::default();
    let shared = tally.clone();
    thread::spawn(move || eprintln!("the tap ended: {:?}", pass(input, output, &text, &shared)));
    report(json!({ "taps": from }))?;
    while told_to_proceed()? {
        let Tally { bytes, sightings, altered, connections, due } = &mut *tally.lock().unwrap();
        *due = Some(alteration);
        report(
            json!({ "bytes": bytes, "sightings": sightings, "altered": altered, "connections": connections }),
        )?;
    }
    Ok(())
}

fn pass(mut input: File, mut output: File, text: &str, tally: &Mutex<Tally>) -> Result<()> {
    let (mut buffer, mut previous) = (vec![0; FRAME_LIMIT], HashMap::<[u8; 4], Vec<u8>>::new());
    loop {
        let length = input.read(&mut buffer)?;
        let frame = &mut buffer[..length];
        if let Some((ports, payload)) = segment(frame) {
            let (payload, mut tally) = (&mut frame[payload], tally.lock().unwrap());
            tally.bytes += payload.len();
            tally.sightings +=
                payload.windows(text.len()).filter(|it| *it == text.as_bytes()).count();
            if payload.len() >= LEAST_ALTERED {
                let earlier = previous.insert(ports, payload.to_vec());
                tally.connections = previous.len();
                if tally.due.is_some_and(|due| alter(payload, earlier, due)) {
                    (tally.due, tally.altered) = (None, tally.altered + 1);
                }
            }
        }
        output.write_all(frame)?;
    }
}

/// Says whether it could.
fn alter(payload: &mut [u8], earlier: Option<Vec<u8>>, alteration: Alteration) -> bool {
    match (alteration, earlier) {
        (Alteration::Flip, _) => payload[payload.len() - 1] ^= 1,
        (Alteration::Replay, Some(earlier)) if earlier.len() == payload.len() => {
            payload.copy_from_slice(&earlier)
        }
        _ => return false,
    }
    true
}

/// The two ports and the place of the payload, if the frame is TCP over IPv4.
fn segment(frame: &[u8]) -> Option<([u8; 4], Range<usize>)> {
    let ip = frame.get(IP..IP + 20).filter(|ip| frame[IP - 2..IP] == [8, 0] && ip[9] == 6)?;
    let start = IP + 4 * usize::from(ip[0] & 15);
    let tcp = frame.get(start..start + 20)?;
    let payload = start + 4 * usize::from(tcp[12] >> 4)..frame.len();
    (payload.start <= payload.end).then_some((*tcp.first_chunk()?, payload))
}
