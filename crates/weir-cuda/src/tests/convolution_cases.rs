//! Convolutions and their two gradients.

use super::Suite;
use super::case::{Case, Fill};
use weir_ir::DType::{self, BF16, F16, F32};
use weir_ir::convolution::{Axis, Convolution, Convolve, Role};
use weir_ir::kernel::Kernel;

fn convolve(case: &mut Case, convolution: Convolution, dtype: DType) {
    let operand = |role| case.contiguous(&convolution.shape(role), dtype, Fill::Plain).address;
    let operands = convolution.result.operands().map(operand);
    let tolerance = (if dtype == F32 { 32.0 } else { 2.0 }, 8.0);
    let out =
        case.output("result", &convolution.shape(convolution.result), dtype, tolerance).address;
    case.kernels.push(Kernel::Convolve(Box::new(Convolve { convolution, dtype, operands, out })));
}

pub fn convolutions(suite: &mut Suite) {
    let down = Axis { input: 9, output: 5, taps: 3, stride: 2, dilation: 1, padding: 1 };
    let across = Axis { input: 11, output: 7, taps: 3, stride: 1, dilation: 2, padding: 0 };
    let odd = [Axis::UNIT, down, across];
    let square = |taps: usize, stride: usize, padding: usize| {
        let output = (12 + 2 * padding - taps) / stride + 1;
        let axis = Axis { input: 12, output, taps, stride, dilation: 1, padding: padding as isize };
        [Axis::UNIT, axis, axis]
    };
    let layers = [
        (BF16, [1, 16, 24], odd),
        (F32, [4, 1, 1], odd),
        // Depthwise.
        (F32, [8, 1, 1], odd),
        (BF16, [40, 1, 1], square(7, 1, 3)),
        (F16, [24, 1, 1], square(5, 2, 2)),
        // Few channels on one side.
        (F16, [1, 3, 72], square(7, 2, 3)),
        (BF16, [1, 4, 24], square(3, 1, 1)),
        (F16, [1, 72, 3], square(3, 1, 1)),
        // Patches.
        (F32, [1, 3, 16], square(4, 4, 0)),
    ];
    for (dtype, [groups, channels, features], axes) in layers {
        for result in [Role::Output, Role::Input, Role::Weights] {
            let it = Convolution { result, batch: 3, groups, channels, features, rank: 2, axes };
            suite.add(format!("{it:?} in {dtype}"), move |case| convolve(case, it, dtype));
        }
    }
}
