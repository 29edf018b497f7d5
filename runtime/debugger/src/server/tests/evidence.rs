//! Hits and tensors: their order, their bounds, and what is left when the job has gone.

use std::io::Cursor;

use prost::Message;
use rankwise_devices::{Device, bf16};
use rankwise_runtime::npy;
use serde_json::{Value, json};
use tonic::codegen::tokio_stream::iter;

use super::support::{END, Page, Rank, block_on, graph, vector};
use crate::proto::event_reply::Cmd;
use crate::proto::view_cmd::Level;
use crate::proto::watchpoint_hit::Cause;
use crate::proto::{Statistics, TensorBase, TensorProto, TensorSummary};
use crate::server::{Options, limits};

fn viewed(page: Page, rank: &mut Rank, wish: Value, values: &[f32]) -> Value {
    let view = page.view(wish.clone());
    rank.shows(wish["node"].as_str().unwrap(), values);
    view.join().unwrap().unwrap()
}

#[test]
fn the_origin_and_its_inputs_outlive_the_job_until_the_next_attaches() {
    let page = Page::start();
    let [mut peer, mut culprit] = page.running(false);
    culprit.move_to(1, 1).hit("net/exp", Cause::Origin);
    culprit.shows("net/exp", &[1.0, f32::INFINITY]).shows("w", &[0.0, 99.0]).runs("step");
    culprit.move_to(1, 2).hit("net/sum", Cause::PassedOn);
    peer.move_to(1, 2).hit("net/sum", Cause::PassedOn);
    drop((peer, culprit));
    page.until("/ranks/0/presence", "lost");
    let state = page.until("/ranks/1/presence", "lost");

    assert_eq!(page.hits(), ["1 net/exp", "0 net/sum", "1 net/sum"]);
    let origin = &state["origin"];
    assert_eq!(origin["source"], json!({"file": "model.rs", "line": 1, "code": "exp()"}));
    let cells = |place: usize| page.ask("table", json!({"id": origin["tensors"][place]["id"]}));
    assert_eq!(cells(0)["cells"], json!([["1.0", "inf"]]));
    assert_eq!(cells(1)["cells"], json!([["0.0", "99.0"]]));
    let nodes = page.ask("graph", json!({"id": state["graphs"][0]["id"]}));
    assert_eq!((&nodes[0]["inputs"], &nodes[1]["collective"]), (&json!([2]), &json!(true)));
    let unseen = page.try_ask("view", json!({"rank": 0, "node": "w"}));
    assert!(unseen.unwrap_err().starts_with("the rank has gone"));

    let _next = page.join(0, 2);
    let state = page.state();
    assert_eq!((&state["job"], &state["origin"]), (&json!(2), &json!(null)));
    assert_eq!(state["watchpoints"]["1"]["condition"], "non_finite");
}

#[test]
fn the_hits_of_a_pipeline_are_in_their_order_of_arrival() {
    let page = Page::start();
    let [mut receiver, mut sender] = page.running(false);
    receiver.send_graph(graph("second stage").encode_to_vec());
    sender.move_to(1, 50).hit("net/exp", Cause::Origin);
    receiver.move_to(1, 1).hit("net/sum", Cause::PassedOn);
    assert_eq!(page.hits(), ["1 net/exp", "0 net/sum"]);
}

#[test]
fn a_flood_of_hits_keeps_the_first_the_origins_and_the_latest() {
    let page = Page::start();
    let [mut rank] = page.running(false);
    let hits = (0..limits::HITS + 50).map(|at| {
        let cause = if at == limits::HITS / 2 { Cause::Origin } else { Cause::PassedOn };
        rank.move_to(1, at as u64).hit_of(&format!("n{at}"), cause)
    });
    let hits = hits.collect();
    rank.send_hits(hits);
    let state = page.state();
    assert_eq!((&state["hits"]["count"], &state["hits"]["dropped"]), (&json!(10_000), &json!(50)));
    assert_eq!(
        (&*page.hits()[0], &state["origin"]["tensors"][0]["node"]),
        ("0 n0", &json!("n5000"))
    );
    assert_eq!(
        page.ask("hits", json!({"offset": 99_999}))["hits"][99]["tensors"][0]["node"],
        "n10049"
    );
}

#[test]
fn a_tensor_is_compared_with_the_last_step_and_with_another_rank() {
    let page = Page::start();
    let [mut ours, mut theirs] = [page.join(0, 2), page.join(1, 2)];
    ours.move_to(4, END);
    let now = viewed(page, &mut ours, json!({"rank": 0, "node": "w"}), &[1.0, f32::NAN, 3.0]);
    let view = page.view(json!({"rank": 0, "node": "w", "step": 4, "previous": true}));
    assert_eq!(ours.is_asked_for("w").tensors[0].iter(), "prev");
    ours.send_tensor(vec![vector(&[1.0, f32::NAN, 2.5])]);
    let before = view.join().unwrap().unwrap();
    assert_eq!((&now["step"], &before["step"]), (&json!(4), &json!(3)));
    let change = json!({"id": now["id"], "minus": before["id"]});
    assert_eq!(page.ask("compare", change.clone())["statistics"]["zero"], 2);
    assert_eq!(page.ask("heat-map", change)["cells"], json!([[0.0, 0.0, 0.5]]));

    let other = viewed(page, &mut theirs, json!({"rank": 1, "node": "w"}), &[1.0]);
    let refusal = page.try_ask("compare", json!({"id": now["id"], "minus": other["id"]}));
    assert_eq!(refusal.unwrap_err(), "the shapes differ: [3] and [1]");
}

#[test]
fn a_tensor_in_pieces_downloads_as_it_was_and_bf16_as_f32() {
    let page = Page::start();
    let mut rank = page.join(0, 1);
    let view = page.view(json!({"rank": 0, "node": "w"}));
    rank.is_asked_for("w");
    let piece = |values: [f32; 2], finished| TensorProto {
        tensor_content: Some(
            values.iter().flat_map(|&it| bf16::from_f32(it).to_le_bytes()).collect(),
        ),
        dims: vec![2, 2],
        element_type: Some("bf16".into()),
        finished: Some(finished),
        ..Default::default()
    };
    rank.send_tensor(vec![piece([1.0, -2.5], false), piece([0.0, f32::INFINITY], true)]);
    let file = page.bytes("npy", &json!({"id": view.join().unwrap().unwrap()["id"]})).unwrap();
    let tensor =
        npy::Reader::new(Cursor::new(file)).unwrap().read_rows(0..2, &Device::cpu()).unwrap();
    assert_eq!(tensor.shape(), [2, 2]);
    assert_eq!(tensor.to_vec::<f32>().unwrap(), [1.0, -2.5, 0.0, f32::INFINITY]);
}

#[test]
fn the_memory_for_tensors_is_bounded_and_spares_the_origin() {
    let page = Page::with(Options { tensor_memory: 64, ..Options::default() });
    let [mut rank] = page.running(true);
    rank.move_to(1, 1)
        .hit("net/exp", Cause::Origin)
        .shows("net/exp", &[0.0; 4])
        .shows("w", &[0.0; 4]);
    let mut view = |node| viewed(page, &mut rank, json!({"rank": 0, "node": node}), &[1.0; 4]);
    let ids = ["a", "b", "c"].map(|node| view(node)["id"].clone());
    let is_held = |id: &Value| page.try_ask("tensor", json!({"id": id})).is_ok();
    assert_eq!(ids.each_ref().map(is_held), [false, true, true]);
    assert!(is_held(&page.state()["origin"]["tensors"][1]["id"]));

    let view = page.view(json!({"rank": 0, "node": "large"}));
    assert_eq!(rank.is_asked_for("large").max_bytes, 16);
    rank.send_tensor(vec![vector(&[7.0; 5])]);
    assert_eq!(rank.is_asked_for("large").level(), Level::Statistics);
    let statistics = Some(Statistics { count: 5, max_value: 7.0, ..Default::default() });
    let summary = TensorSummary { tensor_base: Some(TensorBase::default()), statistics };
    block_on(rank.client.send_tensor_stats(iter([summary]))).unwrap();
    let large = view.join().unwrap().unwrap();
    assert_eq!((&large["shape"], &large["statistics"]["max"]), (&json!([5]), &json!(7.0)));
    assert!(page.try_ask("table", json!({"id": large["id"]})).unwrap_err().contains("too large"));
}

#[test]
fn an_origin_that_the_user_went_on_from_gives_way_to_the_next() {
    let page = Page::start();
    let [mut rank] = page.running(false);
    let named = || page.state()["origin"]["step"].clone();
    rank.move_to(1, 1).hit("net/exp", Cause::Origin);
    rank.move_to(2, 1).hit("net/exp", Cause::Origin);
    page.ask("order", json!("run"));
    assert_eq!(named(), 1);
    rank.move_to(7, 1).hit("net/exp", Cause::Origin);
    page.ask("order", json!("run"));
    rank.move_to(8, 1).hit("w", Cause::Origin);
    assert_eq!(named(), 7);
}

#[test]
fn an_origin_gives_way_to_the_next_of_the_same_step() {
    for order in [json!("run"), json!({"node": ""})] {
        let page = Page::start();
        let [mut rank] = page.running(true);
        rank.move_to(7, 1).hit("net/log", Cause::Origin);
        rank.shows("net/log", &[f32::NEG_INFINITY]).shows("w", &[0.0]).wait();
        page.until("/ranks/0/presence", "stopped");
        page.ask("order", order);
        rank.command();
        rank.move_to(7, 2).hit("net/exp", Cause::Origin);
        assert_eq!(page.state()["origin"]["tensors"][0]["node"], "net/exp");
    }
}

#[test]
fn an_origin_gives_way_to_a_later_one_that_had_arrived_already() {
    let page = Page::start();
    let [mut slow, mut quick] = page.running(false);
    quick.move_to(7, 2).hit("net/exp", Cause::Origin);
    slow.move_to(7, 1).hit("net/log", Cause::Origin);
    let named = || page.state()["origin"]["tensors"][0]["node"].clone();
    assert_eq!(named(), "net/log");
    page.ask("order", json!("run"));
    assert_eq!(named(), "net/exp");
}

#[test]
fn other_hits_do_not_crowd_out_an_origins_tensors() {
    let page = Page::start();
    let [mut rank] = page.running(false);
    let others = vec![rank.move_to(1, 1).hit_of("w", Cause::Unknown); 40];
    rank.send_hits(others).hit("net/exp", Cause::Origin);
    (0..limits::CAPTURES_A_STEP).for_each(|_| _ = rank.shows("w", &[1.0]));
    rank.shows("net/exp", &[f32::NAN]).shows("w", &[1.0]).runs("step");
}

#[test]
fn a_difference_downloads_in_a_type_that_holds_it() {
    let page = Page::start();
    let mut rank = page.join(0, 1);
    let mut difference = |step, ours: TensorProto, theirs: TensorProto| {
        let [id, minus] = [("a", ours), ("b", theirs)].map(|(node, tensor)| {
            let view = page.view(json!({"rank": 0, "node": format!("{node}{step}")}));
            rank.is_asked_for(&format!("{node}{step}"));
            rank.send_tensor(vec![tensor]);
            view.join().unwrap().unwrap()["id"].clone()
        });
        let file = page.bytes("npy", &json!({"id": id, "minus": minus})).unwrap();
        npy::Reader::new(Cursor::new(file)).unwrap().read_rows(0..2, &Device::cpu()).unwrap()
    };
    let floats = difference(1, vector(&[f32::MAX, f32::NAN]), vector(&[f32::MIN, f32::NAN]));
    assert_eq!(floats.to_vec::<f64>().unwrap(), [2.0 * f64::from(f32::MAX), 0.0]);
    let bytes = |values: [u8; 2]| TensorProto {
        tensor_content: Some(values.to_vec().into()),
        element_type: Some("u8".into()),
        ..vector(&[0.0; 2])
    };
    assert_eq!(difference(2, bytes([0, 9]), bytes([255, 2])).to_vec::<i32>().unwrap(), [-255, 7]);
}

#[test]
fn a_value_of_another_step_is_never_given_for_the_one_that_was_asked() {
    let page = Page::start();
    let mut rank = page.join(0, 1);
    rank.move_to(7, 1).listen();
    let view = page.view(json!({"rank": 0, "node": "w", "step": 7}));
    while !matches!(rank.listen(), Some(Cmd::ViewCmd(_))) {}
    // It reads the value only after it has begun the next step.
    rank.move_to(8, 1).wait();
    page.until("/ranks/0/step", 8);
    rank.send_tensor(vec![vector(&[8.0])]);
    let reason = "it was not fetched in step 7, and rank 0 is now in step 8";
    assert_eq!(view.join().unwrap().unwrap_err(), reason);
}

#[test]
fn a_ranks_reason_for_having_no_value_is_not_hidden_by_an_older_value() {
    let page = Page::start();
    let (mut rank, wish) = (page.join(0, 1), json!({"rank": 0, "node": "net/exp"}));
    viewed(page, rank.move_to(4, END), wish.clone(), &[4.0]);
    rank.move_to(5, 0).wait();
    page.until("/ranks/0/step", 5);
    let (view, reason) = (page.view(wish), "step 5 has not come to it");
    rank.is_asked_for("net/exp");
    let absent = Some(reason.into());
    rank.send_tensor(vec![TensorProto { finished: Some(true), absent, ..Default::default() }]);
    assert_eq!(view.join().unwrap().unwrap_err(), reason);
}
