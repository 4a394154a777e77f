//! The functions that weir calls in NVIDIA's libraries.
//!
//! `cudarc` gives the types, and each signature is checked against its own. Its functions are not
//! called, since they choose a library by themselves and panic if they find none.

use cudarc::cublaslt::sys::{self as blas, *};
use cudarc::cudnn::sys::{
    self as dnn, cudnnBackendAttributeName_t, cudnnBackendAttributeType_t,
    cudnnBackendDescriptor_t, cudnnBackendDescriptorType_t, cudnnHandle_t,
};
use cudarc::cufft::sys::{self as fft, cufftComplex, cufftHandle, cufftType};
use cudarc::driver::sys::{self as driver, *};
use cudarc::nvrtc::sys::{self as nvrtc, *};
use libloading::os::unix::Library;
use std::ffi::{c_char, c_int, c_uint, c_void};
use weir_ir::{Error, Result};

macro_rules! api {
    ($(#[$doc:meta])* $api:ident, $sys:ident, $label:literal:
     $($name:ident($($argument:ident: $ty:ty),*);)*) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub struct $api {
            $($name: unsafe extern "C" fn($($ty),*) -> c_uint,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl $api {
            pub fn new(library: &'static Library) -> Result<$api> {
                $(let _: unsafe fn($($ty),*) -> _ = $sys::$name;)*
                let missing = |name| Error::Device(format!(
                    "[gpu] {} has no function {name}. weir needs that of CUDA 12 or later.", $label
                ));
                Ok($api {$(
                    // SAFETY: the type is the one in NVIDIA's header, and the library stays loaded.
                    $name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| missing(stringify!($name)))?,
                )*})
            }

            $(pub unsafe fn $name(&self, $($argument: $ty),*) -> Result<(), Failure> {
                // SAFETY: the caller keeps the function's documented contract.
                match unsafe { (self.$name)($($argument),*) } {
                    0 => Ok(()),
                    code => Err(Failure { function: stringify!($name), code }),
                }
            })*
        }
    };
}

pub(crate) use api;

/// A status other than success. It is a plain number, since a newer library has more of them.
#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub function: &'static str,
    pub code: c_uint,
}

impl Failure {
    pub fn is(self, status: CUresult) -> bool {
        self.code == status as c_uint
    }
}

impl From<Failure> for Error {
    fn from(failure @ Failure { function, code }: Failure) -> Error {
        let (cause, out_of_memory) = if function.starts_with("cublas") {
            (format!("status {code}"), code == cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED as c_uint)
        } else if function.starts_with("cudnn") {
            let refused = dnn::cudnnStatus_t::CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
            (format!("status {code}"), code == refused as c_uint)
        } else if function.starts_with("cufft") {
            (format!("status {code}"), code == fft::cufftResult::CUFFT_ALLOC_FAILED as c_uint)
        } else if function.starts_with("cusolver") {
            let refused = cudarc::cusolver::sys::cusolverStatus_t::CUSOLVER_STATUS_ALLOC_FAILED;
            (format!("status {code}"), code == refused as c_uint)
        } else if function.starts_with("nvrtc") {
            (format!("status {code}"), false)
        } else {
            (crate::driver::context::describe(code), failure.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY))
        };
        let message = format!("[gpu] {function} failed: {cause}.");
        if out_of_memory { Error::OutOfMemory(message) } else { Error::Device(message) }
    }
}

api! {
    /// What even a driver that is too old has.
    Startup, driver, "NVIDIA's driver":
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
}

api! {
    /// The driver. Most calls need a current context.
    Driver, driver, "NVIDIA's driver":
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
    cuDeviceGetName(name: *mut c_char, length: c_int, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxSynchronize();

    cuMemAddressReserve(start: *mut CUdeviceptr, bytes: usize, align: usize, hint: u64, flags: u64);
    cuMemAddressFree(start: CUdeviceptr, bytes: usize);
    cuMemCreate(page: *mut u64, bytes: usize, kind: *const CUmemAllocationProp, flags: u64);
    cuMemRetainAllocationHandle(page: *mut u64, address: *mut c_void);
    cuMemRelease(page: u64);
    cuMemMap(start: CUdeviceptr, bytes: usize, offset: usize, page: u64, flags: u64);
    cuMemSetAccess(start: CUdeviceptr, bytes: usize, access: *const CUmemAccessDesc, count: usize);
    cuMemUnmap(start: CUdeviceptr, bytes: usize);
    cuMemHostAlloc(start: *mut *mut c_void, bytes: usize, flags: c_uint);
    cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream);

    cuTensorMapEncodeTiled(
        map: *mut CUtensorMap, dtype: CUtensorMapDataType, rank: u32, address: *mut c_void,
        lengths: *const u64, strides: *const u64, tile: *const u32, steps: *const u32,
        interleave: CUtensorMapInterleave, swizzle: CUtensorMapSwizzle,
        promotion: CUtensorMapL2promotion, fill: CUtensorMapFloatOOBfill
    );
    cuTensorMapEncodeIm2col(
        map: *mut CUtensorMap, dtype: CUtensorMapDataType, rank: u32, address: *mut c_void,
        lengths: *const u64, strides: *const u64, lower: *const c_int, upper: *const c_int,
        channels: u32, pixels: u32, steps: *const u32, interleave: CUtensorMapInterleave,
        swizzle: CUtensorMapSwizzle, promotion: CUtensorMapL2promotion,
        fill: CUtensorMapFloatOOBfill
    );

    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamSynchronize(stream: CUstream);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuEventSynchronize(event: CUevent);
    cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
    cuEventDestroy_v2(event: CUevent);

    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuFuncGetAttribute(value: *mut c_int, attribute: CUfunction_attribute, function: CUfunction);
    cuFuncSetAttribute(function: CUfunction, attribute: CUfunction_attribute, value: c_int);
    cuModuleUnload(module: CUmodule);
    cuLaunchKernel(
        function: CUfunction, blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint,
        threads_x: c_uint, threads_y: c_uint, threads_z: c_uint, shared_bytes: c_uint,
        stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
    cuLaunchKernelEx(
        launch: *const CUlaunchConfig, function: CUfunction, arguments: *mut *mut c_void,
        extra: *mut *mut c_void
    );

    cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
    cuStreamGetCaptureInfo_v2(
        stream: CUstream, status: *mut CUstreamCaptureStatus, id: *mut u64, graph: *mut CUgraph,
        last_nodes: *mut *const CUgraphNode, count: *mut usize
    );
    cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphExecKernelNodeSetParams_v2(
        executable: CUgraphExec, node: CUgraphNode, launch: *const CUDA_KERNEL_NODE_PARAMS
    );
    cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
    cuGraphExecDestroy(executable: CUgraphExec);
    cuGraphDestroy(graph: CUgraph);
}

api! {
    /// The compiler. Any thread may call it, each with a program of its own.
    Nvrtc, nvrtc, "NVRTC":
    nvrtcVersion(major: *mut c_int, minor: *mut c_int);
    nvrtcGetNumSupportedArchs(count: *mut c_int);
    nvrtcGetSupportedArchs(capabilities: *mut c_int);
    nvrtcCreateProgram(
        program: *mut nvrtcProgram, text: *const c_char, name: *const c_char, header_count: c_int,
        headers: *const *const c_char, header_names: *const *const c_char
    );
    nvrtcCompileProgram(program: nvrtcProgram, count: c_int, options: *const *const c_char);
    nvrtcGetProgramLogSize(program: nvrtcProgram, bytes: *mut usize);
    nvrtcGetProgramLog(program: nvrtcProgram, log: *mut c_char);
    nvrtcGetCUBINSize(program: nvrtcProgram, bytes: *mut usize);
    nvrtcGetCUBIN(program: nvrtcProgram, image: *mut c_char);
    nvrtcGetPTXSize(program: nvrtcProgram, bytes: *mut usize);
    nvrtcGetPTX(program: nvrtcProgram, text: *mut c_char);
    nvrtcDestroyProgram(program: *mut nvrtcProgram);
}

api! {
    /// Matrix products.
    CublasLt, blas, "cuBLASLt":
    cublasLtCreate(handle: *mut cublasLtHandle_t);
    cublasLtMatmulDescCreate(
        operation: *mut cublasLtMatmulDesc_t, compute: cublasComputeType_t, scale: cudaDataType_t
    );
    cublasLtMatmulDescSetAttribute(
        operation: cublasLtMatmulDesc_t, attribute: cublasLtMatmulDescAttributes_t,
        value: *const c_void, bytes: usize
    );
    cublasLtMatmulDescDestroy(operation: cublasLtMatmulDesc_t);
    cublasLtMatrixLayoutCreate(
        layout: *mut cublasLtMatrixLayout_t, dtype: cudaDataType_t, rows: u64, columns: u64,
        column_stride: i64
    );
    cublasLtMatrixLayoutSetAttribute(
        layout: cublasLtMatrixLayout_t, attribute: cublasLtMatrixLayoutAttribute_t,
        value: *const c_void, bytes: usize
    );
    cublasLtMatrixLayoutDestroy(layout: cublasLtMatrixLayout_t);
    cublasLtMatmulPreferenceCreate(preference: *mut cublasLtMatmulPreference_t);
    cublasLtMatmulPreferenceSetAttribute(
        preference: cublasLtMatmulPreference_t, attribute: cublasLtMatmulPreferenceAttributes_t,
        value: *const c_void, bytes: usize
    );
    cublasLtMatmulPreferenceDestroy(preference: cublasLtMatmulPreference_t);
    cublasLtMatmulAlgoGetHeuristic(
        handle: cublasLtHandle_t, operation: cublasLtMatmulDesc_t, a: cublasLtMatrixLayout_t,
        b: cublasLtMatrixLayout_t, c: cublasLtMatrixLayout_t, d: cublasLtMatrixLayout_t,
        preference: cublasLtMatmulPreference_t, wanted: c_int,
        results: *mut cublasLtMatmulHeuristicResult_t, found: *mut c_int
    );
    cublasLtMatmulAlgoConfigGetAttribute(
        algorithm: *const cublasLtMatmulAlgo_t, attribute: cublasLtMatmulAlgoConfigAttributes_t,
        value: *mut c_void, bytes: usize, written: *mut usize
    );
    cublasLtMatmulAlgoCheck(
        handle: cublasLtHandle_t, operation: cublasLtMatmulDesc_t, a: cublasLtMatrixLayout_t,
        b: cublasLtMatrixLayout_t, c: cublasLtMatrixLayout_t, d: cublasLtMatrixLayout_t,
        algorithm: *const cublasLtMatmulAlgo_t, result: *mut cublasLtMatmulHeuristicResult_t
    );
    cublasLtMatmul(
        handle: cublasLtHandle_t, operation: cublasLtMatmulDesc_t, alpha: *const c_void,
        a: *const c_void, a_layout: cublasLtMatrixLayout_t, b: *const c_void,
        b_layout: cublasLtMatrixLayout_t, beta: *const c_void, c: *const c_void,
        c_layout: cublasLtMatrixLayout_t, d: *mut c_void, d_layout: cublasLtMatrixLayout_t,
        algorithm: *const cublasLtMatmulAlgo_t, workspace: *mut c_void, workspace_bytes: usize,
        stream: cudaStream_t
    );
}

api! {
    /// Convolutions, through the graph API.
    Cudnn, dnn, "cuDNN":
    cudnnCreate(handle: *mut cudnnHandle_t);
    cudnnSetStream(handle: cudnnHandle_t, stream: dnn::cudaStream_t);
    cudnnBackendCreateDescriptor(
        kind: cudnnBackendDescriptorType_t, descriptor: *mut cudnnBackendDescriptor_t
    );
    cudnnBackendSetAttribute(
        descriptor: cudnnBackendDescriptor_t, name: cudnnBackendAttributeName_t,
        kind: cudnnBackendAttributeType_t, count: i64, values: *const c_void
    );
    cudnnBackendFinalize(descriptor: cudnnBackendDescriptor_t);
    cudnnBackendGetAttribute(
        descriptor: cudnnBackendDescriptor_t, name: cudnnBackendAttributeName_t,
        kind: cudnnBackendAttributeType_t, room: i64, count: *mut i64, values: *mut c_void
    );
    cudnnBackendDestroyDescriptor(descriptor: cudnnBackendDescriptor_t);
    cudnnBackendExecute(
        handle: cudnnHandle_t, plan: cudnnBackendDescriptor_t, arguments: cudnnBackendDescriptor_t
    );
}

api! {
    /// Fourier transforms.
    Cufft, fft, "cuFFT":
    cufftCreate(plan: *mut cufftHandle);
    cufftSetAutoAllocation(plan: cufftHandle, allocates: c_int);
    cufftMakePlanMany64(
        plan: cufftHandle, rank: c_int, lengths: *mut i64, from_layout: *mut i64, from_stride: i64,
        from_spacing: i64, to_layout: *mut i64, to_stride: i64, to_spacing: i64, kind: cufftType,
        count: i64, workspace_bytes: *mut usize
    );
    cufftSetStream(plan: cufftHandle, stream: fft::cudaStream_t);
    cufftSetWorkArea(plan: cufftHandle, workspace: *mut c_void);
    cufftExecC2C(plan: cufftHandle, from: *mut cufftComplex, to: *mut cufftComplex, sign: c_int);
    cufftExecR2C(plan: cufftHandle, from: *mut f32, to: *mut cufftComplex);
    cufftExecC2R(plan: cufftHandle, from: *mut cufftComplex, to: *mut f32);
    cufftDestroy(plan: cufftHandle);
}

/// The value that a call writes through its one out-parameter.
///
/// # Safety
/// `call` writes a valid `T` whenever it succeeds.
pub unsafe fn output<T, E>(call: impl FnOnce(*mut T) -> Result<(), E>) -> Result<T, E> {
    let mut value = std::mem::MaybeUninit::uninit();
    call(value.as_mut_ptr())?;
    // SAFETY: the call succeeded.
    Ok(unsafe { value.assume_init() })
}
