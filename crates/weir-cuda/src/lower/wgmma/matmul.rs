//! Dense matmuls as `gemm_wgmma` takes them.

use super::{DEPTH, Left, Operands, Tile};
use crate::lower::matmul::{ONE, matrix_strides, split_k};
use crate::lower::tensor_map::TensorMap;
use weir_ir::kernel::{Addend, MatMul};
use weir_ir::shape::element_count;

/// Fewer results than this leave the device half empty with such tiles.
const MIN_ELEMENTS: usize = 1 << 22;

/// Whether the kernel can compute it, in the order of summation that it has without an epilogue.
pub(super) fn suits(matmul: &MatMul) -> bool {
    let &MatMul { ref batch, m, n, k, ref a, ref b, ref addend, .. } = matmul;
    let ([a_m, a_k], [b_k, b_n]) = (matrix_strides(a), matrix_strides(b));
    let is_bias = |addend: &Addend| {
        matrix_strides(&addend.c) == [0, 1] && [addend.alpha, addend.beta] == [ONE; 2]
    };
    a.dtype.size() == 2
        && element_count(batch) == 1
        && a_k == 1
        && [a_m, b_k.max(b_n)].iter().all(|&stride| TensorMap::takes_stride(stride, a.dtype))
        && m.min(n).min(k) >= 64
        && m.max(n).max(k) < 1 << 30
        && (MIN_ELEMENTS..1 << 40).contains(&(m * n))
        && n.is_multiple_of(8)
        && k.is_multiple_of(16)
        && split_k(matmul).is_none()
        && addend.as_ref().is_none_or(is_bias)
}

pub(super) fn operands(matmul: &MatMul, tile: Tile) -> Operands {
    let &MatMul { m, n, k, ref a, ref b, ref addend, .. } = matmul;
    let [b_k, b_n] = matrix_strides(b);
    let map =
        TensorMap::of_matrix(a.address, a.dtype, [m, k], matrix_strides(a)[0] as usize, tile.rows);
    let is_k_major = b_n != 1;
    Operands {
        left: Left { map, kind: "MatrixRows", arguments: vec![k as isize] },
        weights: b.address,
        weights_shape: if is_k_major { [n, k] } else { [k, n] },
        weights_stride: b_k.max(b_n) as usize,
        is_k_major,
        steps: k.div_ceil(DEPTH),
        bias: addend.as_ref().map(|addend| addend.c.address),
    }
}
