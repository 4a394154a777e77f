//! The weights' gradient (wgrad) as an implicit GEMM: the output's transposed gradient times the
//! input's patches.
//!
//! K is the places, which are many, and the result is small. So this uses split-K. The splits
//! follow from the geometry alone and are added in a fixed order, so the thread count has no effect
//! on the bits.

use super::loops::{Channels, Loops, Patches};
use super::phase::{PatchRun, Phase};
use super::{even_part, is_depthwise, pitch, virtual_lanes};
use crate::block::{self, Block};
use crate::launch::{Launch, Needs, Prepared, aligned};
use crate::matmul::blas::Blas;
use crate::matmul::micro_kernel::{MR, MicroPanelGemm};
use weir_ir::convolution::{Convolution, Convolve, Role};

/// KC: the places that are accumulated in registers.
const MAX_KC: usize = 192;
const MAX_ROWS: usize = 24 * MR;
const MAX_COLUMNS: usize = 320;
const SHORT_PATCH: usize = 64;
const MAX_SPLITS: usize = 64;
const FEWEST_PLACES: usize = 512;
/// The most sums that the splits have together, if there are several.
const MAX_SUMS: usize = 1 << 20;

/// Which axis the vectors run along. That sets the shape of the matrices that are accumulated.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Across {
    /// For each group, its features by a patch's elements.
    Patch,
    /// The transpose of that, for patches that would leave much of their vectors unused.
    Features,
    /// For groups too small for either. For each feature of a group, taps by all groups' channels.
    Channels,
}

impl Across {
    fn choose(convolution: &Convolution, lanes: usize) -> Across {
        let Convolution { groups, channels, features, .. } = *convolution;
        let patch = convolution.places(Role::Weights) * channels;
        let is_narrow = groups > 1 && channels <= 4 && features <= 3 && groups * channels >= lanes;
        let padded = |length: usize| length.next_multiple_of(lanes);
        if is_narrow || is_depthwise(convolution) {
            Across::Channels
        } else if patch <= SHORT_PATCH && patch * padded(features) < padded(patch) * features {
            Across::Features
        } else {
            Across::Patch
        }
    }
}

pub struct Wgrad {
    kernel: Convolve,
    blas: Blas,
    loops: Loops,
    phase: Phase,
    across: Across,
    /// The sums are this many matrices of this shape.
    groups: usize,
    matrix: (usize, usize),
    /// The rows and columns of a task.
    tile: (usize, usize),
    pub splits: usize,
    split_places: usize,
    /// Whether the sums are made where the result lies.
    in_place: bool,
    /// Where a worker's buffers start. The right factor, whose rows are vectors, comes first.
    left_at: usize,
    staging_at: usize,
    needs: Needs,
}

/// A block of one group's sums.
#[derive(Clone, Copy)]
struct WgradTile {
    group: usize,
    row: usize,
    column: usize,
    rows: usize,
    columns: usize,
}

impl Wgrad {
    pub fn new(kernel: Convolve, blas: Blas, loops: Loops, workers: usize) -> Wgrad {
        let whole @ Convolution { groups, channels, features, .. } = kernel.convolution;
        let across = Across::choose(&whole, virtual_lanes(&blas));
        let phase = Phase::forward(&match across {
            Across::Channels => Convolution { groups: groups * channels, channels: 1, ..whole },
            _ => whole,
        });
        let (groups, matrix) = match across {
            Across::Patch => (groups, (features, phase.patch_size())),
            Across::Features => (groups, (phase.patch_size(), features)),
            Across::Channels => (features, (phase.patch_size(), groups * channels)),
        };
        let sums = groups * matrix.0 * pitch(matrix.1);
        let splits =
            (phase.place_count() / FEWEST_PLACES).min(MAX_SUMS / sums).clamp(1, MAX_SPLITS);
        let split_places = phase.place_count().div_ceil(splits);
        let splits = phase.place_count().div_ceil(split_places);

        let rows = even_part(matrix.0, MAX_ROWS, MR);
        let down = splits * groups * matrix.0.div_ceil(rows);
        let mut wide = matrix.1.div_ceil(MAX_COLUMNS);
        while down * wide < 4 * workers
            && !(down * wide).is_multiple_of(workers)
            && matrix.1 / wide > 64
        {
            wide += 1;
        }
        let columns = matrix.1.div_ceil(wide).next_multiple_of(blas.nr);

        let in_place = splits == 1 && blas.narrow.is_none() && across == Across::Patch;
        let bytes = |elements: usize| aligned(elements * blas.size);
        let left_at = bytes(MAX_KC * pitch(columns));
        let left_bytes = match across {
            Across::Patch => bytes(rows * pitch(MAX_KC)),
            Across::Features => bytes(MAX_KC * pitch(rows)),
            Across::Channels => blas.narrow.map_or(0, |_| left_at),
        };
        let staging_at = left_at + left_bytes;
        let private = staging_at + blas.narrow.map_or(0, |_| bytes(rows * MAX_KC.max(columns)));
        let needs =
            Needs { workers, private, shared: if in_place { 0 } else { bytes(splits * sums) } };
        Wgrad {
            kernel,
            blas,
            loops,
            phase,
            across,
            groups,
            matrix,
            tile: (rows, columns),
            splits,
            split_places,
            in_place,
            left_at,
            staging_at,
            needs,
        }
    }

    fn tile(&self, index: usize) -> WgradTile {
        let (down, across) = self.tile_counts();
        let (row, column) = (index / across % down * self.tile.0, index % across * self.tile.1);
        let rows = self.tile.0.min(self.matrix.0 - row);
        let columns = self.tile.1.min(self.matrix.1 - column);
        WgradTile { group: index / across / down, row, column, rows, columns }
    }

    fn tile_counts(&self) -> (usize, usize) {
        (self.matrix.0.div_ceil(self.tile.0), self.matrix.1.div_ceil(self.tile.1))
    }

    /// A group's weights, as features by a patch's elements.
    fn result(&self, launch: &Launch, group: usize) -> Block {
        let Convolve { ref convolution, out, .. } = self.kernel;
        let patch = convolution.places(Role::Weights) * convolution.channels;
        let first = group * convolution.features;
        Block::rows(launch.address(out), patch).at(first, 0, self.blas.stored_size)
    }

    /// For [`Across::Channels`], the columns of a tile that are the same channel of one group after
    /// another: the first's place in the tile, its group, and how many there are.
    fn channel_runs(&self, tile: &WgradTile) -> impl Iterator<Item = (usize, usize, usize)> {
        let (channels, WgradTile { column, columns, .. }) =
            (self.kernel.convolution.channels, *tile);
        let run =
            move |at: usize| (at, (column + at) / channels, (columns - at).div_ceil(channels));
        (0..channels.min(columns)).map(run)
    }

    /// Where a group's matrix is summed over one split.
    pub fn sums(&self, launch: &Launch, group: usize, split: usize) -> Block {
        if self.in_place {
            return self.result(launch, group);
        }
        let row = (split * self.groups + group) * self.matrix.0;
        Block::rows(launch.shared(), pitch(self.matrix.1)).at(row, 0, self.blas.size)
    }

    /// Sums a tile over one split of the places.
    ///
    /// # Safety
    /// As for [`Prepared::run`], and `scratch` is the worker's own.
    unsafe fn compute(
        &self,
        launch: &Launch,
        (tile, split): (&WgradTile, usize),
        scratch: *mut u8,
        pieces: &mut Vec<PatchRun>,
    ) {
        let Wgrad { ref kernel, ref blas, ref loops, ref phase, .. } = *self;
        let Convolution { groups, channels, features, .. } = kernel.convolution;
        let WgradTile { group, row, column, rows, columns } = *tile;
        let (across, size) = (self.across, blas.size);
        match across {
            Across::Patch => phase.cut(column..column + columns, group * channels, true, pieces),
            Across::Features => phase.cut(row..row + rows, group * channels, true, pieces),
            Across::Channels => phase.cut(row..row + rows, column, false, pieces),
        }
        let source = launch.address(kernel.address(Role::Input));
        let outputs = Block::rows(launch.address(kernel.address(Role::Output)), groups * features);
        let sums = self.sums(launch, group, split).at(row, column, size);
        let staging = scratch.wrapping_add(self.staging_at);
        let (left, right) =
            (scratch.wrapping_add(self.left_at), Block::rows(scratch, pitch(columns)));
        let first = split * self.split_places;
        let end = phase.place_count().min(first + self.split_places);
        let (mut cursor, chunk) = (phase.cursor(first), even_part(end - first, MAX_KC, 8));
        for place in (first..end).step_by(chunk) {
            let (kc, accumulate) = (chunk.min(end - place), place > first);
            let patches = Patches { source, pieces, count: kc };
            let outputs = outputs.at(place, 0, blas.stored_size);
            // SAFETY: the caller's promise; tasks write separate blocks.
            unsafe {
                let as_right = |stored: Block| {
                    if blas.unpacked(stored, columns).is_some() {
                        return stored;
                    }
                    blas.load(right, stored, kc, columns, staging);
                    right
                };
                let (a, b) = match across {
                    Across::Patch => {
                        let outputs = outputs.at(0, group * features + row, blas.stored_size);
                        let turned = Block::rows(left, pitch(kc));
                        blas.load(turned, outputs.transposed(), rows, kc, staging);
                        (loops.gather)(&mut cursor, patches, right);
                        (turned, right)
                    }
                    Across::Features => {
                        let gathered = Block::rows(left, pitch(rows));
                        (loops.gather)(&mut cursor, patches, gathered);
                        let outputs = outputs.at(0, group * features + column, blas.stored_size);
                        (gathered.transposed(), as_right(outputs))
                    }
                    Across::Channels => {
                        let by_place = if is_depthwise(&kernel.convolution) {
                            as_right(outputs.at(0, column, blas.stored_size))
                        } else if blas.widen.is_some() {
                            let stored = Block::rows(left, columns);
                            self.repeat(tile, stored, outputs, kc);
                            as_right(stored)
                        } else {
                            self.repeat(tile, right, outputs, kc);
                            right
                        };
                        let of = Channels { channels: columns, by_tap: sums, by_place, accumulate };
                        (loops.sum_places)(&mut cursor, patches, &of);
                        continue;
                    }
                };
                // A micro-panel of the right operand stays in L1 while those of the left go past
                // it.
                for column in (0..columns).step_by(blas.nr) {
                    let out = sums.at(0, column, size);
                    blas.multiply_rows(MicroPanelGemm {
                        rows,
                        columns: blas.nr.min(columns - column),
                        kc,
                        a,
                        b: blas.in_rows(b.at(0, column, size)),
                        out,
                        addend: accumulate.then_some(out),
                        prefetchers: &[],
                    });
                }
            }
        }
    }

    /// For [`Across::Channels`], copies the tile's feature of each group to each of its channels.
    ///
    /// # Safety
    /// Both blocks have stored elements for this many places.
    unsafe fn repeat(&self, tile: &WgradTile, to: Block, outputs: Block, places: usize) {
        let Convolution { channels, features, .. } = self.kernel.convolution;
        let size = self.blas.stored_size;
        for (at, group, count) in self.channel_runs(tile) {
            let from = outputs.at(0, group * features + tile.group, size).every(features);
            // SAFETY: the caller's promise.
            unsafe { block::copy(size, to.at(0, at, size).every(channels), from, places, count) };
        }
    }

    /// Adds up a tile's splits in pairs, and stores it.
    ///
    /// # Safety
    /// As for [`Wgrad::compute`], which has run for every split.
    unsafe fn finish(&self, launch: &Launch, tile: &WgradTile, scratch: *mut u8) {
        let (blas, WgradTile { group, row, column, rows, columns }) = (&self.blas, *tile);
        let sums = |split| self.sums(launch, group, split).at(row, column, blas.size);
        let (mut splits, ones) = (self.splits, [blas.factor(1.0); 2]);
        // SAFETY: the caller's promise; tasks write separate blocks.
        unsafe {
            while splits > 1 {
                let kept = splits.div_ceil(2);
                for split in kept..splits {
                    blas.blend(sums(split - kept), sums(split), ones, rows, columns);
                }
                splits = kept;
            }
            let (size, staging) = (blas.stored_size, scratch.add(self.staging_at));
            let result = match self.across {
                Across::Patch => self.result(launch, group).at(row, column, size),
                Across::Features => self.result(launch, group).transposed().at(row, column, size),
                Across::Channels => Block::rows(scratch, columns),
            };
            blas.store(result, sums(0), rows, columns, staging);
            let Convolution { channels, features, .. } = self.kernel.convolution;
            for (at, first, count) in
                self.channel_runs(tile).filter(|_| self.across == Across::Channels)
            {
                let to = self.result(launch, first).at(group, (column + at) % channels, size);
                let to = to.every(channels).transposed().every(features);
                let from = result.at(0, at, size).every(channels);
                block::copy(size, to.at(row, 0, size), from, rows, count);
            }
        }
    }

    /// Makes the result from the sums of all splits.
    ///
    /// # Safety
    /// As for [`Prepared::run`], and the sums are made.
    pub unsafe fn add_splits(&self, launch: &Launch) {
        let (down, across) = self.tile_counts();
        if !self.in_place {
            launch.share(self.groups * down * across, |scratch, tasks| {
                // SAFETY: the caller's promise.
                tasks.for_each(|task| unsafe { self.finish(launch, &self.tile(task), scratch) });
            });
        }
    }
}

impl Prepared for Wgrad {
    fn needs(&self) -> Needs {
        self.needs
    }

    unsafe fn run(&self, launch: &Launch) {
        let (down, across) = self.tile_counts();
        let tiles = self.groups * down * across;
        launch.share(self.splits * tiles, |scratch, tasks| {
            let mut pieces = Vec::new();
            for task in tasks {
                let work = (&self.tile(task % tiles), task / tiles);
                // SAFETY: the caller's promise.
                unsafe { self.compute(launch, work, scratch, &mut pieces) };
            }
        });
        // SAFETY: the caller's promise.
        unsafe { self.add_splits(launch) };
    }
}
