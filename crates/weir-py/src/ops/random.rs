//! `weir.core.random`.

use super::count;
use super::creation::dtype_or;
use crate::args::{DTypeArg, Error, Result, ShapeArg, default_dtype, try_extract};
use crate::array::{ArrayArg, ArrayLike, PyArray, wrap};
use pyo3::prelude::*;
use weir::random::{self, Draws, Parameter};
use weir::{DType, Scalar};

type Key = Option<ArrayArg>;

fn seed_of(object: &Bound<'_, PyAny>) -> Result<u64> {
    match try_extract(object)? {
        Some(seed) => Ok(seed),
        None => {
            let given = object.str()?;
            Err(Error::type_(format!("A seed is an integer from 0 to 2^64 - 1, not {given}.")))
        }
    }
}

/// A bound, beside an array of `dtype` or else on its own.
fn bound(value: ArrayLike, dtype: Option<DType>) -> Result<Parameter> {
    Ok(match (value, dtype) {
        (ArrayLike::Scalar(number), Some(dtype)) => Parameter::number(number, dtype),
        (ArrayLike::Scalar(number @ Scalar::Int(whole)), None)
            if (i64::MIN.into()..=u64::MAX.into()).contains(&whole) =>
        {
            Parameter::number(number, default_dtype(number))
        }
        (value, Some(dtype)) => (&value.beside(dtype)?).into(),
        (value, None) => (&value.array()?).into(),
    })
}

fn probability(value: ArrayLike) -> Result<Parameter> {
    let is_float = matches!(value, ArrayLike::Scalar(Scalar::Float(_)));
    bound(value, is_float.then_some(DType::F32))
}

/// A parameter of a distribution that is drawn in float64.
fn precise(value: ArrayLike) -> Result<Parameter> {
    Ok(match value {
        ArrayLike::Scalar(number @ Scalar::Complex(..)) => Parameter::number(number, DType::C64),
        ArrayLike::Scalar(number) => Parameter::number(number, DType::F64),
        ArrayLike::Array(array) | ArrayLike::Foreign(array) => (&array).into(),
    })
}

/// The key for a seed.
#[pyfunction]
pub fn key(seed: &Bound<'_, PyAny>) -> Result<PyArray> {
    wrap(random::key(seed_of(seed)?))
}

/// Seeds this thread's draws. Threads that never call it derive their state from the last seed.
#[pyfunction]
pub fn seed(seed: &Bound<'_, PyAny>) -> Result<()> {
    seed_of(seed).map(random::seed)
}

functions! {
    /// `num` independent keys, as the rows of an array.
    fn split(key: ArrayArg, num: isize) [key, num = 2] =
        random::split(&key, count("split", "num", num)?);

    /// Uniform numbers in `[low, high)`, by default float32.
    #[pyo3(text_signature = "(low=0, high=1, shape=(), dtype=None, key=None, stream=None)")]
    fn uniform(low: ArrayLike, high: ArrayLike, shape: ShapeArg, dtype: Option<DTypeArg>, key: Key) [
        low = ArrayLike::Scalar(0.into()), high = ArrayLike::Scalar(1.into()),
        shape = ShapeArg::default(), dtype = None, key = None
    ] = {
        let dtype = dtype_or(dtype, DType::F32);
        let (low, high) = (bound(low, Some(dtype))?, bound(high, Some(dtype))?);
        random::uniform(low, high, &shape, dtype, key.as_deref())
    };
    /// Normal numbers with mean `loc` and standard deviation `scale`, by default 0 and 1.
    #[pyo3(text_signature = "(shape=(), dtype=None, loc=None, scale=None, key=None, stream=None)")]
    fn normal(
        shape: ShapeArg, dtype: Option<DTypeArg>, loc: Option<ArrayLike>, scale: Option<ArrayLike>,
        key: Key
    ) [shape = ShapeArg::default(), dtype = None, loc = None, scale = None, key = None] = {
        let dtype = dtype_or(dtype, DType::F32);
        let given = |value: Option<ArrayLike>| value.map(|value| value.beside(dtype)).transpose();
        random::normal(&shape, dtype, given(loc)?.as_ref(), given(scale)?.as_ref(), key.as_deref())
    };
    /// Standard normal numbers between `lower` and `upper`. The shape defaults to theirs.
    fn truncated_normal(
        lower: ArrayLike, upper: ArrayLike, shape: Option<ShapeArg>, dtype: Option<DTypeArg>, key: Key
    ) [lower, upper, shape = None, dtype = None, key = None] = {
        let dtype = dtype_or(dtype, DType::F32);
        let (lower, upper) = (bound(lower, Some(dtype))?, bound(upper, Some(dtype))?);
        random::truncated_normal(lower, upper, shape.as_deref(), dtype, key.as_deref())
    };
    /// Normal float32 vectors with this mean and covariance, on a last axis after `shape`.
    #[pyo3(text_signature = "(mean, cov, shape=(), dtype=None, key=None, stream=None)")]
    fn multivariate_normal(
        mean: ArrayArg, cov: ArrayArg, shape: ShapeArg, dtype: Option<DTypeArg>, key: Key
    ) [mean, cov, shape = ShapeArg::default(), dtype = None, key = None] = {
        if dtype_or(dtype, DType::F32) != DType::F32 {
            return Err(Error::value("[multivariate_normal] The dtype must be float32."));
        }
        random::multivariate_normal(&mean, &cov, &shape, key.as_deref())
    };
    /// Standard Gumbel numbers.
    #[pyo3(text_signature = "(shape=(), dtype=None, key=None, stream=None)")]
    fn gumbel(shape: ShapeArg, dtype: Option<DTypeArg>, key: Key)
        [shape = ShapeArg::default(), dtype = None, key = None] =
        random::gumbel(&shape, dtype_or(dtype, DType::F32), key.as_deref());
    /// Laplace numbers, centred on `loc`.
    #[pyo3(text_signature = "(shape=(), dtype=None, loc=0.0, scale=1.0, key=None, stream=None)")]
    fn laplace(shape: ShapeArg, dtype: Option<DTypeArg>, loc: f64, scale: f64, key: Key)
        [shape = ShapeArg::default(), dtype = None, loc = 0.0, scale = 1.0, key = None] =
        random::laplace(&shape, dtype_or(dtype, DType::F32), loc, scale, key.as_deref());
    /// Gamma numbers with concentration `a` and scale 1. The shape defaults to that of `a`.
    fn gamma(a: ArrayLike, shape: Option<ShapeArg>, dtype: Option<DTypeArg>, key: Key)
        [a, shape = None, dtype = None, key = None] =
        random::gamma(precise(a)?, shape.as_deref(), dtype_or(dtype, DType::F32), key.as_deref());
    /// Beta numbers with concentrations `a` and `b`. The shape defaults to theirs.
    fn beta(a: ArrayLike, b: ArrayLike, shape: Option<ShapeArg>, dtype: Option<DTypeArg>, key: Key)
        [a, b, shape = None, dtype = None, key = None] = {
        let dtype = dtype_or(dtype, DType::F32);
        random::beta(precise(a)?, precise(b)?, shape.as_deref(), dtype, key.as_deref())
    };

    /// Poisson counts with mean `lam`, by default int32. The shape defaults to that of `lam`.
    fn poisson(lam: ArrayLike, shape: Option<ShapeArg>, dtype: Option<DTypeArg>, key: Key)
        [lam, shape = None, dtype = None, key = None] = {
        let dtype = dtype_or(dtype, DType::I32);
        random::poisson(precise(lam)?, shape.as_deref(), dtype, key.as_deref())
    };
    /// Integers in `[low, high)`, by default int32.
    #[pyo3(text_signature = "(low, high, shape=(), dtype=None, key=None, stream=None)")]
    fn randint(low: ArrayLike, high: ArrayLike, shape: ShapeArg, dtype: Option<DTypeArg>, key: Key)
        [low, high, shape = ShapeArg::default(), dtype = None, key = None] = {
        let (low, high) = (bound(low, None)?, bound(high, None)?);
        random::randint(low, high, &shape, dtype_or(dtype, DType::I32), key.as_deref())
    };
    /// Bools that are true with probability `p`. The shape defaults to that of `p`.
    #[pyo3(text_signature = "(p=0.5, shape=None, key=None, stream=None)")]
    fn bernoulli(p: ArrayLike, shape: Option<ShapeArg>, key: Key)
        [p = ArrayLike::Scalar(0.5.into()), shape = None, key = None] =
        random::bernoulli(probability(p)?, shape.as_deref(), key.as_deref());
    /// Positions on `axis`, with the probabilities of `softmax(logits)`. Give the result's `shape`,
    /// or `num_samples` for a new last axis, or neither for one from each distribution.
    #[pyo3(text_signature = "(logits, axis=-1, shape=None, num_samples=None, key=None, stream=None)")]
    fn categorical(
        logits: ArrayArg, axis: isize, shape: Option<ShapeArg>, num_samples: Option<isize>, key: Key
    ) [logits, axis = -1, shape = None, num_samples = None, key = None] = {
        let draws = match (shape.as_deref(), num_samples) {
            (None, None) => Draws::One,
            (Some(shape), None) => Draws::Shape(shape),
            (None, Some(each)) => Draws::Each(count("categorical", "num_samples", each)?),
            _ => return Err(Error::value("[categorical] Give shape or num_samples, not both.")),
        };
        random::categorical(&logits, axis, draws, key.as_deref())
    };
    /// The numbers below `x` in random order, or an array with one axis shuffled.
    fn permutation(x: ArrayLike, axis: isize, key: Key) [x, axis = 0, key = None] = match x {
        ArrayLike::Scalar(Scalar::Int(length)) => {
            let length = count("permutation", "x", length.try_into().unwrap_or(isize::MAX))?;
            random::permutation(length, key.as_deref())
        }
        x => random::shuffle(&x.array()?, axis, key.as_deref()),
    };
}
