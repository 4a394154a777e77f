//! The types of the bindings' arguments, other than arrays.

use crate::devices::device_of;
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyFloat, PyInt, PyList, PyString, PyTuple};
use smallvec::SmallVec;
use std::ops::Deref;
use weir::internal::shape::MAX_DIMS;
use weir::{Array, DType, Device, Scalar, device};

pub use crate::dtype::DTypeArg;
pub use crate::error::{Error, Result};

/// float64 comes only to those who ask for it.
pub fn narrowed(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F32 } else { dtype }
}

/// The dtype of a Python number on its own.
pub fn default_dtype(value: Scalar) -> DType {
    match value {
        Scalar::Bool(_) => DType::Bool,
        Scalar::Int(value) if i32::try_from(value).is_ok() => DType::I32,
        Scalar::Int(value) if value <= i64::MAX.into() => DType::I64,
        Scalar::Int(_) => DType::U64,
        Scalar::Float(_) => DType::F32,
        Scalar::Complex(..) => DType::C64,
    }
}

/// Refuses an integer that an integer dtype cannot hold.
#[inline]
pub fn checked_scalar(value: Scalar, dtype: DType) -> Result<Array> {
    if let Scalar::Int(whole) = value
        && dtype.is_integer()
        && Scalar::from_bits(value.to_bits(dtype), dtype) != value
    {
        return Err(Error::value(format!("Converting {whole} to {dtype} would overflow.")));
    }
    Ok(Array::scalar(value, dtype))
}

/// The value of a Python `bool`, `int`, `float` or `complex`.
#[inline]
pub fn python_scalar(object: &Bound<'_, PyAny>) -> Result<Option<Scalar>> {
    Ok(Some(if let Ok(float) = object.cast_exact::<PyFloat>() {
        Scalar::Float(float.value())
    } else if let Ok(flag) = object.cast_exact::<PyBool>() {
        Scalar::Bool(flag.is_true())
    } else if object.is_exact_instance_of::<PyInt>() || object.is_instance_of::<PyInt>() {
        match object.extract::<i64>() {
            Ok(small) => Scalar::Int(small.into()),
            Err(_) => Scalar::Int(object.extract().map_err(|_| {
                Error::value("An integer of more than 128 bits cannot become an array's element.")
            })?),
        }
    } else if let Ok(float) = object.cast::<PyFloat>() {
        Scalar::Float(float.value())
    } else if let Ok(complex) = object.cast::<PyComplex>() {
        Scalar::Complex(complex.real(), complex.imag())
    } else {
        return Ok(None);
    }))
}

/// The object as a `T`, or `None` if it is of another type or out of range.
pub fn try_extract<'py, T: FromPyObjectOwned<'py>>(
    object: &Bound<'py, PyAny>,
) -> Result<Option<T>> {
    match object.extract::<T>().map_err(Into::<PyErr>::into) {
        Ok(value) => Ok(Some(value)),
        Err(error) if is_mismatch(&error, object.py()) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Any other error comes from reading an array or from the program's own code, and must not be hidden.
fn is_mismatch(error: &PyErr, py: Python<'_>) -> bool {
    error.is_instance_of::<PyTypeError>(py) || error.is_instance_of::<PyOverflowError>(py)
}

/// An integer or a sequence of them: axes, or a shape that may hold -1.
#[derive(Clone, Default)]
pub struct Ints(pub SmallVec<[isize; 6]>);

impl FromPyObject<'_, '_> for Ints {
    type Error = Error;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<Ints> {
        let mut ints = SmallVec::new();
        if let Ok(tuple) = object.cast_exact::<PyTuple>() {
            for item in tuple.iter_borrowed() {
                ints.push(item.extract()?);
            }
        } else if object.is_exact_instance_of::<PyInt>() {
            ints.push(object.extract()?);
        } else if let Ok(list) = object.cast::<PyList>() {
            for item in list.iter() {
                ints.push(item.extract()?);
            }
        } else if let Ok(length) = object.len()
            && !object.is_instance_of::<PyString>()
        {
            // A range may be of any length without having cost its maker anything.
            if length > 1 << 24 {
                return Err(Error::value(format!("{length} integers are past the limit of 2^24.")));
            }
            for position in 0..length {
                ints.push(object.get_item(position)?.extract()?);
            }
        } else if object.hasattr("__index__")? {
            ints.push(object.extract()?);
        } else {
            return Err(Error::expected("an integer or a sequence of integers", &object));
        }
        Ok(Ints(ints))
    }
}

impl Deref for Ints {
    type Target = [isize];

    fn deref(&self) -> &[isize] {
        &self.0
    }
}

/// A length or a sequence of lengths.
#[derive(Clone, Default)]
pub struct ShapeArg(pub weir::internal::shape::Shape);

impl FromPyObject<'_, '_> for ShapeArg {
    type Error = Error;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<ShapeArg> {
        let lengths = Ints::extract(object)?;
        if lengths.len() > MAX_DIMS {
            let count = lengths.len();
            return Err(Error::value(format!("A shape has at most {MAX_DIMS} axes, not {count}.")));
        }
        if lengths.iter().any(|&length| length < 0) {
            let shape = &*lengths;
            return Err(Error::value(format!("The shape {shape:?} has a negative length.")));
        }
        Ok(ShapeArg(lengths.iter().map(|&length| length as usize).collect()))
    }
}

impl Deref for ShapeArg {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
    }
}

/// A stream, a device or a type of device.
#[derive(Clone, Copy)]
pub struct StreamArg(pub Device);

impl FromPyObject<'_, '_> for StreamArg {
    type Error = Error;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<StreamArg> {
        device_of(&object).map(StreamArg)
    }
}

/// Runs this thread's ops on `stream` while the guard lives: `let _scope = on(stream)?;`.
#[inline]
pub fn on(stream: Option<StreamArg>) -> Result<Option<device::Scope>> {
    Ok(stream.map(|stream| device::scope(stream.0)).transpose()?)
}
