//! A tile of queries, and its scores and weights for some keys.
//!
//! A tile's rows lie across the vectors' lanes, so scores are `k @ qᵀ` and outputs are `vᵀ @
//! weights`. Keys and values are then the left operands of the GEMM micro-kernel, which need no
//! packing, and no reduction crosses lanes.

use super::mask::{Visible, add_biases};
use super::softmax::{Real, Softmax};
use super::{AttentionOp, KvHead, LANES, MAX_SPAN, Scratch};
use crate::block::{self, Block};
use crate::matmul::MicroPanelGemm;
use crate::reduce::by_halves;
use crate::simd::{keep_loop, vectorized};
use std::ops::Range;
use std::ptr::null_mut;
use weir_ir::attention::{Attention, FAR};
use weir_ir::kernel::Access;

pub const MAX_ROWS: usize = 64;

/// The `run`th [`LANES`] elements of a row.
#[inline(always)]
pub fn lanes<E>(block: Block, row: usize, run: usize) -> *mut [E; LANES] {
    block.element::<E>(row, run * LANES).cast()
}

impl<E: Real> AttentionOp<E> {
    /// Short tiles compute less of what a causal mask or a sliding window hides.
    pub fn tile_rows(&self) -> usize {
        let Attention { lengths, scoring, .. } = self.kernel;
        let is_tall =
            lengths.rows() > 256 && (scoring.window_left == FAR || lengths.gqa_ratio() > 1);
        if is_tall { MAX_ROWS } else { lengths.rows().next_multiple_of(LANES).min(MAX_ROWS / 2) }
    }

    pub fn tiles(&self) -> usize {
        self.kernel.lengths.rows().div_ceil(self.tile_rows())
    }

    /// The rows of the tile with this number.
    pub fn tile(&self, number: usize) -> Range<usize> {
        number * self.tile_rows()..self.kernel.lengths.rows().min((number + 1) * self.tile_rows())
    }

    /// `out = a @ b`, or `out += a @ b`.
    ///
    /// # Safety
    /// As for a [`MicroPanelGemm`], with any number of rows. The rows of `b` are contiguous.
    pub unsafe fn multiply(&self, out: Block, [a, b]: [Block; 2], sizes: [usize; 3], adds: bool) {
        let ([rows, kc, columns], b) = (sizes, self.wide.in_rows(b));
        let call = MicroPanelGemm {
            rows,
            columns,
            kc,
            a,
            b,
            out,
            addend: adds.then_some(out),
            prefetchers: &[],
        };
        // SAFETY: the caller's promise.
        unsafe { self.wide.multiply_rows(call) };
    }
}

/// Buffers for some keys or values, and for their mask.
pub struct Staging {
    fetched: Block,
    /// Row by row, and transposed.
    biases: [Block; 2],
}

impl Staging {
    pub fn new<E: Real>(op: &AttentionOp<E>, scratch: &mut Scratch<E>) -> Staging {
        let (n, rows) = (op.kernel.lengths, op.tile_rows());
        let fetched = scratch.take(MAX_SPAN, n.head_dim.max(n.value_dim) + LANES);
        Staging { fetched, biases: [scratch.take(rows, MAX_SPAN), scratch.take(MAX_SPAN, rows)] }
    }
}

impl<E: Real> KvHead<'_, E> {
    /// Keys or values as `E`: in place, unless their rows would crowd a few sets of the cache. Those
    /// whose index `is_unused` become zeros, since a NaN would get past a weight of zero.
    ///
    /// # Safety
    /// The keys are in use, are at most [`MAX_SPAN`], and `staging` is the worker's own.
    pub unsafe fn fetch(
        &self,
        of: &Access,
        keys: &Range<usize>,
        width: usize,
        staging: &Staging,
        is_unused: impl Fn(usize) -> bool,
    ) -> Block {
        let (stored, from) = (&self.op.stored, self.keys_from(of, keys.start));
        let mut unused = (0..keys.len()).filter(|&index| is_unused(index)).peekable();
        if stored.widen.is_none() && from.row_stride % 256 != 0 && unused.peek().is_none() {
            return from;
        }
        // SAFETY: the caller's promise. Contiguous rows need no staging.
        unsafe {
            stored.load(staging.fetched, from, keys.len(), width, null_mut());
            unused.for_each(|index| staging.fetched.element::<E>(index, 0).write_bytes(0, width));
        }
        staging.fetched
    }
}

/// A [`Softmax`] for each of a tile's rows.
pub struct Softmaxes<E> {
    pub tops: [E; MAX_ROWS],
    pub totals: [E; MAX_ROWS],
}

impl<E: Real> Softmaxes<E> {
    pub const EMPTY: Self = Softmaxes { tops: [E::FLOOR; MAX_ROWS], totals: [E::ZERO; MAX_ROWS] };

    #[inline(always)]
    pub fn get(&self, row: usize) -> Softmax<E> {
        Softmax { top: self.tops[row], total: self.totals[row] }
    }
}

/// Some of a KV head's rows.
pub struct QueryTile<'a, E> {
    pub kv_head: KvHead<'a, E>,
    pub rows: Range<usize>,
    /// The rows, rounded up to a multiple of [`LANES`]. The extra ones are zeros.
    pub columns: usize,
    /// The keys of each row. Those past the last have none.
    pub visible: [Visible; MAX_ROWS],
}

impl<'a, E: Real> QueryTile<'a, E> {
    /// # Safety
    /// The rows exist and are at most a tile's, and the launch's addresses are valid.
    pub unsafe fn new(kv_head: KvHead<'a, E>, rows: Range<usize>) -> Self {
        let mut visible = [Visible::default(); MAX_ROWS];
        // SAFETY: the caller's promise.
        unsafe { kv_head.find_visible(rows.start, &mut visible[..rows.len()]) };
        QueryTile { kv_head, columns: rows.len().next_multiple_of(LANES), rows, visible }
    }

    /// Loads its rows of an operand into `plain`, and their transpose into `transposed`.
    ///
    /// # Safety
    /// Both have room for the tile.
    pub unsafe fn load(
        &self,
        [plain, transposed]: [Block; 2],
        of: &Access,
        width: usize,
        factor: E,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            self.kv_head.load(plain, of, &self.rows, width, factor);
            self.transpose([plain, transposed], width);
        }
    }

    /// # Safety
    /// As for [`QueryTile::load`].
    unsafe fn transpose(&self, [plain, transposed]: [Block; 2], width: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            for extra in self.rows.len()..self.columns {
                plain.element::<E>(extra, 0).write_bytes(0, width);
            }
            block::copy(E::SIZE, transposed, plain.transposed(), width, self.columns);
        }
    }

    /// Turns the columns of `transposed` into the rows of `plain`, on their way to `to`.
    ///
    /// # Safety
    /// As for [`QueryTile::load`].
    pub unsafe fn unload(&self, [plain, transposed]: [Block; 2], to: &Access, width: usize) {
        self.kv_head.prefetch(to, &self.rows, width);
        // SAFETY: the caller's promise.
        unsafe { block::copy(E::SIZE, plain, transposed.transposed(), self.columns, width) };
    }

    /// Writes `scores[key, row]` from the transposed queries, with all but a row's `own` keys
    /// hidden. If the mask hides them all, it reads no key and returns false instead.
    ///
    /// # Safety
    /// As for [`KvHead::fetch`], and `scores` has a row for each key.
    pub unsafe fn score(
        &self,
        [scores, queries]: [Block; 2],
        keys: &Range<usize>,
        own: &[Visible; MAX_ROWS],
        staging: &Staging,
    ) -> bool {
        let (op, width) = (self.kv_head.op, self.kv_head.op.kernel.lengths.head_dim);
        let (own, [biases, transposed]) = (&own[..self.rows.len()], staging.biases);
        let is_biased = own.iter().any(|row| row.is_biased);
        // SAFETY: the caller's promise.
        unsafe {
            if is_biased && !self.kv_head.find_biases(biases, self.rows.clone(), keys) {
                return false;
            }
            let k = self.kv_head.fetch(&op.kernel.k, keys, width, staging, |_| false);
            op.multiply(scores, [k, queries], [keys.len(), width, self.columns], false);
            if is_biased {
                self.transpose([biases, transposed], keys.len());
                add_biases::<E>(scores, transposed, keys.len() * op.tile_rows());
            }
            if own.iter().any(|row| row.start > keys.start || row.end < keys.end) {
                hide_others::<E>(scores, keys, own);
            }
        }
        true
    }

    /// Turns the scores of some keys into the weights of their own softmax.
    ///
    /// # Safety
    /// `scores` is valid for the keys and the tile's columns.
    pub unsafe fn exponentiate(&self, scores: Block, keys: usize) -> Softmaxes<E> {
        let (mut softmaxes, runs) = (Softmaxes::EMPTY, self.columns / LANES);
        let results = softmaxes.tops.as_chunks_mut().0.iter_mut();
        let results = results.zip(softmaxes.totals.as_chunks_mut().0);
        vectorized(
            #[inline(always)]
            move || {
                for (run, (top, total)) in results.take(runs).enumerate() {
                    // SAFETY: the caller's promise.
                    let row = |key| unsafe { &mut *lanes::<E>(scores, key, run) };
                    let (mut tops, mut totals) = ([E::FLOOR; LANES], [[E::ZERO; LANES]; LANES]);
                    for key in 0..keys {
                        let scores = *row(key);
                        for lane in 0..LANES {
                            tops[lane] = tops[lane].raised(scores[lane]);
                        }
                    }
                    for key in 0..keys {
                        let (scores, totals) = (row(key), &mut totals[key % LANES]);
                        for lane in 0..LANES {
                            scores[lane] = (scores[lane] - tops[lane]).decay();
                            totals[lane] = totals[lane] + scores[lane];
                        }
                    }
                    *top = tops;
                    *total = by_halves(
                        totals,
                        #[inline(always)]
                        |mut a, b| {
                            for lane in 0..LANES {
                                a[lane] = a[lane] + b[lane];
                            }
                            a
                        },
                    );
                }
            },
        );
        softmaxes
    }
}

/// Hides the scores of the keys that are not a row's `own`.
///
/// # Safety
/// `scores` is valid for the keys and for the rows' runs of lanes.
unsafe fn hide_others<E: Real>(scores: Block, keys: &Range<usize>, own: &[Visible]) {
    let place = |key: usize| (key.clamp(keys.start, keys.end) - keys.start) as i32;
    for (run, own) in own.chunks(LANES).enumerate() {
        let (mut starts, mut ends) = ([0; LANES], [keys.len() as i32; LANES]);
        for (lane, row) in own.iter().enumerate() {
            (starts[lane], ends[lane]) = (place(row.start), place(row.end));
        }
        let shared =
            starts.into_iter().fold(0, i32::max)..ends.into_iter().fold(i32::MAX, i32::min);
        vectorized(
            #[inline(always)]
            move || {
                for part in [0..shared.start, shared.end.max(shared.start)..keys.len() as i32] {
                    for key in part {
                        // SAFETY: the caller's promise.
                        let scores = unsafe { &mut *lanes::<E>(scores, key as usize, run) };
                        let mut kept = *scores;
                        for lane in 0..LANES {
                            let is_own = (starts[lane] <= key) & (key < ends[lane]);
                            kept[lane] = if is_own { kept[lane] } else { E::HIDDEN };
                        }
                        *scores = kept;
                        keep_loop();
                    }
                }
            },
        );
    }
}
