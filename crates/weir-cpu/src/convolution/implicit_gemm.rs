//! Fprop and dgrad as an implicit GEMM: M is the places, N the features, and K a patch.
//!
//! The weights are packed once, with each phase's taps together. A task is some places of a phase
//! by some features of a group. KC follows from the phase alone, since it sets the order of
//! summation.

use super::loops::{Channels, Dots, Loops, Patches};
use super::phase::{Cursor, PatchRun, Phase};
use super::{even_part, is_depthwise, pitch};
use crate::block::Block;
use crate::fused::{Epilogue, Site};
use crate::launch::{Launch, Needs, Prepared, aligned};
use crate::matmul::blas::Blas;
use crate::matmul::micro_kernel::{MR, MicroPanelGemm, NARROW_MR};
use crate::matmul::pack::PackedB;
use crate::prefetch::BlockPrefetcher;
use smallvec::SmallVec;
use weir_ir::convolution::{Convolution, Convolve, Role};

const MAX_KC: usize = 384;
/// The packed weights that each micro-panel of patches is multiplied by. They should stay in L2.
const WEIGHT_BYTES: usize = 192 << 10;
const MAX_COLUMNS: usize = 512;
const MAX_ROWS: usize = 32 * MR;
/// A depthwise task with few channels is taller, so that it has about this many results.
const FLAT_ELEMENTS: usize = 4096;
/// The patches that are gathered together for dot products.
const DOT_ROWS: usize = 16;
/// Short patches are gathered for several micro-panels at once, up to this many elements.
const GATHERED: usize = 3072;

#[derive(Clone, Copy)]
enum ConvMethod {
    /// The GEMM micro-kernel: vectors run across features.
    Gemm,
    /// For too few features to fill a vector. Vectors run along patches, and each feature's weights
    /// are a row.
    Dots,
    /// Vectors run across groups, which count as the features of one. Each tap's weights are a row.
    Depthwise,
}

/// A phase, and what the phases before it take.
struct Stage {
    phase: Phase,
    taps_before: usize,
    row_blocks_before: usize,
}

pub struct ImplicitGemm {
    kernel: Convolve,
    blas: Blas,
    loops: Loops,
    method: ConvMethod,
    stages: Vec<Stage>,
    /// The taps of all phases, and their blocks of `rows` places.
    taps: usize,
    row_blocks: usize,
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
    epilogue: Option<Epilogue>,
    needs: Needs,
}

/// What one worker needs for some places and features.
struct ConvTask<'a> {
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
fn tap_pitch(blas: &Blas, features: usize) -> usize {
    (features + blas.lanes - 1).next_multiple_of(blas.lanes)
}

impl ImplicitGemm {
    pub fn new(kernel: Convolve, blas: Blas, loops: Loops, workers: usize) -> ImplicitGemm {
        let convolution = &kernel.convolution;
        let Convolution { groups, channels, features, .. } = *convolution;
        let (phases, channels, features) = match convolution.result {
            Role::Output => (vec![Phase::forward(convolution)], channels, features),
            _ => (Phase::backward(convolution), features, channels),
        };
        let is_filter = channels * features == 1 && phases.iter().all(|it| it.source_line().1 == 1);
        let largest_patch = phases.iter().map(Phase::patch_size).max().unwrap_or(1);
        let (method, groups, features) = if is_depthwise(convolution) || is_filter {
            (ConvMethod::Depthwise, 1, groups)
        } else if features <= 4 && largest_patch >= 32 * features {
            (ConvMethod::Dots, groups, features)
        } else {
            (ConvMethod::Gemm, groups, features)
        };

        let kc = even_part(largest_patch, MAX_KC, 1);
        let widest = (WEIGHT_BYTES / (kc * blas.size)).min(MAX_COLUMNS);
        let places = phases.iter().map(Phase::place_count).max().unwrap_or(1);
        let mut columns = even_part(features, widest, blas.nr);
        let tallest = match method {
            ConvMethod::Depthwise => MAX_ROWS.max(FLAT_ELEMENTS / features),
            _ => MAX_ROWS,
        };
        let mut rows = even_part(places, tallest, MR);
        let across = groups * phases.len();
        while workers > 1
            && across * places.div_ceil(rows) * features.div_ceil(columns) < 8 * workers
        {
            if rows > 8 * MR {
                rows = (rows / 2).next_multiple_of(MR);
            } else if columns > 4 * blas.nr {
                columns = (columns / 2).next_multiple_of(blas.nr);
            } else {
                break;
            }
        }

        let (mut taps, mut row_blocks) = (0, 0);
        let stages = phases.into_iter().map(|phase| {
            let (taps_before, row_blocks_before) = (taps, row_blocks);
            taps += phase.tap_count();
            row_blocks += phase.place_count().div_ceil(rows);
            Stage { phase, taps_before, row_blocks_before }
        });
        let stages = stages.collect();
        let bytes = |elements: usize| aligned(elements * blas.size);
        let group_bytes = match method {
            ConvMethod::Dots => bytes(taps * channels * features),
            ConvMethod::Depthwise => bytes(taps * tap_pitch(&blas, features)),
            ConvMethod::Gemm => aligned(blas.packed_bytes(taps * channels, features)),
        };
        let sums_at = bytes(DOT_ROWS * pitch(MAX_KC));
        let staging_at = sums_at + bytes(rows * columns);
        let private = staging_at + bytes(MAX_KC * blas.nr);
        let needs = Needs { workers, private, shared: groups * group_bytes };
        ImplicitGemm {
            kernel,
            blas,
            loops,
            method,
            stages,
            taps,
            row_blocks,
            groups,
            channels,
            features,
            rows,
            columns,
            group_bytes,
            sums_at,
            staging_at,
            epilogue: None,
            needs,
        }
    }

    /// Every place of the destination must be in a phase.
    pub fn with_epilogue(mut self, mut epilogue: Epilogue) -> ImplicitGemm {
        self.kernel.out = epilogue.kept_product.unwrap_or(self.kernel.out);
        epilogue.reserve(&mut self.needs);
        ImplicitGemm { epilogue: Some(epilogue), ..self }
    }

    /// A group's packed weights from an offset in K and a feature on, for [`ConvMethod::Gemm`].
    fn panels(&self, weights: *mut u8, step: usize, column: usize) -> PackedB {
        let Blas { size, nr, .. } = self.blas;
        let all = self.blas.packed(weights, self.taps * self.channels);
        PackedB { start: all.panel(column / nr, size).at(step, 0, size).start, ..all }
    }

    /// The same for the other methods, as K by features.
    fn block(&self, weights: *mut u8, step: usize, column: usize) -> Block {
        let all = match self.method {
            ConvMethod::Dots => Block::rows(weights, self.taps * self.channels).transposed(),
            _ => Block::rows(weights, tap_pitch(&self.blas, self.features)),
        };
        all.at(step, column, self.blas.size)
    }

    /// Packs one tap of a group.
    ///
    /// # Safety
    /// As for [`Prepared::run`], and `staging` is the worker's own.
    unsafe fn pack(&self, launch: &Launch, group: usize, tap: usize, staging: *mut u8) {
        let (blas, convolution) = (&self.blas, &self.kernel.convolution);
        let stage = &self.stages[self.stages.partition_point(|it| it.taps_before <= tap) - 1];
        let filter = convolution.places(Role::Weights) * convolution.channels;
        let stored = Block::rows(launch.address(self.kernel.address(Role::Weights)), filter).at(
            group * convolution.features,
            stage.phase.tap(tap - stage.taps_before) * convolution.channels,
            blas.stored_size,
        );
        let sums_features = convolution.result == Role::Input && !is_depthwise(convolution);
        let stored = if sums_features { stored } else { stored.transposed() };
        let weights = launch.shared().wrapping_add(group * self.group_bytes);
        for channel in (0..self.channels).step_by(MAX_KC) {
            let (step, kc) = (tap * self.channels + channel, MAX_KC.min(self.channels - channel));
            let from = stored.at(channel, 0, blas.stored_size);
            // SAFETY: the caller's promise; each tap has rows of its own in the packed weights.
            unsafe {
                match self.method {
                    ConvMethod::Gemm => {
                        let to = self.panels(weights, step, 0);
                        blas.pack(to, from, kc, self.features, staging);
                    }
                    ConvMethod::Dots => {
                        let to = self.block(weights, step, 0).transposed();
                        blas.load(to, from.transposed(), self.features, kc, staging);
                    }
                    ConvMethod::Depthwise => {
                        let (features, mut column) = (self.features, 0);
                        while column < tap_pitch(blas, features) {
                            let left = tap_pitch(blas, features) - column;
                            let count = left.min(features - column % features).min(MAX_COLUMNS);
                            let from = from.at(0, column % features, blas.stored_size);
                            blas.load(self.block(weights, step, column), from, 1, count, staging);
                            column += count;
                        }
                    }
                }
            }
        }
    }

    /// Sums `kc` elements of a task's patches, which meet the packed weights from `step` on.
    ///
    /// # Safety
    /// The task's memory is valid, and the patch runs are of its phase.
    unsafe fn multiply(
        &self,
        task: &ConvTask,
        pieces: &[PatchRun],
        (step, kc): (usize, usize),
        accumulate: bool,
        prefetchers: &[BlockPrefetcher],
    ) {
        let ImplicitGemm { ref blas, ref loops, .. } = *self;
        let ConvTask { source, rows, columns, weights, column, sums, scratch, .. } = *task;
        let (mut cursor, patches) =
            (task.cursor.clone(), |count| Patches { source, pieces, count });
        let gathered = Block::rows(scratch, pitch(kc));
        // SAFETY: the caller's promise; the scratch memory has room for these blocks.
        unsafe {
            match self.method {
                ConvMethod::Gemm => {
                    let b = self.panels(weights, step, column);
                    let fits_narrow = columns <= blas.lanes && rows % NARROW_MR <= MR;
                    let mr = if fits_narrow { NARROW_MR } else { MR };
                    let together = (GATHERED / pitch(kc) / mr).max(1) * mr;
                    let (mut first, mut end) = (0, 0);
                    for row in (0..rows).step_by(mr) {
                        let (rows, out) = (mr.min(rows - row), sums.at(row, 0, blas.size));
                        if row == end {
                            (first, end) = (row, task.rows.min(row + together));
                            (loops.gather)(&mut cursor, patches(end - first), gathered);
                        }
                        let a = gathered.at(row - first, 0, blas.size);
                        let call = MicroPanelGemm {
                            rows,
                            columns,
                            kc,
                            a,
                            b,
                            out,
                            addend: accumulate.then_some(out),
                            prefetchers,
                        };
                        (blas.multiply)(&call);
                    }
                }
                ConvMethod::Dots => {
                    let weights = self.block(weights, step, 0).transposed();
                    for row in (0..rows).step_by(DOT_ROWS) {
                        let (places, sums) = (DOT_ROWS.min(rows - row), sums.at(row, 0, blas.size));
                        (loops.gather)(&mut cursor, patches(places), gathered);
                        let sizes = [places, kc, columns];
                        (loops.dots)(&Dots { patches: gathered, weights, sums, sizes, accumulate });
                    }
                }
                ConvMethod::Depthwise => {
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
        (scratch, site): (*mut u8, Option<Site>),
        pieces: &mut Vec<PatchRun>,
    ) {
        let ImplicitGemm { ref kernel, ref blas, channels, features, .. } = *self;
        let across = features.div_ceil(self.columns);
        let (row_block, column) = (index / across / self.groups, index % across * self.columns);
        let group = index / across % self.groups;
        let stage =
            &self.stages[self.stages.partition_point(|it| it.row_blocks_before <= row_block) - 1];
        let (phase, row) = (&stage.phase, (row_block - stage.row_blocks_before) * self.rows);
        let rows = self.rows.min(phase.place_count() - row);
        let columns = self.columns.min(features - column);
        let out = Block::rows(launch.address(kernel.out), self.groups * features);
        let out = out.at(0, group * features + column, blas.stored_size);

        let site = site.map(|site| site.at(0, group * features + column));

        let in_place =
            phase.is_whole() && blas.narrow.is_none() && site.is_none_or(Site::keeps_product);
        let sums = match in_place {
            true => out.at(row, 0, blas.size),
            false => Block::rows(scratch.wrapping_add(self.sums_at), columns),
        };
        let source =
            if kernel.convolution.result == Role::Input { Role::Output } else { Role::Input };
        let source = launch.address(kernel.address(source));
        let weights = launch.shared().wrapping_add(group * self.group_bytes);
        let cursor = phase.cursor(row);
        let task = ConvTask { cursor, source, rows, columns, weights, column, sums, scratch };
        let (shift, joined) = match self.method {
            ConvMethod::Depthwise => (column, false),
            _ => (group * channels, true),
        };
        let part = even_part(phase.patch_size(), MAX_KC, 1);
        for step in (0..phase.patch_size()).step_by(part) {
            let kc = part.min(phase.patch_size() - step);
            phase.cut(step..step + kc, shift, joined, pieces);
            let steps = (stage.taps_before * channels + step, kc);
            let mut prefetchers = SmallVec::new();
            if let Some(site) = site.filter(|_| phase.is_whole() && step + kc == phase.patch_size())
            {
                let tiles = rows.div_ceil(MR) * columns.div_ceil(blas.nr);
                site.at(row, 0).add_prefetchers(&mut prefetchers, [rows, columns], tiles);
            }
            // SAFETY: the caller's promise.
            unsafe { self.multiply(&task, pieces, steps, step > 0, &prefetchers) };
        }

        let (mut done, step) = (0, if phase.is_whole() { 1 } else { phase.step() });
        while (!in_place || site.is_some()) && done < rows {
            let cursor = phase.cursor(row + done);
            let most = Epilogue::tile_rows(columns).max(MR).min(rows - done);
            let run = if phase.is_whole() { most } else { cursor.run(most) };
            let to = out.at(cursor.destination(), 0, blas.stored_size);
            let to = Block { row_stride: to.row_stride * step as isize, ..to };
            let site = site.map(|site| site.at(cursor.destination(), 0).every(step));
            // SAFETY: the caller's promise; tasks write separate elements. The patches are used up,
            // so their memory is free to stage in.
            unsafe {
                blas.deliver((to, site), sums.at(done, 0, blas.size), [run, columns], scratch)
            };
            done += run;
        }
    }
}

impl Prepared for ImplicitGemm {
    fn needs(&self) -> Needs {
        self.needs
    }

    fn footprint(&self) -> usize {
        let epilogue = self.epilogue.as_ref().map_or(0, Epilogue::footprint);
        size_of_val(self) + size_of_val(&self.stages[..]) + epilogue
    }

    unsafe fn run(&self, launch: &Launch) {
        let Convolve { ref convolution, out, .. } = self.kernel;
        let reached: usize = self.stages.iter().map(|stage| stage.phase.place_count()).sum();
        if reached < convolution.batch * convolution.places(convolution.result) {
            let bytes = convolution.elements(convolution.result) * self.blas.stored_size;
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
        let count = self.row_blocks * self.groups * self.features.div_ceil(self.columns);
        launch.share(count, |scratch, tasks| {
            let mut pieces = Vec::new();
            // SAFETY: the caller's promise.
            unsafe {
                let epilogue = self.epilogue.as_ref().map(|it| it.worker(launch, scratch));
                let site = epilogue.as_ref().map(|it| it.site());
                tasks.for_each(|task| self.compute(launch, task, (scratch, site), &mut pieces));
            }
        });
    }
}
