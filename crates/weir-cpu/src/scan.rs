//! Scans (prefix sums and their kin), each sequential along its row.
//!
//! Where regrouping does no harm, a long row is scanned in chunks of a fixed length, and each
//! result then takes in the total of the chunks before its own. Many threads can so share one row,
//! by reduce-then-scan, and give the bits of one.

use crate::launch::{Launch, Needs, Prepared, undefined};
use crate::math::double;
use crate::number::{Number, with_type};
use crate::pool;
use crate::reduce::{Combine, Sum, with_combine};
use crate::simd::vectorized;
use std::ops::Range;
use weir_ir::kernel::{Extent, Scan};
use weir_ir::{DType, ReduceOp, Result, ScanOp};

/// The most neighbouring rows that advance together, as a *strip*.
const MAX_WIDTH: usize = 2048;
/// Fewer neighbours go one by one, so that each total stays in a register.
const MIN_WIDTH: usize = 4;
const CHUNK: usize = 4096;

type Run = unsafe fn(&Scanning, &Launch);

pub struct Scanning {
    kernel: Scan,
    run: Run,
    chunk: usize,
    /// The rows of a strip.
    width: usize,
    /// If threads share rows, its shared memory has a total for each chunk.
    needs: Needs,
}

impl Scanning {
    pub fn new(kernel: Scan) -> Result<Scanning> {
        let Scan { op, dtype, extent, .. } = kernel;
        let plain = |op| with_combine!(op, inexact, dtype, |T, C| run::<T, T, C> as Run);
        let (run, regroups) = match (op, dtype) {
            (ScanOp::Sum, DType::F32) => (Some(run::<f32, f64, Sum> as Run), true),
            (ScanOp::Sum, _) => (plain(ReduceOp::Sum), !dtype.is_inexact()),
            (ScanOp::Prod, _) => (plain(ReduceOp::Prod), !dtype.is_inexact()),
            (ScanOp::Max, _) => (plain(ReduceOp::Max), true),
            (ScanOp::Min, _) => (plain(ReduceOp::Min), true),
            (ScanOp::LogAddExp, _) => {
                (with_type!(float dtype, |T| run::<T, f64, LogAddExp> as Run), false)
            }
        };
        let chunk = if regroups && extent.inner == 1 { CHUNK } else { extent.reduced };
        let workers = pool::workers_for(2 * extent.elements());
        let across = extent.inner.div_ceil(MAX_WIDTH).max(workers.div_ceil(extent.outer));
        let width = extent.inner.div_ceil(across).next_multiple_of(128);
        let strips = extent.outer * extent.inner.div_ceil(width);
        let chunks = strips * extent.reduced.div_ceil(chunk);
        // Sharing a row takes two passes over it.
        let needs = match workers.min(chunks) > 2 * strips {
            true => Needs { workers, private: 0, shared: chunks * size_of::<u64>() },
            false => Needs { workers: workers.min(strips), private: 0, shared: 0 },
        };
        Ok(Scanning { run: run.ok_or_else(|| undefined(op, dtype))?, chunk, width, needs, kernel })
    }

    /// The steps of one chunk of a row.
    fn chunk(&self, number: usize) -> Range<usize> {
        number * self.chunk..self.kernel.extent.reduced.min((number + 1) * self.chunk)
    }

    /// The index of a step's element, in the row that is first in its plane.
    #[inline(always)]
    fn place(&self, plane: usize, step: usize) -> usize {
        let Scan { extent: Extent { reduced, inner, .. }, reverse, .. } = self.kernel;
        (plane * reduced + if reverse { reduced - 1 - step } else { step }) * inner
    }
}

impl Prepared for Scanning {
    fn needs(&self) -> Needs {
        self.needs
    }

    unsafe fn run(&self, launch: &Launch) {
        // SAFETY: the caller's promise.
        unsafe { (self.run)(self, launch) }
    }
}

struct LogAddExp;

impl Combine<f64> for LogAddExp {
    const IDENTITY: f64 = f64::NEG_INFINITY;

    // Outside `vectorized`, each `mul_add` would be a library call.
    fn combine(total: f64, next: f64) -> f64 {
        vectorized(
            #[inline(always)]
            || double::log_add_exp(total, next),
        )
    }
}

/// The type that totals of `T` are kept in. In `f32`, a long sum would round small terms away.
trait Total<T>: Number + From<T> {
    fn narrow(self) -> T;
}

impl<T: Number> Total<T> for T {
    fn narrow(self) -> T {
        self
    }
}

impl Total<f32> for f64 {
    fn narrow(self) -> f32 {
        self as f32
    }
}

unsafe fn run<T: Number, A: Total<T>, C: Combine<A>>(scan: &Scanning, launch: &Launch) {
    let extent = scan.kernel.extent;
    let chunks = extent.reduced.div_ceil(scan.chunk);
    if scan.needs.shared == 0 {
        let count = extent.outer * extent.inner.div_ceil(scan.width);
        return launch.share_runs(count, |_, runs| {
            // SAFETY: the promise made to `Prepared::run`; workers write separate rows.
            unsafe {
                if extent.inner >= MIN_WIDTH {
                    return runs.for_each(|run| strips::<T, A, C>(scan, launch, run));
                } else if chunks == 1 {
                    return runs.for_each(|run| whole_rows::<T, A, C>(scan, launch, run));
                }
                for row in runs.flatten() {
                    (0..chunks).fold(C::IDENTITY, |before, chunk| {
                        scan_chunk::<T, A, C>(scan, launch, [row, chunk], before)
                    });
                }
            }
        });
    }
    let total = |task: usize| launch.shared().cast::<A>().wrapping_add(task);
    // SAFETY: as above. Each task has a total and a chunk of its own.
    unsafe {
        launch.share(extent.outer * chunks, |_, tasks| {
            let source = launch.address(scan.kernel.source).cast::<T>();
            for task in tasks {
                let terms = scan
                    .chunk(task % chunks)
                    .map(|step| *source.add(scan.place(task / chunks, step)));
                *total(task) = terms.map(A::from).fold(C::IDENTITY, C::combine);
            }
        });
        for first in (0..extent.outer).map(|row| row * chunks) {
            (first..first + chunks)
                .fold(C::IDENTITY, |before, task| C::combine(before, total(task).replace(before)));
        }
        launch.share(extent.outer * chunks, |_, tasks| {
            for task in tasks {
                scan_chunk::<T, A, C>(scan, launch, [task / chunks, task % chunks], *total(task));
            }
        });
    }
}

/// Scans a chunk of a contiguous row, given the total `before` it, and gives the total after it.
unsafe fn scan_chunk<T: Number, A: Total<T>, C: Combine<A>>(
    scan: &Scanning,
    launch: &Launch,
    [row, chunk]: [usize; 2],
    before: A,
) -> A {
    let Scan { source, out, reverse, inclusive, .. } = scan.kernel;
    let (source, out) = (launch.address(source).cast::<T>(), launch.address(out).cast::<T>());
    let whole = |own: A| if chunk == 0 { own } else { C::combine(before, own) };
    let (steps, stride) = (scan.chunk(chunk), if reverse { -1 } else { 1 });
    let steps = (scan.place(row, steps.start), steps.len(), stride);
    // SAFETY: the promise made to `run`.
    whole(unsafe { scan_steps::<T, A, C>([source, out], steps, inclusive, whole) })
}

/// Scans the rows of some planes, each from end to end.
unsafe fn whole_rows<T: Number, A: Total<T>, C: Combine<A>>(
    scan: &Scanning,
    launch: &Launch,
    planes: Range<usize>,
) {
    let Scan { extent: Extent { reduced, inner, .. }, source, out, reverse, inclusive, .. } =
        scan.kernel;
    let arrays = [source, out].map(|array| launch.address(array).cast::<T>());
    let (start, stride) = (scan.place(0, 0), inner as isize * if reverse { -1 } else { 1 });
    for row in 0..inner {
        for plane in planes.clone() {
            let steps = (start + plane * reduced * inner + row, reduced, stride);
            // SAFETY: the promise made to `run`.
            unsafe { scan_steps::<T, A, C>(arrays, steps, inclusive, |own| own) };
        }
    }
}

/// Writes what `whole` makes of each step's total, and gives the last total.
#[inline(always)]
unsafe fn scan_steps<T: Number, A: Total<T>, C: Combine<A>>(
    [source, out]: [*mut T; 2],
    (first, count, stride): (usize, usize, isize),
    inclusive: bool,
    whole: impl Fn(A) -> A,
) -> A {
    let mut total = C::IDENTITY;
    for at in (0..count as isize).map(|step| first as isize + step * stride) {
        // SAFETY: the promise made to `run`.
        unsafe {
            let next = C::combine(total, source.offset(at).read().into());
            out.offset(at).write(whole(if inclusive { next } else { total }).narrow());
            total = next;
        }
    }
    total
}

/// Scans rows that lie side by side, a strip at a time.
unsafe fn strips<T: Number, A: Total<T>, C: Combine<A>>(
    scan: &Scanning,
    launch: &Launch,
    run: Range<usize>,
) {
    let Scan { extent: Extent { reduced, inner, .. }, source, out, inclusive, .. } = scan.kernel;
    let (source, out) = (launch.address(source).cast::<T>(), launch.address(out).cast::<T>());
    let (width, across) = (scan.width, inner.div_ceil(scan.width));
    vectorized(
        #[inline(always)]
        move || {
            let mut totals = [C::IDENTITY; MAX_WIDTH];
            for strip in run {
                let (plane, column) = (strip / across, strip % across * width);
                let totals = &mut totals[..width.min(inner - column)];
                totals.fill(C::IDENTITY);
                for start in (0..reduced).map(|step| scan.place(plane, step) + column) {
                    for (at, total) in (start..).zip(&mut *totals) {
                        // SAFETY: the promise made to `run`.
                        unsafe {
                            let next = C::combine(*total, source.add(at).read().into());
                            out.add(at).write(if inclusive { next } else { *total }.narrow());
                            *total = next;
                        }
                    }
                }
            }
        },
    );
}
