//! Quantized and mixture-of-experts products.

use super::mma;
use super::product::Product;
use crate::kernels::File;
use crate::lower::arguments::Arguments;
use crate::lower::{Grid, Lowering};
use weir_ir::kernel::{Access, MatMul};
use weir_ir::quantized::GatherMatMul;
use weir_ir::shape::contiguous_strides;
use weir_ir::{Result, Shape};

impl Lowering<'_> {
    pub(in crate::lower) fn gather_matmul(&mut self, kernel: &GatherMatMul) -> Result<()> {
        let product = Product::gathered(kernel);
        // From so many rows on, the library makes up for the time that dequantizing takes.
        let fewest = if kernel.transposed { 768 } else { 128 };
        if kernel.expert_indices.is_none()
            && kernel.packing.is_some()
            && kernel.m >= fewest
            && self.dequantize_for_library(kernel, &product)?
        {
            return Ok(());
        }
        self.product(product)
    }

    /// False, with nothing launched, if the library would not give the bits of `gemm_mma`.
    fn dequantize_for_library(&mut self, kernel: &GatherMatMul, product: &Product) -> Result<bool> {
        let &GatherMatMul { m, n, k, transposed, out, .. } = kernel;
        let ((rows, length), dtype) = (kernel.weight_shape(), kernel.x.dtype);
        let a = Access { strides: contiguous_strides(&[m, k]), ..kernel.x };
        let mut b = Access { strides: contiguous_strides(&[rows, length]), ..kernel.x };
        if transposed {
            b.strides.swap(0, 1);
        }
        let mut matmul = MatMul { batch: Shape::new(), m, n, k, a, b, addend: None, dtype, out };
        if !mma::suits_library(&matmul, self.abilities) {
            return Ok(false);
        }
        let before = self.commands.len();
        matmul.b.address = self.temporary(rows * length * dtype.size());
        let mut arguments = Arguments::default();
        product.write_weights(&mut arguments);
        arguments.arg(matmul.b.address).size(rows).size(length).divisor(length / 8);
        let instance = format!("dequantize<{}>", product.weights_type());
        self.template(
            File::GemmMma,
            instance,
            Grid::line(rows.div_ceil(4) * length / 8),
            arguments,
        );
        let is_done = self.mma_by_library(&matmul)?;
        if !is_done {
            self.commands.truncate(before);
        }
        Ok(is_done)
    }
}
