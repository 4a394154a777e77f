//! Convolutions, and their gradients by the input, as implicit GEMMs for `gemm_wgmma`.
//!
//! cuDNN sums in an order of its own. So a convolution that suits this kernel takes it with or without
//! an epilogue, and in every batch.

use super::{DEPTH, Left, Operands, Tile};
use crate::lower::tensor_map::{self, Im2col, TensorMap};
use weir_ir::convolution::{Axis, Convolution, Convolve, Role};

/// The plain convolution of images that gives the result: its axes, the width first, and its channels
/// and features.
fn as_forward(convolution: &Convolution) -> ([Axis; 2], [usize; 2]) {
    let &Convolution { result, channels, features, axes: [_, down, across], .. } = convolution;
    let reversed = |axis: Axis| {
        let padding = ((axis.taps - 1) * axis.dilation) as isize - axis.padding;
        Axis { input: axis.output, output: axis.input, padding, ..axis }
    };
    match result {
        Role::Input => ([across, down].map(reversed), [features, channels]),
        _ => ([across, down], [channels, features]),
    }
}

/// See [`Im2col::corners`].
fn corners(axis: Axis) -> [isize; 2] {
    let last = ((axis.output - 1) * axis.stride) as isize - axis.padding;
    [-axis.padding, last - (axis.input as isize - 1)]
}

pub fn suits(&Convolve { ref convolution, dtype, .. }: &Convolve) -> bool {
    let (axes, [channels, features]) = as_forward(convolution);
    let most_stride = if convolution.result == Role::Input { 1 } else { 8 };
    let fits = |axis: &Axis| {
        axis.stride <= most_stride
            && axis.taps * axis.dilation < 256
            && corners(*axis).iter().all(|&corner| i8::try_from(corner).is_ok())
    };
    dtype.size() == 2
        && convolution.result != Role::Weights
        && convolution.groups == 1
        && convolution.rank <= 2
        && channels.is_multiple_of(DEPTH)
        && features.is_multiple_of(8)
        && features >= 64
        && axes.iter().all(fits)
        && convolution.elements(Role::Weights) < 1 << 30
        && [Role::Input, Role::Output].iter().all(|&it| convolution.places(it) < 1 << 28)
        // No device holds more rows.
        && convolution.batch * convolution.places(convolution.result) < (1 << 31) - 1024
}

pub(super) fn operands(kernel: &Convolve, tile: Tile) -> Operands {
    let &Convolve { ref convolution, dtype, .. } = kernel;
    let (axes, [channels, features]) = as_forward(convolution);
    let is_gradient = convolution.result == Role::Input;

    let mut stride = 1;
    let lengths = [channels, axes[0].input, axes[1].input, convolution.batch].map(|length| {
        stride *= length;
        tensor_map::Axis { length, stride: stride / length, tile: DEPTH }
    });
    let im2col = Im2col {
        pixels: tile.rows,
        corners: [0, 1].map(|end| axes.map(|axis| corners(axis)[end] as i32)),
        strides: axes.map(|axis| axis.stride as u32),
    };
    let address = kernel.address(if is_gradient { Role::Output } else { Role::Input });
    let map =
        TensorMap { address, dtype, axes: lengths.into(), is_written: false, im2col: Some(im2col) };

    let of_axis = |it: Axis| {
        [it.output, it.taps, it.stride, it.dilation]
            .map(|it| it as isize)
            .into_iter()
            .chain([it.padding])
    };
    let arguments =
        axes.into_iter().flat_map(of_axis).chain([channels as isize, features as isize]);
    let kind = if is_gradient { "ImagePatches<true>" } else { "ImagePatches<false>" };
    let taps = convolution.places(Role::Weights);
    Operands {
        left: Left { map, kind, arguments: arguments.collect() },
        weights: kernel.address(Role::Weights),
        weights_shape: [convolution.features, taps * convolution.channels],
        weights_stride: taps * convolution.channels,
        is_k_major: !is_gradient,
        steps: taps * channels / DEPTH,
        bias: None,
    }
}
