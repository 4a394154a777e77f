//! The index arithmetic of im2col: which elements of the source make the patch of each place.
//!
//! In the dgrad of a strided convolution, a place is reached by only some of the taps. Places that
//! are reached by the same taps form a *phase*, and each phase is a plain convolution. This
//! polyphase decomposition avoids multiplying by inserted zeros.

use std::ops::Range;
use weir_ir::convolution::{Axis, Convolution};

/// One axis of a phase.
#[derive(Clone, Copy)]
struct PhaseAxis {
    /// The phase has `count` of the destination's `length` places, `step` apart from the `first`.
    count: usize,
    first: usize,
    step: usize,
    length: usize,
    /// Its place `p` meets the source's `start + p * stride + t * gap` through its tap `t`.
    start: isize,
    stride: usize,
    gap: usize,
    source_length: usize,
    /// Its `taps` are among the weights' `all_taps`, `tap_step` apart.
    taps: usize,
    first_tap: usize,
    tap_step: isize,
    all_taps: usize,
}

impl PhaseAxis {
    fn forward(axis: Axis) -> PhaseAxis {
        PhaseAxis {
            count: axis.output,
            first: 0,
            step: 1,
            length: axis.output,
            start: -axis.padding,
            stride: axis.stride,
            gap: axis.dilation,
            source_length: axis.input,
            taps: axis.taps,
            first_tap: 0,
            tap_step: 1,
            all_taps: axis.taps,
        }
    }

    /// From the output back to the input. Taps run backwards, so that the source runs forwards.
    fn backward(whole: Axis) -> Vec<PhaseAxis> {
        let lines = whole.phases().into_iter().map(|phase| {
            let (axis, (first, step), (lowest_tap, period)) =
                (phase.axis, phase.inputs, phase.taps);
            PhaseAxis {
                count: axis.input,
                first,
                step,
                length: whole.input,
                start: axis.padding - ((axis.taps - 1) * axis.dilation) as isize,
                stride: 1,
                gap: axis.dilation,
                source_length: axis.output,
                taps: axis.taps,
                first_tap: lowest_tap + (axis.taps - 1) * period,
                tap_step: -(period as isize),
                all_taps: whole.taps,
            }
        });
        lines.collect()
    }
}

/// The coordinates of a row-major index, and what is left of it for an axis in front.
fn coordinates(mut index: usize, lengths: [usize; 3]) -> (usize, [usize; 3]) {
    let mut found = [0; 3];
    for axis in (0..3).rev() {
        (index, found[axis]) = (index / lengths[axis], index % lengths[axis]);
    }
    (index, found)
}

/// A place's *patch* is one group's channels at each of the phase's taps.
pub struct Phase {
    lines: [PhaseAxis; 3],
    batch: usize,
    /// The elements of one place of the source: of a group, and of all groups.
    channels: usize,
    pixel: usize,
}

/// A part of every patch that is contiguous in the source, wherever it is not padding.
pub struct PatchRun {
    /// From the patch's corner. The last counts elements, and the others count places.
    pub offsets: [isize; 3],
    pub length: usize,
    /// Where it starts among the elements that were asked for.
    pub column: usize,
}

impl Phase {
    /// From the input to the output.
    pub fn forward(convolution: &Convolution) -> Phase {
        let Convolution { batch, groups, channels, axes, .. } = *convolution;
        Phase { lines: axes.map(PhaseAxis::forward), batch, channels, pixel: groups * channels }
    }

    /// From the output to the input. Places that meet no tap are in none of them.
    pub fn backward(convolution: &Convolution) -> Vec<Phase> {
        let Convolution { batch, groups, features: channels, axes, .. } = *convolution;
        let choices = axes.map(PhaseAxis::backward);
        let counts = choices.each_ref().map(Vec::len);
        let phase = |index| {
            let (_, chosen) = coordinates(index, counts);
            let lines = [0, 1, 2].map(|axis| choices[axis][chosen[axis]]);
            Phase { lines, batch, channels, pixel: groups * channels }
        };
        (0..counts.iter().product()).map(phase).collect()
    }

    pub fn place_count(&self) -> usize {
        self.batch * self.lines.iter().map(|line| line.count).product::<usize>()
    }

    /// Whether it has every place of the destination.
    pub fn is_whole(&self) -> bool {
        self.lines.iter().all(|line| line.count == line.length)
    }

    pub fn tap_count(&self) -> usize {
        self.lines.iter().map(|line| line.taps).product()
    }

    /// The elements of a patch.
    pub fn patch_size(&self) -> usize {
        self.tap_count() * self.channels
    }

    /// The number, among all the weights' taps, of one of its own.
    pub fn tap(&self, index: usize) -> usize {
        let (_, taps) = coordinates(index, self.lines.map(|line| line.taps));
        self.lines.iter().zip(taps).fold(0, |outer, (line, tap)| {
            outer * line.all_taps + line.first_tap.wrapping_add_signed(tap as isize * line.tap_step)
        })
    }

    /// Cuts some elements of a patch into patch runs, which may span taps if `joined`. The source
    /// is read from its channel `shift` on.
    pub fn cut(
        &self,
        elements: Range<usize>,
        shift: usize,
        joined: bool,
        pieces: &mut Vec<PatchRun>,
    ) {
        let [deep, down, across] = &self.lines;
        let taps_adjoin = joined && across.gap == 1 && self.pixel == self.channels;
        pieces.clear();
        let mut next = elements.start;
        while next < elements.end {
            let (_, taps) = coordinates(next / self.channels, self.lines.map(|line| line.taps));
            let channel = next % self.channels;
            let adjoining = if taps_adjoin { across.taps - taps[2] } else { 1 };
            let length = (adjoining * self.channels - channel).min(elements.end - next);
            let along = taps[2] * across.gap * self.pixel + shift + channel;
            let offsets = [taps[0] * deep.gap, taps[1] * down.gap, along].map(|it| it as isize);
            pieces.push(PatchRun { offsets, length, column: next - elements.start });
            next += length;
        }
    }

    /// Stands at the place with this number.
    pub fn cursor(&self, place: usize) -> Cursor<'_> {
        let (image, at) = coordinates(place, self.lines.map(|line| line.count));
        Cursor { phase: self, image, at }
    }

    /// The elements along the source's last spatial axis: in all, and from one patch to the next.
    #[inline(always)]
    pub fn source_line(&self) -> (isize, isize) {
        let across = &self.lines[2];
        ((across.source_length * self.pixel) as isize, (across.stride * self.pixel) as isize)
    }

    /// The places of the destination from one of a run to the next.
    pub fn step(&self) -> usize {
        self.lines[2].step
    }
}

/// Walks through a phase's places in order.
#[derive(Clone)]
pub struct Cursor<'a> {
    pub phase: &'a Phase,
    image: usize,
    at: [usize; 3],
}

impl Cursor<'_> {
    /// How many places, at most `wanted`, follow along the last axis, this one included.
    #[inline(always)]
    pub fn run(&self, wanted: usize) -> usize {
        wanted.min(self.phase.lines[2].count - self.at[2])
    }

    /// Goes past a run.
    #[inline(always)]
    pub fn advance(&mut self, mut count: usize) {
        for axis in (0..3).rev() {
            self.at[axis] += count;
            if self.at[axis] < self.phase.lines[axis].count {
                return;
            }
            (self.at[axis], count) = (0, 1);
        }
        self.image += 1;
    }

    /// The place's number in the whole destination.
    pub fn destination(&self) -> usize {
        let places = self.phase.lines.iter().zip(self.at);
        places
            .fold(self.image, |outer, (line, at)| outer * line.length + line.first + at * line.step)
    }

    /// Where a patch run of this place's patch lies: the element at which its line of the source
    /// starts, and its offset in the line, which may be outside. None if the line is padding.
    #[inline(always)]
    pub fn locate(&self, piece: &PatchRun) -> Option<(usize, isize)> {
        let Phase { lines, pixel, .. } = self.phase;
        let corner =
            |axis: usize| lines[axis].start + (self.at[axis] * lines[axis].stride) as isize;
        let mut line = self.image;
        for axis in [0, 1] {
            let at = (corner(axis) + piece.offsets[axis]) as usize;
            if at >= lines[axis].source_length {
                return None;
            }
            line = line * lines[axis].source_length + at;
        }
        Some((line * lines[2].source_length * pixel, self.corner() + piece.offsets[2]))
    }

    /// The offset in each of its lines at which this place's patch starts.
    #[inline(always)]
    pub fn corner(&self) -> isize {
        let Phase { lines: [.., across], pixel, .. } = self.phase;
        (across.start + (self.at[2] * across.stride) as isize) * *pixel as isize
    }
}
