//! What each pass makes of small graphs. Values are tested through the Python API.

mod epilogue;
mod fuse;
mod guard;
mod layout;
mod memory;
mod schedule;
mod simplify;
mod tile_rows;

use crate::{Addresses, Graph, LiveOut, Location, Node, NodeId, NodeSource, Plan};
use weir_ir::kernel::Kernel;
use weir_ir::shape::{broadcast, contiguous_strides, element_count};
use weir_ir::{BinaryOp, DType, Prim, ReduceOp, Target, UnaryOp};

const ROWS: usize = 512;
const COLUMNS: usize = 256;
const MATRIX: [usize; 2] = [ROWS, COLUMNS];
const MATRIX_BYTES: usize = 4 * ROWS * COLUMNS;
const GPU: Target = Target {
    is_host: false,
    float64: true,
    fft_kernels: true,
    factorizations: true,
    custom_kernels: true,
    concurrent_kernels: true,
    sort_pass_per_byte: true,
    gather_in_scatter: true,
    attention_mask_gradient: true,
    joined_attention_gradients: true,
    shared_scatter_sort: true,
    bindings: usize::MAX,
    widening_matmul_rows: 0,
    takes_epilogue: None,
    row_tiling: None,
    max_attention_head_dim: 256,
    max_attention_length: 1 << 20,
};

impl Graph {
    fn add(&mut self, source: NodeSource, shape: &[usize]) -> NodeId {
        self.nodes.push(Node {
            source,
            shape: shape.into(),
            dtype: DType::F32,
            live_out: LiveOut::No,
            is_inner: false,
        });
        self.nodes.len() as NodeId - 1
    }

    fn input(&mut self, shape: &[usize], donated: bool) -> NodeId {
        let (strides, storage_bytes) = (contiguous_strides(shape), 4 * element_count(shape));
        self.add(NodeSource::Input { strides, storage_bytes, donated, may_fail: false }, shape)
    }

    fn op(&mut self, prim: Prim, inputs: &[NodeId], shape: &[usize]) -> NodeId {
        let scalar_count = match prim {
            Prim::Full => 1,
            Prim::Slice { .. } | Prim::SliceUpdate { .. } => shape.len() as u8,
            _ => 0,
        };
        self.add(NodeSource::Op { prim, inputs: inputs.into(), scalar_count }, shape)
    }

    fn shape(&self, node: NodeId) -> Vec<usize> {
        self.nodes[node as usize].shape.to_vec()
    }

    fn exp(&mut self, a: NodeId) -> NodeId {
        self.op(Prim::Unary(UnaryOp::Exp), &[a], &self.shape(a))
    }

    fn sub(&mut self, a: NodeId, b: NodeId) -> NodeId {
        let shape = broadcast(&self.shape(a), &self.shape(b)).unwrap();
        self.op(Prim::Binary(BinaryOp::Sub), &[a, b], &shape)
    }

    fn sum(&mut self, a: NodeId, axes: std::ops::Range<u8>) -> NodeId {
        let mut shape = self.shape(a);
        shape[axes.start.into()..axes.end.into()].fill(1);
        self.op(Prim::Reduce { op: ReduceOp::Sum, start: axes.start, end: axes.end }, &[a], &shape)
    }

    fn times_square(&mut self, a: NodeId) -> NodeId {
        let weights = self.input(&[COLUMNS, COLUMNS], false);
        self.op(Prim::MatMul, &[a, weights], &MATRIX)
    }

    fn matmul(&mut self, a: NodeId, b: NodeId) -> NodeId {
        self.op(Prim::MatMul, &[a, b], &[self.shape(a)[0], self.shape(b)[1]])
    }

    fn transposed(&mut self, a: NodeId) -> NodeId {
        let shape = self.shape(a);
        self.op(Prim::Transpose { axes: [1, 0][..].into() }, &[a], &[shape[1], shape[0]])
    }

    fn keeping(self, results: &[NodeId]) -> (Vec<Kernel>, Plan) {
        self.keeping_on(&GPU, results)
    }

    fn keeping_on(mut self, target: &Target, results: &[NodeId]) -> (Vec<Kernel>, Plan) {
        results.iter().for_each(|&node| self.nodes[node as usize].live_out = LiveOut::Yes);
        crate::plan(&self, target, usize::MAX)
    }

    fn kernels(self, results: &[NodeId]) -> Vec<String> {
        self.keeping(results).0.iter().map(Kernel::to_string).collect()
    }

    fn printed_after(&self, wanted: &str) -> String {
        let mut printed = String::new();
        crate::explain(self, &GPU, usize::MAX, &mut |pass, text| {
            printed += &if pass == wanted { text.to_string() } else { String::new() };
        });
        printed
    }
}

#[test]
fn each_pass_prints_what_it_has_made() {
    let mut graph = Graph::default();
    let x = graph.input(&[3], true);
    let y = graph.exp(x);
    graph.nodes[y as usize].live_out = LiveOut::Yes;
    for (pass, line) in [
        ("graph", "%0: float32 (3,) = donated input with strides [1]"),
        ("simplify", "%1: float32 (3,) = Unary(Exp) %0, live-out"),
        ("schedule", "%0 %1"),
        ("lower", "b1 = fused (3,), 1 in, 1 out: exp <- b0"),
        ("donate", "b1 is written over b0"),
        ("place", "%1 is in Input(0)"),
    ] {
        assert!(graph.printed_after(pass).contains(line), "{}", graph.printed_after(pass));
    }
}
