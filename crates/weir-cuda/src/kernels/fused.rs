//! Renders fused kernels as CUDA. `weir-gpu` schedules them, and writes their loops.

use super::type_name;
use weir_gpu::{Binding, KernelParam, LoopNest, Renderer, Size, Traversal, VectorAccess};
use weir_ir::kernel::Op;
use weir_ir::{BinaryOp, DType, ReduceOp};

/// Stands for a stride that is an argument, and no part of the code.
pub const ANY_STRIDE: isize = 2;

/// All that a fused kernel's code depends on.
///
/// Its arguments are [`Size::ALL`], a divisor for each dimension, and then for each operand its
/// address or value and those strides that are [`ANY_STRIDE`]. If it masks no lanes, a last one says
/// whether its blocks go backwards.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FusedSource {
    /// Its lengths and addresses are 0. Its strides are 0, 1 or [`ANY_STRIDE`]. If it masks no lanes,
    /// each vector is as aligned as its operand's first.
    pub nest: LoopNest,
    pub has_64_bit_offsets: bool,
}

impl FusedSource {
    pub fn name(&self) -> &'static str {
        match self.nest.traversal {
            Traversal::Elementwise { .. } => "elementwise",
            Traversal::Rows { .. } | Traversal::RowsByWarps => "reduce_rows",
            Traversal::Columns => "reduce_columns",
        }
    }

    pub fn statements(&self) -> String {
        let (traversal, next_arg) = (self.nest.traversal, divisor_arg(self.nest.fused.dims.len()));
        let index = if self.has_64_bit_offsets { "i64" } else { "i32" };
        let masks_lanes = self.nest.masks_lanes;
        let render = |is_aligned| {
            let (operands, vector_addresses) = Default::default();
            let mut cuda =
                Cuda { traversal, next_arg, masks_lanes, is_aligned, operands, vector_addresses };
            (weir_gpu::render(&self.nest, &mut cuda), cuda)
        };
        let (mut body, mut cuda) = render(false);
        if masks_lanes {
            return format!("typedef {index} I;\n{body}");
        }
        // Passes over a long row are bound by their instructions, of which a fifth test alignment.
        if traversal == Traversal::RowsByWarps {
            let (aligned, addresses) = (render(true).0, &cuda.vector_addresses);
            body = format!("if ((0{addresses}) % 16 == 0) {{\n{aligned}}} else {{\n{body}}}\n");
        }
        let backwards = "uint2{gridDim.x - 1 - ::blockIdx.x, gridDim.y - 1 - ::blockIdx.y}";
        let (flag, forwards) = (cuda.take_arg(), "uint2{::blockIdx.x, ::blockIdx.y}");
        format!(
            "typedef {index} I;\nconst uint2 blockIdx = {flag} ? {backwards} : {forwards};\n{body}"
        )
    }
}

/// The first of the two arguments that stand for a dimension's count.
fn divisor_arg(dim: usize) -> usize {
    Size::ALL.len() + 2 * dim
}

struct Cuda {
    traversal: Traversal,
    next_arg: usize,
    masks_lanes: bool,
    /// Whether the code is only for `vector_addresses` that are multiples of 16.
    is_aligned: bool,
    /// ` | address` for each array that moves in vectors.
    vector_addresses: String,
    /// The name, the address and the dtype of each array.
    operands: Vec<(String, String, DType)>,
}

impl Cuda {
    fn take_arg(&mut self) -> String {
        self.next_arg += 1;
        format!("args[{}]", self.next_arg - 1)
    }

    /// A call of `Pack::load` or `Pack::store`. Those without a stride use vector instructions.
    fn pack_call(&self, method: &str, access: &VectorAccess) -> String {
        let VectorAccess { operand, vector, lanes, position, valid, .. } = access;
        let is_whole = |dtype: &DType| !self.masks_lanes && *lanes > 1 && lanes * dtype.size() >= 4;
        let whole =
            self.operands.iter().find(|(name, _, dtype)| name == operand && is_whole(dtype));
        match (access.stride, whole) {
            ("1", Some(_)) if self.is_aligned => format!("{vector}.{method}_vector({position});\n"),
            ("1", Some((_, address, _))) => {
                format!("{vector}.{method}_whole({position}, {vector}.is_aligned({address}));\n")
            }
            ("1", None) => format!("{vector}.{method}({position}, {valid});\n"),
            (stride, _) => format!("{vector}.{method}({position}, {valid}, {stride});\n"),
        }
    }
}

/// An elementwise op that gives `dtype`, on its operands' expressions and dtypes.
pub(super) fn expression(op: &Op, dtype: DType, operands: &[(String, DType)]) -> String {
    let (ty, operand) = (type_name(dtype), |index: usize| operands[index].0.as_str());
    let widened: Vec<_> = operands.iter().map(|(value, _)| format!("widen({value})")).collect();
    let widened = widened.join(", ");
    match op {
        Op::Unary(op, _) => format!("narrow<{ty}>(op::{op:?}({widened}))"),
        Op::Binary(op @ (BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul), ..)
            if dtype == DType::BF16 =>
        {
            format!("brain::{op:?}({}, {})", operand(0), operand(1))
        }
        Op::Binary(op, ..) => format!("narrow<{ty}>(op::{op:?}({widened}))"),
        Op::Select(..) => format!("{} ? {} : {}", operand(0), operand(1), operand(2)),
        Op::RandomWord(..) => format!("op::RandomWord({widened})"),
        Op::Cast(_) => format!("cast<{ty}>({})", operand(0)),
        Op::Bitcast(_) => format!("from_bits<{ty}>(to_bits({}))", operand(0)),
        Op::Scalar(_) | Op::Load(_) | Op::Coordinate(_) | Op::Reduce(..) => {
            unreachable!("{op:?} is not elementwise")
        }
    }
}

impl Renderer for Cuda {
    fn bind(&mut self, name: &str, operand: KernelParam) -> Binding {
        let (base, strides) = match operand {
            KernelParam::Scalar(_, dtype) => {
                (format!("from_bits<{}>({})", type_name(dtype), self.take_arg()), &[][..])
            }
            KernelParam::Load(it) | KernelParam::Store(it) => {
                let address = self.take_arg();
                let pointer = format!("pointer<{}>({address})", type_name(it.dtype));
                if it.strides.last() == Some(&1) {
                    self.vector_addresses += &format!(" | {address}");
                }
                self.operands.push((name.into(), address, it.dtype));
                (pointer, &it.strides[..])
            }
            KernelParam::Coordinate(strides) => ("0".into(), strides),
        };
        let strides = strides.iter().map(|&stride| match stride {
            ANY_STRIDE => format!("(I){}", self.take_arg()),
            _ => stride.to_string(),
        });
        Binding { base, strides: strides.collect() }
    }

    fn size(&mut self, size: Size) -> String {
        format!("args[{}]", size as usize)
    }

    fn take_coordinate(&mut self, dim: usize) -> String {
        let divisor = divisor_arg(dim);
        format!("I c{dim} = divide(rest, args[{divisor}], args[{}]);\n", divisor + 1)
    }

    fn type_name(&self, dtype: DType) -> &'static str {
        type_name(dtype)
    }

    fn declare(&self, ty: &str, name: &str, value: &str) -> String {
        format!("{ty} {name} = {value};\n")
    }

    fn declare_array(&self, dtype: DType, name: &str, lengths: &[usize]) -> String {
        let lengths: String = lengths.iter().map(|length| format!("[{length}]")).collect();
        format!("{} {name}{lengths};\n", type_name(dtype))
    }

    fn declare_vector(
        &self,
        dtype: DType,
        lanes: usize,
        name: &str,
        count: Option<usize>,
    ) -> String {
        let count = count.map_or(String::new(), |count| format!("[{count}]"));
        format!("Pack<{}, {lanes}> {name}{count};\n", type_name(dtype))
    }

    fn unrolled(&self, index: &str, count: usize, body: &str) -> String {
        format!("UNROLL for (int {index} = 0; {index} < {count}; ++{index}) {{\n{body}}}\n")
    }

    fn skip_if(&self, condition: &str, body: &str) -> String {
        format!("if ({condition}) continue;\n{body}")
    }

    fn select(&self, condition: &str, if_true: &str, if_false: &str) -> String {
        format!("{condition} ? {if_true} : {if_false}")
    }

    fn load_element(&self, _operand: &str, position: &str) -> String {
        format!("*{position}")
    }

    fn load(&self, access: &VectorAccess) -> String {
        self.pack_call("load", access)
    }

    fn store(&self, access: &VectorAccess) -> String {
        self.pack_call("store", access)
    }

    fn lane(&self, vector: &str, lane: &str) -> String {
        format!("{vector}.get({lane})")
    }

    fn set_lane(&self, vector: &str, lane: &str, value: &str) -> String {
        format!("{vector}.set({lane}, {value});\n")
    }

    fn cast_index(&self, dtype: DType, index: &str) -> String {
        format!("({})({index})", type_name(dtype))
    }

    fn apply(&self, op: &Op, dtype: DType, operands: &[(String, DType)]) -> String {
        expression(op, dtype, operands)
    }

    fn identity(&self, op: ReduceOp, dtype: DType) -> String {
        format!("fold::{op:?}::identity<{}>()", type_name(dtype))
    }

    fn combine(&self, op: ReduceOp, _dtype: DType, a: &str, b: &str) -> String {
        format!("fold::{op:?}::apply({a}, {b})")
    }

    fn reduce_warp(&self, op: ReduceOp, value: &str) -> String {
        format!("reduce_lanes<fold::{op:?}>({value}, WARP)")
    }

    fn reduce_block(&mut self, op: ReduceOp, _dtype: DType, totals: &str) -> String {
        match self.traversal {
            Traversal::Columns => format!("reduce_y<fold::{op:?}>({totals});\n"),
            _ => format!("{totals}[0] = reduce_x<fold::{op:?}>({totals}[0]);\n"),
        }
    }
}
