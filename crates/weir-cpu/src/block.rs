//! Copies of two-dimensional strided blocks: tile loads and stores, broadcasts, and packing.

use crate::number::with_size;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Isa, Square, Vector, prefetch_far, x86};
use crate::simd::{keep_loop, vectorized};
use std::array;

/// Where a block's elements lie. Strides count elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Block {
    pub start: *mut u8,
    pub row_stride: isize,
    pub column_stride: isize,
}

impl Block {
    pub fn new(start: *mut u8, row_stride: isize, column_stride: isize) -> Block {
        Block { start, row_stride, column_stride }
    }

    /// A block with contiguous rows that start `pitch` elements apart.
    pub fn rows(start: *mut u8, pitch: usize) -> Block {
        Block::new(start, pitch as isize, 1)
    }

    pub fn transposed(self) -> Block {
        Block::new(self.start, self.column_stride, self.row_stride)
    }

    /// The first of every `step` columns.
    pub fn every(self, step: usize) -> Block {
        Block { column_stride: self.column_stride * step as isize, ..self }
    }

    /// The part that starts at a row and a column, for elements of `size` bytes.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize, size: usize) -> Block {
        let offset = row as isize * self.row_stride + column as isize * self.column_stride;
        Block { start: self.start.wrapping_offset(offset * size as isize), ..self }
    }

    #[inline(always)]
    pub fn element<T>(self, row: usize, column: usize) -> *mut T {
        self.at(row, column, size_of::<T>()).start.cast()
    }
}

/// Copies a block of elements of `size` bytes.
///
/// # Safety
/// Both blocks are valid, and they do not overlap.
#[inline]
pub unsafe fn copy(size: usize, to: Block, from: Block, rows: usize, columns: usize) {
    // SAFETY: the caller's promise.
    with_size!(size, |T| unsafe { copy_as::<T>(to, from, rows, columns) })
}

/// Copies planes that are each a block. Both sides come with the stride from one plane to the next.
///
/// # Safety
/// As for [`copy`], in every plane.
#[inline]
pub unsafe fn copy_planes(
    size: usize,
    to: (Block, isize),
    from: (Block, isize),
    [planes, rows, columns]: [usize; 3],
) {
    // A call costs as much as many short rows, so the fewer of planes and rows are counted here.
    // But a square that is transposed in registers stays whole.
    let transposes = from.0.row_stride == 1 && rows.min(columns) >= CHUNK;
    let swaps = rows < planes && columns * size <= 2 * size_of::<Line>() && !transposes;
    let part = |(block, plane_stride): (Block, isize), index: usize| match swaps {
        true => Block { row_stride: plane_stride, ..block.at(index, 0, size) },
        false => Block {
            start: block.start.wrapping_offset((index * size) as isize * plane_stride),
            ..block
        },
    };
    let (count, height) = if swaps { (rows, planes) } else { (planes, rows) };
    for index in 0..count {
        // SAFETY: the caller's promise.
        unsafe { copy(size, part(to, index), part(from, index), height, columns) };
    }
}

/// Copies a run of a few kilobytes. `memcpy` would use string instructions, which at that length
/// take up to three times as long on AMD's processors.
///
/// # Safety
/// Both runs are valid, and they do not overlap.
#[inline(always)]
pub unsafe fn copy_bytes(to: *mut u8, from: *const u8, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if bytes < size_of::<Line>() {
            return to.copy_from_nonoverlapping(from, bytes);
        }
        vectorized(
            #[inline(always)]
            move || {
                fill_lines(
                    to,
                    bytes,
                    #[inline(always)]
                    |at| from.add(at).cast::<Line>().read(),
                )
            },
        );
    }
}

type Line = [u8; 64];

/// Writes the line that `make` gives for each offset. The last overlaps the one before, to leave no
/// tail.
///
/// # Safety
/// `to` has `bytes`, which are at least a line.
#[inline(always)]
unsafe fn fill_lines(to: *mut u8, bytes: usize, make: impl Fn(usize) -> Line) {
    let (mut at, last) = (0, bytes - size_of::<Line>());
    // SAFETY: the caller's promise.
    unsafe {
        while at < last {
            to.add(at).cast::<Line>().write(make(at));
            keep_loop();
            at += size_of::<Line>();
        }
        to.add(last).cast::<Line>().write(make(last));
    }
}

/// Elements that move together. A row's last chunk overlaps the one before, to leave no tail.
const CHUNK: usize = 8;

#[inline(always)]
fn chunk_starts(length: usize) -> impl Iterator<Item = usize> {
    (0..length.div_ceil(CHUNK)).map(move |chunk| (chunk * CHUNK).min(length - CHUNK))
}

/// Complex numbers move as `u64` but are aligned as `f32`, so every access is unaligned.
unsafe fn copy_as<T: Copy>(to: Block, from: Block, rows: usize, columns: usize) {
    let has_rows = |to: Block, from: Block, columns: usize| {
        columns > 1 && to.column_stride == 1 && matches!(from.column_stride, 0 | 1)
    };
    // The inner loop should be the long one, and should write neighbours.
    let swaps_axes = match columns {
        _ if has_rows(to, from, columns) => false,
        ..CHUNK => rows > columns,
        _ => to.row_stride == 1 && rows >= CHUNK,
    };
    let (to, from, rows, columns) = match swaps_axes {
        true => (to.transposed(), from.transposed(), columns, rows),
        false => (to, from, rows, columns),
    };
    let chunked = to.column_stride == 1 && columns >= CHUNK;
    let (bytes, has_rows) = (columns * size_of::<T>(), has_rows(to, from, columns));
    if has_rows && bytes < size_of::<Line>() {
        let copy = match bytes.ilog2() {
            1 => copy_short_rows::<T, 2>,
            2 => copy_short_rows::<T, 4>,
            3 => copy_short_rows::<T, 8>,
            4 => copy_short_rows::<T, 16>,
            _ => copy_short_rows::<T, 32>,
        };
        // SAFETY: the caller's promise.
        return unsafe { copy(to, from, rows, columns) };
    }
    if chunked && rows >= CHUNK && from.row_stride == 1 && from.column_stride.abs() > 1 {
        // SAFETY: the caller's promise.
        return unsafe { transpose::<T>(to, from, rows, columns) };
    }
    vectorized(
        #[inline(always)]
        move || {
            let pairs = (0..rows).map(|row| (to.element::<T>(row, 0), from.element::<T>(row, 0)));
            // SAFETY: every access lies within the blocks.
            unsafe {
                match from.column_stride {
                    1 if has_rows => {
                        for (to, from) in pairs {
                            let from = from.cast::<Line>();
                            fill_lines(
                                to.cast(),
                                bytes,
                                #[inline(always)]
                                |at| from.byte_add(at).read(),
                            );
                        }
                    }
                    0 if has_rows => {
                        for (to, from) in pairs {
                            let copies = [from.read_unaligned(); size_of::<Line>()];
                            let line = copies.as_ptr().cast::<Line>().read();
                            fill_lines(
                                to.cast(),
                                bytes,
                                #[inline(always)]
                                |_| line,
                            );
                        }
                    }
                    -1 if chunked => {
                        for (to, from) in pairs {
                            for column in 0..columns {
                                to.add(column).write_unaligned(from.sub(column).read_unaligned());
                            }
                        }
                    }
                    stride => {
                        for (out, source) in pairs {
                            for column in 0..columns as isize {
                                let value = source.offset(column * stride).read_unaligned();
                                out.offset(column * to.column_stride).write_unaligned(value);
                            }
                        }
                    }
                }
            }
        },
    );
}

/// Writes each row as two words of `BYTES`, which overlap unless the row has twice as many. The
/// source's rows are contiguous, or repeat one element.
unsafe fn copy_short_rows<T: Copy, const BYTES: usize>(
    to: Block,
    from: Block,
    rows: usize,
    columns: usize,
) {
    let last = columns * size_of::<T>() - BYTES;
    for row in 0..rows {
        let (out, source) =
            (to.element::<T>(row, 0).cast::<[u8; BYTES]>(), from.element::<T>(row, 0));
        // SAFETY: both words lie within the rows.
        unsafe {
            let words = if from.column_stride == 1 {
                [0, last].map(|at| source.byte_add(at).cast::<[u8; BYTES]>().read())
            } else {
                [[source.read_unaligned(); BYTES].as_ptr().cast::<[u8; BYTES]>().read(); 2]
            };
            out.write(words[0]);
            out.byte_add(last).write(words[1]);
        }
        keep_loop();
    }
}

/// Copies contiguous columns to contiguous rows, a square at a time.
unsafe fn transpose<T: Copy>(to: Block, from: Block, rows: usize, columns: usize) {
    // Short columns that adjoin are read faster in the order of memory, which small squares keep.
    #[cfg(target_arch = "x86_64")]
    if size_of::<T>() == 4
        && rows.min(columns) >= 16
        && from.column_stride.abs() > 32
        && Isa::current() == Isa::Avx512
    {
        // SAFETY: the caller's promise, and the processor has AVX-512.
        return unsafe { transpose_lines(to, from, rows, columns) };
    }
    #[cfg(target_arch = "x86_64")]
    if size_of::<T>() <= 8 && Isa::current() >= Isa::Avx2 {
        // The processor would follow one long column, but starts over on each of these.
        let prefetches = rows * size_of::<T>() >= 256;
        // SAFETY: the processor has AVX2, and every square lies within the blocks.
        return unsafe {
            x86::with_avx2(
                #[inline(always)]
                move || {
                    for column in chunk_starts(columns) {
                        for row in chunk_starts(rows) {
                            let [out, source] = [to, from].map(|it| it.element::<T>(row, column));
                            let (down, across) = (to.row_stride, from.column_stride);
                            if prefetches && (row * size_of::<T>()).is_multiple_of(64) {
                                for next in column + CHUNK..column + 2 * CHUNK {
                                    prefetch_far(from.element::<T>(row, next).cast());
                                }
                            }
                            match size_of::<T>() {
                                8 => {
                                    x86::transpose_wide_8x8(out.cast(), down, source.cast(), across)
                                }
                                4 => x86::transpose_8x8(out.cast(), down, source.cast(), across),
                                _ => x86::transpose_narrow_8x8(out, down, source, across),
                            }
                        }
                    }
                },
            )
        };
    }
    for column in chunk_starts(columns) {
        for row in chunk_starts(rows) {
            let line =
                |block: Block, row, column| block.element::<T>(row, column).cast::<[T; CHUNK]>();
            // SAFETY: the square lies within the blocks.
            unsafe {
                let square: [_; CHUNK] =
                    array::from_fn(|index| line(from, row, column + index).read_unaligned());
                for index in 0..CHUNK {
                    line(to, row + index, column)
                        .write_unaligned(square.map(|column| column[index]));
                }
            }
        }
    }
}

/// [`transpose`] for four-byte elements, in squares whose sides are whole cache lines.
#[cfg(target_arch = "x86_64")]
#[expect(clippy::needless_range_loop, reason = "plain loops are unrolled into registers")]
unsafe fn transpose_lines(to: Block, from: Block, rows: usize, columns: usize) {
    const SIDE: usize = x86::F32x16::LANES;
    let starts =
        |length: usize| (0..length.div_ceil(SIDE)).map(move |it| (it * SIDE).min(length - SIDE));
    x86::F32x16::enabled(
        #[inline(always)]
        move || {
            for column in starts(columns) {
                for row in starts(rows) {
                    let mut square = [x86::F32x16::splat(0.0); SIDE];
                    // SAFETY: the square lies within the blocks.
                    unsafe {
                        for index in 0..SIDE {
                            square[index] = x86::F32x16::load(from.element(row, column + index));
                            if rows >= 4 * SIDE {
                                prefetch_far(
                                    from.element::<f32>(row, column + SIDE + index).cast(),
                                );
                            }
                        }
                        x86::F32x16::transpose(&mut square);
                        for index in 0..SIDE {
                            square[index].store(to.element(row + index, column));
                        }
                    }
                }
            }
        },
    );
}
