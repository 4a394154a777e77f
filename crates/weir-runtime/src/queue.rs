//! The commands that a device has been given and has not finished.

use crate::Device;
use crate::bounds::QUEUE_DEPTH;
use crate::engine::Engine;
use crate::launch::Launch;
use crate::plan_cache::work_per_range;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use weir_ir::Result;
use weir_ir::backend::{Backend, Fence};

/// The work that may be in flight, in full ranges. It bounds the wait of whatever comes next.
const MAX_FULL_RANGES: u64 = 12;

#[derive(Default)]
pub(crate) struct Queue {
    in_flight: VecDeque<Portion>,
    last_fence: Fence,
}

struct Portion {
    fence: Fence,
    work: u64,
    launch: Arc<Launch>,
}

impl Queue {
    pub fn last_fence(&self) -> Fence {
        self.last_fence
    }

    pub fn has_passed(&self, fence: Fence) -> bool {
        self.in_flight.front().is_none_or(|oldest| oldest.fence > fence)
    }

    fn oldest_if_full(&self, device: Device) -> Option<Fence> {
        let work = self.in_flight.iter().map(|portion| portion.work).fold(0, u64::saturating_add);
        let count = self.in_flight.len();
        let is_full = count >= QUEUE_DEPTH.get()
            || count >= 2 && work >= MAX_FULL_RANGES * work_per_range(device);
        self.in_flight.front().filter(|_| is_full).map(|oldest| oldest.fence)
    }
}

/// On a device with a queue, the caller holds the engine's lock.
pub(crate) fn wait_until_idle(backend: &dyn Backend) -> Result<()> {
    if backend.info().queued {
        let fence = backend.fence()?;
        while backend.wait(fence, Duration::from_secs(1))? < fence {}
    }
    Ok(())
}

impl Engine {
    /// Notes that some of a launch's kernels were just given to the device.
    pub fn enqueued(&mut self, device: Device, launch: &Arc<Launch>, work: u64) -> Result<()> {
        let open = device.open()?;
        if open.backend.info().queued {
            let (queue, fence) = (&mut self.queues[device as usize], open.backend.fence()?);
            queue.in_flight.push_back(Portion { fence, work, launch: launch.clone() });
            queue.last_fence = fence;
            open.allocator.state.lock().in_flight.get_or_insert(0);
        }
        Ok(())
    }

    /// The fence to wait for before more is queued, if the queue is full.
    pub fn backlog(&mut self, device: Device) -> Result<Option<Fence>> {
        if self.queues[device as usize].oldest_if_full(device).is_none() {
            return Ok(None);
        }
        self.retire(device)?;
        Ok(self.queues[device as usize].oldest_if_full(device))
    }

    /// Finishes the launches whose commands have run. It does not wait.
    pub fn retire(&mut self, device: Device) -> Result<()> {
        let queue = &mut self.queues[device as usize];
        if queue.in_flight.is_empty() {
            return Ok(());
        }
        let Some(open) = device.if_open() else {
            // In a forked child these never finish, and dropping them would call the driver.
            std::mem::forget(std::mem::take(&mut queue.in_flight));
            return Ok(());
        };
        let passed = open.backend.wait(queue.last_fence, Duration::ZERO)?;
        while queue.in_flight.front().is_some_and(|oldest| oldest.fence <= passed) {
            queue.in_flight.pop_front().inspect(|oldest| oldest.launch.finish_if_passed(passed));
        }
        if queue.in_flight.is_empty() {
            open.allocator.state.lock().in_flight = None;
        }
        Ok(())
    }

    /// Waits, with the lock held, until the device has nothing left to do.
    pub fn drain(&mut self, device: Device) -> Result<()> {
        wait_until_idle(device.open()?.backend)?;
        self.retire(device)
    }
}
