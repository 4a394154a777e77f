//! Attention that is composed of other ops, for what its kernels do not give.

use super::masked_product::MaskedProduct;
use crate::{Array, DType, Result, ops};
use weir_ir::attention::{FAR, Lengths, Scoring};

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

/// What [`super::attention::Attend`] computes, from ordinary ops. It holds all the scores.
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
