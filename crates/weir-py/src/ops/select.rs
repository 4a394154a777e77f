//! Choosing elements by position or by rank.

use super::{OneOr, Tuple, count};
use crate::args::{Error, Ints, ShapeArg};
use crate::array::{ArrayArg, ArrayLike};
use weir::{Scalar, ops};

functions! {
    /// The slices at these positions of an axis, or the elements of the flattened array.
    fn take(a: ArrayArg, indices: ArrayLike, axis: Option<isize>) [a, /, indices, axis = None, *] =
        match indices {
            ArrayLike::Scalar(Scalar::Int(at)) => {
                ops::take_at(&a, at.try_into().unwrap_or(isize::MAX), axis)
            }
            indices => ops::take(&a, &indices.array()?, axis),
        };
    /// From each line along an axis, the elements that the same line of `indices` names.
    #[pyo3(text_signature = "(a, /, indices, axis=-1, *, stream=None)")]
    fn take_along_axis(a: ArrayArg, indices: ArrayArg, axis: Option<isize>)
        [a, /, indices, axis = Some(-1), *] =
        ops::take_along_axis(&a, &indices, axis);
    /// The array with `values` at the places that `take_along_axis` would read.
    fn put_along_axis(a: ArrayArg, indices: ArrayArg, values: ArrayLike, axis: Option<isize>)
        [a, /, indices, values, axis = None, *] =
        ops::put_along_axis(&a, &indices, &values.beside(a.dtype())?, axis);
    /// The block of shape `slice_size` that starts at `start_indices` on `axes`, elsewhere at 0.
    fn slice(a: ArrayArg, start_indices: ArrayArg, axes: Ints, slice_size: ShapeArg)
        [a, start_indices, axes, slice_size, *] =
        ops::slice(&a, &start_indices, &axes, &slice_size);
    /// The array with `update` at the block that starts at `start_indices` on `axes`.
    fn slice_update(a: ArrayArg, update: ArrayArg, start_indices: ArrayArg, axes: Ints)
        [a, update, start_indices, axes, *] = ops::slice_update(&a, &update, &start_indices, &axes);
    /// For each axis, the positions of the nonzero elements. It waits for the array's values.
    fn nonzero(a: ArrayArg) [a, /, *] = ops::nonzero(&a).map(Tuple);

    /// The elements in ascending order along an axis, with NaNs last. The sort is stable.
    #[pyo3(text_signature = "(a, /, axis=-1, *, stream=None)")]
    fn sort(a: ArrayArg, axis: Option<isize>) [a, /, axis = Some(-1), *] = ops::sort(&a, axis);
    /// The positions that would sort an axis.
    #[pyo3(text_signature = "(a, /, axis=-1, *, stream=None)")]
    fn argsort(a: ArrayArg, axis: Option<isize>) [a, /, axis = Some(-1), *] =
        ops::argsort(&a, axis);
    /// Puts element `kth` where a sort would, with none larger before it and none smaller after.
    #[pyo3(text_signature = "(a, /, kth, axis=-1, *, stream=None)")]
    fn partition(a: ArrayArg, kth: isize, axis: Option<isize>) [a, /, kth, axis = Some(-1), *] =
        ops::partition(&a, kth, axis);
    /// The positions that would `partition` an axis.
    #[pyo3(text_signature = "(a, /, kth, axis=-1, *, stream=None)")]
    fn argpartition(a: ArrayArg, kth: isize, axis: Option<isize>) [a, /, kth, axis = Some(-1), *] =
        ops::argpartition(&a, kth, axis);
    /// The `k` largest elements along an axis.
    #[pyo3(text_signature = "(a, /, k, axis=-1, *, stream=None)")]
    fn topk(a: ArrayArg, k: isize, axis: Option<isize>) [a, /, k, axis = Some(-1), *] =
        ops::topk(&a, count("topk", "k", k)?, axis);
    /// Where `values` would enter a sorted vector: to the "left" or the "right" of equal elements.
    fn searchsorted(sorted_sequence: ArrayArg, values: ArrayLike, side: &str)
        [sorted_sequence, values, /, side = "left", *] = {
        if !matches!(side, "left" | "right") {
            let message = format!("[searchsorted] The side is 'left' or 'right', not '{side}'.");
            return Err(Error::value(message));
        }
        // A number keeps all its digits, and is not rounded to a narrower dtype.
        let is_double = sorted_sequence.dtype() == weir::DType::F64;
        let values = if is_double { values.beside(weir::DType::F64)? } else { values.array()? };
        ops::searchsorted(&sorted_sequence, &values, side == "right")
    };
    /// The distinct elements in order, and on request their first positions, each element's place
    /// among them, and their counts. With a `size` they are cut or filled to that many; without
    /// one, the call waits for the array's values.
    fn unique(
        a: ArrayArg, size: Option<isize>, return_index: bool, return_inverse: bool,
        return_counts: bool, fill_value: Option<ArrayLike>
    ) [
        a, /, size = None, return_index = false, return_inverse = false, return_counts = false,
        fill_value = None, *
    ] = {
        let size = size.map(|size| count("unique", "size", size)).transpose()?;
        let fill = fill_value.map(|fill| fill.beside(a.dtype())).transpose()?;
        ops::unique_with(&a, size, fill.as_ref(), return_inverse).map(|found| {
            let parts = [found.values, found.first, found.inverse, found.counts].into_iter();
            let wanted = parts.zip([true, return_index, return_inverse, return_counts]);
            OneOr::new(wanted.filter_map(|(part, wanted)| wanted.then_some(part)).collect(), Tuple)
        })
    };
}
