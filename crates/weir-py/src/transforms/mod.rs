//! Evaluation and transforms, over trees.

mod compile;
mod custom;
mod grad;
mod key;
mod loop_state;
mod loops;
mod owners;
mod replacement;
mod state;
mod vmap;
mod workers;

use crate::add_functions;
use crate::array::take_lost;
use crate::error::{Error, Result};
use crate::tree::{self, Structure};
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use std::sync::Arc;
use weir::Array;

pub fn register(core: &Bound<'_, PyModule>) -> PyResult<()> {
    add_functions!(core, eval, async_eval, vmap::vmap, custom::checkpoint);
    core.add_class::<custom::CustomFunction>()?;
    add_functions!(core, grad::grad, grad::value_and_grad, grad::vjp, grad::jvp);
    add_functions!(core, compile::compile, compile::enable_compile, compile::disable_compile);
    add_functions!(core, compile::_follow, _is_tracked, loops::_scan, loops::_while_loop);
    add_functions!(core, loop_state::is_watching);
    Ok(())
}

/// Whether an array in the tree depends on the arguments of a running transform.
#[pyfunction]
fn _is_tracked(tree: &Bound<'_, PyAny>) -> Result<bool> {
    Ok(tree::arrays_in(tree)?.iter().any(weir::transforms::is_tracked))
}

/// Computes the arrays in these trees and waits for them. Other leaves are passed over.
///
/// No program needs this, except to time its work.
#[pyfunction]
#[pyo3(signature = (*args))]
fn eval(args: &Bound<'_, PyTuple>) -> Result<()> {
    let arrays = tree::arrays_in(args)?;
    if let Some(lost) = take_lost(args.py(), arrays.iter().map(Array::id)) {
        return Err(lost.into());
    }
    Ok(weir::eval(&arrays)?)
}

/// Starts computing the arrays in these trees.
#[pyfunction]
#[pyo3(signature = (*args))]
fn async_eval(args: &Bound<'_, PyTuple>) -> Result<()> {
    Ok(weir::async_eval(&tree::arrays_in(args)?)?)
}

/// One call of a transformed function.
struct Call<'a, 'py> {
    fun: &'a Bound<'py, PyAny>,
    args: &'a Bound<'py, PyTuple>,
    kwargs: Option<&'a Bound<'py, PyDict>>,
}

/// A call's arguments without their arrays.
struct Arguments {
    positional: Structure,
    named: Option<Structure>,
}

type Rebuilt<'py> = (Bound<'py, PyTuple>, Option<Bound<'py, PyDict>>);

impl Arguments {
    fn of(call: &Call<'_, '_>) -> Result<(Arguments, Vec<Array>)> {
        let mut arrays = Vec::new();
        let positional = Structure::of(call.args, &mut arrays)?;
        let named = call.kwargs.map(|kwargs| Structure::of(kwargs, &mut arrays)).transpose()?;
        Ok((Arguments { positional, named }, arrays))
    }

    fn with<'py>(&self, py: Python<'py>, arrays: &[Array]) -> Result<Rebuilt<'py>> {
        let mut arrays = arrays.iter().cloned();
        let args = self.positional.build(py, &mut arrays)?.cast_into()?;
        let kwargs = self.named.as_ref().map(|named| named.build(py, &mut arrays)).transpose()?;
        Ok((args, kwargs.map(Bound::cast_into).transpose()?))
    }
}

type DeepCopy<'a> = dyn Fn(&Py<PyAny>) -> PyResult<Py<PyAny>> + 'a;

trait Transform: Send + Sync {
    fn call<'py>(&self, call: &Call<'_, 'py>) -> Result<Bound<'py, PyAny>>;

    /// What a deep copy takes in place of this one, if they cannot share it.
    fn deep_copy(&self, _copy: &DeepCopy<'_>) -> PyResult<Option<Arc<dyn Transform>>> {
        Ok(None)
    }

    /// Shows the cycle collector the objects that it keeps.
    fn traverse(&self, _visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        Ok(())
    }
}

// A transformed function. It has the name and the documentation of the original, so the class has
// none of its own. As in MLX, it does not bind as a method when a class holds it.
#[pyclass(frozen, dict, weakref, name = "_Transformed", module = "weir.core")]
pub struct Transformed {
    fun: Py<PyAny>,
    transform: Arc<dyn Transform>,
}

impl Transformed {
    fn new(fun: Bound<'_, PyAny>, transform: impl Transform + 'static) -> Result<Transformed> {
        if !fun.is_callable() {
            return Err(Error::expected("a function to transform", &fun));
        }
        Ok(Transformed { fun: fun.unbind(), transform: Arc::new(transform) })
    }
}

#[pymethods]
impl Transformed {
    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Result<Bound<'py, PyAny>> {
        let kwargs = kwargs.filter(|kwargs| !kwargs.is_empty());
        let call = Call { fun: self.fun.bind(args.py()), args, kwargs };
        compile::follow_arguments(&call)?;
        self.transform.call(&call)
    }

    fn __getattr__(&self, py: Python<'_>, name: &str) -> PyResult<Py<PyAny>> {
        self.fun.getattr(py, name)
    }

    #[getter(__doc__)]
    fn documentation(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.fun.getattr(py, "__doc__")
    }

    #[getter(__wrapped__)]
    fn original(&self) -> &Py<PyAny> {
        &self.fun
    }

    fn __copy__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    // A module's copy must run its own weights, where it holds a transform of one of its methods.
    fn __deepcopy__(slf: Py<Self>, memo: &Bound<'_, PyAny>) -> PyResult<Py<Self>> {
        let deepcopy = memo.py().import("copy")?.getattr("deepcopy")?;
        let copy = |object: &Py<PyAny>| Ok(deepcopy.call1((object, memo))?.unbind());
        let (fun, own) = (copy(&slf.get().fun)?, &slf.get().transform);
        if fun.is(&slf.get().fun) {
            return Ok(slf);
        }
        let transform = own.deep_copy(&copy)?.unwrap_or_else(|| own.clone());
        Py::new(memo.py(), Transformed { fun, transform })
    }

    // Like any function it is pickled by name, so it must be what that name stands for.
    fn __reduce__<'py>(slf: &Bound<'py, Self>) -> Result<(Bound<'py, PyAny>, (String,))> {
        let fun = slf.get().fun.bind(slf.py());
        let name = format!("{}:{}", fun.getattr("__module__")?, fun.getattr("__qualname__")?);
        let resolve = slf.py().import("pkgutil")?.getattr("resolve_name")?;
        if !resolve.call1((&name,)).is_ok_and(|found| found.is(slf)) {
            return Err(Error::type_(format!(
                "Cannot pickle this transform of {name}: no module has it under that name."
            )));
        }
        Ok((resolve, (name,)))
    }

    // No cycle runs through transformed functions alone, so some other member can be cleared.
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.fun)?;
        // Copies that share a transform would each report its objects.
        if Arc::strong_count(&self.transform) == 1 {
            self.transform.traverse(&visit)
        } else {
            Ok(())
        }
    }
}
