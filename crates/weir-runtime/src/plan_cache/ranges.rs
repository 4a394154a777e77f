//! Splits a plan's kernels into the ranges that are submitted together.

use std::ops::Range;
use std::sync::Arc;
use weir_ir::backend::{Backend, Program};
use weir_ir::kernel::Kernel;

const MAX_RANGE_KERNELS: usize = 512;

/// Each with its work.
pub(crate) type Ranges = Arc<[(Range<usize>, u64)]>;

pub(crate) struct Splitter {
    /// For each kernel.
    work: Vec<u64>,
    /// The last split, and the bound that it was made for.
    last: (Ranges, u64),
}

impl Splitter {
    pub fn new(kernels: &[Kernel], backend: &dyn Backend) -> Splitter {
        let work = kernels.iter().map(|kernel| backend.work(kernel)).collect();
        Splitter { work, last: (Ranges::default(), 0) }
    }

    pub fn total_work(&self) -> u64 {
        self.work.iter().copied().fold(0, u64::saturating_add)
    }

    /// Ranges of at most `most_work`, or else of one kernel, for the plan's `program`.
    pub fn split(&mut self, most_work: u64, program: &mut dyn Program) -> Ranges {
        if self.last.1 != most_work {
            let mut ranges: Vec<(Range<usize>, u64)> = Vec::new();
            for (index, &work) in self.work.iter().enumerate() {
                match ranges.last_mut() {
                    Some((range, total))
                        if range.len() < MAX_RANGE_KERNELS
                            && total.saturating_add(work) <= most_work =>
                    {
                        range.end += 1;
                        *total += work;
                    }
                    _ => ranges.push((index..index + 1, work)),
                }
            }
            if *ranges != *self.last.0 {
                program.forget_ranges();
            }
            self.last = (ranges.into(), most_work);
        }
        self.last.0.clone()
    }
}
