//! How fast this core encrypts, and whether that is what holds a link back.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use rankwise_transport::cipher::{Initiator, Key, MAX_RECORD_BYTES, Responder};

/// The cipher limits a link if it takes this share of a transfer's time. The kernel needs the rest.
pub const LIMITING_SHARE: f64 = 0.5;
/// Sixteen hexadecimal digits are 64 bits, and a shorter text is seldom random.
pub const SHORTEST_TOKEN: usize = 16;
const RECORDS: usize = 32;

/// The bytes a second that one thread can seal, or open if that is slower.
pub fn speed() -> io::Result<f64> {
    let key = Key::new("", "doctor");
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
