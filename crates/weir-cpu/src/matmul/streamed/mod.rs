//! Skinny GEMM, which streams the weights past packed rows of `x`: products of a few dozen rows,
//! quantized and gathered products, and `bf16` on dot-product or matrix units.
//!
//! A task is a block of the result. Its worker packs the rows of `x` once ([`rows`]). It then reads
//! the weights in the order of memory, one *sweep* at a time, and prefetches the next meanwhile.
//! Each *piece* of a sweep is decoded once, into L1 if the rows are few ([`panels`], [`codes`]),
//! and multiplied by all the rows ([`tile`]). Lanes are always columns, so no sum depends on the
//! vector's width. Weights that are stored along K are transposed in registers for that.
//!
//! An [`Engine`] is one choice of these functions. All but AMX's give the same bits.

#[cfg(target_arch = "x86_64")]
mod amx;
mod codes;
mod engine;
#[cfg(target_arch = "x86_64")]
mod pairs;
mod panels;
mod qmv;
mod rows;
mod tile;
mod weights;

use super::blas::Blas;
use super::{Operands, RUN, Sizes};
use crate::block::{self, Block};
use crate::fused::Site;
use crate::launch::aligned;
use crate::prefetch::BlockPrefetcher;
use crate::simd::vectorized;
pub use engine::takes_amx;
use engine::{Engine, EngineKind, Engines};
use panels::PackArgs;
use rows::{CHUNK, PackedRows};
use smallvec::SmallVec;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};
use tile::{Destination, Groups, PANEL, TileArgs};
pub use weights::{Storage, Weights};

/// Up to this many rows, reading the weights takes much of the time.
pub const FEW_ROWS: usize = 32;
/// The most rows in a task.
const MAX_ROWS: usize = 144;
/// The most bytes of packed rows. A longer K is taken in blocks.
const ROWS_BYTES: usize = 5 << 18;
/// Blocks and sweeps along K are multiples of this, and so of any piece or group.
const K_UNIT: usize = 1024;
/// The most of K in a sweep, in elements and in bytes of one column.
const MAX_SWEEP: usize = 8192;
/// The usual size of a decoded piece, and the most that packing writes past its end.
const PIECE_BYTES: usize = 16 << 10;
const SLACK_BYTES: usize = 8 << 10;
/// The rows that are finished together.
const STRIP: usize = 8;

pub struct Streamed {
    storage: Storage,
    engines: Engines,
    n: usize,
    k: usize,
    /// The most rows and columns in a task.
    pub rows: usize,
    pub columns: usize,
    /// Where the worker's [`Buffers`] start. The packed rows come first.
    starts: [usize; 6],
    pub scratch_bytes: usize,
}

#[derive(Clone, Copy)]
struct Buffers {
    rows: *mut u8,
    piece: *mut u8,
    scales: *mut u8,
    biases: *mut u8,
    /// The sums of a run that has not ended, and those of all earlier runs.
    partial: Block,
    totals: Block,
    staging: *mut u8,
}

/// What a worker's scratch memory holds from its last task.
#[derive(Default)]
pub struct Held {
    /// The rows that are packed, and their least exponent.
    rows: Option<((Block, usize, EngineKind), u32)>,
    /// Rows that only the general engine could take.
    refused: Option<Block>,
}

/// Some rows of `x`, and the columns of the weights that they multiply.
struct Task<'a> {
    blas: &'a Blas,
    x: Block,
    out: Block,
    resumes: bool,
    site: Option<Site<'a>>,
    rows: usize,
    weights: &'a Weights,
    columns: Range<usize>,
    buffers: Buffers,
}

impl Task<'_> {
    /// Finishing some columns would otherwise wait for each of these lines.
    fn prefetch_results(&self, columns: &Range<usize>) {
        let (first, sizes) = (columns.start - self.columns.start, [self.rows, columns.len()]);
        let (mut prefetchers, size) = (SmallVec::new(), self.blas.result_size);
        if let Some(site) = self.site {
            site.at(0, first).add_prefetchers(&mut prefetchers, sizes, 1);
        }
        if self.site.is_none_or(Site::keeps_product) {
            prefetchers
                .push(BlockPrefetcher::new(self.out.at(0, first, size), sizes, size, 1).far(true));
        }
        prefetchers.iter().for_each(BlockPrefetcher::step);
    }
}

/// Cuts a range into parts of at most `length`.
fn cut(range: &Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    let part =
        move |start: usize| (start < range.end).then(|| start..range.end.min(start + length));
    std::iter::successors(part(range.start), move |last| part(last.end))
}

impl Streamed {
    /// Plans for `batches` products of up to `m` rows each.
    pub fn new(blas: &Blas, storage: Storage, sizes: Sizes, workers: usize, amx: bool) -> Streamed {
        let Sizes { batches, m, n, k } = sizes;
        let engines = Engines::new(blas.dtype, &storage, amx);
        let mut down = m.div_ceil(MAX_ROWS);
        // A worker reads least if its part of the result is square.
        while m / down >= 2 * FEW_ROWS && m / down > n * batches * down / workers {
            down *= 2;
        }
        let engine = engines.fastest(m.div_ceil(down));
        let rows = m.div_ceil(down).next_multiple_of(engine.tile_rows).min(m);
        let blocks = batches * m.div_ceil(rows);
        // Narrow tasks even out the workers. They must be wide where each packs its rows anew, or
        // reads only a part of each stored row.
        let is_narrow = storage.along_k && workers > 1 && engine.k_block(rows, ROWS_BYTES) >= k;
        let (each, widest) = match rows {
            ..=FEW_ROWS if is_narrow => (if n * k < 1 << 20 { 2 } else { 4 }, 512),
            ..=FEW_ROWS => (1, (4096 / rows).clamp(512, 2048)),
            _ => (if is_narrow { 4 } else { 1 }, 512),
        };
        let across = n.div_ceil(widest).max((each * workers).div_ceil(blocks));
        let across = across.next_multiple_of(workers.div_ceil(blocks));
        let columns = n.div_ceil(across).next_multiple_of(PANEL);

        let padded = engines.all().map(|engine| engine.padded(rows)).fold(rows, usize::max);
        let rows_bytes = padded * k.next_multiple_of(2 * CHUNK) * blas.size;
        let piece = match storage.along_k || rows <= FEW_ROWS {
            true => 2 * PIECE_BYTES,
            false => RUN * (columns.min(RUN) + CHUNK) * blas.size,
        };
        let scales = storage
            .grouped()
            .map_or(0, |group| k.min(MAX_SWEEP) / group.size * PANEL * blas.size + SLACK_BYTES);
        let sums = |rows: usize| rows * (columns + CHUNK) * blas.size;
        let mut end = 0;
        let starts = [
            PackedRows::most_bytes(rows_bytes.min(ROWS_BYTES), rows),
            piece + SLACK_BYTES,
            scales,
            scales,
            sums(rows.min(FEW_ROWS) + 1),
            sums(padded),
        ]
        .map(|bytes| {
            end += aligned(bytes);
            end
        });
        let staging = (sums(2 * STRIP.min(rows)))
            .max(rows::staging_bytes(rows, blas.stored_size))
            .max(PIECE_BYTES + SLACK_BYTES);
        Streamed { storage, engines, n, k, rows, columns, starts, scratch_bytes: end + staging }
    }

    /// Computes some `rows` of a result in the `columns` of one task. `part` starts at the first of
    /// both, and its `b` means nothing.
    ///
    /// # Safety
    /// The operands are valid, `scratch` is the worker's own, and `held` describes it.
    pub unsafe fn run(
        &self,
        blas: &Blas,
        (part, weights): (Operands, &Weights),
        (rows, columns): (usize, Range<usize>),
        scratch: *mut u8,
        held: &mut Held,
    ) {
        let [piece, scales, biases, partial, totals, staging] =
            self.starts.map(|start| scratch.wrapping_add(start));
        let [partial, totals] = [partial, totals].map(|it| Block::rows(it, self.columns + CHUNK));
        let buffers = Buffers { rows: scratch, piece, scales, biases, partial, totals, staging };
        let Operands { a: x, out, resumes, site, .. } = part;
        let task = Task { blas, x, out, resumes, site, rows, weights, columns, buffers };
        // SAFETY: the caller's promise.
        unsafe {
            if held.refused == Some(task.x) || !self.sum(self.engines.fastest(rows), &task, held) {
                held.refused = Some(task.x);
                self.sum(&self.engines.general, &task, held);
            }
            if self.storage.grouped().is_some() {
                self.mend_overflows(&task);
            }
            for strip in cut(&(0..rows), STRIP) {
                let (sums, width) = (totals.at(strip.start, 0, blas.size), task.columns.len());
                part.at(strip.start, 0, blas).finish(blas, sums, strip.len(), width, staging);
            }
        }
    }

    /// Leaves a task's sums in `totals`, unless it meets numbers too small for the engine.
    unsafe fn sum(&self, engine: &Engine, task: &Task, held: &mut Held) -> bool {
        let Task { blas, rows, ref columns, buffers, .. } = *task;
        let (group, piece) = (self.storage.grouped(), self.piece(engine, rows));
        let [sweep_k, sweep_n] = match self.storage.along_k {
            true => [MAX_SWEEP.min(8 * MAX_SWEEP / self.storage.bits) / K_UNIT * K_UNIT, PANEL],
            false => [piece[0], self.columns],
        };
        // SAFETY: the promise made to `run`.
        unsafe {
            if held.rows.is_none() {
                self.prefetch_start(
                    task,
                    [
                        0..self.k.min(sweep_k),
                        columns.start..columns.end.min(columns.start + sweep_n),
                    ],
                );
            }
            let _tiles = engine.start(rows, group);
            for row in (0..engine.padded(rows)).filter(|_| group.is_some()) {
                let width = columns.len().next_multiple_of(PANEL);
                buffers.totals.element::<f32>(row, 0).write_bytes(0, width);
            }
            if task.resumes {
                block::copy(blas.size, buffers.totals, task.out, rows, columns.len());
            }
            for block in cut(&(0..self.k), engine.k_block(rows, ROWS_BYTES)) {
                let from = task.x.at(0, block.start, blas.stored_size);
                let x = engine.packed_rows(buffers.rows, rows, block.len(), group);
                let least = match held.rows {
                    Some((key, least)) if key == (from, rows, engine.kind) => least,
                    _ => engine.rows.pack(x, from, [rows, block.len()], buffers.staging),
                };
                held.rows = Some(((from, rows, engine.kind), least));
                for ns in cut(columns, sweep_n) {
                    if block.end == self.k && rows > STRIP {
                        task.prefetch_results(&ns);
                    }
                    for ks in cut(&block, sweep_k) {
                        let [k, n] = match () {
                            _ if ks.end < block.end => [ks.end, ns.start],
                            _ if ns.end < columns.end => [block.start, ns.end],
                            _ if block.end < self.k => [block.end, columns.start],
                            _ => [0, ns.end],
                        };
                        let next = [k..self.k.min(k + sweep_k), n..self.n.min(n + sweep_n)];
                        let x = engine.rows_from(x, ks.start - block.start, group);
                        if !self.sweep(engine, task, (x, least), [ks, ns.clone()], next, piece) {
                            return false;
                        }
                    }
                }
            }
        }
        true
    }

    /// Nothing has prefetched a worker's first sweep. A small one can arrive while `x` is packed.
    fn prefetch_start(&self, &Task { weights, .. }: &Task, sweep: [Range<usize>; 2]) {
        let region = self.storage.region(sweep);
        let scales = weights.scales.iter().chain(&weights.biases);
        let scales = scales.map(|all| self.storage.scales(all, &region));
        for stored in scales.chain([self.storage.values(weights, &region)]) {
            if stored.rows * stored.row_bytes() <= 2 * PIECE_BYTES {
                stored.prefetcher(1).step();
            }
        }
    }

    /// The most of K and the most columns in a piece.
    fn piece(&self, engine: &Engine, rows: usize) -> [usize; 2] {
        let steps = PIECE_BYTES / (PANEL * engine.size);

        if !self.storage.along_k {
            let short = if rows <= 4 { CHUNK } else { 2 * CHUNK };
            return match rows {
                ..=FEW_ROWS => [short * engine.terms, steps * PANEL / short],
                _ => [RUN, RUN.min(self.columns)],
            };
        }
        let k = match self.storage.grouped() {
            // The micro-kernel decodes, so the piece holds words of packed codes.
            Some(_) if engine.decode.is_none() => steps / 2 * codes::per_word(self.storage.bits),
            None if rows > FEW_ROWS => RUN,
            _ => steps * engine.terms,
        };
        [k, PANEL]
    }

    /// Adds the terms of one sweep, with `x` from its first. The result is as for [`Self::sum`].
    #[inline(always)]
    unsafe fn sweep(
        &self,
        engine: &Engine,
        task: &Task,
        (x, least): (PackedRows, u32),
        [sweep_ks, sweep_ns]: [Range<usize>; 2],
        next: [Range<usize>; 2],
        [piece_k, piece_n]: [usize; 2],
    ) -> bool {
        let Task { rows, weights, ref columns, buffers, .. } = *task;
        let (storage, size) = (&self.storage, engine.size);
        let (group, next) = (storage.grouped(), storage.region(next));
        let chunks = engine.steps(sweep_ks.len()).div_ceil(CHUNK) * sweep_ns.len().div_ceil(PANEL);
        let region = storage.region([sweep_ks.clone(), sweep_ns.clone()]);
        let packing = engine.pack_turns(&storage.values(weights, &region));
        let turns = match engine.kind {
            EngineKind::Qmv => rows * (sweep_ks.len() >> codes::per_word(storage.bits).ilog2()),
            _ => chunks * rows.div_ceil(engine.tile_rows) + packing * usize::from(storage.along_k),
        };
        // Lines on their way to L1 would hold the few buffers that loads of tiles need.
        let prefetcher =
            &storage.values(weights, &next).prefetcher(turns).far(engine.kind == EngineKind::Amx);
        // SAFETY: the promise made to `run`.
        unsafe {
            for (all, to) in [(&weights.scales, buffers.scales), (&weights.biases, buffers.biases)]
            {
                let Some(all) = all else { break };
                let (to, from) = (Block::rows(to, PANEL), storage.scales(all, &region));
                let next = storage.scales(all, &next);
                match engine.pack_scales {
                    Some(pack) => {
                        let prefetcher = next.prefetcher(engine.pack_turns(&from));
                        pack(&PackArgs { to, from, prefetcher: Some(&prefetcher) });
                    }
                    None => next.prefetcher(1).step(),
                }
            }
            for ks in cut(&sweep_ks, piece_k) {
                let (offset, steps) = (ks.start - sweep_ks.start, engine.steps(ks.len()));
                let x = engine.rows_from(x, offset, group);
                for ns in cut(&sweep_ns, piece_n) {
                    let (w, w_least) =
                        self.pack(engine, task, [ks.clone(), ns.clone()], piece_n, prefetcher);
                    if !engine.is_exact_for(least, w_least) {
                        return false;
                    }
                    // Several tiles of rows take one panel after another, which then stays in L1.
                    for part in cut(&ns, if rows > engine.tile_rows { PANEL } else { piece_n }) {
                        let here = |sums: Block| sums.at(0, part.start - columns.start, size);
                        let (totals, partial) = (here(buffers.totals), here(buffers.partial));
                        let out = if let Some(group) = group {
                            let at =
                                |it: *mut u8| it.cast::<f32>().add(group.index(offset) * PANEL);
                            Destination::Groups(Groups {
                                steps: engine.steps(group.size),
                                scales: at(buffers.scales),
                                biases: weights.biases.map(|_| at(buffers.biases)),
                                totals,
                                staging: buffers.staging,
                            })
                        } else {
                            self.run_output(engine, &ks, task.resumes, [totals, partial])
                        };
                        let (w, columns) = (w.at(0, part.start - ns.start, size), part.len());
                        (engine.multiply)(&TileArgs {
                            rows,
                            columns,
                            steps,
                            x,
                            w,
                            bits: storage.bits,
                            out,
                            prefetcher,
                        });
                    }
                }
            }
        }
        true
    }

    /// Where the chain for a range of K starts and ends. AMX has a single run.
    fn run_output(
        &self,
        engine: &Engine,
        ks: &Range<usize>,
        resumes: bool,
        [totals, partial]: [Block; 2],
    ) -> Destination {
        if engine.kind == EngineKind::Amx || ks.start < RUN && !resumes {
            return Destination::Run {
                start: (ks.start > 0 || resumes).then_some(totals),
                to: totals,
                adds: false,
            };
        }
        let ends = ks.end.is_multiple_of(RUN) || ks.end == self.k;
        let start = (!ks.start.is_multiple_of(RUN)).then_some(partial);
        Destination::Run { start, to: if ends { totals } else { partial }, adds: ends }
    }

    /// Gives a piece as the engine multiplies it, and its least exponent.
    #[inline(always)]
    unsafe fn pack(
        &self,
        engine: &Engine,
        &Task { blas, weights, buffers, .. }: &Task,
        [ks, ns]: [Range<usize>; 2],
        piece_n: usize,
        prefetcher: &BlockPrefetcher,
    ) -> (Block, u32) {
        let (storage, [k, n]) = (&self.storage, [ks.len(), ns.len()]);
        let region = storage.region([ks, ns]);
        let to = Block::rows(buffers.piece, if storage.along_k { PANEL } else { piece_n + CHUNK });
        let from = storage.values(weights, &region);
        let prefetcher = Some(prefetcher).filter(|_| engine.kind != EngineKind::Qmv);
        // SAFETY: the promise made to `run`.
        unsafe {
            if let Some(pack) = engine.pack {
                let Some(decode) = engine.decode else {
                    return (to, pack(&PackArgs { to, from, prefetcher }));
                };
                let least =
                    pack(&PackArgs { to: Block::rows(buffers.staging, PANEL), from, prefetcher });
                decode(to.start.cast(), buffers.staging.cast(), k, storage.bits);
                return (to, least);
            }
            for step in (0..k).filter(|_| !n.is_multiple_of(PANEL)) {
                to.at(step, n, blas.size).start.write_bytes(0, (PANEL - n % PANEL) * blas.size);
            }
            match self.engines.dequantize {
                Some(dequantize) => dequantize(to, storage, weights, &region),
                None if storage.along_k => {
                    blas.load(to, from.elements().transposed(), k, n, buffers.staging)
                }
                None => blas.load(to, from.elements(), k, n, buffers.staging),
            }
        }
        (to, 0)
    }

    /// Summing codes and biases apart can overflow where the weights themselves would not, and
    /// turns an infinite `x` into NaN. Such results are summed again, from dequantized weights.
    unsafe fn mend_overflows(&self, task: &Task) {
        let Task { blas, weights, ref columns, buffers: Buffers { totals, staging, .. }, .. } =
            *task;
        let Some(dequantize) = self.engines.dequantize else { return };
        let [x, w] = [0, 4 * RUN].map(|at| Block::rows(staging.wrapping_add(at), RUN));
        // SAFETY: the promise made to `run`. Contiguous rows need no staging.
        unsafe {
            let floats = |it: Block, count| from_raw_parts(it.start.cast::<f32>(), count);
            for row in 0..task.rows {
                let sums = from_raw_parts_mut(totals.element::<f32>(row, 0), columns.len());
                let load = |ks: &Range<usize>| {
                    blas.load(x, task.x.at(row, ks.start, blas.stored_size), 1, ks.len(), staging);
                    floats(x, ks.len())
                };
                let are_finite = vectorized(
                    #[inline(always)]
                    || sums.iter().fold(true, |all, sum| all & sum.is_finite()),
                );
                let all_k = 0..self.k;
                if are_finite || cut(&all_k, RUN).any(|ks| load(&ks).iter().any(|x| x.is_nan())) {
                    continue;
                }
                for (column, sum) in columns.clone().zip(sums).filter(|(_, it)| !it.is_finite()) {
                    let mut lanes = [0.0; 8];
                    for ks in cut(&all_k, RUN) {
                        let (x, region) =
                            (load(&ks), self.storage.region([ks, column..column + 1]));
                        dequantize(w, &self.storage, weights, &region);
                        for (x, w) in x.chunks_exact(8).zip(floats(w, x.len()).chunks_exact(8)) {
                            (0..8).for_each(|at| lanes[at] += f64::from(x[at]) * f64::from(w[at]));
                        }
                        if lanes.iter().any(|lane| lane.is_nan()) {
                            break;
                        }
                    }
                    *sum = lanes.iter().sum::<f64>() as f32;
                }
            }
        }
    }
}
