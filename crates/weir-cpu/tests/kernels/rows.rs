//! Scans and sorts.

use crate::{Memory, Random, rounded};
use weir_ir::kernel::{Extent, Kernel, Scan, Sort};
use weir_ir::{DType, ScanOp};

#[test]
fn scans_match_the_reference() {
    for seed in 0..120 {
        let random = &mut Random::new(seed);
        let [outer, reduced, inner] =
            [&[1, 9][..], &[1, 5, 30], &[1, 1, 3, 5, 600]].map(|from| random.pick(from));
        let (extent, count) = (Extent { outer, reduced, inner }, outer * reduced * inner);
        let op =
            random.pick(&[ScanOp::Sum, ScanOp::Prod, ScanOp::Max, ScanOp::Min, ScanOp::LogAddExp]);
        let exact = matches!(op, ScanOp::Sum | ScanOp::Prod);
        let dtype = random.pick(&[DType::F32, DType::F64, DType::I64][..if exact { 3 } else { 2 }]);
        let (reverse, inclusive) = (random.below(2) == 0, random.below(2) == 0);
        let (memory, values) = (&mut Memory::new(), random.integers(count, 2));
        let (source, out) =
            (memory.filled(dtype, &[count], &[1], &values), memory.array(dtype, &[count], &[1]));
        let kernel = Scan {
            op,
            dtype,
            extent,
            reverse,
            inclusive,
            source: source.address,
            out: out.address,
        };
        memory.run(Kernel::Scan(kernel.clone()));
        for (index, found) in memory.read(&out, &[count]).into_iter().enumerate() {
            let own = index / inner % reduced;
            let counts =
                |&step: &usize| if step == own { inclusive } else { (step > own) == reverse };
            let terms =
                (0..reduced).filter(counts).map(|step| values[index - own * inner + step * inner]);
            let expected = match op {
                ScanOp::Sum => terms.sum(),
                ScanOp::Prod => terms.product(),
                ScanOp::Max => terms.fold(f64::NEG_INFINITY, f64::max),
                ScanOp::Min => terms.fold(f64::INFINITY, f64::min),
                ScanOp::LogAddExp => terms.map(f64::exp).sum::<f64>().ln(),
            };
            assert!(found == expected || (found - expected).abs() < 1e-5, "{kernel:?}");
        }
    }
}

#[test]
fn threads_share_the_scan_of_a_long_row() {
    let (random, extent) = (&mut Random::new(1), Extent { outer: 2, reduced: 13_000, inner: 1 });
    for case in 0..8 {
        let [sums, reverse, inclusive] = [1, 2, 4].map(|bit| case & bit != 0);
        let (op, start) = if sums { (ScanOp::Sum, 0.0) } else { (ScanOp::Max, f64::NEG_INFINITY) };
        let (dtype, dims) = (DType::F32, [extent.elements()]);
        let (memory, mut values) = (&mut Memory::new(), random.integers(dims[0], 30_000));
        let source = memory.filled(dtype, &dims, &[1], &values).address;
        let out = memory.array(dtype, &dims, &[1]);
        memory.run(Kernel::Scan(Scan {
            op,
            dtype,
            extent,
            reverse,
            inclusive,
            source,
            out: out.address,
        }));
        for row in values.chunks_mut(extent.reduced) {
            let mut total = start;
            for step in 0..row.len() {
                let value = &mut row[if reverse { extent.reduced - 1 - step } else { step }];
                let next = if sums { total + *value } else { total.max(*value) };
                (*value, total) = (rounded(if inclusive { next } else { total }, dtype), next);
            }
        }
        assert!(memory.read(&out, &dims) == values, "case {case}");
    }
}

#[test]
fn sorts_are_stable_with_nans_last() {
    let random = &mut Random::new(3);
    for dtype in DType::ALL {
        for (rows, length) in [(1, 1), (30, 40), (5, 700), (1, 17_000)] {
            let (memory, dims) = (&mut Memory::new(), [rows * length]);
            let mut values = random.integers(rows * length, 3000);
            for special in [f64::NAN, -f64::NAN, 0.0, -0.0, f64::INFINITY, -0.25].repeat(20) {
                values[random.below(rows * length)] = special;
            }
            let source = memory.filled(dtype, &dims, &[1], &values);
            let (values, bits) = (memory.read(&source, &dims), memory.read_bits(&source, &dims));
            let key = |&at: &usize| {
                (
                    at / length,
                    values[at].is_nan(),
                    if values[at].is_nan() { 0.0 } else { values[at] },
                )
            };
            let mut order: Vec<usize> = (0..rows * length).collect();
            // An `f64` cannot tell large unsigned integers apart.
            order.sort_by(|a, b| {
                key(a).partial_cmp(&key(b)).unwrap().then_with(|| match dtype {
                    DType::U64 => bits[*a].cmp(&bits[*b]),
                    _ => a.cmp(b),
                })
            });
            for indices in [false, true] {
                let out = memory.array(if indices { DType::U32 } else { dtype }, &dims, &[1]);
                let kernel =
                    Sort { dtype, rows, length, indices, source: source.address, out: out.address };
                memory.run(Kernel::Sort(kernel.clone()));
                let expected =
                    order.iter().map(|&at| if indices { (at % length) as u64 } else { bits[at] });
                assert!(memory.read_bits(&out, &dims).into_iter().eq(expected), "{kernel:?}");
            }
        }
    }
}
