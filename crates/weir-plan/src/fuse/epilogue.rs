//! Epilogue fusion: an elementwise kernel joins the product or the convolution whose result it loads.
//!
//! It works on finished kernels, so it changes no other fusion. A product takes several in turn, such
//! as both gradients of a gated activation, and stores only what is still read after them.

use crate::layout::{AccessPattern, BufferId};
use crate::program::{Program, Step};
use smallvec::SmallVec;
use weir_ir::Target;
use weir_ir::kernel::{
    Access, Fused, Kernel, Level, Op, ResultMatrix, Store, Value, ValueId, WithEpilogue,
};
use weir_ir::rewrite::{all_strides, is_reduction, renumber};
use weir_ir::shape::element_count;

/// How many steps may lie between the two. Results that are made early take memory for longer.
const REACH: usize = 8;

pub(crate) fn attach_epilogues(program: &mut Program, target: &Target) {
    let Some(takes) = target.takes_epilogue else { return };
    let mut uses = program.uses();

    let mut done: Vec<Step> = Vec::with_capacity(program.steps.len());
    for step in std::mem::take(&mut program.steps) {
        let feeds = |at: &usize| {
            matrix_of(&done[*at].kernel).is_some()
                && done[*at].writes.iter().any(|buffer| step.reads.contains(buffer))
        };
        let mut nearby = (done.len().saturating_sub(REACH + 1)..done.len()).rev();
        let joined = is_elementwise(&step).then(|| nearby.find(feeds)).flatten().and_then(|at| {
            let (merged, loaded) = merge(program, &done[at], &step, &uses)?;
            let Kernel::WithEpilogue(kernel) = &merged.kernel else { return None };
            let goes_first = takes(kernel).then(|| arrange(&done[at..], &step))??;
            Some((at, merged, loaded, goes_first))
        });
        let Some((at, merged, loaded, goes_first)) = joined else {
            done.push(step);
            continue;
        };
        step.reads.iter().for_each(|&buffer| uses[buffer] -= 1);
        loaded.into_iter().for_each(|buffer| uses[buffer] += 1);
        let between = done.split_off(at).into_iter().skip(1).zip(goes_first);
        let (first, later): (Vec<_>, Vec<_>) = between.partition(|(_, goes_first)| *goes_first);
        done.extend(first.into_iter().map(|(step, _)| step).chain([merged]));
        done.extend(later.into_iter().map(|(step, _)| step));
    }
    program.steps = done;
}

fn matrix_of(kernel: &Kernel) -> Option<ResultMatrix> {
    match kernel {
        Kernel::WithEpilogue(kernel) => kernel.producer.result_matrix(),
        _ => kernel.result_matrix(),
    }
}

fn is_elementwise(step: &Step) -> bool {
    let Kernel::Fused(fused) = &step.kernel else { return false };
    !step.reads_faults
        && !fused.values.iter().any(|value| is_reduction(&value.op))
        && fused.stores.iter().all(|store| store.level == Level::Element)
}

/// For each of the steps after a producer, whether it runs before the merged kernel. None if one has
/// to run between the producer and `follower`.
fn arrange(steps: &[Step], follower: &Step) -> Option<SmallVec<[bool; REACH]>> {
    let (producer, between) = steps.split_first()?;
    // A step that could write over an operand stays that operand's last reader. The product's memory
    // does not count, since fusing is what spares it.
    let precedes = |earlier: &Step, later: &Step| {
        let mut donors = later.in_place.iter().map(|pair| &pair.0);
        later.depends_on(earlier)
            || donors.any(|it| earlier.reads.contains(it) && !producer.writes.contains(it))
    };
    let mut goes_first = SmallVec::from_elem(false, between.len());
    for (at, step) in between.iter().enumerate().rev() {
        let first = (at + 1..between.len()).filter(|&it| goes_first[it]).map(|it| &between[it]);
        goes_first[at] = first.chain([follower]).any(|later| precedes(step, later));
        if goes_first[at] && precedes(producer, step) {
            return None;
        }
    }
    Some(goes_first)
}

/// The kernel over the dimensions of a matrix, if all its accesses can be put that way.
fn over_matrix(fused: &Fused, dims: [usize; 2]) -> Option<Fused> {
    if element_count(&fused.dims) != element_count(&dims) {
        return None;
    }
    let mut matrix = Fused { dims: dims[..].into(), reduced: 2..2, ..fused.clone() };
    for strides in all_strides(&mut matrix) {
        let pattern = AccessPattern::new(fused.dims.iter().copied().zip(strides.iter().copied()));
        *strides = pattern.strides_for(&dims)?;
    }
    Some(matrix)
}

/// The one step for both, and the buffers that it loads for the sake of `follower`.
fn merge(
    program: &Program,
    producer: &Step,
    follower: &Step,
    uses: &[u32],
) -> Option<(Step, SmallVec<[BufferId; 4]>)> {
    let buffer_of = |access: &Access| program.buffer_at(access.address);
    let (Kernel::Fused(fused), matrix) = (&follower.kernel, matrix_of(&producer.kernel)?) else {
        return None;
    };
    let fused = over_matrix(fused, matrix.dims)?;
    let touches = |it: &BufferId| producer.reads.contains(it) || producer.writes.contains(it);
    let accumulates = producer.writes.iter().any(|it| producer.reads.contains(it));
    if producer.writes_faults || accumulates || follower.writes.iter().any(touches) {
        return None;
    }
    let mut kernel = match &producer.kernel {
        Kernel::WithEpilogue(kernel) => (**kernel).clone(),
        other => WithEpilogue::plain(other.clone())?,
    };
    // The loads of an epilogue follow its producer's operands among the step's reads.
    let operands = &producer.reads[..producer.reads.len() - kernel.loads().count()];

    let Fused { values, stores, .. } = &mut kernel.epilogue;
    let (mut ids, mut loaded) = (Vec::with_capacity(fused.values.len()), SmallVec::new());
    for value in &fused.values {
        let op = renumber(&value.op, &ids);
        // A result of one element is uniform once it is in memory, but not while it is computed.
        let level = op.operands().map(|id| values[id as usize].level).fold(value.level, Level::max);
        let value = Value { op, level, ..*value };
        let known = match &value.op {
            Op::Load(from) if producer.writes.contains(&buffer_of(from)) => {
                Some(stores.iter().find(|store| is_same(&store.to, from, matrix))?.value)
            }
            _ => values.iter().position(|other| *other == value).map(|id| id as ValueId),
        };
        if let (None, Op::Load(from)) = (known, &value.op) {
            loaded.push(buffer_of(from));
        }
        ids.push(known.unwrap_or(values.len() as ValueId));
        values.extend(known.is_none().then_some(value));
    }
    let is_used_later = |buffer: BufferId| {
        uses[buffer] as usize > follower.reads.iter().filter(|&&read| read == buffer).count()
    };
    stores.retain(|store| is_used_later(buffer_of(&store.to)));
    let renumbered = |store: Store| Store { value: ids[store.value as usize], ..store };
    stores.extend(fused.stores.into_iter().map(renumbered));

    let writes: SmallVec<_> = stores.iter().map(|store| buffer_of(&store.to)).collect();
    let loads = || kernel.loads().map(buffer_of);
    let pairs = producer.in_place.iter().chain(&follower.in_place).copied();
    let in_place = pairs.filter(|(read, written)| {
        loads().filter(|it| it == read).count() == 1
            && !operands.contains(read)
            && writes.contains(written)
    });
    let step = Step {
        nodes: producer.nodes.iter().chain(&follower.nodes).copied().collect(),
        reads: operands.iter().copied().chain(loads()).collect(),
        in_place: in_place.collect(),
        writes,
        kernel: Kernel::WithEpilogue(Box::new(kernel)),
        ..*producer
    };
    Some((step, loaded))
}

/// Whether two accesses reach the same elements of a matrix. The stride of a single row or column
/// does not matter.
fn is_same(a: &Access, b: &Access, matrix: ResultMatrix) -> bool {
    let agree = |dim: usize| matrix.dims[dim] == 1 || a.strides[dim] == b.strides[dim];
    a.address == b.address && agree(0) && agree(1)
}
