//! The derivatives of `eigh` and `svd` (Giles, "An extended collection of matrix derivative
//! results", 2008; Townsend, "Differentiating the singular value decomposition", 2016).
//!
//! Vectors whose values repeat have no derivative, and one that needs it fails. Where a
//! factorization leaves a choice, as of a complex vector's phase or the extra columns of a full SVD,
//! tangents make no turn within that choice, and a cotangent that depends on it fails.

use super::{adjoint, lower_half, matmul3, rounding_noise};
use crate::ops::{self, keep, logical_and, logical_not, logical_or, matmul};
use crate::primitive::{Primitive, Saved, bind};
use crate::primitives::after::require;
use crate::primitives::{Cotangents, bind_all, spread_batches, sum_over_tangents};
use crate::{Array, DType, Result};

const EIGH_REPEATS: &str =
    "[eigh] There is no derivative of eigenvectors whose eigenvalues repeat.";
const EIGH_PHASE: &str = "[eigh] There is no derivative of a function of the eigenvectors' phases.";
const EIGH_TWICE: &str = "[eigh] There is no second derivative where eigenvalues repeat.";
const SVD_TWICE: &str =
    "[svd] There is no second derivative where singular values repeat or are 0.";
const SVD_REPEATS: &str =
    "[svd] There is no derivative of vectors whose singular values repeat or are 0.";
const SVD_CHOICE: &str =
    "[svd] There is no derivative of a function of the extra vectors' basis, or of phases.";
const QR_CHOICE: &str = "[qr] There is no derivative of a function of the extra columns' basis.";

/// The share of a cotangent that may be the rounding errors of float32.
const NOISE: f64 = 1e-3;

fn as_row(values: &Array) -> Result<Array> {
    ops::expand_dims(values, &[-2])
}

fn as_column(values: &Array) -> Result<Array> {
    ops::expand_dims(values, &[-1])
}

fn is_diagonal(side: usize) -> Result<Array> {
    ops::eye(side, side, 0, DType::Bool)
}

fn diagonal(a: &Array) -> Result<Array> {
    ops::diagonal(a, 0, -2, -1)
}

fn diagonal_matrix(values: &Array) -> Result<Array> {
    keep(&is_diagonal(values.shape()[values.ndim() - 1])?, &as_row(values)?)
}

/// `a` plus its adjoint, and `a` less its adjoint.
fn hermitian_and_skew(a: &Array) -> Result<[Array; 2]> {
    let mirrored = adjoint(a)?;
    Ok([(a + &mirrored)?, (a - &mirrored)?])
}

/// The largest magnitude in each matrix, whose axes are kept.
fn largest(a: &Array) -> Result<Array> {
    ops::max(&ops::abs(&ops::stop_gradient(a)?)?, Some(&[-2, -1]), true)
}

/// Where `part` is more than the rounding errors of `whole` explain.
fn stands_out(part: &Array, whole: &Array) -> Result<Array> {
    ops::greater(&ops::abs(part)?, &(largest(whole)? * NOISE)?)
}

/// A row that tells which columns are not all zeros.
fn used_columns(a: &Array) -> Result<Array> {
    ops::any(a, Some(&[-2]), true)
}

/// Which vectors a function uses, by their cotangents. If it has none at all, its slope by them is only
/// 0 at this point, as for `v @ diag(log(w)) @ v.T` at the identity, so any may be in use.
fn used_vectors(columns: Array) -> Result<Array> {
    logical_or(&columns, &logical_not(&ops::any(&columns, None, false)?)?)
}

/// `value`, which fails if a flag is set.
fn unless(name: &'static str, flags: &Array, value: &Array) -> Result<Array> {
    require(name, &logical_not(flags)?, value)
}

/// A derivative of the values, whose own derivative fails if a flag in the second input is set.
/// Where values repeat, that one is 0 / 0, which a cotangent of zeros would otherwise hide.
#[derive(Clone, Copy)]
struct LastDerivative(&'static str);

impl Primitive for LastDerivative {
    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        Ok(inputs[0].clone())
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, _wanted: &[bool]) -> Cotangents {
        Ok(vec![Some(unless(self.0, &saved.inputs[1], cotangent)?), None])
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        sum_over_tangents(tangents, |_, tangent| unless(self.0, &saved.inputs[1], tangent))
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        bind_all(*self, &spread_batches(inputs, batched)?)
    }

    fn saves_input(&self, index: usize, _wanted: &[bool]) -> bool {
        index == 1
    }
}

/// Eigenvalues or singular values.
struct Spectrum {
    row: Array,
    column: Array,
    /// The size of their rounding errors.
    tolerance: Array,
}

impl Spectrum {
    fn new(values: &Array, vectors: &Array) -> Result<Spectrum> {
        let (row, column) = (as_row(values)?, as_column(values)?);
        let share = rounding_noise(vectors.dtype(), vectors.shape()[vectors.ndim() - 2]);
        Ok(Spectrum { tolerance: (largest(&row)? * share)?, row, column })
    }

    fn is_zero(&self, divisor: &Array) -> Result<Array> {
        ops::less_equal(&ops::abs(divisor)?, &self.tolerance)
    }

    /// `a / divisor`, and 0 where the divisor is.
    fn over(&self, a: &Array, divisor: &Array) -> Result<Array> {
        ops::xdivy(&keep(&logical_not(&self.is_zero(divisor)?)?, a)?, divisor)
    }

    fn gaps(&self) -> Result<Array> {
        &self.row - &self.column
    }

    fn sums(&self) -> Result<Array> {
        &self.row + &self.column
    }

    /// Which pairs of values are equal.
    fn repeats(&self) -> Result<Array> {
        let side = self.row.shape()[self.row.ndim() - 1];
        logical_and(&self.is_zero(&self.gaps()?)?, &logical_not(&is_diagonal(side)?)?)
    }

    /// The equal pairs that a function tells apart: by a vector that it `uses`, or by their values,
    /// as `v @ diag(w) @ v.T` does where `w` is 0.
    fn told_apart(&self, uses: &Array, of_values: Option<&Array>) -> Result<Array> {
        let mut differ = uses.clone();
        if let Some(of_values) = of_values {
            let row = as_row(of_values)?;
            let by_value = stands_out(&(&row - as_column(of_values)?)?, &row)?;
            differ = logical_or(&differ, &by_value)?;
        }
        logical_and(&self.repeats()?, &differ)
    }
}

/// The tangents of the eigenvalues `w` and the eigenvectors `v`, from that of the lower triangle.
pub(super) fn eigh_jvp([w, v]: [&Array; 2], tangent: &Array) -> Result<Vec<Array>> {
    let spectrum = Spectrum::new(w, v)?;
    let [whole, _] = hermitian_and_skew(&lower_half(tangent)?)?;
    let turned = matmul3(&adjoint(v)?, &whole, v)?;
    let of_vectors = matmul(v, &spectrum.over(&turned, &spectrum.gaps()?)?)?;
    let splits = logical_and(&spectrum.repeats()?, &turned)?;
    let of_values = ops::real(&diagonal(&turned)?)?;
    let of_values = bind(LastDerivative(EIGH_TWICE), &[&of_values, &spectrum.repeats()?])?;
    Ok(vec![of_values, unless(EIGH_REPEATS, &splits, &of_vectors)?])
}

/// The cotangent of the lower triangle. At least one of the two is given.
pub(super) fn eigh_vjp([w, v]: [&Array; 2], [of_w, of_v]: [Option<&Array>; 2]) -> Result<Array> {
    let spectrum = Spectrum::new(w, v)?;
    let mut left = match of_w {
        Some(of_w) => {
            bind(LastDerivative(EIGH_TWICE), &[&(v * as_row(of_w)?)?, &spectrum.repeats()?])?
        }
        None => ops::zeros_like(v)?,
    };
    if let Some(of_v) = of_v {
        let turned = matmul(&adjoint(v)?, of_v)?;
        left = (left + matmul(v, &spectrum.over(&turned, &spectrum.gaps()?)?)?)?;
        let splits = spectrum.told_apart(&used_vectors(used_columns(of_v)?)?, of_w)?;
        left = unless(EIGH_REPEATS, &splits, &left)?;
        if v.dtype() == DType::C64 {
            let of_phases = ops::imag(&as_row(&diagonal(&turned)?)?)?;
            left = unless(EIGH_PHASE, &stands_out(&of_phases, of_v)?, &left)?;
        }
    }
    lower_half(&hermitian_and_skew(&matmul(&left, &adjoint(v)?)?)?[0])
}

/// The SVD of a matrix that is not wide. That of a wide one is the SVD of its adjoint.
pub(super) struct Svd {
    spectrum: Spectrum,
    /// The left vectors that have a singular value, and those of a full SVD that have none.
    u: Array,
    extra: Option<Array>,
    v: Array,
    is_tall: bool,
    is_adjoint: bool,
}

/// The first `count` columns, and the others if there are any.
fn split_columns(a: &Array, count: usize) -> Result<(Array, Option<Array>)> {
    let (last, columns) = (a.ndim() - 1, a.shape()[a.ndim() - 1]);
    let rest = (columns > count).then(|| ops::narrow(a, last, count..columns));
    Ok((ops::narrow(a, last, 0..count)?, rest.transpose()?))
}

impl Svd {
    pub fn new([s, u, vt]: [&Array; 3]) -> Result<Svd> {
        let (rows, columns) = (u.shape()[u.ndim() - 2], vt.shape()[vt.ndim() - 1]);
        let (is_adjoint, v) = (rows < columns, adjoint(vt)?);
        let (long, v) = if is_adjoint { (v, u.clone()) } else { (u.clone(), v) };
        let (u, extra) = split_columns(&long, rows.min(columns))?;
        let spectrum = Spectrum::new(s, &u)?;
        Ok(Svd { spectrum, u, extra, v, is_tall: rows != columns, is_adjoint })
    }

    fn oriented(&self, a: &Array) -> Result<Array> {
        if self.is_adjoint { adjoint(a) } else { Ok(a.clone()) }
    }

    /// Which vectors are free since their value is 0. A real square matrix leaves only a sign free.
    fn free_vectors(&self) -> Result<Array> {
        let has_room = Array::scalar(self.is_tall || self.u.dtype() == DType::C64, DType::Bool);
        logical_and(&self.spectrum.is_zero(&self.spectrum.row)?, &has_room)
    }

    fn last_derivative(&self, of_values: &Array) -> Result<Array> {
        let flags = logical_or(&self.spectrum.repeats()?, &self.free_vectors()?)?;
        bind(LastDerivative(SVD_TWICE), &[of_values, &flags])
    }

    /// The tangents of `s`, `u` and `vt`.
    pub fn jvp(&self, tangent: &Array) -> Result<Vec<Array>> {
        let Svd { spectrum, u, v, .. } = self;
        let moved = matmul(&self.oriented(tangent)?, v)?;
        let turned = matmul(&adjoint(u)?, &moved)?;
        let [hermitian, skew] = hermitian_and_skew(&(&turned * 0.5)?)?;
        let shared = spectrum.over(&hermitian, &spectrum.gaps()?)?;
        let opposed = spectrum.over(&skew, &spectrum.sums()?)?;
        let mut of_u = matmul(u, &(&shared + &opposed)?)?;
        let of_v = matmul(v, &(shared - opposed)?)?;
        if self.is_tall {
            of_u = (of_u + spectrum.over(&(&moved - matmul(u, &turned)?)?, &spectrum.row)?)?;
        }
        if let Some(extra) = &self.extra {
            let of_extra = (-matmul(u, &matmul(&adjoint(&of_u)?, extra)?)?)?;
            of_u = ops::concatenate(&[of_u, of_extra], Some(-1))?;
        }
        let splits = logical_or(
            &logical_and(&spectrum.repeats()?, &turned)?,
            &logical_and(&self.free_vectors()?, &used_columns(&moved)?)?,
        )?;
        let (of_u, of_v) = if self.is_adjoint { (of_v, of_u) } else { (of_u, of_v) };
        Ok(vec![
            self.last_derivative(&ops::real(&diagonal(&turned)?)?)?,
            unless(SVD_REPEATS, &splits, &of_u)?,
            unless(SVD_REPEATS, &splits, &adjoint(&of_v)?)?,
        ])
    }

    /// The matrix's cotangent, from that of `s` alone.
    pub fn values_vjp(&self, of_s: &Array) -> Result<Array> {
        let left = self.last_derivative(&(&self.u * as_row(of_s)?)?)?;
        self.oriented(&matmul(&left, &adjoint(&self.v)?)?)
    }

    /// The matrix's cotangent.
    pub fn vjp(&self, [of_s, of_u, of_vt]: [&Array; 3]) -> Result<Array> {
        let Svd { spectrum, u, v, .. } = self;
        let of_v = adjoint(of_vt)?;
        let (of_long, of_v) = if self.is_adjoint { (&of_v, of_u) } else { (of_u, &of_v) };
        let (mut of_u, of_extra) = split_columns(of_long, v.shape()[v.ndim() - 1])?;
        let uses = logical_or(&used_columns(&of_u)?, &used_columns(of_v)?)?;
        let mut choices = Vec::new();
        if let Some((extra, of_extra)) = self.extra.as_ref().zip(of_extra) {
            of_u = (of_u - matmul(extra, &matmul(&adjoint(&of_extra)?, u)?)?)?;
            choices.push(turns_basis(extra, &of_extra)?);
        }
        let (by_u, by_v) = (matmul(&adjoint(u)?, &of_u)?, matmul(&adjoint(v)?, of_v)?);
        let both = (&by_u + &by_v)?;
        if u.dtype() == DType::C64 {
            let of_phases = ops::imag(&as_row(&diagonal(&both)?)?)?;
            choices.push(stands_out(&of_phases, &(largest(of_long)? + largest(of_v)?)?)?);
        }
        let [shared, _] = hermitian_and_skew(&spectrum.over(&both, &spectrum.gaps()?)?)?;
        let [_, opposed] =
            hermitian_and_skew(&spectrum.over(&(&by_u - by_v)?, &spectrum.sums()?)?)?;
        let mut left = matmul(u, &(((shared + opposed)? * 0.5)? + diagonal_matrix(of_s)?)?)?;
        if self.is_tall {
            left = (left + spectrum.over(&(&of_u - matmul(u, &by_u)?)?, &spectrum.row)?)?;
        }
        let splits = logical_or(
            &spectrum.told_apart(&used_vectors(uses.clone())?, Some(of_s))?,
            &logical_and(&self.free_vectors()?, &logical_or(&uses, &used_columns(&of_u)?)?)?,
        )?;
        left = unless(SVD_REPEATS, &splits, &left)?;
        left = choices.iter().try_fold(left, |left, flags| unless(SVD_CHOICE, flags, &left))?;
        self.oriented(&matmul(&left, &adjoint(v)?)?)
    }
}

/// Its second input, which is a basis of the orthogonal complement of the orthonormal columns of its
/// first. Its derivatives are those of a full SVD's extra vectors.
#[derive(Clone, Copy)]
pub(super) struct Complement;

impl Primitive for Complement {
    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        Ok(inputs[1].clone())
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, _wanted: &[bool]) -> Cotangents {
        let (columns, extra) = (&saved.inputs[0], saved.output);
        let of_columns = (-matmul(extra, &matmul(&adjoint(cotangent)?, columns)?)?)?;
        Ok(vec![Some(unless(QR_CHOICE, &turns_basis(extra, cotangent)?, &of_columns)?), None])
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        sum_over_tangents(tangents, |_, tangent| {
            ops::negative(&matmul(&saved.inputs[0], &matmul(&adjoint(tangent)?, saved.output)?)?)
        })
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        bind_all(*self, &spread_batches(inputs, batched)?)
    }

    fn saves_output(&self) -> bool {
        true
    }
}

/// Flags that are set unless `adjoint(basis) @ cotangent` is Hermitian, as it is for a function of
/// the span alone. That product would cost more than the SVD, so one vector probes it (Freivalds).
fn turns_basis(basis: &Array, cotangent: &Array) -> Result<Array> {
    let places = ops::iota(&[basis.shape()[basis.ndim() - 1], 1], DType::U32)?;
    let probe = ops::astype(&ops::cos(&places)?, basis.dtype())?;
    let (basis, cotangent) = (ops::stop_gradient(basis)?, ops::stop_gradient(cotangent)?);
    let through = |a: &Array, b: &Array| matmul(&adjoint(a)?, &matmul(b, &probe)?);
    stands_out(&(through(&basis, &cotangent)? - through(&cotangent, &basis)?)?, &cotangent)
}
