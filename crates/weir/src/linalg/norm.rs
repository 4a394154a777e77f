//! Norms, and the cross product.

use super::svdvals;
use crate::ops::{self, AxisSet};
use crate::primitive::bind;
use crate::primitives::moments::Statistic;
use crate::primitives::p_norm::PNorm;
use crate::{Array, Result};
use weir_ir::invalid;

/// Which norm to take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// The root of the sum of squares.
    Default,
    /// Of vectors, the p-norm, where 0 counts what is not zero. Of matrices, the largest column sum
    /// (1), singular value (2) or row sum (infinity), or with a minus sign the smallest.
    Number(f64),
    /// Like the default, for matrices only.
    Frobenius,
    /// The sum of a matrix's singular values.
    Nuclear,
}

/// The norms of vectors along one axis, or of matrices along two.
pub fn norm(a: &Array, order: Order, axes: Option<&[isize]>, keepdims: bool) -> Result<Array> {
    let set = AxisSet::new("norm", axes, a.ndim())?;
    let all: Vec<isize> = (0..a.ndim() as isize).collect();
    let a = ops::astype(a, ops::inexact(a.dtype()))?;
    let euclidean = || ops::sum_of_squares(&a, Statistic::Norm, set, 1.0);
    let norms = match (order, axes.unwrap_or(&all)) {
        (Order::Default, chosen) if axes.is_none() || chosen.len() <= 2 => euclidean(),
        (Order::Frobenius, [_, _]) | (Order::Number(2.0), [_]) => euclidean(),
        (Order::Number(power), &[axis]) => vector_norm(&a, power, axis),
        (_, &[row, column]) => matrix_norm(&a, order, row, column),
        (_, chosen) => Err(invalid!("[norm] Order {order:?} is not for {} axes.", chosen.len())),
    }?;
    ops::reshape_to(&norms, &set.reduce(a.shape(), keepdims))
}

/// The largest or, for a negative `power`, the smallest along an axis, which is kept.
fn extreme(a: &Array, power: f64, axis: isize) -> Result<Array> {
    (if power > 0.0 { ops::max } else { ops::min })(a, Some(&[axis]), true)
}

fn vector_norm(a: &Array, power: f64, axis: isize) -> Result<Array> {
    let (sizes, total) = (ops::abs(a)?, |a: &Array| ops::sum(a, Some(&[axis]), true));
    let norms = match power {
        0.0 => ops::count_nonzero(a, Some(&[axis]), true),
        1.0 => total(&sizes),
        _ if power.is_infinite() => extreme(&sizes, power, axis),
        _ => {
            let axis = if axis < 0 { axis } else { axis - a.ndim() as isize };
            bind(PNorm { power, axis }, &[&ops::widen(&sizes)?])
        }
    }?;
    ops::astype(&norms, a.dtype())
}

fn matrix_norm(a: &Array, order: Order, row: isize, column: isize) -> Result<Array> {
    let singular_values = || {
        let set = AxisSet::new("norm", Some(&[row, column]), a.ndim())?;
        let values = svdvals(&ops::permute(a, set.others(a.ndim()).chain(set.iter()).collect())?)?;
        // As for a vector's element, the slope at 0 is 0.
        ops::keep(&values, &values)
    };
    let sums = |axis| ops::sum(&ops::abs(a)?, Some(&[axis]), true);
    let norms = match order {
        Order::Number(power @ (1.0 | -1.0)) => extreme(&sums(row)?, power, column),
        Order::Number(power @ (2.0 | -2.0)) => extreme(&singular_values()?, power, -1),
        Order::Number(power) if power.is_infinite() => extreme(&sums(column)?, power, row),
        Order::Number(power) => Err(invalid!("[norm] Matrices have no norm of order {power}.")),
        _ => ops::sum(&singular_values()?, Some(&[-1]), false),
    }?;
    ops::astype(&norms, a.dtype())
}

/// The cross product of vectors along an axis of length 3, or of 2 where the third element is 0.
pub fn cross(a: &Array, b: &Array, axis: isize) -> Result<Array> {
    let dtype = ops::common(a, b);
    let components = |a: &Array| {
        // In a wider float the products are exact, and only their difference has to fit.
        let a = &if dtype.is_float() { ops::widen_fully(a)? } else { a.clone() };
        let place = ops::check_axis("cross", axis, a.ndim())?;
        let part = |at| ops::narrow(a, place, at..at + 1);
        match a.shape()[place] {
            2 => Ok([part(0)?, part(1)?, ops::zeros_like(&part(0)?)?]),
            3 => Ok([part(0)?, part(1)?, part(2)?]),
            length => Err(invalid!("[cross] The axis must have length 2 or 3, not {length}.")),
        }
    };
    let (a, b) = (components(a)?, components(b)?);
    let minor = |i: usize, j: usize| (&a[i] * &b[j])? - (&a[j] * &b[i])?;
    ops::astype(&ops::concatenate(&[minor(1, 2)?, minor(2, 0)?, minor(0, 1)?], Some(axis))?, dtype)
}
