//! Buffer donation: a kernel writes its result over an operand that is dead after it. A copy that
//! would then be of a buffer onto itself is elided, which is how updates come to be made in place.
//!
//! A temporary can always be donated. An input can if the runtime has found that nothing outside
//! the launch refers to it (`engine/liveness.rs` in `weir-runtime`). Only fused kernels take a
//! donation: `fuse/emit.rs` lists the pairs of buffers that are safe, in `Step::in_place`.

use super::Slot;
use crate::graph::NodeId;
use crate::layout::BufferId;
use crate::plan::Location;
use crate::program::{Buffer, BufferOrigin, Program, Step};
use std::fmt;
use weir_ir::kernel::{Kernel, Op};

/// A program whose buffers share slots of memory.
pub(crate) struct Donated {
    pub(super) program: Program,
    pub(super) slots: Vec<Slot>,
    /// None for a buffer that is never in memory.
    pub(super) slot_of: Vec<Option<usize>>,
    /// For each step, whether it is a copy that need not run.
    pub(super) is_elided: Vec<bool>,
}

/// `replaces(result, node)` says whether a result is an update of that node. It then takes that memory
/// if it can, so that a variable keeps its address from step to step: CUDA graphs keep their arguments,
/// and no weight moves into a gradient's block, where it would split a free range for good.
pub(crate) fn donate(program: Program, replaces: impl Fn(NodeId, NodeId) -> bool) -> Donated {
    let Program { buffers, steps, results, .. } = &program;
    let mut result_in = vec![None; buffers.len()];
    results.iter().for_each(|(node, view)| result_in[view.buffer] = Some(*node));
    let is_old_value = |read: BufferId, written: BufferId| {
        matches!(buffers[read].origin, BufferOrigin::Input { .. })
            && result_in[written].is_some_and(|result| replaces(result, buffers[read].node))
    };
    let mut last_use = vec![0; buffers.len()];
    for (index, step) in steps.iter().enumerate() {
        step.reads.iter().chain(&step.writes).for_each(|&buffer| last_use[buffer] = index);
    }
    let (mut slots, mut slot_of) = (Vec::new(), vec![None; buffers.len()]);
    for (id, buffer) in buffers.iter().enumerate() {
        if let BufferOrigin::Input { rank, .. } = buffer.origin {
            slot_of[id] = Some(slots.len());
            slots.push(Slot::new(buffer, 0, Location::Input(rank)));
        }
    }
    let (mut is_taken, mut is_elided) = (vec![false; buffers.len()], vec![false; steps.len()]);
    for (index, step) in steps.iter().enumerate() {
        // Results choose first: one that gets no input's memory needs an allocation of its own.
        let mut writes = step.writes.clone();
        writes.sort_by_key(|&written| !buffers[written].is_live_out);
        for written in writes {
            if slot_of[written].is_some() {
                continue;
            }
            let donors = step.reads.iter().copied().filter(|&read| {
                last_use[read] == index
                    && !is_taken[read]
                    && can_donate(buffers, step, read, written)
            });
            // An input's memory is there anyway, and it is first among the slots.
            let donor = donors.min_by_key(|&read| (!is_old_value(read, written), slot_of[read]));
            let slot = donor.and_then(|donor| slot_of[donor]).unwrap_or_else(|| {
                slots.push(Slot::new(&buffers[written], index, Location::None));
                slots.len() - 1
            });
            if let Some(donor) = donor {
                (is_taken[donor], is_elided[index]) = (true, is_plain_copy(&step.kernel));
            }
            slot_of[written] = Some(slot);
            slots[slot].life = *slots[slot].life.start()..=last_use[written];
            slots[slot].is_live_out = buffers[written].is_live_out;
        }
    }
    Donated { program, slots, slot_of, is_elided }
}

/// Whether `step` may write `written` over `read`, if no later step reads that.
fn can_donate(buffers: &[Buffer], step: &Step, read: BufferId, written: BufferId) -> bool {
    !buffers[read].is_live_out
        && !matches!(buffers[read].origin, BufferOrigin::Input { donated: false, .. })
        && buffers[read].bytes() == buffers[written].bytes()
        && step.in_place.contains(&(read, written))
}

fn is_plain_copy(kernel: &Kernel) -> bool {
    let Kernel::Fused(fused) = kernel else { return false };
    fused.stores.len() == 1 && fused.values.len() == 1 && matches!(fused.values[0].op, Op::Load(_))
}

impl fmt::Display for Donated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (step, &is_elided) in self.program.steps.iter().zip(&self.is_elided) {
            for &written in &step.writes {
                let shares = |&&read: &&BufferId| self.slot_of[read] == self.slot_of[written];
                if let Some(donor) = step.reads.iter().find(shares) {
                    let how = if is_elided { "is" } else { "is written over" };
                    writeln!(f, "b{written} {how} b{donor}")?;
                }
            }
        }
        Ok(())
    }
}
