//! Products: dense, quantized and gathered.
//!
//! They keep the rule in [`weir_ir::kernel`]. The dtype, the weights' shape and the card pick a line
//! of this table, and so an order of summation. The rows pick only among that line's kernels.
//!
//! | Product | Order | Kernels |
//! | --- | --- | --- |
//! | Tiny or very thin dense weights | A reduction's | Fused |
//! | Float64 and complex | The library's | One cuBLASLt algorithm for all batches |
//! | 16-bit floats on tensor cores | One chain of MMAs | `gemm_mma`; on Hopper also cuBLASLt, and `gemm_wgmma` with an epilogue |
//! | Dense float32 on Hopper | Runs of BF16x6 | `gemm_bf16x6`, `gemm_bf16x6_small` |
//! | The rest | Runs of FMAs | `gemv_fma`, `gemm_fma` |
//!
//! The GEMMs for float32 also take an epilogue: see `float32.rs`.
//!
//! Split-K: where K is very long for the weights' width, `split_k` first cuts it into parts.
//! A column-major left operand, as in a weight's gradient, skips the table: see
//! `matmul_in_any_order`.

mod bf16x6;
pub(super) mod float32;
mod fma;
mod gathered;
mod library;
mod mma;
mod product;
mod reduction;
mod tiling;

pub use library::{Choice, Gemm, MatrixLayout};
pub(super) use mma::Siblings;
pub(super) use reduction::takes_epilogue as reduction_takes_epilogue;

use super::Lowering;
use product::Product;
use weir_ir::kernel::{Access, MatMul};
use weir_ir::shape::element_count;
use weir_ir::{DType, Result};

/// The most rows for which 16-bit weights are widened as they are read. `gemm_bf16x6`, which cannot do
/// that, takes only more.
pub const WIDENING_ROWS: usize = 32;

pub(super) const ONE: u64 = 1f64.to_bits();

/// The strides of the rows and the columns.
pub(super) fn matrix_strides(access: &Access) -> [isize; 2] {
    let rank = access.strides.len();
    [access.strides[rank - 2], access.strides[rank - 1]]
}

/// The length of each part of K, if it is split. The partial sums take an eighth of the memory of the
/// left operand at most.
pub(super) fn split_k(&MatMul { n, k, .. }: &MatMul) -> Option<usize> {
    (k >= 128 * n.max(64)).then(|| (16 * n).next_multiple_of(2048))
}

impl Lowering<'_> {
    pub(super) fn matmul(&mut self, matmul: MatMul) -> Result<()> {
        let (gpu, dtype, part) = (self.abilities, matmul.a.dtype, split_k(&matmul));
        if matrix_strides(&matmul.a)[1] != 1 {
            return self.matmul_in_any_order(matmul);
        } else if reduction::suits_weights(&matmul) {
            self.matmul_by_reduction(&matmul);
        } else if dtype.accumulator() != DType::F32 {
            let rows = if part.is_some() { matmul.n.max(64) } else { 4096 };
            let choice = Choice::AsFor { rows, allows_split_k: part.is_some() };
            if !self.matmul_by_library(&matmul, choice)? {
                self.matmul_by_reduction(&matmul);
            }
        } else if let Some(part) = part {
            let parts = matmul.k.div_ceil(part);
            let out =
                self.temporary(element_count(&matmul.batch) * matmul.m * parts * matmul.n * 4);
            let product =
                Product { part: Some(part), addend: None, out, ..Product::dense(&matmul) };
            self.dense_product(&matmul, product)?;
            self.sum_parts(&matmul, out, parts);
        } else if let Some(side) = bf16x6::tile(&matmul, gpu) {
            self.gemm_bf16x6(&matmul, side, None);
        } else if !self.mma_by_library(&matmul)? {
            self.dense_product(&matmul, Product::dense(&matmul))?;
        }
        Ok(())
    }

    /// The fastest way, whose order may follow from all of the sizes.
    pub(super) fn matmul_in_any_order(&mut self, matmul: MatMul) -> Result<()> {
        if bf16x6::tile(&matmul, self.abilities) == Some(bf16x6::LARGE) {
            self.gemm_bf16x6(&matmul, bf16x6::LARGE, None);
        } else if reduction::suits_whole(&matmul)
            || !self.matmul_by_library(&matmul, Choice::Fastest)?
        {
            self.matmul_by_reduction(&matmul);
        }
        Ok(())
    }

    fn dense_product(&mut self, matmul: &MatMul, product: Product) -> Result<()> {
        if bf16x6::applies(matmul, self.abilities) {
            self.gemm_bf16x6_small(&product)
        } else {
            self.product(product)
        }
    }

    fn product(&mut self, product: Product) -> Result<()> {
        if self.abilities.has_mma_for(product.dtype) {
            self.gemm_mma(product)
        } else {
            self.product_by_fma(&product)
        }
    }
}
