//! The weights' gradient: the transposed output times the input's patches.
//!
//! There are often few weights and many places. So the places are cut into parts, by the geometry
//! alone, and the parts' sums are added in order.

use super::loops::{Channels, Loops, Patches};
use super::phase::{Phase, Piece};
use super::{even_part, is_depthwise, pitch};
use crate::block::{self, Block};
use crate::launch::{Launch, Needs, Prepared, aligned};
use crate::matmul::engine::Engine;
use crate::matmul::micro::{ROWS, Strip};
use weir_ir::convolution::{Convolution, Convolve, Role};

/// The places that are summed in registers.
const MAX_DEPTH: usize = 192;
const MAX_ROWS: usize = 24 * ROWS;
const MAX_COLUMNS: usize = 320;
const SHORT_PATCH: usize = 64;
const MAX_PARTS: usize = 64;
const FEWEST_PLACES: usize = 512;
/// The most sums that the parts have together, if there are several.
const MAX_SUMS: usize = 1 << 20;

/// What the sums are, by what vectors run across.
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

pub struct Gradient {
    kernel: Convolve,
    engine: Engine,
    loops: Loops,
    phase: Phase,
    across: Across,
    /// The sums are this many matrices of this shape.
    groups: usize,
    matrix: (usize, usize),
    /// The rows and columns of a task.
    tile: (usize, usize),
    pub parts: usize,
    part_places: usize,
    /// Whether the sums are made where the result lies.
    in_place: bool,
    /// Where a worker's buffers start. The right factor, whose rows are vectors, comes first.
    left_at: usize,
    staging_at: usize,
    needs: Needs,
}

/// A block of one group's sums.
#[derive(Clone, Copy)]
struct Tile {
    group: usize,
    row: usize,
    column: usize,
    rows: usize,
    columns: usize,
}

impl Gradient {
    pub fn new(kernel: Convolve, engine: Engine, loops: Loops, workers: usize) -> Gradient {
        let whole @ Convolution { groups, channels, features, .. } = kernel.convolution;
        let across = Across::choose(&whole, engine.lanes);
        let phase = Phase::forward(&match across {
            Across::Channels => Convolution { groups: groups * channels, channels: 1, ..whole },
            _ => whole,
        });
        let (groups, matrix) = match across {
            Across::Patch => (groups, (features, phase.depth())),
            Across::Features => (groups, (phase.depth(), features)),
            Across::Channels => (features, (phase.depth(), groups * channels)),
        };
        let sums = groups * matrix.0 * pitch(matrix.1);
        let parts = (phase.place_count() / FEWEST_PLACES).min(MAX_SUMS / sums).clamp(1, MAX_PARTS);
        let part_places = phase.place_count().div_ceil(parts);
        let parts = phase.place_count().div_ceil(part_places);

        let rows = even_part(matrix.0, MAX_ROWS, ROWS);
        let down = parts * groups * matrix.0.div_ceil(rows);
        let mut wide = matrix.1.div_ceil(MAX_COLUMNS);
        while down * wide < 4 * workers
            && !(down * wide).is_multiple_of(workers)
            && matrix.1 / wide > 64
        {
            wide += 1;
        }
        let columns = matrix.1.div_ceil(wide).next_multiple_of(engine.panel_width);

        let in_place = parts == 1 && engine.narrow.is_none() && across == Across::Patch;
        let bytes = |elements: usize| aligned(elements * engine.size);
        let left_at = bytes(MAX_DEPTH * pitch(columns));
        let left_bytes = match across {
            Across::Patch => bytes(rows * pitch(MAX_DEPTH)),
            Across::Features => bytes(MAX_DEPTH * pitch(rows)),
            Across::Channels => engine.narrow.map_or(0, |_| left_at),
        };
        let staging_at = left_at + left_bytes;
        let private =
            staging_at + engine.narrow.map_or(0, |_| bytes(rows * MAX_DEPTH.max(columns)));
        let needs =
            Needs { workers, private, shared: if in_place { 0 } else { bytes(parts * sums) } };
        Gradient {
            kernel,
            engine,
            loops,
            phase,
            across,
            groups,
            matrix,
            tile: (rows, columns),
            parts,
            part_places,
            in_place,
            left_at,
            staging_at,
            needs,
        }
    }

    fn tile(&self, index: usize) -> Tile {
        let (down, across) = self.tile_counts();
        let (row, column) = (index / across % down * self.tile.0, index % across * self.tile.1);
        let rows = self.tile.0.min(self.matrix.0 - row);
        let columns = self.tile.1.min(self.matrix.1 - column);
        Tile { group: index / across / down, row, column, rows, columns }
    }

    fn tile_counts(&self) -> (usize, usize) {
        (self.matrix.0.div_ceil(self.tile.0), self.matrix.1.div_ceil(self.tile.1))
    }

    /// A group's weights, as features by a patch's elements.
    fn result(&self, launch: &Launch, group: usize) -> Block {
        let Convolve { ref convolution, out, .. } = self.kernel;
        let patch = convolution.places(Role::Weights) * convolution.channels;
        let first = group * convolution.features;
        Block::rows(launch.address(out), patch).at(first, 0, self.engine.stored_size)
    }

    /// For [`Across::Channels`], the columns of a tile that are the same channel of one group after
    /// another: the first's place in the tile, its group, and how many there are.
    fn channel_runs(&self, tile: &Tile) -> impl Iterator<Item = (usize, usize, usize)> {
        let (channels, Tile { column, columns, .. }) = (self.kernel.convolution.channels, *tile);
        let run =
            move |at: usize| (at, (column + at) / channels, (columns - at).div_ceil(channels));
        (0..channels.min(columns)).map(run)
    }

    /// Where a group's matrix is summed over one part.
    pub fn sums(&self, launch: &Launch, group: usize, part: usize) -> Block {
        if self.in_place {
            return self.result(launch, group);
        }
        let row = (part * self.groups + group) * self.matrix.0;
        Block::rows(launch.shared(), pitch(self.matrix.1)).at(row, 0, self.engine.size)
    }

    /// Sums a tile over one part of the places.
    ///
    /// # Safety
    /// As for [`Prepared::run`], and `scratch` is the worker's own.
    unsafe fn compute(
        &self,
        launch: &Launch,
        (tile, part): (&Tile, usize),
        scratch: *mut u8,
        pieces: &mut Vec<Piece>,
    ) {
        let Gradient { ref kernel, ref engine, ref loops, ref phase, .. } = *self;
        let Convolution { groups, channels, features, .. } = kernel.convolution;
        let Tile { group, row, column, rows, columns } = *tile;
        let (across, size) = (self.across, engine.size);
        match across {
            Across::Patch => phase.cut(column..column + columns, group * channels, true, pieces),
            Across::Features => phase.cut(row..row + rows, group * channels, true, pieces),
            Across::Channels => phase.cut(row..row + rows, column, false, pieces),
        }
        let source = launch.address(kernel.address(Role::Input));
        let outputs = Block::rows(launch.address(kernel.address(Role::Output)), groups * features);
        let sums = self.sums(launch, group, part).at(row, column, size);
        let staging = scratch.wrapping_add(self.staging_at);
        let (left, right) =
            (scratch.wrapping_add(self.left_at), Block::rows(scratch, pitch(columns)));
        let first = part * self.part_places;
        let end = phase.place_count().min(first + self.part_places);
        let (mut cursor, chunk) = (phase.cursor(first), even_part(end - first, MAX_DEPTH, 8));
        for place in (first..end).step_by(chunk) {
            let (depth, accumulate) = (chunk.min(end - place), place > first);
            let patches = Patches { source, pieces, count: depth };
            let outputs = outputs.at(place, 0, engine.stored_size);
            // SAFETY: the caller's promise; tasks write separate blocks.
            unsafe {
                let as_right = |stored: Block| {
                    if engine.unpacked(stored, columns).is_some() {
                        return stored;
                    }
                    engine.load(right, stored, depth, columns, staging);
                    right
                };
                let (a, b) = match across {
                    Across::Patch => {
                        let outputs = outputs.at(0, group * features + row, engine.stored_size);
                        let turned = Block::rows(left, pitch(depth));
                        engine.load(turned, outputs.transposed(), rows, depth, staging);
                        (loops.gather)(&mut cursor, patches, right);
                        (turned, right)
                    }
                    Across::Features => {
                        let gathered = Block::rows(left, pitch(rows));
                        (loops.gather)(&mut cursor, patches, gathered);
                        let outputs = outputs.at(0, group * features + column, engine.stored_size);
                        (gathered.transposed(), as_right(outputs))
                    }
                    Across::Channels => {
                        let by_place = if is_depthwise(&kernel.convolution) {
                            as_right(outputs.at(0, column, engine.stored_size))
                        } else if engine.widen.is_some() {
                            let stored = Block::rows(left, columns);
                            self.repeat(tile, stored, outputs, depth);
                            as_right(stored)
                        } else {
                            self.repeat(tile, right, outputs, depth);
                            right
                        };
                        let of = Channels { channels: columns, by_tap: sums, by_place, accumulate };
                        (loops.sum_places)(&mut cursor, patches, &of);
                        continue;
                    }
                };
                // A panel stays in the first cache while the strips go past it.
                for column in (0..columns).step_by(engine.panel_width) {
                    engine.multiply_rows(Strip {
                        rows,
                        columns: engine.panel_width.min(columns - column),
                        depth,
                        a,
                        b: engine.in_rows(b.at(0, column, size)),
                        out: sums.at(0, column, size),
                        accumulate,
                        ahead: None,
                    });
                }
            }
        }
    }

    /// For [`Across::Channels`], copies the tile's feature of each group to each of its channels.
    ///
    /// # Safety
    /// Both blocks have stored elements for this many places.
    unsafe fn repeat(&self, tile: &Tile, to: Block, outputs: Block, places: usize) {
        let Convolution { channels, features, .. } = self.kernel.convolution;
        let size = self.engine.stored_size;
        for (at, group, count) in self.channel_runs(tile) {
            let from = outputs.at(0, group * features + tile.group, size).every(features);
            // SAFETY: the caller's promise.
            unsafe { block::copy(size, to.at(0, at, size).every(channels), from, places, count) };
        }
    }

    /// Adds up a tile's parts in pairs, and stores it.
    ///
    /// # Safety
    /// As for [`Gradient::compute`], which has run for every part.
    unsafe fn finish(&self, launch: &Launch, tile: &Tile, scratch: *mut u8) {
        let (engine, Tile { group, row, column, rows, columns }) = (&self.engine, *tile);
        let sums = |part| self.sums(launch, group, part).at(row, column, engine.size);
        let (mut parts, ones) = (self.parts, [engine.factor(1.0); 2]);
        // SAFETY: the caller's promise; tasks write separate blocks.
        unsafe {
            while parts > 1 {
                let kept = parts.div_ceil(2);
                for part in kept..parts {
                    engine.blend(sums(part - kept), sums(part), ones, rows, columns);
                }
                parts = kept;
            }
            let (size, staging) = (engine.stored_size, scratch.add(self.staging_at));
            let result = match self.across {
                Across::Patch => self.result(launch, group).at(row, column, size),
                Across::Features => self.result(launch, group).transposed().at(row, column, size),
                Across::Channels => Block::rows(scratch, columns),
            };
            engine.store(result, sums(0), rows, columns, staging);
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

    /// Makes the result from the sums of all parts.
    ///
    /// # Safety
    /// As for [`Prepared::run`], and the sums are made.
    pub unsafe fn add_parts(&self, launch: &Launch) {
        let (down, across) = self.tile_counts();
        if !self.in_place {
            launch.share(self.groups * down * across, |scratch, tasks| {
                // SAFETY: the caller's promise.
                tasks.for_each(|task| unsafe { self.finish(launch, &self.tile(task), scratch) });
            });
        }
    }
}

impl Prepared for Gradient {
    fn needs(&self) -> Needs {
        self.needs
    }

    unsafe fn run(&self, launch: &Launch) {
        let (down, across) = self.tile_counts();
        let tiles = self.groups * down * across;
        launch.share(self.parts * tiles, |scratch, tasks| {
            let mut pieces = Vec::new();
            for task in tasks {
                let work = (&self.tile(task % tiles), task / tiles);
                // SAFETY: the caller's promise.
                unsafe { self.compute(launch, work, scratch, &mut pieces) };
            }
        });
        // SAFETY: the caller's promise.
        unsafe { self.add_parts(launch) };
    }
}
