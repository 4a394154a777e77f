//! Guards an update that assigns into parts of an array, with no pass over all of it.
//!
//! An assignment that itself fails whenever the update is undone is *masked*: it writes nothing once
//! the flag is set. Any other has readers that may be fine, or that decide the flag, so it must be
//! written. What it overwrites goes to an *undo log* first, and comes back if the flag is set.

use super::Guarding;
use crate::faults::{FaultFlow, FaultSet};
use crate::graph::{Graph, Node, NodeId, NodeSource};
use smallvec::{SmallVec, smallvec};
use weir_ir::{DType, Guard, Prim, ScatterOp, Shape, UnaryOp};

/// How many assignments and views between an update's two values are looked through.
const MAX_CHAIN: usize = 64;

/// The slice updates, scatters and views that make an update's new value out of its old one. Each
/// list starts with the newest.
#[derive(Default)]
pub(super) struct Chain {
    pub masked: Vec<NodeId>,
    pub logged: Vec<NodeId>,
    /// The views that follow the last assignment.
    views: Vec<NodeId>,
}

impl Chain {
    pub fn of(
        graph: &Graph,
        flow: &FaultFlow,
        update: &Node,
        is_partial: bool,
        condition: FaultSet,
    ) -> Option<Chain> {
        let (mut id, mut chain) = (update.inputs()[1], Chain::default());
        // The transposes that nothing has cancelled yet, each with the shape of its input.
        let mut open: Vec<(&Shape, &Shape)> = Vec::new();
        let mut is_transposed = false;
        for _ in 0..MAX_CHAIN {
            let has_assigned = !chain.masked.is_empty() || !chain.logged.is_empty();
            if id == update.inputs()[0] {
                return (has_assigned && (is_partial || open.is_empty())).then_some(chain);
            }
            let node = &graph.nodes[id as usize];
            match node.prim()? {
                Prim::Reshape => chain.views.extend((!has_assigned).then_some(id)),
                Prim::Transpose { axes } => {
                    let cancels = |(later, shape): &mut (&Shape, &Shape)| {
                        **shape == node.shape && later.iter().map(|&it| axes[it]).eq(0..axes.len())
                    };
                    if open.pop_if(cancels).is_none() {
                        open.push((axes, &graph.nodes[node.inputs()[0] as usize].shape));
                    }
                    chain.views.extend((!has_assigned).then_some(id));
                    is_transposed |= has_assigned;
                }
                Prim::SliceUpdate { .. } | Prim::Scatter { .. } => match flow.set_of(id) {
                    set if set == condition => chain.masked.push(id),
                    // The logs go back into the last assignment's result, so all share its order.
                    _ if is_transposed => return None,
                    _ => chain.logged.push(id),
                },
                _ => return None,
            }
            id = node.inputs()[0];
        }
        None
    }
}

impl Guarding<'_> {
    fn inputs_of(&self, node: &Node) -> SmallVec<[NodeId; 4]> {
        node.inputs().iter().map(|&input| self.ids[input as usize]).collect()
    }

    /// Saves what an assignment, which is copied next, overwrites.
    pub(super) fn log(&mut self, id: NodeId) {
        let node = &self.recorded.nodes[id as usize];
        let mut inputs = self.inputs_of(node);
        let shape = self.out.graph.nodes[inputs.remove(1) as usize].shape.clone();
        let prim = match node.prim() {
            Some(&Prim::Scatter { batch, .. }) => Prim::Gather { batch, lookup: None },
            Some(Prim::SliceUpdate { steps }) => {
                Prim::Guard(Box::new(Guard::Log { steps: steps.clone() }))
            }
            _ => unreachable!("only assignments are logged"),
        };
        let log = self.push_op((prim, inputs), (shape, node.dtype), id);
        self.logs.insert(id, log);
    }

    /// Makes the update `id` its new value, with the logs put back if `condition` holds.
    pub(super) fn roll_back(&mut self, id: NodeId, chain: &Chain, condition: FaultSet) {
        let nodes = &self.recorded.nodes;
        let update = &nodes[id as usize];
        let negation = (Prim::Unary(UnaryOp::Not), smallvec![self.flag(condition, id)]);
        let is_fine = self.push_op(negation, (Shape::new(), DType::Bool), id);
        let last = *chain.masked.first().unwrap_or(&chain.logged[0]) as usize;
        let mut value = self.ids[last];
        let like = |node: &Node| (node.shape.clone(), node.dtype);
        for assignment in &chain.logged {
            let (node, log) = (&nodes[*assignment as usize], self.logs[assignment]);
            let target = self.push_op((Prim::Reshape, smallvec![value]), like(node), id);
            let restore = match node.prim() {
                Some(&Prim::Scatter { batch, .. }) => {
                    let mut inputs = self.inputs_of(node);
                    let shape = self.out.graph.nodes[inputs[2] as usize].shape.clone();
                    let spoil = (Guard::Spoil, smallvec![inputs[2], is_fine]);
                    let indices = self.push_guard(spoil, (shape, DType::I64), id);
                    inputs[..3].copy_from_slice(&[target, log, indices]);
                    (Prim::Scatter { batch, op: ScatterOp::Assign, lookup: None }, inputs)
                }
                Some(Prim::SliceUpdate { steps }) => {
                    let guard = Box::new(Guard::Restore { steps: steps.clone() });
                    (Prim::Guard(guard), smallvec![target, log, is_fine])
                }
                _ => unreachable!("only assignments are logged"),
            };
            value = self.push_op(restore, like(node), id);
        }
        value = self.push_op((Prim::Reshape, smallvec![value]), like(&nodes[last]), id);
        for view in chain.views.iter().rev().map(|&view| &nodes[view as usize]) {
            let prim = view.prim().expect("a view is an op").clone();
            value = self.push_op((prim, smallvec![value]), like(view), id);
        }
        let (prim, inputs) = (Prim::After, smallvec![value]);
        let source = NodeSource::Op { prim, inputs, scalar_count: 0 };
        self.ids[id as usize] = self.push(Node { source, ..update.clone() }, id);
    }
}
