//! Turns a graph into fused kernels, their order and their memory. It is pure: all that it knows of
//! a device is a [`Target`].
//!
//! | Pass | Folder | What it does |
//! | --- | --- | --- |
//! | guard | `guard/` | Keeps the updates in place of a failed step from being written |
//! | simplify | `simplify/` | Peephole rewrites of the graph |
//! | schedule | `schedule/` | Orders the nodes so that more of them fuse |
//! | lower | `lower/`, `layout/`, `fuse/` | Makes each node a view, a fused op or a kernel of its own |
//! | tile | `memory/tile_rows.rs` | Runs a very wide product and its readers a few rows at a time |
//! | prologue | `fuse/prologue.rs` | Lets a matmul of few rows widen its weights itself |
//! | epilogue | `fuse/epilogue.rs` | Makes elementwise kernels the epilogues of products |
//! | donate | `memory/donate.rs` | Writes results over dead operands, and elides copies |
//! | place | `memory/` | Forms concurrent kernel groups, and gives each buffer its memory |
//!
//! If the plan is over its memory budget, `memory/rematerialize.rs` runs them again on graphs that
//! compute some values twice.

mod faults;
mod fuse;
mod graph;
mod guard;
mod layout;
mod lower;
mod memory;
mod plan;
mod program;
mod schedule;
mod simplify;
#[cfg(test)]
mod tests;

pub use faults::{FaultFlow, FaultOrigin, FaultSet, FaultSite};
pub use graph::{Graph, LiveOut, Node, NodeId, NodeSource};
pub use layout::Offset;
pub use memory::FreeRanges;
pub use plan::{Addresses, IMPORTED_SLOTS, Location, Placed, Plan};

use foldhash::HashMap;
use memory::rematerialize::{self, Candidate};
use std::fmt::Display;
use weir_ir::Target;
use weir_ir::kernel::Kernel;

/// Takes the name of each pass, and what the pass has made.
pub type Printer<'a> = &'a mut dyn FnMut(&str, &dyn Display);

/// The kernels that compute a graph's live-out nodes, in order, and how to launch them.
///
/// If that would take more than `budget` bytes, values are dropped and computed again.
pub fn plan(graph: &Graph, target: &Target, budget: usize) -> (Vec<Kernel>, Plan) {
    let guarded = guard::run(graph);
    let (graph, old_values) = (&guarded.graph, &guarded.old_values);
    let order: Vec<NodeId> = (0..graph.nodes.len() as NodeId).collect();
    let (mut kernels, mut plan) = run_passes(graph, &order, old_values, target, &mut |_, _| {});
    let free_demand = plan.demand;
    if free_demand > budget {
        let plain = Candidate { graph: graph.clone(), order, kernels, plan };
        Candidate { kernels, plan, .. } = fit(plain, old_values, target, budget);
    }
    (kernels, guarded.restore(Plan { free_demand, planned_budget: budget, ..plan }))
}

/// Prints the graph, and then what each pass makes of it on the way to its [`plan`].
pub fn explain(graph: &Graph, target: &Target, budget: usize, print: Printer) {
    print("graph", graph);
    let guard::Guarded { ref graph, ref old_values, .. } = guard::run(graph);
    let order: Vec<NodeId> = (0..graph.nodes.len() as NodeId).collect();
    let (kernels, plan) = run_passes(graph, &order, old_values, target, &mut |_, _| {});
    let chosen =
        fit(Candidate { graph: graph.clone(), order, kernels, plan }, old_values, target, budget);
    print("guard", graph);
    run_passes(&chosen.graph, &chosen.order, old_values, target, print);
}

fn fit(
    plain: Candidate,
    old_values: &HashMap<NodeId, NodeId>,
    target: &Target,
    budget: usize,
) -> Candidate {
    let planner = |graph: &Graph, order: &[NodeId]| {
        run_passes(graph, order, old_values, target, &mut |_, _| {})
    };
    rematerialize::fit(plain, budget, &planner)
}

/// A node that appears in `order` again is computed again.
fn run_passes(
    recorded: &Graph,
    order: &[NodeId],
    old_values: &HashMap<NodeId, NodeId>,
    target: &Target,
    print: Printer,
) -> (Vec<Kernel>, Plan) {
    let simplified = simplify::run(recorded, order);
    let graph = &simplified.graph;
    print("simplify", graph);

    let schedule = schedule::run(graph);
    print("schedule", &schedule);

    let mut program = lower::run(&simplified, &schedule, target);
    print("lower", &program);

    memory::tile_rows(&mut program, target.row_tiling);
    print("tile", &program);

    fuse::fold_casts_of_weights(&mut program, target.widening_matmul_rows);
    print("prologue", &program);

    fuse::attach_epilogues(&mut program, target);
    if target.joined_attention_gradients {
        fuse::write_gradients_joined(&mut program);
    }
    print("epilogue", &program);

    let origin = |node: NodeId| simplified.origins[node as usize];
    let donated = memory::donate(program, |result, node| {
        old_values.get(&origin(result)) == Some(&origin(node))
    });
    print("donate", &donated);

    let (kernels, mut plan) = memory::place(donated, target);
    print("place", &plan);

    plan.rename_nodes(&simplified.origins);
    (kernels, Plan { demand: rematerialize::demand(recorded, &plan), ..plan })
}
