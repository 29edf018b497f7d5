//! The control channel.

use rankwise_transport::mesh::{Departure, MAX_CONTROL_BYTES};

use crate::support::{Heard, job, job_with, noise, until};

#[test]
fn everyone_hears_a_broadcast_once_and_before_its_senders_goodbye() {
    let [leaver, others @ ..] = job([true; 9]);
    leaver.mesh.control().broadcast(b"one".into());
    leaver.mesh.control().broadcast(b"two".into());
    drop(leaver);
    let goodbye = Heard::Departure(0, Departure::Goodbye);
    for rank in &others {
        until(|| rank.heard().contains(&goodbye));
        let expected =
            [Heard::Message(0, b"one".into()), Heard::Message(0, b"two".into()), goodbye.clone()];
        assert_eq!(rank.heard(), expected);
    }
}

#[test]
fn a_direct_message_reaches_any_rank_unless_it_is_too_long() {
    let ranks = job_with([false; 9], Some("sesame"), |_| {});
    let control = ranks[0].mesh.control();
    for (index, rank) in ranks.iter().enumerate().skip(1) {
        control.send(index, vec![0; MAX_CONTROL_BYTES + 1]);
        control.send(index, noise(index, MAX_CONTROL_BYTES));
        until(|| !rank.heard().is_empty());
        assert!(rank.heard() == [Heard::Message(0, noise(index, MAX_CONTROL_BYTES))]);
    }
}
