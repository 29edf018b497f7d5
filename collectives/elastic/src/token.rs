//! A token for a job that has none, with which only its own ranks can come back.
//!
//! Such a job's links may be in the clear. So rank 0 hands the token to each rank in a session of
//! the cipher, whose fresh keys keep it from whoever listens. With no secret to prove, that is no
//! defence against someone who stands between the ranks as they start.

use std::io::{self, Read, Write};

use rankwise_collectives::{ProcessGroup, ReduceOp};
use rankwise_transport::cipher::{Greeting, Initiator, Key, Proof, RECORD_OVERHEAD, Responder};
use rankwise_transport::random_bytes;

use crate::error::{Error, Result};

type Token = [u8; 16];
type Parcel = [u8; size_of::<Proof>() + size_of::<Token>() + RECORD_OVERHEAD];

/// All ranks call it, and get the same.
pub(crate) fn make(group: &ProcessGroup) -> Result<String> {
    let pool = |table: &mut [u8]| Ok(group.all_reduce(table, ReduceOp::Max)?);
    let token = agree(group.rank(), group.size(), pool).inspect_err(|error| group.abort(error))?;
    Ok(format!("{:032x}", u128::from_le_bytes(token)))
}

/// `pool` gives all ranks what any has put in a table of zeros. Each table has a row for each rank.
fn agree(rank: usize, size: usize, mut pool: impl FnMut(&mut [u8]) -> Result<()>) -> Result<Token> {
    let key = Key::new("", "elastic token");
    let mut greetings = vec![[0; size_of::<Greeting>()]; size];
    let mut replies = greetings.clone();
    let mut parcels = vec![[0; size_of::<Parcel>()]; size];
    if rank > 0 {
        pool(greetings.as_flattened_mut())?;
        let responder;
        (responder, replies[rank]) =
            Responder::reply(&key, b"", &greetings[rank]).map_err(damaged)?;
        pool(replies.as_flattened_mut())?;
        pool(parcels.as_flattened_mut())?;
        return open(responder, &parcels[rank]).map_err(damaged);
    }
    let (token, mut initiators) = (random_bytes()?, Vec::new());
    for row in &mut greetings[1..] {
        let (initiator, greeting) = Initiator::greet(&key, b"").map_err(io::Error::from)?;
        *row = greeting;
        initiators.push(initiator);
    }
    pool(greetings.as_flattened_mut())?;
    pool(replies.as_flattened_mut())?;
    for (initiator, rank) in initiators.into_iter().zip(1..) {
        let (mut session, proof) = initiator.finish(&replies[rank]).map_err(damaged)?;
        let mut parcel = &mut parcels[rank][..];
        parcel.write_all(&proof)?;
        session.seal(&token);
        session.flush(|record| parcel.write(record))?;
    }
    pool(parcels.as_flattened_mut())?;
    Ok(token)
}

fn open(responder: Responder, mut parcel: &[u8]) -> io::Result<Token> {
    let (mut proof, mut token) = (Proof::default(), Token::default());
    parcel.read_exact(&mut proof)?;
    let count = responder.finish(&proof)?.read(&mut token, |room| parcel.read(room))?;
    if count == token.len() { Ok(token) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

fn damaged<E>(_: E) -> Error {
    Error::Damaged("part in making the job's token")
}

#[cfg(test)]
mod tests {
    use rankwise_collectives::Options;
    use rankwise_collectives::store::MemoryStore;

    use super::*;

    #[test]
    fn all_ranks_get_one_token_that_none_has_sent_in_the_clear() {
        let store = &MemoryStore::new();
        let take_part = |rank| {
            let group = ProcessGroup::from_store(store, rank, 3, Options::default()).unwrap();
            let mut shown = Vec::<u8>::new();
            let token = agree(rank, 3, |table| {
                shown.extend(&*table);
                Ok(group.all_reduce(table, ReduceOp::Max)?)
            });
            (token.unwrap(), shown, make(&group).unwrap())
        };
        let ranks = std::thread::scope(|scope| {
            [0, 1, 2].map(|rank| scope.spawn(move || take_part(rank))).map(|it| it.join().unwrap())
        });
        for (token, shown, next) in &ranks {
            assert_eq!((token, next), (&ranks[0].0, &ranks[0].2));
            assert_ne!(*next, format!("{:032x}", u128::from_le_bytes(*token)));
            assert!(!shown.windows(token.len()).any(|bytes| bytes == token));
        }
    }
}
