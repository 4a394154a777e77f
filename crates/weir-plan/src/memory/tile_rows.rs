//! Row tiling: a very wide product, such as a language model's logits, is made and used up a few rows
//! at a time, so that it is never in memory whole.
//!
//! The kernels that touch it form a *chain*, which runs once for each tile. Rows do not depend on their
//! batch, so that changes no bits. The exception is the weights' gradient, which sums over the rows.
//! So a product of that shape is summed tile by tile whether or not it is in a chain.

use crate::layout::{BufferId, Offset};
use crate::plan::ArgSource;
use crate::program::{Buffer, BufferOrigin, Program, Step};
use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};
use std::collections::VecDeque;
use std::ops::Range;
use weir_ir::kernel::{Access, Addend, Arg, Kernel, Level, MatMul, Op};
use weir_ir::rewrite::Builder;
use weir_ir::shape::element_count;
use weir_ir::{DType, RowTiling};

/// Tiles start at multiples of this, and are no shorter. A long row then has enough others for
/// `allows_stages`, and a CPU's sum over the rows is cut between its runs, which keeps its bits.
const ROW_UNIT: usize = 256;
/// Short rows make taller tiles, so that the smallest tiled product has about this many at most.
const MAX_TILES: usize = 16;
/// How many steps after a product are searched for its chain.
const HORIZON: usize = 64;
const ONE: u64 = 1f64.to_bits();

pub(crate) fn tile_rows(program: &mut Program, tiling: Option<RowTiling>) {
    let Some(tiling) = tiling else { return };
    let is_tiled = |step: &Step| seed(step, tiling).or(gradient(step, tiling)).is_some();
    if !program.steps.iter().any(is_tiled) {
        return;
    }
    let mut waiting = VecDeque::from(std::mem::take(&mut program.steps));
    while let Some(step) = waiting.front() {
        match seed(step, tiling).and_then(|tiles| Chain::find(program, &waiting, tiles, tiling)) {
            Some(chain) => chain.take_from(&mut waiting, program, tiling),
            None => waiting.pop_front().into_iter().for_each(|it| push_alone(program, it, tiling)),
        }
    }
}

/// Adds a step that is in no chain.
fn push_alone(program: &mut Program, step: Step, tiling: RowTiling) {
    match gradient(&step, tiling) {
        Some(tiles) => Chain::new(tiles).push_tiles(program, vec![step]),
        None => program.steps.push(step),
    }
}

/// How a product's rows are cut.
#[derive(Clone, Copy, PartialEq)]
struct Tiles {
    rows: usize,
    /// The most rows in a tile.
    height: usize,
}

impl Tiles {
    /// None unless the product is large and wide.
    fn of(tiling: RowTiling, [rows, wide, narrow]: [usize; 3], dtype: DType) -> Option<Tiles> {
        let row_bytes = wide * dtype.size();
        let height = (tiling.min_bytes / MAX_TILES).div_ceil(row_bytes).max(1);
        let height = height.next_multiple_of(tiling.rows);
        let is_large = rows >= 2 * height && rows.saturating_mul(row_bytes) >= tiling.min_bytes;
        (is_large && wide >= RowTiling::MIN_ASPECT * narrow).then_some(Tiles { rows, height })
    }

    /// The last is among the tallest, since its last unit may be short.
    fn ranges(self) -> impl Iterator<Item = Range<usize>> {
        let [count, units] = [self.height, ROW_UNIT].map(|it| self.rows.div_ceil(it));
        let start = move |tile: usize| self.rows.min(tile * units / count * ROW_UNIT);
        (0..count).map(move |tile| start(tile)..start(tile + 1))
    }
}

fn sums_rows(kernel: &Kernel) -> Option<&MatMul> {
    let Kernel::MatMul(matmul) = kernel else { return None };
    (matmul.a.strides.last() != Some(&1)).then_some(matmul)
}

/// The tiles of a product that is worth a chain.
fn seed(step: &Step, tiling: RowTiling) -> Option<Tiles> {
    let (sizes, dtype) = match &step.kernel {
        Kernel::MatMul(it) if sums_rows(&step.kernel).is_none() => ([it.m, it.n, it.k], it.dtype),
        Kernel::GatherMatMul(it) => ([it.m, it.n, it.k], it.x.dtype),
        _ => return None,
    };
    Tiles::of(tiling, sizes, dtype)
}

/// The tiles that the gradient of such a product's weights sums over. Sums that are kept in a wider
/// dtype between tiles must not take back what tiling spares.
fn gradient(step: &Step, tiling: RowTiling) -> Option<Tiles> {
    let &MatMul { ref batch, m, n, k, dtype, ref addend, .. } = sums_rows(&step.kernel)?;
    let tiles = Tiles::of(tiling, [k, m.max(n), m.min(n)], dtype)?;
    let pays = dtype == dtype.accumulator() || k >= 2 * (tiles.height + m.min(n));
    (element_count(batch) == 1 && addend.is_none() && pays).then_some(tiles)
}

/// An address in a kernel, and how it moves with the rows. Both lengths are in elements.
struct RowAccess<'a> {
    address: &'a mut Arg,
    stride: isize,
    /// From a row's first element to its last, if none lies before the first.
    reach: Option<isize>,
}

fn reach(dims: &[usize], strides: &[isize]) -> Option<isize> {
    let steps = dims.iter().zip(strides).map(|(&length, &stride)| (length as isize - 1) * stride);
    steps.map(|step| (step >= 0).then_some(step)).sum()
}

/// A length that is a multiple of `rows`, and the accesses that go with it.
fn row_accesses(kernel: &mut Kernel, rows: usize) -> Option<(&mut usize, Vec<RowAccess<'_>>)> {
    /// `along` is the axis of a matrix that has the rows.
    fn of_matrix(access: &mut Access, along: usize, width: usize) -> RowAccess<'_> {
        let strides = &access.strides[access.strides.len() - 2..];
        let reach = reach(&[width], &[strides[1 - along]]);
        RowAccess { stride: strides[along], reach, address: &mut access.address }
    }
    fn dense(address: &mut Arg, width: usize) -> RowAccess<'_> {
        RowAccess { address, stride: width as isize, reach: Some(width as isize - 1) }
    }
    fn fixed(address: &mut Arg) -> RowAccess<'_> {
        RowAccess { address, stride: 0, reach: None }
    }
    let is_gradient = sums_rows(kernel).is_some();
    match kernel {
        Kernel::MatMul(MatMul { batch, m, n, k, a, b, addend, out, .. }) => {
            if element_count(batch) > 1 {
                return None;
            } else if is_gradient {
                return (*k == rows).then(|| (k, vec![of_matrix(a, 1, *m), of_matrix(b, 0, *n)]));
            }
            let mut accesses = vec![of_matrix(a, 0, *k), fixed(&mut b.address), dense(out, *n)];
            accesses.extend(addend.as_mut().map(|addend| of_matrix(&mut addend.c, 0, *n)));
            (*m == rows).then_some((m, accesses))
        }
        Kernel::GatherMatMul(it) if it.m == rows && it.expert_indices.is_none() => {
            let mut accesses = vec![dense(&mut it.x.address, it.k), dense(&mut it.out, it.n)];
            let groups =
                it.packing.iter_mut().flat_map(|it| it.biases.iter_mut().chain([&mut it.scales]));
            accesses.extend(groups.chain([&mut it.weights]).map(|it| fixed(&mut it.address)));
            Some((&mut it.m, accesses))
        }
        Kernel::Fused(fused) if fused.reduced.start > 0 && fused.dims[0].is_multiple_of(rows) => {
            let mut row = fused.dims.clone();
            row[0] /= rows;
            let mut accesses: Vec<_> = fused.stores.iter_mut().map(|store| &mut store.to).collect();
            for value in &mut fused.values {
                match &mut value.op {
                    Op::Coordinate(strides) if strides[0] != 0 => return None,
                    Op::Load(from) => accesses.push(from),
                    _ => {}
                }
            }
            let accesses = accesses.into_iter().map(|Access { address, strides, .. }| RowAccess {
                address,
                stride: strides[0] * row[0] as isize,
                reach: reach(&row, strides),
            });
            Some((&mut fused.dims[0], accesses.collect()))
        }
        _ => None,
    }
}

/// When a step that lies among a chain's runs.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Before,
    Chain,
    After,
}

struct Chain {
    tiles: Tiles,
    /// For each step from the product to the chain's last.
    places: Vec<Place>,
    /// The wide buffers that only the chain touches. Each tile has small ones of its own.
    private: Vec<BufferId>,
}

impl Chain {
    fn new(tiles: Tiles) -> Chain {
        Chain { tiles, places: Vec::new(), private: Vec::new() }
    }

    fn find(
        program: &Program,
        steps: &VecDeque<Step>,
        tiles: Tiles,
        tiling: RowTiling,
    ) -> Option<Chain> {
        let least = program.buffers[steps[0].writes[0]].bytes() / 4;
        let (mut chain, mut length) = (Chain::new(tiles), 0);
        for (at, step) in steps.iter().enumerate().take(HORIZON) {
            let placed = |place| chain.placed(steps, place);
            let follows = |place| placed(place).any(|earlier| step.depends_on(earlier));
            let is_needed = at == 0 || chain.is_touched_by(step);
            let place = if follows(Place::After) {
                Place::After
            } else if !is_needed && !follows(Place::Chain) {
                Place::Before
            } else if chain.admits(program, step, placed(Place::Chain), tiling) {
                Place::Chain
            } else {
                Place::After
            };
            if is_needed && place != Place::Chain {
                return None;
            }
            if is_needed && sums_rows(&step.kernel).is_none() {
                let is_wide = |it: &&BufferId| program.buffers[**it].bytes() >= least;
                chain.private.extend(step.writes.iter().filter(is_wide));
            }
            chain.places.push(place);
            length = if is_needed { at + 1 } else { length };
        }
        chain.places.truncate(length);
        let is_outside = |buffer: &BufferId| {
            let others = program.steps.iter().chain(steps.iter().skip(length));
            program.buffers[*buffer].is_live_out
                || others.chain(chain.placed(steps, Place::Before)).any(|it| it.touches(*buffer))
        };
        chain.private = chain.private.iter().copied().filter(|it| !is_outside(it)).collect();
        chain.private.contains(&steps[0].writes[0]).then_some(chain)
    }

    fn placed<'a>(
        &'a self,
        steps: &'a VecDeque<Step>,
        place: Place,
    ) -> impl Iterator<Item = &'a Step> + Clone {
        steps.iter().zip(&self.places).filter(move |it| *it.1 == place).map(|it| it.0)
    }

    fn is_touched_by(&self, step: &Step) -> bool {
        self.private.iter().any(|&buffer| step.touches(buffer))
    }

    /// Whether a step can run tile by tile after these: each row of what the chain writes is a stretch of
    /// memory that only that row's work touches.
    fn admits<'a>(
        &self,
        program: &Program,
        step: &'a Step,
        earlier: impl Iterator<Item = &'a Step> + Clone,
        tiling: RowTiling,
    ) -> bool {
        let (mut kernel, sums) = (step.kernel.clone(), sums_rows(&step.kernel).is_some());
        let Some((_, accesses)) = row_accesses(&mut kernel, self.tiles.rows) else { return false };
        let is_by_rows = |access: &RowAccess| {
            let ArgSource::Address(buffer, offset) = &program.args[*access.address as usize] else {
                return false;
            };
            let is_written = earlier.clone().chain([step]).any(|it| it.writes.contains(buffer));
            !is_written
                || offset.is_zero()
                    && access.stride * self.tiles.rows as isize
                        == program.buffers[*buffer].elements as isize
                    && access.reach.is_some_and(|reach| reach < access.stride)
        };
        let clashes = |other: &Step| {
            let is_unfinished = sums_rows(&other.kernel).is_some() && step.touches(other.writes[0]);
            is_unfinished || step.writes.iter().any(|&buffer| other.touches(buffer))
        };
        !step.reads_faults
            && !step.writes_faults
            && (!sums || gradient(step, tiling) == Some(self.tiles))
            && accesses.iter().all(is_by_rows)
            && !earlier.clone().any(clashes)
    }

    /// Takes its steps off `waiting`. Those that come after it are put back.
    fn take_from(&self, waiting: &mut VecDeque<Step>, program: &mut Program, tiling: RowTiling) {
        let (mut members, mut later) = (Vec::new(), Vec::new());
        for (step, place) in waiting.drain(..self.places.len()).zip(&self.places) {
            match place {
                Place::Before => push_alone(program, step, tiling),
                Place::Chain => members.push(step),
                Place::After => later.push(step),
            }
        }
        self.push_tiles(program, members);
        later.into_iter().rev().for_each(|step| waiting.push_front(step));
    }

    fn push_tiles(&self, program: &mut Program, mut members: Vec<Step>) {
        let roundings: Vec<_> = members.iter_mut().filter_map(|it| widen(program, it)).collect();
        for rows in self.tiles.ranges() {
            let mut own = |&buffer: &BufferId| {
                let Buffer { dtype, elements, .. } = program.buffers[buffer];
                (
                    buffer,
                    add_buffer(program, buffer, dtype, elements / self.tiles.rows * rows.len()),
                )
            };
            let own = self.private.iter().map(&mut own).collect();
            for step in &members {
                let step = self.cut(program, step, rows.clone(), &own);
                program.steps.push(step);
            }
        }
        program.steps.extend(roundings);
    }

    /// A step for some of the rows. `own` has the tile's buffers, and their addresses.
    fn cut(
        &self,
        program: &mut Program,
        step: &Step,
        rows: Range<usize>,
        own: &HashMap<BufferId, (BufferId, Arg)>,
    ) -> Step {
        let mut step = step.clone();
        let (length, accesses) =
            row_accesses(&mut step.kernel, self.tiles.rows).expect("it was admitted");
        *length = *length / self.tiles.rows * rows.len();
        for RowAccess { address, stride, .. } in accesses.into_iter().filter(|it| it.stride != 0) {
            let ArgSource::Address(buffer, offset) = &program.args[*address as usize] else {
                continue;
            };
            if let Some(&(_, start)) = own.get(buffer) {
                *address = start;
                continue;
            }
            let skipped = stride * (rows.start * program.buffers[*buffer].dtype.size()) as isize;
            *address = program.args.len() as Arg;
            program.args.push(ArgSource::Address(*buffer, offset.plus(skipped)));
        }
        let renamed = |buffer: &BufferId| own.get(buffer).map(|it| it.0);
        let pairs = step.in_place.iter().filter_map(|pair| renamed(&pair.0).zip(renamed(&pair.1)));
        step.in_place = pairs.collect();
        for buffer in step.reads.iter_mut().chain(&mut step.writes) {
            *buffer = renamed(buffer).unwrap_or(*buffer);
        }
        if let (true, Kernel::MatMul(matmul)) =
            (rows.start > 0 && sums_rows(&step.kernel).is_some(), &mut step.kernel)
        {
            let strides = matmul.batch.iter().map(|_| 0).chain([matmul.n as isize, 1]).collect();
            let c = Access { address: matmul.out, dtype: matmul.dtype, strides };
            matmul.addend = Some(Addend { c, alpha: ONE, beta: ONE });
            step.reads.push(step.writes[0]);
        }
        step
    }
}

/// A new temporary for the node of `like`, and its address.
fn add_buffer(
    program: &mut Program,
    like: BufferId,
    dtype: DType,
    elements: usize,
) -> (BufferId, Arg) {
    let (buffer, address) = (program.buffers.len(), program.args.len() as Arg);
    let (origin, is_live_out, home) = (BufferOrigin::Written, false, None);
    let address = Some(address);
    program.buffers.push(Buffer {
        dtype,
        elements,
        origin,
        is_live_out,
        home,
        address,
        ..program.buffers[like]
    });
    program.args.push(ArgSource::Address(buffer, Offset::default()));
    (buffer, program.args.len() as Arg - 1)
}

/// Has a gradient in 16 bits keep its sums in float32 between tiles. Returns the step that rounds them.
fn widen(program: &mut Program, step: &mut Step) -> Option<Step> {
    let narrow = sums_rows(&step.kernel)?.dtype;
    let (Kernel::MatMul(matmul), true) = (&mut step.kernel, narrow != narrow.accumulator()) else {
        return None;
    };
    let (dtype, elements) = (narrow.accumulator(), matmul.m * matmul.n);
    let (sums, address) = add_buffer(program, step.writes[0], dtype, elements);
    let mut builder = Builder::new(smallvec![elements], 1..1);
    let sum = builder.load(Access { address, dtype, strides: smallvec![1] }, Level::Element);
    let rounded = builder.cast(sum, narrow);
    builder.store(rounded, matmul.out, smallvec![1], Level::Element);
    (matmul.dtype, matmul.out) = (dtype, address);
    let (kernel, reads) = (Kernel::Fused(builder.0), smallvec![sums]);
    let writes = std::mem::replace(&mut step.writes, smallvec![sums]);
    Some(Step {
        kernel,
        reads,
        writes,
        nodes: step.nodes.clone(),
        in_place: SmallVec::new(),
        ..*step
    })
}
