//! GEMM with packing and cache blocking, after Goto and van de Geijn, "Anatomy of high-performance
//! matrix multiplication" (ACM TOMS, 2008), under the names that BLIS uses.
//!
//! A task is a block of the result. Its worker packs a KC x NC block of `b`, which stays in L2. It
//! then takes `a` an MC x KC block at a time, and runs the micro-kernel on each micro-panel of MR
//! rows. KC is a [`RUN`], since it sets the order of summation.
//!
//! For a large result all tasks finish one KC block, a *round*, before any starts the next. Tasks
//! can then be short, so that a worker whose core is slow holds up no other.

use super::blas::Blas;
use super::micro_kernel::{MR, MicroPanelGemm, NARROW_MR};
use super::pack::PackedB;
use super::{FEW_ROWS, Operands, RUN, Sizes};
use crate::block::Block;
use crate::fused::Epilogue;
use crate::launch::aligned;
use crate::prefetch::BlockPrefetcher;
use smallvec::SmallVec;
use std::ops::Range;

const MAX_NC: usize = 1024;
/// With this many results for each worker, a barrier after every round costs little.
const ROUND_RESULTS: usize = 1 << 14;

/// The rows in a block of `a`: whole micro-panels, and whole cache lines if `a` is transposed.
const MC: usize = 48;
const MAX_TASK_ROWS: usize = 16 * MC;

pub struct Gemm {
    kc: usize,
    /// The part of K that all tasks cover before any goes on: KC, or all of it.
    pub round: usize,
    /// The rows of a task, and its columns, which are NC.
    pub rows: usize,
    pub columns: usize,
    /// Whether `a` is too large for L2, so that its next block is worth prefetching.
    prefetches_a: bool,
    /// Whether `b` fits L2 and meets so few rows that packing it would cost more than it saves.
    spares_packing: bool,
    /// Whether sums are made in the worker's memory, since `out` has another dtype or no memory.
    has_own_sums: bool,
    /// The factors that change no addend. A complex 1 would make a NaN of an infinity.
    ones: Option<[u64; 2]>,
    /// The rows that are finished together: whole micro-panels, which divide MC.
    strip: usize,
    /// Where the worker's buffers start. The packed block of `b` comes first.
    packed_a_at: usize,
    staging_at: usize,
    sums_at: usize,
    pub scratch_bytes: usize,
}

impl Gemm {
    pub fn new(
        blas: &Blas,
        sizes: Sizes,
        workers: usize,
        b_is_row_major: bool,
        epilogue: Option<&Epilogue>,
    ) -> Gemm {
        let Sizes { batches, m, n, k } = sizes;
        let kc = k.min(RUN);
        let widest = (packed_bytes(blas) / (kc * blas.size)).min(MAX_NC);
        let mut across = n.div_ceil(widest / blas.nr * blas.nr);
        if batches == 1 && m < n && (across > workers || n >= workers * blas.nr) {
            // Then no block is packed by two workers.
            across = across.next_multiple_of(workers);
        }
        // In a round of one KC block a worker keeps its packed `b`, so short tasks cost nothing.
        // Otherwise each task packs it anew, and must be tall to be worth that.
        let is_large = m >= MC && batches * m * n >= workers * ROUND_RESULTS;
        // Many tall tasks even out by themselves, and keep their results in cache.
        let is_uneven = batches * across * m.div_ceil(MAX_TASK_ROWS) < 16 * workers;
        let has_own_sums =
            blas.narrow.is_some() || epilogue.is_some_and(|it| it.kept_product.is_none());
        let round = if is_large && is_uneven && !has_own_sums { kc } else { k };
        let tallest = match kc == round {
            true if batches * across * m < 8 * MC * workers => MC / 2,
            true => MC,
            false => MAX_TASK_ROWS,
        };
        let mut down = m.div_ceil(tallest);
        let tasks = |down, across| batches * down * across;
        while tasks(down, across) < 4 * workers && tasks(down, across) % workers != 0 {
            if m / down >= (n / across).max(2 * MR) {
                down += 1;
            } else if n / across >= 2 * blas.nr {
                across += 1;
            } else {
                break;
            }
        }
        let is_narrow = n <= blas.lanes && m >= MC;
        let rows = m.div_ceil(down).next_multiple_of(if is_narrow { MC / 2 } else { MR });
        // Whole micro-panels would make few of them uneven.
        let unit = if n / across < 4 * blas.nr { blas.nr / 2 } else { blas.nr };
        let columns = n.div_ceil(across).next_multiple_of(unit);
        // The kernels before and after share out rows. If this does too, those stay in one core's
        // cache, which is worth more than halving a small `b`.
        let keeps_rows = batches == 1
            && (8 * workers..=FEW_ROWS).contains(&m)
            && n <= MAX_NC
            && 2 * n * k * blas.size <= packed_bytes(blas)
            && b_is_row_major
            && blas.widen.is_none()
            && n.is_multiple_of(blas.lanes);
        let (rows, columns) = if keeps_rows { (m.div_ceil(workers), n) } else { (rows, columns) };
        let bytes = |elements: usize| aligned(elements * blas.size);
        let packed_a_bytes = bytes(MC.min(rows) * packed_a_pitch(kc));
        let packed_a_at = aligned(blas.packed_bytes(kc, columns));
        let staging_at = packed_a_at + packed_a_bytes;
        let panels = epilogue.map_or(1, |_| Epilogue::tile_rows(columns.min(n)).div_ceil(MR));
        let strip = if is_narrow { MC } else { MC.min(MR * panels.next_power_of_two()) };
        let staging = packed_a_bytes.max(bytes(kc * blas.nr)).max(bytes(2 * strip * columns));
        let sums_at = staging_at + staging;
        let sums = if kc == k { strip } else { rows } * columns * usize::from(has_own_sums);
        let scratch_bytes = sums_at + bytes(sums);
        let prefetches_a = batches * m * k * blas.size > 512 << 10 && m.min(MC) * kc >= 2048;
        Gemm {
            kc,
            round,
            rows,
            columns,
            prefetches_a,
            spares_packing: m <= FEW_ROWS && n * k * blas.size <= 1 << 20,
            has_own_sums,
            ones: blas.dtype.is_float().then(|| [blas.factor(1.0); 2]),
            strip,
            packed_a_at,
            staging_at,
            sums_at,
            scratch_bytes,
        }
    }

    /// Sums a block of at most `self.rows` by `self.columns` over one round's `k_range`. `packed` is
    /// the part of `b` that `scratch` holds from this worker's last task.
    ///
    /// # Safety
    /// The operands are valid for the sizes, and `scratch` is the worker's own.
    pub unsafe fn run(
        &self,
        blas: &Blas,
        mut task: Operands,
        (Sizes { m, n, k, .. }, k_range): (Sizes, Range<usize>),
        scratch: *mut u8,
        packed: &mut Option<(Block, [usize; 2])>,
    ) {
        let staging = scratch.wrapping_add(self.staging_at);
        // The micro-kernel can add to a single run what needs no factor and no widening.
        let is_plain = |&mut (c, factors): &mut (Block, _)| {
            self.kc == k
                && blas.narrow.is_none()
                && c.column_stride == 1
                && Some(factors) == self.ones
        };
        let plain_addend = task.addend.take_if(is_plain).map(|(c, _)| c);
        let mut panels = |k_start: usize, kc: usize| {
            let b = task.b.at(k_start, 0, blas.stored_size);
            let in_l1 = kc * b.row_stride.unsigned_abs() * blas.size <= 16 << 10;
            blas.unpacked(b, n).filter(|_| in_l1 || self.spares_packing).unwrap_or_else(|| {
                // A narrow micro-panel has no gaps, which would leave sets of L1 unused.
                let row_stride = n.next_multiple_of(blas.lanes).min(blas.nr) as isize;
                let panels = PackedB { row_stride, ..blas.packed(scratch, kc) };
                if packed.replace((b, [kc, n])) != Some((b, [kc, n])) {
                    // SAFETY: the caller's promise.
                    unsafe { blas.pack(panels, b, kc, n, staging) };
                }
                panels
            })
        };
        // The sums of a strip that starts at a row. Those of a single run are used up at once.
        let sums = |row: usize| {
            let own = Block::rows(scratch.wrapping_add(self.sums_at), n);
            match self.has_own_sums {
                true if self.kc == k => own,
                true => own.at(row, 0, blas.size),
                false => task.out.at(row, 0, blas.size),
            }
        };
        // Unpacked, a micro-panel of a transposed `a` takes a cache line for every element of K.
        let conflicts = (task.a.column_stride * blas.size as isize) % 256 == 0;
        let packs_a = blas.widen.is_some() || task.a.column_stride != 1 && (n > 64 || conflicts);
        for k_start in k_range.step_by(self.kc) {
            let kc = self.kc.min(k - k_start);
            let b = panels(k_start, kc);
            for ic in (0..m).step_by(MC) {
                let height = MC.min(m - ic);
                let mut a = task.a.at(ic, k_start, blas.stored_size);
                if packs_a {
                    let buffer =
                        Block::rows(scratch.wrapping_add(self.packed_a_at), packed_a_pitch(kc));
                    // SAFETY: the caller's promise.
                    unsafe { blas.load(buffer, a, height, kc, staging) };
                    a = buffer;
                }
                let (tiles, is_last) =
                    (height.div_ceil(MR) * n.div_ceil(blas.nr), k_start + kc == k);
                let mut prefetchers = SmallVec::new();
                if self.prefetches_a {
                    let wraps = ic + height == m && self.round > kc;
                    let (row, k_start) =
                        if wraps { (0, k_start + kc) } else { (ic + height, k_start) };
                    let next = task.a.at(row, k_start, blas.stored_size);
                    prefetchers.push(
                        BlockPrefetcher::new(next, [height, kc], blas.stored_size, tiles).gentle(),
                    );
                }
                if let Some(c) = plain_addend.filter(|c| c.row_stride != 0) {
                    let c = c.at(ic, 0, blas.size);
                    prefetchers.push(BlockPrefetcher::new(c, [height, n], blas.size, tiles));
                }
                if let Some(site) = task.site.filter(|_| is_last) {
                    site.at(ic, 0).add_prefetchers(&mut prefetchers, [height, n], tiles);
                }
                for first in (0..height).step_by(self.strip) {
                    let (rows, sums) = (self.strip.min(height - first), sums(ic + first));
                    // SAFETY: the caller's promise.
                    unsafe {
                        let mut row = 0;
                        while row < rows {
                            let mr = match rows - row {
                                NARROW_MR.. if n <= blas.lanes => NARROW_MR,
                                // One or two rows alone would wait for their loads of `b`.
                                left @ (7 | 8) => left / 2,
                                left => left.min(MR),
                            };
                            let out = sums.at(row, 0, blas.size);
                            let c = plain_addend.map(|c| c.at(ic + first + row, 0, blas.size));
                            (blas.multiply)(&MicroPanelGemm {
                                rows: mr,
                                columns: n,
                                kc,
                                a: a.at(first + row, 0, blas.size),
                                b,
                                out,
                                addend: (k_start > 0 || task.resumes).then_some(out).or(c),
                                prefetchers: &prefetchers,
                            });
                            row += mr;
                        }
                        if is_last {
                            task.at(ic + first, 0, blas).finish(blas, sums, rows, n, staging);
                        }
                    }
                }
            }
        }
    }
}

/// The bytes of L2 that the packed `b` may take. L2 has 1 MiB or more where vectors are wide.
fn packed_bytes(blas: &Blas) -> usize {
    if blas.lanes * blas.size == 64 { 640 << 10 } else { 256 << 10 }
}

/// A little more than KC, so that the rows of a packed `a` fall in different cache sets.
fn packed_a_pitch(kc: usize) -> usize {
    kc.next_multiple_of(16) + 16
}
