//! Reduction loops: interleaved accumulators along a row, and pairwise summation of partial
//! results (Higham, "The Accuracy of Floating Point Summation", 1993). Their order follows from the
//! counts alone.

use crate::number::Number;
use crate::simd::{keep_loop, vectorized};
use weir_ir::{DType, ReduceOp};

/// A way to combine two elements.
pub trait Combine<T> {
    const IDENTITY: T;
    fn combine(total: T, next: T) -> T;

    /// [`Combine::combine`], for a total that is written back to where it was read.
    #[inline(always)]
    fn update(total: T, next: T) -> T {
        Self::combine(total, next)
    }
}

macro_rules! combine {
    ($($name:ident: $identity:ident, $method:ident, $chooses:literal;)*) => {$(
        pub struct $name;

        impl<T: Number> Combine<T> for $name {
            const IDENTITY: T = T::$identity;

            #[inline(always)]
            fn combine(total: T, next: T) -> T {
                total.$method(next)
            }

            // A mere choice would become a masked store, which is very slow on AMD.
            #[inline(always)]
            fn update(total: T, next: T) -> T {
                if $chooses { total.$method(next).or_nan(total) } else { total.$method(next) }
            }
        }
    )*};
}
combine! {
    Sum: ZERO, plus, false;
    Prod: ONE, times, false;
    Max: LOWEST, larger, true;
    Min: HIGHEST, smaller, true;
}

/// Evaluates `Some(body)` with `$T` as a dtype's type and `$C` as the [`Combine`] of an op. The
/// dtypes are the integers and those of the further groups.
macro_rules! with_combine {
    ($op:expr, $($group:ident)+, $dtype:expr, |$T:ident, $C:ident| $body:expr) => {
        match $op {
            weir_ir::ReduceOp::Sum => {
                use $crate::reduce::Sum as $C;
                $crate::number::with_type!(unsigned $(+ $group)+, $dtype, |$T| $body)
            }
            weir_ir::ReduceOp::Prod => {
                use $crate::reduce::Prod as $C;
                $crate::number::with_type!(unsigned $(+ $group)+, $dtype, |$T| $body)
            }
            weir_ir::ReduceOp::Max => {
                use $crate::reduce::Max as $C;
                $crate::number::with_type!(integer $(+ $group)+, $dtype, |$T| $body)
            }
            weir_ir::ReduceOp::Min => {
                use $crate::reduce::Min as $C;
                $crate::number::with_type!(integer $(+ $group)+, $dtype, |$T| $body)
            }
        }
    };
}
pub(crate) use with_combine;

type Columns = unsafe fn(out: *mut u8, from: *const u8, count: usize, width: usize);

/// The loops of one op and dtype. Their ranges must be valid, and must not overlap.
#[derive(Clone, Copy)]
pub struct Reducer {
    /// Reduces each of `count` rows of `length` elements.
    pub rows: unsafe fn(out: *mut u8, from: *const u8, count: usize, length: usize),
    /// If the elements are widened: reduces each column of `count` rows of `width`, from the top.
    pub columns: Option<Columns>,
    /// The bytes in an element that `rows` and `columns` read.
    pub element_size: usize,
    /// Combines `count` rows of `width` elements, one after another, into the row `totals`.
    pub absorb: unsafe fn(totals: *mut u8, from: *const u8, count: usize, width: usize),
}

impl Reducer {
    pub fn new(op: ReduceOp, dtype: DType) -> Option<Reducer> {
        let reducer = with_combine!(op, inexact, dtype, |T, C| Reducer {
            rows: rows::<T, T, C, false>,
            columns: None,
            element_size: size_of::<T>(),
            absorb: absorb::<T, C>,
        })?;
        Some(if dtype == DType::F32 { Reducer { rows: f32_rows(op), ..reducer } } else { reducer })
    }

    /// The sum of `f64`s, whose `rows` and `columns` widen them from `f32`s, and may square them.
    pub fn widening(squares: bool) -> Reducer {
        let rows = if squares { rows::<f32, f64, Sum, true> } else { rows::<f32, f64, Sum, false> };
        let columns = Some(
            if squares { widened_columns::<true> } else { widened_columns::<false> } as Columns,
        );
        Reducer { rows, columns, element_size: size_of::<f32>(), absorb: absorb::<f64, Sum> }
    }

    /// Combines `count` rows of `width` elements pairwise, into the first.
    ///
    /// # Safety
    /// The rows are valid, in elements of `size` bytes.
    pub unsafe fn fold(self, size: usize, rows: *mut u8, mut count: usize, width: usize) {
        while count > 1 {
            let kept = count.div_ceil(2);
            // SAFETY: the rows that are dropped lie after those that are kept.
            unsafe {
                (self.absorb)(rows, rows.add(kept * width * size), 1, (count - kept) * width)
            };
            count = kept;
        }
    }
}

unsafe fn absorb<T: Number, C: Combine<T>>(
    totals: *mut u8,
    from: *const u8,
    count: usize,
    width: usize,
) {
    /// Totals that stay in registers while several rows go past.
    const INTERLEAVE: usize = 32;
    let (totals, from) = (totals.cast::<T>(), from.cast::<T>());
    let held = if count > 1 { width / INTERLEAVE * INTERLEAVE } else { 0 };
    vectorized(
        #[inline(always)]
        move || {
            for start in (0..held).step_by(INTERLEAVE) {
                // SAFETY: the contract of `Reducer`.
                unsafe {
                    let mut own = totals.add(start).cast::<[T; INTERLEAVE]>().read();
                    for row in 0..count {
                        let next = from.add(row * width + start).cast::<[T; INTERLEAVE]>().read();
                        for lane in 0..INTERLEAVE {
                            own[lane] = C::update(own[lane], next[lane]);
                        }
                    }
                    totals.add(start).cast::<[T; INTERLEAVE]>().write(own);
                }
            }
            for row in 0..count {
                for column in held..width {
                    // SAFETY: the contract of `Reducer`.
                    unsafe {
                        let total = totals.add(column);
                        *total = C::update(*total, *from.add(row * width + column));
                    }
                }
            }
        },
    );
}

unsafe fn widened_columns<const SQUARES: bool>(
    out: *mut u8,
    from: *const u8,
    count: usize,
    width: usize,
) {
    // SAFETY: the contract of `Reducer`.
    let (totals, all) = unsafe {
        (
            std::slice::from_raw_parts_mut(out.cast::<f64>(), width),
            std::slice::from_raw_parts(from.cast::<f32>(), count * width),
        )
    };
    let term = |element: f32| f64::from(element) * if SQUARES { element.into() } else { 1.0 };
    vectorized(
        #[inline(always)]
        move || {
            // Adding to -0 changes no number.
            const INTERLEAVE: usize = 32;
            if let Ok(totals) = <&mut [f64; INTERLEAVE]>::try_from(&mut *totals) {
                let mut own = [-0.0; INTERLEAVE];
                for row in all.as_chunks::<INTERLEAVE>().0 {
                    for lane in 0..INTERLEAVE {
                        own[lane] += term(row[lane]);
                    }
                    keep_loop();
                }
                *totals = own;
                return;
            }
            totals.fill(-0.0);
            for row in all.chunks_exact(width) {
                totals.iter_mut().zip(row).for_each(|(total, &next)| *total += term(next));
            }
        },
    );
}

/// Each of 16 lanes takes every 16th element, and then the lanes are combined by halves.
unsafe fn rows<S: Copy, T: Number + From<S>, C: Combine<T>, const SQUARES: bool>(
    out: *mut u8,
    from: *const u8,
    count: usize,
    length: usize,
) {
    const LANES: usize = 16;
    // SAFETY: the contract of `Reducer`.
    let (out, all) = unsafe {
        (
            std::slice::from_raw_parts_mut(out.cast::<T>(), count),
            std::slice::from_raw_parts(from.cast::<S>(), count * length),
        )
    };
    let term =
        |element: S| if SQUARES { T::from(element).times(element.into()) } else { element.into() };
    vectorized(
        #[inline(always)]
        move || {
            for (out, row) in out.iter_mut().zip(all.chunks_exact(length)) {
                let (chunks, rest) = row.as_chunks::<LANES>();
                let mut total = C::IDENTITY;
                if let Some((first, chunks)) = chunks.split_first() {
                    let mut lanes = [C::IDENTITY; LANES];
                    for lane in 0..LANES {
                        lanes[lane] = term(first[lane]);
                    }
                    for chunk in chunks {
                        for lane in 0..LANES {
                            lanes[lane] = C::combine(lanes[lane], term(chunk[lane]));
                        }
                        keep_loop();
                    }
                    total = by_halves(lanes, C::combine);
                }
                for &next in rest {
                    total = C::combine(total, term(next));
                }
                *out = total;
            }
        },
    );
}

fn f32_rows(op: ReduceOp) -> unsafe fn(*mut u8, *const u8, usize, usize) {
    match op {
        #[cfg(target_arch = "x86_64")]
        _ if crate::simd::Isa::current() >= crate::simd::Isa::Avx2 => avx2::rows(op),
        ReduceOp::Sum => rows_in_blocks::<Sum>,
        ReduceOp::Prod => rows_in_blocks::<Prod>,
        ReduceOp::Max => rows_in_blocks::<Max>,
        ReduceOp::Min => rows_in_blocks::<Min>,
    }
}

/// The order of `f32` rows, which [`avx2`] and `fused::transposed_total` repeat. Eight lanes start
/// from the row's tail, take each block of 32 elements pairwise, then the other whole vectors, and
/// are combined by halves.
unsafe fn rows_in_blocks<C: Combine<f32>>(
    out: *mut u8,
    from: *const u8,
    count: usize,
    length: usize,
) {
    let both = |a: [f32; 8], b: [f32; 8]| std::array::from_fn(|lane| C::combine(a[lane], b[lane]));
    for index in 0..count {
        // SAFETY: the contract of `Reducer`.
        let row =
            unsafe { std::slice::from_raw_parts(from.cast::<f32>().add(index * length), length) };
        let (vectors, tail) = row.as_chunks::<8>();
        let (blocks, vectors) = vectors.as_chunks::<4>();
        let lanes = std::array::from_fn(|lane| tail.get(lane).copied().unwrap_or(C::IDENTITY));
        let blocks = blocks.iter().map(|&[a, b, c, d]| both(both(a, b), both(c, d)));
        let lanes = blocks.chain(vectors.iter().copied()).fold(lanes, both);
        // SAFETY: as above.
        unsafe { *out.cast::<f32>().add(index) = by_halves(lanes, C::combine) };
    }
}

/// Combines each lane with the one half the lanes away, until one is left.
#[inline(always)]
pub fn by_halves<T: Copy, const N: usize>(mut lanes: [T; N], combine: impl Fn(T, T) -> T) -> T {
    for level in (0..N.ilog2()).rev() {
        for lane in 0..1 << level {
            lanes[lane] = combine(lanes[lane], lanes[lane + (1 << level)]);
        }
    }
    lanes[0]
}

/// [`rows_in_blocks`] with a masked load in place of a scalar tail: short rows are mostly tail.
#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;
    use weir_ir::ReduceOp;

    pub fn rows(op: ReduceOp) -> unsafe fn(*mut u8, *const u8, usize, usize) {
        macro_rules! rows {
            ($identity:expr, $combine:ident, $drops_nan:expr) => {{
                #[target_feature(enable = "avx2")]
                unsafe fn rows(out: *mut u8, from: *const u8, count: usize, length: usize) {
                    let combine = |a, b| $combine(a, b);
                    // SAFETY: the contract of `Reducer`.
                    unsafe { reduce::<$drops_nan>(out, from, count, length, $identity, combine) }
                }
                rows
            }};
        }
        match op {
            ReduceOp::Sum => rows!(0.0, _mm256_add_ps, false),
            ReduceOp::Prod => rows!(1.0, _mm256_mul_ps, false),
            ReduceOp::Max => rows!(f32::NEG_INFINITY, _mm256_max_ps, true),
            ReduceOp::Min => rows!(f32::INFINITY, _mm256_min_ps, true),
        }
    }

    /// With `DROPS_NAN`, `combine` can lose a NaN, so they are looked for apart.
    #[inline(always)]
    unsafe fn reduce<const DROPS_NAN: bool>(
        out: *mut u8,
        from: *const u8,
        count: usize,
        length: usize,
        identity: f32,
        combine: impl Fn(__m256, __m256) -> __m256,
    ) {
        // SAFETY: the processor has AVX2, and lanes past a row's end are masked off.
        unsafe {
            let identity = _mm256_set1_ps(identity);
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            let tail = _mm256_cmpgt_epi32(_mm256_set1_epi32(length as i32 % 8), lanes);
            for row in 0..count {
                let mut next = from.cast::<f32>().add(row * length);
                // Even an empty load from the row's end would wait for memory.
                let last = match length % 8 {
                    0 => _mm256_setzero_ps(),
                    rest => _mm256_maskload_ps(next.add(length - rest), tail),
                };
                let mut total = _mm256_blendv_ps(identity, last, _mm256_castsi256_ps(tail));
                let mut nans = _mm256_cmp_ps::<_CMP_UNORD_Q>(last, last);
                for _ in 0..length / 32 {
                    let (a, b) = (_mm256_loadu_ps(next), _mm256_loadu_ps(next.add(8)));
                    let (c, d) = (_mm256_loadu_ps(next.add(16)), _mm256_loadu_ps(next.add(24)));
                    total = combine(total, combine(combine(a, b), combine(c, d)));
                    nans = _mm256_or_ps(nans, _mm256_cmp_ps::<_CMP_UNORD_Q>(a, b));
                    nans = _mm256_or_ps(nans, _mm256_cmp_ps::<_CMP_UNORD_Q>(c, d));
                    next = next.add(32);
                }
                for vector in 0..length % 32 / 8 {
                    let a = _mm256_loadu_ps(next.add(8 * vector));
                    total = combine(total, a);
                    nans = _mm256_or_ps(nans, _mm256_cmp_ps::<_CMP_UNORD_Q>(a, a));
                }
                total = combine(total, _mm256_permute2f128_ps::<1>(total, total));
                total = combine(total, _mm256_permute_ps::<0b1110>(total));
                total = combine(total, _mm256_permute_ps::<0b01>(total));
                let lost = DROPS_NAN && _mm256_movemask_ps(nans) != 0;
                *out.cast::<f32>().add(row) = if lost { f32::NAN } else { _mm256_cvtss_f32(total) };
            }
        }
    }
}
