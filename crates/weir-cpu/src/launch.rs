//! What every prepared kernel has in common: its needs, and what it is given to run.

use crate::pool::{self, Tasks};
use weir_ir::kernel::Arg;
use weir_ir::{DType, Error};

/// A kernel that is ready to run.
pub trait Prepared: Send + Sync {
    fn needs(&self) -> Needs;

    /// About how many bytes it keeps.
    fn footprint(&self) -> usize {
        size_of_val(self)
    }

    /// Prefetches the tables that it points to. A long program of tiny kernels finds none in cache.
    fn prefetch_tables(&self) {}

    /// # Safety
    /// The launch's addresses are valid for this kernel, and its workspace meets `needs`.
    unsafe fn run(&self, launch: &Launch);
}

/// The workers and the scratch memory that a kernel may use.
#[derive(Clone, Copy)]
pub struct Needs {
    pub workers: usize,
    /// Bytes for each worker.
    pub private: usize,
    /// Bytes that all of them see.
    pub shared: usize,
}

impl Needs {
    /// What meets both.
    pub fn or(self, other: Needs) -> Needs {
        Needs {
            workers: self.workers.max(other.workers),
            private: self.private.max(other.private),
            shared: self.shared.max(other.shared),
        }
    }

    fn spacing(self, common: usize) -> usize {
        aligned(self.private).max(common)
    }

    fn shared_offset(self, common: usize) -> usize {
        match self.private {
            0 => 0,
            private => (self.workers - 1) * self.spacing(common) + aligned(private),
        }
    }

    /// `common` is the program's [`common_spacing`].
    pub fn workspace_bytes(self, common: usize) -> usize {
        self.shared_offset(common) + self.shared
    }
}

/// The bytes from one worker's scratch memory to the next, for all of a program's kernels but those
/// that need very many. Spaced alike, that memory stays in one core's cache from kernel to kernel.
pub fn common_spacing(kernels: impl Iterator<Item = Needs>) -> usize {
    const PAGE: usize = 4096;
    const MOST: usize = 512 << 10;
    // Hardware prefetchers run on to the end of a page, so workers are whole pages apart.
    kernels.map(|needs| needs.private.min(MOST)).max().unwrap_or(0).next_multiple_of(PAGE)
}

/// Rounds a size up to whole cache lines.
pub fn aligned(bytes: usize) -> usize {
    bytes.next_multiple_of(64)
}

/// One run of one kernel.
pub struct Launch<'a> {
    pub args: &'a [u64],
    pub workspace: u64,
    pub needs: Needs,
    pub common_spacing: usize,
}

impl Launch<'_> {
    pub fn address(&self, arg: Arg) -> *mut u8 {
        self.args[arg as usize] as *mut u8
    }

    pub fn shared(&self) -> *mut u8 {
        (self.workspace as usize + self.needs.shared_offset(self.common_spacing)) as *mut u8
    }

    /// Shares out the tasks `0..count`. Each worker is given its private scratch memory.
    pub fn share(&self, count: usize, work: impl Fn(*mut u8, Tasks) + Sync) {
        let spacing = self.needs.spacing(self.common_spacing);
        pool::share(self.needs.workers, count, &|worker, tasks| {
            work((self.workspace as usize + worker * spacing) as *mut u8, tasks);
        });
    }

    /// Shares out `0..count` in runs: enough to even out the workers, and no more.
    pub fn share_runs(&self, count: usize, work: impl Fn(*mut u8, Runs) + Sync) {
        let workers = self.needs.workers;
        let length = if workers == 1 { count } else { count.div_ceil(64 * workers) };
        self.share(count.div_ceil(length), |scratch, tasks| {
            work(scratch, Runs { tasks, length, count });
        });
    }
}

/// The runs of items that fall to one worker.
pub struct Runs<'a> {
    tasks: Tasks<'a>,
    length: usize,
    count: usize,
}

impl Iterator for Runs<'_> {
    type Item = std::ops::Range<usize>;

    fn next(&mut self) -> Option<Self::Item> {
        let start = self.tasks.next()? * self.length;
        Some(start..self.count.min(start + self.length))
    }
}

/// The error for an op that is not defined on a dtype.
pub fn undefined(op: impl std::fmt::Debug, dtype: DType) -> Error {
    Error::Unsupported(format!("the CPU has no {op:?} kernel for {dtype}"))
}
