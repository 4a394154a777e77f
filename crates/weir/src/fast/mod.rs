//! The parts of neural networks that deserve a derivative or a kernel of their own.

mod attention;
mod cuda;
mod delta;
mod metal;
mod rope;

pub use crate::primitives::channel_norm::{Groups, channel_norm};
pub use attention::{Attention, Mask, scaled_dot_product_attention};
pub use cuda::{CudaKernel, CudaLaunch, Template, precompiled_cuda_kernel};
pub use delta::gated_delta_update;
pub use metal::MetalKernel;
pub use rope::{Offset, Periods, Rope, rope};

use crate::composite::composite;
use crate::primitive::bind;
use crate::primitives::norm::Normalize;
use crate::primitives::softmax::{ShiftedLogSumExp, TargetLogit, above_minus_infinity};
use crate::{Array, DType, Result, ops};
use smallvec::SmallVec;
use weir_ir::invalid;
use weir_ir::shape::display;

fn norm(
    centers: bool,
    x: &Array,
    weight: Option<&Array>,
    bias: Option<&Array>,
    eps: f64,
) -> Result<Array> {
    let name = if centers { "layer_norm" } else { "rms_norm" };
    let Some(&length) = x.shape().last() else {
        return Err(invalid!("[{name}] Needs at least one dimension."));
    };
    let inputs: SmallVec<[&Array; 3]> = [Some(x), weight, bias].into_iter().flatten().collect();
    if let Some(odd) = inputs[1..].iter().find(|parameter| parameter.shape() != [length]) {
        let shape = display(odd.shape());
        return Err(invalid!("[{name}] A weight or a bias has shape ({length},), not {shape}."));
    }
    // As in MLX, a bias without a weight leaves the dtype alone.
    let promoted = if weight.is_some() { &inputs[..] } else { &inputs[..1] };
    let dtype = promoted.iter().map(|input| input.dtype()).fold(DType::Bool, DType::promote);
    ops::check_float(name, dtype)?;
    let (has_weight, has_bias) = (weight.is_some(), bias.is_some());
    let normalize = Normalize { centers, has_weight, has_bias, eps, dtype };
    composite(name, &[eps.to_bits(), has_weight.into()], &inputs, |inputs| normalize.apply(inputs))
}

/// Gives the last axis mean 0 and variance 1, then scales and shifts it.
pub fn layer_norm(
    x: &Array,
    weight: Option<&Array>,
    bias: Option<&Array>,
    eps: f64,
) -> Result<Array> {
    norm(true, x, weight, bias, eps)
}

/// Gives the last axis a mean square of 1, then scales it.
pub fn rms_norm(x: &Array, weight: Option<&Array>, eps: f64) -> Result<Array> {
    norm(false, x, weight, None, eps)
}

/// The float32 loss of each row of logits, given the number of its right class.
pub fn cross_entropy(logits: &Array, targets: &Array) -> Result<Array> {
    ops::check_float("cross_entropy", logits.dtype())?;
    let (classes, rows) = match logits.shape().split_last() {
        Some((&classes, rows)) if classes > 0 && rows == targets.shape() => (classes, rows),
        _ => return Err(invalid!("[cross_entropy] {targets:?} are no targets for {logits:?}.")),
    };
    if !targets.dtype().is_integer() {
        return Err(invalid!("[cross_entropy] Targets are integers, not {}.", targets.dtype()));
    }
    // This gather checks the targets, and counts negative ones from the end.
    let checked = ops::take(&ops::iota(&[classes], ops::index_dtype(classes))?, targets, None)?;
    let (x, axes) = (ops::widen(logits)?, ops::AxisSet::one(rows.len()));
    let shift = ops::exponent_shift(&x, axes)?;
    let target_logits =
        (bind(TargetLogit, &[&x, &ops::insert_axes(&checked, rows.len(), 1)?])? - &shift)?;
    let losses =
        (above_minus_infinity(&bind(ShiftedLogSumExp(axes), &[&x, &shift])?)? - target_logits)?;
    ops::reshape_to(&ops::astype(&losses, DType::F32)?, rows)
}
