//! Fused kernels, run by a vectorized interpreter: each step is a precompiled loop over a tile that
//! fits L1, so dispatch costs little and no compiler is needed. The technique is that of Boncz et
//! al., "MonetDB/X100: Hyper-Pipelining Query Execution" (2005).
//!
//! [`grid`] cuts the index space into tiles, [`graph`] turns the kernel's values into loops,
//! [`schedule`] orders those and allocates their *registers*, which are buffers of one tile, and
//! [`worker`] runs them. [`panels`] serves transposed loads, and [`iota`] coordinates. [`epilogue`]
//! runs the same loops inside a product.

mod epilogue;
mod graph;
mod grid;
mod iota;
mod panels;
mod prefetch;
mod schedule;
mod transposed_total;
mod worker;

use crate::launch::{Launch, Needs, Prepared, aligned};
use crate::pool;
use crate::simd::prefetch_value;
pub use epilogue::{Epilogue, EpilogueWorker, Site};
use graph::{LoopGraph, MemoryStream};
use grid::{Grid, Sweep};
use panels::TransposedPanels;
use schedule::Schedule;
use transposed_total::TransposedTotal;
use weir_ir::Result;
use weir_ir::kernel::Fused;
use worker::Worker;

pub fn prepare(kernel: Fused) -> Result<Box<dyn Prepared>> {
    Ok(match TransposedTotal::new(&kernel) {
        Some(total) => Box::new(total),
        None => Box::new(Interpreter::new(kernel)?),
    })
}

pub struct Interpreter {
    grid: Grid,
    streams: Vec<MemoryStream>,
    schedule: Schedule,
    panels: Option<TransposedPanels>,
    /// With panels, the items of work that start in each.
    by_panel: Vec<Box<[usize]>>,
    /// Whether each reduction is split among workers, whose partial results are in shared memory.
    splits: bool,
    /// Bytes of partial results for each `Reduce`.
    partial_bytes: usize,
    /// Whether its data may well lie beyond L2, and it has enough steps to hide a prefetch
    /// behind.
    prefetches: bool,
    needs: Needs,
}

impl Interpreter {
    pub fn new(mut kernel: Fused) -> Result<Interpreter> {
        iota::fold(&mut kernel);
        let grid = Grid::new(&mut kernel);
        let mut graph = LoopGraph::new(&kernel, &grid)?;
        let schedule = Schedule::new(&graph, &grid, kernel.extent().allows_stages());
        let workers =
            pool::workers_for(kernel.extent().elements().saturating_mul(graph.cost()) / 8);
        let passes = schedule.passes.len();
        let panels =
            TransposedPanels::new(&kernel.dims, &grid, &mut graph.streams, passes, workers);
        let leaves_rows =
            grid.extent.inner == 1 && panels.as_ref().is_some_and(TransposedPanels::is_narrow);
        let splits = grid.sweep == Sweep::Strips
            && passes == 1
            && grid.groups() > 1
            && (leaves_rows || grid.strips() < 16 * workers && workers > 1);
        let (tasks, partial_rows) = match grid.sweep {
            Sweep::Tiles => (grid.tiles(), 0),
            Sweep::Strips if splits => {
                (grid.strips() * grid.groups(), grid.strips() * grid.partials())
            }
            Sweep::Strips => (grid.strips(), grid.partials()),
        };
        let partial_bytes = aligned(partial_rows * grid.tile_columns * schedule.widest_reduction);
        let partials = partial_bytes * schedule.reductions;
        let first_place = |item| match grid.sweep {
            Sweep::Tiles => grid.tile(item),
            Sweep::Strips if splits => {
                grid.in_strip(item / grid.groups(), grid.group(item % grid.groups()).start)
            }
            Sweep::Strips => grid.in_strip(item, 0),
        };
        let by_panel = panels.as_ref().map_or(Vec::new(), |panels| {
            panels.group(tasks, |item| first_place(item).elements.start)
        });
        let panel_bytes = panels.as_ref().map_or(0, |panels| panels.bytes);
        let needs = Needs {
            workers: workers.min(tasks),
            private: schedule.scratch_bytes + panel_bytes + if splits { 0 } else { partials },
            shared: if splits { partials } else { 0 },
        };
        let has_steps = schedule.steps.len() > 4 && graph.cost() > 8;
        // A long program, such as an optimizer's, hides a prefetch even where none was needed.
        let fewest = if schedule.steps.len() >= 16 { 1 << 12 } else { 1 << 17 };
        let prefetches = kernel.extent().elements() >= fewest && (has_steps || panels.is_some());
        let streams = graph.streams;
        Ok(Interpreter {
            grid,
            streams,
            schedule,
            panels,
            by_panel,
            splits,
            partial_bytes,
            prefetches,
            needs,
        })
    }

    /// Has workers call `work` on each of `0..count`.
    ///
    /// # Safety
    /// As for [`Prepared::run`].
    unsafe fn share(&self, launch: &Launch, count: usize, work: impl Fn(&Worker, usize) + Sync) {
        launch.share_runs(count, |scratch, runs| {
            // SAFETY: the caller's promise.
            let worker = unsafe { Worker::new(self, launch, scratch) };
            runs.flatten().for_each(|item| work(&worker, item));
        });
    }

    /// Like [`Interpreter::share`] for the items that read elements, which go a panel at a time.
    ///
    /// # Safety
    /// As for [`Prepared::run`].
    unsafe fn sweep(&self, launch: &Launch, count: usize, work: impl Fn(&Worker, usize) + Sync) {
        let each_of_panel = |worker: &Worker, panel: usize| {
            self.by_panel[panel].iter().for_each(|&item| work(worker, item));
        };
        // SAFETY: the caller's promise, and each item belongs to one panel.
        unsafe {
            match self.panels {
                Some(_) => self.share(launch, self.by_panel.len(), each_of_panel),
                None => self.share(launch, count, &work),
            }
        }
    }
}

impl Prepared for Interpreter {
    fn needs(&self) -> Needs {
        self.needs
    }

    fn footprint(&self) -> usize {
        let items = self.by_panel.iter().map(|items| size_of_val(items) + size_of_val(&items[..]));
        let tables = size_of_val(&self.streams[..]) + size_of_val(&self.schedule.steps[..]);
        size_of::<Self>() + tables + items.sum::<usize>()
    }

    fn prefetch_tables(&self) {
        prefetch_value(&self.streams[..]);
        prefetch_value(&self.schedule.steps[..]);
        prefetch_value(&self.schedule.passes[..]);
    }

    unsafe fn run(&self, launch: &Launch) {
        let grid = &self.grid;
        // SAFETY: the caller's promise.
        unsafe {
            match grid.sweep {
                Sweep::Tiles => self.sweep(launch, grid.tiles(), |worker, tile| worker.tile(tile)),
                Sweep::Strips if self.splits => {
                    let groups = grid.groups();
                    self.sweep(launch, grid.strips() * groups, |worker, item| {
                        worker.enter(item / groups);
                        worker.group(item / groups, item % groups, 0);
                    });
                    self.share(launch, grid.strips(), |worker, strip| {
                        worker.enter(strip);
                        worker.finish(strip, 0);
                    });
                }
                Sweep::Strips => {
                    self.sweep(launch, grid.strips(), |worker, strip| worker.strip(strip))
                }
            }
        }
    }
}
