//! Which products take an epilogue. [`crate::fused::Epilogue`] runs it.

use crate::convolution::{self, can_take_epilogue};
use crate::fused::Epilogue;
use crate::launch::Prepared;
use crate::matmul::{FEW_ROWS, GatherGemm, Matmul};
use weir_ir::kernel::{Access, Kernel, WithEpilogue};
use weir_ir::{Error, Result};

const MAX_VALUES: usize = 256;
/// A product with longer sums takes so much longer than a pass over its result that an epilogue
/// saves no time. It still saves memory, which counts for a large result.
const SHORT_SUM: usize = 512;
const LARGE_BYTES: usize = 8 << 20;

/// See [`weir_ir::Target::takes_epilogue`].
pub fn takes(kernel: &WithEpilogue) -> bool {
    let WithEpilogue { producer, epilogue } = kernel;
    let (rows, columns) = (epilogue.dims[0], epilogue.dims[1]);
    let bytes = (rows * columns).saturating_mul(epilogue.values[0].dtype.size());
    // Only the interpreter has panels for what is transposed.
    let runs_along_rows = |access: &Access| matches!(access.strides[1], 0 | 1);
    let mut accesses = kernel.loads().chain(epilogue.stores.iter().map(|store| &store.to));
    // Few rows stay in cache anyway, and few columns have kernels that take no epilogue.
    rows > FEW_ROWS
        && columns >= 16
        && epilogue.values.len() <= MAX_VALUES
        && accesses.all(runs_along_rows)
        && terms(producer).is_some_and(|terms| terms <= SHORT_SUM || bytes >= LARGE_BYTES)
}

/// The length of a producer's sums, if it can run an epilogue.
fn terms(producer: &Kernel) -> Option<usize> {
    match producer {
        Kernel::MatMul(it) => {
            it.addend.as_ref().is_none_or(|addend| addend.c.address != it.out).then_some(it.k)
        }
        Kernel::GatherMatMul(it) => it.expert_indices.is_none().then_some(it.k),
        Kernel::Convolve(it) if can_take_epilogue(it) => {
            let of = &it.convolution;
            Some(of.multiply_adds() / of.elements(of.result))
        }
        _ => None,
    }
}

pub fn prepare(WithEpilogue { producer, epilogue }: WithEpilogue) -> Result<Box<dyn Prepared>> {
    let (can_run, epilogue) = (terms(&producer).is_some(), Some(Epilogue::new(epilogue)?));
    match producer {
        Kernel::MatMul(kernel) if can_run => Ok(Box::new(Matmul::new(kernel, epilogue)?)),
        Kernel::GatherMatMul(kernel) if can_run => Ok(Box::new(GatherGemm::new(kernel, epilogue)?)),
        Kernel::Convolve(kernel) if can_run => convolution::prepare(*kernel, epilogue),
        _ => Err(Error::Unsupported(format!("the CPU has no epilogue for this {producer}"))),
    }
}
