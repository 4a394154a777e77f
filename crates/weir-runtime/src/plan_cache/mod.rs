//! Plans by structure, within a bound in bytes.

mod drift;
mod key;
mod ranges;

pub(crate) use drift::shapes_drift;
pub(crate) use key::{BodyKey, PlanKey};
pub(crate) use ranges::{Ranges, Splitter};

use crate::config::bounds::{DEBUG, PLAN_CACHE_BYTES};
use crate::device::Device;
use crate::profile::sites::Site;
use crate::profile::{self, Activity, Profiled};
use drift::Drift;
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::io::{Write, stderr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use weir_ir::backend::Program;
use weir_ir::kernel::Kernel;
use weir_ir::{Result, Target};
use weir_plan::{Graph, Plan};

/// How many plans that were used only once are kept. Shapes that never repeat then cost no memory.
const MAX_ON_TRIAL: usize = 8;
const MAX_REMEMBERED: usize = 1 << 14;
/// After this long, the few milliseconds that it takes to trim the heap hardly count.
const LONG_PLANNING: Duration = Duration::from_millis(50);
/// A plan with more nodes than this is part of one long step, as a loop inside `grad` makes. If the
/// plans of such a step did not all fit, each would be evicted just before its next use. So they are
/// charged a fraction of their bytes: the bound then holds a step of about 700,000 nodes.
const LONG_PLAN_NODES: usize = 8192;
const LONG_PLAN_DISCOUNT: usize = 8;

pub(crate) static HITS: AtomicUsize = AtomicUsize::new(0);
pub(crate) static MISSES: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct CachedPlan {
    pub graph: Graph,
    /// For each node of the graph, the member of the partition that it comes from.
    pub origins: Vec<u32>,
    pub plan: Plan,
    /// The memory budget that it was planned for.
    budget: usize,
    /// What a budget must leave over for the program's workspace.
    reserve: usize,
    pub splitter: Mutex<Splitter>,
    target: &'static Target,
    /// A launch takes this out while it runs.
    pub program: Mutex<Option<Box<dyn Program>>>,
    pub profiled: Mutex<Option<Profiled>>,
}

/// A new plan, and its program.
pub(crate) type Planned = (CachedPlan, Box<dyn Program>);

impl CachedPlan {
    /// Plans a graph and prepares its kernels. This needs no lock of the engine's.
    pub fn new(
        (graph, origins): (Graph, Vec<u32>),
        device: Device,
        budget: usize,
    ) -> Result<Planned> {
        let backend = device.backend()?;
        let target = &backend.info().target;
        // Only prepared kernels know their workspace. A plan that leaves no room for it is made again.
        let mut reserve = 0;
        let started = Instant::now();
        let (plan, planned_budget, splitter, program) = loop {
            let planned_budget = budget.saturating_sub(reserve);
            let (kernels, plan) = weir_plan::plan(&graph, target, planned_budget);
            print_if_asked(&graph, device, (target, planned_budget), (&kernels, &plan));
            let splitter = Mutex::new(Splitter::new(&kernels, backend));
            let program = backend.prepare_concurrent(kernels, &plan.overlaps)?;
            let had_room = program.workspace_bytes() <= reserve;
            reserve = reserve.max(program.workspace_bytes());
            if had_room || plan.suits(budget.saturating_sub(reserve)) {
                break (plan, planned_budget, splitter, program);
            }
        };
        // Other candidates for the plan, and each thread of a compiler, leave megabytes free.
        if plan.was_searched_for() || started.elapsed() > LONG_PLANNING {
            weir_cpu::trim_heap();
        }
        let (in_cache, profiled) = (Mutex::new(None), Mutex::new(None));
        let cached = CachedPlan {
            target,
            graph,
            origins,
            plan,
            budget: planned_budget,
            reserve,
            splitter,
            program: in_cache,
            profiled,
        };
        Ok((cached, program))
    }

    /// Whether planning again for `budget` would gain little.
    pub fn suits(&self, budget: usize) -> bool {
        self.plan.suits(budget.saturating_sub(self.reserve))
    }

    fn take_program(&self) -> Option<Box<dyn Program>> {
        self.program.lock().take()
    }

    pub fn kernel_names(&self) -> Vec<String> {
        // The device has taken the kernels, and planning again gives the same ones.
        let (kernels, _) = weir_plan::plan(&self.graph, self.target, self.budget);
        kernels.iter().map(Kernel::to_string).collect()
    }
}

/// What `WEIR_DEBUG` shows of a new plan.
fn print_if_asked(
    graph: &Graph,
    device: Device,
    (target, budget): (&Target, usize),
    (kernels, plan): (&[Kernel], &Plan),
) {
    // `eprint!` would panic once a pipe's reader has gone.
    if DEBUG.get() >= 2 {
        weir_plan::explain(graph, target, budget, &mut |pass, made| {
            _ = write!(stderr(), "== {pass}\n{made}")
        });
    }
    if DEBUG.get() >= 1 {
        let (nodes, bytes) = (graph.nodes.len(), plan.bytes());
        _ = writeln!(stderr(), "A plan for {nodes} nodes on the {device} takes {bytes} bytes:");
        kernels.iter().for_each(|kernel| _ = writeln!(stderr(), "  {kernel}"));
    }
}

struct Entry {
    cached: Arc<CachedPlan>,
    key: PlanKey,
    device: Device,
    /// Without the program, which may grow as it is launched.
    own_bytes: usize,
    /// What it is charged.
    bytes: usize,
    last_use: u64,
    has_repeated: bool,
}

impl Entry {
    fn charge(&self, program: &dyn Program) -> usize {
        let is_long = self.cached.graph.nodes.len() > LONG_PLAN_NODES;
        (self.own_bytes + program.footprint()) / if is_long { LONG_PLAN_DISCOUNT } else { 1 }
    }
}

#[derive(Default)]
pub(crate) struct PlanCache {
    drift: Drift,
    entries: HashMap<u64, Entry>,
    /// The hashes of the newest plans that had not repeated when they were made.
    on_trial: VecDeque<u64>,
    /// The hashes of plans that were used once and then dropped. One that comes again has repeated.
    remembered: HashSet<u64>,
    bytes: usize,
    uses: u64,
}

impl PlanCache {
    /// Whether a graph of this many nodes is likely to be one of many that differ in shapes alone.
    pub fn is_drifting(&self, key: &PlanKey, device: Device, nodes: usize) -> bool {
        self.drift.concerns(nodes)
            && !self.entries.contains_key(&self.entries.hasher().hash_one((key, device)))
    }

    /// Until shapes are seen to drift again.
    pub fn forget_drift(&mut self) {
        self.drift.forget();
    }

    /// A plan that takes at most `budget` bytes if it can, and a program that is the caller's alone.
    /// Only a miss calls `plan`, and a profile charges it to `site`.
    pub fn get(
        &mut self,
        key: &PlanKey,
        device: Device,
        budget: usize,
        site: Option<Site>,
        plan: impl FnOnce() -> Result<Planned>,
    ) -> Result<(Arc<CachedPlan>, Box<dyn Program>)> {
        let hash = self.entries.hasher().hash_one((key, device));
        self.uses += 1;
        self.drift.note_launch();
        if let Some(entry) = self.entries.get_mut(&hash)
            && entry.device == device
            && entry.key == *key
            && entry.cached.suits(budget)
            && let Some(program) = entry.cached.take_program()
        {
            HITS.fetch_add(1, Relaxed);
            (entry.last_use, entry.has_repeated) = (self.uses, true);
            let (cached, bytes) = (entry.cached.clone(), entry.charge(&*program));
            self.bytes = self.bytes - std::mem::replace(&mut entry.bytes, bytes) + bytes;
            self.make_room(0);
            return Ok((cached, program));
        }
        MISSES.fetch_add(1, Relaxed);
        let _planning = profile::begin(|| Activity::Plan(site));
        let (cached, program) = plan()?;
        // Gradients that outlive a launch cannot take the activations' memory.
        if cached.plan.bytes() <= budget / 2 {
            self.drift.note_miss(&cached.graph, device, cached.splitter.lock().total_work());
        }
        let (key, key_bytes) = key.to_keep();
        let own_bytes = size_of_val(&cached.graph.nodes[..]) + key_bytes + cached.plan.footprint();
        let cached = Arc::new(cached);
        let has_repeated = self.remembered.remove(&hash);
        let last_use = self.uses;
        let entry = Entry {
            cached: cached.clone(),
            key,
            device,
            own_bytes,
            bytes: 0,
            last_use,
            has_repeated,
        };
        self.insert(hash, Entry { bytes: entry.charge(&*program), ..entry });
        Ok((cached, program))
    }

    fn insert(&mut self, hash: u64, entry: Entry) {
        self.remove(hash);
        if !entry.has_repeated {
            self.on_trial.push_back(hash);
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
        self.make_room(entry.bytes);
        self.bytes += entry.bytes;
        self.entries.insert(hash, entry);
    }

    fn make_room(&mut self, bytes: usize) {
        let bound = PLAN_CACHE_BYTES.get();
        if self.bytes + bytes > bound {
            // Make room for many, so that sorting is rare.
            let mut by_age: Vec<_> =
                self.entries.iter().map(|(&hash, entry)| (entry.last_use, hash)).collect();
            by_age.sort_unstable();
            for (last_use, hash) in by_age {
                if last_use < self.uses && self.bytes + bytes > bound / 4 * 3 {
                    self.remove(hash);
                }
            }
        }
    }

    fn remove(&mut self, hash: u64) {
        self.bytes -= self.entries.remove(&hash).map_or(0, |entry| entry.bytes);
    }
}
