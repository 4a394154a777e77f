//! One thread's run of a schedule.

use super::Interpreter;
use super::grid::{RUN, TILE, TileView};
use super::iota::coordinates;
use super::panels::Corner;
use super::prefetch::RangePrefetcher;
use super::schedule::{Instruction, Opcode, StepRange};
use crate::block::{self, Block};
use crate::launch::Launch;
use crate::layout::Tile;
use crate::reduce::Reducer;
use crate::simd::prefetch;
use std::cell::Cell;
use std::mem::MaybeUninit;
use weir_ir::kernel::{Extent, Level};

/// With this many short streams, as a loop's step has, the hardware prefetcher is of little help.
const MANY_STREAMS: usize = 8;
/// A plane with fewer columns is not reduced by itself.
const NARROW: usize = 16;

pub struct Worker<'a> {
    kernel: &'a Interpreter,
    launch: &'a Launch<'a>,
    /// It starts with a table of where each node's elements are now: in its register, or in
    /// memory that needed no copy.
    scratch: *mut u8,
    panels: *mut u8,
    /// The panel that those hold.
    filled: Cell<Option<Corner>>,
    partials: *mut u8,
    /// The strip for which [`Worker::enter`] last ran.
    entered: Cell<Option<usize>>,
    /// With a [period](super::grid::Grid::period), the one that the setup last ran in, and the length
    /// of that tile.
    set_up: Cell<Option<(usize, usize)>>,
    prefetcher: RangePrefetcher,
}

/// Where a tile stands in a reduction that takes several tiles.
#[derive(Clone, Copy, Default)]
struct Share {
    /// The element at which its group's partial result starts.
    partial: usize,
    opens: bool,
    /// If it is its group's last tile, the number of rows in the first.
    closes: Option<usize>,
}

impl<'a> Worker<'a> {
    /// # Safety
    /// The launch is valid for the kernel, and `scratch` is this worker's own. No two workers are
    /// given the same tile, group or strip to finish.
    pub unsafe fn new(kernel: &'a Interpreter, launch: &'a Launch, scratch: *mut u8) -> Self {
        let panels = scratch.wrapping_add(kernel.schedule.scratch_bytes);
        let own_partials = panels.wrapping_add(kernel.panels.as_ref().map_or(0, |it| it.bytes));
        let partials = if kernel.splits { launch.shared() } else { own_partials };
        let (filled, entered, set_up, prefetcher) = Default::default();
        let worker = Worker {
            kernel,
            launch,
            scratch,
            panels,
            filled,
            partials,
            entered,
            set_up,
            prefetcher,
        };
        worker.run(&kernel.schedule.setup, &kernel.grid.first(), Share::default());
        worker
    }

    /// Runs a tile that stands alone.
    pub fn tile(&self, tile: usize) {
        let Interpreter { grid, schedule, .. } = self.kernel;
        let place = grid.tile(tile);
        if let Some(period) = grid.period.filter(|_| !schedule.setup.is_empty()) {
            let Tile { start, length } = place.elements;
            let within = (start % period + length <= period).then_some((start / period, length));
            if self.set_up.replace(within) != within || within.is_none() {
                self.run(&schedule.setup, &place, Share::default());
            }
        }
        self.prefetch_after(place.elements, schedule.main.len());
        if !self.kernel.prefetches && self.kernel.streams.len() >= MANY_STREAMS {
            self.prefetch_now(place.elements);
        }
        self.run(&schedule.main, &place, Share::default());
    }

    /// Runs a whole strip.
    pub fn strip(&self, strip: usize) {
        let Interpreter { grid, schedule, .. } = self.kernel;
        if schedule.passes.len() > 1 {
            let steps: usize = schedule.passes.iter().map(|pass| pass.tiles.len()).sum();
            let length = grid.extent.reduced;
            self.prefetch_after(Tile::run(strip * length, length), steps * grid.groups());
        }
        self.enter(strip);
        for pass in 0..schedule.passes.len() {
            (0..grid.groups()).for_each(|group| self.group(strip, group, pass));
            self.finish(strip, pass);
        }
    }

    /// Prefetches, during the next `steps`, the run that follows this one.
    #[inline]
    fn prefetch_after(&self, run: Tile, steps: usize) {
        if self.kernel.prefetches {
            let next = Tile { start: run.start + run.length, ..run };
            let next = self.kernel.panels.as_ref().map_or(next, |panels| panels.after(run));
            let ranges = self.kernel.streams.iter().rev().filter(|stream| stream.flows).filter_map(
                |stream| {
                    let offset = stream.layout.in_place(next)? * stream.size as isize;
                    Some((
                        self.launch.address(stream.address).wrapping_offset(offset),
                        next.length * stream.size,
                    ))
                },
            );
            self.prefetcher.plan(ranges, steps);
        }
    }

    /// Asks for all of a tile's memory at once, so that its streams' misses overlap.
    fn prefetch_now(&self, tile: Tile) {
        for stream in self.kernel.streams.iter().filter(|stream| stream.flows) {
            let memory = self.launch.address(stream.address);
            stream.layout.runs(tile, |run, offset, stride| {
                let start = memory.wrapping_offset(offset * stream.size as isize);
                let bytes = if stride == 1 { run.len() * stream.size } else { 0 };
                (0..bytes).step_by(64).for_each(|at| prefetch(start.wrapping_add(at)));
            });
        }
    }

    pub fn enter(&self, strip: usize) {
        if self.entered.replace(Some(strip)) != Some(strip) {
            let place = self.kernel.grid.in_strip(strip, 0);
            self.run(&self.kernel.schedule.main, &place, Share::default());
        }
    }

    pub fn group(&self, strip: usize, group: usize, pass: usize) {
        let Interpreter { grid, schedule, .. } = self.kernel;
        let tiles = grid.group(group);
        let Extent { reduced: rows, inner: width, .. } = grid.in_strip(strip, tiles.start).shape;
        let partial = self.first_partial(strip) + grid.partials_before(group) * width;
        for down in tiles.clone() {
            let closes = (down + 1 == tiles.end).then_some(rows);
            let share = Share { partial, opens: down == tiles.start, closes };
            let (step_range, place) = (&schedule.passes[pass].tiles, grid.in_strip(strip, down));
            if schedule.passes.len() == 1 && place.shape.inner == grid.extent.inner {
                self.prefetch_after(place.elements, step_range.len());
            }
            self.run(step_range, &place, share);
        }
    }

    /// Follows all of a strip's groups in a pass.
    pub fn finish(&self, strip: usize, pass: usize) {
        let Interpreter { grid, schedule, .. } = self.kernel;
        let share = Share { partial: self.first_partial(strip), ..Share::default() };
        self.run(&schedule.passes[pass].after, &grid.in_strip(strip, 0), share);
    }

    fn first_partial(&self, strip: usize) -> usize {
        let Interpreter { grid, splits, .. } = self.kernel;
        if *splits { strip * grid.partials() * grid.tile_columns } else { 0 }
    }

    fn run(&self, step_range: &StepRange, place: &TileView, share: Share) {
        let table = self.scratch.cast::<*mut u8>();
        for step in &self.kernel.schedule.steps[step_range.clone()] {
            self.prefetcher.step();
            // SAFETY: the promise made to `new`; the schedule has each step follow those that it
            // reads, and gives it a register of its own that is large enough.
            unsafe { *table.add(step.node as usize) = self.step(step, place, share) };
        }
    }

    /// Runs a step, and returns where its node's elements are.
    #[inline(always)]
    unsafe fn step(&self, step: &Instruction, place: &TileView, share: Share) -> *mut u8 {
        let size = usize::from(step.size);
        let tile = match step.level {
            Level::Element => place.elements,
            Level::Row => place.rows,
            Level::Uniform => Tile::run(place.elements.start, 1),
        };
        let along = if step.spans_passes { place.along * size } else { 0 };
        let register = self.scratch.wrapping_add(step.register + along);
        let partial = |number: u32| {
            let offset = number as usize * self.kernel.partial_bytes + share.partial * size;
            self.partials.wrapping_add(offset)
        };
        let stream = |stream: u32| {
            let stream = &self.kernel.streams[stream as usize];
            let memory = self.launch.address(stream.address);
            let in_place = stream.layout.in_place(tile);
            (&stream.layout, memory, in_place.map(|at| memory.wrapping_offset(at * size as isize)))
        };
        // SAFETY: as in `run`.
        unsafe {
            let operand =
                |index: usize| *self.scratch.cast::<*mut u8>().add(step.operands[index] as usize);
            match step.action {
                Opcode::Map(body) => {
                    body(register, operand(0), operand(1), operand(2), tile.length)
                }
                Opcode::MapInto(body, to) => {
                    let out = stream(to).2.unwrap_or(register);
                    body(out, operand(0), operand(1), operand(2), tile.length);
                    return out;
                }
                Opcode::Arg(arg) => {
                    return (&raw const self.launch.args[arg as usize]) as *mut u8;
                }
                Opcode::Load(from) => match stream(from) {
                    (_, memory, Some(elements)) if !self.overwrites(memory) => return elements,
                    (_, _, Some(elements)) => {
                        block::copy_bytes(register, elements, tile.length * size)
                    }
                    (layout, memory, None) => match self.in_panel(from, tile) {
                        Some(elements) => return elements,
                        None => layout.load(size, register, memory, tile),
                    },
                },
                Opcode::Store(to) => {
                    match stream(to) {
                        (_, _, Some(out)) if out == operand(0) => {}
                        (_, _, Some(out)) => block::copy_bytes(out, operand(0), tile.length * size),
                        (layout, memory, None) => layout.store(size, operand(0), memory, tile),
                    }
                    return operand(0);
                }
                Opcode::Coordinate(of) => coordinates(stream(of).0, size, register, tile),
                Opcode::Threshold(of, threshold) => {
                    threshold.fill(stream(of).0, operand(0).cast::<i32>().read(), register, tile)
                }
                Opcode::Spread(Level::Row) => spread(size, register, operand(0), place.shape),
                Opcode::Spread(_) => {
                    let shape = Extent { outer: 1, reduced: tile.length, inner: 1 };
                    spread(size, register, operand(0), shape);
                }
                Opcode::Recall => {}
                Opcode::Reduce(reducer) => reduce(reducer, size, register, operand(0), place.shape),
                Opcode::Accumulate(reducer, number) => {
                    let (partial, width) = (partial(number), place.shape.inner);
                    if self.kernel.grid.extent.inner == 1 {
                        let reduce =
                            if self.kernel.grid.transposed { reduce_runs } else { reduce_chunks };
                        reduce(reducer, size, partial, operand(0), tile.length);
                        return register;
                    }
                    match share.opens {
                        true => block::copy_bytes(register, operand(0), tile.length * size),
                        false => (reducer.absorb)(register, operand(0), 1, tile.length),
                    }
                    if let Some(rows) = share.closes {
                        reducer.fold(size, register, rows, width);
                        partial.copy_from_nonoverlapping(register, width * size);
                    }
                }
                Opcode::Total(reducer, number) => {
                    reducer.fold(size, partial(number), self.kernel.grid.partials(), tile.length);
                    return partial(number);
                }
            }
        }
        register
    }

    /// Where a stream's tile lies in a panel, which is filled if it is not the last one used.
    fn in_panel(&self, stream: u32, tile: Tile) -> Option<*mut u8> {
        let Interpreter { streams, panels, .. } = self.kernel;
        let (stream, panels) = (&streams[stream as usize], panels.as_ref()?);
        let (own, (corner, start)) = (stream.crossing?.panel, panels.find(tile)?);
        if self.filled.replace(Some(corner)) != Some(corner) {
            for (stream, crossing) in streams.iter().filter_map(|it| Some((it, it.crossing?))) {
                let from = (stream, self.launch.address(stream.address), crossing.stride);
                // SAFETY: the promise made to `new`.
                unsafe { panels.fill(self.panels.add(crossing.panel), from, corner) };
            }
        }
        Some(self.panels.wrapping_add(own + start * stream.size))
    }

    /// Whether the kernel stores to this address, so that what it loads from there needs a copy.
    fn overwrites(&self, memory: *mut u8) -> bool {
        let mut stores = self.kernel.streams.iter().rev().take_while(|stream| stream.stored);
        stores.any(|stream| self.launch.address(stream.address) == memory)
    }
}

/// Repeats each row's value along the row.
unsafe fn spread(size: usize, out: *mut u8, values: *mut u8, shape: Extent) {
    let Extent { outer, reduced, inner } = shape;
    // SAFETY: the registers hold `shape`'s elements and its rows.
    unsafe {
        if inner == 1 {
            return block::copy(
                size,
                Block::rows(out, reduced),
                Block::new(values, 1, 0),
                outer,
                reduced,
            );
        }
        let to = (Block::rows(out, inner), (reduced * inner) as isize);
        let from = (Block::rows(values, 0), inner as isize);
        block::copy_planes(size, to, from, [outer, reduced, inner]);
    }
}

unsafe fn reduce(reducer: Reducer, size: usize, out: *mut u8, from: *mut u8, shape: Extent) {
    let Extent { outer, reduced, inner } = shape;
    // SAFETY: the registers hold `shape`'s rows and its elements.
    unsafe {
        if inner == 1 {
            return (reducer.rows)(out, from, outer, reduced);
        }
        if inner < NARROW && outer > 1 {
            return reduce_narrow_planes(reducer, size, out, from, shape);
        }
        block::copy(
            size,
            Block::rows(out, inner),
            Block::rows(from, reduced * inner),
            outer,
            inner,
        );
        for plane in 0..outer {
            let rest = from.add((plane * reduced + 1) * inner * size);
            (reducer.absorb)(out.add(plane * inner * size), rest, reduced - 1, inner);
        }
    }
}

/// A tile on the stack. Vectors that straddle cache lines are slow to store and to load back.
#[repr(align(64))]
struct Lines(MaybeUninit<[u64; TILE]>);

/// Reduces the columns of planes that are too narrow to fill vectors, by laying many side by side.
unsafe fn reduce_narrow_planes(
    reducer: Reducer,
    size: usize,
    out: *mut u8,
    from: *mut u8,
    Extent { outer, reduced, inner }: Extent,
) {
    let mut buffer = Lines(MaybeUninit::uninit());
    let (wide, plane) = (buffer.0.as_mut_ptr().cast::<u8>(), reduced * inner);
    for first in (0..outer).step_by(TILE / plane) {
        let count = (TILE / plane).min(outer - first);
        let width = count * inner;
        // SAFETY: the registers hold these planes and their results, and the buffer has room.
        unsafe {
            let planes = (Block::rows(from.add(first * plane * size), inner), plane as isize);
            let to = (Block::rows(wide, width), inner as isize);
            block::copy_planes(size, to, planes, [count, reduced, inner]);
            (reducer.absorb)(wide, wide.add(width * size), reduced - 1, width);
            block::copy_bytes(out.add(first * inner * size), wide, width * size);
        }
    }
}

/// Reduces each chunk of a part of a long row.
unsafe fn reduce_chunks(reducer: Reducer, size: usize, out: *mut u8, from: *mut u8, length: usize) {
    let (whole, rest) = (length / TILE, length % TILE);
    // SAFETY: `from` holds `length` elements, and `out` has room for a result for each chunk.
    unsafe {
        (reducer.rows)(out, from, whole, TILE);
        if rest > 0 {
            (reducer.rows)(
                out.add(whole * size),
                from.add(whole * TILE * reducer.element_size),
                1,
                rest,
            );
        }
    }
}

/// Reduces part of a contiguous column in the order of a strided one: sequentially within each
/// [`RUN`]. Many runs are transposed and interleaved, so that this vectorizes.
unsafe fn reduce_runs(reducer: Reducer, size: usize, out: *mut u8, from: *mut u8, length: usize) {
    let mut buffer = Lines(MaybeUninit::uninit());
    let (steps, whole) = (buffer.0.as_mut_ptr().cast::<u8>(), length / RUN);
    let reduce = |first: usize, count: usize, length: usize| {
        let runs = Block::rows(from, RUN).at(first, 0, reducer.element_size);
        // SAFETY: `from` holds these runs, the buffer has room for them, and `out` for their
        // results.
        unsafe {
            let turned = Block::rows(steps, count);
            block::copy(reducer.element_size, turned, runs.transposed(), length, count);
            if let Some(columns) = reducer.columns {
                return columns(out.add(first * size), steps, length, count);
            }
            (reducer.absorb)(steps, steps.add(count * size), length - 1, count);
            block::copy_bytes(out.add(first * size), steps, count * size);
        }
    };
    (0..whole)
        .step_by(TILE / RUN)
        .for_each(|first| reduce(first, (whole - first).min(TILE / RUN), RUN));
    if whole * RUN < length {
        reduce(whole, 1, length % RUN);
    }
}
