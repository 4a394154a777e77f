//! The peepholes.

use super::*;

#[test]
fn the_gradient_of_a_relu_reads_its_result() {
    let mut graph = Graph::default();
    let (mut x, zero) = (graph.input(&MATRIX, false), graph.op(Prim::Full, &[], &[]));
    let mut layers = Vec::new();
    for _ in 0..20 {
        let product = graph.times_square(x);
        x = graph.op(Prim::Binary(BinaryOp::Max), &[product, zero], &MATRIX);
        layers.push([product, x]);
    }
    for &[product, result] in layers.iter().rev() {
        let mask = graph.op(Prim::Binary(BinaryOp::Lt), &[zero, product], &MATRIX);
        let masked = graph.op(Prim::Select, &[mask, x, result], &MATRIX);
        x = graph.times_square(masked);
    }
    assert!(graph.keeping(&[x]).1.scratch_bytes <= 22 * MATRIX_BYTES);
}

#[test]
fn the_mask_of_a_relu_is_computed_again_if_its_input_can_be() {
    for (has_residual, expected) in [(false, "Binary(Lt) %0 %4"), (true, "Binary(Lt) %0 %5")] {
        let mut graph = Graph::default();
        let zero = graph.op(Prim::Full, &[], &[]);
        let x = graph.input(&MATRIX, false);
        let other = graph.input(if has_residual { &MATRIX } else { &[COLUMNS] }, false);
        let x = graph.exp(x);
        let input = graph.sub(x, other);
        graph.op(Prim::Binary(BinaryOp::Max), &[input, zero], &MATRIX);
        graph.op(Prim::Binary(BinaryOp::Lt), &[zero, input], &MATRIX);
        let printed = graph.printed_after("simplify");
        assert!(printed.contains(expected), "{printed}");
    }
}

#[test]
fn a_gather_goes_before_a_cast_and_keeps_its_scalars_and_its_fault() {
    let mut graph = Graph::default();
    let (x, indices) = (graph.input(&MATRIX, false), graph.input(&[3], false));
    graph.nodes[x as usize].dtype = DType::I32;
    graph.nodes[indices as usize].dtype = DType::U32;
    let cast = graph.op(Prim::Cast, &[x], &MATRIX);
    let tail = graph.op(Prim::Slice { steps: [1, 1][..].into() }, &[cast], &[ROWS - 5, COLUMNS]);
    let lookup = Some(weir_ir::Lookup::Indexing { op: "take", shape: MATRIX[..].into() }.into());
    let rows = graph.op(Prim::Gather { batch: 0, lookup }, &[tail, indices], &[3, COLUMNS]);
    let expected = ["gather int32 (3,) of (256,)", "fused (768,), 1 in, 1 out: as float32"];
    assert_eq!(graph.clone().kernels(&[rows]), expected);

    let (kernels, plan) = graph.keeping(&[rows]);
    assert_eq!((plan.faults[0].node, plan.results[0].node), (rows, rows));
    let Kernel::Gather(gather) = &kernels[0] else { panic!("the gather comes first") };
    let addresses = Addresses {
        inputs: &[1 << 20, 0],
        new_buffers: &[0],
        scratch: &[(0, 0)],
        faults: 0,
        imports: &[],
    };
    let source = plan.args(&[5, 0], &addresses)[gather.source.address as usize];
    assert_eq!(source, (1 << 20) + 5 * 4 * COLUMNS as u64);
}
