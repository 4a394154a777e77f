//! Which fused values a later kernel computes again, in place of a store and a load.
//!
//! A value qualifies if it is cheap, and comes from one or two full-size buffers that together are no
//! larger. That is why the backward pass of GELU needs only its input, and a 16-bit norm's stores no
//! float32 terms for its weight's gradient.

use super::Builder;
use super::group::{FusedOp, Remat};
use crate::layout::{AccessPattern, Operand};
use crate::program::BufferOrigin;
use weir_ir::{BinaryOp, DType, UnaryOp};

/// The most work that is done again, counted in additions.
const MAX_COST: u32 = 24;
/// The same for a single number, which every thread of a GPU works out for itself.
const MAX_UNIFORM_COST: u32 = 6;

fn cost(op: FusedOp) -> u32 {
    use {BinaryOp::*, UnaryOp::*};
    match op {
        FusedOp::Reduce(..) | FusedOp::RandomWord => MAX_COST + 1,
        FusedOp::Unary(Abs | Neg | Sign | Not | Floor | Ceil | Round | Trunc) => 1,
        FusedOp::Binary(Pow | FloorDiv | Rem | Atan2 | LogAddExp) => 12,
        FusedOp::Unary(_) => 5,
        _ => 1,
    }
}

impl Builder {
    /// What it would take to compute `op` of operands that give `count` elements again.
    pub(super) fn remat_of(
        &self,
        op: FusedOp,
        dtype: DType,
        operands: &[Operand],
        count: usize,
        layout: Option<&AccessPattern>,
    ) -> Option<Remat> {
        let mut remat = Remat { cost: cost(op), sources: [None; 2] };
        for operand in operands {
            let buffer = &self.buffers[operand.buffer];
            let producer = self.producer(operand.buffer);
            let is_whole = buffer.elements == count;
            let is_aligned = is_whole && producer.is_some_and(|it| it.is_read_in_order_by(operand));
            let is_sequential = operand.is_in_order()
                || layout == Some(&operand.pattern) && operand.offset.is_zero();
            let sources = match producer.and_then(|producer| producer.remat) {
                Some(inner) if !buffer.stored && (is_aligned || buffer.elements == 1) => {
                    remat.cost += inner.cost;
                    inner.sources
                }
                _ if matches!(buffer.origin, BufferOrigin::Scalar(_) | BufferOrigin::Iota) => {
                    continue;
                }
                _ if count == 1 || operand.pattern.broadcasts() => continue,
                _ if is_aligned || is_whole && is_sequential => [Some(operand.buffer), None],
                _ => return None,
            };
            for source in sources.into_iter().filter(Option::is_some) {
                *remat.sources.iter_mut().find(|it| it.is_none() || **it == source)? = source;
            }
        }
        let read =
            remat.sources.iter().flatten().map(|&it| self.buffers[it].dtype.size()).sum::<usize>();
        // A CPU would pay more for the arithmetic than for the store.
        let is_cheap = remat.sources[1].is_none() || !self.target.is_host && count > 1;
        let most = if count == 1 { MAX_UNIFORM_COST } else { MAX_COST };
        (is_cheap && remat.cost <= most && read <= dtype.size()).then_some(remat)
    }
}
