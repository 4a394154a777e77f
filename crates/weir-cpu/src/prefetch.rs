//! Software prefetch. Packing would wait for memory while the FMA units idle, so the micro-kernels
//! take turns at prefetching a few cache lines of the next block. They do so in the order
//! of memory, which is up to twice as fast as the order of use.

use crate::block::Block;
use crate::simd::{prefetch, prefetch_far};
use std::cell::Cell;

const LINE: usize = 64;
/// More than this at once would make a GEMM's tile wait.
const GENTLE_BYTES: usize = 48 * LINE;

/// The cache lines of a block that are still to be prefetched, as evenly spaced runs.
pub struct BlockPrefetcher {
    run: Cell<*mut u8>,
    runs_left: Cell<usize>,
    run_stride: isize,
    run_bytes: usize,
    /// How far the run has been prefetched, and how far it should have been.
    done: Cell<usize>,
    due: Cell<usize>,
    bytes_a_turn: Cell<usize>,
    is_far: bool,
}

impl BlockPrefetcher {
    /// Spreads a block, which need not be valid, over the next `turns`.
    #[inline(always)]
    pub fn new(
        block: Block,
        [rows, columns]: [usize; 2],
        size: usize,
        turns: usize,
    ) -> BlockPrefetcher {
        let (runs, run_stride, length) = match block {
            _ if rows * columns == 0 => (0, 0, 0),
            Block { column_stride: 1, row_stride, .. } if row_stride == columns as isize => {
                (1, 0, rows * columns)
            }
            Block { column_stride: 1, .. } => (rows, block.row_stride, columns),
            Block { row_stride: 1, .. } => (columns, block.column_stride, rows),
            _ => (0, 0, 0),
        };
        let run_bytes = (length * size + block.start.addr() % LINE).max(LINE);
        BlockPrefetcher {
            run: Cell::new(block.start),
            runs_left: Cell::new(runs),
            run_stride: run_stride * size as isize,
            run_bytes,
            done: Cell::new(0),
            due: Cell::new(0),
            bytes_a_turn: Cell::new((runs * run_bytes).div_ceil(turns)),
            is_far: false,
        }
    }

    /// Prefetches only as far as L2, and leaves out what would make a turn long.
    #[inline(always)]
    pub fn gentle(self) -> BlockPrefetcher {
        self.bytes_a_turn.set(self.bytes_a_turn.get().min(GENTLE_BYTES));
        self.far(true)
    }

    /// Sets whether lines stop at L2. On AMD's processors memory is read faster if they do not,
    /// even where they cannot stay in L1.
    #[inline(always)]
    pub fn far(self, is_far: bool) -> BlockPrefetcher {
        BlockPrefetcher { is_far, ..self }
    }

    /// Takes one turn.
    #[inline(always)]
    pub fn step(&self) {
        let (mut done, mut due) = (self.done.get(), self.due.get() + self.bytes_a_turn.get());
        loop {
            let (run, end) = (self.run.get(), due.min(self.run_bytes));
            while done < end {
                let (first, second) = (run.wrapping_add(done), run.wrapping_add(done + LINE));
                if self.is_far {
                    prefetch_far(first);
                    prefetch_far(second);
                } else {
                    prefetch(first);
                    prefetch(second);
                }
                done += 2 * LINE;
            }
            if due < self.run_bytes {
                break;
            }
            (done, due) = (0, if self.next_run() { due - self.run_bytes } else { 0 });
        }
        self.done.set(done);
        self.due.set(due);
    }

    /// Takes some turns, and leaves their prefetching to the caller, who can spread it evenly. It
    /// returns where the first turn's bytes start, and how many each turn has.
    #[inline(always)]
    pub fn take(&self, turns: usize) -> (*const u8, usize) {
        let (done, bytes) = (self.done.get(), self.bytes_a_turn.get());
        let start = self.run.get().wrapping_add(done);
        self.done.set(done + turns * bytes);
        if self.done.get() >= self.run_bytes {
            self.done.set(0);
            self.next_run();
        }
        (start, bytes)
    }

    /// Tells whether there is one.
    #[inline(always)]
    fn next_run(&self) -> bool {
        let is_last = self.runs_left.replace(self.runs_left.get() - 1) == 1;
        match is_last {
            true => self.bytes_a_turn.set(0),
            false => self.run.set(self.run.get().wrapping_offset(self.run_stride)),
        }
        !is_last
    }
}
