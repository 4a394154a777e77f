//! The launches that both ways of factorizing use; see `matrix.cuh`.

use crate::kernels::{File, type_name};
use crate::lower::arguments::Arguments;
use crate::lower::{Grid, Lowering, MAX_BLOCK};
use weir_ir::kernel::{Arg, FAULTS_ARG};
use weir_ir::linalg::{LinalgCall, Part};
use weir_ir::{DType, Fault};

pub const WARP: usize = 32;

/// A contiguous batch of matrices, or the corner of each. Strides count elements.
#[derive(Clone, Copy)]
pub struct Matrices {
    pub address: Arg,
    pub dtype: DType,
    spacing: usize,
    down: usize,
    across: usize,
}

impl Matrices {
    pub fn by_rows(address: Arg, dtype: DType, [rows, columns]: [usize; 2]) -> Matrices {
        Matrices { address, dtype, spacing: rows * columns, down: columns, across: 1 }
    }

    pub fn transposed(self) -> Matrices {
        Matrices { down: self.across, across: self.down, ..self }
    }
}

impl Arguments {
    pub(super) fn matrices(&mut self, all: &[Matrices]) -> &mut Self {
        all.iter().fold(self, |arguments, it| {
            arguments.arg(it.address).size(it.spacing).size(it.down).size(it.across)
        })
    }

    /// What the kernels call a `half`.
    pub(super) fn part(&mut self, part: Part) -> &mut Self {
        self.stride(isize::from(part == Part::Lower) - isize::from(part == Part::Upper))
    }
}

/// The launches for one batch.
pub struct Steps<'a, 'b> {
    pub lowering: &'a mut Lowering<'b>,
    pub batch: &'a LinalgCall,
    /// An `i32` for each matrix.
    pub statuses: Arg,
}

impl<'a, 'b> Steps<'a, 'b> {
    pub fn new(lowering: &'a mut Lowering<'b>, batch: &'a LinalgCall) -> Self {
        let statuses = lowering.temporary(batch.count * size_of::<i32>());
        Steps { lowering, batch, statuses }
    }

    pub fn input(&self, index: usize, shape: [usize; 2]) -> Matrices {
        Matrices::by_rows(self.batch.inputs[index], self.batch.dtype, shape)
    }

    pub fn result(&self, index: usize, shape: [usize; 2]) -> Matrices {
        let dtype = self.batch.op.result_dtypes(self.batch.dtype)[index];
        Matrices::by_rows(self.batch.outputs[index], dtype, shape)
    }

    /// Column-major matrices in the workspace.
    pub fn temporary(&mut self, [rows, columns]: [usize; 2], dtype: DType) -> Matrices {
        let address = self.lowering.temporary(self.batch.count * rows * columns * dtype.size());
        Matrices::by_rows(address, dtype, [columns, rows]).transposed()
    }

    /// Copies a `part`, and zeroes the rest.
    pub fn copy(&mut self, from: Matrices, to: Matrices, [rows, columns]: [usize; 2], part: Part) {
        if to.down > 1 {
            // Writes are to coalesce.
            let part = match part {
                Part::Whole => Part::Whole,
                Part::Lower => Part::Upper,
                Part::Upper => Part::Lower,
            };
            return self.copy(from.transposed(), to.transposed(), [columns, rows], part);
        }
        let (grid, mut arguments) = self.thread_for_each(&[rows, columns]);
        arguments.matrices(&[from, to]).part(part);
        self.launch("copy_matrix", &[from, to], grid, arguments);
    }

    pub fn check_pivots(&mut self, a: Matrices, side: usize) {
        let mut arguments = Arguments::default();
        arguments.matrices(&[a]).size(side).arg(self.statuses);
        self.launch("check_pivots", &[a], self.block_for_each(0), arguments);
    }

    pub fn check_cholesky(&mut self, side: usize) {
        let mut arguments = Arguments::default();
        let (a, factor) = (self.input(0, [side; 2]), self.result(0, [side; 2]));
        arguments.matrices(&[a, factor]).size(side).arg(self.statuses);
        self.launch("check_cholesky", &[a], self.block_for_each(side), arguments);
    }

    pub fn restore_nans(&mut self, factors: Matrices) {
        let shape @ [rows, columns] = self.batch.op.matrix();
        let (grid, mut arguments) = self.thread_for_each(&[rows, rows.min(columns)]);
        arguments.matrices(&[self.input(0, shape), factors]);
        self.launch("restore_nans", &[factors], grid, arguments);
    }

    pub fn mend_lu(&mut self, factors: Matrices, pivots: Matrices) {
        let shape @ [rows, columns] = self.batch.op.matrix();
        // The kernel's offsets have 32 bits.
        if i32::try_from(rows * columns).is_ok() {
            let mut arguments = Arguments::default();
            arguments.matrices(&[self.input(0, shape), factors, pivots]).size(rows).size(columns);
            // The factors are column-major, so the threads go down them.
            let grid = Grid { blocks: [self.batch.count, 1], threads: [1, MAX_BLOCK] };
            self.launch("mend_lu", &[factors], grid, arguments);
        }
    }

    /// Writes what are the last two results of LU.
    pub fn follow_rows(&mut self, pivots: Matrices, [swaps, order]: [Matrices; 2]) {
        let (grid, mut arguments) = self.thread_for_each(&[order.spacing]);
        arguments.matrices(&[pivots, swaps, order]).size(pivots.spacing).size(order.spacing);
        self.lowering.template(File::Factors, "follow_rows".into(), grid, arguments);
    }

    pub fn lu_results(&self) -> [Matrices; 2] {
        let [rows, columns] = self.batch.op.matrix();
        [self.result(1, [rows.min(columns), 1]), self.result(2, [rows, 1])]
    }

    pub fn scatter_rows(&mut self, matrices: [Matrices; 2], order: Matrices, shape: [usize; 2]) {
        let (grid, mut arguments) = self.thread_for_each(&shape);
        arguments.matrices(&matrices).matrices(&[order]);
        self.launch("scatter_rows", &matrices[..1], grid, arguments);
    }

    /// Gives the units.
    pub fn normalize(&mut self, a: Matrices) -> Arg {
        let (units, mut arguments) =
            (self.temporary([1, 1], a.dtype).address, Arguments::default());
        arguments.size(a.spacing).arg(a.address).arg(units);
        self.launch("normalize_matrix", &[a], self.block_for_each(a.spacing / 8), arguments);
        units
    }

    /// Writes the first result of an iteration.
    pub fn restore_values(&mut self, values: Matrices, units: Arg, rank: usize) {
        let (grid, mut arguments) = self.thread_for_each(&[rank]);
        let matrices = [values, self.result(0, [rank, 1])];
        arguments.matrices(&matrices).arg(units).arg(self.statuses);
        arguments.size(Fault::NOT_FINITE as usize).size(Fault::STALLED as usize);
        self.launch("restore_values", &matrices, grid, arguments);
    }

    pub fn report_status(&mut self) {
        let LinalgCall { op, count, fault, .. } = *self.batch;
        if op.fault().is_some() {
            let mut arguments = Arguments::default();
            arguments.size(count).arg(self.statuses).arg(FAULTS_ARG).size(fault as usize);
            let grid = Grid { blocks: [1, 1], threads: [MAX_BLOCK, 1] };
            self.lowering.template(File::Factors, "report_status".into(), grid, arguments);
        }
    }

    /// A block of about so many threads for each matrix.
    fn block_for_each(&self, threads: usize) -> Grid {
        let threads = [threads.next_power_of_two().clamp(WARP, MAX_BLOCK), 1];
        Grid { blocks: [self.batch.count, 1], threads }
    }

    /// A grid over the batch and `dims`, and the arguments that tell a thread its place.
    fn thread_for_each(&self, dims: &[usize]) -> (Grid, Arguments) {
        let count = self.batch.count * dims.iter().product::<usize>();
        let mut arguments = Arguments::default();
        dims.iter().fold(arguments.size(count), |arguments, &length| arguments.divisor(length));
        (Grid::line(count), arguments)
    }

    /// The template's parameters are the types of `typed`.
    fn launch(&mut self, name: &str, typed: &[Matrices], grid: Grid, arguments: Arguments) {
        let types: Vec<_> = typed.iter().map(|matrices| type_name(matrices.dtype)).collect();
        let instance = format!("{name}<{}>", types.join(", "));
        self.lowering.template(File::Factors, instance, grid, arguments);
    }
}
