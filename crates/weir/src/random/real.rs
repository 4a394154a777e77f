//! Continuous distributions. Every dtype's numbers come from 32 random bits each.

use super::keys::bits;
use crate::ops::{self, astype, check_broadcast, check_float};
use crate::{Array, DType, Result};
use std::f64::consts::SQRT_2;
use weir_ir::invalid;

/// Uniform in `[0, 1)`.
pub(super) fn unit(
    name: &str,
    shape: &[usize],
    dtype: DType,
    key: Option<&Array>,
) -> Result<Array> {
    below(1.0, name, shape, dtype, key)
}

/// Uniform in `[0, end)`, where `end` is a power of two.
fn below(
    end: f64,
    name: &str,
    shape: &[usize],
    dtype: DType,
    key: Option<&Array>,
) -> Result<Array> {
    check_float(name, dtype)?;
    let digits = match dtype {
        DType::F16 => half::f16::MANTISSA_DIGITS,
        DType::BF16 => half::bf16::MANTISSA_DIGITS,
        _ => f32::MANTISSA_DIGITS,
    };
    let samples = astype(&(bits(name, shape, key)? * (end * 0.5f64.powi(32)))?, dtype)?;
    ops::minimum(&samples, &Array::scalar(end * (1.0 - 0.5f64.powi(digits as i32)), dtype))
}

/// Uniform float32 in `(-1, 1)`.
fn signed_unit(name: &str, shape: &[usize], key: Option<&Array>) -> Result<Array> {
    below(2.0, name, shape, DType::F32, key)? + f64::from((-1f32).next_up())
}

/// A parameter in `dtype`. It must broadcast to the draw's shape.
fn parameter(name: &str, value: &Array, shape: &[usize], dtype: DType) -> Result<Array> {
    check_broadcast(name, value.shape(), shape)?;
    astype(value, dtype)
}

pub(super) fn between(
    name: &str,
    [low, high]: [&Array; 2],
    shape: &[usize],
    dtype: DType,
    key: Option<&Array>,
) -> Result<Array> {
    let (low, high) = (parameter(name, low, shape, dtype)?, parameter(name, high, shape, dtype)?);
    (unit(name, shape, dtype, key)? * (high - &low)?)? + low
}

/// Uniform in `[low, high)`.
pub fn uniform(
    low: &Array,
    high: &Array,
    shape: &[usize],
    dtype: DType,
    key: Option<&Array>,
) -> Result<Array> {
    between("uniform", [low, high], shape, dtype, key)
}

/// Normal, by default with mean 0 and standard deviation 1. Complex numbers have half of the
/// variance in each part.
pub fn normal(
    shape: &[usize],
    dtype: DType,
    mean: Option<&Array>,
    deviation: Option<&Array>,
    key: Option<&Array>,
) -> Result<Array> {
    let given = |value: Option<&Array>| value.map(|a| parameter("normal", a, shape, dtype));
    let (mean, deviation) = (given(mean).transpose()?, given(deviation).transpose()?);
    let (samples, mut scale) = if dtype == DType::C64 {
        let parts = ops::erfinv(&signed_unit("normal", &[shape, &[2]].concat(), key)?)?;
        let parts = ops::unstack(&parts, -1)?;
        (ops::complex(&parts[0], &parts[1])?, Array::scalar(1, dtype))
    } else {
        check_float("normal", dtype)?;
        let samples = ops::erfinv(&signed_unit("normal", shape, key)?)?;
        (astype(&samples, dtype)?, Array::scalar(SQRT_2, dtype))
    };
    if let Some(deviation) = deviation {
        scale = (scale * deviation)?;
    }
    let samples = (samples * scale)?;
    if let Some(mean) = mean { samples + mean } else { Ok(samples) }
}

/// Standard normal, held between the bounds. The shape defaults to theirs.
pub fn truncated_normal(
    low: &Array,
    high: &Array,
    shape: Option<&[usize]>,
    dtype: DType,
    key: Option<&Array>,
) -> Result<Array> {
    const NAME: &str = "truncated_normal";
    check_float(NAME, dtype)?;
    let (low, high) = (astype(low, dtype)?, astype(high, dtype)?);
    let own = ops::broadcast_pair(NAME, low.shape(), high.shape())?;
    let [from, to] = [&low, &high].map(|bound| ops::erf(&(bound / SQRT_2)?));
    let levels = between(NAME, [&from?, &to?], shape.unwrap_or(&own), dtype, key)?;
    ops::maximum(&ops::minimum(&(ops::erfinv(&levels)? * SQRT_2)?, &high)?, &low)
}

/// Standard Gumbel.
pub fn gumbel(shape: &[usize], dtype: DType, key: Option<&Array>) -> Result<Array> {
    let waits = ops::negative(&ops::log(&unit("gumbel", shape, dtype, key)?)?)?;
    ops::negative(&ops::log(&waits)?)
}

/// Laplace, centred on `mean`.
pub fn laplace(
    shape: &[usize],
    dtype: DType,
    mean: f64,
    scale: f64,
    key: Option<&Array>,
) -> Result<Array> {
    check_float("laplace", dtype)?;
    let levels = signed_unit("laplace", shape, key)?;
    let samples = (ops::sign(&levels)? * ops::log1p(&(-ops::abs(&levels)?)?)?)?;
    (astype(&samples, dtype)? * scale)? + mean
}

/// Float32 normal vectors, on a last axis after `shape`. The stacks of means and of covariance
/// matrices broadcast with `shape`.
pub fn multivariate_normal(
    mean: &Array,
    covariance: &Array,
    shape: &[usize],
    key: Option<&Array>,
) -> Result<Array> {
    const NAME: &str = "multivariate_normal";
    let (means, covariances, length) = match (mean.shape(), covariance.shape()) {
        ([means @ .., length], [stack @ .., rows, columns]) if [rows, columns] == [length; 2] => {
            (means, stack, *length)
        }
        _ => return Err(invalid!("[{NAME}] {covariance:?} is no covariance for {mean:?}.")),
    };
    let mut shape =
        ops::broadcast_pair(NAME, &ops::broadcast_pair(NAME, means, covariances)?, shape)?;
    shape.extend([1, length]);
    let white = normal(&shape, DType::F32, None, None, key)?;
    let coloured = ops::matmul(&white, &symmetric_root(covariance, length)?)?;
    ops::squeeze(&coloured, Some(&[-2]))? + astype(mean, DType::F32)?
}

/// The float32 square roots of positive semidefinite matrices, by Newton-Schulz iteration.
fn symmetric_root(matrices: &Array, order: usize) -> Result<Array> {
    // Each step makes a small eigenvalue 2.25 times as large, so these reach down to 1e-15.
    const STEPS: usize = 48;
    let _scope = crate::device::scope_for(DType::F64);
    let identity = ops::eye(order, order, 0, DType::F64)?;
    // Rounding may have left a singular matrix slightly indefinite.
    let padding = (1.0 + (&identity * (order as f64 * f64::from(f32::EPSILON)))?)?;
    let matrices = (matrices * padding)?;
    let scale = (ops::sum(&(&matrices * &identity)?, Some(&[-2, -1]), true)? + f64::MIN_POSITIVE)?;
    let (mut root, mut inverse) = ((matrices / &scale)?, identity.clone());
    for _ in 0..STEPS {
        let correction = ops::addmm(&identity, &inverse, &root, -0.5, 1.5)?;
        (root, inverse) = (ops::matmul(&root, &correction)?, ops::matmul(&correction, &inverse)?);
    }
    astype(&(root * ops::sqrt(&scale)?)?, DType::F32)
}
