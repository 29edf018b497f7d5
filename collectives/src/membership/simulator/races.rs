//! Orders of votes and deaths that random seeds seldom meet, as one rank of five sees them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise_transport::mesh::Departure;

use super::program::Hosts;
use crate::Call;
use crate::kind::Kind;
use crate::membership::Membership;
use crate::membership::job::{Key, Output};
use crate::membership::notice::{Decision, Notice, Status, Vote};
use crate::membership::record::Record;
use crate::membership::shrink::Shrink;

struct Rank {
    membership: Membership,
    key: Key,
    now: Instant,
    shrink: Shrink,
}

const VOLUNTEER: Vote = Vote::Volunteer { brings_larger: false };

fn only(survivors: &[usize]) -> Decision {
    Decision { survivors: survivors.into(), grows: false }
}

const fn first_ballot(rank: u64) -> u64 {
    1 << 32 | rank
}

impl Rank {
    /// It has heard from the `others`, has run out of patience for the rest, and begins a ballot.
    fn proposing(rank: usize, others: [usize; 2]) -> Self {
        let mut membership = Membership::new(Box::new(Hosts { rank, size: 5, ranks_per_host: 1 }));
        let key = membership.join(0, (0..5).collect(), Arc::new(Record::new()));
        let now = Instant::now();
        let shrink = membership.member(now, key).unwrap().begin_shrink(Duration::ZERO, false);
        let mut this = Self { membership, key, now, shrink };
        others.into_iter().for_each(|other| this.hear(other, VOLUNTEER));
        let ballot = first_ballot(rank as u64);
        assert_eq!(this.votes(), [VOLUNTEER, Vote::Prepare { ballot }]);
        this
    }

    fn hear(&mut self, origin: usize, vote: Vote) {
        self.membership.handle_notice(self.now, origin, 0, Notice::Vote(vote));
    }

    fn hear_promise(&mut self, origin: usize, ballot: u64) {
        self.hear(origin, Vote::Promise { ballot, proposed: 0, decision: only(&[]) });
    }

    fn hear_of_deaths(&mut self, ranks: [usize; 2]) {
        for rank in ranks {
            self.membership.handle_departure(self.now, rank, Departure::Died);
        }
    }

    /// Polls, and returns what it has said since the last time.
    fn votes(&mut self) -> Vec<Vote> {
        let mut member = self.membership.member(self.now, self.key).unwrap();
        member.poll_shrink(&mut self.shrink);
        let vote = |output| match output {
            Output::Send(.., Notice::Vote(vote)) | Output::Broadcast(_, Notice::Vote(vote)) => {
                Some(vote)
            }
            _ => None,
        };
        std::iter::from_fn(|| self.membership.poll_output()).filter_map(vote).collect()
    }
}

#[test]
fn a_proposal_that_only_the_dead_accepted_is_taken_up() {
    let mut rank = Rank::proposing(2, [3, 4]);
    // Ranks 1 and 4 may have accepted it, and rank 0 then has gone on.
    let decision = only(&[0, 1, 4]);
    rank.hear(0, Vote::Propose { ballot: first_ballot(0), decision: decision.clone() });
    rank.hear_of_deaths([1, 4]);
    rank.hear_promise(3, first_ballot(2));
    assert_eq!(rank.votes(), [Vote::Propose { ballot: first_ballot(2), decision }]);
}

#[test]
fn deaths_make_no_quorum_for_a_ballot_that_is_outbid() {
    let (mut rank, ballot) = (Rank::proposing(0, [1, 2]), first_ballot(0));
    [1, 2].into_iter().for_each(|other| rank.hear_promise(other, ballot));
    assert_eq!(rank.votes(), [Vote::Propose { ballot, decision: only(&[0, 1, 2]) }]);
    rank.hear(1, Vote::Accept { ballot });
    // Ranks 2 and 3 may have accepted it, and rank 4 then has gone on.
    rank.hear(4, Vote::Propose { ballot: first_ballot(4), decision: only(&[2, 3, 4]) });
    rank.hear_of_deaths([2, 3]);
    assert_eq!(rank.votes(), [Vote::Accept { ballot: first_ballot(4) }]);
}

#[test]
fn a_rank_that_has_left_votes_no_more() {
    let mut rank = Rank::proposing(0, [1, 2]);
    rank.membership.member(rank.now, rank.key).unwrap().leave(true);
    rank.hear(4, Vote::Prepare { ballot: first_ballot(4) });
    [1, 2].into_iter().for_each(|other| rank.hear_promise(other, first_ballot(0)));
    assert_eq!(rank.votes(), []);
}

#[test]
fn ranks_that_die_after_their_host_came_back_still_count() {
    let mut membership = Membership::new(Box::new(Hosts { rank: 0, size: 5, ranks_per_host: 1 }));
    let (key, now) =
        (membership.join(0, (0..5).collect(), Arc::new(Record::new())), Instant::now());
    // Ranks 2 to 4 may have gone on meanwhile, and their votes have yet to be sent again.
    for rank in 2..5 {
        membership.handle_departure(now, rank, Departure::Silent);
        membership.handle_comeback(rank);
    }
    let shrink = membership.member(now, key).unwrap().begin_shrink(Duration::ZERO, false);
    let mut rank = Rank { membership, key, now, shrink };
    rank.hear_of_deaths([2, 3]);
    rank.hear(1, VOLUNTEER);
    assert_eq!(rank.votes(), [VOLUNTEER]);
}

#[test]
fn a_call_that_slips_in_before_the_alarm_joins_the_census() {
    let mut membership = Membership::new(Box::new(Hosts { rank: 0, size: 5, ranks_per_host: 1 }));
    let (record, now) = (Arc::new(Record::new()), Instant::now());
    let key = membership.join(0, (0..5).collect(), record.clone());
    let status = Arc::new(Status::default());
    membership.handle_notice(now, 1, 0, Notice::Census { focus: 0, status });
    record.push(Call::new(Kind::Barrier), crate::site::Caller::here());
    (0..2).for_each(|_| membership.member(now, key).unwrap().refresh_census());
    let begun = |output| match output {
        Output::Broadcast(_, Notice::Census { status, .. }) => Some(status.begun),
        _ => None,
    };
    assert!(std::iter::from_fn(|| membership.poll_output()).filter_map(begun).eq([0, 1]));
}

#[test]
fn half_go_on_once_the_silent_half_has_died() {
    let mut membership = Membership::new(Box::new(Hosts { rank: 0, size: 5, ranks_per_host: 1 }));
    let (key, now) =
        (membership.join(0, (0..4).collect(), Arc::new(Record::new())), Instant::now());
    (2..4).for_each(|rank| membership.handle_departure(now, rank, Departure::Silent));
    let shrink = membership.member(now, key).unwrap().begin_shrink(Duration::MAX, false);
    let mut rank = Rank { membership, key, now, shrink };
    rank.hear(1, VOLUNTEER);
    rank.hear_of_deaths([2, 2]);
    assert_eq!(rank.votes(), [VOLUNTEER]);
    rank.hear_of_deaths([2, 3]);
    assert_eq!(rank.votes(), [Vote::Prepare { ballot: first_ballot(0) }]);
}
