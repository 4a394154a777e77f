//! The threads that share a kernel's work.
//!
//! The caller always works too, and waits only for helpers that have joined in. So a helper that
//! is asleep, or has lost its core, holds nothing up.

use crate::{background, system};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize, fence};
use std::sync::{LazyLock, Mutex, OnceLock, TryLockError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{env, hint, ptr};

const MAX_THREADS: usize = 256;

/// How long a helper looks for more work before it sleeps: longer than it takes to record a step
/// of a language model.
const PATIENCE: Duration = Duration::from_millis(2);

static DEFAULT_COUNT: LazyLock<usize> = LazyLock::new(|| {
    let asked = env::var("WEIR_THREADS").ok().and_then(|text| text.trim().parse().ok());
    asked.filter(|&count| count > 0).unwrap_or_else(system::cores).min(MAX_THREADS)
});
/// Zero stands for the default.
static CHOSEN_COUNT: AtomicUsize = AtomicUsize::new(0);
static POOL: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());

/// How many threads a kernel may use. The default is `WEIR_THREADS`, or else the number of cores
/// that the affinity mask and the cgroup's quota allow.
pub fn thread_count() -> usize {
    match CHOSEN_COUNT.load(Relaxed) {
        0 => *DEFAULT_COUNT,
        count => count,
    }
}

/// Sets how many threads a kernel may use, up to 256. Zero restores the default.
pub fn set_thread_count(count: usize) {
    CHOSEN_COUNT.store(count.min(MAX_THREADS), Relaxed);
}

/// How many workers to plan for, given about how many cycles one would need. A plan made while
/// the thread count is lowered can still use every core once it is raised again.
pub fn workers_for(cycles: usize) -> usize {
    const CYCLES_WORTH_A_WORKER: usize = 8_000;
    (cycles / CYCLES_WORTH_A_WORKER).clamp(1, thread_count().max(*DEFAULT_COUNT))
}

/// Leaves the pool behind in a forked child, where its threads do not exist.
pub fn forget() {
    POOL.store(ptr::null_mut(), Release);
}

/// Shares the tasks `0..count` among at most `workers` threads. Each calls `work` with its own
/// number and the tasks that it is to run: once, and again after each pause of background work.
pub fn share(workers: usize, count: usize, work: &(dyn Fn(usize, Tasks) + Sync)) {
    static NEVER: AtomicBool = AtomicBool::new(false);
    let workers = workers.min(count).min(thread_count());
    let Some(control) = background::control() else {
        if workers <= 1 || Pool::get().run(workers, 0..count, &NEVER, work).is_none() {
            work(0, Tasks::Alone(0..count));
        }
        return;
    };
    let mut left = vec![Range { start: 0, end: count }];
    while let Some(tasks) = left.pop() {
        control.wait_for_attendant();
        let (workers, is_paused) = (workers.min(tasks.len()), &control.is_paused);
        let in_pool = || Pool::get().run(workers, tasks.clone(), is_paused, work);
        if workers > 1
            && let Some(rest) = background::without_pauses(in_pool)
        {
            left.extend(rest);
            continue;
        }
        // Where another thread has the pool, this does one task and then asks again.
        let end = if workers > 1 { tasks.start + 1 } else { tasks.end };
        let queues = [Mailbox { next: tasks.start.into(), end: end.into(), ..Mailbox::default() }];
        work(0, Tasks::Shared { queues: &queues, current: 0, left: 1, is_paused });
        let rest = queues[0].next.load(Relaxed).min(end)..tasks.end;
        left.extend((!rest.is_empty()).then_some(rest));
    }
}

fn unstarted(queues: &[Mailbox]) -> Vec<Range<usize>> {
    let tasks = queues.iter().map(|queue| queue.next.load(Relaxed)..queue.end.load(Relaxed));
    tasks.filter(|tasks| !tasks.is_empty()).collect()
}

/// The tasks of one worker.
pub enum Tasks<'a> {
    Alone(Range<usize>),
    /// A worker starts with its own queue, so that one kernel after another finds its part of the
    /// data in that core's cache, and then takes from the others.
    Shared {
        queues: &'a [Mailbox],
        current: usize,
        left: usize,
        is_paused: &'a AtomicBool,
    },
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        match self {
            Tasks::Alone(range) => range.next(),
            Tasks::Shared { queues, current, left, is_paused } => {
                while *left > 0 && !is_paused.load(Relaxed) {
                    let queue = &queues[*current];
                    // Reading first leaves the line of an empty queue shared among the workers.
                    let end = queue.end.load(Relaxed);
                    if queue.next.load(Relaxed) < end {
                        let task = queue.next.fetch_add(1, Relaxed);
                        if task < end {
                            return Some(task);
                        }
                    }
                    *current = if *current + 1 < queues.len() { *current + 1 } else { 0 };
                    *left -= 1;
                }
                None
            }
        }
    }
}

/// A worker's tasks, and the offer of their job. One cache line brings a helper both, and no two
/// helpers contend for a line until they run out of tasks.
#[derive(Default)]
#[repr(align(128))]
pub struct Mailbox {
    next: AtomicUsize,
    end: AtomicUsize,
    state: AtomicU8,
    job: AtomicPtr<Job<'static>>,
}

// The states of a queue. Only the job's owner offers and withdraws, and only the helper accepts.
const IDLE: u8 = 0;
const OFFERED: u8 = 1;
const ACCEPTED: u8 = 2;

struct Job<'a> {
    work: &'a (dyn Fn(usize, Tasks) + Sync),
    workers: usize,
    is_paused: &'a AtomicBool,
    helper_panicked: AtomicBool,
}

#[derive(Default)]
struct Helper {
    thread: OnceLock<Thread>,
    is_asleep: AtomicBool,
}

struct Pool {
    queues: Box<[Mailbox]>,
    /// By worker. The first stands for a job's owner, and is not used.
    helpers: Box<[Helper]>,
    /// The workers of the latest job that found a helper asleep.
    wanted: AtomicUsize,
    /// How many workers there are. Whoever holds the lock has the pool.
    started: Mutex<usize>,
}

impl Pool {
    fn get() -> &'static Pool {
        loop {
            // SAFETY: pools are never freed.
            if let Some(pool) = unsafe { POOL.load(Acquire).as_ref() } {
                return pool;
            }
            let pool = Box::leak(Box::new(Pool {
                queues: (0..MAX_THREADS).map(|_| Mailbox::default()).collect(),
                helpers: (0..MAX_THREADS).map(|_| Helper::default()).collect(),
                wanted: AtomicUsize::new(0),
                started: Mutex::new(1),
            }));
            _ = POOL.compare_exchange(ptr::null_mut(), pool, AcqRel, Acquire);
        }
    }

    /// Returns the tasks that a pause has left, or `None` if another thread has the pool.
    fn run(
        &'static self,
        workers: usize,
        tasks: Range<usize>,
        is_paused: &AtomicBool,
        work: &(dyn Fn(usize, Tasks) + Sync),
    ) -> Option<Vec<Range<usize>>> {
        let mut started = match self.started.try_lock() {
            Ok(started) => started,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        for worker in *started..workers {
            let builder = thread::Builder::new().name(format!("weir-{worker}"));
            // The others take the share of a thread that the system refuses.
            let Ok(handle) = builder.stack_size(1 << 20).spawn(move || self.help(worker)) else {
                break;
            };
            self.helpers[worker].thread.get_or_init(|| handle.thread().clone());
            *started = worker + 1;
        }
        let job = Job { work, workers, is_paused, helper_panicked: false.into() };
        let queues = &self.queues[..workers];
        // A helper may take from any queue, so all are filled before the first offer.
        for (worker, queue) in queues.iter().enumerate() {
            queue.next.store(tasks.start + tasks.len() * worker / workers, Relaxed);
            queue.end.store(tasks.start + tasks.len() * (worker + 1) / workers, Relaxed);
            queue.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        }
        let open = OpenJob(&queues[1..]);
        open.0.iter().for_each(|queue| queue.state.store(OFFERED, Release));
        fence(SeqCst);
        if self.helpers[1..workers].iter().any(|helper| helper.is_asleep.load(Relaxed)) {
            self.wanted.store(workers, Relaxed);
            self.wake_below(0);
        }
        self.work(0, &job);
        drop(open);
        assert!(!job.helper_panicked.load(Relaxed), "a helper's task panicked");
        Some(unstarted(queues))
    }

    fn work(&self, worker: usize, &Job { work, workers, is_paused, .. }: &Job) {
        let queues = &self.queues[..workers];
        work(worker, Tasks::Shared { queues, current: worker, left: workers, is_paused });
    }

    /// Waking a thread is a slow system call, so the workers form a binary tree, in which each that
    /// is woken wakes the sleepers nearest below it.
    fn wake_below(&self, worker: usize) {
        for child in 2 * worker + 1..self.wanted.load(Relaxed).min(2 * worker + 3) {
            let Helper { thread, is_asleep } = &self.helpers[child];
            match thread.get() {
                Some(thread) if is_asleep.swap(false, SeqCst) => thread.unpark(),
                _ => self.wake_below(child),
            }
        }
    }

    fn help(&self, worker: usize) {
        let (Mailbox { state, job, .. }, helper) = (&self.queues[worker], &self.helpers[worker]);
        let mut idle_since = None;
        loop {
            if spin_until(|| state.load(Relaxed) == OFFERED) {
                if state.compare_exchange(OFFERED, ACCEPTED, Acquire, Relaxed).is_ok() {
                    // SAFETY: the job's owner waits for every helper that has accepted.
                    let job = unsafe { &*job.load(Relaxed) };
                    if catch_unwind(AssertUnwindSafe(|| self.work(worker, job))).is_err() {
                        job.helper_panicked.store(true, Relaxed);
                    }
                    state.store(IDLE, Release);
                }
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
                thread::yield_now();
                continue;
            } else {
                helper.is_asleep.store(true, SeqCst);
                if state.load(SeqCst) != OFFERED {
                    thread::park();
                }
                // If the flag is down, somebody has left the rest of the waking to this helper.
                if !helper.is_asleep.swap(false, SeqCst) {
                    self.wake_below(worker);
                }
            }
            idle_since = None;
        }
    }
}

/// Withdraws the offers and waits for the helpers that accepted, also when the caller unwinds.
struct OpenJob<'a>(&'a [Mailbox]);

impl Drop for OpenJob<'_> {
    fn drop(&mut self) {
        for Mailbox { state, .. } in self.0 {
            let is_over = || match state.load(Acquire) {
                OFFERED => state.compare_exchange(OFFERED, IDLE, Relaxed, Relaxed).is_ok(),
                found => found == IDLE,
            };
            while !spin_until(is_over) {
                thread::yield_now();
            }
        }
    }
}

/// Spins for some microseconds, and tells whether the condition came true.
fn spin_until(condition: impl Fn() -> bool) -> bool {
    (0..512).any(|_| {
        condition() || {
            hint::spin_loop();
            false
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Barrier;

    #[test]
    fn any_workers_panic_reaches_the_owner_and_leaves_the_pool_usable() {
        let run = |panicking: Option<usize>| {
            let (both, never) = (Barrier::new(2), AtomicBool::new(false));
            let work = |worker, _: Tasks| {
                both.wait();
                assert_ne!(Some(worker), panicking, "on purpose");
            };
            catch_unwind(|| Pool::get().run(2, 0..2, &never, &work).is_some()).ok()
        };
        assert_eq!([Some(0), Some(1), None].map(run), [None, None, Some(true)]);
    }
}
