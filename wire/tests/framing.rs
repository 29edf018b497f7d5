//! The framing, through streams that stall, stop short and lie.

use std::io::{self, IoSlice, Read, Write};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankwise_wire::{Decoder, Encoder, Error, Fields, Fill, Port, Rank, WireRead, WireWrite};

/// Moves at most `step` bytes a call, and fails every second call with `stall`.
struct Choppy<S> {
    inner: S,
    step: usize,
    stall: io::ErrorKind,
    calls: usize,
}

impl<S> Choppy<S> {
    fn new(inner: S, step: usize) -> Self {
        Self { inner, step, stall: io::ErrorKind::Interrupted, calls: 0 }
    }

    fn allow(&mut self, wanted: usize) -> io::Result<usize> {
        self.calls += 1;
        if self.calls % 2 == 1 { Err(self.stall.into()) } else { Ok(wanted.min(self.step)) }
    }
}

impl<S: Read> Read for Choppy<S> {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let count = self.allow(room.len())?;
        self.inner.read(&mut room[..count])
    }
}

impl<S: Write> Write for Choppy<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.allow(bytes.len())?;
        self.inner.write(&bytes[..count])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

type Message = (i64, String, Vec<u32>);

fn message() -> impl Strategy<Value = Message> {
    (any::<i64>(), any::<String>(), vec(any::<u32>(), 0..200))
}

fn encode((number, text, elements): &Message) -> Vec<u8> {
    Encoder::new().value(*number).str(text).vec(elements).into_bytes()
}

fn receive(stream: &mut impl Read) -> Result<Message, Error> {
    Ok((stream.recv_value()?, stream.recv_string(1000)?, stream.recv_vec(1000)?))
}

fn parse(fields: &mut Fields) -> Result<Message, Error> {
    Ok((fields.value()?, fields.str(1000)?.to_owned(), fields.vec(1000)?))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn messages_survive_short_and_interrupted_calls(sent in message(), step in 1..400usize) {
        let mut writer = Choppy::new(Vec::new(), step);
        writer.send_value(sent.0)?;
        writer.send_str(&sent.1)?;
        writer.send_vec(&sent.2)?;
        prop_assert_eq!(&writer.inner, &encode(&sent));
        prop_assert_eq!(receive(&mut Choppy::new(&writer.inner[..], step))?, sent);
    }

    #[test]
    fn the_decoder_takes_any_split(sent in vec(message(), 0..5), step in 1..400usize) {
        let bytes: Vec<u8> = sent.iter().flat_map(encode).collect();
        let mut stream = Choppy::new(&bytes[..], step);
        stream.stall = io::ErrorKind::WouldBlock;
        let (mut decoder, mut received) = (Decoder::new(), Vec::new());
        while decoder.fill_from(&mut stream)? != Fill::Closed {
            while let Some(message) = decoder.decode(parse)? {
                received.push(message);
            }
        }
        prop_assert_eq!(received, sent);
        prop_assert_eq!(decoder.buffered(), 0);
    }

    #[test]
    fn both_readers_agree_on_damaged_input(
        sent in message(),
        damage in vec(any::<(prop::sample::Index, u8)>(), 0..4),
        cut in 0..12usize,
    ) {
        let mut bytes = encode(&sent);
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
        }
        bytes.truncate(bytes.len() - cut);
        let mut decoder = Decoder::new();
        decoder.feed(&bytes);
        match (receive(&mut &bytes[..]), decoder.decode(parse)) {
            (Ok(blocking), Ok(Some(incremental))) => prop_assert_eq!(blocking, incremental),
            (Err(Error::Closed | Error::Truncated { .. }), Ok(None)) => {}
            (Err(one), Err(other)) => prop_assert_eq!(one.to_string(), other.to_string()),
            outcomes => prop_assert!(false, "{outcomes:?}"),
        }
    }
}

#[test]
fn the_layout_is_little_endian_with_element_counts() {
    let bytes = Encoder::new().value(0x0102u16).vec(&[0x0304u16, 5]).bytes(b"x").into_bytes();
    assert_eq!(bytes, [2, 1, 2, 0, 0, 0, 0, 0, 0, 0, 4, 3, 5, 0, b'x']);
}

#[test]
fn an_end_inside_a_value_differs_from_an_end_before_it() {
    assert!(matches!([].as_slice().recv_value::<u32>(), Err(Error::Closed)));
    let cut = [1].as_slice().recv_value::<u32>();
    assert!(matches!(cut, Err(Error::Truncated { expected: 4, received: 1 })));
    let only_count = 3u64.to_le_bytes().as_slice().recv_vec::<u16>(3);
    assert!(matches!(only_count, Err(Error::Truncated { expected: 6, received: 0 })));
}

#[test]
fn a_false_length_allocates_little_even_with_no_limit() {
    let over = 4u64.to_le_bytes().as_slice().recv_string(3);
    assert!(matches!(over, Err(Error::TooLong { length: 4, limit: 3 })));
    let overflowing = u64::MAX.to_le_bytes().as_slice().recv_vec::<u64>(usize::MAX);
    assert!(matches!(overflowing, Err(Error::TooLong { .. })));
    let petabyte = (1u64 << 50).to_le_bytes().as_slice().recv_vec::<u8>(usize::MAX);
    assert!(matches!(petabyte, Err(Error::Truncated { received: 0, .. })));
}

#[test]
fn a_long_vector_arrives_whole() {
    let sent: Vec<[u8; 3]> = (0..100_000u32).map(|n| [n as u8, (n >> 8) as u8, 1]).collect();
    let bytes = Encoder::new().vec(&sent).into_bytes();
    assert_eq!(bytes.as_slice().recv_vec::<[u8; 3]>(sent.len()).unwrap(), sent);
}

#[test]
fn header_and_payload_take_one_write() {
    struct Calls(Vec<usize>);
    impl Write for Calls {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.write_vectored(&[IoSlice::new(bytes)])
        }
        fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
            let total = parts.iter().map(|part| part.len()).sum();
            self.0.push(total);
            Ok(total)
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut calls = Calls(Vec::new());
    calls.send_more(b"head", &[0; 10]).unwrap();
    calls.send_more(b"head", &[0; 10_000]).unwrap();
    calls.send_vec(&[0u32; 1000]).unwrap();
    assert_eq!(calls.0, [14, 10_004, 4008]);
}

#[test]
fn a_full_writer_is_an_error() {
    let error = [0u8; 300].as_mut_slice().send_vec(&[1u8; 400]).unwrap_err();
    assert_eq!(io::Error::from(error).kind(), io::ErrorKind::WriteZero);
}

#[test]
fn ranks_and_ports_are_checked() {
    assert_eq!(Rank::new(3, 4).unwrap().index(), 3);
    assert_eq!(Rank::new(4, 4).unwrap_err().to_string(), "rank 4 is out of range for a group of 4");
    assert!(Rank::new(1 << 32, usize::MAX).is_err());
    assert_eq!(" 29500\r".parse::<Port>().unwrap().get(), 29500);
    assert!("65536".parse::<Port>().unwrap_err().to_string().contains("65536"));
    assert!(Port::try_from(-1i64).is_err());
}
