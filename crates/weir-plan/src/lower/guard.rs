//! The kernels of the nodes that the guard pass adds.

use crate::fuse::{Builder, FusedOp};
use crate::graph::NodeId;
use crate::layout::{View, permuted_strides};
use crate::plan::{ArgSource, IMPORTED_SLOTS};
use smallvec::smallvec;
use std::sync::Arc;
use weir_ir::kernel::{Access, Fused, Kernel, Level, Op, Store, Value, ValueId};
use weir_ir::{BinaryOp, DType, Lookup, ReduceOp, Shape, Strides};

/// One kernel reads this many single slots, and one run of more.
const MAX_LOADS: usize = 12;

/// Builds the kernel that tells whether any of some numbers is other than 0.
struct AnySet {
    kernel: Fused,
    total: Option<ValueId>,
}

impl AnySet {
    fn push(&mut self, op: Op, dtype: DType, level: Level) -> ValueId {
        self.kernel.values.push(Value { op, dtype, level });
        self.kernel.values.len() as ValueId - 1
    }

    fn strides(&self, stride: isize) -> Strides {
        smallvec![stride; self.kernel.dims.len()]
    }

    fn add(&mut self, op: Op, dtype: DType, level: Level) {
        let mut value = self.push(op, dtype, level);
        if dtype != DType::Bool {
            value = self.push(Op::Cast(value), DType::Bool, level);
        }
        if level == Level::Element {
            value = self.push(Op::Reduce(ReduceOp::Max, value), DType::Bool, Level::Row);
        }
        if let Some(total) = self.total {
            let [a, b] = [total, value].map(|id| self.kernel.values[id as usize].level);
            value = self.push(Op::Binary(BinaryOp::Or, total, value), DType::Bool, a.max(b));
        }
        self.total = Some(value);
    }

    fn load(&mut self, address: u32, dtype: DType, level: Level) {
        let strides = self.strides(isize::from(level == Level::Element));
        self.add(Op::Load(Access { address, dtype, strides }), dtype, level);
    }
}

impl Builder {
    /// A flag in the device's own memory. The slots may be in the host's, where the threads of a
    /// large kernel could not all read them.
    pub(super) fn flag(
        &mut self,
        slots: &[u32],
        mut import: Option<u32>,
        known: Option<&View>,
    ) -> View {
        let (long, short): (Vec<_>, Vec<_>) =
            slots.chunk_by(|a, b| a + 1 == *b).partition(|run| run.len() > MAX_LOADS);
        let (singles, mut flag) = (short.concat(), known.cloned());
        let (mut runs, mut singles) = (long.into_iter(), singles.chunks(MAX_LOADS));
        loop {
            let (run, some, import) = (runs.next(), singles.next(), import.take());
            if run.is_none() && some.is_none() && import.is_none() {
                return flag.unwrap_or_else(|| self.constant(0.0, &[], DType::Bool));
            }
            let dims: Shape = run.iter().map(|run| run.len()).collect();
            let kernel = Fused { reduced: 0..dims.len(), dims, values: vec![], stores: vec![] };
            let mut any = AnySet { kernel, total: None };
            if let Some(run) = run {
                any.load(self.add_arg(ArgSource::FaultSlot(run[0])), DType::I64, Level::Element);
            }
            for &slot in some.into_iter().flatten() {
                any.load(self.add_arg(ArgSource::FaultSlot(slot)), DType::I64, Level::Uniform);
            }
            if let Some(first) = import.map(|import| import * (1 + IMPORTED_SLOTS as u32)) {
                any.add(
                    Op::Scalar(self.add_arg(ArgSource::Import(first))),
                    DType::Bool,
                    Level::Uniform,
                );
                for slot in 1..=IMPORTED_SLOTS as u32 {
                    any.load(
                        self.add_arg(ArgSource::Import(first + slot)),
                        DType::I64,
                        Level::Uniform,
                    );
                }
            }
            if let Some(flag) = &flag {
                any.load(self.access(flag).address, DType::Bool, Level::Uniform);
            }
            let (result, address) = self.output(&[], DType::Bool);
            let to = Access { address, dtype: DType::Bool, strides: any.strides(0) };
            let level = if run.is_some() { Level::Row } else { Level::Element };
            any.kernel.stores.extend(any.total.map(|value| Store { value, to, level }));
            self.add_step(Kernel::Fused(any.kernel), &flag, &result);
            self.steps.last_mut().into_iter().for_each(|step| step.reads_faults = true);
            flag = Some(result);
        }
    }

    /// A gather of one element for each pick, which only reports bad indices.
    pub(super) fn check_indices(
        &mut self,
        (node, lookup): (NodeId, &Arc<Lookup>),
        inputs: &[&View],
        batch: usize,
        shape: &[usize],
    ) -> View {
        let (target, rank) = (inputs[0], batch + inputs.len() - 1);
        let first_element = target.with_layout(&target.shape[..rank], smallvec![0; rank]);
        self.gather((node, Some(lookup)), &first_element, &inputs[1..], batch, shape)
    }

    /// Indices that are outside every axis if the flag is set, so that a scatter writes nothing.
    pub(super) fn spoil_indices(&mut self, indices: &View, flag: &View) -> View {
        let (shape, dtype) = (&indices.shape[..], DType::I64);
        let op = if self.dtype(indices) == dtype { FusedOp::Copy } else { FusedOp::Cast };
        let wide = self.elementwise(op, &[indices], shape, dtype);
        let outside = self.constant((1u64 << 60) as f64, &[], dtype);
        self.elementwise(FusedOp::Select, &[flag, &outside, &wide], shape, dtype)
    }

    /// A copy that is made now, before its elements are overwritten.
    pub(super) fn log(&mut self, part: &View) -> View {
        let copy = self.copy(part);
        self.store(copy.buffer);
        copy
    }

    /// `old` if the flag is set, and otherwise `new`. It has the layout of `new`, as an update that
    /// needs no flag does, since the bits of a matmul may depend on that.
    pub(super) fn unless_flagged(&mut self, flag: &View, old: &View, new: &View) -> View {
        let inputs = [flag.broadcast(&new.shape), old.clone(), new.clone()];
        self.elementwise_in(
            permuted_strides(&inputs[2..]),
            FusedOp::Select,
            &inputs,
            self.dtype(new),
        )
    }
}
