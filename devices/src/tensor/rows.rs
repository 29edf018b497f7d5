//! Strided copies within a GPU, as the driver's copies of rows.

use super::copy::{Axis, for_each_index};
use crate::Result;
use crate::stream::{GpuStream, Rows};

/// What every GPU takes as the distance between rows.
const MAX_PITCH: usize = i32::MAX as usize;

/// Copies elements of `size` bytes as rows, which needs no kernel. False if the driver refused.
///
/// # Safety
/// In the stream's order, the elements that `axes` name may be written and read.
pub(super) unsafe fn copy_strided(
    gpu: &dyn GpuStream,
    target: *mut u8,
    source: *const u8,
    size: usize,
    axes: &[Axis],
) -> Result<bool> {
    let mut axes = Vec::from_iter(axes.iter().copied().filter(|axis| axis.size > 1));
    // A pitch cannot be 0, so a repeated part is copied once, and then doubled within the target.
    if let Some(place) = axes.iter().position(|axis| axis.from == 0) {
        let repeats = axes.remove(place);
        // SAFETY: some of the caller's elements.
        let mut queued = unsafe { copy_strided(gpu, target, source, size, &axes)? };
        axes.iter_mut().for_each(|axis| axis.from = axis.to);
        axes.insert(place, Axis { from: repeats.to, ..repeats });
        let mut filled = 1;
        while queued && filled < repeats.size {
            axes[place].size = filled.min(repeats.size - filled);
            let rest = target.wrapping_add(filled * repeats.to * size);
            // SAFETY: from elements of the target that are filled, to others.
            queued = unsafe { copy_strided(gpu, rest, target, size, &axes)? };
            filled += axes[place].size;
        }
        return Ok(queued);
    }
    let mut run = 1;
    while let Some(place) = axes.iter().position(|axis| (axis.to, axis.from) == (run, run)) {
        run *= axes.remove(place).size;
    }
    let fits = |stride: usize| (run..=MAX_PITCH / size).contains(&stride);
    let suitable = (0..axes.len()).filter(|&at| fits(axes[at].to) && fits(axes[at].from));
    let rows =
        suitable.max_by_key(|&at| axes[at].size).map(|at| axes.remove(at)).map(|axis| Rows {
            count: axis.size,
            width: run * size,
            target_pitch: axis.to * size,
            source_pitch: axis.from * size,
        });
    let mut outcome = Ok(true);
    for_each_index(&axes, 0, 0, &mut |to, from| {
        let (target, source) = (target.wrapping_add(to * size), source.wrapping_add(from * size));
        if outcome == Ok(true) {
            // SAFETY: some of the caller's elements.
            outcome = unsafe {
                match rows {
                    Some(rows) => gpu.copy_rows(target, source, rows),
                    None => gpu.copy(target, source, run * size).map(|()| true),
                }
            };
        }
    });
    outcome
}
