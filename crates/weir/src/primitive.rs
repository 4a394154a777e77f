//! What an op must offer so that every transform works on it.

use crate::primitives::view::Region;
use crate::transforms::{self, running};
use crate::{Array, Result};
use std::any::Any;
use std::sync::Arc;

/// An op with one result, and all its rules. Its arguments are checked before it is bound.
///
/// Rules are written with ordinary ops, so they can be transformed in turn. Derivative rules are
/// asked only about inexact inputs and results, but see [`Primitive::takes_integers`].
pub(crate) trait Primitive: Any + Send + Sync {
    /// Records the result. Transforms see nothing that happens here, so it may use
    /// [`Array::record`] or compose other ops. `compile` calls it again, with inputs of the same
    /// shapes and dtypes; only elementwise ops may then meet other shapes. It may keep what is
    /// recorded and reuse that, so this must follow from the shapes and dtypes, and cache no array.
    fn lower(&self, inputs: &[&Array]) -> Result<Array>;

    /// The cotangent of each input, where `None` is zero. Those not `wanted` are ignored.
    ///
    /// A cotangent may have any shape that its input broadcasts to, and any inexact dtype: the
    /// caller sums and casts it.
    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Result<Vec<Option<Array>>>;

    /// The result's tangent, where `None` is zero. At least one input has a tangent. The caller
    /// broadcasts and casts the answer to the result's shape and dtype.
    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>>;

    /// The result for a whole batch, on a new first axis. Inputs that are `batched`, at least one,
    /// have that axis first.
    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array>;

    /// Whether [`Primitive::vjp`] uses this input's elements. What no rule uses can be freed, or
    /// fused away, even if a value is read inside `grad`.
    fn saves_input(&self, _index: usize, _wanted: &[bool]) -> bool {
        true
    }

    /// Whether [`Primitive::vjp`] uses the result's elements.
    fn saves_output(&self) -> bool {
        false
    }

    /// The region of its one input that the result is, if it does nothing else.
    fn slice(&self) -> Option<&Region> {
        None
    }

    /// For a transpose, the input's axis for each of the result's. For a reshape, none.
    fn rearrangement(&self) -> Option<&[usize]> {
        None
    }

    /// `total` plus the cotangent of its first input, if that is the only one and mostly zeros.
    fn add_vjp(&self, _saved: &Saved, _cotangent: &Array, _total: &Array) -> Result<Option<Array>> {
        Ok(None)
    }

    /// Whether other processes see it. A trace then keeps it, whatever its inputs and whether or not
    /// its result is used, and [`Primitive::lower`] must do nothing while one is being made.
    fn has_effect(&self) -> bool {
        false
    }

    /// Whether its rules also serve integers that are being differentiated, as in `grad(f)(3)`.
    fn takes_integers(&self) -> bool {
        false
    }

    /// If not, derivatives stop here and the result is a constant.
    fn is_differentiable(&self) -> bool {
        true
    }
}

/// One use of a primitive. In `vjp`, arrays that were not saved have only a shape and a dtype.
pub(crate) struct Saved<'a> {
    pub inputs: &'a [Array],
    pub output: &'a Array,
    /// In `vjp`, which inputs are transposes. A cotangent that is a transpose too reaches the
    /// array behind it in row-major order, where an optimizer reads it fastest.
    pub is_transpose: &'a [bool],
}

/// Like [`Saved`], for a [`TuplePrimitive`].
pub(crate) struct SavedTuple<'a> {
    pub inputs: &'a [Array],
    pub outputs: &'a [Array],
    /// In `vjp`, the inputs whose cotangents are not ignored.
    pub wanted: &'a [bool],
    pub is_transpose: &'a [bool],
}

impl SavedTuple<'_> {
    /// The results' cotangents, with zeros for those that have none.
    pub fn or_zeros(&self, cotangents: &[Option<Array>]) -> Result<Vec<Array>> {
        transforms::or_zeros(cotangents.iter().cloned(), self.outputs)
    }
}

/// Like [`Primitive`], for an op with several results. Its inexact results depend on all its inexact
/// inputs.
pub(crate) trait TuplePrimitive: Any + Send + Sync {
    /// Records the results, which are new arrays.
    fn lower(&self, inputs: &[&Array]) -> Result<Vec<Array>>;

    /// The cotangent of each input, from that of each result. At least one result has one.
    fn vjp(&self, saved: &SavedTuple, cotangents: &[Option<Array>]) -> Result<Vec<Option<Array>>>;

    /// The tangent of each result.
    fn jvp(&self, saved: &SavedTuple, tangents: &[Option<Array>]) -> Result<Vec<Option<Array>>>;

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Vec<Array>>;

    /// The inputs whose elements [`TuplePrimitive::vjp`] uses, for the `wanted` cotangents.
    fn saved_inputs(&self, wanted: &[bool]) -> Vec<bool>;

    /// Whether it uses the results' elements.
    fn saves_outputs(&self) -> bool {
        false
    }

    /// The results, if the running transforms need them recorded as other primitives than this.
    fn substitute(&self, _inputs: &[&Array]) -> Result<Option<Vec<Array>>> {
        Ok(None)
    }

    /// Whether [`TuplePrimitive::lower`] starts work or reads values, which no subgraph can do.
    fn launches(&self) -> bool {
        false
    }
}

/// Applies a primitive, in sight of the transforms that are running.
pub(crate) fn bind<P: Primitive>(primitive: P, inputs: &[&Array]) -> Result<Array> {
    if running::is_recording() {
        bind_shared(&(Arc::new(primitive) as _), inputs)
    } else {
        primitive.lower(inputs)
    }
}

pub(crate) fn bind_shared(primitive: &Arc<dyn Primitive>, inputs: &[&Array]) -> Result<Array> {
    let output = running::unseen(|| primitive.lower(inputs))?;
    running::record(primitive, inputs, output)
}

/// Like [`bind`], for a primitive with several results.
pub(crate) fn bind_tuple<'a>(
    primitive: impl TuplePrimitive,
    inputs: impl IntoIterator<Item = &'a Array>,
) -> Result<Vec<Array>> {
    bind_shared_tuple(&(Arc::new(primitive) as _), &inputs.into_iter().collect::<Vec<_>>())
}

pub(crate) fn bind_shared_tuple(
    primitive: &Arc<dyn TuplePrimitive>,
    inputs: &[&Array],
) -> Result<Vec<Array>> {
    if let Some(outputs) = primitive.substitute(inputs)? {
        return Ok(outputs);
    }
    let outputs = running::unseen(|| primitive.lower(inputs))?;
    running::record_tuple(primitive, inputs, &outputs)?;
    Ok(outputs)
}
