//! Prologue fusion: a matmul of few rows widens 16-bit weights as it reads them. Their cast would take
//! several times as long as the product. Widening is exact, so no bits change.

use crate::layout::BufferId;
use crate::plan::ArgSource;
use crate::program::{Program, Step};
use foldhash::HashMap;
use weir_ir::DType;
use weir_ir::kernel::{Access, Kernel, Op};
use weir_ir::shape::element_count;

/// Smaller weights are cast in cache.
const MIN_ELEMENTS: usize = 1 << 12;

/// Removes each cast that only such matmuls read.
pub(crate) fn fold_casts_of_weights(program: &mut Program, most_rows: usize) {
    let casts = program.steps.iter().enumerate().filter(|_| most_rows > 0);
    let casts =
        casts.filter_map(|(at, step)| Some((step.writes.first()?, at, widened(program, step)?)));
    let mut casts: HashMap<BufferId, (usize, Access)> =
        casts.map(|(&buffer, at, from)| (buffer, (at, from.clone()))).collect();
    if casts.is_empty() {
        return;
    }
    let mut last_writes = vec![0; program.buffers.len()];
    for (at, step) in program.steps.iter().enumerate() {
        let weights = weights_of(program, step, most_rows);
        for buffer in step.reads.iter().filter(|&&it| Some(it) != weights) {
            casts.remove(buffer);
        }
        for &buffer in &step.writes {
            last_writes[buffer] = at;
            if casts.get(&buffer).is_some_and(|cast| cast.0 != at) {
                casts.remove(&buffer);
            }
        }
    }
    casts.retain(|_, (at, from)| last_writes[program.buffer_at(from.address)] <= *at);

    for mut step in std::mem::take(&mut program.steps) {
        if let Kernel::MatMul(matmul) = &mut step.kernel
            && let wide = program.buffer_at(matmul.b.address)
            && let Some((_, from)) = casts.get(&wide)
        {
            (matmul.b.address, matmul.b.dtype) = (from.address, from.dtype);
            let narrow = program.buffer_at(from.address);
            step.reads.iter_mut().filter(|it| **it == wide).for_each(|it| *it = narrow);
        }
        if !step.writes.iter().any(|buffer| casts.contains_key(buffer)) {
            program.steps.push(step);
        }
    }
}

/// What a step loads, if all it does is fill a temporary with that as float32, in the same order.
fn widened<'a>(program: &Program, step: &'a Step) -> Option<&'a Access> {
    let Kernel::Fused(fused) = &step.kernel else { return None };
    let ([load, cast], [store]) = (&fused.values[..], &fused.stores[..]) else { return None };
    let (Op::Load(from), Op::Cast(_)) = (&load.op, &cast.op) else { return None };
    let buffer = &program.buffers[step.writes[0]];
    let is_widening =
        matches!((from.dtype, store.to.dtype), (DType::F16 | DType::BF16, DType::F32));
    let is_flat = fused.dims[..] == [buffer.elements]
        && from.strides[..] == [1]
        && store.to.strides[..] == [1];
    (is_widening && is_flat && !buffer.is_live_out && buffer.elements >= MIN_ELEMENTS)
        .then_some(from)
}

/// The buffer that a matmul of few rows reads from its start, and only as its weights.
fn weights_of(program: &Program, step: &Step, most_rows: usize) -> Option<BufferId> {
    let Kernel::MatMul(matmul) = &step.kernel else { return None };
    let ArgSource::Address(buffer, offset) = &program.args[matmul.b.address as usize] else {
        return None;
    };
    let is_read_once = step.reads.iter().filter(|&read| read == buffer).count() == 1;
    let has_few_rows = element_count(&matmul.batch) * matmul.m <= most_rows;
    // Another layout may go to a vendor's library, which takes one dtype.
    let is_row_major = matmul.a.strides.last() == Some(&1);
    (has_few_rows
        && is_row_major
        && is_read_once
        && offset.is_zero()
        && matmul.n.min(matmul.k) >= 32)
        .then_some(*buffer)
}
