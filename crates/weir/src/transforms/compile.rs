//! Runs a function once, and from then on records its primitives without it.
//!
//! A replay records what the function would have, so the two give the same plans and the same bits.

use super::tape::{self, Purpose, Tape};
use super::trace::Trace;
use crate::device;
use crate::{Array, Error, Result};
use foldhash::HashMap;
use parking_lot::Mutex;
use std::any::Any;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use weir_runtime::Value;
use weir_runtime::bounds::TRACE_CACHE_BYTES;

const MAX_TRACES: usize = 2048;
/// An entry, its primitive and its placeholder, about.
const ENTRY_BYTES: usize = 512;

/// What a caller keeps with a trace.
#[doc(hidden)]
pub type Attachment = Arc<dyn Any + Send + Sync>;

static IS_ENABLED: AtomicBool = AtomicBool::new(true);
static CLOCK: AtomicU64 = AtomicU64::new(0);
/// The traces of all compiled functions, which share one bound.
static TRACES: LazyLock<Mutex<HashMap<u64, Traces>>> = LazyLock::new(Mutex::default);

type Key = Vec<u8>;
type Traces = HashMap<Key, Arc<Traced>>;

/// While this is off, compiled functions run as they are written.
pub fn set_compile_enabled(enabled: bool) {
    IS_ENABLED.store(enabled, Relaxed);
}

pub fn is_compile_enabled() -> bool {
    IS_ENABLED.load(Relaxed)
}

struct Traced {
    trace: Trace,
    attachment: Attachment,
    last_use: AtomicU64,
}

/// The traces of one function. Pass the same function to every call.
pub struct Compiled {
    id: u64,
    shapeless: bool,
}

impl Compiled {
    /// With `shapeless`, a trace that never looked at a shape serves inputs of any lengths.
    pub fn new(shapeless: bool) -> Compiled {
        Compiled { id: CLOCK.fetch_add(1, Relaxed), shapeless }
    }

    /// The function's outputs. It runs only for shapes and dtypes that have no trace.
    pub fn call<E: From<Error>>(
        &self,
        inputs: &[Array],
        function: impl FnOnce(&[Array]) -> Result<Vec<Array>, E>,
    ) -> Result<Vec<Array>, E> {
        Ok(self
            .call_with(&[], inputs, |inputs| Ok::<_, E>((function(inputs)?, Arc::new(()) as _)))?
            .0)
    }

    /// Like [`Compiled::call`]. Other `constants` get another trace.
    #[doc(hidden)]
    pub fn call_with<E: From<Error>>(
        &self,
        constants: &[u8],
        inputs: &[Array],
        function: impl FnOnce(&[Array]) -> Result<(Vec<Array>, Attachment), E>,
    ) -> Result<(Vec<Array>, Attachment), E> {
        if !is_compile_enabled() {
            return function(inputs);
        }
        let find = |with_lengths| self.find(&key(constants, inputs, with_lengths));
        let traced = match self.shapeless.then(|| find(false)).flatten().or_else(|| find(true)) {
            Some(traced) => traced,
            None => {
                let reads_before = tape::shape_reads();
                let traced = Arc::new(Traced::of(inputs, function)?);
                let with_lengths = !self.shapeless || tape::shape_reads() != reads_before;
                // An outer transform's placeholder means nothing on a later call.
                if !traced.trace.captured().any(Array::is_abstract) {
                    self.remember(key(constants, inputs, with_lengths), traced.clone());
                }
                traced
            }
        };
        Ok((traced.trace.replay(inputs)?, traced.attachment.clone()))
    }

    fn find(&self, key: &Key) -> Option<Arc<Traced>> {
        let traced = TRACES.lock().get(&self.id)?.get(key)?.clone();
        traced.last_use.store(CLOCK.fetch_add(1, Relaxed), Relaxed);
        Some(traced)
    }

    fn remember(&self, key: Key, traced: Arc<Traced>) {
        // Dropping a trace may drop another compiled function, so that waits until the lock is free.
        let mut dropped = Vec::new();
        let mut all = TRACES.lock();
        loop {
            let traces = || all.values().flat_map(HashMap::values);
            let captured =
                traces().flat_map(|traced| traced.trace.captured()).map(|array| &array.0);
            let entries: usize = traces().map(|traced| traced.trace.entries.len()).sum();
            let bytes = entries * ENTRY_BYTES + Value::bytes_held_only_by(captured);
            let mut uses: Vec<u64> = traces().map(|traced| traced.last_use.load(Relaxed)).collect();
            if uses.is_empty() || uses.len() < MAX_TRACES && bytes <= TRACE_CACHE_BYTES.get() {
                break;
            }
            let quarter = uses.len() / 4;
            let newest_to_go = *uses.select_nth_unstable(quarter).1;
            for traces in all.values_mut() {
                dropped.extend(
                    traces
                        .extract_if(|_, traced| traced.last_use.load(Relaxed) <= newest_to_go)
                        .map(|(_, traced)| traced),
                );
            }
        }
        dropped.extend(all.entry(self.id).or_default().insert(key, traced));
        drop(all);
    }
}

impl Drop for Compiled {
    fn drop(&mut self) {
        let traces = TRACES.lock().remove(&self.id);
        drop(traces);
    }
}

fn key(constants: &[u8], inputs: &[Array], with_lengths: bool) -> Key {
    let mut key = Vec::with_capacity(16 + 24 * inputs.len() + constants.len());
    key.extend([u8::from(with_lengths), device::current() as u8]);
    key.extend(inputs.len().to_ne_bytes());
    for input in inputs {
        key.extend([input.dtype() as u8, input.ndim() as u8]);
        if with_lengths {
            key.extend_from_slice(bytemuck::cast_slice(input.shape()));
        }
    }
    key.extend_from_slice(constants);
    key
}

impl Traced {
    fn of<E>(
        inputs: &[Array],
        function: impl FnOnce(&[Array]) -> Result<(Vec<Array>, Attachment), E>,
    ) -> Result<Traced, E> {
        let arguments: Vec<Array> = inputs.iter().map(tape::placeholder_like).collect();
        let (tape, (outputs, attachment)) =
            Tape::of(Purpose::Replay, &arguments, || function(&arguments))?;
        let last_use = AtomicU64::new(CLOCK.fetch_add(1, Relaxed));
        Ok(Traced { trace: Trace::new(tape, &outputs), attachment, last_use })
    }
}
