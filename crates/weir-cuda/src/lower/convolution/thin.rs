//! Convolutions with few channels on one side; see `convolution/thin.cu`.

use super::{BLOCK, CHANNEL_UNIT, flipped, has_small_images, line_of_blocks};
use crate::driver::abilities::Abilities;
use crate::kernels::{Body, File, type_name};
use crate::lower::arguments::Arguments;
use crate::lower::{Grid, Lowering};
use weir_ir::convolution::{Axis, Convolution, Convolve, Role};
use weir_ir::kernel::Access;

/// The most terms of a patch with few channels. A block holds their weights in shared memory.
const MOST_TERMS: usize = 256;
/// The terms of one MMA.
const STEP: usize = 16;

/// The forward convolution whose patches the kernels read.
pub(super) struct Thin<'a> {
    kernel: &'a Convolve,
    /// The input or, with the filter flipped, the output's gradient.
    source: Role,
    axes: [Axis; 2],
    channels: usize,
    features: usize,
}

impl Thin<'_> {
    pub(super) fn new(kernel: &Convolve, gpu: Abilities) -> Option<Thin<'_>> {
        let Convolution { result, groups, channels, features, axes: [_, down, across], .. } =
            kernel.convolution;
        let is_flipped = result == Role::Input || (result == Role::Weights && features < channels);
        let thin = if is_flipped {
            let axes = [down, across].map(flipped);
            Thin { kernel, source: Role::Output, axes, channels: features, features: channels }
        } else {
            Thin { kernel, source: Role::Input, axes: [down, across], channels, features }
        };
        let (few, many) = (channels.min(features), channels.max(features));
        // A patch's rows and columns are bits of one word.
        let reach: usize = thin.axes.iter().map(|it| (it.taps - 1) * it.dilation + 1).sum();
        let suits = gpu.has_mma_for(kernel.dtype)
            && groups == 1
            && few < CHANNEL_UNIT
            && many.is_multiple_of(CHANNEL_UNIT)
            && (2 * CHANNEL_UNIT..1 << 20).contains(&many)
            && has_small_images(&kernel.convolution)
            && reach < 32
            && (thin.channels == many || thin.terms() <= MOST_TERMS)
            && (!is_flipped || down.stride * across.stride == 1);
        suits.then_some(thin)
    }

    fn taps(&self) -> usize {
        self.kernel.convolution.places(Role::Weights)
    }

    fn terms(&self) -> usize {
        self.taps() * self.channels
    }

    fn pixels(&self) -> usize {
        self.kernel.convolution.batch * self.axes[0].output * self.axes[1].output
    }

    /// Where the stored weights have the first one, and their strides by feature, tap and channel.
    fn weights(&self) -> (isize, [isize; 3]) {
        let [taps, channels, features] =
            [self.taps(), self.channels, self.features].map(|it| it as isize);
        match self.source {
            Role::Input => (0, [taps * channels, channels, 1]),
            _ => ((taps - 1) * features, [1, -features, taps * features]),
        }
    }

    /// The arguments that all the kernels start with.
    fn arguments(&self) -> Arguments {
        let mut arguments = Arguments::default();
        arguments.arg(self.kernel.address(self.source));
        for axis in self.axes {
            arguments.divisor(axis.output).divisor(axis.taps).size(axis.input);
            arguments.size(axis.stride).size(axis.dilation).stride(axis.padding);
        }
        arguments.divisor(self.channels).size(self.pixels()).size(self.features);
        arguments
    }

    fn body(&self, function: &str, size: usize, resident: usize) -> Body {
        let instance = format!("{function}<{}, {size}>", type_name(self.kernel.dtype));
        Body::Persistent { file: File::ThinConvolution, instance, resident: resident as u32 }
    }
}

impl Lowering<'_> {
    pub(super) fn convolve_thin(&mut self, thin: &Thin) {
        match thin.kernel.convolution.result {
            Role::Weights => self.thin_weight_gradient(thin),
            _ if thin.channels < thin.features => self.thin_expansion(thin),
            _ => self.thin_contraction(thin),
        }
    }

    fn thin_expansion(&mut self, thin: &Thin) {
        let (columns, resident) = match thin.features {
            ..=32 => (32, 4),
            65..=96 => (96, 3),
            _ => (64, 4),
        };
        let column_blocks = thin.features.div_ceil(columns);
        let slots = (self.abilities.multiprocessors * resident).div_ceil(column_blocks);
        let blocks = [thin.pixels().div_ceil(BLOCK).min(slots), column_blocks];
        let (mut arguments, (origin, strides)) = (thin.arguments(), thin.weights());
        arguments.arg(thin.kernel.out).arg(thin.kernel.address(Role::Weights)).stride(origin);
        for stride in strides {
            arguments.stride(stride);
        }
        // Each term has its weights, and two words. The size is rounded, since it names the kernel.
        let bytes = thin.terms().next_multiple_of(4 * STEP) * (2 * columns + 8);
        let body = thin.body("thin_expansion", columns, resident);
        let grid = Grid { blocks, threads: [BLOCK, 1] };
        self.launch_with_shared_memory(body, grid, bytes, arguments);
    }

    fn thin_contraction(&mut self, thin: &Thin) {
        let (&Convolve { dtype, out, .. }, (origin, strides)) = (thin.kernel, thin.weights());
        let mut address = thin.kernel.address(Role::Weights);
        if thin.source == Role::Output {
            let copy = self.temporary(thin.features * thin.terms() * dtype.size());
            let strides = [strides[0], -strides[1], strides[2]][..].into();
            self.copy(
                &[thin.features, thin.taps(), thin.channels],
                Access { address, dtype, strides },
                copy,
            );
            address = copy;
        }
        let mut arguments = thin.arguments();
        arguments.arg(out).arg(address).flag(origin > 0);
        let body = thin.body("thin_contraction", thin.channels.div_ceil(32).min(2), 4);
        self.launch(body, line_of_blocks(thin.pixels().div_ceil(BLOCK)), arguments);
    }

    fn thin_weight_gradient(&mut self, thin: &Thin) {
        let is_three = thin.terms().div_ceil(STEP) == 3;
        let (tiles, resident) = if is_three { (3, 2) } else { (2, 3) };
        let blocks = [thin.terms().div_ceil(tiles * STEP), thin.features.div_ceil(64)];
        let slots = self.abilities.multiprocessors * resident;
        let splits = (slots / (blocks[0] * blocks[1])).clamp(1, thin.pixels().div_ceil(BLOCK));
        let sums = self.temporary(splits * thin.terms() * thin.features * size_of::<f32>());
        let is_flipped = thin.source == Role::Output;
        let wide = thin.kernel.address(if is_flipped { Role::Input } else { Role::Output });
        let mut arguments = thin.arguments();
        arguments.divisor(blocks[0]).divisor(blocks[1]).size(splits).arg(sums).arg(wide);
        arguments.flag(is_flipped);
        let body = thin.body("thin_weight_gradient", tiles, resident);
        self.launch(body, line_of_blocks(splits * blocks[0] * blocks[1]), arguments);
        let [feature, tap, channel] = thin.weights().1;
        let dims = [thin.taps(), thin.channels, thin.features];
        self.sum_splits(thin.kernel, sums, splits, &dims, &[tap.abs(), channel, feature]);
    }
}
