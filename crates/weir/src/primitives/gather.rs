//! Reading and writing the places that arrays of indices choose.
//!
//! The indexed array is `[B.., I_1..I_k, S..]`, with `batch` axes `B`. Its `k` integer index
//! arrays broadcast to the *index shape* `[B.., N..]`, and choose elements of shape
//! `[B.., N.., S..]`.

use super::reduce::widen_factors;
use super::{Cotangents, adjoint, batch_length, each_wanted, spread_batch, tangent_or_zeros};
use crate::ops::{self, keep};
use crate::primitive::{Primitive, Saved, bind};
use crate::{Array, DType, Error, Result};
use smallvec::SmallVec;
use std::borrow::Borrow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use weir_ir::shape::{display, element_count};
use weir_ir::{Lookup, Prim, ScatterOp, Shape, invalid};

static REPORTS_BAD_INDICES: AtomicBool = AtomicBool::new(true);

/// Switches whether an index outside its axis is an error, and returns the old setting. Where it is
/// not, it reads zeros and writes nothing. It applies to the ops that are recorded from now on.
pub fn set_index_errors(enabled: bool) -> bool {
    REPORTS_BAD_INDICES.swap(enabled, Relaxed)
}

pub(crate) fn reports_bad_indices() -> bool {
    REPORTS_BAD_INDICES.load(Relaxed)
}

/// How a bad index is reported. There is none for indices that are right by construction, or are
/// checked by another op, as those of a derivative are.
pub(crate) type Report = Option<Arc<Lookup>>;

pub(crate) fn report(op: &'static str, indexed: &Array) -> Report {
    Some(Arc::new(Lookup::Indexing { op, shape: indexed.shape().into() }))
}

fn if_enabled(report: &Report) -> Report {
    let is_required = |it: &Lookup| matches!(it, Lookup::Condition { is_optional: false, .. });
    report.clone().filter(|it| reports_bad_indices() || is_required(it))
}

/// The shape that the indices broadcast to. The index of highest rank must reach the batch axes.
fn index_shape(shape: &[usize], batch: usize, indices: &[impl Borrow<Array>]) -> Result<Shape> {
    let mut index_shape = Shape::new();
    for index in indices {
        index_shape = ops::broadcast_pair("gather", &index_shape, index.borrow().shape())?;
    }
    index_shape[..batch].copy_from_slice(&shape[..batch]);
    Ok(index_shape)
}

/// The shape of the chosen elements.
pub(crate) fn gathered_shape(
    shape: &[usize],
    batch: usize,
    indices: &[impl Borrow<Array>],
) -> Result<Shape> {
    let mut gathered = index_shape(shape, batch, indices)?;
    gathered.extend_from_slice(&shape[batch + indices.len()..]);
    Ok(gathered)
}

fn check(name: &str, shape: &[usize], batch: usize, indices: &[Array]) -> Result<()> {
    if let Some(index) = indices.iter().find(|index| !index.dtype().is_integer()) {
        return Err(invalid!("[{name}] Indices must be integers, not {}.", index.dtype()));
    }
    if shape[batch..batch + indices.len()].contains(&0)
        && !index_shape(shape, batch, indices)?.contains(&0)
    {
        let shape = display(shape);
        return Err(Error::Index(format!("[{name}] An empty axis of {shape} has no index.")));
    }
    Ok(())
}

pub(crate) fn gather(
    source: &Array,
    batch: usize,
    indices: &[Array],
    report: Report,
) -> Result<Array> {
    check("gather", source.shape(), batch, indices)?;
    let inputs: SmallVec<[_; 4]> = std::iter::once(source).chain(indices).collect();
    bind(Gather { batch, report }, &inputs)
}

/// `updates` has the target's dtype, and broadcasts to the shape of the chosen elements.
pub(crate) fn scatter(
    op: ScatterOp,
    target: &Array,
    batch: usize,
    indices: &[Array],
    updates: &Array,
    report: Report,
) -> Result<Array> {
    check("scatter", target.shape(), batch, indices)?;
    let updates = ops::broadcast_to(updates, &gathered_shape(target.shape(), batch, indices)?)?;
    let op = match (op, target.dtype()) {
        (ScatterOp::Add, DType::Bool) => ScatterOp::Max,
        (ScatterOp::Mul, DType::Bool) => ScatterOp::Min,
        _ => op,
    };
    let inputs: SmallVec<[_; 4]> = [target, &updates].into_iter().chain(indices).collect();
    bind(Scatter { batch, op, report }, &inputs)
}

/// Gives all indices one rank, with the batch's axis, or one of length 1, at `position`.
fn batch_indices(indices: &[Array], batched: &[bool], position: usize) -> Result<Vec<Array>> {
    let ranks = indices.iter().zip(batched).map(|(index, &is)| index.ndim() - usize::from(is));
    let rank = ranks.max().unwrap_or(0) + 1;
    let align = |(index, &is): (&Array, &bool)| {
        let padded = ops::insert_axes(index, usize::from(is), rank - index.ndim())?;
        ops::move_axis(&padded, 0, position)
    };
    indices.iter().zip(batched).map(align).collect()
}

/// Inputs: the source, then the indices.
struct Gather {
    batch: usize,
    report: Report,
}

impl Gather {
    /// The cotangent where each row has one index, as a one-hot mask. Unlike a scatter, it fuses
    /// with its readers.
    fn one_hot(&self, shape: &[usize], index: &Array, cotangent: &Array) -> Result<Array> {
        let (length, mut spread) = (shape[self.batch], Shape::from_slice(shape));
        spread[self.batch] = 1;
        let cotangent = ops::reshape_to(cotangent, &spread)?;
        spread.fill(1);
        spread[..self.batch].copy_from_slice(&index.shape()[..self.batch]);
        let dtype = ops::index_dtype(length);
        let mut place = ops::astype(&ops::reshape_to(index, &spread)?, dtype)?;
        if index.dtype().kind() == crate::Kind::Signed {
            let is_negative = ops::less(&place, &Array::scalar(0, dtype))?;
            place = ops::select(&is_negative, &(&place + length as i64)?, &place)?;
        }
        let places = ops::iota_on(self.batch, length, shape.len(), dtype)?;
        keep(&ops::equal(&places, &place)?, &cotangent)
    }
}

impl Primitive for Gather {
    fn takes_integers(&self) -> bool {
        true
    }

    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        let shape = gathered_shape(inputs[0].shape(), self.batch, &inputs[1..])?;
        let prim = Prim::Gather { batch: self.batch as u8, lookup: if_enabled(&self.report) };
        Array::record(prim, &[], inputs, shape, inputs[0].dtype())
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        let (source, indices) = (&saved.inputs[0], &saved.inputs[1..]);
        each_wanted(&wanted[..1], |_| match indices {
            [index] if element_count(&index.shape()[self.batch..]) == 1 => {
                self.one_hot(source.shape(), index, cotangent)
            }
            _ => {
                let zeros = ops::zeros(source.shape(), cotangent.dtype())?;
                scatter(ScatterOp::Add, &zeros, self.batch, indices, cotangent, None)
            }
        })
    }

    fn add_vjp(&self, saved: &Saved, cotangent: &Array, total: &Array) -> Result<Option<Array>> {
        let updates = ops::astype(cotangent, total.dtype())?;
        let add = || scatter(ScatterOp::Add, total, 0, &saved.inputs[1..], &updates, None);
        (self.batch == 0).then(add).transpose()
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        tangents[0].as_ref().map(|t| gather(t, self.batch, &saved.inputs[1..], None)).transpose()
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        if batched[0] {
            let indices = batch_indices(&inputs[1..], &batched[1..], 0)?;
            return gather(&inputs[0], self.batch + 1, &indices, self.report.clone());
        }
        let indices = batch_indices(&inputs[1..], &batched[1..], self.batch)?;
        ops::move_axis(
            &gather(&inputs[0], self.batch, &indices, self.report.clone())?,
            self.batch,
            0,
        )
    }

    fn saves_input(&self, index: usize, _wanted: &[bool]) -> bool {
        index > 0
    }
}

/// Inputs: the target, the updates, then the indices.
///
/// An update that a later one overwrites has no derivative. Those that tie for a maximum or a
/// minimum share it evenly, with the target if that ties too.
pub(crate) struct Scatter {
    batch: usize,
    op: ScatterOp,
    report: Report,
}

impl Scatter {
    /// `t` times the derivative by the target.
    fn scale_target(&self, saved: &Saved, t: &Array) -> Result<Array> {
        let (target, updates, indices) = (&saved.inputs[0], &saved.inputs[1], &saved.inputs[2..]);
        let zero = || Array::scalar(0, t.dtype());
        match self.op {
            ScatterOp::Add => Ok(t.clone()),
            ScatterOp::Assign => scatter(self.op, t, self.batch, indices, &zero(), None),
            ScatterOp::Mul => {
                scatter(self.op, t, self.batch, indices, &ops::astype(updates, t.dtype())?, None)
            }
            ScatterOp::Max | ScatterOp::Min => {
                keep(&ops::equal(target, saved.output)?, &(t / self.ties(saved, t)?)?)
            }
        }
    }

    /// For each place, how many of its target and its updates equal its result, and at least 1.
    fn ties(&self, saved: &Saved, t: &Array) -> Result<Array> {
        if !t.dtype().is_inexact() {
            return Err(invalid!(
                "[scatter] Ties cannot share an integer derivative. Cast the result to a float."
            ));
        }
        let (target, updates, indices) = (&saved.inputs[0], &saved.inputs[1], &saved.inputs[2..]);
        let ties = |a: &Array, b: &Array| ops::astype(&ops::equal(a, b)?, DType::I32);
        let of_updates = ties(updates, &gather(saved.output, self.batch, indices, None)?)?;
        let of_target = ties(target, saved.output)?;
        let all = scatter(ScatterOp::Add, &of_target, self.batch, indices, &of_updates, None)?;
        let all = ops::maximum(&all, &Array::scalar(1, DType::I32))?;
        ops::astype(&all, t.dtype().accumulator())
    }

    /// Zeroes the part of `t`, which is shaped like the updates, that a later update overwrites.
    fn keep_last_writes(&self, saved: &Saved, t: &Array) -> Result<Array> {
        let (shape, indices) = (saved.inputs[0].shape(), &saved.inputs[2..]);
        let places = &shape[..self.batch + indices.len()];
        let writes = gathered_shape(places, self.batch, indices)?;
        if element_count(&writes[self.batch..]) <= 1 {
            return Ok(t.clone());
        }
        let numbers = ops::iota(&writes, ops::index_dtype(element_count(&writes)))?;
        let unwritten = ops::zeros(places, numbers.dtype())?;
        let last = scatter(ScatterOp::Assign, &unwritten, self.batch, indices, &numbers, None)?;
        let stays = ops::equal(&gather(&last, self.batch, indices, None)?, &numbers)?;
        keep(&ops::insert_axes(&stays, writes.len(), shape.len() - places.len())?, t)
    }

    /// `t` times the derivative of each update's place by that update.
    fn scale_updates(&self, saved: &Saved, t: &Array) -> Result<Array> {
        let (target, updates, indices) = (&saved.inputs[0], &saved.inputs[1], &saved.inputs[2..]);
        let at_places = |a: &Array| gather(a, self.batch, indices, None);
        match self.op {
            ScatterOp::Add | ScatterOp::Assign => Ok(t.clone()),
            ScatterOp::Max | ScatterOp::Min => {
                let share = (t / at_places(&self.ties(saved, t)?)?)?;
                keep(&ops::equal(updates, &at_places(saved.output)?)?, &share)
            }
            ScatterOp::Mul => {
                let is_zero = ops::logical_not(updates)?;
                let (target, updates) = (widen_factors(target)?, widen_factors(updates)?);
                let factors = ops::select(&is_zero, &Array::scalar(1, target.dtype()), &updates)?;
                let products =
                    scatter(ScatterOp::Mul, &target, self.batch, indices, &factors, None)?;
                let own_zeros = ops::astype(&is_zero, DType::I32)?;
                let none = ops::zeros(target.shape(), DType::I32)?;
                let zeros = scatter(ScatterOp::Add, &none, self.batch, indices, &own_zeros, None)?;
                let divide =
                    if target.dtype().is_inexact() { ops::divide } else { ops::floor_divide };
                let others = divide(&at_places(&products)?, &factors)?;
                ops::xmuly(t, &keep(&ops::equal(&at_places(&zeros)?, &own_zeros)?, &others)?)
            }
        }
    }
}

impl Primitive for Scatter {
    fn takes_integers(&self) -> bool {
        true
    }

    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        let prim = Prim::Scatter {
            batch: self.batch as u8,
            op: self.op,
            lookup: if_enabled(&self.report),
        };
        Array::record(prim, &[], inputs, inputs[0].shape().into(), inputs[0].dtype())
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        let at_places = |t: &Array| gather(t, self.batch, &saved.inputs[2..], None);
        each_wanted(&wanted[..2], |index| {
            adjoint(cotangent, |t| match (index, self.op) {
                (0, _) => self.scale_target(saved, t),
                (_, ScatterOp::Assign) => self.keep_last_writes(saved, &at_places(t)?),
                _ => self.scale_updates(saved, &at_places(t)?),
            })
        })
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        let [target, updates] = [0, 1].map(|index| tangent_or_zeros(saved, tangents, index));
        let (op, target) = match self.op {
            ScatterOp::Assign => (self.op, target?),
            _ => (ScatterOp::Add, self.scale_target(saved, &target?)?),
        };
        let updates = ops::astype(&self.scale_updates(saved, &updates?)?, target.dtype())?;
        scatter(op, &target, self.batch, &saved.inputs[2..], &updates, None).map(Some)
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        let target = spread_batch(&inputs[0], batched[0], batch_length(inputs, batched))?;
        let indices = batch_indices(&inputs[2..], &batched[2..], 0)?;
        scatter(self.op, &target, self.batch + 1, &indices, &inputs[1], self.report.clone())
    }

    fn saves_input(&self, index: usize, _wanted: &[bool]) -> bool {
        index > 1 || !matches!(self.op, ScatterOp::Add | ScatterOp::Assign)
    }

    fn saves_output(&self) -> bool {
        matches!(self.op, ScatterOp::Max | ScatterOp::Min)
    }
}
