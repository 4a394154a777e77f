//! Attention and its gradients, on each kind of unit that multiplies tiles.

use super::Suite;
use super::case::{Case, Fill};
use weir_ir::DType::{self, *};
use weir_ir::attention::{Attention, Backward, FAR, Lengths, Scoring};
use weir_ir::kernel::Kernel;

/// Causal unless it has a mask.
fn attend(case: &mut Case, lengths: Lengths, dtype: DType, mask: Option<DType>) {
    let shapes = lengths.gradients();
    let Lengths { batch, heads, queries, keys, .. } = lengths;
    let tolerance = (if dtype.size() > 2 { 64.0 } else { 4.0 }, 1.0);
    let [q, k, v] = [0, 1, 2].map(|index| case.input(&shapes[index], dtype, Fill::Plain));
    let (window_right, has_mask) = (if mask.is_some() { FAR } else { 0 }, mask.is_some());
    let forward = Attention {
        scoring: Scoring {
            scale: 0.25f64.to_bits(),
            window_right,
            window_left: FAR,
            has_mask,
            has_sinks: true,
            has_mask_gradient: false,
        },
        lengths,
        used_keys: case.scalar(keys as u64),
        q,
        k,
        v,
        mask: mask.map(|dtype| case.input(&[batch, 1, queries, keys], dtype, Fill::Plain)),
        sinks: Some(case.input(&[1, heads, 1, 1], dtype, Fill::Plain)),
        out: case.output("out", &lengths.result_shape(), dtype, tolerance),
        backward: None,
    };
    if dtype == F64 {
        return case.kernels.push(Kernel::Attention(Box::new(forward)));
    }
    let cotangent = case.input(&lengths.result_shape(), dtype, Fill::Plain);
    let gradients = shapes.map(|shape| case.output("gradient", &shape, dtype, tolerance));
    let backward = Attention {
        backward: Some(Backward { mask_gradient: None, cotangent, gradients }),
        ..forward.clone()
    };
    case.kernels.extend([forward, backward].map(|kernel| Kernel::Attention(Box::new(kernel))));
}

pub fn attention(suite: &mut Suite) {
    let kinds = [
        (BF16, 64, None),
        (F16, 24, Some(Bool)),
        (F32, 20, Some(F32)),
        (F32, 256, None),
        (BF16, 256, None),
        (F64, 20, Some(Bool)),
    ];
    for (dtype, width, mask) in kinds {
        for queries in [1, 70] {
            let lengths =
                Lengths::of(&[2, 4, queries, width], &[2, 2, 150, width], &[2, 2, 150, width]);
            let name = format!("attention of {lengths:?} in {dtype}");
            suite.add(name, move |case| attend(case, lengths, dtype, mask));
        }
    }
}
