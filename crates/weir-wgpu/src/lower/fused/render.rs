//! Renders fused kernels as WGSL. `weir-gpu` schedules them, and writes their loops.
//!
//! A value is held as its bits (see [`crate::ops`]), a vector is an array, and a position is an index
//! into an operand's view.

use crate::abilities::Abilities;
use crate::ops::{self, bits_type};
use crate::shader::{Parameter, Region, Shader, Team};
use weir_gpu::{Binding, FusedLaunch, KernelParam, Renderer, Size, Traversal, VectorAccess};
use weir_ir::kernel::Op;
use weir_ir::{DType, ReduceOp};

pub fn shader(launch: &FusedLaunch, abilities: &Abilities) -> Shader {
    let [width, height] = launch.grid.threads;
    let team = match launch.nest.traversal {
        Traversal::Columns => Team::new(height, false, abilities),
        _ => Team::new(width, true, abilities),
    };
    let mut wgsl = Wgsl { launch, team, shader: Shader::default() };
    let body = weir_gpu::render(&launch.nest, &mut wgsl);
    let Wgsl { mut shader, .. } = wgsl;
    // The grid's x changes fastest among the workgroups.
    let block = match launch.nest.uses(Size::Chunk) {
        true => format!(
            "vec2u(u32(group) % u32({0}), u32(group) / u32({0}))",
            shader.number("blocks", launch.grid.blocks[0])
        ),
        false => "group, 0".into(),
    };
    shader.line(format!(
        "alias I = i32;\n\
         const blockDim = vec2i({width}, {height});\n\
         fn run(group: i32, thread: i32) {{\n\
         let blockIdx = vec2i({block});\n\
         let threadIdx = vec2i(thread % {width}, thread / {width});\n\
         {body}}}"
    ));
    shader
}

struct Wgsl<'a> {
    launch: &'a FusedLaunch,
    /// The threads that share a row.
    team: Team,
    shader: Shader,
}

impl Wgsl<'_> {
    fn moves_quads(&self, access: &VectorAccess) -> bool {
        self.shader.source.views.iter().any(|view| view.name == access.operand && view.has_quads)
    }

    /// A statement for each lane, from the lane's variable and its position.
    fn each_lane(access: &VectorAccess, statement: impl Fn(&str, &str) -> String) -> String {
        let VectorAccess { vector, position, stride, lanes, .. } = *access;
        let of_lane = |lane| {
            statement(&format!("{vector}[{lane}]"), &format!("{position} + {lane} * {stride}"))
        };
        (0..lanes).map(of_lane).collect()
    }
}

fn array_type(dtype: DType, lengths: &[usize]) -> String {
    lengths.iter().rfold(bits_type(dtype).into(), |ty, length| format!("array<{ty}, {length}>"))
}

impl Renderer for Wgsl<'_> {
    const LOADS_WITHOUT_BRANCHES: bool = true;

    fn bind(&mut self, name: &str, operand: KernelParam) -> Binding {
        let shader = &mut self.shader;
        let strides = match operand {
            KernelParam::Scalar(arg, dtype) => {
                let mut half = |shift| {
                    shader.parameter(format!("{name}_{shift}"), Parameter::Bits(arg, shift))
                };
                let base = match dtype.size() {
                    8 => format!("vec2u(u32({}), u32({}))", half(0), half(32)),
                    size => format!("u32({}) & {}u", half(0), u32::MAX >> (32 - 8 * size)),
                };
                return Binding { base, strides: Vec::new() };
            }
            KernelParam::Load(access) | KernelParam::Store(access) => {
                let region = Region::in_quads(access, &self.launch.nest.fused.dims);
                shader.bind(name, region, matches!(operand, KernelParam::Store(_)));
                &access.strides[..]
            }
            KernelParam::Coordinate(strides) => strides,
        };
        let strides = strides.iter().enumerate().map(|(dim, &stride)| match stride {
            0 | 1 => stride.to_string(),
            _ => shader.number(format!("{name}_{dim}"), stride),
        });
        Binding { base: "0".into(), strides: strides.collect() }
    }

    fn size(&mut self, size: Size) -> String {
        self.shader.number(size.name(), self.launch.size(size))
    }

    fn take_coordinate(&mut self, dim: usize) -> String {
        let name = format!("count{dim}");
        if !self.shader.has_parameter(&name) {
            self.shader.number(&name, self.launch.counts[dim]);
        }
        format!(
            "var c{dim} = i32(u32(rest) % u32(p.{name}));\nrest = i32(u32(rest) / u32(p.{name}));\n"
        )
    }

    fn type_name(&self, dtype: DType) -> &'static str {
        bits_type(dtype)
    }

    fn declare(&self, _ty: &str, name: &str, value: &str) -> String {
        format!("var {name} = {value};\n")
    }

    fn declare_array(&self, dtype: DType, name: &str, lengths: &[usize]) -> String {
        format!("var {name}: {};\n", array_type(dtype, lengths))
    }

    fn declare_vector(
        &self,
        dtype: DType,
        lanes: usize,
        name: &str,
        count: Option<usize>,
    ) -> String {
        self.declare_array(dtype, name, &count.into_iter().chain([lanes]).collect::<Vec<_>>())
    }

    /// WGSL has no way to ask for unrolling, and only constant indices keep arrays in registers.
    fn unrolled(&self, index: &str, count: usize, body: &str) -> String {
        (0..count).map(|step| format!("{{ const {index} = {step};\n{body}}}\n")).collect()
    }

    fn skip_if(&self, condition: &str, body: &str) -> String {
        format!("if !({condition}) {{\n{body}}}\n")
    }

    fn select(&self, condition: &str, if_true: &str, if_false: &str) -> String {
        format!("select({if_false}, {if_true}, {condition})")
    }

    fn load_element(&self, operand: &str, position: &str) -> String {
        format!("{operand}_get({position})")
    }

    fn load(&self, access: &VectorAccess) -> String {
        let VectorAccess { operand, vector, position, .. } = *access;
        if self.moves_quads(access) {
            let lanes = "array(quad.x, quad.y, quad.z, quad.w)";
            return format!("{{ let quad = {operand}_get4({position}); {vector} = {lanes}; }}\n");
        }
        Self::each_lane(access, |lane, position| format!("{lane} = {operand}_get({position});\n"))
    }

    fn store(&self, access: &VectorAccess) -> String {
        let VectorAccess { operand, vector, position, .. } = *access;
        if self.moves_quads(access) {
            let lanes = [0, 1, 2, 3].map(|lane| format!("{vector}[{lane}]")).join(", ");
            return format!("{operand}_set4({position}, vec4u({lanes}));\n");
        }
        Self::each_lane(access, |lane, position| format!("{operand}_set({position}, {lane});\n"))
    }

    fn lane(&self, vector: &str, lane: &str) -> String {
        format!("{vector}[{lane}]")
    }

    fn set_lane(&self, vector: &str, lane: &str, value: &str) -> String {
        format!("{vector}[{lane}] = {value};\n")
    }

    fn cast_index(&self, dtype: DType, index: &str) -> String {
        ops::cast(DType::I32, dtype, &format!("u32({index})"))
    }

    fn apply(&self, op: &Op, dtype: DType, operands: &[(String, DType)]) -> String {
        let (operand, from) = (|index: usize| operands[index].0.as_str(), operands[0].1);
        match *op {
            Op::Unary(op, _) => ops::unary(op, from, operand(0)),
            Op::Binary(op, ..) => ops::binary(op, from, operand(0), operand(1)),
            Op::Select(..) => self.select(&format!("{} != 0u", operand(0)), operand(1), operand(2)),
            Op::RandomWord(..) => {
                format!("random_word({}, {}, {})", operand(0), operand(1), operand(2))
            }
            Op::Cast(_) => ops::cast(from, dtype, operand(0)),
            Op::Bitcast(_) => operand(0).into(),
            Op::Scalar(_) | Op::Load(_) | Op::Coordinate(_) | Op::Reduce(..) => {
                unreachable!("{op:?} is not elementwise")
            }
        }
    }

    fn identity(&self, op: ReduceOp, dtype: DType) -> String {
        ops::fold(op, dtype).1
    }

    fn combine(&self, op: ReduceOp, dtype: DType, a: &str, b: &str) -> String {
        ops::binary(ops::fold(op, dtype).0, dtype, a, b)
    }

    fn reduce_block(&mut self, op: ReduceOp, dtype: DType, totals: &str) -> String {
        let (name, op) = (format!("reduce_{totals}"), ops::fold(op, dtype).0);
        let combine = |a: &str, b: &str| ops::binary(op, dtype, a, b);
        self.shader.team_fold((&name, bits_type(dtype)), self.team, combine);
        let nest = &self.launch.nest;
        let lanes = if nest.traversal == Traversal::Columns { nest.lanes } else { 1 };
        self.unrolled("j", lanes, &format!("{totals}[j] = {name}({totals}[j], thread);\n"))
    }
}
