//! Transforms and factorizations that CUDA runs. For other devices the host computes them.

use crate::Fault;
use crate::kernel::Word;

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

/// What is done to each signal or float64 matrix of a batch. No length is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Routine {
    /// Without scaling. Real signals are float32, and of even length. All else is complex64.
    Fourier { direction: Direction, length: usize },
    /// The lower factor, from the lower triangle.
    Cholesky { side: usize },
    /// Both factors in one matrix, then the row that each was swapped with, then where each ended.
    Lu { rows: usize, columns: usize },
    /// `q`, then `r`, both as small as can be.
    Qr { rows: usize, columns: usize },
    /// The `x` of `a @ x = b`, from `a` and `b`. Its error names the op.
    Solve { name: &'static str, part: Part, side: usize, columns: usize },
}

impl Routine {
    pub fn name(self) -> &'static str {
        match self {
            Routine::Fourier { .. } => "fft",
            Routine::Cholesky { .. } => "cholesky",
            Routine::Lu { .. } => "lu",
            Routine::Qr { .. } => "qr",
            Routine::Solve { name, .. } => name,
        }
    }

    /// The elements in one item of its first input.
    pub fn elements(self) -> usize {
        match self {
            Routine::Fourier { direction: Direction::FromHalf, length } => length / 2 + 1,
            Routine::Fourier { length, .. } => length,
            Routine::Cholesky { side } | Routine::Solve { side, .. } => side * side,
            Routine::Lu { rows, columns } | Routine::Qr { rows, columns } => rows * columns,
        }
    }

    /// How it can fail.
    pub fn fault(self) -> Option<Fault> {
        match self {
            Routine::Cholesky { .. } => Some(Fault::Indefinite),
            Routine::Solve { name, .. } => Some(Fault::Singular { name }),
            _ => None,
        }
    }

    /// See [`crate::kernel::Kernel::work`]. This is for each of [`Routine::elements`].
    pub(crate) fn work(self) -> usize {
        match self {
            Routine::Fourier { .. } => 32,
            Routine::Cholesky { side } => 32 + side,
            Routine::Lu { rows, columns } => 32 + rows.min(columns),
            Routine::Qr { rows, columns } => 32 + 16 * rows.min(columns),
            Routine::Solve { side, columns, .. } => 32 + side + 2 * columns,
        }
    }
}

/// A routine on each of `count` items. All arrays are contiguous.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Batch {
    pub routine: Routine,
    pub count: usize,
    pub inputs: Vec<Word>,
    pub out: Word,
    /// The launch's fault slot for [`Routine::fault`], if there is one.
    pub fault: u32,
}
