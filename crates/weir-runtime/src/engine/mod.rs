//! Takes pending nodes through the stages: [`evaluate`] finds those that a read or a [`flush`] needs,
//! [`partition`] splits them into launches, [`liveness`] finds what each must store and may
//! overwrite, and [`dispatch`] plans, allocates and binds it. [`ahead`] plans on another thread.
//!
//! This file has the one lock under which that happens, and the loop that waits without holding it.

mod ahead;
mod dispatch;
mod evaluate;
mod evict;
mod flush;
mod inline;
mod janitor;
mod limits;
mod liveness;
mod load;
mod loans;
mod partition;
mod profiling;
mod residency;
mod undo;

pub use evaluate::{async_eval, eval, synchronize};
pub(crate) use evaluate::{finish_quietly, start_alone, start_unasked};
pub use flush::Stretch;
pub(crate) use flush::{flush_if_due, free_pending_memory};
pub use janitor::shut_down;
pub use limits::{
    clear_cache, memory_stats, reset_peak_memory, set_cache_limit, set_memory_cap, set_memory_limit,
};
pub(crate) use loans::{Loan, wait_for_borrowers};
pub(crate) use partition::{MAX_FAULT_SLOTS, MAX_NODES};
pub use profiling::{start_profile, stop_profile};
pub(crate) use residency::allocate;

use crate::launch::{Progress, Queues, bug};
use crate::plan_cache::PlanCache;
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use weir_ir::{Error, Result};

/// How long work goes on between looks at signals. Other threads get their turn as often.
const SLICE: Duration = Duration::from_millis(40);

/// Its holder alone changes a node's state, queues commands, or unmaps a GPU's pages.
#[derive(Default)]
pub(crate) struct Engine {
    pub queues: Queues,
    pub plans: PlanCache,
    evictable: evict::Evictable,
    ahead: Option<ahead::Ahead>,
    /// Tells this walk's marks on nodes from those of earlier ones.
    epoch: u64,
    is_shut_down: bool,
}

/// How a language's runtime is told that weir is about to wait.
pub struct HostHooks {
    /// Runs the closure, and lets the language's other threads go on meanwhile.
    pub blocking: fn(&mut (dyn FnMut() + Send)),
    /// Whether a signal should end the wait. It is called with none of weir's locks held.
    pub interrupted: fn() -> bool,
}

// The standard library's lock, unlike parking_lot's, can be released in a forked child.
static ENGINE: LazyLock<Mutex<Engine>> = LazyLock::new(|| {
    watch_for_forks();
    Mutex::default()
});
static WAITERS: AtomicUsize = AtomicUsize::new(0);
static HOOKS: OnceLock<HostHooks> = OnceLock::new();

pub fn set_host_hooks(hooks: HostHooks) {
    HOOKS.get_or_init(|| hooks);
}

fn lock() -> MutexGuard<'static, Engine> {
    // The error for a poisoned lock holds that lock, so `ok` must drop it before the wait.
    ENGINE.try_lock().ok().unwrap_or_else(|| {
        WAITERS.fetch_add(1, Relaxed);
        let engine = ENGINE.lock().unwrap_or_else(PoisonError::into_inner);
        WAITERS.fetch_sub(1, Relaxed);
        engine
    })
}

impl Engine {
    pub fn next_epoch(&mut self) -> u64 {
        self.epoch += 1;
        self.epoch
    }
}

/// Calls `step`, with the end of its time slice, until it is done.
pub(crate) fn drive(
    mut step: impl FnMut(&mut Engine, Instant) -> Result<Progress> + Send,
) -> Result<()> {
    // It outlives the slices, so a long kernel stops only when this returns.
    let mut attendance = None;
    let mut arrears = ahead::Arrears::default();
    let mut run_slice = || {
        let deadline = Instant::now() + SLICE;
        loop {
            let progress = {
                let engine = &mut *lock();
                engine.end_loans()?;
                match engine.catch_up(&mut arrears, deadline) {
                    Progress::Done => step(engine, deadline)?,
                    progress => progress,
                }
            };
            let timeout = || deadline.saturating_duration_since(Instant::now());
            let has_ended = match progress {
                Progress::Blocked(device, fence) => {
                    device.backend()?.wait(fence, timeout())? >= fence
                }
                Progress::Attending(kernel) => attendance.insert(kernel).wait(timeout()),
                // The lock is not fair, and this thread would have it again before a waiter woke.
                Progress::Paused if WAITERS.load(Relaxed) > 0 => {
                    std::thread::sleep(SLICE / 100);
                    false
                }
                progress => return Ok(progress),
            };
            if !has_ended {
                return Ok(Progress::Paused);
            }
        }
    };
    loop {
        let mut progress = Ok(Progress::Paused);
        let mut guarded = || {
            progress = catch_unwind(AssertUnwindSafe(&mut run_slice)).unwrap_or_else(|_| Err(bug()))
        };
        match HOOKS.get() {
            Some(hooks) => (hooks.blocking)(&mut guarded),
            None => guarded(),
        }
        if let Progress::Done = progress? {
            return Ok(());
        }
        check_signals()?;
    }
}

/// Fails if a signal should end the work. A loop of short launches must ask for itself.
pub fn check_signals() -> Result<()> {
    match HOOKS.get().is_some_and(|hooks| (hooks.interrupted)()) {
        true => Err(Error::Interrupted),
        false => Ok(()),
    }
}

/// Does one short thing under the lock.
pub(crate) fn with(mut action: impl FnMut(&mut Engine) -> Result<()> + Send) -> Result<()> {
    drive(|engine, _| action(engine).map(|()| Progress::Done))
}

/// Holds the lock across each fork, so that the child finds no work half done.
fn watch_for_forks() {
    thread_local! {
        static HELD: RefCell<Option<MutexGuard<'static, Engine>>> = const { RefCell::new(None) };
    }
    extern "C" fn before() {
        let mut engine = lock();
        engine.ahead.iter_mut().for_each(ahead::Ahead::wait);
        HELD.set(Some(engine));
    }
    extern "C" fn in_parent() {
        HELD.take();
    }
    extern "C" fn in_child() {
        janitor::after_fork();
        HELD.take();
    }
    // SAFETY: the handlers take no arguments, and live as long as the process.
    _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_an_error_and_leaves_the_engine_usable() {
        assert_eq!(with(|_| panic!("on purpose")), Err(bug()));
        assert_eq!(with(|_| Ok(())), Ok(()));
    }
}
