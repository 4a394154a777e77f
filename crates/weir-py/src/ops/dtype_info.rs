//! Questions about a dtype's promotion and limits, which take arrays as well as dtypes.

use crate::array::PyArray;
use crate::dtype::DTypeArg;
use crate::error::{Error, Result};
use pyo3::prelude::*;
use weir::{DType, Kind};

pub fn register(core: &Bound<'_, PyModule>) -> PyResult<()> {
    core.add_class::<FloatInfo>()?;
    core.add_class::<IntegerInfo>()?;
    crate::add_functions!(core, can_cast, result_type);
    Ok(())
}

/// A dtype, or an array that stands for its own.
struct DTypeOf(DType);

impl FromPyObject<'_, '_> for DTypeOf {
    type Error = Error;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<DTypeOf> {
        match object.cast::<PyArray>() {
            Ok(array) => Ok(DTypeOf(array.get().get().dtype())),
            Err(_) => Ok(DTypeOf(DTypeArg::extract(object)?.0)),
        }
    }
}

/// Whether promoting `from_` with `to` gives `to`.
#[pyfunction]
fn can_cast(from_: DTypeOf, to: DTypeArg) -> bool {
    from_.0.promote(to.0) == to.0
}

/// The dtype of an operation on arrays of all these dtypes.
#[pyfunction]
#[pyo3(signature = (*arrays_and_dtypes))]
fn result_type(arrays_and_dtypes: Vec<DTypeOf>) -> Result<DTypeArg> {
    let promoted = arrays_and_dtypes.iter().map(|dtype| dtype.0).reduce(DType::promote);
    promoted.map(DTypeArg).ok_or_else(|| Error::value("[result_type] Give an array or a dtype."))
}

/// The limits of a floating-point dtype, or of the parts of a complex one.
#[pyclass(frozen, get_all, name = "finfo", module = "weir.core")]
struct FloatInfo {
    bits: usize,
    min: f64,
    max: f64,
    eps: f64,
    smallest_normal: f64,
    dtype: DTypeArg,
}

#[pymethods]
impl FloatInfo {
    #[new]
    #[pyo3(signature = (arg, /))]
    fn new(arg: DTypeOf) -> Result<FloatInfo> {
        let (dtype, fraction_bits, max_exponent) = match arg.0 {
            DType::F16 => (DType::F16, 10, 15),
            DType::BF16 => (DType::BF16, 7, 127),
            DType::F32 | DType::C64 => (DType::F32, 23, 127),
            DType::F64 => (DType::F64, 52, 1023),
            other => return Err(Error::value(format!("[finfo] {other} is not inexact."))),
        };
        let eps = 0.5f64.powi(fraction_bits);
        let max = (2.0 - eps) * 2f64.powi(max_exponent);
        let smallest_normal = 0.5f64.powi(max_exponent - 1);
        let (bits, dtype) = (8 * dtype.size(), DTypeArg(dtype));
        Ok(FloatInfo { bits, min: -max, max, eps, smallest_normal, dtype })
    }

    fn __repr__(&self) -> String {
        let max = weir::internal::six_digits(self.max);
        format!("finfo(min=-{max}, max={max}, dtype={})", self.dtype.0)
    }
}

/// The limits of an integer dtype.
#[pyclass(frozen, get_all, name = "iinfo", module = "weir.core")]
struct IntegerInfo {
    bits: usize,
    min: i64,
    max: u64,
    dtype: DTypeArg,
}

#[pymethods]
impl IntegerInfo {
    #[new]
    #[pyo3(signature = (arg, /))]
    fn new(arg: DTypeOf) -> Result<IntegerInfo> {
        let bits = 8 * arg.0.size();
        let (min, max) = match arg.0.kind() {
            Kind::Signed => (i64::MIN >> (64 - bits), u64::MAX >> (65 - bits)),
            Kind::Unsigned => (0, u64::MAX >> (64 - bits)),
            _ => return Err(Error::value(format!("[iinfo] {} is not an integer dtype.", arg.0))),
        };
        Ok(IntegerInfo { bits, min, max, dtype: DTypeArg(arg.0) })
    }

    fn __repr__(&self) -> String {
        format!("iinfo(min={}, max={}, dtype={})", self.min, self.max, self.dtype.0)
    }
}
