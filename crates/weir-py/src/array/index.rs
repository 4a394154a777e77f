//! Indexing, assignment, `.at[]` and iteration.

use super::construct::{Items, array_from, uncommon_operand};
use super::{ArrayLike, PyArray, wrap};
use crate::args::{Error, Result, try_extract};
use crate::error::type_name;
use pyo3::exceptions::{PyIndexError, PyOverflowError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyEllipsis, PyInt, PyList, PySlice, PyTuple};
use smallvec::{SmallVec, smallvec};
use std::sync::atomic::{AtomicUsize, Ordering};
use weir::internal::update;
use weir::ops::{self, Index, Update};
use weir::{Array, DType};

type Indices = SmallVec<[Index; 4]>;

fn indices(key: &Bound<'_, PyAny>) -> Result<Indices> {
    match key.cast::<PyTuple>() {
        Ok(tuple) => tuple.iter_borrowed().map(|item| index(&item)).collect(),
        Err(_) => Ok(smallvec![index(key)?]),
    }
}

fn index(key: &Bound<'_, PyAny>) -> Result<Index> {
    let py = key.py();
    Ok(if let Ok(slice) = key.cast_exact::<PySlice>() {
        let bound = |name| slice_bound(&slice.getattr(name)?);
        Index::Slice {
            start: bound(intern!(py, "start"))?,
            stop: bound(intern!(py, "stop"))?,
            step: bound(intern!(py, "step"))?,
        }
    } else if key.is_exact_instance_of::<PyInt>() {
        Index::At(key.extract().map_err(|_| PyIndexError::new_err("The index is past 64 bits."))?)
    } else if key.is_none() {
        Index::NewAxis
    } else if let Ok(array) = key.cast::<PyArray>() {
        Index::Array(array.get().get())
    } else if key.is_exact_instance_of::<PyEllipsis>() {
        Index::Ellipsis
    } else if key.is_instance_of::<PyBool>() || key.is_instance_of::<PyList>() {
        let array = array_from(key, None)?;
        Index::Array(if array.size() == 0 { ops::astype(&array, DType::I32)? } else { array })
    } else if let Some(position) = try_extract(key)? {
        Index::At(position)
    } else if let Some(ArrayLike::Array(array) | ArrayLike::Foreign(array)) = uncommon_operand(key)?
    {
        Index::Array(array)
    } else {
        return Err(Error::value(format!("Cannot index an array with a {}.", type_name(key))));
    })
}

fn slice_bound(bound: &Bound<'_, PyAny>) -> Result<Option<isize>> {
    if bound.is_none() {
        return Ok(None);
    }
    match bound.extract::<isize>() {
        Ok(position) => Ok(Some(position.max(-isize::MAX))),
        Err(error) if error.is_instance_of::<PyOverflowError>(bound.py()) => {
            Ok(Some(if bound.lt(0)? { -isize::MAX } else { isize::MAX }))
        }
        Err(error) if error.is_instance_of::<pyo3::exceptions::PyTypeError>(bound.py()) => {
            let name = type_name(bound);
            Err(Error::value(format!("Slice indices must be integers or None, not {name}.")))
        }
        Err(error) => Err(error.into()),
    }
}

/// What is written into an array of `dtype`.
fn written(value: &Bound<'_, PyAny>, dtype: DType) -> Result<Array> {
    match ArrayLike::try_new(value)? {
        Some(operand) => operand.beside(dtype),
        None if Items::of(value).is_some() => array_from(value, Some(dtype)),
        None => Err(Error::value(format!("Cannot write a {} into an array.", type_name(value)))),
    }
}

#[pymethods]
impl PyArray {
    fn __len__(&self) -> Result<usize> {
        let length = self.get().shape().first().copied();
        length.ok_or_else(|| Error::type_("An array with no axes has no length and no items."))
    }

    fn __getitem__(&self, key: &Bound<'_, PyAny>) -> Result<PyArray> {
        let indices = indices(key)?;
        wrap(ops::index(&self.get(), &indices))
    }

    fn __setitem__(
        slf: &Bound<'_, Self>,
        key: &Bound<'_, PyAny>,
        value: &Bound<'_, PyAny>,
    ) -> Result<()> {
        let own = slf.get();
        let (indices, value) = (indices(key)?, written(value, own.dtype().0)?);
        PyArray::note_change(slf)?;
        own.set(update::assign(&own.1, &own.get(), &indices, &value)?);
        Ok(())
    }

    fn __iter__(&self) -> Result<ArrayIterator> {
        Ok(ArrayIterator { length: self.__len__()?, array: self.get(), next: AtomicUsize::new(0) })
    }

    /// Updates that give a new array, and in which repeated indices all count:
    /// `a.at[indices].add(values)`.
    #[getter]
    fn at(&self) -> ArrayAt {
        ArrayAt { array: self.get(), indices: None }
    }
}

/// Yields an array's items along its first axis.
#[pyclass(frozen, module = "weir.core")]
pub struct ArrayIterator {
    array: Array,
    length: usize,
    next: AtomicUsize,
}

#[pymethods]
impl ArrayIterator {
    fn __iter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    fn __next__(&self) -> Result<Option<PyArray>> {
        let position = self.next.fetch_add(1, Ordering::Relaxed);
        let item = || wrap(ops::index(&self.array, &[Index::At(position as isize)]));
        (position < self.length).then(item).transpose()
    }
}

/// An array and the places in it to update. See `array.at`.
#[pyclass(frozen, mapping, module = "weir.core")]
pub struct ArrayAt {
    array: Array,
    indices: Option<Indices>,
}

impl ArrayAt {
    fn update(&self, value: &Bound<'_, PyAny>, update: Update) -> Result<PyArray> {
        let Some(indices) = &self.indices else {
            return Err(Error::value("[at] Give the indices first, as in `a.at[0].add(1)`."));
        };
        wrap(ops::index_update(&self.array, indices, &written(value, self.array.dtype())?, update))
    }
}

#[pymethods]
impl ArrayAt {
    fn __getitem__(&self, key: &Bound<'_, PyAny>) -> Result<ArrayAt> {
        Ok(ArrayAt { array: self.array.clone(), indices: Some(indices(key)?) })
    }

    /// The array with `value` added at the indices.
    fn add(&self, value: &Bound<'_, PyAny>) -> Result<PyArray> {
        self.update(value, Update::Add)
    }

    /// The array with `value` subtracted at the indices.
    fn subtract(&self, value: &Bound<'_, PyAny>) -> Result<PyArray> {
        self.update(value, Update::Subtract)
    }

    /// The array, multiplied by `value` at the indices.
    fn multiply(&self, value: &Bound<'_, PyAny>) -> Result<PyArray> {
        self.update(value, Update::Multiply)
    }

    /// The array, divided by `value` at the indices.
    fn divide(&self, value: &Bound<'_, PyAny>) -> Result<PyArray> {
        self.update(value, Update::Divide)
    }

    /// The array, raised to at least `value` at the indices.
    fn maximum(&self, value: &Bound<'_, PyAny>) -> Result<PyArray> {
        self.update(value, Update::Maximum)
    }

    /// The array, lowered to at most `value` at the indices.
    fn minimum(&self, value: &Bound<'_, PyAny>) -> Result<PyArray> {
        self.update(value, Update::Minimum)
    }
}
