//! Dtypes, their categories and their limits.

use crate::add_functions;
use crate::error::{Error, Result};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyString, PyTuple};
use weir::{DType, Kind};

/// Each category's name and kinds.
const CATEGORIES: [(&str, &[Kind]); 8] = {
    use Kind::*;
    [
        ("complexfloating", &[Complex]),
        ("floating", &[Float]),
        ("inexact", &[Float, Complex]),
        ("signedinteger", &[Signed]),
        ("unsignedinteger", &[Unsigned]),
        ("integer", &[Signed, Unsigned]),
        ("number", &[Signed, Unsigned, Float, Complex]),
        ("generic", &[Bool, Signed, Unsigned, Float, Complex]),
    ]
};

static CATEGORY_CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

pub fn register(core: &Bound<'_, PyModule>) -> PyResult<()> {
    core.add_class::<PyDType>()?;
    for dtype in DType::ALL {
        core.add(attribute_name(dtype), DTypeArg(dtype))?;
    }
    let class = add_enum(core, "DtypeCategory", &CATEGORIES.map(|(name, _)| name))?;
    CATEGORY_CLASS.get_or_init(core.py(), || class.unbind());
    add_functions!(core, issubdtype, isdtype);
    Ok(())
}

/// Adds an `enum.Enum` that counts from 0, and each of its members.
pub fn add_enum<'py>(
    core: &Bound<'py, PyModule>,
    name: &str,
    members: &[&str],
) -> PyResult<Bound<'py, PyAny>> {
    let py = core.py();
    let numbered: Vec<_> = members.iter().zip(0..).collect();
    let options = [("module", "weir.core")].into_py_dict(py)?;
    let class = py.import("enum")?.call_method("Enum", (name, numbered), Some(&options))?;
    class.setattr("__repr__", class.getattr("__str__")?)?;
    core.add(name, &class)?;
    for &member in members {
        core.add(member, class.getattr(member)?)?;
    }
    Ok(class)
}

fn attribute_name(dtype: DType) -> &'static str {
    if dtype == DType::Bool { "bool_" } else { dtype.name() }
}

/// The type of an array's elements.
#[pyclass(frozen, eq, hash, name = "Dtype", module = "weir.core")]
#[derive(PartialEq, Hash)]
pub struct PyDType(DType);

#[pymethods]
impl PyDType {
    /// Bytes in one element.
    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    // Programs take a dtype's name from this text by removing MLX's prefix.
    fn __repr__(&self) -> String {
        format!("mlx.core.{}", self.0)
    }

    fn __reduce__(&self) -> &'static str {
        attribute_name(self.0)
    }
}

/// A dtype as an argument or a result. Python has one object for each.
#[derive(Clone, Copy)]
pub struct DTypeArg(pub DType);

impl FromPyObject<'_, '_> for DTypeArg {
    type Error = Error;

    #[inline]
    fn extract(object: Borrowed<'_, '_, PyAny>) -> Result<DTypeArg> {
        match object.cast_exact::<PyDType>() {
            Ok(dtype) => Ok(DTypeArg(dtype.get().0)),
            Err(_) => Err(not_a_dtype(&object)),
        }
    }
}

/// Names weir's dtype for NumPy's or PyTorch's, or for a string.
#[cold]
fn not_a_dtype(object: &Bound<'_, PyAny>) -> Error {
    let text = object.getattr("__name__").unwrap_or_else(|_| object.clone()).str();
    let text = text.map(|text| text.to_string()).unwrap_or_default();
    let name = match text.rsplit('.').next().unwrap_or_default() {
        "float" => "float32",
        "int" => "int32",
        "complex" => "complex64",
        name => name,
    };
    let (Some(dtype), Ok(given)) =
        (DType::ALL.iter().find(|d| d.to_string() == name), object.repr())
    else {
        return Error::expected("a dtype such as mx.float32", object);
    };
    let suffix = if *dtype == DType::Bool { "_" } else { "" };
    Error::type_(format!("Expected a dtype of weir's, but got {given}. Use mx.{dtype}{suffix}."))
}

impl<'py> IntoPyObject<'py> for DTypeArg {
    type Target = PyDType;
    type Output = Bound<'py, PyDType>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Bound<'py, PyDType>> {
        static OBJECTS: [PyOnceLock<Py<PyDType>>; DType::ALL.len()] =
            [const { PyOnceLock::new() }; _];
        let object = OBJECTS[self.0 as usize].get_or_try_init(py, || Py::new(py, PyDType(self.0)));
        Ok(object?.bind(py).clone())
    }
}

/// The dtypes that a dtype or a category stands for.
fn members(object: &Bound<'_, PyAny>) -> Result<Vec<DType>> {
    let py = object.py();
    if let Some(class) = CATEGORY_CLASS.get(py)
        && object.get_type().is(class)
    {
        let (_, kinds) = CATEGORIES[object.getattr("value")?.extract::<usize>()?];
        return Ok(DType::ALL.into_iter().filter(|dtype| kinds.contains(&dtype.kind())).collect());
    }
    match object.extract() {
        Ok(DTypeArg(dtype)) => Ok(vec![dtype]),
        Err(_) => Err(Error::value("[issubdtype] Each argument must be a dtype or a category.")),
    }
}

/// Whether the first dtype or category lies within the second.
#[pyfunction]
fn issubdtype(arg1: &Bound<'_, PyAny>, arg2: &Bound<'_, PyAny>) -> Result<bool> {
    let (narrow, wide) = (members(arg1)?, members(arg2)?);
    let category_in_dtype = arg2.is_instance_of::<PyDType>() && !arg1.is_instance_of::<PyDType>();
    Ok(!category_in_dtype && narrow.iter().all(|dtype| wide.contains(dtype)))
}

/// Whether `dtype` is of `kind`: a dtype, a name from the array API standard such as
/// `"real floating"`, or a tuple of those.
#[pyfunction]
fn isdtype(dtype: DTypeArg, kind: &Bound<'_, PyAny>) -> Result<bool> {
    let is_of = |kind: &Bound<'_, PyAny>| {
        let Ok(name) = kind.cast::<PyString>() else {
            return Ok(kind.extract::<DTypeArg>()?.0 == dtype.0);
        };
        Ok(match name.to_str()? {
            "bool" => dtype.0 == DType::Bool,
            "signed integer" => dtype.0.kind() == Kind::Signed,
            "unsigned integer" => dtype.0.kind() == Kind::Unsigned,
            "integral" => dtype.0.is_integer(),
            "real floating" => dtype.0.is_float(),
            "complex floating" => dtype.0.kind() == Kind::Complex,
            "numeric" => dtype.0 != DType::Bool,
            other => return Err(Error::value(format!("[isdtype] '{other}' is no kind of dtype."))),
        })
    };
    match kind.cast::<PyTuple>() {
        Ok(kinds) => kinds.iter().try_fold(false, |found, kind| Ok(found || is_of(&kind)?)),
        Err(_) => is_of(kind),
    }
}
