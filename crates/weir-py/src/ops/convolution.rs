//! Convolutions.

use super::IntOrList;
use crate::args::{Error, Ints, Result, try_extract};
use crate::array::ArrayArg;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use weir::Array;
use weir::ops::{self, ConvOptions, ConvolveMode};

/// An integer for each of `N` axes, or one for all of them.
struct PerAxis<const N: usize>([isize; N]);

impl<const N: usize> FromPyObject<'_, '_> for PerAxis<N> {
    type Error = Error;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<Self> {
        match object.extract()? {
            IntOrList::Int(value) => Ok(PerAxis([value; N])),
            IntOrList::List(values) => Ok(PerAxis(values[..].try_into().map_err(|_| {
                PyTypeError::new_err(format!("Takes one integer or {N}, not {}.", values.len()))
            })?)),
        }
    }
}

/// The padding on both sides of each axis, or that before and that after.
enum Padding {
    Even(Ints),
    Uneven([Vec<isize>; 2]),
}

impl FromPyObject<'_, '_> for Padding {
    type Error = Error;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<Padding> {
        let padding = match try_extract(&object)? {
            Some(even) => Some(Padding::Even(even)),
            None => try_extract::<Vec<_>>(&object)?
                .and_then(|sides| sides.try_into().ok().map(Padding::Uneven)),
        };
        padding.ok_or_else(|| Error::expected("integers, or two lists of them", &object))
    }
}

fn one(value: isize) -> Ints {
    Ints([value].into_iter().collect())
}

fn conv(
    input: &Array,
    weight: &Array,
    [stride, padding, kernel_dilation]: [&[isize]; 3],
    groups: isize,
) -> weir::Result<Array> {
    let padding = [padding; 2];
    let options = ConvOptions { stride, padding, kernel_dilation, groups, ..Default::default() };
    ops::conv(input, weight, &options)
}

functions! {
    /// Slides weights `(C_out, K, C_in / groups)` over an input `(N, L, C_in)`.
    fn conv1d(
        input: ArrayArg, weight: ArrayArg, stride: isize, padding: isize, dilation: isize,
        groups: isize
    ) [input, weight, /, stride = 1, padding = 0, dilation = 1, groups = 1, *] =
        conv(&input, &weight, [&[stride], &[padding], &[dilation]], groups);
    /// Slides weights `(C_out, KH, KW, C_in / groups)` over an input `(N, H, W, C_in)`.
    #[pyo3(text_signature = "(input, weight, /, stride=1, padding=0, dilation=1, groups=1, *, stream=None)")]
    fn conv2d(
        input: ArrayArg, weight: ArrayArg, stride: PerAxis<2>, padding: PerAxis<2>,
        dilation: PerAxis<2>, groups: isize
    ) [
        input, weight, /, stride = PerAxis([1; 2]), padding = PerAxis([0; 2]),
        dilation = PerAxis([1; 2]), groups = 1, *
    ] = conv(&input, &weight, [&stride.0, &padding.0, &dilation.0], groups);
    /// Slides weights `(C_out, KD, KH, KW, C_in / groups)` over an input `(N, D, H, W, C_in)`.
    #[pyo3(text_signature = "(input, weight, /, stride=1, padding=0, dilation=1, groups=1, *, stream=None)")]
    fn conv3d(
        input: ArrayArg, weight: ArrayArg, stride: PerAxis<3>, padding: PerAxis<3>,
        dilation: PerAxis<3>, groups: isize
    ) [
        input, weight, /, stride = PerAxis([1; 3]), padding = PerAxis([0; 3]),
        dilation = PerAxis([1; 3]), groups = 1, *
    ] = conv(&input, &weight, [&stride.0, &padding.0, &dilation.0], groups);
    /// Spreads an input `(N, L, C_in)` by weights `(C_out, K, C_in / groups)`. `padding` drops
    /// outputs at both ends, and `output_padding` adds some at the far end.
    fn conv_transpose1d(
        input: ArrayArg, weight: ArrayArg, stride: isize, padding: isize, dilation: isize,
        output_padding: isize, groups: isize
    ) [input, weight, /, stride = 1, padding = 0, dilation = 1, output_padding = 0, groups = 1, *] =
        ops::conv_transpose(&input, &weight, &[stride], &[padding], &[dilation], &[output_padding], groups);
    /// Like `conv_transpose1d`, for an input `(N, H, W, C_in)`.
    #[pyo3(text_signature = "(input, weight, /, stride=1, padding=0, dilation=1, output_padding=0, groups=1, *, stream=None)")]
    fn conv_transpose2d(
        input: ArrayArg, weight: ArrayArg, stride: PerAxis<2>, padding: PerAxis<2>,
        dilation: PerAxis<2>, output_padding: PerAxis<2>, groups: isize
    ) [
        input, weight, /, stride = PerAxis([1; 2]), padding = PerAxis([0; 2]),
        dilation = PerAxis([1; 2]), output_padding = PerAxis([0; 2]), groups = 1, *
    ] = ops::conv_transpose(&input, &weight, &stride.0, &padding.0, &dilation.0, &output_padding.0, groups);
    /// Like `conv_transpose1d`, for an input `(N, D, H, W, C_in)`.
    #[pyo3(text_signature = "(input, weight, /, stride=1, padding=0, dilation=1, output_padding=0, groups=1, *, stream=None)")]
    fn conv_transpose3d(
        input: ArrayArg, weight: ArrayArg, stride: PerAxis<3>, padding: PerAxis<3>,
        dilation: PerAxis<3>, output_padding: PerAxis<3>, groups: isize
    ) [
        input, weight, /, stride = PerAxis([1; 3]), padding = PerAxis([0; 3]),
        dilation = PerAxis([1; 3]), output_padding = PerAxis([0; 3]), groups = 1, *
    ] = ops::conv_transpose(&input, &weight, &stride.0, &padding.0, &dilation.0, &output_padding.0, groups);
    /// Slides weights `(C_out, ..., C_in / groups)` over an input `(N, ..., C_in)` with one to three
    /// spatial axes. `padding` may be two lists: before and after. `input_dilation` puts zeros
    /// between the inputs, and `flip` reverses the weights.
    #[pyo3(text_signature = "(input, weight, /, stride=1, padding=0, kernel_dilation=1, input_dilation=1, groups=1, flip=False, *, stream=None)")]
    fn conv_general(
        input: ArrayArg, weight: ArrayArg, stride: Ints, padding: Padding, kernel_dilation: Ints,
        input_dilation: Ints, groups: isize, flip: bool
    ) [
        input, weight, /, stride = one(1), padding = Padding::Even(one(0)),
        kernel_dilation = one(1), input_dilation = one(1), groups = 1, flip = false, *
    ] = {
        let padding = match &padding {
            Padding::Even(both) => [&both[..]; 2],
            Padding::Uneven([before, after]) => [&before[..], after],
        };
        let (stride, kernel_dilation, input_dilation) = (&*stride, &*kernel_dilation, &*input_dilation);
        let options = ConvOptions { stride, padding, kernel_dilation, input_dilation, groups, flip };
        ops::conv(&input, &weight, &options)
    };
    /// The convolution of two vectors: all of it ("full"), its middle, as long as the longer
    /// vector ("same"), or the part where they overlap wholly ("valid").
    fn convolve(a: ArrayArg, v: ArrayArg, mode: &str) [a, v, /, mode = "full", *] = {
        let mode = match mode {
            "full" => ConvolveMode::Full,
            "same" => ConvolveMode::Same,
            "valid" => ConvolveMode::Valid,
            _ => return Err(Error::value(format!(
                "[convolve] The mode is \"full\", \"same\" or \"valid\", not {mode:?}."
            ))),
        };
        ops::convolve(&a, &v, mode)
    };
}
