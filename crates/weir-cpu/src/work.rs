//! How long kernels take on a CPU.

use crate::linalg::MAX_KEPT_LENGTH;
use weir_ir::kernel::{Fused, Kernel, Op, Value};
use weir_ir::linalg::{LinalgCall, LinalgOp};
use weir_ir::shape::element_count;
use weir_ir::{BinaryOp, DType, ScanOp};

/// See [`weir_ir::backend::Backend::work`]. It errs on the long side, since a kernel that seems
/// short runs where no signal can stop it.
pub fn work(kernel: &Kernel) -> u64 {
    // A CPU has no tensor cores, and half as many lanes for float64.
    let arithmetic = |dtype: DType| match dtype {
        DType::F32 => 1,
        DType::F64 => 2,
        _ => 8,
    };
    let factor = match kernel {
        Kernel::Fused(fused) => return of_fused(fused),
        Kernel::WithEpilogue(it) => {
            return work(&it.producer).saturating_add(of_fused(&it.epilogue));
        }
        Kernel::MatMul(matmul) => arithmetic(matmul.a.dtype),
        Kernel::Convolve(convolve) => 2 * arithmetic(convolve.dtype),
        Kernel::Attention(attention) => arithmetic(attention.q.dtype),
        Kernel::Scan(scan) if scan.op == ScanOp::LogAddExp => 32,
        // Its twiddle factors are made as it runs.
        Kernel::Linalg(LinalgCall { op: LinalgOp::Fft { length, .. }, .. })
            if *length > MAX_KEPT_LENGTH =>
        {
            128
        }
        _ => 8,
    };
    kernel.work().saturating_mul(factor)
}

fn of_fused(fused: &Fused) -> u64 {
    let each = fused.values.iter().map(cost).sum::<u64>() + 8;
    (element_count(&fused.dims) as u64).saturating_mul(each)
}

fn cost(value: &Value) -> u64 {
    use BinaryOp::{Atan2, FloorDiv, LogAddExp, Pow, Rem};
    match value.op {
        Op::Unary(..) if matches!(value.dtype, DType::F64 | DType::C64) => 128,
        Op::Binary(Pow | FloorDiv | Rem | Atan2 | LogAddExp, ..) => 128,
        Op::Unary(..) | Op::RandomWord(..) => 16,
        Op::Load(_) => 4,
        _ => 1,
    }
}
