//! Layer normalization and RMS normalization of the last axis.
//!
//! Sums are taken as in [`super::moments`], so that no finite row overflows.

use super::moments::{Mean, needs_scaling, plain_mean, scaled};
use super::{Cotangents, align_batches, bind_all, each_wanted, sum_over_tangents};
use crate::composite::composite;
use crate::ops::{AxisSet, xmuly};
use crate::primitive::{Primitive, Saved, bind};
use crate::{Array, DType, Result, ops};
use smallvec::SmallVec;

/// Inputs: the array, its weight and its bias if it has them, then its row statistics.
///
/// The statistics spare the backward pass its two reductions. The derivative by the array includes
/// their share, so they get none here. A second derivative goes through their own rules.
#[derive(Clone, Copy)]
pub(crate) struct Normalize {
    /// Whether the mean is subtracted first.
    pub centers: bool,
    pub has_weight: bool,
    pub has_bias: bool,
    pub eps: f64,
    pub dtype: DType,
}

/// Rules compute this again from the input, which costs less than keeping it.
struct Normalized {
    values: Array,
    /// One over the standard deviation of the rows, as they were scaled.
    inverse_std: Array,
    /// What the rows were multiplied by.
    scale: Option<Array>,
    /// Whether the product of those two may be subnormal, which some GPUs take for 0.
    may_vanish: bool,
}

impl Normalized {
    /// One over the standard deviation of the input's rows.
    fn slope(&self) -> Result<Array> {
        self.scale.iter().try_fold(self.inverse_std.clone(), |slope, scale| slope * scale)
    }
}

fn last_axis(a: &Array) -> AxisSet {
    AxisSet::one(a.ndim() - 1)
}

fn row_mean(a: &Array) -> Result<Array> {
    plain_mean(a, last_axis(a))
}

/// `x * scale - mean` in float32 if `centering` is `[scale, mean]`, or just `x` if it is empty.
fn centered(x: &Array, centering: &[&Array]) -> Result<Array> {
    let x = ops::astype(x, DType::F32)?;
    if let [scale, mean] = *centering { (x * scale)? - mean } else { Ok(x) }
}

/// `rsqrt(mean(c²) + eps)` in float32, where `c` is [`centered`] of the inputs. Like a variance, it
/// has no derivative through the mean.
#[derive(Clone, Copy)]
struct InverseStd {
    eps: f64,
}

impl InverseStd {
    /// `t` times the derivative by each element.
    fn scale(saved: &Saved, t: &Array) -> Result<Array> {
        let inputs: SmallVec<[&Array; 3]> = saved.inputs.iter().collect();
        let normalized = Normalize::from_statistics(inputs[0], &inputs[1..], saved.output)?;
        let length = last_axis(inputs[0]).count(inputs[0].shape()) as f64;
        let t = xmuly(&xmuly(&(t / -length)?, saved.output)?, &normalized.slope()?)?;
        xmuly(&t, &normalized.values)
    }
}

impl Primitive for InverseStd {
    fn takes_integers(&self) -> bool {
        true
    }

    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        composite("inverse deviation", &[self.eps.to_bits()], inputs, |inputs| {
            let wide = match inputs {
                [x] => ops::widen_fully(x)?,
                _ => ops::widen_fully(&centered(inputs[0], &inputs[1..])?)?,
            };
            ops::astype(&ops::rsqrt(&(row_mean(&ops::square(&wide)?)? + self.eps)?)?, DType::F32)
        })
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        each_wanted(&wanted[..1], |_| Self::scale(saved, cotangent))
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        sum_over_tangents(&tangents[..1], |_, t| {
            ops::sum(&Self::scale(saved, t)?, Some(&[-1]), true)
        })
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        bind_all(*self, &align_batches(inputs, batched)?)
    }

    fn saves_output(&self) -> bool {
        true
    }
}

impl Normalize {
    /// Normalizes the first of `operands`. The others are the weight and the bias.
    pub fn apply(self, operands: &[&Array]) -> Result<Array> {
        let x = operands[0];
        if self.dtype == DType::F64 || needs_scaling(x) {
            return bind(self, operands);
        }
        let (mut centering, mut eps) = (SmallVec::<[Array; 2]>::new(), self.eps);
        if self.centers {
            // Halved, the distance between any two floats fits.
            let half = Array::scalar(0.5, DType::F32);
            let mean = (bind(Mean { axes: last_axis(x), dtype: DType::F32 }, &[x])? * &half)?;
            centering.extend([half, mean]);
            eps /= 4.0;
        }
        let inputs: SmallVec<[&Array; 3]> = [x].into_iter().chain(&centering).collect();
        let inverse_std = bind(InverseStd { eps }, &inputs)?;
        let inputs = operands.iter().copied().chain(&centering).chain([&inverse_std]);
        bind(self, &inputs.collect::<SmallVec<[&Array; 6]>>())
    }

    fn operand_count(self) -> usize {
        1 + usize::from(self.has_weight) + usize::from(self.has_bias)
    }

    fn widen(self, a: &Array) -> Result<Array> {
        ops::astype(a, self.dtype.accumulator())
    }

    fn from_statistics(x: &Array, centering: &[&Array], inverse_std: &Array) -> Result<Normalized> {
        let values = xmuly(&centered(x, centering)?, inverse_std)?;
        let scale = centering.first().copied().cloned();
        Ok(Normalized { values, inverse_std: inverse_std.clone(), scale, may_vanish: false })
    }

    /// Without statistics among the inputs, there is no wider float, and each row is scaled.
    fn normalize(self, inputs: &[&Array]) -> Result<Normalized> {
        if let [centering @ .., inverse_std] = &inputs[self.operand_count()..] {
            return Normalize::from_statistics(inputs[0], centering, inverse_std);
        }
        let x = self.widen(inputs[0])?;
        let (x, unit) = scaled(&x, last_axis(&x), self.centers, self.eps.sqrt())?;
        let (x, scale) = (self.center(x)?, (1.0 / unit)?);
        let eps = ((&scale * self.eps)? * &scale)?;
        let inverse_std = ops::rsqrt(&(row_mean(&ops::square(&x)?)? + eps)?)?;
        let values = xmuly(&x, &inverse_std)?;
        Ok(Normalized { values, inverse_std, scale: Some(scale), may_vanish: true })
    }

    fn normalize_saved(self, saved: &Saved) -> Result<Normalized> {
        self.normalize(&saved.inputs.iter().collect::<SmallVec<[&Array; 6]>>())
    }

    fn center(self, a: Array) -> Result<Array> {
        if self.centers { &a - row_mean(&a)? } else { Ok(a) }
    }

    fn weigh(self, a: Array, weight: Option<&Array>) -> Result<Array> {
        match weight {
            Some(weight) if self.has_weight => a * self.widen(weight)?,
            _ => Ok(a),
        }
    }

    /// The Jacobian of [`Normalize::normalize`], which is symmetric, times `t`.
    fn project(self, normalized: &Normalized, t: Array) -> Result<Array> {
        let last = normalized.scale.as_ref().filter(|_| normalized.may_vanish);
        let slope =
            if last.is_some() { normalized.inverse_std.clone() } else { normalized.slope()? };
        let inputs = [&t, &normalized.values, &slope];
        let projected = composite("norm's Jacobian", &[self.centers.into()], &inputs, |inputs| {
            let (t, values, slope) = (inputs[0], inputs[1], inputs[2]);
            let along = xmuly(&row_mean(&xmuly(t, values)?)?, values)?;
            xmuly(&(self.center(t.clone())? - along)?, slope)
        })?;
        last.into_iter().try_fold(projected, |projected, scale| projected * scale)
    }
}

impl Primitive for Normalize {
    fn takes_integers(&self) -> bool {
        true
    }

    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        let mut result = self.weigh(self.normalize(inputs)?.values, inputs.get(1).copied())?;
        if self.has_bias {
            result = (result + self.widen(inputs[self.operand_count() - 1])?)?;
        }
        ops::astype(&result, self.dtype)
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        let (normalized, t) = (self.normalize_saved(saved)?, self.widen(cotangent)?);
        each_wanted(&wanted[..self.operand_count()], |index| match index {
            0 => self.project(&normalized, self.weigh(t.clone(), saved.inputs.get(1))?),
            1 if self.has_weight => xmuly(&t, &normalized.values),
            _ => Ok(t.clone()),
        })
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        let normalized = self.normalize_saved(saved)?;
        sum_over_tangents(&tangents[..self.operand_count()], |index, t| match index {
            0 => self.weigh(self.project(&normalized, self.widen(t)?)?, saved.inputs.get(1)),
            1 if self.has_weight => xmuly(t, &normalized.values),
            _ => Ok(t.clone()),
        })
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        bind_all(*self, &align_batches(inputs, batched)?)
    }

    fn saves_input(&self, index: usize, wanted: &[bool]) -> bool {
        index == 0 || index >= self.operand_count() || index == 1 && self.has_weight && wanted[0]
    }
}
