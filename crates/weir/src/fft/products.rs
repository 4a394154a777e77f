//! Transforms from matrix products, so that a GPU's large signals need not visit the host.

use crate::primitives::fourier::{Direction, Fourier};
use crate::{Array, DType, Device, Result, device, ops};
use std::f64::consts::TAU;

/// The host is done with fewer elements before a GPU's kernels have started.
const FEWEST_ELEMENTS: usize = 1 << 14;
const MAX_RADIX: usize = 64;
/// The longest signal without a radix that is transformed by one product.
const MAX_DIRECT: usize = 1024;

/// The largest factor that one product takes out of a length, if that is worth a step.
fn radix(length: usize) -> Option<usize> {
    (2..=MAX_RADIX).rev().find(|&radix| length > 2 * MAX_RADIX && length.is_multiple_of(radix))
}

/// `exp(turn * i * row * column / period)`, as a matrix.
fn roots([rows, columns]: [usize; 2], period: usize, turn: f64) -> Result<Array> {
    let steps = (ops::iota(&[rows, 1], DType::I32)? * ops::iota(&[columns], DType::I32)?)?;
    let steps = ops::remainder(&steps, &Array::scalar(period, DType::I32))?;
    let angles = (steps * (turn / period as f64))?;
    ops::complex(&ops::cos(&angles)?, &ops::sin(&angles)?)
}

/// Cooley and Tukey's scheme on the last axis: columns, twiddle factors, and then rows.
fn spectrum(signals: &Array, turn: f64) -> Result<Array> {
    let last = signals.ndim() - 1;
    let length = signals.shape()[last];
    let Some(rows) = radix(length) else {
        return ops::matmul(signals, &roots([length; 2], length, turn)?);
    };
    let columns = length / rows;
    let grid = ops::reshape_to(signals, &[signals.size() / length, rows, columns])?;
    let grid = ops::matmul(&roots([rows; 2], rows, turn)?, &grid)?;
    let grid = spectrum(&(grid * roots([rows, columns], length, turn)?)?, turn)?;
    ops::reshape_to(&ops::swapaxes(&grid, 1, 2)?, signals.shape())
}

impl Fourier {
    pub(crate) fn suits_products(self, a: &Array) -> bool {
        let rests = std::iter::successors(Some(self.length), |&rest| Some(rest / radix(rest)?));
        device::current() == Device::Gpu
            && a.size() >= FEWEST_ELEMENTS
            && i32::try_from(self.length).is_ok()
            && rests.last() <= Some(MAX_DIRECT)
    }

    pub(crate) fn by_products(self, a: &Array) -> Result<Array> {
        let (last, half) = (a.ndim() - 1, self.half());
        match self.direction {
            Direction::Forward => spectrum(a, -TAU),
            Direction::Inverse => spectrum(a, TAU),
            Direction::ToHalf => {
                ops::narrow(&spectrum(&ops::astype(a, DType::C64)?, -TAU)?, last, 0..half)
            }
            Direction::FromHalf => {
                let mirrored = ops::narrow(a, last, 1..self.length - half + 1)?;
                let negative = ops::conjugate(&ops::flip(&mirrored, Some(&[-1]))?)?;
                ops::real(&spectrum(&ops::concatenate(&[a.clone(), negative], Some(-1))?, TAU)?)
            }
        }
    }
}
