//! Prints a loop nest as the body of a kernel.
//!
//! The loops, the index arithmetic and the order of loads, ops and stores are written here, in the
//! syntax that CUDA and WGSL have in common. A [`Renderer`] supplies the rest. The code expects
//! `threadIdx`, `blockIdx` and `blockDim`, and a signed type `I` that holds every offset.
//!
//! Value `n` is `vn`: a scalar if it is uniform, an array over a thread's rows (`j`) if it is a
//! row's, and an array over a thread's vectors (`k`) and their lanes (`j`) if it is an element's.
//! It is loaded through the vector `pn`. Store `n` goes through the vector `sn`.

use crate::nest::{LoopNest, Size, Traversal};
use crate::threads::{TILE, WARP};
use std::ops::Range;
use weir_ir::kernel::{Access, Arg, Level, Op, Value, ValueId};
use weir_ir::rewrite::{is_reduction, needed, pass_count, stores_at};
use weir_ir::{DType, ReduceOp};

/// Something that a kernel is given at its launch.
#[derive(Clone, Copy)]
pub enum KernelParam<'a> {
    Scalar(Arg, DType),
    Load(&'a Access),
    Coordinate(&'a [isize]),
    Store(&'a Access),
}

/// How the code reaches a [`KernelParam`].
#[derive(Clone, Default)]
pub struct Binding {
    /// A scalar's value, or the *position* of an array's first element: a pointer or an index, to
    /// which offsets can be added.
    pub base: String,
    /// An expression for each stride. One that is known to be 0 or 1 is just that digit.
    pub strides: Vec<String>,
}

/// A load or a store of one vector.
pub struct VectorAccess<'a> {
    /// The name that the operand was bound to.
    pub operand: &'a str,
    /// The variable that holds the vector.
    pub vector: &'a str,
    pub lanes: usize,
    /// The position of the first lane.
    pub position: &'a str,
    /// The step between lanes.
    pub stride: &'a str,
    /// How many lanes exist.
    pub valid: &'a str,
}

/// The syntax of one language. Statements end in a newline.
pub trait Renderer {
    /// Called once for each operand: those of the values in their order, then those of the stores.
    fn bind(&mut self, name: &str, operand: KernelParam) -> Binding;
    fn size(&mut self, size: Size) -> String;
    /// Declares `c{dim}` as `rest` modulo that dimension's count, and divides `rest` by the count.
    fn take_coordinate(&mut self, dim: usize) -> String;

    fn type_name(&self, dtype: DType) -> &'static str;
    /// Declares a variable. `ty` is its type in C++.
    fn declare(&self, ty: &str, name: &str, value: &str) -> String;
    fn declare_array(&self, dtype: DType, name: &str, lengths: &[usize]) -> String;
    /// Declares one vector, or an array of `count`.
    fn declare_vector(
        &self,
        dtype: DType,
        lanes: usize,
        name: &str,
        count: Option<usize>,
    ) -> String;
    /// Repeats `body` with `index` as a constant from 0 to `count`.
    fn unrolled(&self, index: &str, count: usize, body: &str) -> String;
    /// The body of an unrolled loop, which does nothing where `condition` holds.
    fn skip_if(&self, condition: &str, body: &str) -> String;
    /// Whether a vector past a row's end loads the row's first one, so that no load is in a branch.
    const LOADS_WITHOUT_BRANCHES: bool = false;
    fn select(&self, condition: &str, if_true: &str, if_false: &str) -> String;

    fn load_element(&self, operand: &str, position: &str) -> String;
    fn load(&self, access: &VectorAccess) -> String;
    fn store(&self, access: &VectorAccess) -> String;
    fn lane(&self, vector: &str, lane: &str) -> String;
    fn set_lane(&self, vector: &str, lane: &str, value: &str) -> String;

    /// An `I` as an integer dtype.
    fn cast_index(&self, dtype: DType, index: &str) -> String;
    /// An elementwise op that gives `dtype`, on its operands' expressions and dtypes.
    fn apply(&self, op: &Op, dtype: DType, operands: &[(String, DType)]) -> String;
    fn identity(&self, op: ReduceOp, dtype: DType) -> String;
    fn combine(&self, op: ReduceOp, dtype: DType, a: &str, b: &str) -> String;
    /// Reduces each element of the array `totals` in place, over the threads that share a row.
    /// Every thread of the block comes here.
    fn reduce_block(&mut self, op: ReduceOp, dtype: DType, totals: &str) -> String;
    /// An expression that reduces `value` over a warp. Only a language with warps is asked for it.
    fn reduce_warp(&self, _op: ReduceOp, _value: &str) -> String {
        unreachable!("the limits say that there are no warps")
    }
}

/// The statements of a kernel's body.
pub fn render(nest: &LoopNest, renderer: &mut impl Renderer) -> String {
    let mut printer = Printer::new(nest, renderer);
    let mut text = printer.locate_rows() + &printer.declare_values() + &printer.row_values(0);
    if !matches!(nest.traversal, Traversal::Elementwise { .. }) {
        let passes = pass_count(&nest.fused);
        for pass in 0..passes {
            text += &printer.pass(pass, pass + 1 == passes);
            text += &printer.row_values(pass + 1);
        }
        let axis = if printer.along_rows() { "x" } else { "y" };
        text += &format!("if (!live || threadIdx.{axis} != 0) {{ return; }}\n");
    }
    text + &printer.stores(Level::Row)
}

/// An operand, with its name in the code.
#[derive(Clone, Default)]
struct Bound {
    name: String,
    binding: Binding,
}

impl Bound {
    fn offset(&self, dims: impl Iterator<Item = usize>) -> String {
        let strides = &self.binding.strides;
        let terms = dims.filter(|&dim| strides[dim] != "0");
        terms.fold("0".into(), |sum, dim| format!("{sum} + c{dim} * {}", strides[dim]))
    }

    fn lane_stride(&self) -> &str {
        self.binding.strides.last().map_or("0", String::as_str)
    }
}

struct Printer<'a, R> {
    nest: &'a LoopNest,
    renderer: &'a mut R,
    values: &'a [Value],
    stages: Vec<usize>,
    /// One for each value, and then one for each store.
    operands: Vec<Bound>,
    /// The elements' values that earlier passes left in registers.
    in_registers: Vec<bool>,
}

impl<'a, R: Renderer> Printer<'a, R> {
    fn new(nest: &'a LoopNest, renderer: &'a mut R) -> Self {
        let fused = &nest.fused;
        let mut bind =
            |name: String, operand| Bound { binding: renderer.bind(&name, operand), name };
        let mut operands = Vec::new();
        for (id, value) in fused.values.iter().enumerate() {
            let name = format!("v{id}");
            operands.push(match &value.op {
                Op::Scalar(arg) => bind(name, KernelParam::Scalar(*arg, value.dtype)),
                Op::Load(from) => bind(name, KernelParam::Load(from)),
                Op::Coordinate(strides) => bind(name, KernelParam::Coordinate(strides)),
                _ => Bound::default(),
            });
        }
        for (id, store) in fused.stores.iter().enumerate() {
            operands.push(bind(format!("s{id}"), KernelParam::Store(&store.to)));
        }
        let (values, stages) = (&fused.values, fused.stages());
        Printer {
            nest,
            renderer,
            values,
            stages,
            operands,
            in_registers: vec![false; values.len()],
        }
    }

    fn reduced(&self) -> Range<usize> {
        self.nest.fused.reduced.clone()
    }

    fn row_dims(&self) -> impl Iterator<Item = usize> + use<R> {
        (0..self.reduced().start).chain(self.reduced().end..self.nest.fused.dims.len())
    }

    fn along_rows(&self) -> bool {
        matches!(self.nest.traversal, Traversal::Rows { .. } | Traversal::RowsByWarps)
    }

    /// How many neighbouring values of this level a thread has.
    fn lanes(&self, level: Level) -> usize {
        if level == Level::Row && self.along_rows() { 1 } else { self.nest.lanes }
    }

    /// The subscript of a row's value, inside a loop over lanes.
    fn row_lane(&self) -> &'static str {
        if self.along_rows() { "[0]" } else { "[j]" }
    }

    fn value(&self, id: usize) -> String {
        let subscript = match self.values[id].level {
            Level::Uniform => "",
            Level::Row => self.row_lane(),
            Level::Element => "[k][j]",
        };
        format!("v{id}{subscript}")
    }

    fn for_lanes(&self, level: Level, body: &str) -> String {
        self.renderer.unrolled("j", self.lanes(level), body)
    }

    /// Declares `name` as the lanes of a vector that exist, given how many elements are `left`.
    fn valid_lanes(&self, name: &str, left: &str) -> String {
        let LoopNest { lanes, masks_lanes, .. } = *self.nest;
        let count =
            if masks_lanes { format!("min({left}, I({lanes}))") } else { lanes.to_string() };
        self.renderer.declare("int", name, &count)
    }

    /// Splits `index` into the coordinates of `dims`.
    fn coordinates(&mut self, index: &str, dims: &[usize]) -> String {
        let mut text = self.renderer.declare("I", "rest", index);
        for (position, &dim) in dims.iter().enumerate().rev() {
            text += &match position {
                0 => self.renderer.declare("I", &format!("c{dim}"), "rest"),
                _ => self.renderer.take_coordinate(dim),
            };
        }
        text
    }

    /// Finds this thread's rows, and how many of them exist. In a reduction, a thread that has none
    /// stays, with an empty range, since every thread must reach each barrier.
    fn locate_rows(&mut self) -> String {
        let LoopNest { traversal, lanes, .. } = *self.nest;
        let mut text = String::new();
        for size in Size::ALL.into_iter().filter(|&size| self.nest.uses(size)) {
            let value = self.renderer.size(size);
            text += &self.renderer.declare("I", size.name(), &value);
        }
        let unit = match traversal {
            Traversal::Elementwise { tiled_dim: Some(_) } => "blockIdx.x",
            _ if self.along_rows() => "I(blockIdx.x) * blockDim.y + threadIdx.y",
            _ => "I(blockIdx.x) * blockDim.x + threadIdx.x",
        };
        text += &self.renderer.declare("I", "unit", unit);
        text += &self.renderer.declare("bool", "live", "unit < units");
        let index = self.renderer.select("live", "unit", "0");
        text += &self.coordinates(&index, &self.row_dims().collect::<Vec<_>>());
        let last = self.nest.fused.dims.len() - 1;
        if let Traversal::Elementwise { tiled_dim: Some(dim) } = traversal {
            text += &format!("c{last} = c{last} * {} + threadIdx.x;\n", TILE[0]);
            text += &format!("c{dim} = c{dim} * {} + threadIdx.y;\n", TILE[1]);
            text += &format!("live = (c{dim} < height) && (c{last} * {lanes} < width);\n");
        }
        if self.along_rows() {
            text += &self.renderer.declare("int", "rows", "1");
        } else {
            text += &format!("c{last} *= {lanes};\n");
            text += &self.valid_lanes("rows", &format!("width - c{last}"));
        }
        if let Traversal::Elementwise { .. } = traversal {
            return text + "if (!live) { return; }\n";
        }
        let end = self.renderer.select("live", "min(length, first + chunk)", "0");
        text + &self.renderer.declare("I", "first", "blockIdx.y * chunk")
            + &self.renderer.declare("I", "end", &end)
    }

    /// Moves each operand to this thread's rows, declares every value, and computes uniform ones.
    fn declare_values(&self) -> String {
        let mut text = String::new();
        for operand in self.operands.iter().filter(|it| !it.binding.strides.is_empty()) {
            let (name, offset) = (format!("{}_at", operand.name), operand.offset(self.row_dims()));
            text += &match operand.binding.base.as_str() {
                "0" => self.renderer.declare("I", &name, &offset),
                base => self.renderer.declare("auto", &name, &format!("{base} + ({offset})")),
            };
        }
        for (id, &Value { dtype, level, .. }) in self.values.iter().enumerate() {
            let (renderer, name, lanes) = (&*self.renderer, format!("v{id}"), self.lanes(level));
            text += &match level {
                Level::Uniform => {
                    renderer.declare(renderer.type_name(dtype), &name, &self.expression(id))
                }
                Level::Row => renderer.declare_array(dtype, &name, &[lanes]),
                Level::Element => {
                    renderer.declare_array(dtype, &name, &[self.nest.vectors(), lanes])
                }
            };
        }
        text
    }

    /// Where an operand's vector of this level starts.
    fn position(&self, operand: &Bound, level: Level) -> String {
        let dims = if level == Level::Element { self.reduced() } else { 0..0 };
        format!("{}_at + ({})", operand.name, operand.offset(dims))
    }

    fn access(
        &self,
        operand: &Bound,
        (vector, lanes): (&str, usize),
        level: Level,
        statement: fn(&R, &VectorAccess) -> String,
    ) -> String {
        let (position, stride) = (&self.position(operand, level), operand.lane_stride());
        let valid = if level == Level::Element { "valid" } else { "rows" };
        let access =
            VectorAccess { operand: &operand.name, vector, lanes, position, stride, valid };
        statement(self.renderer, &access)
    }

    /// Declares the vectors that a load fills, and gives the statement that fills one of them. One
    /// element serves all the lanes that it is broadcast to.
    fn load(&self, id: usize) -> (String, String) {
        let (Value { dtype, level, .. }, operand) = (&self.values[id], &self.operands[id]);
        let lanes = if operand.lane_stride() == "0" { 1 } else { self.lanes(*level) };
        let count = (*level == Level::Element).then(|| self.nest.vectors());
        let declaration = self.renderer.declare_vector(*dtype, lanes, &format!("p{id}"), count);
        (declaration, self.access(operand, (&self.loaded_vector(id), lanes), *level, R::load))
    }

    fn loaded_vector(&self, id: usize) -> String {
        if self.values[id].level == Level::Element { format!("p{id}[k]") } else { format!("p{id}") }
    }

    fn loads<'s>(&'s self, ids: &'s [usize]) -> impl Iterator<Item = (String, String)> + 's {
        ids.iter().filter(|&&id| matches!(self.values[id].op, Op::Load(_))).map(|&id| self.load(id))
    }

    fn expression(&self, id: usize) -> String {
        let (&Value { ref op, dtype, level }, operand) = (&self.values[id], &self.operands[id]);
        let (renderer, stride) = (&*self.renderer, operand.lane_stride());
        let lane = if stride == "0" { "0" } else { "j" };
        match op {
            Op::Scalar(_) => operand.binding.base.clone(),
            Op::Load(_) if level == Level::Uniform => {
                renderer.load_element(&operand.name, &format!("v{id}_at"))
            }
            Op::Load(_) => renderer.lane(&self.loaded_vector(id), lane),
            Op::Coordinate(_) => {
                let index = format!("{} + {lane} * {stride}", self.position(operand, level));
                renderer.cast_index(dtype, &index)
            }
            Op::Reduce(op, _) => renderer.identity(*op, dtype),
            _ => {
                let describe =
                    |id: ValueId| (self.value(id.into()), self.values[id as usize].dtype);
                renderer.apply(op, dtype, &op.operands().map(describe).collect::<Vec<_>>())
            }
        }
    }

    fn assign(&self, ids: &[usize]) -> String {
        ids.iter().map(|&id| format!("{} = {};\n", self.value(id), self.expression(id))).collect()
    }

    /// Computes the rows' values that are known after `stage` passes.
    fn row_values(&self, stage: usize) -> String {
        let ids = (0..self.values.len()).filter(|&id| {
            let Value { op, level, .. } = &self.values[id];
            *level == Level::Row && self.stages[id] == stage && !is_reduction(op)
        });
        let ids: Vec<usize> = ids.collect();
        let loads: String =
            self.loads(&ids).map(|(declaration, load)| declaration + &load).collect();
        loads + &self.for_lanes(Level::Row, &self.assign(&ids))
    }

    /// A loop over those of a step's vectors that exist, or over all with the first for the others.
    fn for_vectors(&mut self, body: &str, takes_all: bool) -> String {
        let LoopNest { lanes, run, unroll, traversal, .. } = *self.nest;
        let mut head = String::new();
        if self.along_rows() {
            // Whatever the lanes, a thread takes the same elements in the same order.
            let (vector, lane) = (format!("k * {lanes} / {run}"), format!("k * {lanes} % {run}"));
            let place = match traversal {
                Traversal::RowsByWarps => format!(
                    "(threadIdx.x / {WARP} * {unroll} + {vector}) * {WARP} + threadIdx.x % {WARP}"
                ),
                _ => format!("{vector} * blockDim.x + threadIdx.x"),
            };
            let element = format!("start + ({place}) * {run} + {lane}");
            head += &self.renderer.declare("I", "r", &element);
            head += &self.valid_lanes("valid", "end - r");
        } else {
            head += &self.renderer.declare("I", "r", "start + k * blockDim.y + threadIdx.y");
            head += &self.renderer.declare("int", "valid", "rows");
        }
        let index = if takes_all { self.renderer.select("r < end", "r", "0") } else { "r".into() };
        let body = self.coordinates(&index, &self.reduced().collect::<Vec<_>>()) + body;
        let body = head + &if takes_all { body } else { self.renderer.skip_if("r >= end", &body) };
        self.renderer.unrolled("k", self.nest.vectors(), &body)
    }

    /// Goes through the rows once. It finds the reductions that are known after this pass, and in
    /// the last pass it stores the elements.
    fn pass(&mut self, pass: usize, is_last: bool) -> String {
        let LoopNest { ref fused, traversal, run, unroll, .. } = *self.nest;
        let reductions = self.values.iter().enumerate().filter_map(|(id, value)| match value.op {
            Op::Reduce(op, operand) if self.stages[id] == pass + 1 => {
                Some(Reduction { id, op, dtype: value.dtype, operand })
            }
            _ => None,
        });
        let reductions: Vec<_> = reductions.collect();
        let stored = stores_at(fused, Level::Element).filter(|_| is_last).map(|store| store.value);
        let known = |id: usize| self.in_registers[id] || self.values[id].level != Level::Element;
        let needed = needed(fused, reductions.iter().map(|it| it.operand).chain(stored), known);
        let ids: Vec<usize> = (0..needed.len()).filter(|&id| needed[id] && !known(id)).collect();

        let totals: Vec<usize> = reductions.iter().map(|it| it.id).collect();
        let mut text = self.for_lanes(Level::Row, &self.assign(&totals));
        let step = self.step(&ids, &reductions, is_last);
        if let Traversal::Rows { in_registers: true } = traversal {
            ids.iter().for_each(|&id| self.in_registers[id] = true);
            text += &format!("{{\n{}{step}}}\n", self.renderer.declare("I", "start", "0"));
        } else {
            let start = self.renderer.declare("I", "start", "first");
            let stride = match self.along_rows() {
                true => format!("{} * blockDim.x", unroll * run),
                false => format!("{unroll} * blockDim.y"),
            };
            let head = format!("{} start < end; start += {stride}", start.trim_end());
            text += &format!("for ({head}) {{\n{step}}}\n");
        }
        for Reduction { id, op, dtype, .. } in reductions {
            text += &self.renderer.reduce_block(op, dtype, &format!("v{id}"));
        }
        text
    }

    /// One step of a pass, which computes the values `ids`. It loads all its elements before it
    /// stores any. It has totals of its own, so that no chain of additions is long.
    fn step(&mut self, ids: &[usize], reductions: &[Reduction], stores: bool) -> String {
        let (declarations, loads): (String, String) = self.loads(ids).unzip();
        let mut text = declarations + &self.for_vectors(&loads, R::LOADS_WITHOUT_BRANCHES);

        let (row, renderer) = (self.row_lane(), &*self.renderer);
        let (mut per_lane, mut per_row) = (self.assign(ids), String::new());
        for &Reduction { id, op, dtype, operand } in reductions {
            let (total, own) = (self.value(id), format!("step{id}{row}"));
            text += &renderer.declare_array(dtype, &format!("step{id}"), &[self.lanes(Level::Row)]);
            text += &self.for_lanes(Level::Row, &format!("{own} = {};\n", self.expression(id)));
            let next = renderer.combine(op, dtype, &own, &self.value(operand.into()));
            // In a reduction of columns a lane is a row, and one that does not exist is never stored.
            per_lane += &match self.along_rows() {
                true => format!("if (j < valid) {{ {own} = {next}; }}\n"),
                false => format!("{own} = {next};\n"),
            };
            let add = format!("{total} = {};\n", renderer.combine(op, dtype, &total, &own));
            let rounds = dtype.is_inexact() && !matches!(op, ReduceOp::Max | ReduceOp::Min);
            per_row += &match self.nest.traversal {
                Traversal::RowsByWarps if rounds => format!(
                    "{own} = {};\nif (threadIdx.x % {WARP} == 0) {{ {add} }}\n",
                    renderer.reduce_warp(op, &own)
                ),
                _ => add,
            };
        }
        let mut per_vector = self.for_lanes(Level::Element, &per_lane);
        if stores {
            per_vector += &self.stores(Level::Element);
        }
        text + &self.for_vectors(&per_vector, false) + &self.for_lanes(Level::Row, &per_row)
    }

    fn stores(&self, level: Level) -> String {
        let (mut text, lanes) = (String::new(), self.lanes(level));
        let stores = self.nest.fused.stores.iter().zip(&self.operands[self.values.len()..]);
        for (store, operand) in stores.filter(|(store, _)| store.level == level) {
            let (renderer, name) = (&*self.renderer, operand.name.as_str());
            if level == Level::Row && self.nest.uses(Size::SplitStride) {
                text += &format!("{name}_at += blockIdx.y * split_stride;\n");
            }
            text += &renderer.declare_vector(store.to.dtype, lanes, name, None);
            let set_lane = renderer.set_lane(name, "j", &self.value(store.value.into()));
            text += &self.for_lanes(level, &set_lane);
            text += &self.access(operand, (name, lanes), level, R::store);
        }
        text
    }
}

#[derive(Clone, Copy)]
struct Reduction {
    id: usize,
    op: ReduceOp,
    dtype: DType,
    operand: ValueId,
}
