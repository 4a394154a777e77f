//! What a launch needs to know beside the kernels.

use crate::faults::{FaultFlow, FaultSite};
use crate::graph::NodeId;
use crate::layout::Offset;
use smallvec::SmallVec;
use std::fmt;
use std::ops::Range;
use weir_ir::Strides;
use weir_ir::backend::Address;

/// How many fault slots of earlier launches one flag can read.
pub const IMPORTED_SLOTS: usize = 8;

#[derive(Debug, Default)]
pub struct Plan {
    /// The size of the area for values that do not outlive the launch.
    pub scratch_bytes: usize,
    /// The sizes of the buffers to allocate for results.
    pub new_buffers: Vec<usize>,
    /// One for each live-out node.
    pub results: Vec<Placed>,
    /// One for each fault slot of the launch.
    pub faults: Vec<FaultSite>,
    pub fault_flow: FaultFlow,
    /// For each flag that depends on inputs, those inputs. A launch gives it whether any is known to
    /// have failed, and then the addresses of [`IMPORTED_SLOTS`] slots that would yet make one fail.
    pub imports: Vec<Vec<NodeId>>,
    /// The values in the scratch area when that is fullest, with their bytes.
    pub temporaries: Vec<(NodeId, usize)>,
    /// For each kernel, whether it is in the concurrent kernel group of the one before it.
    pub overlaps: Vec<bool>,
    /// For each kernel, the nodes that it was made for.
    pub kernel_nodes: Vec<SmallVec<[NodeId; 4]>>,
    pub(crate) args: Vec<ArgSource<Location>>,
    /// In order, each offset in the scratch area where values start, up to the end of the longest.
    pub(crate) scratch_extents: Vec<Range<usize>>,
    /// The bytes that it needs, and that it would need without rematerialization.
    pub(crate) demand: usize,
    pub(crate) free_demand: usize,
    /// The budget that it was made for.
    pub(crate) planned_budget: usize,
    /// Whether a search for a leaner plan has failed.
    pub(crate) is_leanest: bool,
}

/// The memory that a buffer is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// The graph's input with this rank among inputs.
    Input(usize),
    /// An index into [`Plan::new_buffers`].
    New(usize),
    /// A byte offset into the scratch area.
    Scratch(usize),
    /// An empty array needs none.
    None,
}

/// Where a live-out node ends up. It is never in the scratch area.
#[derive(Debug)]
pub struct Placed {
    pub node: NodeId,
    pub buffer: Location,
    /// In bytes, from the buffer's address.
    pub offset: Offset,
    pub strides: Strides,
}

/// Where a kernel argument comes from. `B` names a buffer or its location.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ArgSource<B> {
    /// The address of one of the launch's fault slots.
    FaultSlot(u32),
    /// An index into [`Addresses::imports`].
    Import(u32),
    Constant(u64),
    Scalar(u32),
    /// The offset counts bytes.
    Address(B, Offset),
}

/// The memory of one launch.
pub struct Addresses<'a> {
    pub inputs: &'a [Address],
    pub new_buffers: &'a [Address],
    /// The offset and the address of the scratch area, or of each of [`Plan::scratch_pieces`].
    pub scratch: &'a [(usize, Address)],
    pub faults: Address,
    /// See [`Plan::imports`].
    pub imports: &'a [u64],
}

impl Plan {
    /// The memory that a launch allocates.
    pub fn bytes(&self) -> usize {
        self.new_buffers.iter().copied().fold(self.scratch_bytes, usize::saturating_add)
    }

    /// Cuts the scratch area for a device whose buffers have at most `largest` bytes. A value lies in
    /// the last piece that starts at or before it. Pieces may overlap, so that it lies there whole.
    pub fn scratch_pieces(&self, largest: usize) -> Vec<Range<usize>> {
        let mut pieces: Vec<Range<usize>> = Vec::new();
        for extent in &self.scratch_extents {
            match pieces.last_mut().filter(|last| extent.end - last.start <= largest) {
                Some(last) => last.end = last.end.max(extent.end),
                None => pieces.push(extent.clone()),
            }
        }
        pieces
    }

    /// Whether it was chosen among many, to fit into less memory than the plain plan takes.
    pub fn was_searched_for(&self) -> bool {
        self.free_demand > self.planned_budget
    }

    /// Whether planning again for `budget` would gain little.
    pub fn suits(&self, budget: usize) -> bool {
        let could_be_faster = budget >= self.free_demand || budget / 5 * 4 > self.planned_budget;
        (self.demand <= budget || self.is_leanest)
            && !(self.demand < self.free_demand && could_be_faster)
    }

    /// The kernel arguments for one launch.
    pub fn args(&self, scalars: &[u64], addresses: &Addresses) -> Vec<u64> {
        let start = |buffer| match buffer {
            Location::Input(rank) => addresses.inputs[rank],
            Location::New(index) => addresses.new_buffers[index],
            Location::Scratch(offset) => {
                let after = addresses.scratch.partition_point(|&(start, _)| start <= offset);
                let (start, address) = addresses.scratch[after - 1];
                address + (offset - start) as u64
            }
            Location::None => 0,
        };
        let arg = |source: &ArgSource<Location>| match source {
            ArgSource::FaultSlot(slot) => {
                addresses.faults + u64::from(*slot) * size_of::<i64>() as u64
            }
            ArgSource::Import(index) => addresses.imports[*index as usize],
            ArgSource::Constant(bits) => *bits,
            ArgSource::Scalar(index) => scalars[*index as usize],
            ArgSource::Address(buffer, offset) => {
                start(*buffer).wrapping_add_signed(offset.resolve(scalars) as i64)
            }
        };
        self.args.iter().map(arg).collect()
    }

    /// Makes it name each node by its origin in the graph that a pass was given.
    pub(crate) fn rename_nodes(&mut self, origins: &[NodeId]) {
        let results = self.results.iter_mut().map(|result| &mut result.node);
        let faults = self.faults.iter_mut().map(|site| &mut site.node);
        let temporaries = self.temporaries.iter_mut().map(|(node, _)| node);
        let kernels = self.kernel_nodes.iter_mut().flatten();
        results
            .chain(faults)
            .chain(temporaries)
            .chain(kernels)
            .for_each(|id| *id = origins[*id as usize]);
    }

    /// About how much memory the plan itself takes.
    pub fn footprint(&self) -> usize {
        size_of_val(&self.args[..])
            + self.fault_flow.footprint()
            + size_of_val(&self.results[..])
            + size_of_val(&self.kernel_nodes[..])
            + size_of_val(&self.temporaries[..])
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "scratch: {} bytes; new: {:?} bytes", self.scratch_bytes, self.new_buffers)?;
        self.results.iter().try_for_each(|Placed { node, buffer, strides, .. }| {
            writeln!(f, "%{node} is in {buffer:?} with strides {strides:?}")
        })
    }
}
