//! Runs a function once, and from then on records its primitives without it.
//!
//! A replay records what the function would have, so the two give the same plans and the same bits.

use super::running::{self, is_tracked};
use super::tape::{Op, Purpose, Tape, placeholder_like};
use super::trace::Trace;
use super::trace_cache::{Key, Traces};
use crate::random::Snapshot;
use crate::{Array, Error, Result, device, ops};
use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// What a caller keeps with a trace.
#[doc(hidden)]
pub type Attachment = Box<dyn Any + Send + Sync>;

static IS_ENABLED: AtomicBool = AtomicBool::new(true);

/// While this is off, compiled functions run as they are written.
pub fn set_compile_enabled(enabled: bool) {
    IS_ENABLED.store(enabled, Relaxed);
}

pub fn is_compile_enabled() -> bool {
    IS_ENABLED.load(Relaxed)
}

/// The traces of one function. Pass the same function to every call.
pub struct Compiled {
    traces: Traces,
    shapeless: bool,
}

/// All that decides which trace serves a call.
#[doc(hidden)]
pub struct Signature<'a> {
    pub constants: &'a [u8],
    pub arguments: &'a [Array],
    /// The arrays that the function follows; see [`Tracer::follow`].
    pub state: &'a [Array],
}

impl Compiled {
    /// With `shapeless`, a trace that never looked at a shape serves inputs of any lengths.
    pub fn new(shapeless: bool) -> Compiled {
        Compiled { traces: Traces::new(), shapeless }
    }

    /// The function's outputs. It runs only for shapes and dtypes that have no trace.
    ///
    /// Every call draws new random numbers. Arrays that the function captures are constants,
    /// unless an enclosing transform tracks them.
    pub fn call<E: From<Error>>(
        &self,
        inputs: &[Array],
        function: impl FnOnce(&[Array]) -> Result<Vec<Array>, E>,
    ) -> Result<Vec<Array>, E> {
        if !is_compile_enabled() {
            return function(inputs);
        }
        let signature = Signature { constants: &[], arguments: inputs, state: &[] };
        let traced = match self.find(&signature).filter(|traced| !traced.may_miss_tracers()) {
            Some(traced) => traced,
            None => {
                let run = |_, inputs: &[Array]| Ok::<_, E>((function(inputs)?, Box::new(()) as _));
                self.remember(&signature, Traced::of(inputs, run)?)
            }
        };
        Ok(traced.replay(inputs, &[])?)
    }

    #[doc(hidden)]
    pub fn find(&self, signature: &Signature) -> Option<Arc<Traced>> {
        let find = |with_lengths| self.traces.find(&signature.key(with_lengths));
        self.shapeless.then(|| find(false)).flatten().or_else(|| find(true))
    }

    /// Keeps a trace that can serve again, and gives the one to replay. An earlier trace of the
    /// signature stays, and so do its constants.
    #[doc(hidden)]
    pub fn remember(&self, signature: &Signature, traced: Traced) -> Arc<Traced> {
        if !traced.is_reusable {
            return Arc::new(traced);
        }
        self.traces.insert(signature.key(!self.shapeless || traced.has_read_shapes), traced.into())
    }

    /// Visits the attachments and custom rules that only its traces hold, for a cycle collector.
    #[doc(hidden)]
    pub fn try_for_each_held<E>(
        &self,
        mut visit: impl FnMut(&dyn Any) -> Result<(), E>,
    ) -> Result<(), E> {
        self.traces.try_for_each(|traced| {
            visit(&*traced.attachment)?;
            traced.trace.entries.iter().try_for_each(|entry| match &entry.op {
                Op::Custom(custom) => custom.sole_rules().map_or(Ok(()), &mut visit),
                Op::Primitive(_) | Op::Tuple(_) => Ok(()),
            })
        })
    }
}

impl Signature<'_> {
    fn key(&self, with_lengths: bool) -> Key {
        let Signature { constants, arguments, state } = *self;
        let mut key =
            Vec::with_capacity(24 * (1 + arguments.len() + state.len()) + constants.len());
        key.extend([u8::from(with_lengths), device::current() as u8]);
        for (arrays, with_lengths) in [(arguments, with_lengths), (state, true)] {
            key.extend(arrays.len().to_ne_bytes());
            for array in arrays {
                key.extend([array.dtype() as u8, array.ndim() as u8]);
                if with_lengths {
                    key.extend_from_slice(bytemuck::cast_slice(array.shape()));
                }
            }
        }
        key.extend_from_slice(constants);
        key
    }
}

/// One run of a function, to be replayed.
#[doc(hidden)]
pub struct Traced {
    pub(super) trace: Trace,
    pub attachment: Attachment,
    /// If not, it is right only for the call that made it.
    pub is_reusable: bool,
    has_read_shapes: bool,
    has_captures: bool,
}

impl Traced {
    /// Runs the function on placeholders for `arguments`.
    pub fn of<E>(
        arguments: &[Array],
        function: impl FnOnce(Tracer, &[Array]) -> Result<(Vec<Array>, Attachment), E>,
    ) -> Result<Traced, E> {
        let placeholders: Vec<Array> = arguments.iter().map(placeholder_like).collect();
        let tape = Tape::new(Purpose::Compile, &placeholders);
        let (tracer, shape_reads) = (Tracer(tape.id), running::shape_reads());
        // The replay makes the function's draws again.
        let random_state = Snapshot::take();
        let outcome = running::run(tape, || function(tracer, &placeholders));
        random_state.restore();
        let (mut tape, (outputs, attachment)) = outcome?;
        outputs.iter().for_each(|output| tape.note_capture(output));
        let (has_captures, was_read) = (!tape.captures.is_empty(), tape.was_read);
        let takes_from_workers = tape.takes_from_workers;
        let trace = Trace::new(tape, &outputs);
        // A value that was read is in the trace as a number. Workers' modules and random states are
        // not followed. And an enclosing transform's arrays mean nothing on a later call.
        let is_reusable = !was_read
            && !takes_from_workers
            && !trace.entries.iter().any(|entry| entry.worker.is_some())
            && !trace.constants().any(|array| array.is_abstract() || is_tracked(array));
        let has_read_shapes = running::shape_reads() != shape_reads;
        Ok(Traced { trace, attachment, is_reusable, has_read_shapes, has_captures })
    }

    /// Whether a running transform may have put its own arrays where the function captured
    /// constants. Only running the function can tell.
    pub fn may_miss_tracers(&self) -> bool {
        self.has_captures && running::is_recording()
    }

    pub fn replay(&self, arguments: &[Array], state: &[Array]) -> Result<Vec<Array>> {
        self.trace.replay(arguments.iter().chain(state))
    }
}

/// A trace that is being made.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Tracer(u64);

impl Tracer {
    fn with_tape<T>(self, look: impl FnOnce(&mut Tape) -> T) -> Option<T> {
        running::with_tapes(|tapes| tapes.iter_mut().rfind(|tape| tape.id == self.0).map(look))
    }

    /// The same values under a new id, for [`Tracer::follow`].
    pub fn stand_in(self, array: &Array) -> Result<Array> {
        let before = self.with_tape(|tape| tape.takes_from_workers);
        let (was_captured, stand_in) = (self.has_captured(array), ops::alias(array));
        self.with_tape(|tape| {
            tape.takes_from_workers = before == Some(true);
            was_captured || tape.captures.remove(&array.id())
        });
        stand_in
    }

    /// Says that another thread can hand these arrays to the function. If that takes one as a
    /// constant, the trace serves only this call.
    pub fn note_workers_arrays(self, arrays: &[Array]) {
        self.with_tape(|tape| tape.of_workers.extend(arrays.iter().map(Array::id)));
    }

    /// Whether an op has taken the array as a constant.
    pub fn has_captured(self, array: &Array) -> bool {
        self.with_tape(|tape| tape.captures.contains(&array.id())) == Some(true)
    }

    /// Makes the array the next of [`Signature::state`]: replays get what then stands in its place.
    /// It keeps its value meanwhile, so other threads can go on using it.
    pub fn follow(self, array: &Array) {
        self.with_tape(|tape| {
            // What the function has made from placeholders stays what it is.
            let is_new = !array.is_abstract() || tape.slot(array).is_none();
            let slot = tape.track(&if is_new { array.clone() } else { placeholder_like(array) });
            tape.parameters.push(slot);
        });
    }

    /// Whether a replay can compute the array.
    pub fn has_seen(self, array: &Array) -> bool {
        self.with_tape(|tape| tape.slot(array).is_some()) == Some(true)
    }
}
