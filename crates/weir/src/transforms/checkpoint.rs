//! Trading time for memory: a function whose derivative runs it again.

use super::tape::{self, Op, Purpose, Tape};
use super::trace::Trace;
use super::{CustomRules, is_active, jvp, vjp, vmap, with_rules};
use crate::random::Snapshot;
use crate::{Array, Result, ops};
use std::sync::Arc;
use weir_runtime::Watch;

/// A function that can be called again after its caller has returned.
pub type SharedFunction = Arc<dyn Fn(&[Array]) -> Result<Vec<Array>> + Send + Sync>;

/// The function's outputs. Derivatives keep none of its intermediate arrays, but call it again,
/// with the same random numbers. Arrays that it captures are constants to them.
pub fn checkpoint(function: SharedFunction, inputs: &[Array]) -> Result<Vec<Array>> {
    if !is_active() {
        return function(inputs);
    }
    let rules = Recompute { function, random_state: Snapshot::take() };
    let constants = inputs.iter().map(ops::stop_gradient).collect::<Result<Vec<_>>>()?;
    let (recipe, outputs) = Tape::of(Purpose::Recipe, &constants, || (rules.function)(&constants))?;
    let outputs = with_rules(Arc::new(rules), inputs, outputs)?;
    give_rules_to_stored(recipe, inputs);
    Ok(outputs)
}

/// Arrays that the function stored and did not return, such as an auxiliary loss, get derivatives
/// from its recipe. Each has rules of its own, so one that no derivative reaches costs nothing.
fn give_rules_to_stored(recipe: Tape, inputs: &[Array]) {
    let mut stored: Vec<_> = recipe.made.iter().filter_map(Watch::wanted).map(Array).collect();
    stored.sort_by_key(Array::id);
    stored.dedup_by_key(|array| array.id());
    let trace = Arc::new(Trace::new(recipe, &stored));
    for (index, array) in stored.iter().enumerate() {
        let trace = trace.clone();
        let function = move |inputs: &[Array]| Ok(vec![trace.replay(inputs)?.swap_remove(index)]);
        let rules = Recompute { function: Arc::new(function), random_state: Snapshot::take() };
        let operands: Vec<_> = inputs.iter().chain([array]).collect();
        tape::show(&Op::Custom(Arc::new(rules)), &operands, std::slice::from_ref(array));
    }
}

#[derive(Clone)]
struct Recompute {
    function: SharedFunction,
    random_state: Snapshot,
}

impl Recompute {
    fn call(&self, inputs: &[Array]) -> Result<Vec<Array>> {
        let later_state = Snapshot::take();
        self.random_state.clone().restore();
        let outputs = (self.function)(inputs);
        later_state.restore();
        outputs
    }
}

impl CustomRules for Recompute {
    fn has_vjp(&self) -> bool {
        true
    }

    fn has_jvp(&self) -> bool {
        true
    }

    fn has_vmap(&self) -> bool {
        true
    }

    fn vjp(&self, primals: &[Array], cotangents: &[Array], _: &[Array]) -> Result<Vec<Array>> {
        Ok(vjp(|inputs| self.call(inputs), primals, cotangents)?.1)
    }

    fn jvp(&self, primals: &[Array], tangents: &[Array]) -> Result<Vec<Array>> {
        Ok(jvp(|inputs| self.call(inputs), primals, tangents)?.1)
    }

    fn vmap(&self, inputs: &[Array], batched: &[bool]) -> Result<Vec<(Array, Option<usize>)>> {
        let axes: Vec<_> = batched.iter().map(|&is_batched| is_batched.then_some(0)).collect();
        let single = self.clone();
        let mapped =
            move |batch: &[Array]| vmap(|items| single.call(items), batch, &axes, |_| Some(0));
        Ok(checkpoint(Arc::new(mapped), inputs)?
            .into_iter()
            .map(|output| (output, Some(0)))
            .collect())
    }
}
