//! Factorizations.

use super::solve::solve_with;
use super::spectral::{Complement, Svd, eigh_jvp, eigh_vjp};
use super::triangular::{lu_factors, lu_jvp, lu_vjp, qr_jvp, qr_vjp};
use super::{
    REAL, REAL_OR_COMPLEX, adjoint, check_dtype, lower_half, record, results_of, side, widen,
};
use crate::primitive::{Primitive, Saved, SavedTuple, TuplePrimitive, bind, bind_tuple};
use crate::primitives::{Cotangents, bind_all, each_wanted, sum_over_tangents};
use crate::{Array, DType, Error, Result, ops};
use weir_ir::linalg::{LinalgOp, Vectors};
use weir_ir::{Shape, invalid};

/// The half of a square matrix that is read, with the diagonal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Triangle {
    Lower,
    Upper,
}

impl Triangle {
    pub(super) fn flipped(self) -> Triangle {
        if self == Triangle::Lower { Triangle::Upper } else { Triangle::Lower }
    }

    /// Zeroes the other half.
    pub(super) fn keep(self, a: &Array) -> Result<Array> {
        if self == Triangle::Lower { ops::tril(a, 0) } else { ops::triu(a, 0) }
    }

    /// Makes this half the lower one, or else undoes that.
    pub(super) fn lowered(self, a: &Array) -> Result<Array> {
        if self == Triangle::Lower { Ok(a.clone()) } else { adjoint(a) }
    }
}

/// A [`LinalgOp`] without the sizes and the dtype, which its input gives.
#[derive(Clone, Copy)]
pub(super) enum Factorization {
    Cholesky,
    Lu,
    Qr,
    Svd(Vectors),
    Eigh { vectors: bool },
    Eig { vectors: bool },
}

#[derive(Clone, Copy)]
struct Factorize {
    name: &'static str,
    kind: Factorization,
}

impl Factorize {
    fn no_derivative(&self) -> Error {
        invalid!("[{}] This factorization has no derivative.", self.name)
    }

    /// The same with vectors, if it has only values: their derivative needs the vectors.
    fn with_vectors(&self) -> Option<Factorize> {
        let kind = match self.kind {
            Factorization::Svd(Vectors::None) => Factorization::Svd(Vectors::Reduced),
            Factorization::Eigh { vectors: false } => Factorization::Eigh { vectors: true },
            _ => return None,
        };
        Some(Factorize { kind, ..*self })
    }

    /// The factors that its derivatives use.
    fn factors(&self, saved: &SavedTuple) -> Result<Vec<Array>> {
        match self.with_vectors() {
            Some(whole) => bind_tuple(whole, saved.inputs),
            None => Ok(saved.outputs.to_vec()),
        }
    }
}

impl TuplePrimitive for Factorize {
    fn lower(&self, inputs: &[&Array]) -> Result<Vec<Array>> {
        let (name, a) = (self.name, inputs[0]);
        let [rows, columns] = ops::matrix_shape(name, a)?;
        let op = match self.kind {
            Factorization::Cholesky => LinalgOp::Cholesky { side: rows },
            Factorization::Lu => LinalgOp::Lu { rows, columns },
            Factorization::Qr => LinalgOp::Qr { rows, columns },
            Factorization::Svd(vectors) => LinalgOp::Svd { name, rows, columns, vectors },
            Factorization::Eigh { vectors } => LinalgOp::Eigh { name, side: rows, vectors },
            Factorization::Eig { vectors } => LinalgOp::Eig { name, side: rows, vectors },
        };
        if a.size() > 0 {
            return record(op, inputs);
        }
        // What is not empty itself is an identity: the order of rows, or a full set of vectors.
        let identity = |(shape, dtype): (Shape, DType)| match shape[..] {
            _ if shape.contains(&0) => ops::zeros(&shape, dtype),
            [.., side] if shape.len() == a.ndim() => {
                ops::broadcast_to(&ops::eye(side, side, 0, dtype)?, &shape)
            }
            _ => ops::broadcast_to(&ops::iota(&[rows], dtype)?, &shape),
        };
        results_of(op, a).into_iter().map(identity).collect()
    }

    fn vjp(&self, saved: &SavedTuple, cotangents: &[Option<Array>]) -> Cotangents {
        if saved.inputs[0].size() == 0 {
            return Ok(vec![None]);
        }
        let all = saved.or_zeros(cotangents)?;
        let has_only_values = cotangents[1..].iter().all(Option::is_none);
        let cotangent = match (self.kind, &self.factors(saved)?[..]) {
            (Factorization::Lu, [both, _, order]) => lu_vjp([both, order], &all[0]),
            (Factorization::Qr, [q, r]) => qr_vjp([q, r], [&all[0], &all[1]]),
            (Factorization::Svd(_), [s, u, vt]) => match has_only_values {
                true => Svd::new([s, u, vt])?.values_vjp(&all[0]),
                false => Svd::new([s, u, vt])?.vjp([&all[0], &all[1], &all[2]]),
            },
            (Factorization::Eigh { .. }, [w, v]) => {
                eigh_vjp([w, v], [0, 1].map(|index| cotangents.get(index)?.as_ref()))
            }
            _ => Err(self.no_derivative()),
        };
        Ok(vec![Some(cotangent?)])
    }

    fn jvp(&self, saved: &SavedTuple, tangents: &[Option<Array>]) -> Result<Vec<Option<Array>>> {
        let found = match (self.kind, &self.factors(saved)?[..], &tangents[0]) {
            _ if saved.inputs[0].size() == 0 => Vec::new(),
            (Factorization::Lu, [both, _, order], Some(t)) => vec![lu_jvp([both, order], t)?],
            (Factorization::Qr, [q, r], Some(t)) => qr_jvp([q, r], t)?,
            (Factorization::Svd(_), [s, u, vt], Some(t)) => Svd::new([s, u, vt])?.jvp(t)?,
            (Factorization::Eigh { .. }, [w, v], Some(t)) => eigh_jvp([w, v], t)?,
            _ => return Err(self.no_derivative()),
        };
        Ok((0..saved.outputs.len()).map(|index| found.get(index).cloned()).collect())
    }

    fn batch(&self, inputs: &[Array], _batched: &[bool]) -> Result<Vec<Array>> {
        bind_tuple(*self, inputs)
    }

    fn saved_inputs(&self, wanted: &[bool]) -> Vec<bool> {
        vec![!self.saves_outputs(); wanted.len()]
    }

    fn saves_outputs(&self) -> bool {
        self.with_vectors().is_none()
    }
}

/// The first factors of a factorization.
pub(super) fn factorize<const N: usize>(
    name: &'static str,
    kind: Factorization,
    a: &Array,
) -> Result<[Array; N]> {
    let factors = bind_tuple(Factorize { name, kind }, [a])?;
    Ok(std::array::from_fn(|index| factors[index].clone()))
}

/// The lower factor, as a function of the lower triangle.
#[derive(Clone, Copy)]
struct Cholesky;

impl Cholesky {
    /// `inv(t) @ (middle + middle.T) @ inv(t).T`.
    fn sandwich(t: &Array, triangle: Triangle, middle: &Array) -> Result<Array> {
        let once = solve_with("cholesky", t, &(middle + adjoint(middle)?)?, Some(triangle))?;
        solve_with("cholesky", t, &adjoint(&once)?, Some(triangle))
    }
}

impl Primitive for Cholesky {
    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        factorize("cholesky", Factorization::Cholesky, inputs[0]).map(|[factor]| factor)
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        each_wanted(wanted, |_| {
            let upper = adjoint(saved.output)?;
            let middle = lower_half(&ops::matmul(&upper, cotangent)?)?;
            lower_half(&Self::sandwich(&upper, Triangle::Upper, &middle)?)
        })
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        sum_over_tangents(tangents, |_, tangent| {
            let middle = Self::sandwich(saved.output, Triangle::Lower, &lower_half(tangent)?)?;
            ops::matmul(saved.output, &lower_half(&middle)?)
        })
    }

    fn batch(&self, inputs: &[Array], _batched: &[bool]) -> Result<Array> {
        bind_all(*self, inputs)
    }

    fn saves_input(&self, _index: usize, _wanted: &[bool]) -> bool {
        false
    }

    fn saves_output(&self) -> bool {
        true
    }
}

/// The `l` of `a = l @ l.T`, or its transpose, for a positive definite `a`.
pub fn cholesky(a: &Array, triangle: Triangle) -> Result<Array> {
    check_dtype("cholesky", a.dtype(), REAL)?;
    side("cholesky", a)?;
    triangle.lowered(&bind(Cholesky, &[&triangle.lowered(a)?])?)
}

/// `[order, l, u]`, where row `i` of `a` is row `order[i]` of `l @ u`.
pub fn lu(a: &Array) -> Result<[Array; 3]> {
    check_dtype("lu", a.dtype(), REAL)?;
    let [both, _, order] = factorize("lu", Factorization::Lu, a)?;
    let [lower, upper] = lu_factors(&both)?;
    Ok([order, lower, upper])
}

/// The factors of [`lu`] in one matrix, and the row that each row in turn was swapped with.
pub fn lu_factor(a: &Array) -> Result<[Array; 2]> {
    check_dtype("lu_factor", a.dtype(), REAL)?;
    factorize("lu_factor", Factorization::Lu, a)
}

/// `[q, r]`, where `q` has orthonormal columns and `r` is upper triangular, both as small as can be.
pub fn qr(a: &Array) -> Result<[Array; 2]> {
    check_dtype("qr", a.dtype(), REAL)?;
    factorize("qr", Factorization::Qr, a)
}

/// Like [`qr`], with a square `q`, and an `r` of the shape of `a`.
pub fn qr_complete(a: &Array) -> Result<[Array; 2]> {
    let ([q, r], [rows, columns]) = (qr(a)?, ops::matrix_shape("qr", a)?);
    if rows <= columns {
        return Ok([q, r]);
    }
    let zeros =
        |matrix: [usize; 2]| ops::zeros(&[&a.shape()[..a.ndim() - 2], &matrix].concat(), a.dtype());
    let padded = [ops::stop_gradient(&q)?, zeros([rows, rows - columns])?];
    let [square, _] = qr(&ops::concatenate(&padded, Some(-1))?)?;
    let extra = bind(Complement, &[&q, &ops::narrow(&square, a.ndim() - 1, columns..rows)?])?;
    let r = ops::concatenate(&[r, zeros([rows - columns, columns])?], Some(-2))?;
    Ok([ops::concatenate(&[q, extra], Some(-1))?, r])
}

/// `[u, s, vt]`: square unitary matrices, and between them the singular values, largest first.
pub fn svd(a: &Array) -> Result<[Array; 3]> {
    check_dtype("svd", a.dtype(), REAL_OR_COMPLEX)?;
    let [s, u, vt] = factorize("svd", Factorization::Svd(Vectors::Full), a)?;
    Ok([u, s, vt])
}

/// Like [`svd`], with only the vectors that have a singular value.
pub fn svd_reduced(a: &Array) -> Result<[Array; 3]> {
    check_dtype("svd", a.dtype(), REAL_OR_COMPLEX)?;
    let [s, u, vt] = factorize("svd", Factorization::Svd(Vectors::Reduced), a)?;
    Ok([u, s, vt])
}

/// The singular values, largest first.
pub fn svdvals(a: &Array) -> Result<Array> {
    check_dtype("svd", a.dtype(), REAL_OR_COMPLEX)?;
    factorize("svd", Factorization::Svd(Vectors::None), a).map(|[values]| values)
}

fn eigen<const N: usize>(name: &'static str, a: &Array) -> Result<[Array; N]> {
    check_dtype(name, a.dtype(), REAL_OR_COMPLEX)?;
    side(name, a)?;
    let _cpu = crate::device::scope_for(DType::F64);
    factorize(name, Factorization::Eig { vectors: N > 1 }, &widen(a)?)
}

/// Complex eigenvalues in no set order, and eigenvectors of length 1 as columns.
pub fn eig(a: &Array) -> Result<[Array; 2]> {
    eigen("eig", a)
}

/// The values of [`eig`].
pub fn eigvals(a: &Array) -> Result<Array> {
    eigen("eigvals", a).map(|[values]| values)
}

fn hermitian_eigen<const N: usize>(
    name: &'static str,
    a: &Array,
    triangle: Triangle,
) -> Result<[Array; N]> {
    check_dtype(name, a.dtype(), REAL_OR_COMPLEX)?;
    side(name, a)?;
    factorize(name, Factorization::Eigh { vectors: N > 1 }, &ops::tril(&triangle.lowered(a)?, 0)?)
}

/// The eigenvalues of a Hermitian matrix, smallest first, and orthonormal eigenvectors as columns.
pub fn eigh(a: &Array, triangle: Triangle) -> Result<[Array; 2]> {
    hermitian_eigen("eigh", a, triangle)
}

/// The values of [`eigh`].
pub fn eigvalsh(a: &Array, triangle: Triangle) -> Result<Array> {
    hermitian_eigen("eigvalsh", a, triangle).map(|[values]| values)
}
