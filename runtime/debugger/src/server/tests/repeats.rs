//! Requests that come twice, in haste, or from a tab that is out of date.

use serde_json::{Value, json};

use super::support::{END, Page};
use crate::proto::watchpoint_hit::Cause;

fn above(threshold: u32, names: &[&str]) -> Value {
    let (parameters, target) = (json!({"param": threshold}), json!({"names": names}));
    json!({"condition": "max_gt", "parameters": parameters, "target": target, "pauses": true})
}

fn ids(page: Page) -> Vec<String> {
    page.state()["watchpoints"].as_object().unwrap().keys().cloned().collect()
}

#[test]
fn a_watchpoint_is_made_changed_and_deleted_once() {
    let page = Page::start();
    let made = [["a", "b"], ["b", "a"]].map(|names| page.ask("watch", above(1, &names)));
    assert_eq!(made, [1, 1]);
    let edit = |to| page.try_ask("rewatch", json!({"id": 1, "watchpoint": above(to, &["a"])}));
    assert_eq!([edit(2), edit(2)], [Ok(json!(2)), Ok(json!(2))]);
    assert!(edit(3).unwrap_err().ends_with("changed or deleted in another tab"));
    assert_eq!(ids(page), ["2"]);
    (0..2).for_each(|_| _ = page.ask("unwatch", json!({"id": 2})));

    page.watch_all(true);
    page.watch_all(false);
    assert_eq!(ids(page), ["4"]);
    assert_eq!(page.state()["watchpoints"]["4"]["pauses"], false);
}

#[test]
fn steps_that_are_ordered_in_haste_add_up() {
    let page = Page::start();
    let mut rank = page.join(0, 1);
    (0..3).for_each(|_| _ = page.ask("order", json!({"steps": 1})));
    rank.runs("step");
    rank.move_to(1, 1).listen();
    page.ask("order", json!({"steps": 2}));
    (1..5).for_each(|step| _ = rank.move_to(step, END).runs("step"));
    rank.move_to(5, END).wait();
    assert_eq!(page.until("/ranks/0/step", 5)["ranks"][0]["presence"], "stopped");
    (0..2).for_each(|_| _ = page.ask("order", json!("exit")));
}

#[test]
fn nodes_that_are_ordered_in_haste_are_run_in_turn_until_a_hit() {
    let page = Page::start();
    let mut ranks = [page.join(0, 2), page.join(1, 2)];
    (0..3).for_each(|_| _ = page.ask("order", json!({"node": ""})));
    for order in 1..=3 {
        ranks.iter_mut().for_each(|rank| _ = rank.wait());
        ranks.iter_mut().for_each(|rank| _ = rank.runs_to("").move_to(1, order));
    }
    for (number, rank) in ranks.iter_mut().enumerate() {
        rank.wait();
        let state = page.until(&format!("/ranks/{number}/order"), 3);
        assert_eq!(state["ranks"][number]["presence"], "stopped");
    }

    let page = Page::start();
    page.watch_all(true);
    let mut rank = page.join(0, 1);
    (0..3).for_each(|_| _ = page.ask("order", json!({"node": ""})));
    rank.command();
    rank.runs_to("").move_to(1, 1).hit("net/exp", Cause::Unknown).shows("net/exp", &[1.0]).wait();
    let state = page.until("/ranks/0/order", 1);
    assert_eq!(
        (&state["pausedBy"]["step"], &state["ranks"][0]["isHeld"]),
        (&json!(1), &json!(true))
    );
}

#[test]
fn no_order_goes_past_a_hit_that_the_page_had_not_shown() {
    let page = Page::start();
    let [mut rank] = page.running(true);
    let early = page.frozen();
    rank.move_to(1, 1).hit("net/exp", Cause::Unknown).shows("net/exp", &[1.0]).wait();
    for order in [json!("run"), json!({"steps": 1}), json!({"node": ""})] {
        assert_eq!(early.try_ask("order", order).unwrap_err(), "a hit has just paused the job");
    }
    page.frozen().ask("order", json!("run"));
    rank.runs("step");
}

#[test]
fn a_tab_of_another_job_or_run_gets_nothing_but_the_state() {
    const OF_THE_JOB: [&str; 11] = [
        "order",
        "hits",
        "clear-hits",
        "graph",
        "health",
        "view",
        "tensor",
        "compare",
        "heat-map",
        "table",
        "npy",
    ];
    let page = Page::start();
    let mut rank = page.join(0, 1);
    let old = page.frozen();
    // This one is under way when the next job attaches.
    let view = old.view(json!({"rank": 0, "node": "w"}));
    rank.is_asked_for("w");
    old.ask("order", json!("exit"));
    let _next = page.join(0, 1);
    assert_eq!(view.join().unwrap().unwrap_err(), "another job has attached");
    for call in OF_THE_JOB {
        assert_eq!(old.try_ask(call, json!({})).unwrap_err(), "another job has attached");
    }
    assert_eq!(old.ask("watch", above(1, &["w"])), 1);

    let restarted = Page::start();
    let _its_first = restarted.join(0, 1);
    let old = Page { seen: old.seen, ..restarted };
    assert_eq!(old.state()["job"], 1);
    for call in OF_THE_JOB.into_iter().chain(["watch", "rewatch", "unwatch"]) {
        assert!(old.try_ask(call, json!({})).unwrap_err().ends_with("has been restarted"));
    }
}
