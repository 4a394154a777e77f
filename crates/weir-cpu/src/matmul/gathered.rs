//! Grouped GEMM: matmuls with weights that are quantized, or that expert indices choose from a
//! stack, as in a mixture of experts.
//!
//! Neighbouring entries of the batch that have the same expert make a [`Segment`] of rows, which
//! read its weights once.

use super::blas::Blas;
use super::gemv::Gemv;
use super::streamed::{Held, Storage, Streamed, takes_amx};
use super::{Operands, Sizes};
use crate::block::Block;
use crate::fused::Epilogue;
use crate::indexing::{IndexArrays, OUTSIDE};
use crate::launch::{Launch, Needs, Prepared, undefined};
use crate::layout::Layout;
use crate::pool;
use smallvec::SmallVec;
use std::ops::Range;
use weir_ir::kernel::Access;
use weir_ir::quantized::GatherMatMul;
use weir_ir::{DType, Result};

/// Consecutive rows of `x` that have the same expert.
struct Segment {
    matrix: usize,
    rows: Range<usize>,
}

pub struct GatherGemm {
    kernel: GatherMatMul,
    blas: Blas,
    index_arrays: IndexArrays,
    storage: Storage,
    streamed: Streamed,
    /// For short segments of dense weights.
    gemv: Option<Gemv>,
    epilogue: Option<Epilogue>,
    needs: Needs,
}

/// One expert's stored rows, with strides that count bytes.
fn expert_rows(stack: &Access, launch: &Launch, matrix: usize) -> Block {
    let [expert, row] = [0, 1].map(|axis| stack.strides[axis] * stack.dtype.size() as isize);
    Block::new(launch.address(stack.address).wrapping_offset(matrix as isize * expert), row, 1)
}

impl GatherGemm {
    /// With an epilogue it has no expert indices, which could leave rows out.
    pub fn new(mut kernel: GatherMatMul, mut epilogue: Option<Epilogue>) -> Result<GatherGemm> {
        kernel.out = epilogue.as_ref().and_then(|it| it.kept_product).unwrap_or(kernel.out);
        let GatherMatMul { batch, m, n, k, transposed, .. } = kernel;
        let dtype = kernel.x.dtype;
        let blas = Blas::new(dtype)
            .filter(|_| dtype.accumulator() == DType::F32)
            .ok_or_else(|| undefined("GatherMatMul", dtype))?;
        let index_arrays = IndexArrays::new(kernel.expert_indices.as_slice(), &[batch])?;
        let workers = pool::workers_for((batch * m * n.div_ceil(8)).saturating_mul(k));
        let storage = match &kernel.packing {
            Some(packing) => Storage::quantized(packing.format, packing.scales.dtype, transposed),
            None => Storage::dense(dtype, transposed),
        };
        let sizes = Sizes { batches: batch.min(kernel.experts()), m: batch * m, n, k };
        let amx = takes_amx(dtype, n, k);
        let streamed = Streamed::new(&blas, storage, sizes, workers, amx);
        let gemv = (kernel.packing.is_none() && !amx)
            .then(|| Gemv::with_columns(&blas, sizes.m, streamed.columns, transposed));
        let workers = workers.min(batch * m.div_ceil(streamed.rows) * n.div_ceil(streamed.columns));
        let private = streamed.scratch_bytes.max(gemv.as_ref().map_or(0, |it| it.scratch_bytes));
        let mut needs = Needs { workers, private, shared: 0 };
        epilogue.iter_mut().for_each(|it| it.reserve(&mut needs));
        Ok(GatherGemm { kernel, blas, index_arrays, storage, streamed, gemv, epilogue, needs })
    }

    /// Segments of at most a task's rows. An entry whose expert index is out of range is in none,
    /// and gets zeros.
    unsafe fn segments(&self, launch: &Launch) -> SmallVec<[Segment; 8]> {
        let GatherMatMul { batch, m, n, out, .. } = self.kernel;
        let mut segments = SmallVec::<[Segment; 8]>::new();
        let (most, entry_bytes) = (self.streamed.rows, m * n * self.blas.stored_size);
        let visit = |first: usize, experts: &mut [isize]| {
            for (entry, &mut matrix) in (first..).zip(experts) {
                if matrix == OUTSIDE {
                    // SAFETY: the result has a part for each entry.
                    unsafe {
                        launch.address(out).add(entry * entry_bytes).write_bytes(0, entry_bytes)
                    };
                    continue;
                }
                let (matrix, mut start, end) = (matrix as usize, entry * m, (entry + 1) * m);
                if let Some(last) = segments.last_mut()
                    && (last.matrix, last.rows.end) == (matrix, start)
                {
                    start = end.min(last.rows.start + most);
                    last.rows.end = start;
                }
                let segment = |start: usize| Segment { matrix, rows: start..end.min(start + most) };
                segments.extend((start..end).step_by(most).map(segment));
            }
        };
        // SAFETY: the promise made to `run`.
        unsafe { self.index_arrays.resolve(launch, &Layout::of(&[batch], &[0]), 0..batch, visit) };
        segments
    }
}

impl Prepared for GatherGemm {
    fn needs(&self) -> Needs {
        self.needs
    }

    fn footprint(&self) -> usize {
        size_of_val(self) + self.epilogue.as_ref().map_or(0, Epilogue::footprint)
    }

    unsafe fn run(&self, launch: &Launch) {
        let GatherGemm { blas, streamed, kernel, .. } = self;
        let GatherMatMul { n, k, ref x, ref weights, ref packing, out, .. } = *kernel;
        // SAFETY: the caller's promise.
        let (segments, across) = (unsafe { self.segments(launch) }, n.div_ceil(streamed.columns));
        launch.share(segments.len() * across, |scratch, tasks| {
            // SAFETY: the caller's promise.
            let epilogue = self.epilogue.as_ref().map(|it| unsafe { it.worker(launch, scratch) });
            let mut held = Held::default();
            for task in tasks {
                let Segment { matrix, ref rows } = segments[task / across];
                let stored = |stack| expert_rows(stack, launch, matrix);
                let (scales, biases) = packing.as_ref().map(|it| (&it.scales, &it.biases)).unzip();
                let groups = [scales, biases.and_then(Option::as_ref)].map(|it| it.map(stored));
                let weights = self.storage.matrix(stored(weights), groups, [k, n]);
                let b = Block::rows(weights.values.start, kernel.weights.strides[1] as usize);
                let whole = Operands {
                    a: Block::rows(launch.address(x.address), k),
                    b: if kernel.transposed { b.transposed() } else { b },
                    out: Block::rows(launch.address(out), n),
                    addend: None,
                    resumes: false,
                    site: epilogue.as_ref().map(|it| it.site()),
                };
                let column = task % across * streamed.columns;
                let (part, m) = (whole.at(rows.start, column, blas), rows.len());
                let columns = column..n.min(column + streamed.columns);
                // SAFETY: the caller's promise; tasks write separate blocks.
                unsafe {
                    if let Some(gemv) = self.gemv.as_ref().filter(|gemv| m <= gemv.rows) {
                        held = Held::default();
                        gemv.run(blas, part, Sizes { batches: 1, m, n: columns.len(), k }, scratch);
                    } else {
                        streamed.run(blas, (part, &weights), (m, columns), scratch, &mut held);
                    }
                }
            }
        });
    }
}
