//! A record of where memory and time go. Its size is bounded however long it runs.

mod holders;
mod kernels;
mod memory;
pub mod sites;

pub(crate) use holders::grouped;
pub use holders::{Hold, Holder};
pub use kernels::KernelTime;
pub(crate) use kernels::{Origins, Profiled, Timer};
pub(crate) use memory::Census;
pub use memory::{Sample, Series};

use crate::device::Device;
use foldhash::HashMap;
use parking_lot::Mutex;
use sites::Site;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;
use weir_ir::{Result, invalid};

/// The spans that are kept. Totals go on counting after them.
const MAX_SPANS: usize = 100_000;

/// Times are seconds since the start. Memory is that of all devices together.
#[derive(Default)]
pub struct Profile {
    pub seconds: f64,
    pub samples: Vec<Sample>,
    /// The lines, or shapes, that held the most.
    pub series: Vec<Series>,
    pub peak: Sample,
    pub at_peak: Vec<Holder>,
    pub kernels: Vec<KernelTime>,
    pub plan_hits: usize,
    pub plan_misses: usize,
    /// By the line that recorded each graph's last node.
    pub plans: HashMap<Option<Site>, Tally>,
    pub reads: HashMap<Option<Site>, Tally>,
    pub spans: Vec<Span>,
    pub dropped_spans: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub count: usize,
    pub seconds: f64,
    pub longest: f64,
}

#[derive(Clone, Copy)]
pub struct Span {
    pub activity: Activity,
    pub start: f64,
    pub seconds: f64,
}

#[derive(Clone, Copy)]
pub enum Activity {
    /// An index into [`Profile::kernels`].
    Kernel(usize),
    /// Planning a graph that the cache lacked, and compiling its kernels.
    Plan(Option<Site>),
    /// Waiting for a value.
    Read(Option<Site>),
}

pub(crate) struct Recorder {
    start: Instant,
    profile: Profile,
    memory: memory::History,
    kernels: kernels::Times,
    /// The plan cache's hits and misses at the start.
    plans_before: [usize; 2],
}

static IS_ON: AtomicBool = AtomicBool::new(false);
/// Taken after the engine's lock, and before any other.
static RECORDER: Mutex<Option<Recorder>> = Mutex::new(None);

pub(crate) fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

#[inline]
fn with<T>(action: impl FnOnce(&mut Recorder) -> T) -> Option<T> {
    IS_ON.load(Relaxed).then(|| RECORDER.lock().as_mut().map(action)).flatten()
}

/// `plans_before` are the plan cache's hits and misses.
pub(crate) fn start(census: fn() -> Census, plans_before: [usize; 2]) -> Result<()> {
    let recorder = &mut *RECORDER.lock();
    if recorder.is_some() {
        return Err(invalid!("[profile] A profile is being recorded already."));
    }
    let recorder = recorder.insert(Recorder {
        start: Instant::now(),
        profile: Profile::default(),
        memory: memory::History::default(),
        kernels: kernels::Times::default(),
        plans_before,
    });
    recorder.look_at_memory(true, census, &Vec::new);
    IS_ON.store(true, Relaxed);
    Ok(())
}

/// Stops recording. The times of queued kernels can still be read into the result.
pub(crate) fn stop() -> Result<Recorder> {
    IS_ON.store(false, Relaxed);
    RECORDER.lock().take().ok_or_else(|| invalid!("[profile] No profile was started."))
}

impl Recorder {
    pub fn read_all_times(&mut self) -> Result<()> {
        Device::ALL.into_iter().try_for_each(|device| self.read_times(device))
    }

    pub fn finish(mut self, census: fn() -> Census, [hits, misses]: [usize; 2]) -> Profile {
        self.look_at_memory(true, census, &Vec::new);
        let Recorder { start, mut profile, memory, kernels, plans_before } = self;
        (profile.plan_hits, profile.plan_misses) =
            (hits - plans_before[0], misses - plans_before[1]);
        (profile.samples, profile.series) = memory.finish();
        profile.kernels = kernels.finish();
        profile.seconds = start.elapsed().as_secs_f64();
        profile
    }
}

/// Notes the state of memory, if that is due. `temporaries` are those of a launch that starts.
#[inline]
pub(crate) fn sample_memory(census: fn() -> Census, temporaries: &dyn Fn() -> Vec<Holder>) {
    with(|recorder| recorder.look_at_memory(false, census, temporaries));
}

/// Notes the time from now until the result is dropped.
#[inline]
pub(crate) fn begin(activity: impl FnOnce() -> Activity) -> Option<Begun> {
    IS_ON.load(Relaxed).then(|| Begun(activity(), Instant::now()))
}

pub(crate) struct Begun(Activity, Instant);

impl Drop for Begun {
    fn drop(&mut self) {
        let Begun(activity, began) = *self;
        with(|recorder| {
            let start = began.saturating_duration_since(recorder.start).as_secs_f64();
            recorder.profile.add(Span { activity, start, seconds: began.elapsed().as_secs_f64() });
        });
    }
}

impl Profile {
    fn add(&mut self, span: Span) {
        let tally = match span.activity {
            Activity::Kernel(_) => None,
            Activity::Plan(site) => Some(self.plans.entry(site).or_default()),
            Activity::Read(site) => Some(self.reads.entry(site).or_default()),
        };
        if let Some(tally) = tally {
            tally.count += 1;
            tally.seconds += span.seconds;
            tally.longest = tally.longest.max(span.seconds);
        }
        match self.spans.len() < MAX_SPANS {
            true => self.spans.push(span),
            false => self.dropped_spans += 1,
        }
    }
}
