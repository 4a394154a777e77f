//! Lowering: makes each node a view of a buffer, a member of a fusion group or a kernel of its own.
//! [`prims`] chooses which; the other files bring operands into the layouts that kernels take.

mod attention;
mod convolution;
mod copies;
mod custom;
mod gather_matmul;
mod guard;
mod indexing;
mod linalg;
mod matmul;
mod prims;
mod rows;

use crate::fuse::Builder;
use crate::graph::{Graph, LiveOut, Node, NodeId, NodeSource, extent_of};
use crate::layout::{BufferId, Offset, View};
use crate::program::{BufferOrigin, Program};
use crate::schedule::Schedule;
use crate::simplify::Simplified;
use foldhash::HashMap;
use smallvec::SmallVec;
use weir_ir::{Guard, Prim, Target};

pub(crate) fn run(simplified: &Simplified, schedule: &Schedule, target: &Target) -> Program {
    let (graph, mut lowering) = (&simplified.graph, Lowering::new(simplified, target));
    // These wait for the next kernel that is not fused, by when the open groups have had their turn.
    let mut put_off = Vec::new();
    for &id in &schedule.order {
        if schedule.can_wait[id as usize] && lowering.should_wait(&graph.nodes[id as usize]) {
            put_off.push(id);
            continue;
        }
        let steps_before = lowering.builder.steps.len();
        lowering.lower(id);
        if lowering.builder.steps.len() > steps_before {
            put_off.drain(..).for_each(|id| lowering.lower(id));
        }
    }
    put_off.into_iter().for_each(|id| lowering.lower(id));
    lowering.builder.finish(lowering.results)
}

struct Lowering<'a> {
    graph: &'a Graph,
    bindings: &'a [u32],
    origins: &'a [NodeId],
    builder: Builder,
    /// The view of each node that has been lowered.
    views: Vec<Option<View>>,
    /// The results of each tuple that has been lowered. Its own view is the first of them.
    tuples: HashMap<NodeId, Vec<View>>,
    results: Vec<(NodeId, View)>,
    last_readers: Vec<NodeId>,
    /// The nodes that show a small part of each buffer.
    small_slices: HashMap<BufferId, Vec<NodeId>>,
}

impl<'a> Lowering<'a> {
    fn new(
        Simplified { graph, bindings, origins, .. }: &'a Simplified,
        target: &Target,
    ) -> Lowering<'a> {
        let mut last_readers = vec![0; graph.nodes.len()];
        for (id, node) in (0..).zip(&graph.nodes) {
            node.inputs().iter().for_each(|&input| last_readers[input as usize] = id);
        }
        let views = vec![None; graph.nodes.len()];
        let builder = Builder::new(graph.nodes.len(), target);
        let (tuples, results, small_slices) = Default::default();
        Lowering {
            graph,
            bindings,
            origins,
            builder,
            views,
            tuples,
            results,
            last_readers,
            small_slices,
        }
    }

    /// Whether a node reads one that was put off, or is a reduction that would close an open group.
    fn should_wait(&self, node: &Node) -> bool {
        node.inputs().iter().any(|&input| match (&self.views[input as usize], node.prim()) {
            (None, _) => true,
            (Some(view), Some(&Prim::Reduce { start, end, .. })) => {
                self.builder.is_split_otherwise(view.buffer, extent_of(&view.shape, start, end))
            }
            _ => false,
        })
    }

    /// Copies out the small slices of `target` that are read after the node `update`, so that this
    /// can write in place and need not copy all of `target`.
    fn copy_out_slices(&mut self, target: NodeId, update: NodeId) {
        let is_read_later = |node: &NodeId| self.last_readers[*node as usize] > update;
        let Some(View { buffer, .. }) = &self.views[target as usize] else { return };
        if is_read_later(&target) {
            return;
        }
        for slice in self.small_slices.remove(buffer).into_iter().flatten().filter(is_read_later) {
            let Some(view) = &mut self.views[slice as usize] else { continue };
            *view = self.builder.copy_out(view);
            self.builder.store(view.buffer);
        }
    }

    fn lower(&mut self, id: NodeId) {
        let (node, binding) = (&self.graph.nodes[id as usize], self.bindings[id as usize]);
        self.builder.node = id;
        let view = match &node.source {
            NodeSource::Input { strides, storage_bytes, donated, .. } => {
                let origin = BufferOrigin::Input { rank: binding as usize, donated: *donated };
                let elements = storage_bytes / node.dtype.size();
                let buffer = self.builder.add_buffer(node.dtype, elements, origin);
                let (shape, strides) = (node.shape.clone(), strides.clone());
                View { buffer, shape, strides, offset: Offset::default() }
            }
            NodeSource::Op { prim: Prim::Result { index }, inputs, .. } => {
                let view = &self.tuples[&inputs[0]][*index as usize];
                self.builder.buffers[view.buffer].node = id;
                // A custom kernel's outputs get their shapes here.
                if view.shape == node.shape {
                    view.clone()
                } else {
                    View::whole(view.buffer, &node.shape)
                }
            }
            NodeSource::Op { prim, inputs, .. } => {
                let restores =
                    matches!(prim, Prim::Guard(guard) if matches!(**guard, Guard::Restore { .. }));
                if restores || matches!(prim, Prim::SliceUpdate { .. } | Prim::Scatter { .. }) {
                    self.copy_out_slices(inputs[0], id);
                }
                let binding = if restores { self.bindings[inputs[1] as usize] } else { binding };
                let inputs: SmallVec<[&View; 4]> =
                    inputs.iter().flat_map(|&input| &self.views[input as usize]).collect();
                if let Prim::Guard(guard) = prim
                    && let Guard::Flag { nodes, import } = &**guard
                {
                    let is_read =
                        |node: NodeId| nodes.binary_search(&self.origins[node as usize]).is_ok();
                    let sites =
                        (0..).zip(&self.builder.faults).filter(|(_, site)| is_read(site.node));
                    let slots: Vec<u32> = sites.map(|(slot, _)| slot).collect();
                    self.builder.flag(&slots, *import, inputs.first().copied())
                } else if prim.is_tuple() {
                    let results = self.builder.lower_tuple(id, prim, &inputs, binding);
                    self.tuples.entry(id).or_insert(results)[0].clone()
                } else {
                    self.builder.lower_op(id, node, prim, &inputs, binding)
                }
            }
        };
        if self.builder.would_pin(&view) {
            self.small_slices.entry(view.buffer).or_default().push(id);
        }
        if node.live_out != LiveOut::No {
            self.results.push((id, self.builder.make_live_out(&view)));
        }
        self.views[id as usize] = Some(view);
    }
}
