//! Derivatives.

use super::replacement::Replacement;
use super::{Call, Transform, Transformed};
use crate::args::{Error, Ints, Result};
use crate::array::construct::Items;
use crate::array::{PyArray, wrap_all};
use crate::error::type_name;
use crate::interpreter;
use crate::tree::Structure;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use weir::{Array, transforms};

/// A function that gives the gradient of `fun`, which must return a scalar array.
///
/// The gradient is taken by the arguments at `argnums` (by default the first) and the keyword
/// arguments in `argnames`. Each is a tree of arrays, and its gradient is a tree of that form.
/// Several positions give a tuple. Names give a pair of that and a dict.
#[pyfunction]
#[pyo3(signature = (fun, argnums = None, argnames = Names(vec![])), text_signature = "(fun, argnums=None, argnames=[])")]
pub fn grad(fun: Bound<'_, PyAny>, argnums: Option<Ints>, argnames: Names) -> Result<Transformed> {
    Transformed::new(fun, Gradient::new(false, argnums, argnames)?)
}

/// Like `grad`, but the new function returns the value of `fun` and then the gradient.
///
/// `fun` may return a tuple whose first item is the scalar. The other items are passed through.
#[pyfunction]
#[pyo3(signature = (fun, argnums = None, argnames = Names(vec![])), text_signature = "(fun, argnums=None, argnames=[])")]
pub fn value_and_grad(
    fun: Bound<'_, PyAny>,
    argnums: Option<Ints>,
    argnames: Names,
) -> Result<Transformed> {
    Transformed::new(fun, Gradient::new(true, argnums, argnames)?)
}

/// A name or a collection of them.
pub struct Names(Vec<String>);

impl FromPyObject<'_, '_> for Names {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Names> {
        if object.is_instance_of::<PyString>() {
            return Ok(Names(vec![object.extract()?]));
        }
        object.try_iter()?.map(|name| name?.extract()).collect::<PyResult<_>>().map(Names)
    }
}

struct Gradient {
    with_value: bool,
    /// Ascending.
    positions: Vec<usize>,
    names: Vec<String>,
}

impl Gradient {
    fn new(with_value: bool, argnums: Option<Ints>, Names(mut names): Names) -> Result<Gradient> {
        let mut positions = match argnums {
            Some(argnums) => argnums.to_vec(),
            None if names.is_empty() => vec![0],
            None => vec![],
        };
        positions.sort_unstable();
        names.sort_unstable();
        names.dedup();
        let gradient = Gradient {
            with_value,
            positions: positions.iter().map(|&p| p as usize).collect(),
            names,
        };
        if positions.is_empty() && gradient.names.is_empty() {
            return Err(gradient.error("No argument was chosen to take the gradient by.".into()));
        }
        if positions.first().is_some_and(|&first| first < 0)
            || !positions.is_sorted_by(|a, b| a < b)
        {
            return Err(gradient
                .error(format!("argnums {positions:?} has a negative or repeated position.")));
        }
        Ok(gradient)
    }

    fn op(&self) -> &'static str {
        if self.with_value { "value_and_grad" } else { "grad" }
    }

    fn error(&self, message: String) -> Error {
        Error::value(format!("[{}] {message}", self.op()))
    }

    /// The arguments that the gradient is taken by: the positional ones, and then the named.
    fn chosen<'py>(&self, call: &Call<'_, 'py>) -> Result<Vec<Bound<'py, PyAny>>> {
        let count = call.args.len();
        let by_position = self.positions.iter().map(|&position| {
            call.args.get_item(position).map_err(|_| {
                self.error(format!(
                    "argnums has {position}, but the call has only {count} positional arguments."
                ))
            })
        });
        let by_name = self.names.iter().map(|name| {
            let found = call.kwargs.map(|kwargs| kwargs.get_item(name)).transpose()?.flatten();
            found.ok_or_else(|| {
                self.error(format!(
                    "argnames has '{name}', but the call has no such keyword argument."
                ))
            })
        });
        by_position.chain(by_name).collect()
    }

    /// Calls the function with `tracers` in place of the arrays of the chosen arguments.
    fn trace<'py>(
        &self,
        call: &Call<'_, 'py>,
        chosen: &[Bound<'py, PyAny>],
        tracers: &[Array],
        replacement: &mut Replacement<'py>,
    ) -> Result<Bound<'py, PyAny>> {
        let mut tracers = tracers.iter().cloned();
        let mut args: Vec<_> = call.args.iter().collect();
        let kwargs = call.kwargs.map(PyDictMethods::copy).transpose()?;
        let (positional, named) = chosen.split_at(self.positions.len());
        for (&position, tree) in self.positions.iter().zip(positional) {
            args[position] = replacement.in_argument(tree, &mut tracers)?;
        }
        if let Some(kwargs) = &kwargs {
            for (name, tree) in self.names.iter().zip(named) {
                kwargs.set_item(name, replacement.in_argument(tree, &mut tracers)?)?;
            }
        }
        Ok(interpreter::call(call.fun, &PyTuple::new(call.fun.py(), args)?, kwargs.as_ref())?)
    }

    fn check_value(&self, value: &Bound<'_, PyAny>) -> Result<()> {
        let first = value
            .cast::<PyTuple>()
            .ok()
            .filter(|_| self.with_value)
            .and_then(|tuple| tuple.get_item(0).ok());
        let scalar = first.as_ref().unwrap_or(value);
        if scalar.is_instance_of::<PyArray>() {
            return Ok(());
        }
        let or_tuple = if self.with_value { ", or a tuple that starts with one" } else { "" };
        let found = type_name(scalar);
        Err(self.error(format!(
            "The function must return a scalar array{or_tuple}, but gave a {found}."
        )))
    }

    /// Arranges one gradient for each chosen argument.
    fn arrange<'py>(
        &self,
        py: Python<'py>,
        mut positional: Vec<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let named = positional.split_off(self.positions.len());
        let positional = match positional.len() {
            0 => py.None().into_bound(py),
            1 => positional.remove(0),
            _ => PyTuple::new(py, positional)?.into_any(),
        };
        if named.is_empty() {
            return Ok(positional);
        }
        let by_name = PyDict::new(py);
        self.names.iter().zip(named).try_for_each(|(name, tree)| by_name.set_item(name, tree))?;
        Ok((positional, by_name).into_pyobject(py)?.into_any())
    }
}

impl Transform for Gradient {
    fn call<'py>(&self, call: &Call<'_, 'py>) -> Result<Bound<'py, PyAny>> {
        let py = call.fun.py();
        let chosen = self.chosen(call)?;
        let mut primals = Vec::new();
        let structures =
            chosen.iter().map(|tree| Structure::of_arrays(self.op(), tree, &mut primals));
        let structures = structures.collect::<Result<Vec<_>>>()?;

        let mut value_structure = Structure::default();
        let traced = |tracers: &[Array]| {
            let mut replacement = Replacement::default();
            let mut outputs = Vec::new();
            let value = self.trace(call, &chosen, tracers, &mut replacement).and_then(|value| {
                self.check_value(&value)?;
                Structure::of(&value, &mut outputs)
            });
            replacement.undo()?;
            value_structure = value?;
            Ok::<_, Error>(outputs)
        };
        let (values, gradients) = transforms::value_and_grad(traced, &primals)?;

        let mut gradients = gradients.into_iter();
        let trees = structures.iter().map(|structure| structure.build(py, &mut gradients));
        let gradient = self.arrange(py, trees.collect::<Result<_>>()?)?;
        if !self.with_value {
            return Ok(gradient);
        }
        let value = value_structure.build(py, &mut values.into_iter())?;
        Ok((value, gradient).into_pyobject(py)?.into_any())
    }
}

/// A list or a tuple of arrays.
pub struct Arrays(Vec<Array>);

impl FromPyObject<'_, '_> for Arrays {
    type Error = Error;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<Arrays> {
        let items =
            Items::of(&object).ok_or_else(|| Error::expected("a list of arrays", &object))?;
        items.map(|item| Ok(item.cast::<PyArray>()?.get().get())).collect::<Result<_>>().map(Arrays)
    }
}

/// Calls a function that takes arrays, and returns one or a list of them.
fn call_flat(fun: &Bound<'_, PyAny>, inputs: &[Array]) -> Result<Vec<Array>> {
    let outputs =
        interpreter::call(fun, &PyTuple::new(fun.py(), wrap_all(inputs.to_vec()))?, None)?;
    match outputs.cast::<PyArray>() {
        Ok(only) => Ok(vec![only.get().get()]),
        Err(_) => Ok(outputs.extract::<Arrays>()?.0),
    }
}

/// The outputs of `fun` at `primals`, and the product of `cotangents` with its Jacobian there.
#[pyfunction]
pub fn vjp(
    fun: &Bound<'_, PyAny>,
    primals: Arrays,
    cotangents: Arrays,
) -> Result<(Vec<PyArray>, Vec<PyArray>)> {
    let (outputs, products) =
        transforms::vjp(|inputs| call_flat(fun, inputs), &primals.0, &cotangents.0)?;
    Ok((wrap_all(outputs), wrap_all(products)))
}

/// The outputs of `fun` at `primals`, and the product of its Jacobian there with `tangents`.
#[pyfunction]
pub fn jvp(
    fun: &Bound<'_, PyAny>,
    primals: Arrays,
    tangents: Arrays,
) -> Result<(Vec<PyArray>, Vec<PyArray>)> {
    let (outputs, products) =
        transforms::jvp(|inputs| call_flat(fun, inputs), &primals.0, &tangents.0)?;
    Ok((wrap_all(outputs), wrap_all(products)))
}
