//! Runs a product's epilogue on each block of the result as it is finished, while that is in cache.
//!
//! The loops and their order are the [interpreter](super)'s, and so are the bits. Only the tiles
//! differ: they are rectangles of the block, where the interpreter's are runs of the whole matrix.

use super::graph::{LoopGraph, MemoryStream};
use super::grid::{Grid, TILE};
use super::iota::{self, coordinates};
use super::schedule::{Instruction, Opcode, Schedule, StepRange};
use crate::block::{self, Block};
use crate::launch::{Launch, Needs, aligned};
use crate::layout::Tile;
use crate::prefetch::BlockPrefetcher;
use crate::simd::prefetch_value;
use smallvec::SmallVec;
use std::cell::Cell;
use weir_ir::Result;
use weir_ir::kernel::{Access, Arg, Fused, Level, Op};

/// Narrower blocks are taken several rows at a time, though that may take copies.
const LONG_ROW: usize = 192;
/// The stream of the product, which is the first to be loaded.
const PRODUCT: usize = 0;

pub struct Epilogue {
    streams: Vec<MemoryStream>,
    /// Each stream's strides, along the rows and the columns.
    strides: Vec<[isize; 2]>,
    schedule: Schedule,
    /// The columns of the whole matrix.
    columns: usize,
    /// Where the product is stored as it is, if it is. That is left to the producer, whose `out`
    /// this must be.
    pub kept_product: Option<Arg>,
    /// About how many cycles it takes in all.
    pub cycles: usize,
    /// Where its registers start in a worker's scratch memory.
    scratch_at: usize,
}

impl Epilogue {
    /// See [`weir_ir::kernel::WithEpilogue::epilogue`].
    pub fn new(mut kernel: Fused) -> Result<Epilogue> {
        let kept_product = take_plain_store(&mut kernel);
        iota::fold(&mut kernel);
        let (grid, columns) = (Grid::of_blocks(), kernel.dims[1]);
        let graph = LoopGraph::new(&kernel, &grid)?;
        let schedule = Schedule::new(&graph, &grid, false);
        let cycles = kernel.extent().elements().saturating_mul(graph.cost()) / 8;
        let strides = graph.streams.iter().map(|it| [columns, 1].map(|at| it.layout.offset(at)));
        let (strides, streams) = (strides.collect(), graph.streams);
        Ok(Epilogue { streams, strides, schedule, columns, kept_product, cycles, scratch_at: 0 })
    }

    /// Adds its registers to what its producer needs.
    pub fn reserve(&mut self, needs: &mut Needs) {
        self.scratch_at = aligned(needs.private);
        needs.private = self.scratch_at + self.schedule.scratch_bytes;
    }

    pub fn footprint(&self) -> usize {
        size_of_val(&self.streams[..]) + size_of_val(&self.schedule.steps[..])
    }

    pub fn prefetch_tables(&self) {
        prefetch_value(&self.streams[..]);
        prefetch_value(&self.strides[..]);
        prefetch_value(&self.schedule.steps[..]);
    }

    /// The rows of a block that fill a tile.
    pub fn tile_rows(columns: usize) -> usize {
        (TILE / columns).max(1)
    }

    /// # Safety
    /// The launch is valid for the epilogue, and `scratch` is this worker's own.
    pub unsafe fn worker<'a>(&'a self, launch: &'a Launch, scratch: *mut u8) -> EpilogueWorker<'a> {
        let scratch = scratch.wrapping_add(self.scratch_at);
        EpilogueWorker { epilogue: self, launch, scratch, set_up: Cell::new(None) }
    }
}

/// Removes a store of the product as a contiguous matrix, and returns its address. The producer
/// writes there before the epilogue runs, so it must not be where a load could be.
fn take_plain_store(kernel: &mut Fused) -> Option<Arg> {
    let (product, others) = kernel.values.split_first()?;
    let Op::Load(Access { dtype, strides, .. }) = &product.op else { return None };
    let is_alike = |it: &Access| it.dtype.size() == dtype.size() && it.strides == *strides;
    let at = kernel.stores.iter().position(|it| it.value == 0 && is_alike(&it.to))?;
    let may_overlap = others.iter().any(|it| matches!(&it.op, Op::Load(from) if is_alike(from)));
    (!may_overlap).then(|| kernel.stores.remove(at).to.address)
}

/// One thread's run of an epilogue.
pub struct EpilogueWorker<'a> {
    epilogue: &'a Epilogue,
    launch: &'a Launch<'a>,
    /// As for [`super::worker::Worker`].
    scratch: *mut u8,
    /// The first column, the height and the width of the tiles for which it holds what is the same
    /// in every row, such as a bias.
    set_up: Cell<Option<[usize; 3]>>,
}

impl EpilogueWorker<'_> {
    /// The start of the matrix.
    pub fn site(&self) -> Site<'_> {
        Site { worker: self, row: 0, column: 0, row_step: 1 }
    }
}

/// Where a block lies in the matrix.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    worker: &'a EpilogueWorker<'a>,
    row: usize,
    column: usize,
    /// The rows of the matrix from one of the block to the next.
    row_step: usize,
}

impl Site<'_> {
    #[inline]
    pub fn at(self, row: usize, column: usize) -> Self {
        Site { row: self.row + row * self.row_step, column: self.column + column, ..self }
    }

    /// The first of every `step` rows.
    pub fn every(self, step: usize) -> Self {
        Site { row_step: self.row_step * step, ..self }
    }

    /// Whether the producer stores the product.
    #[inline]
    pub fn keeps_product(self) -> bool {
        self.worker.epilogue.kept_product.is_some()
    }

    #[inline]
    fn block(self, stream: usize) -> Block {
        let EpilogueWorker { epilogue, launch, .. } = *self.worker;
        let (MemoryStream { address, size, .. }, [down, across]) =
            (&epilogue.streams[stream], epilogue.strides[stream]);
        let whole = Block::new(launch.address(*address), down, across);
        Block {
            row_stride: down * self.row_step as isize,
            ..whole.at(self.row, self.column, *size)
        }
    }

    /// Adds one for each array that the epilogue will read or write a block of.
    pub fn add_prefetchers(
        self,
        to: &mut SmallVec<[BlockPrefetcher; 4]>,
        sizes: [usize; 2],
        turns: usize,
    ) {
        let mut starts = SmallVec::<[*mut u8; 4]>::new();
        for (index, stream) in self.worker.epilogue.streams.iter().enumerate().skip(PRODUCT + 1) {
            if stream.flows && !starts.contains(&self.block(index).start) {
                starts.push(self.block(index).start);
                to.push(BlockPrefetcher::new(self.block(index), sizes, stream.size, turns));
            }
        }
    }

    /// Runs the epilogue on a block of the product, which has contiguous rows.
    ///
    /// # Safety
    /// The block is valid and lies within the matrix, and no other call covers a part of it.
    pub unsafe fn apply(self, product: Block, rows: usize, columns: usize) {
        let epilogue = self.worker.epilogue;
        let is_whole = columns == epilogue.columns && self.row_step == 1;
        let is_dense = is_whole && product.row_stride == columns as isize;
        let height = if is_dense || columns < LONG_ROW { Epilogue::tile_rows(columns) } else { 1 };
        for column in (0..columns).step_by(TILE) {
            let width = TILE.min(columns - column);
            let tile = |row: usize, rows: usize| BlockTile {
                site: self.at(row, column),
                product: product.at(row, column, epilogue.streams[PRODUCT].size),
                sizes: [rows, width],
            };
            let place = Some([self.column + column, height, width]);
            // SAFETY: the caller's promise. The setup stores nothing, and its rows are all the same.
            unsafe {
                if self.worker.set_up.replace(place) != place {
                    tile(0, height).run(&epilogue.schedule.setup);
                }
                for row in (0..rows).step_by(height) {
                    tile(row, height.min(rows - row)).run(&epilogue.schedule.main);
                }
            }
        }
    }
}

/// At most [`TILE`] elements. In a register its rows lie side by side.
struct BlockTile<'a> {
    site: Site<'a>,
    product: Block,
    sizes: [usize; 2],
}

impl BlockTile<'_> {
    unsafe fn run(&self, steps: &StepRange) {
        let EpilogueWorker { epilogue, scratch, .. } = *self.site.worker;
        for step in &epilogue.schedule.steps[steps.clone()] {
            // SAFETY: the promise made to `apply`; the schedule has each step follow those that it
            // reads, and gives it a register of its own that is large enough.
            unsafe { *scratch.cast::<*mut u8>().add(step.node as usize) = self.step(step) };
        }
    }

    /// Runs a step, and returns where its node's elements are.
    #[inline(always)]
    unsafe fn step(&self, step: &Instruction) -> *mut u8 {
        let EpilogueWorker { epilogue, launch, scratch, .. } = *self.site.worker;
        let [rows, columns] = if step.level == Level::Element { self.sizes } else { [1, 1] };
        let (size, count) = (usize::from(step.size), rows * columns);
        let register = scratch.wrapping_add(step.register);
        let block = |stream: u32| match stream as usize {
            PRODUCT => self.product,
            stream => self.site.block(stream),
        };
        let is_dense = |it: Block| {
            count == 1 || it.column_stride == 1 && (rows == 1 || it.row_stride == columns as isize)
        };
        let each_row = |fill: &dyn Fn(*mut u8, Tile)| {
            for index in 0..rows {
                let Site { row, column, .. } = self.site.at(index, 0);
                let run = Tile::run(row * epilogue.columns + column, columns);
                fill(register.wrapping_add(index * columns * size), run);
            }
        };
        let layout = |stream: u32| &epilogue.streams[stream as usize].layout;
        // SAFETY: as in `run`.
        unsafe {
            let operand =
                |index: usize| *scratch.cast::<*mut u8>().add(step.operands[index] as usize);
            let copy = |to, from| block::copy(size, to, from, rows, columns);
            match step.action {
                Opcode::Map(body) => body(register, operand(0), operand(1), operand(2), count),
                Opcode::MapInto(body, to) => {
                    let is_direct = step.level == Level::Element && is_dense(block(to));
                    let out = if is_direct { block(to).start } else { register };
                    body(out, operand(0), operand(1), operand(2), count);
                    return out;
                }
                Opcode::Arg(arg) => return (&raw const launch.args[arg as usize]) as *mut u8,
                Opcode::Load(from) if is_dense(block(from)) && !self.overwrites(from) => {
                    return block(from).start;
                }
                Opcode::Load(from) => copy(Block::rows(register, columns), block(from)),
                Opcode::Store(to) => {
                    if block(to).start != operand(0) {
                        copy(block(to), Block::rows(operand(0), columns));
                    }
                    return operand(0);
                }
                Opcode::Coordinate(of) => {
                    each_row(&|to, run| coordinates(layout(of), size, to, run))
                }
                Opcode::Threshold(of, threshold) => {
                    let scalar = operand(0).cast::<i32>().read();
                    each_row(&|to, run| threshold.fill(layout(of), scalar, to, run));
                }
                Opcode::Spread(_) => {
                    copy(Block::rows(register, columns), Block::new(operand(0), 0, 0))
                }
                Opcode::Recall | Opcode::Reduce(_) | Opcode::Accumulate(..) | Opcode::Total(..) => {
                    unreachable!("an epilogue has no reduction")
                }
            }
        }
        register
    }

    /// Whether a store goes where this stream is, so that what is loaded from it needs a copy.
    fn overwrites(&self, stream: u32) -> bool {
        let EpilogueWorker { epilogue: Epilogue { streams, .. }, launch, .. } = *self.site.worker;
        let memory = launch.address(streams[stream as usize].address);
        let mut stores = streams.iter().rev().take_while(|it| it.stored);
        stream as usize != PRODUCT && stores.any(|it| launch.address(it.address) == memory)
    }
}
