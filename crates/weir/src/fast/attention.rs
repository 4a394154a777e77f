//! Scaled dot-product attention (SDPA): its checks, and the choice of its form.

use crate::primitives::attention::Attend;
use crate::primitives::bind_all;
use crate::primitives::composed_attention::composed;
use crate::{Array, DType, Result, device, ops};
use weir_ir::attention::{FAR, Lengths, Scoring};
use weir_ir::invalid;

const NAME: &str = "scaled_dot_product_attention";

/// Which keys each query may see.
#[derive(Clone, Debug, Default)]
pub enum Mask {
    /// All of them.
    #[default]
    None,
    /// Those up to its own position. The last query stands at the last key.
    Causal,
    /// Bools that allow a score, or numbers to add to it. They broadcast to the scores,
    /// `[batch, heads, queries, keys]`.
    Array(Array),
}

/// The settings of [`scaled_dot_product_attention`].
#[derive(Clone, Debug)]
pub struct Attention {
    /// Multiplies the scores.
    pub scale: f64,
    pub mask: Mask,
    /// Hides the keys that lie this many positions or more before a query.
    pub window: Option<usize>,
    /// For each head, one more score that takes a share of the weight and has no value.
    pub sinks: Option<Array>,
}

/// Checks the arguments, and gives the result's dtype.
fn check(q: &Array, k: &Array, v: &Array, options: &Attention) -> Result<DType> {
    let scores = match (q.shape(), k.shape(), v.shape()) {
        (
            &[batch, heads, queries, head_dim],
            &[k_batch, kv_heads, keys, k_head_dim],
            &[_, _, _, _],
        ) if [k_batch, k_head_dim] == [batch, head_dim]
            && v.shape()[..3] == k.shape()[..3]
            && kv_heads > 0
            && heads.is_multiple_of(kv_heads) =>
        {
            [batch, heads, queries, keys]
        }
        _ => {
            return Err(invalid!(
                "[{NAME}] Takes shapes (B, H, L, D), (B, G, S, D) and (B, G, S, E), where G \
                 divides H, but got {q:?}, {k:?} and {v:?}."
            ));
        }
    };
    let dtype = ops::common(q, k).promote(v.dtype());
    ops::check_float(NAME, dtype)?;
    let check_promotes = |what: &str, a: &Array| match a.dtype().promote(dtype) == dtype {
        true => Ok(()),
        false => Err(invalid!("[{NAME}] The {what} must promote to {dtype}, but got {a:?}.")),
    };
    if let Mask::Array(mask) = &options.mask {
        ops::check_broadcast(NAME, mask.shape(), &scores)?;
        check_promotes("mask", mask)?;
    }
    if let Some(sinks) = &options.sinks {
        check_promotes("sinks", sinks)?;
        if sinks.shape() != [scores[1]] {
            return Err(invalid!("[{NAME}] Needs {} sinks, not {sinks:?}.", scores[1]));
        }
    }
    if options.window == Some(0) {
        return Err(invalid!("[{NAME}] A window must hold at least one key."));
    }
    Ok(dtype)
}

fn has_kernel(q: &Array, k: &Array, v: &Array) -> bool {
    let n = Lengths::of(q.shape(), k.shape(), v.shape());
    [q, k, v].iter().all(|operand| operand.size() > 0)
        && device::target_has(|target| {
            (target.float64 || q.dtype() != DType::F64)
                && n.head_dim.max(n.value_dim) <= target.max_attention_head_dim
                && n.rows().max(n.keys) <= target.max_attention_length
        })
}

/// `softmax(scale * q @ kᵀ) @ v`, of arrays shaped `[batch, heads, positions, features]`. Keys and
/// values may have fewer heads, each shared by neighbouring query heads (grouped-query attention).
///
/// Like FlashAttention, it and its gradient never hold all the scores. The exceptions are the
/// gradient of a mask, forward or higher derivatives, and on a GPU a head_dim over 256 or a
/// gradient in float64.
pub fn scaled_dot_product_attention(
    q: &Array,
    k: &Array,
    v: &Array,
    options: &Attention,
) -> Result<Array> {
    let dtype = check(q, k, v, options)?;
    let mut inputs =
        [q, k, v].into_iter().map(|a| ops::astype(a, dtype)).collect::<Result<Vec<_>>>()?;
    if let Mask::Array(mask) = &options.mask {
        let dtype = if mask.dtype() == DType::Bool { DType::Bool } else { dtype };
        inputs.push(ops::with_rank(&ops::astype(mask, dtype)?, 4)?);
    }
    if let Some(sinks) = &options.sinks {
        inputs.push(ops::reshape_to(&ops::astype(sinks, dtype)?, &[1, sinks.size(), 1, 1])?);
    }
    let scoring = Scoring {
        scale: options.scale.to_bits(),
        window_right: if matches!(options.mask, Mask::Causal) { 0 } else { FAR },
        window_left: options.window.map_or(FAR, |window| window.min(FAR)),
        has_mask: matches!(options.mask, Mask::Array(_)),
        has_sinks: options.sinks.is_some(),
        has_mask_gradient: false,
    };
    match has_kernel(&inputs[0], k, v) {
        true => bind_all(Attend(scoring), &inputs),
        false => composed(scoring, &inputs),
    }
}
