//! Activations whose plain formulas overflow, or meet `0 * inf`, on the way to a value or a slope.

use super::elementwise::Unary;
use super::{Cotangents, each_wanted, sum_over_tangents};
use crate::composite::composite;
use crate::ops::xmuly;
use crate::primitive::{Primitive, Saved, bind};
use crate::{Array, Result, ops};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use weir_ir::UnaryOp;

/// A function of each element. 16-bit floats are computed in float32, and rounded once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x` times the standard normal distribution function at `x`.
    Gelu,
    /// `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))`.
    GeluTanh,
    /// `x * sigmoid(1.702 * x)`.
    GeluSigmoid,
    /// `x * sigmoid(x)`.
    Silu,
    /// `x * tanh(softplus(x))`.
    Mish,
    /// `x * clip(x / 6 + 1 / 2, 0, 1)`.
    Hardswish,
    /// `x / (1 + |x|)`.
    Softsign,
}

/// The standard normal density at 0.
const PEAK: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0;
/// `(1 + tanh(u)) / 2` is `sigmoid(2 * u)`. For GELU, `2 * u` is `LINEAR * x + CUBIC * x^3`.
const LINEAR: f64 = 4.0 * PEAK;
const CUBIC: f64 = LINEAR * 0.044715;
const SIGMOID_GAIN: f64 = 1.702;

fn number(value: f64, like: &Array) -> Array {
    Array::scalar(value, like.dtype())
}

fn within(x: &Array, low: f64, high: f64) -> Result<Array> {
    ops::clip(x, Some(&number(low, x)), Some(&number(high, x)))
}

impl Activation {
    /// The function's value over `x`.
    fn gate(self, x: &Array) -> Result<Array> {
        match self {
            Activation::Gelu => Unary::of(UnaryOp::NormalCdf, x),
            Activation::GeluTanh => ops::sigmoid(&((((x * x)? * CUBIC)? + LINEAR)? * x)?),
            Activation::GeluSigmoid => ops::sigmoid(&(x * SIGMOID_GAIN)?),
            Activation::Silu => ops::sigmoid(x),
            Activation::Mish => ops::tanh(&ops::logaddexp(x, &number(0.0, x))?),
            Activation::Hardswish => within(&(x + 3.0)?, 0.0, 6.0)? / 6.0,
            Activation::Softsign => 1.0 / (ops::abs(x)? + 1.0)?,
        }
    }

    fn value(self, x: &Array) -> Result<Array> {
        if self == Activation::Softsign {
            // Past this, `1 + |x|` rounds to `|x|`.
            let x = within(x, -1e18, 1e18)?;
            return &x / (ops::abs(&x)? + 1.0)?;
        }
        xmuly(&self.gate(x)?, x)
    }

    fn slope(self, x: &Array) -> Result<Array> {
        if self == Activation::Softsign {
            return ops::square(&self.gate(x)?);
        }
        // Far out the slope is constant, and an infinite square would spoil its own derivative.
        let x = &if self == Activation::GeluTanh { within(x, -1e3, 1e3)? } else { x.clone() };
        let gate = self.gate(x)?;
        let sigmoid_slope = || &gate * (1.0 - &gate)?;
        let gate_slope = match self {
            Activation::Gelu => Unary::of(UnaryOp::NormalPdf, x),
            Activation::GeluTanh => sigmoid_slope()? * (((x * x)? * (3.0 * CUBIC))? + LINEAR)?,
            Activation::GeluSigmoid => sigmoid_slope()? * SIGMOID_GAIN,
            Activation::Mish => (1.0 - ops::square(&gate)?)? * ops::sigmoid(x)?,
            Activation::Hardswish => {
                ops::keep(&ops::less(&ops::abs(x)?, &number(3.0, x))?, &number(1.0 / 6.0, x))
            }
            _ => sigmoid_slope(),
        };
        xmuly(&gate_slope?, x)? + gate
    }

    fn scale(self, saved: &Saved, t: &Array) -> Result<Array> {
        composite("activation's slope", &[self as u64], &[t, &saved.inputs[0]], |inputs| {
            xmuly(&ops::widen(inputs[0])?, &self.slope(&ops::widen(inputs[1])?)?)
        })
    }
}

impl Primitive for Activation {
    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        composite("activation", &[*self as u64], inputs, |inputs| {
            ops::astype(&self.value(&ops::widen(inputs[0])?)?, inputs[0].dtype())
        })
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        each_wanted(wanted, |_| self.scale(saved, cotangent))
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        sum_over_tangents(tangents, |_, t| self.scale(saved, t))
    }

    fn batch(&self, inputs: &[Array], _batched: &[bool]) -> Result<Array> {
        bind(*self, &[&inputs[0]])
    }
}
