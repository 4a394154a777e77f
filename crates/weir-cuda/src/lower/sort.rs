//! Sorts and searches; see `sort.cu`.

use super::{Grid, Lowering, MAX_BLOCK, MIN_BLOCK, check_positions};
use crate::kernels::{File, type_name};
use crate::lower::arguments::Arguments;
use weir_ir::kernel::{Arg, Extent, Scan, Search, Sort};
use weir_ir::{DType, Result, ScanOp};

/// The longest row that is sorted in shared memory.
const SHORT: usize = 4096;
const DIGITS: usize = 256;
/// The most elements that are sorted by ranks, and the runs that one of its passes merges.
const MAX_RANKED: usize = 1 << 18;
const WAYS: usize = 8;

fn common_arguments(sort: &Sort) -> Arguments {
    let mut arguments = Arguments::default();
    arguments.arg(sort.source).arg(sort.out).flag(sort.indices);
    arguments.size(sort.rows).size(sort.length);
    arguments
}

impl Lowering<'_> {
    /// Only the low `key_bits` of the elements differ.
    pub(super) fn sort(&mut self, sort: &Sort, key_bits: usize) -> Result<()> {
        check_positions("sort", sort.length)?;
        let passes = key_bits.div_ceil(8);
        // One launch suits a few rows. Many long ones take less work by their digits.
        let has_much_work = sort.rows >= 128 && sort.length > 1024 * passes.div_ceil(2);
        // Past one run, ranks take a second launch: more than a small bitonic network does.
        let suits_ranks = sort.length <= Grid::BLOCK || sort.length > MAX_BLOCK && passes > 1;
        // Long rows of short keys take fewer passes by their digits.
        let has_few_digits = passes <= 2 && sort.length > 1 << 15;
        if sort.rows * sort.length <= MAX_RANKED && suits_ranks && !has_few_digits {
            self.sort_by_ranks(sort);
        } else if sort.length <= SHORT && !has_much_work {
            self.bitonic_sort(sort);
        } else {
            self.radix_sort(sort, passes);
        }
        Ok(())
    }

    pub(super) fn search(&mut self, search: &Search) {
        let (mut arguments, threads) = (Arguments::default(), search.rows * search.count);
        arguments.size(threads).arg(search.values).arg(search.out).divisor(search.count);
        arguments.size(search.length).arg(search.sorted).flag(search.right);
        let instance = format!("search<{}>", type_name(search.dtype));
        self.template(File::Sort, instance, Grid::line(threads), arguments);
    }

    fn sort_by_ranks(&mut self, sort: &Sort) {
        let (elements, dtype) = (sort.rows * sort.length, type_name(sort.dtype));
        let mut run = sort.length.next_power_of_two().min(Grid::BLOCK);
        let mut read: Option<[Arg; 2]> = None;
        loop {
            let made = if read.is_some() { run * WAYS } else { run };
            let sizes = (made < sort.length).then_some([sort.dtype.size().max(4), 4]);
            let written = sizes.map(|sizes| sizes.map(|size| self.temporary(elements * size)));
            let mut arguments = common_arguments(sort);
            match written {
                Some([keys, positions]) => arguments.arg(keys).arg(positions),
                None => arguments.size(0).size(0),
            };
            let (instance, grid) = if let Some([keys, positions]) = read {
                arguments.divisor(sort.length).size(run).arg(keys).arg(positions);
                (format!("merge_by_ranks<{dtype}, {WAYS}>"), Grid::line(elements))
            } else {
                let runs = sort.length.div_ceil(run);
                arguments.divisor(runs);
                (format!("rank_in_runs<{dtype}>"), Grid::teams(sort.rows * runs, run, MIN_BLOCK))
            };
            self.template(File::Sort, instance, grid, arguments);
            if written.is_none() {
                return;
            }
            (run, read) = (made, written);
        }
    }

    fn bitonic_sort(&mut self, sort: &Sort) {
        let padded = sort.length.next_power_of_two();
        let tile = padded.max(MAX_BLOCK);
        let mut arguments = common_arguments(sort);
        arguments.size(tile).size(padded.ilog2() as usize);
        let grid = Grid {
            blocks: [sort.rows.div_ceil(tile / padded), 1],
            threads: [MAX_BLOCK.min(tile / 2), 1],
        };
        let instance = format!("bitonic_sort<{}, {SHORT}>", type_name(sort.dtype));
        self.template(File::Sort, instance, grid, arguments);
    }

    fn radix_sort(&mut self, sort: &Sort, passes: usize) {
        let key_size = sort.dtype.size().max(4);
        // A thread takes as many keys as fit in shared memory, unless that leaves too few blocks.
        let most = if key_size == 4 { 16 } else { 12 };
        let fills_device =
            sort.rows * sort.length >= most * DIGITS * self.abilities.multiprocessors;
        let items = if fills_device { most } else { 4 };
        let (elements, tiles) = (sort.rows * sort.length, sort.length.div_ceil(items * DIGITS));
        let extent = Extent { outer: sort.rows, reduced: DIGITS * tiles, inner: 1 };
        let [counts, starts] = [(); 2].map(|()| self.temporary(4 * extent.elements()));
        // The first pass reads the source and the last writes the result.
        let [mut written, mut read] = [passes > 1, passes > 2].map(|needed| {
            [key_size, 4].map(|size| self.temporary(if needed { elements * size } else { 0 }))
        });
        let grid = Grid { blocks: [sort.rows * tiles, 1], threads: [DIGITS, 1] };
        let instance = |name| format!("{name}<{}, {items}>", type_name(sort.dtype));
        for pass in 0..passes {
            let arguments = |counts| {
                let mut arguments = common_arguments(sort);
                arguments.arg(read[0]).arg(counts).size(8 * pass).size(tiles).divisor(tiles);
                arguments
            };
            self.template(File::Sort, instance("radix_histogram"), grid, arguments(counts));
            self.scan(&Scan {
                op: ScanOp::Sum,
                dtype: DType::U32,
                extent,
                reverse: false,
                inclusive: false,
                source: counts,
                out: starts,
            });
            let mut arguments = arguments(starts);
            arguments.arg(read[1]).arg(written[0]).arg(written[1]).flag(pass + 1 == passes);
            self.template(File::Sort, instance("radix_scatter"), grid, arguments);
            std::mem::swap(&mut read, &mut written);
        }
    }
}
