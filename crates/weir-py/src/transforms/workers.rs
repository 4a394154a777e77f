//! Tells a trace which modules other threads use while it is made. It cannot follow those, since the
//! threads may have nothing to do with it. But it is not reused if one of their arrays reaches it.

use super::state::FollowedState;
use crate::error::Result;
use foldhash::HashMap;
use parking_lot::Mutex;
use pyo3::prelude::*;
use std::thread::{self, ThreadId};
use weir::transforms::Tracer;

struct OpenTrace {
    tracer: Tracer,
    thread: ThreadId,
    /// What other threads have used, by address. Holding them keeps those from being used again.
    met: HashMap<usize, Py<PyAny>>,
}

static OPEN: Mutex<Vec<OpenTrace>> = Mutex::new(Vec::new());

/// Runs the function that this thread traces.
pub fn watching<T>(tracer: Tracer, function: impl FnOnce() -> T) -> T {
    let thread = thread::current().id();
    OPEN.lock().push(OpenTrace { tracer, thread, met: HashMap::default() });
    let result = function();
    // Dropping a module may run Python, so the lock goes first.
    let _closed = {
        let mut open = OPEN.lock();
        open.iter().rposition(|trace| trace.thread == thread).map(|own| open.remove(own))
    };
    result
}

/// Notes a module or an optimizer that this thread is about to use, for other threads' traces.
pub fn note_use(owner: &Bound<'_, PyAny>) -> Result<()> {
    let (thread, address) = (thread::current().id(), owner.as_ptr().addr());
    let mut tracers = Vec::new();
    for trace in OPEN.lock().iter_mut().filter(|trace| trace.thread != thread) {
        trace.met.entry(address).or_insert_with(|| {
            tracers.push(trace.tracer);
            owner.clone().unbind()
        });
    }
    if !tracers.is_empty() {
        let mut state = FollowedState::default();
        state.add_owner(owner)?;
        tracers.iter().for_each(|tracer| tracer.note_workers_arrays(&state.arrays));
    }
    Ok(())
}
