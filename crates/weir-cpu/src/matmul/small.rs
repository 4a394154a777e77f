//! GEMM for matrices so small that the micro-kernel would take longer to set up than to run.
//!
//! Each result is summed in the micro-kernel's order, so the choice between them changes no bits.
//! The innermost loop runs over the rows or over the batch, whichever is longer.

use super::{Operands, Sizes};
use crate::block::Block;
use crate::number::Number;
use crate::simd::{Vector, keep_loop, with_vectors};
use weir_ir::DType;

/// The most rows in a call, of all its matrices together. They should stay in L1.
pub const MAX_ROWS: usize = 256;

/// Computes `out = a @ b` for a batch, which must be valid for the sizes. The strides lead from one
/// matrix to the next in `a`, `b` and `out`.
pub(super) type SmallGemm = unsafe fn(&Operands, Sizes, [isize; 3]);

/// The loop for a dtype, if it is the faster at these sizes.
pub(super) fn choose(dtype: DType, Sizes { m, n, k, .. }: Sizes) -> Option<SmallGemm> {
    fn unrolled<V: Vector>(k: usize) -> SmallGemm {
        match k {
            1 => multiply::<V, 1>,
            2 => multiply::<V, 2>,
            3 => multiply::<V, 3>,
            4 => multiply::<V, 4>,
            _ => multiply::<V, 0>,
        }
    }
    // The left side is this loop's cost, and the right the micro-kernel's overhead for a matrix and
    // for each row. Both count multiplications.
    let pays = k <= 32 && n <= 32 && m * n * (k + 3) <= 250 + 16 * m;
    with_vectors!(|Single, Double| match dtype {
        DType::F32 if pays => Some(unrolled::<Single>(k)),
        DType::F64 if pays => Some(unrolled::<Double>(k)),
        _ => None,
    })
}

/// `K` is the summed length, or 0 for any.
unsafe fn multiply<V: Vector, const K: usize>(
    &Operands { a, b, out, .. }: &Operands,
    Sizes { batches, m, n, k }: Sizes,
    batch_strides: [isize; 3],
) {
    let (rows, batch) = ((m, [a.row_stride, 0, out.row_stride]), (batches, batch_strides));
    let (outer, inner) = if m < batches { (rows, batch) } else { (batch, rows) };
    V::enabled(
        #[inline(always)]
        move || {
            let moved = |blocks: [Block; 3], strides: [isize; 3], count: usize| {
                let bytes = (count * size_of::<V::Element>()) as isize;
                [0, 1, 2].map(|it| Block {
                    start: blocks[it].start.wrapping_offset(strides[it] * bytes),
                    ..blocks[it]
                })
            };
            for first in (0..outer.0).map(|index| moved([a, b, out], outer.1, index)) {
                for column in 0..n {
                    for [a, b, out] in (0..inner.0).map(|index| moved(first, inner.1, index)) {
                        let mut sum = V::splat(V::Element::ZERO);
                        // SAFETY: the contract of `SmallGemm`.
                        unsafe {
                            for step in 0..if K > 0 { K } else { k } {
                                let right = V::splat(*b.element(step, column));
                                sum = V::splat(*a.element(0, step)).mul_add(right, sum);
                            }
                            sum.store_first(out.element(0, column), 1);
                        }
                        keep_loop();
                    }
                }
            }
        },
    );
}
