//! Packs weights that are stored along K into a panel, which has [`PANEL`] columns and a row for
//! each step. Squares of 32-bit words are transposed in registers, and unpacked afterwards.

use super::tile::PANEL;
use super::weights::Stored;
use crate::block::Block;
use crate::prefetch::BlockPrefetcher;
use crate::simd::{MAX_LANES, Words};

pub struct PackArgs<'a> {
    pub to: Block,
    pub from: Stored,
    pub prefetcher: Option<&'a BlockPrefetcher>,
}

/// It may return the least biased exponent among the weights that are not zero.
///
/// Both blocks must be valid. Up to a square of zeros may be written past the end.
pub type Pack = unsafe fn(&PackArgs) -> u32;

/// Writes the `N` steps that `unpack` makes of each word. It takes one turn of the prefetcher for
/// each vector of columns and cache line of steps.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain loops are unrolled into registers")]
pub unsafe fn transposed<V: Words, const N: usize>(
    &PackArgs { to, from, prefetcher }: &PackArgs,
    mut unpack: impl FnMut(V) -> [V; N],
) {
    let (bytes, size) = (from.row_bytes(), size_of::<V>());
    for column in (0..PANEL / V::LANES).map(|vector| vector * V::LANES) {
        let (rows, mut to) = (from.rows.saturating_sub(column), to.element::<f32>(0, column));
        for at in (0..bytes.div_ceil(size)).map(|square| square * size) {
            if let Some(prefetcher) = prefetcher
                && at.is_multiple_of(64)
            {
                prefetcher.step();
            }
            let (mut square, mut row) = ([V::word(0); MAX_LANES], from.start.element(column, at));
            // SAFETY: the contract of `Pack`.
            unsafe {
                if rows >= V::LANES && at + size <= bytes {
                    for index in 0..V::LANES {
                        square[index] = V::load(<*mut u8>::cast(row));
                        row = row.wrapping_offset(from.start.row_stride);
                    }
                } else {
                    for index in 0..V::LANES {
                        if index < rows {
                            square[index] = V::load_bytes(row, size.min(bytes - at));
                        }
                        row = row.wrapping_offset(from.start.row_stride);
                    }
                }
                V::transpose(&mut square);
                for index in 0..V::LANES {
                    if N > 1 && at + 4 * index >= bytes {
                        break;
                    }
                    let steps = unpack(square[index]);
                    for step in 0..N {
                        steps[step].store(to.add((index * N + step) * PANEL));
                    }
                }
                to = to.add(V::LANES * N * PANEL);
            }
        }
    }
}

/// Defines a [`Pack`] from the steps that each vector of words holds.
macro_rules! packer {
    ($name:ident, |$words:ident| $steps:expr) => {
        pub unsafe fn $name<V: Words>(args: &PackArgs) -> u32 {
            V::enabled(
                #[inline(always)]
                // SAFETY: the contract of `Pack`.
                move || unsafe {
                    transposed(
                        args,
                        #[inline(always)]
                        |$words: V| $steps,
                    );
                },
            );
            0
        }
    };
}
pub(super) use packer;

packer!(pack_f32, |words| [words]);
packer!(pack_bf16, |words| words.bf16_halves());
packer!(pack_f16, |words| words.f16_halves());
