//! DLPack: imports copy, and exports share memory.

use super::PyArray;
use crate::args::{Error, Result, narrowed};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use pyo3::{ffi, intern};
use std::ffi::{CStr, c_void};
use std::{ptr, slice};
use weir::internal::Export;
use weir::internal::shape::{MAX_DIMS, Shape, Strides, contiguous_strides};
use weir::{Array, DType, Device, Kind, device, ops};

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;
/// CUDA's legacy default stream, as `__dlpack__` numbers it.
const DEFAULT_STREAM: i32 = 1;
const IS_COPIED: u64 = 1 << 1;

/// `DLTensor` of dlpack.h, with its device and dtype spelled out.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Legacy {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Legacy)>,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Versioned)>,
    flags: u64,
    tensor: Tensor,
}

const LEGACY: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";

fn type_code(dtype: DType) -> u8 {
    match dtype.kind() {
        _ if dtype == DType::BF16 => 4,
        Kind::Signed => 0,
        Kind::Unsigned => 1,
        Kind::Float => 2,
        Kind::Complex => 5,
        Kind::Bool => 6,
    }
}

/// Other libraries can take the GPU's memory only from CUDA. Otherwise they get a copy on the host.
fn shared_on(location: Device) -> Device {
    if location == Device::Gpu && device::gpu_is_cuda() { Device::Gpu } else { Device::Cpu }
}

/// A device's type and number.
fn identify(device: Device) -> (i32, i32) {
    match device {
        Device::Gpu => (CUDA, device::info(device).map_or(0, |info| info.ordinal)),
        _ => (CPU, 0),
    }
}

/// Copies an array of any library that speaks DLPack. float64 becomes float32.
#[pyfunction]
#[pyo3(signature = (x, /, *, copy = None))]
pub fn from_dlpack(x: &Bound<'_, PyAny>, copy: Option<bool>) -> Result<PyArray> {
    if let Ok(own) = x.cast::<PyArray>() {
        return Ok(own.get().get().into());
    }
    if !x.hasattr(intern!(x.py(), "__dlpack__"))? {
        return Err(Error::expected("an object with a __dlpack__ method", x));
    }
    if copy == Some(false) {
        return Err(Error::value("[from_dlpack] Imports always copy, but copy is False."));
    }
    let array = import(x)?;
    Ok(ops::astype(&array, narrowed(array.dtype()))?.into())
}

/// A copy of the object's elements, in their own dtype.
pub fn import(object: &Bound<'_, PyAny>) -> Result<Array> {
    let py = object.py();
    // PyTorch lends no tensor that it tracks for gradients, such as a model's parameter.
    let is_tracked = object.getattr_opt(intern!(py, "requires_grad"))?;
    if is_tracked.map(|flag| flag.is_truthy()).transpose()? == Some(true) {
        return import_untracked(&object.call_method0(intern!(py, "detach"))?);
    }
    import_untracked(object)
}

fn import_untracked(object: &Bound<'_, PyAny>) -> Result<Array> {
    let py = object.py();
    let (place, _): (i32, i32) =
        object.call_method0(intern!(py, "__dlpack_device__"))?.extract()?;
    let stream = matches!(place, CUDA | CUDA_MANAGED).then_some([("stream", DEFAULT_STREAM)]);
    let options = stream.map(|stream| stream.into_py_dict(py)).transpose()?;
    // NumPy refuses read-only arrays in the legacy form, but they have buffers.
    let capsule = match object.call_method(intern!(py, "__dlpack__"), (), options.as_ref()) {
        Ok(capsule) => capsule,
        Err(refusal) => return super::buffer::import(object, true)?.ok_or_else(|| refusal.into()),
    };
    // SAFETY: the call checks that it is a capsule of this name, and gives null if not.
    let managed = unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), LEGACY.as_ptr()) };
    // SAFETY: the capsule owns this struct. It is left unconsumed, so it frees it when dropped.
    let managed = unsafe { managed.cast::<Legacy>().as_ref() }.ok_or_else(|| PyErr::fetch(py))?;
    // SAFETY: the producer vouches for the tensor, and the default stream follows its writes.
    unsafe { copy_tensor(&managed.tensor) }
}

/// # Safety
/// The tensor's pointers are valid, and only the default stream may be writing its elements.
unsafe fn copy_tensor(tensor: &Tensor) -> Result<Array> {
    let refuse = |what: String| Error::value(format!("[from_dlpack] weir cannot take {what}."));
    let device = match (tensor.device_type, tensor.device_id) {
        (CPU | CUDA_HOST, _) => Device::Cpu,
        (CUDA | CUDA_MANAGED, id) if device::gpu_is_cuda() && id == identify(Device::Gpu).1 => {
            Device::Gpu
        }
        other => return Err(refuse(format!("memory on the DLPack device {other:?}"))),
    };
    let element = (tensor.code, usize::from(tensor.bits), tensor.lanes);
    let is_complex128 = element == (type_code(DType::C64), 128, 1);
    let dtype =
        DType::ALL.into_iter().find(|&dtype| element == (type_code(dtype), 8 * dtype.size(), 1));
    let dtype = dtype.or(is_complex128.then_some(DType::F64));
    let dtype =
        dtype.ok_or_else(|| refuse(format!("the DLPack type (code, bits, lanes) {element:?}")))?;
    let ndim = tensor.ndim as usize;
    if ndim > MAX_DIMS {
        return Err(refuse(format!("{} dimensions", tensor.ndim)));
    }
    let per_axis = |values| match ndim {
        0 => &[],
        // SAFETY: the shape, and strides that are not null, have a value for each axis.
        _ => unsafe { slice::from_raw_parts(values, ndim) },
    };
    let mut shape: Shape = per_axis(tensor.shape).iter().map(|&length| length as usize).collect();
    let mut strides: Strides = match tensor.strides.is_null() {
        true => contiguous_strides(&shape),
        false => per_axis(tensor.strides).iter().map(|&stride| stride as isize).collect(),
    };
    if is_complex128 {
        shape.push(2);
        strides = strides.iter().map(|stride| 2 * stride).chain([1]).collect();
    }
    let address = tensor.data as u64 + tensor.byte_offset;
    if !address.is_multiple_of(dtype.size() as u64) {
        return Err(refuse("elements that are not aligned".into()));
    }
    // SAFETY: the caller vouches for the elements, and they are aligned.
    let array = unsafe { Array::from_foreign(device, address, &shape, &strides, dtype) }?;
    if !is_complex128 {
        return Ok(array);
    }
    let pairs = ops::view(&ops::astype(&array, DType::F32)?, DType::C64)?;
    Ok(ops::reshape_to(&pairs, &shape[..ndim])?)
}

/// A struct that a consumer gets, followed by what it points into.
#[repr(C)]
struct Loan<Managed> {
    managed: Managed,
    _layout: Vec<i64>,
    _memory: Export,
}

unsafe extern "C" fn end_loan<Managed>(managed: *mut Managed) {
    // SAFETY: the struct is the first field of a boxed loan, and a deleter is called once.
    drop(unsafe { Box::from_raw(managed.cast::<Loan<Managed>>()) });
}

/// A consumer renames the capsule, and then calls the deleter itself.
unsafe extern "C" fn end_unconsumed_loan(capsule: *mut ffi::PyObject) {
    // SAFETY: a capsule that still has the name it was given holds a loan of that form.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, LEGACY.as_ptr()) == 1 {
            end_loan::<Legacy>(ffi::PyCapsule_GetPointer(capsule, LEGACY.as_ptr()).cast());
        } else if ffi::PyCapsule_IsValid(capsule, VERSIONED.as_ptr()) == 1 {
            end_loan::<Versioned>(ffi::PyCapsule_GetPointer(capsule, VERSIONED.as_ptr()).cast());
        }
    }
}

#[pymethods]
impl PyArray {
    fn __dlpack_device__(&self) -> (i32, i32) {
        identify(shared_on(self.get().location()))
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyAny>> {
        // An export waits for the elements, so they are ready on any stream.
        let _ = stream;
        let home = self.get().location();
        let refuse = |why: &str| Err(PyBufferError::new_err(format!("[__dlpack__] {why}")).into());
        let device = match dl_device {
            None => shared_on(home),
            Some((CPU, _)) => Device::Cpu,
            Some(gpu) if device::gpu_is_cuda() && gpu == identify(Device::Gpu) => Device::Gpu,
            Some(_) => return refuse("weir exports to the CPU and to its own CUDA device."),
        };
        if device != home && copy == Some(false) {
            return refuse("The array is on another device, but copy is False.");
        }
        let (array, memory) = if copy == Some(true) {
            PyArray::from(ops::contiguous(&self.get())?).export(device)
        } else {
            self.export(device)
        }?;
        let (ndim, dtype) = (array.ndim(), array.dtype());
        let lengths = array.shape().iter().map(|&length| length as i64);
        let layout: Vec<i64> = lengths.chain(memory.strides().iter().map(|&s| s as i64)).collect();
        let (device_type, device_id) = identify(memory.device());
        let tensor = Tensor {
            data: memory.address() as *mut c_void,
            device_type,
            device_id,
            ndim: ndim as i32,
            code: type_code(dtype),
            bits: 8 * dtype.size() as u8,
            lanes: 1,
            shape: layout.as_ptr(),
            strides: layout[ndim..].as_ptr(),
            byte_offset: 0,
        };
        let context = ptr::null_mut();
        let (loan, name) = if max_version.is_some_and(|(major, _)| major >= 1) {
            let flags = if copy == Some(true) || device != home { IS_COPIED } else { 0 };
            let managed =
                Versioned { version: [1, 0], context, deleter: Some(end_loan), flags, tensor };
            (
                Box::into_raw(Box::new(Loan { managed, _layout: layout, _memory: memory })).cast(),
                VERSIONED,
            )
        } else {
            let managed = Legacy { tensor, context, deleter: Some(end_loan) };
            (
                Box::into_raw(Box::new(Loan { managed, _layout: layout, _memory: memory })).cast(),
                LEGACY,
            )
        };
        // SAFETY: the name is static, and the call gives a new reference or null.
        Ok(unsafe {
            Bound::from_owned_ptr_or_err(
                py,
                ffi::PyCapsule_New(loan, name.as_ptr(), Some(end_unconsumed_loan)),
            )
        }?)
    }
}
