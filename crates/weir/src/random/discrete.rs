//! Discrete distributions.

use super::Parameter;
use super::keys::bits;
use super::real::{gumbel, unit};
use crate::ops::{self, astype};
use crate::primitives::after::check_rows;
use crate::{Array, DType, Result};
use weir_ir::invalid;

const NAN_PROBABILITY: &str = "[bernoulli] A probability is NaN. If such draws are masked \
    afterwards, mx.set_index_errors(False) lets them pass.";
const NO_DISTRIBUTION: &str = "[categorical] A row of logits holds NaN, or only -inf. If such \
    draws are masked afterwards, mx.set_index_errors(False) lets them pass.";

/// Bools that are true with probability `p`. The shape defaults to that of `p`. They fail if a
/// probability is NaN.
pub fn bernoulli(
    p: impl Into<Parameter>,
    shape: Option<&[usize]>,
    key: Option<&Array>,
) -> Result<Array> {
    let given = p.into();
    let p = &given.array;
    ops::check_float("bernoulli", p.dtype())?;
    let shape = shape.unwrap_or(p.shape());
    ops::check_broadcast("bernoulli", p.shape(), shape)?;
    let draws = || ops::less(&unit("bernoulli", shape, DType::F32, key)?, p);
    match given.real() {
        Some(value) if value.is_nan() => Err(invalid!("[bernoulli] The probability is NaN.")),
        Some(_) => draws(),
        None => check_rows(NAN_PROBABILITY, &ops::all(&ops::equal(p, p)?, None, false)?, &draws()?),
    }
}

/// How many classes [`categorical`] draws.
#[derive(Clone, Copy, Debug)]
pub enum Draws<'a> {
    /// One from each distribution.
    One,
    /// So many from each distribution, on a new last axis.
    Each(usize),
    /// An array of this shape, to which the distributions broadcast.
    Shape(&'a [usize]),
}

/// Positions on `axis`, as uint32, with the probabilities of `softmax(logits)`. Logits of
/// `inf` share all of it. The draws fail when they are read if a row holds NaN, or only `-inf`.
pub fn categorical(
    logits: &Array,
    axis: isize,
    draws: Draws,
    key: Option<&Array>,
) -> Result<Array> {
    const NAME: &str = "categorical";
    let classes = ops::nonempty_axes(NAME, logits, Some(&[axis]))?;
    let axis = ops::check_axis(NAME, axis, logits.ndim())?;
    let (mut logits, mut shape) = (logits.clone(), classes.reduce(logits.shape(), false));
    match draws {
        Draws::One => {}
        Draws::Each(count) => {
            logits = ops::insert_axes(&logits, logits.ndim(), 1)?;
            shape.push(count);
        }
        Draws::Shape(given) => {
            ops::check_broadcast(NAME, &shape, given)?;
            shape = given.into();
        }
    }
    let logits = astype(&logits, ops::real_float(NAME, logits.dtype())?.accumulator())?;
    let (count, largest) = (logits.shape()[axis], ops::max(&logits, Some(&[axis as isize]), true)?);
    let has_weight = ops::greater(&largest, &Array::scalar(f64::NEG_INFINITY, largest.dtype()))?;
    // Without the largest, a common offset cannot absorb the noise.
    let logits = ops::keep(&ops::not_equal(&logits, &largest)?, &(&logits - &largest)?)?;
    let drawn = if logits.size() == count && !shape.is_empty() {
        invert_distribution(&ops::ravel(&logits)?, &shape, key)?
    } else {
        let position = axis + shape.len() + 1 - logits.ndim();
        shape.insert(position, count);
        ops::argmax(&(gumbel(&shape, DType::F32, key)? + logits)?, Some(position as isize), false)?
    };
    check_rows(NO_DISTRIBUTION, &has_weight, &drawn)
}

/// Draws from one distribution at the cost of one random number each.
fn invert_distribution(logits: &Array, shape: &[usize], key: Option<&Array>) -> Result<Array> {
    let weights = ops::exp(&astype(logits, DType::F32)?)?;
    // A parallel sum may rise by a rounding at a class of weight 0, which must never be drawn.
    let totals = ops::keep(&weights, &ops::cumsum(&weights, None, false, true)?)?;
    let totals = ops::cummax(&totals, None, false, true)?;
    let total = ops::index(&totals, &[ops::Index::At(-1)])?;
    let levels = (unit("categorical", shape, DType::F32, key)? * total)?;
    ops::searchsorted(&ops::narrow(&totals, 0, 0..totals.size() - 1)?, &levels, true)
}

/// The uint32 numbers below `length`, in random order.
pub fn permutation(length: usize, key: Option<&Array>) -> Result<Array> {
    ops::argsort(&bits("permutation", &[length], key)?, None)
}

/// `a` with one axis in random order.
pub fn shuffle(a: &Array, axis: isize, key: Option<&Array>) -> Result<Array> {
    let length = a.shape()[ops::check_axis("permutation", axis, a.ndim())?];
    ops::take(a, &permutation(length, key)?, Some(axis))
}
