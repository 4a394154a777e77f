//! Running reductions.

use super::reduce::widen_factors;
use super::view::Region;
use super::{Cotangents, adjoint, each_wanted, sum_over_tangents};
use crate::ops::xmuly;
use crate::primitive::{Primitive, Saved, bind};
use crate::{Array, Result, ops};
use weir_ir::{Prim, ScanOp};

/// Keeps its dtype, which is not bool.
#[derive(Clone, Copy)]
pub(crate) struct Scan {
    pub op: ScanOp,
    pub axis: usize,
    pub reverse: bool,
    pub inclusive: bool,
}

impl Scan {
    fn reversed(self) -> Scan {
        Scan { reverse: !self.reverse, ..self }
    }

    fn widen(self, a: &Array) -> Result<Array> {
        if self.op == ScanOp::Prod { widen_factors(a) } else { ops::widen(a) }
    }

    /// Moves elements `distance` places in the scan's direction, and fills with zeros.
    fn shift(self, a: &Array, distance: usize) -> Result<Array> {
        let distance = distance.min(a.shape()[self.axis]);
        let length = a.shape()[self.axis] - distance;
        let (from, to) = if self.reverse { (distance, 0) } else { (0, distance) };
        let mut region = Region::whole(a.shape());
        region.set(self.axis, to, 1, length);
        region.write(&ops::zeros_like(a)?, &ops::narrow(a, self.axis, from..from + length)?)
    }

    /// The derivatives of each step's result: by the result before it, and by its own element.
    fn slopes(self, x: &Array) -> Result<(Array, Array)> {
        let x = self.widen(x)?;
        let before = || bind(Scan { inclusive: false, ..self }, &[&x]);
        let carried = match self.op {
            ScanOp::Prod => return Ok((x.clone(), before()?)),
            ScanOp::LogAddExp => return self.softmax_slopes(&x),
            ScanOp::Max => ops::less(&x, &before()?)?,
            ScanOp::Min | ScanOp::Sum => ops::less(&before()?, &x)?,
        };
        Ok((
            ops::astype(&carried, x.dtype())?,
            ops::astype(&ops::logical_not(&carried)?, x.dtype())?,
        ))
    }

    /// Those of `logcumsumexp`, from sums that are scaled by the running maximum, as in the online
    /// softmax. Its own results would not do: beside a mask of -1e9 they have lost those sums.
    fn softmax_slopes(self, x: &Array) -> Result<(Array, Array)> {
        let fixed = ops::stop_gradient(x)?;
        let before = bind(Scan { op: ScanOp::Max, inclusive: false, ..self }, &[&fixed])?;
        let largest = ops::maximum(&before, &fixed)?;
        let scaled = |a: &Array| {
            // Equal infinities share the weight.
            let has_gap = ops::logical_or(&ops::not_equal(a, &largest)?, &ops::isfinite(a)?)?;
            let weight = ops::exp(&ops::keep(&has_gap, &(a - &largest)?)?)?;
            ops::keep(&ops::logical_not(&ops::isneginf(a)?)?, &weight)
        };
        let (decay, own) = (scaled(&before)?, scaled(x)?);
        let sums = self.recurrence(decay.clone(), own.clone())?;
        let divisor = ops::select(&sums, &sums, &Array::scalar(1, x.dtype()))?;
        Ok((((decay * self.shift(&sums, 1)?)? / &divisor)?, (own / divisor)?))
    }

    /// Solves `y[i] = carry[i] * y[i - 1] + term[i]` by doubling, which needs no division.
    fn recurrence(self, mut carry: Array, mut term: Array) -> Result<Array> {
        let mut distance = 1;
        while distance < term.shape()[self.axis] {
            term = (xmuly(&self.shift(&term, distance)?, &carry)? + term)?;
            carry = xmuly(&self.shift(&carry, distance)?, &carry)?;
            distance *= 2;
        }
        Ok(term)
    }

    /// An exclusive scan is the inclusive one, a place later.
    fn delay(self, a: &Array) -> Result<Array> {
        self.shift(a, usize::from(!self.inclusive))
    }
}

impl Primitive for Scan {
    fn takes_integers(&self) -> bool {
        true
    }

    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        let Scan { op, axis, reverse, inclusive } = *self;
        let wide = self.widen(inputs[0])?;
        let prim = Prim::Scan { op, axis: axis as u8, reverse, inclusive };
        let result = Array::record(prim, &[], &[&wide], wide.shape().into(), wide.dtype())?;
        ops::astype(&result, inputs[0].dtype())
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        let back = self.reversed();
        each_wanted(wanted, |_| {
            if self.op == ScanOp::Sum {
                return bind(back, &[cotangent]);
            }
            let (carry, own) = self.slopes(&saved.inputs[0])?;
            adjoint(cotangent, |t| {
                xmuly(&back.recurrence(back.shift(&carry, 1)?, back.delay(t)?)?, &own)
            })
        })
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        sum_over_tangents(tangents, |_, t| {
            if self.op == ScanOp::Sum {
                return bind(*self, &[t]);
            }
            let (carry, own) = self.slopes(&saved.inputs[0])?;
            self.delay(&self.recurrence(carry, xmuly(t, &own)?)?)
        })
    }

    fn batch(&self, inputs: &[Array], _batched: &[bool]) -> Result<Array> {
        bind(Scan { axis: self.axis + 1, ..*self }, &[&inputs[0]])
    }

    fn saves_input(&self, _index: usize, _wanted: &[bool]) -> bool {
        self.op != ScanOp::Sum
    }
}
