//! The pending nodes, and the rules for when they run without being asked.
//!
//! Cuts follow from what was recorded and never from the clock, so a steady loop meets the same
//! windows again and again.

use crate::config::bounds::{PENDING_BYTES, PENDING_NODES};
use crate::device::Device;
use crate::graph::{Node, NodeKind, NodeState};
use crate::memory::pending_bytes;
use crate::plan_cache::shapes_drift;
use foldhash::HashSet;
use parking_lot::Mutex;
use std::cell::Cell;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use weir_ir::Prim;

/// Inside a transform both bounds are this much wider: a cut there stores all that the tape holds.
const TRANSFORM_FACTOR: usize = 8;

/// A read leaves a GPU idle until the next cut. So after a read the window is cut early, up to this
/// many times, and the GPU works while the host records. These cuts follow a matmul whose result is
/// stored anyway, so they cost no fusion.
const EARLY_CUTS: usize = 16;
const EARLY_CUT_NODES: usize = 128;

/// An emptied window keeps room for this many nodes.
const KEPT_CAPACITY: usize = 1 << 15;

struct Window {
    /// Each with the number of ops that it counts as. A call's results share those of its body.
    nodes: Vec<(Weak<Node>, usize)>,
    /// How many of `nodes` were there at the last read, and how many ops they count as.
    older: usize,
    older_ops: usize,
    ops_since_read: usize,
    /// Inside a transform the window stays long, and a sweep of it at each read would be quadratic.
    reads_before_sweep: usize,
    /// Lazy nodes, which run unasked only if they come to hold memory.
    lazy: Vec<Weak<Node>>,
    lazy_after_sweep: usize,
    /// Updates in place, which stay here while they are pending, refused ones too.
    updates: Vec<Weak<Node>>,
    updates_after_sweep: usize,
    /// The signatures of the last eight nodes, a byte each.
    history: u64,
    /// The history at the last cut. A half-full window is cut where that comes again, so a loop is
    /// cut at the same op of its body each time, and its windows share one plan.
    anchor: u64,
    early_cuts: usize,
    /// Whether the last cut came just before an update of many arrays.
    starts_with_update: bool,
}

static WINDOW: Mutex<Window> = Mutex::new(Window {
    nodes: Vec::new(),
    older: 0,
    older_ops: 0,
    ops_since_read: 0,
    reads_before_sweep: 0,
    lazy: Vec::new(),
    lazy_after_sweep: 0,
    updates: Vec::new(),
    updates_after_sweep: 0,
    history: 0,
    anchor: 0,
    early_cuts: 0,
    starts_with_update: false,
});
static CUT_IS_DUE: AtomicBool = AtomicBool::new(false);
/// The pending bytes that the last flush could not free. Only bytes above this make a cut due.
static FLOOR: AtomicUsize = AtomicUsize::new(0);

/// How far a thread holds cuts back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mode {
    Plain,
    Transform,
    /// The thread records a trace again.
    Replay,
}

thread_local! {
    static MODE: Cell<Mode> = const { Cell::new(Mode::Plain) };
}

pub(crate) fn mode() -> Mode {
    MODE.get()
}

pub(crate) fn set_mode(mode: Mode) {
    MODE.set(mode);
}

/// Where a transform begins, a loop's last step has ended and its old state is dropped. That is the
/// best place for a cut, so a smaller window is due there. So is an update that was cut from its own
/// step: joined to the next, it would make that step's long plan differ from the one after a read.
pub(crate) fn note_step_boundary() {
    if MODE.get() == Mode::Plain {
        let window = &mut *WINDOW.lock();
        let is_update = std::mem::take(&mut window.starts_with_update);
        if window.ops_since_read >= if is_update { 1 } else { PENDING_NODES.get() / 4 } {
            CUT_IS_DUE.store(true, Relaxed);
        }
    }
}

pub(crate) fn note_cut_before_update() {
    WINDOW.lock().starts_with_update = true;
}

/// A thread is about to hold all cuts back. Its loop may record nothing else.
pub(crate) fn note_uncut_stretch() {
    let bound = PENDING_NODES.get() / if shapes_drift() { 16 } else { 1 };
    if MODE.get() == Mode::Plain && WINDOW.lock().ops_since_read >= bound {
        CUT_IS_DUE.store(true, Relaxed);
    }
}

pub(crate) fn nodes() -> Vec<Weak<Node>> {
    WINDOW.lock().nodes.iter().map(|(node, _)| node.clone()).collect()
}

/// All pending updates, oldest first, and some that have run.
pub(crate) fn updates() -> Vec<Weak<Node>> {
    WINDOW.lock().updates.clone()
}

impl Window {
    /// Counts ops that have joined, and decides whether a cut is due.
    #[inline]
    fn advance(&mut self, signature: u8, ops: usize, is_gpu_matmul: bool) {
        self.ops_since_read += ops;
        self.history = self.history << 8 | u64::from(signature);
        let (count, bound) = (self.ops_since_read, PENDING_NODES.get());
        let is_due = match MODE.get() {
            Mode::Plain if is_gpu_matmul && self.early_cuts > 0 && count >= EARLY_CUT_NODES => {
                self.early_cuts -= 1;
                true
            }
            Mode::Plain => count >= bound || count >= bound / 2 && self.history == self.anchor,
            Mode::Transform => count >= bound.saturating_mul(TRANSFORM_FACTOR),
            Mode::Replay => false,
        };
        if is_due {
            CUT_IS_DUE.store(true, Relaxed);
        }
    }
}

/// Whether a product is large and wider than its left operand. Such a one is likely to take an
/// activation as its epilogue, or to be tiled, and then is never stored.
pub(crate) fn widens_many_rows(operand: &[usize], product: &[usize]) -> bool {
    product.last() > operand.last() && weir_ir::shape::element_count(product) >= 1 << 22
}

pub(crate) fn signature(prim: &Prim, rank: usize) -> u8 {
    foldhash::quality::FixedState::default().hash_one((prim, rank)) as u8
}

fn is_pending(node: &Weak<Node>) -> bool {
    node.upgrade().is_some_and(|node| node.is_pending())
}

pub(crate) fn add(node: &Arc<Node>, signature: u8, is_gpu_matmul: bool, is_update: bool) {
    if node.kind == NodeKind::Source {
        return;
    }
    let window = &mut *WINDOW.lock();
    if let NodeKind::Lazy(_) = node.kind {
        window.lazy.push(Arc::downgrade(node));
        if window.lazy.len() > 2 * window.lazy_after_sweep + 256 {
            window.lazy.retain(is_pending);
            window.lazy_after_sweep = window.lazy.len();
        }
        return;
    }
    if is_update {
        if window.updates.len() > 2 * window.updates_after_sweep + 256 {
            window.updates.retain(is_pending);
            window.updates_after_sweep = window.updates.len();
        }
        window.updates.push(Arc::downgrade(node));
    }
    window.nodes.push((Arc::downgrade(node), 1));
    window.advance(signature, 1, is_gpu_matmul);
}

/// Adds the results of a tuple that counts as `ops` ops.
pub(crate) fn add_results<'a>(
    results: impl ExactSizeIterator<Item = &'a Arc<Node>>,
    signature: u8,
    ops: usize,
) {
    let (window, count) = (&mut *WINDOW.lock(), results.len());
    let share = |index| ops / count + usize::from(index < ops % count);
    window
        .nodes
        .extend(results.enumerate().map(|(index, node)| (Arc::downgrade(node), share(index))));
    window.advance(signature, ops, false);
}

fn all_pending_bytes() -> usize {
    Device::ALL.into_iter().map(pending_bytes).sum()
}

#[inline]
pub(crate) fn is_due() -> bool {
    let (held, floor) = (all_pending_bytes(), FLOOR.load(Relaxed));
    if held < floor {
        FLOOR.store(held, Relaxed);
    }
    let budget = match MODE.get() {
        Mode::Plain => PENDING_BYTES.get(),
        Mode::Transform => PENDING_BYTES.get().saturating_mul(TRANSFORM_FACTOR),
        Mode::Replay => return false,
    };
    held.saturating_sub(floor) > budget || CUT_IS_DUE.load(Relaxed)
}

/// Pending bytes that a flush has left do not count towards the next.
pub(crate) fn note_flush() {
    FLOOR.store(all_pending_bytes(), Relaxed);
}

/// Empties the window. A node that then fails to run stays pending, until something needs it.
pub(crate) fn take_all() -> Vec<Weak<Node>> {
    let window = &mut *WINDOW.lock();
    CUT_IS_DUE.store(false, Relaxed);
    (window.older, window.older_ops, window.ops_since_read) = (0, 0, 0);
    (window.anchor, window.reads_before_sweep) = (window.history, 0);
    window.starts_with_update = false;
    let mut nodes: Vec<_> = window.nodes.drain(..).map(|(node, _)| node).collect();
    window.nodes.shrink_to(KEPT_CAPACITY);
    if all_pending_bytes() > FLOOR.load(Relaxed).saturating_add(PENDING_BYTES.get() / 2) {
        nodes.extend(
            window
                .lazy
                .extract_if(.., |node| node.upgrade().is_some_and(|node| holds_memory(&node))),
        );
    }
    nodes
}

/// Whether a lazy node is all that keeps some computed input alive.
fn holds_memory(node: &Node) -> bool {
    let (mut waiting, mut seen) = (vec![], HashSet::default());
    let push_inputs = |node: &Node, waiting: &mut Vec<Arc<Node>>| match &*node.state.lock() {
        NodeState::Pending(work) => {
            waiting.extend(work.inputs.iter().filter(|input| !input.is_user_referenced()).cloned());
            true
        }
        _ => false,
    };
    push_inputs(node, &mut waiting);
    while let Some(input) = waiting.pop() {
        if seen.insert(input.id) && !push_inputs(&input, &mut waiting) {
            return true;
        }
    }
    false
}

/// Restarts the count towards the next cut, as a read has just run the work that it needed. Nodes
/// that reads leave pending are counted apart, and make a cut due at a quarter of the bound.
pub(crate) fn note_read(has_waited: bool) {
    let window = &mut *WINDOW.lock();
    window.starts_with_update = false;
    window.early_cuts = if has_waited { EARLY_CUTS } else { 0 };
    let bound = PENDING_NODES.get();
    window.reads_before_sweep = window.reads_before_sweep.saturating_sub(1);
    if window.older_ops >= bound / 2
        && (MODE.get() == Mode::Plain || window.reads_before_sweep == 0)
    {
        window.reads_before_sweep = window.older / 8;
        (window.older, window.older_ops) = (0, 0);
    }
    let unchecked = window.older;
    window.nodes.extract_if(unchecked.., |(node, _)| !is_pending(node)).for_each(drop);
    window.older_ops += window.nodes[unchecked..].iter().map(|(_, ops)| ops).sum::<usize>();
    (window.older, window.ops_since_read) = (window.nodes.len(), 0);
    CUT_IS_DUE.store(unchecked == 0 && window.older_ops >= bound / 4, Relaxed);
}

pub(crate) fn pending_nodes() -> usize {
    WINDOW.lock().nodes.iter().filter(|(node, _)| is_pending(node)).map(|(_, ops)| ops).sum()
}
