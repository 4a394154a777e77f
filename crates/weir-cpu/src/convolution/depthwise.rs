//! The vector loops of depthwise convolution, in which vectors run across the channels.
//!
//! An output sums its taps in order, and a weight's gradient sums each run of places in order. Both
//! leave padding out. So both are chains of the same form, of which a register tile holds several.

use super::loops::{Channels, Patches};
use super::phase::{Cursor, PatchRun};
use crate::block::Block;
use crate::number::Number;
use crate::simd::{Vector, Widen};
use std::array;
use std::ops::Range;

/// A tap that is not padding for some places of a run.
struct Tap<T, E> {
    places: Range<usize>,
    /// Its element for the run's first place, which may be outside the source.
    source: *const T,
    /// Its row of [`Channels::by_tap`].
    own: *mut E,
}

/// Finds the taps of one run after another.
struct Taps<T, E> {
    /// The start and the length of the last run, and for each tap the places that meet its line.
    run: (isize, usize),
    spans: Vec<Range<usize>>,
    found: Vec<Tap<T, E>>,
}

impl<T, E> Taps<T, E> {
    fn new(count: usize) -> Self {
        Taps { run: (0, 0), spans: Vec::with_capacity(count), found: Vec::with_capacity(count) }
    }

    #[inline(always)]
    fn of(&mut self, cursor: &Cursor, patches: Patches, by_tap: Block, run: usize) -> &[Tap<T, E>] {
        let ((line_length, step), corner) = (cursor.phase.source_line(), cursor.corner());
        if std::mem::replace(&mut self.run, (corner, run)) != (corner, run) {
            let reaching = |distance: isize| match distance {
                ..=0 => 0,
                _ if distance > (run as isize - 1) * step => run,
                _ => (distance as usize).div_ceil(step as usize),
            };
            let span = |piece: &PatchRun| {
                let offset = corner + piece.offsets[2];
                reaching(-offset)..reaching(line_length - offset)
            };
            self.spans.clear();
            self.spans.extend(patches.pieces.iter().map(span));
        }
        self.found.clear();
        let (mut above, mut line) = ([-1; 2], None);
        for (tap, (piece, places)) in patches.pieces.iter().zip(&self.spans).enumerate() {
            let [deep, down, along] = piece.offsets;
            if std::mem::replace(&mut above, [deep, down]) != [deep, down] {
                line = cursor.locate(piece).map(|(line, _)| line);
            }
            if let Some(line) = line.filter(|_| !places.is_empty()) {
                let source = patches.source.cast::<T>().wrapping_add(line);
                let (source, own) =
                    (source.wrapping_offset(corner + along), by_tap.element(tap, 0));
                self.found.push(Tap { places: places.clone(), source, own });
            }
        }
        &self.found
    }
}

/// Runs `$body` for each register tile's channels: `$width` vectors from the channel `$first`, of
/// which each has `$lanes` in use. A tile has `$height` such rows, which hide the latency of an FMA:
/// `$tallest` if it is one vector wide.
macro_rules! across_channels {
    ($channels:expr, $tallest:literal, |$first:ident, $height:ident, $width:ident, $lanes:ident| $body:expr) => {
        let mut $first = 0;
        while $first < $channels {
            let left = $channels - $first;
            match left / V::LANES {
                0 => across_channels!(@tile $first, $height = $tallest, $width = 1, $lanes = left, $body),
                1 => across_channels!(@tile $first, $height = $tallest, $width = 1, $lanes = V::LANES, $body),
                2 | 4 => across_channels!(@tile $first, $height = 4, $width = 2, $lanes = V::LANES, $body),
                _ => across_channels!(@tile $first, $height = 4, $width = 3, $lanes = V::LANES, $body),
            }
        }
    };
    (@tile $first:ident, $height:ident = $rows:literal, $width:ident = $vectors:literal,
        $lanes:ident = $used:expr, $body:expr) => {{
        const $height: usize = $rows;
        const $width: usize = $vectors;
        let $lanes = $used;
        $body;
        $first += $width * V::LANES;
    }};
}

/// # Safety
/// `from` has `W` whole vectors.
#[inline(always)]
unsafe fn load<V: Vector, const W: usize>(from: *const V::Element) -> [V; W] {
    let mut vectors = [V::splat(V::Element::ZERO); W];
    for (index, vector) in vectors.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *vector = unsafe { V::load(from.add(index * V::LANES)) };
    }
    vectors
}

/// Adds the products of stored elements and `factors` to `sums`.
///
/// # Safety
/// `stored` has `lanes` elements for each sum.
#[inline(always)]
unsafe fn add_products<T: Widen<V>, V: Vector, const W: usize>(
    sums: &mut [V; W],
    stored: *const T,
    factors: &[V; W],
    lanes: usize,
) {
    for (index, sum) in sums.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        unsafe {
            let from = stored.add(index * V::LANES);
            let left = if lanes == V::LANES { T::widen(from) } else { T::widen_first(from, lanes) };
            *sum = left.mul_add(factors[index], *sum);
        }
    }
}

/// # Safety
/// `to` has `lanes` elements for each sum.
#[inline(always)]
unsafe fn put<V: Vector, const N: usize>(
    sums: [V; N],
    to: *mut V::Element,
    lanes: usize,
    accumulate: bool,
) {
    for (index, sum) in sums.into_iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe {
            let to = to.add(index * V::LANES);
            match (lanes == V::LANES, accumulate) {
                (true, true) => V::load(to).add(sum).store(to),
                (true, false) => sum.store(to),
                (false, true) => V::load_first(to, lanes).add(sum).store_first(to, lanes),
                (false, false) => sum.store_first(to, lanes),
            }
        }
    }
}

/// Computes places that follow one another with no gaps, in the source as in the result, as one
/// long row, so that vectors are full however few the channels are. Returns
/// how many of the places `within` it has finished.
///
/// # Safety
/// As for [`sum_taps`], and no tap is padding for any of those places.
#[inline(always)]
unsafe fn sum_adjoining<T: Widen<V>, V: Vector>(
    taps: &[Tap<T, V::Element>],
    within: Range<usize>,
    to: *mut V::Element,
    &Channels { channels, accumulate, .. }: &Channels,
) -> usize {
    const INTERLEAVE: usize = 4;
    let width = INTERLEAVE * V::LANES;
    let blocks = within.len() * channels / width;
    // A place that the last block ends in is left to the caller, so its sums must not be added.
    let (places, shift) = (blocks * width / channels, V::LANES % channels);
    let (mut channel, end) = (0, (within.start + places) * channels);
    for block in 0..blocks {
        let at = within.start * channels + block * width;
        let firsts: [usize; INTERLEAVE] = array::from_fn(|_| {
            let next = channel + shift;
            std::mem::replace(&mut channel, if next < channels { next } else { next - channels })
        });
        let mut sums = [V::splat(V::Element::ZERO); INTERLEAVE];
        // SAFETY: the caller's promise.
        unsafe {
            for &Tap { source, own: weights, .. } in taps {
                for (index, sum) in sums.iter_mut().enumerate() {
                    let values = T::widen(source.wrapping_add(at + index * V::LANES));
                    *sum = values.mul_add(V::load(weights.add(firsts[index])), *sum);
                }
            }
            for (index, sum) in sums.into_iter().enumerate() {
                let at = at + index * V::LANES;
                put([sum], to.add(at), V::LANES.min(end.saturating_sub(at)), accumulate);
            }
        }
    }
    places
}

/// See [`super::loops::Loops::sum_taps`].
#[expect(clippy::needless_range_loop, reason = "plain loops are unrolled into registers")]
pub unsafe fn sum_taps<T: Widen<V>, V: Vector>(
    cursor: &mut Cursor,
    patches: Patches,
    of: &Channels,
) {
    let Channels { channels, by_tap, by_place, accumulate } = *of;
    let (mut taps, mut row) = (Taps::<T, V::Element>::new(patches.pieces.len()), 0);
    let step = cursor.phase.source_line().1 as usize;
    let adjoin = step == channels
        && by_place.row_stride == channels as isize
        && !channels.is_multiple_of(V::LANES);
    V::enabled(
        #[inline(always)]
        move || {
            while row < patches.count {
                let run = cursor.run(patches.count - row);
                let taps = taps.of(cursor, patches, by_tap, run);
                let (out, mut done) = (by_place.at(row, 0, size_of::<V::Element>()), 0..0);
                if adjoin {
                    let shared = taps.iter().fold(0..run, |all, Tap { places, .. }| {
                        all.start.max(places.start)..all.end.min(places.end)
                    });
                    // SAFETY: the promise made to `Loops::sum_taps`.
                    let count = unsafe {
                        sum_adjoining::<T, V>(taps, shared.clone(), out.element(0, 0), of)
                    };
                    done = if count > 0 { shared.start..shared.start + count } else { done };
                }
                for places in [0..done.start, done.end..run] {
                    // SAFETY: as above.
                    across_channels!(channels, 8, |first, HEIGHT, WIDTH, lanes| unsafe {
                        for top in places.clone().step_by(HEIGHT) {
                            let mut sums = [[V::splat(V::Element::ZERO); WIDTH]; HEIGHT];
                            for tap in taps {
                                let weights = load(tap.own.add(first));
                                let from = tap.source.wrapping_add(top * step + first);
                                let Range { start, end } = tap.places;
                                let end = end.min(places.end);
                                // Spelled out, so that most taps have no branch for each place.
                                if start <= top && top + HEIGHT <= end {
                                    for index in 0..HEIGHT {
                                        let from = from.wrapping_add(index * step);
                                        add_products(&mut sums[index], from, &weights, lanes);
                                    }
                                    continue;
                                }
                                for index in 0..HEIGHT {
                                    if top + index >= end {
                                        break;
                                    } else if top + index >= start {
                                        let from = from.wrapping_add(index * step);
                                        add_products(&mut sums[index], from, &weights, lanes);
                                    }
                                }
                            }
                            for index in 0..HEIGHT {
                                if top + index < places.end {
                                    put(
                                        sums[index],
                                        out.element(top + index, first),
                                        lanes,
                                        accumulate,
                                    );
                                }
                            }
                        }
                    });
                }
                cursor.advance(run);
                row += run;
            }
        },
    );
}

/// See [`super::loops::Loops::sum_places`].
#[expect(clippy::needless_range_loop, reason = "plain loops are unrolled into registers")]
pub unsafe fn sum_places<T: Widen<V>, V: Vector>(
    cursor: &mut Cursor,
    patches: Patches,
    of: &Channels,
) {
    let Channels { channels, by_tap, by_place, accumulate } = *of;
    let (mut taps, mut row) = (Taps::<T, V::Element>::new(patches.pieces.len()), 0);
    let step = cursor.phase.source_line().1 as usize;
    for tap in (0..patches.pieces.len()).filter(|_| !accumulate) {
        // SAFETY: the promise made to `Loops::sum_places`.
        unsafe { by_tap.element::<V::Element>(tap, 0).write_bytes(0, channels) };
    }
    V::enabled(
        #[inline(always)]
        move || {
            while row < patches.count {
                let run = cursor.run(patches.count - row);
                let taps = taps.of(cursor, patches, by_tap, run);
                // SAFETY: as above. Five rows suit filters of 9, 25 and 49 taps.
                across_channels!(channels, 5, |first, HEIGHT, WIDTH, lanes| unsafe {
                    for taps in taps.chunks(HEIGHT) {
                        // Rows past the last tap repeat it, and are not stored.
                        let tap = |index: usize| &taps[index.min(taps.len() - 1)];
                        let sources: [_; HEIGHT] = array::from_fn(|index| tap(index).source);
                        let spans: [_; HEIGHT] = array::from_fn(|index| tap(index).places.clone());
                        let start = spans.iter().fold(0, |start, span| span.start.max(start));
                        let end = spans.iter().fold(run, |end, span| span.end.min(end)).max(start);
                        let mut sums = [[V::splat(V::Element::ZERO); WIDTH]; HEIGHT];
                        macro_rules! add_places {
                            ($places:expr, $meet_all:literal) => {
                                for place in $places {
                                    let slopes = load(by_place.element(row + place, first));
                                    for index in 0..HEIGHT {
                                        if $meet_all || spans[index].contains(&place) {
                                            let from =
                                                sources[index].wrapping_add(place * step + first);
                                            add_products(&mut sums[index], from, &slopes, lanes);
                                        }
                                    }
                                }
                            };
                        }
                        add_places!(0..start, false);
                        add_places!(start..end, true);
                        add_places!(end..run, false);
                        for index in 0..HEIGHT {
                            if let Some(tap) = taps.get(index) {
                                put(sums[index], tap.own.add(first), lanes, true);
                            }
                        }
                    }
                });
                cursor.advance(run);
                row += run;
            }
        },
    );
}
