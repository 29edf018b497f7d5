//! The steps and the codec's interface are enough for compression between hosts.

use std::sync::mpsc;
use std::thread;

use rankwise_devices::DType;

use super::codec::{Codec, VALUE_BYTES};
use super::elements::Elements;
use super::emitter::Emitter;
use super::memory::{Arithmetic, Memory};
use super::step::{Span, Step};
use super::team::{deliver, load};
use super::topology::{Nodes, Topology};
use super::tuning::{PIECE_BYTES, SCRATCH_BYTES, SPARE_SLOT, bank};
use crate::ReduceOp;
use crate::cut::{Cut, pieces};
use crate::reduce::{Pointers, Reducer};

const BLOCK: usize = 256;

/// Blocks of bytes, each after its scale.
#[derive(Debug)]
struct Int8;

impl Codec for Int8 {
    fn encoded_len(&self, values: usize) -> usize {
        values + values.div_ceil(BLOCK) * VALUE_BYTES
    }

    fn encode(&self, values: &[u8], encoded: &mut [u8]) {
        let blocks = encoded.chunks_mut(self.encoded_len(BLOCK));
        for (values, block) in values.as_chunks().0.chunks(BLOCK).zip(blocks) {
            let values = values.iter().map(|&it| f32::from_ne_bytes(it));
            let scale = values.clone().map(f32::abs).fold(0.0, f32::max) / 127.0;
            let bytes = values.map(|it| (it / scale).round() as i8 as u8);
            block.copy_from_slice(&Vec::from_iter(scale.to_ne_bytes().into_iter().chain(bytes)));
        }
    }

    fn decode(&self, encoded: &[u8], values: &mut [u8]) {
        let blocks = encoded.chunks(self.encoded_len(BLOCK));
        for (values, block) in values.as_chunks_mut().0.chunks_mut(BLOCK).zip(blocks) {
            let (scale, bytes) = block.split_first_chunk().unwrap();
            for (value, &byte) in values.iter_mut().zip(bytes) {
                *value = (f32::from(byte as i8) * f32::from_ne_bytes(*scale)).to_ne_bytes();
            }
        }
    }
}

/// Each host sums one share, and all hosts, that one included, decode the same bytes of it.
fn all_reduce(e: &mut Emitter, codec: &'static dyn Codec, len: usize) {
    let (me, hosts) = (e.node, e.nodes.count);
    let others = (0..hosts).filter(|&host| host != me);
    for segment in pieces(0..len, e.piece) {
        let (data, cut) = (Span::output(segment.clone()), Cut::new(segment, hosts, VALUE_BYTES));
        let share = |host| Span::output(cut.share(host));
        let encoded = |host| {
            Span::scratch(host * share(0).len, codec.encoded_len(share(host).len / VALUE_BYTES))
        };
        let arrival = Span::scratch(bank(1), encoded(me).len);
        let decoded = Span::scratch(SPARE_SLOT, share(me).len);
        load(e, |_, _| ([data], data));
        if e.leads() {
            for host in others.clone() {
                e.step(Step::Encode { codec, from: share(host), into: encoded(host) });
                e.send(host, encoded(host));
            }
            for host in others.clone() {
                e.receive(host, arrival);
                e.step(Step::Decode { codec, from: arrival, into: decoded });
                e.reduce(decoded, share(me));
            }
            e.finish(share(me), share(me));
            e.step(Step::Encode { codec, from: share(me), into: encoded(me) });
            others.clone().for_each(|host| e.send(host, encoded(me)));
            others.clone().for_each(|host| e.receive(host, encoded(host)));
            for host in 0..hosts {
                e.step(Step::Decode { codec, from: encoded(host), into: share(host) });
            }
        }
        deliver(e, |_| [data]);
    }
}

#[test]
fn an_all_reduce_in_int8_sends_a_quarter_and_gives_all_ranks_the_same_bits() {
    const HOSTS: [usize; 4] = [0, 1, 0, 2];
    const LEN: usize = 100_003;
    let input = |rank: usize, index: usize| ((index * (rank + 3)) % 201) as f32 / 100.0 - 1.0;
    let topology = &Topology::new(&HOSTS);
    let mut senders = HOSTS.map(|_| Vec::new());
    let receivers = HOSTS.map(|_| {
        senders.each_mut().map(|senders| {
            let (sender, receiver) = mpsc::channel::<Vec<u8>>();
            senders.push(sender);
            receiver
        })
    });
    let run = |rank, senders: Vec<mpsc::Sender<_>>, receivers: [mpsc::Receiver<Vec<u8>>; 4]| {
        let mut output = Vec::from_iter((0..LEN).flat_map(|at| input(rank, at).to_ne_bytes()));
        let scratch = &mut vec![0; SCRATCH_BYTES];
        let memory = &mut Memory { input: &[], output: &mut output, scratch };
        let reducer = Reducer::new(DType::F32, ReduceOp::Sum, HOSTS.len());
        let (mut pointers, mut network_bytes) = (Pointers::default(), 0);
        let mut arithmetic = Arithmetic::new(reducer.as_ref(), HOSTS.len(), &mut pointers);
        let sink = &mut |step| match step {
            Step::Send { to, from } => {
                network_bytes += if HOSTS[to] == HOSTS[rank] { 0 } else { from.len };
                senders[to].send(memory.read(from).to_vec()).unwrap();
            }
            Step::Receive { from, into } => {
                memory.write(into).copy_from_slice(&receivers[from].recv().unwrap());
            }
            local => arithmetic.compute(local, memory),
        };
        let (nodes, elements) =
            (Nodes::new(topology, true, None), Elements { size: 4, codec: None });
        all_reduce(&mut Emitter::new(nodes, rank, elements, PIECE_BYTES, sink), &Int8, 4 * LEN);
        (output, network_bytes)
    };
    let results = thread::scope(|scope| {
        let ends = senders.into_iter().zip(receivers).enumerate();
        let ranks = ends.map(|(rank, ends)| scope.spawn(move || run(rank, ends.0, ends.1)));
        Vec::from_iter(Vec::from_iter(ranks).into_iter().map(|rank| rank.join().unwrap()))
    });

    assert!(results.iter().all(|(output, _)| *output == results[0].0));
    for (index, &sum) in results[0].0.as_chunks().0.iter().enumerate() {
        let exact: f32 = (0..HOSTS.len()).map(|rank| input(rank, index)).sum();
        // Half a step of the hosts' sums, which reach 4 together, and half a step of the total.
        assert!((f32::from_ne_bytes(sum) - exact).abs() <= 8.0 / 254.0, "element {index}");
    }
    let (sent, uncompressed) = (results.iter().map(|it| it.1).sum::<usize>(), 2 * 2 * 4 * LEN);
    assert!(sent * 39 < uncompressed * 10, "{sent} bytes");
}
