//! The general product, cut into blocks that fit the caches.
//!
//! A task is a block of the result. Its worker packs a block of `b` for the second cache, and runs
//! strips of `a` across it. Depth is cut into steps by `k` alone.
//!
//! A large result takes a *round* of tasks for each step. Tasks can then be short, so that a worker
//! whose core is slow holds up no other.

use super::ahead::Ahead;
use super::engine::Engine;
use super::micro::{ROWS, Strip};
use super::pack::Panels;
use super::{Operands, Sizes};
use crate::block::Block;
use crate::launch::aligned;
use std::ops::Range;

/// A step this deep leaves room for wide blocks. One that is the only step may be deeper.
const GOOD_DEPTH: usize = 320;
const MAX_DEPTH: usize = 384;
const MAX_COLUMNS: usize = 1024;
/// With this many results for each worker, they lose little by meeting after every step.
const ROUND_RESULTS: usize = 1 << 14;

/// The rows of `a` that are packed together: whole strips, and whole cache lines if transposed.
const BAND: usize = 48;
const TALL: usize = 16 * BAND;

pub struct Blocked {
    depth: usize,
    /// The depth that all tasks cover before any goes on.
    pub round: usize,
    pub rows: usize,
    pub columns: usize,
    /// Whether `a` is too large to be found in the second cache, and its bands are worth asking for.
    far: bool,
    /// Where the worker's buffers start. The packed block of `b` comes first.
    band_at: usize,
    staging_at: usize,
    sums_at: usize,
    pub scratch_bytes: usize,
}

impl Blocked {
    /// `in_rounds` tells whether the caller can make more than one round.
    pub fn new(engine: &Engine, sizes: Sizes, workers: usize, in_rounds: bool) -> Blocked {
        let Sizes { batches, m, n, k } = sizes;
        let steps = if k <= MAX_DEPTH { 1 } else { k.div_ceil(GOOD_DEPTH) };
        // Eight quantized codes fill whole bytes.
        let depth = k.div_ceil(steps).next_multiple_of(8).min(k);
        let widest = (packed_bytes(engine) / (depth * engine.size)).min(MAX_COLUMNS);
        let mut across = n.div_ceil(widest / engine.panel_width * engine.panel_width);
        if batches == 1 && m < n && across > workers {
            // Then no block is packed by two workers.
            across = across.next_multiple_of(workers);
        }
        // In a round of one step a worker keeps its packed block, so short tasks cost nothing.
        // Otherwise each task packs anew, and must be tall to be worth it.
        let is_large = m >= BAND && batches * m * n >= workers * ROUND_RESULTS;
        // Many tall tasks even out by themselves, and keep their results in cache.
        let is_uneven = batches * across * m.div_ceil(TALL) < 16 * workers;
        let round =
            if in_rounds && is_large && is_uneven && engine.narrow.is_none() { depth } else { k };
        let tallest = match depth == round {
            true if batches * across * m < 8 * BAND * workers => BAND / 2,
            true => BAND,
            false => TALL,
        };
        let mut down = m.div_ceil(tallest);
        let tasks = |down, across| batches * down * across;
        while tasks(down, across) < 4 * workers && tasks(down, across) % workers != 0 {
            if m / down >= (n / across).max(2 * ROWS) {
                down += 1;
            } else if n / across >= 2 * engine.panel_width {
                across += 1;
            } else {
                break;
            }
        }
        let rows = m.div_ceil(down).next_multiple_of(ROWS);
        let columns = n.div_ceil(across).next_multiple_of(engine.panel_width);
        let bytes = |elements: usize| aligned(elements * engine.size);
        let band_bytes = bytes(BAND.min(rows) * band_pitch(depth));
        let band_at = aligned(engine.packed_bytes(depth, columns));
        let staging_at = band_at + band_bytes;
        let staging =
            band_bytes.max(bytes(depth * engine.panel_width)).max(bytes(2 * ROWS * columns));
        let sums_at = staging_at + staging;
        let scratch_bytes = sums_at + engine.narrow.map_or(0, |_| bytes(rows * columns));
        let far = batches * m * k * engine.size > 512 << 10 && m.min(BAND) * depth >= 2048;
        Blocked { depth, round, rows, columns, far, band_at, staging_at, sums_at, scratch_bytes }
    }

    /// Sums a block of at most `self.rows` by `self.columns` over one round's `steps`. `packed` is
    /// the part of `b` that `scratch` holds from this worker's last task.
    ///
    /// # Safety
    /// The operands are valid for the sizes, and `scratch` is the worker's own.
    pub unsafe fn run(
        &self,
        engine: &Engine,
        task: Operands,
        (sizes @ Sizes { n, .. }, steps): (Sizes, Range<usize>),
        scratch: *mut u8,
        packed: &mut Option<(Block, [usize; 2])>,
    ) {
        let panels = |step: usize, depth: usize, staging| {
            let b = task.b.at(step, 0, engine.stored_size);
            let in_first_cache = depth * b.row_stride.unsigned_abs() * engine.size <= 16 << 10;
            engine.unpacked(b, n).filter(|_| in_first_cache).unwrap_or_else(|| {
                let panels = engine.packed(scratch, depth);
                if packed.replace((b, [depth, n])) != Some((b, [depth, n])) {
                    // SAFETY: the caller's promise.
                    unsafe { engine.pack(panels, b, depth, n, staging) };
                }
                panels
            })
        };
        // SAFETY: the caller's promise.
        unsafe { self.run_with(engine, task, (sizes, steps), scratch, panels) }
    }

    /// [`Blocked::run`], where `panels` gives `b` for a step and its depth. It may pack them at the
    /// start of `scratch`, and is given staging for one.
    ///
    /// # Safety
    /// As for [`Blocked::run`], with the panels in place of `b`.
    pub unsafe fn run_with(
        &self,
        engine: &Engine,
        task: Operands,
        (Sizes { m, n, k, .. }, steps): (Sizes, Range<usize>),
        scratch: *mut u8,
        mut panels: impl FnMut(usize, usize, *mut u8) -> Panels,
    ) {
        let staging = scratch.wrapping_add(self.staging_at);
        let own_sums = Block::rows(scratch.wrapping_add(self.sums_at), self.columns);
        let sums = if engine.narrow.is_some() { own_sums } else { task.out };
        // Read in place, a transposed strip takes a cache line for every step of depth.
        let conflicts = (task.a.column_stride * engine.size as isize) % 256 == 0;
        let packs_a = engine.widen.is_some() || task.a.column_stride != 1 && (n > 64 || conflicts);
        for step in steps.step_by(self.depth) {
            let depth = self.depth.min(k - step);
            let b = panels(step, depth, staging);
            for band in (0..m).step_by(BAND) {
                let height = BAND.min(m - band);
                let mut a = task.a.at(band, step, engine.stored_size);
                if packs_a {
                    let buffer = Block::rows(scratch.wrapping_add(self.band_at), band_pitch(depth));
                    // SAFETY: the caller's promise.
                    unsafe { engine.load(buffer, a, height, depth, staging) };
                    a = buffer;
                }
                let ahead = self.far.then(|| {
                    let wraps = band + height == m && self.round > depth;
                    let (row, step) = if wraps { (0, step + depth) } else { (band + height, step) };
                    let tiles = height.div_ceil(ROWS) * n.div_ceil(engine.panel_width);
                    let next = task.a.at(row, step, engine.stored_size);
                    Ahead::new(next, [height, depth], engine.stored_size, tiles)
                });
                for row in (0..height).step_by(ROWS) {
                    let rows = ROWS.min(height - row);
                    let out = sums.at(band + row, 0, engine.size);
                    let (a, accumulate) = (a.at(row, 0, engine.size), step > 0);
                    // SAFETY: the caller's promise.
                    unsafe {
                        (engine.multiply)(&Strip {
                            rows,
                            columns: n,
                            depth,
                            a,
                            b,
                            out,
                            accumulate,
                            ahead: ahead.as_ref(),
                        });
                        if step + depth == k {
                            task.at(band + row, 0, engine).finish(engine, out, rows, n, staging);
                        }
                    }
                }
            }
        }
    }
}

/// What a packed block may take of the second cache, which is 1 MiB or more where vectors are wide.
fn packed_bytes(engine: &Engine) -> usize {
    if engine.lanes * engine.size == 64 { 640 << 10 } else { 256 << 10 }
}

/// A little more than the depth, so that a band's rows fall in different cache sets.
fn band_pitch(depth: usize) -> usize {
    depth.next_multiple_of(16) + 16
}
