//! Reverse and forward derivatives.

use super::checkpoint::Recomputation;
use super::cotangent::CotangentSum;
use super::running;
use super::tape::{Entry, Op, Purpose, Slot, Tape};
use crate::device::Scope;
use crate::primitive::{Saved, SavedTuple};
use crate::primitives::after::{after, require};
use crate::primitives::elementwise::Convert;
use crate::{Array, Error, Result, ops};
use foldhash::HashMap;
use smallvec::SmallVec;
use weir_ir::invalid;
use weir_ir::shape::{broadcast, display};
use weir_runtime::Stretch;
use weir_runtime::sites::Site;

/// The gradient of a function that gives a single number.
pub fn grad<E: From<Error>>(
    function: impl FnOnce(&[Array]) -> Result<Array, E>,
    primals: &[Array],
) -> Result<Vec<Array>, E> {
    Ok(value_and_grad(|primals| Ok::<_, E>(vec![function(primals)?]), primals)?.1)
}

/// The function's outputs, and the gradient of the first, which must be a single number.
pub fn value_and_grad<E: From<Error>>(
    function: impl FnOnce(&[Array]) -> Result<Vec<Array>, E>,
    primals: &[Array],
) -> Result<(Vec<Array>, Vec<Array>), E> {
    let _stretch = Stretch::of_transform()?;
    let (tape, outputs) = run(Purpose::Reverse, function, primals)?;
    let value = outputs.first().ok_or_else(|| invalid!("[grad] The function gave no array."))?;
    if value.ndim() != 0 {
        let shape = display(value.shape());
        return Err(
            invalid!("[grad] The function must give a scalar, but gave shape {shape}.").into()
        );
    }
    let gradients = pull_back(tape, primals, &outputs, &[Array::scalar(1, value.dtype())])?;
    Ok((outputs, gradients))
}

/// The function's outputs, and the cotangents times its Jacobian.
pub fn vjp<E: From<Error>>(
    function: impl FnOnce(&[Array]) -> Result<Vec<Array>, E>,
    primals: &[Array],
    cotangents: &[Array],
) -> Result<(Vec<Array>, Vec<Array>), E> {
    let _stretch = Stretch::of_transform()?;
    let (tape, outputs) = run(Purpose::Reverse, function, primals)?;
    let cotangents = paired("vjp", ("output", &outputs), ("cotangent", cotangents))?;
    let products = pull_back(tape, primals, &outputs, &cotangents)?;
    Ok((outputs, products))
}

/// The function's outputs, and its Jacobian times the tangents.
pub fn jvp<E: From<Error>>(
    function: impl FnOnce(&[Array]) -> Result<Vec<Array>, E>,
    primals: &[Array],
    tangents: &[Array],
) -> Result<(Vec<Array>, Vec<Array>), E> {
    let _stretch = Stretch::of_transform()?;
    let tangents = paired("jvp", ("input", primals), ("tangent", tangents))?;
    let (mut tape, outputs) = run(Purpose::Forward, function, primals)?;
    let output_slots = tape.prune(&outputs);
    let mut known: Vec<_> = tangents.into_iter().map(Some).collect();
    known.resize(tape.slot_count, None);
    for entry in tape.entries {
        let _device = Scope::enter(entry.device);
        let given: Vec<_> = entry.input_slots.iter().map(|&slot| known[slot?].clone()).collect();
        if given.iter().any(Option::is_some) {
            for ((tangent, output), slot) in
                push_through(&entry, given)?.into_iter().zip(&entry.outputs).zip(entry.first_slot..)
            {
                known[slot] = tangent.map(|tangent| spread_to(&tangent, output)).transpose()?;
            }
        }
    }
    let found = output_slots.into_iter().map(|slot| known[slot?].clone());
    let products = or_zeros(found, &outputs)?;
    let products = products.iter().zip(&outputs).map(|(product, output)| after(product, output));
    let products = products.collect::<Result<_>>()?;
    Ok((outputs, products))
}

pub(super) fn run<E: From<Error>>(
    purpose: Purpose,
    function: impl FnOnce(&[Array]) -> Result<Vec<Array>, E>,
    primals: &[Array],
) -> Result<(Tape, Vec<Array>), E> {
    // An array may be passed twice, or be captured as well, and each use has its own derivative.
    let arguments = primals.iter().map(ops::alias).collect::<Result<Vec<_>>>()?;
    running::run(Tape::new(purpose, &arguments), || function(&arguments))
}

/// Applies the transpose of a custom rule, which is linear in arrays like `takes` and gives arrays
/// like `gives`, to `directions`. The names are those of the rule and of the one that is missing.
pub(super) fn transpose(
    (name, missing): (&str, &str),
    rule: impl FnOnce(&[Array]) -> Result<Vec<Array>>,
    takes: &[Array],
    gives: &[Array],
    directions: &[Array],
) -> Result<Vec<Array>> {
    let zeros = or_zeros(vec![None; takes.len()], takes)?;
    let fitted = |inputs: &[Array]| {
        rule(inputs)?.into_iter().zip(gives).map(|(answer, like)| summed_to(answer, like)).collect()
    };
    let (tape, outputs) = run::<Error>(Purpose::Reverse, fitted, &zeros)?;
    if tape.was_read {
        return Err(invalid!(
            "[custom_function] The {name} rule reads the values of its arrays, so no {missing} can \
             be derived from it. Give the function a {missing} rule."
        ));
    }
    pull_back(tape, &zeros, &outputs, directions)
}

/// A tangent in the shape and dtype of its output.
pub(super) fn spread_to(tangent: &Array, output: &Array) -> Result<Array> {
    ops::broadcast_to(&ops::astype(tangent, output.dtype())?, output.shape())
}

const FRACTION: &str = "The tangent or cotangent of an integer array must hold whole numbers that \
                        fit its dtype. Cast the array to a float first.";

/// Checks that each array has a direction of its shape, and casts that to its dtype.
fn paired(
    op: &str,
    (role, arrays): (&str, &[Array]),
    (kind, directions): (&str, &[Array]),
) -> Result<Vec<Array>> {
    if arrays.len() != directions.len() {
        let (wanted, given) = (arrays.len(), directions.len());
        return Err(invalid!("[{op}] There are {wanted} {role}s, but {given} {kind}s."));
    }
    let pair = |(array, direction): (&Array, &Array)| {
        if array.shape() != direction.shape() {
            let (wanted, given) = (display(array.shape()), display(direction.shape()));
            return Err(invalid!(
                "[{op}] An {role} has shape {wanted}, but its {kind} has {given}."
            ));
        }
        let cast = ops::astype(direction, array.dtype())?;
        if array.dtype().is_integer() && direction.dtype().is_inexact() {
            return require(FRACTION, &ops::equal(&cast, direction)?, &cast);
        }
        Ok(cast)
    };
    arrays.iter().zip(directions).map(pair).collect()
}

pub(crate) fn or_zeros(
    found: impl IntoIterator<Item = Option<Array>>,
    like: &[Array],
) -> Result<Vec<Array>> {
    let fill = |(found, like): (Option<Array>, &Array)| {
        found.map_or_else(|| ops::zeros(like.shape(), like.dtype()), Ok)
    };
    found.into_iter().zip(like).map(fill).collect()
}

fn push_through(entry: &Entry, mut tangents: Vec<Option<Array>>) -> Result<Vec<Option<Array>>> {
    match &entry.op {
        Op::Primitive(primitive) => Ok(vec![primitive.jvp(
            &Saved { inputs: &entry.inputs, output: &entry.outputs[0], is_transpose: &[] },
            &tangents,
        )?]),
        Op::Tuple(primitive) => {
            let Entry { inputs, outputs, .. } = entry;
            primitive
                .jvp(&SavedTuple { inputs, outputs, wanted: &[], is_transpose: &[] }, &tangents)
        }
        Op::Custom(custom) => {
            let by_captures = tangents.split_off(custom.argument_count);
            if tangents.iter().all(Option::is_none) {
                return Ok(by_captures);
            }
            let primals = &entry.inputs[..custom.argument_count];
            let by_rule = custom.jvp(primals, &or_zeros(tangents, primals)?, &entry.outputs)?;
            let sum = |(by_rule, by_captures): (Array, Option<Array>)| match by_captures {
                Some(by_captures) => ops::add(&by_rule, &by_captures).map(Some),
                None => Ok(Some(by_rule)),
            };
            by_rule.into_iter().zip(by_captures).map(sum).collect()
        }
    }
}

/// A cotangent in the dtype for `of`. The slope of a float by an integer is a float, and must not
/// be rounded.
fn fit(cotangent: &Array, of: &Array, gives_floats: bool) -> Result<Array> {
    ops::astype(cotangent, if gives_floats { ops::inexact(of.dtype()) } else { of.dtype() })
}

/// The cotangent of each primal.
fn pull_back(
    mut tape: Tape,
    primals: &[Array],
    outputs: &[Array],
    cotangents: &[Array],
) -> Result<Vec<Array>> {
    let mut known = vec![CotangentSum::default(); tape.slot_count];
    let gives_floats = outputs[..cotangents.len()].iter().any(|output| output.dtype().is_inexact());
    // The gradients fail if an output does. Tying the cotangents to the outputs takes the fewest ops.
    // But in a trace ops cost nothing, and what follows from a constant cotangent is computed once.
    let ties_gradients = super::running::is_tracing();
    for ((slot, output), cotangent) in tape.finish(outputs).into_iter().zip(outputs).zip(cotangents)
    {
        if let Some(slot) = slot {
            let cotangent = fit(cotangent, output, gives_floats)?;
            known[slot].add(if ties_gradients { cotangent } else { after(&cotangent, output)? })?;
        }
    }
    sweep_backwards(tape, &mut known, Vec::new(), gives_floats)?;
    let mut failing = outputs[..cotangents.len()].iter().filter(|output| output.0.may_fail());
    let first = failing.next().cloned();
    let all = first.map(|first| failing.try_fold(first, |all, output| after(&all, output)));
    let all = all.transpose()?;
    let finish = |(sum, primal): (&mut CotangentSum, &Array)| {
        let gradient = match sum.take()? {
            Some(gradient) if !ties_gradients => return Ok(gradient),
            Some(gradient) => gradient,
            None => ops::zeros(primal.shape(), primal.dtype())?,
        };
        all.as_ref().map_or(Ok(gradient.clone()), |all| after(&gradient, all))
    };
    known.iter_mut().zip(primals).map(finish).collect()
}

/// Goes backwards through the tape, and adds to the `known` cotangent of each slot. Each entry's
/// saved arrays are dropped as it is passed. `transposes` marks the arguments that are transposes.
pub(super) fn sweep_backwards(
    mut tape: Tape,
    known: &mut [CotangentSum],
    mut transposes: Vec<bool>,
    gives_floats: bool,
) -> Result<()> {
    join_sliced_views(&mut tape);
    transposes.resize(tape.slot_count, false);
    for entry in &tape.entries {
        transposes[entry.first_slot] = match (&entry.op, entry.op.downcast()) {
            (_, Some(Convert::Alias)) => entry.input_slots[0].is_some_and(|slot| transposes[slot]),
            (Op::Primitive(op), _) => op.rearrangement().is_some_and(swaps_last_axes),
            _ => false,
        };
    }
    let mut recomputation = Recomputation::for_entries(&tape.entries);
    while let Some(mut entry) = tape.entries.pop() {
        let is_transpose =
            entry.input_slots.iter().map(|slot| slot.is_some_and(|slot| transposes[slot]));
        let is_transpose: SmallVec<[bool; 8]> = is_transpose.collect();
        let _device = Scope::enter(entry.device);
        let _origin = entry.outputs.first().and_then(|first| first.0.site()).map(Site::backward);
        let own = &mut known[entry.output_slots()];
        let given = own.iter_mut().map(CotangentSum::take).collect::<Result<SmallVec<[_; 1]>>>()?;
        if given.iter().all(Option::is_none) {
            continue;
        }
        recomputation.restore(&mut entry, tape.entries.len())?;
        if let (Some(slot), [Some(cotangent)]) = (entry.input_slots[0], &given[..])
            && add_sparsely(&entry, cotangent, &mut known[slot])?
        {
            continue;
        }
        if let (Some(slot), Some(cotangent)) = (entry.input_slots[0], untransposed(&entry, &given))
        {
            known[slot].add(fit(&cotangent, &entry.inputs[0], gives_floats)?)?;
            continue;
        }
        for ((cotangent, slot), input) in pull_through(&entry, &given, &is_transpose)?
            .into_iter()
            .zip(&entry.input_slots)
            .zip(&entry.inputs)
        {
            if let (Some(cotangent), Some(slot)) = (cotangent, *slot) {
                known[slot].add(fit(&summed_to(cotangent, input)?, input, gives_floats)?)?;
            }
        }
    }
    Ok(())
}

/// For a transpose whose cotangent is the same transpose of some array, that array. A weight's is so
/// in every linear layer. An outer tape would have to see the op that this spares.
fn untransposed(entry: &Entry, cotangents: &[Option<Array>]) -> Option<Array> {
    let (Op::Primitive(op), [Some(cotangent)]) = (&entry.op, cotangents) else { return None };
    let axes = op.rearrangement().filter(|axes| !axes.is_empty() && !running::is_recording())?;
    cotangent.0.before_transpose(axes).map(Array)
}

fn swaps_last_axes(axes: &[usize]) -> bool {
    matches!(*axes, [.., rows, columns] if rows == columns + 1 && rows + 1 == axes.len())
}

/// Makes slices of equal views into slices of the first, so that a loop over `x.T[t]` is linear.
fn join_sliced_views(tape: &mut Tape) {
    let mut firsts = HashMap::default();
    let mut first_like: Vec<Slot> = (0..tape.slot_count).collect();
    for entry in &mut tape.entries {
        let (Op::Primitive(op), [Some(input)]) = (&entry.op, &mut entry.input_slots[..]) else {
            continue;
        };
        if let Some(axes) = op.rearrangement() {
            let view = (first_like[*input], axes, entry.outputs[0].0.shape());
            first_like[entry.first_slot] = *firsts.entry(view).or_insert(entry.first_slot);
        } else if op.slice().is_some() {
            *input = first_like[*input];
        }
    }
}

/// Adds the cotangent of a slice or a gather to that of its source, without a pass over all of it.
fn add_sparsely(entry: &Entry, cotangent: &Array, sum: &mut CotangentSum) -> Result<bool> {
    let Op::Primitive(primitive) = &entry.op else { return Ok(false) };
    if let Some(region) = primitive.slice() {
        return sum.add_slice(&entry.inputs[0], region, cotangent).map(|()| true);
    }
    let saved = Saved { inputs: &entry.inputs, output: &entry.outputs[0], is_transpose: &[] };
    sum.add_with(|total| primitive.add_vjp(&saved, cotangent, total))
}

fn pull_through(
    entry: &Entry,
    cotangents: &[Option<Array>],
    is_transpose: &[bool],
) -> Result<Vec<Option<Array>>> {
    let Entry { inputs, outputs, .. } = entry;
    let wanted: &SmallVec<[bool; 8]> = &entry.input_slots.iter().map(Option::is_some).collect();
    match (&entry.op, cotangents) {
        (Op::Primitive(primitive), [Some(cotangent)]) => {
            primitive.vjp(&Saved { inputs, output: &outputs[0], is_transpose }, cotangent, wanted)
        }
        (Op::Primitive(_), _) => Ok(Vec::new()),
        (Op::Tuple(primitive), _) => {
            primitive.vjp(&SavedTuple { inputs, outputs, wanted, is_transpose }, cotangents)
        }
        (Op::Custom(custom), _) => {
            let count = custom.argument_count;
            let mut answer = vec![None; count];
            if entry.input_slots[..count].iter().any(Option::is_some) {
                let all = or_zeros(cotangents.iter().cloned(), &entry.outputs)?;
                let by_rule = custom.vjp(&entry.inputs[..count], &all, &entry.outputs)?;
                answer = by_rule.into_iter().map(Some).collect();
            }
            answer.extend_from_slice(cotangents);
            Ok(answer)
        }
    }
}

/// Sums a cotangent over the axes that `input` was broadcast along.
pub(super) fn summed_to(mut cotangent: Array, input: &Array) -> Result<Array> {
    let shape = input.shape();
    if cotangent.shape() != shape {
        let Some(full) = broadcast(cotangent.shape(), shape) else {
            let (given, wanted) = (display(cotangent.shape()), display(shape));
            return Err(invalid!(
                "[vjp] A rule gave shape {given} for an input of shape {wanted}."
            ));
        };
        let added = full.len() - shape.len();
        let was_spread = |&axis: &usize| axis < added || full[axis] != shape[axis - added];
        let axes: SmallVec<[isize; 4]> =
            (0..full.len()).filter(was_spread).map(|axis| axis as isize).collect();
        cotangent = ops::broadcast_to(&cotangent, &full)?;
        if !axes.is_empty() {
            cotangent = ops::reshape_to(&ops::sum(&cotangent, Some(&axes), true)?, shape)?;
        }
    }
    Ok(cotangent)
}
