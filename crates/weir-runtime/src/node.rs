//! A node of the execution graph: work that is pending, or the place of its result.

use crate::launch::{Launch, Outcome};
use crate::sites::Site;
use crate::storage::{Name, Storage};
use crate::{Device, holders};
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use weir_ir::shape::{contiguous_strides, element_count};
use weir_ir::{DType, Prim, Result, Shape, Strides};
use weir_plan::NodeId;

/// Work that plain Rust does on the host, such as reading a file. It must not call weir.
pub trait HostOp: Send + Sync {
    /// Fills `out`. All the memory is in row-major order, and aligned to its elements.
    fn run(&self, inputs: &[&[u8]], out: &mut [u8]) -> Result<()>;
}

pub(crate) struct Node {
    /// Higher than the ids of its inputs.
    pub id: u64,
    pub shape: Shape,
    pub dtype: DType,
    pub kind: Kind,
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
    pub state: Mutex<State>,
}

/// How a node began.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A constant, a counter or a file's contents. Each run that needs it takes it in.
    Source,
    /// A few cheap ops on sources, with a bound on their count. It holds no memory, so it can wait.
    Lazy(u8),
    Ordinary,
    /// An argument of `compile` or `vmap`, or something made from one. It never has a value.
    Abstract,
}

pub(crate) enum State {
    Pending(Work),
    Ready(Place, Option<Name>),
    Abstract,
}

pub(crate) struct Work {
    pub action: Action,
    pub inputs: SmallVec<[Arc<Node>; 2]>,
    pub device: Device,
}

pub(crate) enum Action {
    Prim(Prim, SmallVec<[u64; 2]>),
    Host(Arc<dyn HostOp>),
}

/// Where a node's elements are, or will be when its maker has run.
#[derive(Clone)]
pub(crate) struct Place {
    pub storage: Arc<Storage>,
    /// In bytes.
    pub offset: usize,
    pub strides: Strides,
    pub maker: Option<(Arc<Launch>, NodeId)>,
}

impl Place {
    pub fn whole(storage: Arc<Storage>, shape: &[usize]) -> Place {
        Place { storage, offset: 0, strides: contiguous_strides(shape), maker: None }
    }

    pub fn outcome(&self) -> Outcome {
        self.maker.as_ref().map_or(Outcome::Fine, |(launch, node)| launch.outcome(*node))
    }
}

impl Node {
    /// A node with one handle, which the caller makes.
    #[inline(always)]
    pub fn new(shape: Shape, dtype: DType, kind: Kind, state: State) -> Node {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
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
            is_ready: AtomicBool::new(matches!(state, State::Ready(..))),
            state: Mutex::new(state),
        }
    }

    pub fn bytes(&self) -> usize {
        element_count(&self.shape) * self.dtype.size()
    }

    pub fn is_named(&self) -> bool {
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
        self.kind != Kind::Abstract && !self.is_ready.load(Ordering::Acquire)
    }

    /// Counts a handle as gone. The last takes the storage's name with it.
    #[inline]
    pub fn drop_handle(&self) {
        // This and `settle` each write and then read, so one of them sees the other.
        if self.handles.fetch_sub(1, Ordering::SeqCst) == 1 && self.is_ready.load(Ordering::SeqCst)
        {
            self.drop_name();
        }
    }

    fn drop_name(&self) {
        if let State::Ready(_, name) = &mut *self.state.lock() {
            *name = None;
        }
    }

    pub fn place(&self) -> Option<Place> {
        if let State::Ready(place, _) = &*self.state.lock() { Some(place.clone()) } else { None }
    }

    /// Ends its pending state, and so lets go of its inputs.
    pub fn settle(self: &Arc<Node>, place: Place) {
        let mut state = self.state.lock();
        self.is_ready.store(true, Ordering::SeqCst);
        let name = (self.handles.load(Ordering::SeqCst) > 0).then(|| Name::new(&place.storage));
        let work = std::mem::replace(&mut *state, State::Ready(place, name));
        drop(state);
        drop(work);
        holders::register(self);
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
            if input.kind != Kind::Source
                && let Some(mut node) = Arc::into_inner(input)
                && let State::Pending(work) = node.state.get_mut()
            {
                self.inputs.append(&mut work.inputs);
            }
        }
    }
}
