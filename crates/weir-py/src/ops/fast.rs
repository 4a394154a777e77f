//! `weir.core.fast`.

use super::count;
use crate::array::{ArrayArg, ArrayLike};
use crate::error::{Error, Result};
use pyo3::prelude::*;
use pyo3::types::PyString;
use weir::Scalar;
use weir::fast::{self, Attention, Mask, Offset, Periods, Rope};

fn attention_mask(mask: Option<&Bound<'_, PyAny>>) -> Result<Mask> {
    let Some(mask) = mask else { return Ok(Mask::None) };
    match mask.cast::<PyString>() {
        Ok(name) if name == "causal" => Ok(Mask::Causal),
        Ok(name) => Err(Error::value(format!(
            "[scaled_dot_product_attention] The only named mask is 'causal', not '{name}'."
        ))),
        Err(_) => match mask.extract()? {
            ArrayLike::Scalar(_) => Err(Error::expected("an array or 'causal'", mask)),
            array => array.array().map(Mask::Array),
        },
    }
}

functions! {
    /// Gives the last axis mean 0 and variance 1, then applies the weight and the bias, if any.
    fn layer_norm(x: ArrayArg, weight: Option<ArrayArg>, bias: Option<ArrayArg>, eps: f64)
        [x, weight, bias, eps, *] = fast::layer_norm(&x, weight.as_deref(), bias.as_deref(), eps);
    /// Gives the last axis a mean square of 1, then applies the weight, if any.
    fn rms_norm(x: ArrayArg, weight: Option<ArrayArg>, eps: f64) [x, weight, eps, *] =
        fast::rms_norm(&x, weight.as_deref(), eps);
    /// The float32 loss of each row of logits, given the number of its right class.
    fn cross_entropy(logits: ArrayArg, targets: ArrayArg) [logits, targets, *] =
        fast::cross_entropy(&logits, &targets);
    /// Rotates by position the first `dims` features of `[batch, ..., positions, features]`.
    /// Give either `base` or `freqs`. `offset` is the first position, or one for each of the batch.
    fn rope(
        a: ArrayArg, dims: isize, traditional: bool, base: Option<f64>, scale: f64, offset: ArrayLike,
        freqs: Option<ArrayArg>
    ) [a, dims, *, traditional, base, scale, offset, freqs = None] = {
        let periods = match (base, freqs) {
            (Some(base), None) => Periods::Base(base),
            (None, Some(freqs)) => Periods::Given(freqs.0),
            _ => return Err(Error::value("[rope] Exactly one of base and freqs must be given.")),
        };
        let offset = match offset {
            ArrayLike::Scalar(Scalar::Int(at @ 0..=0x7fff_ffff)) => Offset::Fixed(at as i32),
            offset => Offset::Array(offset.array()?),
        };
        let dims = count("rope", "dims", dims)?;
        fast::rope(&a, &Rope { dims, traditional, periods, scale }, &offset)
    };
    /// `softmax(scale * q @ k.mT + mask) @ v` on `[batch, heads, positions, features]`. Query
    /// heads may share KV heads (GQA). The mask is "causal", bools that allow, or numbers to add.
    /// `window_size` hides keys that far back or more, and `sinks` adds a score to each head.
    #[pyo3(text_signature = "(q, k, v, *, scale, window_size=-1, mask=None, \
        sinks=None, force_fused=False, stream=None)")]
    fn scaled_dot_product_attention(
        q: ArrayArg, k: ArrayArg, v: ArrayArg, scale: f64, window_size: isize,
        mask: Option<&Bound<'_, PyAny>>, sinks: Option<ArrayArg>, force_fused: bool
    ) [q, k, v, *, scale, window_size = -1, mask = None, sinks = None, force_fused = false] = {
        // weir chooses the kernels, and the choice changes nothing else.
        let _ = force_fused;
        let window = match window_size {
            -1 => None,
            size => Some(count("scaled_dot_product_attention", "window_size", size)?),
        };
        let (mask, sinks) = (attention_mask(mask)?, sinks.map(|sinks| sinks.0));
        fast::scaled_dot_product_attention(&q, &k, &v, &Attention { scale, mask, window, sinks })
    };
    /// Runs the gated delta rule over `[batch, time, heads, features]`, and gives the outputs and
    /// the last state. Where `mask` is false, a step gives zeros and keeps the state.
    fn gated_delta_update(
        q: ArrayArg, k: ArrayArg, v: ArrayArg, gamma: ArrayArg, beta: ArrayArg,
        initial_state: Option<ArrayArg>, mask: Option<ArrayArg>
    ) [q, k, v, gamma, beta, initial_state = None, mask = None] = {
        let (state, mask) = (initial_state.as_deref(), mask.as_deref());
        fast::gated_delta_update([&q, &k, &v], &gamma, &beta, state, mask)
            .map(|(outputs, state)| vec![outputs, state])
    };
}
