//! A kernel's values as a graph in which each node is one loop.

use super::grid::{Grid, crosses};
use super::iota::Threshold;
use crate::elementwise::{self, Link, Loop, Scalars};
use crate::launch::undefined;
use crate::layout::Layout;
use crate::reduce::Reducer;
use smallvec::{SmallVec, smallvec};
use weir_ir::kernel::{Access, Arg, Fused, Level, Op, Value, ValueId};
use weir_ir::{BinaryOp, DType, ReduceOp, Result, Strides, UnaryOp};

pub type NodeId = usize;

/// Memory that a kernel loads or stores, laid out over its rows or over its elements.
pub struct MemoryStream {
    pub address: Arg,
    pub layout: Layout,
    pub size: usize,
    pub stored: bool,
    /// Whether it is broadcast along no axis, so that each tile has new elements to prefetch.
    pub flows: bool,
    pub crossing: Option<Crossing>,
}

/// What a load needs to go through [panels](super::panels).
#[derive(Clone, Copy)]
pub struct Crossing {
    /// Its stride along [`Grid::crossing`].
    pub stride: isize,
    /// Where its panel starts among a worker's.
    pub panel: usize,
}

#[derive(Clone, Copy)]
pub enum LoopKind {
    Arg(Arg),
    /// These three name a stream.
    Load(usize),
    Coordinate(usize),
    Threshold(usize, Threshold),
    Map(Loop),
    /// Repeats a value of this lower level.
    Spread(Level),
    Reduce(Reducer),
}

pub struct LoopNode {
    pub source: LoopKind,
    pub operands: SmallVec<[NodeId; 3]>,
    /// Bytes in an element.
    pub size: usize,
    pub level: Level,
    /// How many passes must end before it is known.
    pub stage: usize,
    /// Whether it is the same in every tile, or in every tile within one [`Grid::period`].
    pub constant: bool,
    /// About how many cycles eight elements take.
    cost: usize,
}

pub struct StoredNode {
    pub node: NodeId,
    pub stream: usize,
}

/// Nodes are in dependency order. Some may be unused.
pub struct LoopGraph {
    pub nodes: Vec<LoopNode>,
    pub streams: Vec<MemoryStream>,
    pub outputs: Vec<StoredNode>,
}

impl LoopGraph {
    pub fn new(kernel: &Fused, grid: &Grid) -> Result<LoopGraph> {
        let count = kernel.values.len();
        let nodes = Vec::with_capacity(2 * count);
        let graph = LoopGraph { nodes, streams: Vec::new(), outputs: Vec::new() };
        let (forms, spreads) = (Vec::with_capacity(count), Vec::with_capacity(2 * count));
        let rows_are_scalars = grid.rows_are_scalars();
        let (mut reads, paired) = (vec![0; count], vec![false; count]);
        let operands = kernel.values.iter().flat_map(|value| value.op.operands());
        let stored = kernel.stores.iter().map(|store| store.value);
        operands.chain(stored).for_each(|value| reads[value as usize] += 1);
        let mut builder =
            Builder { kernel, grid, rows_are_scalars, graph, forms, spreads, reads, paired };
        for value in &kernel.values {
            let forms = builder.value(value)?;
            builder.forms.push(forms);
        }
        for store in &kernel.stores {
            let node = builder.spread(builder.stored(store.value), store.level);
            let stream = builder.stream(&store.to, store.level, true);
            builder.graph.outputs.push(StoredNode { node, stream });
        }
        Ok(builder.graph)
    }

    /// About how many cycles eight of the kernel's elements take.
    pub fn cost(&self) -> usize {
        let varying = self.nodes.iter().filter(|node| node.level == Level::Element);
        varying.map(|node| node.cost).sum::<usize>() + 2 * self.outputs.len()
    }
}

/// A value's nodes. They differ for the 16-bit floats, which are computed as `f32`.
#[derive(Clone, Copy)]
struct Forms {
    stored: NodeId,
    computed: NodeId,
}

struct Builder<'a> {
    kernel: &'a Fused,
    grid: &'a Grid,
    rows_are_scalars: bool,
    graph: LoopGraph,
    forms: Vec<Forms>,
    /// For each node, its spreads to `Row` and to `Element`.
    spreads: Vec<[Option<NodeId>; 2]>,
    /// For each value, how often it is read, and whether it has taken in one of its operands.
    reads: Vec<usize>,
    paired: Vec<bool>,
}

impl Builder<'_> {
    fn stored(&self, value: ValueId) -> NodeId {
        self.forms[value as usize].stored
    }

    fn computed(&self, value: ValueId) -> NodeId {
        self.forms[value as usize].computed
    }

    fn dtype(&self, value: ValueId) -> DType {
        self.kernel.values[value as usize].dtype
    }

    fn level(&self, node: NodeId) -> Level {
        self.graph.nodes[node].level
    }

    fn is_scalar(&self, node: NodeId) -> bool {
        self.level(node) == Level::Uniform
            || self.level(node) == Level::Row && self.rows_are_scalars
    }

    fn value(&mut self, value: &Value) -> Result<Forms> {
        let Value { ref op, dtype, level } = *value;
        let wide = dtype.accumulator();
        let computed = match *op {
            Op::Scalar(arg) => {
                let node = self.push(LoopKind::Arg(arg), &[], dtype, Level::Uniform);
                return self.widened(node, dtype);
            }
            Op::Load(ref access) => {
                let is_scalar = level == Level::Element && self.grid.sees_one_element(access);
                let level = if is_scalar { Level::Uniform } else { level };
                let node = self.leaf(LoopKind::Load, access, level);
                return self.widened(node, dtype);
            }
            Op::Bitcast(a) => return self.widened(self.stored(a), dtype),
            Op::Cast(a) if self.dtype(a) == dtype => return Ok(self.forms[a as usize]),
            Op::Cast(a) => self.cast(self.computed(a), self.dtype(a).accumulator(), wide)?,
            Op::Coordinate(ref strides) => self.coordinate(strides, dtype, level),
            Op::Unary(op, a) => {
                let input = self.dtype(a).accumulator();
                let body = elementwise::unary(op, input).ok_or_else(|| undefined(op, input))?;
                let node = self.map(body, &[self.computed(a)], wide);
                let cheap = matches!(op, UnaryOp::Abs | UnaryOp::Neg | UnaryOp::Not);
                self.costing(node, if cheap { 1 } else { 10 })
            }
            Op::Binary(op, a, b) => {
                let paired = self.pair(op, a, b, false).or_else(|| self.pair(op, b, a, true));
                let paired = paired.or_else(|| self.square_of_cast(op, a, b));
                match paired.or_else(|| self.threshold(op, a, b)) {
                    Some(node) => node,
                    None => self.binary(op, a, b, wide)?,
                }
            }
            Op::Select(holds, a, b) => {
                let [stored, computed] =
                    [(Self::stored as fn(&Self, _) -> _, dtype), (Self::computed, wide)]
                        .map(|(form, dtype)| ([holds, a, b].map(|value| form(self, value)), dtype));
                let mut select = |(operands, dtype)| self.select(operands, dtype);
                let stored = select(stored);
                let computed = if wide == dtype { stored } else { select(computed) };
                return Ok(Forms { stored, computed });
            }
            Op::RandomWord(key, index, count) => {
                let operands = [key, index, count].map(|value| self.computed(value));
                let scalars =
                    self.level(operands[0]).max(self.level(operands[2])) == Level::Uniform;
                let body = elementwise::random_word(scalars);
                let node = match scalars {
                    true => {
                        self.push(LoopKind::Map(body), &operands, dtype, self.level(operands[1]))
                    }
                    false => self.map(body, &operands, dtype),
                };
                self.costing(node, 40)
            }
            Op::Reduce(op, a) => {
                let plain = Reducer::new(op, dtype).ok_or_else(|| undefined(op, dtype))?;
                let (reducer, a) = self.widening_sum(op, a).unwrap_or((plain, a));
                let operand = self.spread(self.computed(a), Level::Element);
                self.push(LoopKind::Reduce(reducer), &[operand], dtype, Level::Row)
            }
        };
        if wide == dtype {
            return Ok(Forms { stored: computed, computed });
        }
        let rounded = self.map(elementwise::round_to(dtype), &[computed], wide);
        Ok(Forms { stored: self.cast(computed, wide, dtype)?, computed: rounded })
    }

    fn widened(&mut self, stored: NodeId, dtype: DType) -> Result<Forms> {
        Ok(Forms { stored, computed: self.cast(stored, dtype, dtype.accumulator())? })
    }

    /// One loop for `op` and for the op that gives its operand `inner`, if nothing else reads that.
    fn pair(
        &mut self,
        op: BinaryOp,
        inner: ValueId,
        other: ValueId,
        swapped: bool,
    ) -> Option<NodeId> {
        let Value { op: Op::Binary(inner_op, a, b), dtype: DType::F32, level: Level::Element } =
            self.kernel.values[inner as usize]
        else {
            return None;
        };
        let [a, b, c] = [a, b, other].map(|value| self.computed(value));
        let LoopNode { constant, level, .. } = self.graph.nodes[self.computed(inner)];
        let is_cheaper_apart = constant || level < Level::Element;
        if is_cheaper_apart || self.reads[inner as usize] > 1 || self.paired[inner as usize] {
            return None;
        }
        let transposed = self.is_scalar(a);
        let (a, b) = if transposed { (b, a) } else { (a, b) };
        let first = Link { op: inner_op, swapped: transposed, scalar: self.is_scalar(b) };
        let body = elementwise::pair(first, Link { op, swapped, scalar: self.is_scalar(c) })?;
        let operands = [a, b, c].map(|node| {
            if self.is_scalar(node) { node } else { self.spread(node, Level::Element) }
        });
        self.paired[self.forms.len()] = true;
        Some(self.push(LoopKind::Map(body), &operands, DType::F32, Level::Element))
    }

    /// The narrower float that a value is the `f64` cast of.
    fn before_cast(&self, value: ValueId) -> Option<ValueId> {
        let Value { op: Op::Cast(narrow), dtype: DType::F64, .. } =
            self.kernel.values[value as usize]
        else {
            return None;
        };
        (self.dtype(narrow).accumulator() == DType::F32).then_some(narrow)
    }

    /// One loop for the `f64` square of a narrower float, which every norm sums.
    fn square_of_cast(&mut self, op: BinaryOp, a: ValueId, b: ValueId) -> Option<NodeId> {
        let narrow = self.before_cast(a).filter(|_| op == BinaryOp::Mul && a == b)?;
        Some(self.map(elementwise::wide_square(), &[self.computed(narrow)], DType::F64))
    }

    /// A sum along rows that takes in such a cast or square, and the narrower float that it reads.
    fn widening_sum(&self, op: ReduceOp, terms: ValueId) -> Option<(Reducer, ValueId)> {
        let (cast, squares) = match self.kernel.values[terms as usize].op {
            Op::Binary(BinaryOp::Mul, a, b) if a == b => (a, true),
            _ => (terms, false),
        };
        let applies = op == ReduceOp::Sum && self.grid.extent.inner == 1;
        Some((Reducer::widening(squares), self.before_cast(cast).filter(|_| applies)?))
    }

    fn coordinate(&mut self, strides: &Strides, dtype: DType, level: Level) -> NodeId {
        let access = Access { address: 0, dtype, strides: strides.clone() };
        let node = self.leaf(LoopKind::Coordinate, &access, level);
        self.graph.streams.last_mut().into_iter().for_each(|stream| stream.flows = false);
        node
    }

    fn threshold(&mut self, op: BinaryOp, a: ValueId, b: ValueId) -> Option<NodeId> {
        let (threshold, strides, scalar) = Threshold::find(self.kernel, op, a, b)?;
        let (node, scalar) =
            (self.coordinate(strides, DType::I32, Level::Element), self.computed(scalar));
        let source = LoopKind::Threshold(self.graph.streams.len() - 1, threshold);
        let own = &mut self.graph.nodes[node];
        (own.source, own.operands, own.size) = (source, smallvec![scalar], 1);
        Some(node)
    }

    fn select(&mut self, [holds, a, b]: [NodeId; 3], dtype: DType) -> NodeId {
        let level =
            [holds, a, b].map(|node| self.level(node)).into_iter().fold(Level::Uniform, Level::max);
        let scalars = [a, b].map(|node| self.level(node) < level && self.is_scalar(node));
        let operands = [(holds, false), (a, scalars[0]), (b, scalars[1])]
            .map(|(node, scalar)| if scalar { node } else { self.spread(node, level) });
        self.push(
            LoopKind::Map(elementwise::select(dtype.size(), scalars)),
            &operands,
            dtype,
            level,
        )
    }

    fn binary(&mut self, op: BinaryOp, a: ValueId, b: ValueId, result: DType) -> Result<NodeId> {
        let input = self.dtype(a).accumulator();
        let (a, b) = (self.computed(a), self.computed(b));
        let level = self.level(a).max(self.level(b));
        let stands_for_all = |node| self.level(node) < level && self.is_scalar(node);
        let scalar = (stands_for_all(a).then_some(Scalars::First))
            .or(stands_for_all(b).then_some(Scalars::Second));
        let node = match scalar.and_then(|side| elementwise::binary_with_scalar(op, input, side)) {
            Some(body) => self.push(LoopKind::Map(body), &[a, b], result, level),
            None => {
                let body = elementwise::binary(op, input).ok_or_else(|| undefined(op, input))?;
                self.map(body, &[a, b], result)
            }
        };
        use BinaryOp::{Atan2, Div, FloorDiv, LogAddExp, Pow, Rem, XDivY};
        let cost = match op {
            Div | XDivY => 4,
            Pow | FloorDiv | Rem | Atan2 | LogAddExp => 30,
            _ => 1,
        };
        Ok(self.costing(node, cost))
    }

    fn cast(&mut self, node: NodeId, from: DType, to: DType) -> Result<NodeId> {
        let via = match (from, to) {
            _ if from == to => return Ok(node),
            _ if from.is_integer() && to.is_integer() && from.size() == to.size() => {
                return Ok(node);
            }
            (DType::F32, DType::C64) | (DType::C64, DType::F32 | DType::Bool) => None,
            (DType::C64, _) | (_, DType::C64) => Some(DType::F32),
            _ => (from.is_float() && to.is_integer() && to.size() < 4).then_some(DType::I32),
        };
        if let Some(via) = via {
            let halfway = self.cast(node, from, via)?;
            return self.cast(halfway, via, to);
        }
        let body = elementwise::cast(from, to).ok_or_else(|| undefined(("Cast", to), from))?;
        Ok(self.map(body, &[node], to))
    }

    /// A loop whose operands are all brought to one level.
    fn map(&mut self, body: Loop, operands: &[NodeId], dtype: DType) -> NodeId {
        let level = operands.iter().map(|&node| self.level(node)).fold(Level::Uniform, Level::max);
        let operands: SmallVec<[NodeId; 3]> =
            operands.iter().map(|&node| self.spread(node, level)).collect();
        self.push(LoopKind::Map(body), &operands, dtype, level)
    }

    fn spread(&mut self, node: NodeId, level: Level) -> NodeId {
        let LoopNode { level: from, size, stage, constant, .. } = self.graph.nodes[node];
        if from >= level {
            return node;
        }
        let slot = usize::from(level == Level::Element);
        if let Some(known) = self.spreads[node][slot] {
            return known;
        }
        let (source, operands) = (LoopKind::Spread(from), smallvec![node]);
        let spread = self.add(LoopNode { source, operands, size, level, stage, constant, cost: 1 });
        self.spreads[node][slot] = Some(spread);
        spread
    }

    fn leaf(&mut self, source: fn(usize) -> LoopKind, access: &Access, level: Level) -> NodeId {
        let stream = self.stream(access, level, false);
        let node = self.push(source(stream), &[], access.dtype, level);
        let mut moving = access.strides[self.grid.moving.clone()].iter();
        let constant = moving.all(|&stride| stride == 0);
        self.graph.nodes[node].constant = constant;
        if matches!(source(stream), LoopKind::Load(_)) && level == Level::Element && !constant {
            let axis = self.grid.crossing.filter(|&axis| crosses(&access.strides, axis));
            self.graph.streams[stream].crossing =
                axis.map(|axis| Crossing { stride: access.strides[axis], panel: 0 });
        }
        self.costing(node, 2)
    }

    fn stream(&mut self, access: &Access, level: Level, stored: bool) -> usize {
        let Fused { dims, reduced, .. } = self.kernel;
        let axes = (0..dims.len()).filter(|axis| level != Level::Row || !reduced.contains(axis));
        let layout = Layout::new(axes.map(|axis| (dims[axis], access.strides[axis])));
        let flows =
            dims.iter().zip(&access.strides).all(|(&length, &stride)| length == 1 || stride != 0);
        let Access { address, dtype, .. } = *access;
        let size = dtype.size();
        self.graph.streams.push(MemoryStream {
            address,
            layout,
            size,
            stored,
            flows,
            crossing: None,
        });
        self.graph.streams.len() - 1
    }

    fn costing(&mut self, node: NodeId, cost: usize) -> NodeId {
        self.graph.nodes[node].cost = cost;
        node
    }

    fn push(
        &mut self,
        source: LoopKind,
        operands: &[NodeId],
        dtype: DType,
        level: Level,
    ) -> NodeId {
        let reduces = matches!(source, LoopKind::Reduce(_));
        let inputs = || operands.iter().map(|&node| &self.graph.nodes[node]);
        let stage = inputs().map(|node| node.stage).max().unwrap_or(0) + usize::from(reduces);
        let constant = !reduces && inputs().all(|node| node.constant);
        let (operands, size) = (operands.into(), dtype.size());
        self.add(LoopNode { source, operands, size, level, stage, constant, cost: 1 })
    }

    fn add(&mut self, node: LoopNode) -> NodeId {
        self.graph.nodes.push(node);
        self.spreads.push([None; 2]);
        self.graph.nodes.len() - 1
    }
}
