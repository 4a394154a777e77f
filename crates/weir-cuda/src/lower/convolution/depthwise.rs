//! Depthwise convolution with a small filter; see `convolution/depthwise.cu`.

use super::{BLOCK, has_small_images, line_of_blocks};
use crate::kernels::{Body, File, type_name};
use crate::lower::Lowering;
use crate::lower::arguments::Arguments;
use weir_ir::DType;
use weir_ir::convolution::{Axis, Convolution, Convolve, Role};

/// A thread keeps the whole filter in registers.
const MOST_TAPS: usize = 49;
/// The most rows of a tile. It bounds the terms that a weight's gradient adds one after another.
const MOST_STEPS: usize = 256;

/// The axes down and across. A signal runs down.
fn axes(convolution: &Convolution) -> [Axis; 2] {
    let [_, down, across] = convolution.axes;
    if down == Axis::UNIT { [across, down] } else { [down, across] }
}

pub(super) fn suits(&Convolve { ref convolution, dtype, .. }: &Convolve) -> bool {
    let axes = axes(convolution);
    convolution.channels * convolution.features == 1
        && convolution.groups >= 8
        && dtype.accumulator() == DType::F32
        && has_small_images(convolution)
        && convolution.places(Role::Weights) <= MOST_TAPS
        && axes[1].taps <= 15
        && axes.iter().all(|axis| axis.stride == 1 || (axis.stride == 2 && axis.dilation == 1))
}

/// An axis, as the kernels walk along it.
struct Walk {
    /// The kernels' `Filter`.
    filter: String,
    dilation: usize,
    /// The steps in each of the `dilation` interleaved lines.
    steps: usize,
    /// The first place and the length, in the source and then in the other array.
    lines: [(isize, usize); 2],
}

impl Walk {
    fn new(Axis { input, output, taps, stride, dilation, padding }: Axis, is_up: bool) -> Walk {
        let (steps, lines) = if is_up {
            // Steps start at the inputs that meet the first tap.
            let (whole, rest) =
                (padding.div_euclid(stride as isize), padding.rem_euclid(stride as isize));
            let lag = (taps.div_ceil(stride) - 1) * dilation;
            let lines = [(whole - lag as isize, output), (-rest, input)];
            ((input + rest as usize).div_ceil(stride), lines)
        } else {
            (output, [(-padding, input), (0, output)])
        };
        let filter = format!("Filter<{taps}, {stride}, {is_up}>");
        Walk { filter, dilation, steps: steps.div_ceil(dilation), lines }
    }
}

/// What a thread takes at a time, within its registers.
struct Tile {
    channels: usize,
    columns: usize,
    /// How many steps its loads run ahead.
    ahead: usize,
    /// The blocks that a multiprocessor holds.
    resident: usize,
}

impl Tile {
    fn new(&Convolve { ref convolution, dtype, .. }: &Convolve) -> Tile {
        let ([_, across], taps) = (axes(convolution), convolution.places(Role::Weights));
        let is_strided = axes(convolution).iter().any(|axis| axis.stride > 1);
        let (channels, columns, ahead, resident) = match (across == Axis::UNIT, taps) {
            (true, ..=8) => (16 / dtype.size(), 1, 4, 3),
            (true, _) => (1, 1, 8, 3),
            (false, ..=9) => (8 / dtype.size(), if is_strided { 2 } else { 4 }, 2, 3),
            (false, ..=25) => (4 / dtype.size(), if is_strided { 2 } else { 4 }, 1, 3),
            (false, _) => (1, if is_strided { 2 } else { 7 }, 1, 3),
        };
        let channels = channels.min(1 << convolution.groups.trailing_zeros());
        Tile { channels, columns, ahead, resident }
    }
}

impl Lowering<'_> {
    pub(super) fn convolve_depthwise(&mut self, kernel: &Convolve) {
        let &Convolve { ref convolution, dtype, out, .. } = kernel;
        let &Convolution { result, batch, groups, .. } = convolution;
        let (tile, taps) = (Tile::new(kernel), convolution.places(Role::Weights));
        // Without a stride, the input's gradient shares the output's kernel.
        let is_flipped = result == Role::Input && convolution.axes.iter().all(|it| it.stride == 1);
        let [down, across] = axes(convolution).map(|axis| match is_flipped {
            true => Walk::new(super::flipped(axis), false),
            false => Walk::new(axis, result == Role::Input),
        });

        // As many of a block's threads lie along the channels as leaves few of them idle.
        let packs = groups / tile.channels;
        let is_filled = |&lanes: &usize| 8 * packs.next_multiple_of(lanes) <= 9 * packs;
        let fewest = packs.next_power_of_two().min(8);
        let lanes = [32, 16].into_iter().find(is_filled).unwrap_or(fewest);
        let (channel_blocks, strips) = (packs.div_ceil(lanes), across.steps.div_ceil(tile.columns));
        let whole_tiles = batch * down.dilation * across.dilation * strips;
        // Rows are cut into bands to fill the device. A band reads some of its neighbours' rows again.
        let slots = self.abilities.multiprocessors * tile.resident * BLOCK;
        let bands = (slots / (whole_tiles * channel_blocks * lanes)).max(1);
        let steps = down.steps.div_ceil(bands).min(MOST_STEPS);
        let bands = down.steps.div_ceil(steps);
        let tile_blocks = (whole_tiles * bands).div_ceil(BLOCK / lanes);

        let mut arguments = Arguments::default();
        arguments.size(groups).size(lanes.ilog2() as usize).divisor(channel_blocks).size(steps);
        for (walk, pieces) in [(&across, strips), (&down, bands)] {
            arguments.divisor(walk.dilation).divisor(pieces);
            for (first, length) in walk.lines {
                arguments.stride(first).size(length);
            }
        }
        arguments.size(batch);
        let Tile { channels, columns, ahead, resident } = tile;
        let (name, grid) = (type_name(dtype), line_of_blocks(channel_blocks * tile_blocks));
        let body = |function: &str| Body::Persistent {
            file: File::DepthwiseConvolution,
            instance: format!(
                "{function}<{name}, {channels}, {}, {}, {columns}, {ahead}>",
                down.filter, across.filter
            ),
            resident: resident as u32,
        };
        if result == Role::Weights {
            let sums = self.temporary(tile_blocks * taps * groups * size_of::<f32>());
            arguments.arg(kernel.address(Role::Input)).arg(kernel.address(Role::Output)).arg(sums);
            let (body, bytes) =
                (body("depthwise_weight_gradient"), taps * channels * BLOCK * size_of::<f32>());
            self.launch_with_shared_memory(body, grid, bytes, arguments);
            self.sum_splits(kernel, sums, tile_blocks, &[taps, groups], &[1, taps as isize]);
        } else {
            let source = if result == Role::Input { Role::Output } else { Role::Input };
            arguments.arg(kernel.address(source)).arg(out).arg(kernel.address(Role::Weights));
            arguments.flag(is_flipped);
            self.launch(body("depthwise_convolution"), grid, arguments);
        }
    }
}
