//! Names for things that are built, derived from what they are built of.

use std::fmt;

use hmac_sha256::Hash;

/// A SHA-256 digest of everything that decides an artefact's bytes. It prints as 64 hex digits.
///
/// ```
/// use rankwise_jit::native::Key;
///
/// let key = Key::new("cubin").with("__global__ void f() {}").with("sm_90");
/// assert_ne!(Key::new("x").with("ab").with("c"), Key::new("x").with("a").with("bc"));
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key([u8; 32]);

impl Key {
    /// The start of a key for one kind of artefact.
    pub fn new(kind: &str) -> Key {
        Self([0; 32]).with(kind)
    }

    /// This key with one more part. The order and the boundaries of parts count.
    #[must_use]
    pub fn with(self, part: impl AsRef<[u8]>) -> Key {
        let mut hash = Hash::new();
        hash.update(self.0);
        hash.update(part);
        Self(hash.finalize())
    }

    /// Enough digits for a file's name within one folder.
    pub(super) fn short(&self) -> String {
        format!("{self:.32}")
    }
}

impl AsRef<[u8]> for Key {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.map(|byte| format!("{byte:02x}")).concat())
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({self})")
    }
}
