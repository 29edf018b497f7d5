//! Mailboxes, advanced in turn by one thread.

use std::collections::HashMap;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rankwise_transport::mailbox::{Completion, Mailbox};

use super::support::{every_kind, job, job_with, noise, until};

type Bytes = Mailbox<Vec<u8>, Vec<u8>>;

const LONGEST: usize = 400_000;

#[derive(Clone, Copy, Debug)]
struct Message {
    from: usize,
    to: usize,
    tag: u64,
    len: usize,
}

/// Messages, and the order in which their sends (even numbers) and receives (odd) are made.
fn plans() -> impl Strategy<Value = (Vec<Message>, Vec<usize>)> {
    let len = prop_oneof![0..100usize, 0..5_000usize, 65_535..=65_537usize, 0..=LONGEST];
    let message = (0..3usize, 0..3usize, 0..2u64, len);
    let message = message.prop_map(|(from, to, tag, len)| Message { from, to, tag, len });
    prop::collection::vec(message, 0..80).prop_flat_map(|messages| {
        let order = Just((0..2 * messages.len()).collect::<Vec<_>>()).prop_shuffle();
        (Just(messages), order)
    })
}

fn carry_out(mailboxes: &mut [Bytes], messages: &[Message], order: &[usize]) {
    let (mut sent, mut asked) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
    for (index, step) in order.iter().enumerate() {
        let Message { from, to, tag, len } = messages[step / 2];
        if step % 2 == 0 {
            mailboxes[from].send(to, tag, 9, noise(index, len)).unwrap();
            sent.entry((from, to, tag)).or_default().push((index, len));
        } else {
            let ticket = mailboxes[to].receive(Some(from), tag, 9, vec![0; LONGEST]).unwrap();
            asked.entry((from, to, tag)).or_default().push(ticket);
        }
        mailboxes[index % 3].advance().unwrap();
    }
    let mut ended = HashMap::new();
    until(|| {
        for (rank, mailbox) in mailboxes.iter_mut().enumerate() {
            mailbox.advance().unwrap();
            ended.extend(
                std::iter::from_fn(|| mailbox.next_completion())
                    .map(|(ticket, it)| ((rank, ticket), it)),
            );
        }
        ended.len() == order.len()
    });
    for (key @ (source, to, tag), tickets) in asked {
        for (ticket, &(seed, len)) in tickets.into_iter().zip(&sent[&key]) {
            let Some(Completion::Received(buffer, envelope)) = ended.remove(&(to, ticket)) else {
                panic!("{ticket:?} received nothing")
            };
            let found = (envelope.source, envelope.tag, envelope.label, envelope.len);
            assert_eq!(found, (source, tag, 9, len));
            assert!(buffer[..len] == noise(seed, len));
        }
    }
    assert!(ended.values().all(|it| matches!(it, Completion::Sent(_))));
    assert!(mailboxes.iter().all(|mailbox| mailbox.needs().next().is_none()));
}

#[test]
fn the_nth_receive_gets_the_nth_message_of_its_source_and_tag() {
    let ranks = job_with([true, true, false], Some("sesame"), |_| {});
    let config = Config {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let id = std::cell::Cell::new(0);
    let result = TestRunner::new(config).run(&plans(), |(messages, order)| {
        id.set(id.get() + 1);
        let mut mailboxes = ranks.each_ref().map(|rank| Bytes::new(rank.open(id.get()).0));
        carry_out(&mut mailboxes, &messages, &order);
        Ok(())
    });
    result.unwrap();
}

#[test]
fn closing_returns_every_buffer_wherever_it_had_got_to() {
    const LONG: usize = 8 << 20;
    let ranks = job([true; 2]);
    let [mut sender, mut receiver] = ranks.each_ref().map(|rank| Bytes::new(rank.open(0).0));
    // One message half way across, one accepted behind it, one only offered, one never sent.
    let sends = [0, 1, 2].map(|tag| sender.send(1, tag, 0, vec![0; LONG]).unwrap());
    let receives = [0, 1, 3].map(|tag| receiver.receive(Some(0), tag, 0, vec![0; LONG]).unwrap());
    until(|| {
        sender.advance().and(receiver.advance()).unwrap();
        receiver.moved_with(0) > 100_000
    });
    for (mailbox, tickets) in [(sender, sends), (receiver, receives)] {
        let mut returned: Vec<_> = mailbox.close().collect();
        returned.sort_by_key(|(ticket, _)| *ticket);
        assert!(returned.iter().map(|(ticket, _)| *ticket).eq(tickets));
        for (_, completion) in returned {
            use Completion::{ReceiveCancelled, SendCancelled};
            assert!(
                matches!(completion, SendCancelled(it) | ReceiveCancelled(it) if it.len() == LONG)
            );
        }
    }
}

#[test]
fn a_long_message_that_has_been_sent_needs_no_more_of_its_sender() {
    for ranks in every_kind::<2>() {
        // With some of these lengths, the last bytes find the link full.
        for id in 0..16 {
            let [mut sender, mut receiver] = ranks.each_ref().map(|it| Bytes::new(it.open(id).0));
            let sent = noise(0, (id as usize + 1) * 100_000);
            sender.send(1, 0, 0, sent.clone()).unwrap();
            receiver.receive(Some(0), 0, 0, vec![0; sent.len()]).unwrap();
            until(|| {
                receiver.advance().unwrap();
                sender.advance().unwrap();
                sender.next_completion().is_some()
            });
            drop(sender);
            until(|| {
                receiver.advance().unwrap();
                assert!(receiver.needs().all(|need| need.broken.is_none()), "the end was lost");
                let Some((_, completion)) = receiver.next_completion() else { return false };
                assert!(matches!(completion, Completion::Received(bytes, _) if bytes == sent));
                true
            });
        }
    }
}
