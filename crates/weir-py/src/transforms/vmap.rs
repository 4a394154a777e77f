//! Mapping a function over an axis.

use super::{Call, Transform, Transformed};
use crate::args::try_extract;
use crate::array::construct::Items;
use crate::error::{Error, Result};
use crate::interpreter;
use crate::tree::{self, Limits, Node, Structure};
use pyo3::gc::{PyTraverseError, PyVisit};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use std::cell::RefCell;
use weir::{Array, transforms};

/// A function that applies `fun` to each item along an axis of its arguments, all at once.
///
/// `in_axes` and `out_axes` are each an axis, `None` for what is not mapped, or a tree of those
/// that matches the top levels of the arguments or of the result.
#[pyfunction]
#[pyo3(signature = (fun, in_axes = AxisTree(None), out_axes = AxisTree(None)), text_signature = "(fun, in_axes=0, out_axes=0)")]
pub fn vmap(fun: Bound<'_, PyAny>, in_axes: AxisTree, out_axes: AxisTree) -> Result<Transformed> {
    Transformed::new(fun, Mapping { in_axes, out_axes })
}

/// Without a tree, the axis is 0 throughout.
pub struct AxisTree(Option<Py<PyAny>>);

impl FromPyObject<'_, '_> for AxisTree {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<AxisTree> {
        Ok(AxisTree(Some(object.to_owned().unbind())))
    }
}

impl AxisTree {
    /// The axis of each array in the tree.
    fn axes_in(&self, tree: &Bound<'_, PyAny>) -> Result<Vec<Option<isize>>> {
        match &self.0 {
            Some(axes) => axes_in(axes.bind(tree.py()), tree),
            None => Ok(vec![Some(0); tree::arrays_in(tree)?.len()]),
        }
    }
}

/// The axis of each array in the tree, from a tree of axes that matches its top levels.
pub fn axes_in(axes: &Bound<'_, PyAny>, tree: &Bound<'_, PyAny>) -> Result<Vec<Option<isize>>> {
    let mut found = Vec::new();
    spread(axes, tree, &mut found, &mut Limits::default(), 0)?;
    Ok(found)
}

fn spread(
    axes: &Bound<'_, PyAny>,
    tree: &Bound<'_, PyAny>,
    found: &mut Vec<Option<isize>>,
    limits: &mut Limits,
    depth: usize,
) -> Result<()> {
    let mismatch =
        || Error::value(format!("[vmap] The axes {axes} do not match the tree that they are for."));
    let pairs: Vec<_> = match (Node::of(axes), Node::of(tree)) {
        (Node::Dict(axes), Node::Dict(tree)) if axes.len() == tree.len() => {
            let pair = |(key, item)| Ok((axes.get_item(key)?.ok_or_else(mismatch)?, item));
            tree::entries(tree).into_iter().map(pair).collect::<Result<_>>()?
        }
        (Node::List(_), Node::List(_)) | (Node::Tuple(_), Node::Tuple(_))
            if axes.len()? == tree.len()? =>
        {
            let items = |sequence| Items::of(sequence).into_iter().flatten();
            items(axes).zip(items(tree)).collect()
        }
        (Node::Tuple(only), Node::Array(_)) if only.len() == 1 => {
            vec![(only.get_item(0)?, tree.clone())]
        }
        (Node::Leaf, _) => {
            let axis = try_extract(axes)?.ok_or_else(|| {
                Error::value(format!("[vmap] An axis is an int or None, not {axes}."))
            })?;
            found.resize(found.len() + tree::arrays_in(tree)?.len(), axis);
            return Ok(());
        }
        _ => return Err(mismatch()),
    };
    let depth = limits.enter(depth)?;
    pairs.iter().try_for_each(|(axes, tree)| spread(axes, tree, found, limits, depth))
}

struct Mapping {
    in_axes: AxisTree,
    out_axes: AxisTree,
}

impl Transform for Mapping {
    fn call<'py>(&self, call: &Call<'_, 'py>) -> Result<Bound<'py, PyAny>> {
        let py = call.fun.py();
        if call.kwargs.is_some() {
            return Err(Error::type_("[vmap] A mapped function takes no keyword arguments."));
        }
        let mut inputs = Vec::new();
        let arguments = Structure::of_arrays("vmap", call.args, &mut inputs)?;
        let in_axes = match call.args.len() {
            // A lone argument's axes may also be given as a tuple of one.
            1 => self
                .in_axes
                .axes_in(&call.args.get_item(0)?)
                .or_else(|_| self.in_axes.axes_in(call.args))?,
            _ => self.in_axes.axes_in(call.args)?,
        };
        let mut result = Structure::default();
        let out_axes = RefCell::new(Vec::new());
        let traced = |items: &[Array]| {
            let args = arguments.build(py, &mut items.iter().cloned())?.cast_into::<PyTuple>()?;
            let (value, mut outputs) = (interpreter::call(call.fun, &args, None)?, Vec::new());
            result = Structure::of_arrays("vmap", &value, &mut outputs)?;
            out_axes.replace(self.out_axes.axes_in(&value)?);
            Ok::<_, Error>(outputs)
        };
        let out_axis = |output: usize| out_axes.borrow().get(output).copied().flatten();
        let outputs = transforms::vmap(traced, &inputs, &in_axes, out_axis)?;
        result.build(py, &mut outputs.into_iter())
    }

    fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.in_axes.0)?;
        visit.call(&self.out_axes.0)
    }
}
