//! Large float32 products with a fused epilogue, which `gemm_bf16x6` and `gemm_fma` both take.

use super::product::Product;
use super::{bf16x6, matrix_strides, reduction, split_k};
use crate::lower::{Lowering, epilogue};
use weir_ir::kernel::{Fused, Kernel, MatMul, WithEpilogue};
use weir_ir::shape::element_count;
use weir_ir::{DType, Result};

/// A smaller result is still in L2 for the next kernel, which costs less to compile than a GEMM.
const MIN_ELEMENTS: usize = 1 << 20;
/// The neighbours that a thread has.
const LANES: usize = 4;
/// A thread loads this much for each of its elements in eight rows at once.
const MAX_LOADED_BYTES: usize = 16;

/// Whether these kernels compute it, in the order of summation that it has without an epilogue.
pub(in crate::lower) fn takes_epilogue(kernel: &WithEpilogue) -> bool {
    let Kernel::MatMul(matmul @ MatMul { batch, m, n, k, a, b, .. }) = &kernel.producer else {
        return false;
    };
    let rows = element_count(batch) * m;
    [a.dtype, b.dtype] == [DType::F32; 2]
        && matrix_strides(a)[1] == 1
        && !reduction::suits_weights(matmul)
        && split_k(matmul).is_none()
        && *m.min(n) > 32
        && rows.max(*n).max(*k) < 1 << 30
        && rows * n >= MIN_ELEMENTS
        && n.is_multiple_of(LANES)
        && epilogue::is_light(kernel, MAX_LOADED_BYTES)
}

/// The kernels' last template argument.
pub(super) fn epilogue_type(epilogue: &Option<Fused>) -> String {
    if epilogue.is_some() { format!("FusedEpilogue<{LANES}>") } else { "void".into() }
}

impl Lowering<'_> {
    pub(in crate::lower) fn float32_with_epilogue(
        &mut self,
        matmul: MatMul,
        epilogue: Fused,
    ) -> Result<()> {
        // The product has no memory.
        let matmul = MatMul { out: self.constant(0), ..matmul };
        if !bf16x6::applies(&matmul, self.abilities) {
            return self.gemm_fma(&Product::dense(&matmul), Some(epilogue));
        }
        let side = bf16x6::tile(&matmul, self.abilities).unwrap_or(bf16x6::MEDIUM);
        self.gemm_bf16x6(&matmul, side, Some(epilogue));
        Ok(())
    }
}
