//! Finds the arrays that hold a device's memory.

use super::{Node, NodeState};
use crate::device::Device;
use crate::memory::{MemoryStats, byte_counts, readable, readable_at_least};
use crate::profile::{self, Census, Hold, Holder, grouped};
use foldhash::HashMap;
use parking_lot::Mutex;
use std::sync::{Arc, Weak};
use weir_ir::Error;
use weir_ir::shape::display;

/// How many holders a refusal names.
const NAMED_IN_ERRORS: usize = 3;

/// The nodes that are computed, and some that are gone.
struct Settled {
    nodes: Vec<Weak<Node>>,
    after_sweep: usize,
}

static SETTLED: Mutex<Settled> = Mutex::new(Settled { nodes: Vec::new(), after_sweep: 0 });

pub(crate) fn register(node: &Arc<Node>) {
    let settled = &mut *SETTLED.lock();
    if settled.nodes.len() > 2 * settled.after_sweep + 256 {
        settled.nodes.retain(|node| node.strong_count() > 0);
        settled.after_sweep = settled.nodes.len();
        settled.nodes.shrink_to(4 * settled.after_sweep + 512);
    }
    settled.nodes.push(Arc::downgrade(node));
}

pub(crate) fn holder_of(node: &Node, hold: Hold, bytes: usize) -> Holder {
    let (site, shape, dtype) = (node.site, node.shape.clone(), node.dtype);
    Holder { hold, site, shape, dtype, count: 1, bytes }
}

/// One holder for each allocation of these devices that an array is a view of.
///
/// The caller holds no allocator's lock, since this may drop the last reference to a node.
fn allocations(devices: &[Device]) -> impl Iterator<Item = Holder> + use<> {
    let nodes: Vec<_> = SETTLED.lock().nodes.iter().filter_map(Weak::upgrade).collect();
    let mut by_storage: HashMap<_, Holder> = HashMap::default();
    for node in &nodes {
        let NodeState::Ready(view, ..) = &*node.state.lock() else { continue };
        let copies = devices.iter().filter(|&&device| view.storage.is_on(device)).count();
        let hold = match (node.is_wanted(), node.is_user_referenced()) {
            (true, _) => Hold::Live,
            (false, true) => Hold::Tape,
            (false, false) => Hold::Pending,
        };
        let holder = || holder_of(node, hold, view.storage.bytes * copies);
        // Of several views, the oldest speaks for the allocation.
        let known = by_storage.entry(Arc::as_ptr(&view.storage)).or_insert_with(holder);
        if hold < known.hold {
            *known = holder();
        }
    }
    by_storage.into_values().filter(|holder| holder.bytes > 0)
}

pub(crate) fn take() -> Census {
    let arrays = allocations(&Device::ALL).collect();
    Census { arrays, nodes_visited: SETTLED.lock().nodes.len() }
}

/// Lets a running profile sample memory, if that is due.
#[inline]
pub(crate) fn sample() {
    profile::sample_memory(take, &Vec::new);
}

/// What holds the device's memory now, the largest first. It starts no work.
pub fn memory_holders(device: Device) -> Vec<Holder> {
    grouped(allocations(&[device]))
}

/// Adds to a refusal what holds the memory. The refused work needs `bytes`, and `makes` these arrays.
pub(crate) fn explain_refusal(
    error: Error,
    device: Device,
    bytes: usize,
    makes: impl Iterator<Item = Holder>,
) -> Error {
    let Error::OutOfMemory(mut message) = error else { return error };
    let MemoryStats { live, pending, .. } = byte_counts(device);
    let total = (live + pending).saturating_add(bytes);
    let largest = |groups: Vec<Holder>, describe: fn(&Holder) -> String| {
        let matters = |group: &&Holder| group.bytes >= total / 100;
        let named = groups.iter().filter(matters).take(NAMED_IN_ERRORS).map(describe);
        Some(named.collect::<Vec<_>>().join("; ")).filter(|list| !list.is_empty())
    };
    message += &format!(" Arrays hold {}, and pending work {}.", readable(live), readable(pending));
    let held = |holder: &Holder| format!("{} ({})", describe(holder), holder.hold.name());
    if let Some(holders) = largest(memory_holders(device), held) {
        message += &format!(" The largest holders: {holders}.");
    }
    if let Some(arrays) = largest(grouped(makes), describe) {
        message += &format!(" The work computes, lazy arrays included: {arrays}.");
    }
    let enough = readable_at_least(total.saturating_add(bytes / 64));
    Error::OutOfMemory(format!("{message} This work would fit in {enough} in all."))
}

fn describe(holder: &Holder) -> String {
    let (Holder { count, dtype, .. }, bytes) = (holder, readable(holder.bytes));
    let arrays = if *count == 1 { "array" } else { "arrays" };
    match holder.site {
        Some(site) => format!("{bytes} in {count} {arrays} from {}", site.line()),
        None => format!("{bytes} in {count} {dtype} {arrays} of shape {}", display(&holder.shape)),
    }
}
