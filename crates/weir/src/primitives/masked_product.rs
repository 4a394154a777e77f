//! Attention's two products where a mask hides some pairs of a query and a key.
//!
//! In a plain product, a hidden pair's weight of zero would not cancel a number that is not finite.
//! These leave such pairs out, and so do their derivatives of any order.

use super::{Cotangents, bind_all, each_wanted, spread_batches, sum_over_tangents};
use crate::ops::{self, matmul, matrix_transpose};
use crate::primitive::{Primitive, Saved, bind};
use crate::{Array, DType, Result};

/// The inputs are `a`, `b`, and the bools `seen`, which have a row for each row of `a` and a column for
/// each row of `b`. Each of the arrays over such pairs must be zero where they are not seen.
#[derive(Clone, Copy)]
pub(crate) enum MaskedProduct {
    /// `a @ bᵀ`. Only the seen results may be used.
    Scores,
    /// `a @ b`, where `a` is not negative.
    Weighted,
    /// `a @ b`. A row that sees a number of `b` that is not finite is all NaN.
    Signed,
}

impl MaskedProduct {
    pub fn of(self, a: &Array, b: &Array, seen: &Array) -> Result<Array> {
        bind(self, &[a, b, seen])
    }
}

fn finite_part(a: &Array) -> Result<Array> {
    ops::keep(&ops::isfinite(a)?, a)
}

impl Primitive for MaskedProduct {
    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        let (a, b, seen) = (inputs[0], inputs[1], inputs[2]);
        let number = |value| Array::scalar(value, a.dtype());
        match self {
            Self::Scores => matmul(a, &matrix_transpose(b)?),
            Self::Weighted => {
                let (mut sums, seen) =
                    (matmul(a, &finite_part(b)?)?, ops::astype(seen, DType::BF16)?);
                // A NaN counts as both infinities.
                for infinity in [f64::INFINITY, f64::NEG_INFINITY].map(number) {
                    let holds = ops::logical_or(&ops::isnan(b)?, &ops::equal(b, &infinity)?)?;
                    let count = matmul(&seen, &ops::astype(&holds, DType::BF16)?)?;
                    sums = ops::select(
                        &ops::astype(&count, DType::Bool)?,
                        &(&sums + infinity)?,
                        &sums,
                    )?;
                }
                Ok(sums)
            }
            Self::Signed => {
                let is_bad = ops::any(&ops::logical_not(&ops::isfinite(b)?)?, Some(&[-1]), true)?;
                let meets = ops::logical_and(seen, &matrix_transpose(&is_bad)?)?;
                let is_spoiled = ops::any(&meets, Some(&[-1]), true)?;
                ops::select(&is_spoiled, &number(f64::NAN), &matmul(a, &finite_part(b)?)?)
            }
        }
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        let [a, b, seen] = [0, 1, 2].map(|index| &saved.inputs[index]);
        let transposed = |pairs, rows| {
            Self::Signed.of(&matrix_transpose(pairs)?, rows, &matrix_transpose(seen)?)
        };
        each_wanted(wanted, |index| match (self, index) {
            (Self::Scores, 0) => Self::Signed.of(cotangent, b, seen),
            (Self::Scores, _) => transposed(cotangent, a),
            (_, 0) => Self::Scores.of(cotangent, b, seen),
            _ => transposed(a, cotangent),
        })
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        let [a, b, seen] = [0, 1, 2].map(|index| &saved.inputs[index]);
        let product = if let Self::Scores = self { Self::Scores } else { Self::Signed };
        sum_over_tangents(tangents, |index, t| match index {
            0 => product.of(t, b, seen),
            _ => product.of(a, t, seen),
        })
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        bind_all(*self, &spread_batches(inputs, batched)?)
    }
}
