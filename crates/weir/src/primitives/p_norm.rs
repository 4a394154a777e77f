//! The p-norm of magnitudes along an axis.
//!
//! They are divided by the one that counts most, so that no power overflows. The slope does not depend
//! on that unit, and so is not taken through it, where a cotangent could vanish.

use super::{Cotangents, sum_over_tangents};
use crate::ops::{self, xmuly};
use crate::primitive::{Primitive, Saved, bind};
use crate::{Array, Result};

/// The result keeps the axis. An element of 0 has the slope 0.
#[derive(Clone, Copy)]
pub(crate) struct PNorm {
    pub power: f64,
    /// Counted from the end, so that it is negative.
    pub axis: isize,
}

impl PNorm {
    /// The unit, the magnitudes in that unit, and their norm.
    fn in_units(self, sizes: &Array) -> Result<[Array; 3]> {
        let (one, axes) = (Array::scalar(1, sizes.dtype()), Some(&[self.axis][..]));
        let extreme = if self.power > 0.0 { ops::max } else { ops::min };
        let unit = match sizes.size() {
            0 => one.clone(),
            _ => ops::finite_or_zero(&extreme(&ops::stop_gradient(sizes)?, axes, true)?)?,
        };
        let unit = ops::select(&unit, &unit, &one)?;
        let ratios = ops::keep(sizes, &(sizes / &unit)?)?;
        let total = ops::sum(&ops::powf(&ratios, self.power)?, axes, true)?;
        Ok([unit, ratios, ops::powf(&total, self.power.recip())?])
    }

    fn slopes(self, sizes: &Array) -> Result<Array> {
        let [_, ratios, norm] = self.in_units(sizes)?;
        ops::keep(sizes, &ops::powf(&(ratios / norm)?, self.power - 1.0)?)
    }
}

impl Primitive for PNorm {
    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        let [unit, _, norm] = self.in_units(inputs[0])?;
        norm * unit
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, _wanted: &[bool]) -> Cotangents {
        Ok(vec![Some(xmuly(cotangent, &self.slopes(&saved.inputs[0])?)?)])
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        sum_over_tangents(tangents, |_, t| {
            ops::sum(&xmuly(t, &self.slopes(&saved.inputs[0])?)?, Some(&[self.axis]), true)
        })
    }

    fn batch(&self, inputs: &[Array], _batched: &[bool]) -> Result<Array> {
        bind(*self, &[&inputs[0]])
    }
}
