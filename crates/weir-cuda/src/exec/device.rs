//! The GPU as a back end.

use crate::driver::context::{Context, Gpu, is_forked};
use crate::driver::library::{CUBLAS_LT, CUDNN, CUFFT, CUSOLVER};
use crate::driver::pages::PAGE;
use crate::driver::queue::{Downloads, Fences, Uploads, pinned};
use crate::exec::program::Commands;
use crate::jit::compiler::Compiler;
use crate::jit::functions::{Function, Functions};
use crate::kernels::{Body, Source};
use crate::lower::WIDENING_ROWS;
use crate::lower::{FftBatch, Gemm, Libraries, LibraryCall, SolverBatch, takes_epilogue};
use crate::vendor::cublas::Cublas;
use crate::vendor::cudnn::Convolutions;
use crate::vendor::cufft::FftPlans;
use crate::vendor::cusolver::Solvers;
use crate::vendor::nccl::{self, Nccl};
use parking_lot::Mutex;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::time::Duration;
use weir_ir::backend::{
    Address, Backend, DeviceInfo, FAULT_SLOTS, Fence, Pages, Program, Stopwatch,
};
use weir_ir::collective::{Communicator, MeetingPlace};
use weir_ir::convolution::Convolution;
use weir_ir::custom::{Call, Code};
use weir_ir::kernel::Kernel;
use weir_ir::{DType, Error, Result};

/// Every method enters the context before it takes a lock: in a forked child that fails, and the
/// lock may be held by a thread that is gone.
pub struct Device {
    pub context: Context,
    info: DeviceInfo,
    fault_slots: &'static [AtomicI64],
    fences: Fences,
    uploads: Mutex<Uploads>,
    downloads: Mutex<Downloads>,
    functions: Mutex<Functions>,
    custom_functions: Mutex<Functions>,
    /// Loaded for the first large GEMM, since that takes a while.
    cublas: Mutex<Option<Cublas>>,
    /// Looked for at the first convolution, since nothing else needs it. It may be absent.
    cudnn: Mutex<Option<Option<Convolutions>>>,
    /// Likewise, at the first FFT.
    cufft: Mutex<Option<&'static FftPlans>>,
    cusolver: Mutex<Option<&'static Solvers>>,
}

impl Device {
    pub fn open(library_dirs: &[PathBuf]) -> Result<Device> {
        let gpu = Gpu::get(library_dirs)?;
        let compiler = Compiler::new(&gpu.toolkit.target)?;
        let custom_compiler = Compiler::for_users(&gpu.toolkit.target)?;
        let context = compiler.warm_up_during(|| Context::new(gpu))?;
        let driver = context.enter()?;
        let slots = pinned(&driver, FAULT_SLOTS * size_of::<AtomicI64>())?;
        Ok(Device {
            context,
            info: DeviceInfo {
                name: gpu.name()?,
                architecture: format!("sm_{}", gpu.card.wanted),
                memory: gpu.memory()?,
                page: PAGE,
                largest_buffer: None,
                queued: true,
                ordinal: gpu.ordinal(),
                uuid: gpu.uuid()?,
                target: weir_ir::Target {
                    is_host: false,
                    float64: true,
                    fft_kernels: gpu.toolkit.find(&CUFFT).is_ok(),
                    factorizations: gpu.toolkit.find(&CUSOLVER).is_ok(),
                    custom_kernels: true,
                    concurrent_kernels: true,
                    sort_pass_per_byte: true,
                    gather_in_scatter: true,
                    attention_mask_gradient: true,
                    joined_attention_gradients: true,
                    shared_scatter_sort: true,
                    bindings: usize::MAX,
                    widening_matmul_rows: WIDENING_ROWS,
                    takes_epilogue: Some(takes_epilogue(gpu.abilities)),
                    // Tiles cost a few percent of the products' time, so small logits stay whole.
                    row_tiling: Some(weir_ir::RowTiling {
                        min_bytes: 1 << (gpu.memory()? / 64).ilog2().min(30),
                        rows: 2048,
                    }),
                    // Attention keeps whole rows of sums in registers, and counts positions in 32 bits.
                    max_attention_head_dim: 256,
                    max_attention_length: (1 << 29) - 1,
                },
            },
            // SAFETY: the memory is zeroed, aligned to a page, and used in no other way.
            fault_slots: unsafe {
                std::slice::from_raw_parts(slots.as_mut_ptr().cast(), FAULT_SLOTS)
            },
            fences: Fences::default(),
            uploads: Mutex::new(Uploads::new(&driver)?),
            downloads: Mutex::new(Downloads::new(&driver)?),
            functions: Mutex::new(Functions::new(context, compiler)?),
            custom_functions: Mutex::new(Functions::new(context, custom_compiler)?),
            cublas: Mutex::new(None),
            cudnn: Mutex::new(None),
            cufft: Mutex::new(None),
            cusolver: Mutex::new(None),
        })
    }

    fn custom_function(&self, code: &Arc<Code>) -> Result<Arc<Function>> {
        let _current = self.context.enter()?;
        let (body, shared_bytes) = (Body::Custom(code.clone()), code.shared_bytes);
        let source = Source { body, args: 0, alignment: 0, threads: 0, shared_bytes };
        Ok(self.custom_functions.lock().get(&[&source])?.remove(0))
    }

    pub fn commands(&self, kernels: Vec<Kernel>, overlaps: &[bool]) -> Result<Commands> {
        let _current = self.context.enter()?;
        Commands::new(self.context, kernels, overlaps, self, &mut self.functions.lock())
    }
}

impl Libraries for Device {
    fn custom(&self, call: &Arc<Call>) -> Result<Arc<dyn LibraryCall>> {
        let (context, function) = (self.context, self.custom_function(&call.code)?);
        Ok(Arc::new(crate::exec::custom::Launch::new(context, function, call.clone())))
    }

    fn gemm(&self, gemm: &Gemm) -> Result<Option<Arc<dyn LibraryCall>>> {
        match &mut *self.cublas.lock() {
            Some(cublas) => cublas.call(gemm),
            unloaded => {
                let path = self.context.gpu.toolkit.find(&CUBLAS_LT)?;
                unloaded.insert(Cublas::new(&path, self.context)?).call(gemm)
            }
        }
    }

    fn fft(&self, fft: FftBatch) -> Result<Arc<dyn LibraryCall>> {
        match &mut *self.cufft.lock() {
            Some(cufft) => cufft.call(fft),
            unloaded => {
                let path = self.context.gpu.toolkit.find(&CUFFT)?;
                unloaded.insert(FftPlans::load(&path, self.context)?).call(fft)
            }
        }
    }

    fn solver(&self, batch: SolverBatch) -> Result<Arc<dyn LibraryCall>> {
        match &mut *self.cusolver.lock() {
            Some(cusolver) => cusolver.call(batch),
            unloaded => {
                let path = self.context.gpu.toolkit.find(&CUSOLVER)?;
                unloaded.insert(Solvers::load(&path, self.context)?).call(batch)
            }
        }
    }

    fn convolution(&self, of: &Convolution, dtype: DType) -> Result<Option<Arc<dyn LibraryCall>>> {
        let cudnn = &mut *self.cudnn.lock();
        if cudnn.is_none() {
            let path = self.context.gpu.toolkit.find(&CUDNN);
            *cudnn = Some(match path.and_then(|path| Convolutions::new(&path, self.context)) {
                // A passing lack of memory must not decide which kernel gives the bits.
                Err(error @ Error::OutOfMemory(_)) => return Err(error),
                // New versions of cuDNN refuse old cards.
                loaded => loaded.ok(),
            });
        }
        cudnn.iter_mut().flatten().next().map_or(Ok(None), |cudnn| cudnn.call(of, dtype))
    }
}

impl Pages for Device {
    fn reserve(&self, bytes: usize) -> Result<Address> {
        self.context.reserve(bytes)
    }

    unsafe fn unreserve(&self, start: Address, bytes: usize) {
        // SAFETY: as the caller promises.
        unsafe { self.context.unreserve(start, bytes) }
    }

    unsafe fn map(&self, start: Address, bytes: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.context.map(start, bytes) }
    }

    unsafe fn unmap(&self, start: Address, bytes: usize) {
        // SAFETY: as the caller promises.
        unsafe { self.context.unmap(start, bytes) }
    }

    unsafe fn relocate(&self, from: Address, to: Address, bytes: usize) -> bool {
        // SAFETY: as the caller promises.
        unsafe { self.context.relocate(from, to, bytes) }
    }
}

impl Backend for Device {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn prepare(&self, kernels: Vec<Kernel>) -> Result<Box<dyn Program>> {
        self.prepare_concurrent(kernels, &[])
    }

    fn prepare_concurrent(
        &self,
        kernels: Vec<Kernel>,
        overlaps: &[bool],
    ) -> Result<Box<dyn Program>> {
        Ok(Box::new(self.commands(kernels, overlaps)?))
    }

    unsafe fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        let driver = self.context.enter()?;
        // SAFETY: as the caller promises.
        unsafe { self.uploads.lock().copy(&driver, self.context.queue, to, bytes) }
    }

    unsafe fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        let driver = self.context.enter()?;
        // SAFETY: as the caller promises.
        unsafe { self.downloads.lock().copy(&driver, self.context.downloads, from, bytes) }
    }

    fn fence(&self) -> Result<Fence> {
        self.fences.insert(&self.context.enter()?, self.context.queue)
    }

    fn wait(&self, fence: Fence, timeout: Duration) -> Result<Fence> {
        let passed = self.fences.wait(&self.context.enter()?, fence, timeout)?;
        if passed < fence && !timeout.is_zero() {
            nccl::check_peers()?;
        }
        Ok(passed)
    }

    fn load(&self, code: &Arc<Code>) -> Result<()> {
        self.custom_function(code).map(drop)
    }

    fn meeting_place(&self) -> Result<MeetingPlace> {
        Nccl::get(self.context)?.meeting_place(self.context)
    }

    fn connect(&self, at: MeetingPlace, rank: usize, size: usize) -> Result<Arc<dyn Communicator>> {
        Nccl::get(self.context)?.connect(self.context, at, rank, size)
    }

    /// An event on the stream that a DLPack consumer named would not do: the consumer may destroy
    /// that stream before it lets go of the memory, or use the memory on another.
    fn wait_for_other_libraries(&self) -> Result<()> {
        // SAFETY: the context is current, and no graph is being captured, since no launch overlaps.
        Ok(unsafe { self.context.enter()?.cuCtxSynchronize() }?)
    }

    fn stopwatch(&self) -> Option<Box<dyn Stopwatch>> {
        Some(Box::new(crate::driver::stopwatch::Events::new(self.context)))
    }

    fn fault_slots(&self) -> (&[AtomicI64], Address) {
        // A forked child does not inherit pinned memory.
        static UNUSED: [AtomicI64; FAULT_SLOTS] = [const { AtomicI64::new(0) }; FAULT_SLOTS];
        let slots = if is_forked() { &UNUSED } else { self.fault_slots };
        (slots, self.fault_slots.as_ptr() as Address)
    }
}
