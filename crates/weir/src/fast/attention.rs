//! Scaled dot-product attention (SDPA): its checks, and the form that is composed of other ops.

use crate::primitives::attention::Attend;
use crate::primitives::bind_all;
use crate::primitives::masked_product::MaskedProduct;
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

/// Whether each query sees each key, unless all do.
fn seen(
    scoring: Scoring,
    [queries, keys]: [usize; 2],
    mask: Option<&Array>,
) -> Result<Option<Array>> {
    let own = keys as isize - queries as isize;
    let up_to = |diagonal: isize| ops::tri(queries, keys, own + diagonal, DType::Bool);
    let mut parts = match mask {
        Some(mask) if mask.dtype() == DType::Bool => vec![Ok(mask.clone())],
        Some(mask) => vec![ops::logical_not(&ops::isneginf(mask)?)],
        None => vec![],
    };
    if scoring.window_right < FAR {
        parts.push(up_to(scoring.window_right as isize));
    }
    if scoring.window_left < FAR {
        parts.push(ops::logical_not(&up_to(-(scoring.window_left as isize))?));
    }
    parts.into_iter().reduce(|a, b| ops::logical_and(&a?, &b?)).transpose()
}

fn weights(scores: Array, sinks: Option<&Array>) -> Result<Array> {
    let Some(sinks) = sinks else { return ops::softmax(&scores, Some(&[-1])) };
    let (rows, keys) = (&scores.shape()[..3], scores.shape()[3]);
    let sinks = ops::broadcast_to(sinks, &[rows, &[1]].concat())?;
    let all = ops::softmax(&ops::concatenate(&[scores, sinks], Some(-1))?, Some(&[-1]))?;
    ops::narrow(&all, 3, 0..keys)
}

/// What [`Attend`] computes, from ordinary ops. It holds all the scores.
pub(crate) fn composed(scoring: Scoring, inputs: &[Array]) -> Result<Array> {
    let (q, k, v) = (&inputs[0], &inputs[1], &inputs[2]);
    let mask = inputs.get(3).filter(|_| scoring.has_mask);
    let sinks = inputs.last().filter(|_| scoring.has_sinks);
    let (heads, queries, kv_heads) = (q.shape()[1], q.shape()[2], k.shape()[1]);
    let by_kv_head = |a: &Array| ops::splice(a, 1..3, &[kv_heads, heads / kv_heads * queries]);
    let by_head = |a: &Array| ops::splice(a, 1..3, &[heads, queries]);
    let scaled = by_kv_head(&(ops::widen(q)? * f64::from_bits(scoring.scale))?)?;
    let (k, v) = (&ops::widen(k)?, &ops::widen(v)?);
    let out = match seen(scoring, [queries, k.shape()[2]], mask)? {
        None => {
            let scores = by_head(&ops::matmul(&scaled, &ops::matrix_transpose(k)?)?)?;
            ops::matmul(&by_kv_head(&weights(scores, sinks)?)?, v)?
        }
        Some(seen) => {
            let shape = Lengths::of(q.shape(), k.shape(), v.shape()).scores_shape();
            let pairs = by_kv_head(&ops::broadcast_to(&seen, &shape)?)?;
            let mut scores = by_head(&MaskedProduct::Scores.of(&scaled, k, &pairs)?)?;
            if let Some(mask) = mask.filter(|mask| mask.dtype() != DType::Bool) {
                scores = (scores + mask)?;
            }
            // What is hidden may be a NaN, among the scores and again among the weights.
            let hidden = Array::scalar(f64::NEG_INFINITY, scores.dtype());
            let weights =
                ops::keep(&seen, &weights(ops::select(&seen, &scores, &hidden)?, sinks)?)?;
            MaskedProduct::Weighted.of(&by_kv_head(&weights)?, v, &pairs)?
        }
    };
    ops::astype(&by_head(&out)?, q.dtype())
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
