//! The GEMM micro-kernel: an MR x NR tile of the result stays in registers, and takes one rank-1
//! update for each element of K. See [`super::gemm`].
//!
//! Each element is summed in order of K, whatever tile it falls in.

use super::pack::PackedB;
use crate::block::Block;
use crate::number::Number;
use crate::prefetch::BlockPrefetcher;
use crate::simd::{Vector, prefetch};
use std::array;
use std::hint::black_box;

/// The rows in a micro-panel of `a`.
pub const MR: usize = 6;

/// The same where `b` is one vector wide. Fewer chains would not hide the latency of an FMA.
pub const NARROW_MR: usize = 8;

/// NR, in vectors. The tile's accumulators then take three quarters of the registers.
pub const fn panel_vectors<V: Vector>() -> usize {
    V::REGISTERS / 8
}

/// `out = a @ b`, or `out = addend + a @ b`, for one micro-panel of `a` and all those of `b`. All have the
/// accumulator's dtype.
pub struct MicroPanelGemm<'a> {
    /// From 1 to [`MR`], or [`NARROW_MR`] if the columns fit one vector.
    pub rows: usize,
    pub columns: usize,
    pub kc: usize,
    /// Any strides.
    pub a: Block,
    /// Readable up to a whole number of vectors.
    pub b: PackedB,
    /// Contiguous rows.
    pub out: Block,
    /// Contiguous rows. It may be `out`.
    pub addend: Option<Block>,
    /// Each takes a turn for every micro-panel of `b`.
    pub prefetchers: &'a [BlockPrefetcher],
}

/// # Safety
/// The call's memory is valid, and `out` overlaps neither operand.
pub unsafe fn multiply<V: Vector>(call: &MicroPanelGemm) {
    let width = panel_vectors::<V>() * V::LANES;
    let (whole, rest) = (call.columns / width, call.columns % width);
    // SAFETY: the caller's promise.
    unsafe {
        if whole > 0 {
            choose::<V>(call.rows, panel_vectors::<V>())(call, 0, whole, V::LANES);
        }
        if rest > 0 {
            let last_lanes = (rest - 1) % V::LANES + 1;
            choose::<V>(call.rows, rest.div_ceil(V::LANES))(call, whole, 1, last_lanes);
        }
    }
}

type Tiles = unsafe fn(&MicroPanelGemm, usize, usize, usize);

#[inline(always)]
fn choose<V: Vector>(rows: usize, vectors: usize) -> Tiles {
    fn of_height<V: Vector, const R: usize>(vectors: usize) -> Tiles {
        if const { panel_vectors::<V>() > 2 } && vectors > 2 {
            return if vectors == 3 { tiles::<V, R, 3> } else { tiles::<V, R, 4> };
        }
        if vectors == 1 { tiles::<V, R, 1> } else { tiles::<V, R, 2> }
    }
    match rows {
        1 => of_height::<V, 1>(vectors),
        2 => of_height::<V, 2>(vectors),
        3 => of_height::<V, 3>(vectors),
        4 => of_height::<V, 4>(vectors),
        5 => of_height::<V, 5>(vectors),
        NARROW_MR => tiles::<V, NARROW_MR, 1>,
        _ => of_height::<V, MR>(vectors),
    }
}

/// Tiles of `R` rows and `W` vectors, for `count` micro-panels from the `first`. Each row's last
/// vector has `last_lanes` in use.
unsafe fn tiles<V: Vector, const R: usize, const W: usize>(
    call: &MicroPanelGemm,
    first: usize,
    count: usize,
    last_lanes: usize,
) {
    V::enabled(
        #[inline(always)]
        move || {
            let line = 64 / size_of::<V::Element>();
            let MicroPanelGemm { kc, a, b, out, .. } = *call;
            // Hidden from the optimizer, which would step from row to row by a slow chain of sums.
            let lefts = black_box(array::from_fn(|row| a.element(row, 0)));
            for panel in first..first + count {
                let column = panel * panel_vectors::<V>() * V::LANES;
                for row in 0..R {
                    for offset in (0..(W * V::LANES).div_ceil(line)).map(|index| index * line) {
                        prefetch(out.element::<V::Element>(row, column + offset + line - 1));
                    }
                }
                for prefetcher in call.prefetchers {
                    prefetcher.step();
                }
                // SAFETY: the promise made to `multiply`.
                unsafe {
                    let right = b.panel(panel, size_of::<V::Element>());
                    let sums = sum::<V, R, W>(lefts, a.column_stride, right, kc);
                    let here = |it: Block| {
                        Block { column_stride: 1, ..it }.at(0, column, size_of::<V::Element>())
                    };
                    let (out, addend) = (here(out), call.addend.map(here));
                    // Spelled out, so that whole tiles are written with no further branch.
                    match (last_lanes == V::LANES, addend) {
                        (true, Some(addend)) => write(sums, out, V::LANES, Some(addend)),
                        (true, None) => write(sums, out, V::LANES, None),
                        _ => write(sums, out, last_lanes, addend),
                    }
                }
            }
        },
    );
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain loops are unrolled into registers")]
unsafe fn sum<V: Vector, const R: usize, const W: usize>(
    lefts: [*mut V::Element; R],
    step: isize,
    b: Block,
    kc: usize,
) -> [[V; W]; R] {
    let zero = V::splat(V::Element::ZERO);
    let mut sums = [[zero; W]; R];
    let (mut along, mut right) = (0, b.element::<V::Element>(0, 0));
    for _ in 0..kc {
        // SAFETY: the promise made to `multiply`.
        unsafe {
            let mut across = [zero; W];
            for vector in 0..W {
                across[vector] = V::load(right.add(vector * V::LANES));
                // Loads of whole cache lines outrun the hardware prefetcher.
                if R >= 4 && size_of::<V>() == 64 {
                    prefetch(right.add(vector * V::LANES).wrapping_offset(4 * b.row_stride));
                }
            }
            for row in 0..R {
                let factor = V::splat(*lefts[row].offset(along));
                for vector in 0..W {
                    sums[row][vector] = factor.mul_add(across[vector], sums[row][vector]);
                }
            }
        }
        (along, right) = (along + step, right.wrapping_offset(b.row_stride));
    }
    sums
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain loops are unrolled into registers")]
unsafe fn write<V: Vector, const R: usize, const W: usize>(
    sums: [[V; W]; R],
    out: Block,
    last_lanes: usize,
    addend: Option<Block>,
) {
    for row in 0..R {
        for vector in 0..W {
            let (sum, out) = (sums[row][vector], out.element(row, vector * V::LANES));
            let addend = addend.map(|it| it.element(row, vector * V::LANES));
            // SAFETY: the promise made to `multiply`.
            unsafe {
                if vector + 1 < W || last_lanes == V::LANES {
                    (if let Some(it) = addend { V::load(it).add(sum) } else { sum }).store(out);
                } else {
                    let total = if let Some(it) = addend {
                        V::load_first(it, last_lanes).add(sum)
                    } else {
                        sum
                    };
                    total.store_first(out, last_lanes);
                }
            }
        }
    }
}
