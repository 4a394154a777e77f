//! Raises a read's error again if C code has dropped it.
//!
//! NumPy tries one protocol after another, such as `__index__`, a buffer and `__array__`, and clears
//! each error. But Ctrl-C and an undone update are raised only once, so the next try would succeed
//! and nobody would be told. An exception that reaches Python code gets a traceback, which tells.

use crate::error::Result;
use parking_lot::Mutex;
use pyo3::ffi;
use pyo3::prelude::*;
use std::ffi::{c_int, c_void};

struct Raised {
    /// The id of the array that was read.
    array: u64,
    error: PyErr,
    /// The address of the traceback that it had then, as one from a signal's handler does.
    traceback: Option<usize>,
}

static LAST: Mutex<Option<Raised>> = Mutex::new(None);

fn traceback_of(py: Python<'_>, error: &PyErr) -> Option<usize> {
    // Before Python 3.12, `PyErr::traceback` stays what it was when the error was made.
    let traceback = error.value(py).getattr(pyo3::intern!(py, "__traceback__"));
    traceback.ok().map(|traceback| traceback.as_ptr().addr())
}

/// Takes the last error. It is dropped if Python has seen it, since its traceback holds frames and
/// their arrays. That may run Python, so the lock is free by then.
fn take_unseen(py: Python<'_>) -> Option<Raised> {
    let last = LAST.lock().take();
    last.filter(|last| traceback_of(py, &last.error) == last.traceback)
}

fn keep(raised: Raised) {
    let _earlier = LAST.lock().replace(raised);
}

extern "C" fn forget_if_seen(_: *mut c_void) -> c_int {
    Python::try_attach(|py| take_unseen(py).map(keep));
    0
}

/// The last error, if it was lost and came from one of the arrays with these ids.
pub fn take_lost(py: Python<'_>, arrays: impl IntoIterator<Item = u64>) -> Option<PyErr> {
    let last = take_unseen(py)?;
    if arrays.into_iter().any(|array| array == last.array) {
        return Some(last.error);
    }
    keep(last);
    None
}

/// The outcome of `read`, which reads the array with this id, or else its last error if that was lost.
pub fn read_or_repeat<T>(
    py: Python<'_>,
    array: u64,
    read: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let error = match take_lost(py, [array]).map_or_else(read, |lost| Err(lost.into())) {
        Ok(value) => return Ok(value),
        Err(error) => PyErr::from(error),
    };
    keep(Raised { array, traceback: traceback_of(py, &error), error: error.clone_ref(py) });
    // SAFETY: the function ignores its argument. If the queue is full, the next read does its work.
    unsafe { ffi::Py_AddPendingCall(Some(forget_if_seen), std::ptr::null_mut()) };
    Err(error.into())
}
