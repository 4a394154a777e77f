//! Tracing a function once, and replaying it.

use super::key::Key;
use super::owners::Owners;
use super::state::{Followed, FollowedState, is_being_made};
use super::{Arguments, Call, DeepCopy, Transform, Transformed, custom, loop_state, workers};
use crate::array::{Birth, PyArray};
use crate::error::{Error, Result};
use crate::tree::Structure;
use crate::{interpreter, update};
use foldhash::HashMap;
use parking_lot::ReentrantMutex;
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::{PyDict, PyType, PyWeakrefReference};
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use weir::Array;
use weir::transforms::{self, Attachment, Compiled, Signature, Traced, Tracer};

/// A function that runs the Python of `fun` once for each kind of call, and then replays its ops.
///
/// Arguments are trees of arrays and constants. A new shape, dtype or constant traces again, but
/// with `shapeless` a new shape does so only if the function read a shape.
///
/// Every call reads and writes the function's state afresh: the modules and optimizers that it
/// uses, the random state, and the arrays in the trees `inputs` and `outputs`. Any other value that
/// `fun` captures stays as it was first traced, unless an enclosing transform follows it.
#[pyfunction]
#[pyo3(signature = (fun, inputs = None, outputs = None, shapeless = false))]
pub fn compile(
    fun: Bound<'_, PyAny>,
    inputs: Option<Py<PyAny>>,
    outputs: Option<Py<PyAny>>,
    shapeless: bool,
) -> Result<Transformed> {
    Transformed::new(fun, Compilation::new(inputs, outputs, shapeless))
}

/// Lets compiled functions replay their traces, as they do by default.
#[pyfunction]
pub fn enable_compile() {
    transforms::set_compile_enabled(true);
}

/// Makes compiled functions run their Python on every call, so that they can be debugged.
#[pyfunction]
pub fn disable_compile() {
    transforms::set_compile_enabled(false);
}

struct Compilation {
    traces: Compiled,
    inputs: Option<Py<PyAny>>,
    outputs: Option<Py<PyAny>>,
    shapeless: bool,
    owners: Owners,
    /// Held during a trace, when the state may hold placeholders.
    tracing: ReentrantMutex<()>,
}

/// What is kept with a trace. Its outputs are the result's arrays, and then the written state.
struct TracedTrees {
    result: Structure,
    /// Indices into the state's arrays, each with whether the function changed that one in place.
    written: Vec<(usize, bool)>,
    classes: Vec<Py<PyType>>,
}

fn trees_of(traced: &Traced) -> &TracedTrees {
    traced.attachment.downcast_ref().expect("only outcomes are attached")
}

/// A trace that this thread is making.
struct Recording {
    tracer: Tracer,
    followed: Followed,
    /// The modules and optimizers that the function has used, by address.
    met: HashMap<usize, Py<PyAny>>,
    /// Those of them that added to the state, in order.
    found: Vec<Py<PyAny>>,
    /// Those that the function made itself.
    made: Vec<Py<PyWeakrefReference>>,
}

thread_local! {
    /// From the outermost.
    static RECORDINGS: RefCell<Vec<Rc<RefCell<Recording>>>> = const { RefCell::new(Vec::new()) };
}

/// Makes this thread's traces follow a module or an optimizer that is about to be used.
#[pyfunction]
pub fn _follow(owner: &Bound<'_, PyAny>) -> Result<()> {
    loop_state::watch(owner)?;
    workers::note_use(owner)?;
    for recording in RECORDINGS.with_borrow(Vec::clone) {
        // A signal's handler can come here while an earlier call is at work.
        let Ok(mut recording) = recording.try_borrow_mut() else { continue };
        let Recording { tracer, followed, met, found, made } = &mut *recording;
        if met.insert(owner.as_ptr().addr(), owner.clone().unbind()).is_some() {
            continue;
        }
        if is_being_made(owner) {
            made.push(PyWeakrefReference::new(owner)?.unbind());
        } else if followed.state.add_owner(owner)? {
            found.push(owner.clone().unbind());
            followed.catch_up(owner.py(), *tracer)?;
        }
    }
    Ok(())
}

fn is_following() -> bool {
    !RECORDINGS.with_borrow(Vec::is_empty) || loop_state::is_watching()
}

/// A transform takes the modules among its arguments apart, and no hook of theirs sees that.
pub fn follow_arguments(call: &Call<'_, '_>) -> Result<()> {
    if !is_following() {
        return Ok(());
    }
    let mut found = FollowedState::default();
    found.add_tree(call.args)?;
    call.kwargs.iter().try_for_each(|kwargs| found.add_tree(kwargs))?;
    found.modules.iter().try_for_each(|module| _follow(module.bind(call.fun.py())))
}

/// A call's arguments, as far as they choose its trace.
struct Request {
    key: Key,
    arguments: Vec<Array>,
}

impl Request {
    fn of(call: &Call<'_, '_>) -> Result<Request> {
        let mut request = Request { key: Key::default(), arguments: Vec::new() };
        request.key.bytes.reserve(128);
        request.key.visit(call.args, &mut request.arguments, 0)?;
        if let Some(kwargs) = call.kwargs {
            request.key.visit(kwargs, &mut request.arguments, 0)?;
        }
        Ok(request)
    }

    fn with_signature<T>(&self, state: &FollowedState, take: impl FnOnce(&Signature) -> T) -> T {
        let constants = &[&self.key.bytes[..], b"|", &state.outline].concat();
        take(&Signature { constants, arguments: &self.arguments, state: &state.arrays })
    }
}

/// A trace with the state that it reads. `after` has the positions that it writes, if they differ.
struct Ready {
    traced: Arc<Traced>,
    before: FollowedState,
    after: Option<FollowedState>,
    /// The captured objects that the function changed in place. Their arrays are the last outputs.
    changed: Vec<Py<PyArray>>,
}

impl Compilation {
    fn new(inputs: Option<Py<PyAny>>, outputs: Option<Py<PyAny>>, shapeless: bool) -> Compilation {
        let (owners, tracing) = Default::default();
        Compilation {
            traces: Compiled::new(shapeless),
            inputs,
            outputs,
            shapeless,
            owners,
            tracing,
        }
    }

    /// The state as it is now, and how many of its arrays, the first ones, are declared outputs.
    fn state(&self, py: Python<'_>) -> Result<(FollowedState, usize)> {
        let mut state = FollowedState::default();
        state.push(b'g', self.owners.generation());
        self.outputs.iter().try_for_each(|tree| state.add_tree(tree.bind(py)))?;
        let declared_outputs = state.arrays.len();
        self.inputs.iter().try_for_each(|tree| state.add_tree(tree.bind(py)))?;
        self.owners.living(py).iter().try_for_each(|owner| state.add_owner(owner).map(drop))?;
        Ok((state, declared_outputs))
    }

    /// An enclosing trace follows the modules that this function does, even if it is only replayed.
    fn show_owners(&self, py: Python<'_>) -> Result<()> {
        if !is_following() {
            return Ok(());
        }
        self.state(py)?.0.modules.iter().try_for_each(|module| _follow(module.bind(py)))?;
        self.owners.living(py).iter().try_for_each(_follow)
    }

    fn find(&self, py: Python<'_>, request: &Request) -> Result<Option<Ready>> {
        let before = self.state(py)?.0;
        let found = request.with_signature(&before, |signature| self.traces.find(signature));
        let found = found.filter(|traced| !traced.may_miss_tracers());
        Ok(found.map(|traced| Ready { traced, before, after: None, changed: Vec::new() }))
    }

    /// Runs the function on placeholders for its arguments, and on stand-ins for its state.
    fn run<'py>(
        &self,
        call: &Call<'_, 'py>,
        placeholders: &[Array],
        recording: &Rc<RefCell<Recording>>,
    ) -> Result<Bound<'py, PyAny>> {
        let py = call.fun.py();
        let tracer = recording.borrow().tracer;
        recording.borrow_mut().followed.catch_up(py, tracer)?;
        let (args, kwargs) = Arguments::of(call)?.0.with(py, placeholders)?;
        let all = (call.fun, args, kwargs.unwrap_or_else(|| PyDict::new(py))).into_pyobject(py)?;
        let with_hooks = py.import("weir._following")?.getattr("trace")?;
        RECORDINGS.with_borrow_mut(|open| open.push(recording.clone()));
        let result = workers::watching(tracer, || interpreter::call(&with_hooks, &all, None));
        drop(RECORDINGS.with_borrow_mut(Vec::pop));
        let Recording { met, found, made, .. } = &mut *recording.borrow_mut();
        found.iter().try_for_each(|owner| self.owners.add(owner.bind(py)))?;
        // What the function makes is made anew on every call, and is state only if it is kept.
        met.clear();
        if made.iter().any(|owner| owner.bind(py).upgrade().is_some()) {
            py.import("gc")?.call_method0("collect")?;
        }
        let mut kept = made.iter().filter_map(|owner| owner.bind(py).upgrade());
        kept.try_for_each(|owner| self.owners.add(&owner))?;
        Ok(result?)
    }

    /// Makes a trace, and leaves the state as it was. If the function raises, that comes second,
    /// and the trace only gives values to what the function had added to its state.
    fn trace(&self, call: &Call<'_, '_>, request: &Request) -> Result<(Ready, Option<Error>)> {
        let py = call.fun.py();
        let (mut states, mut failure, mut is_reusable) = (None, None, true);
        let mut changed = Vec::new();
        let mut traced = Traced::of(&request.arguments, |tracer, placeholders| {
            let followed = Followed { state: self.state(py)?.0, stand_ins: Vec::new() };
            let (met, found, made) = Default::default();
            let recording = Rc::new(RefCell::new(Recording { tracer, followed, met, found, made }));
            let mut outputs = Vec::new();
            let (result, changes) = Birth::in_compiled(|| self.run(call, placeholders, &recording));
            let followed = &mut recording.borrow_mut().followed;
            let ended = (followed.check_changes(py, &changes).and(result))
                .and_then(|result| Ok((Structure::of(&result, &mut outputs)?, self.state(py)?)));
            let in_place = followed.kept_objects(py);
            // A replay would neither change a captured object, nor see that one of the state's has.
            is_reusable = changes.is_empty()
                && !followed.state.loose_arrays(py).any(|array| tracer.has_captured(array));
            // A placeholder that no running transform tracks will never have a value.
            let is_dead = |array: &Array| array.is_abstract() && !transforms::is_tracked(array);
            let has_failed = ended.is_err();
            followed.restore(py, |now| has_failed || tracer.has_seen(now) || is_dead(now))?;
            let (result, (after, declared_outputs)) = match ended {
                Ok(ended) => ended,
                Err(error) => {
                    (failure, is_reusable) = (Some(error), false);
                    (Structure::default(), (self.state(py)?.0, 0))
                }
            };
            // A replay writes arrays into containers. It cannot make or change those.
            let has_same_outline = after.outline == followed.state.outline;
            is_reusable &= has_same_outline;
            let mut written = Vec::new();
            for (index, array) in after.arrays.iter().enumerate() {
                if has_same_outline && followed.stand_ins.get(index) == Some(&array.id()) {
                    continue;
                } else if tracer.has_seen(array) || index < declared_outputs {
                    written.push((index, has_same_outline && in_place.get(index) == Some(&true)));
                    outputs.push(array.clone());
                } else {
                    // Another thread may have put it there, which no replay must do again.
                    is_reusable &= is_dead(array);
                }
            }
            for (object, old) in changes.iter().map(|change| &**change) {
                if tracer.has_seen(&object.get().get()) {
                    changed.extend((!has_failed).then(|| object.clone_ref(py)));
                    outputs.extend((!has_failed).then(|| object.get().get()));
                    object.get().set(old.clone());
                }
            }
            states = Some((std::mem::take(&mut followed.state), after));
            let classes = request.key.classes.iter().map(|class| class.clone_ref(py)).collect();
            let trees = TracedTrees { result, written, classes };
            Ok::<_, Error>((outputs, Box::new(trees) as Attachment))
        })?;
        traced.is_reusable &= is_reusable;
        let (before, after) = states.expect("the function has run");
        let traced =
            request.with_signature(&before, |signature| self.traces.remember(signature, traced));
        self.owners.watch(py, &before.modules)?;
        Ok((Ready { traced, before, after: Some(after), changed }, failure))
    }
}

impl Ready {
    /// Replays the trace and writes the state. Gives the arrays of the result.
    fn replay(&self, py: Python<'_>, request: &Request) -> Result<Vec<Array>> {
        let Ready { traced, before, after, changed } = self;
        let mut outputs = traced.replay(&request.arguments, &before.arrays)?;
        for (object, array) in changed.iter().zip(outputs.split_off(outputs.len() - changed.len()))
        {
            object.get().set(array);
        }
        let written = &trees_of(traced).written;
        let new = outputs.split_off(outputs.len() - written.len());
        let state = after.as_ref().unwrap_or(before);
        let has_same_outline = after.as_ref().is_none_or(|after| after.outline == before.outline);
        let old = written.iter().map(|&(index, _)| match has_same_outline {
            true => before.arrays[index].clone(),
            false => state.read(py, index),
        });
        let new = update::of_compiled_state(old.collect(), new, &outputs)?;
        for (&(index, in_place), array) in written.iter().zip(new) {
            state.write(py, index, array, in_place)?;
        }
        Ok(outputs)
    }
}

impl Transform for Compilation {
    fn call<'py>(&self, call: &Call<'_, 'py>) -> Result<Bound<'py, PyAny>> {
        let py = call.fun.py();
        if !transforms::is_compile_enabled() {
            return Ok(interpreter::call(call.fun, call.args, call.kwargs)?);
        }
        let request = Request::of(call)?;
        self.show_owners(py)?;
        let tracing = self.tracing.lock_py_attached(py);
        self.owners.notice_deaths(py);
        let (ready, failure) = match self.find(py, &request)? {
            Some(ready) => {
                drop(tracing);
                (ready, None)
            }
            None => self.trace(call, &request)?,
        };
        let trees = trees_of(&ready.traced);
        let Some(error) = failure else {
            return trees.result.build(py, &mut ready.replay(py, &request)?.into_iter());
        };
        if !trees.written.is_empty() {
            ready.replay(py, &request)?;
        }
        Err(error)
    }

    fn deep_copy(&self, copy: &DeepCopy<'_>) -> PyResult<Option<Arc<dyn Transform>>> {
        let [inputs, outputs] = [&self.inputs, &self.outputs].map(|it| it.as_ref().map(copy));
        let own = Compilation::new(inputs.transpose()?, outputs.transpose()?, self.shapeless);
        Ok(Some(Arc::new(own)))
    }

    fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.inputs)?;
        visit.call(&self.outputs)?;
        self.traces.try_for_each_held(|held| match held.downcast_ref::<TracedTrees>() {
            Some(TracedTrees { result, classes, .. }) => {
                classes.iter().try_for_each(|class| visit.call(class))?;
                result.traverse(visit)
            }
            None => custom::traverse_rules(held, visit),
        })
    }
}
