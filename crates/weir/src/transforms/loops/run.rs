//! Runs a loop's steps.
//!
//! A short scan is unrolled into the window, where it fuses with its neighbours. A long one is cut
//! into *chunks* of equal length. A chunk's steps are captured once as a subgraph, and each chunk
//! is a call of that and a launch of its own. So the chunks share one plan, and however long the
//! loop is, one chunk is pending. The ops are the plain loop's, and so are the bits.

use super::node::{Loop, Steps};
use crate::device::{self, Scope};
use crate::primitives::matmul::MatMul;
use crate::primitives::prepend;
use crate::primitives::view::Region;
use crate::transforms::tape::{Entry, Slot, renamed};
use crate::{Array, DType, Result, async_eval, ops};
use std::ops::Range;
use weir_ir::{Prim, Shape};
use weir_runtime::{Stretch, check_signals};

/// A launch costs the host about as much as capturing 50 ops does, so this suits loops of
/// thousands of ops, where the host's time counts most.
const CHUNK_OPS: usize = 512;

impl Loop {
    /// About how many ops a step records.
    fn step_ops(&self) -> usize {
        let ops = self.step.entries.iter().map(|entry| match entry.op.downcast::<Loop>() {
            Some(inner @ Loop { steps: Steps::Scan { length, .. }, .. }) => {
                inner.step_ops().saturating_mul(*length)
            }
            _ => 1,
        });
        let rows = self.step.parameters.len() - self.carry.end;
        ops.fold(2 * rows + self.step.outputs.len(), usize::saturating_add).max(1)
    }

    fn longest_chunk(&self) -> usize {
        (CHUNK_OPS / self.step_ops()).max(1)
    }

    pub fn is_one_chunk(&self) -> bool {
        matches!(self.steps, Steps::Scan { length, .. } if length <= self.longest_chunk())
    }

    /// Records its results, out of every tape's sight.
    pub fn run(&self, inputs: &[&Array]) -> Result<Vec<Array>> {
        if !self.is_one_chunk() && inputs.iter().any(|input| input.is_abstract()) {
            return self.placeholders(inputs);
        }
        // A call cannot take an exported array or an unread file, but it can take their aliases.
        let inputs =
            inputs.iter().map(|&input| match input.ndim() > 0 || input.dtype() == DType::Bool {
                true => renamed(input),
                false => Ok(input.clone()),
            });
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let outputs = match self.steps {
            Steps::Scan { length, reverse } if !self.is_one_chunk() => {
                self.in_chunks(inputs, length, reverse)?
            }
            _ => self.unroll(&inputs)?,
        };
        outputs.iter().map(renamed).collect()
    }

    /// The shape and dtype of each result, for this many steps.
    fn results(&self, length: usize) -> impl Iterator<Item = (Shape, DType)> {
        self.step.outputs.iter().enumerate().map(move |(index, (_, like))| {
            let shape = like.0.shape();
            let is_carry = index < self.carry.len();
            (if is_carry { shape.into() } else { prepend(length, shape) }, like.dtype())
        })
    }

    /// Results that may fail if an input or an op of the body may.
    fn placeholders(&self, inputs: &[&Array]) -> Result<Vec<Array>> {
        let made = self.step.entries.iter().flat_map(|entry| &entry.outputs);
        let causes: Vec<&Array> = inputs.iter().copied().chain(made).collect();
        let all = Array::record(Prim::After, &[], &causes, Shape::new(), DType::Bool)?;
        let length = if let Steps::Scan { length, .. } = self.steps { length } else { 0 };
        let result = |(shape, dtype)| Array::record(Prim::After, &[], &[&all], shape, dtype);
        self.results(length).map(result).collect()
    }

    /// Records step after step, as the plain loop would.
    pub fn unroll(&self, inputs: &[Array]) -> Result<Vec<Array>> {
        if let Steps::Scan { length, reverse } = self.steps {
            return self.unroll_scan(inputs, length, reverse);
        }
        let [shared, init, _] = self.split(inputs);
        let mut carry = init.to_vec();
        while carry[0].to_vec::<bool>()? == [true] {
            carry = self.step.replay(shared.iter().chain(&carry))?;
            async_eval(&carry)?;
            check_signals()?;
        }
        Ok(carry)
    }

    fn unroll_scan(&self, inputs: &[Array], length: usize, reverse: bool) -> Result<Vec<Array>> {
        let [shared, init, xs] = self.split(inputs);
        let mut carry = init.to_vec();
        let mut stacks = vec![Vec::new(); self.step.outputs.len() - carry.len()];
        for step in 0..length {
            let row = rows_of(step..step + 1, length, reverse);
            let x = xs.iter().map(|x| ops::splice(&ops::narrow(x, 0, row.clone())?, 0..1, &[]));
            let x = x.collect::<Result<Vec<_>>>()?;
            carry = self.step.record_each(shared.iter().cloned().chain(carry).chain(x))?;
            stacks.iter_mut().zip(carry.drain(init.len()..)).for_each(|(all, y)| all.push(y));
            if step % CHUNK_OPS == CHUNK_OPS - 1 {
                check_signals()?;
            }
        }
        for (mut rows, (shape, dtype)) in stacks.into_iter().zip(self.results(0).skip(init.len())) {
            if reverse {
                rows.reverse();
            }
            carry.push(if length == 0 {
                ops::zeros(&shape, dtype)?
            } else {
                ops::stack(&rows, 0)?
            });
        }
        Ok(carry)
    }

    /// Enters the host's scope, if a shared array is only the weights of matmuls there, and stays in
    /// L2. Those read row-major weights as they lie, but would transpose others at every step. Their
    /// bits do not depend on the layout.
    fn scope_of_small_weights(&self, slot: Slot, array: &Array) -> Option<Scope> {
        let mut readers =
            self.step.entries.iter().filter(|it| it.input_slots.contains(&Some(slot)));
        let device = readers.clone().next()?.device;
        let is_weights = |entry: &Entry| {
            let mut slots = entry.input_slots.iter().enumerate();
            entry.op.downcast::<MatMul>().is_some()
                && entry.device == device
                && slots.all(|(index, &input)| index == 1 || input != Some(slot))
        };
        let is_small = array.dtype() == DType::F32 && array.ndim() == 2 && array.size() <= 1 << 18;
        let is_output = self.step.outputs.iter().any(|output| output.0 == Some(slot));
        let scope =
            (is_small && !is_output && readers.all(is_weights)).then(|| Scope::enter(device));
        scope.filter(|_| device::target_has(|target| target.is_host))
    }

    fn in_chunks(
        &self,
        mut inputs: Vec<Array>,
        length: usize,
        reverse: bool,
    ) -> Result<Vec<Array>> {
        // The steps that are left over are recorded one by one, and need a plan of their own.
        let longest = self.longest_chunk();
        let lengths = (longest.div_ceil(2)..=longest).rev();
        let chunk = lengths.min_by_key(|chunk| length % chunk).unwrap_or(1);
        let is_called = !self.step.entries.iter().any(|entry| entry.op.starts_when_recorded());
        let stacks = self.results(length).skip(self.carry.len());
        let stacks = stacks.map(|(shape, dtype)| ops::zeros(&shape, dtype));
        let mut stacks = stacks.collect::<Result<Vec<_>>>()?;
        let xs = inputs.split_off(self.carry.end);
        for (&slot, shared) in self.step.parameters.iter().zip(&mut inputs[..self.carry.start]) {
            if let Some(_device) = self.scope_of_small_weights(slot, shared) {
                *shared = ops::contiguous(shared)?;
            }
        }
        for start in (0..length).step_by(chunk) {
            let _uncut = Stretch::of_replay()?;
            let rows = rows_of(start..length.min(start.saturating_add(chunk)), length, reverse);
            xs.iter().try_for_each(|x| ops::narrow(x, 0, rows.clone()).map(|x| inputs.push(x)))?;
            let steps = |inputs: Vec<Array>| self.unroll_scan(&inputs, rows.len(), reverse);
            let mut outputs = match is_called && rows.len() == chunk {
                true => self.chunks.record(&inputs.iter().collect::<Vec<_>>(), steps)?,
                false => steps(inputs.clone())?,
            };
            // With no handle left on an old stack or carry, the launch writes over it.
            for (stack, part) in stacks.iter_mut().zip(outputs.drain(self.carry.len()..)) {
                let mut region = Region::whole(stack.shape());
                region.set(0, rows.start, 1, rows.len());
                *stack = region.write(stack, &part)?;
            }
            inputs.truncate(self.carry.start);
            inputs.append(&mut outputs);
            async_eval(inputs[self.carry.clone()].iter().chain(&stacks))?;
            check_signals()?;
        }
        Ok(inputs.into_iter().skip(self.carry.start).chain(stacks).collect())
    }
}

/// The rows that these steps take.
fn rows_of(steps: Range<usize>, length: usize, reverse: bool) -> Range<usize> {
    if reverse { length - steps.end..length - steps.start } else { steps }
}
