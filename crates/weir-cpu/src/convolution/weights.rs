//! The weights' gradient: the transposed output times the input's patches.
//!
//! There are often few weights and many places. So the places are cut into parts, by the geometry
//! alone, and the parts' sums are added in order.

use super::loops::{Channels, Loops, Patches};
use super::phase::{Phase, Piece};
use super::{even_part, is_depthwise, pitch};
use crate::block::Block;
use crate::launch::{Launch, Needs, Prepared, aligned};
use crate::matmul::engine::Engine;
use crate::matmul::micro::{ROWS, Strip};
use crate::matmul::pack::Panels;
use weir_ir::convolution::{Convolution, Convolve, Role};

/// The places that are summed in registers.
const MAX_DEPTH: usize = 192;
const MAX_ROWS: usize = 24 * ROWS;
const MAX_COLUMNS: usize = 320;
const MAX_PARTS: usize = 64;
const FEWEST_PLACES: usize = 512;
/// The most sums that the parts have together, if there are several.
const MAX_SUMS: usize = 1 << 20;

pub struct Gradient {
    kernel: Convolve,
    engine: Engine,
    loops: Loops,
    phase: Phase,
    /// The sums are `groups` matrices: features by a patch's elements, or if the convolution is
    /// depthwise, a single one of taps by channels.
    groups: usize,
    matrix: (usize, usize),
    /// The rows and columns of a task.
    tile: (usize, usize),
    pub parts: usize,
    part_places: usize,
    /// Whether the sums are made where the result lies.
    in_place: bool,
    /// Where a worker's buffers start. Its patches come first.
    outputs_at: usize,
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
        let (convolution, phase) = (&kernel.convolution, Phase::forward(&kernel.convolution));
        let (groups, matrix) = match is_depthwise(convolution) {
            true => (1, (phase.depth(), convolution.groups)),
            false => (convolution.groups, (convolution.features, phase.depth())),
        };
        let sums = groups * matrix.0 * pitch(matrix.1);
        let parts = (phase.place_count() / FEWEST_PLACES).min(MAX_SUMS / sums).clamp(1, MAX_PARTS);
        let part_places = phase.place_count().div_ceil(parts);
        let parts = phase.place_count().div_ceil(part_places);

        let rows = even_part(matrix.0, MAX_ROWS, ROWS);
        let down = parts * groups * matrix.0.div_ceil(rows);
        let mut across = matrix.1.div_ceil(MAX_COLUMNS);
        while down * across < 4 * workers && down * across % workers != 0 && matrix.1 / across > 64
        {
            across += 1;
        }
        let columns = matrix.1.div_ceil(across).next_multiple_of(engine.panel_width);

        let in_place = parts == 1 && engine.narrow.is_none() && !is_depthwise(convolution);
        let bytes = |elements: usize| aligned(elements * engine.size);
        let outputs_at = bytes(MAX_DEPTH * pitch(columns));
        let staging_at = outputs_at + bytes(rows * pitch(MAX_DEPTH));
        let private =
            staging_at + engine.narrow.map_or(0, |_| bytes(rows * MAX_DEPTH.max(columns)));
        let needs =
            Needs { workers, private, shared: if in_place { 0 } else { bytes(parts * sums) } };
        Gradient {
            kernel,
            engine,
            loops,
            phase,
            groups,
            matrix,
            tile: (rows, columns),
            parts,
            part_places,
            in_place,
            outputs_at,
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

    fn result(&self, launch: &Launch, group: usize) -> Block {
        let all = Block::rows(launch.address(self.kernel.out), self.phase.depth());
        let all = if is_depthwise(&self.kernel.convolution) { all.transposed() } else { all };
        all.at(group * self.matrix.0, 0, self.engine.stored_size)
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
        let (is_depthwise, size) = (is_depthwise(&kernel.convolution), engine.size);
        match is_depthwise {
            true => phase.cut(row..row + rows, column, false, pieces),
            false => phase.cut(column..column + columns, group * channels, true, pieces),
        }
        let source = launch.address(kernel.address(Role::Input));
        let outputs = Block::rows(launch.address(kernel.address(Role::Output)), groups * features);
        let sums = self.sums(launch, group, part).at(row, column, size);
        let staging = scratch.wrapping_add(self.staging_at);
        let gathered = Block::rows(scratch, pitch(columns));
        let first = part * self.part_places;
        let end = phase.place_count().min(first + self.part_places);
        let (mut cursor, chunk) = (phase.cursor(first), even_part(end - first, MAX_DEPTH, 8));
        for place in (first..end).step_by(chunk) {
            let (depth, accumulate) = (chunk.min(end - place), place > first);
            let patches = Patches { source, pieces, count: depth };
            // SAFETY: the caller's promise; tasks write separate blocks.
            unsafe {
                if is_depthwise {
                    let outputs = outputs.at(place, column, engine.stored_size);
                    let in_place = engine.widen.is_none() && columns % engine.lanes == 0;
                    if !in_place {
                        engine.load(gathered, outputs, depth, columns, staging);
                    }
                    let by_place = if in_place { outputs } else { gathered };
                    let of = Channels { channels: columns, by_tap: sums, by_place, accumulate };
                    (loops.sum_places)(&mut cursor, patches, &of);
                    continue;
                }
                let outputs = outputs.at(place, group * features + row, engine.stored_size);
                let turned = Block::rows(scratch.add(self.outputs_at), pitch(depth));
                engine.load(turned, outputs.transposed(), rows, depth, staging);
                (loops.gather)(&mut cursor, patches, gathered);
                // A panel stays in the first cache while the strips go past it.
                for column in (0..columns).step_by(engine.panel_width) {
                    let Block { start, row_stride, .. } = gathered.at(0, column, size);
                    for row in (0..rows).step_by(ROWS) {
                        (engine.multiply)(&Strip {
                            rows: ROWS.min(rows - row),
                            columns: engine.panel_width.min(columns - column),
                            depth,
                            a: turned.at(row, 0, size),
                            b: Panels { start, panel_stride: 0, row_stride },
                            out: sums.at(row, column, size),
                            accumulate,
                            ahead: None,
                        });
                    }
                }
            }
        }
    }

    /// Adds up a tile's parts in pairs, and stores it.
    ///
    /// # Safety
    /// As for [`Gradient::compute`], which has run for every part.
    unsafe fn finish(&self, launch: &Launch, tile: &Tile, scratch: *mut u8) {
        let (engine, Tile { group, row, column, rows, columns }) = (&self.engine, *tile);
        let sums = |part| self.sums(launch, group, part).at(row, column, engine.size);
        let result = self.result(launch, group).at(row, column, engine.stored_size);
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
            engine.store(result, sums(0), rows, columns, scratch.add(self.staging_at));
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
