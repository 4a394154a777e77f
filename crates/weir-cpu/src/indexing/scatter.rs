//! Scatters. Each element of the target belongs to one worker, which applies its updates in the
//! order given.

use super::{CHUNK, IndexArrays, OUTSIDE, row_offset};
use crate::launch::{Launch, Needs, Prepared, undefined};
use crate::layout::Layout;
use crate::number::{Number, with_size};
use crate::pool;
use crate::reduce::{Combine, with_combine};
use crate::simd::{keep_loop, prefetch, vectorized};
use std::ops::Range;
use weir_ir::kernel::Scatter;
use weir_ir::{ReduceOp, Result, ScatterOp};

const LINE_BYTES: usize = 64;
/// Rows lie anywhere, so those of the update that comes this much later are prefetched.
const PREFETCH_DISTANCE: usize = 8;
const MAX_PREFETCHED_BYTES: usize = 512;
/// A shorter row is done before a vector loop or a prefetch would have begun.
const FEWEST_COLUMNS: usize = 8;

/// Some updates, and the columns of them that one worker applies.
struct Updates<'a> {
    /// The first of those columns, in the target and in the updates.
    target: *mut u8,
    source: *mut u8,
    columns: usize,
    /// The distance between the target's rows, and between the updates' columns.
    slice: isize,
    column_stride: isize,
    /// For each update, its place unless that is [`OUTSIDE`], and its [`row_offset`].
    places: &'a [isize],
    rows: &'a [isize],
}

type Apply = unsafe fn(&Updates);

struct Assign;

impl<T: Number> Combine<T> for Assign {
    const IDENTITY: T = T::ZERO;

    #[inline(always)]
    fn combine(_: T, next: T) -> T {
        next
    }
}

pub struct Scattering {
    kernel: Scatter,
    index_arrays: IndexArrays,
    /// The first place of each entry's batch.
    base: Layout,
    apply: Apply,
    /// How many parts a batch is shared out in.
    parts: usize,
    /// How many cache lines a slice is, if the parts are ranges of those. They then have equal work,
    /// however crowded some places are. Otherwise they are ranges of places.
    lines: Option<usize>,
    workers: usize,
}

impl Scattering {
    pub fn new(kernel: Scatter) -> Result<Scattering> {
        let Scatter { op, batch, count, places, slice, .. } = kernel;
        let dtype = kernel.updates.dtype;
        let combining = |op| with_combine!(op, inexact half, dtype, |T, C| apply::<T, C> as Apply);
        let apply = match op {
            ScatterOp::Assign => Some(with_size!(dtype.size(), |T| apply::<T, Assign> as Apply)),
            ScatterOp::Add => combining(ReduceOp::Sum),
            ScatterOp::Mul => combining(ReduceOp::Prod),
            ScatterOp::Max => combining(ReduceOp::Max),
            ScatterOp::Min => combining(ReduceOp::Min),
        };
        let workers = pool::workers_for(batch * count * (6 + slice / 3));
        // Every part reads all of its batch's indices, which pays only for long slices.
        let parts = workers.div_ceil(batch).min(slice / 16).clamp(1, places.max(1));
        let bytes = slice * dtype.size();
        let is_split = bytes.is_multiple_of(LINE_BYTES) && bytes >= parts * LINE_BYTES;
        Ok(Scattering {
            lines: is_split.then_some(bytes / LINE_BYTES),
            index_arrays: IndexArrays::new(&kernel.indices, &[batch, count])?,
            base: Layout::of(&[batch, count], &[places as isize, 0]),
            apply: apply.ok_or_else(|| undefined(op, dtype))?,
            parts,
            workers: workers.min(batch * parts),
            kernel,
        })
    }

    /// Applies some columns of the updates of some batches, or with `owned` only of those to a range
    /// of places.
    unsafe fn update(
        &self,
        launch: &Launch,
        batches: Range<usize>,
        columns: Range<usize>,
        owned: Option<Range<isize>>,
    ) {
        let Scatter { batch, count, slice, target, ref updates, .. } = self.kernel;
        let (size, column_stride) = (updates.dtype.size(), updates.strides[2]);
        let skipped = (columns.start * size) as isize;
        let target = launch.address(target).wrapping_offset(skipped);
        let source = launch.address(updates.address).wrapping_offset(skipped * column_stride);
        let (layout, mut rows) = (Layout::of(&[batch, count], &updates.strides), [0; CHUNK]);
        let (columns, slice) = (columns.len(), slice as isize);
        let visit = |first: usize, places: &mut [isize]| {
            if let Some(owned) = &owned {
                places
                    .iter_mut()
                    .filter(|place| !owned.contains(place))
                    .for_each(|place| *place = OUTSIDE);
            }
            let rows = &mut rows[..places.len()];
            // SAFETY: the promise made to `run`, and the places are in range.
            unsafe {
                for (update, row) in (first..).zip(&mut *rows) {
                    *row = row_offset(&self.kernel, &layout, launch, update);
                }
                (self.apply)(&Updates {
                    target,
                    source,
                    columns,
                    slice,
                    column_stride,
                    places,
                    rows,
                });
            }
        };
        let entries = batches.start * count..batches.end * count;
        // SAFETY: the promise made to `run`.
        unsafe { self.index_arrays.resolve(launch, &self.base, entries, visit) };
    }
}

impl Prepared for Scattering {
    fn needs(&self) -> Needs {
        Needs { workers: self.workers, private: 0, shared: 0 }
    }

    unsafe fn run(&self, launch: &Launch) {
        let (Scatter { batch, places, slice, .. }, parts) = (&self.kernel, self.parts);
        launch.share_runs(batch * parts, |_, runs| {
            // SAFETY: the caller's promise; workers write separate elements.
            unsafe {
                if parts == 1 {
                    return runs.for_each(|batches| self.update(launch, batches, 0..*slice, None));
                }
                for item in runs.flatten() {
                    let (own, part) = (item / parts..item / parts + 1, item % parts);
                    if let Some(lines) = self.lines {
                        let [start, end] =
                            [part, part + 1].map(|at| at * lines / parts * slice / lines);
                        self.update(launch, own, start..end, None);
                    } else {
                        let [start, end] =
                            [item, item + 1].map(|at| (at * places / parts) as isize);
                        self.update(launch, own, 0..*slice, Some(start..end));
                    }
                }
            }
        });
    }
}

unsafe fn apply<T: Number, C: Combine<T>>(updates: &Updates) {
    let &Updates { target, source, columns, slice, column_stride, places, rows } = updates;
    let pointers = move |place: isize, row: isize| {
        let to = target.cast::<T>().wrapping_offset(place.wrapping_mul(slice));
        (to, (row != OUTSIDE).then(|| source.cast::<T>().wrapping_offset(row)))
    };
    // SAFETY: the promise made to `run`, and the places and rows are in range.
    let read = |from: *mut T| unsafe { from.read_unaligned() };
    // SAFETY: as above.
    let combine = move |to: *mut T, x: T| unsafe { to.write_unaligned(C::update(read(to), x)) };
    let inside = places.iter().zip(rows).enumerate().filter(|(_, (place, _))| **place != OUTSIDE);
    if columns == 1 {
        let each = inside.map(|(_, (&place, &row))| pointers(place, row));
        return each.for_each(|(to, from)| combine(to, from.map_or(T::ZERO, read)));
    } else if columns < FEWEST_COLUMNS {
        for (to, from) in inside.map(|(_, (&place, &row))| pointers(place, row)) {
            for at in 0..columns as isize {
                let from = from.map(|from| from.wrapping_offset(at * column_stride));
                combine(to.wrapping_offset(at), from.map_or(T::ZERO, read));
                keep_loop();
            }
        }
        return;
    }
    vectorized(
        #[inline(always)]
        move || {
            for (index, (&place, &row)) in inside {
                let later = (index + PREFETCH_DISTANCE).min(places.len() - 1);
                if let (to, Some(from)) = pointers(places[later], rows[later])
                    && places[later] != OUTSIDE
                {
                    let bytes = (columns * size_of::<T>()).min(MAX_PREFETCHED_BYTES);
                    for offset in (0..bytes).step_by(LINE_BYTES) {
                        prefetch(to.wrapping_byte_add(offset));
                        prefetch(from.wrapping_byte_add(offset));
                    }
                }
                let (to, from) = pointers(place, row);
                let all = 0..columns as isize;
                let to = move |column: isize| to.wrapping_offset(column);
                // A constant stride lets the first loop become vectors.
                match from {
                    Some(from) if column_stride == 1 => {
                        for at in all {
                            combine(to(at), read(from.wrapping_offset(at)));
                        }
                    }
                    Some(from) => {
                        for at in all {
                            combine(to(at), read(from.wrapping_offset(at * column_stride)));
                        }
                    }
                    None => all.for_each(|at| combine(to(at), T::ZERO)),
                }
            }
        },
    );
}
