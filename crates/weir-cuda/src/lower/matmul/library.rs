//! Products by cuBLASLt.
//!
//! Its algorithm is chosen for a [`Gemm`] whose operands have no gaps. It then runs on the real
//! operands if they are aligned as well as those, and on copies if they are not.

use super::{ONE, matrix_strides};
use crate::lower::arguments::Arguments;
use crate::lower::{Action, Command, Lowering};
use weir_ir::kernel::{Access, Addend, Arg, MatMul};
use weir_ir::shape::{element_count, is_contiguous};
use weir_ir::{DType, Result, Shape, Strides};

/// The significant bits of a count that [`Gemm::rounded`] keeps.
const ROUNDED_BITS: u32 = 3;

/// What limits the library's choice of an algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Choice {
    Fastest,
    /// No split-K. Where the library would have liked that, it may fall back on old kernels that are
    /// several times slower. So a small product takes only the family of kernels of a large one.
    Unsplit {
        is_small: bool,
    },
    /// As for one matrix of this many rows, so that every batch gets the same kernel.
    AsFor {
        rows: usize,
        allows_split_k: bool,
    },
}

/// A batch of matrices, as the library takes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixLayout {
    /// Whether it is stored as its transpose, so that a stored row is a column.
    pub transposed: bool,
    pub stored_rows: usize,
    pub stored_columns: usize,
    pub leading_dim: usize,
    pub batch_stride: usize,
}

impl MatrixLayout {
    fn new(rows: usize, columns: usize, transposed: bool) -> MatrixLayout {
        let (stored_rows, stored_columns) =
            if transposed { (columns, rows) } else { (rows, columns) };
        let batch_stride = stored_rows * stored_columns;
        MatrixLayout {
            transposed,
            stored_rows,
            stored_columns,
            leading_dim: stored_columns,
            batch_stride,
        }
    }

    /// The same matrices with no gaps.
    pub fn packed(self) -> MatrixLayout {
        MatrixLayout {
            transposed: self.transposed,
            ..MatrixLayout::new(self.stored_rows, self.stored_columns, false)
        }
    }

    /// The alignment in bytes that the algorithm may count on.
    pub fn alignment(self, dtype: DType) -> usize {
        1 << (self.stored_columns * dtype.size()).trailing_zeros().min(4)
    }

    /// The elements from the first to the last.
    pub fn span(self, batch: usize) -> usize {
        (batch - 1) * self.batch_stride
            + (self.stored_rows - 1) * self.leading_dim
            + self.stored_columns
    }
}

/// `out = alpha * (a @ b) + beta * c`, where `c` is laid out as `out` is, or is a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gemm {
    pub dtype: DType,
    /// Of `c` and `out`.
    pub out_dtype: DType,
    pub batch: usize,
    pub a: MatrixLayout,
    pub b: MatrixLayout,
    pub out: MatrixLayout,
    pub has_bias: bool,
    /// The bits of `alpha` and `beta`, as `f64`s.
    pub factors: [u64; 2],
    pub choice: Choice,
}

impl Gemm {
    /// The one that the algorithm is chosen for.
    pub fn stand_in(self) -> Gemm {
        let (a, b) = (self.a.packed(), self.b.packed());
        let Choice::AsFor { rows, .. } = self.choice else { return Gemm { a, b, ..self } };
        let [a, out] = [a, self.out].map(|it| MatrixLayout::new(rows, it.stored_columns, false));
        Gemm { batch: 1, a, b, out, ..self }
    }

    /// A stand-in whose count of examples is rounded up, if that changes it. They are the rows of the
    /// result, or in a weight's gradient those of both operands. Batches of many lengths then share a
    /// few of the library's kernels, each of which is slow to load.
    pub fn rounded(self) -> Option<Gemm> {
        let round = |it: MatrixLayout| {
            let unit = 1 << (it.stored_rows.max(1).ilog2() + 1).saturating_sub(ROUNDED_BITS);
            MatrixLayout { stored_rows: it.stored_rows.next_multiple_of(unit), ..it }.packed()
        };
        let exact @ Gemm { a, b, out, .. } = self.stand_in();
        let rounded = match self.choice {
            Choice::Unsplit { .. } if !a.transposed => {
                Gemm { a: round(a), out: round(out), ..exact }
            }
            Choice::Fastest if a.transposed && !b.transposed => {
                Gemm { a: round(a), b: round(b), ..exact }
            }
            _ => exact,
        };
        (rounded != exact).then_some(rounded)
    }

    /// One with the same layouts that fills any device.
    pub fn large(self) -> Gemm {
        let [a, b, out] =
            [self.a, self.b, self.out].map(|it| MatrixLayout::new(4096, 4096, it.transposed));
        Gemm { batch: 1, a, b, out, ..self }
    }
}

/// The one stride that steps through the whole batch, if there is one.
fn batch_stride(batch: &[usize], strides: &[isize]) -> Option<usize> {
    let mut dims = batch.iter().zip(strides).rev().filter(|&(&length, _)| length > 1).peekable();
    let first = dims.peek().map_or(0, |&(_, &stride)| stride);
    let mut expected = first;
    let even = dims.all(|(&length, &stride)| {
        std::mem::replace(&mut expected, stride * length as isize) == stride
    });
    usize::try_from(first).ok().filter(|_| even)
}

/// How the library sees an operand, and whether it can read it where it lies.
fn describe(batch: &[usize], rows: usize, columns: usize, access: &Access) -> (MatrixLayout, bool) {
    let [down, across] = matrix_strides(access);
    let packed = MatrixLayout::new(rows, columns, across != 1);
    let leading_dim = if packed.transposed { across } else { down } as usize;
    let fits = |stride: usize| {
        (stride * access.dtype.size()).is_multiple_of(packed.alignment(access.dtype))
    };
    match batch_stride(batch, &access.strides) {
        Some(batch_stride) if fits(batch_stride) && fits(leading_dim) && leading_dim < 1 << 31 => {
            (MatrixLayout { leading_dim, batch_stride, ..packed }, true)
        }
        _ => (packed, false),
    }
}

impl Lowering<'_> {
    /// False if the library has no algorithm for it.
    pub(super) fn matmul_by_library(&mut self, matmul: &MatMul, choice: Choice) -> Result<bool> {
        let &MatMul { ref batch, m, n, k, out, .. } = matmul;
        let dtype = matmul.a.dtype;
        let (a, a_in_place) = describe(batch, m, k, &matmul.a);
        let (b, b_in_place) = describe(batch, k, n, &matmul.b);
        let dims: Shape = batch.iter().copied().chain([m, n]).collect();
        let has_bias = matmul.addend.as_ref().is_some_and(|Addend { c, alpha, beta }| {
            let same_for_all_rows = (0..=batch.len()).all(|d| c.strides[d] == 0 || dims[d] == 1);
            same_for_all_rows && [*alpha, *beta] == [ONE; 2] && dtype.size() <= 4
        });
        let factors = match &matmul.addend {
            Some(addend) if !has_bias => [addend.alpha, addend.beta],
            _ => [ONE, 0],
        };
        let result = MatrixLayout::new(m, n, false);
        let gemm = Gemm {
            dtype,
            out_dtype: matmul.dtype,
            batch: element_count(batch),
            a,
            b,
            out: result,
            has_bias,
            factors,
            choice,
        };
        let Some(call) = self.libraries.gemm(&gemm)? else { return Ok(false) };

        let mut arguments = Arguments::default();
        for (matrix, in_place, access) in [(a, a_in_place, &matmul.a), (b, b_in_place, &matmul.b)] {
            arguments.arg(if in_place { access.address } else { self.pack(batch, matrix, access) });
        }
        arguments.arg(match matmul.addend.as_ref().map(|addend| &addend.c) {
            None => out,
            Some(c) if has_bias && matrix_strides(c)[1] == 1 => c.address,
            Some(c) if has_bias => self.pack(&[], MatrixLayout::new(1, n, false), c),
            Some(c) if is_contiguous(&dims, &c.strides) => c.address,
            Some(c) => {
                self.copy(&dims, c.clone(), out);
                out
            }
        });
        arguments.arg(out).arg(self.temporary(call.workspace_bytes()));
        self.commands.push(Command { action: Action::Library(call), arguments });
        Ok(true)
    }

    /// Copies an operand to the workspace, with no gaps.
    fn pack(&mut self, batch: &[usize], matrix: MatrixLayout, from: &Access) -> Arg {
        let dims: Shape =
            batch.iter().copied().chain([matrix.stored_rows, matrix.stored_columns]).collect();
        let mut strides: Strides = from.strides[from.strides.len() - dims.len()..].into();
        if matrix.transposed {
            strides.swap(batch.len(), batch.len() + 1);
        }
        let to = self.temporary(element_count(&dims) * from.dtype.size());
        self.copy(&dims, Access { strides, ..*from }, to);
        to
    }
}
