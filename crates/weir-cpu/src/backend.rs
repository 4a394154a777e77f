//! The CPU as a device. It has no queue: a kernel has run when its launch returns.

use crate::indexing::{Gathering, HalfScattering, Scattering};
use crate::launch::{Launch, Prepared, common_spacing};
use crate::matmul::{GatherGemm, Matmul};
use crate::scan::Scanning;
use crate::sort::Sorting;
use crate::{available, pool, simd, system};
use std::ops::Range;
use std::sync::atomic::AtomicI64;
use std::time::Duration;
use weir_ir::Result;
use weir_ir::backend::{Address, Backend, DeviceInfo, FAULT_SLOTS, Fence, Pages, Program};
use weir_ir::kernel::Kernel;

struct Cpu {
    info: DeviceInfo,
    faults: Box<[AtomicI64]>,
}

/// Opens the CPU as a device.
pub fn open() -> Result<Box<dyn Backend>> {
    let info = DeviceInfo {
        name: system::processor_name().unwrap_or_else(|| std::env::consts::ARCH.to_owned()),
        architecture: simd::choose()?.to_owned(),
        memory: available::total(),
        page: system::PAGE,
        largest_buffer: None,
        queued: false,
        ordinal: 0,
        uuid: [0; 16],
        target: weir_ir::Target {
            is_host: true,
            float64: true,
            fft_kernels: true,
            factorizations: cfg!(feature = "factorizations"),
            custom_kernels: false,
            concurrent_kernels: false,
            sort_pass_per_byte: false,
            gather_in_scatter: true,
            attention_mask_gradient: false,
            joined_attention_gradients: true,
            shared_scatter_sort: false,
            bindings: usize::MAX,
            widening_matmul_rows: 8,
            takes_epilogue: Some(crate::epilogue::takes),
            row_tiling: Some(weir_ir::RowTiling { min_bytes: 64 << 20, rows: 512 }),
            max_attention_head_dim: usize::MAX,
            max_attention_length: usize::MAX,
        },
    };
    Ok(Box::new(Cpu { info, faults: (0..FAULT_SLOTS).map(|_| AtomicI64::new(0)).collect() }))
}

impl Pages for Cpu {
    fn reserve(&self, bytes: usize) -> Result<Address> {
        system::reserve(bytes)
    }

    unsafe fn unreserve(&self, start: Address, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe { system::unreserve(start, bytes) }
    }

    unsafe fn map(&self, start: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { system::map(start, bytes) }
    }

    unsafe fn unmap(&self, start: Address, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe { system::unmap(start, bytes) }
    }

    #[cfg(target_os = "linux")]
    unsafe fn relocate(&self, from: Address, to: Address, bytes: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe { system::relocate(from, to, bytes) }
    }

    fn available(&self) -> Option<usize> {
        available::now()
    }

    fn resident(&self, start: Address, bytes: usize) -> usize {
        system::resident(start, bytes)
    }
}

impl Backend for Cpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn work(&self, kernel: &Kernel) -> u64 {
        crate::work::work(kernel)
    }

    fn prepare(&self, kernels: Vec<Kernel>) -> Result<Box<dyn Program>> {
        let kernels: Vec<_> = kernels.into_iter().map(prepare).collect::<Result<_>>()?;
        let needs = || kernels.iter().map(|kernel| kernel.needs());
        let common_spacing = common_spacing(needs());
        let workspace = needs().map(|needs| needs.workspace_bytes(common_spacing)).max();
        Ok(Box::new(Kernels { workspace_bytes: workspace.unwrap_or(0), common_spacing, kernels }))
    }

    unsafe fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { (to as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { (from as *const u8).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    fn fence(&self) -> Result<Fence> {
        Ok(0)
    }

    fn wait(&self, fence: Fence, _timeout: Duration) -> Result<Fence> {
        Ok(fence)
    }

    fn fault_slots(&self) -> (&[AtomicI64], Address) {
        (&self.faults, self.faults.as_ptr() as Address)
    }

    fn after_fork(&self) {
        pool::forget();
    }
}

fn prepare(kernel: Kernel) -> Result<Box<dyn Prepared>> {
    Ok(match kernel {
        Kernel::Fused(kernel) => crate::fused::prepare(kernel)?,
        Kernel::MatMul(kernel) => Box::new(Matmul::new(kernel, None)?),
        Kernel::GatherMatMul(kernel) => Box::new(GatherGemm::new(kernel, None)?),
        Kernel::Convolve(kernel) => crate::convolution::prepare(*kernel, None)?,
        Kernel::WithEpilogue(kernel) => crate::epilogue::prepare(*kernel)?,
        Kernel::Gather(kernel) => Box::new(Gathering::new(kernel)?),
        Kernel::Scatter(kernel) if kernel.accumulates_wide() => {
            Box::new(HalfScattering::new(kernel)?)
        }
        Kernel::Scatter(kernel) => Box::new(Scattering::new(kernel)?),
        Kernel::Scan(kernel) => Box::new(Scanning::new(kernel)?),
        Kernel::Attention(kernel) => crate::attention::prepare(*kernel)?,
        Kernel::Linalg(call) => crate::linalg::prepare(call),
        Kernel::Custom(_) => return Err(weir_ir::backend::needs_gpu()),
        Kernel::Search(kernel) => Box::new(crate::search::Searching(kernel)),
        Kernel::Sort(kernel) => Box::new(Sorting::new(kernel)),
    })
}

struct Kernels {
    kernels: Vec<Box<dyn Prepared>>,
    workspace_bytes: usize,
    common_spacing: usize,
}

impl Program for Kernels {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    fn footprint(&self) -> usize {
        self.kernels.iter().map(|kernel| size_of_val(kernel) + kernel.footprint()).sum()
    }

    unsafe fn launch(
        &mut self,
        kernels: Range<usize>,
        args: &[u64],
        workspace: Address,
    ) -> Result<()> {
        for index in kernels {
            let [kernel, next, after] = [0, 1, 2].map(|ahead| self.kernels.get(index + ahead));
            after.inspect(|after| simd::prefetch_value(&***after));
            next.inspect(|next| next.prefetch_tables());
            let Some(kernel) = kernel else { break };
            let (needs, common_spacing) = (kernel.needs(), self.common_spacing);
            // SAFETY: the caller's promise.
            unsafe { kernel.run(&Launch { args, workspace, needs, common_spacing }) };
        }
        Ok(())
    }
}
