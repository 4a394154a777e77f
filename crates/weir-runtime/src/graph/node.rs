//! A node of the execution graph: work that is pending, or a view of its result.

use super::{Body, Owner, census};
use crate::device::Device;
use crate::launch::StorageView;
use crate::memory::UserRef;
use crate::profile::sites::Site;
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use weir_ir::shape::element_count;
use weir_ir::{DType, Prim, Result, Shape};

/// Reads an array's elements from a file. It must not call weir.
pub trait Loader: Send + Sync {
    /// Fills `out` in row-major order. It is aligned to its elements.
    fn load(&self, out: &mut [u8]) -> Result<()>;
}

/// A long step's nodes do not fit in cache, so a walk prefetches the one that is this far ahead.
pub(crate) const LOOKAHEAD: usize = 8;

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

pub(crate) struct Node {
    /// Higher than the ids of its inputs.
    pub id: u64,
    pub shape: Shape,
    pub dtype: DType,
    pub kind: NodeKind,
    /// The line that recorded it, if lines were being noted.
    pub site: Option<Site>,
    /// How many [`crate::Value`]s stand for it. Other references are pending nodes'.
    pub handles: AtomicU32,
    /// How many of its handles are a tape's.
    pub saved: AtomicU32,
    pub exports: AtomicU32,
    /// The epoch of the last walk that reached it, and a number that this walk gave it.
    mark: (AtomicU64, AtomicU32),
    /// Whether its state is `Ready`, for those who need not lock that.
    is_ready: AtomicBool,
    /// See [`Node::may_fail`].
    may_fail: AtomicBool,
    /// Whether a tape has ever held it.
    was_saved: AtomicBool,
    was_evicted: AtomicBool,
    pub state: Mutex<NodeState>,
    /// See [`crate::Value::viewed_bytes`].
    pub viewed_bytes: OnceLock<crate::Value>,
}

/// How a node began.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NodeKind {
    /// A constant, a counter or a file's contents. Each run that needs it takes it in.
    Source,
    /// A few cheap ops on sources, with a bound on their count. It holds no memory, so it can wait.
    Lazy(u8),
    Ordinary,
    /// An argument of `compile` or `vmap`, or something made from one. It never has a value.
    Abstract,
}

pub(crate) enum NodeState {
    Pending(Work),
    /// With the work that made it, if it may be evicted.
    Ready(StorageView, Option<UserRef>, Option<Box<Work>>),
    Abstract,
}

pub(crate) struct Work {
    pub action: Action,
    pub inputs: SmallVec<[Arc<Node>; 2]>,
    pub device: Device,
    /// For a [`Prim::Update`].
    pub owner: Option<Owner>,
}

pub(crate) enum Action {
    Prim(Prim, SmallVec<[u64; 2]>),
    /// A body whose last op is this node's value.
    Composite(Arc<Body>),
    Tuple(Box<Tuple>),
    Load(Arc<dyn Loader>),
}

/// Work with several results. Its own node never has a value: each result is a [`Prim::Result`] node
/// that reads it. One launch computes all the results that are alive.
pub(crate) struct Tuple {
    pub op: TupleOp,
    pub results: Vec<Weak<Node>>,
}

pub(crate) enum TupleOp {
    Prim(Prim, SmallVec<[u64; 2]>),
    Call(Arc<Body>),
}

impl Action {
    /// Whether it is a tuple that has run, or whose results are all gone.
    #[inline]
    pub fn is_spent_tuple(&self) -> bool {
        let Action::Tuple(tuple) = self else { return false };
        !tuple.results.iter().filter_map(Weak::upgrade).any(|result| result.is_pending())
    }
}

impl NodeState {
    #[inline(always)]
    fn may_fail(&self) -> bool {
        match self {
            NodeState::Pending(Work { action: Action::Prim(prim, _), inputs, .. }) => match prim {
                Prim::Update { .. } => inputs[0].may_fail(),
                _ => prim.reports_faults(inputs.len()) || inputs.iter().any(|it| it.may_fail()),
            },
            NodeState::Pending(Work { action: Action::Tuple(tuple), inputs, .. }) => {
                let reports_faults = match &tuple.op {
                    TupleOp::Prim(prim, _) => prim.reports_faults(inputs.len()),
                    TupleOp::Call(body) => body.most_fault_slots > 0,
                };
                reports_faults || inputs.iter().any(|it| it.may_fail())
            }
            NodeState::Pending(Work { action: Action::Composite(body), inputs, .. }) => {
                body.most_fault_slots > 0 || inputs.iter().any(|it| it.may_fail())
            }
            NodeState::Pending(_) => true,
            NodeState::Ready(view, ..) => view.producer.is_some(),
            NodeState::Abstract => false,
        }
    }
}

impl Node {
    /// A node with one handle, which the caller makes.
    #[inline(always)]
    pub fn new(shape: Shape, dtype: DType, kind: NodeKind, state: NodeState) -> Node {
        Node {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            shape,
            dtype,
            kind,
            site: Site::current(),
            handles: AtomicU32::new(1),
            saved: AtomicU32::new(0),
            exports: AtomicU32::new(0),
            mark: Default::default(),
            is_ready: AtomicBool::new(matches!(state, NodeState::Ready(..))),
            was_saved: AtomicBool::new(false),
            was_evicted: AtomicBool::new(false),
            may_fail: AtomicBool::new(state.may_fail()),
            state: Mutex::new(state),
            viewed_bytes: OnceLock::new(),
        }
    }

    /// With the counts of its `Arc`, which lie before it. Any address will do.
    #[inline(always)]
    pub fn prefetch(node: *const Node) {
        let counts = size_of::<[usize; 2]>();
        weir_cpu::prefetch_bytes(
            node.cast::<u8>().wrapping_sub(counts),
            counts + size_of::<Node>(),
        );
    }

    pub fn next_id() -> u64 {
        NEXT_ID.load(Ordering::Relaxed)
    }

    /// Whether it depends on an op that can fail, and has not been read since. This follows from the
    /// program and never from the clock, so a plan may depend on it.
    #[inline]
    pub fn may_fail(&self) -> bool {
        self.may_fail.load(Ordering::Relaxed)
    }

    pub fn set_may_fail(&self, may_fail: bool) {
        self.may_fail.store(may_fail, Ordering::Relaxed);
    }

    pub fn bytes(&self) -> usize {
        element_count(&self.shape) * self.dtype.size()
    }

    pub fn is_user_referenced(&self) -> bool {
        self.handles.load(Ordering::Acquire) > 0
    }

    /// Whether the program can read it. What only a tape holds may be computed when it is needed.
    pub fn is_wanted(&self) -> bool {
        self.handles.load(Ordering::Acquire) > self.saved.load(Ordering::Acquire)
    }

    pub fn is_exported(&self) -> bool {
        self.exports.load(Ordering::Acquire) > 0
    }

    pub fn is_pending(&self) -> bool {
        self.kind != NodeKind::Abstract && !self.is_ready.load(Ordering::Acquire)
    }

    pub fn is_unloaded_file(&self) -> bool {
        self.kind == NodeKind::Source
            && matches!(
                *self.state.lock(),
                NodeState::Pending(Work { action: Action::Load(_), .. })
            )
    }

    /// Says that one handle has become a tape's, or is about to stop being one.
    #[inline]
    pub fn set_saved(&self, is_saved: bool) {
        self.saved.fetch_add(if is_saved { 1 } else { u32::MAX }, Ordering::AcqRel);
        self.was_saved.store(true, Ordering::Relaxed);
    }

    pub fn was_saved(&self) -> bool {
        self.was_saved.load(Ordering::Relaxed)
    }

    pub fn was_evicted(&self) -> bool {
        self.was_evicted.load(Ordering::Relaxed)
    }

    pub fn may_be_evicted(&self) -> bool {
        self.was_saved() && !self.was_evicted()
    }

    /// Counts a handle as gone. With the last, its storage is no longer user-referenced.
    #[inline]
    pub fn drop_handle(&self) {
        // This writes `handles` and then reads `is_ready`, and `settle` does the reverse. So if they
        // race, one sees the other, and no `UserRef` outlives the last handle.
        if self.handles.fetch_sub(1, Ordering::SeqCst) == 1 && self.is_ready.load(Ordering::SeqCst)
        {
            self.drop_user_ref();
        }
    }

    fn drop_user_ref(&self) {
        if let NodeState::Ready(_, user_ref, _) = &mut *self.state.lock() {
            *user_ref = None;
        }
    }

    pub fn view(&self) -> Option<StorageView> {
        if let NodeState::Ready(view, ..) = &*self.state.lock() { Some(view.clone()) } else { None }
    }

    /// Ends its pending state, and lets go of its inputs unless it `is_evictable`.
    pub fn settle(self: &Arc<Node>, view: StorageView, is_evictable: bool) {
        let mut state = self.state.lock();
        self.is_ready.store(true, Ordering::SeqCst);
        let user_ref =
            (self.handles.load(Ordering::SeqCst) > 0).then(|| UserRef::new(&view.storage));
        let mut old = std::mem::replace(&mut *state, NodeState::Ready(view, user_ref, None));
        if is_evictable
            && let NodeState::Ready(.., recipe) = &mut *state
            && let NodeState::Pending(work) = std::mem::replace(&mut old, NodeState::Abstract)
        {
            *recipe = Some(Box::new(work));
        }
        drop(state);
        drop(old);
        census::register(self);
    }

    /// Keeps it from being evicted.
    pub fn drop_recipe(&self) {
        let recipe = match &mut *self.state.lock() {
            NodeState::Ready(.., recipe) => recipe.take(),
            _ => None,
        };
        drop(recipe);
    }

    /// Makes it pending again, if it has kept its recipe and the program cannot read it.
    pub fn evict(&self) {
        // A thread that gets a handle after this check waits for the lock, and finds it pending.
        let mut state = self.state.lock();
        let NodeState::Ready(.., recipe) = &mut *state else { return };
        if let Some(recipe) = recipe.take_if(|_| !self.is_wanted()) {
            self.is_ready.store(false, Ordering::SeqCst);
            self.was_evicted.store(true, Ordering::Relaxed);
            *state = NodeState::Pending(*recipe);
        }
    }

    /// If not, no launch has yet decided that its inputs are private. A walk locks a node's state
    /// after marking it, so under that lock this is exact.
    pub fn was_walked(&self) -> bool {
        self.mark.0.load(Ordering::Relaxed) != 0
    }

    // Only the holder of the engine's lock uses marks.
    pub fn mark(&self, epoch: u64) -> Option<u32> {
        (self.mark.0.load(Ordering::Relaxed) == epoch).then(|| self.mark.1.load(Ordering::Relaxed))
    }

    pub fn set_mark(&self, epoch: u64, number: u32) {
        self.mark.0.store(epoch, Ordering::Relaxed);
        self.mark.1.store(number, Ordering::Relaxed);
    }
}

impl Drop for Work {
    /// Drops a long chain in a loop, where recursion would overflow the stack.
    fn drop(&mut self) {
        while let Some(input) = self.inputs.pop() {
            if input.kind != NodeKind::Source
                && let Some(mut node) = Arc::into_inner(input)
            {
                match node.state.get_mut() {
                    NodeState::Pending(work) => self.inputs.append(&mut work.inputs),
                    NodeState::Ready(.., Some(recipe)) => self.inputs.append(&mut recipe.inputs),
                    _ => {}
                }
            }
        }
    }
}
