//! Functions of each element.

use super::{Arrays, ToPython};
use crate::args::{DTypeArg, Result};
use crate::array::{ArrayArg, ArrayLike, PyArray, raise};
use pyo3::prelude::*;
use weir::{DType, ops};

pub mod unary {
    use super::*;

    macro_rules! unary {
        ($($name:ident $doc:tt)*) => {
            functions! {$(
                #[doc = $doc]
                fn $name(a: ArrayArg) [a, /, *] = ops::$name(&a);
            )*}
        };
    }

    unary! {
        abs "The magnitude of each element."
        arccos "The inverse cosine of each element."
        arccosh "The inverse hyperbolic cosine of each element."
        arcsin "The inverse sine of each element."
        arcsinh "The inverse hyperbolic sine of each element."
        arctan "The inverse tangent of each element."
        arctanh "The inverse hyperbolic tangent of each element."
        ceil "Each element rounded up."
        cos "The cosine of each element."
        cosh "The hyperbolic cosine of each element."
        degrees "Angles in radians, as degrees."
        digamma "The derivative of `lgamma` at each element."
        erf "The error function of each element."
        erfinv "The inverse error function of each element."
        exp "e to the power of each element."
        expm1 "`exp(a) - 1`, accurate near 0."
        floor "Each element rounded down."
        imag "The imaginary part of each element."
        lgamma "The logarithm of the gamma function's magnitude at each element."
        log "The natural logarithm of each element."
        log10 "The logarithm to base 10 of each element."
        log1p "`log(1 + a)`, accurate near 0."
        log2 "The logarithm to base 2 of each element."
        logical_not "Whether each element is 0."
        negative "`-a`."
        radians "Angles in degrees, as radians."
        real "The real part of each element."
        reciprocal "`1 / a`."
        rsqrt "One over the square root of each element."
        sigmoid "`1 / (1 + exp(-a))`."
        sign "-1, 0 or 1 for each element; for a complex one, its direction."
        sin "The sine of each element."
        sinh "The hyperbolic sine of each element."
        sqrt "The square root of each element."
        square "`a * a`."
        stop_gradient "The same values, which derivatives treat as constants."
        tan "The tangent of each element."
        tanh "The hyperbolic tangent of each element."
        trunc "Each element rounded toward 0."
    }
}

pub mod binary {
    use super::*;

    macro_rules! binary {
        ($($name:ident [$($slash:tt)*] $doc:tt)*) => {
            functions! {$(
                #[doc = $doc]
                fn $name(a: ArrayLike, b: ArrayLike) [a, b, $($slash,)* *] = {
                    let (a, b) = ArrayLike::pair(a, b)?;
                    ops::$name(&a, &b)
                };
            )*}
        };
    }

    binary! {
        add [] "`a + b`."
        arctan2 [/] "The angle of the point `(b, a)`."
        bitwise_and [] "`a & b`."
        bitwise_or [] "`a | b`."
        bitwise_xor [] "`a ^ b`."
        divide [] "`a / b`. Integers give float32."
        equal [] "`a == b`."
        floor_divide [] "`a // b`. An integer divided by 0 gives 0."
        greater [] "`a > b`."
        greater_equal [] "`a >= b`."
        left_shift [] "`a << b`."
        less [] "`a < b`."
        less_equal [] "`a <= b`."
        logaddexp [/] "`log(exp(a) + exp(b))`, without overflow."
        logical_and [/] "Whether both elements are nonzero."
        logical_or [/] "Whether either element is nonzero."
        logical_xor [/] "Whether exactly one of the elements is nonzero."
        maximum [/] "The larger of each pair, or NaN if either is. A tie's gradient goes to `b`."
        minimum [/] "The smaller of each pair, or NaN if either is. A tie's gradient goes to `b`."
        multiply [] "`a * b`."
        not_equal [] "`a != b`."
        remainder [] "`a % b`, which has the sign of `b`."
        right_shift [] "`a >> b`."
        subtract [] "`a - b`."
    }
}

functions! {
    /// The elements converted to `dtype`.
    fn astype(a: ArrayArg, dtype: DTypeArg) [a, /, dtype, *] = ops::astype(&a, dtype.0);
    /// The same bytes as `dtype`. Where the sizes differ, the last axis changes its length.
    fn view(a: ArrayArg, dtype: DTypeArg) [a, dtype, *] = ops::view(&a, dtype.0);
    /// The array with its elements in row-major order, with no gaps.
    fn contiguous(a: ArrayArg, allow_col_major: bool) [a, /, allow_col_major = false, *] = {
        // Row-major order is right in either case.
        let _ = allow_col_major;
        ops::contiguous(&a)
    };
    /// The nearest 8-bit floats (E4M3), as uint8 codes.
    fn to_fp8(x: ArrayArg) [x, *] = ops::to_fp8(&x);
    /// The numbers that uint8 codes of 8-bit floats (E4M3) stand for, by default as bfloat16.
    fn from_fp8(x: ArrayArg, dtype: DTypeArg) [x, dtype = DTypeArg(DType::BF16), *] =
        ops::from_fp8(&x, dtype.0);

    /// `~a`.
    fn bitwise_invert(a: ArrayArg) [a, *] = ops::bitwise_invert(&a);
    /// The complex conjugate of each element.
    fn conjugate(a: ArrayArg) [a, *] = ops::conjugate(&a);
    /// `+a`, which equals `a`.
    fn positive(a: ArrayArg) [a, /, *] = Result::<_>::Ok(a.0);
    /// Each element rounded to `decimals` places. Ties go to even.
    fn round(a: ArrayArg, decimals: i32) [a, /, decimals = 0, *] = ops::round(&a, decimals);
    /// `a ** b`.
    fn power(a: ArrayLike, b: ArrayLike) [a, b, /, *] = raise(a, b);
    /// The list `[a // b, a % b]`.
    fn divmod(a: ArrayLike, b: ArrayLike) [a, b, *] = {
        let (a, b) = ArrayLike::pair(a, b)?;
        let quotient = ops::floor_divide(&a, &b)?;
        ops::remainder(&a, &b).map(|remainder| vec![quotient, remainder])
    };
    /// The elements held between two bounds, of which one may be None.
    fn clip(a: ArrayArg, a_min: Option<ArrayLike>, a_max: Option<ArrayLike>) [a, /, a_min, a_max, *] = {
        let bound = |bound: Option<ArrayLike>| bound.map(|bound| bound.beside(a.dtype())).transpose();
        ops::clip(&a, bound(a_min)?.as_ref(), bound(a_max)?.as_ref())
    };
    /// `x` where the condition is true, and `y` elsewhere.
    fn r#where(condition: ArrayArg, x: ArrayLike, y: ArrayLike) [condition, x, y, /, *] = {
        let (x, y) = ArrayLike::pair(x, y)?;
        ops::select(&condition, &x, &y)
    };

    /// Whether each element is neither infinite nor NaN.
    fn isfinite(a: ArrayArg) [a, *] = ops::isfinite(&a);
    /// Whether each element is infinite.
    fn isinf(a: ArrayArg) [a, *] = ops::isinf(&a);
    /// Whether each element is NaN.
    fn isnan(a: ArrayArg) [a, *] = ops::isnan(&a);
    /// Whether each element is negative infinity.
    fn isneginf(a: ArrayArg) [a, *] = ops::isneginf(&a);
    /// Whether each element is positive infinity.
    fn isposinf(a: ArrayArg) [a, *] = ops::isposinf(&a);
    /// Replaces NaN and the infinities. Those default to the dtype's largest finite numbers.
    fn nan_to_num(a: ArrayArg, nan: f64, posinf: Option<f64>, neginf: Option<f64>)
        [a, nan = 0.0, posinf = None, neginf = None, *] = ops::nan_to_num(&a, nan, posinf, neginf);
    /// Whether `abs(a - b) <= atol + rtol * abs(b)`, for each pair.
    fn isclose(a: ArrayArg, b: ArrayArg, rtol: f64, atol: f64, equal_nan: bool)
        [a, b, /, rtol = 1e-5, atol = 1e-8, *, equal_nan = false] =
        ops::isclose(&a, &b, rtol, atol, equal_nan);
    /// Whether `isclose` holds for every pair.
    fn allclose(a: ArrayArg, b: ArrayArg, rtol: f64, atol: f64, equal_nan: bool)
        [a, b, /, rtol = 1e-5, atol = 1e-8, *, equal_nan = false] =
        ops::allclose(&a, &b, rtol, atol, equal_nan);
    /// Whether the shapes and all the elements are equal.
    fn array_equal(a: ArrayLike, b: ArrayLike, equal_nan: bool) [a, b, *, equal_nan = false] = {
        let (a, b) = ArrayLike::pair(a, b)?;
        ops::array_equal(&a, &b, equal_nan)
    };
}

/// The inputs, unchanged. No op has a side effect, so none needs to be ordered after another.
#[pyfunction]
pub fn depends(inputs: &Bound<'_, PyAny>, dependencies: &Bound<'_, PyAny>) -> Result<Py<PyAny>> {
    if !dependencies.is_instance_of::<PyArray>() {
        dependencies.extract::<Arrays>()?;
    }
    Ok(match inputs.cast::<PyArray>() {
        Ok(array) => array.get().get().into_object(inputs.py())?,
        Err(_) => inputs.extract::<Arrays>()?.0.into_object(inputs.py())?,
    })
}
