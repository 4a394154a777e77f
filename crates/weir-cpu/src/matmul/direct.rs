//! Products with so few results in a row that tiles would take longer to set up than to sum.
//!
//! Each result is summed as the micro-kernel would, so the choice between them changes no bits.

use super::{Operands, Sizes};
use crate::number::Number;
use crate::simd::{Vector, with_vectors};
use weir_ir::DType;

/// The most rows in a task.
pub const ROWS: usize = 1024;

/// Computes `out = a @ b`, which must be valid for the sizes.
pub(super) type Direct = unsafe fn(&Operands, Sizes);

/// The loop for a dtype, if it is the faster at these sizes.
pub(super) fn choose(dtype: DType, Sizes { m, n, k, .. }: Sizes) -> Option<Direct> {
    // In multiplications: what a result costs here, and what a product and a row cost in tiles.
    let pays = k <= 32 && n <= 32 && m * n * (k + 3) <= 250 + 16 * m;
    with_vectors!(|Single, Double| match dtype {
        DType::F32 if pays => Some(multiply::<Single> as Direct),
        DType::F64 if pays => Some(multiply::<Double> as Direct),
        _ => None,
    })
}

unsafe fn multiply<V: Vector>(&Operands { a, b, out, .. }: &Operands, sizes: Sizes) {
    V::enabled(
        #[inline(always)]
        move || {
            for row in 0..sizes.m {
                for column in 0..sizes.n {
                    let mut sum = V::splat(V::Element::ZERO);
                    // SAFETY: the contract of `Direct`.
                    unsafe {
                        for step in 0..sizes.k {
                            let right = V::splat(*b.element(step, column));
                            sum = V::splat(*a.element(row, step)).mul_add(right, sum);
                        }
                        sum.store_first(out.element(row, column), 1);
                    }
                }
            }
        },
    );
}
