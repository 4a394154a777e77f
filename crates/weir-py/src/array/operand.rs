//! Arrays, and what may stand for them, as the bindings' arguments and results.

use super::{PyArray, construct};
use crate::args::{checked_scalar, default_dtype, narrowed, python_scalar};
use crate::error::{Error, Result};
use pyo3::prelude::*;
use std::ops::Deref;
use weir::{Array, DType, Kind, Scalar, ops};

/// An op's result, as Python gets it.
#[inline]
pub fn wrap(result: weir::Result<Array>) -> Result<PyArray> {
    Ok(result?.into())
}

/// An op's results, which Python gets as a list.
pub fn wrap_all(arrays: Vec<Array>) -> Vec<PyArray> {
    arrays.into_iter().map(PyArray::from).collect()
}

/// An array, or what may stand for one.
#[derive(Clone)]
pub enum ArrayLike {
    Array(Array),
    /// A Python number. It is weak: beside an array of its kind or higher, it takes that dtype.
    Scalar(Scalar),
    /// Another library's array, in its own dtype. It is weak too.
    Foreign(Array),
}

impl ArrayLike {
    /// `None` if the object is of no type that can become an array.
    #[inline]
    pub fn try_new(object: &Bound<'_, PyAny>) -> Result<Option<ArrayLike>> {
        if let Ok(array) = object.cast_exact::<PyArray>() {
            return Ok(Some(ArrayLike::Array(array.get().get())));
        }
        match python_scalar(object)? {
            Some(scalar) => Ok(Some(ArrayLike::Scalar(scalar))),
            None => construct::uncommon_operand(object),
        }
    }

    /// The array that it is on its own.
    #[inline]
    pub fn array(self) -> Result<Array> {
        match self {
            ArrayLike::Array(array) => Ok(array),
            ArrayLike::Scalar(value) => checked_scalar(value, default_dtype(value)),
            ArrayLike::Foreign(array) => Ok(ops::astype(&array, narrowed(array.dtype()))?),
        }
    }

    /// The array that it is beside one of `dtype`. An array stays as it is: ops promote arrays.
    #[inline]
    pub fn beside(self, dtype: DType) -> Result<Array> {
        let weak = |own: DType| if rank(own) <= rank(dtype) { dtype } else { own };
        match self {
            ArrayLike::Array(array) => Ok(array),
            ArrayLike::Scalar(value) => checked_scalar(value, weak(default_dtype(value))),
            ArrayLike::Foreign(array) => Ok(ops::astype(&array, weak(narrowed(array.dtype())))?),
        }
    }

    /// Both operands of a binary op.
    #[inline]
    pub fn pair(a: ArrayLike, b: ArrayLike) -> Result<(Array, Array)> {
        match (a, b) {
            (ArrayLike::Array(a), b) => b.beside(a.dtype()).map(|b| (a, b)),
            (a, ArrayLike::Array(b)) => Ok((a.beside(b.dtype())?, b)),
            (a @ ArrayLike::Foreign(_), b @ ArrayLike::Scalar(_)) => {
                ArrayLike::pair(ArrayLike::Array(a.array()?), b)
            }
            (a @ ArrayLike::Scalar(_), b @ ArrayLike::Foreign(_)) => {
                ArrayLike::pair(a, ArrayLike::Array(b.array()?))
            }
            (a, b) => Ok((a.array()?, b.array()?)),
        }
    }
}

impl FromPyObject<'_, '_> for ArrayLike {
    type Error = Error;

    #[inline]
    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<ArrayLike> {
        ArrayLike::try_new(&object)?.ok_or_else(|| Error::expected("an array or a number", &object))
    }
}

/// Signed and unsigned integers are one kind to a weak operand.
fn rank(dtype: DType) -> Kind {
    if dtype.is_integer() { Kind::Signed } else { dtype.kind() }
}

/// An [`ArrayLike`] on its own.
#[derive(Clone)]
pub struct ArrayArg(pub Array);

impl FromPyObject<'_, '_> for ArrayArg {
    type Error = Error;

    #[inline]
    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<ArrayArg> {
        ArrayLike::extract(object)?.array().map(ArrayArg)
    }
}

impl Deref for ArrayArg {
    type Target = Array;

    fn deref(&self) -> &Array {
        &self.0
    }
}

/// `a ** b`. A Python number is known to be a constant, which may allow a quicker way.
pub fn raise(a: ArrayLike, b: ArrayLike) -> Result<Array> {
    Ok(match (a, b) {
        (ArrayLike::Array(a), ArrayLike::Scalar(b @ (Scalar::Int(_) | Scalar::Float(_))))
            if a.dtype().is_float() =>
        {
            ops::powf(&a, b.to_f64())?
        }
        (a, b) => {
            let (a, b) = ArrayLike::pair(a, b)?;
            ops::power(&a, &b)?
        }
    })
}
