//! Scans, sorts and searches; see `scan.wgsl`, `sort.wgsl` and `search.wgsl`.

use super::{ALIGNMENT, Derived, Lowering};
use crate::ops::{self, bits_type};
use crate::shader::{Region, Shader};
use crate::source::wgsl;
use weir_ir::kernel::{Arg, Extent, Scan, Search, Sort};
use weir_ir::{BinaryOp, DType, ReduceOp, Result, ScanOp};

/// The elements that one thread of a scan goes through.
const CHUNK: usize = 32;

impl Lowering {
    /// How many slices of this many bytes one binding takes. One that is too large is refused later.
    fn slices_per_binding(&self, bytes: usize) -> usize {
        ((self.abilities.binding_bytes - 2 * ALIGNMENT) / bytes).max(1)
    }

    fn moved(&mut self, address: Arg, bytes: usize) -> Arg {
        self.derive(Derived::Moved(address, bytes as isize))
    }

    pub(super) fn scan(&mut self, scan: &Scan) -> Result<()> {
        let Extent { outer, reduced, inner } = scan.extent;
        let bytes = reduced * inner * scan.dtype.size();
        let most = self.slices_per_binding(bytes);
        (0..outer).step_by(most).try_for_each(|first| {
            let [source, out] = [scan.source, scan.out].map(|it| self.moved(it, first * bytes));
            let extent = Extent { outer: most.min(outer - first), reduced, inner };
            self.scan_slices(&Scan { extent, source, out, ..*scan })
        })
    }

    fn scan_slices(&mut self, scan: &Scan) -> Result<()> {
        let extent = Extent { reduced: scan.extent.reduced.div_ceil(CHUNK), ..scan.extent };
        if extent.reduced == 1 {
            return self.scan_chunks(scan, None, None);
        }
        let [source, out] = [(); 2].map(|()| self.temporary(extent.elements() * scan.dtype.size()));
        self.scan_chunks(scan, Some(source), None)?;
        self.scan_slices(&Scan { extent, reverse: false, inclusive: false, source, out, ..*scan })?;
        self.scan_chunks(scan, None, Some(out))
    }

    /// Writes each chunk's total to `totals`, or else scans each chunk from its entry in `carries`.
    fn scan_chunks(
        &mut self,
        scan: &Scan,
        totals: Option<Arg>,
        carries: Option<Arg>,
    ) -> Result<()> {
        let (dtype, Extent { reduced, inner, .. }) = (scan.dtype, scan.extent);
        let chunks = reduced.div_ceil(CHUNK);
        let (units, elements) = (scan.extent.rows() * chunks, scan.extent.elements());
        let (op, identity) = match scan.op {
            ScanOp::Sum => ops::fold(ReduceOp::Sum, dtype),
            ScanOp::Prod => ops::fold(ReduceOp::Prod, dtype),
            ScanOp::Max => ops::fold(ReduceOp::Max, dtype),
            ScanOp::Min => ops::fold(ReduceOp::Min, dtype),
            ScanOp::LogAddExp => (BinaryOp::LogAddExp, ops::fold(ReduceOp::Max, dtype).1),
        };
        let (mut shader, ty) = (Shader::default(), bits_type(dtype));
        shader.source.templates.push(wgsl!("scan"));
        shader.constant("CHUNK", CHUNK);
        shader.constant("TOTALS", totals.is_some());
        shader.numbers([("length", reduced), ("inner", inner), ("chunks", chunks)]);
        shader.numbers([("reverse", scan.reverse.into()), ("inclusive", scan.inclusive.into())]);
        shader.input("source", Region::dense(scan.source, dtype, elements));
        let (out, count) = totals.map_or((scan.out, elements), |totals| (totals, units));
        shader.output("out", Region::dense(out, dtype, count));
        let carried = carries.map_or(identity, |carries| {
            shader.input("carries", Region::dense(carries, dtype, units));
            "carries_get(unit)".into()
        });
        shader.function(format!("carried(unit: i32) -> {ty}"), carried);
        shader.function(
            format!("combine(a: {ty}, b: {ty}) -> {ty}"),
            ops::binary(op, dtype, "a", "b"),
        );
        self.dispatch_units("scan", shader, units)
    }

    pub(super) fn sort(&mut self, sort: &Sort) -> Result<()> {
        let (length, size) = (sort.length, sort.dtype.size());
        let most = self.slices_per_binding(length * size.max(4)).min(sort.rows);
        // A short row is ranked in one pass.
        let first_run = if length <= 512 && most * length <= 1 << 16 { 512 } else { 32 };
        let bytes = if length > first_run { 4 * most * length } else { 0 };
        let mut positions = [(); 2].map(|()| self.temporary(bytes));
        for first in (0..sort.rows).step_by(most) {
            let source = self.moved(sort.source, first * length * size);
            let out = self.moved(sort.out, first * length * if sort.indices { 4 } else { size });
            let rows = Sort { rows: most.min(sort.rows - first), source, out, ..*sort };
            let (mut run, mut merged) = (1, first_run);
            while run == 1 || run < length {
                self.sort_pass(&rows, run, merged.min(length), positions)?;
                positions.reverse();
                (run, merged) = (merged, 4 * merged);
            }
        }
        Ok(())
    }

    pub(super) fn search(&mut self, search: &Search) -> Result<()> {
        let &Search { dtype, rows, length, count, right, .. } = search;
        let (size, most) = (dtype.size(), self.slices_per_binding(dtype.size().max(4)));
        (0..rows * count).step_by(most).try_for_each(|first| {
            let (mut shader, units) = (Shader::default(), most.min(rows * count - first));
            let (row, last_row) = (first / count, (first + units - 1) / count);
            let sorted = self.moved(search.sorted, row * length * size);
            let values = self.moved(search.values, first * size);
            let out = self.moved(search.out, first * 4);
            // Within one row, any count that its values do not reach will do.
            let [skipped, count] =
                if row == last_row { [0, units] } else { [first % count, count] };
            shader.source.templates.push(wgsl!("search"));
            shader.numbers([("length", length), ("count", count), ("skipped", skipped)]);
            shader.number("right", usize::from(right));
            shader.input("sorted", Region::dense(sorted, dtype, (last_row + 1 - row) * length));
            shader.input("values", Region::dense(values, dtype, units));
            shader.output("out", Region::dense(out, DType::U32, units));
            shader.function("key(at: i32) -> vec2u", ops::sort_key(dtype, "sorted_get(at)"));
            shader.function("value_key(at: i32) -> vec2u", ops::sort_key(dtype, "values_get(at)"));
            self.dispatch_units("searchsorted", shader, units)
        })
    }

    fn sort_pass(
        &mut self,
        sort: &Sort,
        run: usize,
        merged: usize,
        [from, to]: [Arg; 2],
    ) -> Result<()> {
        let (units, is_last) = (sort.rows * sort.length, merged == sort.length);
        let mut shader = Shader::default();
        shader.source.templates.push(wgsl!("sort"));
        shader.numbers([("length", sort.length), ("run", run), ("merged", merged)]);
        shader.input("source", Region::dense(sort.source, sort.dtype, units));
        shader.function("key(at: i32) -> vec2u", ops::sort_key(sort.dtype, "source_get(at)"));
        if run > 1 {
            shader.input("positions", Region::dense(from, DType::U32, units));
        }
        let position = if run > 1 { "i32(positions_get(row + at))" } else { "at" };
        shader.function("position_at(row: i32, at: i32) -> i32", position);
        let (dtype, value) = match is_last && !sort.indices {
            true => (sort.dtype, "source_get(row + position)"),
            false => (DType::U32, "u32(position)"),
        };
        shader.output("out", Region::dense(if is_last { sort.out } else { to }, dtype, units));
        shader.line(format!(
            "fn put(row: i32, at: i32, position: i32) {{ out_set(row + at, {value}); }}"
        ));
        self.dispatch_units("sort", shader, units)
    }
}
