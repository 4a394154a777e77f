//! As `vulkan.rs`, on Apple's systems.

use objc2_metal::MTLDevice;

/// The part of the memory, which it shares with the CPU, that the device recommends using.
pub fn memory(adapter: &wgpu::Adapter) -> usize {
    // SAFETY: the device is only asked for a property, while the adapter lives.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() };
    adapter.map_or(0, |adapter| adapter.raw_device().recommendedMaxWorkingSetSize() as usize)
}

pub fn open(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor,
) -> Result<(wgpu::Device, wgpu::Queue), String> {
    pollster::block_on(adapter.request_device(descriptor)).map_err(|error| error.to_string())
}
