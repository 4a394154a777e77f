//! The fusion rules: which groups an op may join ([`Builder::candidates`]), how it then gets each
//! operand ([`Builder::build_operand`]), and how large a group may grow ([`Builder::fits`]).
//!
//! To add a fusion rule, widen one of the three, and assert its kernels in `tests/fuse.rs`. An op
//! that a rule refuses falls back to a group of its own, so no rule has to be complete.

use super::Builder;
use super::group::{Expr, ExprId, FusedOp, Group, GroupId, GroupSize, Member, Producer};
use crate::layout::{AccessPattern, BufferId, Offset, Operand};
use crate::program::BufferOrigin;
use smallvec::SmallVec;
use weir_ir::DType;
use weir_ir::kernel::{Extent, Level};

// Past these, a kernel runs out of registers on a GPU and out of cache on a CPU.
const MAX_VALUES: usize = 96;
const MAX_LOADS: usize = 24;
const MAX_PARTS: usize = 16;
const MAX_DIMS: usize = 6;
/// On a GPU each is a long stretch of code, which one small block would fetch just to run it once.
const MAX_REDUCTIONS: usize = 8;
/// A smaller operand costs little to copy.
const MIN_BOUND_BYTES: usize = 256 << 10;
/// A group takes no more members once this many large temporaries were made while it held one.
const MAX_WAIT: u32 = 4;
/// A kernel of this many elements takes about as long as a launch.
const SMALL_KERNEL: usize = 1 << 18;

/// The results of this many rows take too little memory for it to matter when they are computed.
const FEW_ROWS: usize = 1 << 14;

/// An op that looks for a group.
struct Request<'a> {
    op: FusedOp,
    dtype: DType,
    operands: &'a [Operand],
    /// How many elements each operand gives.
    count: usize,
    /// The part of an existing buffer that it writes, as for a concatenation. Else it gets a new one.
    part: Option<&'a Operand>,
    /// Where each element goes in a new buffer, if not in order.
    layout: Option<&'a AccessPattern>,
}

/// The index space of an op within its group.
#[derive(Clone, Copy, PartialEq)]
enum Space {
    Elements,
    /// One index for each row, for ops on the results of reductions.
    Rows(Extent),
    /// A single number.
    One,
}

/// One way to place a request: the group that would result.
struct Attempt {
    joined: SmallVec<[GroupId; 3]>,
    elements: usize,
    split: Option<Extent>,
    space: Space,
    may_remat: bool,
    size: GroupSize,
    loads: SmallVec<[BufferId; 4]>,
}

impl Attempt {
    /// Turns a pattern over `space` into one over the group's elements, and notes its boundaries.
    fn over_elements(&mut self, pattern: &AccessPattern, space: Space) -> Option<AccessPattern> {
        let pattern = match space {
            Space::Elements => pattern.clone(),
            Space::Rows(extent) => pattern.broadcast_rows(extent)?,
            Space::One => AccessPattern::new([(self.elements, 0)]),
        };
        self.size.boundaries.extend(pattern.boundaries());
        Some(pattern)
    }
}

impl Builder {
    /// A buffer that holds `op` of operands that give `count` elements each. An elementwise op
    /// may have a `layout`, which is a permutation.
    pub fn fuse(
        &mut self,
        op: FusedOp,
        dtype: DType,
        operands: &[Operand],
        count: usize,
        layout: Option<AccessPattern>,
    ) -> BufferId {
        // A mean and a variance of one array both sum it, each through a cast of its own.
        let reduction = matches!(op, FusedOp::Reduce(..))
            .then(|| (op, dtype, self.before_cast(&operands[0], count).clone()));
        if let Some(&known) = reduction.as_ref().and_then(|key| self.fusion.reductions.get(key)) {
            return known;
        }
        let request = Request { op, dtype, operands, count, part: None, layout: layout.as_ref() };
        let late = self.join_closed_rows(&request);
        let (group, expr, level, _) = late.unwrap_or_else(|| self.find_group(&request, None));
        let elements = if let FusedOp::Reduce(_, extent) = op { extent.rows() } else { count };
        let remat = self.remat_of(op, dtype, operands, count, layout.as_ref());
        let buffer =
            self.add_buffer(dtype, elements, BufferOrigin::Fused(self.fusion.producers.len()));
        let producer =
            Producer { op, operands: operands.into(), group, expr, level, layout, remat };
        let pattern = self.member_pattern(&producer);
        self.fusion.producers.push(producer);
        let to = Operand { buffer, pattern, offset: Offset::default() };
        self.fusion.groups[group].members.push(Member { expr, level, to });
        self.fusion.reductions.extend(reduction.map(|key| (key, buffer)));
        buffer
    }

    /// What was cast, if `operand` is the whole of a cast's `count` elements. Else `operand`.
    fn before_cast<'a>(&'a self, operand: &'a Operand, count: usize) -> &'a Operand {
        let is_whole = self.buffers[operand.buffer].elements == count && operand.is_in_order();
        match self.producer(operand.buffer) {
            Some(producer) if producer.op == FusedOp::Cast && is_whole => &producer.operands[0],
            _ => operand,
        }
    }

    /// Copies `count` elements into part of a written buffer, in the group `beside` if it fits.
    /// The caller closes the group that this returns.
    pub fn write_part(
        &mut self,
        from: Operand,
        to: Operand,
        count: usize,
        beside: Option<GroupId>,
    ) -> GroupId {
        let (op, dtype) = (FusedOp::Copy, self.buffers[to.buffer].dtype);
        let request =
            Request { op, dtype, operands: &[from], count, part: Some(&to), layout: None };
        let (group, expr, level, pattern) = self.find_group(&request, beside);
        let to = Operand { pattern: pattern.expect("a part has a pattern"), ..to };
        self.fusion.groups[group].members.push(Member { expr, level, to });
        group
    }

    /// Writes out a constant or an iota, for a kernel that must find it in memory.
    pub(super) fn fill_generator(&mut self, buffer: BufferId) {
        let count = self.buffers[buffer].elements;
        let whole =
            Operand { buffer, pattern: AccessPattern::in_order(count), offset: Offset::default() };
        let group = self.write_part(whole.clone(), whole, count, None);
        self.fusion.close(group);
    }

    /// Whether a kernel that uses `buffer` might load `other` to get it.
    pub fn may_load(&self, buffer: BufferId, other: BufferId) -> bool {
        let Some(producer) = self.producer(buffer) else { return buffer == other };
        buffer == other || self.fusion.loads(producer.group).any(|loaded| loaded == other)
    }

    /// Whether a group may take one more member, and so run later. It may not if that would keep
    /// large temporaries alive for long, or an array whose update could otherwise be made in place.
    fn can_wait(&self, id: GroupId) -> bool {
        let group = &self.fusion.groups[id];
        let waited = group.holding_since.map_or(0, |since| self.large_temporaries - since);
        let is_superseded = |buffer: BufferId| self.buffers[buffer].superseded;
        group.open
            && waited <= MAX_WAIT
            && (group.tick > self.last_superseding || !self.fusion.loads(id).any(is_superseded))
    }

    /// Whether a reduction could join its operand's group, but that this has other rows.
    pub fn is_split_otherwise(&self, operand: BufferId, extent: Extent) -> bool {
        let Some(producer) = self.producer(operand) else { return false };
        let group = &self.fusion.groups[producer.group];
        group.open && group.split.is_some_and(|split| split != extent)
    }

    /// Where a producer stores its value, for each of its group's elements.
    fn member_pattern(&self, producer: &Producer) -> AccessPattern {
        match (&self.fusion.groups[producer.group], producer.level, &producer.layout) {
            (_, _, Some(layout)) => layout.clone(),
            (Group { split: Some(extent), .. }, Level::Row, _) => AccessPattern::to_rows(*extent),
            (group, ..) => AccessPattern::in_order(group.elements),
        }
    }

    /// The open groups that compute an operand at the very index at which the request reads it.
    /// Those with reductions come first.
    fn candidates(&self, request: &Request) -> SmallVec<[(GroupId, Space); 3]> {
        let mut found: SmallVec<[(GroupId, Space); 3]> = SmallVec::new();
        for operand in request.operands.iter().filter(|operand| operand.offset.is_zero()) {
            let Some(producer) = self.producer(operand.buffer) else { continue };
            let group = &self.fusion.groups[producer.group];
            let space = match (producer.level, group.split) {
                _ if !self.can_wait(producer.group) => continue,
                (Level::Row, Some(extent)) if request.count == extent.rows() => Space::Rows(extent),
                _ if request.count == group.elements => Space::Elements,
                _ => continue,
            };
            let fits = match space {
                Space::Elements => operand.pattern == self.member_pattern(producer),
                _ => {
                    operand.pattern.is_in_order()
                        && request.layout.is_none()
                        && !matches!(request.op, FusedOp::Reduce(..))
                }
            };
            if fits && !found.iter().any(|&(group, _)| group == producer.group) {
                found.push((producer.group, space));
            }
        }
        found.sort_by_key(|&(group, _)| self.fusion.groups[group].split.is_none());
        found
    }

    /// An op on nothing but scalars and the rows of one closed group joins that all the same, as a
    /// sum's division by its count does. It loads nothing, so the group runs when it would have.
    fn join_closed_rows(
        &mut self,
        request: &Request,
    ) -> Option<(GroupId, ExprId, Level, Option<AccessPattern>)> {
        let id = request.operands.iter().find_map(|it| self.producer(it.buffer))?.group;
        let extent = self.fusion.groups[id].split.filter(|_| !self.fusion.groups[id].open)?;
        let is_at_hand = |operand: &Operand| match self.producer(operand.buffer) {
            Some(it) => it.group == id && it.level == Level::Row && operand.is_in_order(),
            None => matches!(self.buffers[operand.buffer].origin, BufferOrigin::Scalar(_)),
        };
        if request.count != extent.rows()
            || request.count > FEW_ROWS
            || request.layout.is_some()
            || matches!(request.op, FusedOp::Reduce(..))
            || !request.operands.iter().all(is_at_hand)
        {
            return None;
        }
        let space = Space::Rows(extent);
        let mut attempt = self.begin(request, &[(id, space)], true)?;
        let expr = self.build(&mut attempt, request.op, request.dtype, request.operands, space)?;
        (attempt.loads.is_empty() && self.fits(&mut attempt)).then(|| {
            self.fusion.groups[id].size = attempt.size;
            (id, expr, Level::Row, None)
        })
    }

    /// Tries all the candidates merged, then each alone, then a new group, and last a new group that
    /// loads every operand. Returns the group, the request's expression and level, and the pattern
    /// of its part.
    fn find_group(
        &mut self,
        request: &Request,
        beside: Option<GroupId>,
    ) -> (GroupId, ExprId, Level, Option<AccessPattern>) {
        let mut candidates = self.candidates(request);
        if let Some(group) = beside.filter(|&group| candidates.iter().all(|c| c.0 != group)) {
            let Group { open, elements, .. } = self.fusion.groups[group];
            if open && elements == request.count {
                candidates.push((group, Space::Elements));
            }
        }
        let together = (candidates.len() > 1).then_some(&candidates[..]);
        let choices = together.into_iter().chain(candidates.chunks(1)).chain([&[][..]]);
        let choices = choices.map(|joined| (joined, true)).chain([(&[][..], false)]);
        for (joined, may_remat) in choices {
            let Some(mut attempt) = self.begin(request, joined, may_remat) else { continue };
            let space = attempt.space;
            let Some(expr) =
                self.build(&mut attempt, request.op, request.dtype, request.operands, space)
            else {
                continue;
            };
            let pattern = request.part.map(|part| attempt.over_elements(&part.pattern, space));
            attempt
                .size
                .boundaries
                .extend(request.layout.into_iter().flat_map(AccessPattern::boundaries));
            if pattern == Some(None) || !self.fits(&mut attempt) {
                continue;
            }
            let by_row = space != Space::Elements || matches!(request.op, FusedOp::Reduce(..));
            let level = if by_row { Level::Row } else { Level::Element };
            return (self.commit(attempt), expr, level, pattern.flatten());
        }
        unreachable!("operands of one shape always fit a group of their own")
    }

    /// Merges the `joined` groups, unless their index spaces or their rows differ.
    fn begin(
        &self,
        request: &Request,
        joined: &[(GroupId, Space)],
        may_remat: bool,
    ) -> Option<Attempt> {
        let space = joined.first().map_or(Space::Elements, |&(_, space)| space);
        let sizes = joined.iter().map(|&(group, _)| self.fusion.groups[group].size.exprs.len());
        let exprs = Vec::with_capacity(sizes.sum::<usize>() + 4);
        let mut attempt = Attempt {
            joined: joined.iter().map(|&(group, _)| group).collect(),
            elements: if let Space::Rows(extent) = space {
                extent.elements()
            } else {
                request.count
            },
            split: if let FusedOp::Reduce(_, extent) = request.op { Some(extent) } else { None },
            space,
            may_remat,
            size: GroupSize {
                exprs,
                boundaries: SmallVec::new(),
                parts: request.part.iter().count(),
            },
            loads: SmallVec::new(),
        };
        for &(group, own_space) in joined {
            let group = &self.fusion.groups[group];
            attempt.split = attempt.split.or(group.split);
            if own_space != space || group.split.is_some() && group.split != attempt.split {
                return None;
            }
            attempt.size.exprs.extend_from_slice(&group.size.exprs);
            attempt.size.boundaries.extend_from_slice(&group.size.boundaries);
            attempt.size.parts += group.size.parts;
        }
        Some(attempt)
    }

    fn build(
        &mut self,
        attempt: &mut Attempt,
        op: FusedOp,
        dtype: DType,
        operands: &[Operand],
        space: Space,
    ) -> Option<ExprId> {
        let built = operands.iter().map(|operand| self.build_operand(attempt, operand, space));
        let operands: SmallVec<[ExprId; 3]> = built.collect::<Option<_>>()?;
        if op == FusedOp::Copy {
            return Some(operands[0]);
        }
        let expr = self.fusion.intern(Expr::Apply(op, operands), dtype);
        attempt.size.exprs.push(expr);
        Some(expr)
    }

    /// An operand is a scalar, an iota, a value of the group, a value computed again, or a load.
    /// It cannot be a load of the group's own member.
    fn build_operand(
        &mut self,
        attempt: &mut Attempt,
        operand: &Operand,
        space: Space,
    ) -> Option<ExprId> {
        let buffer = &self.buffers[operand.buffer];
        let dtype = buffer.dtype;
        let expr = match &buffer.origin {
            BufferOrigin::Scalar(arg) => Expr::Scalar(*arg),
            BufferOrigin::Iota if operand.offset.is_zero() => {
                Expr::Coordinate(attempt.over_elements(&operand.pattern, space)?)
            }
            _ => {
                let pattern = attempt.over_elements(&operand.pattern, space)?;
                if let Some(producer) = self.producer(operand.buffer) {
                    let is_joined = attempt.joined.contains(&producer.group);
                    let needs_stage =
                        producer.level == Level::Row && attempt.space == Space::Elements;
                    if is_joined
                        && operand.offset.is_zero()
                        && pattern == self.member_pattern(producer)
                        && (!needs_stage || attempt.split.is_some_and(Extent::allows_stages))
                    {
                        return Some(producer.expr);
                    }
                    let count = match space {
                        Space::Elements => attempt.elements,
                        Space::Rows(extent) => extent.rows(),
                        Space::One => 1,
                    };
                    let is_whole =
                        buffer.elements == count && producer.is_read_in_order_by(operand);
                    let is_worth_it =
                        attempt.may_remat && !buffer.stored && producer.remat.is_some();
                    if is_worth_it && (is_whole || buffer.elements == 1) {
                        let space = if is_whole { space } else { Space::One };
                        let (op, operands) = (producer.op, producer.operands.clone());
                        return self.build(attempt, op, dtype, &operands, space);
                    }
                    // A kernel casts a broadcast array, such as a norm's weight, for itself. A GPU
                    // would wait longer for a launch than it takes to widen it in every row.
                    if let (FusedOp::Cast, None, [from]) =
                        (producer.op, &producer.layout, &producer.operands[..])
                        && is_worth_it
                        && (count <= SMALL_KERNEL
                            || !self.target.is_host
                                && self.buffers[from.buffer].dtype.size() < dtype.size())
                        && operand.pattern.broadcasts()
                        && from.is_in_order()
                        && self.producer(from.buffer).is_none()
                    {
                        let from = Operand { buffer: from.buffer, ..operand.clone() };
                        return self.build(attempt, FusedOp::Cast, dtype, &[from], space);
                    }
                    if is_joined {
                        return None;
                    }
                }
                attempt.loads.push(operand.buffer);
                Expr::Load(Operand {
                    buffer: operand.buffer,
                    pattern,
                    offset: operand.offset.clone(),
                })
            }
        };
        let expr = self.fusion.intern(expr, dtype);
        attempt.size.exprs.push(expr);
        Some(expr)
    }

    /// Whether the group is within the limits. The last resort always is: it has one op.
    fn fits(&self, attempt: &mut Attempt) -> bool {
        let GroupSize { exprs, boundaries, parts } = &mut attempt.size;
        boundaries.extend(
            attempt.split.iter().flat_map(|split| [split.inner, split.inner * split.reduced]),
        );
        boundaries.retain(|&mut boundary| boundary != 1 && boundary != attempt.elements);
        boundaries.sort_unstable();
        boundaries.dedup();
        exprs.sort();
        exprs.dedup();
        let count = |is_kind: fn(&Expr) -> bool| {
            exprs.iter().filter(|&&id| is_kind(&self.fusion.exprs[id as usize].0)).count()
        };
        let is_within = |most: usize, is_kind| exprs.len() <= most || count(is_kind) <= most;
        // A large operand is not to be copied for want of a binding. A store and the copies take two.
        let room = self.target.bindings - 2;
        let is_large = |id: &&ExprId| match &self.fusion.exprs[**id as usize].0 {
            Expr::Load(from) => self.buffers[from.buffer].bytes() >= MIN_BOUND_BYTES,
            _ => false,
        };
        !attempt.may_remat
            || boundaries.windows(2).all(|pair| pair[1] % pair[0] == 0)
                && boundaries.len() < MAX_DIMS
                && exprs.len() <= MAX_VALUES
                && *parts <= MAX_PARTS
                && is_within(MAX_LOADS, |expr| matches!(expr, Expr::Load(_)))
                && (room >= MAX_LOADS || exprs.iter().filter(is_large).count() <= room)
                && (attempt.split.is_none()
                    || self.target.is_host
                    || is_within(MAX_REDUCTIONS, |it| {
                        matches!(it, Expr::Apply(FusedOp::Reduce(..), _))
                    }))
    }

    /// Makes the attempt a group, and closes the groups that it loads from.
    fn commit(&mut self, attempt: Attempt) -> GroupId {
        attempt.loads.iter().for_each(|&buffer| self.store(buffer));
        let id = attempt.joined.first().copied().unwrap_or_else(|| {
            self.fusion.groups.push(Group::default());
            self.fusion.groups.len() - 1
        });
        let mut members = std::mem::take(&mut self.fusion.groups[id].members);
        let holds = attempt.loads.iter().any(|&buffer| self.buffers[buffer].is_large_temporary());
        let earlier = attempt.joined.iter().map(|&group| self.fusion.groups[group].holding_since);
        let holding_since = earlier.flatten().chain(holds.then_some(self.large_temporaries)).min();
        for &other in attempt.joined.iter().skip(1) {
            for member in std::mem::take(&mut self.fusion.groups[other]).members {
                if let BufferOrigin::Fused(producer) = self.buffers[member.to.buffer].origin {
                    self.fusion.producers[producer].group = id;
                }
                members.push(member);
            }
        }
        let Attempt { elements, split, size, .. } = attempt;
        let tick = self.tick();
        self.fusion.groups[id] =
            Group { elements, split, members, tick, open: true, size, holding_since };
        id
    }
}
