//! Latency and bandwidth between pairs of ranks.

use std::time::Instant;

use rankwise_collectives::{Error, ProcessGroup, ReduceOp};

use crate::bench::round_trips;

/// Up to this many hosts, every pair is measured. Beyond it, each host and the next.
const ALL_PAIRS_HOSTS: usize = 8;
const LARGE_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub ranks: [usize; 2],
    pub crosses_hosts: bool,
    /// One way, for 8 bytes.
    pub latency_seconds: f64,
    pub bytes_per_second: f64,
}

/// Every rank must call this, and all get the same answer.
pub fn measure(group: &ProcessGroup) -> Result<Vec<Link>, Error> {
    let hosts = group.hosts();
    let mut links = Vec::new();
    for round in rounds(&hosts) {
        let mut seconds = vec![0.0; 2 * round.len()];
        for (&pair, found) in round.iter().zip(seconds.chunks_mut(2)) {
            if pair.contains(&group.rank()) {
                found[0] = one_way_seconds(group, pair, 8, 51)?;
                found[1] = one_way_seconds(group, pair, LARGE_BYTES, 3)?;
            }
        }
        // This also keeps one round's traffic out of the next.
        group.all_reduce(&mut seconds, ReduceOp::Max)?;
        links.extend(round.into_iter().zip(seconds.chunks(2)).map(|(ranks, found)| Link {
            ranks,
            crosses_hosts: !hosts.iter().any(|host| ranks.iter().all(|rank| host.contains(rank))),
            latency_seconds: found[0],
            bytes_per_second: LARGE_BYTES as f64 / found[1],
        }));
    }
    Ok(links)
}

/// The pairs of ranks to measure. Those of a round share no host, and are measured at once.
fn rounds(hosts: &[Vec<usize>]) -> Vec<Vec<[usize; 2]>> {
    let within = hosts.iter().find_map(|ranks| ranks.first_chunk().copied());
    let mut rounds: Vec<_> = within.into_iter().map(|pair| vec![pair]).collect();
    let leaders: Vec<usize> = hosts.iter().map(|ranks| ranks[0]).collect();
    if leaders.len() <= ALL_PAIRS_HOSTS {
        for (index, &first) in leaders.iter().enumerate() {
            rounds.extend(leaders[index + 1..].iter().map(|&second| vec![[first, second]]));
        }
    } else {
        rounds.extend([0, 1].map(|skipped| leaders[skipped..].as_chunks().0.to_vec()));
    }
    rounds
}

/// Half of the median round trip, after one that makes the connection.
fn one_way_seconds(
    group: &ProcessGroup,
    pair: [usize; 2],
    bytes: usize,
    trips: usize,
) -> Result<f64, Error> {
    let mut buffer = vec![1u8; bytes];
    round_trips(group, pair, &mut buffer, 1)?;
    let mut times = Vec::new();
    for _ in 0..trips {
        let start = Instant::now();
        round_trips(group, pair, &mut buffer, 1)?;
        times.push(start.elapsed());
    }
    times.sort_unstable();
    // Only the rank that sends first sees whole round trips.
    Ok(if group.rank() == pair[0] { times[trips / 2].as_secs_f64() / 2.0 } else { 0.0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_hosts_are_measured_pair_by_pair() {
        let hosts = [vec![0], vec![1, 3], vec![2]];
        assert_eq!(rounds(&hosts), [[[1, 3]], [[0, 1]], [[0, 2]], [[1, 2]]]);
        assert!(rounds(&[vec![0]]).is_empty());
    }

    #[test]
    fn many_hosts_are_measured_in_two_rounds() {
        let hosts: Vec<_> = (0..9).map(|rank| vec![rank]).collect();
        let expected = [[[0, 1], [2, 3], [4, 5], [6, 7]], [[1, 2], [3, 4], [5, 6], [7, 8]]];
        assert_eq!(rounds(&hosts), expected);
    }
}
