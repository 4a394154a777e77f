//! The primitives that ops are made of, a family to a file, each with all its rules.
//!
//! The cotangent of a complex array is the conjugate of what the transposed derivative gives, so
//! that a step against a gradient goes downhill.
//!
//! A tangent or cotangent of zero marks a value that the result does not use, such as the branch
//! that `where` discards. It must stay zero where the slope is infinite or NaN, so rules apply
//! slopes with [`ops::xmuly`] and [`ops::xdivy`]. Slopes of 16-bit floats are taken in float32.

pub(crate) mod activation;
pub(crate) mod after;
pub(crate) mod attention;
pub(crate) mod channel_norm;
pub(crate) mod composed_attention;
mod convolution;
pub(crate) mod elementwise;
pub(crate) mod fourier;
pub(crate) mod gamma;
pub(crate) mod gather;
pub(crate) mod gather_matmul;
mod masked_product;
pub(crate) mod matmul;
pub(crate) mod moments;
pub(crate) mod norm;
pub(crate) mod p_norm;
pub(crate) mod reduce;
pub(crate) mod rotate;
pub(crate) mod scan;
pub(crate) mod softmax;
pub(crate) mod sort;
pub(crate) mod view;

use crate::primitive::{Primitive, Saved, bind};
use crate::{Array, Result, ops};
use weir_ir::Shape;

pub(crate) type Cotangents = Result<Vec<Option<Array>>>;

/// A primitive that is linear in all its inputs together, and so is its own derivative.
pub(crate) trait Linear: Clone + Send + Sync + 'static {
    /// See [`Primitive::lower`].
    fn lower(&self, inputs: &[&Array]) -> Result<Array>;

    /// See [`Primitive::vjp`]. The inputs have only a shape and a dtype.
    fn transpose(&self, inputs: &[Array], cotangent: &Array, wanted: &[bool]) -> Cotangents;

    /// See [`Primitive::batch`].
    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array>;

    /// See [`Primitive::rearrangement`].
    fn rearrangement(&self) -> Option<&[usize]> {
        None
    }

    /// See [`Primitive::slice`].
    fn slice(&self) -> Option<&view::Region> {
        None
    }
}

impl<L: Linear> Primitive for L {
    fn takes_integers(&self) -> bool {
        true
    }

    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        Linear::lower(self, inputs)
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        self.transpose(saved.inputs, cotangent, wanted)
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        let tangents = (0..tangents.len()).map(|index| tangent_or_zeros(saved, tangents, index));
        bind_all(self.clone(), &tangents.collect::<Result<Vec<_>>>()?).map(Some)
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        Linear::batch(self, inputs, batched)
    }

    fn slice(&self) -> Option<&view::Region> {
        Linear::slice(self)
    }

    fn rearrangement(&self) -> Option<&[usize]> {
        Linear::rearrangement(self)
    }

    fn saves_input(&self, _index: usize, _wanted: &[bool]) -> bool {
        false
    }
}

/// [`bind`] for inputs that are owned.
pub(crate) fn bind_all(primitive: impl Primitive, inputs: &[Array]) -> Result<Array> {
    bind(primitive, &inputs.iter().collect::<smallvec::SmallVec<[_; 4]>>())
}

/// The cotangents that `rule` gives for the inputs that are wanted.
pub(crate) fn each_wanted(
    wanted: &[bool],
    mut rule: impl FnMut(usize) -> Result<Array>,
) -> Cotangents {
    wanted
        .iter()
        .enumerate()
        .map(|(index, wanted)| wanted.then(|| rule(index)).transpose())
        .collect()
}

/// The sum of what `rule` gives for each input that has a tangent.
pub(crate) fn sum_over_tangents(
    tangents: &[Option<Array>],
    mut rule: impl FnMut(usize, &Array) -> Result<Array>,
) -> Result<Option<Array>> {
    let mut total = None;
    for (index, tangent) in tangents.iter().enumerate() {
        let Some(tangent) = tangent else { continue };
        let term = rule(index, tangent)?;
        total = Some(match total {
            Some(total) => ops::add(&total, &term)?,
            None => term,
        });
    }
    Ok(total)
}

fn tangent_or_zeros(saved: &Saved, tangents: &[Option<Array>], index: usize) -> Result<Array> {
    tangents[index].clone().map_or_else(|| ops::zeros_like(&saved.inputs[index]), Ok)
}

/// The transpose of a rule that multiplies by a derivative, which may be complex.
fn adjoint(cotangent: &Array, rule: impl FnOnce(&Array) -> Result<Array>) -> Result<Array> {
    ops::conjugate(&rule(&ops::conjugate(cotangent)?)?)
}

pub(crate) fn prepend(length: usize, shape: &[usize]) -> Shape {
    std::iter::once(length).chain(shape.iter().copied()).collect()
}

/// Pads the batched inputs with axes of length 1, so that inputs that broadcast still do.
pub(crate) fn align_batches(inputs: &[Array], batched: &[bool]) -> Result<Vec<Array>> {
    let ranks = inputs.iter().zip(batched).map(|(input, &is)| input.ndim() - usize::from(is));
    let rank = ranks.max().unwrap_or(0) + 1;
    let align = |(input, &is): (&Array, _)| {
        if is { ops::insert_axes(input, 1, rank - input.ndim()) } else { Ok(input.clone()) }
    };
    inputs.iter().zip(batched).map(align).collect()
}

/// Gives every input the batch's axis.
pub(crate) fn spread_batches(inputs: &[Array], batched: &[bool]) -> Result<Vec<Array>> {
    let length = batch_length(inputs, batched);
    inputs.iter().zip(batched).map(|(input, &is)| spread_batch(input, is, length)).collect()
}

pub(crate) fn spread_batch(input: &Array, is_batched: bool, length: usize) -> Result<Array> {
    if is_batched {
        Ok(input.clone())
    } else {
        ops::broadcast_to(input, &prepend(length, input.shape()))
    }
}

pub(crate) fn batch_length(inputs: &[Array], batched: &[bool]) -> usize {
    inputs.iter().zip(batched).find(|(_, is)| **is).map_or(1, |(input, _)| input.shape()[0])
}
