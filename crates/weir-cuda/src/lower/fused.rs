//! Fused kernels. `weir-gpu` schedules them. Here each launch becomes a [`FusedSource`], which has no
//! sizes, and the arguments that supply them.

use super::{Lowering, MAX_BLOCK, MIN_BLOCK};
use crate::kernels::{ANY_STRIDE, Body, FusedSource};
use crate::lower::arguments::Arguments;
use std::convert::Infallible;
use weir_gpu::{FusedLaunch, Launcher, Limits, LoopNest, Size, copy_kernel};
use weir_ir::kernel::{Access, Arg, Fused, Level, Op};
use weir_ir::rewrite::{Builder, all_strides};
use weir_ir::shape::contiguous_strides;
use weir_ir::{DType, Strides};

/// From this many elements on, a kernel is worth a second code that masks no lanes. Smaller ones keep
/// one code for every length.
const MIN_SPECIALIZED: usize = 1 << 20;

/// Whether it is large, no vector is cut short, and an operand's vectors are all aligned alike.
fn has_whole_vectors(LoopNest { fused, lanes, .. }: &mut LoopNest) -> bool {
    let is_large = fused.extent().elements() >= MIN_SPECIALIZED;
    let is_even = |strides: &&mut Strides| match strides.split_last() {
        Some((1, others)) => {
            others.iter().all(|stride| stride.unsigned_abs().is_multiple_of(*lanes))
        }
        _ => true,
    };
    is_large
        && fused.dims.last().is_some_and(|length| length.is_multiple_of(*lanes))
        && all_strides(fused).iter().all(is_even)
}

impl Lowering<'_> {
    pub(super) fn fused(&mut self, fused: Fused) {
        let Ok(()) = weir_gpu::schedule(self, fused);
    }

    /// Copies to contiguous memory.
    pub(super) fn copy(&mut self, dims: &[usize], from: Access, address: Arg) {
        let to = Access { address, dtype: from.dtype, strides: contiguous_strides(dims) };
        self.fused(copy_kernel(dims, from, to));
    }

    /// Zeros in the workspace.
    pub(super) fn zeros(&mut self, count: usize, dtype: DType) -> Arg {
        let to = self.temporary(count * dtype.size());
        self.fill_with_zeros(to, count, dtype);
        to
    }

    pub(super) fn fill_with_zeros(&mut self, to: Arg, count: usize, dtype: DType) {
        let mut builder = Builder::new([count][..].into(), 0..0);
        let zero = builder.push(Op::Scalar(self.constant(0)), dtype, Level::Uniform);
        builder.store(zero, to, contiguous_strides(&[count]), Level::Element);
        self.fused(builder.0);
    }
}

impl Launcher for Lowering<'_> {
    type Error = Infallible;

    fn limits(&self) -> Limits {
        Limits {
            min_block: MIN_BLOCK,
            max_block: MAX_BLOCK,
            masks_lanes: true,
            always_unrolls: true,
            // That is so of `max.NaN.f32`; see `ops.cuh`.
            orders_zeros: self.abilities.capability >= 80,
            has_warps: true,
            max_copy_bytes: 256 << 20,
        }
    }

    fn workspace(&mut self, bytes: usize) -> Arg {
        self.temporary(bytes)
    }

    /// Moves the numbers out of the loop nest, into arguments.
    fn launch_fused(&mut self, launch: FusedLaunch) -> Result<(), Infallible> {
        let mut arguments = Arguments::default();
        Size::ALL.into_iter().for_each(|size| _ = arguments.size(launch.size(size)));
        launch.counts.iter().for_each(|&count| _ = arguments.divisor(count));

        let FusedLaunch { mut nest, grid, .. } = launch;
        nest.masks_lanes = !has_whole_vectors(&mut nest);
        let mut largest_offset = nest.fused.extent().elements();
        let Fused { dims, values, stores, .. } = &mut nest.fused;
        let mut take = |arg: Option<&mut Arg>, strides: &mut [isize]| {
            if let Some(arg) = arg {
                arguments.arg(std::mem::take(arg));
            }
            let spans =
                strides.iter().zip(&*dims).map(|(step, length)| step.unsigned_abs() * length);
            largest_offset = largest_offset.max(spans.sum());
            for (dim, stride) in strides.iter_mut().enumerate() {
                if *stride != 0 && (*stride != 1 || dim + 1 != dims.len()) {
                    arguments.stride(std::mem::replace(stride, ANY_STRIDE));
                }
            }
        };
        for value in values {
            match &mut value.op {
                Op::Scalar(arg) => take(Some(arg), &mut []),
                Op::Load(from) => take(Some(&mut from.address), &mut from.strides),
                Op::Coordinate(strides) => take(None, strides),
                _ => {}
            }
        }
        for store in stores {
            take(Some(&mut store.to.address), &mut store.to.strides);
        }
        dims.fill(0);
        if !nest.masks_lanes {
            // It starts where the kernel before it ended, since that part is still in L2.
            self.went_backwards = !self.went_backwards;
            arguments.flag(self.went_backwards);
        }
        // Threads past the end of a dimension also compute offsets, so this leaves room.
        let source = FusedSource { nest, has_64_bit_offsets: largest_offset >= 1 << 30 };
        self.launch(Body::Fused(source), grid, arguments);
        Ok(())
    }
}
