//! Finds a GPU, and what it offers.

use crate::abilities::{Abilities, Language, Matrices};
use crate::context::Context;
use crate::device::Device;
use pollster::block_on;
use weir_ir::backend::{Backend, DeviceInfo};
use weir_ir::{Error, Result, invalid};
use wgpu::{Backends, DeviceType, Features, Limits};

/// The unit of a buffer's size.
const PAGE: usize = 2 << 20;

const SUBGROUPS: Features = Features::SUBGROUP.union(Features::SUBGROUP_BARRIER);
const MATRICES: Features =
    SUBGROUPS.union(Features::SHADER_F16).union(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);

/// A GPU that has been found but not opened.
pub struct Adapter(wgpu::Adapter);

impl Adapter {
    /// The best adapter. One that runs in software counts only if `allows_software`.
    pub fn find(allows_software: bool) -> Result<Adapter> {
        let rank = |adapter: &wgpu::Adapter| match adapter.get_info().device_type {
            DeviceType::DiscreteGpu => Some(0),
            DeviceType::IntegratedGpu => Some(1),
            DeviceType::VirtualGpu | DeviceType::Other => Some(2),
            DeviceType::Cpu => allows_software.then_some(3),
        };
        let mut adapters = Vec::new();
        if allows_software || may_have_hardware() {
            let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
                flags: wgpu::InstanceFlags::empty(),
                ..wgpu::InstanceDescriptor::new_without_display_handle()
            });
            adapters = block_on(instance.enumerate_adapters(Backends::VULKAN | Backends::METAL));
        }
        let usable = adapters.into_iter().filter(|adapter| rank(adapter).is_some());
        let best = usable.min_by_key(rank).map(Adapter);
        best.ok_or_else(|| Error::Device("[gpu] No Vulkan or Metal adapter was found.".into()))
    }

    pub fn open(&self) -> Result<Box<dyn Backend>> {
        Ok(Box::new(self.device()?))
    }

    pub(crate) fn device(&self) -> Result<Device> {
        let mut features = self.0.features() & (Features::SUBGROUP | Features::IMMEDIATES);
        let (mut limits, mut matrices) = (self.0.limits(), None);
        let about = self.0.get_info();
        match std::env::var("WEIR_WGPU_LIMITS").as_deref() {
            Err(_) | Ok("" | "adapter") => matrices = self.matrices(),
            Ok("no-matrices") => {}
            Ok("emulated-matrices") => {
                let lanes =
                    [about.subgroup_min_size, about.subgroup_max_size].map(|it| it as usize);
                if !self.0.features().contains(SUBGROUPS) || lanes[0] < 8 {
                    return Err(invalid!("Emulated matrices need subgroups of 8 or more threads."));
                }
                matrices = Some(Matrices { size: 8, lanes, language: Language::Emulated });
            }
            Ok("default") => (limits, features) = (Limits::default(), Features::empty()),
            Ok(other) => {
                return Err(invalid!(
                    "WEIR_WGPU_LIMITS must be \"adapter\", \"default\", \"no-matrices\" or \
                     \"emulated-matrices\", not {other:?}."
                ));
            }
        }
        if about.backend == wgpu::Backend::Vulkan {
            features |= Features::PASSTHROUGH_SHADERS;
        }
        features |= match matrices.map(|it| it.language) {
            None => Features::empty(),
            Some(Language::Emulated) => SUBGROUPS,
            Some(_) => MATRICES,
        };
        let offered =
            |feature, size: u32| if features.contains(feature) { size as usize } else { 0 };
        let abilities = Abilities {
            // Metal has 31 slots. The parameters take two, and the sizes of the bindings one.
            bindings: limits.max_storage_buffers_per_shader_stage.min(28) as usize,
            binding_bytes: limits.max_storage_buffer_binding_size.min(1 << 31) as usize / 256 * 256,
            grid_width: limits.max_compute_workgroups_per_dimension as usize,
            immediate_bytes: offered(Features::IMMEDIATES, limits.max_immediate_size.min(256)),
            subgroup: offered(Features::SUBGROUP, about.subgroup_min_size).max(1),
            approximates: about.device_type != DeviceType::Cpu,
            workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
            matrices,
        };
        let descriptor = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: limits,
            // SAFETY: the one such feature is cooperative matrices. Shaders use only the shape that
            // the adapter lists, with whole subgroups, and within their workgroup's memory.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            // Buffers that share memory with others would not go back to the system one by one.
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: 4 << 20..4 << 20,
            },
            ..Default::default()
        };
        let (device, queue) = block_on(self.0.request_device(&descriptor)).map_err(|error| {
            Error::Device(format!("[gpu] {} could not be opened: {error}", about.name))
        })?;
        let info = DeviceInfo {
            name: about.name,
            architecture: about.backend.to_string(),
            memory: self.memory(),
            page: PAGE,
            largest_buffer: Some(descriptor.required_limits.max_buffer_size as usize),
            ordinal: 0,
            uuid: [0; 16],
            queued: true,
            target: weir_ir::Target {
                is_host: false,
                float64: false,
                fft_kernels: false,
                factorizations: false,
                custom_kernels: false,
                concurrent_kernels: true,
                sort_pass_per_byte: false,
                gather_in_scatter: false,
                attention_mask_gradient: false,
                joined_attention_gradients: false,
                shared_scatter_sort: true,
                bindings: abilities.bindings,
                widening_matmul_rows: 0,
                takes_epilogue: None,
                row_tiling: None,
                // Attention keeps whole rows of sums in registers, and counts positions in 32 bits.
                max_attention_head_dim: 256,
                max_attention_length: (1 << 29) - 1,
            },
        };
        Device::new(Context::new(device, queue, abilities), info)
    }

    /// The largest cooperative matrices that WGSL can name, if the adapter has any.
    fn matrices(&self) -> Option<Matrices> {
        use wgpu::CooperativeScalarType::{F16, F32};
        let (about, shapes) = (self.0.get_info(), self.0.cooperative_matrix_properties());
        let usable = shapes.iter().filter(|it| {
            (it.ab_type, it.cr_type, it.saturating_accumulation) == (F16, F32, false)
                && (it.n_size, it.k_size) == (it.m_size, it.m_size)
        });
        let size = usable.map(|it| it.m_size as usize).max()?;
        let (lanes, language) = match about.backend {
            // Metal reports no sizes. Those of Apple's own GPUs, which are integrated, are 32.
            wgpu::Backend::Metal if about.device_type != DeviceType::IntegratedGpu => return None,
            wgpu::Backend::Metal => ([32, 32], Language::Metal),
            _ => ([about.subgroup_min_size, about.subgroup_max_size], Language::SpirV),
        };
        let has_room = self.0.limits().max_compute_workgroup_storage_size as usize >= size << 11;
        let is_usable = self.0.features().contains(MATRICES) && has_room && lanes[1] <= 64;
        is_usable.then_some(Matrices { size, lanes: lanes.map(|it| it as usize), language })
    }

    /// The largest heap that is local to the device.
    #[cfg(not(target_vendor = "apple"))]
    fn memory(&self) -> usize {
        const DEVICE_LOCAL: u32 = 1;
        // SAFETY: the handles are only asked for their properties, while the adapter lives.
        let properties = unsafe {
            self.0.as_hal::<wgpu::hal::api::Vulkan>().map(|adapter| {
                let instance = adapter.shared_instance().raw_instance();
                instance.get_physical_device_memory_properties(adapter.raw_physical_device())
            })
        };
        let heaps = properties.iter().flat_map(|properties| properties.memory_heaps_as_slice());
        let local = heaps.filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0);
        local.map(|heap| heap.size as usize).max().unwrap_or(0)
    }

    /// The part of the memory, which it shares with the CPU, that the device recommends using.
    #[cfg(target_vendor = "apple")]
    fn memory(&self) -> usize {
        use objc2_metal::MTLDevice;
        // SAFETY: the device is only asked for a property, while the adapter lives.
        let adapter = unsafe { self.0.as_hal::<wgpu::hal::api::Metal>() };
        adapter.map_or(0, |adapter| adapter.raw_device().recommendedMaxWorkingSetSize() as usize)
    }
}

/// Asking Vulkan loads every driver, software ones too. On Linux a GPU has a device file.
fn may_have_hardware() -> bool {
    let files = ["/dev/dri", "/dev/nvidiactl", "/dev/dxg"];
    !cfg!(target_os = "linux") || files.iter().any(|file| std::path::Path::new(file).exists())
}
