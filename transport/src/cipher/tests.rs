use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use super::session::MESSAGES_PER_KEY;
use super::*;

fn key() -> Key {
    Key::new("sesame", "test")
}

fn pair() -> (Session, Session) {
    let (initiator, greeting) = Initiator::greet(&key(), b"").unwrap();
    let (responder, reply) = Responder::reply(&key(), b"", &greeting).unwrap();
    let (ours, proof) = initiator.finish(&reply).unwrap();
    (ours, responder.finish(&proof).unwrap())
}

fn sealed(session: &mut Session, bytes: &[u8]) -> Vec<u8> {
    let mut wire = Vec::new();
    session.seal(bytes);
    session.flush(|bytes| wire.write(bytes)).unwrap();
    wire
}

/// What can be read of `wire`, and the error that ends it, if any.
fn opened(session: &mut Session, mut wire: &[u8]) -> (Vec<u8>, Option<Error>) {
    let (mut heard, mut chunk) = (Vec::new(), [0; 100]);
    loop {
        match session.read(&mut chunk, |room| wire.read(room)) {
            Ok(0) => return (heard, None),
            Ok(count) => heard.extend(&chunk[..count]),
            Err(error) => return (heard, Some(Error::of(&error).unwrap())),
        }
    }
}

#[test]
fn a_stream_survives_any_cutting() {
    let ((mut ours, mut theirs), mut random) = (pair(), fastrand::Rng::with_seed(1));
    let mut sent = vec![0; 1 << 20];
    random.fill(&mut sent);
    let mut some_of = |len: usize| len.min(1 << random.u32(..18));
    let (mut rest, mut wire) = (&sent[..], Vec::new());
    while !rest.is_empty() || ours.unsent() > 0 {
        ours.seal(rest.split_off(..some_of(rest.len())).unwrap());
        ours.flush(|bytes| wire.write(&bytes[..some_of(bytes.len() + 1) - 1])).unwrap();
    }
    let (mut heard, mut filled, mut wire) = (vec![0; sent.len()], 0, &wire[..]);
    while filled < sent.len() {
        let into = &mut heard[filled..][..some_of(sent.len() - filled)];
        let source = |room: &mut [u8]| {
            let len = some_of(room.len() + 1) - 1;
            wire.read(&mut room[..len])
        };
        filled += theirs.read(into, source).unwrap();
    }
    assert!(heard == sent && wire.is_empty() && theirs.held() == 0);
}

#[test]
fn any_flipped_byte_is_an_error_at_once_and_for_good() {
    for index in 0..RECORD_OVERHEAD + 6 {
        let (mut ours, mut theirs) = pair();
        let [first, mut second] = [b"first.", b"second"].map(|bytes| sealed(&mut ours, bytes));
        assert!(!second.windows(6).any(|bytes| bytes == b"second"));
        let intact = second.clone();
        second[index] ^= 1 << (index % 8);
        let outcome = opened(&mut theirs, &[first, second].concat());
        assert_eq!(outcome, (b"first.".into(), Some(Error::Tampered)));
        assert_eq!(opened(&mut theirs, &intact), (Vec::new(), Some(Error::Tampered)));
        assert_eq!(opened(&mut ours, &sealed(&mut theirs, b"back")), (b"back".into(), None));
    }
}

#[test]
fn a_record_fits_only_its_place_direction_and_session() {
    let tampered = |heard: &[u8]| (heard.to_vec(), Some(Error::Tampered));
    let (mut ours, mut theirs) = pair();
    let record = sealed(&mut ours, b"once");
    assert_eq!(opened(&mut theirs, &record.repeat(2)), tampered(b"once"));
    assert_eq!(opened(&mut ours, &record), tampered(b""));
    assert_eq!(opened(&mut pair().1, &record), tampered(b""));

    let (mut ours, mut theirs) = pair();
    let [_dropped, second] = [b"1", b"2"].map(|bytes| sealed(&mut ours, bytes));
    assert_eq!(opened(&mut theirs, &second), tampered(b""));
}

#[test]
fn both_ends_change_their_key_at_the_same_message() {
    let (mut ours, mut theirs) = pair();
    // The proof has put the two directions one message apart.
    for _ in 0..2 {
        let records = MESSAGES_PER_KEY as usize / 2 + 1;
        (1..records).for_each(|_| ours.seal(&[7]));
        assert!(opened(&mut theirs, &sealed(&mut ours, &[7])) == (vec![7; records], None));
        std::mem::swap(&mut ours, &mut theirs);
    }
}

#[test]
fn a_handshake_needs_the_same_secret_purpose_and_context() {
    let (_, greeting) = Initiator::greet(&key(), b"context").unwrap();
    let refusal = |key: Key, context: &[u8]| Responder::reply(&key, context, &greeting).err();
    assert_eq!(refusal(key(), b"context"), None);
    assert_eq!(refusal(key(), b"another"), Some(Error::OtherKey));
    assert_eq!(refusal(Key::new("guess", "test"), b"context"), Some(Error::OtherKey));
    assert_eq!(refusal(Key::new("sesame", "else"), b"context"), Some(Error::OtherKey));
}

#[test]
fn a_recorded_handshake_gives_no_session() {
    let (initiator, greeting) = Initiator::greet(&key(), b"").unwrap();
    let (_, reply) = Responder::reply(&key(), b"", &greeting).unwrap();
    let (_, proof) = initiator.finish(&reply).unwrap();
    let (responder, _) = Responder::reply(&key(), b"", &greeting).unwrap();
    assert_eq!(responder.finish(&proof).err(), Some(Error::OtherKey));
    let (initiator, _) = Initiator::greet(&key(), b"").unwrap();
    assert_eq!(initiator.finish(&reply).err(), Some(Error::OtherKey));
}

fn streams(secret: &str) -> [io::Result<Stream<UnixStream>>; 2] {
    let (near, far) = UnixStream::pair().unwrap();
    let accepting = std::thread::spawn(|| Stream::accept(far, &key(), b""));
    [Stream::connect(near, &Key::new(secret, "test"), b""), accepting.join().unwrap()]
}

#[test]
fn a_blocking_stream_tells_its_end_from_a_cut_record() {
    for is_cut in [false, true] {
        let [mut near, mut far] = streams("sesame").map(Result::unwrap);
        let writing = std::thread::spawn(move || {
            near.write_all(&[5; 200_000]).unwrap();
            near.get_ref().write_all(&[0][..usize::from(is_cut)]).unwrap();
        });
        let mut heard = Vec::new();
        let ending = far.read_to_end(&mut heard).err().map(|error| error.kind());
        assert!(heard == [5; 200_000]);
        assert_eq!(ending, is_cut.then_some(ErrorKind::UnexpectedEof));
        writing.join().unwrap();
    }
}

#[test]
fn both_ends_of_a_blocking_stream_learn_that_their_keys_differ() {
    for error in streams("guess").map(Result::unwrap_err) {
        assert_eq!(Error::of(&error), Some(Error::OtherKey));
        assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    }
}
