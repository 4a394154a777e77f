//! The `array` class.

mod birth;
mod buffer;
pub mod construct;
mod convert;
mod dlpack;
mod index;
mod methods;
mod operand;
mod operators;
mod print;
mod swallowed;

use crate::add_functions;
use crate::args::{DTypeArg, Result};
use crate::interpreter;
pub use birth::{Birth, Change};
pub use operand::{ArrayArg, ArrayLike, raise, wrap, wrap_all};
use parking_lot::{Mutex, MutexGuard};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::{PyDict, PyTuple};
pub use swallowed::take_lost;
use weir::internal::{Export, Layouts, Variable, update};
use weir::{Array, DType, Device};

/// Call it after the ops are registered, since many methods are those functions.
pub fn register(core: &Bound<'_, PyModule>) -> PyResult<()> {
    core.add_class::<PyArray>()?;
    core.add_class::<index::ArrayAt>()?;
    core.add_class::<index::ArrayIterator>()?;
    add_functions!(core, construct::asarray, dlpack::from_dlpack, print::_swap_print_precision);
    methods::register(core)
}

/// An n-dimensional array, made from a number, nested lists or another library's array.
///
/// Without a `dtype`, Python's integers become int32 and all floats become float32.
// The object is a name for an immutable array: assignment and in-place operators rebind it.
#[pyclass(frozen, sequence, subclass, weakref, name = "array", module = "weir.core")]
pub struct PyArray(Mutex<Array>, Variable, Birth);

impl From<Array> for PyArray {
    #[inline]
    fn from(array: Array) -> PyArray {
        PyArray(Mutex::new(array), Variable::default(), Birth::now())
    }
}

impl PyArray {
    /// The object that a compiled function's state holds while it is traced.
    pub fn stand_in(array: Array) -> PyArray {
        PyArray(Mutex::new(array), Variable::default(), Birth::of_stand_in())
    }

    pub fn birth(&self) -> Birth {
        self.2
    }

    #[inline]
    fn note_change(object: &Bound<'_, PyArray>) -> Result<()> {
        object.get().2.note_change(|| Change::new((object.clone().unbind(), object.get().get())))
    }

    /// Only an export keeps the lock while other threads run.
    #[inline]
    fn lock(&self) -> MutexGuard<'_, Array> {
        self.0.try_lock().unwrap_or_else(|| Python::attach(|py| self.0.lock_py_attached(py)))
    }

    #[inline]
    pub fn get(&self) -> Array {
        self.lock().clone()
    }

    #[inline]
    pub fn set(&self, array: Array) {
        // The old array is dropped once the lock is free.
        let _old = std::mem::replace(&mut *self.lock(), array);
    }

    /// Sets it to `change` of its array. If that fails as it is computed, the old array comes back.
    #[inline]
    fn update(
        object: &Bound<'_, PyArray>,
        change: impl FnOnce(&Array) -> Result<Array>,
    ) -> Result<()> {
        PyArray::note_change(object)?;
        let (own, old) = (object.get(), object.get().get());
        own.set(update::rebind(&own.1, &old, change(&old)?)?);
        Ok(())
    }

    /// Reads its array for one of Python's protocols, whose caller may drop an error.
    fn read<T>(&self, py: Python<'_>, read: impl FnOnce() -> Result<T>) -> Result<T> {
        let id = self.lock().id();
        swallowed::read_or_repeat(py, id, read)
    }

    /// Shares the elements, so that writes show in this object.
    fn export(&self, device: Device, layouts: Layouts) -> Result<(Array, Export)> {
        weir::eval([&self.get()])?;
        // Exporting a clone would copy the elements, since they would count as shared. So this
        // holds the lock, and defers signal handlers, which might wait for it.
        let mut array = self.lock();
        let export = interpreter::without_signals(|| array.export(device, layouts))?;
        Ok((array.clone(), export))
    }
}

#[pymethods]
impl PyArray {
    // `__init__` does the work, so that a subclass may take other arguments.
    #[new]
    #[pyo3(signature = (*_args, **_kwargs), text_signature = "(val, dtype=None)")]
    fn new(_args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> PyArray {
        Array::scalar(false, DType::Bool).into()
    }

    #[pyo3(signature = (val, dtype = None))]
    fn __init__(&self, val: &Bound<'_, PyAny>, dtype: Option<DTypeArg>) -> PyResult<()> {
        self.set(construct::array_from(val, dtype.map(|dtype| dtype.0))?);
        Ok(())
    }

    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.get().shape())
    }

    /// The type of the elements.
    #[getter]
    fn dtype(&self) -> DTypeArg {
        DTypeArg(self.lock().dtype())
    }

    /// The number of axes.
    #[getter]
    fn ndim(&self) -> usize {
        self.lock().ndim()
    }

    /// The number of elements.
    #[getter]
    fn size(&self) -> usize {
        self.get().size()
    }

    /// Bytes in one element.
    #[getter]
    fn itemsize(&self) -> usize {
        self.dtype().0.size()
    }

    /// Bytes in all the elements.
    #[getter]
    fn nbytes(&self) -> usize {
        self.get().nbytes()
    }

    fn __repr__(&self, py: Python<'_>) -> Result<String> {
        self.read(py, || print::repr(&self.get()))
    }

    fn __hash__(&self) -> usize {
        std::ptr::from_ref(self).addr() >> 4
    }

    fn __copy__(&self) -> Result<PyArray> {
        Ok(self.get().snapshot()?.into())
    }

    fn __deepcopy__(&self, _memo: &Bound<'_, PyAny>) -> Result<PyArray> {
        self.__copy__()
    }
}
