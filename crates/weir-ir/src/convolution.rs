//! Convolution and its two gradients (cuDNN's fprop, dgrad and wgrad), as three uses of one geometry.

use crate::operand::Arg;
use crate::{DType, Shape};

/// One spatial axis. Output `o` meets input `o * stride + t * dilation - padding` through tap `t`,
/// if the input has such a place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub padding: isize,
}

impl Axis {
    pub const UNIT: Axis =
        Axis { input: 1, output: 1, taps: 1, stride: 1, dilation: 1, padding: 0 };

    /// If tap `t` links an input to output `o`, the next tap that links it to any output is `t + a`,
    /// and that output is `o - b`. This gives `(a, b)`.
    pub fn period(&self) -> (usize, usize) {
        let (mut common, mut rest) = (self.stride, self.dilation);
        while rest > 0 {
            (common, rest) = (rest, common % rest);
        }
        (self.stride / common, self.dilation / common)
    }

    pub fn most_phases(&self) -> usize {
        self.period().0.min(self.taps)
    }

    /// The polyphase decomposition, which makes a strided convolution's gradient by its input a few
    /// of stride 1. Inputs that meet no tap are in no phase.
    pub fn phases(self) -> Vec<Phase> {
        let ((period, dilation), stride) = (self.period(), self.stride as isize);
        let phase = |first_tap: usize| {
            let reach = (first_tap * self.dilation) as isize - self.padding;
            let first = reach.rem_euclid(stride) as usize;
            let axis = Axis {
                input: self.input.saturating_sub(first).div_ceil(self.stride),
                output: self.output,
                taps: (self.taps - first_tap).div_ceil(period),
                stride: 1,
                dilation,
                padding: -reach.div_euclid(stride),
            };
            Phase { axis, inputs: (first, self.stride), taps: (first_tap, period) }
        };
        (0..self.most_phases()).map(phase).filter(|phase| phase.axis.input > 0).collect()
    }
}

/// The inputs of an axis that lie a stride apart, and so meet the same few taps.
#[derive(Clone, Copy)]
pub struct Phase {
    /// Those inputs and taps alone. Its stride is 1.
    pub axis: Axis,
    /// The first of its inputs and the step to the next, in the whole axis.
    pub inputs: (usize, usize),
    /// The same for its taps.
    pub taps: (usize, usize),
}

/// One of the three arrays of a convolution. Each is bilinear in the other two: the output is the
/// convolution itself, and the others are its gradients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// `[batch, input.., groups * channels]`
    Input,
    /// `[groups * features, taps.., channels]`
    Weights,
    /// `[batch, output.., groups * features]`
    Output,
}

impl Role {
    /// The roles of the operands, in order, when this is the result's.
    pub fn operands(self) -> [Role; 2] {
        match self {
            Role::Input => [Role::Weights, Role::Output],
            Role::Weights => [Role::Input, Role::Output],
            Role::Output => [Role::Input, Role::Weights],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    pub result: Role,
    pub batch: usize,
    pub groups: usize,
    /// Input channels in each group.
    pub channels: usize,
    /// Output channels in each group.
    pub features: usize,
    /// How many spatial axes the arrays have: the last of `axes`. The others are [`Axis::UNIT`].
    pub rank: usize,
    pub axes: [Axis; 3],
}

impl Convolution {
    /// The length of each of the three axes in one array.
    pub fn lengths(&self, role: Role) -> [usize; 3] {
        self.axes.map(|axis| match role {
            Role::Input => axis.input,
            Role::Weights => axis.taps,
            Role::Output => axis.output,
        })
    }

    /// The product of [`Convolution::lengths`].
    pub fn places(&self, role: Role) -> usize {
        self.lengths(role).iter().product()
    }

    pub fn shape(&self, role: Role) -> Shape {
        let (first, last) = match role {
            Role::Input => (self.batch, self.groups * self.channels),
            Role::Weights => (self.groups * self.features, self.channels),
            Role::Output => (self.batch, self.groups * self.features),
        };
        let lengths = self.lengths(role).into_iter().skip(3 - self.rank);
        [first].into_iter().chain(lengths).chain([last]).collect()
    }

    pub fn elements(&self, role: Role) -> usize {
        self.shape(role).iter().product()
    }

    /// The same at a batch that follows from the rest of the geometry. A method that is chosen for
    /// this one sums an image alike in every batch. The weights' gradient sums over its own.
    pub fn at_typical_batch(&self) -> Convolution {
        let one = Convolution { batch: 1, ..*self };
        let image = one.elements(Role::Input).max(one.elements(Role::Output));
        let batch = 1 << ((1 << 27) / image).clamp(1, 64).ilog2();
        if self.result == Role::Weights { *self } else { Convolution { batch, ..one } }
    }

    /// Those with padding are counted too.
    pub fn multiply_adds(&self) -> usize {
        self.elements(Role::Weights).saturating_mul(self.batch * self.places(Role::Output))
    }
}

/// Computes one array of a convolution, in a real floating-point dtype, summed in its accumulator.
///
/// The bits follow from the geometry and the elements alone.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Convolve {
    pub convolution: Convolution,
    pub dtype: DType,
    /// Contiguous, in the order of [`Role::operands`].
    pub operands: [Arg; 2],
    pub out: Arg,
}

impl Convolve {
    /// The argument with the address of one of the arrays.
    pub fn address(&self, role: Role) -> Arg {
        let place = self.convolution.result.operands().iter().position(|&other| other == role);
        place.map_or(self.out, |place| self.operands[place])
    }

    /// See [`crate::kernel::Kernel::work`].
    pub(crate) fn work(&self) -> usize {
        let (convolution, size) = (&self.convolution, self.dtype.size());
        let moved = [Role::Input, Role::Weights, Role::Output].map(|it| convolution.elements(it));
        let computed = convolution.multiply_adds() / if size == 2 { 64 } else { 8 };
        computed.saturating_add(moved.iter().sum::<usize>() * size)
    }
}
