//! Where queries, keys and values are parts of one projection, their gradients are joined again.
//! Attention then writes each to its place in the whole, and the kernel that would copy them goes.

use crate::layout::AccessPattern;
use crate::program::{Program, Step};
use weir_ir::kernel::{Access, Kernel, Level, Op};
use weir_ir::shape::element_count;

pub(crate) fn write_gradients_joined(program: &mut Program) {
    let is_backward =
        |step: &Step| matches!(&step.kernel, Kernel::Attention(it) if it.backward.is_some());
    if !program.steps.iter().any(is_backward) {
        return;
    }
    let uses = program.uses();

    let (mut done, mut last) = (Vec::<Step>::with_capacity(program.steps.len()), None);
    for step in std::mem::take(&mut program.steps) {
        let merged =
            last.and_then(|at: usize| Some((at, merge(program, &done[at..], &step, &uses)?)));
        if let Some((at, merged)) = merged {
            done[at] = merged;
            continue;
        }
        last = if is_backward(&step) { Some(done.len()) } else { last };
        done.push(step);
    }
    program.steps = done;
}

/// The first of `steps`, an attention, with the work of `copy`, which follows them all.
fn merge(program: &Program, steps: &[Step], copy: &Step, uses: &[u32]) -> Option<Step> {
    let Kernel::Fused(fused) = &copy.kernel else { return None };
    let only_copies = !copy.reads.is_empty()
        && copy.reads.iter().all(|it| uses[*it] == 1 && steps[0].writes.contains(it))
        && fused.values.iter().all(|value| matches!(value.op, Op::Load(_)))
        && fused.stores.iter().all(|store| store.level == Level::Element);
    let is_disturbed = |step: &Step| {
        copy.writes.iter().any(|&it| step.touches(it))
            || !std::ptr::eq(step, &steps[0]) && copy.reads.iter().any(|&it| step.touches(it))
    };
    if !only_copies || copy.reads_faults || steps.iter().any(is_disturbed) {
        return None;
    }
    let mut merged = steps[0].clone();
    let Kernel::Attention(attention) = &mut merged.kernel else { return None };
    let (shapes, backward) = (attention.lengths.gradients(), attention.backward.as_mut()?);
    let pattern = |of: &Access| {
        AccessPattern::new(fused.dims.iter().copied().zip(of.strides.iter().copied()))
    };
    for store in &fused.stores {
        let Op::Load(from) = &fused.values[store.value as usize].op else { return None };
        let index = backward.gradients[..3].iter().position(|it| it.address == from.address)?;
        // A gradient lies in memory with its positions before its heads.
        let [batch, heads, positions, width] = shapes[index];
        let dims = [batch, positions, heads, width];
        if element_count(&fused.dims) != element_count(&dims) || !pattern(from).is_in_order() {
            return None;
        }
        let mut strides = pattern(&store.to).strides_for(&dims).filter(|it| it[3] == 1)?;
        strides.swap(1, 2);
        backward.gradients[index] = Access { strides, ..store.to };
        merged.writes.retain(|it| *it != program.buffer_at(from.address));
    }
    merged.writes.extend(copy.writes.iter().copied());
    merged.nodes.extend(copy.nodes.iter().copied());
    Some(merged)
}
