//! The functions of `weir.core`, `weir.core.random` and `weir.core.fast` that record work.

use crate::args::{Error, Ints, Result};
use crate::array::{ArrayArg, PyArray, wrap_all};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use std::ops::Deref;
use weir::Array;

/// Defines Python functions, and a `register` that adds them to a module.
///
/// Each gives its parameters, its Python signature in brackets, and an expression for a `Result`
/// of its [`ToPython`]. All get a last parameter `stream`, which holds while that is evaluated.
macro_rules! functions {
    ($(
        $(#[$($attribute:tt)*])*
        fn $name:ident($($parameter:ident: $type:ty),*) [$($signature:tt)*] = $body:expr;
    )*) => {
        $(
            #[pyo3::pyfunction(signature = ($($signature)*, stream = None))]
            $(#[$($attribute)*])*
            #[allow(clippy::too_many_arguments, non_snake_case, reason = "MLX's signatures")]
            fn $name(
                py: pyo3::Python<'_>,
                $($parameter: $type,)*
                stream: Option<crate::args::StreamArg>,
            ) -> crate::args::Result<pyo3::Py<pyo3::PyAny>> {
                let _scope = crate::args::on(stream)?;
                Ok(crate::ops::ToPython::into_object($body?, py)?)
            }
        )*

        pub fn register(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
            use pyo3::types::PyModuleMethods;
            $(module.add_function(pyo3::wrap_pyfunction!($name, module)?)?;)*
            Ok(())
        }
    };
}

mod convolution;
mod creation;
mod cuda;
mod dtype_info;
mod elementwise;
mod fast;
mod fourier;
mod histogram;
mod layers;
mod linalg;
mod products;
mod quantization;
mod random;
mod reduce;
mod select;
mod shape;

/// Each pair is a second name, and the function that it stands for.
const ALIASES: &[(&str, &str)] = &[
    ("acos", "arccos"),
    ("acosh", "arccosh"),
    ("asin", "arcsin"),
    ("asinh", "arcsinh"),
    ("atan", "arctan"),
    ("atan2", "arctan2"),
    ("atanh", "arctanh"),
    ("bitwise_left_shift", "left_shift"),
    ("bitwise_right_shift", "right_shift"),
    ("concat", "concatenate"),
    ("conj", "conjugate"),
    ("cumulative_prod", "cumprod"),
    ("cumulative_sum", "cumsum"),
    ("empty", "zeros"),
    ("empty_like", "zeros_like"),
    ("permute_dims", "transpose"),
    ("pow", "power"),
];

type Register = fn(&Bound<'_, PyModule>) -> PyResult<()>;

pub fn register(core: &Bound<'_, PyModule>) -> PyResult<()> {
    let groups: &[Register] = &[
        convolution::register,
        creation::register,
        dtype_info::register,
        elementwise::register,
        elementwise::binary::register,
        elementwise::unary::register,
        histogram::register,
        layers::register,
        products::register,
        quantization::register,
        reduce::register,
        reduce::plain::register,
        select::register,
        shape::register,
    ];
    groups.iter().try_for_each(|register| register(core))?;
    crate::add_functions!(
        core,
        shape::broadcast_shapes,
        elementwise::depends,
        products::einsum_path
    );
    for (alias, name) in ALIASES {
        core.add(alias, core.getattr(name)?)?;
    }
    cuda::register(&submodule(core, "fast", fast::register)?)?;
    submodule(core, "fft", fourier::register)?;
    submodule(core, "linalg", linalg::register)?;
    let random = submodule(core, "random", random::register)?;
    crate::add_functions!(&random, random::key, random::seed);
    Ok(())
}

fn submodule<'py>(
    core: &Bound<'py, PyModule>,
    name: &str,
    register: Register,
) -> PyResult<Bound<'py, PyModule>> {
    let module = PyModule::new(core.py(), &format!("weir.core.{name}"))?;
    register(&module)?;
    core.add(name, &module)?;
    Ok(module)
}

/// What a function gives to Python.
trait ToPython {
    fn into_object(self, py: Python<'_>) -> PyResult<Py<PyAny>>;
}

impl ToPython for Array {
    fn into_object(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        PyArray::from(self).into_py_any(py)
    }
}

impl ToPython for Vec<Array> {
    fn into_object(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        wrap_all(self).into_py_any(py)
    }
}

/// Results that Python gets as a tuple, not a list.
struct Tuple(Vec<Array>);

impl ToPython for Tuple {
    fn into_object(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        PyTuple::new(py, wrap_all(self.0))?.into_py_any(py)
    }
}

/// One result on its own, or else several.
enum OneOr<Several> {
    One(Array),
    Several(Several),
}

impl<Several> OneOr<Several> {
    fn new(mut arrays: Vec<Array>, several: fn(Vec<Array>) -> Several) -> Self {
        if arrays.len() == 1 {
            OneOr::One(arrays.remove(0))
        } else {
            OneOr::Several(several(arrays))
        }
    }
}

impl<Several: ToPython> ToPython for OneOr<Several> {
    fn into_object(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self {
            OneOr::One(array) => array.into_object(py),
            OneOr::Several(arrays) => arrays.into_object(py),
        }
    }
}

/// A sequence of arrays.
struct Arrays(Vec<Array>);

impl FromPyObject<'_, '_> for Arrays {
    type Error = Error;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<Arrays> {
        let array = |item: PyResult<Bound<PyAny>>| Ok(item?.extract::<ArrayArg>()?.0);
        object.try_iter()?.map(array).collect::<Result<_>>().map(Arrays)
    }
}

impl Deref for Arrays {
    type Target = [Array];

    fn deref(&self) -> &[Array] {
        &self.0
    }
}

/// An argument for which an integer and a sequence of one integer differ in meaning.
enum IntOrList {
    Int(isize),
    List(Ints),
}

impl FromPyObject<'_, '_> for IntOrList {
    type Error = Error;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<IntOrList> {
        if object.is_instance_of::<pyo3::types::PyInt>() || object.len().is_err() {
            Ok(IntOrList::Int(object.extract()?))
        } else {
            object.extract().map(IntOrList::List)
        }
    }
}

/// Refuses a negative value for the parameter `what` of the function `name`.
fn count(name: &str, what: &str, value: isize) -> Result<usize> {
    usize::try_from(value)
        .map_err(|_| Error::value(format!("[{name}] {what} cannot be negative, but is {value}.")))
}
