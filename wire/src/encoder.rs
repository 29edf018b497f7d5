//! Building a message in memory.

use bytemuck::Pod;

/// Builds a message in the framing of [`WireWrite`](crate::WireWrite), and cannot fail.
///
/// ```
/// let bytes = rankwise_wire::Encoder::new().value(3u8).str("k").into_bytes();
/// assert_eq!(bytes, [3, 1, 0, 0, 0, 0, 0, 0, 0, b'k']);
/// ```
#[derive(Clone, Debug, Default)]
pub struct Encoder {
    bytes: Vec<u8>,
}

impl Encoder {
    /// An empty message.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the bytes of one value.
    pub fn value<T: Pod>(&mut self, value: T) -> &mut Self {
        self.bytes(bytemuck::bytes_of(&value))
    }

    /// Adds bytes with no length before them.
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    /// Adds a `u64` count of bytes, then the text.
    pub fn str(&mut self, text: &str) -> &mut Self {
        self.vec(text.as_bytes())
    }

    /// Adds a `u64` count of elements, then the elements.
    pub fn vec<T: Pod>(&mut self, elements: &[T]) -> &mut Self {
        self.value(elements.len() as u64).bytes(bytemuck::cast_slice(elements))
    }

    /// The message so far.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Takes the message and leaves the encoder empty.
    #[allow(clippy::wrong_self_convention, reason = "it must end a chain of `&mut Self` calls")]
    pub fn into_bytes(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.bytes)
    }
}
