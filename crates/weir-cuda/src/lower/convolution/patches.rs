//! Convolutions of few channels whose windows tile the input, as in a vision transformer's stem. They
//! are a matmul with a rearranged input.

use super::CHANNEL_UNIT;
use crate::lower::Lowering;
use weir_ir::convolution::{Axis, Convolution, Convolve, Role};
use weir_ir::kernel::{Access, Arg, MatMul};
use weir_ir::shape::contiguous_strides;
use weir_ir::{DType, Result, Shape};

pub(super) fn suits(&Convolve { ref convolution, dtype, .. }: &Convolve) -> bool {
    let &Convolution { groups, channels, features, axes, .. } = convolution;
    let tiles = |axis: &Axis| {
        (axis.stride, axis.dilation, axis.padding) == (axis.taps, 1, 0)
            && axis.input == axis.output * axis.taps
    };
    let terms = channels * convolution.places(Role::Weights);
    // In float32, the copy does not pay for an output with such short sums.
    let is_short = dtype == DType::F32 && convolution.result == Role::Output && terms < 64;
    groups == 1
        && !is_short
        && channels < CHANNEL_UNIT
        && features.min(terms) >= 2 * CHANNEL_UNIT
        && dtype.accumulator() == DType::F32
        && axes.iter().all(tiles)
}

impl Lowering<'_> {
    /// It uses the workspace, so it shares no launch with its neighbours' products.
    fn matmul_alone(&mut self, matmul: MatMul) -> Result<()> {
        self.siblings = None;
        self.matmul(matmul)?;
        self.siblings = None;
        Ok(())
    }

    pub(super) fn convolve_patches(&mut self, kernel: &Convolve) -> Result<()> {
        let &Convolve { ref convolution, dtype, out, .. } = kernel;
        let &Convolution { result, batch, channels, features, axes: [z, y, x], .. } = convolution;
        let (rows, terms) = (
            batch * convolution.places(Role::Output),
            channels * convolution.places(Role::Weights),
        );
        let image = [batch * z.output, z.taps, y.output, y.taps, x.output, x.taps * channels];
        let order = [0, 2, 4, 1, 3, 5];
        let patches = self.temporary(rows * terms * dtype.size());
        let rearrange = |this: &mut Self, from: Arg, dims: [usize; 6], order: [usize; 6], to| {
            let strides = order.map(|axis| contiguous_strides(&dims)[axis])[..].into();
            this.copy(&order.map(|axis| dims[axis]), Access { address: from, dtype, strides }, to);
        };
        let matrix = |address, strides: [usize; 2]| Access {
            address,
            dtype,
            strides: strides.map(|it| it as isize)[..].into(),
        };
        let product = |[m, n, k]: [usize; 3], a, b, out| MatMul {
            batch: Shape::default(),
            m,
            n,
            k,
            a,
            b,
            addend: None,
            dtype,
            out,
        };
        let [input, weights, output] =
            [Role::Input, Role::Weights, Role::Output].map(|role| kernel.address(role));
        if result == Role::Input {
            let (a, b) = (matrix(output, [features, 1]), matrix(weights, [terms, 1]));
            self.matmul_alone(product([rows, terms, features], a, b, patches))?;
            rearrange(self, patches, order.map(|axis| image[axis]), [0, 3, 1, 4, 2, 5], out);
            return Ok(());
        }
        rearrange(self, input, image, order, patches);
        let patches = matrix(patches, [terms, 1]);
        self.matmul_alone(match result {
            Role::Output => {
                product([rows, features, terms], patches, matrix(weights, [1, terms]), out)
            }
            _ => product([features, terms, rows], matrix(output, [1, features]), patches, out),
        })
    }
}
