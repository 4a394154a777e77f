//! Scaled dot-product attention, as a node and as a kernel.

use crate::operand::{Access, Arg};

/// Stands for no limit in [`Scoring`].
pub const FAR: usize = 1 << 60;

/// How products of queries and keys become scores. The last query stands at the last key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scoring {
    /// The bits of an `f64`.
    pub scale: u64,
    /// The sliding window. A query sees this many keys after its own: 0 (causal) or [`FAR`].
    pub window_right: usize,
    /// And this many before it, its own included: from 1 to [`FAR`].
    pub window_left: usize,
    pub has_mask: bool,
    pub has_sinks: bool,
    /// Whether the backward pass also gives [`Backward::mask_gradient`].
    pub has_mask_gradient: bool,
}

/// The lengths of `q[batch, heads, queries, head_dim]`, `k[batch, kv_heads, keys, head_dim]` and
/// `v[batch, kv_heads, keys, value_dim]`. None is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lengths {
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub head_dim: usize,
    pub value_dim: usize,
}

impl Lengths {
    pub fn of(q: &[usize], k: &[usize], v: &[usize]) -> Lengths {
        let (kv_heads, keys, value_dim) = (k[1], k[2].min(v[2]), v[3]);
        Lengths {
            batch: q[0],
            heads: q[1],
            kv_heads,
            queries: q[2],
            keys,
            head_dim: q[3],
            value_dim,
        }
    }

    /// How many query heads share one KV head, in grouped-query attention.
    pub fn gqa_ratio(self) -> usize {
        self.heads / self.kv_heads
    }

    /// The queries that attend to one KV head. Row `r` is position `r / gqa_ratio`.
    pub fn rows(self) -> usize {
        self.queries * self.gqa_ratio()
    }

    pub fn result_shape(self) -> [usize; 4] {
        [self.batch, self.heads, self.queries, self.value_dim]
    }

    pub fn scores_shape(self) -> [usize; 4] {
        [self.batch, self.heads, self.queries, self.keys]
    }

    /// The shapes of the gradients of the queries, the keys and the values, and of each query's share
    /// of the sinks'.
    pub fn gradients(self) -> [[usize; 4]; 4] {
        let Lengths { batch, heads, kv_heads, queries, keys, head_dim, value_dim } = self;
        [
            [batch, heads, queries, head_dim],
            [batch, kv_heads, keys, head_dim],
            [batch, kv_heads, keys, value_dim],
            [batch, heads, queries, 1],
        ]
    }
}

/// `out = softmax(scores) @ v` or its gradients, in `F16`, `BF16` or `F32`, summed in `F32`.
/// A device that has `F64` also takes that, but only the host has its gradients.
///
/// A key that is masked out, by `false` or by `-inf`, has no weight. A query that sees no key gives
/// zeros, and adds nothing to any gradient.
///
/// Each access has four strides, and the last is 1 except in the mask and the sinks. A row of `out`
/// has the same bits however the queries are chunked, and whatever padding the mask hides. On CUDA,
/// though, the queries of one call share an order where the mask slides or has holes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub scoring: Scoring,
    pub lengths: Lengths,
    /// How many keys are in use, from 1 to `lengths.keys`.
    pub used_keys: Arg,
    pub q: Access,
    pub k: Access,
    pub v: Access,
    /// Over `[batch, heads, queries, keys]`: bools that allow a score, or numbers to add to it.
    pub mask: Option<Access>,
    /// For each batch and head, one more score that has no value.
    pub sinks: Option<Access>,
    /// Written, or read if there is a `backward`.
    pub out: Access,
    pub backward: Option<Backward>,
}

/// What makes a kernel attention's backward pass. All the keys are in use.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Backward {
    pub cotangent: Access,
    /// See [`Lengths::gradients`].
    pub gradients: [Access; 4],
    /// The gradient of each score, contiguous. Only for [`crate::Target::attention_mask_gradient`].
    pub mask_gradient: Option<Access>,
}

impl Attention {
    /// See [`crate::kernel::Kernel::work`].
    pub fn work(&self) -> usize {
        let (n, size) = (self.lengths, self.q.dtype.size());
        let elements = (n.batch * n.kv_heads * n.keys).saturating_mul(n.head_dim + n.value_dim);
        let passes = if self.backward.is_some() { 4 } else { 1 };
        elements.saturating_mul(passes * (size + n.rows() / if size == 2 { 32 } else { 4 }))
    }
}
