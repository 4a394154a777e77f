//! Factorizations by cuSOLVER. It overwrites its matrices and takes them by columns, so it works on
//! copies in the workspace, which are always aligned alike.

use super::steps::{Matrices, Steps};
use crate::lower::arguments::Arguments;
use crate::lower::{Action, Command};
use weir_ir::linalg::{LinalgOp, Part, Vectors};
use weir_ir::{DType, Error, Result};

/// Up to these sides, a Jacobi method takes a whole batch in one launch: always, and for eigenvalues if
/// there are several matrices.
const MAX_BATCHED_SIDE: usize = 32;
const MAX_BATCHED_EIGH_SIDE: usize = 128;
/// From this rank on, the polar decomposition is quicker than Jacobi's method.
const MIN_POLAR_RANK: usize = 256;

/// By LAPACK's and cuSOLVER's names. After the matrices, each takes what is listed here.
#[derive(Clone, Copy, Debug)]
pub enum Routine {
    Potrf,
    /// Pivots.
    Getrf,
    /// Right-hand sides of so many columns.
    Trsm {
        is_upper: bool,
        is_unit: bool,
        columns: usize,
    },
    /// The reflectors' weights.
    Geqrf,
    Orgqr,
    /// Eigenvalues. These two take float64 only.
    Syevd {
        vectors: bool,
    },
    SyevjBatched {
        vectors: bool,
    },
    /// Singular values, and square `u` and `v`.
    GesvdjBatched {
        vectors: bool,
    },
    /// Singular values, `u` and `v`, of float64. With a `tolerance` it also takes a copy of the
    /// matrices, and first tries GESVDP on that. This perturbs a matrix that is nearly singular, and
    /// its result stands if the perturbation was no larger.
    Gesvdj {
        vectors: bool,
        is_full: bool,
        tolerance: Option<f64>,
    },
}

/// A routine on each of a contiguous batch of column-major matrices.
#[derive(Clone, Copy, Debug)]
pub struct SolverBatch {
    pub routine: Routine,
    pub dtype: DType,
    pub shape: [usize; 2],
    pub count: usize,
}

impl Steps<'_, '_> {
    pub fn by_library(&mut self) -> Result<()> {
        let (op, dtype) = (self.batch.op, self.batch.dtype);
        let shape @ [rows, columns] = op.matrix();
        match op {
            LinalgOp::Cholesky { side } => {
                let a = self.load(shape, dtype);
                self.call(Routine::Potrf, &[a])?;
                self.store(a, 0, shape, Part::Lower);
                self.check_cholesky(side);
            }
            LinalgOp::Lu { .. } => {
                let a = self.load(shape, dtype);
                self.factorize_lu(a, self.lu_results())?;
                self.store(a, 0, shape, Part::Whole);
            }
            LinalgOp::Qr { .. } => {
                let (a, rank) = (self.load(shape, dtype), rows.min(columns));
                let weights = self.temporary([rank, 1], dtype);
                self.call(Routine::Geqrf, &[a, weights])?;
                self.store(a, 1, [rank, columns], Part::Upper);
                self.call(Routine::Orgqr, &[a, weights])?;
                self.store(a, 0, [rows, rank], Part::Whole);
            }
            LinalgOp::Solve { part, side, columns, .. } => self.solve(part, side, columns)?,
            LinalgOp::Eigh { side, vectors, .. } => self.eigh(side, vectors)?,
            LinalgOp::Svd { vectors, .. } => self.svd(shape, vectors)?,
            _ => return Err(Error::Unsupported(format!("CUDA has no kernel for {}.", op.name()))),
        }
        Ok(())
    }

    fn factorize_lu(&mut self, a: Matrices, swaps_and_order: [Matrices; 2]) -> Result<()> {
        let [rows, columns] = self.batch.op.matrix();
        let pivots = self.temporary([rows.min(columns), 1], DType::I64);
        self.call(Routine::Getrf, &[a, pivots])?;
        self.restore_nans(a);
        self.mend_lu(a, pivots);
        self.follow_rows(pivots, swaps_and_order);
        Ok(())
    }

    fn solve(&mut self, part: Part, side: usize, columns: usize) -> Result<()> {
        let (shape, dtype) = ([side, columns], self.batch.dtype);
        let (a, x) = (self.load([side; 2], dtype), self.temporary(shape, dtype));
        if part == Part::Whole {
            // GETRS would swap the rows one pair after another, which doubles its time.
            let [swaps, order] = [(); 2].map(|()| self.temporary([side, 1], DType::U32));
            self.factorize_lu(a, [swaps, order])?;
            self.scatter_rows([self.input(1, shape), x], order, shape);
            self.call(Routine::Trsm { is_upper: false, is_unit: true, columns }, &[a, x])?;
        } else {
            self.copy(self.input(1, shape), x, shape, Part::Whole);
        }
        let is_upper = part != Part::Lower;
        self.call(Routine::Trsm { is_upper, is_unit: false, columns }, &[a, x])?;
        self.store(x, 0, shape, Part::Whole);
        self.check_pivots(a, side);
        Ok(())
    }

    /// It works in float64. In float32, SYEVD's vectors for a matrix of ones can be far from
    /// orthogonal, and the Jacobi method's residuals are five times as large as SYEVD's.
    fn eigh(&mut self, side: usize, vectors: bool) -> Result<()> {
        let a = self.load([side; 2], DType::F64);
        let (units, values) = (self.normalize(a), self.temporary([side, 1], a.dtype));
        let most = if self.batch.count < 4 { MAX_BATCHED_SIDE } else { MAX_BATCHED_EIGH_SIDE };
        let routine = if side <= most {
            Routine::SyevjBatched { vectors }
        } else {
            Routine::Syevd { vectors }
        };
        self.call(routine, &[a, values])?;
        self.restore_values(values, units, side);
        if vectors {
            self.store(a, 1, [side; 2], Part::Whole);
        }
        Ok(())
    }

    /// All but small matrices are worked on in float64. In float32, both methods lose all digits on
    /// some whose columns differ much in size, and GESVD is twice as slow as they are.
    fn svd(&mut self, shape @ [rows, columns]: [usize; 2], vectors: Vectors) -> Result<()> {
        let (rank, is_batched) = (rows.min(columns), rows.max(columns) <= MAX_BATCHED_SIDE);
        let (is_full, vectors) = (vectors == Vectors::Full, vectors != Vectors::None);
        let dtype = if is_batched { self.batch.dtype } else { DType::F64 };
        let a = self.load(shape, dtype);
        let (units, values) = (self.normalize(a), self.temporary([rank, 1], dtype));
        let shapes = |is_full| shape.map(|side| [side, if is_full { side } else { rank }]);
        let [u, v] = shapes(is_full || is_batched).map(|shape| self.temporary(shape, dtype));
        if is_batched {
            self.call(Routine::GesvdjBatched { vectors }, &[a, values, u, v])?;
        } else if rank < MIN_POLAR_RANK {
            self.call(Routine::Gesvdj { vectors, is_full, tolerance: None }, &[a, values, u, v])?;
        } else {
            let spare = self.temporary(shape, dtype);
            self.copy(a, spare, shape, Part::Whole);
            let is_single = self.batch.dtype == DType::F32;
            let tolerance = Some(if is_single { f32::EPSILON.into() } else { f64::EPSILON });
            self.call(Routine::Gesvdj { vectors, is_full, tolerance }, &[a, values, u, v, spare])?;
        }
        self.restore_values(values, units, rank);
        if vectors {
            let [of_u, [_, of_v]] = shapes(is_full);
            self.store(u, 1, of_u, Part::Whole);
            self.store(v.transposed(), 2, [of_v, columns], Part::Whole);
        }
        Ok(())
    }

    fn load(&mut self, shape: [usize; 2], dtype: DType) -> Matrices {
        let to = self.temporary(shape, dtype);
        self.copy(self.input(0, shape), to, shape, Part::Whole);
        to
    }

    fn store(&mut self, from: Matrices, result: usize, shape: [usize; 2], part: Part) {
        self.copy(from, self.result(result, shape), shape, part);
    }

    fn call(&mut self, routine: Routine, arrays: &[Matrices]) -> Result<()> {
        let (dtype, shape, count) = (arrays[0].dtype, self.batch.op.matrix(), self.batch.count);
        let call = self.lowering.libraries.solver(SolverBatch { routine, dtype, shape, count })?;
        let mut arguments = Arguments::default();
        arguments.arg(self.lowering.temporary(call.workspace_bytes())).arg(self.statuses);
        arrays.iter().fold(&mut arguments, |arguments, array| arguments.arg(array.address));
        self.lowering.commands.push(Command { action: Action::Library(call), arguments });
        Ok(())
    }
}
