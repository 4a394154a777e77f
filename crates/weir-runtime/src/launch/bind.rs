//! Binds a plan's buffers to the memory of one launch.

use super::{Launch, Reservation, StorageView};
use crate::memory::{Block, Storage};
use std::sync::Arc;
use weir_ir::backend::Address;
use weir_plan::{Addresses, Location, NodeId, Plan};

/// A computed array that a launch reads.
pub(crate) struct Input {
    pub node: NodeId,
    pub view: StorageView,
    /// The copy of its storage on the launch's device.
    pub block: Arc<Block>,
}

/// The arguments of all the plan's kernels, and the address of the program's workspace.
pub(super) fn argument_table(
    plan: &Plan,
    memory: &Reservation,
    inputs: &[Input],
    scalars: &[u64],
    imports: &[u64],
) -> (Vec<u64>, Address) {
    let inputs: Vec<_> =
        inputs.iter().map(|input| input.block.address() + input.view.offset as Address).collect();
    let new_buffers: Vec<_> = memory.results.iter().map(|block| block.address()).collect();
    let (scratch, faults) = (memory.scratch.address(), memory.slots.address(0));
    let pieces: Vec<_> = memory.pieces.iter().map(|(at, block)| (*at, block.address())).collect();
    let (scratch, workspace) = match &pieces[..] {
        [] => (&[(0, scratch)][..], scratch + plan.scratch_bytes as Address),
        pieces => (pieces, scratch),
    };
    let addresses =
        Addresses { inputs: &inputs, new_buffers: &new_buffers, scratch, faults, imports };
    (plan.args(scalars, &addresses), workspace)
}

/// Where each live-out node will be: in a new buffer, or in an input that is donated or only viewed.
pub(crate) fn result_views<'a>(
    launch: &'a Arc<Launch>,
    plan: &'a Plan,
    new_buffers: &'a [Arc<Storage>],
    inputs: &'a [Input],
    scalars: &'a [u64],
) -> impl Iterator<Item = (NodeId, StorageView)> + 'a {
    plan.results.iter().map(move |result| {
        let (storage, start) = match result.buffer {
            Location::Input(rank) => (inputs[rank].view.storage.clone(), inputs[rank].view.offset),
            Location::New(index) => (new_buffers[index].clone(), 0),
            _ => (Storage::new(launch.device, Arc::new(Block::empty()), 0), 0),
        };
        let offset = start.wrapping_add_signed(result.offset.resolve(scalars));
        let producer = Some((launch.clone(), result.node));
        (result.node, StorageView { storage, offset, strides: result.strides.clone(), producer })
    })
}
