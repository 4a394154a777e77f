//! Counting values in bins.

use super::{Tuple, count};
use crate::array::{ArrayArg, ArrayLike};
use crate::error::{Error, Result};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use weir::Array;
use weir::ops::{self, Bins};

/// A number of bins, or their edges with all their digits.
enum BinsArg {
    Count(usize),
    Edges(Array),
}

impl FromPyObject<'_, '_> for BinsArg {
    type Error = Error;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<BinsArg> {
        if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            let edges: Vec<f64> = object.extract()?;
            return Ok(BinsArg::Edges(Array::from_slice(&edges, &[edges.len()])?));
        }
        match object.extract()? {
            ArrayLike::Array(edges) | ArrayLike::Foreign(edges) if edges.ndim() > 0 => {
                Ok(BinsArg::Edges(edges))
            }
            _ => count("histogram", "bins", object.extract()?).map(BinsArg::Count),
        }
    }
}

functions! {
    /// How often each integer from 0 occurs in a vector, or the sum of its weights. With a `size`
    /// there are that many bins, and larger values are left out; without one, the call waits for
    /// the array's values.
    fn bincount(x: ArrayArg, weights: Option<ArrayArg>, minlength: isize, size: Option<isize>)
        [x, /, weights = None, minlength = 0, *, size = None] = {
        let size = size.map(|size| count("bincount", "size", size)).transpose()?;
        ops::bincount(&x, weights.as_deref(), count("bincount", "minlength", minlength)?, size)
    };
    /// `(counts, edges)`. `bins` is a number of equal bins over `range`, by default that of the
    /// values, or else the edges. A bin holds its lower edge, and the last one both. As a
    /// `density`, the counts integrate to 1.
    #[pyo3(text_signature = "(a, bins=10, range=None, density=False, weights=None, *, stream=None)")]
    fn histogram(
        a: ArrayArg, bins: BinsArg, range: Option<[f64; 2]>, density: bool, weights: Option<ArrayArg>
    ) [a, bins = BinsArg::Count(10), range = None, density = false, weights = None, *] = {
        let bins = match &bins {
            BinsArg::Count(bins) => Bins::Even(*bins, range.map(Into::into)),
            BinsArg::Edges(edges) => Bins::Edges(edges),
        };
        ops::histogram(&a, bins, weights.as_deref(), density).map(|both| Tuple(both.into()))
    };
}
