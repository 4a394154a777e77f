//! Linear algebra on the last two axes. Any axes before them hold a batch.
//!
//! Factorizations come from `faer` on the CPU, and from cuSOLVER on CUDA. One that
//! cannot be made gives [`crate::Error::Numerical`] when its result is read. Without the Cargo
//! feature `factorizations`, those that need the CPU give [`crate::Error::Unsupported`].

mod determinant;
mod exponential;
mod factors;
mod least_squares;
mod norm;
mod solve;
mod spectral;
mod triangular;

pub use determinant::{det, slogdet};
pub use exponential::expm;
pub use factors::{
    Triangle, cholesky, eig, eigh, eigvals, eigvalsh, lu, lu_factor, qr, qr_complete, svd,
    svd_reduced, svdvals,
};
pub use least_squares::{lstsq, pinv, pinv_with_cutoff};
pub use norm::{Order, cross, norm};
pub use solve::{cholesky_inv, inv, solve, solve_triangular, tri_inv};

use crate::{Array, DType, Device, Error, Result, device, ops};
use weir_ir::linalg::LinalgOp;
use weir_ir::shape::display;
use weir_ir::{Prim, Shape, invalid};

const REAL: &[DType] = &[DType::F32, DType::F64];
const REAL_OR_COMPLEX: &[DType] = &[DType::F32, DType::F64, DType::C64];

fn check_dtype(name: &str, dtype: DType, allowed: &[DType]) -> Result<()> {
    if !allowed.contains(&dtype) {
        let allowed = allowed.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(" or ");
        return Err(invalid!("[{name}] Takes {allowed}, not {dtype}."));
    }
    Ok(())
}

/// The number of rows of square matrices.
fn side(name: &str, a: &Array) -> Result<usize> {
    match ops::matrix_shape(name, a)? {
        [rows, columns] if rows == columns => Ok(rows),
        _ => Err(invalid!("[{name}] Takes square matrices, not shape {}.", display(a.shape()))),
    }
}

/// Records an op on the GPU if that is current and has its kernel, and otherwise on the CPU. No input
/// is empty.
fn record(op: LinalgOp, inputs: &[&Array]) -> Result<Vec<Array>> {
    let suits_gpu = inputs[0].dtype() != DType::C64 && !matches!(op, LinalgOp::Eig { .. });
    let has_kernel = || device::target_has(|target| target.factorizations);
    let _cpu = (!suits_gpu || !has_kernel()).then(|| device::Scope::enter(Device::Cpu));
    if !has_kernel() {
        device::check(Device::Cpu)?;
        return Err(Error::Unsupported(format!(
            "[{}] This build of weir lacks the Cargo feature `factorizations`.",
            op.name()
        )));
    }
    let (prim, mut results) = (Prim::Linalg(op.into()), results_of(op, inputs[0]));
    if prim.is_tuple() {
        return Array::record_tuple(prim, &[], inputs, results);
    }
    let (shape, dtype) = results.remove(0);
    Ok(vec![Array::record(prim, &[], inputs, shape, dtype)?])
}

/// The shapes and dtypes of an op's results, where `a` is its first input.
fn results_of(op: LinalgOp, a: &Array) -> Vec<(Shape, DType)> {
    let batch = &a.shape()[..a.ndim() - 2];
    let shapes = op.result_shapes().into_iter();
    let shapes = shapes.map(|item| batch.iter().chain(&item).copied().collect());
    shapes.zip(op.result_dtypes(a.dtype())).collect()
}

/// The share of the largest value that may be the rounding errors of factorizing `rows` rows. For
/// float32 a bound that grew with them would take in the usual gaps between eigenvalues.
fn rounding_noise(dtype: DType, rows: usize) -> f64 {
    match dtype {
        DType::F64 => 4.0 * rows as f64 * f64::EPSILON,
        // These are computed in double precision, and rounded once.
        DType::C64 => f32::EPSILON.into(),
        _ => 8.0 * f64::from(f32::EPSILON),
    }
}

fn adjoint(a: &Array) -> Result<Array> {
    ops::conjugate(&ops::matrix_transpose(a)?)
}

/// `(a @ b) @ c`.
fn matmul3(a: &Array, b: &Array, c: &Array) -> Result<Array> {
    ops::matmul(&ops::matmul(a, b)?, c)
}

/// The lower triangle, with its diagonal halved.
fn lower_half(a: &Array) -> Result<Array> {
    (ops::tril(a, 0)? + ops::tril(a, -1)?)? * 0.5
}

/// Real arrays as float64. There is no wider complex dtype.
fn widen(a: &Array) -> Result<Array> {
    if a.dtype() == DType::C64 { Ok(a.clone()) } else { ops::astype(a, DType::F64) }
}
