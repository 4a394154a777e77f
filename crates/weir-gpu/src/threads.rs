//! How many threads and blocks share each row of a reduction.
//!
//! That sets the order of its sum, so it follows from `reduced`, `inner` and the language's limits
//! alone: not from `outer`, which holds the batch, nor from the size of the device. A row that is split
//! over several blocks is reduced in two launches, with no atomics. Where a matmul runs as a reduction,
//! this is its split-K.

use crate::nest::Grid;
use weir_ir::kernel::Extent;

/// The widest vector of a reduction.
pub const LANES: usize = 4;
/// The most runs that a thread of a reduction loads before it uses any.
pub const UNROLL: usize = 4;
/// A block's shape where it covers a 2D tile.
pub const TILE: [usize; 2] = [8, 32];

/// The threads of a warp, and the elements of a row that they take in one step.
pub const WARP: usize = 32;
pub const WARP_CHUNK: usize = WARP * LANES * UNROLL;
/// The warps that share a row of [`is_summed_by_warps`].
pub const WARPS: usize = 16;

const BLOCK: usize = Grid::BLOCK;
/// Enough blocks to fill a large device.
const MANY_BLOCKS: usize = 1024;
/// The limit on a grid's y.
const MAX_SPLITS: usize = 65535;

/// What a back end lets the scheduler do.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The fewest threads that a block should have: [`Grid::BLOCK`], or a smaller power of two.
    pub min_block: usize,
    /// The most that it may have: [`Grid::BLOCK`], or a larger power of two.
    pub max_block: usize,
    /// Whether a vector may have any width, and be cut short by the end of its dimension. If not,
    /// it has 4 lanes where the last dimension is a multiple of 4, and else 1.
    pub masks_lanes: bool,
    /// Whether reductions are always unrolled in full, so that one code serves many lengths. If
    /// not, they are unrolled only to keep a row in registers, which makes the code shorter.
    pub always_unrolls: bool,
    /// Whether the larger of two float32 zeros is +0 whichever comes first.
    pub orders_zeros: bool,
    /// Whether [`WARP`] neighbouring threads can reduce with no barrier.
    pub has_warps: bool,
    /// A transposed operand of a reduction is copied first only if it has fewer bytes than this.
    pub max_copy_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct RowSplit {
    /// The threads of a block that share a row, a power of two.
    pub threads: usize,
    /// The elements of the row that one block takes.
    pub chunk: usize,
    /// How many blocks share the row. With more than one, a second launch combines their results.
    pub splits: usize,
}

impl RowSplit {
    pub fn of(extent: Extent, limits: Limits) -> RowSplit {
        let (threads, chunk) =
            if extent.inner == 1 { rows(extent, limits) } else { columns(extent) };
        let chunk = chunk * extent.reduced.div_ceil(chunk).div_ceil(MAX_SPLITS);
        RowSplit { threads, chunk, splits: extent.reduced.div_ceil(chunk) }
    }
}

fn threads_for(length: usize, each: usize) -> usize {
    length.div_ceil(each).next_power_of_two()
}

/// Whether a row is of a length that one block takes whole if there are many such rows, and that
/// many blocks share if there are few. Both sum in one order: a warp sums each [`WARP_CHUNK`], every
/// [`WARPS`]th of those sums is added in order, and a tree adds what that gives.
pub fn is_summed_by_warps(extent: Extent, limits: Limits) -> bool {
    let allows_stages = |outer| Extent { outer, ..extent }.allows_stages();
    limits.has_warps && allows_stages(usize::MAX) && !allows_stages(1)
}

/// Whether one block takes each row whole. Without warps, one block cannot sum in the order of
/// many, so a row is split among many rows if it would be alone.
pub fn takes_whole_rows(extent: Extent, limits: Limits) -> bool {
    Extent { outer: if limits.has_warps { extent.outer } else { 1 }, ..extent }.allows_stages()
}

fn rows(extent: Extent, limits: Limits) -> (usize, usize) {
    let length = extent.reduced;
    match (takes_whole_rows(extent, limits), is_summed_by_warps(extent, limits)) {
        (true, true) => (WARP * WARPS, length),
        (false, true) => (WARP, WARP_CHUNK),
        (false, false) => {
            let step = BLOCK * LANES * UNROLL;
            (BLOCK, step * (length / step / (2 * MANY_BLOCKS)).clamp(1, 32))
        }
        (true, false) => {
            // Each thread repeats the row's own arithmetic, so a row has few. Eight still read whole
            // sectors of memory.
            let fewest = threads_for(length, LANES).min(8);
            (threads_for(length, LANES * UNROLL).max(fewest).min(limits.max_block), length)
        }
    }
}

fn columns(extent: Extent) -> (usize, usize) {
    let vectors = extent.inner.div_ceil(LANES);
    let across = threads_for(extent.inner, LANES).min(if vectors >= 1 << 13 { 32 } else { 8 });
    // Many short columns, as in a sum over experts, are not worth a block's barriers.
    let short = if extent.reduced <= 128 && vectors >= BLOCK { 4 * UNROLL } else { UNROLL };
    let each = if vectors >= 1 << 17 { 16 * UNROLL } else { short };
    let threads = threads_for(extent.reduced, each).min(BLOCK / across);
    let wanted_splits = MANY_BLOCKS.div_ceil(vectors.div_ceil(BLOCK / threads));
    // A few more terms are not worth a second launch. The upper bound keeps a thread's serial sum
    // short, and so accurate.
    let fewest = if extent.reduced <= 128 * threads { 32 } else { 16 };
    let terms = extent.reduced.div_ceil(threads * wanted_splits).clamp(fewest, 256);
    (threads, threads * terms.next_multiple_of(UNROLL))
}
