//! Large 16-bit products with a fused epilogue, on Hopper; see `gemm_wgmma.cu`.

use super::{ONE, matrix_strides, split_k};
use crate::kernels::{ANY_STRIDE, Body, type_name};
use crate::lower::arguments::Arguments;
use crate::lower::tensor_map::{Axis, TensorMap};
use crate::lower::{Grid, Lowering};
use weir_ir::epilogue::WithEpilogue;
use weir_ir::kernel::{Access, Addend, Fused, Kernel, MatMul, Op};
use weir_ir::shape::element_count;

/// A tile's rows, and the steps of K in a stage.
const ROWS: usize = 128;
const DEPTH: usize = 64;
/// Fewer results than this leave the device half empty with such tiles.
const MIN_ELEMENTS: usize = 1 << 22;
/// The epilogue's warps have registers for about this much.
const MAX_VALUES: usize = 64;
const MAX_LOADED_BYTES: usize = 8;

pub fn x(name: &str, default: usize) -> usize {
    std::env::var(format!("WEIR_X_{name}")).map_or(default, |it| it.parse().unwrap())
}

/// Whether `gemm_wgmma` can compute it in the order of summation that the product has alone.
pub fn takes_epilogue(kernel: &WithEpilogue) -> bool {
    let WithEpilogue { producer: Kernel::MatMul(matmul), epilogue } = kernel else { return false };
    let &MatMul { ref batch, m, n, k, ref a, ref b, ref addend, .. } = matmul;
    let ([a_m, a_k], [b_k, b_n]) = (matrix_strides(a), matrix_strides(b));
    let is_bias = |addend: &Addend| {
        matrix_strides(&addend.c) == [0, 1] && [addend.alpha, addend.beta] == [ONE; 2]
    };
    let product_suits = a.dtype.size() == 2
        && element_count(batch) == 1
        && a_k == 1
        && [a_m, b_k.max(b_n)].iter().all(|&stride| TensorMap::takes_stride(stride, a.dtype))
        && m.min(n).min(k) >= 64
        && m.max(n).max(k) < 1 << 30
        && (x("MIN", MIN_ELEMENTS)..1 << 40).contains(&(m * n))
        && n.is_multiple_of(8)
        && k.is_multiple_of(16)
        && split_k(matmul).is_none()
        && addend.as_ref().is_none_or(is_bias);

    let loaded_bytes = |from: &Access| match from.strides[1] {
        0 => 1,
        1 => from.dtype.size(),
        _ => MAX_LOADED_BYTES + 1,
    };
    let is_plain = |op: &Op| !matches!(op, Op::Coordinate(strides) if strides[1] as usize > 1);
    product_suits
        && epilogue.values.len() <= MAX_VALUES
        && epilogue
            .values
            .iter()
            .all(|value| value.dtype.size() <= 4 || matches!(value.op, Op::Scalar(_)))
        && epilogue.values.iter().all(|value| is_plain(&value.op))
        && kernel.loads().map(loaded_bytes).sum::<usize>() <= MAX_LOADED_BYTES
        && epilogue.stores.iter().all(|store| store.to.strides[1] == 1)
}

impl Lowering<'_> {
    pub(in crate::lower) fn gemm_wgmma(&mut self, kernel: WithEpilogue) {
        let WithEpilogue { producer: Kernel::MatMul(matmul), mut epilogue } = kernel else {
            unreachable!("only a matmul takes an epilogue")
        };
        let (MatMul { m, n, k, a, b, addend, .. }, gpu) = (matmul, self.abilities);
        let cluster = x("CLUSTER", 2);
        let columns = x("COLUMNS", 192);
        let threads = x("THREADS", 640);
        let instruction = if threads == 512 { 192 } else { 128 };
        let (stage_bytes, result_bytes) = (2 * DEPTH * (ROWS + columns), 2 * ROWS * columns);
        let stages = (gpu.shared_bytes - result_bytes - 256) / stage_bytes;

        let map = |access: &Access, [across, down]: [usize; 2], stride: isize, tile| {
            let axes = vec![
                Axis { length: across, stride: 1, tile: 64 },
                Axis { length: down, stride: stride as usize, tile },
            ];
            TensorMap { address: access.address, dtype: access.dtype, axes, is_written: false }
        };
        let ([b_k, b_n], mut arguments) = (matrix_strides(&b), Arguments::default());
        let is_k_major = b_n != 1;
        arguments.tensor_map(map(&a, [k, m], matrix_strides(&a)[0], ROWS));
        arguments.tensor_map(match is_k_major {
            true => map(&b, [k, n], b_n, columns / cluster),
            false => map(&b, [n, k], b_k, DEPTH / cluster),
        });
        arguments.size(m).size(n).size(k.div_ceil(DEPTH));
        addend.iter().for_each(|addend| _ = arguments.arg(addend.c.address));
        take_arguments(&mut epilogue, &mut arguments);

        let (element, has_bias) = (type_name(a.dtype), addend.is_some());
        let gemm = format!(
            "WgmmaGemm<{element}, {columns}, {stages}, {cluster}, {is_k_major}, {has_bias}, {instruction}>"
        );
        let tiles = m.div_ceil(ROWS * cluster) * n.div_ceil(columns);
        let blocks = cluster * tiles.min(gpu.multiprocessors / cluster);
        let grid = Grid { blocks: [blocks, 1], threads: [threads, 1] };
        let body = Body::WithEpilogue { gemm, cluster: cluster as u32, epilogue };
        self.launch_with_shared_memory(
            body,
            grid,
            stages * stage_bytes + result_bytes + 256,
            arguments,
        );
    }
}

/// Moves an epilogue's numbers into arguments, so that its code serves every size.
fn take_arguments(epilogue: &mut Fused, arguments: &mut Arguments) {
    let mut take = |arg: Option<&mut u32>, strides: &mut [isize]| {
        arg.into_iter().for_each(|arg| _ = arguments.arg(std::mem::take(arg)));
        if let Some(down) = strides.first_mut().filter(|down| **down != 0) {
            arguments.stride(std::mem::replace(down, ANY_STRIDE));
        }
    };
    epilogue.dims.fill(0);
    epilogue.values[0].op = Op::Scalar(0);
    for value in &mut epilogue.values[1..] {
        match &mut value.op {
            Op::Scalar(arg) => take(Some(arg), &mut []),
            Op::Load(from) => take(Some(&mut from.address), &mut from.strides),
            Op::Coordinate(strides) => take(None, strides),
            _ => {}
        }
    }
    for store in &mut epilogue.stores {
        take(Some(&mut store.to.address), &mut store.to.strides);
    }
}
