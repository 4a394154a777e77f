//! What one transform has seen of its function.
//!
//! A tape is apart from the execution graph, so work may run while it records. It knows arrays by
//! their ids alone: one that outlives the transform is an ordinary array.

use super::checkpoint::{self, Dropped};
use super::custom::Custom;
use crate::primitive::{Primitive, TuplePrimitive, bind_shared, bind_shared_tuple};
use crate::random::StateAccess;
use crate::{Array, DType, Device, Result, device};
use foldhash::{HashMap, HashSet};
use smallvec::{SmallVec, smallvec};
use std::any::Any;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use weir_ir::{Prim, Shape};
use weir_runtime::Value;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Reverse,
    Forward,
    Batch,
    Compile,
    /// The body of a loop.
    Loop,
}

impl Purpose {
    /// Whether its arguments are placeholders, so that its ops run only when they are replayed.
    pub fn is_replayed(self) -> bool {
        matches!(self, Purpose::Batch | Purpose::Compile | Purpose::Loop)
    }
}

#[derive(Clone)]
pub(super) enum Op {
    Primitive(Arc<dyn Primitive>),
    Tuple(Arc<dyn TuplePrimitive>),
    Custom(Custom),
}

impl Op {
    pub fn has_effect(&self) -> bool {
        matches!(self, Op::Primitive(primitive) if primitive.has_effect())
    }

    /// Its primitive, if that is a `P`.
    pub fn downcast<P: Any>(&self) -> Option<&P> {
        match self {
            Op::Primitive(primitive) => <dyn Any>::downcast_ref(&**primitive),
            Op::Tuple(primitive) => <dyn Any>::downcast_ref(&**primitive),
            Op::Custom(_) => None,
        }
    }

    /// Whether it must be recorded for real each time, and so cannot be part of a subgraph.
    pub fn starts_when_recorded(&self) -> bool {
        self.has_effect() || matches!(self, Op::Tuple(primitive) if primitive.launches())
    }

    /// Records it again, in sight of the running transforms.
    pub fn apply(&self, inputs: &[&Array]) -> Result<SmallVec<[Array; 1]>> {
        match self {
            Op::Primitive(primitive) => Ok(smallvec![bind_shared(primitive, inputs)?]),
            Op::Tuple(primitive) => bind_shared_tuple(primitive, inputs).map(SmallVec::from_vec),
            Op::Custom(custom) => custom.attach(inputs).map(SmallVec::from_vec),
        }
    }
}

/// An op that has just been recorded.
pub(super) struct Use<'a> {
    pub op: &'a Op,
    pub inputs: &'a [&'a Array],
    pub outputs: &'a [Array],
}

/// The number of an array that depends on the transform's arguments, which have the first ones.
pub(super) type Slot = usize;

/// A clone must be marked as saved.
#[derive(Clone)]
pub(super) struct Entry {
    pub op: Op,
    /// Here and in `outputs`, a placeholder stands for an array whose elements are not needed.
    pub inputs: SmallVec<[Array; 2]>,
    pub input_slots: SmallVec<[Option<Slot>; 2]>,
    pub outputs: SmallVec<[Array; 1]>,
    /// The outputs have this slot and the next ones.
    pub first_slot: Slot,
    pub device: Device,
    /// For a backward pass, the arrays that a checkpoint computes again, by their position among
    /// the inputs and then the outputs.
    pub dropped: Vec<(usize, Dropped)>,
    /// For a replay, the checkpoints that it ran in, from the outermost.
    pub checkpoints: Vec<u64>,
    /// A number for the thread that recorded it, if that is not the transform's own.
    pub worker: Option<usize>,
    /// Whether its arrays are held for a backward pass, which can compute them again.
    is_saved: bool,
}

pub(super) struct Tape {
    /// Tapes and checkpoints are numbered together, in the order in which they start.
    pub id: u64,
    pub purpose: Purpose,
    thread: usize,
    slots: HashMap<u64, Slot>,
    pub slot_count: usize,
    /// The slots of the arguments, and then of the state that a compiled function follows.
    pub parameters: Vec<Slot>,
    /// A compiled function's or a loop's uses of the random state, with the slot of what each gave.
    pub random: Vec<(StateAccess, Option<Slot>)>,
    pub entries: Vec<Entry>,
    /// Whether the program looked at the elements of a tracked array.
    pub was_read: bool,
    /// For `compile`: arrays with lower ids were there before the function ran.
    first_new_id: u64,
    /// For `compile`: the ids of such arrays that the function used, and does not follow.
    pub captures: HashSet<u64>,
    /// For `compile`: the ids of the arrays that other threads have made or looked up meanwhile.
    pub of_workers: HashSet<u64>,
    /// Whether the function took one of those as a constant. It may be another on the next call.
    pub takes_from_workers: bool,
    /// For a loop: the ids of the arrays that ops of its body have taken.
    pub operands: HashSet<u64>,
    /// The workers that may still be alive, with their numbers.
    workers: Vec<(Weak<()>, usize)>,
    /// For each worker, one that was alive when it began.
    rivals: Vec<Option<usize>>,
}

thread_local! {
    /// Its address names the thread, and it lives as long as the thread does.
    static THREAD: Arc<()> = Arc::new(());
}

fn this_thread() -> usize {
    THREAD.with(|token| Arc::as_ptr(token).addr())
}

pub(super) fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

/// An array with the same shape and dtype, and no value.
pub(crate) fn placeholder_like(array: &Array) -> Array {
    Array(Value::placeholder(Shape::from_slice(array.0.shape()), array.dtype()))
}

/// The same values under a new id.
pub(super) fn renamed(array: &Array) -> Result<Array> {
    Array::record(Prim::Reshape, &[], &[array], Shape::from_slice(array.0.shape()), array.dtype())
}

impl Tape {
    /// A tape that tracks `arguments`, whose ids must be new.
    pub fn new<'a>(purpose: Purpose, arguments: impl IntoIterator<Item = &'a Array>) -> Tape {
        let first_new_id = match purpose {
            Purpose::Compile => Value::placeholder(Shape::new(), DType::Bool).id(),
            _ => 0,
        };
        let mut tape = Tape {
            id: next_id(),
            purpose,
            thread: this_thread(),
            slots: HashMap::default(),
            slot_count: 0,
            parameters: Vec::new(),
            random: Vec::new(),
            entries: Vec::new(),
            was_read: false,
            first_new_id,
            captures: HashSet::default(),
            of_workers: HashSet::default(),
            takes_from_workers: false,
            operands: HashSet::default(),
            workers: Vec::new(),
            rivals: Vec::new(),
        };
        tape.parameters = arguments.into_iter().map(|argument| tape.track(argument)).collect();
        tape
    }

    /// Whether this thread started its transform.
    pub fn is_own(&self) -> bool {
        self.thread == this_thread()
    }

    pub fn slot(&self, array: &Array) -> Option<Slot> {
        self.slots.get(&array.0.id()).copied()
    }

    pub fn track(&mut self, array: &Array) -> Slot {
        if self.purpose.is_replayed() || array.dtype() != DType::Bool {
            self.slots.insert(array.0.id(), self.slot_count);
        }
        self.slot_count += 1;
        self.slot_count - 1
    }

    /// Notes the array if it was there before a compiled function ran, and is a constant to it.
    pub fn note_capture(&mut self, array: &Array) {
        if array.id() < self.first_new_id && self.slot(array).is_none() {
            self.captures.insert(array.id());
        }
        self.note_workers_array(array);
    }

    /// Notes the array if a compiled function has it from another thread, and does not follow it.
    pub fn note_workers_array(&mut self, array: &Array) {
        self.takes_from_workers |=
            self.of_workers.contains(&array.id()) && self.is_own() && self.slot(array).is_none();
    }

    /// Adds an entry if the op depends on a tracked array, or `is_forced`. Returns whether it did.
    pub fn note(&mut self, used: &Use, is_forced: bool) -> bool {
        let Use { op, inputs, outputs } = *used;
        inputs.iter().for_each(|input| self.note_capture(input));
        if self.purpose == Purpose::Compile && !self.is_own() {
            self.of_workers.extend(outputs.iter().map(Array::id));
        }
        if self.purpose == Purpose::Loop && self.is_own() {
            self.operands.extend(inputs.iter().map(|input| input.id()));
        }
        let passes = |input: &Array| match op {
            Op::Primitive(primitive) if !self.purpose.is_replayed() => {
                let output = outputs[0].dtype();
                let has_rule = if input.dtype().is_inexact() {
                    output.is_inexact()
                } else {
                    primitive.takes_integers() && output != DType::Bool
                };
                has_rule && primitive.is_differentiable()
            }
            Op::Tuple(_) if !self.purpose.is_replayed() => input.dtype().is_inexact(),
            _ => true,
        };
        let mut input_slots: SmallVec<[_; 2]> =
            inputs.iter().map(|input| self.slot(input).filter(|_| passes(input))).collect();
        if input_slots.iter().all(Option::is_none) && !is_forced {
            return false;
        }
        if let Op::Custom(custom) = op
            && !self.purpose.is_replayed()
        {
            let (arguments, plain) = input_slots.split_at_mut(custom.argument_count);
            if custom.has_derivative() {
                self.leave_to_rule(arguments, plain);
            } else {
                arguments.fill(None);
            }
        }
        let first_slot = self.slot_count;
        for output in outputs {
            let is_constant = matches!(op, Op::Tuple(_)) && !output.dtype().is_inexact();
            if is_constant && !self.purpose.is_replayed() {
                self.slot_count += 1;
            } else {
                self.track(output);
            }
        }
        let mut entry = self.entry(used, input_slots, first_slot);
        entry.set_saved(true);
        entry.worker = (!self.is_own()).then(|| self.number_of_worker());
        self.entries.push(entry);
        true
    }

    /// An entry that holds only the arrays that the transform will need.
    fn entry(
        &self,
        &Use { op, inputs, outputs }: &Use,
        input_slots: SmallVec<[Option<Slot>; 2]>,
        first_slot: Slot,
    ) -> Entry {
        let wanted: SmallVec<[bool; 8]> = input_slots.iter().map(Option::is_some).collect();
        let of_tuple = match (self.purpose, op) {
            (Purpose::Reverse, Op::Tuple(primitive)) => primitive.saved_inputs(&wanted),
            _ => Vec::new(),
        };
        let is_needed = |position: usize| match (self.purpose, op) {
            _ if self.purpose.is_replayed() => wanted.get(position) == Some(&false),
            (Purpose::Reverse, Op::Primitive(primitive)) if position < inputs.len() => {
                primitive.saves_input(position, &wanted)
            }
            (Purpose::Reverse, Op::Primitive(primitive)) => primitive.saves_output(),
            (Purpose::Reverse, Op::Tuple(_)) if position < inputs.len() => of_tuple[position],
            (Purpose::Reverse, Op::Tuple(primitive)) => primitive.saves_outputs(),
            _ => true,
        };
        let is_saved = self.purpose == Purpose::Reverse;
        let mut dropped = Vec::new();
        let mut hold = |(array, position): (&Array, usize)| {
            if is_needed(position) {
                match is_saved.then(|| checkpoint::dropped(array, self.id)).flatten() {
                    Some(recipe) => dropped.push((position, recipe)),
                    None => return array.clone(),
                }
            }
            if array.is_abstract() { array.clone() } else { placeholder_like(array) }
        };
        Entry {
            op: op.clone(),
            outputs: outputs.iter().zip(inputs.len()..).map(&mut hold).collect(),
            inputs: inputs.iter().copied().zip(0..).map(&mut hold).collect(),
            input_slots,
            first_slot,
            device: device::current(),
            dropped,
            checkpoints: match self.purpose.is_replayed() {
                true => checkpoint::open_since(self.id),
                false => Vec::new(),
            },
            worker: None,
            is_saved,
        }
    }

    /// A custom rule gives the derivative by the function's arguments, so its plain outputs must
    /// give only that by the arrays that it captures. They are moved to copies of the function's
    /// entries that take the arguments as constants. The entries stay for whatever else uses them.
    fn leave_to_rule(&mut self, arguments: &[Option<Slot>], plain_outputs: &mut [Option<Slot>]) {
        let Some(&first) = arguments.iter().flatten().min() else { return };
        let mut copies: HashMap<Slot, Option<Slot>> =
            arguments.iter().flatten().map(|&slot| (slot, None)).collect();
        let copy_of = |copies: &HashMap<_, _>, slot: Option<Slot>| {
            slot.and_then(|slot| copies.get(&slot).copied().unwrap_or(Some(slot)))
        };
        let start = self.entries.partition_point(|entry| entry.first_slot <= first);
        for index in start..self.entries.len() {
            let entry = &self.entries[index];
            let input_slots: SmallVec<[_; 2]> =
                entry.input_slots.iter().map(|&slot| copy_of(&copies, slot)).collect();
            if input_slots.iter().all(Option::is_none) {
                copies.extend(entry.output_slots().map(|slot| (slot, None)));
            } else if input_slots != entry.input_slots {
                let mut copy = entry.clone();
                copy.set_saved(true);
                (copy.input_slots, copy.first_slot) = (input_slots, self.slot_count);
                copies.extend(entry.output_slots().zip(copy.output_slots().map(Some)));
                self.slot_count = copy.output_slots().end;
                self.entries.push(copy);
            }
        }
        plain_outputs.iter_mut().for_each(|slot| *slot = copy_of(&copies, *slot));
    }

    fn number_of_worker(&mut self) -> usize {
        let worker = THREAD.with(Arc::downgrade);
        if let Some((_, number)) = self.workers.iter().find(|(known, _)| known.ptr_eq(&worker)) {
            return *number;
        }
        self.workers.retain(|(known, _)| known.strong_count() > 0);
        self.rivals.push(self.workers.last().map(|(_, number)| *number));
        self.workers.push((worker, self.rivals.len() - 1));
        self.rivals.len() - 1
    }

    /// The outputs' slots. If workers raced, their entries first move to where the transform's own
    /// thread uses them. That order follows from the program, and so do the gradient's last bits.
    pub fn finish(&mut self, outputs: &[Array]) -> Vec<Option<Slot>> {
        let slots: Vec<_> = outputs.iter().map(|output| self.slot(output)).collect();
        if self.rivals.iter().all(Option::is_none) {
            return slots;
        }
        // For each slot, the first own entry that depends on it, and through which of its inputs.
        let mut first_uses = vec![(usize::MAX, usize::MAX); self.slot_count];
        for (position, &slot) in slots.iter().flatten().enumerate() {
            first_uses[slot] = (usize::MAX, position);
        }
        let mut ranks = first_uses.clone();
        let mut workers_ranks = vec![(usize::MAX, usize::MAX); self.rivals.len()];
        for (index, entry) in self.entries.iter().enumerate().rev() {
            let inherited = first_uses[entry.output_slots()].iter().min().copied();
            let inherited = inherited.filter(|_| entry.worker.is_some());
            if let (Some(worker), Some(rank)) = (entry.worker, inherited) {
                workers_ranks[worker] = workers_ranks[worker].min(rank);
            }
            ranks[entry.first_slot] = inherited.unwrap_or((index, usize::MAX));
            for (position, slot) in entry.input_slots.iter().enumerate() {
                if let Some(slot) = *slot {
                    first_uses[slot] = first_uses[slot].min(inherited.unwrap_or((index, position)));
                }
            }
        }
        // A worker that only helps another has the same first use, and does not race with it.
        let mut pairs = self.rivals.iter().zip(&workers_ranks);
        if pairs.any(|(rival, rank)| rival.is_some_and(|rival| workers_ranks[rival] != *rank)) {
            self.entries.sort_by_key(|entry| ranks[entry.first_slot]);
        }
        slots
    }

    /// Like [`Tape::finish`], and drops the entries that none of `outputs` depends on.
    pub fn prune(&mut self, outputs: &[Array]) -> Vec<Option<Slot>> {
        let slots = self.finish(outputs);
        let mut is_needed = vec![false; self.slot_count];
        slots.iter().flatten().for_each(|&slot| is_needed[slot] = true);
        self.entries.reverse();
        self.entries.retain(|entry| {
            let keep = is_needed[entry.output_slots()].contains(&true)
                || self.purpose.is_replayed() && entry.op.has_effect() && entry.worker.is_none();
            entry.input_slots.iter().flatten().for_each(|&slot| is_needed[slot] |= keep);
            keep
        });
        self.entries.reverse();
        slots
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.set_saved(false);
    }
}

impl Entry {
    fn set_saved(&self, is_saved: bool) {
        if self.is_saved {
            self.inputs.iter().chain(&self.outputs).for_each(|array| array.0.set_saved(is_saved));
        }
    }

    /// Puts a recomputed array where [`Entry::dropped`] says that one is missing.
    pub fn restore(&mut self, position: usize, array: Array) {
        self.set_saved(false);
        match position.checked_sub(self.inputs.len()) {
            None => self.inputs[position] = array,
            Some(position) => self.outputs[position] = array,
        }
        self.set_saved(true);
    }

    pub fn output_slots(&self) -> Range<Slot> {
        self.first_slot..self.first_slot + self.outputs.len()
    }

    /// The inputs, with those that have a slot taken from `values`.
    pub fn inputs_from<'a>(
        &'a self,
        values: &'a [Option<Array>],
    ) -> impl Iterator<Item = &'a Array> {
        let inputs = self.inputs.iter().zip(&self.input_slots);
        inputs.map(|(input, slot)| slot.and_then(|slot| values[slot].as_ref()).unwrap_or(input))
    }
}
