//! New arrays, diagonals and triangles.

use super::count;
use crate::args::{DTypeArg, Error, Result, ShapeArg, default_dtype, python_scalar, try_extract};
use crate::array::{ArrayArg, ArrayLike};
use pyo3::prelude::*;
use weir::{Array, DType, Scalar, ops};

pub fn dtype_or(dtype: Option<DTypeArg>, default: DType) -> DType {
    dtype.map_or(default, |dtype| dtype.0)
}

/// A real number, whose kind is kept.
#[derive(Clone, Copy)]
struct Number(Scalar);

impl FromPyObject<'_, '_> for Number {
    type Error = Error;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<Number> {
        Ok(Number(match python_scalar(&object)? {
            Some(Scalar::Bool(flag)) => Scalar::Int(flag.into()),
            Some(number @ (Scalar::Int(_) | Scalar::Float(_))) => number,
            _ => match try_extract(&object)? {
                Some(whole) => Scalar::Int(whole),
                None => Scalar::Float(object.extract()?),
            },
        }))
    }
}

fn count_up(
    start: Option<Number>,
    stop: Option<Number>,
    step: Option<Number>,
    dtype: Option<DTypeArg>,
) -> Result<Array> {
    let (start, stop) = match (start, stop) {
        (Some(start), Some(stop)) => (start.0, stop.0),
        (Some(stop), None) | (None, Some(stop)) => (Scalar::Int(0), stop.0),
        (None, None) => return Err(Error::type_("[arange] Needs the number to stop at.")),
    };
    let step = step.map_or(Scalar::Int(1), |step| step.0);
    let own = [start, stop, step].map(default_dtype).into_iter().fold(DType::I32, DType::promote);
    Ok(ops::arange(start, stop, step, dtype_or(dtype, own))?)
}

fn fill(shape: &[usize], values: ArrayLike, dtype: Option<DType>) -> Result<Array> {
    let values = match dtype {
        Some(dtype) => values.beside(dtype)?,
        None => values.array()?,
    };
    Ok(ops::full(shape, &values, dtype.unwrap_or(values.dtype()))?)
}

/// As in NumPy, a negative length is an empty one for windows and for `tri`.
fn length(value: isize) -> usize {
    value.max(0) as usize
}

functions! {
    /// An array of zeros, by default float32.
    fn zeros(shape: ShapeArg, dtype: Option<DTypeArg>) [shape, dtype = None, *] =
        ops::zeros(&shape, dtype_or(dtype, DType::F32));
    /// An array of ones, by default float32.
    fn ones(shape: ShapeArg, dtype: Option<DTypeArg>) [shape, dtype = None, *] =
        ops::ones(&shape, dtype_or(dtype, DType::F32));
    /// `vals`, broadcast to `shape`.
    fn full(shape: ShapeArg, vals: ArrayLike, dtype: Option<DTypeArg>)
        [shape, vals, dtype = None, *] =
        fill(&shape, vals, dtype.map(|dtype| dtype.0));
    /// Zeros of `a`'s shape, and by default its dtype.
    fn zeros_like(a: ArrayArg, dtype: Option<DTypeArg>) [a, /, dtype = None, *] =
        ops::zeros(a.shape(), dtype_or(dtype, a.dtype()));
    /// Ones of `a`'s shape, and by default its dtype.
    fn ones_like(a: ArrayArg, dtype: Option<DTypeArg>) [a, /, dtype = None, *] =
        ops::ones(a.shape(), dtype_or(dtype, a.dtype()));
    /// `vals` in `a`'s shape, and by default its dtype.
    fn full_like(a: ArrayArg, vals: ArrayLike, dtype: Option<DTypeArg>) [a, vals, dtype = None, *] =
        fill(a.shape(), vals, Some(dtype_or(dtype, a.dtype())));

    /// Numbers from `start` up to `stop`, which is left out. One number alone is the stop.
    fn arange(
        start: Option<Number>, stop: Option<Number>, step: Option<Number>, dtype: Option<DTypeArg>
    ) [start = None, stop = None, step = None, dtype = None, *] =
    count_up(start, stop, step, dtype);
    /// `num` evenly spaced numbers from `start` to `stop`, by default float32.
    fn linspace(start: f64, stop: f64, num: isize, endpoint: bool, dtype: Option<DTypeArg>)
        [start, stop, num = 50, endpoint = true, dtype = None] = {
        let num = count("linspace", "num", num)?;
        ops::linspace(start, stop, num, endpoint, dtype_or(dtype, DType::F32))
    };
    /// The triangular window of `M` points.
    fn bartlett(M: isize) [M, *] = ops::bartlett(length(M));
    /// The Blackman window of `M` points.
    fn blackman(M: isize) [M, *] = ops::blackman(length(M));
    /// The Hamming window of `M` points.
    fn hamming(M: isize) [M, *] = ops::hamming(length(M));
    /// The Hann window of `M` points.
    fn hanning(M: isize) [M, *] = ops::hanning(length(M));

    /// An `n` by `m` matrix with ones on the diagonal that lies `k` above the main one.
    fn eye(n: isize, m: Option<isize>, k: isize, dtype: Option<DTypeArg>)
        [n, m = None, k = 0, dtype = None, *] = {
        let (rows, columns) = (count("eye", "n", n)?, count("eye", "m", m.unwrap_or(n))?);
        ops::eye(rows, columns, k, dtype_or(dtype, DType::F32))
    };
    /// The `n` by `n` identity matrix.
    fn identity(n: isize, dtype: Option<DTypeArg>) [n, dtype = None, *] = {
        let order = count("identity", "n", n)?;
        ops::eye(order, order, 0, dtype_or(dtype, DType::F32))
    };
    /// An `n` by `m` matrix with ones on and below diagonal `k`.
    fn tri(n: isize, m: Option<isize>, k: isize, dtype: Option<DTypeArg>)
        [n, m = None, k = 0, dtype = None, *] =
        ops::tri(length(n), length(m.unwrap_or(n)), k, dtype_or(dtype, DType::F32));
    /// The matrices with zeros above diagonal `k`.
    fn tril(x: ArrayArg, k: isize) [x, k = 0, *] = ops::tril(&x, k);
    /// The matrices with zeros below diagonal `k`.
    fn triu(x: ArrayArg, k: isize) [x, k = 0, *] = ops::triu(&x, k);
    /// Diagonal `k` of a matrix, or the square matrix that has a vector there.
    fn diag(a: ArrayArg, k: isize) [a, /, k = 0, *] = ops::diag(&a, k);
    /// A diagonal of two axes, as a new last axis in place of them.
    fn diagonal(a: ArrayArg, offset: isize, axis1: isize, axis2: isize)
        [a, offset = 0, axis1 = 0, axis2 = 1] = ops::diagonal(&a, offset, axis1, axis2);
    /// The sum along a diagonal of two axes.
    fn trace(a: ArrayArg, offset: isize, axis1: isize, axis2: isize, dtype: Option<DTypeArg>)
        [a, /, offset = 0, axis1 = 0, axis2 = 1, dtype = None, *] =
        ops::trace(&a, offset, axis1, axis2, dtype.map(|dtype| dtype.0));
}
