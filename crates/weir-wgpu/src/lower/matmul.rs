//! Matmuls of strided matrices.

use super::gemm::{Gemm, Method, is_gemv};
use super::{Derived, Lowering};
use crate::shader::{Region, Shader};
use weir_ir::kernel::{Access, Level, MatMul, Op};
use weir_ir::rewrite::Builder;
use weir_ir::shape::{contiguous_strides, element_count};
use weir_ir::{BinaryOp, DType, ReduceOp, Result, Scalar, Shape};

fn with_batch(matmul: &MatMul, last: [usize; 2]) -> Shape {
    matmul.batch.iter().copied().chain(last).collect()
}

impl Lowering {
    pub(super) fn matmul(&mut self, matmul: &MatMul) -> Result<()> {
        let strides = contiguous_strides(&with_batch(matmul, [matmul.m, matmul.n]));
        let out = Access { address: matmul.out, dtype: matmul.a.dtype, strides };
        match out.dtype {
            DType::F16 | DType::BF16 | DType::F32 => self.matmul_into(matmul, out),
            _ => self.matmul_as_reduction(matmul, out),
        }
    }

    pub(super) fn matmul_into(&mut self, matmul: &MatMul, out: Access) -> Result<()> {
        let &MatMul { m, n, k, .. } = matmul;
        let rank = matmul.batch.len();
        let fits = |access, last| self.fits(&Region::strided(access, &with_batch(matmul, last)));
        let (left_fits, right_fits) = (fits(&matmul.a, [m, k]), fits(&matmul.b, [k, n]));
        if !(left_fits && right_fits && fits(&out, [m, n])) {
            // Cutting across an operand's stored rows would leave its span as it is.
            let dim = matmul.batch.iter().position(|&length| length > 1).or(match right_fits {
                true => (m > 1 && (left_fits || matmul.a.strides[rank] > 1)).then_some(rank),
                false => (n > 1 && matmul.b.strides[rank + 1] > 1).then_some(rank + 1),
            });
            if let Some(dim) = dim {
                return self.matmul_in_halves(matmul, out, dim);
            }
        }

        let mut shader = Shader::default();
        let mut locate = shader.split("batch", &matmul.batch);
        // A GEMV reads a column-major left operand an element at a time.
        let is_row_major = matmul.a.strides[rank + 1] == 1;
        let is_gemv = is_gemv(if is_row_major { m } else { 2 * m }, n);
        let k_major = [is_row_major || is_gemv, matmul.b.strides[rank] == 1];
        let method = match self.matrices_for(out.dtype) {
            _ if is_gemv => Method::Gemv,
            Some(matrices) => Method::Matrices(matrices),
            None => Method::Tiles,
        };
        let operands =
            [("left", &matmul.a, [m, k], !k_major[0]), ("right", &matmul.b, [k, n], k_major[1])];
        let addend = matmul.addend.as_ref().map(|addend| ("addend", &addend.c, [m, n], false));
        let mut starts = Vec::new();
        for (side, access, last, is_transposed) in operands.into_iter().chain(addend) {
            starts.push(self.dispatches.len());
            let (mut access, mut dims) = (access.clone(), with_batch(matmul, last));
            if is_transposed {
                access.strides.swap(rank, rank + 1);
                dims.swap(rank, rank + 1);
            }
            let takes_matrices = matches!(method, Method::Matrices(_)) && side != "addend";
            let takes_pairs = is_gemv && (side == "left" || is_transposed);
            let read_as = if takes_matrices || takes_pairs { method } else { Method::Tiles };
            shader.matrix(side, &access, &dims, read_as);
            if takes_matrices {
                let along_k = rank + usize::from(k_major[usize::from(side == "right")]);
                let strides =
                    self.line_ranges(&mut shader, side, (&access, &dims), along_k..along_k + 1)?;
                let first = shader.offset(&format!("{side}_range"), &matmul.batch, &strides);
                locate += &format!("{side}_first_line = {first};\n");
                shader.line(format!("var<private> {side}_first_line: i32;"));
                let step = strides[rank] + strides[rank + 1];
                let range = format!("{side}_range_at({side}_first_line + line * {step})");
                shader.function(format!("{side}_range(line: i32) -> vec2u"), range);
            }
            let base = shader.offset(side, &matmul.batch, &access.strides);
            locate += &format!("{side}_base = {base};\n");
        }
        self.merge_sequences(starts[0], starts[1])?;
        shader.line(format!("fn locate(batch: i32) {{\n{locate}}}"));
        if let Some(addend) = &matmul.addend {
            let (alpha, beta) =
                (shader.real("alpha", addend.alpha), shader.real("beta", addend.beta));
            shader.function(
                "epilogue(sums: vec4f, is_first: bool, row: i32, column: i32) -> vec4f",
                format!("{alpha} * sums + select(vec4f(), {beta} * addend(row, column), is_first)"),
            );
        }
        let batch_stride = if rank == 0 { 0 } else { out.strides[rank - 1] };
        let out = Access { strides: [batch_stride, out.strides[rank], 1][..].into(), ..out };
        let (batches, has_epilogue) = (element_count(&matmul.batch), matmul.addend.is_some());
        let gemm = Gemm {
            method,
            batches,
            m,
            n,
            k,
            k_major,
            out,
            has_epilogue,
            has_padding: false,
            packed_run: None,
        };
        self.gemm("matmul", shader, gemm)
    }

    /// `dim` counts the batch, the rows and the columns.
    fn matmul_in_halves(&mut self, matmul: &MatMul, out: Access, dim: usize) -> Result<()> {
        let rank = matmul.batch.len();
        let length = with_batch(matmul, [matmul.m, matmul.n])[dim];
        let middle = if length > 8 { (length / 2).next_multiple_of(4) } else { length / 2 };
        for range in [0..middle, middle..length] {
            let (mut half, mut out) = (matmul.clone(), out.clone());
            let MatMul { batch, m, n, a, b, addend, .. } = &mut half;
            *batch.iter_mut().chain([m, n]).nth(dim).expect("it is a dimension") = range.len();
            let moved =
                [(dim != rank + 1).then_some(a), (dim != rank).then_some(b), Some(&mut out)];
            for access in moved.into_iter().flatten().chain(addend.as_mut().map(|it| &mut it.c)) {
                self.advance(access, access.strides[dim] * range.start as isize);
            }
            self.matmul_into(&half, out)?;
        }
        Ok(())
    }

    /// For the dtypes that have no shader of their own.
    fn matmul_as_reduction(&mut self, matmul: &MatMul, out: Access) -> Result<()> {
        let (rank, dtype) = (matmul.batch.len(), out.dtype);
        // The dimensions are the batch, then rows, the sum and columns.
        let without = |access: &Access, dim: usize| {
            let mut access = access.clone();
            access.strides.insert(rank + dim, 0);
            access
        };
        let mut dims = with_batch(matmul, [matmul.m, matmul.n]);
        dims.insert(rank + 1, matmul.k);
        let mut builder = Builder::new(dims, rank + 1..rank + 2);
        let a = builder.load(without(&matmul.a, 2), Level::Element);
        let b = builder.load(without(&matmul.b, 0), Level::Element);
        let term = builder.push(Op::Binary(BinaryOp::Mul, a, b), dtype, Level::Element);
        let mut total = builder.push(Op::Reduce(ReduceOp::Sum, term), dtype, Level::Row);
        if let Some(addend) = &matmul.addend {
            let c = builder.load(without(&addend.c, 1), Level::Row);
            let [gemm, c] = [(total, addend.alpha), (c, addend.beta)].map(|(value, factor)| {
                let bits = Scalar::from(f64::from_bits(factor)).to_bits(dtype);
                let factor = Op::Scalar(self.derive(Derived::Constant(bits)));
                let factor = builder.push(factor, dtype, Level::Uniform);
                builder.push(Op::Binary(BinaryOp::Mul, factor, value), dtype, Level::Row)
            });
            total = builder.push(Op::Binary(BinaryOp::Add, gemm, c), dtype, Level::Row);
        }
        builder.store(total, out.address, without(&out, 1).strides, Level::Row);
        self.fused(builder.0)
    }
}
