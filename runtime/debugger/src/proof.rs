//! How a server shows that it has a job's token, before the job sends it that or anything else.
//!
//! The job makes a call with no message and a challenge in a header. Any other gRPC server
//! answers that it has no such call.

use std::io;
use std::net::SocketAddr;

use hmac_sha256::HMAC;
use hyper::HeaderMap;
use hyper::header::HeaderValue;
use rustix::rand::{GetRandomFlags, getrandom};

pub const PATH: &str = "/rankwise.v1.Access/Prove";
pub const CHALLENGE: &str = "rankwise-challenge";
const ANSWER: &str = "rankwise-answer";
const CALLER: &str = "rankwise-caller";

/// 128 random bits, in hex.
pub fn random() -> io::Result<String> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(hex(&bytes))
}

/// The headers of a server's reply to the call that `caller` made with these.
#[cfg(feature = "server")]
pub fn answer(token: &str, call: &HeaderMap, caller: SocketAddr) -> Option<HeaderMap> {
    let caller = SocketAddr::new(caller.ip().to_canonical(), caller.port()).to_string();
    let answer = sign(token, call.get(CHALLENGE)?.as_bytes(), &caller);
    let mut reply = HeaderMap::new();
    reply.insert(ANSWER, answer.try_into().ok()?);
    reply.insert(CALLER, caller.try_into().ok()?);
    Some(reply)
}

/// Whom the server took for its caller, if the reply shows that it has the token.
pub fn check(token: &str, challenge: &str, reply: &HeaderMap) -> Option<SocketAddr> {
    let caller = reply.get(CALLER).map(HeaderValue::to_str)?.ok()?;
    let is_right = *reply.get(ANSWER)? == sign(token, challenge.as_bytes(), caller);
    caller.parse().ok().filter(|_| is_right)
}

fn sign(token: &str, challenge: &[u8], caller: &str) -> String {
    hex(&HMAC::mac([PATH, caller].join(" ").as_bytes(), HMAC::mac(challenge, token)))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
