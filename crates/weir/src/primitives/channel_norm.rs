//! Batch, instance and group normalization, with channels on the last axis.
//!
//! Sums are taken by channel and then pooled over each group, so every pass runs along whole rows.
//! A channel has one weight, so the gradient needs only two such sums, and a second pass.

use super::moments::Mean;
use super::reduce::reduce;
use super::{Cotangents, align_batches, bind_all, each_wanted, sum_over_tangents};
use crate::composite::composite;
use crate::ops::{self, AxisSet, xmuly};
use crate::primitive::{Primitive, Saved, bind};
use crate::{Array, DType, Result};
use weir_ir::ReduceOp::{self, Max, Min, Sum};
use weir_ir::invalid;
use weir_ir::shape::display;

/// Numbers up to its reciprocal have squares that fit float32 with room to spare.
const SAFE_SCALE: f64 = 1.0 / (1u64 << 32) as f64;

/// Which elements share their statistics.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Groups {
    /// How many axes before the channels' a group spans.
    pub axes: usize,
    /// The channels in a group.
    pub channels: usize,
    /// Whether those lie evenly apart, and not side by side.
    pub interleaved: bool,
}

impl Groups {
    /// Counted from the end, so that a batch's axis changes nothing.
    fn spanned(self, a: &Array) -> AxisSet {
        AxisSet(((1 << self.axes) - 1) << (a.ndim() - 1 - self.axes))
    }

    fn count(self, x: &Array) -> f64 {
        (self.spanned(x).count(x.shape()) * self.channels) as f64
    }

    /// Gives each channel the `reduction` of its group's values.
    fn pool(self, a: Array, reduction: impl Fn(&Array, AxisSet) -> Result<Array>) -> Result<Array> {
        if self.channels == 1 {
            return Ok(a);
        }
        let groups = a.shape()[a.ndim() - 1] / self.channels;
        let rows = a.size() / (groups * self.channels);
        let (shape, within) = match self.interleaved {
            true => ([rows, self.channels, groups], 1),
            false => ([rows, groups, self.channels], 2),
        };
        let pooled = reduction(&ops::reshape_to(&a, &shape)?, AxisSet::one(within))?;
        ops::reshape_to(&ops::broadcast_to(&pooled, &shape)?, a.shape())
    }

    fn reduce(self, op: ReduceOp, a: &Array) -> Result<Array> {
        self.pool(reduce(op, a, self.spanned(a))?, |a, axes| reduce(op, a, axes))
    }

    /// The mean of a group of `x`, from its channels' `sums`.
    fn mean_from_sums(self, sums: Array, x: &Array) -> Result<Array> {
        self.pool(sums, |a, axes| reduce(Sum, a, axes))? / self.count(x)
    }

    fn settings(self, more: u64) -> [u64; 4] {
        [self.axes as u64, self.channels as u64, self.interleaved.into(), more]
    }
}

/// `x * scale - centre`, where `centre` is the mean times the scale.
fn centred(x: &Array, scale: &Array, centre: &Array) -> Result<Array> {
    (ops::astype(x, scale.dtype())? * scale)? - centre
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// A constant factor, which is 1 unless squares could overflow.
    Scale,
    Mean,
    /// Of the scaled elements. The inputs are those of [`centred`], and only the first has a
    /// derivative, since deviations from a mean add up to zero.
    Variance,
}

/// A number for each group, which each of its channels gets. The last input has the result's dtype.
#[derive(Clone, Copy)]
struct Statistic {
    groups: Groups,
    kind: Kind,
}

impl Statistic {
    /// `t` times the derivative by each element, times the size of a group.
    fn slope(self, saved: &Saved, t: &Array) -> Result<Array> {
        match saved.inputs {
            [x, scale, centre] => xmuly(&xmuly(&(t * 2.0)?, &centred(x, scale, centre)?)?, scale),
            inputs => ops::broadcast_to(t, inputs[0].shape()),
        }
    }
}

impl Primitive for Statistic {
    fn takes_integers(&self) -> bool {
        true
    }

    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        let (Statistic { groups, kind }, dtype) = (*self, inputs[0].dtype());
        composite("group's statistic", &groups.settings(kind as u64), inputs, |inputs| match kind {
            Kind::Scale => {
                let extreme = |op| groups.reduce(op, inputs[0])? * SAFE_SCALE;
                1.0 / ops::maximum(&(extreme(Max)? - extreme(Min)?)?, &Array::scalar(1, dtype))?
            }
            Kind::Mean => {
                let mean = |a: &Array, axes| bind(Mean { axes, dtype }, &[a]);
                groups.pool(mean(inputs[0], groups.spanned(inputs[0]))?, mean)
            }
            Kind::Variance => {
                let squares = ops::square(&centred(inputs[0], inputs[1], inputs[2])?)?;
                groups.reduce(Sum, &squares)? / groups.count(&squares)
            }
        })
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        each_wanted(&wanted[..1], |_| {
            self.slope(saved, &self.groups.mean_from_sums(cotangent.clone(), &saved.inputs[0])?)
        })
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        sum_over_tangents(&tangents[..1], |_, t| {
            self.groups.reduce(Sum, &self.slope(saved, t)?)? / self.groups.count(t)
        })
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        bind_all(*self, &align_batches(inputs, batched)?)
    }

    fn saves_input(&self, _index: usize, _wanted: &[bool]) -> bool {
        self.kind == Kind::Variance
    }

    fn is_differentiable(&self) -> bool {
        self.kind != Kind::Scale
    }
}

/// Inputs: those of [`centred`], one over the scaled standard deviation, and then the weight and the
/// bias, if it has them.
///
/// The derivative by the array includes the statistics' share, so they get none here. A second
/// derivative goes through their own rules.
#[derive(Clone, Copy)]
struct Standardize {
    groups: Groups,
    dtype: DType,
}

const WEIGHT: usize = 4;
const BIAS: usize = 5;

/// Rules compute this again from the input, which costs less than keeping it.
fn standardized(inputs: [&Array; WEIGHT]) -> Result<Array> {
    composite("standardized", &[], &inputs, |inputs| {
        xmuly(&centred(inputs[0], inputs[1], inputs[2])?, inputs[3])
    })
}

/// What [`Standardize`]'s rules need of a tangent or a cotangent `t`.
struct Sums {
    t: Array,
    values: Array,
    /// For each channel, the sums of `t` and of `t * values`.
    plain: Array,
    along: Array,
}

impl Standardize {
    fn sums(self, saved: &Saved, t: &Array) -> Result<Sums> {
        let values = standardized(std::array::from_fn(|index| &saved.inputs[index]))?;
        let (t, axes) = (ops::astype(t, values.dtype())?, self.groups.spanned(t));
        let (plain, along) = (reduce(Sum, &t, axes)?, reduce(Sum, &xmuly(&t, &values)?, axes)?);
        Ok(Sums { t, values, plain, along })
    }

    /// The Jacobian of [`standardized`], which is symmetric, times `t * weight`.
    fn project(self, saved: &Saved, sums: &Sums, weight: Option<&Array>) -> Result<Array> {
        let Sums { t, values, plain, along } = sums;
        let inputs = [t, values, plain, along, &saved.inputs[1], &saved.inputs[3]];
        let inputs: Vec<_> = inputs.into_iter().chain(weight).collect();
        composite("groups' Jacobian", &self.groups.settings(0), &inputs, |inputs| {
            let [t, values, plain, along, scale, inverse_std] =
                std::array::from_fn(|it| inputs[it]);
            let weigh = |a: &Array| inputs[6..].iter().try_fold(a.clone(), |a, it| xmuly(&a, it));
            let mean = |sums| self.groups.mean_from_sums(weigh(sums)?, t);
            let (plain, along) = (mean(plain)?, mean(along)?);
            let projected = ((weigh(t)? - plain)? - xmuly(&along, values)?)?;
            // The product of these two may be subnormal, which some GPUs take for 0.
            xmuly(&xmuly(&projected, inverse_std)?, scale)
        })
    }
}

impl Primitive for Standardize {
    fn takes_integers(&self) -> bool {
        true
    }

    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        composite("standardize", &[self.dtype as u64], inputs, |inputs| {
            let values = standardized(std::array::from_fn(|index| inputs[index]))?;
            match inputs[WEIGHT..] {
                [weight, bias] => ops::astype(&((values * weight)? + bias)?, self.dtype),
                _ => ops::astype(&values, self.dtype),
            }
        })
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        let sums = self.sums(saved, cotangent)?;
        let mut cotangents = vec![None; wanted.len()];
        if wanted[0] {
            cotangents[0] = Some(self.project(saved, &sums, saved.inputs.get(WEIGHT))?);
        }
        if wanted.len() > WEIGHT {
            (cotangents[WEIGHT], cotangents[BIAS]) = (Some(sums.along), Some(sums.plain));
        }
        Ok(cotangents)
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        let mut tangents = tangents.to_vec();
        tangents[1..WEIGHT].fill(None);
        sum_over_tangents(&tangents, |index, t| match index {
            0 => {
                let projected = self.project(saved, &self.sums(saved, t)?, None)?;
                saved.inputs.get(WEIGHT).into_iter().try_fold(projected, |a, it| xmuly(&a, it))
            }
            WEIGHT => xmuly(t, &standardized(std::array::from_fn(|index| &saved.inputs[index]))?),
            _ => Ok(t.clone()),
        })
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        bind_all(*self, &align_batches(inputs, batched)?)
    }

    fn saves_input(&self, index: usize, _wanted: &[bool]) -> bool {
        index != BIAS
    }
}

/// The result, and each channel's mean, scaled variance and scale. The variance itself need not fit
/// where the standard deviation does. `affine` is a weight and a bias.
#[doc(hidden)]
pub fn channel_norm(
    x: &Array,
    affine: Option<[&Array; 2]>,
    groups: Groups,
    eps: f64,
) -> Result<[Array; 4]> {
    let affine = affine.as_slice().as_flattened();
    let divides = |length: &usize| length.is_multiple_of(groups.channels);
    let channels = x.shape().last().copied().filter(divides);
    let Some(channels) = channels.filter(|_| x.size() > 0 && groups.axes < x.ndim()) else {
        return Err(invalid!("[norm] Cannot split shape {} into groups.", display(x.shape())));
    };
    for parameter in affine {
        let row = [&vec![1; x.ndim() - 1], &[channels][..]].concat();
        ops::check_broadcast("norm", parameter.shape(), &row)?;
    }
    let dtype = affine.iter().map(|it| it.dtype()).fold(x.dtype(), DType::promote);
    let dtype = ops::real_float("norm", dtype)?;
    let widen = |a: &Array| ops::astype(a, dtype.accumulator());
    let statistic = |kind, inputs: &[&Array]| bind(Statistic { groups, kind }, inputs);
    // Reductions of one node share a pass.
    let wide = widen(x)?;
    let (scale, mean) = (statistic(Kind::Scale, &[&wide])?, statistic(Kind::Mean, &[&wide])?);
    let centre = (&mean * &scale)?;
    let variance = statistic(Kind::Variance, &[x, &scale, &centre])?;
    let inverse_std = ops::rsqrt(&(&variance + ((&scale * eps)? * &scale)?)?)?;
    let mut inputs = vec![x.clone(), scale.clone(), centre, inverse_std];
    for parameter in affine {
        inputs.push(widen(parameter)?);
    }
    Ok([bind_all(Standardize { groups, dtype }, &inputs)?, mean, variance, scale])
}
