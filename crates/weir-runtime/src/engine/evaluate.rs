//! Runs the pending ancestors of some nodes.

use super::partition::Next;
use super::{Engine, free_pending_memory, undo};
use crate::device::Device;
use crate::graph::{Action, LOOKAHEAD, Node, NodeKind, NodeState, Owner, Value};
use crate::launch::{Launch, Outcome, Progress, Verdict};
use crate::profile::sites::Site;
use crate::profile::{self, Activity};
use crate::{engine, window};
use smallvec::smallvec;
use std::cmp::Ordering;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Instant;
use weir_ir::{Error, Result, invalid};

/// An intermediate is *stranded* if a read computes it and other pending work needs it too, so that it
/// would be stored. If one has this size, the read runs the whole window, which can fuse it away.
const MIN_STRANDED_BYTES: usize = 4096;

/// Work that goes on over several time slices.
#[derive(Default)]
pub(super) struct Evaluation {
    /// Pending nodes, in the order of recording.
    waiting: VecDeque<Arc<Node>>,
    /// A launch with kernels still to be queued.
    current: Option<Arc<Launch>>,
    /// See [`Engine::start_partition`].
    may_put_off: bool,
}

/// A node with its id, by which it is ordered without a look at the node.
struct ById(u64, Arc<Node>);

impl ById {
    fn new(node: Arc<Node>) -> ById {
        ById(node.id, node)
    }
}

impl Ord for ById {
    fn cmp(&self, other: &ById) -> Ordering {
        self.0.cmp(&other.0)
    }
}

impl PartialOrd for ById {
    fn partial_cmp(&self, other: &ById) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for ById {
    fn eq(&self, other: &ById) -> bool {
        self.0 == other.0
    }
}

impl Eq for ById {}

impl Evaluation {
    pub fn of_launch(current: Option<Arc<Launch>>) -> Evaluation {
        Evaluation { current, ..Evaluation::default() }
    }

    pub fn collect_cut(&mut self, engine: &mut Engine, nodes: &[Weak<Node>]) {
        self.collect(engine, alive(nodes));
    }

    /// Finds the pending ancestors of the wanted nodes among `roots`. It goes from the newest to the
    /// oldest, which is their order in memory too. Each is marked with the count of its readers.
    fn collect(&mut self, engine: &mut Engine, roots: impl Iterator<Item = Arc<Node>>) {
        self.waiting.clear();
        let epoch = engine.next_epoch();
        let (mut found, mut unvisited) = (Vec::with_capacity(128), BinaryHeap::with_capacity(32));
        for root in roots.filter(|root| root.is_wanted() && root.is_pending()) {
            if root.mark(epoch).is_none() {
                root.set_mark(epoch, 0);
                unvisited.push(ById::new(root));
            }
        }
        let mut groups = foldhash::HashSet::default();
        while let Some(ById(id, node)) = unvisited.pop() {
            Node::prefetch(Arc::as_ptr(&node).wrapping_sub(LOOKAHEAD));
            if let NodeState::Pending(work) = &mut *node.state.lock() {
                match &work.owner {
                    Some(owner) if owner.is_gone() => {
                        work.become_alias(smallvec![work.inputs[1].clone()]);
                    }
                    Some(owner @ Owner::Group(group)) if groups.insert(owner.address()) => {
                        let members = group.get().into_iter().flatten().filter_map(Weak::upgrade);
                        for member in
                            members.filter(|it| it.is_pending() && it.mark(epoch).is_none())
                        {
                            member.set_mark(epoch, 0);
                            unvisited.push(ById::new(member));
                        }
                    }
                    _ => {}
                }
                for input in work.inputs.iter().filter(|input| input.kind != NodeKind::Source) {
                    let readers = input.mark(epoch);
                    input.set_mark(epoch, readers.unwrap_or(0) + 1);
                    // What was evicted is computed only when its reader is next.
                    if readers.is_none() && input.is_pending() && !input.was_evicted() {
                        unvisited.push(ById::new(input.clone()));
                    }
                }
                if let Action::Tuple(tuple) = &work.action {
                    for result in tuple.results.iter().filter_map(Weak::upgrade) {
                        if result.mark(epoch).is_none() {
                            result.set_mark(epoch, 0);
                            unvisited.push(ById::new(result));
                        }
                    }
                }
            }
            found.push(ById(id, node));
        }
        found.reverse();
        found.sort();
        self.waiting = found.into_iter().map(|ById(_, node)| node).collect();
    }

    /// Whether pending work outside what was just collected shares an intermediate with it: a value
    /// without a handle.
    fn strands(&self, engine: &Engine) -> bool {
        self.waiting.iter().any(|node| {
            let readers = node.mark(engine.epoch).unwrap_or(0) as usize;
            Arc::strong_count(node) > readers + 1
                && !node.is_user_referenced()
                && node.bytes() >= MIN_STRANDED_BYTES
        })
    }

    /// Goes on until all is queued.
    pub fn step(&mut self, engine: &mut Engine, deadline: Instant) -> Result<Progress> {
        loop {
            if let Some(launch) = &self.current {
                match launch.advance(&mut engine.queues, deadline)? {
                    Progress::Done => self.current = None,
                    progress => return Ok(progress),
                }
            }
            match engine.start_partition(&mut self.waiting, self.may_put_off)? {
                Next::Nothing => return Ok(Progress::Done),
                Next::Advance(launch) => self.current = Some(launch),
                Next::Again if Instant::now() >= deadline => return Ok(Progress::Paused),
                Next::Again => {}
            }
        }
    }

    /// Goes on until the launches that make `nodes` are queued, or `finished` too.
    fn see_through(
        &mut self,
        engine: &mut Engine,
        nodes: &[&Value],
        finished: bool,
        deadline: Instant,
    ) -> Result<Progress> {
        match self.step(engine, deadline)? {
            Progress::Done => {}
            progress => return Ok(progress),
        }
        for (launch, _) in nodes.iter().filter_map(|value| value.0.view()?.producer) {
            match launch.advance(&mut engine.queues, deadline)? {
                Progress::Done => {}
                progress => return Ok(progress),
            }
            if finished && let Some(blocked) = launch.wait(&mut engine.queues)? {
                return Ok(blocked);
            }
        }
        Ok(Progress::Done)
    }
}

fn alive(nodes: &[Weak<Node>]) -> impl Iterator<Item = Arc<Node>> {
    nodes.iter().enumerate().filter_map(|(index, node)| {
        nodes.get(index + 2 * LOOKAHEAD).inspect(|later| Node::prefetch(later.as_ptr()));
        node.upgrade()
    })
}

pub(crate) fn start_unasked(nodes: &[Weak<Node>]) -> Result<()> {
    start_cut(nodes, false)
}

/// See [`Engine::start_partition`].
pub(super) fn start_cut(nodes: &[Weak<Node>], may_put_off: bool) -> Result<()> {
    let mut evaluation = Evaluation { may_put_off, ..Evaluation::default() };
    let mut nodes = Some(nodes);
    engine::drive(|engine, deadline| {
        if let Some(nodes) = nodes.take() {
            evaluation.collect_cut(engine, nodes);
        }
        evaluation.step(engine, deadline)
    })
}

/// If memory is refused, the updates in place that cannot have it are undone, and that is raised.
fn compute(values: &[&Value], finished: bool, may_widen: bool) -> Result<()> {
    let Some(undone) = compute_or_undo(values, finished, may_widen)? else { return Ok(()) };
    undone.raise(Node::next_id())?;
    try_to_compute(values, finished, false)
}

/// Gives nothing if the values are computed. Otherwise it is worth trying again.
fn compute_or_undo(values: &[&Value], finished: bool, may_widen: bool) -> Result<Option<Verdict>> {
    match try_to_compute(values, finished, may_widen) {
        Err(refusal @ Error::OutOfMemory(_)) => {
            let roots: Vec<_> = values.iter().map(|value| Arc::downgrade(&value.0)).collect();
            undo::run_or_undo(&roots)?.map(Some).ok_or(refusal)
        }
        outcome => outcome.map(|()| None),
    }
}

/// Computes the value and waits for it. What is undone meanwhile is left for a read to raise.
pub(crate) fn finish_quietly(value: &Value) -> Result<()> {
    compute_or_undo(&[value], true, true)?.map_or(Ok(()), |_| try_to_compute(&[value], true, false))
}

fn try_to_compute(values: &[&Value], finished: bool, may_widen: bool) -> Result<()> {
    if values.iter().any(|value| value.is_abstract()) {
        return Err(invalid!(
            "[eval] An array that depends on an argument of compile or vmap, or of a loop's body, \
             has no value to read. Return it, and read it after the call. If a compiled function \
             stored it in a list, a dict or an optimizer's state, name that: \
             compile(f, inputs=state, outputs=state)."
        ));
    }
    let is_finished = |value: &&Value| {
        value.0.view().is_some_and(|view| !matches!(view.outcome(), Outcome::Unknown { .. }))
    };
    if values.iter().all(is_finished) {
        return Ok(());
    }
    let _reading = finished.then(|| profile::begin(|| Activity::Read(Site::current())));
    let has_work = values.iter().any(|value| value.0.is_pending());
    let roots = || values.iter().map(|value| value.0.clone());
    let mut evaluation = Evaluation::default();
    let (mut is_collected, mut has_others) = (false, false);
    let mut attempt = |may_widen: bool, has_others: &mut bool| {
        is_collected = false;
        engine::drive(|engine, deadline| {
            if !std::mem::replace(&mut is_collected, true) {
                evaluation.collect(engine, roots());
                // A loss that is read after the update would otherwise store every activation.
                if may_widen && evaluation.strands(engine) {
                    evaluation.collect(engine, roots().chain(alive(&window::take_all())));
                    *has_others = true;
                }
            }
            evaluation.see_through(engine, values, finished, deadline)
        })
    };
    let outcome = match attempt(may_widen, &mut has_others) {
        // The window holds memory that running it would free, or was itself too much.
        Err(Error::OutOfMemory(_)) => match if has_others { Ok(()) } else { free_pending_memory() }
        {
            Ok(()) => attempt(false, &mut has_others),
            failure => failure,
        },
        outcome => outcome,
    };
    drop(evaluation);
    // Only a read that found pending nodes counts. Whether it had to wait for a launch depends on
    // timing, and cuts must not.
    if has_work {
        window::note_read(finished);
    }
    outcome
}

/// Computes the values and waits for them. It fails if any of them has, and once for the undone
/// updates that they follow from.
pub fn eval(values: &[&Value]) -> Result<()> {
    compute(values, true, true)?;
    let mut all = Verdict::default();
    for value in values {
        let verdict = value.0.view().and_then(|view| view.verdict()).unwrap_or_default();
        value.0.set_may_fail(verdict.failure.is_some());
        all.inherit(&verdict);
    }
    all.raise(Node::next_id())
}

/// Queues the work that the values need.
pub fn async_eval(values: &[&Value]) -> Result<()> {
    compute(values, false, true)
}

/// Queues the work that the value needs and no other, which can then overlap with its transfer.
pub(crate) fn start_alone(value: &Value) -> Result<()> {
    compute(&[value], false, false)
}

/// Waits for all that is queued.
pub fn synchronize() -> Result<()> {
    let _waiting = profile::begin(|| Activity::Read(Site::current()));
    let mut fence = None;
    engine::drive(|engine, _| {
        engine.queues.retire(Device::Gpu)?;
        let queue = engine.queues.of(Device::Gpu);
        let fence = *fence.get_or_insert(queue.last_fence());
        Ok(if queue.has_passed(fence) {
            Progress::Done
        } else {
            Progress::Blocked(Device::Gpu, fence)
        })
    })
}
