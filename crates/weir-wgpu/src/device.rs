//! The GPU as a back end.

use crate::blocks::Blocks;
use crate::context::Context;
use crate::program::{Commands, Shared};
use crate::queue::{Queue, SLOT_BYTES};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use weir_ir::Result;
use weir_ir::backend::{Address, Backend, DeviceInfo, FAULT_SLOTS, Fence, Pages, Program};
use weir_ir::kernel::Kernel;
use wgpu::{Buffer, BufferUsages, MapMode};

/// Copies to and from the host go in pieces of this size. Those in flight fit in the one block of
/// host memory that wgpu keeps, since a driver may take milliseconds to give another.
const PIECE_BYTES: usize = 1 << 20;

pub struct Device {
    pub shared: Arc<Shared>,
    info: DeviceInfo,
    /// The bytes of uploads since the last fence. wgpu holds a copy of them.
    staged: AtomicUsize,
    downloads: Mutex<Buffer>,
}

impl Device {
    pub fn new(context: Context, info: DeviceInfo) -> Result<Device> {
        let mut blocks = Blocks::new(&context)?;
        let faults = blocks.reserve();
        blocks.map(&context, faults, FAULT_SLOTS * SLOT_BYTES)?;
        let queue = Queue::new(blocks.locate(faults).0.clone());
        let downloads = Mutex::new(context.buffer(PIECE_BYTES, BufferUsages::MAP_READ)?);
        let shared = Shared {
            context,
            blocks: Mutex::new(blocks),
            pipelines: Mutex::default(),
            mirror: Mutex::default(),
            queue,
            faults,
        };
        Ok(Device { shared: Arc::new(shared), info, staged: AtomicUsize::new(0), downloads })
    }

    fn locate(&self, address: Address) -> (Buffer, u64) {
        let blocks = self.shared.blocks.lock();
        let (buffer, offset) = blocks.locate(address);
        (buffer.clone(), offset)
    }

    /// Copies move whole words.
    fn download_piece(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        let Shared { context, queue, .. } = &*self.shared;
        let ((buffer, offset), staging) = (self.locate(from), self.downloads.lock());
        let skipped = offset as usize % 4;
        let length = (skipped + bytes.len()).next_multiple_of(4) as u64;
        let mut encoder = context.device.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(&buffer, offset - skipped as u64, &staging, 0, length);
        encoder.map_buffer_on_submit(&staging, MapMode::Read, ..length, |_| {});
        queue.finish(context, queue.submit(context, encoder, None)?)?;
        let mapped = staging.get_mapped_range(..length).map_err(|error| context.fail(error))?;
        bytes.copy_from_slice(&mapped[skipped..skipped + bytes.len()]);
        drop(mapped);
        staging.unmap();
        Ok(())
    }
}

impl Pages for Device {
    fn reserve(&self, _bytes: usize) -> Result<Address> {
        Ok(self.shared.blocks.lock().reserve())
    }

    unsafe fn unreserve(&self, start: Address, _bytes: usize) {
        self.shared.blocks.lock().unreserve(start);
    }

    unsafe fn map(&self, start: Address, bytes: usize) -> Result<()> {
        let Shared { context, blocks, .. } = &*self.shared;
        context.guard(|| blocks.lock().map(context, start, bytes))
    }

    unsafe fn unmap(&self, start: Address, bytes: usize) {
        self.shared.mirror.lock().forget(&(start..start + bytes as Address));
        self.shared.blocks.lock().unmap(start);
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
        let prepare = || Commands::new(self.shared.clone(), kernels, overlaps);
        Ok(Box::new(self.shared.context.guard(prepare)?))
    }

    unsafe fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        let Shared { context, queue, .. } = &*self.shared;
        let (buffer, start) = self.locate(to);
        self.shared.mirror.lock().forget(&(to..to + bytes.len().next_multiple_of(4) as Address));
        context.guard(|| {
            for (offset, piece) in (start..).step_by(PIECE_BYTES).zip(bytes.chunks(PIECE_BYTES)) {
                if piece.len().is_multiple_of(4) {
                    context.queue.write_buffer(&buffer, offset, piece);
                } else {
                    let padded = [piece, &[0; 4][piece.len() % 4..]].concat();
                    context.queue.write_buffer(&buffer, offset, &padded);
                }
                if self.staged.fetch_add(piece.len(), Relaxed) + piece.len() >= PIECE_BYTES {
                    queue.finish(context, self.fence()? - 1)?;
                }
            }
            Ok(())
        })
    }

    /// wgpu has one queue, so this waits for what is in it, unless the mirror has the bytes.
    unsafe fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        if self.shared.context.guard(|| Ok(self.shared.mirror.lock().read(from, bytes)))? {
            return Ok(());
        }
        let step = PIECE_BYTES - 4;
        let mut pieces = (from..).step_by(step).zip(bytes.chunks_mut(step));
        self.shared
            .context
            .guard(|| pieces.try_for_each(|(from, piece)| self.download_piece(from, piece)))
    }

    fn fence(&self) -> Result<Fence> {
        let Shared { context, queue, .. } = &*self.shared;
        context.guard(|| match self.staged.swap(0, Relaxed) {
            0 => Ok(queue.last_fence()),
            _ => queue.submit(
                context,
                context.device.create_command_encoder(&Default::default()),
                None,
            ),
        })
    }

    fn wait(&self, fence: Fence, timeout: Duration) -> Result<Fence> {
        self.shared.queue.wait(&self.shared.context, fence, timeout)
    }

    fn fault_slots(&self) -> (&[AtomicI64], Address) {
        (&self.shared.queue.fault_slots, self.shared.faults)
    }

    fn clear_fault_slots(&self, slots: std::ops::Range<usize>) -> Result<()> {
        for slot in slots.filter(|&slot| self.shared.queue.fault_slots[slot].swap(0, Relaxed) != 0)
        {
            let address = self.shared.faults + (slot * SLOT_BYTES) as Address;
            // SAFETY: the slot is mapped, and no queued command uses it.
            unsafe { self.upload(address, &[0; SLOT_BYTES])? };
        }
        Ok(())
    }
}
