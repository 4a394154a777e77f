//! FlashAttention: tiles of queries go over blocks of keys with an online softmax. See Dao et al.,
//! "FlashAttention: Fast and Memory-Efficient Exact Attention with IO-Awareness"
//! (arXiv:2205.14135).
//!
//! Each row has blocks of its own, which under a sliding window start a little apart. So a step
//! takes the keys that span one block of each row, and hides the others from it.

use super::mask::Visible;
use super::softmax::{Real, Softmax};
use super::tile::{MAX_ROWS, QueryTile, Softmaxes, Staging, lanes};
use super::{AttentionOp, KEY_BLOCK, KvHead, LANES, MAX_SPAN, Scratch};
use crate::block::Block;
use crate::launch::{Launch, Needs, Prepared};
use crate::simd::{keep_loop, vectorized};
use std::ops::Range;
use weir_ir::attention::Attention;

pub struct FlashAttention<E> {
    op: AttentionOp<E>,
    needs: Needs,
}

/// A worker's memory.
pub struct ForwardBuffers {
    plain: Block,
    queries: Block,
    staging: Staging,
    scores: Block,
    /// The transposed outputs of all steps so far, and those of the next.
    sums: [Block; 2],
}

impl ForwardBuffers {
    pub fn new<E: Real>(op: &AttentionOp<E>, scratch: &mut Scratch<E>) -> ForwardBuffers {
        let (n, rows) = (op.kernel.lengths, op.tile_rows());
        ForwardBuffers {
            plain: scratch.take(rows, n.head_dim.max(n.value_dim)),
            queries: scratch.take(n.head_dim, rows),
            staging: Staging::new(op, scratch),
            scores: scratch.take(MAX_SPAN, rows),
            sums: [(); 2].map(|()| scratch.take(n.value_dim, rows)),
        }
    }
}

/// Takes the next block from each row that is near enough to the earliest. The others wait.
fn next_blocks(left: &mut [Visible]) -> Option<[Visible; MAX_ROWS]> {
    let first = left.iter().filter(|row| !row.is_empty()).map(|row| row.start).min()?;
    let mut blocks = [Visible::default(); MAX_ROWS];
    for (block, row) in blocks.iter_mut().zip(left) {
        if !row.is_empty() && row.start + KEY_BLOCK <= first + MAX_SPAN {
            *block = row.block(0);
            row.start = block.end;
        }
    }
    Some(blocks)
}

/// Computes and stores the outputs of some rows.
///
/// # Safety
/// As for [`QueryTile::new`], and `buffers` is the worker's own.
pub unsafe fn attend<E: Real>(kv_head: KvHead<E>, rows: Range<usize>, buffers: &ForwardBuffers) {
    let (op, Attention { q, v, out, lengths, .. }) = (kv_head.op, &kv_head.op.kernel);
    let ForwardBuffers { plain, queries, ref staging, scores, sums } = *buffers;
    let (width, is_alone) = (lengths.value_dim, rows.len() == 1);
    // SAFETY: the caller's promise.
    unsafe {
        let tile = QueryTile::new(kv_head, rows.clone());
        tile.load([plain, queries], q, lengths.head_dim, op.scale());
        let (mut left, mut so_far) = (tile.visible, None);
        while let Some(blocks) = next_blocks(&mut left[..rows.len()]) {
            let keys = Visible::span(&blocks);
            if !tile.score([scores, queries], &keys, &blocks, staging) {
                continue;
            }
            let is_hidden = |key| is_alone && *scores.element::<E>(key, 0) == E::HIDDEN;
            let values = kv_head.fetch(v, &keys, width, staging, is_hidden);
            let (next, to) =
                (tile.exponentiate(scores, keys.len()), sums[usize::from(so_far.is_some())]);
            op.multiply(
                to,
                [values.transposed(), scores],
                [width, keys.len(), tile.columns],
                false,
            );
            match &mut so_far {
                Some(so_far) => merge(so_far, &next, sums, [width, tile.columns]),
                None => so_far = Some(next),
            }
        }
        let softmaxes = so_far.unwrap_or_else(|| {
            sums[0].element::<E>(0, 0).write_bytes(0, width * op.tile_rows());
            Softmaxes::EMPTY
        });
        tile.unload([plain, sums[0]], out, width);
        // A row that is alone can leave out every value that it does not see.
        let is_spoiled = |&row: &usize| {
            let index = row - rows.start;
            !kv_head.finish(row, plain.element(index, 0), softmaxes.get(index)) && !is_alone
        };
        for row in rows.clone().filter(is_spoiled).collect::<Vec<_>>() {
            attend(kv_head, row..row + 1, buffers);
        }
    }
}

/// One step of the online softmax: merges the second of `sums` into the first.
///
/// # Safety
/// Both are valid for `width` rows of `columns`.
unsafe fn merge<E: Real>(
    so_far: &mut Softmaxes<E>,
    next: &Softmaxes<E>,
    sums: [Block; 2],
    [width, columns]: [usize; 2],
) {
    vectorized(
        #[inline(always)]
        move || {
            let (mut old, mut new) = ([E::ZERO; MAX_ROWS], [E::ZERO; MAX_ROWS]);
            for row in 0..MAX_ROWS {
                let mut softmax = so_far.get(row);
                [old[row], new[row]] = softmax.merge(next.get(row));
                Softmax { top: so_far.tops[row], total: so_far.totals[row] } = softmax;
            }
            for run in 0..columns / LANES {
                let (old, new) = (old.as_chunks::<LANES>().0[run], new.as_chunks::<LANES>().0[run]);
                for index in 0..width {
                    // SAFETY: the caller's promise.
                    let (sums, next) = unsafe {
                        (&mut *lanes::<E>(sums[0], index, run), *lanes::<E>(sums[1], index, run))
                    };
                    for lane in 0..LANES {
                        sums[lane] = sums[lane].merged(next[lane], [old[lane], new[lane]]);
                    }
                    keep_loop();
                }
            }
        },
    );
}

impl<E: Real> FlashAttention<E> {
    pub fn new(op: AttentionOp<E>) -> Self {
        let private = Scratch::measure(|scratch| ForwardBuffers::new(&op, scratch));
        let workers = op.workers(op.all_kv_heads() * op.tiles());
        FlashAttention { needs: Needs { workers, private, shared: 0 }, op }
    }
}

impl<E: Real> Prepared for FlashAttention<E> {
    fn needs(&self) -> Needs {
        self.needs
    }

    unsafe fn run(&self, launch: &Launch) {
        let (op, tiles) = (&self.op, self.op.tiles());
        launch.share(op.all_kv_heads() * tiles, |scratch, tasks| {
            let buffers = ForwardBuffers::new(op, &mut Scratch(scratch.cast()));
            for task in tasks {
                let rows = op.tile(tiles - 1 - task % tiles);
                // SAFETY: the caller's promise; tiles write separate rows.
                unsafe { attend(op.kv_head(launch, task / tiles), rows, &buffers) };
            }
        });
    }
}
