//! Fusion groups, and the expressions that they compute.

use crate::layout::{AccessPattern, BufferId, Operand};
use foldhash::fast::FixedState;
use foldhash::{HashMap, HashMapExt};
use smallvec::SmallVec;
use std::hash::BuildHasher;
use weir_ir::kernel::{Arg, Extent, Level, Op, ValueId};
use weir_ir::{BinaryOp, DType, ReduceOp, UnaryOp};

pub(crate) type GroupId = usize;
pub(crate) type ExprId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum FusedOp {
    Copy,
    Unary(UnaryOp),
    Binary(BinaryOp),
    Select,
    RandomWord,
    Cast,
    Bitcast,
    Reduce(ReduceOp, Extent),
}

impl FusedOp {
    pub fn applied_to(self, operands: &[ValueId]) -> Op {
        match self {
            FusedOp::Copy => unreachable!("a copy is its operand's expression"),
            FusedOp::Unary(op) => Op::Unary(op, operands[0]),
            FusedOp::Binary(op) => Op::Binary(op, operands[0], operands[1]),
            FusedOp::Select => Op::Select(operands[0], operands[1], operands[2]),
            FusedOp::RandomWord => Op::RandomWord(operands[0], operands[1], operands[2]),
            FusedOp::Cast => Op::Cast(operands[0]),
            FusedOp::Bitcast => Op::Bitcast(operands[0]),
            FusedOp::Reduce(op, _) => Op::Reduce(op, operands[0]),
        }
    }
}

/// A function of a group's element index.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Expr {
    Scalar(Arg),
    Coordinate(AccessPattern),
    Load(Operand),
    Apply(FusedOp, SmallVec<[ExprId; 3]>),
}

/// How a fused op computes its buffer.
pub(super) struct Producer {
    pub op: FusedOp,
    pub operands: SmallVec<[Operand; 2]>,
    pub group: GroupId,
    pub expr: ExprId,
    pub level: Level,
    /// Where each element is stored, if not in order. Only [`Level::Element`] has one.
    pub layout: Option<AccessPattern>,
    /// None if it costs too much to compute again.
    pub remat: Option<Remat>,
}

impl Producer {
    /// Whether an operand reads each of its elements at the index at which it is computed.
    pub fn is_read_in_order_by(&self, operand: &Operand) -> bool {
        match &self.layout {
            Some(layout) => operand.pattern == *layout && operand.offset.is_zero(),
            None => operand.is_in_order(),
        }
    }
}

/// What it takes to compute a buffer again in a later kernel, in place of loading it.
#[derive(Clone, Copy)]
pub(super) struct Remat {
    /// In additions.
    pub cost: u32,
    /// The buffers that would be read in full.
    pub sources: [Option<BufferId>; 2],
}

/// A store that a group makes, if a later kernel or a result needs the buffer.
pub(super) struct Member {
    pub expr: ExprId,
    pub level: Level,
    pub to: Operand,
}

#[derive(Default)]
pub(super) struct Group {
    pub elements: usize,
    /// How its reductions divide the elements into rows. All of them do so in one way.
    pub split: Option<Extent>,
    pub members: Vec<Member>,
    /// When it runs: at the tick of its last member.
    pub tick: u32,
    /// Whether it may take more members, because nothing has loaded one yet.
    pub open: bool,
    pub size: GroupSize,
    /// The count of large temporaries when it first loaded one.
    pub holding_since: Option<u32>,
}

/// What the limits on a kernel's size apply to.
#[derive(Clone, Default)]
pub(super) struct GroupSize {
    /// All that its members are computed from, in ascending order.
    pub exprs: Vec<ExprId>,
    /// The [`AccessPattern::boundaries`] of all its loads and stores. Each must divide the next.
    pub boundaries: SmallVec<[usize; 6]>,
    /// How many of its stores fill only part of a buffer.
    pub parts: usize,
}

#[derive(Default)]
pub(super) struct Fusion {
    pub groups: Vec<Group>,
    /// Indexed by [`crate::program::BufferOrigin::Fused`].
    pub producers: Vec<Producer>,
    /// Operands come before their users.
    pub exprs: Vec<(Expr, DType)>,
    /// By their hashes, which keeps the table small enough to stay in cache.
    known: HashMap<u64, ExprId>,
    /// The result of each reduction so far.
    pub reductions: HashMap<(FusedOp, DType, Operand), BufferId>,
}

impl Fusion {
    pub fn with_capacity(nodes: usize) -> Fusion {
        Fusion {
            groups: Vec::with_capacity(nodes / 4),
            producers: Vec::with_capacity(nodes),
            exprs: Vec::with_capacity(nodes),
            known: HashMap::with_capacity(nodes),
            ..Fusion::default()
        }
    }

    pub fn close(&mut self, group: GroupId) {
        self.groups[group].open = false;
    }

    pub fn loads(&self, group: GroupId) -> impl Iterator<Item = BufferId> {
        self.groups[group].size.exprs.iter().filter_map(|&id| match &self.exprs[id as usize].0 {
            Expr::Load(from) => Some(from.buffer),
            _ => None,
        })
    }

    /// Equal expressions get one id (hash-consing), which eliminates common subexpressions.
    pub fn intern(&mut self, expr: Expr, dtype: DType) -> ExprId {
        let (key, new) = ((expr, dtype), self.exprs.len() as ExprId);
        let mut hash = FixedState::default().hash_one(&key);
        loop {
            match *self.known.entry(hash).or_insert(new) {
                id if id == new => break,
                id if self.exprs[id as usize] == key => return id,
                _ => hash = hash.wrapping_add(1),
            }
        }
        self.exprs.push(key);
        new
    }
}
