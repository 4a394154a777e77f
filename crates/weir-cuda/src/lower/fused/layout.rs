//! How threads share a fused kernel's elements.
//!
//! What sets the order of a reduction (the threads that share a row, and the length of a part)
//! follows from the extent alone, and not from the device.

use crate::lower::{BLOCK, MAX_BLOCK};
use weir_ir::kernel::Extent;

/// The neighbouring elements that a thread of a reduction moves at once.
pub const LANES: usize = 4;
/// The vectors that a thread of a reduction loads before it uses any.
pub const VECTORS: usize = 4;
/// A block's shape where it covers a square of two dimensions.
pub const TILE: [usize; 2] = [8, 32];
/// Enough blocks to fill a large device.
const MANY_BLOCKS: usize = 1024;
/// The limit on a grid's y.
const MAX_PARTS: usize = 65535;

/// How each row of a reduction is shared out.
#[derive(Clone, Copy, Debug)]
pub struct Sharing {
    /// The threads that share a part, a power of two.
    pub threads: usize,
    /// The elements in a part.
    pub chunk: usize,
    /// With more than one, a second kernel combines them.
    pub parts: usize,
}

impl Sharing {
    pub fn of(extent: Extent) -> Sharing {
        let (threads, chunk) = if extent.inner == 1 { rows(extent) } else { columns(extent) };
        let chunk = chunk * extent.reduced.div_ceil(chunk).div_ceil(MAX_PARTS);
        Sharing { threads, chunk, parts: extent.reduced.div_ceil(chunk) }
    }
}

fn threads_for(length: usize, each: usize) -> usize {
    length.div_ceil(each).next_power_of_two()
}

fn rows(extent: Extent) -> (usize, usize) {
    if !extent.allows_stages() {
        let step = BLOCK * LANES * VECTORS;
        return (BLOCK, step * (extent.elements() / step / (2 * MANY_BLOCKS)).clamp(1, 32));
    }
    // A small kernel ends soonest with one vector to a thread. A large one wants full threads.
    let spread = if extent.elements() <= 1 << 19 { BLOCK } else { 8 };
    let held = threads_for(extent.reduced, LANES * VECTORS);
    // Where a row is too long for registers, two blocks side by side hide each other's waits.
    let fewest = if held <= MAX_BLOCK { held } else { MAX_BLOCK / 2 };
    (threads_for(extent.reduced, LANES).min(spread).max(fewest), extent.reduced)
}

fn columns(extent: Extent) -> (usize, usize) {
    let vectors = extent.outer * extent.inner.div_ceil(LANES);
    let across = threads_for(extent.inner, LANES).min(if vectors >= 1 << 13 { 32 } else { 8 });
    let each = if vectors >= 1 << 17 { 16 * VECTORS } else { VECTORS };
    let threads = threads_for(extent.reduced, each).min(BLOCK / across);
    // The upper bound keeps a thread's sum short, and so accurate.
    let wanted_parts = MANY_BLOCKS.div_ceil(vectors.div_ceil(BLOCK / threads));
    let run = extent.reduced.div_ceil(threads * wanted_parts).clamp(32, 256);
    (threads, threads * run.next_multiple_of(VECTORS))
}
