//! FlashAttention's backward pass (see [`super::flash`]): a tile's attention weights are recomputed
//! for all keys, and used at once.
//!
//! The gradients of a KV head's keys and values sum over its tiles. Those are dealt into *splits*,
//! by one entry's lengths alone, and the splits are added in order. Each split is a task where the
//! batch has few KV heads. Otherwise a task takes all of a head's.
//!
//! A row's *delta* is the dot product of its output and that output's cotangent, which the
//! softmax's derivative subtracts.
//!
//! A weight of zero would not cancel a number that is not finite, so such numbers are left out of the
//! products. One in a query or a key has already spoiled the scores that it is part of.

use super::mask::Visible;
use super::softmax::Real;
use super::tile::{MAX_ROWS, QueryTile, Staging, lanes};
use super::{AttentionOp, KvHead, LANES, Scratch};
use crate::block::Block;
use crate::launch::{Launch, Needs, Prepared};
use crate::matmul::MR;
use crate::simd::vectorized;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};
use weir_ir::attention::{Attention, Backward};

/// An entry's KV heads are split until there are this many tasks, of at least so many rows.
const TASKS: usize = 16;
const MIN_SPLIT_ROWS: usize = 128;
/// The keys whose gradients are computed at a time.
const STEP: usize = 16 * MR;

pub struct FlashBackward<E> {
    op: AttentionOp<E>,
    splits: usize,
    /// The bytes of one split's [`sums`].
    sums_bytes: usize,
    needs: Needs,
}

/// A worker's memory. Pairs of blocks are as [`QueryTile::load`] fills them.
struct BackwardBuffers {
    queries: [Block; 2],
    cotangents: [Block; 2],
    results: [Block; 2],
    query_sums: Block,
    staging: Staging,
    /// For every key.
    weights: Block,
    /// The gradients of the scores of one step.
    score_grads: Block,
}

impl BackwardBuffers {
    fn new<E: Real>(op: &AttentionOp<E>, scratch: &mut Scratch<E>) -> BackwardBuffers {
        let (n, rows) = (op.kernel.lengths, op.tile_rows());
        let mut both_ways = |width| [scratch.take(rows, width), scratch.take(width, rows)];
        BackwardBuffers {
            queries: both_ways(n.head_dim),
            cotangents: both_ways(n.value_dim),
            results: both_ways(n.value_dim),
            query_sums: scratch.take(n.head_dim, rows),
            staging: Staging::new(op, scratch),
            weights: scratch.take(n.keys, rows),
            score_grads: scratch.take(STEP, rows),
        }
    }
}

/// A split's sums for the keys, and for the values.
fn sums<E: Real>(op: &AttentionOp<E>, scratch: &mut Scratch<E>) -> [Block; 2] {
    let n = op.kernel.lengths;
    [n.head_dim, n.value_dim].map(|width| scratch.take(n.keys, width))
}

fn steps(keys: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    keys.clone().step_by(STEP).map(|first| first..keys.end.min(first + STEP))
}

impl<E: Real> FlashBackward<E> {
    pub fn new(op: AttentionOp<E>) -> Self {
        let n = op.kernel.lengths;
        let splits = (TASKS / n.kv_heads).min(n.rows() / MIN_SPLIT_ROWS).max(1);
        let sums_bytes = Scratch::measure(|scratch| sums(&op, scratch));
        let (tasks, private, shared) = if splits > 1 && op.all_kv_heads() < TASKS {
            (op.all_kv_heads() * splits, 0, op.all_kv_heads() * splits * sums_bytes)
        } else {
            (op.all_kv_heads(), splits.min(2) * sums_bytes, 0)
        };
        let private = private + Scratch::measure(|scratch| BackwardBuffers::new(&op, scratch));
        let needs = Needs { workers: op.workers(tasks), private, shared };
        FlashBackward { op, splits, sums_bytes, needs }
    }

    fn backward(&self) -> &Backward {
        self.op.kernel.backward.as_ref().expect("chosen for such a kernel")
    }

    /// The sums with this number, among those from `start` on.
    fn sums(&self, start: *mut u8, index: usize) -> [Block; 2] {
        sums(&self.op, &mut Scratch(start.wrapping_add(index * self.sums_bytes).cast()))
    }

    /// Writes the gradients of a split's queries, and its sums.
    ///
    /// # Safety
    /// The launch's addresses are valid, and `buffers` and the sums are the task's own.
    unsafe fn split(
        &self,
        kv_head: KvHead<E>,
        split: usize,
        buffers: &BackwardBuffers,
        sums: [Block; 2],
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            sums[0].start.write_bytes(0, self.sums_bytes);
            let bad_keys = self.keys_not_finite(kv_head, &buffers.staging);
            for tile in (split..self.op.tiles()).step_by(self.splits) {
                let tile = QueryTile::new(kv_head, self.op.tile(tile));
                self.pull_back(&tile, buffers, sums, &bad_keys);
            }
        }
    }

    /// The positions of the keys that hold a number that is not finite, in order.
    ///
    /// # Safety
    /// As for [`FlashBackward::split`].
    unsafe fn keys_not_finite(&self, kv_head: KvHead<E>, staging: &Staging) -> Vec<usize> {
        let (Attention { k, lengths, .. }, mut found) = (&self.op.kernel, Vec::new());
        for keys in steps(&(0..lengths.keys)) {
            // SAFETY: the caller's promise.
            unsafe {
                let block = kv_head.fetch(k, &keys, lengths.head_dim, staging, |_| false);
                let rows = rows_not_finite::<E>(block, [keys.len(), lengths.head_dim]);
                found.extend(rows.into_iter().map(|row| keys.start + row));
            }
        }
        found
    }

    /// Writes the gradients of a tile's queries, and adds to those of the keys and values.
    ///
    /// # Safety
    /// As for [`FlashBackward::split`].
    unsafe fn pull_back(
        &self,
        tile: &QueryTile<E>,
        buffers: &BackwardBuffers,
        [key_sums, value_sums]: [Block; 2],
        bad_keys: &[usize],
    ) {
        let (op, Attention { q, k, v, out, lengths, .. }) = (&self.op, &self.op.kernel);
        let Backward { cotangent, gradients, .. } = self.backward();
        let BackwardBuffers {
            queries,
            cotangents,
            results,
            query_sums,
            ref staging,
            score_grads,
            ..
        } = *buffers;
        let (width, value_dim) = (lengths.head_dim, lengths.value_dim);
        let (span, rows, columns) = (Visible::span(&tile.visible), tile.rows.len(), tile.columns);
        let weights_from = |key: usize| buffers.weights.at(key - span.start, 0, E::SIZE);
        // SAFETY: the caller's promise.
        unsafe {
            tile.load(queries, q, width, op.scale());
            tile.load(cotangents, cotangent, value_dim, E::ONE);
            tile.load(results, out, value_dim, E::ONE);
            // Steps that the mask hides take no room among the weights.
            let (mut seen, mut end) = (Vec::new(), span.start);
            for keys in steps(&span) {
                if tile.score([weights_from(end), queries[1]], &keys, &tile.visible, staging) {
                    seen.push((weights_from(end), keys.clone()));
                    end += keys.len();
                }
            }
            let softmaxes = tile.exponentiate(buffers.weights, end - span.start);
            let (mut factors, mut sink_weights) = ([E::ZERO; MAX_ROWS], [E::ZERO; MAX_ROWS]);
            for (index, row) in tile.rows.clone().enumerate() {
                [factors[index], sink_weights[index]] =
                    tile.kv_head.normalizers(row, softmaxes.get(index));
            }
            let deltas = column_dots::<E>(cotangents[1], results[1], [value_dim, columns]);
            query_sums.element::<E>(0, 0).write_bytes(0, width * op.tile_rows());
            take_rows_not_finite::<E>(queries[0], [rows, width]);
            let bad_cotangents = take_rows_not_finite::<E>(cotangents[0], [rows, value_dim]);
            for (weights, keys) in seen {
                let [key_sums, value_sums] =
                    [key_sums, value_sums].map(|it| it.at(keys.start, 0, E::SIZE));
                let values = tile.kv_head.fetch(v, &keys, value_dim, staging, |_| false);
                let count = keys.len();
                op.multiply(
                    score_grads,
                    [values, cotangents[1]],
                    [count, value_dim, columns],
                    false,
                );
                through_softmax([weights, score_grads], [count, columns], &factors, &deltas);
                op.multiply(value_sums, [weights, cotangents[0]], [count, rows, value_dim], true);
                op.multiply(key_sums, [score_grads, queries[0]], [count, rows, width], true);
                for (row, cotangent) in &bad_cotangents {
                    add_where_weighted(value_sums, weights.at(0, *row, E::SIZE), count, cotangent);
                }
                let is_bad = |key| bad_keys.binary_search(&(keys.start + key)).is_ok();
                let keys = tile.kv_head.fetch(k, &keys, width, staging, is_bad).transposed();
                op.multiply(query_sums, [keys, score_grads], [width, count, columns], true);
            }
            tile.unload([queries[0], query_sums], &gradients[0], width);
            for (index, row) in tile.rows.clone().enumerate() {
                tile.kv_head.store(
                    &gradients[0],
                    row,
                    queries[0].element(index, 0),
                    width,
                    op.scale(),
                );
                if op.kernel.sinks.is_some() {
                    tile.kv_head.store(
                        &gradients[3],
                        row,
                        &mut sink_weights[index],
                        1,
                        E::ZERO - deltas[index],
                    );
                }
            }
        }
    }

    /// # Safety
    /// Both are made, and are the task's own.
    unsafe fn add(&self, [to, _]: [Block; 2], [from, _]: [Block; 2]) {
        // SAFETY: the caller's promise. The values' sums follow the keys'.
        unsafe { (self.op.wide.sum.absorb)(to.start, from.start, 1, self.sums_bytes / E::SIZE) };
    }

    /// # Safety
    /// The sums are whole, and the task's own.
    unsafe fn store(&self, kv_head: KvHead<E>, sums: [Block; 2]) {
        let n = self.op.kernel.lengths;
        for (index, width) in [n.head_dim, n.value_dim].into_iter().enumerate() {
            let to = kv_head.keys_from(&self.backward().gradients[1 + index], 0);
            // SAFETY: the caller's promise. Contiguous rows need no staging.
            unsafe { self.op.stored.store(to, sums[index], n.keys, width, std::ptr::null_mut()) };
        }
    }
}

/// # Safety
/// The block is valid for these sizes, and its rows are contiguous.
unsafe fn rows_not_finite<E: Real>(block: Block, [rows, width]: [usize; 2]) -> Vec<usize> {
    vectorized(
        #[inline(always)]
        move || {
            let mut found = Vec::new();
            for row in 0..rows {
                // SAFETY: the caller's promise.
                let numbers = unsafe { from_raw_parts(block.element::<E>(row, 0), width) };
                if numbers.iter().fold(false, |any, number| any | !number.finite()) {
                    found.push(row);
                }
            }
            found
        },
    )
}

/// Gives the rows that are not finite, and leaves zeros in their place.
///
/// # Safety
/// As for [`rows_not_finite`].
unsafe fn take_rows_not_finite<E: Real>(block: Block, sizes: [usize; 2]) -> Vec<(usize, Vec<E>)> {
    let take = |row| {
        // SAFETY: the caller's promise.
        let numbers = unsafe { from_raw_parts_mut(block.element::<E>(row, 0), sizes[1]) };
        let taken = numbers.to_vec();
        numbers.fill(E::ZERO);
        (row, taken)
    };
    // SAFETY: the caller's promise.
    unsafe { rows_not_finite::<E>(block, sizes) }.into_iter().map(take).collect()
}

/// Adds a cotangent times each key's weight to that key's sums, unless the weight is zero.
///
/// # Safety
/// Both blocks have a row for each key, and those of `sums` are contiguous and as wide as the cotangent.
unsafe fn add_where_weighted<E: Real>(sums: Block, weights: Block, keys: usize, cotangent: &[E]) {
    vectorized(
        #[inline(always)]
        move || {
            for key in 0..keys {
                // SAFETY: the caller's promise.
                let (weight, sums) = unsafe {
                    let sums = from_raw_parts_mut(sums.element::<E>(key, 0), cotangent.len());
                    (*weights.element::<E>(key, 0), sums)
                };
                if weight != E::ZERO {
                    sums.iter_mut().zip(cotangent).for_each(|(sum, x)| *sum = weight.fma(*x, *sum));
                }
            }
        },
    );
}

/// For each column, the dot product of two transposed operands.
///
/// # Safety
/// Both are valid for these sizes.
unsafe fn column_dots<E: Real>(a: Block, b: Block, [width, columns]: [usize; 2]) -> [E; MAX_ROWS] {
    vectorized(
        #[inline(always)]
        move || {
            let mut all = [E::ZERO; MAX_ROWS];
            for run in 0..columns / LANES {
                let mut dots = [E::ZERO; LANES];
                for row in 0..width {
                    // SAFETY: the caller's promise.
                    let (a, b) = unsafe { (*lanes::<E>(a, row, run), *lanes::<E>(b, row, run)) };
                    for lane in 0..LANES {
                        dots[lane] = dots[lane] + a[lane] * b[lane];
                    }
                }
                all.as_chunks_mut().0[run] = dots;
            }
            all
        },
    )
}

/// Normalizes weights by their rows' `factors`, and turns their gradients into those of the scores.
///
/// # Safety
/// Both blocks are valid for these sizes.
unsafe fn through_softmax<E: Real>(
    [weights, score_grads]: [Block; 2],
    [keys, columns]: [usize; 2],
    factors: &[E; MAX_ROWS],
    deltas: &[E; MAX_ROWS],
) {
    vectorized(
        #[inline(always)]
        move || {
            for run in 0..columns / LANES {
                let (factor, delta) =
                    (factors.as_chunks::<LANES>().0[run], deltas.as_chunks::<LANES>().0[run]);
                for key in 0..keys {
                    // SAFETY: the caller's promise.
                    unsafe {
                        let (to_weights, to_score_grads) =
                            (lanes::<E>(weights, key, run), lanes::<E>(score_grads, key, run));
                        let (mut weights, mut score_grads) = (*to_weights, *to_score_grads);
                        for lane in 0..LANES {
                            let is_seen = weights[lane] != E::ZERO;
                            let weight = weights[lane] * factor[lane];
                            let score_grad = (score_grads[lane] - delta[lane]) * weight;
                            weights[lane] = if is_seen { weight } else { E::ZERO };
                            score_grads[lane] = if is_seen { score_grad } else { E::ZERO };
                        }
                        (*to_weights, *to_score_grads) = (weights, score_grads);
                    }
                }
            }
        },
    );
}

impl<E: Real> Prepared for FlashBackward<E> {
    fn needs(&self) -> Needs {
        self.needs
    }

    unsafe fn run(&self, launch: &Launch) {
        let (op, splits, are_apart) = (&self.op, self.splits, self.needs.shared > 0);
        launch.share(op.all_kv_heads() * if are_apart { splits } else { 1 }, |scratch, tasks| {
            let mut scratch = Scratch(scratch.cast());
            let buffers = BackwardBuffers::new(op, &mut scratch);
            let [total, next] = [0, 1].map(|index| self.sums(scratch.0.cast(), index));
            for task in tasks {
                // SAFETY: the caller's promise; tasks have separate rows and sums.
                unsafe {
                    if are_apart {
                        let sums = self.sums(launch.shared(), task);
                        self.split(
                            op.kv_head(launch, task / splits),
                            task % splits,
                            &buffers,
                            sums,
                        );
                        continue;
                    }
                    let kv_head = op.kv_head(launch, task);
                    self.split(kv_head, 0, &buffers, total);
                    for split in 1..splits {
                        self.split(kv_head, split, &buffers, next);
                        self.add(total, next);
                    }
                    self.store(kv_head, total);
                }
            }
        });
        if are_apart {
            launch.share(op.all_kv_heads(), |_, tasks| {
                for kv_head in tasks {
                    let sums = |split| self.sums(launch.shared(), kv_head * splits + split);
                    // SAFETY: all splits are done, and each KV head's are its own.
                    unsafe {
                        (1..splits).for_each(|split| self.add(sums(0), sums(split)));
                        self.store(op.kv_head(launch, kv_head), sums(0));
                    }
                }
            });
        }
    }
}
