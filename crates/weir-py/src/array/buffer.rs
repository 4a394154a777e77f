//! The buffer protocol: imports copy, and exports share memory.

use super::PyArray;
use crate::args::{Error, Result};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView};
use pyo3::{ffi, intern};
use std::ffi::{CStr, c_char, c_int};
use std::{ptr, slice};
use weir::internal::shape::{Shape, Strides, is_contiguous};
use weir::internal::{Export, Layouts};
use weir::transforms::is_tracked;
use weir::{Array, DType, Device, Kind, ops};

/// The `struct` module's code for each dtype. bfloat16 has none, so NumPy refuses it.
fn format_of(dtype: DType) -> &'static CStr {
    [c"?", c"B", c"H", c"I", c"Q", c"b", c"h", c"i", c"q", c"e", c"bfloat16", c"f", c"d", c"Zf"]
        [dtype as usize]
}

/// Another object's memory, held until this is dropped.
struct View<'py>(Box<ffi::Py_buffer>, Python<'py>);

impl<'py> View<'py> {
    fn of(object: &Bound<'py, PyAny>) -> PyResult<View<'py>> {
        let mut raw = Box::new(ffi::Py_buffer::new());
        // SAFETY: both pointers are valid, and the box keeps the struct in one place.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *raw, ffi::PyBUF_RECORDS_RO) }
        {
            0 => Ok(View(raw, object.py())),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    fn format(&self) -> &[u8] {
        if self.0.format.is_null() {
            return b"B";
        }
        // SAFETY: the format is a C string that lives as long as the view.
        unsafe { CStr::from_ptr(self.0.format) }.to_bytes()
    }

    fn per_axis(&self, values: *const isize) -> &[isize] {
        if values.is_null() {
            return &[];
        }
        // SAFETY: a view's shape and strides have a value for each axis.
        unsafe { slice::from_raw_parts(values, self.0.ndim as usize) }
    }

    /// The elements, if they lie in row-major order with no gaps.
    fn contiguous(&self) -> Option<&[u8]> {
        if self.0.len == 0 {
            return Some(&[]);
        }
        // SAFETY: the view is filled in, and a contiguous one has `len` bytes at `buf`.
        unsafe {
            (ffi::PyBuffer_IsContiguous(&*self.0, b'C' as c_char) == 1)
                .then(|| slice::from_raw_parts(self.0.buf.cast(), self.0.len as usize))
        }
    }

    /// Strides in elements, if every element is aligned.
    fn aligned_strides(&self) -> Option<Strides> {
        let size = self.0.itemsize;
        let strides = self.per_axis(self.0.strides);
        let aligned = strides.iter().chain([&(self.0.buf as isize)]).all(|step| step % size == 0);
        aligned.then(|| strides.iter().map(|stride| stride / size).collect())
    }

    /// The elements in row-major order, as an array of bytes.
    fn gather(&self) -> Result<Array> {
        Array::from_writer(&[self.0.len as usize], DType::U8, |memory| {
            let (target, order) = (memory.as_mut_ptr().cast(), b'C' as c_char);
            // SAFETY: `memory` has room for `len` bytes.
            match unsafe { ffi::PyBuffer_ToContiguous(target, &*self.0, self.0.len, order) } {
                0 => Ok(()),
                _ => Err(PyErr::fetch(self.1).into()),
            }
        })
    }
}

impl Drop for View<'_> {
    fn drop(&mut self) {
        // SAFETY: the view was filled in, and the token shows that the thread is attached.
        unsafe { ffi::PyBuffer_Release(&mut *self.0) }
    }
}

/// How a buffer's elements become an array's.
struct Encoding {
    dtype: DType,
    big_endian: bool,
    /// Each `f64` in the buffer becomes an `f32`.
    narrows: bool,
}

impl Encoding {
    fn of(view: &View<'_>, keep_f64: bool) -> Result<Encoding> {
        let (order, code) = match view.format() {
            [order @ (b'@' | b'=' | b'<' | b'>' | b'!'), code @ ..] => (*order, code),
            code => (b'@', code),
        };
        let size = view.0.itemsize as usize;
        let sized = |kind| DType::ALL.into_iter().find(|d| d.kind() == kind && d.size() == size);
        let (dtype, narrows) = match (code, size) {
            (b"?", _) => (sized(Kind::Bool), false),
            (b"B" | b"H" | b"I" | b"L" | b"Q" | b"N", _) => (sized(Kind::Unsigned), false),
            (b"b" | b"h" | b"i" | b"l" | b"q" | b"n", _) => (sized(Kind::Signed), false),
            (b"d", 8) if !keep_f64 => (Some(DType::F32), true),
            (b"e" | b"f" | b"d", _) => (sized(Kind::Float), false),
            (b"bfloat16", 2) => (Some(DType::BF16), false),
            (b"Zf", 8) | (b"Zd", 16) => (Some(DType::C64), size == 16),
            _ => (None, false),
        };
        let dtype = dtype.ok_or_else(|| {
            let format = view.format().escape_ascii();
            Error::value(format!("[array] No dtype holds elements of the format '{format}'."))
        })?;
        Ok(Encoding { dtype, big_endian: matches!(order, b'>' | b'!'), narrows })
    }

    fn decode(&self, source: &[u8], target: &mut [u8]) {
        if self.narrows {
            let read = if self.big_endian { f64::from_be_bytes } else { f64::from_le_bytes };
            for (narrow, wide) in target.as_chunks_mut().0.iter_mut().zip(source.as_chunks().0) {
                *narrow = (read(*wide) as f32).to_le_bytes();
            }
            return;
        }
        target.copy_from_slice(source);
        if self.dtype == DType::Bool {
            target.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        } else if self.big_endian {
            let part = if self.dtype == DType::C64 { 4 } else { self.dtype.size() };
            target.chunks_exact_mut(part).for_each(<[u8]>::reverse);
        }
    }
}

/// A copy of the object's buffer, if it has one. Without `keep_f64`, float64 may be narrowed.
pub fn import(object: &Bound<'_, PyAny>, keep_f64: bool) -> Result<Option<Array>> {
    // SAFETY: the pointer is that of a live object.
    if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
        return Ok(None);
    }
    let view = match View::of(object) {
        Ok(view) => view,
        Err(refusal) => return import_unbuffered(object, refusal),
    };
    let shape: Shape = view.per_axis(view.0.shape).iter().map(|&length| length as usize).collect();
    let encoding = Encoding::of(&view, keep_f64 || view.contiguous().is_none())?;
    let dtype = encoding.dtype;
    let decode = |source: &[u8]| {
        Array::from_writer(&shape, dtype, |memory| {
            encoding.decode(source, memory);
            Ok::<_, Error>(())
        })
    };
    Ok(Some(if let Some(source) = view.contiguous() {
        decode(source)?
    } else if let Some(strides) = view.aligned_strides()
        && !(encoding.big_endian || encoding.narrows)
    {
        // SAFETY: the view keeps these aligned elements readable until it is dropped.
        unsafe { Array::from_foreign(Device::Cpu, view.0.buf as u64, &shape, &strides, dtype) }?
    } else {
        decode(view.gather()?.read()?.bytes())?
    }))
}

/// NumPy gives no buffer for the bfloat16 of `ml_dtypes`, and JAX gives none on a GPU.
fn import_unbuffered(object: &Bound<'_, PyAny>, refusal: PyErr) -> Result<Option<Array>> {
    let py = object.py();
    if !object.is_instance(&py.import("numpy")?.getattr("ndarray")?)? {
        return if object.hasattr("__dlpack__")? { Ok(None) } else { Err(refusal.into()) };
    }
    if object.getattr(intern!(py, "dtype"))?.getattr(intern!(py, "name"))?.ne("bfloat16")? {
        return Err(refusal.into());
    }
    let bits = import(&object.call_method1("view", ("uint16",))?, true)?;
    Ok(bits.map(|bits| ops::view(&bits, DType::BF16)).transpose()?)
}

/// What an exported view points into.
struct BufferExport {
    shape: Vec<isize>,
    byte_strides: Vec<isize>,
    _memory: Export,
}

/// Whether memory with these strides is laid out as a consumer's flags ask.
fn layout_suits(flags: c_int, shape: &[usize], strides: &[isize]) -> bool {
    let asks = |flag: c_int| flags & flag == flag;
    let by_rows = is_contiguous(shape, strides);
    let by_columns = || {
        let shape: Shape = shape.iter().rev().copied().collect();
        is_contiguous(&shape, &strides.iter().rev().copied().collect::<Strides>())
    };
    if asks(ffi::PyBUF_F_CONTIGUOUS) {
        by_columns()
    } else if asks(ffi::PyBUF_ANY_CONTIGUOUS) {
        by_rows || by_columns()
    } else {
        by_rows || (asks(ffi::PyBUF_STRIDES) && !asks(ffi::PyBUF_C_CONTIGUOUS))
    }
}

#[pymethods]
impl PyArray {
    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let is_followed = |array: Array| array.dtype().is_inexact() && is_tracked(&array);
        if is_followed(slf.get().get()) {
            slf.py().import("weir.core._numpy")?.call_method0("check_read")?;
        }
        let asks = |flag: c_int| flags & flag == flag;
        let orders = [ffi::PyBUF_C_CONTIGUOUS, ffi::PyBUF_F_CONTIGUOUS, ffi::PyBUF_ANY_CONTIGUOUS];
        let (gaps, writes) =
            (asks(ffi::PyBUF_STRIDES) && !orders.into_iter().any(asks), asks(ffi::PyBUF_WRITABLE));
        let layouts = Layouts { gaps, negative_strides: true, overlaps: !writes };
        let own = slf.get();
        let (array, mut memory) = own.read(slf.py(), || own.export(Device::Cpu, layouts))?;
        // A reader that takes only row-major order, such as `file.write`, gets a copy.
        let is_copy = !writes && !layout_suits(flags, array.shape(), memory.strides());
        if is_copy {
            let copy = ops::contiguous(&array).map_err(Error::from)?;
            memory = PyArray::from(copy).export(Device::Cpu, Layouts::default())?.1;
        }
        if !layout_suits(flags, array.shape(), memory.strides()) || writes && memory.is_read_only()
        {
            return Err(PyBufferError::new_err(
                "The array is not contiguous in the order asked for.",
            ));
        }
        let itemsize = array.dtype().size() as isize;
        let mut filled = ffi::Py_buffer::new();
        filled.buf = memory.address() as *mut _;
        filled.len = array.nbytes() as isize;
        filled.itemsize = itemsize;
        filled.readonly = c_int::from(is_copy || memory.is_read_only());
        filled.ndim = if asks(ffi::PyBUF_ND) { array.ndim() as c_int } else { 1 };
        let mut loan = Box::new(BufferExport {
            shape: array.shape().iter().map(|&length| length as isize).collect(),
            byte_strides: memory.strides().iter().map(|stride| stride * itemsize).collect(),
            _memory: memory,
        });
        let per_axis = |flag, values: &mut [isize]| {
            if asks(flag) && !values.is_empty() { values.as_mut_ptr() } else { ptr::null_mut() }
        };
        filled.shape = per_axis(ffi::PyBUF_ND, &mut loan.shape);
        filled.strides = per_axis(ffi::PyBUF_STRIDES, &mut loan.byte_strides);
        if asks(ffi::PyBUF_FORMAT) {
            filled.format = format_of(array.dtype()).as_ptr().cast_mut();
        }
        filled.internal = Box::into_raw(loan).cast();
        filled.obj = slf.into_ptr();
        // SAFETY: Python passes a struct for this method to fill.
        unsafe { view.write(filled) };
        Ok(())
    }

    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: `__getbuffer__` put a boxed loan there, and each view is released once.
        drop(unsafe { Box::from_raw((*view).internal.cast::<BufferExport>()) });
    }

    // NumPy hides an error from the buffer protocol and comes here, where it is raised again.
    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        slf: &Bound<'py, Self>,
        dtype: Option<&Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let options = PyDict::new(slf.py());
        options.set_item("dtype", dtype)?;
        let convert = if copy == Some(true) { "array" } else { "asarray" };
        let guard = slf.py().import("weir.core._numpy")?.call_method0("guard_for_reader")?;
        let view = match guard.is_none() {
            true => PyMemoryView::from(slf)?.into_any(),
            false => guard.call1((slf,))?,
        };
        slf.py().import("numpy")?.call_method(convert, (view,), Some(&options))
    }
}
