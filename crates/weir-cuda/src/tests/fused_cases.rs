//! Cases for fused kernels.

use super::case::{Case, Fill};
use super::{EXACT, Suite};
use weir_ir::DType::{self, *};
use weir_ir::kernel::{Access, Fused, Kernel, Level, Op, Store, Value, ValueId};
use weir_ir::shape::contiguous_strides;
use weir_ir::{BinaryOp, ReduceOp, UnaryOp};

/// Builds one fused kernel of a case, and works out its levels.
pub struct Draft<'a> {
    pub case: &'a mut Case,
    fused: Fused,
}

impl<'a> Draft<'a> {
    pub fn new(case: &'a mut Case, [outer, reduced, inner]: [&[usize]; 3]) -> Self {
        let dims = [outer, reduced, inner].concat().into();
        let reduced = outer.len()..outer.len() + reduced.len();
        Draft { case, fused: Fused { dims, reduced, values: vec![], stores: vec![] } }
    }

    pub fn elementwise(case: &'a mut Case, dims: &[usize]) -> Self {
        let mut draft = Draft::new(case, [dims, &[], &[]]);
        draft.fused.reduced = dims.len()..dims.len();
        draft
    }

    pub fn push(&mut self, op: Op, dtype: DType) -> ValueId {
        let reduced = self.fused.reduced.clone();
        let level = match &op {
            Op::Load(Access { strides, .. }) | Op::Coordinate(strides) => {
                let still = |strides: &[isize]| strides.iter().all(|&stride| stride == 0);
                match (still(strides), !reduced.is_empty() && still(&strides[reduced])) {
                    (true, _) => Level::Uniform,
                    (_, true) => Level::Row,
                    _ => Level::Element,
                }
            }
            Op::Reduce(..) => Level::Row,
            _ => {
                let levels = op.operands().map(|id| self.fused.values[id as usize].level);
                levels.max().unwrap_or(Level::Uniform)
            }
        };
        self.fused.values.push(Value { op, dtype, level });
        self.fused.values.len() as ValueId - 1
    }

    fn dtype(&self, id: ValueId) -> DType {
        self.fused.values[id as usize].dtype
    }

    fn dims(&self, level: Level) -> Vec<usize> {
        let mut dims = self.fused.dims.to_vec();
        if level == Level::Row {
            dims[self.fused.reduced.clone()].fill(1);
        }
        dims
    }

    pub fn load(&mut self, from: Access) -> ValueId {
        let dtype = from.dtype;
        self.push(Op::Load(from), dtype)
    }

    pub fn input(&mut self, level: Level, dtype: DType, fill: Fill) -> ValueId {
        let from = self.case.input(&self.dims(level), dtype, fill);
        self.load(from)
    }

    pub fn binary(&mut self, op: BinaryOp, a: ValueId, b: ValueId) -> ValueId {
        self.push(Op::Binary(op, a, b), op.result(self.dtype(a)))
    }

    pub fn reduce(&mut self, op: ReduceOp, a: ValueId) -> ValueId {
        self.push(Op::Reduce(op, a), self.dtype(a))
    }

    pub fn store(&mut self, value: ValueId, level: Level, tolerance: (f64, f64)) -> Access {
        let label = format!("{:?}", self.fused.values[value as usize].op);
        let mut to = self.case.output(&label, &self.dims(level), self.dtype(value), tolerance);
        if level == Level::Row {
            to.strides[self.fused.reduced.clone()].fill(0);
        }
        self.fused.stores.push(Store { value, to: to.clone(), level });
        to
    }

    pub fn finish(self) {
        self.case.kernels.push(Kernel::Fused(self.fused));
    }
}

/// The ops that take `dtype`: those that round exactly, and those that do not.
fn unary_ops(dtype: DType) -> [Vec<UnaryOp>; 2] {
    use UnaryOp::*;
    let inexact = [Sqrt, Rsqrt, Exp, Log, Log2, Log10, Log1p, Sin, Cos, Tan, Asin, Acos, Atan];
    let inexact = [&inexact[..], &[Sinh, Cosh, Tanh, Asinh, Acosh, Atanh]].concat();
    match dtype {
        Bool => [vec![Not], vec![]],
        C64 => [vec![Neg, Conj, Real, Imag], [inexact, vec![Abs, Sign]].concat()],
        _ if dtype.is_integer() => [vec![Abs, Neg, Sign, Not], vec![]],
        _ => [
            vec![Abs, Neg, Sign, Floor, Ceil, Round, Trunc],
            [inexact, vec![Expm1, Erf, ErfInv, NormalCdf, NormalPdf, Sigmoid]].concat(),
        ],
    }
}

fn binary_ops(dtype: DType) -> [Vec<BinaryOp>; 2] {
    use BinaryOp::*;
    let (arithmetic, logic) = (vec![Add, Sub, Mul, Max, Min], vec![And, Or, Xor]);
    let [exact, inexact] = match dtype {
        Bool => [logic, vec![]],
        C64 => [arithmetic, vec![Div, XMulY, XDivY, Pow]],
        _ if dtype.is_integer() => {
            [[arithmetic, logic, vec![Pow, FloorDiv, Rem, Shl, Shr]].concat(), vec![]]
        }
        _ => [[arithmetic, vec![Div, XMulY, XDivY, Rem]].concat(), vec![Pow, Atan2, LogAddExp]],
    };
    [
        [exact, vec![Eq, Ne, Lt, Le], Vec::from_iter((dtype == F32).then_some(Complex))].concat(),
        inexact,
    ]
}

fn every_op(case: &mut Case, dtype: DType, exact: bool) {
    let tolerance = match dtype {
        _ if exact => EXACT,
        F16 | BF16 => (1.0, 1e-4),
        C64 => (16.0, 0.1),
        _ => (8.0, 0.1),
    };
    // The complex functions have no agreed values at infinities.
    let fill = if dtype == C64 && !exact { Fill::Plain } else { Fill::Extreme };
    let mut draft = Draft::elementwise(case, &[2003]);
    let [a, b] = [(); 2].map(|()| draft.input(Level::Element, dtype, fill));
    let which = usize::from(!exact);
    let mut ops: Vec<(Op, DType)> = Vec::new();
    ops.extend(unary_ops(dtype)[which].iter().map(|&op| (Op::Unary(op, a), op.result(dtype))));
    ops.extend(binary_ops(dtype)[which].iter().map(|&op| (Op::Binary(op, a, b), op.result(dtype))));
    if exact {
        let condition = draft.input(Level::Element, Bool, fill);
        let same_size = [U8, I16, U32, I64].into_iter().filter(|to| to.size() == dtype.size());
        ops.extend(same_size.map(|to| (Op::Bitcast(a), to)));
        ops.extend(DType::ALL.map(|to| (Op::Cast(a), to)));
        ops.push((Op::Select(condition, a, b), dtype));
    }
    for (op, dtype) in ops {
        let value = draft.push(op, dtype);
        draft.store(value, Level::Element, tolerance);
    }
    draft.finish();
}

/// Broadcast, transposed and reversed operands, coordinates, random bits, and a store in place.
fn layouts(case: &mut Case, dims: &[usize], dtype: DType) {
    let mut draft = Draft::elementwise(case, dims);
    let backwards: Vec<usize> = dims.iter().rev().copied().collect();
    let mut transposed = draft.case.input(&backwards, dtype, Fill::Plain);
    transposed.strides.reverse();
    let mut reversed = draft.case.input(dims, dtype, Fill::Plain);
    (0..dims.len()).for_each(|dim| draft.case.reverse(&mut reversed, dim, dims[dim]));
    let sparse: Vec<usize> = dims.iter().map(|&n| draft.case.random.pick(&[1, n])).collect();
    let broadcast = draft.case.input(&sparse, dtype, Fill::Plain);
    let in_place = draft.case.output("in place", dims, dtype, EXACT);
    let mut sum = draft.load(in_place.clone());
    for from in [transposed, reversed, broadcast] {
        let value = draft.load(from);
        sum = draft.binary(BinaryOp::Add, sum, value);
    }
    draft.fused.stores.push(Store { value: sum, to: in_place, level: Level::Element });
    draft.finish();

    let mut draft = Draft::elementwise(case, dims);
    let index = draft.push(Op::Coordinate(contiguous_strides(dims)), U32);
    let [key, count] = [(0x1234_5678_9abc_def0, U64), (dims.iter().product::<usize>(), U32)].map(
        |(bits, dtype)| {
            let arg = draft.case.scalar(bits as u64);
            draft.push(Op::Scalar(arg), dtype)
        },
    );
    let random = draft.push(Op::RandomWord(key, index, count), U32);
    draft.store(random, Level::Element, EXACT);
    draft.store(key, Level::Element, EXACT);
    draft.finish();
}

fn reductions(case: &mut Case, groups: [&[usize]; 3], dtype: DType) {
    let length = groups[1].iter().product::<usize>() as f64;
    let mut draft = Draft::new(case, groups);
    let x = draft.input(Level::Element, dtype, Fill::Plain);
    let mut results = vec![(ReduceOp::Max, x, EXACT), (ReduceOp::Min, x, EXACT)];
    if dtype != Bool {
        let factors = draft.input(Level::Element, dtype, Fill::Factors);
        results.push((ReduceOp::Sum, x, (8.0, length.sqrt())));
        results.push((ReduceOp::Sum, factors, (8.0, 0.0)));
        results.push((ReduceOp::Prod, factors, (length, 0.0)));
    }
    if length < 100.0 {
        results.push((
            ReduceOp::Max,
            draft.input(Level::Element, dtype, Fill::Between(0, 9)),
            EXACT,
        ));
    }
    for (op, operand, tolerance) in results {
        let value = draft.reduce(op, operand);
        draft.store(value, Level::Row, tolerance);
    }
    draft.finish();
}

/// Values of every level around two reductions, of which one needs the other.
pub fn stages(case: &mut Case, groups: [&[usize]; 3], dtype: DType) {
    let mut draft = Draft::new(case, groups);
    let in_place = draft.case.output("in place", &draft.dims(Level::Element), dtype, (8.0, 0.0));
    let x = draft.load(in_place.clone());
    let x = draft.push(Op::Cast(x), F32);
    let shift = draft.input(Level::Row, F32, Fill::Plain);
    let place = draft.push(Op::Coordinate(contiguous_strides(&draft.fused.dims)), I32);
    let x = draft.binary(BinaryOp::Add, x, shift);
    let high = draft.reduce(ReduceOp::Max, x);
    let last = draft.reduce(ReduceOp::Max, place);
    let staged = draft.fused.extent().allows_stages();
    let centred = draft.binary(BinaryOp::Sub, if staged { x } else { shift }, high);
    let weight = draft.push(Op::Unary(UnaryOp::Exp, centred), F32);
    let total = draft.reduce(ReduceOp::Sum, weight);
    let result = if staged { draft.binary(BinaryOp::Div, weight, total) } else { x };
    let value = draft.push(Op::Cast(result), dtype);
    draft.fused.stores.push(Store { value, to: in_place, level: Level::Element });
    let scaled = draft.binary(BinaryOp::Mul, total, shift);
    draft.store(scaled, Level::Row, (64.0, 0.0));
    draft.store(last, Level::Row, EXACT);
    draft.finish();
}

pub fn ops(suite: &mut Suite) {
    for dtype in DType::ALL {
        suite.add(format!("exact ops of {dtype}"), move |case| every_op(case, dtype, true));
        if dtype.is_inexact() {
            suite.add(format!("functions of {dtype}"), move |case| every_op(case, dtype, false));
        }
    }
}

pub fn elementwise(suite: &mut Suite) {
    let shapes: [&[usize]; 8] =
        [&[], &[1], &[5], &[70001], &[300, 3], &[67, 130], &[33, 5, 48], &[2, 3, 1, 5, 4, 7]];
    for (dims, dtype) in shapes.into_iter().flat_map(|dims| [F32, BF16, U8, C64].map(|d| (dims, d)))
    {
        suite.add(format!("layouts of {dtype} {dims:?}"), move |case| layouts(case, dims, dtype));
    }
}

/// Outer, reduced and inner dimensions, for each way of sharing a reduction out.
const GROUPS: [[&[usize]; 3]; 24] = [
    [&[], &[1], &[]],
    [&[], &[2], &[]],
    [&[320], &[27], &[]],
    [&[3, 5], &[128], &[]],
    [&[1100], &[768], &[]],
    [&[7], &[4096], &[]],
    [&[3], &[4097], &[]],
    [&[2], &[16384], &[]],
    [&[128], &[20001], &[]],
    [&[], &[1_000_003], &[]],
    [&[3], &[16385], &[]],
    [&[5], &[7, 9], &[]],
    [&[5], &[30, 8], &[]],
    [&[2], &[300, 101], &[]],
    [&[40000], &[3], &[]],
    [&[], &[320], &[200]],
    [&[], &[1], &[9]],
    [&[3], &[2], &[5001]],
    [&[], &[200_001], &[3]],
    [&[2], &[3000], &[130]],
    [&[2, 3], &[5, 7], &[3, 6]],
    [&[], &[9], &[600_000 / 4, 4]],
    [&[4], &[33], &[1]],
    [&[], &[40, 50], &[2]],
];

pub fn plain_reductions(suite: &mut Suite) {
    let others = [F64, I32, C64, Bool, U8, I64, I16, U32, U64, I8, U16];
    for (groups, other) in GROUPS.into_iter().zip(others.into_iter().cycle()) {
        for dtype in [F32, other] {
            let name = format!("reductions of {dtype} {groups:?}");
            suite.add(name, move |case| reductions(case, groups, dtype));
        }
    }
}

pub fn staged_reductions(suite: &mut Suite) {
    for groups in GROUPS {
        for dtype in [F32, BF16] {
            let name = format!("stages of {dtype} {groups:?}");
            suite.add(name, move |case| stages(case, groups, dtype));
        }
    }
}

/// Rows whose code has a branch for aligned operands.
pub fn long_rows(suite: &mut Suite) {
    suite.add("long rows".into(), |case| stages(case, [&[128], &[20000], &[]], BF16));
}
