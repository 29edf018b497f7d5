//! Who waits for whom, and the history of each rank's waiting.

use serde_json::{Value, json};

use super::support::{END, Page, Rank};
use crate::proto::Health;
use crate::server::limits;

/// Has a rank end a step, and say how much it has waited for rank 1.
fn steps(rank: &mut Rank, elapsed: f64, waited: f64) {
    rank.at.health = Some(Health { elapsed, waited, waits_for: vec![1], ..Health::default() });
    let step = rank.at.position.unwrap().step;
    rank.move_to(step + 1, END).runs("step");
}

fn health(page: Page) -> Value {
    page.ask("health", json!({}))[0].clone()
}

#[test]
fn waiting_is_kept_by_the_second_for_two_minutes() {
    let page = Page::start();
    let [mut rank] = page.running(true);
    for (elapsed, waited) in [(100.0, 7.0), (100.5, 7.5), (101.0, 7.5), (103.5, 8.0)] {
        steps(&mut rank, elapsed, waited);
    }
    let found = health(page);
    assert_eq!(found["percentages"], json!([50, 20, 20, 20]));
    assert_eq!((&found["percentage"], &found["mostAwaited"]), (&json!(29), &json!(1)));

    for (elapsed, waited) in [(103.0, 8.0), (f64::NAN, 9.0), (104.0, f64::INFINITY), (104.0, -1.0)]
    {
        steps(&mut rank, elapsed, waited);
        assert_eq!(health(page), found);
    }
    steps(&mut rank, 1e300, 2e300);
    assert_eq!(health(page)["percentages"], json!(vec![100; limits::HEALTH_SECONDS]));
}

#[test]
fn a_pause_is_left_out_of_the_history() {
    let page = Page::start();
    let [mut rank] = page.running(true);
    steps(&mut rank, 0.0, 0.0);
    page.ask("order", json!("pause"));
    rank.at.health = Some(Health { elapsed: 1.0, waited: 0.4, ..Health::default() });
    rank.move_to(2, END).wait();
    page.until("/ranks/0/step", 2);
    rank.at.health = Some(Health { elapsed: 900.0, waited: 0.4, ..Health::default() });
    rank.listen();
    assert_eq!(health(page)["percentages"], json!([40]));
}

#[test]
fn a_rank_with_no_graph_shows_its_wait_until_it_goes() {
    let page = Page::start();
    let mut rank = page.connect(None);
    rank.hello("job", 0, 100);
    rank.at.health = Some(Health {
        elapsed: 9.0,
        waited: 5.0,
        call: "all_reduce".into(),
        site: "train.py:42".into(),
        waiting: 3.0,
        waits_for: (1..100).collect(),
    });
    rank.listen();
    assert_eq!(page.state()["ranks"][0]["blockedIn"], "all_reduce");
    let now = &health(page)["now"];
    assert_eq!((&now["site"], &now["waiting"]), (&json!("train.py:42"), &json!(3.0)));
    assert_eq!((&now["waitsFor"][63], &now["unlisted"]), (&json!(64), &json!(35)));
    drop(rank);
    page.until("/ranks/0/presence", "lost");
    assert_eq!(health(page)["now"], json!(null));
}
