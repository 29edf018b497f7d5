//! Copies to and from memory that another core has just used.
#![allow(unsafe_code)]

use super::layout::LINE;

/// An output this long, with the input that it comes from, does not stay in a core's share of cache.
const STREAMED_BYTES: usize = 8 << 20;

/// Where the bytes of a copy should end up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// In the cache, for use soon.
    Cache,
    /// In memory, which saves reading the lines that are about to be overwritten.
    Memory,
}

impl Destination {
    /// The best for the pieces of an output of `len` bytes.
    #[inline]
    pub fn of_output(len: usize) -> Self {
        if len < STREAMED_BYTES { Self::Cache } else { Self::Memory }
    }

    /// Copies between slices of one length.
    ///
    /// For kilobytes the C library uses `rep movsb`, which is up to four times slower than plain
    /// vector moves when the lines are in a distant core's cache.
    #[inline]
    pub fn copy(self, from: &[u8], into: &mut [u8]) {
        if from.len() <= 1024 {
            return into.copy_from_slice(from);
        }
        // SAFETY: the fence follows at once.
        unsafe { self.copy_unfenced(from, into) };
        self.fence();
    }

    /// [`copy`](Self::copy) for one of many short copies, which share a [`fence`](Self::fence).
    ///
    /// # Safety
    /// Nothing may use the bytes of `into` before this thread has called that.
    #[inline]
    pub unsafe fn copy_unfenced(self, from: &[u8], into: &mut [u8]) {
        #[cfg(target_arch = "x86_64")]
        if from.len() >= LINE && is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has AVX2.
            return unsafe {
                match self {
                    Self::Cache => copy_avx2::<false>(from, into),
                    Self::Memory => copy_avx2::<true>(from, into),
                }
            };
        }
        into.copy_from_slice(from);
    }

    /// Completes this thread's unfenced copies.
    #[inline]
    pub fn fence(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Memory {
            // SAFETY: every x86-64 processor has SSE.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
    }

    /// Copies the start of `result`, or else of `slot`, out to `into`, and `from` in to the start of `slot`.
    ///
    /// It does both in one pass, as a core gets more from memory on several streams than on one.
    #[inline]
    pub fn relay(self, from: &[u8], slot: &mut [u8], result: Option<&[u8]>, into: &mut [u8]) {
        #[allow(unused_mut)]
        let [mut taken, mut given] = [0; 2];
        #[cfg(target_arch = "x86_64")]
        if from.len().min(into.len()) >= 2 * LINE && is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has AVX2, and the fence follows at once.
            [taken, given] = unsafe {
                match self {
                    Self::Cache => relay_avx2::<false>(from, slot, result, into),
                    Self::Memory => relay_avx2::<true>(from, slot, result, into),
                }
            };
            self.fence();
        }
        self.copy(&result.unwrap_or(slot)[taken..into.len()], &mut into[taken..]);
        copy(&from[given..], &mut slot[given..from.len()]);
    }

    /// Copies, and then spoils `from` to make its lines this core's own. The next writer then
    /// fetches them whole, which is twice as fast as revoking lines that two cores hold.
    #[inline]
    pub(super) fn take(self, from: &mut [u8], into: &mut [u8]) {
        self.copy(from, into);
        from.iter_mut().step_by(LINE).for_each(|byte| *byte = 0);
    }
}

/// [`Destination::copy`] to the cache.
#[inline]
pub fn copy(from: &[u8], into: &mut [u8]) {
    Destination::Cache.copy(from, into);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn copy_avx2<const STREAM: bool>(from: &[u8], into: &mut [u8]) {
    assert_eq!(from.len(), into.len());
    // Stores that straddle two lines are slow, so the target is aligned first.
    let skew = into.as_ptr().addr().wrapping_neg() % LINE;
    let ((from_head, from), (into_head, into)) = (from.split_at(skew), into.split_at_mut(skew));
    if skew > 0 {
        into_head.copy_from_slice(from_head);
    }
    let ((from_lines, from_tail), (into_lines, into_tail)) =
        (from.as_chunks::<LINE>(), into.as_chunks_mut::<LINE>());
    for (from, into) in from_lines.iter().zip(into_lines) {
        // SAFETY: both are a line long, and the target is aligned.
        unsafe { copy_line::<STREAM>(from.as_ptr(), into.as_mut_ptr()) };
    }
    if !from_tail.is_empty() {
        into_tail.copy_from_slice(from_tail);
    }
}

/// Relays whole lines for as long as both copies last, and says how many bytes each has done.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn relay_avx2<const STREAM: bool>(
    from: &[u8],
    slot: &mut [u8],
    result: Option<&[u8]>,
    into: &mut [u8],
) -> [usize; 2] {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

    assert!(slot.len() >= from.len() && result.unwrap_or(slot).len() >= into.len());
    // The copy out runs this far ahead, which aligns its target.
    let skew = into.as_ptr().addr().wrapping_neg() % LINE;
    into[..skew].copy_from_slice(&result.unwrap_or(slot)[..skew]);
    let len = from.len().min(into.len() - skew) / LINE * LINE;
    let (from, slot, into) = (from.as_ptr(), slot.as_mut_ptr(), into.as_mut_ptr());
    let result = result.map_or(slot.cast_const(), <[u8]>::as_ptr);
    for start in (0..len).step_by(LINE) {
        // SAFETY: each line lies inside its slice, and the first target is aligned. Any address may
        // be prefetched.
        unsafe {
            // The processor's own prefetching stops at the end of each page.
            _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(start + 32 * LINE).cast());
            copy_line::<STREAM>(result.add(skew + start), into.add(skew + start));
            copy_line::<false>(from.add(start), slot.add(start));
        }
    }
    [skew + len, len]
}

/// # Safety
/// Both addresses are of a line's length. To be streamed to, `into` is aligned.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn copy_line<const STREAM: bool>(from: *const u8, into: *mut u8) {
    use std::arch::x86_64::{_mm256_loadu_si256, _mm256_storeu_si256, _mm256_stream_si256};

    // SAFETY: the caller's promise. The empty assembly keeps a loop from becoming `memcpy` again.
    unsafe {
        for half in [0, LINE / 2] {
            let (vector, target) = (_mm256_loadu_si256(from.add(half).cast()), into.add(half));
            if STREAM {
                _mm256_stream_si256(target.cast(), vector)
            } else {
                _mm256_storeu_si256(target.cast(), vector)
            }
        }
        std::arch::asm!("", options(nostack, preserves_flags));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_length_and_alignment_is_copied_and_nothing_more() {
        let source: Vec<u8> = (0..1300).map(|index| (index % 251) as u8 + 1).collect();
        for (start, len) in (0..65).flat_map(|start| (1020..1160).map(move |len| (start, len))) {
            let mut target = vec![0; 1300];
            let destination = super::Destination::of_output(start << 18);
            destination.copy(&source[3..3 + len], &mut target[start..start + len]);
            assert_eq!(target[start..start + len], source[3..3 + len]);
            assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), len);
        }
    }

    #[test]
    fn a_relay_takes_the_old_bytes_and_leaves_the_new() {
        let bytes = |seed: usize| Vec::from_iter((0..500).map(|at| ((at + seed) % 251) as u8 + 1));
        let (old, new, other) = (bytes(0), bytes(100), bytes(200));
        for (start, taken) in (0..65).flat_map(|at| [0, 127, 128, 200, 400].map(|len| (at, len))) {
            for (given, result) in
                [0, 128, 191, 400].into_iter().flat_map(|it| [(it, None), (it, Some(&other[..]))])
            {
                let (mut slot, mut target) = (old.clone(), vec![0; 500]);
                let destination = super::Destination::of_output(start << 18);
                destination.relay(
                    &new[..given],
                    &mut slot,
                    result,
                    &mut target[start..start + taken],
                );
                assert_eq!(target[start..start + taken], result.unwrap_or(&old)[..taken]);
                assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), taken);
                assert_eq!((&slot[..given], &slot[given..]), (&new[..given], &old[given..]));
            }
        }
    }
}
