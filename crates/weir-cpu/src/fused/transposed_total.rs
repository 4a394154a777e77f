//! The sum of a whole transposed `f32` matrix, or its product, maximum or minimum, with the bits of
//! its row-major copy's.
//!
//! The interpreter would transpose every element first. But [`crate::reduce`]'s `f32` loop starts
//! by adding the elements 8 apart in each block of 32. Where rows are whole blocks, that step is
//! the same for all rows, so it can be taken on contiguous columns. Only a quarter as many numbers
//! are then left to transpose.

use super::grid::TILE;
use crate::block::{self, Block};
use crate::launch::{Launch, Needs, Prepared, aligned};
use crate::pool;
use crate::reduce::{Combine, Max, Min, Prod, Reducer, Sum, by_halves};
use crate::simd::vectorized;
use std::slice::{from_raw_parts, from_raw_parts_mut};
use weir_ir::kernel::{Arg, Fused, Op};
use weir_ir::{DType, ReduceOp};

const LANES: usize = 8;
const BLOCK: usize = 4 * LANES;
/// A task's rows are a multiple of this, so that it starts where a chunk of [`TILE`] does.
const ROW_UNIT: usize = TILE / BLOCK;
/// Taller tasks read longer runs of memory, and need more scratch memory.
const MAX_HEIGHT: usize = 512;
const MAX_PANEL_BYTES: usize = 2 << 20;
/// Between rows in scratch memory, to put them in different cache sets.
const PADDING: usize = 16;

pub struct TransposedTotal {
    from: Arg,
    to: Arg,
    rows: usize,
    columns: usize,
    column_stride: isize,
    /// The rows of a task.
    height: usize,
    op: ReduceOp,
    reducer: Reducer,
    needs: Needs,
}

impl TransposedTotal {
    /// `None` unless the kernel is such a reduction, and nothing else.
    pub fn new(kernel: &Fused) -> Option<TransposedTotal> {
        let (&[rows, columns], [load, sum], [store]) =
            (&kernel.dims[..], &kernel.values[..], &kernel.stores[..])
        else {
            return None;
        };
        let (Op::Load(from), &Op::Reduce(op, _)) = (&load.op, &sum.op) else {
            return None;
        };
        let tallest = MAX_HEIGHT.min(MAX_PANEL_BYTES / (4 * panel_pitch(columns)));
        let applies = (from.dtype, from.strides[0], store.value) == (DType::F32, 1, 1)
            && kernel.reduced == (0..2)
            && columns.is_multiple_of(BLOCK)
            && rows.min(tallest) >= 2 * ROW_UNIT;
        if !applies {
            return None;
        }
        let workers = pool::workers_for(rows * columns / 2);
        let tasks = rows.div_ceil(tallest / ROW_UNIT * ROW_UNIT).next_multiple_of(workers);
        let height = rows.div_ceil(tasks).next_multiple_of(ROW_UNIT);
        let private = 4 * (height * panel_pitch(columns) + LANES * (height + PADDING));
        let shared = aligned(4 * (rows * columns).div_ceil(TILE));
        Some(TransposedTotal {
            from: from.address,
            to: store.to.address,
            rows,
            columns,
            column_stride: from.strides[1],
            height,
            op,
            reducer: Reducer::new(op, DType::F32)?,
            needs: Needs { workers: workers.min(rows.div_ceil(height)), private, shared },
        })
    }

    /// Writes the [`LANES`] sums of each block of some rows to a row of `panel`.
    ///
    /// # Safety
    /// `from` has `height` rows, `panel` has room for them, and `staging` for [`LANES`] columns.
    #[inline(always)]
    unsafe fn sum_blocks<C: Combine<f32>>(
        &self,
        from: Block,
        height: usize,
        panel: Block,
        staging: Block,
    ) {
        for block in 0..self.columns / BLOCK {
            // SAFETY: the caller's promise.
            unsafe {
                for lane in 0..LANES {
                    let [a, b, c, d] = [0, 1, 2, 3].map(|vector| {
                        let column = block * BLOCK + vector * LANES + lane;
                        from_raw_parts(from.element::<f32>(0, column), height)
                    });
                    let sums = from_raw_parts_mut(staging.element::<f32>(lane, 0), height);
                    for row in 0..height {
                        sums[row] =
                            C::combine(C::combine(a[row], b[row]), C::combine(c[row], d[row]));
                    }
                }
                block::copy(4, panel.at(0, block * LANES, 4), staging.transposed(), height, LANES);
            }
        }
    }

    /// Adds up the blocks of each chunk of [`TILE`] elements, and writes its total to `totals`.
    ///
    /// # Safety
    /// `panel` is as [`Self::sum_blocks`] left it, and `totals` has room for its chunks.
    #[inline(always)]
    unsafe fn sum_chunks<C: Combine<f32>>(
        &self,
        panel: Block,
        height: usize,
        mut totals: *mut f32,
    ) {
        let (blocks, mut sums, mut count) = (self.columns / BLOCK, [C::IDENTITY; LANES], 0);
        for row in 0..height {
            for block in 0..blocks {
                // SAFETY: the caller's promise.
                let next: [f32; LANES] =
                    unsafe { *panel.element::<f32>(row, block * LANES).cast() };
                sums = std::array::from_fn(|lane| C::combine(sums[lane], next[lane]));
                count += 1;
                if count % (TILE / BLOCK) == 0 || count == height * blocks {
                    // SAFETY: the caller's promise.
                    unsafe { *totals = by_halves(sums, C::combine) };
                    (totals, sums) = (totals.wrapping_add(1), [C::IDENTITY; LANES]);
                }
            }
        }
    }
}

fn panel_pitch(columns: usize) -> usize {
    columns / BLOCK * LANES + PADDING
}

impl Prepared for TransposedTotal {
    fn needs(&self) -> Needs {
        self.needs
    }

    unsafe fn run(&self, launch: &Launch) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.op {
                ReduceOp::Sum => self.reduce::<Sum>(launch),
                ReduceOp::Prod => self.reduce::<Prod>(launch),
                ReduceOp::Max => self.reduce::<Max>(launch),
                ReduceOp::Min => self.reduce::<Min>(launch),
            }
        }
    }
}

impl TransposedTotal {
    /// # Safety
    /// As for [`Prepared::run`].
    unsafe fn reduce<C: Combine<f32>>(&self, launch: &Launch) {
        let TransposedTotal { rows, columns, height, .. } = *self;
        launch.share(rows.div_ceil(height), |scratch, tasks| {
            let matrix = Block::new(launch.address(self.from), 1, self.column_stride);
            let panel = Block::rows(scratch, panel_pitch(columns));
            let staging = Block::rows(panel.at(height, 0, 4).start, height + PADDING);
            for first in tasks.map(|task| task * height) {
                let height = height.min(rows - first);
                let totals = launch.shared().cast::<f32>().wrapping_add(first * columns / TILE);
                vectorized(
                    #[inline(always)]
                    // SAFETY: the caller's promise; tasks write separate totals.
                    move || unsafe {
                        self.sum_blocks::<C>(matrix.at(first, 0, 4), height, panel, staging);
                        self.sum_chunks::<C>(panel, height, totals);
                    },
                );
            }
        });
        // SAFETY: the caller's promise, and every chunk has its total.
        unsafe {
            self.reducer.fold(4, launch.shared(), (rows * columns).div_ceil(TILE), 1);
            launch.address(self.to).copy_from_nonoverlapping(launch.shared(), 4);
        }
    }
}
