//! Which products run a few rows at a time.

use super::*;
use weir_ir::RowTiling;

const TILING: Target =
    Target { row_tiling: Some(RowTiling { min_bytes: 8 << 20, rows: 512 }), ..GPU };
const WIDE: usize = 2048;

/// Features, weights and their product.
fn logits(graph: &mut Graph, [rows, k, n]: [usize; 3]) -> [NodeId; 3] {
    let (x, w) = (graph.input(&[rows, k], false), graph.input(&[k, n], false));
    [x, w, graph.matmul(x, w)]
}

/// A loss for each row, and the gradients of the features and the weights.
fn step(graph: &mut Graph, [x, w, logits]: [NodeId; 3]) -> [NodeId; 3] {
    let losses = graph.sum(logits, 1..2);
    let slopes = graph.sub(logits, losses);
    let [x, w] = [x, w].map(|it| graph.transposed(it));
    [losses, graph.matmul(slopes, w), graph.matmul(x, slopes)]
}

/// The rows of each product that is `WIDE` and has a row-major left operand.
fn heights(kernels: &[Kernel]) -> Vec<usize> {
    let height = |kernel: &Kernel| match kernel {
        Kernel::MatMul(it) if it.n == WIDE && it.a.strides[1] == 1 => Some(it.m),
        _ => None,
    };
    kernels.iter().filter_map(height).collect()
}

/// For each product that sums over rows: how many, its dtype, and whether it adds to its result.
fn sums(kernels: &[Kernel]) -> Vec<(usize, DType, bool)> {
    let sum = |kernel: &Kernel| match kernel {
        Kernel::MatMul(it) if it.a.strides[1] != 1 => {
            Some((it.k, it.dtype, it.addend.as_ref().is_some_and(|c| c.c.address == it.out)))
        }
        _ => None,
    };
    kernels.iter().filter_map(sum).collect()
}

#[test]
fn a_step_holds_one_tile_of_logits() {
    let mut graph = Graph::default();
    let nodes = logits(&mut graph, [2100, 16, WIDE]);
    let results = step(&mut graph, nodes);
    let (kernels, plan) = graph.keeping_on(&TILING, &results);
    assert_eq!(heights(&kernels), [256, 512, 512, 512, 308]);
    assert_eq!(kernels.len(), 5 * 4);
    assert!(plan.scratch_bytes <= 2 * 512 * WIDE * 4, "{}", plan.scratch_bytes);
}

#[test]
fn tiles_are_whole_units_and_never_too_tall() {
    for rows in [1024, 1025, 1279, 1281, 1535, 1537, 5000] {
        let mut graph = Graph::default();
        let [.., product] = logits(&mut graph, [rows, 16, WIDE]);
        let losses = graph.sum(product, 1..2);
        let heights = heights(&graph.keeping_on(&TILING, &[losses]).0);
        assert_eq!(heights.iter().sum::<usize>(), rows);
        assert!(heights.iter().all(|height| (256..=512).contains(height)), "{heights:?}");
        assert!(heights.iter().rev().skip(1).all(|height| height % 256 == 0), "{heights:?}");
    }
}

#[test]
fn short_rows_make_tall_tiles() {
    let mut graph = Graph::default();
    let [.., product] = logits(&mut graph, [1 << 17, 2, 16]);
    let losses = graph.sum(product, 1..2);
    assert_eq!(graph.keeping_on(&TILING, &[losses]).0.len(), 16 * 2);
}

#[test]
fn the_weights_gradient_has_the_same_tiles_if_the_logits_are_kept() {
    let [tiled, kept] = [false, true].map(|keeps_logits| {
        let mut graph = Graph::default();
        let nodes = logits(&mut graph, [2100, 16, WIDE]);
        let mut results = step(&mut graph, nodes).to_vec();
        results.extend(keeps_logits.then_some(nodes[2]));
        graph.keeping_on(&TILING, &results).0
    });
    assert_eq!(heights(&kept), [2100]);
    assert_eq!(sums(&kept), sums(&tiled));
    let adds: Vec<_> = sums(&tiled).iter().map(|sum| sum.2).collect();
    assert_eq!(adds, [false, true, true, true, true]);
}

#[test]
fn a_gradient_in_16_bits_is_summed_in_float32_and_rounded_once() {
    let mut graph = Graph::default();
    let [slopes, x] = [WIDE, 16].map(|width| graph.input(&[2048, width], false));
    let turned = graph.transposed(slopes);
    let gradient = graph.matmul(turned, x);
    graph.nodes.iter_mut().for_each(|node| node.dtype = DType::BF16);
    let (kernels, _) = graph.keeping_on(&TILING, &[gradient]);
    assert_eq!(sums(&kernels), [false, true, true, true].map(|adds| (512, DType::F32, adds)));
    assert_eq!(kernels[4].to_string(), "fused (32768,), 1 in, 1 out: as bfloat16");
}

#[test]
fn small_short_and_narrow_products_stay_whole() {
    for sizes in [[1024, 16, WIDE - 1], [1023, 16, 4 * WIDE], [2048, WIDE / 4, WIDE]] {
        let mut graph = Graph::default();
        let nodes = logits(&mut graph, sizes);
        let results = step(&mut graph, nodes);
        assert_eq!(graph.keeping_on(&TILING, &results).0.len(), 4, "{sizes:?}");
    }
}

#[test]
fn a_reader_that_mixes_rows_keeps_the_product_whole() {
    let readers: [fn(&mut Graph, NodeId) -> NodeId; 4] = [
        |graph, product| graph.sum(product, 0..1),
        |graph, product| {
            let turned = graph.transposed(product);
            let difference = graph.sub(product, turned);
            graph.sum(difference, 1..2)
        },
        |graph, product| {
            let row = graph.op(Prim::Slice { steps: [1, 1][..].into() }, &[product], &[1, WIDE]);
            let difference = graph.sub(product, row);
            graph.sum(difference, 1..2)
        },
        // The total needs every tile, and every tile needs the total.
        |graph, product| {
            let losses = graph.sum(product, 1..2);
            let total = graph.sum(losses, 0..1);
            let difference = graph.sub(product, total);
            graph.sum(difference, 1..2)
        },
    ];
    for (index, reader) in readers.into_iter().enumerate() {
        let mut graph = Graph::default();
        let [.., product] = logits(&mut graph, [WIDE, 16, WIDE]);
        let result = reader(&mut graph, product);
        assert_eq!(heights(&graph.keeping_on(&TILING, &[result]).0), [WIDE], "reader {index}");
    }
}
