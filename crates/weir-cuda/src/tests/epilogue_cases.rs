//! Cases for products with an epilogue or a prologue.

use super::Suite;
use super::case::{Case, Fill};
use super::fused_cases::Draft;
use weir_ir::DType::{self, *};
use weir_ir::convolution::{Axis, Convolution, Convolve, Role};
use weir_ir::kernel::{Addend, Kernel, Level, MatMul, Op, WithEpilogue};
use weir_ir::{BinaryOp, UnaryOp};

/// As in `other_cases::product`.
fn tolerance(dtype: DType, terms: usize) -> (f64, f64) {
    if dtype == F32 { (32.0, (terms as f64).sqrt()) } else { (1.0, 0.1) }
}

fn product(case: &mut Case, [m, n, k]: [usize; 3], dtypes: [DType; 2], is_linear: bool) -> MatMul {
    let [dtype, of_weights] = dtypes;
    let a = case.contiguous(&[m, k], dtype, Fill::Plain);
    let mut b = case.contiguous(&if is_linear { [n, k] } else { [k, n] }, of_weights, Fill::Plain);
    let addend = is_linear.then(|| {
        b.strides.swap(0, 1);
        let (c, one) = (case.input(&[1, n], dtype, Fill::Plain), 1f64.to_bits());
        Addend { c, alpha: one, beta: one }
    });
    let (batch, out) = (Default::default(), case.scalar(0));
    MatMul { batch, m, n, k, a, b, addend, dtype, out }
}

fn convolution(case: &mut Case, result: Role) -> Kernel {
    let down = Axis { input: 11, output: 9, taps: 3, stride: 1, dilation: 2, padding: 1 };
    let across = Axis { input: 14, output: 17, taps: 2, stride: 1, dilation: 1, padding: 2 };
    let axes = [Axis::UNIT, down, across];
    let convolution =
        Convolution { result, batch: 3, groups: 1, channels: 64, features: 128, rank: 2, axes };
    let operands = result
        .operands()
        .map(|it| case.contiguous(&convolution.shape(it), BF16, Fill::Plain).address);
    Kernel::Convolve(Box::new(Convolve { convolution, dtype: BF16, operands, out: case.scalar(0) }))
}

/// It has each kind of operand, and two results.
fn with_epilogue(case: &mut Case, producer: Kernel, tolerance: (f64, f64)) {
    let matrix = producer.result_matrix().unwrap();
    let ([m, n], dtype) = (matrix.dims, matrix.dtype);
    let loads = [[m, n], [1, n], [m, 1]].map(|dims| case.input(&dims, dtype, Fill::Plain));
    let factor = case.scalar(1e-6f32.to_bits().into());
    let mut draft = Draft::elementwise(case, &matrix.dims);
    let mut sum = draft.load(matrix.access());
    draft.store(sum, Level::Element, tolerance);
    for from in loads {
        let term = draft.load(from);
        sum = draft.binary(BinaryOp::Add, sum, term);
    }
    let place = draft.push(Op::Coordinate(matrix.access().strides), I32);
    let [place, sum] = [place, sum].map(|value| draft.push(Op::Cast(value), F32));
    let factor = draft.push(Op::Scalar(factor), F32);
    let (place, gate) =
        (draft.binary(BinaryOp::Mul, place, factor), draft.push(Op::Unary(UnaryOp::Erf, sum), F32));
    let result = draft.binary(BinaryOp::Add, gate, place);
    draft.store(result, Level::Element, (3e5, 1.0));
    draft.finish();
    let Some(Kernel::Fused(epilogue)) = case.kernels.pop() else { unreachable!() };
    case.kernels.push(Kernel::WithEpilogue(Box::new(WithEpilogue { producer, epilogue })));
}

pub fn epilogues(suite: &mut Suite) {
    for (sizes, dtype, is_linear) in [
        ([700, 1024, 208], BF16, true),
        ([130, 376, 64], BF16, false),
        ([300, 72, 400], F16, false),
        ([1400, 1020, 100], F32, true),
        ([130, 372, 70], F32, false),
        ([2100, 516, 40], F32, true),
        ([70, 36, 9], F32, false),
    ] {
        suite.add(format!("{dtype} {sizes:?} with an epilogue"), move |case| {
            let producer = Kernel::MatMul(product(case, sizes, [dtype; 2], is_linear));
            with_epilogue(case, producer, tolerance(dtype, sizes[2]));
        });
    }
    for result in [Role::Output, Role::Input] {
        suite.add(format!("a convolution's {result:?} with an epilogue"), move |case| {
            let producer = convolution(case, result);
            with_epilogue(case, producer, tolerance(BF16, 6 * 128));
        });
    }
}

pub fn prologues(suite: &mut Suite) {
    for sizes @ [m, n, k] in [[1, 1100, 301], [8, 96, 512], [3, 130, 40], [2, 32, 9000]] {
        for (dtype, is_linear) in [(BF16, true), (F16, false)] {
            suite.add(format!("{sizes:?} that widens {dtype}"), move |case| {
                let product = product(case, sizes, [F32, dtype], is_linear);
                let out = case.output("product", &[m, n], F32, tolerance(F32, k)).address;
                case.kernels.push(Kernel::MatMul(MatMul { out, ..product }));
            });
        }
    }
}
