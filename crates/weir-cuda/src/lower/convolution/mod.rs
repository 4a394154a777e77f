//! Convolutions. `convolve` tries the kernels for special shapes, then cuDNN, then the direct kernels.
//! Its choice ignores the batch, since each has its own order of summation.
//!
//! Some of cuDNN's engines give wrong sums if the padding differs between the two sides. So it is
//! given a larger convolution with even padding, on operands that are extended by zeros.

mod depthwise;
mod direct;
mod patches;
mod thin;

use super::{Action, Command, Grid, Lowering, wgmma};
use crate::lower::arguments::Arguments;
use thin::Thin;
use weir_ir::convolution::{Axis, Convolution, Convolve, Role};
use weir_ir::kernel::{Access, Arg, Kernel, Level, Op, WithEpilogue};
use weir_ir::rewrite::Builder;
use weir_ir::shape::{contiguous_strides, element_count};
use weir_ir::{DType, ReduceOp, Result, Shape};

/// A group with no more than this many weights at a tap is left to the direct kernels.
const TINY_GROUP: usize = 4;
/// Tensor cores take 16-bit channels in multiples of this.
const CHANNEL_UNIT: usize = 8;
/// The threads in a block of the depthwise and thin kernels.
const BLOCK: usize = 128;

fn line_of_blocks(count: usize) -> Grid {
    Grid { blocks: [count, 1], threads: [BLOCK, 1] }
}

/// Whether images have at most two axes, and offsets in them fit 32 bits, with room for a tile's overhang.
fn has_small_images(convolution: &Convolution) -> bool {
    let extents = convolution.axes.iter().filter(|&&axis| axis != Axis::UNIT).map(|axis| {
        let reach = axis.output * axis.stride + (axis.taps + 16) * axis.dilation;
        axis.input.max(reach) + axis.padding.unsigned_abs()
    });
    let widest = convolution.groups * convolution.channels.max(convolution.features);
    convolution.axes[0] == Axis::UNIT && extents.fold(widest, usize::saturating_mul) < 1 << 30
}

/// At a stride of 1, the input's gradient is a convolution along this axis, with the taps reversed.
fn flipped(axis: Axis) -> Axis {
    let padding = ((axis.taps - 1) * axis.dilation) as isize - axis.padding;
    Axis { input: axis.output, output: axis.input, padding, ..axis }
}

fn suits_library(kernel @ &Convolve { ref convolution, dtype, .. }: &Convolve) -> bool {
    let Convolution { result, channels, features, axes, .. } = *convolution;
    // Without tensor cores, its one deterministic engine for these is very slow.
    let is_strided_to_few_channels =
        result == Role::Input && channels <= TINY_GROUP && dtype.size() > 2 && axes[2].stride > 1;
    channels * features > TINY_GROUP
        && !is_strided_to_few_channels
        && !direct::outruns_library(kernel)
        && axes.iter().all(|axis| axis.padding >= 0)
}

/// A convolution with even padding, whose arrays start with those of this one.
fn enlarged(&Convolve { convolution, dtype, .. }: &Convolve) -> Convolution {
    let axes = convolution.axes.map(|axis| {
        let (reach, padding) = ((axis.taps - 1) * axis.dilation + 1, 2 * axis.padding as usize);
        let needed = (axis.output - 1) * axis.stride + reach;
        let input = axis.input.max(needed.saturating_sub(padding));
        Axis { input, output: (input + padding - reach) / axis.stride + 1, ..axis }
    });
    let unit = if dtype.size() == 2 && convolution.groups == 1 { CHANNEL_UNIT } else { 1 };
    Convolution { axes, channels: convolution.channels.next_multiple_of(unit), ..convolution }
}

impl Lowering<'_> {
    pub(super) fn convolve(&mut self, kernel: &Convolve) -> Result<()> {
        if self.abilities.has_wgmma() && wgmma::suits_convolution(kernel) {
            let producer = Kernel::Convolve(Box::new(kernel.clone()));
            WithEpilogue::plain(producer).into_iter().for_each(|it| self.gemm_wgmma(it));
        } else if depthwise::suits(kernel) {
            self.convolve_depthwise(kernel);
        } else if let Some(thin) = Thin::new(kernel, self.abilities) {
            self.convolve_thin(&thin);
        } else if patches::suits(kernel) {
            self.convolve_patches(kernel)?;
        } else if !suits_library(kernel) || !self.convolve_by_library(kernel)? {
            self.convolve_directly(kernel);
        }
        Ok(())
    }

    /// False if the library has no plan for it.
    fn convolve_by_library(&mut self, kernel: &Convolve) -> Result<bool> {
        let (&Convolve { ref convolution, dtype, out, .. }, large) = (kernel, enlarged(kernel));
        let Some(call) = self.libraries.convolution(&large, dtype)? else { return Ok(false) };
        let mut arguments = Arguments::default();
        for role in convolution.result.operands() {
            let [shape, wanted] = [convolution, &large].map(|it| it.shape(role));
            arguments.arg(self.extend(kernel.address(role), dtype, &shape, &wanted));
        }
        let [shape, made] = [convolution, &large].map(|it| it.shape(it.result));
        let address =
            if made == shape { out } else { self.temporary(element_count(&made) * dtype.size()) };
        arguments.arg(address).arg(self.temporary(call.workspace_bytes()));
        self.commands.push(Command { action: Action::Library(call), arguments });
        if made != shape {
            self.copy(&shape, Access { address, dtype, strides: contiguous_strides(&made) }, out);
        }
        Ok(true)
    }

    /// Ends split-K for the weights' gradient. `sums` has `splits` arrays of `dims`, which have the
    /// strides `stored` in the weights.
    fn sum_splits(
        &mut self,
        kernel: &Convolve,
        sums: Arg,
        splits: usize,
        dims: &[usize],
        stored: &[isize],
    ) {
        let wide = kernel.dtype.accumulator();
        let dims: Shape = [splits].iter().chain(dims).copied().collect();
        let stored = [0].iter().chain(stored).copied().collect();
        let from = Access { address: sums, dtype: wide, strides: contiguous_strides(&dims) };
        let mut builder = Builder::new(dims, 0..1);
        let term = builder.load(from, Level::Element);
        let total = builder.push(Op::Reduce(ReduceOp::Sum, term), wide, Level::Row);
        let result = builder.cast(total, kernel.dtype);
        builder.store(result, kernel.out, stored, Level::Row);
        self.fused(builder.0);
    }

    /// A contiguous array with zeros added at the far end of its axes.
    fn extend(&mut self, address: Arg, dtype: DType, shape: &[usize], wanted: &[usize]) -> Arg {
        if shape == wanted {
            return address;
        }
        let to = self.zeros(element_count(wanted), dtype);
        let from = Access { address, dtype, strides: contiguous_strides(shape) };
        let mut builder = Builder::new(shape.into(), 0..0);
        let value = builder.load(from, Level::Element);
        builder.store(value, to, contiguous_strides(wanted), Level::Element);
        self.fused(builder.0);
        to
    }
}
