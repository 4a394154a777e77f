//! What lowering and fusion make of a graph: kernels in order, over buffers that have no memory yet.

use crate::faults::FaultSite;
use crate::graph::NodeId;
use crate::layout::{BufferId, Offset, View};
use crate::plan::ArgSource;
use smallvec::SmallVec;
use std::fmt;
use weir_ir::DType;
use weir_ir::kernel::{Arg, Kernel};

pub(crate) struct Program {
    pub buffers: Vec<Buffer>,
    pub steps: Vec<Step>,
    /// Where each kernel argument comes from.
    pub args: Vec<ArgSource<BufferId>>,
    pub faults: Vec<FaultSite>,
    /// The view of each live-out node.
    pub results: Vec<(NodeId, View)>,
}

/// The elements that views look at. It takes memory only if a kernel loads it or a result shows it.
pub(crate) struct Buffer {
    pub dtype: DType,
    /// For an input, the size of its whole allocation.
    pub elements: usize,
    pub origin: BufferOrigin,
    /// Whether it is known to be in memory, so that a load costs no further store.
    pub stored: bool,
    /// Whether a result is a view of it.
    pub is_live_out: bool,
    /// Whether it has been copied for an update. The copy is elided if nothing reads it later.
    pub superseded: bool,
    /// The argument with the address of its start, once a kernel has needed that.
    pub address: Option<Arg>,
    /// The node that it was made for.
    pub node: NodeId,
    /// Unless it is a fused op's, no step writes it before this tick.
    pub born: u32,
    /// The buffer that it is a part of, and its place there; see `fuse/in_place.rs`.
    pub home: Option<(BufferId, Offset)>,
}

pub(crate) enum BufferOrigin {
    /// `rank` is its place among the graph's inputs.
    Input {
        rank: usize,
        donated: bool,
    },
    /// Every element is this argument.
    Scalar(Arg),
    Iota,
    /// The result of a fused op, with the number of its producer.
    Fused(usize),
    /// Written by kernels that no later op can join.
    Written,
}

impl Buffer {
    pub fn bytes(&self) -> usize {
        self.elements * self.dtype.size()
    }

    /// Whether keeping it alive for longer matters to the plan's peak.
    pub fn is_large_temporary(&self) -> bool {
        self.bytes() >= 256 << 10 && !matches!(self.origin, BufferOrigin::Input { .. })
    }
}

/// A kernel, and the buffers that it touches.
#[derive(Clone)]
pub(crate) struct Step {
    /// Lowering puts the steps in the order of their ticks.
    pub tick: u32,
    pub kernel: Kernel,
    /// The nodes that it was made for.
    pub nodes: SmallVec<[NodeId; 4]>,
    pub reads: SmallVec<[BufferId; 4]>,
    pub writes: SmallVec<[BufferId; 2]>,
    /// Pairs of a buffer that it reads and one that it writes, each only at the same offsets and
    /// once for each element. It could write the second over the first.
    pub in_place: SmallVec<[(BufferId, BufferId); 2]>,
    /// Whether it may write a fault slot. It then runs even if nothing uses its result.
    pub writes_faults: bool,
    /// Whether it reads fault slots, and so waits for all kernels before it.
    pub reads_faults: bool,
}

impl Step {
    pub fn touches(&self, buffer: BufferId) -> bool {
        self.reads.contains(&buffer) || self.writes.contains(&buffer)
    }

    /// Whether it must stay after a step that is before it.
    pub fn depends_on(&self, earlier: &Step) -> bool {
        earlier.writes.iter().any(|&buffer| self.touches(buffer))
            || self.writes.iter().any(|buffer| earlier.reads.contains(buffer))
            || self.reads_faults && earlier.writes_faults
    }
}

impl Program {
    /// For each buffer, its loads, and one more if it is a result.
    pub fn uses(&self) -> Vec<u32> {
        let mut uses: Vec<u32> = self.buffers.iter().map(|it| it.is_live_out.into()).collect();
        self.steps.iter().flat_map(|step| &step.reads).for_each(|&buffer| uses[buffer] += 1);
        uses
    }

    /// The buffer that an address lies in.
    pub fn buffer_at(&self, address: Arg) -> BufferId {
        let ArgSource::Address(buffer, _) = self.args[address as usize] else {
            unreachable!("argument {address} is no address")
        };
        buffer
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = |buffers: &[BufferId]| {
            buffers.iter().map(|buffer| format!("b{buffer}")).collect::<Vec<_>>().join(", ")
        };
        for (id, buffer) in self.buffers.iter().enumerate() {
            if let BufferOrigin::Input { .. } = buffer.origin {
                writeln!(f, "b{id} = %{}", buffer.node)?;
            }
        }
        for Step { kernel, reads, writes, .. } in &self.steps {
            writeln!(f, "{} = {kernel} <- {}", names(writes), names(reads))?;
        }
        self.results.iter().try_for_each(|(node, View { buffer, strides, .. })| {
            writeln!(f, "%{node} = b{buffer} with strides {strides:?}")
        })
    }
}
