//! Splits pending nodes into partitions, each of which one device does in one launch.

use super::load::load;
use super::{Engine, evict};
use crate::config::bounds;
use crate::device::Device;
use crate::graph::{Action, Body, LOOKAHEAD, Node, NodeKind, NodeState, TupleOp, Work};
use crate::launch::{Input, Launch};
use crate::plan_cache::PlanKey;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use weir_ir::backend::FAULT_SLOTS;
use weir_ir::{Prim, Result};
use weir_plan::{LiveOut, NodeId};

/// Bounds the memory of one plan. Only a long trace or work that was refused comes to it.
pub(crate) const MAX_NODES: usize = 1 << 16;
pub(crate) const MAX_FAULT_SLOTS: usize = FAULT_SLOTS / 8;

pub(crate) enum Next {
    Nothing,
    /// This launch must be queued in full before anything else can be.
    Advance(Arc<Launch>),
    Again,
}

/// Pending nodes as a graph to plan, with what a launch of it needs.
pub(super) struct Partition {
    pub device: Device,
    pub key: PlanKey,
    /// In dependency order. A member's mark in `epoch` is its index here.
    pub members: Vec<Member>,
    pub epoch: u64,
    pub scalars: Vec<u64>,
    pub inputs: Vec<Input>,
    /// The ids of its updates in place.
    pub updates: Vec<u64>,
    /// The size of the planner's graph, in which calls are inlined.
    pub node_count: NodeId,
    ends_with_matmul: bool,
    most_fault_slots: usize,
    loaded_bytes: usize,
    /// The bytes of inputs that only wait to be copied into longer arrays.
    outgrown_bytes: usize,
}

pub(super) struct Member {
    pub node: Arc<Node>,
    pub role: Role,
    /// Its node in the planner's graph. A call has the first of its body's, a composite the last.
    pub id: NodeId,
    /// How many references to it are those of other members.
    pub readers: u32,
    pub live_out: LiveOut,
    pub is_donated: bool,
    pub is_evictable: bool,
    /// For an input, whether it has failed or may yet.
    pub may_fail: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Input,
    /// A constant or a counter. It is computed where it is used, and stays pending.
    Generator,
    Op,
    /// An op with several results. Only those get values.
    Tuple,
    /// A tuple that stands for a body.
    Call,
    Result,
}

/// Why a node cannot join a partition yet.
enum Obstacle {
    /// The launch that makes an input has kernels still to be queued.
    Running(Arc<Launch>),
    /// An input was evicted, and must be computed again.
    Evicted(Arc<Node>),
}

impl Engine {
    /// Takes nodes from the front of `waiting`, and settles those that outlive their partition.
    /// If it `may_put_off` the last partition, that may be [planned ahead](super::ahead) instead.
    pub fn start_partition(
        &mut self,
        waiting: &mut VecDeque<Arc<Node>>,
        may_put_off: bool,
    ) -> Result<Next> {
        let mut partition: Option<Partition> = None;
        while let Some(node) = waiting.pop_front() {
            waiting.get(LOOKAHEAD).inspect(|later| Node::prefetch(Arc::as_ptr(later)));
            // A tuple has brought its results in with it.
            if partition.as_ref().is_some_and(|partition| node.mark(partition.epoch).is_some()) {
                continue;
            }
            let state = node.state.lock();
            // Another thread may have computed it since the last time slice.
            let work = match &*state {
                NodeState::Pending(work) if !work.action.is_spent_tuple() => work,
                _ => continue,
            };
            let is_file = matches!(work.action, Action::Load(_));
            if is_file && partition.is_none() {
                drop(state);
                return load(&node).map(|()| Next::Again);
            }
            let partition = partition.get_or_insert_with(|| {
                Partition::new(work.device, self.next_epoch(), waiting.len() + 1)
            });
            let ends = is_file || partition.device != work.device || partition.is_full();
            let obstacle = if ends { None } else { partition.add_work(&node, work, self)? };
            drop(state);
            if ends || obstacle.is_some() {
                waiting.push_front(node);
            }
            match obstacle {
                None if ends => break,
                None => {}
                Some(Obstacle::Evicted(input)) => {
                    evict::recompute_first(input, partition.epoch, waiting)
                }
                Some(Obstacle::Running(launch)) => {
                    partition.put_back(waiting);
                    return Ok(Next::Advance(launch));
                }
            }
        }
        let Some(mut partition) = partition else { return Ok(Next::Nothing) };
        partition.find_lifetimes(waiting.is_empty())?;
        if may_put_off && waiting.is_empty() {
            let Some(back) = self.plan_ahead(partition)? else { return Ok(Next::Nothing) };
            partition = back;
        }
        if let Some(launch) = self.dispatch(&partition, None)? {
            return Ok(Next::Advance(launch));
        }
        partition.put_back(waiting);
        self.evictable.evict(partition.device);
        Ok(Next::Again)
    }
}

impl Partition {
    fn new(device: Device, epoch: u64, op_count: usize) -> Partition {
        let capacity = (2 * op_count).min(4096).max(op_count.min(MAX_NODES) / 8 * 9);
        Partition {
            device,
            key: PlanKey::with_capacity(capacity),
            members: Vec::with_capacity(capacity),
            epoch,
            scalars: Vec::with_capacity(capacity / 4),
            inputs: Vec::new(),
            updates: Vec::new(),
            node_count: 0,
            ends_with_matmul: false,
            most_fault_slots: 0,
            loaded_bytes: 0,
            outgrown_bytes: 0,
        }
    }

    /// Files that only this work needs are read a part at a time. And since a launch holds all its
    /// inputs, the caches of a model's layers grow a few at a time.
    fn is_full(&self) -> bool {
        self.node_count as usize >= MAX_NODES
            || self.most_fault_slots >= MAX_FAULT_SLOTS
            || self.loaded_bytes > bounds::PENDING_BYTES.get()
            || self.outgrown_bytes > bounds::PENDING_BYTES.get() / 8 && self.ends_with_matmul
    }

    /// Gives up the partition, so that its nodes are the next to be taken.
    fn put_back(&mut self, waiting: &mut VecDeque<Arc<Node>>) {
        let members = self.members.drain(..).rev();
        let taken = members.filter(|member| !matches!(member.role, Role::Input | Role::Generator));
        taken.for_each(|member| waiting.push_front(member.node));
    }

    /// Adds a member that has the next `node_count` nodes of the planner's graph. Returns its index.
    fn add(&mut self, node: Arc<Node>, role: Role, node_count: usize) -> u32 {
        let (index, id, live_out) = (self.members.len() as u32, self.node_count, LiveOut::No);
        node.set_mark(self.epoch, index);
        self.node_count += node_count as NodeId;
        let (is_donated, is_evictable) = (false, false);
        self.members.push(Member {
            node,
            role,
            id,
            readers: 0,
            live_out,
            is_donated,
            is_evictable,
            may_fail: false,
        });
        index
    }

    fn add_work(
        &mut self,
        node: &Arc<Node>,
        work: &Work,
        engine: &mut Engine,
    ) -> Result<Option<Obstacle>> {
        let mut inputs = SmallVec::<[u32; 8]>::new();
        for input in &work.inputs {
            inputs.push(match input.mark(self.epoch) {
                Some(index) => index,
                None => match self.add_input(input, engine)? {
                    Ok(index) => index,
                    Err(obstacle) => return Ok(Some(obstacle)),
                },
            });
        }
        inputs.iter().for_each(|&input| self.members[input as usize].readers += 1);
        match &work.action {
            Action::Prim(prim, scalars) => _ = self.add_op(node, Role::Op, prim, scalars, &inputs),
            Action::Composite(body) => {
                let index = self.add_call(node, Role::Op, body, &inputs);
                self.members[index as usize].id = self.node_count - 1;
            }
            Action::Tuple(tuple) => match &tuple.op {
                TupleOp::Prim(prim, scalars) => {
                    let index = self.add_op(node, Role::Tuple, prim, scalars, &inputs);
                    self.add_results(index, &tuple.results, None);
                }
                TupleOp::Call(body) => {
                    let index = self.add_call(node, Role::Call, body, &inputs);
                    self.add_results(index, &tuple.results, Some(body));
                }
            },
            Action::Load(_) => {}
        }
        Ok(None)
    }

    fn add_op(
        &mut self,
        node: &Arc<Node>,
        role: Role,
        prim: &Prim,
        scalars: &[u64],
        inputs: &[u32],
    ) -> u32 {
        if let Prim::Concatenate { .. } = prim {
            let pieces = inputs.iter().map(|&index| &self.members[index as usize]);
            let dropped = pieces
                .filter(|piece| piece.role == Role::Input && !piece.node.is_user_referenced());
            self.outgrown_bytes += dropped.map(|piece| piece.node.bytes()).sum::<usize>();
        }
        if let Prim::Update { .. } = prim {
            self.updates.push(node.id);
        }
        self.most_fault_slots += prim.most_fault_slots(inputs.len());
        self.ends_with_matmul = prim.is_matmul();
        self.scalars.extend(scalars.iter().copied());
        self.key.add_op(&node.shape, node.dtype, prim, scalars.len(), inputs);
        self.add(node.clone(), role, 1)
    }

    fn add_call(&mut self, node: &Arc<Node>, role: Role, body: &Body, inputs: &[u32]) -> u32 {
        self.most_fault_slots += body.most_fault_slots;
        self.ends_with_matmul = false;
        self.scalars.extend_from_slice(&body.scalars);
        self.key.add_call(&body.key, inputs);
        self.add(node.clone(), role, body.ops.len())
    }

    /// Adds all the results that are alive, so that a tuple runs once. Those of a call are ops of
    /// its body, and add no node to the planner's graph.
    fn add_results(&mut self, tuple: u32, results: &[Weak<Node>], body: Option<&Body>) {
        let first = self.members[tuple as usize].id;
        for (index, result) in results.iter().enumerate() {
            let Some(result) = result.upgrade() else { continue };
            self.members[tuple as usize].readers += 1;
            self.key.add_result(index);
            let member = self.add(result, Role::Result, usize::from(body.is_none()));
            if let Some(body) = body {
                self.members[member as usize].id = first + body.results[index];
            }
        }
    }

    /// Adds an input that is no member yet, and returns its index.
    fn add_input(
        &mut self,
        node: &Arc<Node>,
        engine: &mut Engine,
    ) -> Result<Result<u32, Obstacle>> {
        loop {
            let mut state = node.state.lock();
            match &mut *state {
                NodeState::Ready(view, ..) => {
                    if !node.may_fail() {
                        view.forget_fine_producer();
                    }
                    let view = view.clone();
                    drop(state);
                    if let Some(unfinished) = view.running_producer() {
                        return Ok(Err(Obstacle::Running(unfinished)));
                    }
                    let block = engine.bring_to(&view.storage, self.device, node.is_exported())?;
                    self.key.add_input(&node.shape, node.dtype, &view.strides, view.storage.bytes);
                    let may_fail =
                        view.may_fail_on(self.device, node.may_fail(), &mut engine.queues)?;
                    self.inputs.push(Input { node: self.node_count, view, block });
                    let index = self.add(node.clone(), Role::Input, 1);
                    self.members[index as usize].may_fail = may_fail;
                    return Ok(Ok(index));
                }
                _ if node.kind != NodeKind::Source => {
                    return Ok(Err(Obstacle::Evicted(node.clone())));
                }
                NodeState::Pending(Work { action: Action::Prim(prim, scalars), .. }) => {
                    return Ok(Ok(self.add_op(node, Role::Generator, prim, scalars, &[])));
                }
                _ => {
                    drop(state);
                    load(node)?;
                    self.loaded_bytes += if node.is_user_referenced() { 0 } else { node.bytes() };
                }
            }
        }
    }
}

impl Drop for Partition {
    /// Readers go first, so that each node is freed where it lies, and none by a walk.
    fn drop(&mut self) {
        while self.members.pop().is_some() {
            let later = self.members.iter().nth_back(LOOKAHEAD);
            later.inspect(|later| Node::prefetch(Arc::as_ptr(&later.node)));
        }
    }
}
