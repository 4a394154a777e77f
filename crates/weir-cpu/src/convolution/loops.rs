//! The vector loops that read patches: im2col for the implicit GEMM, and those of
//! [`super::depthwise`].

use super::depthwise::{sum_places, sum_taps};
use super::phase::{Cursor, PatchRun};
use crate::block::Block;
use crate::number::Number;
use crate::simd::{Vector, Widen, keep_loop, prefetch, with_vectors};
use half::{bf16, f16};
use std::array;
use std::ops::Range;
use weir_ir::DType;

/// Some patch runs of the patches of `count` places. Each loop leaves its cursor past those.
#[derive(Clone, Copy)]
pub struct Patches<'a> {
    pub source: *const u8,
    pub pieces: &'a [PatchRun],
    pub count: usize,
}

/// The other operands of a depthwise loop, in accumulated elements. Their rows have an element for
/// each of `channels`, and can be read for a vector more.
pub struct Channels {
    pub channels: usize,
    /// A row for each tap. Where it is read, it is followed by a copy of its first vector, so that
    /// a load can wrap around the channels.
    pub by_tap: Block,
    /// A row for each place.
    pub by_place: Block,
    /// Whether the sums are added to the result.
    pub accumulate: bool,
}

/// `sums = patches @ weights.T`, in accumulated elements with contiguous rows.
pub struct Dots {
    pub patches: Block,
    pub weights: Block,
    pub sums: Block,
    /// The places, the elements of a patch, and the features.
    pub sizes: [usize; 3],
    /// Whether the products are added to `sums`.
    pub accumulate: bool,
}

/// The loops for one dtype. Each is safe if its source is the cursor's, and its blocks are valid.
#[derive(Clone, Copy)]
pub struct Loops {
    /// Copies each patch to a row of accumulated elements, which has room for one more vector.
    pub gather: unsafe fn(&mut Cursor, Patches, Block),
    pub dots: unsafe fn(&Dots),
    /// Computes [`Channels::by_place`].
    pub sum_taps: unsafe fn(&mut Cursor, Patches, &Channels),
    /// Computes [`Channels::by_tap`].
    pub sum_places: unsafe fn(&mut Cursor, Patches, &Channels),
}

impl Loops {
    pub fn new(dtype: DType) -> Option<Loops> {
        with_vectors!(|Single, Double| match dtype {
            DType::F16 => Some(Loops::of::<f16, Single>()),
            DType::BF16 => Some(Loops::of::<bf16, Single>()),
            DType::F32 => Some(Loops::of::<f32, Single>()),
            DType::F64 => Some(Loops::of::<f64, Double>()),
            _ => None,
        })
    }

    fn of<T: Widen<V>, V: Vector>() -> Loops {
        Loops {
            gather: gather::<T, V>,
            dots: dots::<V>,
            sum_taps: sum_taps::<T, V>,
            sum_places: sum_places::<T, V>,
        }
    }
}

/// The prefetch distance in the source.
const PREFETCH_PLACES: isize = 12;

unsafe fn gather<T: Widen<V>, V: Vector>(cursor: &mut Cursor, patches: Patches, to: Block) {
    V::enabled(
        #[inline(always)]
        move || {
            let (Patches { source, pieces, count }, to) = (patches, to);
            let line = cursor.phase.source_line();
            let mut row = 0;
            while row < count {
                let run = cursor.run(count - row);
                // Patch runs go in order, since each may write past its end.
                for piece in pieces {
                    let (start, offset) = cursor.locate(piece).unwrap_or((0, line.0));
                    let from = source.cast::<T>().wrapping_add(start).wrapping_offset(offset);
                    let to = to.at(row, piece.column, size_of::<V::Element>());
                    // SAFETY: the promise made to `Loops::gather`.
                    unsafe { copy_run::<T, V>(to, run, from, piece.length, offset, line) };
                }
                cursor.advance(run);
                row += run;
            }
        },
    );
}

/// Copies a patch run for each of `run` places. The first is `from`, at `offset` in a line that is
/// as [`super::phase::Phase::source_line`] says.
///
/// # Safety
/// The line can be read, and the rows of `to` have room for a vector more than `length`.
#[inline(always)]
unsafe fn copy_run<T: Widen<V>, V: Vector>(
    to: Block,
    run: usize,
    from: *const T,
    length: usize,
    offset: isize,
    (line_length, step): (isize, isize),
) {
    let whole = 0..=line_length - length.next_multiple_of(V::LANES) as isize;
    let place = |row: usize| {
        let ahead = row as isize * step;
        (to.element::<V::Element>(row, 0), from.wrapping_offset(ahead), offset + ahead)
    };
    // The places whose patch run is one vector within the line have a loop with no branch.
    let mut plain = 0..if length <= V::LANES { run } else { 0 };
    while !plain.is_empty() && !whole.contains(&place(plain.start).2) {
        plain.start += 1;
    }
    while !plain.is_empty() && !whole.contains(&place(plain.end - 1).2) {
        plain.end -= 1;
    }
    // SAFETY: the caller's promise; only the line is read.
    unsafe {
        for (to, from, _) in plain.clone().map(place) {
            T::widen(from).store(to);
        }
        for row in 0..run - plain.len() {
            let (to, from, offset) = place(if row < plain.start { row } else { row + plain.len() });
            let later_end = from.wrapping_offset(PREFETCH_PLACES * step).wrapping_add(length);
            (0..2).for_each(|back| prefetch(later_end.wrapping_byte_sub(64 * back + 1)));
            if whole.contains(&offset) {
                fill(
                    to,
                    length,
                    #[inline(always)]
                    |at| T::widen(from.add(at)),
                );
            } else {
                let clip = |at: isize| (at - offset).clamp(0, length as isize) as usize;
                copy_part::<T, V>(to, from, clip(0)..clip(line_length), length);
            }
        }
    }
}

/// Writes the vector that `make` gives for each of the offsets that cover `length`.
///
/// # Safety
/// `to` has room for a vector more than `length`.
#[inline(always)]
unsafe fn fill<V: Vector>(to: *mut V::Element, length: usize, make: impl Fn(usize) -> V) {
    let mut at = 0;
    while at < length {
        // SAFETY: the caller's promise.
        unsafe { make(at).store(to.add(at)) };
        keep_loop();
        at += V::LANES;
    }
}

/// Writes `length` elements: those `inside` are copied, and the others are zeros.
///
/// # Safety
/// As for [`fill`], and the elements `inside` can be read.
#[inline(always)]
unsafe fn copy_part<T: Widen<V>, V: Vector>(
    to: *mut V::Element,
    from: *const T,
    inside: Range<usize>,
    length: usize,
) {
    let (zero, rest) = (V::splat(V::Element::ZERO), inside.len() % V::LANES);
    let (Range { start, end }, from) = (inside.clone(), from.wrapping_add(inside.start));
    // SAFETY: the caller's promise.
    unsafe {
        fill(to, start, |_| zero);
        fill(
            to.add(start),
            inside.len() - rest,
            #[inline(always)]
            |at| T::widen(from.add(at)),
        );
        if rest > 0 {
            T::widen_first(from.add(inside.len() - rest), rest).store(to.add(end - rest));
        }
        fill(to.add(end), length - end, |_| zero);
    }
}

/// Each lane of 64 bytes sums its own terms, in as many vectors as that takes, and the lanes are
/// then added by halves. So the order is the same at every width.
unsafe fn dots<V: Vector>(&Dots { patches, weights, sums, sizes, accumulate }: &Dots) {
    const PLACES: usize = 4;
    V::enabled(
        #[inline(always)]
        move || {
            let ([places, kc, features], vectors) = (sizes, 64 / size_of::<V>());
            let (lanes, zero) = (vectors * V::LANES, V::splat(V::Element::ZERO));
            for first in (0..places).step_by(PLACES) {
                // Places past the end repeat the last.
                let rows: [*mut V::Element; PLACES] =
                    array::from_fn(|place| patches.element((first + place).min(places - 1), 0));
                for feature in 0..features {
                    let (weights, mut totals) = (weights.element(feature, 0), [[zero; 4]; PLACES]);
                    macro_rules! add_terms {
                        ($start:expr, |$from:ident, $at:ident| $load:expr) => {
                            for vector in 0..vectors {
                                let ($from, $at): (*mut V::Element, _) =
                                    (weights, $start + vector * V::LANES);
                                let weights = $load;
                                for place in 0..PLACES {
                                    let ($from, total) = (rows[place], &mut totals[place][vector]);
                                    *total = $load.mul_add(weights, *total);
                                }
                            }
                        };
                    }
                    // SAFETY: the promise made to `Loops::dots`.
                    unsafe {
                        for step in 0..kc / lanes {
                            add_terms!(step * lanes, |from, at| V::load(from.add(at)));
                        }
                        if kc % lanes > 0 {
                            add_terms!(kc - kc % lanes, |from, at| V::load_first(
                                from.add(at.min(kc)),
                                kc.saturating_sub(at).min(V::LANES)
                            ));
                        }
                        for (place, [a, b, c, d]) in (first..places).zip(totals) {
                            let total = match vectors {
                                1 => a.sum(),
                                2 => a.add(b).sum(),
                                _ => a.add(c).add(b.add(d)).sum(),
                            };
                            let to = sums.element::<V::Element>(place, feature);
                            *to = if accumulate { (*to).plus(total) } else { total };
                        }
                    }
                }
            }
        },
    );
}
