//! Changes to a fused kernel that keep its meaning.

use crate::fused::{Fused, Level, Op, Store, Value, ValueId};
use crate::operand::{Access, Arg};
use crate::shape::contiguous_strides;
use crate::{DType, Shape, Strides};
use smallvec::SmallVec;

/// The strides of each load, coordinate and store, in that kernel's order.
pub fn all_strides(fused: &mut Fused) -> SmallVec<[&mut Strides; 8]> {
    let of_values = fused.values.iter_mut().filter_map(|value| match &mut value.op {
        Op::Load(Access { strides, .. }) | Op::Coordinate(strides) => Some(strides),
        _ => None,
    });
    of_values.chain(fused.stores.iter_mut().map(|store| &mut store.to.strides)).collect()
}

/// Drops dimensions of length 1, and merges neighbours of one group that every access steps
/// through as one.
pub fn merge_dims(fused: &mut Fused) {
    let (mut dims, mut reduced) = (std::mem::take(&mut fused.dims), fused.reduced.clone());
    let mut strides = all_strides(fused);
    for dim in (0..dims.len()).rev() {
        let next = dim + 1;
        let merges = next < dims.len()
            && next != reduced.start
            && next != reduced.end
            && strides.iter().all(|strides| strides[dim] == strides[next] * dims[next] as isize);
        if merges {
            dims[next] *= dims[dim];
        }
        if merges || dims[dim] == 1 {
            dims.remove(dim);
            for strides in &mut strides {
                strides.remove(dim);
            }
            let shift = |bound: usize| bound - usize::from(dim < bound);
            reduced = shift(reduced.start)..shift(reduced.end);
        }
    }
    drop(strides);
    (fused.dims, fused.reduced) = (dims, reduced);
}

/// Replaces the reduced dimensions by one that no access steps along.
pub fn replace_reduced(fused: &mut Fused, length: usize) {
    let reduced = fused.reduced.clone();
    for strides in all_strides(fused) {
        strides.drain(reduced.clone());
        strides.insert(reduced.start, 0);
    }
    fused.dims.drain(reduced.clone());
    fused.dims.insert(reduced.start, length);
    fused.reduced = reduced.start..reduced.start + 1;
}

/// Builds a kernel value by value.
pub struct Builder(pub Fused);

impl Builder {
    pub fn new(dims: Shape, reduced: std::ops::Range<usize>) -> Builder {
        Builder(Fused { dims, reduced, values: Vec::new(), stores: Vec::new() })
    }

    pub fn push(&mut self, op: Op, dtype: DType, level: Level) -> ValueId {
        self.0.values.push(Value { op, dtype, level });
        (self.0.values.len() - 1) as ValueId
    }

    pub fn load(&mut self, from: Access, level: Level) -> ValueId {
        let dtype = from.dtype;
        self.push(Op::Load(from), dtype, level)
    }

    pub fn cast(&mut self, id: ValueId, dtype: DType) -> ValueId {
        let value = &self.0.values[id as usize];
        if value.dtype == dtype { id } else { self.push(Op::Cast(id), dtype, value.level) }
    }

    pub fn store(&mut self, value: ValueId, address: Arg, strides: Strides, level: Level) {
        let to = Access { address, dtype: self.0.values[value as usize].dtype, strides };
        self.0.stores.push(Store { value, to, level });
    }
}

/// The part of `fused` that `stores` need. `replace` may build any value in another way.
pub fn extract(
    fused: &Fused,
    stores: impl Iterator<Item = Store>,
    mut replace: impl FnMut(&mut Builder, usize) -> Option<ValueId>,
) -> Fused {
    let mut builder = Builder::new(fused.dims.clone(), fused.reduced.clone());
    let mut ids = Vec::with_capacity(fused.values.len());
    for (old, value) in fused.values.iter().enumerate() {
        let new = replace(&mut builder, old)
            .unwrap_or_else(|| builder.push(renumber(&value.op, &ids), value.dtype, value.level));
        ids.push(new);
    }
    builder
        .0
        .stores
        .extend(stores.map(|store| Store { value: ids[store.value as usize], ..store }));
    without_unused(builder.0)
}

fn without_unused(mut fused: Fused) -> Fused {
    let needed = needed(&fused, fused.stores.iter().map(|store| store.value), |_| false);
    let mut ids = Vec::with_capacity(needed.len());
    for (value, needed) in std::mem::take(&mut fused.values).into_iter().zip(needed) {
        ids.push(fused.values.len() as ValueId);
        if needed {
            fused.values.push(Value { op: renumber(&value.op, &ids), ..value });
        }
    }
    for store in &mut fused.stores {
        store.value = ids[store.value as usize];
    }
    fused
}

/// The op, with `ids[id]` for each operand `id`.
pub fn renumber(op: &Op, ids: &[ValueId]) -> Op {
    let new = |id: ValueId| ids[id as usize];
    match *op {
        Op::Scalar(_) | Op::Load(_) | Op::Coordinate(_) => op.clone(),
        Op::Unary(op, a) => Op::Unary(op, new(a)),
        Op::Binary(op, a, b) => Op::Binary(op, new(a), new(b)),
        Op::Select(a, b, c) => Op::Select(new(a), new(b), new(c)),
        Op::RandomWord(a, b, c) => Op::RandomWord(new(a), new(b), new(c)),
        Op::Cast(a) => Op::Cast(new(a)),
        Op::Bitcast(a) => Op::Bitcast(new(a)),
        Op::Reduce(op, a) => Op::Reduce(op, new(a)),
    }
}

/// Marks `roots` and what they are computed from, but not the operands of `known` values.
pub fn needed(
    fused: &Fused,
    roots: impl Iterator<Item = ValueId>,
    known: impl Fn(usize) -> bool,
) -> Vec<bool> {
    let mut needed = vec![false; fused.values.len()];
    roots.for_each(|id| needed[id as usize] = true);
    for (id, value) in fused.values.iter().enumerate().rev() {
        if needed[id] && !known(id) {
            value.op.operands().for_each(|operand| needed[operand as usize] = true);
        }
    }
    needed
}

pub fn is_reduction(op: &Op) -> bool {
    matches!(op, Op::Reduce(..))
}

pub fn stores_at(fused: &Fused, level: Level) -> impl Iterator<Item = &Store> {
    fused.stores.iter().filter(move |store| store.level == level)
}

/// How many times each row is gone through. Elements are stored in the last pass.
pub fn pass_count(fused: &Fused) -> usize {
    let stages = fused.stages();
    let storing = stores_at(fused, Level::Element).map(|store| stages[store.value as usize] + 1);
    storing.chain(stages.iter().copied()).max().unwrap_or(0)
}

/// Strides over `fused.dims` for a contiguous `[outer, parts, inner]` of values for each row.
fn row_strides(fused: &Fused, parts: usize) -> Strides {
    let mut dims = fused.dims.clone();
    dims[fused.reduced.clone()].fill(1);
    dims[fused.reduced.start] = parts;
    let mut strides = contiguous_strides(&dims);
    strides[fused.reduced.clone()].fill(0);
    strides
}

/// For each value that is a reduction and needs no other, a store of `parts` results for each row.
fn reduction_results(
    fused: &Fused,
    parts: usize,
    mut temporary: impl FnMut(usize) -> Arg,
) -> Vec<Option<Store>> {
    let (count, strides) = (fused.extent().rows() * parts, row_strides(fused, parts));
    let values = fused.values.iter().zip(fused.stages()).enumerate();
    let results = values.map(|(id, (value, stage))| {
        (is_reduction(&value.op) && stage == 1).then(|| {
            let address = temporary(count * value.dtype.size());
            let to = Access { address, dtype: value.dtype, strides: strides.clone() };
            Store { value: id as ValueId, to, level: Level::Row }
        })
    });
    results.collect()
}

/// Splits a kernel whose rows no one thread block sees whole: the first of the two stores the
/// reductions that need no other, and the second loads them.
/// `temporary` gives memory of a size in bytes.
pub fn split_first_stage(fused: &Fused, temporary: impl FnMut(usize) -> Arg) -> [Fused; 2] {
    let results = reduction_results(fused, 1, temporary);
    let first = extract(fused, results.iter().flatten().cloned(), |_, _| None);
    let rest = extract(fused, fused.stores.iter().cloned(), |builder, id| {
        Some(builder.load(results[id].as_ref()?.to.clone(), Level::Row))
    });
    [first, rest]
}

/// A two-pass (split) reduction: one kernel that reduces `parts` stretches of each row and stores the
/// elements, and one that combines those partial results. The caller offsets the first one's row
/// stores by `i * inner` elements for part `i`.
pub fn split_reduction(
    mut fused: Fused,
    parts: usize,
    temporary: impl FnMut(usize) -> Arg,
) -> (Option<Fused>, Option<Fused>) {
    let results = reduction_results(&fused, parts, temporary);
    let stores = results.iter().flatten().chain(stores_at(&fused, Level::Element));
    let first = extract(&fused, stores.cloned(), |_, _| None);

    let reduces = results.iter().any(Option::is_some);
    replace_reduced(&mut fused, if reduces { parts } else { 1 });
    let strides = contiguous_strides(&fused.dims);
    let second = extract(&fused, stores_at(&fused, Level::Row).cloned(), |builder, id| {
        let (Op::Reduce(op, _), Some(result)) = (&fused.values[id].op, &results[id]) else {
            return None;
        };
        let from = Access { strides: strides.clone(), ..result.to };
        let part = builder.load(from, Level::Element);
        Some(builder.push(Op::Reduce(*op, part), result.to.dtype, Level::Row))
    });
    [first, second].map(|kernel| (!kernel.stores.is_empty()).then_some(kernel)).into()
}
