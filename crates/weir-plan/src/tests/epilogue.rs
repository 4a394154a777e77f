//! Which elementwise kernels join a product, after it or before.

use super::*;

const TAKES_ALL: Target = Target { takes_epilogue: Some(|_| true), ..GPU };
const PRODUCT: &str = "matmul float32 1 x (512, 256) @ (256, 256)";

/// The kernels, with `*` for the product.
fn kernels(graph: Graph, results: &[NodeId]) -> Vec<String> {
    let (kernels, _) = graph.keeping_on(&TAKES_ALL, results);
    kernels.iter().map(|kernel| kernel.to_string().replace(PRODUCT, "*")).collect()
}

fn product() -> (Graph, NodeId) {
    let mut graph = Graph::default();
    let x = graph.input(&MATRIX, false);
    let product = graph.times_square(x);
    (graph, product)
}

#[test]
fn a_product_that_only_its_epilogue_reads_has_no_memory() {
    let (mut graph, product) = product();
    let bias = graph.input(&[COLUMNS], false);
    let shifted = graph.sub(product, bias);
    let result = graph.exp(shifted);
    assert_eq!(
        kernels(graph.clone(), &[result]),
        ["*, then fused (512, 256), 2 in, 1 out: sub, exp"]
    );
    assert_eq!(graph.keeping_on(&TAKES_ALL, &[result]).1.bytes(), MATRIX_BYTES);
}

#[test]
fn a_product_that_is_needed_later_is_stored_too() {
    for is_result in [false, true] {
        let (mut graph, product) = product();
        let result = graph.exp(product);
        let other = if is_result { product } else { graph.times_square(product) };
        let kernels = kernels(graph, &[result, other]);
        assert_eq!(kernels[0], "*, then fused (512, 256), 1 in, 2 out: exp");
    }
}

#[test]
fn the_target_may_refuse() {
    let (mut graph, product) = product();
    let result = graph.exp(product);
    let target = Target { takes_epilogue: Some(|_| false), ..GPU };
    assert_eq!(graph.keeping_on(&target, &[result]).0.len(), 2);
}

#[test]
fn an_op_on_two_products_joins_the_later() {
    let (mut graph, first) = product();
    let second = graph.times_square(0);
    let result = graph.sub(first, second);
    assert_eq!(kernels(graph, &[result]), ["*", "*, then fused (512, 256), 2 in, 1 out: sub"]);
}

#[test]
fn what_the_epilogue_loads_is_made_before_the_product() {
    let (mut graph, product) = product();
    let other = graph.input(&MATRIX, false);
    let totals = graph.sum(other, 0..1);
    let result = graph.sub(product, totals);
    let kernels = kernels(graph, &[result]);
    assert!(kernels.len() == 2 && kernels[0].ends_with("reduce sum"), "{kernels:?}");
    assert_eq!(kernels[1], "*, then fused (512, 256), 2 in, 1 out: sub");
}

#[test]
fn a_residual_is_overwritten_unless_it_is_an_operand() {
    for (is_operand, buffer) in [(false, Location::Input(0)), (true, Location::New(0))] {
        let mut graph = Graph::default();
        let residual = graph.input(&MATRIX, true);
        let x = if is_operand { residual } else { graph.input(&MATRIX, false) };
        let product = graph.times_square(x);
        let result = graph.sub(residual, product);
        let (kernels, plan) = graph.keeping_on(&TAKES_ALL, &[result]);
        assert_eq!((kernels.len(), plan.results[0].buffer), (1, buffer));
    }
}

#[test]
fn an_update_of_weights_stays_after_their_last_reader() {
    let mut graph = Graph::default();
    let weights = graph.input(&[COLUMNS, COLUMNS], true);
    let [x, slopes] = [(); 2].map(|()| graph.input(&MATRIX, false));
    let turned = graph.transposed(x);
    let gradient = graph.matmul(turned, slopes);
    let of_x = graph.matmul(slopes, weights);
    let updated = graph.sub(weights, gradient);
    let (kernels, plan) = graph.keeping_on(&TAKES_ALL, &[of_x, updated]);
    assert!(matches!(kernels[..], [Kernel::MatMul(_), Kernel::WithEpilogue(_)]));
    assert_eq!(plan.results[1].buffer, Location::Input(0));
}

#[test]
fn readers_that_need_more_than_one_element_stay_apart() {
    let readers: [fn(&mut Graph, NodeId) -> NodeId; 5] = [
        |graph, product| graph.sum(product, 1..2),
        |graph, product| {
            let totals = graph.sum(product, 0..1);
            graph.sub(product, totals)
        },
        |graph, product| {
            let half = graph.op(Prim::Slice { steps: [1, 1][..].into() }, &[product], &[ROWS, 128]);
            graph.exp(half)
        },
        |graph, product| {
            let row = graph.op(Prim::Slice { steps: [1, 1][..].into() }, &[product], &[1, COLUMNS]);
            graph.sub(product, row)
        },
        |graph, product| {
            let next = graph.times_square(product);
            let totals = graph.sum(next, 0..1);
            graph.sub(product, totals)
        },
    ];
    for (index, reader) in readers.into_iter().enumerate() {
        let (mut graph, product) = product();
        let result = reader(&mut graph, product);
        let kernels = kernels(graph, &[result]);
        assert!(kernels.iter().all(|it| !it.contains("then")), "reader {index}: {kernels:?}");
    }
}

/// The kernels of a product whose weights are cast from bfloat16.
fn with_cast_weights(rows: usize, is_kept: bool, target: &Target) -> Vec<Kernel> {
    let mut graph = Graph::default();
    let (x, narrow) = (graph.input(&[rows, COLUMNS], false), graph.input(&MATRIX, false));
    graph.nodes[narrow as usize].dtype = DType::BF16;
    let wide = graph.op(Prim::Cast, &[narrow], &MATRIX);
    let weights = graph.transposed(wide);
    let product = graph.matmul(x, weights);
    graph.keeping_on(target, &[product, if is_kept { wide } else { product }]).0
}

#[test]
fn only_a_product_of_few_rows_widens_weights_that_nothing_else_reads() {
    let target = Target { widening_matmul_rows: 8, ..GPU };
    let kernels = with_cast_weights(8, false, &target);
    assert!(matches!(&kernels[..], [Kernel::MatMul(it)] if it.b.dtype == DType::BF16));
    for (rows, is_kept, target) in [(9, false, &target), (8, true, &target), (1, false, &GPU)] {
        let kernels = with_cast_weights(rows, is_kept, target);
        assert!(matches!(&kernels[..], [_, Kernel::MatMul(it)] if it.b.dtype == DType::F32));
    }
}
