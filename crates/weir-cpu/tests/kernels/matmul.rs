//! Products in every layout, dtype and method.

use crate::{Memory, Random, rounded};
use weir_ir::kernel::{Access, Addend, Kernel, MatMul};
use weir_ir::shape::contiguous_strides;
use weir_ir::{DType, Scalar};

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
    let lengths = [1, 1, 2, 3, 5, 8, 13, 16, 27, 32, 50, 100, 200, 401, 800, 1100, 4200];
    for seed in 0..1212 {
        let random = &mut Random::new(seed);
        let mut sizes =
            [&[1, 1, 3][..], &lengths, &lengths, &lengths].map(|from| random.pick(from));
        let [batch, m, n, k] = sizes;
        if seed >= 1200 {
            // These take rounds with few threads, and not with many.
            sizes = random.pick(&[[1, 70, 530, 390], [2, 150, 131, 650]]);
        } else if batch * m * n * k > 4_000_000 || batch * (m * n).max(k * m.max(n)) > 200_000 {
            continue;
        }
        let [batch, m, n, k] = sizes;
        let dtype =
            random.pick(&[DType::F32, DType::F32, DType::F16, DType::BF16, DType::F64, DType::C64]);
        // Whole numbers check the values, and fractions that the threads change no bits.
        let exact = seed % 4 != 0;
        let memory = &mut Memory::new();
        let (a_dims, b_dims, dims) = ([batch, m, k], [batch, k, n], [batch, m, n]);
        let [a, b] = [a_dims, b_dims].map(|dims| {
            let count = dims.iter().product();
            let values = if exact { random.integers(count, 3) } else { random.fractions(count) };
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
        let kernel = MatMul { batch: [batch][..].into(), m, n, k, a, b, addend, out: out.address };
        memory.run(Kernel::MatMul(kernel.clone()));
        for (index, found) in memory.read(&out, &dims).into_iter().enumerate() {
            let (row, column) = (index / n, index / (m * n) * k * n + index % n);
            let sum: f64 = (0..k).map(|step| left[row * k + step] * right[column + step * n]).sum();
            let expected = rounded(alpha * sum + beta * added[index], dtype);
            let tolerance = if exact { 0.0 } else { 1e-4 + expected.abs() / 100.0 };
            assert!((found - expected).abs() <= tolerance, "{found} for {expected} in {kernel:?}");
        }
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
        a,
        b,
        addend: None,
        out: out.address,
    }));
    assert_eq!(memory.read_bits(&out, &[1]), [Scalar::Complex(-5.0, 10.0).to_bits(DType::C64)]);
}
