//! FFTs and factorizations.

use crate::operand::Arg;
use crate::{DType, Fault, Shape};
use smallvec::{SmallVec, smallvec};

/// Half spectra are those of real signals: the `length / 2 + 1` frequencies that are not negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Forward,
    Inverse,
    ToHalf,
    FromHalf,
}

/// What is read of a square matrix. A triangle includes the diagonal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Whole,
    Lower,
    Upper,
}

/// Which singular vectors are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Vectors {
    None,
    /// One for each singular value.
    Reduced,
    Full,
}

/// What is done to each signal or matrix of a batch. No length is 0. Matrices are float32 or
/// float64, unless the op says otherwise. A `name` is that of the op, for its errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LinalgOp {
    /// Without scaling. Real signals are float32, and of even length. All else is complex64.
    Fft { direction: Direction, length: usize },
    /// The lower factor, from the lower triangle.
    Cholesky { side: usize },
    /// Three results: both factors in one matrix, and as uint32 the row that each was swapped
    /// with, and where each ended.
    Lu { rows: usize, columns: usize },
    /// Two results: `q` and `r`, both as small as can be.
    Qr { rows: usize, columns: usize },
    /// The `x` of `a @ x = b`, from `a` and `b`.
    Solve { name: &'static str, part: Part, side: usize, columns: usize },
    /// The singular values, largest first, and then perhaps `u` and `vt`. The host also takes
    /// complex64.
    Svd { name: &'static str, rows: usize, columns: usize, vectors: Vectors },
    /// The eigenvalues of the Hermitian matrix with this lower triangle, smallest first, and then
    /// perhaps the eigenvectors. The host also takes complex64.
    Eigh { name: &'static str, side: usize, vectors: bool },
    /// Like `Eigh`, for any square matrix of float64 or complex64. Its results are complex64, and
    /// in no set order. Only the host has it.
    Eig { name: &'static str, side: usize, vectors: bool },
}

impl LinalgOp {
    pub fn name(self) -> &'static str {
        match self {
            LinalgOp::Fft { .. } => "fft",
            LinalgOp::Cholesky { .. } => "cholesky",
            LinalgOp::Lu { .. } => "lu",
            LinalgOp::Qr { .. } => "qr",
            LinalgOp::Solve { name, .. }
            | LinalgOp::Svd { name, .. }
            | LinalgOp::Eigh { name, .. }
            | LinalgOp::Eig { name, .. } => name,
        }
    }

    /// The shape of one item of its first input. A signal is one row.
    pub fn matrix(self) -> [usize; 2] {
        use LinalgOp::*;
        match self {
            Fft { direction: Direction::FromHalf, length } => [1, length / 2 + 1],
            Fft { length, .. } => [1, length],
            Cholesky { side } | Solve { side, .. } | Eigh { side, .. } | Eig { side, .. } => {
                [side; 2]
            }
            Lu { rows, columns } | Qr { rows, columns } | Svd { rows, columns, .. } => {
                [rows, columns]
            }
        }
    }

    pub fn elements(self) -> usize {
        self.matrix().iter().product()
    }

    /// The shape of one item of each result.
    pub fn result_shapes(self) -> SmallVec<[Shape; 3]> {
        use LinalgOp::*;
        let [rows, columns] = self.matrix();
        let rank = rows.min(columns);
        let (values, matrix) = (smallvec![rank], |rows, columns| smallvec![rows, columns]);
        match self {
            Fft { direction: Direction::ToHalf, length } => smallvec![smallvec![length / 2 + 1]],
            Fft { length, .. } => smallvec![smallvec![length]],
            Cholesky { side } => smallvec![matrix(side, side)],
            Solve { side, columns, .. } => smallvec![matrix(side, columns)],
            Lu { .. } => smallvec![matrix(rows, columns), values, smallvec![rows]],
            Qr { .. } => smallvec![matrix(rows, rank), matrix(rank, columns)],
            Svd { vectors: Vectors::Full, .. } => {
                smallvec![values, matrix(rows, rows), matrix(columns, columns)]
            }
            Svd { vectors: Vectors::Reduced, .. } => {
                smallvec![values, matrix(rows, rank), matrix(rank, columns)]
            }
            Eigh { vectors: true, .. } | Eig { vectors: true, .. } => {
                smallvec![values, matrix(rows, rows)]
            }
            Svd { .. } | Eigh { .. } | Eig { .. } => smallvec![values],
        }
    }

    /// The dtype of each result in turn, for inputs of `dtype`.
    pub fn result_dtypes(self, dtype: DType) -> [DType; 3] {
        use LinalgOp::*;
        match self {
            Fft { direction: Direction::FromHalf, .. } => [DType::F32; 3],
            Fft { .. } | Eig { .. } => [DType::C64; 3],
            Lu { .. } => [dtype, DType::U32, DType::U32],
            Svd { .. } | Eigh { .. } if dtype == DType::C64 => [DType::F32, dtype, dtype],
            _ => [dtype; 3],
        }
    }

    /// How it can fail.
    pub fn fault(self) -> Option<Fault> {
        match self {
            LinalgOp::Cholesky { .. } => Some(Fault::Indefinite),
            LinalgOp::Solve { name, .. } => Some(Fault::Singular { name }),
            LinalgOp::Svd { name, .. }
            | LinalgOp::Eigh { name, .. }
            | LinalgOp::Eig { name, .. } => Some(Fault::Iteration { name }),
            _ => None,
        }
    }

    /// See [`crate::kernel::Kernel::work`]. This is for each of [`LinalgOp::elements`].
    pub(crate) fn work(self) -> usize {
        match self {
            LinalgOp::Fft { .. } => 32,
            LinalgOp::Cholesky { side } => 32 + side,
            LinalgOp::Lu { rows, columns } => 32 + rows.min(columns),
            LinalgOp::Qr { rows, columns } => 32 + 16 * rows.min(columns),
            LinalgOp::Solve { side, columns, .. } => 32 + side + 2 * columns,
            LinalgOp::Svd { rows, columns, .. } => 256 + 32 * rows.max(columns),
            LinalgOp::Eigh { side, .. } | LinalgOp::Eig { side, .. } => 256 + 64 * side,
        }
    }
}

/// One op on each of `count` items. All arrays are contiguous.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LinalgCall {
    pub op: LinalgOp,
    /// That of its inputs.
    pub dtype: DType,
    pub count: usize,
    pub inputs: Vec<Arg>,
    pub outputs: Vec<Arg>,
    /// The launch's fault slot for [`LinalgOp::fault`], if there is one.
    pub fault: u32,
}
