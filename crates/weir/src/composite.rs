//! Spares the host the separate nodes of an op that is composed of many, such as a norm.

use crate::transforms::running;
use crate::{Array, Result, device};
use foldhash::HashMap;
use smallvec::SmallVec;
use std::cell::RefCell;
use std::rc::Rc;
use weir_runtime::Composite;

/// A thread that has met this many ops and shapes forgets them all.
const MAX_KNOWN: usize = 1024;

/// An op's name, and its settings, device, dtypes and shapes as numbers.
type Signature = (&'static str, SmallVec<[u64; 24]>);

thread_local! {
    static KNOWN: RefCell<HashMap<Signature, Option<Rc<Composite>>>> = RefCell::default();
}

/// `function(inputs)`, recorded as one node where no tape must see its ops. What it records must
/// follow from `name`, `settings`, and the inputs' shapes and dtypes.
pub fn composite(
    name: &'static str,
    settings: &[u64],
    inputs: &[&Array],
    function: impl Fn(&[&Array]) -> Result<Array>,
) -> Result<Array> {
    let values = inputs.iter().map(|input| &input.0);
    if running::is_recording() || !Composite::takes(values.clone()) {
        return function(inputs);
    }
    let mut signature: Signature = (name, SmallVec::from_slice(settings));
    signature.1.push(device::current() as u64);
    for input in inputs {
        signature.1.push((input.ndim() as u64) << 8 | input.dtype() as u64);
        signature.1.extend(input.shape().iter().map(|&length| length as u64));
    }
    let composite = match KNOWN.with_borrow(|known| known.get(&signature).cloned()) {
        Some(known) => known,
        // A capture reads its placeholders' shapes, which a shapeless trace would take for its own.
        None if running::is_tracing() => None,
        None => {
            let captured = Composite::capture(&values.clone().collect::<Vec<_>>(), |inputs| {
                let inputs: Vec<_> = inputs.into_iter().map(Array).collect();
                Ok(running::unseen(|| function(&inputs.iter().collect::<Vec<_>>()))?.0)
            });
            remember(signature, captured.map(Rc::new))
        }
    };
    composite.map_or_else(|| function(inputs), |composite| composite.record(values).map(Array))
}

fn remember(signature: Signature, composite: Option<Rc<Composite>>) -> Option<Rc<Composite>> {
    KNOWN.with_borrow_mut(|known| {
        if known.len() >= MAX_KNOWN {
            known.clear();
        }
        known.insert(signature, composite.clone());
    });
    composite
}
