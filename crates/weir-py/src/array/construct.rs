//! Making arrays from Python's objects.

use super::ArrayLike;
use super::{PyArray, buffer, dlpack};
use crate::args::{DTypeArg, Error, Result, default_dtype, narrowed, python_scalar, try_extract};
use crate::error::type_name;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyComplex, PyList, PyString, PyTuple};
use std::slice::ChunksExactMut;
use weir::internal::shape::{MAX_DIMS, Shape, display};
use weir::{Array, DType, Scalar, ops};

/// Converts `a` to an array, and to `dtype` if one is given.
///
/// With `copy=False`, anything but an array of that dtype is refused, since imports copy.
#[pyfunction]
#[pyo3(signature = (a, dtype = None, *, copy = None))]
pub fn asarray(
    a: &Bound<'_, PyAny>,
    dtype: Option<DTypeArg>,
    copy: Option<bool>,
) -> Result<PyArray> {
    let dtype = dtype.map(|dtype| dtype.0);
    if copy == Some(false) {
        let own = a.cast::<PyArray>().ok().map(|own| own.get().get());
        let own = own.filter(|own| dtype.is_none_or(|dtype| dtype == own.dtype()));
        let refusal = || Error::value("[asarray] This conversion needs a copy, but copy is False.");
        return own.map(PyArray::from).ok_or_else(refusal);
    }
    Ok(array_from(a, dtype)?.into())
}

/// What `array(object, dtype)` holds.
pub fn array_from(object: &Bound<'_, PyAny>, dtype: Option<DType>) -> Result<Array> {
    if let Some(value) = python_scalar(object)? {
        let dtype = dtype.unwrap_or_else(|| default_dtype(value));
        return Ok(Array::scalar(within_64_bits(value, dtype)?, dtype));
    }
    if Items::of(object).is_some() {
        return from_nested(object, dtype);
    }
    let array = match own_array(object)? {
        Some(array) => {
            return Ok(ops::astype(&array, dtype.unwrap_or(array.dtype()))?.snapshot()?);
        }
        None if object.is_none() => return Err(Error::expected("an array's elements", object)),
        None => foreign_array(
            object,
            dtype == Some(DType::F64) || dtype.is_some_and(DType::is_integer),
        )?,
    };
    let array = array.ok_or_else(|| unfit(object))?;
    Ok(ops::astype(&array, dtype.unwrap_or(narrowed(array.dtype())))?)
}

/// An operand that is neither exactly an `array` nor a Python number.
pub fn uncommon_operand(object: &Bound<'_, PyAny>) -> Result<Option<ArrayLike>> {
    if object.is_none() || object.is_instance_of::<PyBytes>() {
        return Ok(None);
    }
    Ok(match own_array(object)? {
        Some(array) => Some(ArrayLike::Array(array)),
        None => match foreign_array(object, true)? {
            Some(array) => Some(ArrayLike::Foreign(array)),
            None => other_number(object)?.map(ArrayLike::Scalar),
        },
    })
}

/// The value of a `Fraction`, a `Decimal`, or any other object that converts to a Python number.
fn other_number(object: &Bound<'_, PyAny>) -> Result<Option<Scalar>> {
    let py = object.py();
    if object.is_instance_of::<PyString>() {
        return Ok(None);
    }
    if let Some(whole) = try_extract::<i64>(object)? {
        return Ok(Some(whole.into()));
    }
    match py.get_type::<PyComplex>().call1((object,)) {
        Ok(number) => Ok(python_scalar(&number)?.map(|value| match value {
            Scalar::Complex(real, 0.0) => Scalar::Float(real),
            complex => complex,
        })),
        Err(error) if error.is_instance_of::<PyTypeError>(py) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn own_array(object: &Bound<'_, PyAny>) -> Result<Option<Array>> {
    if let Ok(array) = object.cast::<PyArray>() {
        return Ok(Some(array.get().get()));
    }
    let Some(convert) = object.getattr_opt(intern!(object.py(), "__mlx_array__"))? else {
        return Ok(None);
    };
    Ok(Some(convert.call0()?.cast::<PyArray>()?.get().get()))
}

/// A copy of another library's array. Without `keep_f64`, float64 may be narrowed on the way.
fn foreign_array(object: &Bound<'_, PyAny>, keep_f64: bool) -> Result<Option<Array>> {
    match buffer::import(object, keep_f64) {
        Ok(None) if dlpack::is_offered_by(object)? => dlpack::import(object).map(Some),
        imported => imported,
    }
}

fn unfit(object: &Bound<'_, PyAny>) -> Error {
    Error::value(format!("[array] Invalid type {} for an array's elements.", type_name(object)))
}

fn within_64_bits(value: Scalar, dtype: DType) -> Result<Scalar> {
    match value {
        Scalar::Int(whole)
            if dtype.is_integer() && !(i64::MIN.into()..=u64::MAX.into()).contains(&whole) =>
        {
            Err(Error::value(format!("[array] {whole} does not fit in 64 bits.")))
        }
        _ => Ok(value),
    }
}

/// The items of a list or a tuple.
pub enum Items<'py> {
    List(pyo3::types::list::BoundListIterator<'py>),
    Tuple(pyo3::types::tuple::BoundTupleIterator<'py>),
}

impl<'py> Items<'py> {
    #[inline]
    pub fn of(object: &Bound<'py, PyAny>) -> Option<Items<'py>> {
        match object.cast::<PyList>() {
            Ok(list) => Some(Items::List(list.iter())),
            Err(_) => object.cast::<PyTuple>().ok().map(|tuple| Items::Tuple(tuple.iter())),
        }
    }
}

impl<'py> Iterator for Items<'py> {
    type Item = Bound<'py, PyAny>;

    #[inline]
    fn next(&mut self) -> Option<Bound<'py, PyAny>> {
        match self {
            Items::List(items) => items.next(),
            Items::Tuple(items) => items.next(),
        }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        match self {
            Items::List(items) => items.size_hint(),
            Items::Tuple(items) => items.size_hint(),
        }
    }
}

impl ExactSizeIterator for Items<'_> {}

fn from_nested(lists: &Bound<'_, PyAny>, dtype: Option<DType>) -> Result<Array> {
    let shape = leading_shape(lists)?;
    let mut survey = Survey::default();
    survey.visit(lists, &shape)?;
    if survey.has_arrays {
        let items = Items::of(lists).into_iter().flatten();
        let parts = items.map(|item| array_from(&item, dtype)).collect::<Result<Vec<_>>>()?;
        return Ok(ops::stack(&parts, 0)?);
    }
    if dtype.is_none() && survey.dtype == Some(DType::U64) && survey.has_negatives {
        return Err(Error::value("[array] No dtype of 64 bits holds all these integers."));
    }
    let dtype = dtype.or(survey.dtype).unwrap_or(DType::F32);
    Array::from_writer(&shape, dtype, |memory| {
        let mut elements = memory.chunks_exact_mut(dtype.size());
        write_elements(lists, shape.len(), dtype, &mut elements)?;
        if elements.len() == 0 { Ok(()) } else { Err(changed()) }
    })
}

/// The shape that nested lists have, if all are like the first at their depth.
fn leading_shape(lists: &Bound<'_, PyAny>) -> Result<Shape> {
    let mut shape = Shape::new();
    let mut first = Some(lists.clone());
    while let Some(mut items) = first.as_ref().and_then(Items::of) {
        if shape.len() == MAX_DIMS {
            return Err(Error::value(format!("[array] Lists may be nested {MAX_DIMS} deep.")));
        }
        shape.push(items.len());
        first = items.next();
    }
    if let Some(Ok(array)) = first.as_ref().map(Bound::cast::<PyArray>) {
        shape.extend_from_slice(array.get().get().shape());
    }
    Ok(shape)
}

/// What nested lists hold.
#[derive(Default)]
struct Survey {
    /// The dtype that holds all their numbers.
    dtype: Option<DType>,
    has_negatives: bool,
    has_arrays: bool,
}

impl Survey {
    fn visit(&mut self, object: &Bound<'_, PyAny>, shape: &[usize]) -> Result<()> {
        let fits = if let Some(value) = python_scalar(object)? {
            self.include(default_dtype(value));
            self.has_negatives |= matches!(value, Scalar::Int(..0));
            shape.is_empty()
        } else if let Some(mut items) = Items::of(object) {
            // Lists that repeat one row can stand for more elements than memory holds.
            object.py().check_signals()?;
            let fits = shape.first() == Some(&items.len());
            if fits {
                items.try_for_each(|item| self.visit(&item, &shape[1..]))?;
            }
            fits
        } else {
            self.has_arrays = true;
            object.cast::<PyArray>().map_err(|_| unfit(object))?.get().get().shape() == shape
        };
        if !fits {
            return Err(Error::value(format!(
                "[array] The lists have non-uniform lengths or depths: an item lacks the shape {} \
                 of the first one.",
                display(shape)
            )));
        }
        Ok(())
    }

    fn include(&mut self, dtype: DType) {
        self.dtype = Some(match (self.dtype.unwrap_or(dtype), dtype) {
            (DType::U64, other) | (other, DType::U64) if other.is_integer() => DType::U64,
            (known, _) if known == dtype => known,
            (known, _) => known.promote(dtype),
        });
    }
}

fn write_elements(
    lists: &Bound<'_, PyAny>,
    depth: usize,
    dtype: DType,
    elements: &mut ChunksExactMut<'_, u8>,
) -> Result<()> {
    for item in Items::of(lists).ok_or_else(changed)? {
        if depth > 1 {
            write_elements(&item, depth - 1, dtype, elements)?;
        } else {
            let value = within_64_bits(python_scalar(&item)?.ok_or_else(changed)?, dtype)?;
            let element = elements.next().ok_or_else(changed)?;
            element.copy_from_slice(&value.to_bits(dtype).to_le_bytes()[..dtype.size()]);
        }
    }
    Ok(())
}

/// Another thread can run while memory is found for the array.
fn changed() -> Error {
    Error::value("[array] The lists changed while they were read.")
}
