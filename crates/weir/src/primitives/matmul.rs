//! Matrix multiplication (GEMM), and its rules.

use super::{Cotangents, align_batches, each_wanted, sum_over_tangents};
use crate::ops::{self, matmul, matrix_transpose};
use crate::primitive::{Primitive, Saved};
use crate::{Array, Result};
use weir_ir::{Prim, RowTiling};

/// `a @ b` of two inputs, or `alpha * (a @ b) + beta * c` of three. All have one inexact dtype,
/// `a` and `b` have at least two axes, and `c` broadcasts to the product.
#[derive(Clone, Copy)]
pub(crate) struct MatMul {
    pub alpha: f64,
    pub beta: f64,
}

impl MatMul {
    pub const PLAIN: MatMul = MatMul { alpha: 1.0, beta: 0.0 };

    /// `alpha * (a @ b)`, rounded once: the plain product may not fit in 16 bits.
    fn scaled(self, a: &Array, b: &Array) -> Result<Array> {
        if self.alpha == 1.0 {
            matmul(a, b)
        } else {
            ops::addmm(&Array::scalar(0, a.dtype()), a, b, self.alpha, 0.0)
        }
    }

    /// `beta * c`.
    fn addend(self, c: &Array) -> Result<Array> {
        if self.beta == 1.0 { Ok(c.clone()) } else { ops::widen(c)? * self.beta }
    }
}

/// Whether the addend is the bias of a product as wide as logits are. Its gradient is then a product
/// too, which the planner can sum a few rows at a time, as it cannot a reduction.
fn is_wide_bias(inputs: &[Array]) -> bool {
    let (&[rows, k], &[_, n]) = (inputs[0].shape(), inputs[1].shape()) else { return false };
    inputs[2].shape() == [n] && rows.min(n) >= 1024 && n >= RowTiling::MIN_ASPECT * k
}

fn hermitian(a: &Array) -> Result<Array> {
    matrix_transpose(&ops::conjugate(a)?)
}

impl Primitive for MatMul {
    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        let (a, b) = (inputs[0].shape(), inputs[1].shape());
        let mut shape = ops::broadcast_pair("matmul", &a[..a.len() - 2], &b[..b.len() - 2])?;
        shape.extend([a[a.len() - 2], b[b.len() - 1]]);
        let prim = match inputs.len() {
            2 => Prim::MatMul,
            _ => Prim::AddMM { alpha: self.alpha.to_bits(), beta: self.beta.to_bits() },
        };
        Array::record(prim, &[], inputs, shape, inputs[0].dtype())
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        let (a, b) = (&saved.inputs[0], &saved.inputs[1]);
        each_wanted(wanted, |index| match index {
            // The gradient of a transpose is column-major, and so that of its source is row-major.
            0 if saved.is_transpose[0] => {
                matrix_transpose(&self.scaled(&ops::conjugate(b)?, &matrix_transpose(cotangent)?)?)
            }
            1 if saved.is_transpose[1] => {
                matrix_transpose(&self.scaled(&matrix_transpose(cotangent)?, &ops::conjugate(a)?)?)
            }
            0 => self.scaled(cotangent, &hermitian(b)?),
            1 => self.scaled(&hermitian(a)?, cotangent),
            _ if self.beta == 1.0 && is_wide_bias(saved.inputs) => {
                let ones = ops::ones(&[a.shape()[0], 1], cotangent.dtype())?;
                ops::reshape_to(
                    &matmul(&matrix_transpose(cotangent)?, &ones)?,
                    saved.inputs[2].shape(),
                )
            }
            _ => self.addend(cotangent),
        })
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        sum_over_tangents(tangents, |index, t| match index {
            0 => self.scaled(t, &saved.inputs[1]),
            1 => self.scaled(&saved.inputs[0], t),
            _ => self.addend(t),
        })
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        let inputs = align_batches(inputs, batched)?;
        match &inputs[..] {
            [a, b, c] if batched[0] || batched[1] => ops::addmm(c, a, b, self.alpha, self.beta),
            [a, b, c] => ops::astype(&(self.scaled(a, b)? + self.addend(c)?)?, c.dtype()),
            _ => matmul(&inputs[0], &inputs[1]),
        }
    }

    fn saves_input(&self, index: usize, wanted: &[bool]) -> bool {
        index < 2 && wanted[1 - index]
    }
}
