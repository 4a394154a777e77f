//! Finding a tile of a kernel's index space in strided memory.

use crate::block::{self, Block};
use smallvec::SmallVec;
use std::ops::Range;

/// A run of the row-major index space. In a register its elements lie side by side.
#[derive(Clone, Copy)]
pub struct Tile {
    pub start: usize,
    pub length: usize,
}

impl Tile {
    pub fn run(start: usize, length: usize) -> Tile {
        Tile { start, length }
    }
}

#[derive(Clone, Copy)]
struct Axis {
    length: usize,
    stride: isize,
}

/// Dimensions with their strides, merged wherever they can be.
#[derive(Clone)]
pub struct Layout {
    /// Innermost first. There is at least one.
    axes: SmallVec<[Axis; 2]>,
}

/// A part of a tile that has plain strides along three axes: planes, rows and columns.
struct Piece {
    /// Where it starts in the register, in which its elements lie side by side.
    position: usize,
    offset: isize,
    shape: [usize; 3],
    strides: [isize; 3],
}

impl Layout {
    /// From lengths and strides, outermost first.
    pub fn new(dims: impl DoubleEndedIterator<Item = (usize, isize)>) -> Layout {
        let mut axes: SmallVec<[Axis; 2]> = SmallVec::new();
        for (length, stride) in dims.rev().filter(|&(length, _)| length != 1) {
            match axes.last_mut() {
                Some(inner) if stride == inner.stride * inner.length as isize => {
                    inner.length *= length;
                }
                _ => axes.push(Axis { length, stride }),
            }
        }
        if axes.is_empty() {
            axes.push(Axis { length: 1, stride: 1 });
        }
        Layout { axes }
    }

    /// Strides past the last dimension are ignored.
    pub fn of(dims: &[usize], strides: &[isize]) -> Layout {
        Layout::new(dims.iter().copied().zip(strides.iter().copied()))
    }

    /// The one stride that leads through all elements, if there is one.
    pub fn single_stride(&self) -> Option<isize> {
        (self.axes.len() == 1).then(|| self.axes[0].stride)
    }

    /// The offset of the element with this row-major index.
    #[inline]
    pub fn offset(&self, mut index: usize) -> isize {
        let mut offset = 0;
        for axis in &self.axes {
            if index < axis.length {
                return offset + index as isize * axis.stride;
            }
            offset += (index % axis.length) as isize * axis.stride;
            index /= axis.length;
        }
        offset
    }

    /// The tile's offset, if it lies in memory just as it would in a register.
    #[inline]
    pub fn in_place(&self, tile: Tile) -> Option<isize> {
        let Axis { length, stride } = self.axes[0];
        let fits =
            || tile.start + tile.length <= length || tile.start % length + tile.length <= length;
        (tile.length == 1 || stride == 1 && fits()).then(|| self.offset(tile.start))
    }

    /// Cuts a tile into pieces.
    #[inline]
    fn pieces(&self, tile: Tile, mut visit: impl FnMut(Piece)) {
        let axis = |at: usize| self.axes.get(at).copied().unwrap_or(Axis { length: 1, stride: 0 });
        let (planes, rows, columns) = (axis(2), axis(1), axis(0));
        let (strides, plane) =
            ([planes.stride, rows.stride, columns.stride], rows.length * columns.length);
        let mut position = 0;
        while position < tile.length {
            let (index, left) = (tile.start + position, tile.length - position);
            // How many units follow along an axis, within the tile.
            let whole = |unit: usize, axis: Axis| {
                (axis.length - index / unit % axis.length).min(left / unit)
            };
            let shape = if left >= plane && index.is_multiple_of(plane) {
                [whole(plane, planes), rows.length, columns.length]
            } else if left >= columns.length && index.is_multiple_of(columns.length) {
                [1, whole(columns.length, rows), columns.length]
            } else {
                [1, 1, whole(1, columns)]
            };
            visit(Piece { position, offset: self.offset(index), shape, strides });
            position += shape.iter().product::<usize>();
        }
    }

    /// Visits each of a tile's evenly spaced runs: its positions in the tile, its offset and its
    /// stride.
    #[inline(always)]
    pub fn runs(&self, tile: Tile, mut visit: impl FnMut(Range<usize>, isize, isize)) {
        self.pieces(tile, |Piece { mut position, offset, shape, strides }| {
            for plane in 0..shape[0] as isize {
                for row in 0..shape[1] as isize {
                    let offset = offset + plane * strides[0] + row * strides[1];
                    visit(position..position + shape[2], offset, strides[2]);
                    position += shape[2];
                }
            }
        });
    }

    /// Copies a tile from `memory` to `register`, or else back.
    ///
    /// # Safety
    /// Both are valid for the tile, in elements of `size` bytes, and they do not overlap.
    unsafe fn transfer(
        &self,
        size: usize,
        register: *mut u8,
        memory: *mut u8,
        tile: Tile,
        load: bool,
    ) {
        self.pieces(tile, |Piece { position, offset, shape, strides }| {
            let near = Block::rows(register.wrapping_add(position * size), shape[2]);
            let near = (near, (shape[1] * shape[2]) as isize);
            let start = memory.wrapping_offset(offset * size as isize);
            let far = (Block::new(start, strides[1], strides[2]), strides[0]);
            let (to, from) = if load { (near, far) } else { (far, near) };
            // SAFETY: the caller's promise.
            unsafe { block::copy_planes(size, to, from, shape) };
        });
    }

    /// # Safety
    /// Both pointers are valid for the tile, in elements of `size` bytes, and do not overlap.
    pub unsafe fn load(&self, size: usize, register: *mut u8, memory: *mut u8, tile: Tile) {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(size, register, memory, tile, true) }
    }

    /// # Safety
    /// As for [`Layout::load`].
    pub unsafe fn store(&self, size: usize, register: *mut u8, memory: *mut u8, tile: Tile) {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(size, register, memory, tile, false) }
    }
}
