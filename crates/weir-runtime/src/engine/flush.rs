//! Runs the window without being asked for a value.

use super::evaluate::start_cut;
use super::{ahead, undo};
use crate::device::Device;
use crate::graph::Node;
use crate::memory::pending_bytes;
use crate::window::{self, Mode};
use std::marker::PhantomData;
use std::sync::Weak;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use weir_ir::{Error, Result};

static LAST_FLUSH_WAS_REFUSED: AtomicBool = AtomicBool::new(false);

/// Holds cuts back on this thread until it is dropped.
#[must_use]
pub struct Stretch(Mode, PhantomData<*const ()>);

impl Stretch {
    pub fn of_transform() -> Result<Stretch> {
        Stretch::enter(Mode::Transform)
    }

    /// A trace has a known, finite length, so its replay is never cut.
    pub fn of_replay() -> Result<Stretch> {
        Stretch::enter(Mode::Replay)
    }

    /// For an update of many arrays, where a cut would store the new values beside the old.
    pub fn uncut() -> Result<Stretch> {
        window::note_uncut_stretch();
        if window::is_due() {
            cut(true)?;
            window::note_cut_before_update();
        }
        Ok(Stretch::uncut_from_here())
    }

    /// The same, without even a cut at its start.
    pub fn uncut_from_here() -> Stretch {
        Stretch::hold(Mode::Replay)
    }

    fn enter(mode: Mode) -> Result<Stretch> {
        window::note_step_boundary();
        flush_if_due().map(|()| Stretch::hold(mode))
    }

    fn hold(mode: Mode) -> Stretch {
        let outer = window::mode();
        window::set_mode(mode.max(outer));
        Stretch(outer, PhantomData)
    }
}

impl Drop for Stretch {
    fn drop(&mut self) {
        window::set_mode(self.0);
    }
}

#[inline]
pub(crate) fn flush_if_due() -> Result<()> {
    if window::is_due() { cut(false) } else { Ok(()) }
}

#[inline(never)]
fn cut(is_before_update: bool) -> Result<()> {
    let mut nodes = window::take_all();
    if !is_before_update && ahead::put_off(&mut nodes) {
        window::note_flush();
        return Ok(());
    }
    // Refused work waits for whoever reads it, and need not fail this unrelated op. A second
    // refusal means that the program is building on it, and that the window would grow.
    let may_put_off = is_before_update && !LAST_FLUSH_WAS_REFUSED.load(Relaxed);
    let outcome = match flush(&nodes, may_put_off) {
        Err(Error::OutOfMemory(_)) if !LAST_FLUSH_WAS_REFUSED.swap(true, Relaxed) => return Ok(()),
        Err(refusal @ Error::OutOfMemory(_)) => match undo::run_or_undo(&nodes)? {
            None => Err(refusal),
            Some(verdict) if verdict.is_fine() => flush(&nodes, false),
            // The next read that follows from an undone update raises the error.
            Some(_) => Ok(()),
        },
        outcome => outcome,
    };
    outcome.inspect(|()| LAST_FLUSH_WAS_REFUSED.store(false, Relaxed))
}

/// Starts those of the window's nodes that are pending and can be observed.
fn flush(nodes: &[Weak<Node>], may_put_off: bool) -> Result<()> {
    let outcome = start_cut(nodes, may_put_off);
    window::note_flush();
    outcome
}

/// Evicts what can be computed again, and runs the window if it holds memory and can be run.
pub(crate) fn free_pending_memory() -> Result<()> {
    super::with(|engine| {
        Device::ALL.into_iter().for_each(|device| engine.evictable.evict(device));
        Ok(())
    })?;
    if Device::ALL.into_iter().all(|device| pending_bytes(device) == 0) {
        return Ok(());
    }
    flush(&window::take_all(), false)
        .or_else(|error| if let Error::OutOfMemory(_) = error { Ok(()) } else { Err(error) })
}
