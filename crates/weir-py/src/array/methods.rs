//! The methods that are ops.

use super::{PyArray, wrap};
use crate::args::{DTypeArg, Ints, Result, StreamArg, on};
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use weir::ops;

/// Methods that are the function of the same name, with the array as its first argument.
const FORWARDED: &str = "abs all any argmax argmin conj cos cummax cummin cumprod cumsum diag \
    diagonal exp flatten log log10 log1p log2 logcumsumexp logsumexp max mean min moveaxis prod \
    reciprocal round rsqrt sin split sqrt square squeeze std sum swapaxes var view";

pub fn register(core: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = core.py();
    let class = py.get_type::<PyArray>();
    let binder = py.import("types")?.getattr("MethodType")?.cast_into::<PyType>()?;
    for name in FORWARDED.split_whitespace() {
        let function = core.getattr(name)?.unbind();
        class.setattr(name, Method { function, binder: binder.clone().unbind() })?;
    }
    let property = py.import("builtins")?.getattr("property")?;
    for (name, function) in [("real", "real"), ("imag", "imag"), ("mT", "matrix_transpose")] {
        class.setattr(name, property.call1((core.getattr(function)?,))?)?;
    }
    Ok(())
}

/// Binds a native function to an instance, as Python does for its own functions.
#[pyclass(frozen, name = "_Method", module = "weir.core")]
struct Method {
    function: Py<PyAny>,
    binder: Py<PyType>,
}

#[pymethods]
impl Method {
    fn __get__<'py>(
        &self,
        py: Python<'py>,
        instance: Option<&Bound<'py, PyAny>>,
        _owner: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match instance {
            Some(instance) => self.binder.bind(py).call1((&self.function, instance)),
            None => Ok(self.function.bind(py).clone()),
        }
    }
}

/// Integers that are given one by one, or as one sequence.
fn spread(arguments: &Bound<'_, PyTuple>) -> Result<Ints> {
    if arguments.len() == 1 {
        arguments.get_borrowed_item(0)?.extract()
    } else {
        arguments.extract()
    }
}

#[pymethods]
impl PyArray {
    /// The elements, converted to `dtype`.
    #[pyo3(signature = (dtype, stream = None))]
    fn astype(&self, dtype: DTypeArg, stream: Option<StreamArg>) -> Result<PyArray> {
        let _scope = on(stream)?;
        wrap(ops::astype(&self.get(), dtype.0))
    }

    /// The elements in another shape, in which one length may be -1.
    #[pyo3(signature = (*shape, stream = None))]
    fn reshape(&self, shape: &Bound<'_, PyTuple>, stream: Option<StreamArg>) -> Result<PyArray> {
        let shape = spread(shape)?;
        let _scope = on(stream)?;
        wrap(ops::reshape(&self.get(), &shape))
    }

    /// The array with its axes in the given order, or reversed if none is given.
    #[pyo3(signature = (*axes, stream = None))]
    fn transpose(&self, axes: &Bound<'_, PyTuple>, stream: Option<StreamArg>) -> Result<PyArray> {
        let order = if axes.is_empty() { None } else { Some(spread(axes)?) };
        let _scope = on(stream)?;
        wrap(ops::transpose(&self.get(), order.as_deref()))
    }

    /// The array with its axes reversed.
    #[getter(T)]
    fn transposed(&self) -> Result<PyArray> {
        wrap(ops::transpose(&self.get(), None))
    }
}
