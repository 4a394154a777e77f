//! Functions with rules of the user's own, and checkpointed functions.

use super::{Call, Transform, Transformed, vmap};
use crate::array::PyArray;
use crate::array::construct::Items;
use crate::error::{Error, Result};
use crate::tree::{self, Structure};
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use weir::transforms::{self, CustomRules};
use weir::{Array, ops};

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

/// Calls `fun`, and takes its result apart.
fn call_apart(fun: &Bound<'_, PyAny>, (args, kwargs): Rebuilt) -> Result<(Structure, Vec<Array>)> {
    let mut outputs = Vec::new();
    Ok((Structure::of(&fun.call(args, kwargs.as_ref())?, &mut outputs)?, outputs))
}

/// Runs Python from inside weir, and carries its exception back out.
fn attached<T>(work: impl FnOnce(Python<'_>) -> Result<T>) -> weir::Result<T> {
    Python::attach(work).map_err(Error::stash)
}

/// A function like `fun` whose gradient keeps none of its intermediate arrays, but calls it again.
///
/// Arrays that `fun` captures are constants to the gradient, so pass its parameters as arguments.
/// So are new arrays that it stores and does not return.
#[pyfunction]
pub fn checkpoint(fun: Bound<'_, PyAny>) -> Result<Transformed> {
    Transformed::new(fun, Checkpoint)
}

struct Checkpoint;

thread_local! {
    /// The objects that the running checkpoint, and those inside it, gave to their functions.
    static GIVEN: RefCell<Option<Vec<Py<PyArray>>>> = const { RefCell::new(None) };
}

fn note_given(objects: impl IntoIterator<Item = Py<PyArray>>) {
    if let Some(mut given) = GIVEN.take() {
        given.extend(objects);
        GIVEN.set(Some(given));
    }
}

impl Transform for Checkpoint {
    fn call<'py>(&self, call: &Call<'_, 'py>) -> Result<Bound<'py, PyAny>> {
        let py = call.fun.py();
        let (arguments, inputs) = Arguments::of(call)?;
        let first = Arc::new(OnceLock::new());
        let (fun, first_call) = (call.fun.clone().unbind(), first.clone());
        let flat = move |constants: &[Array]| {
            attached(|py| {
                let rebuilt = arguments.with(py, constants)?;
                tree::for_each_leaf(&rebuilt.clone().into_bound_py_any(py)?, &mut |leaf, _| {
                    note_given(leaf.cast().ok().cloned().map(Bound::unbind));
                    Ok(())
                })?;
                let (result, outputs) = call_apart(fun.bind(py), rebuilt)?;
                first_call
                    .get_or_init(|| (result, Vec::from_iter(constants.iter().map(Array::id))));
                Ok(outputs)
            })
        };
        let outer = GIVEN.replace(Some(Vec::new()));
        let outputs = transforms::checkpoint(Arc::new(flat), &inputs);
        let given = GIVEN.replace(outer).unwrap_or_default();
        let mut outputs = outputs?.into_iter();
        let (result, constants) = first.get().expect("the function has run");
        // The function got constants, and may have left them in a module. Whoever uses that module
        // next needs the arrays that derivatives follow.
        let originals: HashMap<_, _> = constants.iter().zip(inputs).collect();
        for object in given.iter().map(Py::get) {
            if let Some(original) = originals.get(&object.get().id()) {
                object.set(original.clone());
            }
        }
        note_given(given);
        result.build(py, &mut outputs)
    }
}

#[derive(Default)]
struct RuleSet {
    vjp: Option<Py<PyAny>>,
    jvp: Option<Py<PyAny>>,
    vmap: Option<Py<PyAny>>,
}

/// A function whose `vjp`, `jvp` and `vmap` rules can be given, by using those methods as
/// decorators. A transform that finds no rule goes through the function's own ops.
///
/// Where a rule takes the arguments, it gets a tuple of them, or the only one as it is.
#[pyclass(frozen, dict, weakref, name = "custom_function", module = "weir.core")]
pub struct CustomFunction {
    fun: Py<PyAny>,
    rules: Mutex<RuleSet>,
}

impl CustomFunction {
    fn set_rule<'py>(
        &self,
        rule: Bound<'py, PyAny>,
        slot: fn(&mut RuleSet) -> &mut Option<Py<PyAny>>,
    ) -> Bound<'py, PyAny> {
        // The old rule is dropped once the lock is free.
        let _old = slot(&mut self.rules.lock()).replace(rule.clone().unbind());
        rule
    }
}

#[pymethods]
impl CustomFunction {
    #[new]
    fn new(f: Py<PyAny>) -> CustomFunction {
        CustomFunction { fun: f, rules: Mutex::default() }
    }

    /// Sets `f(primals, cotangents, outputs)`, which returns a cotangent for each argument.
    fn vjp<'py>(&self, f: Bound<'py, PyAny>) -> Bound<'py, PyAny> {
        self.set_rule(f, |rules| &mut rules.vjp)
    }

    /// Sets `f(primals, tangents)`, which returns a tangent for each output.
    fn jvp<'py>(&self, f: Bound<'py, PyAny>) -> Bound<'py, PyAny> {
        self.set_rule(f, |rules| &mut rules.jvp)
    }

    /// Sets `f(inputs, axes)`, which returns the outputs and their batch axes.
    fn vmap<'py>(&self, f: Bound<'py, PyAny>) -> Bound<'py, PyAny> {
        self.set_rule(f, |rules| &mut rules.vmap)
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Result<Bound<'py, PyAny>> {
        let py = args.py();
        let call = Call {
            fun: self.fun.bind(py),
            args,
            kwargs: kwargs.filter(|kwargs| !kwargs.is_empty()),
        };
        let (arguments, inputs) = Arguments::of(&call)?;
        let (result, outputs) = call_apart(call.fun, arguments.with(py, &inputs)?)?;
        let rules = {
            let RuleSet { vjp, jvp, vmap } = &*self.rules.lock();
            let [vjp, jvp, vmap] =
                [vjp, jvp, vmap].map(|rule| rule.as_ref().map(|f| f.clone_ref(py)));
            RuleSet { vjp, jvp, vmap }
        };
        let rules = Arc::new(BoundRules { rules, arguments, result });
        let outputs = transforms::with_rules(rules.clone(), &inputs, outputs)?;
        rules.result.build(py, &mut outputs.into_iter())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.fun)?;
        let Some(rules) = self.rules.try_lock() else { return Ok(()) };
        [&rules.vjp, &rules.jvp, &rules.vmap].into_iter().try_for_each(|rule| visit.call(rule))
    }

    fn __clear__(&self) {
        let _old = std::mem::take(&mut *self.rules.lock());
    }
}

/// The rules for one call.
struct BoundRules {
    rules: RuleSet,
    arguments: Arguments,
    result: Structure,
}

/// The only item of a tuple of one, or else the tuple.
fn unwrapped(args: Bound<'_, PyTuple>) -> PyResult<Bound<'_, PyAny>> {
    if args.len() == 1 { args.get_item(0) } else { Ok(args.into_any()) }
}

fn rule<'a, 'py>(py: Python<'py>, rule: &'a Option<Py<PyAny>>) -> &'a Bound<'py, PyAny> {
    rule.as_ref().expect("only rules that were set are asked for").bind(py)
}

/// The arrays of a vjp rule's answer. An argument that it skips or gives `None` for gets zeros.
fn cotangents_in(
    answer: &Bound<'_, PyAny>,
    args: &Bound<'_, PyTuple>,
    primals: &[Array],
) -> Result<Vec<Array>> {
    let zeros = |like: &Array| ops::zeros(like.shape(), like.dtype());
    let mut cotangents = Vec::new();
    match Items::of(answer).filter(|items| items.len() == args.len() && args.len() > 1) {
        None => tree::push_arrays(answer, &mut cotangents)?,
        Some(items) => {
            for (item, arg) in items.zip(args) {
                tree::push_arrays(&item, &mut cotangents)?;
                for skipped in if item.is_none() { tree::arrays_in(&arg)? } else { vec![] } {
                    cotangents.push(zeros(&skipped)?);
                }
            }
        }
    }
    for skipped in primals.iter().skip(cotangents.len()) {
        cotangents.push(zeros(skipped)?);
    }
    Ok(cotangents)
}

impl CustomRules for BoundRules {
    fn has_vjp(&self) -> bool {
        self.rules.vjp.is_some()
    }

    fn has_jvp(&self) -> bool {
        self.rules.jvp.is_some()
    }

    fn has_vmap(&self) -> bool {
        self.rules.vmap.is_some()
    }

    fn vjp(
        &self,
        primals: &[Array],
        cotangents: &[Array],
        outputs: &[Array],
    ) -> weir::Result<Vec<Array>> {
        attached(|py| {
            let (args, kwargs) = self.arguments.with(py, primals)?;
            let like_result = |arrays: &[Array]| self.result.build(py, &mut arrays.iter().cloned());
            let given = (unwrapped(args.clone())?, like_result(cotangents)?, like_result(outputs)?);
            cotangents_in(&rule(py, &self.rules.vjp).call(given, kwargs.as_ref())?, &args, primals)
        })
    }

    fn jvp(&self, primals: &[Array], tangents: &[Array]) -> weir::Result<Vec<Array>> {
        attached(|py| {
            let (args, kwargs) = self.arguments.with(py, primals)?;
            let given = (unwrapped(args)?, unwrapped(self.arguments.with(py, tangents)?.0)?);
            tree::arrays_in(&rule(py, &self.rules.jvp).call(given, kwargs.as_ref())?)
        })
    }

    fn vmap(
        &self,
        inputs: &[Array],
        batched: &[bool],
    ) -> weir::Result<Vec<(Array, Option<usize>)>> {
        attached(|py| {
            let (args, kwargs) = self.arguments.with(py, inputs)?;
            let mut batched = batched.iter();
            let axes = self.arguments.positional.build_with(py, &mut |leaf| {
                let is_batched = leaf.is_none() && batched.next() == Some(&true);
                Ok(is_batched.then_some(0).into_bound_py_any(py)?)
            })?;
            let given = (unwrapped(args)?, unwrapped(axes.cast_into()?)?);
            let answer = rule(py, &self.rules.vmap).call(given, kwargs.as_ref())?;
            let (outputs, axes): (Bound<'_, PyAny>, Bound<'_, PyAny>) =
                answer.extract().map_err(|_| {
                    Error::value(
                        "[custom_function] The vmap rule must return the outputs and their axes.",
                    )
                })?;
            let pairs = tree::arrays_in(&outputs)?.into_iter().zip(vmap::axes_in(&axes, &outputs)?);
            let from_start = |(output, axis): (Array, Option<isize>)| {
                let axis =
                    axis.map(|axis| if axis < 0 { axis + output.ndim() as isize } else { axis });
                (output, axis.map(|axis| axis as usize))
            };
            Ok(pairs.map(from_start).collect())
        })
    }
}
