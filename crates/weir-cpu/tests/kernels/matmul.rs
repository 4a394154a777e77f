//! Products in every layout, dtype and method.

use crate::{CPU, Memory, Random, rounded};
use weir_ir::kernel::{Access, Addend, Kernel, MatMul};
use weir_ir::shape::contiguous_strides;
use weir_ir::{DType, Scalar};

/// AMX has an order of its own, which is not specified to the bit.
pub fn may_use_amx(dtype: DType) -> bool {
    dtype == DType::BF16 && CPU.info().architecture.starts_with("amx")
}

/// The sum of products in the CPU's order: chains of 256 fused multiply-adds, added in turn.
pub fn ordered_sum(terms: &[(f64, f64)], dtype: DType) -> f64 {
    let runs = terms.chunks(256).map(|run| {
        run.iter().fold(0.0, |sum: f64, &(a, b)| match dtype {
            DType::F64 => a.mul_add(b, sum),
            _ => (a as f32).mul_add(b as f32, sum as f32).into(),
        })
    });
    runs.reduce(|total, run| rounded(total + run, dtype.accumulator())).unwrap()
}

/// A batch of matrices that may be transposed, padded or one for the whole batch.
fn matrices(
    memory: &mut Memory,
    random: &mut Random,
    dtype: DType,
    dims: [usize; 3],
    values: &[f64],
) -> Access {
    let [_, rows, columns] = dims.map(|length| length as isize);
    let pad = random.pick(&[0, 0, 3]);
    let (row_stride, column_stride, size) = match random.below(2) {
        0 => (columns + pad, 1, rows * (columns + pad)),
        _ => (1, rows + pad, columns * (rows + pad)),
    };
    memory.filled(dtype, &dims, &[size * random.pick(&[0, 1]), row_stride, column_stride], values)
}

#[test]
fn random_products_match_the_reference() {
    let lengths = [1, 1, 2, 3, 5, 8, 10, 13, 16, 27, 32, 50, 100, 200, 401, 800, 1100, 4200];
    for seed in 0..1216 {
        let random = &mut Random::new(seed);
        let mut sizes =
            [&[1, 1, 3][..], &lengths, &lengths, &lengths].map(|from| random.pick(from));
        let [batch, m, n, k] = sizes;
        if seed >= 1200 {
            // Two take rounds with few threads, and not with many. The others' packed rows have
            // several blocks of K.
            sizes =
                [[1, 70, 530, 390], [2, 150, 131, 650], [1, 300, 17, 4200], [1, 30, 40, 11_000]]
                    [seed as usize % 4];
        } else if batch * m * n * k > 4_000_000 || batch * (m * n).max(k * m.max(n)) > 200_000 {
            continue;
        }
        let [batch, m, n, k] = sizes;
        let dtype =
            random.pick(&[DType::F32, DType::F32, DType::F16, DType::BF16, DType::F64, DType::C64]);
        // Some products are so small that their sums are subnormal.
        let size = if may_use_amx(dtype) { 1.0 } else { random.pick(&[1.0, 1.0, 1.0, 1e-20]) };
        let memory = &mut Memory::new();
        let (a_dims, b_dims, dims) = ([batch, m, k], [batch, k, n], [batch, m, n]);
        let [a, b] = [a_dims, b_dims].map(|dims| {
            let mut values = random.fractions(dims.iter().product());
            values.iter_mut().for_each(|value| *value *= size);
            matrices(memory, random, dtype, dims, &values)
        });
        let mut strides = random.strides(&dims);
        strides.iter_mut().for_each(|stride| *stride *= random.pick(&[0, 1]));
        let c = memory.filled(dtype, &dims, &strides, &random.integers(batch * m * n, 3));
        let [left, right, added] =
            [(&a, a_dims), (&b, b_dims), (&c, dims)].map(|(it, dims)| memory.read(it, &dims));
        let (alpha, beta): (f64, f64) = random.pick(&[(1.0, 0.0), (1.0, 1.0), (0.5, -2.0)]);
        let addend =
            (beta != 0.0).then(|| Addend { c, alpha: alpha.to_bits(), beta: beta.to_bits() });
        let out = memory.array(dtype, &dims, &contiguous_strides(&dims));
        let kernel = MatMul {
            batch: [batch][..].into(),
            m,
            n,
            k,
            dtype: a.dtype,
            a,
            b,
            addend,
            out: out.address,
        };
        memory.run(Kernel::MatMul(kernel.clone()));
        let results = memory.read(&out, &dims);
        // Of a large result, a spread of elements is checked.
        let spacing = (batch * m * n * k / 400_000) | 1;
        for (index, &found) in results.iter().enumerate().rev().step_by(spacing) {
            let (row, column) = (index / n, index / (m * n) * k * n + index % n);
            let terms: Vec<_> =
                (0..k).map(|step| (left[row * k + step], right[column + step * n])).collect();
            let wide = |value| rounded(value, dtype.accumulator());
            let sum = wide(alpha * ordered_sum(&terms, dtype));
            let expected = rounded(wide(sum + beta * added[index]), dtype);
            let tolerance = if may_use_amx(dtype) { 1e-4 + expected.abs() / 100.0 } else { 0.0 };
            assert!((found - expected).abs() <= tolerance, "{found} for {expected} in {kernel:?}");
        }
        memory.run(Kernel::MatMul(MatMul { batch: [1][..].into(), m: 1, ..kernel.clone() }));
        assert_eq!(memory.read(&out, &[1, 1, n]), results[..n], "a row alone, of {kernel:?}");
    }
}

#[test]
fn a_sum_that_is_resumed_between_runs_has_the_bits_of_the_whole() {
    let lengths = [1, 2, 3, 4, 7, 20, 50, 150];
    for seed in 0..160 {
        let (random, memory) = (&mut Random::new(seed), &mut Memory::new());
        let [m, n] = [random.pick(&lengths[1..]), random.pick(&lengths)];
        let (first, rest) = (random.pick(&[256, 512]), random.pick(&[32, 130, 256, 300]));
        let (k, dtype) = (first + rest, random.pick(&[DType::F32, DType::F16, DType::BF16]));
        let b_strides = random.pick(&[[n as isize, 1], [1, k as isize]]);
        let [a, b] = [([m, k], [1, m as isize]), ([k, n], b_strides)].map(|(dims, strides)| {
            memory.filled(dtype, &dims, &strides, &random.fractions(dims[0] * dims[1]))
        });
        let [out, sums] =
            [dtype, DType::F32].map(|dtype| memory.array(dtype, &[m, n], &[n as isize, 1]));
        let batch = Default::default();
        let whole = MatMul { batch, m, n, k, a, b, addend: None, dtype, out: out.address };
        let mut wide = MatMul { dtype: DType::F32, out: sums.address, ..whole.clone() };
        memory.run(Kernel::MatMul(whole));
        memory.run(Kernel::MatMul(wide.clone()));
        let expected = memory.read(&sums, &[m, n]);
        let narrowed: Vec<_> = expected.iter().map(|&sum| rounded(sum, dtype)).collect();
        assert_eq!(narrowed, memory.read(&out, &[m, n]), "{wide:?}");

        memory.run(Kernel::MatMul(MatMul { k: first, ..wide.clone() }));
        for (operand, axis) in [(&mut wide.a, 1), (&mut wide.b, 0)] {
            let skipped = first * operand.strides[axis] as usize * dtype.size();
            let start = memory.args[operand.address as usize].0 + skipped as u64;
            operand.address = memory.arg(start, true);
        }
        let addend = Some(Addend { c: sums.clone(), alpha: 1f64.to_bits(), beta: 1f64.to_bits() });
        memory.run(Kernel::MatMul(MatMul { k: rest, addend, ..wide.clone() }));
        assert_eq!(memory.read(&sums, &[m, n]), expected, "{wide:?}");
    }
}

#[test]
fn complex_products_mix_their_parts() {
    let memory = &mut Memory::new();
    let [a, b, out] = [0; 3].map(|_| memory.array(DType::C64, &[1, 1], &[1, 1]));
    memory.write_bits(&a, &[1], &[Scalar::Complex(1.0, 2.0).to_bits(DType::C64)]);
    memory.write_bits(&b, &[1], &[Scalar::Complex(3.0, 4.0).to_bits(DType::C64)]);
    memory.run(Kernel::MatMul(MatMul {
        batch: Default::default(),
        m: 1,
        n: 1,
        k: 1,
        dtype: DType::C64,
        a,
        b,
        addend: None,
        out: out.address,
    }));
    assert_eq!(memory.read_bits(&out, &[1]), [Scalar::Complex(-5.0, 10.0).to_bits(DType::C64)]);
}
