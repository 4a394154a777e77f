//! Dot products, where there are too few results to fill a vector's lanes. The runs of K are
//! independent, so several are summed side by side, and the threads share them.

use super::blas::Blas;
use super::{Operands, RUN, Sizes};
use crate::block::Block;
use crate::launch::{Launch, Needs};
use crate::number::with_type;
use crate::simd::{Fused, vectorized};
use std::array::from_fn;

/// Enough chains to hide their latency.
const CHAINS: usize = 8;
/// A run and a little more, so that the chains fall in different cache sets.
const PITCH: usize = RUN + 16;

pub(super) struct Dots {
    sizes: Sizes,
    sum_runs: unsafe fn(*const u8, usize, *mut u8),
    add_runs: unsafe fn(*mut u8, usize),
    pub needs: Needs,
}

impl Dots {
    pub fn new(blas: &Blas, sizes: Sizes, workers: usize) -> Option<Dots> {
        let runs = sizes.batches * sizes.m * sizes.n * sizes.k.div_ceil(RUN);
        let private = (2 * CHAINS + 2) * PITCH * blas.size;
        let needs = Needs { workers, private, shared: runs * blas.size };
        with_type!(inexact blas.dtype.accumulator(), |T| Dots {
            sizes,
            sum_runs: sum_runs::<T>,
            add_runs: add_runs::<T>,
            needs
        })
    }

    /// # Safety
    /// `operands` gives valid ones for each entry of the batch, and the launch meets the needs.
    pub unsafe fn run<'a>(
        &self,
        blas: &Blas,
        launch: &Launch,
        operands: impl Fn(usize) -> Operands<'a> + Sync,
    ) {
        let Sizes { batches, m, n, k } = self.sizes;
        let (results, runs) = (batches * m * n, k.div_ceil(RUN));
        let of = |result: usize| match m * n {
            1 => operands(result),
            _ => operands(result / (m * n)).at(result / n % m, result % n, blas),
        };
        let sums =
            |result: usize, run| launch.shared().wrapping_add((result * runs + run) * blas.size);
        // Chains that go together have one length: first the whole runs, and then the short ones.
        for (first, each, length) in [(0, k / RUN, RUN), (k / RUN, 1, k % RUN)] {
            let count = results * each * usize::from(length > 0);
            let work = |scratch: *mut u8, task: usize| {
                let line = |index: usize| Block::rows(scratch, PITCH).at(index, 0, blas.size);
                let items = task * CHAINS..count.min((task + 1) * CHAINS);
                let (staging, chains) = (line(2 * CHAINS).start, (0..).zip(items));
                // SAFETY: the caller's promise; each item has a sum of its own.
                unsafe {
                    for (chain, item) in chains.clone() {
                        let (Operands { a, b, .. }, run) = (of(item / each), first + item % each);
                        for (to, from) in [(chain, a), (CHAINS + chain, b.transposed())] {
                            let from = from.at(0, run * RUN, blas.stored_size);
                            blas.load(
                                line(to),
                                Block { row_stride: 0, ..from },
                                1,
                                length,
                                staging,
                            );
                        }
                    }
                    (self.sum_runs)(scratch, length, staging);
                    for (chain, item) in chains {
                        let to = sums(item / each, first + item % each);
                        to.copy_from_nonoverlapping(staging.add(chain * blas.size), blas.size);
                    }
                }
            };
            if count > 0 {
                launch.share_runs(count.div_ceil(CHAINS), |scratch, tasks| {
                    tasks.flatten().for_each(|task| work(scratch, task));
                });
            }
        }
        launch.share_runs(results, |scratch, tasks| {
            for result in tasks.flatten() {
                // SAFETY: all runs are summed, and each task has results of its own.
                unsafe {
                    let (part, total) = (of(result), sums(result, 0));
                    if part.resumes {
                        (blas.sum.absorb)(total, part.out.start, 1, 1);
                    }
                    (self.add_runs)(total, runs);
                    part.finish(blas, Block::rows(total, 1), 1, 1, scratch);
                }
            }
        });
    }
}

/// Sums the chains, whose left operands are the first lines and whose right ones follow.
unsafe fn sum_runs<T: Fused>(lines: *const u8, length: usize, to: *mut u8) {
    let lines = lines.cast::<T>();
    vectorized(
        #[inline(always)]
        // SAFETY: the lines lie in the worker's scratch memory.
        move || unsafe {
            let mut sums = [T::ZERO; CHAINS];
            for step in 0..length {
                let at = |line: usize| *lines.add(line * PITCH + step);
                sums = from_fn(|chain| at(chain).fused(at(CHAINS + chain), sums[chain]));
            }
            to.cast::<[T; CHAINS]>().write(sums);
        },
    );
}

/// Adds the later sums to the first, in order.
unsafe fn add_runs<T: Fused>(sums: *mut u8, count: usize) {
    let sums = sums.cast::<T>();
    // SAFETY: the caller has `count` sums.
    unsafe { *sums = (1..count).fold(*sums, |total, run| total.plus(*sums.add(run))) };
}
