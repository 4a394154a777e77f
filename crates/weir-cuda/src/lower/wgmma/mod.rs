//! Large 16-bit products and convolutions with a fused epilogue, on Hopper; see `gemm_wgmma.cu`.

mod convolution;
mod matmul;

pub(super) use convolution::suits as suits_convolution;

use crate::kernels::{Body, File, type_name};
use crate::lower::arguments::Arguments;
use crate::lower::tensor_map::TensorMap;
use crate::lower::{Grid, Lowering, epilogue};
use weir_ir::kernel::{Arg, Kernel, WithEpilogue};

/// The steps of K in a stage.
const DEPTH: usize = 64;
const THREADS: usize = 5 * 128;
const BARRIER_BYTES: usize = 256;
const MAX_STAGES: usize = 8;
/// The epilogue's warps have registers for about this much.
const MAX_LOADED_BYTES: usize = 8;

/// A block's part of the result.
#[derive(Clone, Copy)]
struct Tile {
    rows: usize,
    columns: usize,
}

impl Tile {
    /// The fastest for a result of these sizes. All give the same bits.
    fn choose(m: usize, n: usize, multiprocessors: usize) -> Tile {
        // With the time that each takes, as measured. A small one loads more for its arithmetic.
        const TILES: [(usize, usize, usize); 5] =
            [(128, 256, 100), (256, 128, 102), (128, 128, 56), (256, 64, 78), (128, 64, 45)];
        let time = |&(rows, columns, time): &(usize, usize, usize)| {
            (m.div_ceil(rows) * n.div_ceil(columns)).div_ceil(multiprocessors) * time
        };
        let (rows, columns, _) = TILES.into_iter().min_by_key(time).unwrap_or(TILES[0]);
        Tile { rows, columns }
    }
}

/// The left operand: its map, and the type in `gemm_wgmma.cu` that walks it, with its arguments.
struct Left {
    map: TensorMap,
    kind: &'static str,
    arguments: Vec<isize>,
}

struct Operands {
    left: Left,
    weights: Arg,
    /// As they are stored.
    weights_shape: [usize; 2],
    weights_stride: usize,
    is_k_major: bool,
    /// The stages of one tile.
    steps: usize,
    bias: Option<Arg>,
}

pub(super) fn takes_epilogue(kernel: &WithEpilogue) -> bool {
    let producer_suits = match &kernel.producer {
        Kernel::MatMul(it) => matmul::suits(it),
        Kernel::Convolve(it) => convolution::suits(it),
        _ => false,
    };
    producer_suits && epilogue::is_light(kernel, MAX_LOADED_BYTES)
}

impl Lowering<'_> {
    pub(super) fn gemm_wgmma(&mut self, WithEpilogue { producer, epilogue }: WithEpilogue) {
        let (gpu, m, n) = (self.abilities, epilogue.dims[0], epilogue.dims[1]);
        let tile @ Tile { rows, columns } = Tile::choose(m, n, gpu.multiprocessors);
        let Operands { left, weights, weights_shape, weights_stride, is_k_major, steps, bias } =
            match &producer {
                Kernel::MatMul(it) => matmul::operands(it, tile),
                Kernel::Convolve(it) => convolution::operands(it, tile),
                _ => unreachable!("it takes no other epilogue"),
            };

        let (dtype, mut arguments) = (left.map.dtype, Arguments::default());
        let stored_rows = if is_k_major { columns } else { DEPTH };
        arguments.tensor_map(left.map);
        arguments.tensor_map(TensorMap::of_matrix(
            weights,
            dtype,
            weights_shape,
            weights_stride,
            stored_rows,
        ));
        left.arguments.into_iter().for_each(|number| _ = arguments.stride(number));
        arguments.size(m).size(n).size(steps);
        bias.into_iter().for_each(|bias| _ = arguments.arg(bias));

        let stage_bytes = 2 * DEPTH * (rows + columns);
        let other_bytes = 2 * rows * columns + BARRIER_BYTES;
        let stages = ((gpu.shared_bytes - other_bytes) / stage_bytes).min(MAX_STAGES);
        let (element, kind, has_bias) = (type_name(dtype), left.kind, bias.is_some());
        let gemm = format!(
            "WgmmaGemm<{element}, {kind}, {rows}, {columns}, {stages}, {is_k_major}, {has_bias}>"
        );
        let tiles = m.div_ceil(rows) * n.div_ceil(columns);
        let grid = Grid { blocks: [tiles.min(gpu.multiprocessors), 1], threads: [THREADS, 1] };
        let instance = format!("gemm_wgmma<{gemm}, FusedEpilogue<8>>");
        let body = Body::Persistent { file: File::GemmWgmma, instance, resident: 1 };
        let body = epilogue::attach(body, Some(epilogue), &mut arguments);
        self.launch_with_shared_memory(body, grid, stages * stage_bytes + other_bytes, arguments);
    }
}
