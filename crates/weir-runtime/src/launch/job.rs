//! The launch stage: gives a plan's kernels to the device, a range at a time.

use super::faults::Checks;
use super::slots::FaultSlots;
use super::{Input, Launch, Progress, Queues, Reservation, bug};
use crate::device::Device;
use crate::memory::Block;
use crate::plan_cache::Ranges;
use crate::profile::Timer;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;
use weir_cpu::{Attendance, Background};
use weir_ir::Result;
use weir_ir::backend::{Address, Program};

/// A CPU kernel with this much work for each of up to four threads takes about 0.1 s. It then runs
/// on a thread of its own, while its caller looks at signals and others use the engine.
const LONG_WORK: u64 = 400_000_000;

pub(super) struct Job {
    /// They are out while one of them runs in the background.
    kernels: Option<Kernels>,
    background: Option<Background<(Kernels, Result<()>)>>,
    ranges: Ranges,
    next_range: usize,
    checks: Checks,
}

/// A program, with all the memory that it touches.
struct Kernels {
    program: Box<dyn Program>,
    args: Vec<u64>,
    workspace: Address,
    _memory: (Block, Vec<Arc<Block>>, Arc<FaultSlots>),
    timer: Option<Timer>,
}

impl Kernels {
    fn launch(&mut self, range: Range<usize>) -> Result<()> {
        let program = &mut *self.program;
        // SAFETY: the arguments lead into memory that this holds, of the sizes that the plan and the
        // program asked for.
        unsafe {
            match &self.timer {
                None => program.launch(range, &self.args, self.workspace),
                Some(timer) => timer.launch(program, range, &self.args, self.workspace),
            }
        }
    }
}

impl Job {
    pub fn new(
        timer: Option<Timer>,
        mut program: Box<dyn Program>,
        (args, workspace): (Vec<u64>, Address),
        (memory, inputs): (Reservation, &[Input]),
        checks: Checks,
        work_per_range: u64,
    ) -> Job {
        let cached = &checks.cached;
        let ranges = cached.splitter.lock().split(work_per_range, &mut *program);
        let Reservation { scratch, pieces, results: mut blocks, slots } = memory;
        blocks.extend(pieces.into_iter().map(|(_, block)| Arc::new(block)));
        blocks.extend(inputs.iter().map(|input| input.block.clone()));
        let _memory = (scratch, blocks, slots);
        let kernels = Some(Kernels { program, args, workspace, _memory, timer });
        Job { kernels, background: None, ranges, next_range: 0, checks }
    }

    pub fn queue_ranges(
        &mut self,
        launch: &Arc<Launch>,
        queues: &mut Queues,
        deadline: Instant,
    ) -> Result<Progress> {
        let device = launch.device;
        if self.ranges.is_empty() {
            queues.enqueued(device, launch, 0)?;
        }
        while let Some((range, work)) = self.ranges.get(self.next_range).cloned() {
            if let Some(fence) = queues.backlog(device)? {
                return Ok(Progress::Blocked(device, fence));
            }
            let is_long = || work >= LONG_WORK * weir_cpu::thread_count().min(4) as u64;
            if self.background.is_none() && !(device == Device::Cpu && is_long()) {
                self.kernels.as_mut().ok_or_else(bug)?.launch(range)?;
            } else if let Some(attendance) = self.run_in_background(range)? {
                return Ok(Progress::Attending(attendance));
            }
            self.next_range += 1;
            queues.enqueued(device, launch, work)?;
            if self.next_range < self.ranges.len() && Instant::now() >= deadline {
                return Ok(Progress::Paused);
            }
        }
        Ok(Progress::Done)
    }

    /// Starts the range, or looks at it again. Gives nothing once it has run.
    fn run_in_background(&mut self, range: Range<usize>) -> Result<Option<Attendance>> {
        if let Some(kernels) = self.kernels.take() {
            let launch = move |mut kernels: Kernels| {
                let outcome = kernels.launch(range.clone());
                (kernels, outcome)
            };
            match Background::new(kernels, launch.clone()) {
                Ok(background) => self.background = Some(background),
                // Without a thread it is only deaf to signals.
                Err(kernels) => return self.take_back(launch(kernels)),
            }
        }
        match self.background.as_ref().ok_or_else(bug)?.poll()? {
            Ok(ended) => self.take_back(ended),
            Err(attendance) => Ok(Some(attendance)),
        }
    }

    fn take_back<T>(&mut self, (kernels, outcome): (Kernels, Result<()>)) -> Result<Option<T>> {
        (self.kernels, self.background) = (Some(kernels), None);
        outcome.map(|()| None)
    }

    /// Frees its memory and its program for later launches.
    pub fn finish(self) -> Checks {
        *self.checks.cached.program.lock() = self.kernels.map(|kernels| kernels.program);
        self.checks
    }
}
