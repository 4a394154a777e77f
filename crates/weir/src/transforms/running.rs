//! The tapes of the transforms that are running, and what they are shown.
//!
//! All threads share the list, since a transformed function may hand work to other threads. A tape
//! ignores ops on arrays that it does not track, so unrelated threads do not disturb it.

use super::checkpoint;
use super::tape::{Op, Purpose, Tape, Use, renamed};
use crate::primitive::{Primitive, TuplePrimitive};
use crate::primitives::elementwise::Convert;
use crate::random::StateAccess;
use crate::{Array, Result};
use parking_lot::Mutex;
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The oldest comes first, so a tape follows those of the transforms that enclose it.
static TAPES: Mutex<Vec<Tape>> = Mutex::new(Vec::new());
static HAS_TAPES: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_UNSEEN: Cell<bool> = const { Cell::new(false) };
    static OWN_TAPES: Cell<usize> = const { Cell::new(0) };
    static SHAPE_READS: Cell<u64> = const { Cell::new(0) };
}

/// Whether this thread's ops must be shown to tapes, its own or another thread's.
pub(crate) fn is_recording() -> bool {
    HAS_TAPES.load(Relaxed) && !IS_UNSEEN.get()
}

/// Whether this thread is inside a transform that it started.
pub fn is_active() -> bool {
    OWN_TAPES.get() > 0 && !IS_UNSEEN.get()
}

/// Whether the array depends on the arguments of a running transform.
pub fn is_tracked(array: &Array) -> bool {
    HAS_TAPES.load(Relaxed) && TAPES.lock().iter().any(|tape| tape.slot(array).is_some())
}

/// Whether this thread is inside `compile`, `vmap` or a loop, which will replay what it records.
pub(crate) fn is_tracing() -> bool {
    OWN_TAPES.get() > 0 && innermost_trace(&TAPES.lock()).is_some()
}

fn innermost_trace(tapes: &[Tape]) -> Option<usize> {
    tapes.iter().rposition(|tape| tape.purpose.is_replayed() && tape.is_own())
}

pub(crate) fn note_shape_read() {
    SHAPE_READS.set(SHAPE_READS.get() + 1);
}

pub(super) fn shape_reads() -> u64 {
    SHAPE_READS.get()
}

/// Says that the program is about to look at an array's elements, which no tape can follow.
pub(crate) fn note_read(array: &Array) {
    if HAS_TAPES.load(Relaxed) {
        for tape in TAPES.lock().iter_mut() {
            tape.was_read |= tape.slot(array).is_some();
            tape.note_workers_array(array);
        }
    }
}

/// Says that this thread used its random state, which gave `result`.
pub(crate) fn note_random(access: StateAccess, result: Option<&Array>) {
    let draws_again = |tape: &&mut Tape| {
        matches!(tape.purpose, Purpose::Compile | Purpose::Loop) && tape.is_own()
    };
    if OWN_TAPES.get() > 0
        && let Some(tape) = TAPES.lock().iter_mut().rfind(draws_again)
    {
        let slot = result.map(|array| tape.track(array));
        tape.random.push((access, slot));
    }
}

/// Looks at the running tapes. `look` must record no op.
pub(super) fn with_tapes<T>(look: impl FnOnce(&mut [Tape]) -> T) -> T {
    look(&mut TAPES.lock())
}

struct Visibility(bool);

impl Drop for Visibility {
    fn drop(&mut self) {
        IS_UNSEEN.set(self.0);
    }
}

/// Runs `work` out of every tape's sight.
pub(crate) fn unseen<T>(work: impl FnOnce() -> T) -> T {
    let _restore = Visibility(IS_UNSEEN.replace(true));
    work()
}

/// Takes a tape off the list, also when its function fails or panics.
struct Running(u64);

impl Running {
    fn stop(&self) -> Option<Tape> {
        let mut tapes = TAPES.lock();
        let position = tapes.iter().rposition(|tape| tape.id == self.0)?;
        let tape = tapes.remove(position);
        HAS_TAPES.store(!tapes.is_empty(), Relaxed);
        OWN_TAPES.set(OWN_TAPES.get() - 1);
        Some(tape)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Calls `function`, while `tape` notes all that is made from the arrays that it tracks.
pub(super) fn run<T, E>(
    tape: Tape,
    function: impl FnOnce() -> Result<T, E>,
) -> Result<(Tape, T), E> {
    let running = Running(tape.id);
    {
        let mut tapes = TAPES.lock();
        tapes.push(tape);
        HAS_TAPES.store(true, Relaxed);
    }
    OWN_TAPES.set(OWN_TAPES.get() + 1);
    let _restore = Visibility(IS_UNSEEN.replace(false));
    let result = function()?;
    Ok((running.stop().expect("only its own guard removes a tape"), result))
}

/// Shows a primitive's use to the tapes, and returns its result.
pub(crate) fn record(
    primitive: &Arc<dyn Primitive>,
    inputs: &[&Array],
    output: Array,
) -> Result<Array> {
    if !is_recording() {
        return Ok(output);
    }
    let output =
        if inputs.iter().any(|input| input.is_same(&output)) { renamed(&output)? } else { output };
    show(&Op::Primitive(primitive.clone()), inputs, std::slice::from_ref(&output))?;
    Ok(output)
}

pub(crate) fn record_tuple(
    primitive: &Arc<dyn TuplePrimitive>,
    inputs: &[&Array],
    outputs: &[Array],
) -> Result<()> {
    if is_recording() { show(&Op::Tuple(primitive.clone()), inputs, outputs) } else { Ok(()) }
}

/// Shows an op to the tapes. A derivative reads its inputs later, so it gets a copy of one that another
/// library can write to meanwhile.
pub(super) fn show(op: &Op, inputs: &[&Array], outputs: &[Array]) -> Result<()> {
    let may_change = |input: &Array| input.0.is_exported() && !is_tracked(input);
    if inputs.iter().any(|input| may_change(input))
        && !is_tracing()
        && (checkpoint::is_open() || inputs.iter().any(|input| is_tracked(input)))
    {
        let fixed =
            |&input: &&Array| if may_change(input) { renamed(input) } else { Ok(input.clone()) };
        let inputs = inputs.iter().map(fixed).collect::<Result<Vec<_>>>()?;
        note(op, &inputs.iter().collect::<Vec<_>>(), outputs);
    } else {
        note(op, inputs, outputs);
    }
    Ok(())
}

/// What a trace's function does to placeholders reaches outer tapes too. No result of theirs
/// depends on it: they follow the trace's replay.
fn note(op: &Op, inputs: &[&Array], outputs: &[Array]) {
    checkpoint::note(op, inputs, outputs);
    let mut tapes = TAPES.lock();
    // An effect takes place once, when the innermost trace is replayed.
    let trace_of_effect = op.has_effect().then(|| innermost_trace(&tapes)).flatten();
    // A custom function stays in a loop's body whole. A part that ran before the loop would be
    // differentiated beside the rule that stands for it.
    let is_custom_argument = || matches!(op.downcast(), Some(Convert::CustomArgument));
    let mut outer_tape_follows = false;
    for (position, tape) in tapes.iter_mut().enumerate().skip(trace_of_effect.unwrap_or(0)) {
        // A compiled function repeats ops on what an enclosing transform tracks. They then come in
        // the plain program's order, and so do the terms of their gradient.
        let is_forced = trace_of_effect == Some(position)
            || outer_tape_follows && tape.purpose == Purpose::Compile
            || tape.purpose == Purpose::Loop && is_custom_argument() && tape.is_own();
        outer_tape_follows |= tape.note(&Use { op, inputs, outputs }, is_forced);
    }
}
