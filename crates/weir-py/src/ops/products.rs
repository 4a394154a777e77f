//! Matrix products and their relatives.

use super::{Arrays, count};
use crate::args::{Error, Ints, Result, try_extract};
use crate::array::ArrayArg;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use weir::ops;

/// How many axes to sum over, or which.
enum SummedAxes {
    Count(isize),
    Lists(Vec<Ints>),
}

impl FromPyObject<'_, '_> for SummedAxes {
    type Error = Error;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<SummedAxes> {
        let axes = match try_extract(&object)? {
            Some(count) => Some(SummedAxes::Count(count)),
            None => try_extract(&object)?.map(SummedAxes::Lists),
        };
        axes.ok_or_else(|| Error::expected("a number of axes, or two lists of them", &object))
    }
}

impl SummedAxes {
    fn lists(self, most: usize) -> Result<[Ints; 2]> {
        match self {
            SummedAxes::Count(count @ 0..) if count as usize <= most => {
                Ok([Ints((-count..0).collect()), Ints((0..count).collect())])
            }
            SummedAxes::Count(count) => Err(Error::value(format!(
                "[tensordot] Can sum over 0 to {most} axes, not {count}."
            ))),
            SummedAxes::Lists(lists) => {
                lists.try_into().map_err(|_| Error::value("[tensordot] Takes two lists of axes."))
            }
        }
    }
}

functions! {
    /// The product of matrices, or of stacks of them, which broadcast.
    fn matmul(a: ArrayArg, b: ArrayArg) [a, b, /, *] = ops::matmul(&a, &b);
    /// `alpha * (a @ b) + beta * c`, in one step.
    fn addmm(c: ArrayArg, a: ArrayArg, b: ArrayArg, alpha: f64, beta: f64)
        [c, a, b, /, alpha = 1.0, beta = 1.0, *] = ops::addmm(&c, &a, &b, alpha, beta);
    /// Sums products over the last `axes` of `a` and the first of `b`, or over two lists of axes.
    #[pyo3(text_signature = "(a, b, /, axes=2, *, stream=None)")]
    fn tensordot(a: ArrayArg, b: ArrayArg, axes: SummedAxes)
        [a, b, /, axes = SummedAxes::Count(2), *] = {
        let [a_axes, b_axes] = axes.lists(a.ndim().min(b.ndim()))?;
        ops::tensordot(&a, &b, &a_axes, &b_axes)
    };
    /// Multiplies the operands and sums over the letters that the output lacks, as in "ij,jk->ik".
    /// A letter that repeats in one term takes a diagonal, and "..." stands for axes that broadcast.
    fn einsum(subscripts: &str, operands: &Bound<'_, PyTuple>) [subscripts, *operands] =
        ops::einsum(subscripts, &operands.extract::<Arrays>()?);
    /// Sums products over the last axis of both.
    fn inner(a: ArrayArg, b: ArrayArg) [a, b, /, *] = ops::inner(&a, &b);
    /// The matrix of each element of `a` times each element of `b`.
    fn outer(a: ArrayArg, b: ArrayArg) [a, b, /, *] = ops::outer(&a, &b);
    /// The sum over an axis of `conj(a) * b`.
    #[pyo3(text_signature = "(a, b, /, axis=-1, *, stream=None)")]
    fn vecdot(a: ArrayArg, b: ArrayArg, axis: isize) [a, b, /, axis = -1, *] =
        ops::vecdot(&a, &b, axis);
    /// The Kronecker product: a copy of `b` for each element of `a`, scaled by it.
    fn kron(a: ArrayArg, b: ArrayArg) [a, b, *] = ops::kron(&a, &b);
    /// Products of matrices that indices choose from two flattened stacks.
    fn gather_mm(
        a: ArrayArg, b: ArrayArg, lhs_indices: Option<ArrayArg>, rhs_indices: Option<ArrayArg>,
        sorted_indices: bool
    ) [a, b, /, lhs_indices = None, rhs_indices = None, *, sorted_indices = false] = {
        let (left, right) = (lhs_indices.as_deref(), rhs_indices.as_deref());
        ops::gather_mm(&a, &b, ops::Picks { left, right, sorted: sorted_indices })
    };
    /// For each pair `[start, end]` of `segments`, `a[:, start:end] @ b[start:end]`.
    fn segmented_mm(a: ArrayArg, b: ArrayArg, segments: ArrayArg) [a, b, /, segments, *] =
        ops::segmented_mm(&a, &b, &segments);
    /// `a @ b`, with masks that zero or scale square blocks of the result and of the operands.
    fn block_masked_mm(
        a: ArrayArg, b: ArrayArg, block_size: isize, mask_out: Option<ArrayArg>,
        mask_lhs: Option<ArrayArg>, mask_rhs: Option<ArrayArg>
    ) [a, b, /, block_size = 64, mask_out = None, mask_lhs = None, mask_rhs = None, *] = {
        let masks = [mask_out.as_deref(), mask_lhs.as_deref(), mask_rhs.as_deref()];
        ops::block_masked_mm(&a, &b, count("block_masked_mm", "block_size", block_size)?, masks)
    };
    /// The Walsh-Hadamard transform of the last axis, whose length is 1, 12, 20 or 28 times a power
    /// of two. The default scale keeps lengths.
    fn hadamard_transform(a: ArrayArg, scale: Option<f64>) [a, scale = None, *] =
        ops::hadamard_transform(&a, scale);
}

/// The order in which `einsum` multiplies, and a report of what that saves. Each step names operands
/// by their places in a list, to whose end their product moves.
#[pyfunction(signature = (subscripts, *operands))]
pub fn einsum_path<'py>(
    subscripts: &str,
    operands: &Bound<'py, PyTuple>,
) -> Result<(Vec<Bound<'py, PyTuple>>, String)> {
    let (path, report) = ops::einsum_path(subscripts, &operands.extract::<Arrays>()?)?;
    let steps = path.into_iter().map(|step| PyTuple::new(operands.py(), step));
    Ok((steps.collect::<PyResult<_>>()?, report))
}
