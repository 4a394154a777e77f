//! CUDA graphs, for commands that repeat and take little longer to run than to launch.
//!
//! A graph freezes its arguments. The node of a kernel of weir's or the user's is updated when they
//! change. A library's nodes cannot be, so a call whose arguments have changed stays out of graphs,
//! and is queued between them.

use crate::driver::api::output;
use crate::driver::context::{Context, Current, Handle};
use crate::exec::command::{Command, node};
use crate::lower::Action;
use crate::lower::arguments::Table;
use cudarc::driver::sys::{CUgraph, CUgraphExec, CUgraphNode, CUstreamCaptureMode};
use std::ops::Range;
use std::ptr::{null, null_mut};
use weir_ir::Result;

/// Fewer commands than this are launched as fast one by one.
const FEWEST_COMMANDS: usize = 3;
/// The plain launches before the first recording.
const FIRST_WAIT: u64 = 2;

/// Some of a range's commands, recorded.
struct Graph {
    context: Context,
    commands: Range<usize>,
    /// Its nodes name those of the executable.
    recording: Handle<CUgraph>,
    executable: Option<Handle<CUgraphExec>>,
    /// For each command that is one kernel.
    nodes: Vec<Option<Handle<CUgraphNode>>>,
}

impl Graph {
    /// # Safety
    /// The commands are bound.
    unsafe fn record(context: Context, all: &[Command], commands: Range<usize>) -> Result<Graph> {
        let (driver, stream) = (context.enter()?, context.recorder);
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: nothing runs while it is recorded. After a kernel's launch the stream depends on
        // that node alone. The calls write through the pointers that they are given.
        unsafe {
            let record = |command: &Command| {
                command.enqueue(&driver, stream)?;
                if !is_one_kernel(command) {
                    return Ok(None);
                }
                let (mut last, mut count) = (null(), 0);
                output(|status| {
                    let (id, graph) = (null_mut(), null_mut());
                    driver.cuStreamGetCaptureInfo_v2(
                        stream.0, status, id, graph, &mut last, &mut count,
                    )
                })?;
                Ok((count == 1).then(|| Handle(*last)))
            };
            driver.cuStreamBeginCapture_v2(stream.0, mode)?;
            let nodes: Result<Vec<_>> = all[commands.clone()].iter().map(record).collect();
            let recording = Handle(output(|out| driver.cuStreamEndCapture(stream.0, out))?);
            let mut graph = Graph { context, commands, recording, executable: None, nodes: vec![] };
            graph.nodes = nodes?;
            let executable = output(|out| driver.cuGraphInstantiateWithFlags(out, recording.0, 0))?;
            graph.executable = Some(Handle(executable));
            Ok(graph)
        }
    }

    /// Gives a command's node its new arguments, for later launches only. False if it cannot.
    fn update(&self, driver: &Current, index: usize, command: &Command) -> bool {
        let (Some(executable), Some(target), true) =
            (self.executable, self.nodes[index - self.commands.start], is_one_kernel(command))
        else {
            return false;
        };
        // SAFETY: the node was recorded from this command, and the driver copies the arguments.
        let set = |launch| unsafe {
            driver.cuGraphExecKernelNodeSetParams_v2(executable.0, target.0, &launch).is_ok()
        };
        match &command.action {
            Action::Launch(function, grid) => {
                set(node(function, *grid, &mut command.argument_address()))
            }
            Action::Library(call) => {
                call.kernel_node(command.arguments.values()).is_some_and(|node| set(node.launch))
            }
        }
    }
}

fn is_one_kernel(command: &Command) -> bool {
    let has_node = match &command.action {
        Action::Launch(..) => true,
        Action::Library(call) => call.kernel_node(command.arguments.values()).is_some(),
    };
    has_node && !command.makes_copies()
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Ok(driver) = self.context.enter() {
            // SAFETY: the driver keeps a graph that is still queued until it has run.
            unsafe {
                let _ = self.executable.map(|executable| driver.cuGraphExecDestroy(executable.0));
                let _ = driver.cuGraphDestroy(self.recording.0);
            }
        }
    }
}

/// How one range of commands is launched, as it repeats.
pub struct Replay {
    /// In the order of their commands.
    graphs: Vec<Graph>,
    /// The commands that stay out of graphs.
    unsteady: Vec<bool>,
    launches: u64,
    /// The launch at which to record. It doubles after each setback, so that a range that never
    /// settles spends little of its time on recording.
    record_at: u64,
}

impl Replay {
    pub fn new(commands: usize) -> Replay {
        Replay {
            graphs: vec![],
            unsteady: vec![false; commands],
            launches: 0,
            record_at: FIRST_WAIT,
        }
    }

    pub fn recorded_commands(&self) -> usize {
        self.graphs.iter().map(|graph| graph.commands.len()).sum()
    }

    #[cfg(test)]
    pub fn graph_count(&self) -> usize {
        self.graphs.len()
    }

    /// # Safety
    /// `commands` are the same each time, and the table's addresses are mapped.
    pub unsafe fn launch(
        &mut self,
        context: &Context,
        commands: &mut [Command],
        table: Table,
    ) -> Result<()> {
        let driver = context.enter()?;
        self.bind(&driver, commands, table)?;
        if self.launches == self.record_at {
            // SAFETY: the commands were just bound.
            unsafe { self.record(context, commands) };
        }
        self.launches += 1;

        let mut next = 0;
        // SAFETY: the commands and the graphs' nodes have this launch's arguments.
        unsafe {
            let enqueue = |commands: &[Command]| {
                commands.iter().try_for_each(|c| c.enqueue(&driver, context.queue))
            };
            for graph in &self.graphs {
                let Some(executable) = graph.executable else { continue };
                enqueue(&commands[next..graph.commands.start])?;
                driver.cuGraphLaunch(executable.0, context.queue.0)?;
                next = graph.commands.end;
            }
            enqueue(&commands[next..])
        }
    }

    /// Gives the commands, and the graphs that hold them, a launch's arguments.
    pub fn bind(&mut self, driver: &Current, commands: &mut [Command], table: Table) -> Result<()> {
        for (index, command) in commands.iter_mut().enumerate() {
            if !command.bind(driver, table)? {
                continue;
            }
            if let Action::Library(call) = &command.action {
                // A loop's first step reads its inputs from other places than the later ones do.
                self.unsteady[index] |=
                    self.launches > 1 && !is_one_kernel(command) || !call.can_capture();
            }
            self.unsteady[index] |= command.makes_copies();
            let holder = self.graphs.partition_point(|graph| graph.commands.end <= index);
            if let Some(graph) = self.graphs.get(holder)
                && graph.commands.contains(&index)
                && !graph.update(driver, index, command)
            {
                self.give_up_for_now();
            }
        }
        Ok(())
    }

    fn give_up_for_now(&mut self) {
        self.graphs.clear();
        self.record_at = 2 * self.launches;
    }

    /// A graph only saves time, so a failure to make one is no error.
    ///
    /// # Safety
    /// The commands are bound.
    unsafe fn record(&mut self, context: &Context, commands: &[Command]) {
        let mut start = 0;
        let runs = self.unsteady.split(|&unsteady| unsteady).map(|run| {
            start += run.len() + 1;
            start - run.len() - 1..start - 1
        });
        let graphs = runs.filter(|run| run.len() >= FEWEST_COMMANDS).map(|run| {
            // SAFETY: as the caller promises.
            unsafe { Graph::record(*context, commands, run) }
        });
        match graphs.collect() {
            Ok(graphs) => self.graphs = graphs,
            Err(_) => self.give_up_for_now(),
        }
    }
}
