//! Static memory planning: places temporaries in the launch's one scratch block.

use super::{FreeRanges, Slot, running_sums};
use crate::graph::NodeId;
use crate::plan::Location;
use std::ops::Range;

const ALIGNMENT: usize = 256;

/// The slots that have no location yet, and are alive at the step where they take the most.
pub(super) fn at_fullest(slots: &[Slot]) -> Vec<(NodeId, usize)> {
    let temporaries = || slots.iter().filter(|slot| slot.location == Location::None);
    let mut changes = vec![0; temporaries().map(|slot| slot.life.end() + 2).max().unwrap_or(0)];
    for slot in temporaries() {
        changes[*slot.life.start()] += slot.bytes as i128;
        changes[slot.life.end() + 1] -= slot.bytes as i128;
    }
    let totals = running_sums(changes);
    let fullest = (0..totals.len()).max_by_key(|&step| totals[step]).unwrap_or(0);
    let alive = temporaries().filter(|slot| slot.life.contains(&fullest));
    alive.map(|slot| (slot.node, slot.bytes)).collect()
}

/// Places the slots that have no location yet, by best fit in the order of their steps.
/// Returns the size of the block.
pub(super) fn lay_out(slots: &mut [Slot]) -> usize {
    let mut events = Vec::new();
    for (index, slot) in
        slots.iter().enumerate().filter(|(_, slot)| slot.location == Location::None)
    {
        events.extend([(*slot.life.start(), false, index), (*slot.life.end(), true, index)]);
    }
    events.sort_unstable();
    let mut free = FreeRanges::default();
    let mut size: usize = 0;
    for (_, _, index) in events {
        let slot = &mut slots[index];
        let bytes = slot.bytes.next_multiple_of(ALIGNMENT);
        if let Location::Scratch(start) = slot.location {
            free.insert(start..start + bytes);
            continue;
        }
        slot.location = Location::Scratch(free.take_best_fit(bytes).unwrap_or_else(|| {
            let at_the_top = free.highest().filter(|range| range.end == size).unwrap_or(size..size);
            free.take(at_the_top.clone());
            size = at_the_top.start + bytes;
            at_the_top.start
        }));
        // No device has this much, so the launch is refused. Going on could overflow.
        if size > 1 << 60 {
            break;
        }
    }
    size
}

/// See `Plan::scratch_extents`.
pub(super) fn extents(slots: &[Slot]) -> Vec<Range<usize>> {
    let mut extents = Vec::from_iter(slots.iter().filter_map(|slot| match slot.location {
        Location::Scratch(start) => Some(start..start + slot.bytes),
        _ => None,
    }));
    extents.sort_unstable_by_key(|extent| (extent.start, usize::MAX - extent.end));
    extents.dedup_by_key(|extent| extent.start);
    extents.shrink_to_fit();
    extents
}
