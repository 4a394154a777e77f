//! The guard pass: keeps an update in place from writing over its old value once its step has failed.
//!
//! A GPU finds a bad index only as its kernels run, and by then the update is queued behind them. So
//! the device decides. One tiny kernel gathers the fault slots that reach an update into a *flag*,
//! and the kernel that writes the new value writes the old one if that is set. It costs no copy, and
//! the host never waits. An update that no fault can reach is just its new value.
//!
//! An assignment into a part is masked instead, or taken back from a log: see [`assignments`].
//!
//! After this pass a node's inputs are those whose elements it uses.

mod assignments;

use crate::faults::{self, FaultFlow, FaultSet};
use crate::graph::{Graph, LiveOut, Node, NodeId, NodeSource};
use crate::plan::Plan;
use assignments::Chain;
use foldhash::{HashMap, HashSet};
use smallvec::{SmallVec, smallvec};
use weir_ir::{DType, Guard, Prim, Shape};

/// The graph that the later passes work on. Its ids are its own.
pub(crate) struct Guarded {
    pub graph: Graph,
    /// The old value of each update that is not taken back from a log.
    pub old_values: HashMap<NodeId, NodeId>,
    /// For each node, the recorded one that it stands for.
    origins: Vec<NodeId>,
    flow: FaultFlow,
    imports: Vec<Vec<NodeId>>,
}

struct Guarding<'a> {
    recorded: &'a Graph,
    out: Guarded,
    /// The id of each recorded node in the new graph, and of the node that reports its faults.
    ids: Vec<NodeId>,
    checks: HashMap<NodeId, NodeId>,
    flags: HashMap<FaultSet, NodeId>,
    last_flag: Option<FaultSet>,
    /// For each recorded assignment that may be taken back, the elements that it overwrites.
    logs: HashMap<NodeId, NodeId>,
}

pub(crate) fn run(recorded: &Graph) -> Guarded {
    let flow = FaultFlow::of(recorded);
    let (imports, old_values, checks, flags, logs) = Default::default();
    // With room for a few flags, the nodes are seldom moved.
    let room = recorded.nodes.len() + 16;
    let (graph, origins) = (Graph { nodes: Vec::with_capacity(room) }, Vec::with_capacity(room));
    let (out, ids) =
        (Guarded { graph, old_values, origins, flow, imports }, vec![0; recorded.nodes.len()]);
    let mut pass = Guarding { recorded, out, ids, checks, flags, last_flag: None, logs };

    // An update goes right behind its new value, so that the two fuse and only one is stored.
    let (mut followers, mut masked) = (HashMap::<_, Vec<_>>::default(), HashMap::default());
    // A flag goes right behind its last source, where a GPU can run it beside the kernels that follow.
    let mut flags = HashMap::<_, Vec<_>>::default();
    let (mut logged, mut rollbacks) = (HashSet::<NodeId>::default(), HashMap::default());
    for (id, node) in (0..).zip(&recorded.nodes) {
        if let Some(&Prim::Update { is_partial }) = node.prim() {
            let mut condition = pass.out.flow.conditions.get(&id).copied().unwrap_or(0);
            if condition != 0 {
                flags.entry(pass.last_source(condition)).or_default().push(condition);
            }
            if let Some(chain) = Chain::of(recorded, &pass.out.flow, node, is_partial, condition) {
                masked.extend(chain.masked.iter().map(|&assignment| (assignment, condition)));
                if !chain.logged.is_empty() {
                    // It keeps its place, behind the step's other readers of the new value.
                    logged.extend(&chain.logged);
                    rollbacks.insert(id, (chain, condition));
                    continue;
                }
                condition = 0;
            }
            let earliest = pass.last_source(condition).max(node.inputs()[1]);
            let earliest = if condition == 0 { earliest } else { earliest.max(node.inputs()[0]) };
            followers.entry(earliest).or_default().push((id, condition));
        }
    }
    for (id, node) in (0..).zip(&recorded.nodes) {
        if let Some((chain, condition)) = rollbacks.remove(&id) {
            pass.roll_back(id, &chain, condition);
        } else if !matches!(node.prim(), Some(Prim::Update { .. })) {
            if logged.contains(&id) {
                pass.log(id);
            }
            pass.copy(id, masked.get(&id).copied().unwrap_or(0));
        }
        for condition in flags.remove(&id).into_iter().flatten() {
            pass.flag(condition, id);
        }
        for (update, condition) in followers.remove(&id).into_iter().flatten() {
            pass.update(update, condition);
        }
    }
    pass.out
}

impl Guarding<'_> {
    fn last_source(&self, set: FaultSet) -> NodeId {
        let FaultFlow { sets, sources, .. } = &self.out.flow;
        let last = sets.get(set as usize).and_then(|bits| faults::members(bits).last());
        last.map_or(0, |source| sources[source].0)
    }

    fn push(&mut self, node: Node, origin: NodeId) -> NodeId {
        self.out.graph.nodes.push(node);
        self.out.origins.push(origin);
        self.out.origins.len() as NodeId - 1
    }

    fn push_guard(
        &mut self,
        (guard, inputs): (Guard, SmallVec<[NodeId; 4]>),
        (shape, dtype): (Shape, DType),
        origin: NodeId,
    ) -> NodeId {
        self.push_op((Prim::Guard(Box::new(guard)), inputs), (shape, dtype), origin)
    }

    fn push_op(
        &mut self,
        (prim, inputs): (Prim, SmallVec<[NodeId; 4]>),
        (shape, dtype): (Shape, DType),
        origin: NodeId,
    ) -> NodeId {
        let source = NodeSource::Op { prim, inputs, scalar_count: 0 };
        self.push(Node { source, shape, dtype, live_out: LiveOut::No, is_inner: true }, origin)
    }

    /// An assignment with a `condition` writes nothing new if that holds.
    fn copy(&mut self, id: NodeId, condition: FaultSet) {
        let mut node = self.recorded.nodes[id as usize].clone();
        if let NodeSource::Op { prim, inputs, .. } = &mut node.source {
            if *prim == Prim::After {
                inputs.truncate(1);
            }
            inputs.iter_mut().for_each(|input| *input = self.ids[*input as usize]);
            match prim {
                _ if condition == 0 => {}
                Prim::Scatter { batch, lookup, .. } => {
                    // Its own indices are checked first, or the good ones would be written.
                    let shape_of =
                        |rank: usize| self.out.graph.nodes[inputs[rank] as usize].shape.clone();
                    let sliced = node.shape.len() - usize::from(*batch) - (inputs.len() - 2);
                    let (mut picks, first) = (shape_of(1), shape_of(2));
                    picks.truncate(picks.len() - sliced);
                    if let Some(lookup) = lookup.take() {
                        let checked = inputs[..1].iter().chain(&inputs[2..]).copied().collect();
                        let check = (Guard::Check { batch: *batch, lookup }, checked);
                        let check = self.push_guard(check, (picks, node.dtype), id);
                        self.checks.insert(id, check);
                    }
                    let spoil = (Guard::Spoil, smallvec![inputs[2], self.flag(condition, id)]);
                    inputs[2] = self.push_guard(spoil, (first, DType::I64), id);
                }
                _ => inputs.push(self.flag(condition, id)),
            }
        }
        self.ids[id as usize] = self.push(node, id);
    }

    fn update(&mut self, id: NodeId, condition: FaultSet) {
        let node = &self.recorded.nodes[id as usize];
        let [old, new] = [0, 1].map(|rank| self.ids[node.inputs()[rank] as usize]);
        let (prim, inputs) = match condition {
            0 => (Prim::After, smallvec![new]),
            _ => {
                (Prim::Update { is_partial: false }, smallvec![old, new, self.flag(condition, id)])
            }
        };
        let source = NodeSource::Op { prim, inputs, scalar_count: 0 };
        self.ids[id as usize] = self.push(Node { source, ..node.clone() }, id);
        self.out.old_values.insert(self.ids[id as usize], old);
    }

    /// The node that says whether any source of a set has failed.
    fn flag(&mut self, set: FaultSet, origin: NodeId) -> NodeId {
        if let Some(&flag) = self.flags.get(&set) {
            return flag;
        }
        let FaultFlow { sets, sources, .. } = &self.out.flow;
        let mut bits = sets[set as usize].clone();
        // In a loop each set tends to hold the last, whose flag then stands for most of it.
        let is_within =
            |last: &FaultSet| sets[*last as usize].iter().zip(&bits).all(|(a, b)| a & !b == 0);
        let known = self.last_flag.replace(set).filter(is_within);
        for (word, known) in bits.iter_mut().zip(known.iter().flat_map(|&it| &sets[it as usize])) {
            *word &= !known;
        }
        let is_input = |&id: &NodeId| self.recorded.nodes[id as usize].prim().is_none();
        let (inputs, own): (Vec<_>, Vec<_>) =
            faults::members(&bits).map(|source| sources[source].0).partition(is_input);
        let reporter = |id| self.checks.get(&id).copied().unwrap_or(self.ids[id as usize]);
        let mut nodes: Vec<_> = own.into_iter().map(reporter).collect();
        nodes.sort_unstable();
        let import = (!inputs.is_empty()).then(|| {
            self.out.imports.push(inputs);
            self.out.imports.len() as u32 - 1
        });
        let flag = (Guard::Flag { nodes, import }, known.iter().map(|it| self.flags[it]).collect());
        let flag = self.push_guard(flag, (Shape::new(), DType::Bool), origin);
        self.flags.insert(set, flag);
        flag
    }
}

impl Guarded {
    /// Makes a plan of this graph one of the recorded graph.
    pub fn restore(self, mut plan: Plan) -> Plan {
        plan.rename_nodes(&self.origins);
        let mut fault_flow = self.flow;
        fault_flow.add_slots(&plan.faults);
        Plan { fault_flow, imports: self.imports, ..plan }
    }
}
