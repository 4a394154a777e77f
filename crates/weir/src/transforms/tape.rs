//! What a running transform has seen of its function.
//!
//! A tape is apart from the execution graph, so work may run while it records. It knows arrays by
//! their ids alone: one that outlives the transform is an ordinary array.

use super::CustomRules;
use crate::primitive::Primitive;
use crate::{Array, DType, Device, Result, device};
use foldhash::HashMap;
use smallvec::SmallVec;
use std::cell::{Cell, RefCell};
use std::sync::Arc;
use weir_ir::{Prim, Shape};
use weir_runtime::{Value, Watch};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Reverse,
    Forward,
    /// Its arguments are placeholders. Outer tapes see its ops only when they are replayed.
    Replay,
    /// It can be replayed, but its arguments are real. It keeps nothing that comes from them.
    Recipe,
}

impl Purpose {
    fn is_derivative(self) -> bool {
        matches!(self, Purpose::Reverse | Purpose::Forward)
    }
}

#[derive(Clone)]
pub(super) enum Op {
    Primitive(Arc<dyn Primitive>),
    /// The inputs are the function's arguments, then one for each output: its plain value.
    Custom(Arc<dyn CustomRules>),
}

impl Op {
    fn must_be_replayed(&self, by: Purpose) -> bool {
        by == Purpose::Replay && matches!(self, Op::Primitive(primitive) if primitive.has_effect())
    }
}

/// The number of an array that depends on the transform's arguments, which have the first ones.
pub(super) type Slot = usize;

pub(super) struct Entry {
    pub op: Op,
    pub inputs: SmallVec<[Array; 2]>,
    pub input_slots: SmallVec<[Option<Slot>; 2]>,
    pub outputs: SmallVec<[Array; 1]>,
    /// The outputs have this slot and the next ones.
    pub first_slot: Slot,
    pub device: Device,
    /// Whether its arrays are held for a backward pass, which can compute them again.
    is_saved: bool,
}

pub(super) struct Tape {
    purpose: Purpose,
    slots: HashMap<u64, Slot>,
    pub slot_count: usize,
    pub entries: Vec<Entry>,
    /// What a recipe's entries made.
    pub made: Vec<Watch>,
}

thread_local! {
    static TAPES: RefCell<Vec<Tape>> = const { RefCell::new(Vec::new()) };
    static IS_RECORDING: Cell<bool> = const { Cell::new(false) };
    static SHAPE_READS: Cell<u64> = const { Cell::new(0) };
}

/// Whether a transform is running on this thread.
pub fn is_recording() -> bool {
    IS_RECORDING.get()
}

/// Whether this thread is inside `compile` or `vmap`, which will replay what it records.
pub(crate) fn is_tracing() -> bool {
    TAPES.with_borrow(|tapes| tapes.iter().any(|tape| tape.purpose == Purpose::Replay))
}

pub(crate) fn note_shape_read() {
    SHAPE_READS.set(SHAPE_READS.get() + 1);
}

pub(super) fn shape_reads() -> u64 {
    SHAPE_READS.get()
}

/// Puts the thread's tapes back as they were, also when a function panics.
struct Restore {
    was_recording: bool,
    depth: Option<usize>,
}

impl Drop for Restore {
    fn drop(&mut self) {
        IS_RECORDING.set(self.was_recording);
        if let Some(depth) = self.depth {
            drop(TAPES.with_borrow_mut(|tapes| tapes.split_off(depth)));
        }
    }
}

/// Runs `work` out of every tape's sight.
pub(crate) fn unseen<T>(work: impl FnOnce() -> T) -> T {
    let _restore = Restore { was_recording: IS_RECORDING.replace(false), depth: None };
    work()
}

/// An array with the same shape and dtype, and no value.
pub(crate) fn placeholder_like(array: &Array) -> Array {
    Array(Value::placeholder(Shape::from_slice(array.0.shape()), array.dtype()))
}

/// The same values under a new id.
pub(super) fn renamed(array: &Array) -> Result<Array> {
    Array::record(Prim::Reshape, &[], &[array], Shape::from_slice(array.0.shape()), array.dtype())
}

/// Shows a primitive's use to the tapes, and returns its result.
pub(crate) fn record(
    primitive: &Arc<dyn Primitive>,
    inputs: &[&Array],
    output: Array,
) -> Result<Array> {
    if !is_recording() {
        return Ok(output);
    }
    let output =
        if inputs.iter().any(|input| input.is_same(&output)) { renamed(&output)? } else { output };
    show(&Op::Primitive(primitive.clone()), inputs, std::slice::from_ref(&output));
    Ok(output)
}

pub(super) fn show(op: &Op, inputs: &[&Array], outputs: &[Array]) {
    TAPES.with_borrow_mut(|tapes| {
        for tape in tapes.iter_mut().rev() {
            if tape.note(op, inputs, outputs) && tape.purpose == Purpose::Replay {
                break;
            }
        }
    });
}

impl Tape {
    /// Calls `function`, and notes all that it makes from `arguments`, whose ids must be new.
    pub fn of<'a, T, E>(
        purpose: Purpose,
        arguments: impl IntoIterator<Item = &'a Array>,
        function: impl FnOnce() -> Result<T, E>,
    ) -> Result<(Tape, T), E> {
        let (slots, entries, made) = Default::default();
        let mut tape = Tape { purpose, slots, slot_count: 0, entries, made };
        arguments.into_iter().for_each(|argument| tape.track(argument));
        let depth = TAPES.with_borrow_mut(|tapes| {
            tapes.push(tape);
            tapes.len() - 1
        });
        let _restore = Restore { was_recording: IS_RECORDING.replace(true), depth: Some(depth) };
        let result = function()?;
        Ok((TAPES.with_borrow_mut(|tapes| tapes.remove(depth)), result))
    }

    pub fn slot(&self, array: &Array) -> Option<Slot> {
        self.slots.get(&array.0.id()).copied()
    }

    fn track(&mut self, array: &Array) {
        if !self.purpose.is_derivative() || array.dtype() != DType::Bool {
            self.slots.insert(array.0.id(), self.slot_count);
        }
        self.slot_count += 1;
    }

    /// Returns whether the op depends on the transform's arguments.
    fn note(&mut self, op: &Op, inputs: &[&Array], outputs: &[Array]) -> bool {
        let passes = |input: &Array| match op {
            Op::Primitive(primitive) if self.purpose.is_derivative() => {
                let output = outputs[0].dtype();
                let has_rule = if input.dtype().is_inexact() {
                    output.is_inexact()
                } else {
                    primitive.takes_integers() && output != DType::Bool
                };
                has_rule && primitive.is_differentiable()
            }
            _ => true,
        };
        let input_slots: SmallVec<[_; 2]> =
            inputs.iter().map(|input| self.slot(input).filter(|_| passes(input))).collect();
        if input_slots.iter().all(Option::is_none) && !op.must_be_replayed(self.purpose) {
            return false;
        }
        let first_slot = self.slot_count;
        outputs.iter().for_each(|output| self.track(output));
        let keep = |array: &Array, is_kept: bool| {
            if is_kept { array.clone() } else { placeholder_like(array) }
        };
        let (inputs, outputs) = match op {
            Op::Primitive(primitive) if self.purpose == Purpose::Reverse => {
                let wanted: SmallVec<[bool; 8]> = input_slots.iter().map(Option::is_some).collect();
                let inputs = inputs
                    .iter()
                    .enumerate()
                    .map(|(index, input)| keep(input, primitive.saves_input(index, &wanted)));
                (
                    inputs.collect(),
                    SmallVec::from_buf([keep(&outputs[0], primitive.saves_output())]),
                )
            }
            _ if self.purpose == Purpose::Recipe => {
                self.made.extend(outputs.iter().map(|output| Watch::of(&output.0)));
                let inputs = inputs.iter().zip(&input_slots);
                (
                    inputs.map(|(input, slot)| keep(input, slot.is_none())).collect(),
                    outputs.iter().map(placeholder_like).collect(),
                )
            }
            _ => (inputs.iter().copied().cloned().collect(), outputs.into()),
        };
        let (op, device, is_saved) =
            (op.clone(), device::current(), self.purpose == Purpose::Reverse);
        let entry = Entry { op, inputs, input_slots, outputs, first_slot, device, is_saved };
        entry.set_saved(true);
        self.entries.push(entry);
        true
    }

    /// Drops the entries that none of `outputs` depends on, and returns the outputs' slots.
    pub fn prune(&mut self, outputs: &[Array]) -> Vec<Option<Slot>> {
        let slots: Vec<_> = outputs.iter().map(|output| self.slot(output)).collect();
        let mut is_needed = vec![false; self.slot_count];
        slots.iter().flatten().for_each(|&slot| is_needed[slot] = true);
        self.entries.reverse();
        self.entries.retain(|entry| {
            let keep = is_needed[entry.first_slot..][..entry.outputs.len()].contains(&true)
                || entry.op.must_be_replayed(self.purpose);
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

    /// The inputs, with those that have a slot taken from `values`.
    pub fn inputs_from<'a>(
        &'a self,
        values: &'a [Option<Array>],
    ) -> impl Iterator<Item = &'a Array> {
        let inputs = self.inputs.iter().zip(&self.input_slots);
        inputs.map(|(input, slot)| slot.and_then(|slot| values[slot].as_ref()).unwrap_or(input))
    }

    /// For a custom op, how many of the inputs are its function's arguments.
    pub fn argument_count(&self) -> usize {
        self.inputs.len() - self.outputs.len()
    }
}
