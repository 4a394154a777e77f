//! Plans a step on another thread, while the program records its update and the next step.
//!
//! This serves a loop whose shapes [drift](crate::plan_cache::PlanCache::is_drifting). The cut before
//! the update makes its partition and leaves it here, and one more cut can wait behind it. Whoever
//! next uses the engine first launches both. So nothing but recording happens in between, as when one
//! thread records while another launches, and no decision depends on the clock.

use super::Engine;
use super::evaluate::Evaluation;
use super::partition::Partition;
use crate::graph::Node;
use crate::launch::{Progress, bug};
use crate::memory::{Allocator, heap};
use crate::plan_cache::{CachedPlan, Planned};
use crate::profile;
use parking_lot::Mutex;
use std::sync::Weak;
use std::thread::JoinHandle;
use std::time::Instant;
use weir_ir::Result;

/// As much as a main thread has, since compilers recurse deeply.
const STACK_BYTES: usize = 8 << 20;

/// While a partition waits for its plan: the nodes of the cut that waits behind it, if one does.
static NEXT_CUT: Mutex<Option<Vec<Weak<Node>>>> = Mutex::new(None);

/// A partition that waits for its plan.
pub(super) struct Ahead {
    partition: Partition,
    planner: Option<JoinHandle<Result<Planned>>>,
    planned: Result<Planned>,
}

impl Ahead {
    pub fn wait(&mut self) {
        if let Some(Ok(planned)) = self.planner.take().map(JoinHandle::join) {
            self.planned = planned;
        }
    }
}

/// Takes a cut's nodes, if they can wait behind a partition that is being planned.
pub(super) fn put_off(nodes: &mut Vec<Weak<Node>>) -> bool {
    let mut next_cut = NEXT_CUT.lock();
    next_cut.as_mut().filter(|it| it.is_empty()).map(|it| std::mem::swap(it, nodes)).is_some()
}

/// The launches that were put off, as one caller of the engine goes through them.
#[derive(Default)]
pub(super) struct Arrears {
    evaluation: Option<Evaluation>,
    next_cut: Vec<Weak<Node>>,
}

impl Engine {
    /// Starts to plan the partition, or gives it back if that is not worth a thread.
    pub(super) fn plan_ahead(&mut self, partition: Partition) -> Result<Option<Partition>> {
        let device = partition.device;
        if !self.plans.is_drifting(&partition.key, device, partition.node_count as usize)
            || self.evictable.has_any(device)
            || weir_cpu::thread_count() == 1
            || profile::is_on()
        {
            return Ok(Some(partition));
        }
        let (graph, budget) = (partition.graph()?, Allocator::of(device)?.budget()?);
        let plan = move || heap::keep_out(|| CachedPlan::new(graph, device, budget));
        let builder = std::thread::Builder::new().name("weir-planner".into());
        let Ok(planner) = builder.stack_size(STACK_BYTES).spawn(plan) else {
            return Ok(Some(partition));
        };
        self.ahead = Some(Ahead { partition, planner: Some(planner), planned: Err(bug()) });
        *NEXT_CUT.lock() = Some(Vec::new());
        Ok(None)
    }

    /// Goes on until all that was put off is queued.
    ///
    /// A failure is not this caller's. The nodes stay pending, and whatever next needs them meets it
    /// again, with nothing put off.
    #[inline]
    pub(super) fn catch_up(&mut self, arrears: &mut Arrears, deadline: Instant) -> Progress {
        if self.ahead.is_none() && arrears.evaluation.is_none() {
            return Progress::Done;
        }
        self.try_to_catch_up(arrears, deadline).unwrap_or_else(|_| {
            *arrears = Arrears::default();
            self.plans.forget_drift();
            Progress::Done
        })
    }

    fn try_to_catch_up(&mut self, arrears: &mut Arrears, deadline: Instant) -> Result<Progress> {
        if let Some(mut ahead) = self.ahead.take() {
            arrears.next_cut = NEXT_CUT.lock().take().unwrap_or_default();
            ahead.wait();
            if let Err(error) = ahead.partition.device.backend() {
                // In a forked child, dropping the program would call the driver.
                std::mem::forget(ahead);
                return Err(error);
            }
            let launch = self.dispatch(&ahead.partition, Some(ahead.planned?))?;
            arrears.evaluation = Some(Evaluation::of_launch(launch));
        }
        while let Some(evaluation) = &mut arrears.evaluation {
            match evaluation.step(self, deadline)? {
                Progress::Done if arrears.next_cut.is_empty() => arrears.evaluation = None,
                Progress::Done => {
                    evaluation.collect_cut(self, &std::mem::take(&mut arrears.next_cut))
                }
                progress => return Ok(progress),
            }
        }
        Ok(Progress::Done)
    }
}
