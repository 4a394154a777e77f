//! The order in which a graph's loops run, and the registers that they write.

use super::graph::{LoopGraph, LoopKind, LoopNode, NodeId};
use super::grid::{Grid, Sweep};
use super::iota::Threshold;
use crate::elementwise::Loop;
use crate::launch::aligned;
use crate::reduce::Reducer;
use std::ops::Range;
use weir_ir::kernel::{Arg, Level};

/// Steps that run together, as a range of [`Schedule::steps`].
pub type StepRange = Range<usize>;

#[derive(Clone, Copy)]
pub enum Opcode {
    Arg(Arg),
    /// These four name a stream.
    Load(u32),
    Coordinate(u32),
    Threshold(u32, Threshold),
    Store(u32),
    Map(Loop),
    /// A `Map` that writes straight to a stream, where the tile is contiguous in it.
    MapInto(Loop, u32),
    Spread(Level),
    /// Finds a value that an earlier pass kept.
    Recall,
    /// Reduces the whole rows in a tile.
    Reduce(Reducer),
    /// Adds a tile to its group's partial result, for the reduction with this number.
    Accumulate(Reducer, u32),
    /// Combines a strip's partial results.
    Total(Reducer, u32),
}

#[derive(Clone, Copy)]
pub struct Instruction {
    pub action: Opcode,
    /// The node whose place it notes in the worker's table, and those that it reads.
    pub node: u32,
    pub operands: [u32; 3],
    /// Where its register starts in the worker's scratch memory.
    pub register: usize,
    pub size: u8,
    pub level: Level,
    /// Whether the register holds a whole row, for a later pass.
    pub spans_passes: bool,
}

/// One trip over a strip's tiles, and the row values that can be computed after it.
pub struct Pass {
    pub tiles: StepRange,
    pub after: StepRange,
}

pub struct Schedule {
    pub steps: Vec<Instruction>,
    /// Runs once for each worker, and again as it enters a [`Grid::period`].
    pub setup: StepRange,
    /// Runs for each tile that stands alone, or else at the start of a strip.
    pub main: StepRange,
    pub passes: Vec<Pass>,
    /// The table of places, one for each node, and then the registers.
    pub scratch_bytes: usize,
    pub reductions: usize,
    pub widest_reduction: usize,
}

impl Schedule {
    /// With `saves_rows`, a pass keeps the elements that later ones need. Otherwise they compute
    /// them anew.
    pub fn new(graph: &LoopGraph, grid: &Grid, saves_rows: bool) -> Schedule {
        let mut scheduler = Scheduler::new(graph, saves_rows);
        let repeats = grid.sweep == Sweep::Strips || grid.tiles() > 1;
        let setup = scheduler.step_range(|node| repeats && node.constant, |_| false);
        let mut passes = Vec::new();
        let main = if grid.sweep == Sweep::Tiles {
            scheduler.step_range(|_| true, |_| true)
        } else {
            let main = scheduler.row_values(0);
            let count = scheduler.pass_count();
            for pass in 0..count {
                let tiles = scheduler.pass(pass, pass + 1 == count);
                passes.push(Pass { tiles, after: scheduler.row_values(pass + 1) });
            }
            main
        };
        let mut schedule = Schedule {
            steps: scheduler.steps,
            setup,
            main,
            passes,
            scratch_bytes: aligned(graph.nodes.len() * size_of::<usize>()),
            reductions: scheduler.reductions.len(),
            widest_reduction: scheduler
                .reductions
                .iter()
                .map(|&id| graph.nodes[id].size)
                .fold(0, usize::max),
        };
        schedule.allocate(graph, grid);
        schedule
    }

    /// Gives out registers. One whose readers all lie in its own range of steps is reused after the
    /// last.
    fn allocate(&mut self, graph: &LoopGraph, grid: &Grid) {
        let first = grid.first();
        let step_ranges = || {
            let passes = self.passes.iter().flat_map(|pass| [&pass.tiles, &pass.after]);
            [&self.setup, &self.main].into_iter().chain(passes).cloned()
        };
        let reads = |step: &Instruction| match step.action {
            Opcode::Recall | Opcode::Total(..) => 0,
            Opcode::Store(_) => 1,
            _ => graph.nodes[step.node as usize].operands.len(),
        };
        // For each node, the step that last wrote it; for each step, the last that reads it.
        let mut writer = vec![0; graph.nodes.len()];
        let mut last_reader = vec![0; self.steps.len()];
        for step_range in step_ranges() {
            for (index, step) in step_range.clone().zip(&self.steps[step_range.clone()]) {
                for &operand in &step.operands[..reads(step)] {
                    let written = writer[operand as usize];
                    last_reader[written] =
                        if step_range.contains(&written) { index } else { usize::MAX };
                }
                if !matches!(step.action, Opcode::Store(_)) {
                    writer[step.node as usize] = index;
                }
            }
        }
        let mut spans_passes = vec![0; graph.nodes.len()];
        // The bytes and the start of each register that can be reused, and the step it is busy
        // until.
        let mut registers: Vec<(usize, usize, usize)> = Vec::new();
        for (index, step) in self.steps.iter_mut().enumerate() {
            let count = match (step.action, step.level) {
                (Opcode::Recall, _) => {
                    step.register = spans_passes[step.node as usize];
                    continue;
                }
                (Opcode::Arg(_) | Opcode::Store(_) | Opcode::Total(..), _) => continue,
                _ if step.spans_passes => grid.extent.reduced,
                (_, Level::Uniform) => 1,
                (_, Level::Row) => first.rows.length,
                (_, Level::Element) => first.elements.length,
            };
            let bytes = aligned(count * usize::from(step.size));
            // A register that outlives its range of steps cannot share even with one that came
            // earlier, since that range of steps runs again.
            let lasting = step.spans_passes
                || last_reader[index] == usize::MAX
                || matches!(step.action, Opcode::Accumulate(..));
            let free = registers.iter().rposition(|&(size, _, busy)| size == bytes && busy < index);
            step.register = match free.filter(|_| !lasting) {
                Some(free) => registers.remove(free).1,
                None => {
                    self.scratch_bytes += bytes;
                    self.scratch_bytes - bytes
                }
            };
            if !lasting {
                registers.push((bytes, step.register, last_reader[index].max(index)));
            }
            spans_passes[step.node as usize] = step.register;
        }
    }
}

struct Scheduler<'a> {
    graph: &'a LoopGraph,
    saves_rows: bool,
    steps: Vec<Instruction>,
    used: Vec<bool>,
    /// For each node, the last step that wrote it.
    written: Vec<Option<usize>>,
    /// For each node, whether its place stays known from here on.
    known: Vec<bool>,
    /// The nodes that are reduced in passes.
    reductions: Vec<NodeId>,
}

impl<'a> Scheduler<'a> {
    fn new(graph: &'a LoopGraph, saves_rows: bool) -> Self {
        let count = graph.nodes.len();
        let mut used = vec![false; count];
        graph.outputs.iter().for_each(|output| used[output.node] = true);
        for (id, node) in graph.nodes.iter().enumerate().rev() {
            if used[id] {
                node.operands.iter().for_each(|&operand| used[operand] = true);
            }
        }
        let (written, known) = (vec![None; count], vec![false; count]);
        let steps = Vec::with_capacity(count + graph.outputs.len());
        Scheduler { graph, saves_rows, steps, used, written, known, reductions: Vec::new() }
    }

    /// The unknown nodes that are `chosen`, and then the outputs whose nodes are `stored`.
    fn step_range(
        &mut self,
        chosen: impl Fn(&LoopNode) -> bool,
        stored: impl Fn(&LoopNode) -> bool,
    ) -> StepRange {
        let start = self.steps.len();
        let nodes = self.graph.nodes.iter().enumerate();
        let due = nodes.map(|(id, node)| self.used[id] && !self.known[id] && chosen(node));
        let due: Vec<bool> = due.collect();
        self.compute(&due);
        self.known.iter_mut().zip(due).for_each(|(known, due)| *known |= due);
        self.store(start, stored);
        start..self.steps.len()
    }

    /// What stays the same along a strip, once `stage` passes have ended.
    fn row_values(&mut self, stage: usize) -> StepRange {
        let per_row = |node: &LoopNode| {
            node.level == Level::Row || matches!(node.source, LoopKind::Spread(_))
        };
        // Workers that share a strip each start it, so only one that finishes it stores.
        let stored = |node: &LoopNode| node.level == Level::Row && node.stage.max(1) == stage;
        self.step_range(|node| node.stage == stage && per_row(node), stored)
    }

    fn pass_count(&self) -> usize {
        let nodes = &self.graph.nodes;
        let passes = |node: &LoopNode| node.stage + usize::from(node.level == Level::Element);
        self.graph.outputs.iter().map(|output| passes(&nodes[output.node])).fold(1, usize::max)
    }

    /// Only the last pass stores, since a store may overwrite what the others load.
    fn pass(&mut self, pass: usize, last: bool) -> StepRange {
        let (start, nodes) = (self.steps.len(), &self.graph.nodes);
        let reduced = |&id: &NodeId| {
            self.used[id]
                && nodes[id].stage == pass + 1
                && matches!(nodes[id].source, LoopKind::Reduce(_))
        };
        let first_reduction = self.reductions.len();
        let reductions: Vec<NodeId> = (0..nodes.len()).filter(reduced).collect();
        let stored = |node: &LoopNode| last && node.level == Level::Element;
        let mut due = vec![false; nodes.len()];
        reductions.iter().for_each(|&id| due[nodes[id].operands[0]] = true);
        self.graph
            .outputs
            .iter()
            .for_each(|output| due[output.node] |= stored(&nodes[output.node]));
        for (id, node) in nodes.iter().enumerate().rev() {
            due[id] &= !self.known[id];
            let earlier = self.written[id].filter(|_| self.saves_rows && !node.operands.is_empty());
            if let (true, Some(writer)) = (due[id], earlier) {
                due[id] = false;
                self.steps[writer].spans_passes = true;
                self.push(Opcode::Recall, id).spans_passes = true;
            }
            if due[id] {
                node.operands.iter().for_each(|&operand| due[operand] = true);
            }
        }
        self.compute(&due);
        for (number, &id) in (first_reduction as u32..).zip(&reductions) {
            if let LoopKind::Reduce(reducer) = nodes[id].source {
                self.push(Opcode::Accumulate(reducer, number), id).level = Level::Element;
            }
        }
        self.reductions.extend(reductions);
        self.store(start, stored);
        start..self.steps.len()
    }

    /// Loads come first, so that a result can be written straight over what one of them reads.
    fn compute(&mut self, due: &[bool]) {
        for loads in [true, false] {
            for (id, node) in self.graph.nodes.iter().enumerate() {
                if !due[id] || matches!(node.source, LoopKind::Load(_)) != loads {
                    continue;
                }
                let action = match node.source {
                    LoopKind::Arg(arg) => Opcode::Arg(arg),
                    LoopKind::Load(stream) => Opcode::Load(stream as u32),
                    LoopKind::Coordinate(stream) => Opcode::Coordinate(stream as u32),
                    LoopKind::Threshold(stream, it) => Opcode::Threshold(stream as u32, it),
                    LoopKind::Map(body) => Opcode::Map(body),
                    LoopKind::Spread(from) => Opcode::Spread(from),
                    LoopKind::Reduce(reducer) => {
                        match self.reductions.iter().position(|&r| r == id) {
                            Some(number) => Opcode::Total(reducer, number as u32),
                            None => Opcode::Reduce(reducer),
                        }
                    }
                };
                self.written[id] = Some(self.steps.len());
                self.push(action, id);
            }
        }
    }

    /// Ends the range of steps that began at `start` with the outputs whose nodes are `stored`.
    fn store(&mut self, start: usize, stored: impl Fn(&LoopNode) -> bool) {
        for output in &self.graph.outputs {
            if !stored(&self.graph.nodes[output.node]) {
                continue;
            }
            let (node, stream) = (output.node as u32, output.stream as u32);
            let writer = self.steps[start..].iter_mut().rfind(|step| step.node == node);
            if let Some(step) = writer
                && let Opcode::Map(body) = step.action
            {
                step.action = Opcode::MapInto(body, stream);
            }
            self.push(Opcode::Store(stream), output.node).operands = [node; 3];
        }
    }

    fn push(&mut self, action: Opcode, id: NodeId) -> &mut Instruction {
        let LoopNode { ref operands, size, level, .. } = self.graph.nodes[id];
        let operands = [0, 1, 2].map(|index| operands.get(index).copied().unwrap_or(id) as u32);
        let (node, size, index) = (id as u32, size as u8, self.steps.len());
        self.steps.push(Instruction {
            action,
            node,
            operands,
            register: 0,
            size,
            level,
            spans_passes: false,
        });
        &mut self.steps[index]
    }
}
