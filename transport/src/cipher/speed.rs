//! How fast this core encrypts.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use super::handshake::{Initiator, Key, Responder};
use super::session::MAX_RECORD_BYTES;

const RECORDS: usize = 32;

/// Measures the bytes a second that one thread can seal, or open if that is slower.
pub fn speed() -> io::Result<f64> {
    let key = Key::new("", "speed");
    let (initiator, greeting) = Initiator::greet(&key, b"")?;
    let (responder, reply) = Responder::reply(&key, b"", &greeting)?;
    let (mut sender, proof) = initiator.finish(&reply)?;
    let mut receiver = responder.finish(&proof)?;

    let (mut record, mut wire) = (vec![0; MAX_RECORD_BYTES], VecDeque::new());
    // The best of many, since other ranks may have taken the core meanwhile.
    let [mut sealing, mut opening] = [Duration::MAX; 2];
    for _ in 0..RECORDS {
        let start = Instant::now();
        sender.seal(&record);
        sealing = sealing.min(start.elapsed());
        sender.flush(|bytes| wire.write(bytes))?;
        let start = Instant::now();
        receiver.read(&mut record, |room| wire.read(room))?;
        opening = opening.min(start.elapsed());
    }
    Ok(MAX_RECORD_BYTES as f64 / sealing.max(opening).as_secs_f64())
}
