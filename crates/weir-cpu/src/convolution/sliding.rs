//! An output, or an input's gradient: each place's patch times the weights.
//!
//! The weights are packed once, with each phase's taps together. A task is then some places of a
//! phase by some features of a group. Depth is cut by the phase alone.

use super::loops::{Channels, Loops, Patches};
use super::phase::{Cursor, Phase, Piece};
use super::{even_part, is_depthwise, pitch};
use crate::block::{self, Block};
use crate::launch::{Launch, Needs, Prepared, aligned};
use crate::matmul::engine::Engine;
use crate::matmul::micro::{ROWS, Strip};
use crate::matmul::pack::Panels;
use crate::matmul::thin::Slab;
use weir_ir::convolution::{Convolution, Convolve, Role};

const MAX_DEPTH: usize = 384;
/// The packed weights that a task goes through for each strip, which should stay in cache.
const WEIGHT_BYTES: usize = 192 << 10;
const MAX_COLUMNS: usize = 512;
const MAX_ROWS: usize = 32 * ROWS;
/// A depthwise task with few channels is taller, so that it has about this many results.
const FLAT_ELEMENTS: usize = 4096;
/// The patches that are gathered together for dot products.
const DOT_ROWS: usize = 16;
/// Short patches are gathered for several strips at once, up to this many elements.
const GATHERED: usize = 3072;

#[derive(Clone, Copy)]
enum Method {
    /// Vectors run across features, and the weights are panels.
    Panels,
    /// There are too few features for that. Vectors run along patches, and each feature's weights
    /// are a row. This has the loop for accumulated elements.
    Dots(unsafe fn(&Slab)),
    /// Vectors run across groups, which count as the features of one. Each tap's weights are a row.
    Depthwise,
}

/// A phase, and what the phases before it take.
struct Stage {
    phase: Phase,
    taps_before: usize,
    bands_before: usize,
}

pub struct Sliding {
    kernel: Convolve,
    engine: Engine,
    loops: Loops,
    method: Method,
    stages: Vec<Stage>,
    /// The taps and the bands of places of all phases.
    taps: usize,
    bands: usize,
    groups: usize,
    /// A group's share of the source's last axis, and of the destination's.
    channels: usize,
    features: usize,
    /// The places and the features of a task.
    rows: usize,
    columns: usize,
    /// The bytes of a group's packed weights.
    group_bytes: usize,
    /// Where a worker's buffers start. Its patches come first.
    sums_at: usize,
    staging_at: usize,
    needs: Needs,
}

/// What one worker needs for some places and features.
struct Task<'a> {
    cursor: Cursor<'a>,
    source: *const u8,
    rows: usize,
    columns: usize,
    /// The packed weights of its group, and its first feature.
    weights: *mut u8,
    column: usize,
    sums: Block,
    scratch: *mut u8,
}

/// The elements in a row of depthwise weights.
fn tap_pitch(engine: &Engine, features: usize) -> usize {
    (features + engine.lanes - 1).next_multiple_of(engine.lanes)
}

impl Sliding {
    pub fn new(kernel: Convolve, engine: Engine, loops: Loops, workers: usize) -> Sliding {
        let convolution = &kernel.convolution;
        let Convolution { groups, channels, features, .. } = *convolution;
        let (phases, channels, features) = match convolution.result {
            Role::Output => (vec![Phase::forward(convolution)], channels, features),
            _ => (Phase::backward(convolution), features, channels),
        };
        let is_filter = channels * features == 1 && phases.iter().all(|it| it.source_line().1 == 1);
        let deepest = phases.iter().map(Phase::depth).max().unwrap_or(1);
        let (method, groups, features) = match Engine::new(kernel.dtype.accumulator()) {
            _ if is_depthwise(convolution) || is_filter => (Method::Depthwise, 1, groups),
            Some(wide) if features <= 4 && deepest >= 32 * features => {
                (Method::Dots(wide.dots), groups, features)
            }
            _ => (Method::Panels, groups, features),
        };

        let depth = even_part(deepest, MAX_DEPTH, 1);
        let widest = (WEIGHT_BYTES / (depth * engine.size)).min(MAX_COLUMNS);
        let places = phases.iter().map(Phase::place_count).max().unwrap_or(1);
        let mut columns = even_part(features, widest, engine.panel_width);
        let tallest = match method {
            Method::Depthwise => MAX_ROWS.max(FLAT_ELEMENTS / features),
            _ => MAX_ROWS,
        };
        let mut rows = even_part(places, tallest, ROWS);
        let across = groups * phases.len();
        while workers > 1
            && across * places.div_ceil(rows) * features.div_ceil(columns) < 8 * workers
        {
            if rows > 8 * ROWS {
                rows = (rows / 2).next_multiple_of(ROWS);
            } else if columns > 4 * engine.panel_width {
                columns = (columns / 2).next_multiple_of(engine.panel_width);
            } else {
                break;
            }
        }

        let (mut taps, mut bands) = (0, 0);
        let stages = phases.into_iter().map(|phase| {
            let (taps_before, bands_before) = (taps, bands);
            taps += phase.tap_count();
            bands += phase.place_count().div_ceil(rows);
            Stage { phase, taps_before, bands_before }
        });
        let stages = stages.collect();
        let bytes = |elements: usize| aligned(elements * engine.size);
        let group_bytes = match method {
            Method::Dots(_) => bytes(taps * channels * features),
            Method::Depthwise => bytes(taps * tap_pitch(&engine, features)),
            Method::Panels => aligned(engine.packed_bytes(taps * channels, features)),
        };
        let sums_at = bytes(DOT_ROWS * pitch(MAX_DEPTH));
        let staging_at = sums_at + bytes(rows * columns);
        let private = staging_at + bytes(MAX_DEPTH * engine.panel_width);
        let needs = Needs { workers, private, shared: groups * group_bytes };
        Sliding {
            kernel,
            engine,
            loops,
            method,
            stages,
            taps,
            bands,
            groups,
            channels,
            features,
            rows,
            columns,
            group_bytes,
            sums_at,
            staging_at,
            needs,
        }
    }

    /// A group's packed weights from a step of depth and a feature on, for [`Method::Panels`].
    fn panels(&self, weights: *mut u8, step: usize, column: usize) -> Panels {
        let Engine { size, panel_width, .. } = self.engine;
        let all = self.engine.packed(weights, self.taps * self.channels);
        Panels { start: all.panel(column / panel_width, size).at(step, 0, size).start, ..all }
    }

    /// The same for the other methods, as depth by features.
    fn block(&self, weights: *mut u8, step: usize, column: usize) -> Block {
        let all = match self.method {
            Method::Dots(_) => Block::rows(weights, self.taps * self.channels).transposed(),
            _ => Block::rows(weights, tap_pitch(&self.engine, self.features)),
        };
        all.at(step, column, self.engine.size)
    }

    /// Packs one tap of a group.
    ///
    /// # Safety
    /// As for [`Prepared::run`], and `staging` is the worker's own.
    unsafe fn pack(&self, launch: &Launch, group: usize, tap: usize, staging: *mut u8) {
        let (engine, convolution) = (&self.engine, &self.kernel.convolution);
        let stage = &self.stages[self.stages.partition_point(|it| it.taps_before <= tap) - 1];
        let filter = convolution.places(Role::Weights) * convolution.channels;
        let stored = Block::rows(launch.address(self.kernel.address(Role::Weights)), filter).at(
            group * convolution.features,
            stage.phase.tap(tap - stage.taps_before) * convolution.channels,
            engine.stored_size,
        );
        let sums_features = convolution.result == Role::Input && !is_depthwise(convolution);
        let stored = if sums_features { stored } else { stored.transposed() };
        let weights = launch.shared().wrapping_add(group * self.group_bytes);
        for channel in (0..self.channels).step_by(MAX_DEPTH) {
            let (step, depth) =
                (tap * self.channels + channel, MAX_DEPTH.min(self.channels - channel));
            let from = stored.at(channel, 0, engine.stored_size);
            // SAFETY: the caller's promise; each tap has rows of its own in the packed weights.
            unsafe {
                match self.method {
                    Method::Panels => {
                        let to = self.panels(weights, step, 0);
                        engine.pack(to, from, depth, self.features, staging);
                    }
                    Method::Dots(_) => {
                        let to = self.block(weights, step, 0).transposed();
                        engine.load(to, from.transposed(), self.features, depth, staging);
                    }
                    Method::Depthwise => {
                        let (features, mut column) = (self.features, 0);
                        while column < tap_pitch(engine, features) {
                            let left = tap_pitch(engine, features) - column;
                            let count = left.min(features - column % features).min(MAX_COLUMNS);
                            let from = from.at(0, column % features, engine.stored_size);
                            engine.load(self.block(weights, step, column), from, 1, count, staging);
                            column += count;
                        }
                    }
                }
            }
        }
    }

    /// Sums `depth` elements of a task's patches, which meet the packed weights from `step` on.
    ///
    /// # Safety
    /// The task's memory is valid, and the pieces are of its phase.
    unsafe fn multiply(
        &self,
        task: &Task,
        pieces: &[Piece],
        (step, depth): (usize, usize),
        accumulate: bool,
    ) {
        let Sliding { ref engine, ref loops, .. } = *self;
        let Task { source, rows, columns, weights, column, sums, scratch, .. } = *task;
        let (mut cursor, patches) =
            (task.cursor.clone(), |count| Patches { source, pieces, count });
        let gathered = Block::rows(scratch, pitch(depth));
        // SAFETY: the caller's promise; the scratch memory has room for these blocks.
        unsafe {
            match self.method {
                Method::Panels => {
                    let b = self.panels(weights, step, column);
                    let together = (GATHERED / pitch(depth) / ROWS).max(1) * ROWS;
                    let (mut first, mut end) = (0, 0);
                    for row in (0..rows).step_by(ROWS) {
                        let (rows, out) = (ROWS.min(rows - row), sums.at(row, 0, engine.size));
                        if row == end {
                            (first, end) = (row, task.rows.min(row + together));
                            (loops.gather)(&mut cursor, patches(end - first), gathered);
                        }
                        let (a, ahead) = (gathered.at(row - first, 0, engine.size), None);
                        let strip = Strip { rows, columns, depth, a, b, out, accumulate, ahead };
                        (engine.multiply)(&strip);
                    }
                }
                Method::Dots(dots) => {
                    let (a, b) = (self.block(weights, step, 0).transposed(), gathered.transposed());
                    let out = Block::rows(scratch.add(self.staging_at), DOT_ROWS);
                    let partial = Block::rows(out.at(columns, 0, engine.size).start, columns);
                    for row in (0..rows).step_by(DOT_ROWS) {
                        let (rows, sums) = (DOT_ROWS.min(rows - row), sums.at(row, 0, engine.size));
                        (loops.gather)(&mut cursor, patches(rows), gathered);
                        dots(&Slab { rows: columns, columns: rows, depth, a, b, out });
                        let to = if accumulate { partial } else { sums };
                        block::copy(engine.size, to, out.transposed(), rows, columns);
                        if accumulate {
                            engine.blend(sums, partial, [engine.factor(1.0); 2], rows, columns);
                        }
                    }
                }
                Method::Depthwise => {
                    let by_tap = self.block(weights, step, column);
                    let of = Channels { channels: columns, by_tap, by_place: sums, accumulate };
                    (loops.sum_taps)(&mut cursor, patches(rows), &of);
                }
            }
        }
    }

    /// # Safety
    /// As for [`Prepared::run`]. The weights are packed, and `scratch` is the worker's own.
    unsafe fn compute(
        &self,
        launch: &Launch,
        index: usize,
        scratch: *mut u8,
        pieces: &mut Vec<Piece>,
    ) {
        let Sliding { ref kernel, ref engine, channels, features, .. } = *self;
        let across = features.div_ceil(self.columns);
        let (band, column) = (index / across / self.groups, index % across * self.columns);
        let group = index / across % self.groups;
        let stage = &self.stages[self.stages.partition_point(|it| it.bands_before <= band) - 1];
        let (phase, row) = (&stage.phase, (band - stage.bands_before) * self.rows);
        let rows = self.rows.min(phase.place_count() - row);
        let columns = self.columns.min(features - column);
        let out = Block::rows(launch.address(kernel.out), self.groups * features);
        let out = out.at(0, group * features + column, engine.stored_size);

        let in_place = phase.is_whole() && engine.narrow.is_none();
        let sums = match in_place {
            true => out.at(row, 0, engine.size),
            false => Block::rows(scratch.wrapping_add(self.sums_at), columns),
        };
        let source =
            if kernel.convolution.result == Role::Input { Role::Output } else { Role::Input };
        let source = launch.address(kernel.address(source));
        let weights = launch.shared().wrapping_add(group * self.group_bytes);
        let cursor = phase.cursor(row);
        let task = Task { cursor, source, rows, columns, weights, column, sums, scratch };
        let (shift, joined) = match self.method {
            Method::Depthwise => (column, false),
            _ => (group * channels, true),
        };
        let part = even_part(phase.depth(), MAX_DEPTH, 1);
        for step in (0..phase.depth()).step_by(part) {
            let depth = part.min(phase.depth() - step);
            phase.cut(step..step + depth, shift, joined, pieces);
            let steps = (stage.taps_before * channels + step, depth);
            // SAFETY: the caller's promise.
            unsafe { self.multiply(&task, pieces, steps, step > 0) };
        }

        let (mut cursor, mut row) = (task.cursor, 0);
        while !in_place && row < rows {
            let run = cursor.run(rows - row);
            let to = out.at(cursor.destination(), 0, engine.stored_size);
            let to = Block { row_stride: to.row_stride * phase.step() as isize, ..to };
            // SAFETY: the caller's promise; tasks write separate elements. No staging is needed.
            unsafe { engine.store(to, sums.at(row, 0, engine.size), run, columns, scratch) };
            cursor.advance(run);
            row += run;
        }
    }
}

impl Prepared for Sliding {
    fn needs(&self) -> Needs {
        self.needs
    }

    fn footprint(&self) -> usize {
        size_of_val(self) + size_of_val(&self.stages[..])
    }

    unsafe fn run(&self, launch: &Launch) {
        let Convolve { ref convolution, out, .. } = self.kernel;
        let reached: usize = self.stages.iter().map(|stage| stage.phase.place_count()).sum();
        if reached < convolution.batch * convolution.places(convolution.result) {
            let bytes = convolution.elements(convolution.result) * self.engine.stored_size;
            // SAFETY: the caller's promise.
            unsafe { launch.address(out).write_bytes(0, bytes) };
        }
        if reached == 0 {
            return;
        }
        launch.share_runs(self.groups * self.taps, |scratch, runs| {
            for index in runs.flatten() {
                let staging = scratch.wrapping_add(self.staging_at);
                // SAFETY: the caller's promise.
                unsafe { self.pack(launch, index / self.taps, index % self.taps, staging) };
            }
        });
        let count = self.bands * self.groups * self.features.div_ceil(self.columns);
        launch.share(count, |scratch, tasks| {
            let mut pieces = Vec::new();
            // SAFETY: the caller's promise.
            tasks.for_each(|task| unsafe { self.compute(launch, task, scratch, &mut pieces) });
        });
    }
}
