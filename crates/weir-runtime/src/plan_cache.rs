//! Plans by structure, within a bound in bytes.

use crate::bounds::PLAN_CACHE_BYTES;
use crate::profile::{self, Activity, Profiled};
use crate::run::Run;
use crate::structure::Structure;
use crate::{Device, testing};
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use weir_ir::Result;
use weir_ir::backend::{Backend, Program};
use weir_ir::kernel::Kernel;
use weir_plan::{Graph, Plan};

/// How many plans that were used only once are kept. Shapes that never repeat then cost no memory.
const MAX_ON_TRIAL: usize = 8;
const MAX_REMEMBERED: usize = 1 << 14;
const MAX_RANGE_KERNELS: usize = 512;

pub(crate) static HITS: AtomicUsize = AtomicUsize::new(0);
pub(crate) static MISSES: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Planned {
    pub graph: Graph,
    pub plan: Plan,
    /// The bytes that it was planned for.
    pub room: usize,
    /// The kernels in the portions that they are launched in, with the work of each.
    pub ranges: Vec<(Range<usize>, u64)>,
    /// A launch takes this out while it runs.
    pub program: Mutex<Option<Box<dyn Program>>>,
    pub profiled: Mutex<Option<Profiled>>,
}

struct Entry {
    planned: Arc<Planned>,
    structure: Structure,
    device: Device,
    bytes: usize,
    last_use: u64,
    has_repeated: bool,
}

#[derive(Default)]
pub(crate) struct PlanCache {
    entries: HashMap<u64, Entry>,
    on_trial: VecDeque<u64>,
    /// The keys of plans that were dropped from trial.
    remembered: HashSet<u64>,
    bytes: usize,
    uses: u64,
}

impl PlanCache {
    /// The plan for a run that has `room` bytes to work in, and a program that is the caller's alone.
    pub fn get(
        &mut self,
        run: &Run,
        backend: &dyn Backend,
        room: usize,
    ) -> Result<(Arc<Planned>, Box<dyn Program>)> {
        let device = run.device;
        let key = self.entries.hasher().hash_one((&run.structure, device));
        self.uses += 1;
        if let Some(entry) = self.entries.get_mut(&key)
            && entry.device == device
            && entry.structure == run.structure
            && entry.planned.plan.suits(room)
            && let Some(program) = entry.planned.program.lock().take()
        {
            HITS.fetch_add(1, Relaxed);
            (entry.last_use, entry.has_repeated) = (self.uses, true);
            return Ok((entry.planned.clone(), program));
        }
        MISSES.fetch_add(1, Relaxed);
        let site = run.members.last().and_then(|last| last.node.site);
        let _planning = profile::begin(|| Activity::Plan(site));
        let graph = run.graph()?;
        let (kernels, plan) = weir_plan::plan(&graph, room);
        if testing::prints_plans() {
            eprintln!("A plan for {} nodes takes {} bytes:", graph.nodes.len(), plan.bytes());
            kernels.iter().for_each(|kernel| eprintln!("  {kernel}"));
        }
        let ranges = portions(&kernels, work_per_range(device));
        let mut program = backend.prepare(kernels)?;
        program.allow_overlaps(&plan.overlaps);
        if plan.was_searched_for() {
            // Memory is short, and the other candidates took megabytes.
            weir_cpu::trim_heap();
        }
        let (structure, structure_bytes) = run.structure.to_keep();
        let bytes = size_of_val(&graph.nodes[..])
            + structure_bytes
            + plan.footprint()
            + program.footprint();
        let planned = Arc::new(Planned {
            graph,
            plan,
            room,
            ranges,
            program: Mutex::new(None),
            profiled: Mutex::new(None),
        });
        let has_repeated = self.remembered.remove(&key);
        self.insert(
            key,
            Entry {
                planned: planned.clone(),
                structure,
                device,
                bytes,
                last_use: self.uses,
                has_repeated,
            },
        );
        Ok((planned, program))
    }

    fn insert(&mut self, key: u64, entry: Entry) {
        self.remove(key);
        if !entry.has_repeated {
            self.on_trial.push_back(key);
        }
        if self.on_trial.len() > MAX_ON_TRIAL
            && let Some(oldest) = self.on_trial.pop_front()
            && self.entries.get(&oldest).is_some_and(|entry| !entry.has_repeated)
        {
            self.remove(oldest);
            if self.remembered.len() >= MAX_REMEMBERED {
                self.remembered.clear();
            }
            self.remembered.insert(oldest);
        }
        let bound = PLAN_CACHE_BYTES.get();
        if self.bytes + entry.bytes > bound {
            // Make room for many, so that sorting is rare.
            let mut by_age: Vec<_> =
                self.entries.iter().map(|(&key, entry)| (entry.last_use, key)).collect();
            by_age.sort_unstable();
            for (_, key) in by_age {
                if self.bytes + entry.bytes > bound / 4 * 3 {
                    self.remove(key);
                }
            }
        }
        self.bytes += entry.bytes;
        self.entries.insert(key, entry);
    }

    fn remove(&mut self, key: u64) {
        self.bytes -= self.entries.remove(&key).map_or(0, |entry| entry.bytes);
    }
}

/// About ten milliseconds of [`Kernel::work`].
pub(crate) fn work_per_range(device: Device) -> u64 {
    match device {
        Device::Cpu => 200_000_000,
        Device::Gpu => 30_000_000_000,
    }
}

fn portions(kernels: &[Kernel], most_work: u64) -> Vec<(Range<usize>, u64)> {
    let mut ranges: Vec<(Range<usize>, u64)> = Vec::new();
    for (index, kernel) in kernels.iter().enumerate() {
        let work = kernel.work();
        match ranges.last_mut() {
            Some((range, total))
                if range.len() < MAX_RANGE_KERNELS && total.saturating_add(work) <= most_work =>
            {
                range.end += 1;
                *total += work;
            }
            _ => ranges.push((index..index + 1, work)),
        }
    }
    ranges
}
