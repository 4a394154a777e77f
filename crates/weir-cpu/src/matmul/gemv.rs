//! GEMV, and dense matmuls of up to [`max_rows`] rows. They read `b` once, unpacked, in a few long
//! streams that the hardware prefetches.
//!
//! If the columns of `b` are contiguous, squares of it are transposed in registers, so that each
//! lane sums one result in order: [`gemv_dot`]. If its rows are, they are scaled and added up:
//! [`gemv_axpy`].

use super::blas::Blas;
use super::{Operands, RUN, Sizes};
use crate::block::{self, Block};
use crate::launch::aligned;
use crate::number::Number;
use crate::simd::{MAX_LANES, Square, Vector, Widen, Words, prefetch, unrolled};
use half::{bf16, f16};

/// The most of K that [`gemv_dot`] takes at once.
const DOT_KC: usize = 16 * RUN;
/// The pitch of its rows of `a`. A square of steps may be read past the end of each.
const DOT_PITCH: usize = DOT_KC + 3 * MAX_LANES;
/// The columns that it reads side by side, and how far ahead in each it prefetches.
const STREAMS: usize = 16;
const PREFETCH_BYTES: usize = 256;

/// `out = a @ b`, or `out += a @ b`, where `b` is stored and the others are accumulated, with
/// contiguous rows.
pub struct GemvArgs {
    rows: usize,
    columns: usize,
    kc: usize,
    a: Block,
    b: Block,
    /// Its rows have room for whole vectors.
    out: Block,
    adds: bool,
}

pub(super) struct Gemv {
    /// Whether `b`'s columns are contiguous. If not, its rows are.
    along_k: bool,
    pub rows: usize,
    pub columns: usize,
    a_bytes: usize,
    sums_bytes: usize,
    pub scratch_bytes: usize,
}

/// The most rows for which a GEMV is the fastest.
pub fn max_rows(blas: &Blas, along_k: bool) -> usize {
    match blas.gemv_dot {
        None if along_k => 0,
        _ if along_k && blas.lanes == MAX_LANES && !blas.has_pairs() => 8,
        _ => 4,
    }
}

impl Gemv {
    pub fn new(blas: &Blas, sizes: Sizes, workers: usize, along_k: bool) -> Gemv {
        let widest = if along_k { 1024 } else { 4096 / sizes.m };
        let parts = sizes.n.div_ceil(widest).next_multiple_of(workers.div_ceil(sizes.batches));
        Gemv::with_columns(blas, sizes.m, sizes.n.div_ceil(parts), along_k)
    }

    pub fn with_columns(blas: &Blas, rows: usize, columns: usize, along_k: bool) -> Gemv {
        let (rows, columns) =
            (rows.min(max_rows(blas, along_k)), columns.next_multiple_of(STREAMS));
        let pitch = if along_k { DOT_PITCH } else { RUN };
        let a_bytes = aligned(rows.next_power_of_two() * pitch * blas.size);
        let sums_bytes = aligned(rows * columns * blas.size);
        let scratch_bytes = a_bytes + 2 * sums_bytes + a_bytes.max(2 * sums_bytes);
        Gemv { along_k, rows, columns, a_bytes, sums_bytes, scratch_bytes }
    }

    /// Computes a block of at most `self.rows` by `self.columns`.
    ///
    /// # Safety
    /// The operands are valid for the sizes, and `scratch` is the worker's own.
    pub unsafe fn run(&self, blas: &Blas, task: Operands, sizes: Sizes, scratch: *mut u8) {
        let Sizes { m: rows, n: columns, k, .. } = sizes;
        let [sums, partial, staging] =
            [0, 1, 2].map(|index| scratch.wrapping_add(self.a_bytes + index * self.sums_bytes));
        let [sums, partial] = [sums, partial].map(|it| Block::rows(it, self.columns));
        let (most, pitch) = if self.along_k { (DOT_KC, DOT_PITCH) } else { (RUN, RUN) };
        // SAFETY: the caller's promise.
        unsafe {
            if task.resumes {
                block::copy(blas.size, sums, task.out, rows, columns);
            }
            for k_start in (0..k).step_by(most) {
                let (kc, adds) = (most.min(k - k_start), k_start > 0 || task.resumes);
                let (a, b) = (Block::rows(scratch, pitch), task.b.at(k_start, 0, blas.weight_size));
                blas.load(a, task.a.at(0, k_start, blas.stored_size), rows, kc, staging);
                if let Some(gemv_dot) = blas.gemv_dot.filter(|_| self.along_k) {
                    gemv_dot(&GemvArgs { rows, columns, kc, a, b, out: sums, adds });
                    continue;
                }
                let out = if adds { partial } else { sums };
                (blas.gemv_axpy)(&GemvArgs { rows, columns, kc, a, b, out, adds: false });
                for row in (0..rows).filter(|_| adds) {
                    let [sums, partial] = [sums, partial].map(|it| it.at(row, 0, blas.size).start);
                    (blas.sum.absorb)(sums, partial, 1, columns);
                }
            }
            task.finish(blas, sums, rows, columns, staging);
        }
    }
}

/// A stored type, of which one or two elements fill a lane of `V`.
pub trait Unpack<V: Square>: Widen<V> {
    const NEGATIVE_ZERO: V::Element;
    const PER_LANE: usize = size_of::<V::Element>() / size_of::<Self>();

    /// Loads `count` elements as they are stored, and zeros the rest.
    ///
    /// # Safety
    /// They fit in a vector, and can be read.
    #[inline(always)]
    unsafe fn load_first(from: *const Self, count: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { V::load_first(from.cast(), count) }
    }

    /// One element of each lane.
    #[inline(always)]
    fn unpack(lanes: V, _index: usize) -> V {
        lanes
    }
}

impl<V: Square<Element = f32>> Unpack<V> for f32 {
    const NEGATIVE_ZERO: f32 = -0.0;
}

impl<V: Square<Element = f64>> Unpack<V> for f64 {
    const NEGATIVE_ZERO: f64 = -0.0;
}

macro_rules! unpack_halves {
    ($($half:ty: $halves:ident),*) => {$(
        impl<V: Words> Unpack<V> for $half
        where
            $half: Widen<V>,
        {
            const NEGATIVE_ZERO: f32 = -0.0;

            #[inline(always)]
            unsafe fn load_first(from: *const Self, count: usize) -> V {
                // SAFETY: the caller's promise.
                unsafe { V::load_bytes(from.cast(), 2 * count) }
            }

            #[inline(always)]
            fn unpack(lanes: V, index: usize) -> V {
                lanes.$halves()[index]
            }
        }
    )*};
}
unpack_halves!(bf16: bf16_halves, f16: f16_halves);

/// # Safety
/// The operands are valid, and `b`'s columns are contiguous. `a` has [`DOT_PITCH`], and can be
/// written up to a power of two of rows.
pub unsafe fn gemv_dot<T: Unpack<V>, V: Square>(args: &GemvArgs) {
    let GemvArgs { rows, kc, a, .. } = *args;
    // SAFETY: the caller's promise.
    unsafe {
        for row in 0..rows.next_power_of_two() {
            // `a` is padded with -0 and `b` with +0. Their product, -0, changes no sum's bits.
            for step in (if row < rows { kc } else { 0 })..kc.next_multiple_of(2 * MAX_LANES) {
                *a.element(row, step) = T::NEGATIVE_ZERO;
            }
        }
        let multiply = match rows {
            1 => dot_rows::<T, V, 1>,
            2 => dot_rows::<T, V, 2>,
            _ if const { V::LANES == MAX_LANES } && rows > 4 => dot_rows::<T, V, 8>,
            _ => dot_rows::<T, V, 4>,
        };
        // Streams that lie a multiple of 2 KiB apart share few cache sets. One column less helps.
        let (spacing, pitch) = (args.columns / STREAMS, args.b.column_stride.unsigned_abs());
        let conflicts = |spacing: usize| (spacing * pitch * size_of::<T>()).is_multiple_of(2048);
        let is_shortened = spacing > 1 && conflicts(spacing) && !conflicts(spacing - 1);
        let first = (spacing - usize::from(is_shortened)) * STREAMS;
        for (start, columns) in [(0, first), (first, args.columns - first)] {
            let out = args.out.at(0, start, size_of::<V::Element>());
            multiply(&GemvArgs { columns, b: args.b.at(0, start, size_of::<T>()), out, ..*args });
        }
    }
}

/// The vectors of columns in a tile. Narrow ones need several chains to hide their latency.
const fn dot_width<V: Vector>(rows: usize) -> usize {
    let width = (STREAMS / V::LANES / rows).next_power_of_two();
    if width < 4 { width } else { 4 }
}

#[expect(clippy::needless_range_loop, reason = "plain loops are unrolled into registers")]
unsafe fn dot_rows<T: Unpack<V>, V: Square, const R: usize>(args: &GemvArgs) {
    V::enabled(
        #[inline(always)]
        // SAFETY: the promise made to `gemv_dot`.
        move || unsafe {
            let GemvArgs { rows, columns, kc, a, b, out, adds } = *args;
            let (width, line) = (const { dot_width::<V>(R) }, 64 / size_of::<T>());
            // A tile takes every `spacing`th column, so each lane's next column follows its last in
            // memory, as one stream for the prefetcher.
            let spacing = columns.div_ceil(width * V::LANES);
            let stride = spacing as isize * b.column_stride;
            for first in 0..spacing {
                let lanes = (columns - first).div_ceil(spacing);
                let place = |row, lane| out.element::<V::Element>(row, first + lane * spacing);
                let mut totals = [[T::NEGATIVE_ZERO; STREAMS]; R];
                for row in 0..rows * usize::from(adds) {
                    (0..lanes).for_each(|lane| totals[row][lane] = *place(row, lane));
                }
                for run in (0..kc.div_ceil(RUN)).map(|run| run * RUN) {
                    let mut sums = [[V::splat(Number::ZERO); R]; 4];
                    for step in (0..RUN.min(kc - run).div_ceil(line)).map(|it| run + it * line) {
                        let (left, right) =
                            (a.element(0, step), b.element::<T>(0, first).add(step));
                        unrolled!(vector in [0 1 2 3] below dot_width::<V>(R) => {
                            let right = right.wrapping_offset((vector * V::LANES) as isize * stride);
                            let sizes = [lanes.saturating_sub(vector * V::LANES), kc - step];
                            add_lines(&mut sums[vector], left, (right, stride), sizes);
                        });
                    }
                    for row in 0..R {
                        for vector in 0..width {
                            let at = totals[row].as_mut_ptr().add(vector * V::LANES);
                            V::load(at).add(sums[vector][row]).store(at);
                        }
                    }
                }
                for row in 0..rows {
                    (0..lanes).for_each(|lane| *place(row, lane) = totals[row][lane]);
                }
            }
        },
    );
}

/// Adds a cache line of steps from each of a vector's columns, as far as there are `lanes` and
/// `steps`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain loops are unrolled into registers")]
unsafe fn add_lines<T: Unpack<V>, V: Square, const R: usize>(
    sums: &mut [V; R],
    left: *const V::Element,
    (right, stride): (*const T, isize),
    [lanes, steps]: [usize; 2],
) {
    let side = V::LANES * T::PER_LANE;
    for start in (0..64 / size_of::<V>()).map(|square| square * side).take_while(|&it| it < steps) {
        let mut square = [V::splat(Number::ZERO); MAX_LANES];
        let column =
            |lane: usize| right.wrapping_offset(lane as isize * stride).wrapping_add(start);
        // SAFETY: the promise made to `gemv_dot`.
        unsafe {
            if start + side <= steps && lanes >= V::LANES {
                for lane in 0..V::LANES {
                    if start == 0 {
                        prefetch(column(lane).wrapping_byte_add(PREFETCH_BYTES));
                    }
                    square[lane] = V::load(column(lane).cast());
                }
            } else {
                for lane in 0..V::LANES {
                    if lane < lanes {
                        square[lane] = T::load_first(column(lane), side.min(steps - start));
                    }
                }
            }
            V::transpose(&mut square);
            unrolled!(lane in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] below V::LANES => {
                for index in 0..T::PER_LANE {
                    let right = T::unpack(square[lane], index);
                    let left = left.add(start + lane * T::PER_LANE + index);
                    for row in 0..R {
                        sums[row] = V::splat(*left.add(row * DOT_PITCH)).mul_add(right, sums[row]);
                    }
                }
            });
        }
    }
}

/// Adds up `b`'s rows, each scaled by an element of `a`.
///
/// # Safety
/// The operands are valid, and `b`'s rows are contiguous.
pub unsafe fn gemv_axpy<T: Widen<V>, V: Vector>(args: &GemvArgs) {
    const TOGETHER: usize = 8;
    V::enabled(
        #[inline(always)]
        move || {
            let whole = args.kc / TOGETHER * TOGETHER;
            // SAFETY: the caller's promise.
            unsafe {
                for row in 0..args.rows {
                    let width = args.columns.next_multiple_of(V::LANES);
                    args.out.element::<V::Element>(row, 0).write_bytes(0, width);
                }
                for k_start in (0..whole).step_by(TOGETHER) {
                    add_rows::<T, V, TOGETHER>(args, k_start);
                }
                for k_start in whole..args.kc {
                    add_rows::<T, V, 1>(args, k_start);
                }
            }
        },
    );
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain loops are unrolled into registers")]
unsafe fn add_rows<T: Widen<V>, V: Vector, const N: usize>(args: &GemvArgs, k_start: usize) {
    let GemvArgs { a, b, out, rows, columns, .. } = *args;
    let rights: [_; N] = std::array::from_fn(|index| b.element::<T>(k_start + index, 0));
    let whole = columns / V::LANES * V::LANES;
    for row in 0..rows {
        let out = out.element::<V::Element>(row, 0);
        let mut factors = [V::splat(V::Element::ZERO); N];
        // SAFETY: the promise made to `gemv_axpy`.
        unsafe {
            for index in 0..N {
                factors[index] = V::splat(*a.element(row, k_start + index));
            }
            for column in (0..columns / V::LANES).map(|vector| vector * V::LANES) {
                let mut sum = V::load(out.add(column));
                for index in 0..N {
                    sum = factors[index].mul_add(T::widen(rights[index].add(column)), sum);
                }
                sum.store(out.add(column));
            }
            if whole < columns {
                let mut sum = V::load(out.add(whole));
                for index in 0..N {
                    let right = T::widen_first(rights[index].add(whole), columns - whole);
                    sum = factors[index].mul_add(right, sum);
                }
                sum.store(out.add(whole));
            }
        }
    }
}
