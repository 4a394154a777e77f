//! Reductions and scans.

use super::creation::dtype_or;
use super::{Tuple, count};
use crate::args::{DTypeArg, Ints};
use crate::array::ArrayArg;
use weir::ops;

pub mod plain {
    use super::*;

    macro_rules! reductions {
        ($($name:ident $doc:tt)*) => {
            functions! {$(
                #[doc = $doc]
                fn $name(a: ArrayArg, axis: Option<Ints>, keepdims: bool)
                    [a, /, axis = None, keepdims = false, *] =
                    ops::$name(&a, axis.as_deref(), keepdims);
            )*}
        };
    }

    reductions! {
        all "Whether every element is nonzero, over the given axes or all."
        any "Whether some element is nonzero, over the given axes or all."
        logsumexp "`log(sum(exp(a)))` over the given axes or all, without overflow."
        max "The largest element over the given axes or all. Ties share the gradient."
        mean "The mean over the given axes or all."
        median "The median over the given axes or all."
        min "The smallest element over the given axes or all. Ties share the gradient."
        prod "The product over the given axes or all."
        sum "The sum over the given axes or all."
    }
}

functions! {
    /// How many elements are nonzero, over the given axes or all.
    fn count_nonzero(a: ArrayArg, axis: Option<Ints>, keepdims: bool)
        [a, /, axis = None, *, keepdims = false] =
        ops::count_nonzero(&a, axis.as_deref(), keepdims);
    /// The smallest and the largest element, over the given axes or all.
    fn minmax(a: ArrayArg, axis: Option<Ints>, keepdims: bool)
        [a, /, axis = None, keepdims = false, *] = {
        let extremes = [ops::min, ops::max].map(|extreme| extreme(&a, axis.as_deref(), keepdims));
        extremes.into_iter().collect::<weir::Result<_>>().map(Tuple)
    };
    /// The position of the first largest element, on an axis or in the flattened array.
    fn argmax(a: ArrayArg, axis: Option<isize>, keepdims: bool)
        [a, /, axis = None, keepdims = false, *] =
        ops::argmax(&a, axis, keepdims);
    /// The position of the first smallest element, on an axis or in the flattened array.
    fn argmin(a: ArrayArg, axis: Option<isize>, keepdims: bool)
        [a, /, axis = None, keepdims = false, *] =
        ops::argmin(&a, axis, keepdims);
    /// The variance. Its divisor is the count less `ddof`, whose other name is `correction`.
    fn var(a: ArrayArg, axis: Option<Ints>, keepdims: bool, ddof: isize, correction: Option<isize>)
        [a, /, axis = None, keepdims = false, ddof = 0, *, correction = None] =
        ops::var(&a, axis.as_deref(), keepdims, correction.unwrap_or(ddof));
    /// The standard deviation: the square root of `var`.
    #[pyo3(name = "std")]
    fn deviation(
        a: ArrayArg, axis: Option<Ints>, keepdims: bool, ddof: isize, correction: Option<isize>
    ) [a, /, axis = None, keepdims = false, ddof = 0, *, correction = None] =
        ops::std(&a, axis.as_deref(), keepdims, correction.unwrap_or(ddof));
    /// `exp(a)`, scaled to sum to 1 over the given axes or all. It is always `precise`.
    fn softmax(a: ArrayArg, axis: Option<Ints>, precise: bool)
        [a, /, axis = None, *, precise = false] = {
        let _ = precise;
        ops::softmax(&a, axis.as_deref())
    };

    /// The running sum along an axis, or of the flattened array.
    fn cumsum(
        a: ArrayArg, axis: Option<isize>, reverse: bool, inclusive: bool, dtype: Option<DTypeArg>
    ) [a, /, axis = None, *, reverse = false, inclusive = true, dtype = None] =
        ops::cumsum(&ops::astype(&a, dtype_or(dtype, a.dtype()))?, axis, reverse, inclusive);
    /// The running product along an axis, or of the flattened array.
    fn cumprod(
        a: ArrayArg, axis: Option<isize>, reverse: bool, inclusive: bool, dtype: Option<DTypeArg>
    ) [a, /, axis = None, *, reverse = false, inclusive = true, dtype = None] =
        ops::cumprod(&ops::astype(&a, dtype_or(dtype, a.dtype()))?, axis, reverse, inclusive);
    /// The running maximum along an axis, or of the flattened array.
    fn cummax(a: ArrayArg, axis: Option<isize>, reverse: bool, inclusive: bool)
        [a, /, axis = None, *, reverse = false, inclusive = true] =
        ops::cummax(&a, axis, reverse, inclusive);
    /// The running minimum along an axis, or of the flattened array.
    fn cummin(a: ArrayArg, axis: Option<isize>, reverse: bool, inclusive: bool)
        [a, /, axis = None, *, reverse = false, inclusive = true] =
        ops::cummin(&a, axis, reverse, inclusive);
    /// `log(cumsum(exp(a)))`, without overflow.
    fn logcumsumexp(a: ArrayArg, axis: Option<isize>, reverse: bool, inclusive: bool)
        [a, /, axis = None, *, reverse = false, inclusive = true] =
        ops::logcumsumexp(&a, axis, reverse, inclusive);
    /// The differences between neighbours along an axis, taken `n` times.
    #[pyo3(text_signature = "(a, /, n=1, axis=-1, *, stream=None)")]
    fn diff(a: ArrayArg, n: isize, axis: isize) [a, /, n = 1, axis = -1, *] =
        ops::diff(&a, count("diff", "n", n)?, axis);
}
