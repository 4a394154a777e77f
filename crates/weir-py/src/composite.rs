//! Lets the Python package record a few ops as one node, as weir's own norms are.

use crate::array::PyArray;
use crate::error::{Error, Result};
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyTuple};
use smallvec::{SmallVec, smallvec};
use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use weir::Array;
use weir::internal::composite;

/// A function that gives an array, and whose ops follow from its arguments' shapes and dtypes and
/// the floats among them. It reads no other array, and is called only once for each such case.
#[pyclass(name = "_Composite", module = "weir._native", frozen)]
pub struct Composite {
    function: Py<PyAny>,
    id: u64,
}

#[pymethods]
impl Composite {
    #[new]
    fn new(function: Py<PyAny>) -> Composite {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Composite { function, id: COUNT.fetch_add(1, Relaxed) }
    }

    #[pyo3(signature = (*args))]
    fn __call__<'py>(&self, args: &Bound<'py, PyTuple>) -> Result<Bound<'py, PyAny>> {
        let (py, function) = (args.py(), self.function.bind(args.py()));
        let mut settings: SmallVec<[u64; 12]> = smallvec![self.id];
        let mut arrays = SmallVec::<[Array; 6]>::new();
        for arg in args.iter_borrowed() {
            if let Ok(array) = arg.cast_exact::<PyArray>() {
                settings.push(0);
                arrays.push(array.get().get());
            } else if let Ok(number) = arg.cast_exact::<PyFloat>() {
                settings.extend([1, number.value().to_bits()]);
            } else if arg.is_none() {
                settings.push(2);
            } else {
                return Ok(function.call1(args)?);
            }
        }
        let call = |inputs: &[&Array]| -> Result<Array> {
            let mut inputs = inputs.iter();
            let args = args.iter().map(|arg| {
                match arg.is_exact_instance_of::<PyArray>().then(|| inputs.next()).flatten() {
                    Some(&input) => Ok(Bound::new(py, PyArray::from(input.clone()))?.into_any()),
                    None => Ok(arg),
                }
            });
            let args = PyTuple::new(py, args.collect::<Result<Vec<_>>>()?)?;
            Ok(function.call1(args)?.cast::<PyArray>()?.get().get())
        };
        // A capture that fails is followed by a plain call, which must not swallow Ctrl-C.
        let failure = RefCell::<Option<Error>>::new(None);
        let inputs: SmallVec<[&Array; 6]> = arrays.iter().collect();
        let result = composite("Python", &settings, &inputs, |inputs| {
            if failure.borrow().is_some() {
                return Err(weir::Error::Interrupted);
            }
            call(inputs).map_err(|error| {
                failure.replace(Some(error));
                weir::Error::Interrupted
            })
        });
        match failure.into_inner() {
            Some(error) => Err(error),
            None => Ok(Bound::new(py, PyArray::from(result?))?.into_any()),
        }
    }
}
