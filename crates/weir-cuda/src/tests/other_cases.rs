//! Cases for products, indexing, scans and sorts.

use super::case::{Case, Fill};
use super::{EXACT, Suite};
use weir_ir::DType::{self, *};
use weir_ir::kernel::{
    Access, Addend, Extent, Gather, Index, Kernel, MatMul, Scan, Scatter, Search, Sort,
};
use weir_ir::linalg::{LinalgCall, LinalgOp, Part};
use weir_ir::{ScanOp, ScatterOp};

fn matrices(case: &mut Case, batch: &[usize], [rows, columns]: [usize; 2], dtype: DType) -> Access {
    let transposed = rows.min(columns) > 1 && case.random.below(2) == 0;
    let lines = if transposed { [columns, rows] } else { [rows, columns] };
    let batch = batch.iter().map(|&length| case.random.pick(&[length, length, 1]));
    let dims: Vec<usize> = batch.chain(lines).collect();
    let fill = if dtype == F32 && rows * columns < 1 << 18 { Fill::Spiked } else { Fill::Plain };
    let (mut access, last) = (case.input(&dims, dtype, fill), dims.len() - 1);
    access.strides[last] = 1;
    access.strides[last - 1] = access.strides[last - 1].max(lines[1] as isize);
    if transposed {
        access.strides.swap(last - 1, last);
    }
    access
}

pub fn product(case: &mut Case, batch: &[usize], [m, n, k]: [usize; 3], dtype: DType) {
    let (a, b) = (matrices(case, batch, [m, k], dtype), matrices(case, batch, [k, n], dtype));
    let dims = [batch, &[m, n]].concat();
    let bias = [&vec![1; batch.len() + 1][..], &[n]].concat();
    let choices = [(&bias, 1f64, 1f64), (&bias, 0.5, -2.0), (&dims, 1.0, 1.0), (&dims, -1.5, 0.25)];
    let addend = choices.get(case.random.below(6)).map(|&(dims, alpha, beta)| Addend {
        c: case.input(dims, dtype, Fill::Plain),
        alpha: alpha.to_bits(),
        beta: beta.to_bits(),
    });
    // TF32 would be a hundred times outside this.
    let tolerance = if dtype.size() == 2 { (1.0, 0.1) } else { (32.0, (k as f64).sqrt()) };
    let out = case.output("product", &dims, dtype, tolerance).address;
    case.kernels.push(Kernel::MatMul(MatMul {
        batch: batch.into(),
        m,
        n,
        k,
        dtype: a.dtype,
        a,
        b,
        addend,
        out,
    }));
}

/// With `faulty`, the one value `length` is out of range.
fn index(case: &mut Case, picks: &[usize], length: usize, stride: isize, faulty: bool) -> Index {
    let dtypes = if length < 100 { &[I8, U8, I16, U16, I32, U64][..] } else { &[I32, U32, I64] };
    let dtype = case.random.pick(dtypes);
    let low = if matches!(dtype, I8 | I16 | I32 | I64) { -(length as i64) } else { 0 };
    let values = case.input(picks, dtype, Fill::Between(low, length as i64 + i64::from(faulty)));
    Index { values, length, stride, fault: Some(0) }
}

fn gather(case: &mut Case, picks: &[usize], axes: &[usize], slice: &[usize], dtype: DType) {
    let batch: Vec<usize> = picks.iter().map(|&n| if n < 10 { n } else { 1 }).collect();
    let mut source = case.input(&[&batch, axes, slice].concat(), dtype, Fill::Plain);
    let strides: Vec<isize> = source.strides.drain(picks.len()..picks.len() + axes.len()).collect();
    let faulty = case.random.below(2) == 0;
    let indices = axes.iter().zip(strides).zip(0..).map(|((&length, stride), fault)| Index {
        fault: Some(fault),
        ..index(case, picks, length, stride, faulty && fault == 0)
    });
    let indices = indices.collect();
    let out = case.output("gathered", &[picks, slice].concat(), dtype, EXACT).address;
    let (picks, slice) = (picks.into(), slice.into());
    case.kernels.push(Kernel::Gather(Gather { index_shape: picks, slice, source, indices, out }));
}

fn scatter(
    case: &mut Case,
    [batch, count, places, slice]: [usize; 4],
    op: ScatterOp,
    dtype: DType,
) {
    let axes = if places % 2 == 0 { vec![(places / 2, 2), (2, 1)] } else { vec![(places, 1)] };
    let faulty = case.random.below(2) == 0;
    let indices = axes.into_iter().zip(0..).map(|((length, stride), fault)| Index {
        fault: Some(fault),
        ..index(case, &[batch, count], length, stride, faulty && fault == 0)
    });
    let indices = indices.collect();
    let crowd = (count / places + 8) as f64;
    let (fill, tolerance) = match op {
        ScatterOp::Add => (Fill::Plain, (crowd.sqrt() + 4.0, crowd.sqrt())),
        ScatterOp::Mul => (Fill::Factors, (crowd, 0.0)),
        _ => (Fill::Plain, EXACT),
    };
    let updates = case.input(&[batch, count, slice], dtype, fill);
    let target = case.output("target", &[batch, places, slice], dtype, tolerance).address;
    let (picks, sort) = (None, None);
    let scatter =
        Scatter { op, batch, count, places, slice, indices, updates, target, picks, sort };
    case.kernels.push(Kernel::Scatter(scatter));
}

fn scans(case: &mut Case, dims: [usize; 3], op: ScanOp, dtype: DType) {
    let [outer, reduced, inner] = dims;
    let (fill, tolerance) = match op {
        ScanOp::Sum => (Fill::Factors, (32.0, 0.0)),
        ScanOp::LogAddExp => (Fill::Plain, (32.0 + (reduced as f64).sqrt(), 1.0)),
        ScanOp::Prod => (Fill::Factors, (reduced as f64, 0.0)),
        ScanOp::Max | ScanOp::Min => (Fill::Plain, EXACT),
    };
    let (source, extent) =
        (case.contiguous(&dims, dtype, fill).address, Extent { outer, reduced, inner });
    for (reverse, inclusive) in [(false, true), (true, false), (case.random.below(2) == 0, false)] {
        let out = case.output("scanned", &dims, dtype, tolerance).address;
        case.kernels.push(Kernel::Scan(Scan {
            op,
            dtype,
            extent,
            reverse,
            inclusive,
            source,
            out,
        }));
    }
}

fn sorts(case: &mut Case, rows: usize, length: usize, dtype: DType) {
    let source = case.contiguous(&[rows, length], dtype, Fill::Extreme).address;
    for indices in [false, true] {
        let result = if indices { U32 } else { dtype };
        let out = case.output("sorted", &[rows, length], result, EXACT).address;
        case.kernels.push(Kernel::Sort(Sort { dtype, rows, length, indices, source, out }));
        if !indices {
            let (sorted, out) = (out, case.output("places", &[rows, length], U32, EXACT).address);
            let (values, count, right) = (source, length, case.random.below(2) == 0);
            let search = Search { dtype, rows, length, count, right, sorted, values, out };
            case.kernels.push(Kernel::Search(search));
        }
    }
}

pub fn products(suite: &mut Suite) {
    let shapes: [(&[usize], [usize; 3]); 19] = [
        (&[], [1, 1, 1]),
        (&[], [1, 1, 70000]),
        (&[], [1, 1536, 576]),
        (&[], [700, 1, 3000]),
        (&[], [320, 200, 30]),
        (&[], [200, 27, 320]),
        (&[], [5000, 256, 2]),
        (&[], [5000, 2, 256]),
        (&[500], [3, 3, 3]),
        (&[2, 3], [1, 130, 64]),
        (&[], [256, 256, 256]),
        (&[], [255, 129, 333]),
        (&[], [64, 48, 20000]),
        (&[], [8, 1024, 1024]),
        (&[5], [128, 96, 160]),
        (&[3, 4], [100, 64, 72]),
        (&[], [2300, 445, 75]),
        (&[3, 11], [250, 128, 64]),
        (&[], [1000, 4000, 72]),
    ];
    for (batch, sizes) in shapes {
        for dtype in [F32, F32, F32, BF16, BF16, F16, F64, C64] {
            let name = format!("product of {dtype} {batch:?} {sizes:?}");
            suite.add(name, move |case| product(case, batch, sizes, dtype));
        }
    }
}

pub fn indexing(suite: &mut Suite) {
    let shapes: [[&[usize]; 3]; 6] = [
        [&[], &[5], &[]],
        [&[320, 3], &[27], &[10]],
        [&[3, 5000], &[1000], &[]],
        [&[40], &[7, 9], &[3, 5]],
        [&[100], &[300], &[768]],
        [&[2, 30], &[4, 3, 2], &[2, 1, 17]],
    ];
    for shape @ [picks, axes, slice] in shapes {
        for dtype in [F32, BF16, Bool, C64] {
            let name = format!("gather of {dtype} {shape:?}");
            suite.add(name, move |case| gather(case, picks, axes, slice, dtype));
        }
    }
    let shapes = [
        [1, 1, 1, 1],
        [320, 1, 27, 1],
        [2, 7, 4, 33],
        [1, 960, 27, 10],
        [3, 100, 50, 70],
        [1, 2000, 501, 96],
        [1, 300_000, 3, 1],
        [3, 5000, 70_000, 2],
        [700, 9, 4001, 1],
    ];
    let mut others = DType::ALL.into_iter().cycle();
    for sizes in shapes {
        use ScatterOp::*;
        for (op, other) in [Assign, Add, Mul, Max, Min].into_iter().zip(&mut others) {
            let allowed = other != Bool || !matches!(op, Add | Mul);
            for dtype in [F32].into_iter().chain(allowed.then_some(other)) {
                let name = format!("scatter {op:?} of {dtype} {sizes:?}");
                suite.add(name, move |case| scatter(case, sizes, op, dtype));
            }
        }
        suite.add(format!("wide scatter {sizes:?}"), move |case| scatter(case, sizes, Add, BF16));
    }
}

pub fn scans_and_sorts(suite: &mut Suite) {
    let shapes = [
        [1, 1, 1],
        [50, 13, 1],
        [3, 1000, 1],
        [2, 8192, 1],
        [2, 100_001, 1],
        [3, 5, 7],
        [2, 5000, 9],
    ];
    let mut others = [F64, I32, C64, U8, I64, I16, U64].into_iter().cycle();
    for dims in shapes {
        use ScanOp::*;
        for (op, other) in [Sum, Prod, Max, Min, LogAddExp].into_iter().zip(&mut others) {
            for dtype in [F32, if op == LogAddExp { F64 } else { other }] {
                suite.add(format!("scan {op:?} of {dtype} {dims:?}"), move |c| {
                    scans(c, dims, op, dtype)
                });
            }
        }
    }
    for dtype in DType::ALL {
        for (rows, length) in [(3, 1), (700, 5), (3, 1000), (2, 4096), (5, 16_385), (2, 140_001)] {
            let name = format!("sort of {dtype} {rows} x {length}");
            suite.add(name, move |case| sorts(case, rows, length, dtype));
        }
    }
}

/// These are only to be compiled. They round unlike the CPU's, so Python's tests check the results.
pub fn factorizations(suite: &mut Suite) {
    for (side, dtype) in [(9, DType::F32), (300, DType::F64)] {
        let (rows, columns) = (side + 1, side);
        for op in [
            LinalgOp::Cholesky { side },
            LinalgOp::Lu { rows, columns },
            LinalgOp::Qr { rows, columns },
            LinalgOp::Solve { name: "solve", part: Part::Whole, side, columns },
        ] {
            let (inputs, outputs) = (vec![1, 2], vec![3, 4, 5]);
            let batch = LinalgCall { op, dtype, count: 20, inputs, outputs, fault: 0 };
            let name = format!("{} of {dtype}", op.name());
            suite.add(name, move |case| case.kernels.push(Kernel::Linalg(batch.clone())));
        }
    }
}
