//! Tensors of more than 2^32 bytes.

use rankwise_collectives::ReduceOp;

use crate::cluster::over_both;

const LEN: usize = (1 << 32) + 4_099;

/// Places on both sides of every 32-bit limit, with a different mark for each.
fn marks() -> impl Iterator<Item = (usize, u8)> {
    [0, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 32, LEN - 1].into_iter().zip(1..)
}

#[test]
#[ignore = "needs 9 GiB of memory"]
fn collectives_and_messages_reach_the_tail() {
    over_both(2, |group| {
        let mut data = vec![0u8; LEN];
        let check = |data: &[u8], factor: u8| {
            marks().for_each(|(index, mark)| assert_eq!(data[index], factor * mark, "at {index}"));
            let is_marked = |page: &&[u8]| **page != [0; 1024][..page.len()];
            assert_eq!(data.chunks(1024).filter(is_marked).count(), marks().count());
        };
        let mark = |data: &mut [u8], factor: u8| {
            marks().for_each(|(index, mark)| data[index] = factor * mark);
        };

        mark(&mut data, group.rank() as u8 + 1);
        group.all_reduce(&mut data, ReduceOp::Sum).unwrap();
        check(&data, 3);

        mark(&mut data, group.rank() as u8 + 4);
        group.broadcast(&mut data, 1).unwrap();
        check(&data, 5);

        if group.rank() == 0 {
            mark(&mut data, 7);
            group.send(&data, 1, 0).unwrap();
        } else {
            assert_eq!(group.recv(&mut data, 0, 0).unwrap().len, LEN);
        }
        check(&data, 7);
    });
}
