use super::*;
use std::sync::Arc;
use weir_ir::{Lookup, Shape};

/// A matrix of rows that were looked up, and so may have failed if `is_checked`.
fn rows(graph: &mut Graph, is_checked: bool) -> NodeId {
    let (table, indices) = (graph.input(&MATRIX, false), graph.input(&[ROWS], false));
    graph.nodes[indices as usize].dtype = DType::I32;
    let lookup = is_checked.then(|| Arc::new(Lookup::Indexing { op: "take", shape: Shape::new() }));
    graph.op(Prim::Gather { batch: 0, lookup }, &[table, indices], &MATRIX)
}

#[test]
fn a_guard_costs_one_kernel_for_all_updates_and_no_memory() {
    for is_checked in [false, true] {
        let mut graph = Graph::default();
        let weights = [(); 3].map(|()| graph.input(&MATRIX, true));
        let gradient = rows(&mut graph, is_checked);
        let new = weights.map(|old| graph.sub(old, gradient));
        let updates = [0, 1, 2].map(|at| {
            graph.op(Prim::Update { is_partial: false }, &[weights[at], new[at]], &MATRIX)
        });
        let (kernels, plan) = graph.keeping(&updates);
        assert_eq!(kernels.len(), 4 + usize::from(is_checked));
        assert!(plan.new_buffers.is_empty() && plan.scratch_bytes < MATRIX_BYTES + 1024);
        assert!(updates.iter().all(|&update| !plan.fault_flow.may_fail(update)));
    }
}

#[test]
fn a_lookup_that_only_decides_a_failure_still_runs() {
    for is_checked in [false, true] {
        let mut graph = Graph::default();
        let (value, looked_up) = (graph.input(&MATRIX, false), rows(&mut graph, is_checked));
        let result = graph.op(Prim::After, &[value, looked_up], &MATRIX);
        let (kernels, plan) = graph.keeping(&[result]);
        assert_eq!(kernels.len(), usize::from(is_checked));
        assert_eq!(plan.fault_flow.may_fail(result), is_checked);
    }
}

#[test]
fn an_update_takes_the_memory_of_its_own_old_value() {
    let mut graph = Graph::default();
    let [gradient, weight, velocity] = [(); 3].map(|()| graph.input(&MATRIX, true));
    let faster = graph.sub(velocity, gradient);
    let moved = graph.sub(weight, faster);
    let updates = [[weight, moved], [velocity, faster]]
        .map(|inputs| graph.op(Prim::Update { is_partial: false }, &inputs, &MATRIX));
    let (_, plan) = graph.keeping(&updates);
    let place = |update| plan.results.iter().find(|it| it.node == update).unwrap().buffer;
    assert_eq!(updates.map(place), [crate::Location::Input(1), crate::Location::Input(2)]);
}
