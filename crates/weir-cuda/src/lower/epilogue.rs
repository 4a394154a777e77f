//! Which products and convolutions take an epilogue, and which kernel runs it.

use super::arguments::Arguments;
use super::matmul::{float32, reduction_takes_epilogue};
use super::{Lowering, wgmma};
use crate::driver::abilities::Abilities;
use crate::kernels::{ANY_STRIDE, Body};
use weir_ir::kernel::{Access, Arg, Fused, Kernel, Op, Value, WithEpilogue};
use weir_ir::{DType, Result};

/// A GEMM's threads have registers for about this many.
const MAX_VALUES: usize = 64;

/// See [`weir_ir::Target::takes_epilogue`].
pub fn takes_epilogue(gpu: Abilities) -> fn(&WithEpilogue) -> bool {
    fn on_any_card(kernel: &WithEpilogue) -> bool {
        reduction_takes_epilogue(kernel) || float32::takes_epilogue(kernel)
    }
    if gpu.has_wgmma() { |it| on_any_card(it) || wgmma::takes_epilogue(it) } else { on_any_card }
}

impl Lowering<'_> {
    pub(super) fn with_epilogue(&mut self, kernel: WithEpilogue) -> Result<()> {
        match kernel.producer {
            Kernel::MatMul(ref matmul) if reduction_takes_epilogue(&kernel) => {
                self.reduce_products(matmul, Some(&kernel.epilogue))
            }
            Kernel::MatMul(matmul) if matmul.dtype == DType::F32 => {
                self.float32_with_epilogue(matmul, kernel.epilogue)?
            }
            _ => self.gemm_wgmma(kernel),
        }
        Ok(())
    }
}

/// Whether a GEMM can run the epilogue, if it has registers to load so many bytes for each element.
pub(super) fn is_light(kernel: &WithEpilogue, max_loaded_bytes: usize) -> bool {
    let Fused { values, stores, .. } = &kernel.epilogue;
    let is_along_rows =
        |strides: &[isize]| strides[0].abs() < 1 << 28 && (0..=1).contains(&strides[1]);
    let is_light = |value: &Value| match &value.op {
        Op::Scalar(_) => true,
        Op::Load(Access { strides, .. }) | Op::Coordinate(strides) if !is_along_rows(strides) => {
            false
        }
        op => value.dtype.size() <= 4 && !is_long(op),
    };
    let loaded_bytes = |from: &Access| if from.strides[1] == 0 { 1 } else { from.dtype.size() };
    values.len() <= MAX_VALUES
        && values.iter().all(is_light)
        && kernel.loads().map(loaded_bytes).sum::<usize>() <= max_loaded_bytes
        && stores.iter().all(|store| store.to.strides[1] == 1 && is_along_rows(&store.to.strides))
}

/// Whether `ops.cuh` makes it a call. A kernel of its own has more warps for so much arithmetic.
fn is_long(op: &Op) -> bool {
    use weir_ir::{BinaryOp::*, UnaryOp::*};
    matches!(
        op,
        Op::Unary(Sin | Cos | Tan | Asin | Acos | Atan | Sinh | Cosh | Asinh | Acosh | Atanh, _)
            | Op::Binary(Atan2 | Pow | Rem, ..)
    )
}

/// Gives a GEMM its epilogue, if it has one. The epilogue's numbers become the last arguments, so that
/// its code serves every size.
pub(super) fn attach(gemm: Body, epilogue: Option<Fused>, arguments: &mut Arguments) -> Body {
    let Some(mut epilogue) = epilogue else { return gemm };
    let mut take = |arg: Option<&mut Arg>, strides: &mut [isize]| {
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
    Body::WithEpilogue { gemm: Box::new(gemm), epilogue }
}
