//! Turns a fused kernel into launches: rewrites it so that its accesses coalesce, splits reductions
//! that one block cannot finish, and picks the loops of each piece.

use crate::nest::{FusedLaunch, Grid, LoopNest, Traversal};
use crate::threads::{
    LANES, Limits, RowSplit, TILE, UNROLL, WARPS, is_summed_by_warps, takes_whole_rows,
};
use weir_ir::kernel::{Access, Arg, Fused, Level, Op, Value};
use weir_ir::rewrite::{
    self, Builder, all_strides, is_reduction, merge_dims, pass_count, replace_reduced, stores_at,
};
use weir_ir::shape::contiguous_strides;
use weir_ir::{DType, ReduceOp};

/// A smaller transposed operand is not worth the launch that copies it.
const MIN_COPY_BYTES: usize = 4 << 20;
/// A smaller kernel is not bound by memory, and its code is better short.
const MIN_OCTET_ELEMENTS: usize = 1 << 21;

/// The back end that launches are scheduled for.
pub trait Launcher: Sized {
    type Error;

    fn limits(&self) -> Limits;

    /// Workspace memory, which lasts until the last launch for the plan's kernel.
    fn workspace(&mut self, bytes: usize) -> Arg;

    /// Takes the next launch.
    fn launch_fused(&mut self, launch: FusedLaunch) -> Result<(), Self::Error>;

    /// Takes a kernel that the scheduler has split off. A back end may cut it further.
    fn reschedule(&mut self, fused: Fused) -> Result<(), Self::Error> {
        schedule(self, fused)
    }
}

/// A kernel that copies elements between two layouts.
pub fn copy_kernel(dims: &[usize], from: Access, to: Access) -> Fused {
    let mut builder = Builder::new(dims.into(), 0..0);
    let value = builder.load(from, Level::Element);
    builder.store(value, to.address, to.strides, Level::Element);
    builder.0
}

/// Merges dimensions, and leaves at least one. Afterwards some are reduced if, and only if, the
/// kernel has values for whole rows.
pub fn normalize(fused: &mut Fused) {
    let has_rows = fused.values.iter().any(|value| is_reduction(&value.op))
        || stores_at(fused, Level::Row).next().is_some();
    if !has_rows {
        fused.reduced = 0..0;
    }
    merge_dims(fused);
    if fused.dims.is_empty() || has_rows && fused.reduced.is_empty() {
        replace_reduced(fused, 1);
        fused.reduced.end *= usize::from(has_rows);
    }
}

/// Gives `launcher` the launches that compute a kernel, in order.
pub fn schedule<L: Launcher>(launcher: &mut L, mut fused: Fused) -> Result<(), L::Error> {
    let limits = launcher.limits();
    normalize(&mut fused);
    if fused.reduced.is_empty() {
        return launcher.launch_fused(elementwise(fused, limits));
    }
    if is_better_as_rows(&fused, limits) {
        move_reduced_dims_last(&mut fused);
    }
    copy_transposed_loads(launcher, &mut fused)?;
    let extent = fused.extent();
    if !takes_whole_rows(extent, limits) && pass_count(&fused) > 1 {
        let kernels = rewrite::split_first_stage(&fused, |bytes| launcher.workspace(bytes));
        return kernels.into_iter().try_for_each(|kernel| launcher.reschedule(kernel));
    }
    let split = RowSplit::of(extent, limits);
    if split.splits == 1 {
        return launcher.launch_fused(reduction(fused, split, limits));
    }
    let (partial, combining) =
        rewrite::split_reduction(fused, split.splits, |bytes| launcher.workspace(bytes));
    partial.map_or(Ok(()), |kernel| launcher.launch_fused(reduction(kernel, split, limits)))?;
    match combining {
        Some(kernel) if is_summed_by_warps(extent, limits) => {
            launcher.launch_fused(sum_of_warps(kernel, limits))
        }
        Some(kernel) => launcher.reschedule(kernel),
        None => Ok(()),
    }
}

/// The second launch for rows of [`is_summed_by_warps`]. A thread stands for each warp of the block
/// that would take a row whole.
fn sum_of_warps(mut fused: Fused, limits: Limits) -> FusedLaunch {
    /// The chunks that such a warp has in the longest row.
    const MAX_CHUNKS: usize = 32;
    normalize(&mut fused);
    let split = RowSplit { threads: WARPS, chunk: fused.extent().reduced, splits: 1 };
    debug_assert!(split.chunk <= WARPS * MAX_CHUNKS);
    let mut launch = reduction(fused, split, limits);
    let traversal = Traversal::Rows { in_registers: true };
    launch.nest = LoopNest { traversal, lanes: 1, run: 1, unroll: MAX_CHUNKS, ..launch.nest };
    launch
}

/// The dimension along which an access has unit stride, if that is not the last one, and both are
/// long enough for a tile.
fn transposed_dim(dims: &[usize], strides: &[isize]) -> Option<usize> {
    let (along, last) = (strides.iter().position(|&stride| stride == 1)?, dims.len() - 1);
    (strides[last].abs() > 1 && dims[along].min(dims[last]) >= 16).then_some(along)
}

/// Whether it is a reduction of columns that are contiguous in all its operands, and whose bits do
/// not depend on the order. It can then run as a reduction of rows.
fn is_better_as_rows(fused: &Fused, limits: Limits) -> bool {
    let (extent, down) = (fused.extent(), fused.reduced.end - 1);
    let suits = |value: &Value| match &value.op {
        Op::Reduce(op, _) if value.dtype.is_inexact() => {
            limits.orders_zeros
                && value.dtype == DType::F32
                && matches!(op, ReduceOp::Max | ReduceOp::Min)
        }
        Op::Load(from) if value.level == Level::Element => from.strides[down] == 1,
        _ => true,
    };
    extent.inner.min(extent.reduced) > 1
        && fused.values.iter().all(suits)
        && stores_at(fused, Level::Element).next().is_none()
}

fn move_reduced_dims_last(fused: &mut Fused) {
    let (start, count, rank) = (fused.reduced.start, fused.reduced.len(), fused.dims.len());
    all_strides(fused).into_iter().for_each(|strides| strides[start..].rotate_left(count));
    fused.dims[start..].rotate_left(count);
    fused.reduced = rank - count..rank;
    merge_dims(fused);
}

/// A row's elements are combined in their logical order, in which the loads of a transposed operand
/// do not coalesce. A tiled copy first is faster.
fn copy_transposed_loads<L: Launcher>(launcher: &mut L, fused: &mut Fused) -> Result<(), L::Error> {
    let (dims, extent, limits) = (&fused.dims, fused.extent(), launcher.limits());
    // A block that is as tall as a tile already uses whole cache lines of a contiguous column.
    let is_tall = extent.inner > 1 && RowSplit::of(extent, limits).threads >= TILE[1];
    let down = is_tall.then(|| fused.reduced.end - 1);
    for value in &mut fused.values {
        let bytes = extent.elements() * value.dtype.size();
        if let Op::Load(from) = &mut value.op
            && (MIN_COPY_BYTES..limits.max_copy_bytes).contains(&bytes)
            && !from.strides.contains(&0)
            && transposed_dim(dims, &from.strides).is_some_and(|along| Some(along) != down)
        {
            let (address, strides) = (launcher.workspace(bytes), contiguous_strides(dims));
            let copy = Access { address, strides, ..*from };
            launcher.reschedule(copy_kernel(dims, std::mem::replace(from, copy.clone()), copy))?;
        }
    }
    Ok(())
}

/// The width of vectors that need no mask along a dimension.
fn whole_lanes(length: usize) -> usize {
    if length.is_multiple_of(LANES) { LANES } else { 1 }
}

/// The width of masked vectors in a reduction of columns: twice [`LANES`] where that makes the loads
/// of a large kernel 16 bytes wide. Each lane is a row of its own, so their number changes no sum.
fn column_lanes(fused: &Fused) -> usize {
    let is_narrow = |value: &Value| match &value.op {
        Op::Load(from) => from.dtype.size() == 2 && from.strides.last() == Some(&1),
        _ => false,
    };
    let gains = fused.dims[fused.dims.len() - 1].is_multiple_of(2 * LANES)
        && fused.extent().elements() >= MIN_OCTET_ELEMENTS
        && fused.values.iter().any(is_narrow);
    if gains { 2 * LANES } else { LANES }
}

fn elementwise(mut fused: Fused, limits: Limits) -> FusedLaunch {
    // With two dimensions, a fill or a copy has one code for all of an array and for a slice of it.
    // So a KV cache that starts to grow compiles nothing new.
    if let ([_], [_]) = (&fused.dims[..], &fused.values[..]) {
        fused.dims.insert(0, 1);
        all_strides(&mut fused).into_iter().for_each(|strides| strides.insert(0, strides[0]));
    }
    let mut widest = 1;
    for value in fused.values.iter_mut().filter(|value| value.level != Level::Uniform) {
        value.level = Level::Row;
        if matches!(value.op, Op::Load(_)) {
            widest = widest.max(value.dtype.size());
        }
    }
    for store in &mut fused.stores {
        store.level = Level::Row;
        widest = widest.max(store.to.dtype.size());
    }
    let (mut counts, last) = (fused.dims.clone(), fused.dims.len() - 1);
    let Limits { masks_lanes, .. } = limits;
    let lanes = if masks_lanes { (16 / widest).min(8) } else { whole_lanes(counts[last]) };

    let tiled_dim = all_strides(&mut fused).iter().find_map(|it| transposed_dim(&counts, it));
    counts[last] = counts[last].div_ceil(lanes);
    let grid = if let Some(dim) = tiled_dim {
        counts[last] = counts[last].div_ceil(TILE[0]);
        counts[dim] = counts[dim].div_ceil(TILE[1]);
        Grid { blocks: [counts.iter().product(), 1], threads: TILE }
    } else {
        Grid::line(counts.iter().product())
    };
    let traversal = Traversal::Elementwise { tiled_dim };
    let nest = LoopNest { fused, traversal, lanes, masks_lanes, run: lanes, unroll: 1 };
    FusedLaunch { nest, grid, counts, chunk: 0 }
}

fn reduction(fused: Fused, split: RowSplit, limits: Limits) -> FusedLaunch {
    let (extent, last, mut counts) = (fused.extent(), fused.dims.len() - 1, fused.dims.clone());
    let Limits { masks_lanes, always_unrolls, min_block, .. } = limits;
    let run = match (masks_lanes, extent.inner) {
        (true, 1) => LANES,
        (true, _) => column_lanes(&fused),
        (false, 1) => whole_lanes(extent.reduced),
        (false, _) => whole_lanes(counts[last]),
    };
    let (traversal, lanes, unroll, mut grid) = if extent.inner == 1 {
        let runs = extent.reduced.div_ceil(split.threads * run).next_power_of_two();
        let in_registers = runs <= UNROLL;
        // A vector must not run over the end of the last dimension into more of its row.
        let lanes = if fused.reduced.len() == 1 { run } else { whole_lanes(counts[last]) };
        let grid = Grid::teams(extent.outer, split.threads, min_block);
        let traversal = match split.splits == 1 && is_summed_by_warps(extent, limits) {
            true => Traversal::RowsByWarps,
            false => Traversal::Rows { in_registers },
        };
        (traversal, lanes, if in_registers { runs } else { 1 }, grid)
    } else {
        counts[last] = counts[last].div_ceil(run);
        let vectors = extent.rows() / fused.dims[last] * counts[last];
        let threads = [Grid::BLOCK / split.threads, split.threads];
        (Traversal::Columns, run, 1, Grid { blocks: [vectors.div_ceil(threads[0]), 1], threads })
    };
    grid.blocks[1] = split.splits;
    let unroll = if always_unrolls { UNROLL } else { unroll };
    let nest = LoopNest { fused, traversal, lanes, masks_lanes, run, unroll };
    FusedLaunch { nest, grid, counts, chunk: split.chunk }
}
