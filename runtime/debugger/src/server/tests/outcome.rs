//! What the page is told of a job that has ended, or was not let in.

use serde_json::json;

use super::support::{Page, block_on};
use crate::proto::Metadata;
use crate::server::{Options, limits};

#[test]
fn the_first_rank_to_fail_is_named_until_the_next_job() {
    let page = Page::start();
    let [mut peer, killed] = page.running(true);
    drop(killed);
    page.until("/firstFailure", 1);
    let failure = "rank 1 died".into();
    peer.send_metadata(Metadata { training_done: true, failure, ..Default::default() });
    let state = page.until("/ranks/0/presence", "failed");
    assert_eq!((&state["firstFailure"], &state["wasWatched"]), (&json!(1), &json!(true)));

    let mut next = page.join(0, 1);
    next.send_metadata(Metadata { training_done: true, ..Default::default() });
    let state = page.until("/ranks/0/presence", "finished");
    assert_eq!((&state["firstFailure"], &state["wasWatched"]), (&json!(null), &json!(false)));
}

#[test]
fn a_rank_that_is_lost_after_a_failure_is_named_only_if_it_caused_that() {
    for (failure, culprit) in [("all_reduce: rank 1 died", 1), ("the file is missing", 0)] {
        let page = Page::start();
        let [mut failed, lost] = page.running(true);
        let failure = failure.into();
        failed.send_metadata(Metadata { training_done: true, failure, ..Default::default() });
        drop(lost);
        assert_eq!(page.until("/ranks/1/presence", "lost")["firstFailure"], culprit);
    }
}

#[test]
fn a_rank_that_is_replaced_has_not_failed() {
    let page = Page::start();
    let [_survivor, killed] = page.running(true);
    drop(killed);
    page.until("/firstFailure", 1);
    let _newcomer = page.join(1, 2);
    assert_ne!(page.until("/firstFailure", json!(null))["ranks"][1]["presence"], "lost");
}

#[test]
fn a_job_that_is_refused_is_listed_once_and_the_list_is_bounded() {
    let page = Page::start();
    let _attached = page.join(0, 1);
    (0..2).for_each(|rank| _ = page.connect(None).hello("second", rank, 2));
    let refusals = &page.state()["refusals"];
    assert_eq!((refusals.as_array().unwrap().len(), &refusals[0]["count"]), (1, &json!(2)));
    assert_eq!(refusals[0]["who"], "A job at 127.0.0.1");
    assert!(refusals[0]["reason"].as_str().unwrap().starts_with("another job is attached"));

    (5..25).for_each(|rank| _ = page.connect(None).hello("odd", rank, 2));
    assert_eq!(page.state()["refusals"].as_array().unwrap().len(), limits::REFUSALS);
    page.ask("clear-refusals", json!({}));
    assert_eq!(page.state()["refusals"], json!([]));
}

#[test]
fn a_job_with_no_token_or_another_is_listed() {
    let page = Page::with(Options { token: Some("0123456789abcdef".into()), ..Options::default() });
    let mut stranger = page.connect(None);
    for _ in 0..2 {
        block_on(stranger.client.send_metadata(Metadata::default())).unwrap_err();
    }
    assert!(page.try_connect(Some("another")).is_err());
    let refusals = &page.until("/refusals/1/count", 1)["refusals"];
    let reason = |place: usize| refusals[place]["reason"].as_str().unwrap();
    assert!(reason(0).starts_with("it lacks the token; set RANKWISE_DEBUGGER_TOKEN"));
    assert!(reason(1).starts_with("it has another token; set"));
    assert_eq!(refusals[0]["count"], 1);
}
