//! What the network between a job and the server can read and alter.

use std::thread::{self, JoinHandle};

use rankwise_harness::{Job, Relay};
use serde_json::json;

use super::support::Page;
use crate::{Debugger, Options, server};

const TOKEN: &str = "0123456789abcdef";
const VALUE: f32 = 1234.567;
/// Many records, and more than one window of HTTP/2.
const ELEMENTS: usize = 300_000;
const TAMPERED: &str = "bytes were altered, dropped or replayed on the way";

/// A job that has stopped after its first step, behind a relay.
fn stopped_job(token: Option<&str>) -> (Page, Relay, JoinHandle<()>) {
    let token = token.map(String::from);
    let page = Page::with(server::Options { token: token.clone(), ..Default::default() });
    let relay = Relay::to(page.jobs);
    let options = Options { server: Some(relay.address.to_string()), token, ..Options::default() };
    let mut probe = Debugger::new(options).unwrap().probe();
    let job = thread::spawn(move || {
        probe.report_slice("confidential", &vec![VALUE; ELEMENTS], &[ELEMENTS]).unwrap();
        probe.end_step().unwrap();
    });
    page.until("/ranks/0/presence", "stopped");
    (page, relay, job)
}

#[test]
fn with_a_token_neither_tensors_nor_names_nor_the_token_can_be_read() {
    for token in [None, Some(TOKEN)] {
        let (page, relay, job) = stopped_job(token);
        let viewed = page.ask("view", json!({"rank": 0, "node": "confidential"}));
        assert_eq!(viewed["statistics"]["max"].as_f64().unwrap() as f32, VALUE);
        page.ask("order", json!("run"));
        job.join().unwrap();
        assert!(relay.there.seen().len() > ELEMENTS * size_of::<f32>());
        for secret in [&VALUE.to_le_bytes().repeat(2)[..], b"confidential"] {
            assert_eq!(relay.has_shown(secret), token.is_none());
        }
        assert!(!relay.has_shown(TOKEN.as_bytes()));
    }
}

#[test]
fn a_flipped_byte_from_a_job_is_listed_with_its_rank_and_address() {
    let (page, relay, job) = stopped_job(Some(TOKEN));
    relay.there.flip();
    let state = page.until("/refusals/0/reason", TAMPERED);
    assert_eq!(state["refusals"][0]["who"], "Rank 0 at 127.0.0.1");
    assert_eq!(state["ranks"][0]["presence"], "lost");
    job.join().unwrap();
}

#[test]
fn a_flipped_byte_from_the_server_makes_the_job_go_on_and_name_the_server() {
    Job::new(1).only("auto").run_and_check(
        |me| {
            let (page, relay, job) = stopped_job(Some(TOKEN));
            me.post("address", relay.address);
            relay.back.flip();
            job.join().unwrap();
            page.until("/ranks/0/presence", "lost");
        },
        |board| {
            let (address, said) = (board.read("address"), board.output(0));
            let warning = format!("rank 0 goes on without the debugger at {address}: {TAMPERED}");
            assert!(said.contains(&warning), "{said}");
        },
    );
}
