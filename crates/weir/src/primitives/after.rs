//! A control dependency: one array fails if another does, without reading its elements.

use super::gather::gather;
use super::{Cotangents, batch_length, spread_batch};
use crate::primitive::{Primitive, Saved, bind};
use crate::{Array, DType, Result, ops};
use weir_ir::{Lookup, Prim};

/// `value`, which fails if `other` does. A derivative need not use a lookup's result, but means
/// nothing without it.
pub(crate) fn after(value: &Array, other: &Array) -> Result<Array> {
    match other.0.may_fail() {
        true => bind(After, &[value, &ops::stop_gradient(other)?]),
        false => Ok(value.clone()),
    }
}

/// `value`, which fails with `message` when it is read unless all of `holds` is true. Nothing waits,
/// so it works in traces: the condition is an index, which is out of range if it is false.
pub(crate) fn require(message: &'static str, holds: &Array, value: &Array) -> Result<Array> {
    let index = ops::astype(&ops::logical_not(&ops::all(holds, None, false)?)?, DType::U32)?;
    let report = Some(Lookup::Condition { message, is_optional: false }.into());
    ops::keep(&gather(&ops::ones(&[1], DType::Bool)?, 0, &[index], report)?, value)
}

/// Like [`require`], for a condition on each of a few rows, and switched off with index errors. It
/// adds one tiny kernel, which `value` does not wait for.
pub(crate) fn check_rows(message: &'static str, holds: &Array, value: &Array) -> Result<Array> {
    let index = ops::ravel(&ops::astype(&ops::logical_not(holds)?, DType::U32)?)?;
    let report = Some(Lookup::Condition { message, is_optional: true }.into());
    // Each index looks into a row that holds only itself, so no table has to be filled.
    let rows = ops::insert_axes(&index, 1, 1)?;
    bind(After, &[value, &gather(&rows, 1, &[index], report)?])
}

struct After;

impl Primitive for After {
    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        let shape = inputs[0].shape_to_broadcast().into();
        Array::record(Prim::After, &[], inputs, shape, inputs[0].dtype())
    }

    fn vjp(&self, _: &Saved, cotangent: &Array, _: &[bool]) -> Cotangents {
        Ok(vec![Some(cotangent.clone()), None])
    }

    fn jvp(&self, _: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        Ok(tangents[0].clone())
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        let value = spread_batch(&inputs[0], batched[0], batch_length(inputs, batched))?;
        bind(After, &[&value, &inputs[1]])
    }

    fn saves_input(&self, _index: usize, _wanted: &[bool]) -> bool {
        false
    }

    fn takes_integers(&self) -> bool {
        true
    }
}
