//! The input's gradient of a strided convolution, which is also a transposed convolution.
//!
//! This is the polyphase decomposition: each [`Phase`] is a convolution of its own, which spends nothing on the other taps.

use super::{Derived, Lowering};
use weir_ir::Result;
use weir_ir::convolution::{Axis, Convolution, Convolve, Phase, Role};
use weir_ir::kernel::{Access, Level, Op};
use weir_ir::rewrite::Builder;
use weir_ir::shape::contiguous_strides;

/// With fewer multiply-adds than this, more dispatches cost more than they save.
const MIN_MULTIPLY_ADDS: usize = 1 << 22;
const MOST_PHASES: usize = 4096;

pub(super) fn gains_from_phases(of: &Convolution) -> bool {
    of.result == Role::Input
        && of.axes.iter().any(|axis| axis.stride > 1)
        && of.at_typical_batch().multiply_adds() >= MIN_MULTIPLY_ADDS
        && of.axes.iter().map(Axis::most_phases).product::<usize>() <= MOST_PHASES
}

impl Lowering {
    pub(super) fn convolve_in_phases(&mut self, whole: &Convolve) -> Result<()> {
        let of = &whole.convolution;
        let [first, middle, last] = of.axes.map(Axis::phases);
        let reached = |phases: &[Phase]| phases.iter().map(|it| it.axis.input).sum::<usize>();
        if reached(&first) * reached(&middle) * reached(&last) < of.places(Role::Input) {
            let mut builder = Builder::new([of.elements(Role::Input)][..].into(), 0..0);
            let zero = Op::Scalar(self.derive(Derived::Constant(0)));
            let zero = builder.push(zero, whole.dtype, Level::Uniform);
            builder.store(zero, whole.out, [1][..].into(), Level::Element);
            self.fused(builder.0)?;
        }
        for &a in &first {
            for &b in &middle {
                last.iter().try_for_each(|&c| self.convolve_phase(whole, [a, b, c]))?;
            }
        }
        Ok(())
    }

    /// The taps are gathered in the workspace, and the result is spread out from there.
    fn convolve_phase(&mut self, whole: &Convolve, phases: [Phase; 3]) -> Result<()> {
        self.start_kernel();
        let part = Convolution { axes: phases.map(|phase| phase.axis), ..whole.convolution };
        let [weights_dims, out_dims] = [Role::Weights, Role::Input].map(|role| part.shape(role));
        let mut weights = self.spaced(whole, Role::Weights, phases.map(|phase| phase.taps));
        self.spill(&mut weights, &weights_dims)?;
        let spread = self.spaced(whole, Role::Input, phases.map(|phase| phase.inputs));
        let (out, _) = self.stand_in(&spread, &out_dims);
        let operands = [weights.address, whole.address(Role::Output)];
        let (convolution, dtype) = (part, whole.dtype);
        self.convolve(&Convolve { convolution, dtype, operands, out: out.address })?;
        self.copy(&out_dims, out, spread)
    }

    /// The places of an array that each axis's first one and step pick out.
    fn spaced(&mut self, whole: &Convolve, role: Role, spacings: [(usize, usize); 3]) -> Access {
        let strides = contiguous_strides(&whole.convolution.shape(role));
        let mut access = Access { address: whole.address(role), dtype: whole.dtype, strides };
        for (dim, &(first, step)) in (1..).zip(&spacings[3 - whole.convolution.rank..]) {
            let stride = access.strides[dim];
            self.advance(&mut access, stride * first as isize);
            access.strides[dim] *= step as isize;
        }
        access
    }
}
