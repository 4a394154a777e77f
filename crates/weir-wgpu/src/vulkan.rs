//! What weir asks of Vulkan itself, since wgpu does not pass it on.

use ash::vk;
use wgpu::hal::api::Vulkan;

/// The largest heap that is local to the device.
pub fn memory(adapter: &wgpu::Adapter) -> usize {
    // SAFETY: the handles are only asked for their properties, while the adapter lives.
    let properties = unsafe {
        adapter.as_hal::<Vulkan>().map(|adapter| {
            let instance = adapter.shared_instance().raw_instance();
            instance.get_physical_device_memory_properties(adapter.raw_physical_device())
        })
    };
    let heaps = properties.iter().flat_map(|properties| properties.memory_heaps_as_slice());
    let local = heaps.filter(|heap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    local.map(|heap| heap.size as usize).max().unwrap_or(0)
}

/// Opens the device on a queue without graphics, if it has one. Barriers there wait for less.
pub fn open(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor,
) -> Result<(wgpu::Device, wgpu::Queue), String> {
    // SAFETY: the adapter outlives its handles here. The features and limits are among its own, the
    // queue's family is one of its own, and weir encodes only dispatches and copies of buffers.
    unsafe {
        let raw = adapter.as_hal::<Vulkan>().ok_or("It is not a Vulkan adapter.")?;
        let instance = raw.shared_instance().raw_instance();
        let families = instance.get_physical_device_queue_family_properties(raw.raw_physical_device());
        let kinds = vk::QueueFlags::COMPUTE | vk::QueueFlags::GRAPHICS;
        let family = families.iter().position(|it| it.queue_flags & kinds == vk::QueueFlags::COMPUTE);
        let family = family.filter(|_| std::env::var("WEIR_GRAPHICS").is_err()); // TEMP
        let choose_queue = Box::new(|args: wgpu::hal::vulkan::CreateDeviceCallbackArgs| {
            args.queue_create_infos[0].queue_family_index = family.unwrap_or(0) as u32;
            // TEMP {
            if std::env::var("WEIR_FRAGILE").is_ok() {
                let info = args.device_features.add_to_device_create(vk::DeviceCreateInfo::default());
                (*info.p_enabled_features.cast_mut()).robust_buffer_access = 0;
                let mut next = info.p_next as *mut vk::BaseOutStructure;
                while !next.is_null() {
                    if (*next).s_type == vk::StructureType::PHYSICAL_DEVICE_ROBUSTNESS_2_FEATURES_EXT {
                        (*next.cast::<vk::PhysicalDeviceRobustness2FeaturesEXT>()).robust_buffer_access2 = 0;
                    }
                    next = std::mem::replace(&mut (*next).p_next, std::ptr::null_mut());
                }
            }
            // TEMP }
        });
        let wgpu::DeviceDescriptor { required_features, required_limits, memory_hints, .. } = descriptor;
        let opened =
            raw.open_with_callback(*required_features, required_limits, memory_hints, Some(choose_queue));
        let opened = opened.map_err(|error| error.to_string())?;
        adapter.create_device_from_hal(opened, descriptor).map_err(|error| error.to_string())
    }
}
