//! Submissions, the fences that follow them, and the faults that they bring back.
//!
//! Recording a command is cheap, but wgpu takes microseconds to check and encode it. So a thread of
//! the queue's own sends long submissions, while the program goes on to its next ops.

use crate::context::Context;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::{Duration, Instant};
use weir_ir::backend::{FAULT_SLOTS, Fence};
use weir_ir::{Error, Result};
use wgpu::{Buffer, BufferUsages, CommandEncoder, MapMode, PollError, PollType, SubmissionIndex};

pub const SLOT_BYTES: usize = size_of::<i64>();
/// Each submission in flight has command pools of its own, which wgpu keeps for good.
const MOST_IN_FLIGHT: Fence = 8;
/// Fewer dispatches than this are sent sooner than a thread wakes.
const FEWEST_HANDED_OVER: usize = 16;
/// A wait polls for this long, since a thread that sleeps in the driver wakes late.
const POLLING: Duration = Duration::from_millis(3);

/// Held while submissions go to wgpu, which keeps them in order.
static SENDING: Mutex<()> = Mutex::new(());

/// Commands that run as one submission.
pub struct Batch {
    pub encoder: CommandEncoder,
    pub dispatches: usize,
    /// What to write first at the start of a buffer.
    pub parameters: Option<(Buffer, Vec<u32>)>,
    /// The fault slots that the commands may write.
    pub slots: Option<Range<usize>>,
}

impl Batch {
    pub fn new(context: &Context) -> Batch {
        let encoder = context.device.create_command_encoder(&Default::default());
        Batch { encoder, dispatches: 0, parameters: None, slots: None }
    }
}

pub struct Queue {
    context: Context,
    /// The host's copy. A kernel's fault arrives here before its fence passes.
    pub fault_slots: Box<[AtomicI64]>,
    faults: Buffer,
    state: Mutex<State>,
    /// Wakes the thread that sends.
    bell: mpsc::Sender<()>,
}

#[derive(Default)]
struct State {
    /// The newest of the submissions in flight.
    unsent: VecDeque<(Batch, Arc<Progress>)>,
    in_flight: VecDeque<Submission>,
    passed: Fence,
    /// Buffers for copies of the fault slots. A driver may take a millisecond to make one.
    spare_copies: Vec<Buffer>,
}

struct Submission {
    progress: Arc<Progress>,
    faults: Option<(Range<usize>, Buffer)>,
}

#[derive(Default)]
struct Progress {
    index: OnceLock<SubmissionIndex>,
    is_done: AtomicBool,
}

fn slot_bytes(slots: &Range<usize>) -> Range<u64> {
    (slots.start * SLOT_BYTES) as u64..(slots.end * SLOT_BYTES) as u64
}

/// Keeps submissions from a driver that is being unloaded. In a forked child the lock may never
/// come free.
extern "C" fn stop_sending() {
    std::mem::forget(SENDING.try_lock_for(Duration::from_secs(1)));
}

impl Queue {
    pub fn start(context: Context, faults: Buffer) -> Result<Arc<Queue>> {
        let fault_slots = (0..FAULT_SLOTS).map(|_| AtomicI64::new(0)).collect();
        let (bell, rings) = mpsc::channel();
        let queue = Arc::new(Queue { context, fault_slots, faults, state: Mutex::default(), bell });
        let own = Arc::downgrade(&queue);
        let send_until_dropped = move || {
            // The context keeps a failure for the next caller.
            rings.iter().map_while(|()| Weak::upgrade(&own)).for_each(|queue| _ = queue.send());
        };
        std::thread::Builder::new().name("weir-sender".into()).spawn(send_until_dropped).map_err(
            |error| Error::Device(format!("[gpu] A thread could not be started: {error}")),
        )?;
        // SAFETY: the handler takes no arguments, and lives as long as the process.
        unsafe { libc::atexit(stop_sending) };
        Ok(queue)
    }

    pub fn last_fence(&self) -> Fence {
        let state = self.state.lock();
        state.passed + state.in_flight.len() as Fence
    }

    pub fn submit(&self, mut batch: Batch) -> Result<Fence> {
        if self.state.lock().in_flight.len() as Fence >= MOST_IN_FLIGHT {
            self.finish(self.last_fence().saturating_sub(MOST_IN_FLIGHT - 1))?;
        }
        let progress = Arc::new(Progress::default());
        let (watched, encoder) = (progress.clone(), &mut batch.encoder);
        let finish = move || watched.is_done.store(true, Ordering::Release);
        let mut faults = None;
        if let Some(slots) = batch.slots.take() {
            let spare = self.state.lock().spare_copies.pop();
            let make = || self.context.buffer(FAULT_SLOTS * SLOT_BYTES, BufferUsages::MAP_READ);
            let (copy, Range { start, end }) = (spare.map_or_else(make, Ok)?, slot_bytes(&slots));
            encoder.copy_buffer_to_buffer(&self.faults, start, &copy, start, end - start);
            encoder.clear_buffer(&self.faults, start, Some(end - start));
            encoder.map_buffer_on_submit(&copy, MapMode::Read, start..end, move |_| finish());
            faults = Some((slots, copy));
        } else {
            encoder.on_submitted_work_done(finish);
        }
        let is_long = batch.dispatches >= FEWEST_HANDED_OVER;
        let mut state = self.state.lock();
        state.unsent.push_back((batch, progress.clone()));
        state.in_flight.push_back(Submission { progress, faults });
        let fence = state.passed + state.in_flight.len() as Fence;
        drop(state);
        if !is_long || self.bell.send(()).is_err() {
            self.send()?;
        }
        Ok(fence)
    }

    /// Queues a copy from the host, which runs at the start of the next submission.
    pub fn write(&self, buffer: &Buffer, offset: u64, bytes: &[u8]) -> Result<()> {
        self.send().map(|()| self.context.queue.write_buffer(buffer, offset, bytes))
    }

    /// On return, wgpu has all that was submitted before the call.
    fn send(&self) -> Result<()> {
        let (_sending, context) = (SENDING.lock(), &self.context);
        let next = || self.state.lock().unsent.pop_front();
        context.guard(|| {
            while let Some((batch, progress)) = next() {
                if let Some((buffer, numbers)) = &batch.parameters {
                    context.queue.write_buffer(buffer, 0, bytemuck::cast_slice(numbers));
                }
                let index = context.queue.submit([batch.encoder.finish()]);
                let index = index.ok_or_else(|| context.fail("It refused a submission."))?;
                progress.index.get_or_init(|| index);
            }
            Ok(())
        })
    }

    /// See [`weir_ir::backend::Backend::wait`].
    pub fn wait(&self, fence: Fence, timeout: Duration) -> Result<Fence> {
        let (context, start) = (&self.context, Instant::now());
        loop {
            let (left, mut poll) = (timeout.saturating_sub(start.elapsed()), PollType::Poll);
            if let Some(awaited) = self.progress(fence).filter(|_| !left.is_zero()) {
                match awaited.index.get().cloned() {
                    None => self.send()?,
                    Some(_) if start.elapsed() < POLLING => std::thread::yield_now(),
                    index => poll = PollType::Wait { submission_index: index, timeout: Some(left) },
                }
            }
            let passed = context.guard(|| match context.device.poll(poll) {
                Ok(_) | Err(PollError::Timeout) => self.retire(),
                Err(error) => Err(context.fail(error)),
            })?;
            if passed >= fence || left.is_zero() {
                return Ok(passed);
            }
        }
    }

    pub fn finish(&self, fence: Fence) -> Result<()> {
        while self.wait(fence, Duration::from_secs(1))? < fence {}
        Ok(())
    }

    /// That of a fence's submission, if it is in flight.
    fn progress(&self, fence: Fence) -> Option<Arc<Progress>> {
        let state = self.state.lock();
        let position = fence.checked_sub(state.passed + 1)?;
        Some(state.in_flight.get(position as usize)?.progress.clone())
    }

    fn retire(&self) -> Result<Fence> {
        let state = &mut *self.state.lock();
        let is_done = |submission: &Submission| submission.progress.is_done.load(Ordering::Acquire);
        while state.in_flight.front().is_some_and(is_done) {
            if let Some((slots, copy)) = state.in_flight.pop_front().and_then(|it| it.faults) {
                self.read_faults(slots, &copy)?;
                copy.unmap();
                state.spare_copies.push(copy);
            }
            state.passed += 1;
        }
        Ok(state.passed)
    }

    fn read_faults(&self, slots: Range<usize>, copy: &Buffer) -> Result<()> {
        let bytes = copy.get_mapped_range(slot_bytes(&slots));
        let bytes = bytes.map_err(|error| self.context.fail(error))?;
        let values = bytes.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes));
        let written = self.fault_slots[slots].iter().zip(values).filter(|it| it.1 != 0);
        written.for_each(|(slot, value)| slot.store(value, Ordering::Release));
        Ok(())
    }
}
