//! Brings the operands of matmuls into the layouts that their kernels take.

use crate::fuse::{Builder, FusedOp};
use crate::layout::View;
use weir_ir::kernel::{Addend, Kernel, MatMul};
use weir_ir::{BinaryOp, Shape};

impl Builder {
    /// An addend comes with the bits of `alpha` and `beta`.
    pub fn matmul(
        &mut self,
        a: &View,
        b: &View,
        addend: Option<(&View, u64, u64)>,
        shape: &[usize],
    ) -> View {
        let dtype = self.dtype(a);
        let (batch, &[m, n]) = shape.split_last_chunk().expect("a matmul has two axes or more");
        let k = a.shape[a.shape.len() - 1];
        if k == 0 {
            let Some((c, _, beta)) = addend else { return self.constant(0.0, shape, dtype) };
            let beta = self.constant(f64::from_bits(beta), &[], dtype);
            return self.elementwise(FusedOp::Binary(BinaryOp::Mul), &[c, &beta], shape, dtype);
        }
        let operands = [self.matrices(a, batch), self.matrices(b, batch)];
        let (a, b) = (self.access(&operands[0]), self.access(&operands[1]));
        let c = addend.map(|(c, ..)| c);
        let addend = addend.map(|(c, alpha, beta)| Addend {
            c: self.access(&c.broadcast(shape)),
            alpha,
            beta,
        });
        let (result, out) = self.output(shape, dtype);
        let matmul = MatMul { batch: batch.into(), m, n, k, a, b, addend, dtype, out };
        self.add_step(Kernel::MatMul(matmul), operands.iter().chain(c), &result);
        result
    }

    /// The view broadcast to `batch`, as row-major or column-major matrices. If that takes a copy,
    /// the axis with the narrower stride gets the unit one.
    pub fn matrices(&mut self, view: &View, batch: &[usize]) -> View {
        let rank = view.shape.len();
        let (rows, columns) = (view.shape[rank - 2], view.shape[rank - 1]);
        let (view, strides) = match matrix_strides(view) {
            Some(strides) => (view.clone(), strides),
            None => match matrix_strides(&view.compacted(view.buffer)) {
                Some(strides) => (self.compact(view), strides),
                None => (self.copy(view), [columns as isize, 1]),
            },
        };
        let shape: Shape = batch.iter().copied().chain([rows, columns]).collect();
        let mut view = view.broadcast(&shape);
        view.strides[batch.len()..].copy_from_slice(&strides);
        view
    }
}

/// The strides of the last two axes, if a kernel takes them. A vector always counts as row-major.
fn matrix_strides(view: &View) -> Option<[isize; 2]> {
    let (&[rows, columns], &[down, across]) =
        (view.shape.last_chunk()?, view.strides.last_chunk()?);
    let (rows, columns) = (rows as isize, columns as isize);
    let takes = match (rows, columns) {
        (1, _) => return (columns == 1 || across == 1).then_some([columns, 1]),
        (_, 1) => return (down == 1).then_some([1, 1]),
        _ => across == 1 && down >= columns || down == 1 && across >= rows,
    };
    takes.then_some([down, across])
}
