//! Split-K, for a small result with long sums, as a weight's gradient has. Each run is a product of
//! its own, and their results are then added in order, so the bits are those of [`super::gemm`].
//!
//! A worker then reads only its own part of both operands, which its core is likely to have written.

use super::blas::Blas;
use super::gemm::Gemm;
use super::{Operands, RUN, Sizes};
use crate::block::Block;
use crate::launch::{Launch, Needs};

/// The most bytes of all runs' results.
const MAX_BYTES: usize = 4 << 20;

pub(super) struct SplitK {
    sizes: Sizes,
    /// For the runs, whose results are not rounded.
    blas: Blas,
    gemm: Gemm,
    pub needs: Needs,
}

impl SplitK {
    /// For one matrix. `None` unless there are several workers and runs, and the runs'
    /// results are much smaller than the operands.
    pub fn new(blas: &Blas, sizes: Sizes, workers: usize) -> Option<SplitK> {
        let (Sizes { m, n, k, .. }, blas) = (sizes, blas.unrounded());
        let runs = k.div_ceil(RUN);
        let shared = (runs * blas.size).saturating_mul(m * n);
        if workers == 1
            || k < 2 * RUN
            || shared > MAX_BYTES.min(runs * RUN * (m + n) * blas.size / 4)
        {
            return None;
        }
        let gemm = Gemm::new(&blas, Sizes { batches: runs, m, n, k: RUN }, workers, false, None);
        let private = gemm.scratch_bytes.max(2 * n * blas.size);
        Some(SplitK { sizes, blas, gemm, needs: Needs { workers, private, shared } })
    }

    /// # Safety
    /// `operands` gives valid ones with no epilogue, and the launch meets the needs.
    pub unsafe fn run<'a>(
        &self,
        blas: &Blas,
        launch: &Launch,
        operands: impl Fn() -> Operands<'a> + Sync,
    ) {
        let SplitK { sizes: Sizes { m, n, k, .. }, ref gemm, .. } = *self;
        let (runs, down, across) =
            (k.div_ceil(RUN), m.div_ceil(gemm.rows), n.div_ceil(gemm.columns));
        let sums = |run: usize| Block::rows(launch.shared(), n).at(run * m, 0, blas.size);
        launch.share_runs(runs * across * down, |scratch, tasks| {
            let (Operands { a, b, .. }, mut packed) = (operands(), None);
            for task in tasks.flatten() {
                let (row, column) = (task % down * gemm.rows, task / down % across * gemm.columns);
                let run = task / down / across;
                let (a, b) =
                    (a.at(0, run * RUN, blas.stored_size), b.at(run * RUN, 0, blas.stored_size));
                let whole =
                    Operands { a, b, out: sums(run), addend: None, resumes: false, site: None };
                let (m, n) = (gemm.rows.min(m - row), gemm.columns.min(n - column));
                let sizes = Sizes { batches: 1, m, n, k: RUN.min(k - run * RUN) };
                let part = whole.at(row, column, &self.blas);
                // SAFETY: the caller's promise; tasks write separate blocks.
                unsafe { gemm.run(&self.blas, part, (sizes, 0..sizes.k), scratch, &mut packed) };
            }
        });
        launch.share_runs(m, |scratch, tasks| {
            let whole = operands();
            for rows in tasks {
                let [total, out] = [sums(0), whole.out].map(|it| it.at(rows.start, 0, blas.size));
                // SAFETY: all runs are summed, and each task has rows of its own.
                unsafe {
                    let later = (1..runs).map(|run| sums(run).at(rows.start, 0, blas.size));
                    for next in whole.resumes.then_some(out).into_iter().chain(later) {
                        (blas.sum.absorb)(total.start, next.start, 1, rows.len() * n);
                    }
                    for row in rows {
                        whole.at(row, 0, blas).finish(
                            blas,
                            sums(0).at(row, 0, blas.size),
                            1,
                            n,
                            scratch,
                        );
                    }
                }
            }
        });
    }
}
