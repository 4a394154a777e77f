//! `weir.core.fast.cuda_kernel`, `precompiled_cuda_kernel` and `metal_kernel`.

use super::Arrays;
use crate::add_functions;
use crate::args::{DTypeArg, Error, Result, ShapeArg, StreamArg, on};
use crate::array::{PyArray, wrap_all};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt};
use weir::device::{self, Device};
use weir::fast::{self, CudaLaunch, MetalKernel, Template};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    add_functions!(module, cuda_kernel, metal_kernel, precompiled_cuda_kernel);
    Ok(())
}

/// An op's name, and what its errors end with.
#[derive(Clone, Copy)]
struct Op(&'static str, &'static str);

const CUDA: Op = Op("cuda_kernel", "");
const PRECOMPILED: Op = Op("precompiled_cuda_kernel", "");
const METAL: Op = Op("metal_kernel", MetalKernel::ADVICE);

impl Op {
    fn refuse(self, why: &str) -> Error {
        Error::value(format!("[{}] {why}{}", self.0, self.1))
    }

    fn outputs(
        self,
        shapes: Vec<ShapeArg>,
        dtypes: Vec<DTypeArg>,
    ) -> Result<Vec<(Vec<usize>, weir::DType)>> {
        if shapes.len() != dtypes.len() {
            let (shapes, dtypes) = (shapes.len(), dtypes.len());
            let why = format!("There are {shapes} output shapes, but {dtypes} output dtypes.");
            return Err(self.refuse(&why));
        }
        Ok(shapes.iter().zip(dtypes).map(|(shape, dtype)| (shape.to_vec(), dtype.0)).collect())
    }

    fn triple(self, what: &str, lengths: ShapeArg) -> Result<[usize; 3]> {
        let refuse = |_| self.refuse(&format!("The {what} must have three lengths."));
        lengths[..].try_into().map_err(refuse)
    }

    fn template_value(self, value: &Bound<'_, PyAny>) -> Result<Template> {
        if value.is_instance_of::<PyBool>() {
            Ok(Template::Bool(value.extract()?))
        } else if value.is_instance_of::<PyInt>() {
            Ok(Template::Int(value.extract()?))
        } else {
            let refuse = |_| self.refuse("A template takes dtypes, ints and bools.");
            Ok(Template::Type(value.extract::<DTypeArg>().map_err(refuse)?.0))
        }
    }

    fn kernel(
        self,
        name: String,
        [input_names, output_names]: [Vec<String>; 2],
        source: String,
        header: &str,
    ) -> Result<fast::CudaKernel> {
        if output_names.is_empty() {
            return Err(self.refuse("A kernel needs an output."));
        }
        Ok(fast::CudaKernel { name, input_names, output_names, source, header: header.into() })
    }
}

fn scalar_bytes(value: &Bound<'_, PyAny>) -> Result<Vec<u8>> {
    if value.is_instance_of::<PyBool>() {
        Ok(vec![value.extract::<bool>()?.into()])
    } else if value.is_instance_of::<PyInt>() {
        Ok(value.extract::<i32>()?.to_ne_bytes().into())
    } else if value.is_instance_of::<PyFloat>() {
        Ok(value.extract::<f32>()?.to_ne_bytes().into())
    } else {
        Err(PRECOMPILED.refuse("The scalars must be bools, ints or floats."))
    }
}

/// A kernel from `cuda_kernel` or `metal_kernel`. A call gives the list of its outputs.
#[pyclass(frozen, module = "weir.core.fast")]
struct Kernel(Language);

enum Language {
    Cuda { kernel: fast::CudaKernel, shared_memory: u32 },
    Metal(MetalKernel),
}

#[pymethods]
impl Kernel {
    /// What is compiled before a Metal kernel's text. Tests use it where there is no GPU.
    #[classattr]
    fn _metal_prelude() -> &'static str {
        MetalKernel::PRELUDE
    }

    #[pyo3(signature = (
        *, inputs, output_shapes, output_dtypes, grid, threadgroup, template = None,
        init_value = None, verbose = false, stream = None
    ))]
    #[allow(clippy::too_many_arguments, reason = "MLX's signature")]
    fn __call__(
        &self,
        py: Python<'_>,
        inputs: Arrays,
        output_shapes: Vec<ShapeArg>,
        output_dtypes: Vec<DTypeArg>,
        grid: ShapeArg,
        threadgroup: ShapeArg,
        template: Option<Vec<(String, Bound<'_, PyAny>)>>,
        init_value: Option<f64>,
        verbose: bool,
        stream: Option<StreamArg>,
    ) -> Result<Vec<PyArray>> {
        let (op, shared_memory) = match self.0 {
            Language::Cuda { shared_memory, .. } => (CUDA, shared_memory),
            Language::Metal(_) => (METAL, 0),
        };
        // Some packages ask only `metal.is_available()`, whatever their default device is.
        let _scope = match (&self.0, stream) {
            (Language::Metal(_), None) if device::gpu_is_cuda() => {
                Some(device::scope(Device::Gpu)?)
            }
            (_, stream) => on(stream)?,
        };
        let template = template.into_iter().flatten();
        let template = template.map(|(name, value)| Ok((name, op.template_value(&value)?)));
        let template = template.collect::<Result<Vec<_>>>()?;
        let launch = CudaLaunch {
            inputs: inputs.0,
            outputs: op.outputs(output_shapes, output_dtypes)?,
            grid: op.triple("grid", grid)?,
            threadgroup: op.triple("threadgroup", threadgroup)?,
            shared_memory,
            init_value,
        };
        if verbose {
            let text = match &self.0 {
                Language::Cuda { kernel, .. } => kernel.text(&template, &launch),
                Language::Metal(kernel) => kernel.text(&template, &launch),
            };
            py.import("builtins")?.call_method1("print", (text?,))?;
        }
        // SAFETY: whoever writes a kernel answers for it.
        Ok(wrap_all(unsafe {
            match &self.0 {
                Language::Cuda { kernel, .. } => kernel.call(&template, &launch),
                Language::Metal(kernel) => kernel.call(&template, &launch),
            }
        }?))
    }
}

/// Makes a function that runs `source`, the body of a CUDA kernel, with a pointer of each name.
/// `header` goes before it. Inputs are always in row-major order, and their strides say so.
#[pyfunction(signature = (
    name, input_names, output_names, source, header = "", ensure_row_contiguous = true,
    shared_memory = 0
))]
fn cuda_kernel(
    name: String,
    input_names: Vec<String>,
    output_names: Vec<String>,
    source: String,
    header: &str,
    ensure_row_contiguous: bool,
    shared_memory: u32,
) -> Result<Kernel> {
    // An array's layout depends on what it was planned with, and must not show in a result.
    let _ = ensure_row_contiguous;
    let kernel = CUDA.kernel(name, [input_names, output_names], source, header)?;
    Ok(Kernel(Language::Cuda { kernel, shared_memory }))
}

/// Makes a function that runs `source`, the body of a Metal kernel, on a CUDA GPU. `header` goes
/// before it. Inputs are always in row-major order, and their strides say so.
#[pyfunction(signature = (
    name, input_names, output_names, source, header = "", ensure_row_contiguous = true,
    atomic_outputs = false, compile_options = None
))]
#[allow(clippy::too_many_arguments, reason = "MLX's signature")]
fn metal_kernel(
    name: String,
    input_names: Vec<String>,
    output_names: Vec<String>,
    source: String,
    header: &str,
    ensure_row_contiguous: bool,
    atomic_outputs: bool,
    compile_options: Option<Bound<'_, PyAny>>,
) -> Result<Kernel> {
    let _ = ensure_row_contiguous;
    let kernel = METAL.kernel(name, [input_names, output_names], source, header)?;
    let allows_fma = compile_options.map_or(Ok(true), |options| allows_fma(&options))?;
    Ok(Kernel(Language::Metal(MetalKernel::new(kernel, atomic_outputs, allows_fma))))
}

/// A kernel that asks for safe math counts on a statement's result being rounded, and NVRTC can
/// promise that only by fusing nothing.
fn allows_fma(options: &Bound<'_, PyAny>) -> Result<bool> {
    let refuse = || {
        METAL.refuse("compile_options is a dict that may set math_mode to safe, relaxed or fast.")
    };
    let mut allows = true;
    for (name, value) in options.cast::<PyDict>().map_err(|_| refuse())? {
        allows = match (&name.to_string()[..], &value.to_string()[..]) {
            ("math_mode", "safe") => false,
            ("math_mode", "relaxed" | "fast") => true,
            _ => return Err(refuse()),
        };
    }
    Ok(allows)
}

/// Runs the function `name` of PTX or a cubin, and gives its outputs. Its parameters are pointers
/// to the inputs, in row-major order, and to the outputs, then `scalars` as bool, int or float.
#[pyfunction(signature = (
    *, name, compiled_source, inputs, output_shapes, output_dtypes, scalars, grid, threadgroup,
    shared_memory = 0, init_value = None, ensure_row_contiguous = false, stream = None
))]
#[allow(clippy::too_many_arguments, reason = "MLX's signature")]
fn precompiled_cuda_kernel(
    name: &str,
    compiled_source: &[u8],
    inputs: Arrays,
    output_shapes: Vec<ShapeArg>,
    output_dtypes: Vec<DTypeArg>,
    scalars: Vec<Bound<'_, PyAny>>,
    grid: ShapeArg,
    threadgroup: ShapeArg,
    shared_memory: u32,
    init_value: Option<f64>,
    ensure_row_contiguous: bool,
    stream: Option<StreamArg>,
) -> Result<Vec<PyArray>> {
    let (_scope, _) = (on(stream)?, ensure_row_contiguous);
    let scalars = scalars.iter().map(scalar_bytes).collect::<Result<_>>()?;
    let launch = CudaLaunch {
        inputs: inputs.0,
        outputs: PRECOMPILED.outputs(output_shapes, output_dtypes)?,
        grid: PRECOMPILED.triple("grid", grid)?,
        threadgroup: PRECOMPILED.triple("threadgroup", threadgroup)?,
        shared_memory,
        init_value,
    };
    // SAFETY: whoever writes a kernel answers for it.
    Ok(wrap_all(unsafe { fast::precompiled_cuda_kernel(name, compiled_source, scalars, &launch) }?))
}
