//! Python's operators.

#![allow(unsafe_op_in_unsafe_fn, reason = "PyO3 generates such code for names from a macro")]

use super::{ArrayLike, PyArray, raise, wrap};
use crate::args::{Error, Result};
use crate::error::type_name;
use pyo3::basic::CompareOp;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use weir::{Array, ops};

type Binary = fn(&Array, &Array) -> weir::Result<Array>;

fn no_operand(object: &Bound<'_, PyAny>) -> Error {
    let name = type_name(object);
    Error::value(format!("An operator cannot combine an array with a {name}. Make it an array."))
}

/// An op's result with `other`, or `NotImplemented` if that is of no type that can become an array.
#[inline]
fn binary(
    other: &Bound<'_, PyAny>,
    op: impl FnOnce(ArrayLike) -> Result<Array>,
) -> Result<Py<PyAny>> {
    match ArrayLike::try_new(other)? {
        Some(operand) => Ok(Py::new(other.py(), PyArray::from(op(operand)?))?.into_any()),
        // Left to Python, `[1] * a` would repeat the list.
        None if is_container(other) => Err(no_operand(other)),
        None => Ok(other.py().NotImplemented()),
    }
}

fn operand(object: &Bound<'_, PyAny>) -> Result<ArrayLike> {
    ArrayLike::try_new(object)?.ok_or_else(|| no_operand(object))
}

impl PyArray {
    #[inline]
    fn apply(&self, op: Binary, other: ArrayLike, reflected: bool) -> Result<Array> {
        let own = self.get();
        let other = other.beside(own.dtype())?;
        Ok(if reflected { op(&other, &own) } else { op(&own, &other) }?)
    }

    fn binary(&self, op: Binary, other: &Bound<'_, PyAny>, reflected: bool) -> Result<Py<PyAny>> {
        binary(other, |other| self.apply(op, other, reflected))
    }

    fn in_place(slf: &Bound<'_, Self>, op: Binary, other: &Bound<'_, PyAny>) -> Result<()> {
        PyArray::update(slf, |own| Ok(op(own, &operand(other)?.beside(own.dtype())?)?))
    }
}

fn is_container(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyList>()
        || object.is_instance_of::<PyTuple>()
        || object.is_instance_of::<PyDict>()
        || object.is_instance_of::<PyString>()
}

fn divide_in_place(a: &Array, b: &Array) -> weir::Result<Array> {
    if !a.dtype().is_inexact() {
        return Err(weir::internal::invalid!(
            "[divide] `/=` cannot hold its result in {}.",
            a.dtype()
        ));
    }
    ops::divide(a, b)
}

/// Defines each operator in its plain, reflected and in-place forms.
macro_rules! binary_operators {
    ($($plain:ident $reflected:ident $in_place:ident: $op:path, $in_place_op:path;)*) => {
        #[pymethods]
        impl PyArray {$(
            fn $plain(&self, other: &Bound<'_, PyAny>) -> Result<Py<PyAny>> {
                self.binary($op, other, false)
            }

            fn $reflected(&self, other: &Bound<'_, PyAny>) -> Result<Py<PyAny>> {
                self.binary($op, other, true)
            }

            fn $in_place(slf: &Bound<'_, Self>, other: &Bound<'_, PyAny>) -> Result<()> {
                PyArray::in_place(slf, $in_place_op, other)
            }
        )*}
    };
}

binary_operators! {
    __add__ __radd__ __iadd__: ops::add, ops::add;
    __sub__ __rsub__ __isub__: ops::subtract, ops::subtract;
    __mul__ __rmul__ __imul__: ops::multiply, ops::multiply;
    __truediv__ __rtruediv__ __itruediv__: ops::divide, divide_in_place;
    __floordiv__ __rfloordiv__ __ifloordiv__: ops::floor_divide, ops::floor_divide;
    __mod__ __rmod__ __imod__: ops::remainder, ops::remainder;
    __matmul__ __rmatmul__ __imatmul__: ops::matmul, ops::matmul;
    __and__ __rand__ __iand__: ops::bitwise_and, ops::bitwise_and;
    __or__ __ror__ __ior__: ops::bitwise_or, ops::bitwise_or;
    __xor__ __rxor__ __ixor__: ops::bitwise_xor, ops::bitwise_xor;
    __lshift__ __rlshift__ __ilshift__: ops::left_shift, ops::left_shift;
    __rshift__ __rrshift__ __irshift__: ops::right_shift, ops::right_shift;
}

fn refuse_modulus(modulus: Option<&Bound<'_, PyAny>>) -> Result<()> {
    modulus.map_or(Ok(()), |_| Err(Error::type_("[power] Arrays take no modulus.")))
}

#[pymethods]
impl PyArray {
    fn __pow__(
        &self,
        other: &Bound<'_, PyAny>,
        modulus: Option<&Bound<'_, PyAny>>,
    ) -> Result<Py<PyAny>> {
        refuse_modulus(modulus)?;
        binary(other, |exponent| raise(ArrayLike::Array(self.get()), exponent))
    }

    fn __rpow__(
        &self,
        other: &Bound<'_, PyAny>,
        modulus: Option<&Bound<'_, PyAny>>,
    ) -> Result<Py<PyAny>> {
        refuse_modulus(modulus)?;
        self.binary(ops::power, other, true)
    }

    fn __ipow__(
        slf: &Bound<'_, Self>,
        other: &Bound<'_, PyAny>,
        _modulus: Option<&Bound<'_, PyAny>>,
    ) -> Result<()> {
        PyArray::update(slf, |own| raise(ArrayLike::Array(own.clone()), operand(other)?))
    }

    fn __richcmp__(&self, other: &Bound<'_, PyAny>, comparison: CompareOp) -> Result<Py<PyAny>> {
        let op = match comparison {
            CompareOp::Eq | CompareOp::Ne if is_container(other) => {
                return Ok(other.py().NotImplemented());
            }
            CompareOp::Eq => ops::equal,
            CompareOp::Ne => ops::not_equal,
            CompareOp::Lt => ops::less,
            CompareOp::Le => ops::less_equal,
            CompareOp::Gt => ops::greater,
            CompareOp::Ge => ops::greater_equal,
        };
        self.binary(op, other, false)
    }

    fn __neg__(&self) -> Result<PyArray> {
        wrap(ops::negative(&self.get()))
    }

    fn __pos__(&self) -> Result<PyArray> {
        self.__copy__()
    }

    fn __abs__(&self) -> Result<PyArray> {
        wrap(ops::abs(&self.get()))
    }

    fn __invert__(&self) -> Result<PyArray> {
        wrap(ops::bitwise_invert(&self.get()))
    }
}
