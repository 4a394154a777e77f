//! Gives each buffer its memory: a donated operand's, a new allocation if it is live-out, or a part
//! of the launch's scratch block.

mod donate;
mod free_ranges;
pub(crate) mod rematerialize;
mod scratch;
mod tile_rows;

pub(crate) use donate::donate;
pub use free_ranges::FreeRanges;
pub(crate) use tile_rows::tile_rows;

use crate::graph::NodeId;
use crate::layout::BufferId;
use crate::plan::{ArgSource, Location, Placed, Plan};
use crate::program::{Buffer, Program, Step};
use crate::schedule::ConcurrentGroup;
use donate::Donated;
use smallvec::SmallVec;
use weir_ir::Target;
use weir_ir::kernel::Kernel;

/// Memory that one buffer uses, or several in turn when each is written over the last.
struct Slot {
    bytes: usize,
    /// The steps from its first write to its last use.
    life: std::ops::RangeInclusive<usize>,
    is_live_out: bool,
    /// `None` until it is placed.
    location: Location,
    /// The node whose value it holds first.
    node: NodeId,
}

impl Slot {
    fn new(buffer: &Buffer, step: usize, location: Location) -> Slot {
        let (bytes, node) = (buffer.bytes(), buffer.node);
        Slot { bytes, life: step..=step, is_live_out: false, location, node }
    }
}

pub(crate) fn place(donated: Donated, target: &Target) -> (Vec<Kernel>, Plan) {
    let Donated { program, mut slots, slot_of, is_elided } = donated;
    let Program { buffers, steps, args, faults, results } = program;
    let (mut kernels, mut overlaps) = (Vec::with_capacity(steps.len()), Vec::new());
    let mut kernel_nodes = Vec::with_capacity(steps.len());
    let mut group = ConcurrentGroup::default();
    for (index, step) in steps.into_iter().enumerate().filter(|&(index, _)| !is_elided[index]) {
        overlaps.push(
            target.concurrent_kernels && join(&mut group, (index, &step), &mut slots, &slot_of),
        );
        kernels.push(step.kernel);
        kernel_nodes.push(step.nodes);
    }

    let mut new_buffers = Vec::new();
    for slot in slots.iter_mut().filter(|slot| slot.is_live_out && slot.location == Location::None)
    {
        slot.location = Location::New(new_buffers.len());
        new_buffers.push(slot.bytes);
    }
    let temporaries = scratch::at_fullest(&slots);
    let scratch_bytes = scratch::lay_out(&mut slots);
    let scratch_extents = scratch::extents(&slots);

    let location_of =
        |buffer: BufferId| slot_of[buffer].map_or(Location::None, |slot| slots[slot].location);
    let results = results.into_iter().map(|(node, view)| Placed {
        node,
        buffer: location_of(view.buffer),
        offset: view.offset.times(buffers[view.buffer].dtype.size()),
        strides: view.strides,
    });
    let args = args.into_iter().map(|source| match source {
        ArgSource::FaultSlot(slot) => ArgSource::FaultSlot(slot),
        ArgSource::Import(index) => ArgSource::Import(index),
        ArgSource::Constant(bits) => ArgSource::Constant(bits),
        ArgSource::Scalar(index) => ArgSource::Scalar(index),
        ArgSource::Address(buffer, offset) => ArgSource::Address(location_of(buffer), offset),
    });
    let (results, args) = (results.collect(), args.collect());
    let plan = Plan { scratch_bytes, new_buffers, results, faults, args, ..Plan::default() };
    (kernels, Plan { temporaries, overlaps, kernel_nodes, scratch_extents, ..plan })
}

/// Whether a step joins the concurrent group before it. The group's kernels may run in any order,
/// so what each writes is alive from the group's first step.
fn join(
    group: &mut ConcurrentGroup,
    (index, step): (usize, &Step),
    slots: &mut [Slot],
    slot_of: &[Option<usize>],
) -> bool {
    let [reads, writes] = [&step.reads[..], &step.writes].map(|buffers| {
        SmallVec::<[usize; 8]>::from_iter(buffers.iter().filter_map(|&buffer| slot_of[buffer]))
    });
    let new = writes.iter().map(|&slot| &slots[slot]).filter(|slot| *slot.life.start() == index);
    let bytes = new.map(|slot| slot.bytes).fold(0, usize::saturating_add);
    if step.reads_faults {
        *group = ConcurrentGroup::default();
    }
    let joins = group.admit(index, &reads, &writes, bytes);
    for slot in writes {
        let life = &mut slots[slot].life;
        *life = group.start.min(*life.start())..=*life.end();
    }
    joins
}

fn running_sums(terms: impl IntoIterator<Item = i128>) -> Vec<i128> {
    let add = |sum: &mut i128, term| {
        *sum += term;
        Some(*sum)
    };
    terms.into_iter().scan(0, add).collect()
}
