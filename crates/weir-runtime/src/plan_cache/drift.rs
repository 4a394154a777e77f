//! Notices a loop whose shapes change from step to step, and that waits for its plans.
//!
//! An optimizer's update is most of a training step's nodes, and has the parameters' shapes whatever
//! the batch's. So while shapes drift the window is cut before it, and it keeps its plan. The
//! rest of the step is planned in the background; see `engine/ahead.rs`.

use crate::device::Device;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use weir_ir::shape::element_count;
use weir_plan::Graph;

/// A graph with fewer nodes is planned too soon to matter.
const MIN_NODES: usize = 1024;
/// The graphs that are remembered, and how many of them must differ from a new one in shapes alone.
const RECENT: usize = 8;
const ALIKE: usize = 2;
/// After this many launches with no such graph, the shapes have settled.
const SETTLING_LAUNCHES: usize = 2048;

static DRIFTS: AtomicBool = AtomicBool::new(false);

/// For the window, which asks without the engine's lock.
pub(crate) fn shapes_drift() -> bool {
    DRIFTS.load(Relaxed)
}

/// The [`weir_ir::backend::Backend::work`] that takes several times as long as planning a node.
fn hiding_work(device: Device) -> u64 {
    if device == Device::Cpu { 100_000 } else { 20_000_000 }
}

#[derive(Default)]
pub(super) struct Drift {
    /// The nodes and the elements of the last graphs that were planned.
    recent: [(usize, usize); RECENT],
    launches_left: usize,
}

impl Drift {
    pub fn note_miss(&mut self, graph: &Graph, device: Device, work: u64) {
        let nodes = graph.nodes.len();
        if nodes < MIN_NODES || work / nodes as u64 > hiding_work(device) {
            return;
        }
        let sizes = graph.nodes.iter().map(|node| element_count(&node.shape));
        let new = (nodes, sizes.fold(0, usize::wrapping_add));
        if self.recent.contains(&new) {
            return;
        }
        if self.recent.iter().filter(|old| old.0 == nodes).count() >= ALIKE {
            self.launches_left = SETTLING_LAUNCHES;
            DRIFTS.store(true, Relaxed);
        }
        self.recent.rotate_right(1);
        self.recent[0] = new;
    }

    pub fn concerns(&self, nodes: usize) -> bool {
        self.launches_left > 0 && nodes >= MIN_NODES
    }

    pub fn forget(&mut self) {
        *self = Drift::default();
        DRIFTS.store(false, Relaxed);
    }

    pub fn note_launch(&mut self) {
        if self.launches_left == 1 {
            DRIFTS.store(false, Relaxed);
        }
        self.launches_left = self.launches_left.saturating_sub(1);
    }
}
