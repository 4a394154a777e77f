//! `f32` functions, accurate to a few units in the last place.
//!
//! Coefficients that are not fractions are minimax fits on the range that the code reduces to.

use super::NORMAL_PEAK;
use super::double;
use std::f32::consts::{FRAC_PI_2, LN_2, LOG2_E, LOG10_2, LOG10_E, PI};

super::polynomial!(f32);
super::common_functions!(f32);

/// Adding this rounds a small number to an integer, and leaves that in the low bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
const LN_2_REST: f32 = (std::f64::consts::LN_2 - LN_2 as f64) as f32;
const LOG10_2_REST: f32 = (std::f64::consts::LOG10_2 - LOG10_2 as f64) as f32;

/// `(exp(r) - 1 - r) / r^2`, within half of `LN_2` from zero.
const EXP_CURVE: [f32; 5] = [0.5, 0.16666543, 0.04166642, 0.008366561, 0.001393929];

/// `(n + bias, r)` with `x = n * LN_2 + r`. Only the low bits of the first count.
#[inline(always)]
fn reduce_exp(x: f32, bias: f32) -> (u32, f32) {
    let shifted = x.mul_add(LOG2_E, ROUNDER + bias);
    let power = shifted - (ROUNDER + bias);
    (shifted.to_bits(), power.mul_add(-LN_2_REST, power.mul_add(-LN_2, x)))
}

/// `(2^(n + extra), r)` with `exp(x) = 2^n * (1 + r)`, where that power is a normal number.
#[inline(always)]
fn split_exp(x: f32, extra: f32) -> (f32, f32) {
    let (exponent, r) = reduce_exp(x, 127.0 + extra);
    (f32::from_bits(exponent << 23), (r * r).mul_add(polynomial(r, EXP_CURVE), r))
}

/// `exp(x) * 2^extra`. It scales in two steps, to reach subnormals and infinity.
#[inline(always)]
fn scaled_exp(x: f32, extra: f32) -> f32 {
    let (both, r) = reduce_exp(clamp(x, -105.0, 90.0), 254.0 + extra);
    let (first, second) = (both >> 1, both - (both >> 1));
    let near_one = polynomial(r, EXP_CURVE).mul_add(r, 1.0).mul_add(r, 1.0);
    near_one * f32::from_bits(first << 23) * f32::from_bits(second << 23)
}

#[inline(always)]
pub fn exp(x: f32) -> f32 {
    scaled_exp(x, 0.0)
}

/// `exp` of a number that is at most 0, for a weight: too small a one is 0, and never subnormal.
#[inline(always)]
pub fn decay(x: f32) -> f32 {
    let (whole, rest) = split_exp(x, 0.0);
    if x < -80.0 { 0.0 } else { whole.mul_add(rest, whole) }
}

#[inline(always)]
pub fn expm1(x: f32) -> f32 {
    let (half, rest) = split_exp(clamp(x, -30.0, 89.0), -1.0);
    if x.abs() < 1e-9 { x } else { 2.0 * half.mul_add(rest, half - 0.5) }
}

#[inline(always)]
pub fn sinh(x: f32) -> f32 {
    let size = x.abs();
    let grown = expm1(size);
    (if size > 20.0 { scaled_exp(size, -1.0) } else { 0.5 * (grown + grown / (grown + 1.0)) })
        .copysign(x)
}

#[inline(always)]
pub fn cosh(x: f32) -> f32 {
    let half = scaled_exp(x.abs(), -1.0);
    half + 0.25 / half
}

/// `(n, log(m))` with `x = 2^n * m` and `m` near 1, for a positive normal `x`.
#[inline(always)]
pub fn split_log(x: f32) -> (f32, f32) {
    let bits = x.to_bits() as i32;
    let power = bits.wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let f = f32::from_bits(bits.wrapping_sub(power << 23) as u32) - 1.0;
    // log(1 + f) = 2 * atanh(s), and 2 * s = f - s * f.
    let s = f / (2.0 + f);
    let series = polynomial(s * s, [2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    (power as f32, s.mul_add((s * s).mul_add(series, -f), f))
}

/// These join the parts from [`split_log`] into a logarithm.
#[inline(always)]
pub fn base_e((power, rest): (f32, f32)) -> f32 {
    power.mul_add(LN_2, power.mul_add(LN_2_REST, rest))
}

#[inline(always)]
pub fn base_2((power, rest): (f32, f32)) -> f32 {
    rest.mul_add(LOG2_E, power)
}

#[inline(always)]
pub fn base_10((power, rest): (f32, f32)) -> f32 {
    power.mul_add(LOG10_2, rest.mul_add(LOG10_E, power * LOG10_2_REST))
}

/// The logarithm of any number.
#[inline(always)]
pub fn log_in(base: impl Fn((f32, f32)) -> f32, x: f32) -> f32 {
    let subnormal = x < f32::MIN_POSITIVE;
    let (power, rest) = split_log(if subnormal { x * (1 << 23) as f32 } else { x });
    log_edges(x, base((power - if subnormal { 23.0 } else { 0.0 }, rest)))
}

#[inline(always)]
fn log(x: f32) -> f32 {
    log_in(base_e, x)
}

/// The cheap forms of [`pow`], for the exponents that have one. They have the same bits.
#[inline(always)]
pub fn square(x: f32) -> f32 {
    x * x
}

#[inline(always)]
pub fn cube(x: f32) -> f32 {
    let x = f64::from(x);
    (x * x * x) as f32
}

#[inline(always)]
pub fn root(x: f32) -> f32 {
    if x == f32::NEG_INFINITY { f32::INFINITY } else { (x + 0.0).sqrt() }
}

#[inline(always)]
pub fn pow(x: f32, y: f32) -> f32 {
    let size = double::exp_to::<7>(f64::from(y) * double::log_to::<5>(x.abs().into())) as f32;
    let whole = y.trunc() == y;
    let odd = whole & ((0.5 * y).trunc() != 0.5 * y);
    let result = if odd { size.copysign(x) } else { size };
    let result = if (x < 0.0) & (x > f32::NEG_INFINITY) & !whole { f32::NAN } else { result };
    let one = (y == 0.0) | (x == 1.0) | (x == -1.0) & y.is_infinite();
    let result = if one { 1.0 } else { result };
    let result = if y == 2.0 { square(x) } else { result };
    let result = if y == 3.0 { cube(x) } else { result };
    if y == 0.5 { root(x) } else { result }
}

#[inline(always)]
pub fn erf(x: f32) -> f32 {
    const NEAR: [f32; 7] = [
        0.12837917,
        -0.3761263,
        0.11283618,
        -0.026855126,
        0.005190734,
        -0.00080307614,
        7.920368e-5,
    ];
    // The logarithm of erfc, from 1 to 4.
    const FAR: [f32; 7] =
        [-1.8496056, -2.638963, -0.8431687, -0.041279297, 0.009484545, -0.0015061472, 9.697717e-5];
    let size = if x.abs() > 4.0 { 4.0 } else { x.abs() };
    let near = size.mul_add(polynomial(size * size, NEAR), size);
    let (scale, rest) = split_exp(polynomial(size - 1.0, FAR), 0.0);
    (if size < 1.0 { near } else { (-scale).mul_add(rest, 1.0 - scale) }).copysign(x)
}

/// The logarithm of the normal distribution's two tails beyond `x`.
#[inline(always)]
pub fn log_of_normal_tails(x: f32) -> f32 {
    // That over the distance: a minimax fit, weighted by the tail.
    const LOG_TAIL: [f32; 10] = [
        -0.79788506,
        -0.318303,
        -0.036366146,
        0.004844434,
        -2.8869727e-5,
        -0.00017684481,
        4.697264e-5,
        -6.3599273e-6,
        4.5934223e-7,
        -1.39185685e-8,
    ];
    x.abs() * polynomial(x.abs(), LOG_TAIL)
}

/// From `x` and its [`log_of_normal_tails`].
#[inline(always)]
pub fn normal_cdf(x: f32, log_of_tails: f32) -> f32 {
    let tail = 0.5 * decay(log_of_tails);
    if x > 0.0 { 1.0 - tail } else { tail }
}

#[inline(always)]
pub fn normal_pdf(x: f32) -> f32 {
    decay(x * x * -0.5) * NORMAL_PEAK as f32
}

#[inline(always)]
pub fn erfinv(x: f32) -> f32 {
    #[rustfmt::skip]
    const NEAR: [f32; 10] = [
        1.5014094, 0.24664028, -0.0041776644, -0.001252755, 0.00021857358, -4.9440773e-6,
        -3.5226615e-6, 4.6011894e-7, 2.8106232e-8, -8.251016e-9,
    ];
    #[rustfmt::skip]
    const FAR: [f32; 9] = [
        2.8329768, 1.0016742, 0.009440641, -0.0076225656, 0.0057317074, -0.0036741504,
        0.0013617766, 0.00010196166, -0.00020680818,
    ];
    let depth = -log((-x).mul_add(x, 1.0));
    let (near, far) = (polynomial(depth - 2.5, NEAR), polynomial(depth.abs().sqrt() - 3.0, FAR));
    let ratio = if depth < 5.0 { near } else { far };
    x * if x.abs() == 1.0 { f32::INFINITY } else { ratio }
}

/// The remainder with the dividend's sign, or NaN where the quotient is too large to be exact.
#[inline(always)]
pub fn truncated_remainder(a: f32, b: f32) -> f32 {
    let quotient = (f64::from(a) / f64::from(b)).trunc();
    let rest = ((-quotient).mul_add(b.into(), a.into()) as f32).copysign(a);
    if quotient.abs() < 1e8 { rest } else { f32::NAN }
}

/// The number of quarter turns in `x`, and the sine and cosine of the rest. They are NaN for an
/// angle too large to reduce this way.
#[inline(always)]
fn split_angle(x: f32) -> (u32, f32, f32) {
    use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};
    const FRAC_PI_2_REST: f64 = 6.123233995736766e-17;
    let shifted = f64::from(x).mul_add(FRAC_2_PI, double::ROUNDER);
    let turns = shifted - double::ROUNDER;
    let r = turns.mul_add(-FRAC_PI_2_REST, turns.mul_add(-FRAC_PI_2, f64::from(x))) as f32;
    let r = if x.abs() > 1e9 { f32::NAN } else { r };
    let square = r * r;
    let odd = polynomial(square, [-1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362880.0]);
    let even = [1.0, -0.5, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40320.0, -1.0 / 3628800.0];
    (shifted.to_bits() as u32, (r * square).mul_add(odd, r).copysign(r), polynomial(square, even))
}

#[inline(always)]
fn sine_after(turns: u32, sine: f32, cosine: f32) -> f32 {
    let value = if turns & 1 == 0 { sine } else { cosine };
    f32::from_bits(value.to_bits() ^ (turns & 2) << 30)
}

#[inline(always)]
pub fn sin(x: f32) -> f32 {
    let (turns, sine, cosine) = split_angle(x);
    sine_after(turns, sine, cosine)
}

#[inline(always)]
pub fn cos(x: f32) -> f32 {
    let (turns, sine, cosine) = split_angle(x);
    sine_after(turns.wrapping_add(1), sine, cosine)
}

#[inline(always)]
pub fn tan(x: f32) -> f32 {
    let (turns, sine, cosine) = split_angle(x);
    sine_after(turns, sine, cosine) / sine_after(turns.wrapping_add(1), sine, cosine)
}

#[inline(always)]
pub fn atan2(y: f32, x: f32) -> f32 {
    #[rustfmt::skip]
    const CURVE: [f32; 8] = [
        -0.33333167, 0.19994147, -0.14214285, 0.10679223, -0.07581154, 0.04356009, -0.016585084,
        0.002975537,
    ];
    let steep = y.abs() > x.abs();
    let (low, high) = if steep { (x.abs(), y.abs()) } else { (y.abs(), x.abs()) };
    // Two zeros and two infinities have no ratio.
    let tie = if high == 0.0 { 0.0 } else { 1.0 };
    let t = if low == high { tie } else { low / high };
    let angle = (t * t * t).mul_add(polynomial(t * t, CURVE), t);
    let angle = if steep { FRAC_PI_2 - angle } else { angle };
    (if x.is_sign_negative() { PI - angle } else { angle }).copysign(y)
}

#[inline(always)]
pub fn atan(x: f32) -> f32 {
    atan2(x, 1.0)
}

#[inline(always)]
pub fn asin(x: f32) -> f32 {
    atan2(x, (-x).mul_add(x, 1.0).sqrt())
}

#[inline(always)]
pub fn acos(x: f32) -> f32 {
    atan2((-x).mul_add(x, 1.0).sqrt(), x)
}
