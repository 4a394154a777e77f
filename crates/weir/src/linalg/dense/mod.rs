//! Algorithms on one matrix in the host's memory, in double precision. Threads share out
//! whole columns or rows, so their number does not change a result.

pub(super) mod elimination;
mod francis;
mod product;
pub(super) mod reflection;
mod rotation;
pub(super) mod schur;
pub(super) mod spectrum;

use crate::{Error, Result};
use bytemuck::Pod;
use num_complex::{Complex64, ComplexFloat};
use std::ops::{Div, Index, IndexMut, Mul, Range};
use weir_cpu::vectorized;

/// Columns that are finished together, and then taken out of the later ones in one product.
const PANEL: usize = 32;

/// Fewer elements than this are not worth the start of a vector loop.
const FEW: usize = 8;

/// Iterations take two or three steps for each value. One that takes this many has stalled.
const MAX_STEPS_PER_VALUE: usize = 100;

pub(super) trait Number:
    ComplexFloat<Real = f64>
    + From<f64>
    + Mul<f64, Output = Self>
    + Div<f64, Output = Self>
    + Send
    + Sync
    + Pod
{
    /// A number is the sum of its parts in memory, each times its unit.
    const UNITS: &[Self];
}

impl Number for f64 {
    const UNITS: &[f64] = &[1.0];
}

impl Number for Complex64 {
    const UNITS: &[Complex64] = &[Complex64::ONE, Complex64::I];
}

/// Stored column by column.
pub(super) struct Matrix<T> {
    pub rows: usize,
    pub columns: usize,
    elements: Vec<T>,
}

impl<T: Number> Matrix<T> {
    pub fn new(rows: usize, columns: usize, element: impl Fn(usize, usize) -> T) -> Result<Self> {
        let mut elements = Vec::new();
        elements.try_reserve_exact(rows * columns).map_err(|_| {
            Error::OutOfMemory(format!("[linalg] There is no room to work on {rows} x {columns}."))
        })?;
        for j in 0..columns {
            elements.extend((0..rows).map(|i| element(i, j)));
        }
        Ok(Matrix { rows, columns, elements })
    }

    /// From elements in row-major order.
    pub fn from_rows<S: Copy>(
        [rows, columns]: [usize; 2],
        elements: &[S],
        convert: impl Fn(S) -> T,
    ) -> Result<Self> {
        if rows.max(columns) < FEW {
            return Matrix::new(rows, columns, |i, j| convert(elements[i * columns + j]));
        }
        let mut matrix = Matrix::new(rows, columns, |_, _| T::zero())?;
        transpose(&mut matrix.elements, elements, [rows, columns], convert);
        Ok(matrix)
    }

    pub fn from_column(elements: Vec<T>) -> Self {
        Matrix { rows: elements.len(), columns: 1, elements }
    }

    /// Writes the elements in row-major order, and gives the rest of `out`.
    pub fn write_rows<'a, S>(&self, out: &'a mut [S], convert: impl Fn(T) -> S) -> &'a mut [S] {
        let (own, rest) = out.split_at_mut(self.elements.len().min(out.len()));
        transpose(own, &self.elements, [self.columns, self.rows], convert);
        rest
    }

    pub fn adjoint(&self) -> Result<Self> {
        Matrix::from_rows([self.columns, self.rows], &self.elements, T::conj)
    }

    pub fn is_finite(&self) -> bool {
        self.elements.iter().all(|x| x.is_finite())
    }

    fn column(&self, j: usize) -> &[T] {
        &self.elements[j * self.rows..][..self.rows]
    }

    fn column_mut(&mut self, j: usize) -> &mut [T] {
        &mut self.elements[j * self.rows..][..self.rows]
    }

    /// Two different columns.
    fn pair_mut(&mut self, first: usize, second: usize) -> [&mut [T]; 2] {
        let rows = self.rows;
        let (before, after) = self.elements.split_at_mut(first.max(second) * rows);
        let (low, high) = (&mut before[first.min(second) * rows..][..rows], &mut after[..rows]);
        if first < second { [low, high] } else { [high, low] }
    }

    /// Swaps each row in turn, from `top` on, with another.
    fn swap_rows(&mut self, columns: Range<usize>, top: usize, others: &[usize]) {
        let all = &mut self.elements[columns.start * self.rows..columns.end * self.rows];
        // Several columns go abreast, so that no swap waits for the one before.
        for some in all.chunks_mut(4 * self.rows.max(1)) {
            for (row, &other) in (top..).zip(others).filter(|&(row, &other)| row != other) {
                some.chunks_mut(self.rows).for_each(|column| column.swap(row, other));
            }
        }
    }
}

impl<T> Index<(usize, usize)> for Matrix<T> {
    type Output = T;

    fn index(&self, (i, j): (usize, usize)) -> &T {
        &self.elements[j * self.rows + i]
    }
}

impl<T> IndexMut<(usize, usize)> for Matrix<T> {
    fn index_mut(&mut self, (i, j): (usize, usize)) -> &mut T {
        &mut self.elements[j * self.rows + i]
    }
}

/// Turns row-major elements of this shape into column-major ones, a few rows at a time.
fn transpose<S: Copy, T>(to: &mut [T], from: &[S], shape: [usize; 2], convert: impl Fn(S) -> T) {
    const ABREAST: usize = 8;
    let [rows, columns] = shape;
    for top in (0..rows).step_by(ABREAST) {
        for (j, column) in to.chunks_exact_mut(rows).enumerate() {
            for i in top..rows.min(top + ABREAST) {
                column[i] = convert(from[i * columns + j]);
            }
        }
    }
}

/// `target += source * factor`.
#[inline]
fn add_multiple<T: Number>(target: &mut [T], source: &[T], factor: T) {
    if target.len() < FEW {
        return (0..target.len().min(FEW)).for_each(|i| target[i] = target[i] + source[i] * factor);
    }
    vectorized(
        #[inline(always)]
        move || target.iter_mut().zip(source).for_each(|(y, &x)| *y = *y + x * factor),
    );
}

/// The sum of `conj(a) * b`.
#[inline]
fn dot<T: Number>(a: &[T], b: &[T]) -> T {
    if a.len() < FEW { short_dot(a, b) } else { long_dot(a, b) }
}

#[inline]
fn short_dot<T: Number>(a: &[T], b: &[T]) -> T {
    a.iter().zip(b).fold(T::zero(), |sum, (a, &b)| sum + a.conj() * b)
}

/// [`dot`], in lanes that the compiler turns into vectors.
fn long_dot<T: Number>(a: &[T], b: &[T]) -> T {
    #[inline(always)]
    fn add_products<T: Number>(lanes: &mut [T; 4], a: &[T; 4], b: &[T; 4]) {
        *lanes = std::array::from_fn(|lane| lanes[lane] + a[lane].conj() * b[lane]);
    }

    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<4>(), b[..a.len()].as_chunks::<4>());
    let ((a_blocks, a), (b_blocks, b)) = (a.as_chunks::<4>(), b.as_chunks::<4>());
    let mut sums = [[T::zero(); 4]; 4];
    vectorized(
        #[inline(always)]
        || {
            let mut own = sums;
            for (a, b) in a_blocks.iter().zip(b_blocks) {
                (0..4).for_each(|k| add_products(&mut own[k], &a[k], &b[k]));
            }
            a.iter().zip(b).for_each(|(a, b)| add_products(&mut own[0], a, b));
            sums = own;
        },
    );
    let total = |[a, b, c, d]: [T; 4]| (a + c) + (b + d);
    total(std::array::from_fn(|lane| total(sums.map(|lanes| lanes[lane]))))
        + short_dot(a_rest, b_rest)
}

/// Scales by a power of two, so that squares stay in range. Gives the factor that undoes it.
fn normalize<T: Number>(elements: &mut [T]) -> f64 {
    const EXPONENT: u64 = 0x7ff << 52;
    let largest = elements.iter().fold(f64::MIN_POSITIVE, |most, x| most.max(x.l1_norm()));
    let scale = f64::from_bits(largest.to_bits() & EXPONENT);
    elements.iter_mut().for_each(|x| *x = *x / scale);
    scale
}

/// The last run of rows, up to `end`, that no negligible element beside the diagonal splits.
/// Element `k` joins rows `k` and `k + 1`.
fn last_block(end: usize, is_negligible: impl Fn(usize) -> bool) -> Option<(usize, usize)> {
    let last = (0..end).rfind(|&k| !is_negligible(k))? + 1;
    Some(((0..last).rfind(|&k| is_negligible(k)).map_or(0, |k| k + 1), last))
}

fn stalled(name: &str) -> Error {
    Error::Numerical(format!("[{name}] The iteration did not converge."))
}
