//! Depthwise convolution with a small filter; see `convolution/depthwise.cu`.

use super::{BLOCK, has_small_images, line_of_blocks};
use crate::kernels::{Body, File, type_name};
use crate::lower::Lowering;
use crate::lower::arguments::Arguments;
use weir_ir::DType;
use weir_ir::convolution::{Axis, Convolution, Convolve, Role};

/// A thread keeps the whole filter in registers.
const MOST_TAPS: usize = 49;
/// It also keeps a sum for each of the filter's rows, and each of its own columns and channels.
const MOST_SUMS: usize = 56;
/// Up to this many taps, memory is the bound, and not arithmetic.
const SMALL_FILTER: usize = 9;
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
        && axes[1].taps * axes[1].stride <= 15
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
    fn new(&Convolve { ref convolution, dtype, .. }: &Convolve, steps_across: usize) -> Tile {
        let ([down, across], taps) = (axes(convolution), convolution.places(Role::Weights));
        let is_strided = down.stride * across.stride > 1;
        let pads_less = steps_across.next_multiple_of(8) < steps_across.next_multiple_of(7);
        let wide = if pads_less { 8 } else { 7 };
        let (bytes, columns, ahead, resident) = match (across == Axis::UNIT, is_strided, taps) {
            (true, _, ..=8) => (8, 1, 8 / down.stride, 4),
            (true, _, ..=16) => (4, 1, 8 / down.stride, 4),
            (true, _, _) => (2, 1, 8 / down.stride, 3),
            (false, false, ..=SMALL_FILTER) => (4, wide, 2, 4),
            (false, false, ..=25) => (2, wide, 2, 4),
            (false, false, _) => (2, wide, 1, 3),
            (false, true, ..=SMALL_FILTER) => (4, 4, 1, 4),
            (false, true, ..=25) => (4, 4, 1, 3),
            (false, true, _) => (2, 4, 1, 3),
        };
        let channels = (bytes / dtype.size()).clamp(1, 1 << convolution.groups.trailing_zeros());
        let columns = (MOST_SUMS / (down.taps * channels)).clamp(1, columns);
        // The weights' gradient reads two arrays, and needs more registers.
        let resident = if convolution.result == Role::Weights { 3 } else { resident };
        Tile { channels, columns, ahead, resident }
    }
}

impl Lowering<'_> {
    pub(super) fn convolve_depthwise(&mut self, kernel: &Convolve) {
        let &Convolve { ref convolution, dtype, out, .. } = kernel;
        let &Convolution { result, batch, groups, .. } = convolution;
        // Without a stride, the input's gradient shares the output's kernel.
        let is_flipped = result == Role::Input && convolution.axes.iter().all(|it| it.stride == 1);
        let [down, across] = axes(convolution).map(|axis| match is_flipped {
            true => Walk::new(super::flipped(axis), false),
            false => Walk::new(axis, result == Role::Input),
        });
        let (tile, taps) = (Tile::new(kernel, across.steps), convolution.places(Role::Weights));

        // As many of a block's threads lie along the channels as leaves few of them idle.
        let packs = groups / tile.channels;
        let is_filled = |&lanes: &usize| 8 * packs.next_multiple_of(lanes) <= 9 * packs;
        let fewest = packs.next_power_of_two().min(8);
        let lanes = [32, 16].into_iter().find(is_filled).unwrap_or(fewest);
        let (channel_blocks, strips) = (packs.div_ceil(lanes), across.steps.div_ceil(tile.columns));
        let whole_tiles = batch * down.dilation * across.dilation * strips;
        // Rows are cut into bands to fill the device. A band reads some of its neighbours' rows again.
        let enough_blocks = if taps <= SMALL_FILTER { tile.resident } else { 2 };
        let slots = self.abilities.multiprocessors * enough_blocks * BLOCK;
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
