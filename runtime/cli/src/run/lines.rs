//! Cuts a stream of bytes into labelled lines.

/// A longer line is split, so that a rank can't fill the launcher's memory.
const MAX_LINE_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub struct Lines {
    label: String,
    unfinished: Vec<u8>,
}

impl Lines {
    pub fn new(label: String) -> Self {
        Self { label, unfinished: Vec::new() }
    }

    /// Appends to `out` every line that `bytes` completes.
    pub fn push(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        for &byte in bytes {
            if byte != b'\n' {
                // Progress bars end each state with a bare carriage return.
                if self.unfinished.last() == Some(&b'\r') {
                    self.emit(out);
                } else if self.unfinished.len() == MAX_LINE_BYTES {
                    self.finish(out);
                }
            }
            self.unfinished.push(byte);
            if byte == b'\n' {
                self.emit(out);
            }
        }
    }

    /// Ends the current line, if one has begun.
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        if !self.unfinished.is_empty() {
            self.unfinished.push(b'\n');
            self.emit(out);
        }
    }

    fn emit(&mut self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.label.as_bytes());
        out.append(&mut self.unfinished);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn labelled<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
        let (mut lines, mut out) = (Lines::new("> ".into()), Vec::new());
        pieces.into_iter().for_each(|piece| lines.push(piece, &mut out));
        lines.finish(&mut out);
        out
    }

    #[test]
    fn every_kind_of_line_ending_is_kept() {
        assert_eq!(labelled([&b"a\n\nb\r\n1%\r2%"[..]]), b"> a\n> \n> b\r\n> 1%\r> 2%\n");
    }

    #[test]
    fn only_a_line_over_the_limit_is_split() {
        let full = vec![b'x'; MAX_LINE_BYTES];
        assert_eq!(labelled([&full[..], b"\n"]), [b"> ", &full[..], b"\n"].concat());
        assert_eq!(labelled([&full[..], b"y"]), [b"> ", &full[..], b"\n> y\n"].concat());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn no_byte_is_lost_however_the_stream_is_cut(
            mut bytes in prop::collection::vec(prop::sample::select(&b"a\r\n\0\xff"[..]), 0..60),
            piece in 1..9usize,
        ) {
            bytes.push(b'\n');
            let mut out = labelled(bytes.chunks(piece));
            prop_assert_eq!(&out, &labelled([&bytes[..]]));
            out.retain(|byte| !b"> ".contains(byte));
            prop_assert_eq!(out, bytes);
        }
    }
}
