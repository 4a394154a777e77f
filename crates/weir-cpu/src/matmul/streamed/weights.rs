//! Where weights lie in memory.

use crate::block::Block;
use crate::prefetch::BlockPrefetcher;
use std::ops::Range;
use weir_ir::DType;
use weir_ir::quantized::{Format, Mode};

/// How a matrix of weights is stored: as contiguous *stored rows*.
#[derive(Clone, Copy)]
pub struct Storage {
    /// Whether a stored row runs along K, as in `x @ w.T`, and so makes one column of the result.
    pub along_k: bool,
    /// The bits of one weight.
    pub bits: usize,
    pub quantization: Option<QuantizationGroup>,
}

/// The neighbours in a stored row that share a scale.
#[derive(Clone, Copy)]
pub struct QuantizationGroup {
    pub mode: Mode,
    pub size: usize,
    /// The bytes in a scale or a bias.
    pub scale_size: usize,
}

/// One matrix. Each stored row has a row in all three blocks, whose strides count bytes.
#[derive(Clone, Copy)]
pub struct Weights {
    pub values: Block,
    pub scales: Option<Block>,
    pub biases: Option<Block>,
    /// Just past the last value.
    pub end: *const u8,
}

/// Some stored rows, and the same places in each.
pub struct Region {
    pub rows: Range<usize>,
    pub places: Range<usize>,
}

/// A region of values, scales or biases in memory.
#[derive(Clone, Copy)]
pub struct Stored {
    /// Its strides count bytes.
    pub start: Block,
    pub rows: usize,
    /// The elements in each row, and the bits in each element.
    pub length: usize,
    pub bits: usize,
}

impl Storage {
    pub fn dense(dtype: DType, along_k: bool) -> Storage {
        Storage { along_k, bits: 8 * dtype.size(), quantization: None }
    }

    pub fn quantized(format: Format, scale_dtype: DType, along_k: bool) -> Storage {
        let (size, scale_size) = (format.group_size.into(), scale_dtype.size());
        let group = QuantizationGroup { mode: format.mode, size, scale_size };
        Storage { along_k, bits: format.bits.into(), quantization: Some(group) }
    }

    pub fn is_affine(&self) -> bool {
        self.quantization.is_some_and(|group| group.mode == Mode::Affine)
    }

    /// The groups, if they run along K. Their codes are then summed before they are scaled.
    pub fn grouped(&self) -> Option<QuantizationGroup> {
        self.quantization.filter(|_| self.along_k)
    }

    /// The matrix of `k` rows and `n` columns that has these values, scales and biases.
    pub fn matrix(&self, values: Block, groups: [Option<Block>; 2], [k, n]: [usize; 2]) -> Weights {
        let Region { rows, places } = self.region([0..k, 0..n]);
        let end = values.element(rows.end - 1, places.end * self.bits / 8);
        Weights { values, scales: groups[0], biases: groups[1], end }
    }

    #[inline]
    pub fn region(&self, [ks, columns]: [Range<usize>; 2]) -> Region {
        let (rows, places) = if self.along_k { (columns, ks) } else { (ks, columns) };
        Region { rows, places }
    }

    #[inline]
    pub fn values(&self, weights: &Weights, Region { rows, places }: &Region) -> Stored {
        let start = weights.values.at(rows.start, places.start * self.bits / 8, 1);
        Stored { start, rows: rows.len(), length: places.len(), bits: self.bits }
    }

    /// A region's part of all the scales, or of all the biases.
    #[inline]
    pub fn scales(&self, all: &Block, Region { rows, places }: &Region) -> Stored {
        let (groups, size) = self.quantization.map_or((0..0, 0), |group| {
            let groups = group.index(places.start)..group.index(places.end + group.size - 1);
            (groups, group.scale_size)
        });
        let start = all.at(rows.start, groups.start * size, 1);
        Stored { start, rows: rows.len(), length: groups.len(), bits: 8 * size }
    }
}

impl QuantizationGroup {
    /// The group of a place in a stored row.
    #[inline(always)]
    pub fn index(&self, place: usize) -> usize {
        place >> self.size.trailing_zeros()
    }
}

impl Stored {
    #[inline(always)]
    pub fn row_bytes(&self) -> usize {
        self.length * self.bits / 8
    }

    /// The block with strides that count elements, if those are whole bytes.
    pub fn elements(&self) -> Block {
        let shift = (self.bits / 8).max(1).trailing_zeros();
        Block { row_stride: self.start.row_stride >> shift, ..self.start }
    }

    #[inline(always)]
    pub fn prefetcher(&self, turns: usize) -> BlockPrefetcher {
        BlockPrefetcher::new(self.start, [self.rows, self.row_bytes()], 1, turns)
    }
}
