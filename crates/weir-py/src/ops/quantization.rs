//! Quantized matrices, and matmul with them.

use crate::args::{DTypeArg, Error, Result};
use crate::array::ArrayArg;
use weir::Array;
use weir::ops::Picks;
use weir::quantization::{self, Format, Mode, Quantized};

/// The format that the arguments of the function `name` give.
fn format(name: &str, group_size: Option<i32>, bits: Option<i32>, mode: &str) -> Result<Format> {
    let Some(mode) = Mode::ALL.into_iter().find(|known| known.name() == mode) else {
        let known = Mode::ALL.map(Mode::name).join(", ");
        return Err(Error::value(format!(
            "[{name}] Invalid quantization mode '{mode}'. The modes are {known}."
        )));
    };
    let usual = mode.default_format();
    let group_size = group_size.unwrap_or(usual.group_size.into());
    let bits = bits.unwrap_or(usual.bits.into());
    match (bits.try_into(), group_size.try_into()) {
        (Ok(bits), Ok(group_size)) => Ok(Format { mode, bits, group_size }),
        _ => Err(Error::value(format!(
            "[{name}] No mode has {bits} bits in groups of {group_size}."
        ))),
    }
}

fn quantized(
    (words, scales, biases): (ArrayArg, ArrayArg, Option<ArrayArg>),
    global_scale: Option<ArrayArg>,
    format: Format,
) -> Quantized {
    let [biases, global_scale] = [biases, global_scale].map(|array| array.map(|array| array.0));
    Quantized { words: words.0, scales: scales.0, biases, global_scale, format }
}

fn both<'a>(name: &str, scales: [&'a Option<ArrayArg>; 2]) -> Result<Option<[&'a Array; 2]>> {
    match scales {
        [Some(of_x), Some(of_w)] => Ok(Some([of_x, of_w])),
        [None, None] => Ok(None),
        _ => Err(Error::value(format!("[{name}] Takes both global scales, or neither."))),
    }
}

functions! {
    /// Packs groups of neighbours along the last axis. Gives uint32 words, the groups' scales and,
    /// in the `affine` mode, their biases.
    ///
    /// `affine` takes 1 to 6 or 8 bits (by default 4) in groups of 32, 64 (the default) or 128.
    /// `mxfp4` and `mxfp8` have groups of 32, and `nvfp4` has groups of 16. For `nvfp4`,
    /// `global_scale` is the largest magnitude that the matrix can hold.
    fn quantize(
        w: ArrayArg, group_size: Option<i32>, bits: Option<i32>, mode: &str,
        global_scale: Option<ArrayArg>
    ) [w, /, group_size = None, bits = None, mode = "affine", *, global_scale = None] = {
        let format = format("quantize", group_size, bits, mode)?;
        quantization::quantize(&w, format, global_scale.as_deref())
            .map(|w| [w.words, w.scales].into_iter().chain(w.biases).collect::<Vec<_>>())
    };
    /// The numbers that the results of `quantize` stand for. By default they have the dtype of the
    /// scales in the `affine` mode, else float32 with a global scale and bfloat16 without.
    fn dequantize(
        w: ArrayArg, scales: ArrayArg, biases: Option<ArrayArg>, group_size: Option<i32>,
        bits: Option<i32>, mode: &str, global_scale: Option<ArrayArg>, dtype: Option<DTypeArg>
    ) [
        w, /, scales, biases = None, group_size = None, bits = None, mode = "affine",
        global_scale = None, dtype = None, *
    ] = {
        let format = format("dequantize", group_size, bits, mode)?;
        let w = quantized((w, scales, biases), global_scale, format);
        quantization::dequantize(&w, dtype.map(|dtype| dtype.0))
    };
    /// `x @ w.T`, or `x @ w` if not `transpose`, for a `w` that `quantize` has packed.
    fn quantized_matmul(
        x: ArrayArg, w: ArrayArg, scales: ArrayArg, biases: Option<ArrayArg>, transpose: bool,
        group_size: Option<i32>, bits: Option<i32>, mode: &str
    ) [
        x, w, /, scales, biases = None, transpose = true, group_size = None, bits = None,
        mode = "affine", *
    ] = {
        let format = format("quantized_matmul", group_size, bits, mode)?;
        quantization::quantized_matmul(&x, &quantized((w, scales, biases), None, format), transpose)
    };
    /// `quantized_matmul` of matrices that indices choose from two flattened stacks.
    /// `global_scale` has one element for each matrix of `w`.
    fn gather_qmm(
        x: ArrayArg, w: ArrayArg, scales: ArrayArg, biases: Option<ArrayArg>,
        lhs_indices: Option<ArrayArg>, rhs_indices: Option<ArrayArg>, transpose: bool,
        group_size: Option<i32>, bits: Option<i32>, mode: &str, global_scale: Option<ArrayArg>,
        sorted_indices: bool
    ) [
        x, w, /, scales, biases = None, lhs_indices = None, rhs_indices = None, transpose = true,
        group_size = None, bits = None, mode = "affine", global_scale = None, *,
        sorted_indices = false
    ] = {
        let format = format("gather_qmm", group_size, bits, mode)?;
        let (left, right) = (lhs_indices.as_deref(), rhs_indices.as_deref());
        let w = quantized((w, scales, biases), global_scale, format);
        quantization::gather_qmm(&x, &w, transpose, Picks { left, right, sorted: sorted_indices })
    };
    /// `x @ w.T`, with both rounded to `nvfp4`, `mxfp4` or `mxfp8`. `w` may be packed already, with
    /// its `scales`. Derivatives ignore the rounding.
    fn qqmm(
        x: ArrayArg, w: ArrayArg, scales: Option<ArrayArg>, group_size: Option<i32>,
        bits: Option<i32>, mode: &str, global_scale_x: Option<ArrayArg>,
        global_scale_w: Option<ArrayArg>
    ) [
        x, w, scales = None, group_size = None, bits = None, mode = "nvfp4", global_scale_x = None,
        global_scale_w = None, *
    ] = {
        let global_scales = both("qqmm", [&global_scale_x, &global_scale_w])?;
        let format = format("qqmm", group_size, bits, mode)?;
        quantization::qqmm(&x, &w, scales.as_deref(), format, global_scales)
    };
    /// `qqmm` of matrices that indices choose from two flattened stacks.
    fn gather_qqmm(
        x: ArrayArg, w: ArrayArg, scales: Option<ArrayArg>, lhs_indices: Option<ArrayArg>,
        rhs_indices: Option<ArrayArg>, group_size: Option<i32>, bits: Option<i32>, mode: &str,
        global_scale_x: Option<ArrayArg>, global_scale_w: Option<ArrayArg>, sorted_indices: bool
    ) [
        x, w, /, scales = None, lhs_indices = None, rhs_indices = None, group_size = None,
        bits = None, mode = "nvfp4", global_scale_x = None, global_scale_w = None, *,
        sorted_indices = false
    ] = {
        let global_scales = both("gather_qqmm", [&global_scale_x, &global_scale_w])?;
        let format = format("gather_qqmm", group_size, bits, mode)?;
        let (left, right) = (lhs_indices.as_deref(), rhs_indices.as_deref());
        let picks = Picks { left, right, sorted: sorted_indices };
        quantization::gather_qqmm(&x, &w, scales.as_deref(), format, global_scales, picks)
    };
}
