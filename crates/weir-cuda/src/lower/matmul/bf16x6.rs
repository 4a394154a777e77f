//! Float32 products by BF16x6 emulation; see `gemm_bf16x6.cu`.

use super::product::{Product, Tile};
use super::{WIDENING_ROWS, float32, matrix_strides};
use crate::driver::abilities::Abilities;
use crate::kernels::{Body, File};
use crate::lower::arguments::Arguments;
use crate::lower::{Grid, Lowering, epilogue};
use weir_ir::kernel::{Fused, MatMul};
use weir_ir::shape::element_count;
use weir_ir::{DType, Result};

/// The side of the largest tiles. They must fill 9/16 of the waves that they take.
pub(super) const LARGE: usize = 128;
pub(super) const MEDIUM: usize = 64;

/// It needs `wgmma`, and fast float64 for extreme numbers. A shorter sum is as fast by FMAs.
pub(super) fn applies(matmul: &MatMul, gpu: Abilities) -> bool {
    gpu.has_wgmma() && gpu.has_fast_float64() && matmul.a.dtype == DType::F32 && matmul.k >= 64
}

/// The side of the tiles of `gemm_bf16x6`, if the product has enough of them.
pub(super) fn tile(matmul: &MatMul, gpu: Abilities) -> Option<usize> {
    let &MatMul { ref batch, m, n, k, .. } = matmul;
    let (elements, units) = (element_count(batch) * m * n, gpu.multiprocessors);
    let tiles = |side: usize| element_count(batch) * m.div_ceil(side) * n.div_ceil(side);
    if !applies(matmul, gpu) || k >= 1 << 30 {
        None
    } else if 16 * elements >= 9 * tiles(LARGE).next_multiple_of(units) * LARGE * LARGE {
        Some(LARGE)
    } else {
        (m > WIDENING_ROWS && n > 16 && 3 * tiles(MEDIUM) >= units).then_some(MEDIUM)
    }
}

impl Lowering<'_> {
    pub(super) fn gemm_bf16x6_small(&mut self, product: &Product) -> Result<()> {
        let (rows, columns) = (if product.m <= 8 { 8 } else { 16 }, 16);
        let tile = Tile { rows, columns, is_grouped: false };
        let (kind, arguments, tiles) = self.describe(std::slice::from_ref(product), tile)?;
        let instance = format!("gemm_bf16x6_small<{kind}, {rows}, {columns}>");
        let body = Body::Persistent { file: File::GemmBf16x6, instance, resident: 2 };
        self.launch(body, Grid::line(tiles * Grid::BLOCK), arguments);
        Ok(())
    }

    pub(super) fn gemm_bf16x6(&mut self, matmul: &MatMul, side: usize, epilogue: Option<Fused>) {
        let MatMul { batch, m, n, k, a, b, addend, out, .. } = matmul;
        let ([a_m, a_k], [b_k, b_n]) = (matrix_strides(a), matrix_strides(b));
        let (a_k_major, b_k_major) = (a_k == 1, b_n != 1);
        // Without an addend, the kernel ignores these.
        let (c, alpha, beta) = addend.as_ref().map_or((a, 0, 0), |d| (&d.c, d.alpha, d.beta));
        let [c_m, c_n] = matrix_strides(c);
        let tiles = m.div_ceil(side) * n.div_ceil(side);

        let mut arguments = Arguments::default();
        arguments.arg(a.address).arg(b.address).arg(c.address).arg(*out);
        arguments.size(*m).size(*n).size(*k);
        arguments.stride(if a_k_major { a_m } else { a_k });
        arguments.stride(if b_k_major { b_n } else { b_k });
        arguments.stride(c_m).stride(c_n).size(alpha as usize).size(beta as usize).divisor(tiles);
        for (dim, &length) in batch.iter().enumerate().rev() {
            arguments.divisor(length);
            arguments.stride(a.strides[dim]).stride(b.strides[dim]).stride(c.strides[dim]);
        }
        let (adds, rank, last) = (addend.is_some(), batch.len(), float32::epilogue_type(&epilogue));
        let instance = format!("gemm_bf16x6<{a_k_major}, {b_k_major}, {adds}, {rank}, {last}>");
        let grid = Grid { blocks: [element_count(batch) * tiles, 1], threads: [2 * side, 1] };
        // Two stages of 32 steps of K, for both operands, each number as three bfloat16s. Then the
        // tile's sums of whole spans.
        let bytes = 2 * 32 * 2 * side * 3 * 2 + side * side * 4;
        let resident = if side == LARGE { 1 } else { 2 };
        let body = Body::Persistent { file: File::GemmBf16x6, instance, resident };
        let body = epilogue::attach(body, epilogue, &mut arguments);
        self.launch_with_shared_memory(body, grid, bytes, arguments);
    }
}
