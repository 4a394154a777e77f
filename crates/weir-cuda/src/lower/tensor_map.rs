//! Arrays that a kernel reads or writes in tiles, by Hopper's Tensor Memory Accelerator (TMA).

use super::AlignedArray;
use weir_ir::DType;
use weir_ir::kernel::Arg;

/// What TMA needs of an address and of each stride, in bytes.
const ALIGNMENT: usize = 16;

/// One axis, in elements.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub length: usize,
    pub stride: usize,
    /// How much of it one copy takes: at most 256.
    pub tile: usize,
}

/// In shared memory a tile's rows are 32, 64 or 128 bytes, with the swizzle of that size. What lies
/// outside the array reads as zeros, and is not written.
#[derive(Clone, Debug)]
pub struct TensorMap {
    pub address: Arg,
    pub dtype: DType,
    /// At most five, fastest first. The first has stride 1, and the rest [`TensorMap::takes_stride`].
    pub axes: Vec<Axis>,
    /// If so, no other array that the kernel writes lies between its elements.
    pub is_written: bool,
    pub im2col: Option<Im2col>,
}

/// For images with four axes: a tile is some channels of the pixels that one tap of a convolution
/// meets. Each list has the width first.
#[derive(Clone, Copy, Debug)]
pub struct Im2col {
    pub pixels: usize,
    /// How far the first tap's first pixel lies from the image's first, and its last from the last.
    /// Each fits an `i8`.
    pub corners: [[i32; 2]; 2],
    /// The convolution's, at most 8.
    pub strides: [u32; 2],
}

impl TensorMap {
    /// Its size among a kernel's arguments.
    pub const WORDS: usize = 16;

    /// A matrix of 16-bit floats that is read in tiles of 64 columns.
    pub fn of_matrix(
        address: Arg,
        dtype: DType,
        [rows, columns]: [usize; 2],
        stride: usize,
        tile_rows: usize,
    ) -> TensorMap {
        let axes = vec![
            Axis { length: columns, stride: 1, tile: 64 },
            Axis { length: rows, stride, tile: tile_rows },
        ];
        TensorMap { address, dtype, axes, is_written: false, im2col: None }
    }

    pub fn takes_stride(stride: isize, dtype: DType) -> bool {
        let bytes = stride * dtype.size() as isize;
        (1..1 << 40).contains(&bytes) && (bytes as usize).is_multiple_of(ALIGNMENT)
    }

    /// Its memory, from the first element to the last.
    pub fn array(&self) -> AlignedArray {
        let last: usize = self.axes.iter().map(|axis| (axis.length - 1) * axis.stride).sum();
        AlignedArray { bytes: (last + 1) * self.dtype.size(), alignment: ALIGNMENT }
    }
}
