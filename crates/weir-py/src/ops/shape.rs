//! Views, joining, splitting and padding.

use super::{Arrays, IntOrList, OneOr, Tuple, count};
use crate::args::{Error, Ints, Result, ShapeArg, try_extract};
use crate::array::{ArrayArg, ArrayLike};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use weir::Array;
use weir::internal::shape::contiguous_strides;
use weir::ops::{self, Padding};

fn each(arrays: &[Array], op: fn(&Array) -> weir::Result<Array>) -> Result<OneOr<Vec<Array>>> {
    Ok(OneOr::new(arrays.iter().map(op).collect::<weir::Result<_>>()?, Vec::from))
}

fn roll_all(a: Array, shifts: IntOrList, axes: Option<IntOrList>) -> Result<Array> {
    let moves: Vec<(isize, Option<isize>)> = match (shifts, axes) {
        (IntOrList::Int(shift), Some(IntOrList::List(axes))) => {
            axes.iter().map(|&axis| (shift, Some(axis))).collect()
        }
        (IntOrList::List(shifts), Some(IntOrList::List(axes))) => {
            if shifts.len() < axes.len() {
                return Err(Error::value("[roll] Each axis needs a shift."));
            }
            shifts.iter().zip(axes.iter()).map(|(&shift, &axis)| (shift, Some(axis))).collect()
        }
        (shifts, axis) => {
            let axis = if let Some(IntOrList::Int(axis)) = axis { Some(axis) } else { None };
            match shifts {
                IntOrList::Int(shift) => vec![(shift, axis)],
                IntOrList::List(shifts) => shifts.iter().map(|&shift| (shift, axis)).collect(),
            }
        }
    };
    Ok(moves.into_iter().try_fold(a, |a, (shift, axis)| ops::roll(&a, shift, axis))?)
}

/// The axis of a join, in whose place a second array is a common slip.
struct JoinAxis(isize);

impl FromPyObject<'_, '_> for JoinAxis {
    type Error = Error;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<JoinAxis> {
        match try_extract(&object)? {
            Some(axis) => Ok(JoinAxis(axis)),
            None if object.hasattr("shape")? => Err(Error::type_(
                "The arrays to join go in one list, as in concatenate([a, b]) or stack([a, b]). \
                 The second argument is the axis.",
            )),
            None => Ok(JoinAxis(object.extract()?)),
        }
    }
}

/// One width or one pair for all axes, or a pair for each.
fn pad_widths(object: &Bound<'_, PyAny>, ndim: usize) -> Result<Vec<(usize, usize)>> {
    let pairs = match object.extract::<Ints>() {
        Ok(pair) if !pair.is_empty() => vec![pair],
        _ => match object.extract::<Vec<Ints>>()? {
            pairs if pairs.iter().all(|pair| pair.len() == 2) => pairs,
            _ => return Err(Error::type_("[pad] A list of widths needs a pair for each axis.")),
        },
    };
    let width = |value| count("pad", "A width", value);
    let pair = |pair: &Ints| match **pair {
        [both] => Ok((width(both)?, width(both)?)),
        [before, after] => Ok((width(before)?, width(after)?)),
        _ => Err(Error::type_("[pad] Widths come alone or in pairs.")),
    };
    let widths = pairs.iter().map(pair).collect::<Result<Vec<_>>>()?;
    Ok(if widths.len() == 1 { widths.repeat(ndim) } else { widths })
}

pub fn padding(mode: &str, constant: ArrayLike, dtype: weir::DType) -> Result<Padding> {
    match mode {
        "constant" => constant.beside(dtype).map(Padding::Constant),
        "edge" => Ok(Padding::Edge),
        "reflect" => Ok(Padding::Reflect),
        "symmetric" => Ok(Padding::Symmetric),
        _ => Err(Error::value(format!("[pad] There is no mode '{mode}'."))),
    }
}

functions! {
    /// The elements in another shape, in which one length may be -1.
    fn reshape(a: ArrayArg, shape: Ints) [a, /, shape, *] = ops::reshape(&a, &shape);
    /// Merges the axes from `start_axis` to `end_axis`, both included.
    #[pyo3(text_signature = "(a, /, start_axis=0, end_axis=-1, *, stream=None)")]
    fn flatten(a: ArrayArg, start_axis: isize, end_axis: isize)
        [a, /, start_axis = 0, end_axis = -1, *] = ops::flatten(&a, start_axis, end_axis);
    /// Splits an axis into `shape`, in which one length may be -1.
    fn unflatten(a: ArrayArg, axis: isize, shape: Ints) [a, /, axis, shape, *] =
        ops::unflatten(&a, axis, &shape);
    /// Removes the given axes of length 1, or all of them.
    fn squeeze(a: ArrayArg, axis: Option<Ints>) [a, /, axis = None, *] =
        ops::squeeze(&a, axis.as_deref());
    /// Adds axes of length 1, at these positions of the result.
    fn expand_dims(a: ArrayArg, axis: Ints) [a, /, axis, *] = ops::expand_dims(&a, &axis);
    /// Each array with at least one dimension.
    fn atleast_1d(arys: Arrays) [*arys] = each(&arys, ops::atleast_1d);
    /// Each array with at least two dimensions.
    fn atleast_2d(arys: Arrays) [*arys] = each(&arys, ops::atleast_2d);
    /// Each array with at least three dimensions.
    fn atleast_3d(arys: Arrays) [*arys] = each(&arys, ops::atleast_3d);

    /// The array with its axes in the given order, or reversed.
    fn transpose(a: ArrayArg, axes: Option<Ints>) [a, /, axes = None, *] =
        ops::transpose(&a, axes.as_deref());
    /// Exchanges the last two axes.
    fn matrix_transpose(a: ArrayArg) [a, /, *] = ops::matrix_transpose(&a);
    /// Exchanges two axes.
    fn swapaxes(a: ArrayArg, axis1: isize, axis2: isize) [a, /, axis1, axis2, *] =
        ops::swapaxes(&a, axis1, axis2);
    /// Moves one axis, and keeps the order of the others.
    fn moveaxis(a: ArrayArg, source: isize, destination: isize) [a, /, source, destination, *] =
        ops::moveaxis(&a, source, destination);
    /// Reverses the elements along the given axes, or all.
    fn flip(a: ArrayArg, axis: Option<Ints>) [a, /, axis = None, *] =
        ops::flip(&a, axis.as_deref());
    /// A view with any strides over the elements in row-major order. It must stay inside them.
    fn as_strided(a: ArrayArg, shape: Option<ShapeArg>, strides: Option<Ints>, offset: isize)
        [a, /, shape = None, strides = None, offset = 0, *] = {
        let shape = shape.as_deref().unwrap_or(a.shape());
        // Refuses a shape whose strides would overflow.
        ops::zeros(shape, a.dtype())?;
        let row_major = contiguous_strides(shape);
        let offset = count("as_strided", "offset", offset)?;
        ops::as_strided(&a, shape, strides.as_deref().unwrap_or(&row_major), offset)
    };

    /// The array repeated to fill `shape`, with no copy.
    fn broadcast_to(a: ArrayArg, shape: ShapeArg) [a, /, shape, *] = ops::broadcast_to(&a, &shape);
    /// The arrays, broadcast to one shape.
    fn broadcast_arrays(arrays: Arrays) [*arrays] = ops::broadcast_arrays(&arrays).map(Tuple);
    /// The coordinates of a grid. Indexing "xy" exchanges its first two axes, and "ij" does not.
    fn meshgrid(arrays: Arrays, sparse: bool, indexing: &str)
        [*arrays, sparse = false, indexing = "xy"] = {
        if !matches!(indexing, "xy" | "ij") {
            let message = format!("[meshgrid] Indexing is 'xy' or 'ij', not '{indexing}'.");
            return Err(Error::value(message));
        }
        ops::meshgrid(&arrays, sparse, indexing == "xy").map(Tuple)
    };

    /// Joins arrays along an axis. With None, they are flattened first.
    #[pyo3(text_signature = "(arrays, axis=0, *, stream=None)")]
    fn concatenate(arrays: Arrays, axis: Option<JoinAxis>) [arrays, axis = Some(JoinAxis(0)), *] =
        ops::concatenate(&arrays, axis.map(|axis| axis.0));
    /// Joins arrays of one shape along a new axis.
    #[pyo3(text_signature = "(arrays, axis=0, *, stream=None)")]
    fn stack(arrays: Arrays, axis: Option<JoinAxis>) [arrays, axis = Some(JoinAxis(0)), *] =
        ops::stack(&arrays, axis.map_or(0, |axis| axis.0));
    /// Cuts an axis into so many equal parts, or before each of some positions.
    fn split(a: ArrayArg, indices_or_sections: IntOrList, axis: isize)
        [a, /, indices_or_sections, axis = 0, *] = match indices_or_sections {
        IntOrList::Int(parts) => ops::split(&a, count("split", "The count", parts)?, axis),
        IntOrList::List(cuts) => ops::split_at(&a, &cuts, axis),
    };
    /// The arrays at each position of an axis.
    fn unstack(x: ArrayArg, axis: isize) [x, /, *, axis = 0] = ops::unstack(&x, axis).map(Tuple);
    /// Repeats each element along an axis, or of the flattened array.
    fn repeat(array: ArrayArg, repeats: isize, axis: Option<isize>)
        [array, repeats, axis = None, *] =
        ops::repeat(&array, count("repeat", "repeats", repeats)?, axis);
    /// Lays copies of the array side by side, `reps` along each of the last axes.
    fn tile(a: ArrayArg, reps: ShapeArg) [a, reps, /, *] = ops::tile(&a, &reps);
    /// Moves elements along axes, or in row-major order. What leaves one end enters at the other.
    fn roll(a: ArrayArg, shift: IntOrList, axis: Option<IntOrList>) [a, /, shift, axis = None, *] =
        roll_all(a.0, shift, axis);
    /// Adds elements before and after each axis. The modes are "constant", "edge", "reflect" and
    /// "symmetric".
    #[pyo3(text_signature = "(a, pad_width, mode='constant', constant_values=0, *, stream=None)")]
    fn pad(a: ArrayArg, pad_width: &Bound<'_, PyAny>, mode: &str, constant_values: ArrayLike)
        [a, pad_width, mode = "constant", constant_values = ArrayLike::Scalar(0.into()), *] = {
        let padding = padding(mode, constant_values, a.dtype())?;
        ops::pad(&a, &pad_widths(pad_width, a.ndim())?, &padding)
    };
}

/// The shape that all these shapes broadcast to.
#[pyfunction(signature = (*shapes))]
pub fn broadcast_shapes<'py>(shapes: &Bound<'py, PyTuple>) -> Result<Bound<'py, PyTuple>> {
    if shapes.is_empty() || shapes.iter().any(|shape| shape.len().is_err()) {
        return Err(Error::value("[broadcast_shapes] Takes one or more sequences of lengths."));
    }
    let lengths: Vec<ShapeArg> = shapes.extract()?;
    Ok(PyTuple::new(shapes.py(), ops::broadcast_shapes(lengths.iter().map(|shape| &**shape))?)?)
}
