//! What encryption costs between network namespaces, at 1 Gbit/s and with no limit.

use anyhow::Result;

use super::contender::times;
use super::link::{BITS_PER_SECOND, BYTES, share_of_link};
use super::page::{Section, Target};
use super::table::{self, KIB, Table, figure, medians};
use crate::lab::Lab;
use crate::lab::job::all_reports;
use crate::lab::network::{Family, Network, Shape};

pub fn cost(lab: &Lab, rounds: usize) -> Result<Section> {
    let network = Network::new(lab, 4, Family::V4)?;
    let mut free = Table::new("No limit, 2x1", ["Clear, µs", "Encrypted, µs", "Ratio"]);
    let sizes = [8, 64 * KIB, BYTES];
    for (bytes, [clear, sealed]) in
        sizes.into_iter().zip(race(lab, &network, &[1, 1], &sizes, rounds)?)
    {
        let cells = [figure(clear), figure(sealed), format!("{:.2}", sealed / clear)];
        free.row(&table::size(bytes), cells);
    }

    network.limit_rate(BITS_PER_SECOND)?;
    let headings = ["Clear, ms", "Of the link's rate", "Encrypted, ms", "Of the link's rate"];
    let (mut shaped, mut least) = (Table::new("1 Gbit/s, 25 MiB", headings), f64::MAX);
    for shape in [&[1, 1][..], &[1, 1, 1, 1], &[2, 2]] {
        // The link sets the pace, so rounds differ little, and each is long.
        let millis =
            race(lab, &network, shape, &[BYTES], rounds.div_ceil(3))?[0].map(|it| it / 1e3);
        let cells = millis.map(|it| [figure(it), format!("{:.1}%", share_of_link(shape, it))]);
        shaped.row(&format!("{}x{}", shape.len(), shape[0]), cells.concat());
        least = least.min(share_of_link(shape, millis[1]));
    }
    let target = Target {
        case: "25 MiB encrypted all-reduce, 2 and 4 hosts, 1 Gbit/s".into(),
        peer: "the link's rate".into(),
        wanted: "at least 90%".into(),
        measured: format!("{least:.1}%"),
        is_met: least >= 90.0,
    };
    let text = format!(
        "An all-reduce on hosts x ranks: {} at 1 Gbit/s, and {} with no limit.\n\n{shaped}\n{free}",
        table::rounds(rounds.div_ceil(3)),
        table::rounds(rounds)
    );
    Ok(Section { text, targets: vec![target], chart: None })
}

/// For each size, the microseconds of a call in the clear and encrypted.
fn race(
    lab: &Lab,
    network: &Network,
    shape: Shape,
    sizes: &[usize],
    rounds: usize,
) -> Result<Vec<[f64; 2]>> {
    let list = Vec::from_iter(sizes.iter().map(usize::to_string)).join(",");
    let time = |encrypt| {
        let args = ["bench", "allreduce", "--json", "--sizes", &list];
        let mut ranks = network.ranks(shape, "h0", lab.rankwise(), &args);
        for rank in &mut ranks {
            rank.envs([("RANKWISE_TOKEN", "bench"), ("RANKWISE_ENCRYPT", encrypt)]);
        }
        times(&all_reports(ranks)?, sizes)
    };
    let medians = medians(rounds, || Ok([time("0")?, time("1")?].concat()))?;
    let (clear, sealed) = medians.split_at(sizes.len());
    Ok(clear.iter().zip(sealed).map(|(&clear, &sealed)| [clear, sealed]).collect())
}
