//! Moving bytes of any length between ranks.

use std::collections::VecDeque;

use rankwise_collectives::ProcessGroup;
use xxhash_rust::xxh3::xxh3_128;

use crate::error::{Error, Result, system};

const BLOCK: usize = 4 << 20;
/// How many blocks a newcomer awaits at once, so that its link never idles.
const WINDOW: usize = 8;
const BLOCK_TAG: u64 = 0;
const MESSAGE_TAG: u64 = 1;

fn resize(bytes: &mut Vec<u8>, len: u64) -> Result<()> {
    let len = usize::try_from(len).map_err(system)?;
    bytes.try_reserve_exact(len.saturating_sub(bytes.len())).map_err(system)?;
    bytes.resize(len, 0);
    Ok(())
}

/// Replaces `bytes` by the root's.
pub(crate) fn broadcast(group: &ProcessGroup, bytes: &mut Vec<u8>, root: usize) -> Result<()> {
    let mut len = [bytes.len() as u64];
    group.broadcast(&mut len, root)?;
    resize(bytes, len[0])?;
    Ok(group.broadcast(bytes, root)?)
}

pub(crate) fn send(group: &ProcessGroup, bytes: &[u8], to: usize) -> Result<()> {
    group.send(&[bytes.len() as u64], to, MESSAGE_TAG)?;
    Ok(group.send(bytes, to, MESSAGE_TAG)?)
}

pub(crate) fn receive(group: &ProcessGroup, from: usize) -> Result<Vec<u8>> {
    let (mut len, mut bytes) = ([0], Vec::new());
    group.recv(&mut len, from, MESSAGE_TAG)?;
    resize(&mut bytes, len[0])?;
    group.recv(&mut bytes, from, MESSAGE_TAG)?;
    Ok(bytes)
}

/// Makes the `bytes` of the ranks from `members` on equal to rank 0's, and says whether this rank's
/// have changed. The members take turns to send the blocks whose hashes differ.
pub(crate) fn synchronise(
    group: &ProcessGroup,
    bytes: &mut Vec<u8>,
    members: usize,
) -> Result<bool> {
    let mut len = [bytes.len() as u64];
    group.broadcast(&mut len, 0)?;
    let own = Vec::from_iter(bytes.chunks(BLOCK).flat_map(|it| xxh3_128(it).to_le_bytes()));
    let all = group.all_gather_bytes(&own)?;
    let hash = |rank: usize, block: usize| all[rank].as_chunks::<16>().0.get(block).copied();
    let lacks = |rank, block| hash(rank, block) != hash(0, block);
    let sender = |block| Some(block % members).filter(|&rank| !lacks(rank, block)).unwrap_or(0);
    let (rank, blocks) = (group.rank(), 0..len[0].div_ceil(BLOCK as u64) as usize);

    if rank < members {
        for (block, data) in blocks.zip(bytes.chunks(BLOCK)).filter(|it| sender(it.0) == rank) {
            for newcomer in (members..group.size()).filter(|&it| lacks(it, block)) {
                group.send(data, newcomer, BLOCK_TAG)?;
            }
        }
        return Ok(false);
    }
    resize(bytes, len[0])?;
    let (mut awaited, mut spare) = (VecDeque::new(), Vec::new());
    let mut wanted = blocks.zip(bytes.chunks_mut(BLOCK)).filter(|it| lacks(rank, it.0));
    loop {
        for (block, place) in wanted.by_ref().take(WINDOW - awaited.len()) {
            let room = spare.pop().unwrap_or_else(|| vec![0u8; BLOCK]);
            awaited.push_back((block, place, group.start_recv(room, sender(block), BLOCK_TAG)));
        }
        let Some((block, place, work)) = awaited.pop_front() else { return Ok(own != all[0]) };
        let (room, _) = work.wait()?;
        place.copy_from_slice(&room[..place.len()]);
        if Some(xxh3_128(place).to_le_bytes()) != hash(0, block) {
            return Err(Error::Damaged("state"));
        }
        spare.push(room);
    }
}
