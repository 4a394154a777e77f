//! Gather and scatter; see `indexing.cu`.

use super::{Grid, Lowering, MAX_BLOCK, check_positions};
use crate::kernels::{Body, File, type_name};
use crate::lower::arguments::Arguments;
use weir_ir::kernel::{FAULTS_ARG, Gather, Index, Scatter, SharedSort, Sort};
use weir_ir::shape::element_count;
use weir_ir::{DType, Result, ScatterOp};

/// The sorted entries that one thread combines. Long chunks leave less to the next level, and are
/// for a level that has the elements to fill the device all the same.
const SHORT_CHUNK: usize = 16;
const LONG_CHUNK: usize = 64;
const LONG_CHUNK_ELEMENTS: usize = 1 << 25;
/// The entries that a block can look up ahead, in shared memory. There are few sizes, so that few
/// widths need new code.
const STAGED_ENTRIES: [usize; 2] = [18 * LONG_CHUNK, 34 * LONG_CHUNK];
/// No more updates than this are always left to one thread for each column.
const FEW_UPDATES: usize = 8;
/// With more places than this for each update, a pass over them all costs more than a sort.
const PLACES_PER_CLAIM: usize = 8;

/// Appends what `Indices::resolve` reads, and returns the name of that type. `strides` are added to
/// the offset that the indices choose.
fn describe_indices(
    arguments: &mut Arguments,
    index_shape: &[usize],
    strides: &[isize],
    indices: &[Index],
) -> String {
    arguments.arg(FAULTS_ARG);
    let dims: Vec<usize> =
        (0..index_shape.len()).rev().filter(|&dim| index_shape[dim] > 1).collect();
    for (done, &dim) in dims.iter().enumerate() {
        if done + 1 < dims.len() {
            arguments.divisor(index_shape[dim]);
        }
        arguments.stride(strides[dim]);
        for index in indices {
            arguments.stride(index.values.strides[dim]);
        }
    }
    let has_slots = indices.iter().all(|index| index.fault.is_some());
    let mut name = format!("Indices<{has_slots}, {}", dims.len());
    for index in indices {
        arguments.arg(index.values.address).size(index.length).stride(index.stride);
        arguments.size(index.fault.unwrap_or(0) as usize);
        name.extend([", ", type_name(index.values.dtype)]);
    }
    name + ">"
}

fn describe_scatter_indices(arguments: &mut Arguments, scatter: &Scatter) -> String {
    describe_indices(arguments, &[scatter.batch, scatter.count], &[0, 0], &scatter.indices)
}

/// What `Scatter` in `indexing.cu` reads, and its template arguments.
fn describe_scatter(scatter: &Scatter) -> (Arguments, String) {
    let mut arguments = Arguments::default();
    arguments.arg(scatter.target).arg(scatter.updates.address);
    match scatter.picks {
        Some(picks) => arguments.arg(picks),
        None => arguments.size(0),
    };
    arguments.size(scatter.batch).size(scatter.count).size(scatter.places).size(scatter.slice);
    for &stride in &scatter.updates.strides {
        arguments.stride(stride);
    }
    (arguments, format!("{}, fold::{:?}", type_name(scatter.updates.dtype), scatter.op))
}

impl Lowering<'_> {
    pub(super) fn gather(&mut self, gather: &Gather) {
        let (index_strides, slice_strides) =
            gather.source.strides.split_at(gather.index_shape.len());
        let mut slice = gather.slice.iter().copied().zip(slice_strides.iter().copied()).rev();
        let (width, stride) = slice.next().unwrap_or((1, 0));
        let size = gather.source.dtype.size();
        let lanes = if stride == 1 && width > 1 { 16 / size } else { 1 };
        let vectors = width.div_ceil(lanes);
        let threads =
            element_count(&gather.index_shape) * element_count(&gather.slice) / width * vectors;

        let mut arguments = Arguments::default();
        arguments.size(threads).arg(gather.source.address).arg(gather.out);
        arguments.size(width).stride(stride).divisor(vectors);
        let rank = slice.len();
        for (length, stride) in slice {
            arguments.divisor(length).stride(stride);
        }
        let index_set =
            describe_indices(&mut arguments, &gather.index_shape, index_strides, &gather.indices);
        let instance = format!("gather<u{}, {lanes}, {rank}, {index_set}>", 8 * size);
        self.template(File::Indexing, instance, Grid::line(threads), arguments);
    }

    pub(super) fn scatter(&mut self, scatter: &Scatter) -> Result<()> {
        let &Scatter { batch, count, places, slice, .. } = scatter;
        if scatter.can_share_sort() {
            return self.scatter_sorted(scatter);
        }
        // A search is soonest done with many threads along the updates.
        let columns = slice.next_power_of_two().min(32);
        let height = (MAX_BLOCK / columns.min(4)).min(count.div_ceil(4).next_power_of_two());
        let width = columns.min(MAX_BLOCK / height);
        let comparisons = (batch * places * slice).saturating_mul(count);

        let (mut arguments, mut types) = describe_scatter(scatter);
        let is_few = count <= FEW_UPDATES || count <= 64 && batch * slice >= 1 << 16;
        let (name, grid) = if scatter.accumulates_wide() && count <= FEW_UPDATES {
            arguments.divisor(slice);
            types += &format!(", {FEW_UPDATES}");
            ("scatter_in_registers", Grid::line(batch * slice))
        } else if is_few && !scatter.accumulates_wide() {
            arguments.divisor(slice);
            ("scatter_serial", Grid::line(batch * slice))
        } else if comparisons <= 1 << 23 && count <= 64 * height {
            let across = slice.div_ceil(width);
            arguments.divisor(across).divisor(places);
            let blocks = [batch * places * across, 1];
            ("scatter_by_search", Grid { blocks, threads: [width, height] })
        } else if scatter.op == ScatterOp::Assign && places <= PLACES_PER_CLAIM * count {
            return self.scatter_by_claims(scatter);
        } else {
            return self.scatter_sorted(scatter);
        };
        let index_set = describe_scatter_indices(&mut arguments, scatter);
        self.template(File::Indexing, format!("{name}<{types}, {index_set}>"), grid, arguments);
        Ok(())
    }

    /// Finds the last update of each place by an integer maximum, which no order changes.
    fn scatter_by_claims(&mut self, scatter: &Scatter) -> Result<()> {
        let &Scatter { batch, count, places, slice, .. } = scatter;
        check_positions("scatter", count)?;
        let claims = self.zeros(batch * places, DType::U32);
        let mut arguments = Arguments::default();
        arguments.size(batch * count).arg(claims).flag(count > 4 * places);
        arguments.divisor(count).size(places);
        let instance =
            format!("scatter_claims<{}>", describe_scatter_indices(&mut arguments, scatter));
        self.template(File::Indexing, instance, Grid::line(batch * count), arguments);

        let (mut arguments, types) = describe_scatter(scatter);
        arguments.divisor(slice).divisor(places).arg(claims);
        let grid = Grid::line(batch * places * slice);
        self.template(File::Indexing, format!("scatter_claimed<{types}>"), grid, arguments);
        Ok(())
    }

    /// Sorts the positions by place, unless that has been done, and reports bad indices.
    fn sort_positions(&mut self, scatter: &Scatter) -> Result<SharedSort> {
        let &Scatter { batch, count, places, .. } = scatter;
        check_positions("scatter", count)?;
        let key_bits = places.ilog2() as usize + 1;
        let dtype = if key_bits <= 32 { DType::U32 } else { DType::U64 };
        let (key, entries) = (type_name(dtype), batch * count);
        let sorted = scatter.sort.unwrap_or_else(|| {
            let [positions, places] = [4, 8].map(|size| self.temporary(entries * size));
            SharedSort { positions, places, is_done: false }
        });
        if sorted.is_done && scatter.indices[0].fault.is_none() {
            return Ok(sorted);
        }
        let (keys, mut arguments) = (self.temporary(entries * dtype.size()), Arguments::default());
        arguments.size(entries).arg(keys).size(places);
        let instance =
            format!("scatter_places<{key}, {}>", describe_scatter_indices(&mut arguments, scatter));
        self.template(File::Indexing, instance, Grid::line(entries), arguments);
        if sorted.is_done {
            return Ok(sorted);
        }
        let (source, out) = (keys, sorted.positions);
        self.sort(
            &Sort { dtype, rows: batch, length: count, indices: true, source, out },
            key_bits,
        )?;
        let mut arguments = Arguments::default();
        arguments.size(entries).arg(keys).arg(out).arg(sorted.places).size(places).divisor(count);
        let instance = format!("scatter_sorted_places<{key}>");
        self.template(File::Indexing, instance, Grid::line(entries), arguments);
        Ok(sorted)
    }

    /// A segmented reduction of the sorted updates, in levels.
    fn scatter_sorted(&mut self, scatter: &Scatter) -> Result<()> {
        let &Scatter { batch, count, slice, .. } = scatter;
        let sorted = self.sort_positions(scatter)?;
        let total_size = scatter.updates.dtype.accumulator().size();
        let widest = 16 / total_size.max(4);
        let is_vector = scatter.updates.strides[2] == 1 && slice.is_multiple_of(widest);
        let lanes = if is_vector { widest } else { 1 };
        let (mut level, mut entries) = ([sorted.places, sorted.positions], batch * count);
        loop {
            let is_long = entries.saturating_mul(slice) >= LONG_CHUNK_ELEMENTS;
            let length = if is_long { LONG_CHUNK } else { SHORT_CHUNK };
            let (first, chunks) = (level[0] == sorted.places, entries.div_ceil(length));
            let next = [8, slice * total_size].map(|size| self.temporary(2 * chunks * size));
            let (mut arguments, types) = describe_scatter(scatter);
            arguments.size(entries).size(length).arg(level[0]).arg(level[1]);
            arguments.arg(next[0]).arg(next[1]).divisor(slice / lanes).divisor(count);
            let in_a_block = (Grid::BLOCK.div_ceil(slice / lanes) + 1) * LONG_CHUNK;
            let staged = STAGED_ENTRIES.into_iter().find(|&room| in_a_block <= room).unwrap_or(0);
            // Rows of updates come fastest to many warps, each of which has few loads in flight.
            let (group, resident) = if first && staged > 0 { (4, 3) } else { (8, 1) };
            let instance =
                format!("scatter_segments<{types}, {lanes}, {first}, {staged}, {group}>");
            let body = Body::Persistent { file: File::Indexing, instance, resident };
            self.launch(body, Grid::line(chunks * slice / lanes), arguments);
            if chunks == 1 {
                return Ok(());
            }
            (level, entries) = (next, 2 * chunks);
        }
    }
}
