//! `weir.core.linalg`.

use super::{OneOr, Tuple};
use crate::args::{Error, Ints, Result};
use crate::array::ArrayArg;
use pyo3::prelude::*;
use pyo3::types::PyString;
use weir::linalg::{self, Order, Triangle};

fn triangle(upper: bool) -> Triangle {
    if upper { Triangle::Upper } else { Triangle::Lower }
}

fn order(ord: Option<&Bound<'_, PyAny>>) -> Result<Order> {
    let Some(ord) = ord else { return Ok(Order::Default) };
    match ord.cast::<PyString>() {
        Ok(name) if name == "fro" || name == "f" => Ok(Order::Frobenius),
        Ok(name) if name == "nuc" => Ok(Order::Nuclear),
        Ok(name) => Err(Error::value(format!("[norm] There is no norm '{name}'."))),
        Err(_) => Ok(Order::Number(ord.extract()?)),
    }
}

fn tuple<const N: usize>(arrays: [weir::Array; N]) -> Tuple {
    Tuple(arrays.into())
}

functions! {
    /// The norms of vectors along one axis, or of matrices along two. By default it is the root of
    /// the sum of squares. For vectors `ord` is a power; for matrices "fro", "nuc", or the largest
    /// column sum (1), singular value (2) or row sum (inf), or with a minus sign the smallest.
    fn norm(a: ArrayArg, ord: Option<&Bound<'_, PyAny>>, axis: Option<Ints>, keepdims: bool)
        [a, /, ord = None, axis = None, keepdims = false, *] =
        linalg::norm(&a, order(ord)?, axis.as_deref(), keepdims);
    /// The cross product of vectors along an axis of length 3, or of 2 where the third element is 0.
    fn cross(a: ArrayArg, b: ArrayArg, axis: isize) [a, b, axis = -1, *] = linalg::cross(&a, &b, axis);
    /// The determinant.
    fn det(a: ArrayArg) [a, *] = linalg::det(&a);
    /// The determinant's sign and the logarithm of its size, which do not overflow.
    fn slogdet(a: ArrayArg) [a, *] = linalg::slogdet(&a).map(tuple);
    /// The inverse. A singular matrix raises when the result is read.
    fn inv(a: ArrayArg) [a, *] = linalg::inv(&a);
    /// The inverse of the lower or the upper triangle.
    fn tri_inv(a: ArrayArg, upper: bool) [a, upper = false, *] = linalg::tri_inv(&a, triangle(upper));
    /// The pseudo-inverse, which gives least-squares solutions.
    fn pinv(a: ArrayArg) [a, *] = linalg::pinv(&a);
    /// `(x, residuals, rank, s)`: the shortest `x` that brings `a @ x` nearest to `b`, each column's
    /// sum of squared residuals, and the rank and singular values of `a`. Those up to `rcond` times
    /// the largest count as 0; by default it is the dtype's epsilon times the longer side.
    fn lstsq(a: ArrayArg, b: ArrayArg, rcond: Option<f64>) [a, b, rcond = None, *] =
        linalg::lstsq(&a, &b, rcond).map(tuple);
    /// The matrix exponential.
    fn expm(a: ArrayArg) [a, *] = linalg::expm(&a);
    /// The `x` of `a @ x = b`, where `b` is a vector or a stack of matrices.
    fn solve(a: ArrayArg, b: ArrayArg) [a, b, *] = linalg::solve(&a, &b);
    /// Like `solve`, with the lower or the upper triangle of `a`.
    fn solve_triangular(a: ArrayArg, b: ArrayArg, upper: bool) [a, b, *, upper = false] =
        linalg::solve_triangular(&a, &b, triangle(upper));
    /// The triangular `L` of `a = L @ L.T`, or its transpose. A matrix that is not positive
    /// definite raises when the result is read.
    fn cholesky(a: ArrayArg, upper: bool) [a, upper = false, *] = linalg::cholesky(&a, triangle(upper));
    /// The inverse of the matrix whose Cholesky factor is `a`.
    fn cholesky_inv(a: ArrayArg, upper: bool) [a, upper = false, *] =
        linalg::cholesky_inv(&a, triangle(upper));
    /// `(p, L, U)`, where `a = L[p] @ U`.
    fn lu(a: ArrayArg) [a, *] = linalg::lu(&a).map(tuple);
    /// The factors of `lu` in one matrix, and the row that each row in turn was swapped with.
    fn lu_factor(a: ArrayArg) [a, *] = linalg::lu_factor(&a).map(tuple);
    /// `(Q, R)`, where `Q` has orthonormal columns and `R` is upper triangular.
    fn qr(a: ArrayArg) [a, *] = linalg::qr(&a).map(tuple);
    /// `(U, S, Vt)` with square `U` and `Vt`, or only the singular values `S`, largest first.
    fn svd(a: ArrayArg, compute_uv: bool) [a, compute_uv = true, *] = if compute_uv {
        linalg::svd(&a).map(tuple).map(OneOr::Several)
    } else {
        linalg::svdvals(&a).map(OneOr::One)
    };
    /// Complex eigenvalues in no set order, and eigenvectors of length 1 as columns.
    fn eig(a: ArrayArg) [a, *] = linalg::eig(&a).map(tuple);
    /// Complex eigenvalues in no set order.
    fn eigvals(a: ArrayArg) [a, *] = linalg::eigvals(&a);
    /// The eigenvalues of a Hermitian matrix, smallest first, and eigenvectors as columns. It reads
    /// the lower triangle ("L") or the upper ("U").
    fn eigh(a: ArrayArg, UPLO: &str) [a, UPLO = "L", *] =
        linalg::eigh(&a, triangle(!UPLO.eq_ignore_ascii_case("L"))).map(tuple);
    /// The values of `eigh`.
    fn eigvalsh(a: ArrayArg, UPLO: &str) [a, UPLO = "L", *] =
        linalg::eigvalsh(&a, triangle(!UPLO.eq_ignore_ascii_case("L")));

    /// For the array API: `pinv`, with singular values up to `rtol` times the largest taken as 0.
    fn _pinv(a: ArrayArg, rtol: ArrayArg) [a, rtol, *] = linalg::pinv_with_cutoff(&a, &rtol);
    /// For the array API: `qr`, with a square `Q`.
    fn _qr_complete(a: ArrayArg) [a, *] = linalg::qr_complete(&a).map(tuple);
    /// For the array API: `svd`, with only the vectors that have a singular value.
    fn _svd_reduced(a: ArrayArg) [a, *] = linalg::svd_reduced(&a).map(tuple);
}
