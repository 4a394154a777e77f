//! A finished tape, which records its primitives again on other arguments.
//!
//! A running transform must see each primitive, so under one they are replayed in turn. Otherwise
//! the nodes that they lower to are captured once, and each call records them as one node.

use super::checkpoint::Reopened;
use super::running;
use super::tape::{Entry, Slot, Tape, placeholder_like};
use crate::device::Scope;
use crate::primitives::gather::reports_bad_indices;
use crate::random::StateAccess;
use crate::{Array, Result};
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::sync::Arc;
use weir_ir::Shape;
use weir_runtime::sites::Site;
use weir_runtime::{Stretch, Subgraph};

/// A call costs about as much to record as a few ops do, so a shorter trace is always replayed.
const MIN_CALL_ENTRIES: usize = 8;
/// A shapeless trace is captured for this many sets of shapes, and replayed for the others.
const MAX_CAPTURES: usize = 4;

/// The subgraph, if there can be one, and all that decides what the primitives lower to.
struct Capture {
    shapes: Vec<Shape>,
    reports_bad_indices: bool,
    subgraph: Option<Arc<Subgraph>>,
}

/// Records a function of arrays as one node where it can. Pass the same function to every call.
#[derive(Default)]
pub(super) struct Calls(Mutex<Vec<Capture>>);

impl Calls {
    pub fn record(
        &self,
        arguments: &[&Array],
        function: impl Fn(Vec<Array>) -> Result<Vec<Array>>,
    ) -> Result<Vec<Array>> {
        if let Some(subgraph) = self.subgraph_for(arguments, &function)
            && let Some(outputs) = subgraph.call(arguments.iter().map(|argument| &argument.0))
        {
            return Ok(outputs.into_iter().map(Array).collect());
        }
        function(arguments.iter().copied().cloned().collect())
    }

    fn subgraph_for(
        &self,
        arguments: &[&Array],
        function: impl Fn(Vec<Array>) -> Result<Vec<Array>>,
    ) -> Option<Arc<Subgraph>> {
        let captures = (!running::is_recording()).then_some(&self.0)?;
        let shapes = || arguments.iter().map(|argument| argument.0.shape());
        let reports_bad_indices = reports_bad_indices();
        {
            let captures = captures.lock();
            let fits = |known: &&Capture| {
                known.reports_bad_indices == reports_bad_indices
                    && known.shapes.iter().map(|shape| &shape[..]).eq(shapes())
            };
            match captures.iter().find(fits) {
                Some(known) => return known.subgraph.clone(),
                None if captures.len() >= MAX_CAPTURES => return None,
                None => {}
            }
        }
        let values: Vec<_> = arguments.iter().map(|argument| &argument.0).collect();
        let subgraph = Subgraph::capture(&values, |placeholders| {
            let outputs =
                running::unseen(|| function(placeholders.into_iter().map(Array).collect()))?;
            Ok(outputs.into_iter().map(|output| output.0).collect())
        });
        let subgraph = subgraph.map(Arc::new);
        let shapes = shapes().map(Shape::from_slice).collect();
        captures.lock().push(Capture { shapes, reports_bad_indices, subgraph: subgraph.clone() });
        subgraph
    }
}

pub(super) struct Trace {
    /// Where each input of a replay goes.
    pub parameters: Vec<Slot>,
    /// A replay does these first, so it draws the keys that the function would.
    random: Vec<(StateAccess, Option<Slot>)>,
    pub entries: Vec<Entry>,
    /// For each slot, the last entry that reads it, unless it is an output. A value is let go there,
    /// since work that runs during a replay would store all that still has a handle.
    last_readers: Vec<Option<usize>>,
    pub outputs: Vec<(Option<Slot>, Array)>,
    /// `None` if it is always replayed.
    calls: Option<Calls>,
}

impl Trace {
    pub fn new(mut tape: Tape, outputs: &[Array]) -> Trace {
        let stand_in = |(slot, output): (Option<Slot>, &Array)| {
            (slot, if slot.is_some() { placeholder_like(output) } else { output.clone() })
        };
        let outputs = tape.prune(outputs).into_iter().zip(outputs).map(stand_in).collect();
        let Tape { parameters, random, entries, slot_count, .. } = tape;
        Trace { random, ..Trace::of_entries(parameters, entries, outputs, slot_count) }
    }

    pub fn of_entries(
        parameters: Vec<Slot>,
        entries: Vec<Entry>,
        outputs: Vec<(Option<Slot>, Array)>,
        slot_count: usize,
    ) -> Trace {
        let mut last_readers = vec![None; slot_count];
        for (index, entry) in entries.iter().enumerate() {
            entry.input_slots.iter().flatten().for_each(|&slot| last_readers[slot] = Some(index));
        }
        outputs.iter().filter_map(|output| output.0).for_each(|slot| last_readers[slot] = None);
        let may_be_called = entries.len() >= MIN_CALL_ENTRIES
            && !entries.iter().any(|entry| entry.op.starts_when_recorded());
        let calls = may_be_called.then(Calls::default);
        Trace { parameters, random: Vec::new(), entries, last_readers, outputs, calls }
    }

    pub fn slot_count(&self) -> usize {
        self.last_readers.len()
    }

    /// The arrays that it uses and that do not come from its parameters.
    pub fn constants(&self) -> impl Iterator<Item = &Array> {
        let inputs =
            self.entries.iter().flat_map(|entry| entry.input_slots.iter().zip(&entry.inputs));
        let all = inputs.chain(self.outputs.iter().map(|(slot, array)| (slot, array)));
        all.filter(|(slot, _)| slot.is_none()).map(|(_, array)| array)
    }

    pub fn replay<'a>(&self, inputs: impl Iterator<Item = &'a Array>) -> Result<Vec<Array>> {
        let _stretch = Stretch::of_replay()?;
        let mut keys = SmallVec::<[Array; 4]>::new();
        for &(access, slot) in &self.random {
            keys.extend(access.repeat()?.filter(|_| slot.is_some()));
        }
        let mut arguments = SmallVec::<[&Array; 16]>::new();
        inputs.take(self.parameters.len()).for_each(|input| arguments.push(input));
        arguments.extend(&keys);
        match &self.calls {
            Some(calls) => calls.record(&arguments, |arguments| self.record_each(arguments)),
            None => self.record_each(arguments.into_iter().cloned()),
        }
    }

    /// Records each primitive. The arguments are the parameters, and then the random keys.
    pub fn record_each(&self, arguments: impl IntoIterator<Item = Array>) -> Result<Vec<Array>> {
        let mut values = vec![None; self.slot_count()];
        let slots = self.parameters.iter().chain(self.random.iter().flat_map(|(_, slot)| slot));
        arguments
            .into_iter()
            .zip(slots)
            .for_each(|(argument, &slot)| values[slot] = Some(argument));
        let mut checkpoints = Reopened::default();
        for (index, entry) in self.entries.iter().enumerate() {
            let _device = Scope::enter(entry.device);
            let _line = entry.outputs.first().and_then(|traced| traced.0.site()).map(Site::replay);
            checkpoints.follow(entry);
            let outputs =
                entry.op.apply(&entry.inputs_from(&values).collect::<SmallVec<[_; 4]>>())?;
            outputs
                .into_iter()
                .zip(entry.first_slot..)
                .for_each(|(x, slot)| values[slot] = Some(x));
            for &slot in entry.input_slots.iter().flatten() {
                values[slot].take_if(|_| self.last_readers[slot] == Some(index));
            }
        }
        let output = |(slot, traced): &(Option<Slot>, Array)| {
            slot.and_then(|slot| values[slot].as_ref()).unwrap_or(traced).clone()
        };
        Ok(self.outputs.iter().map(output).collect())
    }
}
