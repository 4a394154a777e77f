//! What a device offers: kernels and raw memory. All policy is the runtime's.
//!
//! A device has one queue, and runs what it is given in order. So the runtime may hand freed
//! memory to later commands at once. It unmaps pages only when the queue is done with them.

use crate::collective::{Communicator, MeetingPlace};
use crate::custom::Code;
use crate::kernel::Kernel;
pub use crate::operand::Address;
use crate::{Error, Result, Target};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

/// A point in a queue. Fences count up from 1; 0 has always passed.
pub type Fence = u64;

/// How many fault slots a device has.
pub const FAULT_SLOTS: usize = 1 << 15;

#[derive(Clone, Debug)]
pub struct DeviceInfo {
    pub name: String,
    /// The vector instructions in use, or the GPU's architecture.
    pub architecture: String,
    /// Bytes of memory; on the CPU, no more than the cgroup allows.
    pub memory: usize,
    /// The unit of mapping, a power of two.
    pub page: usize,
    /// For a device that has buffers in place of pages, the most bytes in one. A reservation is then
    /// a buffer, and is mapped and unmapped only as a whole.
    pub largest_buffer: Option<usize>,
    /// Whether [`Program::launch`] returns before the kernels have run.
    pub queued: bool,
    /// CUDA's number for a GPU in this process.
    pub ordinal: i32,
    /// Tells a GPU from every other one. The CPU has zeros.
    pub uuid: [u8; 16],
    pub target: Target,
}

/// Address space, and the pages behind it. Ranges are whole pages of one reservation. A refusal
/// is [`crate::Error::OutOfMemory`], and changes nothing. Any thread may call.
pub trait Pages: Send + Sync {
    /// Reserves addresses, aligned to a page, with no memory behind them.
    fn reserve(&self, bytes: usize) -> Result<Address>;

    /// Gives up a whole reservation.
    ///
    /// # Safety
    /// None of it is mapped.
    unsafe fn unreserve(&self, start: Address, bytes: usize);

    /// Puts memory, with any contents, behind a range.
    ///
    /// # Safety
    /// The range is reserved, and none of it is mapped.
    unsafe fn map(&self, start: Address, bytes: usize) -> Result<()>;

    /// Returns a range's memory to the system. It need not be a range that was mapped as one.
    ///
    /// # Safety
    /// All of it is mapped, and nothing uses it, queued commands included.
    unsafe fn unmap(&self, start: Address, bytes: usize);

    /// Moves memory to other addresses, where that is cheaper than `unmap` and `map`. Returns
    /// false, with nothing changed, if it did not.
    ///
    /// # Safety
    /// `from` is as for `unmap`, and `to` as for `map`.
    unsafe fn relocate(&self, _from: Address, _to: Address, _bytes: usize) -> bool {
        false
    }

    /// The bytes that are free now, on a device whose `map` succeeds whether or not there are any.
    fn available(&self) -> Option<usize> {
        None
    }

    /// On such a device, the bytes of a reservation that [`Pages::available`] counts as taken.
    fn resident(&self, _start: Address, bytes: usize) -> usize {
        bytes
    }
}

/// A device. Any thread may call; `prepare`, `upload`, `fence` and launches never overlap.
pub trait Backend: Pages {
    fn info(&self) -> &DeviceInfo;

    /// [`Kernel::work`], corrected for this device.
    fn work(&self, kernel: &Kernel) -> u64 {
        kernel.work()
    }

    /// Gets kernels ready to be launched many times.
    fn prepare(&self, kernels: Vec<Kernel>) -> Result<Box<dyn Program>>;

    /// Likewise, and told for each kernel whether it may run beside all since the last that may not.
    fn prepare_concurrent(&self, kernels: Vec<Kernel>, _: &[bool]) -> Result<Box<dyn Program>> {
        self.prepare(kernels)
    }

    /// Queues a copy to the device. `bytes` is free again on return.
    ///
    /// # Safety
    /// The range starts at a multiple of 4. Up to the next one after its end, it is mapped, and the
    /// caller's to write.
    unsafe fn upload(&self, to: Address, bytes: &[u8]) -> Result<()>;

    /// Copies from the device now, without waiting for the queue.
    ///
    /// # Safety
    /// The range is mapped, and the commands that write it have finished.
    unsafe fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()>;

    /// A fence that passes when all that is queued so far has run.
    fn fence(&self) -> Result<Fence>;

    /// Waits up to `timeout`, which may be zero, for `fence`. Returns the last fence known to
    /// have passed.
    fn wait(&self, fence: Fence, timeout: Duration) -> Result<Fence>;

    /// [`FAULT_SLOTS`] zeroed slots that kernels write, and that the host and later kernels read,
    /// and their address as kernels see it.
    fn fault_slots(&self) -> (&[AtomicI64], Address);

    /// Zeroes slots for the launches from now on. No queued command uses them.
    fn clear_fault_slots(&self, slots: Range<usize>) -> Result<()> {
        self.fault_slots().0[slots].iter().for_each(|slot| slot.store(0, Ordering::Release));
        Ok(())
    }

    /// Waits for all that other libraries have queued on the device, on any of their streams. It
    /// never overlaps with a launch.
    fn wait_for_other_libraries(&self) -> Result<()> {
        Ok(())
    }

    /// The device's own clock. Without one, a profile waits for each kernel that it times.
    fn stopwatch(&self) -> Option<Box<dyn Stopwatch>> {
        None
    }

    /// Compiles and loads a user's function, so that a program that calls it can be prepared.
    fn load(&self, _code: &Arc<Code>) -> Result<()> {
        Err(needs_gpu())
    }

    /// A place for a new group to meet. One member asks for it, and tells the others.
    fn meeting_place(&self) -> Result<MeetingPlace> {
        Err(needs_gpu())
    }

    /// Waits for all `size` members, and joins them.
    fn connect(
        &self,
        _: MeetingPlace,
        _rank: usize,
        _size: usize,
    ) -> Result<Arc<dyn Communicator>> {
        Err(needs_gpu())
    }

    /// Called in a forked child, where only the forking thread lives on.
    fn after_fork(&self) {}
}

/// Measures the time between points of a device's queue.
pub trait Stopwatch: Send {
    /// Marks the end of all that is queued so far.
    fn mark(&mut self) -> Result<()>;

    /// The time to the oldest unread mark from the one before it, once the queue has come to it.
    fn lap(&mut self) -> Result<Option<Duration>>;
}

/// A plan's kernels, ready to run.
pub trait Program: Send {
    /// Device memory that a launch needs for itself.
    fn workspace_bytes(&self) -> usize;

    /// What a launch with these arguments needs after the end of its workspace: room for aligned
    /// copies of operands. It depends on addresses only by their alignment, up to 256.
    fn staging_bytes(&self, _args: &[u64]) -> usize {
        0
    }

    /// About how much memory this keeps, for the plan cache's bound.
    fn footprint(&self) -> usize;

    /// Says that launches will come in other ranges from now on.
    fn forget_ranges(&mut self) {}

    /// Runs or queues some of the kernels. The runtime goes through a program in the same
    /// ranges each time, with one table for all of them; it may stop after any range.
    ///
    /// # Safety
    /// Every address in `args` is mapped for all that the kernels reach through it, and
    /// `workspace`, aligned to 256, for [`Program::workspace_bytes`] and [`Program::staging_bytes`].
    unsafe fn launch(
        &mut self,
        kernels: Range<usize>,
        args: &[u64],
        workspace: Address,
    ) -> Result<()>;

    /// Like [`Program::launch`], with a call to `after` as each kernel has been run or queued. A
    /// program that counts on its ranges being the same each time has its own way to do this.
    ///
    /// # Safety
    /// As for [`Program::launch`].
    unsafe fn launch_apart(
        &mut self,
        mut kernels: Range<usize>,
        args: &[u64],
        workspace: Address,
        after: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        kernels.try_for_each(|kernel| {
            // SAFETY: the caller's promise.
            unsafe { self.launch(kernel..kernel + 1, args, workspace)? };
            after(kernel)
        })
    }
}

/// The error for what only a GPU can do.
pub fn needs_gpu() -> Error {
    Error::Unsupported("Only a GPU that runs through CUDA can do this.".into())
}
