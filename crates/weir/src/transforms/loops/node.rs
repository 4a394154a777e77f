//! A loop as one primitive. Each of its rules is another loop, over the transformed body.

use super::body::repeat;
use super::{chosen, placed, replaced, residuals};
use crate::primitive::{SavedTuple, TuplePrimitive, bind_tuple};
use crate::primitives::{batch_length, spread_batch};
use crate::transforms::tape::{Entry, Op, Purpose, Tape};
use crate::transforms::trace::{Calls, Trace};
use crate::transforms::{jvp, or_zeros, running, vmap};
use crate::{Array, DType, Error, Result, ops};
use std::ops::Range;

#[derive(Clone, Copy)]
pub(super) enum Steps {
    Scan {
        length: usize,
        reverse: bool,
    },
    /// It goes on while its first carry, a bool, is true. It has no rows and stacks nothing.
    While,
}

impl Steps {
    pub fn name(self) -> &'static str {
        if let Steps::While = self { "while_loop" } else { "scan" }
    }
}

/// Inputs: the arrays that all steps share, the carry, and the arrays whose rows go to the steps.
/// Results: the last carry, and the stacks of the step's other outputs.
pub(super) struct Loop {
    /// It has no constants.
    pub step: Trace,
    pub steps: Steps,
    /// Where the carry is among the inputs.
    pub carry: Range<usize>,
    /// Whether its stacks include what its gradient reads.
    pub has_residuals: bool,
    pub chunks: Calls,
}

/// Says whether a mark passes from an input of an entry to one of its outputs.
pub(super) type Passes = fn(&Op, &Array, &Array) -> bool;

pub(super) fn passes_derivative(op: &Op, input: &Array, output: &Array) -> bool {
    let is_opaque = matches!(op, Op::Primitive(primitive) if !primitive.is_differentiable());
    input.dtype().is_inexact() && output.dtype().is_inexact() && !is_opaque
}

/// The slots of each input and output of the entry that a mark `passes` between.
pub(super) fn links(entry: &Entry, passes: Passes) -> impl Iterator<Item = (usize, usize)> {
    let inputs = entry.inputs.iter().zip(entry.input_slots.iter().flatten());
    inputs.flat_map(move |(input, &from)| {
        let outputs = entry.outputs.iter().zip(entry.first_slot..);
        outputs
            .filter(move |(output, _)| passes(&entry.op, input, output))
            .map(move |it| (from, it.1))
    })
}

impl Loop {
    /// Records it, in sight of the running transforms.
    pub fn record(self, inputs: &[Array]) -> Result<Vec<Array>> {
        let has_effect = self.step.entries.iter().any(|entry| entry.op.has_effect());
        if has_effect || matches!(self.steps, Steps::Scan { length: 0, .. }) {
            return self.unroll(inputs);
        }
        bind_tuple(self, inputs)
    }

    /// The shared arrays, the carry and the others, of a list like its inputs.
    pub fn split<'a, T>(&self, inputs: &'a [T]) -> [&'a [T]; 3] {
        [&inputs[..self.carry.start], &inputs[self.carry.clone()], &inputs[self.carry.end..]]
    }

    /// Marks the slots of one step that depend on the marked inputs.
    pub fn marked_slots(&self, inputs: &[bool], passes: Passes) -> Vec<bool> {
        let mut marks = vec![false; self.step.slot_count()];
        self.step.parameters.iter().zip(inputs).for_each(|(&slot, &mark)| marks[slot] = mark);
        for (from, to) in self.step.entries.iter().flat_map(|entry| links(entry, passes)) {
            marks[to] |= marks[from];
        }
        marks
    }

    /// Marks the results that depend on the marked inputs, and the carries that come to.
    pub fn spread(&self, inputs: &mut [bool], passes: Passes) -> Vec<bool> {
        loop {
            let marks = self.marked_slots(inputs, passes);
            let mut outputs: Vec<bool> =
                self.step.outputs.iter().flat_map(|it| it.0).map(|slot| marks[slot]).collect();
            let mut has_grown = false;
            for (input, output) in inputs[self.carry.clone()].iter_mut().zip(&mut outputs) {
                has_grown |= *output && !*input;
                (*input, *output) = (*input || *output, *input || *output);
            }
            if !has_grown {
                return outputs;
            }
        }
    }

    pub fn may_fail(&self) -> bool {
        self.step.entries.iter().flat_map(|entry| &entry.outputs).any(|it| it.0.may_fail())
    }

    /// Whether its body has a loop that only some values bring to an end.
    fn may_not_end(&self) -> bool {
        let mut nested = self.step.entries.iter().filter_map(|entry| entry.op.downcast::<Loop>());
        nested.any(|inner| matches!(inner.steps, Steps::While) || inner.may_not_end())
    }

    /// The outputs of one step for a batch.
    fn batched_step(&self, inputs: &[Array], takes: &[bool], gives: &[bool]) -> Result<Vec<Array>> {
        let axes: Vec<_> = takes.iter().map(|is_batched| is_batched.then_some(0)).collect();
        let step = |inputs: &[Array]| self.step.record_each(inputs.to_vec());
        vmap(step, inputs, &axes, |output| gives[output].then_some(0))
    }

    /// A `while_loop` whose examples end at different steps. It runs until the last has, and those
    /// that have ended keep their carry. All of that is batched.
    fn until_all_end(&self, inputs: &[Array], batched: &[bool]) -> Result<Vec<Array>> {
        let [shared, init, _] = self.split(inputs);
        let with_flag = |mut carry: Vec<Array>| {
            carry.insert(0, ops::any(&carry[0], None, false)?);
            Ok::<_, Error>(carry)
        };
        let step = |carry: &[Array], _: &[Array]| {
            let (carry, is_running) = (&carry[1..], &carry[1]);
            let mut inputs = [shared, carry].concat();
            // One step too many could index out of range, or never end. So an example that has
            // ended repeats the step of one that has not.
            if (self.may_fail() || self.may_not_end()) && is_running.size() > 0 {
                let own = ops::iota(is_running.shape(), DType::U32)?;
                let examples =
                    ops::select(is_running, &own, &ops::argmax(is_running, None, false)?)?;
                for (input, _) in inputs.iter_mut().zip(batched).filter(|(_, is)| **is) {
                    *input = ops::take(input, &examples, Some(0))?;
                }
            }
            let next = self.batched_step(&inputs, batched, &batched[self.carry.clone()])?;
            let kept = next.iter().zip(carry).map(|(next, last)| {
                ops::select(&ops::insert_axes(is_running, 1, last.ndim() - 1)?, next, last)
            });
            Ok::<_, Error>((with_flag(kept.collect::<Result<_>>()?)?, Vec::new()))
        };
        Ok(repeat(Steps::While, &with_flag(init.to_vec())?, &[], step)?.0.split_off(1))
    }
}

/// Marks the inputs that tapes of these purposes follow. Those that enclose a trace of the loop do
/// not count: they will see its replay.
fn followed(inputs: &[&Array], purposes: &[Purpose]) -> Vec<bool> {
    running::with_tapes(|tapes| {
        let follows = |tape: &Tape, input: &Array| tape.slot(input).is_some();
        let is_trace = |tape: &Tape| {
            tape.purpose.is_replayed() && inputs.iter().any(|input| follows(tape, input))
        };
        let inner = tapes.iter().rev().take_while(|tape| !is_trace(tape));
        let inner: Vec<_> = inner.filter(|tape| purposes.contains(&tape.purpose)).collect();
        inputs.iter().map(|input| inner.iter().any(|tape| follows(tape, input))).collect()
    })
}

impl TuplePrimitive for Loop {
    fn lower(&self, inputs: &[&Array]) -> Result<Vec<Array>> {
        self.run(inputs)
    }

    fn launches(&self) -> bool {
        !self.is_one_chunk() || self.step.entries.iter().any(|it| it.op.starts_when_recorded())
    }

    fn substitute(&self, inputs: &[&Array]) -> Result<Option<Vec<Array>>> {
        if !running::is_recording() {
            return Ok(None);
        }
        let owned = || inputs.iter().copied().cloned().collect::<Vec<_>>();
        let differentiated = followed(inputs, &[Purpose::Reverse, Purpose::Forward]);
        // No derivative by an integer passes through a primitive with several results.
        if chosen(inputs, &differentiated).iter().any(|input| !input.dtype().is_inexact()) {
            return self.unroll(&owned()).map(Some);
        }
        let wanted = followed(inputs, &[Purpose::Reverse]);
        if self.has_residuals || !wanted.contains(&true) {
            return Ok(None);
        }
        match self.with_residuals(&owned(), &wanted) {
            // It is an error only if a gradient comes to it.
            Err(Error::Unsupported(_)) => Ok(None),
            outputs => outputs.map(Some),
        }
    }

    fn vjp(&self, saved: &SavedTuple, cotangents: &[Option<Array>]) -> Result<Vec<Option<Array>>> {
        self.pull_back(saved, cotangents)
    }

    fn jvp(&self, saved: &SavedTuple, tangents: &[Option<Array>]) -> Result<Vec<Option<Array>>> {
        let mut takes: Vec<bool> = tangents.iter().map(Option::is_some).collect();
        let gives = self.spread(&mut takes, passes_derivative);
        let [shared, init, xs] = self.split(saved.inputs);
        let [shared_tangents, init_tangents, xs_tangents] = [0, 1, 2].map(|part| {
            let marks = self.split(&takes)[part];
            let primals = chosen(self.split(saved.inputs)[part], marks);
            or_zeros(chosen(self.split(tangents)[part], marks), &primals)
        });
        let shared_tangents = shared_tangents?;
        let step = |carry: &[Array], x: &[Array]| {
            let ((carry, carry_tangents), (x, x_tangents)) =
                (carry.split_at(init.len()), x.split_at(xs.len()));
            let all = [shared, carry, x].concat();
            let (mut outputs, tangents) = jvp(
                |primals| self.step.record_each(replaced(&all, &takes, primals)),
                &chosen(&all, &takes),
                &[&shared_tangents, carry_tangents, x_tangents].concat(),
            )?;
            outputs.truncate(init.len());
            outputs.extend(chosen(&tangents[..init.len()], &gives));
            Ok::<_, Error>((outputs, chosen(&tangents[init.len()..], &gives[init.len()..])))
        };
        let (all_init, all_xs) = ([init, &init_tangents?].concat(), [xs, &xs_tangents?].concat());
        let (carry, stacks) = repeat(self.steps, &all_init, &all_xs, step)?;
        Ok(placed(carry.into_iter().skip(init.len()).chain(stacks), &gives))
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Vec<Array>> {
        let (size, mut takes) = (batch_length(inputs, batched), batched.to_vec());
        let gives = self.spread(&mut takes, |_, _, _| true);
        let ends_unevenly = matches!(self.steps, Steps::While) && gives[0];
        if ends_unevenly {
            takes[self.carry.clone()].fill(true);
        }
        let prepared = (0..inputs.len()).map(|index| match takes[index] {
            true if index >= self.carry.end => ops::move_axis(&inputs[index], 0, 1),
            true => spread_batch(&inputs[index], batched[index], size),
            false => Ok(inputs[index].clone()),
        });
        let inputs = prepared.collect::<Result<Vec<_>>>()?;
        if ends_unevenly {
            return self.until_all_end(&inputs, &takes);
        }
        let [shared, init, xs] = self.split(&inputs);
        let step = |carry: &[Array], x: &[Array]| {
            let mut outputs = self.batched_step(&[shared, carry, x].concat(), &takes, &gives)?;
            let ys = outputs.split_off(carry.len());
            Ok::<_, Error>((outputs, ys))
        };
        let (carry, stacks) = repeat(self.steps, init, xs, step)?;
        let outputs = carry.iter().chain(&stacks).enumerate();
        let axis_first = outputs.map(|(index, output)| match gives[index] {
            true if index >= carry.len() => ops::move_axis(output, 1, 0),
            is_batched => spread_batch(output, is_batched, size),
        });
        axis_first.collect()
    }

    fn saved_inputs(&self, wanted: &[bool]) -> Vec<bool> {
        let mut saved = vec![true; wanted.len()];
        if let Some(rows) = residuals::rows_read(self, wanted) {
            saved[self.carry.end..].copy_from_slice(&rows);
        }
        saved
    }

    fn saves_outputs(&self) -> bool {
        true
    }
}
