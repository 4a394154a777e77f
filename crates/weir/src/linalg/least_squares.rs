//! The pseudo-inverse, and least squares.

use super::factors::{Factorization, factorize};
use super::{REAL, check_dtype, matmul3, widen};
use crate::ops::{self, matmul, matrix_transpose as transposed};
use crate::primitive::{Primitive, Saved, bind};
use crate::primitives::{
    Cotangents, align_batches, batch_length, bind_all, each_wanted, spread_batch, sum_over_tangents,
};
use crate::{Array, DType, Result};
use weir_ir::invalid;
use weir_ir::linalg::Vectors;
use weir_ir::shape::display;

/// Which singular values count as 0: those up to a share of the largest.
#[derive(Clone)]
struct Cutoff {
    name: &'static str,
    /// One for all matrices, or one for each, with a last axis of length 1.
    share: Array,
    /// If the program chose it: the share that rounding errors could explain.
    noise: Option<f64>,
}

/// Which of the falling values `s` are above a share of the first.
fn exceeds(s: &Array, share: &Array) -> Result<Array> {
    let last = s.ndim() - 1;
    ops::greater(s, &(ops::narrow(s, last, 0..s.shape()[last].min(1))? * share)?)
}

impl Cutoff {
    fn new(name: &'static str, share: f64, dtype: DType) -> Cutoff {
        Cutoff { name, share: Array::scalar(share, dtype), noise: None }
    }

    /// The two factors of the pseudo-inverse: `v` and `(u / s).T`.
    fn factors(&self, a: &Array) -> Result<[Array; 2]> {
        let [s, u, vt] = factorize(self.name, Factorization::Svd(Vectors::Reduced), a)?;
        let inverses = ops::keep(&exceeds(&s, &self.share)?, &ops::reciprocal(&s)?)?;
        Ok([transposed(&vt)?, transposed(&(u * ops::expand_dims(&inverses, &[-2])?)?)?])
    }

    /// What a change of `a` becomes once the values below the cutoff are taken out. Where those are
    /// more than rounding errors, they add to the turn of the vectors that stay. The map is its own
    /// transpose, and needs a gap only at the cutoff.
    fn truncated(&self, a: &Array, change: &Array) -> Result<Array> {
        let Some(noise) = self.noise else { return Ok(change.clone()) };
        let number = |value: f64| Array::scalar(value, a.dtype());
        let [s] = factorize(self.name, Factorization::Svd(Vectors::None), &ops::stop_gradient(a)?)?;
        let stays = exceeds(&s, &self.share)?;
        let is_cut = ops::logical_and(&exceeds(&s, &number(noise))?, &ops::logical_not(&stays)?)?;
        let has_cut = ops::expand_dims(&ops::any(&is_cut, Some(&[-1]), true)?, &[-1])?;
        // Elsewhere a matrix with distinct values stands in, whose vectors have a derivative.
        let [rows, columns] = ops::matrix_shape(self.name, a)?;
        let counts = ops::astype(&(ops::iota(&[columns], DType::I32)? + 1)?, a.dtype())?;
        let stand_in = (ops::eye(rows, columns, 0, a.dtype())? * counts)?;
        let a = ops::select(&has_cut, a, &stand_in)?;
        let [s, u, vt] = factorize(self.name, Factorization::Svd(Vectors::Reduced), &a)?;
        let (row, stays) = (ops::expand_dims(&s, &[-2])?, ops::expand_dims(&stays, &[-2])?);
        let column = transposed(&row)?;
        let straddles = ops::logical_and(&has_cut, &ops::not_equal(&stays, &transposed(&stays)?)?)?;
        let larger = ops::select(&straddles, &ops::maximum(&row, &column)?, &number(1.0))?;
        let ratio = (ops::keep(&straddles, &ops::minimum(&row, &column)?)? / larger)?;
        let turned = matmul3(&transposed(&u)?, change, &transposed(&vt)?)?;
        let gain = (&ratio / (1.0 - ops::square(&ratio)?)?)?;
        change + matmul3(&u, &(((&turned * ratio)? + transposed(&turned)?)? * gain)?, &vt)?
    }
}

/// A [`Cutoff`] but for its share, which a primitive takes as its second input.
#[derive(Clone, Copy)]
struct Settings(&'static str, Option<f64>);

impl Settings {
    fn with(self, share: &Array) -> Cutoff {
        Cutoff { name: self.0, share: share.clone(), noise: self.1 }
    }
}

/// Of matrices that are neither wide nor empty. Its derivative is that at a constant rank
/// (Golub and Pereyra, 1973), which needs no gaps between the singular values.
#[derive(Clone, Copy)]
struct PseudoInverse(Settings);

fn pseudo_inverse(a: &Array, cutoff: &Cutoff) -> Result<Array> {
    let [rows, columns] = ops::matrix_shape(cutoff.name, a)?;
    let of = |a| bind(PseudoInverse(Settings(cutoff.name, cutoff.noise)), &[a, &cutoff.share]);
    match rows < columns {
        _ if a.size() == 0 => transposed(a),
        true => transposed(&of(&transposed(a)?)?),
        false => of(a),
    }
}

impl Primitive for PseudoInverse {
    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        let [v, scaled] = self.0.with(inputs[1]).factors(inputs[0])?;
        transposed(&matmul(&transposed(&scaled)?, &transposed(&v)?)?)
    }

    // In both rules, each product is ordered so that it is no larger than the matrix.
    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        each_wanted(wanted, |_| {
            let (a, x, xt) = (&saved.inputs[0], saved.output, transposed(saved.output)?);
            let inner = matmul(cotangent, &xt)?;
            let left = matmul(&transposed(cotangent)?, &matmul(x, &xt)?)?;
            let right = matmul(&xt, &transposed(&inner)?)?;
            let whole = (&left - matmul(a, &matmul(x, &left)?)?)? + &right
                - matmul(&right, &matmul(x, a)?)?
                - matmul(&xt, &inner)?;
            self.0.with(&saved.inputs[1]).truncated(a, &whole?)
        })
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        sum_over_tangents(tangents, |_, tangent| {
            let (a, x) = (&saved.inputs[0], saved.output);
            let tangent = self.0.with(&saved.inputs[1]).truncated(a, tangent)?;
            let (inner, t) = (matmul(x, &tangent)?, transposed(&tangent)?);
            let left = matmul3(x, &transposed(x)?, &(&t - matmul3(&t, a, x)?)?)?;
            let right = matmul(&transposed(&inner)?, x)?;
            (left + &right)? - matmul3(x, a, &right)? - matmul(&inner, x)?
        })
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        let [a, share] = batch_with_share(inputs, batched)?;
        bind(*self, &[&a, &share])
    }

    fn saves_output(&self) -> bool {
        true
    }
}

/// Matrices and their shares, with the batch's axis first in both.
fn batch_with_share(inputs: &[Array], batched: &[bool]) -> Result<[Array; 2]> {
    let [a, share] = [0, 1].map(|index| &inputs[index]);
    let a = spread_batch(a, batched[0], batch_length(inputs, batched))?;
    let missing = if batched[1] { a.ndim() - 1 - share.ndim() } else { 0 };
    Ok([a, ops::insert_axes(share, batched[1].into(), missing)?])
}

/// `pinv(a) @ b`. Its inputs are `a`, a share that is one number, `b`, and the two factors of
/// `pinv(a)`, which count as constants.
///
/// Applying one factor after the other leaves a small residual, and the rules do so too. Those of the
/// pseudo-inverse would have errors that grow with the square of the condition number.
#[derive(Clone, Copy)]
struct LeastSquares(Settings);

impl LeastSquares {
    /// The solution for another `b`.
    fn solve(self, inputs: &[Array], b: &Array) -> Result<Array> {
        bind(self, &[&inputs[0], &inputs[1], b, &inputs[3], &inputs[4]])
    }

    /// The same with the transpose of `a`.
    fn solve_transposed(self, inputs: &[Array], b: &Array) -> Result<Array> {
        let [a, left, right] = [0, 4, 3].map(|index| transposed(&inputs[index]));
        bind(self, &[&a?, &inputs[1], b, &left?, &right?])
    }
}

impl Primitive for LeastSquares {
    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        matmul(inputs[3], &matmul(inputs[4], inputs[2])?)
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        let Saved { inputs, output: x, .. } = *saved;
        let (a, b, of_b) = (&inputs[0], &inputs[2], self.solve_transposed(inputs, cotangent)?);
        let outer = |left: &Array, right: &Array| matmul(left, &transposed(right)?);
        each_wanted(wanted, |index| {
            if index == 2 {
                return Ok(of_b.clone());
            }
            let of_residual = outer(&(b - matmul(a, x)?)?, &self.solve(inputs, &of_b)?)?;
            let in_null_space = (cotangent - matmul(&transposed(a)?, &of_b)?)?;
            let of_null_space = outer(&self.solve_transposed(inputs, x)?, &in_null_space)?;
            let whole = (of_residual + of_null_space - outer(&of_b, x)?)?;
            self.0.with(&inputs[1]).truncated(a, &whole)
        })
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        let Saved { inputs, output: x, .. } = *saved;
        let (a, b) = (&inputs[0], &inputs[2]);
        sum_over_tangents(tangents, |index, tangent| {
            if index == 2 {
                return self.solve(inputs, tangent);
            }
            let tangent = self.0.with(&inputs[1]).truncated(a, tangent)?;
            let moved = |by: &Array| matmul(&transposed(&tangent)?, by);
            let of_residual = self.solve_transposed(inputs, &moved(&(b - matmul(a, x)?)?)?)?;
            let turn = moved(&self.solve_transposed(inputs, x)?)?;
            let right = (of_residual - matmul(&tangent, x)? - matmul(a, &turn)?)?;
            self.solve(inputs, &right)? + turn
        })
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        let mut aligned = align_batches(inputs, batched)?;
        aligned[1] = inputs[1].clone();
        bind_all(*self, &aligned)
    }

    fn saves_output(&self) -> bool {
        true
    }
}

fn least_squares(a: &Array, b: &Array, cutoff: &Cutoff) -> Result<Array> {
    if a.size() == 0 {
        return matmul(&transposed(a)?, b);
    }
    let [v, scaled] = cutoff.factors(&ops::stop_gradient(a)?)?;
    bind(LeastSquares(Settings(cutoff.name, cutoff.noise)), &[a, &cutoff.share, b, &v, &scaled])
}

/// The share of the largest singular value that rounding errors can explain.
fn rounding(name: &str, a: &Array) -> Result<f64> {
    let [rows, columns] = ops::matrix_shape(name, a)?;
    let longest = rows.max(columns) as f64;
    Ok(match a.dtype() {
        DType::F64 => longest * f64::EPSILON,
        // That worst case would drop the rank of a tall matrix that is well conditioned.
        _ => longest.min(8.0 + longest.sqrt()) * f64::from(f32::EPSILON),
    })
}

/// The pseudo-inverse. Singular values that rounding errors could explain count as 0.
pub fn pinv(a: &Array) -> Result<Array> {
    check_dtype("pinv", a.dtype(), REAL)?;
    pseudo_inverse(a, &Cutoff::new("pinv", 10.0 * rounding("pinv", a)?, a.dtype()))
}

/// Like [`pinv`]. Singular values up to `cutoff` times the largest count as 0. It broadcasts with
/// the batch.
pub fn pinv_with_cutoff(a: &Array, cutoff: &Array) -> Result<Array> {
    const NAME: &str = "pinv";
    check_dtype(NAME, a.dtype(), REAL)?;
    let noise = Some(rounding(NAME, a)?);
    let share = ops::expand_dims(&ops::astype(&ops::stop_gradient(cutoff)?, a.dtype())?, &[-1])?;
    let shape = ops::broadcast_pair(NAME, a.shape(), &[share.shape(), &[1]].concat())?;
    pseudo_inverse(&ops::broadcast_to(a, &shape)?, &Cutoff { name: NAME, share, noise })
}

/// The shortest `x` that brings `a @ x` nearest to `b`, which is a vector or a stack of matrices.
/// After it come each column's sum of squared residuals, the int32 rank, and the singular values.
///
/// Singular values up to `cutoff` times the largest count as 0. By default, those do that rounding
/// errors could explain.
pub fn lstsq(a: &Array, b: &Array, cutoff: Option<f64>) -> Result<[Array; 4]> {
    const NAME: &str = "lstsq";
    let ([rows, _], dtype) = (ops::matrix_shape(NAME, a)?, ops::common(a, b));
    check_dtype(NAME, dtype, REAL)?;
    let usual = rounding(NAME, &ops::astype(a, ops::inexact(a.dtype()))?)?;
    let (noise, cutoff) = (cutoff.map(|_| usual), cutoff.unwrap_or(usual));
    if b.shape().get(b.ndim().saturating_sub(2)) != Some(&rows) {
        let (a, b) = (display(a.shape()), display(b.shape()));
        return Err(invalid!(
            "[{NAME}] A matrix of shape {a} needs {rows} rows on the right: {b}."
        ));
    } else if cutoff.is_nan() || cutoff < 0.0 {
        return Err(invalid!("[{NAME}] The cutoff must be 0 or more, not {cutoff}."));
    }
    let _scope = crate::device::scope_for(DType::F64);
    let (cutoff, a) = (Cutoff { noise, ..Cutoff::new(NAME, cutoff, DType::F64) }, widen(a)?);
    let right = widen(&if b.ndim() == 1 { ops::expand_dims(b, &[-1])? } else { b.clone() })?;
    let mut x = least_squares(&a, &right, &cutoff)?;
    let residuals = ops::sum(&ops::square(&(right - matmul(&a, &x)?)?)?, Some(&[-2]), false)?;
    if b.ndim() == 1 {
        x = ops::squeeze(&x, Some(&[-1]))?;
    }
    let [s] = factorize(NAME, Factorization::Svd(Vectors::None), &a)?;
    let rank = ops::sum(&exceeds(&s, &cutoff.share)?, Some(&[-1]), false)?;
    let rank = ops::astype(&rank, DType::I32)?;
    Ok([ops::astype(&x, dtype)?, ops::astype(&residuals, dtype)?, rank, ops::astype(&s, dtype)?])
}
