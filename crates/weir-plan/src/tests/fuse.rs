//! Which ops share a kernel.

use super::*;

#[test]
fn ops_around_row_reductions_are_one_kernel() {
    let mut graph = Graph::default();
    let mut x = graph.input(&MATRIX, false);
    for _ in 0..2 {
        let total = graph.sum(x, 1..2);
        let centred = graph.sub(x, total);
        x = graph.exp(centred);
    }
    let (kernels, plan) = graph.keeping(&[x]);
    assert_eq!((kernels.len(), plan.scratch_bytes), (1, 0));
}

#[test]
fn a_cheap_value_is_made_again_after_a_column_reduction() {
    let mut graph = Graph::default();
    let x = graph.input(&MATRIX, false);
    let y = graph.exp(x);
    let totals = graph.sum(y, 0..1);
    let centred = graph.sub(y, totals);
    let (kernels, plan) = graph.keeping(&[centred]);
    assert_eq!((kernels.len(), plan.scratch_bytes), (2, 4 * COLUMNS));
}

#[test]
fn an_op_on_sums_that_were_already_used_needs_no_kernel() {
    let mut graph = Graph::default();
    let x = graph.input(&MATRIX, false);
    let totals = graph.sum(x, 0..1);
    let centred = graph.sub(x, totals);
    let number = graph.op(Prim::Full, &[], &[]);
    let shifted = graph.sub(totals, number);
    let kernels = graph.kernels(&[centred, shifted]);
    assert!(kernels.len() == 2 && kernels[0].ends_with("reduce sum, sub"), "{kernels:?}");
}

#[test]
fn a_long_sum_of_products_holds_only_a_few_of_them() {
    let mut graph = Graph::default();
    let x = graph.input(&MATRIX, false);
    let mut total = graph.op(Prim::Full, &[], &MATRIX);
    for _ in 0..200 {
        let product = graph.times_square(x);
        total = graph.sub(total, product);
    }
    assert!(graph.keeping(&[total]).1.scratch_bytes <= 8 * MATRIX_BYTES);
}

#[test]
fn a_chain_is_fused_through_reshapes() {
    let mut graph = Graph::default();
    let [x, y] = [(); 2].map(|()| graph.input(&MATRIX, false));
    let difference = graph.sub(x, y);
    let flat = graph.op(Prim::Reshape, &[difference], &[ROWS * COLUMNS]);
    let result = graph.exp(flat);
    assert_eq!(graph.kernels(&[result]), ["fused (131072,), 2 in, 1 out: sub, exp"]);
}

#[test]
fn a_matmul_ends_a_group_and_unused_ops_are_dropped() {
    let mut graph = Graph::default();
    let x = graph.input(&MATRIX, false);
    let before = graph.exp(x);
    let product = graph.times_square(before);
    graph.exp(product);
    let after = graph.sub(product, before);
    let expected = [
        "fused (131072,), 1 in, 1 out: exp",
        "matmul float32 1 x (512, 256) @ (256, 256)",
        "fused (131072,), 2 in, 1 out: sub",
    ];
    assert_eq!(graph.kernels(&[after]), expected);
}

#[test]
fn equal_reductions_are_computed_once() {
    let mut graph = Graph::default();
    let x = graph.input(&MATRIX, false);
    let [first, second] = [(); 2].map(|()| graph.sum(x, 0..1));
    let result = graph.sub(first, second);
    assert_eq!(graph.kernels(&[result]), ["fused (512, 256), 1 in, 0 out: reduce sum, sub"]);
}

#[test]
fn a_long_chain_is_cut_into_kernels_of_bounded_size() {
    let mut graph = Graph::default();
    let x = graph.input(&MATRIX, false);
    let result = (0..950).fold(x, |x, _| graph.exp(x));
    assert_eq!(graph.kernels(&[result]), ["fused (131072,), 1 in, 1 out: exp x95"; 10]);
}

#[test]
fn a_small_kernel_casts_a_broadcast_operand_for_itself() {
    let mut graph = Graph::default();
    let [x, narrow] = [graph.input(&MATRIX, false), graph.input(&[COLUMNS / 2], false)];
    let node = &mut graph.nodes[narrow as usize];
    (node.dtype, node.shape[0]) = (DType::BF16, COLUMNS);
    let wide = graph.op(Prim::Cast, &[narrow], &[COLUMNS]);
    let result = graph.sub(x, wide);
    assert_eq!(graph.kernels(&[result]).len(), 1);
}

#[test]
fn a_scatter_gathers_its_own_updates_and_sorts_its_indices_once() {
    let (mut graph, edges) = (Graph::default(), 100_000);
    let (mut x, zeros) = (graph.input(&MATRIX, false), graph.op(Prim::Full, &[], &MATRIX));
    let [from, to] = [(); 2].map(|()| graph.input(&[edges], false));
    [from, to].iter().for_each(|&indices| graph.nodes[indices as usize].dtype = DType::I32);
    let lookup = Some(weir_ir::Lookup::Indexing { op: "take", shape: MATRIX[..].into() }.into());
    for _ in 0..2 {
        let gather = Prim::Gather { batch: 0, lookup: lookup.clone() };
        let messages = graph.op(gather, &[x, from], &[edges, COLUMNS]);
        let scatter = Prim::Scatter { batch: 0, op: weir_ir::ScatterOp::Add, lookup: None };
        x = graph.op(scatter, &[zeros, messages, to], &MATRIX);
    }
    let kernels = graph.clone().kernels(&[x]);
    let scatters: Vec<_> = kernels.iter().filter(|name| name.starts_with("scatter")).collect();
    let first = "scatter add float32 (1, 100000, 256) of gathered rows";
    assert_eq!(scatters, [first, &format!("{first}, by an earlier sort")]);
    let (_, plan) = graph.keeping(&[x]);
    assert!(plan.faults.len() == 2 && plan.scratch_bytes < 2 * MATRIX_BYTES + 24 * edges);
}

#[test]
fn attention_joins_its_gradients_unless_one_is_read_apart() {
    use weir_ir::attention::{FAR, Scoring};
    const HEADS: [usize; 4] = [2, 3, 40, 8];
    let scoring = Scoring {
        scale: 1f64.to_bits(),
        window_right: 0,
        window_left: FAR,
        has_mask: false,
        has_sinks: false,
        has_mask_gradient: false,
    };
    let mut graph = Graph::default();
    let inputs = [(); 5].map(|()| graph.input(&HEADS, false));
    let (prim, inputs) = (Prim::AttentionGradients(scoring), inputs[..].into());
    let tuple = graph.add(NodeSource::Op { prim, inputs, scalar_count: 1 }, &[]);
    let parts = [0, 1, 2].map(|index| {
        let gradient = graph.op(Prim::Result { index }, &[tuple], &HEADS);
        let by_position = Prim::Transpose { axes: [0, 2, 1, 3][..].into() };
        let gradient = graph.op(by_position, &[gradient], &[2, 40, 3, 8]);
        graph.op(Prim::Reshape, &[gradient], &[2, 40, 24])
    });
    let whole = graph.op(Prim::Concatenate { axis: 2 }, &parts, &[2, 40, 72]);
    assert_eq!(graph.clone().kernels(&[whole]), ["attention backward float32 (2, 3, 40, 40)"]);
    assert_eq!(graph.kernels(&[whole, parts[1]]).len(), 2);
}
