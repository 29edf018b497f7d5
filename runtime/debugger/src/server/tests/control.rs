//! Ranks run, step and pause together.

use serde_json::json;

use super::support::{END, Page, vector};
use crate::proto::event_reply::Cmd;
use crate::proto::watchpoint_hit::Cause;
use crate::proto::{Position, run_cmd};

#[test]
fn ranks_wait_at_the_start_and_a_late_one_takes_the_same_steps() {
    let page = Page::start();
    assert_eq!(page.try_ask("order", json!("run")).unwrap_err(), "no job is attached");
    let mut early = page.join(0, 2);
    early.wait();
    page.until("/ranks/0/presence", "stopped");
    page.ask("order", json!({"steps": 2}));
    let mut ranks = [early, page.join(1, 2)];
    for (number, rank) in ranks.iter_mut().enumerate() {
        assert_eq!(rank.runs("step").cmd, Some(run_cmd::Cmd::RunSteps(1)));
        rank.move_to(1, END).runs("step");
        rank.move_to(2, END).wait();
        let state = page.until(&format!("/ranks/{number}/step"), 2);
        assert_eq!(state["ranks"][number]["presence"], "stopped");
    }
    assert_eq!(page.state()["graphs"][0]["ranks"], json!([0, 1]));
    page.ask("order", json!("exit"));
    ranks.iter_mut().for_each(|rank| assert_eq!(rank.command(), Cmd::Exit(true)));
}

#[test]
fn a_pause_lets_every_rank_finish_the_step_that_one_has_begun() {
    let page = Page::start();
    let [mut ahead, mut behind] = page.running(true);
    ahead.move_to(1, END).runs("step");
    page.ask("order", json!("pause"));
    behind.move_to(1, END).runs("step");
    behind.move_to(2, END).wait();
    assert_eq!(page.until("/ranks/1/step", 2)["ranks"][1]["presence"], "stopped");
}

#[test]
fn a_hit_brings_the_ranks_behind_to_its_node_and_stops_those_ahead() {
    let page = Page::start();
    let [mut behind, mut culprit, mut ahead] = page.running(true);
    culprit.move_to(1, END).runs("step");
    culprit.move_to(2, 5).hit("net/exp", Cause::Unknown).shows("net/exp", &[1.0]).wait();
    let there = Position { step: 2, order: 5 };
    assert_eq!(behind.move_to(1, END).runs("step").stop_at, Some(there));
    behind.move_to(2, 5).wait();

    ahead.move_to(2, 6).at.collective = "net/sum".into();
    assert_eq!(ahead.listen(), Some(Cmd::StopAt(there)));
    // A blocked rank still shows its tensors.
    let view = page.view(json!({"rank": 2, "node": "net/exp"}));
    while !matches!(ahead.listen(), Some(Cmd::ViewCmd(_))) {}
    ahead.send_tensor(vec![vector(&[2.0])]);
    assert_eq!(view.join().unwrap().unwrap()["statistics"]["max"], 2.0);
    page.until("/ranks/0/order", 5);
    let state = page.until("/ranks/1/presence", "stopped");
    assert_eq!(state["ranks"][2]["blockedIn"], "net/sum");
    assert_eq!(
        (&state["pausedBy"]["rank"], &state["ranks"][1]["isHeld"]),
        (&json!(1), &json!(true))
    );

    // One step finishes the step that they are in.
    page.ask("order", json!({"steps": 1}));
    assert_eq!(culprit.runs("step").stop_at, None);
    culprit.move_to(2, END).wait();
    assert_eq!(page.until("/ranks/1/order", json!(null))["ranks"][1]["presence"], "stopped");
}

#[test]
fn a_step_by_node_moves_the_hindmost_ranks_first() {
    let page = Page::start();
    let mut ranks = [page.join(0, 2), page.join(1, 2)];
    for (number, rank) in ranks.iter_mut().enumerate() {
        rank.move_to(1, 3 + number as u64).wait();
        page.until(&format!("/ranks/{number}/presence"), "stopped");
    }
    page.ask("order", json!({"node": ""}));
    ranks[0].runs("node");
    ranks[0].move_to(1, 4).wait();
    assert_eq!(page.until("/ranks/0/order", 4)["ranks"][1]["presence"], "stopped");
    page.ask("order", json!({"node": "net/sum"}));
    for rank in &mut ranks {
        assert_eq!(rank.runs("node").cmd, Some(run_cmd::Cmd::NodeName("net/sum".into())));
    }
}

#[test]
fn what_only_passes_a_nan_on_pauses_once_a_step() {
    let page = Page::start();
    let [mut rank] = page.running(true);
    rank.move_to(1, 1).hit("net/exp", Cause::PassedOn).shows("net/exp", &[f32::NAN]).wait();
    page.until("/ranks/0/isHeld", true);
    page.ask("order", json!("run"));
    rank.runs("step");
    rank.move_to(1, 2).hit("net/sum", Cause::PassedOn).shows("net/sum", &[f32::NAN]).runs("step");
    rank.move_to(2, 1).hit("net/exp", Cause::PassedOn);
    assert_eq!(page.state()["pausedBy"]["step"], 2);
}

#[test]
fn exit_reaches_a_running_rank() {
    let page = Page::start();
    let [mut rank] = page.running(true);
    page.ask("order", json!("exit"));
    assert_eq!(rank.listen(), Some(Cmd::Exit(true)));
    drop(rank);
    page.until("/ranks/0/presence", "exited");
}

#[test]
fn a_bad_watchpoint_is_refused_with_its_fault() {
    let page = Page::start();
    let refusal = |condition, parameters, target| {
        let asked = json!({"condition": condition, "parameters": parameters, "target": target, "pauses": true});
        page.try_ask("watch", asked).unwrap_err()
    };
    assert_eq!(refusal("odd", json!({}), json!("all")), "no condition is named \"odd\"");
    assert_eq!(refusal("too_large", json!({}), json!("all")), "\"Too large\" needs a threshold");
    assert!(refusal("nan", json!({"max_gt": 1}), json!("all")).contains("no parameter \"max_gt\""));
    assert!(
        refusal("range", json!({"range_percentage_lt": 1}), json!("all")).contains("start or end")
    );
    assert!(refusal("nan", json!({}), json!({"names": []})).contains("not 0"));
    assert_eq!(page.ask("conditions", json!({})).as_array().unwrap().len(), 22);
}

#[test]
fn a_watchpoint_tells_which_of_its_names_match_nothing() {
    let page = Page::start();
    let target = json!({"names": ["net/", "net", "net/exp", "ne", "other/"]});
    page.ask("watch", json!({"condition": "nan", "target": target, "pauses": true}));
    assert_eq!(page.state()["watchpoints"]["1"]["unmatched"], json!([]));
    let Cmd::SetCmd(set) = page.join(0, 1).command() else { panic!() };
    let kinds = Vec::from_iter(set.watch_nodes.iter().map(|node| &*node.node_type));
    assert_eq!(kinds, ["scope", "scope", "exp", "leaf", "scope"]);
    assert_eq!(page.state()["watchpoints"]["1"]["unmatched"], json!(["ne", "other/"]));
}

#[test]
fn a_node_that_has_run_is_reached_in_the_next_step_and_the_page_is_told() {
    let page = Page::start();
    let mut ranks = [page.join(0, 2), page.join(1, 2)];
    for (number, rank) in ranks.iter_mut().enumerate() {
        rank.passes("net/sum", 4, 2).wait();
        page.until(&format!("/ranks/{number}/presence"), "stopped");
    }
    page.ask("order", json!({"node": "net/exp"}));
    ranks.iter_mut().for_each(|rank| _ = rank.runs_to("net/exp").passes("", 4, END).wait());
    for (number, rank) in ranks.iter_mut().enumerate() {
        rank.runs_to("net/exp").passes("net/exp", 5, 1).wait();
        let state = page.until(&format!("/ranks/{number}/step"), 5);
        assert_eq!(state["ranks"][number]["presence"], "stopped");
    }
    let notice = "net/exp had already run in step 4, so the job went on to step 5.";
    assert_eq!(page.state()["notice"], notice);

    page.ask("order", json!({"node": "unused"}));
    for step in [5, 6] {
        ranks.iter_mut().for_each(|rank| _ = rank.runs_to("unused").passes("", step, END).wait());
    }
    let state = page.until("/notice", "unused did not run in step 6.");
    assert!((0..2).all(|rank| state["ranks"][rank]["presence"] == "stopped"));
}

#[test]
fn a_hit_that_only_records_does_not_end_a_run_to_a_node() {
    let page = Page::start();
    page.watch_all(false);
    let mut rank = page.join(0, 1);
    page.ask("order", json!({"node": "net/sum"}));
    assert!(matches!(rank.command(), Cmd::SetCmd(_)));
    rank.runs_to("net/sum").passes("net/exp", 1, 1).hit("net/exp", Cause::Unknown);
    rank.shows("net/exp", &[1.0]).runs_to("net/sum").passes("net/sum", 1, 2).wait();
    assert_eq!(page.until("/ranks/0/order", 2)["ranks"][0]["presence"], "stopped");
}
