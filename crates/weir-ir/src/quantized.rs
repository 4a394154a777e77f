//! Quantized matrices, and the gathered matmul that reads them without dequantizing first.

use crate::operand::{Access, Arg, Index};
use std::fmt;

/// What a packed weight (its code) and its group's scale stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// `scale * code + bias`, where the code is an unsigned integer.
    Affine,
    /// A 4-bit float (E2M1) times a power of two (E8M0).
    Mxfp4,
    /// An 8-bit float (E4M3) times a power of two (E8M0).
    Mxfp8,
    /// A 4-bit float (E2M1) times an 8-bit float (E4M3).
    Nvfp4,
}

impl Mode {
    pub const ALL: [Mode; 4] = [Mode::Affine, Mode::Mxfp4, Mode::Mxfp8, Mode::Nvfp4];

    /// The name that checkpoints give it.
    pub fn name(self) -> &'static str {
        ["affine", "mxfp4", "mxfp8", "nvfp4"][self as usize]
    }

    /// Only the affine mode has other formats.
    pub fn default_format(self) -> Format {
        let (bits, group_size) = match self {
            Mode::Affine => (4, 64),
            Mode::Mxfp4 => (4, 32),
            Mode::Mxfp8 => (8, 32),
            Mode::Nvfp4 => (4, 16),
        };
        Format { mode: self, bits, group_size }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// How a matrix's rows are packed: `bits` bits for each weight, from the lowest bit of the row's
/// first `U32` on. Each `group_size` neighbours share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    pub mode: Mode,
    pub bits: u8,
    pub group_size: u16,
}

/// `out[i] = x[i] @ weights[expert_indices[i]]`, summed in the dtype's accumulator: a quantized
/// matmul (qmm), or the grouped GEMM of a mixture of experts, or both.
///
/// A back end may round each decoded weight to the dtype of `x`, if it does so for every batch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GatherMatMul {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// Contiguous over `[batch, m, k]`, in a real float of at most 32 bits.
    pub x: Access,
    /// Strides for experts and for their stored rows, which are contiguous and do not overlap.
    pub weights: Access,
    /// Whether the weights are stored as `[n, k]`, and not `[k, n]`.
    pub transposed: bool,
    /// Without it, the weights have the dtype of `x`.
    pub packing: Option<Packing>,
    /// Its stride is 1. Without it the batch is 1, and takes the first expert.
    pub expert_indices: Option<Index>,
    /// Contiguous, in the dtype of `x`.
    pub out: Arg,
}

/// What dequantizes packed weights. Strides are as for [`GatherMatMul::weights`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// If affine, 1 to 6 or 8 bits in groups of 32, 64 or 128.
    pub format: Format,
    /// In the dtype of `x` if affine, else `U8`.
    pub scales: Access,
    /// Only if affine.
    pub biases: Option<Access>,
}

impl GatherMatMul {
    /// The rows and columns of one expert's weights, as they are stored.
    pub fn weight_shape(&self) -> (usize, usize) {
        if self.transposed { (self.n, self.k) } else { (self.k, self.n) }
    }

    /// How many weight matrices there are to choose from.
    pub fn experts(&self) -> usize {
        self.expert_indices.as_ref().map_or(1, |indices| indices.length)
    }
}
