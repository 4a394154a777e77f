//! The allocate stage: all the memory that a launch writes, apart from donated inputs.

use super::Queues;
use super::slots::FaultSlots;
use crate::device::Device;
use crate::memory::{Allocator, Block, Storage};
use std::sync::Arc;
use weir_ir::Result;
use weir_plan::Plan;

pub(crate) struct Reservation {
    /// The plan's temporaries, unless they are in `pieces`, and then the program's workspace.
    pub(super) scratch: Block,
    /// Where one buffer cannot hold all that, [`Plan::scratch_pieces`] by their offsets.
    pub(super) pieces: Vec<(usize, Block)>,
    /// One for each of [`Plan::new_buffers`].
    pub(super) results: Vec<Arc<Block>>,
    pub(super) slots: Arc<FaultSlots>,
}

impl Reservation {
    /// Takes all of it, or nothing.
    pub fn new(
        device: Device,
        plan: &Plan,
        workspace_bytes: usize,
        queues: &mut Queues,
    ) -> Result<Reservation> {
        let allocator = Allocator::of(device)?;
        let (mut bytes, mut pieces) = (plan.scratch_bytes + workspace_bytes, Vec::new());
        if let Some(largest) = device.backend()?.info().largest_buffer.filter(|&it| bytes > it) {
            for piece in plan.scratch_pieces(largest) {
                pieces.push((piece.start, allocator.allocate(piece.len())?));
            }
            bytes = workspace_bytes;
        }
        let scratch = allocator.allocate(bytes)?;
        let results = plan.new_buffers.iter().map(|&bytes| allocator.allocate(bytes).map(Arc::new));
        let results = results.collect::<Result<_>>()?;
        let slots = Arc::new(FaultSlots::take(queues, device, plan.faults.len())?);
        Ok(Reservation { scratch, pieces, results, slots })
    }

    /// Moves the scratch block, which nothing has used yet, to a larger one.
    pub(super) fn grow_scratch(&mut self, device: Device, bytes: usize) -> Result<()> {
        self.scratch = Block::empty();
        self.scratch = Allocator::of(device)?.allocate(bytes)?;
        Ok(())
    }

    /// The storage of each new buffer.
    pub fn storages(&self, device: Device, plan: &Plan) -> Vec<Arc<Storage>> {
        let buffers = self.results.iter().zip(&plan.new_buffers);
        buffers.map(|(block, &bytes)| Storage::new(device, block.clone(), bytes)).collect()
    }
}
