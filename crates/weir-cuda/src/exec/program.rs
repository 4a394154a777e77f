//! A plan's kernels as commands, ready to be queued.

use crate::driver::context::Context;
use crate::exec::command::Command;
use crate::exec::graph::Replay;
use crate::exec::realign;
use crate::jit::functions::Functions;
use crate::lower::arguments::{Table, workspace_arg};
use crate::lower::{self, Action, AlignedArray, Libraries, Lowering};
use foldhash::HashMap;
use smallvec::SmallVec;
use std::ops::Range;
use weir_ir::Result;
use weir_ir::backend::{Address, Program};
use weir_ir::kernel::{Arg, Kernel};

/// Kernels with more [`Kernel::work`] than this, on average, hide the cost of their launches.
const LAUNCH_BOUND_WORK: u64 = 1 << 28;
/// About what a command takes, and its node in a graph on the host and the device together.
const COMMAND_BYTES: usize = 768;
const NODE_BYTES: usize = 3328;
/// A kernel with more threads gains little from running beside another.
const MAX_CONCURRENT_THREADS: usize = 1 << 19;

// The flags of `dependent_launch.cuh`: to run beside the kernel before, and to let the next start early.
const CONCURRENT: u64 = 1;
const LAUNCH_DEPENDENTS: u64 = 2;

pub struct Commands {
    context: Context,
    commands: Vec<Command>,
    /// For each kernel and for the end, the commands and the work that come before.
    starts: Vec<(usize, u64)>,
    workspace_bytes: usize,
    /// For each command that needs aligned arrays, those that are not in the workspace.
    aligned_arrays: Vec<SmallVec<[(Arg, AlignedArray); 4]>>,
    /// By range of kernels. Two ranges are the same or share no kernel.
    replays: HashMap<Range<usize>, Replay>,
}

impl Commands {
    /// `overlaps` is as for [`weir_ir::backend::Backend::prepare_concurrent`], or empty.
    pub fn new(
        context: Context,
        kernels: Vec<Kernel>,
        overlaps: &[bool],
        libraries: &dyn Libraries,
        functions: &mut Functions,
    ) -> Result<Commands> {
        let mut lowering = Lowering::new(context.gpu.abilities, libraries);
        let (mut starts, mut work) = (vec![(0, 0)], 0u64);
        // The commands that may run beside the one before them.
        let mut concurrent = Vec::new();
        for (index, kernel) in kernels.into_iter().enumerate() {
            work = work.saturating_add(kernel.work());
            let first = lowering.commands.len();
            if overlaps.get(index) == Some(&true) {
                lowering.concurrent_kernel(kernel)?;
                // All kernels share the one workspace.
                concurrent.extend(
                    (lowering.taken == 0 && lowering.commands.len() > first).then_some(first),
                );
            } else {
                lowering.kernel(kernel)?;
            }
            starts.push((lowering.commands.len(), work));
        }
        let mut functions = functions.get(&lowering.sources())?.into_iter();
        let (staging, mut aligned_arrays) = (workspace_arg(lowering.workspace_bytes), Vec::new());
        let mut lowered = lowering.commands.into_iter().peekable();
        let commands = std::iter::from_fn(|| {
            let lower::Command { action, mut arguments } = lowered.next()?;
            let action = match action {
                Action::Launch(_, grid) => {
                    // It is not documented what a library's kernel does if it starts early.
                    let next_is_own = lowered.peek().is_some_and(|next| next.grid().is_some());
                    arguments.size(0).raise(if next_is_own { LAUNCH_DEPENDENTS } else { 0 });
                    if !arguments.maps().is_empty() {
                        aligned_arrays.push(arguments.maps_in_table().collect());
                    }
                    Action::Launch(functions.next()?, grid)
                }
                Action::Library(call) => {
                    if !call.arrays().is_empty() {
                        let array = |(place, arg)| Some((arg, *call.arrays().get::<usize>(place)?));
                        aligned_arrays
                            .push(arguments.sources_in_table().filter_map(array).collect());
                        arguments.arg(staging);
                    }
                    Action::Library(call)
                }
            };
            Some(Command { action, arguments })
        });
        let mut commands: Vec<Command> = commands.collect();
        for index in concurrent {
            // A library's kernel may launch its dependents before it has itself waited.
            if let [.., before, first] = &mut commands[..=index]
                && before.grid().is_some()
                && first.grid().is_some_and(|grid| grid.thread_count() <= MAX_CONCURRENT_THREADS)
            {
                first.arguments.raise(CONCURRENT);
            }
        }
        Ok(Commands {
            context,
            commands,
            starts,
            workspace_bytes: lowering.workspace_bytes,
            aligned_arrays,
            replays: HashMap::default(),
        })
    }

    fn table<'a>(&self, args: &'a [u64], workspace: Address) -> Table<'a> {
        Table { args, workspace, staging: workspace + self.workspace_bytes as Address }
    }

    #[cfg(test)]
    pub fn graph_count(&self) -> usize {
        self.replays.values().map(Replay::graph_count).sum()
    }
}

impl Program for Commands {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    fn staging_bytes(&self, args: &[u64]) -> usize {
        let of_array = |&(arg, array): &(Arg, _)| realign::staging_bytes(array, args[arg as usize]);
        self.aligned_arrays
            .iter()
            .map(|arrays| arrays.iter().map(of_array).sum())
            .max()
            .unwrap_or(0)
    }

    fn footprint(&self) -> usize {
        let nodes: usize = self.replays.values().map(Replay::recorded_commands).sum();
        self.commands.len() * COMMAND_BYTES + nodes * NODE_BYTES
    }

    fn forget_ranges(&mut self) {
        self.replays.clear();
    }

    unsafe fn launch(
        &mut self,
        kernels: Range<usize>,
        args: &[u64],
        workspace: Address,
    ) -> Result<()> {
        let (first, last) = (self.starts[kernels.start], self.starts[kernels.end]);
        let (table, commands) = (self.table(args, workspace), &mut self.commands[first.0..last.0]);
        if last.1 - first.1 < LAUNCH_BOUND_WORK * commands.len() as u64 {
            let replay = self.replays.entry(kernels).or_insert_with(|| Replay::new(commands.len()));
            // SAFETY: the range gives the commands, and the caller vouches for the table.
            return unsafe { replay.launch(&self.context, commands, table) };
        }
        let driver = self.context.enter()?;
        commands.iter_mut().try_for_each(|command| {
            command.bind(&driver, table)?;
            // SAFETY: the caller vouches for the table.
            unsafe { command.enqueue(&driver, self.context.queue) }
        })
    }

    unsafe fn launch_apart(
        &mut self,
        kernels: Range<usize>,
        args: &[u64],
        workspace: Address,
        after: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let (driver, table) = (self.context.enter()?, self.table(args, workspace));
        let commands = &mut self.commands[self.starts[kernels.start].0..self.starts[kernels.end].0];
        // The range's graphs are not launched, but they must follow each change of arguments.
        let replay =
            self.replays.entry(kernels.clone()).or_insert_with(|| Replay::new(commands.len()));
        replay.bind(&driver, commands, table)?;
        for kernel in kernels {
            for command in &self.commands[self.starts[kernel].0..self.starts[kernel + 1].0] {
                // SAFETY: the command is bound, and the caller vouches for the table.
                unsafe { command.enqueue(&driver, self.context.queue)? };
            }
            after(kernel)?;
        }
        Ok(())
    }
}
