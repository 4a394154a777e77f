//! `random.state`.

use crate::array::{PyArray, wrap};
use crate::error::Result;
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use weir::random;

/// The calling thread's random state, as a sequence of one key. Compiled functions follow it,
/// whether or not their `inputs` and `outputs` list it.
#[pyclass(frozen, sequence, name = "_RandomState", module = "weir.core.random")]
pub struct RandomState;

fn check_position(position: isize) -> PyResult<()> {
    match position {
        0 | -1 => Ok(()),
        _ => Err(PyIndexError::new_err("The random state holds one key.")),
    }
}

#[pymethods]
impl RandomState {
    fn __len__(&self) -> usize {
        1
    }

    fn __getitem__(&self, position: isize) -> Result<PyArray> {
        check_position(position)?;
        wrap(random::state())
    }

    fn __reduce__(&self) -> &'static str {
        "state"
    }
}
