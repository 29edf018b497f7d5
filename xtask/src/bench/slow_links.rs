//! All-reduce over links that are slow or long.

use std::time::Duration;

use anyhow::Result;

use super::link::{BITS_PER_SECOND, BYTES, millis, race};
use super::page::{Section, Target};
use super::table::{self, MIB, Table, figure, medians};
use crate::lab::Lab;
use crate::lab::network::{Family, Network};

/// Each form, and the gain that is wanted of it.
const FORMS: [(&str, Option<f64>); 3] = [("bf16", None), ("int8", Some(3.5)), ("int4", Some(6.0))];

pub fn compression(lab: &Lab, rounds: usize) -> Result<Section> {
    let network = Network::new(lab, 4, Family::V4)?;
    network.limit_rate(BITS_PER_SECOND)?;
    let mut table = Table::new("Hosts x ranks", ["f32, ms", "bf16", "int8", "int4"]);
    let (mut targets, bytes) = (Vec::new(), BYTES.to_string());
    for shape in [&[1, 1][..], &[1, 1, 1, 1], &[2, 2]] {
        let time = |extra: &[&str]| {
            let args = [&["bench", "allreduce", "--json", "--sizes", &bytes], extra].concat();
            millis(network.ranks(shape, "h0", lab.rankwise(), &args))
        };
        let times = medians(rounds, || {
            let compressed = FORMS.iter().map(|(form, _)| time(&["--compress", form]));
            [time(&[])].into_iter().chain(compressed).collect::<Result<Vec<_>>>()
        })?;
        let cell = |&time: &f64| format!("{} ({:.2}x)", figure(time), times[0] / time);
        let cells = [figure(times[0])].into_iter().chain(times[1..].iter().map(cell));
        table.row(&format!("{}x{}", shape.len(), shape[0]), cells);
        for ((form, wanted), time) in FORMS.into_iter().zip(&times[1..]) {
            targets.extend(wanted.filter(|_| shape[0] == 1).map(|wanted| Target {
                case: format!("25 MiB all-reduce in {form}, {} hosts, 1 Gbit/s", shape.len()),
                peer: "our f32".into(),
                wanted: format!("at least {wanted} times as fast"),
                measured: format!("{:.2}", times[0] / time),
                is_met: times[0] / time >= wanted,
            }));
        }
    }
    let text = format!("A 25 MiB all-reduce at 1 Gbit/s, {}.\n\n{table}", table::rounds(rounds));
    Ok(Section { text, targets, chart: None })
}

pub fn long(lab: &Lab, rounds: usize) -> Result<Section> {
    const LEN: usize = 96 * MIB;
    let rounds = rounds.div_ceil(3);
    let mut table =
        Table::new("Delay each way", ["rankwise, ms", "Of the link's rate", "Gloo, ms"]);
    for one_way in [5, 50] {
        let mut network = Network::new(lab, 2, Family::V4)?;
        network.limit_rate(BITS_PER_SECOND)?;
        network.delay(lab, Duration::from_millis(one_way))?;
        let [ours, gloo] = race(lab, &network, &[1, 1], LEN, rounds)?;
        let share = LEN as f64 * 8.0 / (ours / 1e3) / BITS_PER_SECOND * 100.0;
        table.row(&format!("{one_way} ms"), [figure(ours), format!("{share:.0}%"), figure(gloo)]);
    }
    let text = format!(
        "A 96 MiB all-reduce between two hosts at 1 Gbit/s, {}.\n\n{table}",
        table::rounds(rounds)
    );
    Ok(Section { text, targets: Vec::new(), chart: None })
}
