//! The product of a panel with a few columns at a time, which is most of a factorization's work.

use super::{Matrix, Number};
use std::array;
use std::ops::Range;
use weir_cpu::{share_chunks, vectorized};

/// The rows and the columns whose sums stay in registers.
const HEIGHT: usize = 8;
pub const WIDTH: usize = 4;

/// A left factor, as strips of rows that are each contiguous.
pub struct Packed<T> {
    depth: usize,
    strips: Vec<[T; HEIGHT]>,
}

impl<T: Number> Packed<T> {
    pub fn new(rows: usize, depth: usize, element: impl Fn(usize, usize) -> T) -> Self {
        let mut strips = Vec::with_capacity(rows.div_ceil(HEIGHT) * depth);
        for top in (0..rows).step_by(HEIGHT) {
            let padded = |i: usize, k| if top + i < rows { element(top + i, k) } else { T::zero() };
            strips.extend((0..depth).map(|k| array::from_fn(|i| padded(i, k))));
        }
        Packed { depth, strips }
    }

    /// Some rows of some columns.
    pub fn part(a: &Matrix<T>, rows: Range<usize>, columns: Range<usize>) -> Self {
        Packed::new(rows.len(), columns.len(), |i, k| a[(rows.start + i, columns.start + k)])
    }

    /// The rows from `top` on, which is a multiple of [`WIDTH`], as the columns of a right factor.
    pub fn transposed_rows(&self, top: usize) -> Vec<[T; WIDTH]> {
        let strip = &self.strips[top / HEIGHT * self.depth..][..self.depth];
        strip.iter().map(|column| array::from_fn(|j| column[top % HEIGHT + j])).collect()
    }
}

/// Up to [`WIDTH`] neighbouring columns.
pub struct Columns<'a, T> {
    pub first: usize,
    pub rows: usize,
    pub elements: &'a mut [T],
}

impl<T: Number> Columns<'_, T> {
    /// Some rows, filled up with zeros.
    pub fn read(&self, rows: Range<usize>) -> Vec<[T; WIDTH]> {
        let element = |i, j| self.elements.get(j * self.rows + i).copied().unwrap_or(T::zero());
        rows.map(|i| array::from_fn(|j| element(i, j))).collect()
    }

    pub fn write(&mut self, top: usize, rows: &[[T; WIDTH]]) {
        for (j, column) in self.elements.chunks_exact_mut(self.rows).enumerate() {
            column[top..].iter_mut().zip(rows).for_each(|(x, row)| *x = row[j]);
        }
    }

    /// Takes `left @ right` from these `rows`. Those before row `needed` may be left out.
    pub fn subtract(
        &mut self,
        rows: Range<usize>,
        needed: usize,
        left: &Packed<T>,
        right: &[[T; WIDTH]],
    ) {
        let strips = left.strips.chunks_exact(left.depth).zip(rows.clone().step_by(HEIGHT));
        vectorized(
            #[inline(always)]
            || {
                for (strip, top) in strips.skip(needed.saturating_sub(rows.start) / HEIGHT) {
                    let sums = multiply(strip, right);
                    for (column, sums) in self.elements.chunks_mut(self.rows).zip(&sums) {
                        let column = &mut column[top..rows.end];
                        match column.first_chunk_mut::<HEIGHT>() {
                            Some(whole) => *whole = array::from_fn(|i| whole[i] - sums[i]),
                            None => column.iter_mut().zip(sums).for_each(|(x, &y)| *x = *x - y),
                        }
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn multiply<T: Number>(strip: &[[T; HEIGHT]], right: &[[T; WIDTH]]) -> [[T; HEIGHT]; WIDTH] {
    let mut sums = [[T::zero(); HEIGHT]; WIDTH];
    for (left, right) in strip.iter().zip(right) {
        for j in 0..WIDTH {
            for i in 0..HEIGHT {
                sums[j][i] = sums[j][i] + left[i] * right[j];
            }
        }
    }
    sums
}

impl<T: Number> Matrix<T> {
    /// Has threads `update` the columns from `first` on, each with a product of about this `depth`.
    pub(super) fn update(
        &mut self,
        first: usize,
        depth: usize,
        update: impl Fn(Columns<T>) + Sync,
    ) {
        let (rows, elements) = (self.rows, &mut self.elements[first * self.rows..]);
        let cycles = elements.len() * depth / 8;
        share_chunks(elements, WIDTH * rows, cycles, |index, elements| {
            update(Columns { first: first + index * WIDTH, rows, elements });
        });
    }
}
