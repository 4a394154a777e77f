//! Matmul: the choice of a kernel, and the sharing of its tasks among threads.
//!
//! | Kernel | For |
//! | --- | --- |
//! | [`gemm`] | Most sizes: a cache-blocked GEMM on [`pack`] and [`micro_kernel`] |
//! | [`split_k`] | A small result with long sums down the operands' rows, on several threads |
//! | [`gemv`] | A few rows or columns, where reading the other operand takes all the time |
//! | [`streamed`] | Up to 32 rows, quantized weights, and `bf16` where it has instructions |
//! | [`gathered`] | Mixtures of experts and quantized weights, by way of [`streamed`] |
//! | [`dots`] | A few long dot products |
//! | [`small`] | Tiny matrices |
//!
//! # The order of summation
//!
//! K is cut into runs of [`RUN`] terms. Each run is one chain of fused multiply-adds from zero, and
//! the runs' sums are added in order. Every kernel does just that, so a result's bits follow from
//! its row and its column alone: not from the other sizes, the layouts, the threads or the vector
//! instructions. Two kinds of product have an order of their own, which ignores the rows too:
//!
//! - Quantized weights whose groups run along K have a chain over the codes of each group. The
//!   total then takes that sum times the scale, and the sum of the group's `x` times the bias.
//! - AMX sums `bf16` in its own way, where it is in use.
//!
//! A product that is added to `out` itself goes on from there, as if `out` held earlier runs. So a
//! sum that is cut between runs has the bits of the whole.

pub mod blas;
mod dots;
mod gathered;
mod gemm;
mod gemv;
pub mod micro_kernel;
pub mod pack;
mod small;
mod split_k;
mod streamed;

use crate::block::{self, Block};
use crate::fused::{Epilogue, EpilogueWorker, Site};
use crate::launch::{Launch, Needs, Prepared, undefined};
use crate::layout::{Layout, Tile};
use crate::pool;

pub use blas::Blas;
use dots::Dots;
pub use gathered::GatherGemm;
use gemm::Gemm;
use gemv::Gemv;
pub use micro_kernel::{MR, MicroPanelGemm};

use split_k::SplitK;
pub use streamed::FEW_ROWS;
use streamed::{Held, Storage, Streamed, takes_amx};
use weir_ir::kernel::{Access, Arg, MatMul};
use weir_ir::shape::{contiguous_strides, element_count};
use weir_ir::{DType, Result};

/// The terms in one chain. A longer one would lose accuracy.
const RUN: usize = 256;

#[derive(Clone, Copy)]
struct Sizes {
    batches: usize,
    m: usize,
    n: usize,
    k: usize,
}

/// The operands of `out = alpha * a @ b + beta * c`, in their stored dtype.
#[derive(Clone, Copy)]
struct Operands<'a> {
    a: Block,
    b: Block,
    out: Block,
    /// `c`, with `alpha` and `beta`.
    addend: Option<(Block, [u64; 2])>,
    /// Whether `out` holds the sums of earlier runs, in the accumulator's dtype.
    resumes: bool,
    /// With an epilogue, `out` is valid only if that keeps the product.
    site: Option<Site<'a>>,
}

impl Operands<'_> {
    /// Those of the part of the result that starts at a row and a column.
    fn at(self, row: usize, column: usize, blas: &Blas) -> Self {
        Operands {
            a: self.a.at(row, 0, blas.stored_size),
            b: self.b.at(0, column, blas.weight_size),
            out: self.out.at(row, column, blas.result_size),
            addend: self.addend.map(|(c, factors)| (c.at(row, column, blas.result_size), factors)),
            site: self.site.map(|site| site.at(row, column)),
            resumes: self.resumes,
        }
    }

    /// Blends the addend into finished sums, and delivers them.
    ///
    /// # Safety
    /// All are valid, and `staging` has room for the sums twice over.
    unsafe fn finish(
        self,
        blas: &Blas,
        sums: Block,
        rows: usize,
        columns: usize,
        staging: *mut u8,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some((mut c, factors)) = self.addend {
                let loaded = Block::rows(staging, columns);
                if blas.narrow.is_some() {
                    blas.load(loaded, c, rows, columns, staging.add(rows * columns * blas.size));
                    c = loaded;
                } else if c.column_stride != 1 {
                    block::copy(blas.size, loaded, c, rows, columns);
                    c = loaded;
                }
                blas.blend(sums, c, factors, rows, columns);
            }
            blas.deliver((self.out, self.site), sums, [rows, columns], staging);
        }
    }
}

/// A batch of matrices.
struct Matrices {
    address: Arg,
    batch: Layout,
    row_stride: isize,
    column_stride: isize,
}

impl Matrices {
    fn new(access: &Access, batch: &[usize], transposed: bool) -> Matrices {
        let (rows, columns) = (access.strides[batch.len()], access.strides[batch.len() + 1]);
        let (row_stride, column_stride) =
            if transposed { (columns, rows) } else { (rows, columns) };
        let batch = Layout::of(batch, &access.strides);
        Matrices { address: access.address, batch, row_stride, column_stride }
    }

    fn block(&self, launch: &Launch, index: usize, size: usize) -> Block {
        let start =
            launch.address(self.address).wrapping_offset(self.batch.offset(index) * size as isize);
        Block::new(start, self.row_stride, self.column_stride)
    }
}

enum Method {
    Gemm(Gemm),
    SplitK(Box<SplitK>),
    Gemv(Gemv),
    Streamed(Box<Streamed>, Storage),
    Dots(Dots),
    SmallGemm(small::SmallGemm),
}

pub struct Matmul {
    blas: Blas,
    sizes: Sizes,
    a: Matrices,
    b: Matrices,
    out: Matrices,
    addend: Option<(Matrices, [u64; 2])>,
    resumes: bool,
    epilogue: Option<Epilogue>,
    method: Method,
    needs: Needs,
}

impl Matmul {
    pub fn new(mut kernel: MatMul, mut epilogue: Option<Epilogue>) -> Result<Matmul> {
        let dtype = kernel.a.dtype;
        let of = |dtype| Blas::new(dtype).ok_or_else(|| undefined("MatMul", dtype));
        let (blas, widens) = (of(dtype)?, kernel.b.dtype != dtype);
        let blas = if widens { blas.widening(of(kernel.b.dtype)?) } else { blas };
        let blas = if kernel.dtype == dtype { blas } else { blas.unrounded() };
        let resumes = kernel.addend.take_if(|addend| addend.c.address == kernel.out).is_some();
        kernel.out = epilogue.as_ref().and_then(|it| it.kept_product).unwrap_or(kernel.out);
        stack_rows(&mut kernel);
        let MatMul { ref batch, m, n, k, .. } = kernel;
        let (amx, is_plain) = (takes_amx(dtype, n, k), epilogue.is_none() && !widens);
        let transposed = is_plain && swaps_operands(&kernel);
        let strides = contiguous_strides(&[batch, &[m, n][..]].concat());
        let matrices = |access: &Access| Matrices::new(access, batch, transposed);
        let out = matrices(&Access { address: kernel.out, dtype, strides });
        let (a, b) = (matrices(&kernel.a), matrices(&kernel.b));
        let (a, b, m, n) = if transposed { (b, a, n, m) } else { (a, b, m, n) };
        let addend = kernel.addend.as_ref().map(|addend| {
            let factors = [addend.alpha, addend.beta].map(|bits| blas.factor(f64::from_bits(bits)));
            (matrices(&addend.c), factors)
        });
        let sizes = Sizes { batches: element_count(batch), m, n, k };
        let vectors = (sizes.batches * m.max(4) * n.div_ceil(blas.lanes)).saturating_mul(k + 4);
        let workers = pool::workers_for(vectors / 2 + epilogue.as_ref().map_or(0, |it| it.cycles));
        let along_k = b.row_stride == 1 && (n == 1 || b.column_stride != 1);
        let are_dots = is_plain && (m * n == 1 && k >= 32 || m * n <= 8 && k > RUN && along_k);
        let small =
            small::choose(dtype, sizes).filter(|_| is_plain && addend.is_none() && !resumes);
        // For a weight's gradient this beats streaming, even where the rows are few.
        let split = (is_plain && !amx && sizes.batches == 1 && a.column_stride != 1)
            .then(|| SplitK::new(&blas, sizes, workers))
            .flatten();
        let (method, (rows, columns), private) = if let Some(small) = small {
            (Method::SmallGemm(small), (m.min(small::MAX_ROWS), n), 0)
        } else if are_dots && let Some(dots) = Dots::new(&blas, sizes, workers) {
            let (needs, method) = (dots.needs, Method::Dots(dots));
            return Ok(Matmul { blas, sizes, a, b, out, addend, resumes, epilogue, method, needs });
        } else if widens
            || !amx
                && m <= gemv::max_rows(&blas, along_k)
                && (transposed || n >= 8 && k >= 32 * usize::from(along_k))
        {
            let gemv @ Gemv { rows, columns, scratch_bytes, .. } =
                Gemv::new(&blas, sizes, workers, along_k);
            (Method::Gemv(gemv), (rows, columns), scratch_bytes)
        } else if amx || is_streamed(&blas, sizes, along_k) && (split.is_none() || blas.has_pairs())
        {
            let storage = Storage::dense(dtype, along_k);
            let streamed = Box::new(Streamed::new(&blas, storage, sizes, workers, amx));
            let Streamed { rows, columns, scratch_bytes, .. } = *streamed;
            (Method::Streamed(streamed, storage), (rows, columns), scratch_bytes)
        } else if let Some(split) = split {
            let (needs, method) = (split.needs, Method::SplitK(Box::new(split)));
            return Ok(Matmul { blas, sizes, a, b, out, addend, resumes, epilogue, method, needs });
        } else {
            let gemm @ Gemm { rows, columns, scratch_bytes, .. } =
                Gemm::new(&blas, sizes, workers, b.column_stride == 1, epilogue.as_ref());
            (Method::Gemm(gemm), (rows, columns), scratch_bytes)
        };
        let workers = workers.min(sizes.batches * m.div_ceil(rows) * n.div_ceil(columns));
        let mut needs = Needs { workers, private, shared: 0 };
        epilogue.iter_mut().for_each(|it| it.reserve(&mut needs));
        Ok(Matmul { blas, sizes, a, b, out, addend, resumes, epilogue, method, needs })
    }
}

/// Whether `b` has so few columns that it is better to compute the transposed result. A complex
/// product would round differently.
fn swaps_operands(&MatMul { ref batch, m, n, k, ref a, .. }: &MatMul) -> bool {
    let [along_m, along_k] = [0, 1].map(|axis| a.strides[batch.len() + axis] == 1);
    a.dtype != DType::C64 && n <= 4 && m > 8 && (along_k && k >= 32 || along_m && m >= 16)
}

/// Whether [`streamed`] is faster than [`gemm`].
fn is_streamed(blas: &Blas, Sizes { m, n, k, .. }: Sizes, along_k: bool) -> bool {
    let most_rows = match blas.size {
        _ if blas.has_pairs() && k >= 32 => usize::MAX,
        // Rows that are stored along N are quick to pack, as long as they are in L2.
        4 if k * n > 1 << if along_k { 15 } else { 18 } => FEW_ROWS,
        _ if along_k && k >= 32 => 8,
        _ => 0,
    };
    n >= 16 && m <= most_rows
}

/// Folds a batch into M, where it shares `b` and the rows of `a` are evenly spaced.
fn stack_rows(kernel: &mut MatMul) {
    while let Some(&count) = kernel.batch.last() {
        let (axis, m) = (kernel.batch.len() - 1, kernel.m);
        let follows = |access: &Access| {
            count == 1 || m == 1 || access.strides[axis] == m as isize * access.strides[axis + 1]
        };
        let addend_follows = kernel.addend.as_ref().is_none_or(|addend| follows(&addend.c));
        if count > 1 && kernel.b.strides[axis] != 0 || !follows(&kernel.a) || !addend_follows {
            return;
        }
        for access in [&mut kernel.a].into_iter().chain(kernel.addend.as_mut().map(|it| &mut it.c))
        {
            access.strides.remove(if m == 1 && count > 1 { axis + 1 } else { axis });
        }
        kernel.b.strides.remove(axis);
        kernel.batch.pop();
        kernel.m *= count;
    }
}

impl Prepared for Matmul {
    fn needs(&self) -> Needs {
        self.needs
    }

    fn footprint(&self) -> usize {
        size_of_val(self) + self.epilogue.as_ref().map_or(0, Epilogue::footprint)
    }

    fn prefetch_tables(&self) {
        self.epilogue.iter().for_each(Epilogue::prefetch_tables);
    }

    unsafe fn run(&self, launch: &Launch) {
        let Matmul { ref blas, sizes: Sizes { k, .. }, .. } = *self;
        // SAFETY: the caller's promise; tasks write separate blocks.
        unsafe {
            match &self.method {
                Method::Gemm(gemm) => {
                    for start in (0..k).step_by(gemm.round) {
                        let round = start..k.min(start + gemm.round);
                        self.each_task(
                            launch,
                            (gemm.rows, gemm.columns),
                            |part, sizes, scratch, packed| {
                                gemm.run(blas, part, (sizes, round.clone()), scratch, packed)
                            },
                        );
                    }
                }
                Method::SplitK(split) => split.run(blas, launch, || self.operands(launch, 0, None)),
                Method::Streamed(streamed, storage) => self.run_streamed(launch, streamed, storage),
                Method::Dots(dots) => {
                    dots.run(blas, launch, |batch| self.operands(launch, batch, None))
                }
                Method::Gemv(gemv) => {
                    self.each_task(launch, (gemv.rows, gemv.columns), |part, sizes, scratch, ()| {
                        gemv.run(blas, part, sizes, scratch)
                    })
                }
                &Method::SmallGemm(small) if self.sizes.m <= small::MAX_ROWS / 2 => {
                    self.run_small_batch(launch, small)
                }
                Method::SmallGemm(small) => {
                    self.each_task(launch, (small::MAX_ROWS, self.sizes.n), |part, sizes, _, ()| {
                        small(&part, Sizes { batches: 1, ..sizes }, [0; 3])
                    })
                }
            }
        }
    }
}

impl Matmul {
    #[inline]
    fn operands<'a>(
        &self,
        launch: &Launch,
        batch: usize,
        epilogue: Option<&'a EpilogueWorker>,
    ) -> Operands<'a> {
        let a = self.a.block(launch, batch, self.blas.stored_size);
        let b = self.b.block(launch, batch, self.blas.weight_size);
        let block = |of: &Matrices| of.block(launch, batch, self.blas.result_size);
        let addend = self.addend.as_ref().map(|(c, factors)| (block(c), *factors));
        let site = epilogue.map(|it| it.site().at(batch * self.sizes.m, 0));
        Operands { a, b, out: block(&self.out), addend, resumes: self.resumes, site }
    }

    /// Shares out blocks of the result, down its columns. Each worker has a state of its own.
    ///
    /// # Safety
    /// As for [`Prepared::run`].
    unsafe fn each_task<S: Default>(
        &self,
        launch: &Launch,
        (rows, columns): (usize, usize),
        work: impl Fn(Operands, Sizes, *mut u8, &mut S) + Sync,
    ) {
        let sizes = self.sizes;
        let (down, across) = (sizes.m.div_ceil(rows), sizes.n.div_ceil(columns));
        launch.share_runs(sizes.batches * across * down, |scratch, runs| {
            // SAFETY: the caller's promise.
            let epilogue = self.epilogue.as_ref().map(|it| unsafe { it.worker(launch, scratch) });
            let mut state = S::default();
            for task in runs.flatten() {
                let (batch, row, column) = match down * across {
                    1 => (task, 0, 0),
                    _ => (task / down / across, task % down * rows, task / down % across * columns),
                };
                let part =
                    self.operands(launch, batch, epilogue.as_ref()).at(row, column, &self.blas);
                let (m, n) = (rows.min(sizes.m - row), columns.min(sizes.n - column));
                work(part, Sizes { m, n, ..sizes }, scratch, &mut state);
            }
        });
    }

    /// Gives each call as many matrices as are evenly spaced in both operands.
    ///
    /// # Safety
    /// As for [`Prepared::run`].
    unsafe fn run_small_batch(&self, launch: &Launch, small: small::SmallGemm) {
        let Sizes { batches, m, n, .. } = self.sizes;
        let (most, out_stride) = (small::MAX_ROWS / m, (m * n) as isize);
        launch.share_runs(batches.div_ceil(most), |_, runs| {
            for start in runs.flatten().map(|task| task * most) {
                self.a.batch.runs(
                    Tile::run(start, most.min(batches - start)),
                    |run, _, a_stride| {
                        let start = start + run.start;
                        self.b.batch.runs(Tile::run(start, run.len()), |run, _, b_stride| {
                            let first = self.operands(launch, start + run.start, None);
                            let sizes = Sizes { batches: run.len(), ..self.sizes };
                            // SAFETY: the caller's promise; tasks write separate matrices.
                            unsafe { small(&first, sizes, [a_stride, b_stride, out_stride]) };
                        });
                    },
                );
            }
        });
    }

    /// Its tasks go along the rows, which a worker then packs once.
    ///
    /// # Safety
    /// As for [`Prepared::run`].
    unsafe fn run_streamed(&self, launch: &Launch, streamed: &Streamed, storage: &Storage) {
        let Matmul { ref blas, sizes: Sizes { batches, m, n, k }, .. } = *self;
        let Streamed { rows, columns, .. } = *streamed;
        let (down, across) = (m.div_ceil(rows), n.div_ceil(columns));
        launch.share_runs(batches * down * across, |scratch, runs| {
            // SAFETY: the caller's promise.
            let epilogue = self.epilogue.as_ref().map(|it| unsafe { it.worker(launch, scratch) });
            let mut held = Held::default();
            for task in runs.flatten() {
                let (row, column) = (task / across % down * rows, task % across * columns);
                let whole = self.operands(launch, task / across / down, epilogue.as_ref());
                let pitch =
                    if storage.along_k { whole.b.column_stride } else { whole.b.row_stride };
                let values = Block::new(whole.b.start, pitch * blas.stored_size as isize, 1);
                let operands =
                    (whole.at(row, column, blas), &storage.matrix(values, [None; 2], [k, n]));
                let sizes = (rows.min(m - row), column..n.min(column + columns));
                // SAFETY: the caller's promise; tasks write separate blocks.
                unsafe { streamed.run(blas, operands, sizes, scratch, &mut held) };
            }
        });
    }
}
