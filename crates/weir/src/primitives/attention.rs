//! Attention and its gradients as kernels, which never hold all the scores.
//!
//! What the kernels do not give is derived from the composed form: forward derivatives, those of
//! higher order, and on some devices the gradient of a mask.

use super::composed_attention::composed;
use super::{Cotangents, batch_length, bind_all, spread_batch};
use crate::primitive::{Primitive, Saved, SavedTuple, TuplePrimitive, bind_tuple};
use crate::transforms::{self, running};
use crate::{Array, DType, Result, device, ops};
use smallvec::{SmallVec, smallvec};
use std::cell::Cell;
use weir_ir::attention::{Lengths, Scoring};
use weir_ir::{Prim, Shape};

/// The inputs are those of [`Prim::Attention`], all of rank 4.
#[derive(Clone, Copy)]
pub(crate) struct Attend(pub Scoring);

/// See [`Prim::AttentionGradients`]. The result that it takes counts as a constant, since its rules
/// make that again from the other inputs.
#[derive(Clone, Copy)]
struct Gradients(Scoring);

fn lengths(inputs: &[Array]) -> Lengths {
    Lengths::of(inputs[0].shape(), inputs[1].shape(), inputs[2].shape())
}

fn jvp_of(
    function: impl Fn(&[Array]) -> Result<Vec<Array>>,
    inputs: &[Array],
    tangents: &[Option<Array>],
) -> Result<Vec<Array>> {
    // Inputs without a tangent stay constants: zero times an infinite mask would be a NaN.
    let moving = || (0..inputs.len()).filter(|&index| tangents[index].is_some());
    let of_moving = |given: &[Array]| {
        let mut inputs = inputs.to_vec();
        moving().zip(given).for_each(|(index, input)| inputs[index] = input.clone());
        function(&inputs)
    };
    let primals: Vec<_> = moving().map(|index| inputs[index].clone()).collect();
    let tangents: Vec<_> = tangents.iter().flatten().cloned().collect();
    Ok(transforms::jvp(of_moving, &primals, &tangents)?.1)
}

/// Joins the axis of `vmap` to the batch. Also gives the lengths of those two.
fn fold(inputs: &[Array], batched: &[bool]) -> Result<(Vec<Array>, [usize; 2])> {
    let both = [batch_length(inputs, batched), inputs[0].shape()[usize::from(batched[0])]];
    let fold_one = |(index, (input, &is)): (usize, (&Array, &bool))| {
        if index > 2 && !is && input.shape()[0] == 1 && both[1] > 1 {
            return Ok(input.clone());
        }
        let input = spread_batch(input, is, both[0])?;
        let spread = ops::broadcast_to(&input, &[&both, &input.shape()[2..]].concat())?;
        ops::splice(&spread, 0..2, &[both[0] * both[1]])
    };
    let folded = inputs.iter().zip(batched).enumerate().map(fold_one);
    Ok((folded.collect::<Result<_>>()?, both))
}

/// Up to this many queries, padding a mask to the KV cache's length costs less than a new plan.
const MAX_DECODED: usize = 16;
/// The largest padded mask that is kept for the next call.
const MAX_KEPT_MASK_BYTES: usize = 4 << 20;

thread_local! {
    /// A mask, and that mask padded. While a batch decodes, all the layers of a model take the same.
    static LAST_MASK: Cell<Option<[Array; 2]>> = const { Cell::new(None) };
}

fn padded_mask(mask: &Array, keys: usize) -> Result<Array> {
    let padded = match LAST_MASK.take() {
        Some([last, padded]) if last.is_same(mask) && padded.shape()[3] == keys => padded,
        _ => {
            let widths = [(0, 0), (0, 0), (0, 0), (0, keys - mask.shape()[3])];
            let padded = ops::pad_with(mask, &widths, &Array::scalar(0, mask.dtype()))?;
            // The ops that make the mask depend on its length, so they are planned apart.
            padded.0.start_alone()?;
            padded
        }
    };
    if !mask.0.is_exported() && !running::is_tracing() && padded.nbytes() <= MAX_KEPT_MASK_BYTES {
        LAST_MASK.set(Some([mask.clone(), padded.clone()]));
    }
    Ok(padded)
}

impl Attend {
    fn composed(self, inputs: &[Array]) -> Result<Vec<Array>> {
        Ok(vec![composed(self.0, inputs)?])
    }

    /// The gradients of the composed form.
    fn composed_vjp(self, inputs: &[Array], cotangent: &Array) -> Result<Vec<Array>> {
        Ok(transforms::vjp(
            |inputs| self.composed(inputs),
            inputs,
            std::slice::from_ref(cotangent),
        )?
        .1)
    }

    /// If the keys and values are the filled prefix of KV caches: the whole caches, and the mask
    /// padded to their length. Otherwise empty. The kernel then takes the filled length as an
    /// argument, so decoding reuses one plan.
    fn whole_caches(self, inputs: &[&Array], lengths: Lengths) -> Result<SmallVec<[Array; 3]>> {
        let [Some(k), Some(v)] = [1, 2].map(|index| inputs[index].0.whole_of_prefix(2)) else {
            return Ok(SmallVec::new());
        };
        let capacity = k.shape()[2].min(v.shape()[2]);
        let mut wholes = smallvec![Array(k), Array(v)];
        if let Some(mask) = inputs.get(3).filter(|mask| self.0.has_mask && mask.shape()[3] > 1) {
            if lengths.queries > MAX_DECODED || mask.is_abstract() {
                return Ok(SmallVec::new());
            }
            wholes.push(padded_mask(mask, capacity)?);
        }
        Ok(wholes)
    }
}

impl Primitive for Attend {
    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        let lengths = Lengths::of(inputs[0].shape(), inputs[1].shape(), inputs[2].shape());
        let wholes = self.whole_caches(inputs, lengths)?;
        let mut inputs: SmallVec<[&Array; 5]> = inputs.into();
        inputs[1..].iter_mut().zip(&wholes).for_each(|(input, whole)| *input = whole);
        let (shape, dtype) = (Shape::from(lengths.result_shape()), inputs[0].dtype());
        Array::record(Prim::Attention(self.0), &[lengths.keys as u64], &inputs, shape, dtype)
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        let has_kernel =
            cotangent.dtype() != DType::F64 || device::target_has(|target| target.is_host);
        let has_mask_gradient = self.0.has_mask && wanted[3];
        if !has_kernel || has_mask_gradient && !device::target_has(|it| it.attention_mask_gradient)
        {
            let all = self.composed_vjp(saved.inputs, cotangent)?;
            return Ok(all.into_iter().map(Some).collect());
        }
        let inputs = saved.inputs.iter().chain([saved.output, cotangent]);
        let mut gradients = vec![None; wanted.len()];
        let places = (0..3 + usize::from(has_mask_gradient)).chain([wanted.len() - 1]);
        let primitive = Gradients(Scoring { has_mask_gradient, ..self.0 });
        for (gradient, index) in bind_tuple(primitive, inputs)?.into_iter().zip(places) {
            gradients[index] = Some(gradient);
        }
        Ok(gradients)
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        Ok(jvp_of(|inputs| self.composed(inputs), saved.inputs, tangents)?.pop())
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        let (inputs, both) = fold(inputs, batched)?;
        ops::splice(&bind_all(*self, &inputs)?, 0..1, &both)
    }

    fn saves_output(&self) -> bool {
        true
    }
}

impl Gradients {
    fn composed(self, inputs: &[Array]) -> Result<Vec<Array>> {
        let (cotangent, mut primals) =
            (&inputs[inputs.len() - 1], inputs[..inputs.len() - 2].to_vec());
        if let Some(sinks) = primals.last_mut().filter(|_| self.0.has_sinks) {
            *sinks = ops::broadcast_to(sinks, &lengths(inputs).gradients()[3])?;
        }
        if self.0.has_mask_gradient {
            primals[3] = ops::broadcast_to(&primals[3], &lengths(inputs).scores_shape())?;
        }
        let mut gradients = Attend(self.0).composed_vjp(&primals, cotangent)?;
        if self.0.has_mask && !self.0.has_mask_gradient {
            gradients.remove(3);
        }
        Ok(gradients)
    }
}

impl TuplePrimitive for Gradients {
    fn lower(&self, inputs: &[&Array]) -> Result<Vec<Array>> {
        let lengths = Lengths::of(inputs[0].shape(), inputs[1].shape(), inputs[2].shape());
        let [q, k, v, sinks] = lengths.gradients();
        let mask = self.0.has_mask_gradient.then_some(lengths.scores_shape());
        let shapes = [q, k, v].into_iter().chain(mask).chain(self.0.has_sinks.then_some(sinks));
        let results = shapes.map(|shape| (Shape::from(shape), inputs[0].dtype())).collect();
        Array::record_tuple(
            Prim::AttentionGradients(self.0),
            &[lengths.keys as u64],
            inputs,
            results,
        )
    }

    fn vjp(&self, saved: &SavedTuple, cotangents: &[Option<Array>]) -> Cotangents {
        let cotangents = saved.or_zeros(cotangents)?;
        let (_, all) = transforms::vjp(|inputs| self.composed(inputs), saved.inputs, &cotangents)?;
        let result = all.len() - 2;
        Ok(all.into_iter().enumerate().map(|(index, it)| (index != result).then_some(it)).collect())
    }

    fn jvp(&self, saved: &SavedTuple, tangents: &[Option<Array>]) -> Result<Vec<Option<Array>>> {
        Ok(jvp_of(|inputs| self.composed(inputs), saved.inputs, tangents)?
            .into_iter()
            .map(Some)
            .collect())
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Vec<Array>> {
        let (inputs, both) = fold(inputs, batched)?;
        bind_tuple(*self, &inputs)?.iter().map(|folded| ops::splice(folded, 0..1, &both)).collect()
    }

    fn saved_inputs(&self, wanted: &[bool]) -> Vec<bool> {
        vec![true; wanted.len()]
    }
}
