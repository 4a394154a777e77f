//! Reading arrays as Python's numbers, lists and bytes.

use super::PyArray;
use super::construct::array_from;
use crate::args::{DTypeArg, Error, Result};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyComplex, PyFloat, PyInt, PyTuple};
use pyo3::{IntoPyObjectExt, ffi};
use weir::{Array, DType, Scalar, ops};

fn number(py: Python<'_>, value: Scalar) -> PyResult<Bound<'_, PyAny>> {
    match value {
        Scalar::Bool(flag) => flag.into_bound_py_any(py),
        Scalar::Int(whole) if whole < 0 => (whole as i64).into_bound_py_any(py),
        Scalar::Int(whole) => (whole as u64).into_bound_py_any(py),
        Scalar::Float(real) => real.into_bound_py_any(py),
        Scalar::Complex(real, imaginary) => {
            Ok(PyComplex::from_doubles(py, real, imaginary).into_any())
        }
    }
}

fn nested_lists<'py>(
    py: Python<'py>,
    bytes: &[u8],
    shape: &[usize],
    dtype: DType,
) -> PyResult<Bound<'py, PyAny>> {
    let Some((&length, inner)) = shape.split_first() else {
        return number(py, Scalar::from_le_bytes(bytes, dtype));
    };
    py.check_signals()?;
    // `PyList::new` would panic where this raises `MemoryError`.
    // SAFETY: the call gives a new reference or null.
    let list = unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyList_New(length as isize)) }?;
    let step = bytes.len() / length.max(1);
    for position in 0..length {
        let item = nested_lists(py, &bytes[position * step..][..step], inner, dtype)?;
        // SAFETY: the position is inside the list, which takes over the item's reference.
        unsafe { ffi::PyList_SetItem(list.as_ptr(), position as isize, item.into_ptr()) };
    }
    Ok(list)
}

/// MLX pickles a NumPy array and the number of its dtype. bfloat16 is stored as its bits.
fn from_mlx_pickle(state: &Bound<'_, PyTuple>) -> Result<Array> {
    const FLOAT64: u8 = 11;
    const BFLOAT16: u8 = 12;
    let (elements, number): (Bound<'_, PyAny>, u8) = state.extract()?;
    let array = array_from(&elements, (number == FLOAT64).then_some(DType::F64))?;
    Ok(if number == BFLOAT16 { ops::view(&array, DType::BF16)? } else { array })
}

#[pymethods]
impl PyArray {
    /// The only element, as a Python number.
    fn item<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        self.read(py, || Ok(number(py, self.get().item()?)?))
    }

    /// The elements as nested lists, or as a number if there are no axes.
    fn tolist<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let array = self.get();
        let view = self.read(py, || Ok(array.read()?))?;
        Ok(nested_lists(py, view.bytes(), array.shape(), array.dtype())?)
    }

    fn __bool__(&self, py: Python<'_>) -> Result<bool> {
        self.read(py, || Ok(self.get().item()?.to_bits(DType::Bool) == 1))
    }

    fn __int__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        Ok(py.get_type::<PyInt>().call1((self.item(py)?,))?)
    }

    fn __float__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        Ok(py.get_type::<PyFloat>().call1((self.item(py)?,))?)
    }

    fn __complex__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        Ok(py.get_type::<PyComplex>().call1((self.item(py)?,))?)
    }

    fn __index__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        let array = self.get();
        if array.ndim() > 0 || !array.dtype().is_integer() {
            return Err(Error::type_("Only an integer array with no axes can be an index."));
        }
        self.item(py)
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyBytes>> {
        let view = self.read(py, || Ok(self.get().read()?))?;
        Ok(PyBytes::new_with(py, view.bytes().len(), |bytes| {
            bytes.copy_from_slice(view.bytes());
            Ok(())
        })?)
    }

    fn __format__(&self, py: Python<'_>, format_spec: &str) -> Result<String> {
        match self.ndim() {
            0 => Ok(self.item(py)?.call_method1("__format__", (format_spec,))?.extract()?),
            _ if format_spec.is_empty() => self.__repr__(py),
            _ => Err(Error::type_("Only an array with no axes takes a format specification.")),
        }
    }

    fn __getstate__<'py>(
        &self,
        py: Python<'py>,
    ) -> Result<(Bound<'py, PyBytes>, Bound<'py, PyTuple>, DTypeArg)> {
        Ok((self.__bytes__(py)?, self.shape(py)?, self.dtype()))
    }

    fn __setstate__(&self, state: &Bound<'_, PyTuple>) -> Result<()> {
        self.set(if state.len() == 2 {
            from_mlx_pickle(state)?
        } else {
            let (bytes, shape, dtype): (Bound<'_, PyBytes>, Vec<usize>, DTypeArg) =
                state.extract()?;
            Array::from_bytes(bytes.as_bytes(), &shape, dtype.0)?
        });
        Ok(())
    }

    // The default refuses the first two pickle protocols.
    fn __reduce__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyTuple>> {
        let new = slf.py().import("copyreg")?.getattr("__newobj__")?;
        (new, (slf.get_type(),), slf.call_method0("__getstate__")?).into_pyobject(slf.py())
    }
}
