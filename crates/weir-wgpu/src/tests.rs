//! What the Python tests cannot reach: the translation to Metal, and the loss of a device.

use crate::Adapter;
use crate::abilities::Abilities;
use crate::lower::Lowering;
use crate::source::Source;
use naga::valid::{Capabilities, ValidationFlags, Validator};
use std::time::Duration;
use weir_ir::attention::{Attention, Backward, Lengths, Scoring};
use weir_ir::backend::{Backend, Pages};
use weir_ir::convolution::{Axis, Convolution, Convolve, Role};
use weir_ir::kernel::*;
use weir_ir::quantized::{GatherMatMul, Mode, Packing};
use weir_ir::rewrite::Builder;
use weir_ir::shape::contiguous_strides;
use weir_ir::{BinaryOp, DType, Error, ReduceOp, ScanOp, ScatterOp, UnaryOp};

const SMALL: Abilities = Abilities {
    bindings: 8,
    binding_bytes: 128 << 20,
    grid_width: 65535,
    immediate_bytes: 0,
    subgroup: 1,
    approximates: true,
};

fn dense(dtype: DType, dims: &[usize]) -> Access {
    Access { address: 1, dtype, strides: contiguous_strides(dims) }
}

fn index(picks: &[usize]) -> Index {
    Index { values: dense(DType::I32, picks), length: 5, stride: 1, fault: Some(0) }
}

/// Applies ops in turn, and subtracts each row's sum.
fn fused(dtype: DType, dims: [usize; 3], unary: &[UnaryOp], binary: &[BinaryOp]) -> Kernel {
    let mut builder = Builder::new(dims[..].into(), 1..2);
    let mut value = builder.load(dense(dtype, &dims), Level::Element);
    for &op in unary {
        value = builder.push(Op::Unary(op, value), dtype, Level::Element);
    }
    for &op in binary {
        let other = builder.load(dense(dtype, &dims), Level::Element);
        value = builder.push(Op::Binary(op, value, other), dtype, Level::Element);
    }
    for other in DType::ALL {
        value = builder.cast(value, other);
    }
    value = builder.cast(value, dtype.accumulator());
    let sum = builder.push(Op::Reduce(ReduceOp::Sum, value), dtype.accumulator(), Level::Row);
    value =
        builder.push(Op::Binary(BinaryOp::Sub, value, sum), dtype.accumulator(), Level::Element);
    value = builder.cast(value, dtype);
    builder.store(value, 2, contiguous_strides(&dims), Level::Element);
    Kernel::Fused(builder.0)
}

fn fused_kernels() -> [Kernel; 4] {
    use {BinaryOp::*, UnaryOp::*};
    let inexact = [Rsqrt, Exp, Log2, Log1p, Tan, Asin, Acos, Atan, Tanh, Asinh, Acosh, Atanh];
    let whole = [Mul, Pow, Max, FloorDiv, Rem, Xor, Shl, Shr];
    [
        fused(
            DType::F16,
            [8, 64, 1],
            &[&inexact[..], &[Erf, ErfInv, NormalCdf, NormalPdf]].concat(),
            &[Pow, Rem, Atan2],
        ),
        fused(DType::C64, [2, 9000, 1], &inexact, &[Div, Pow, Min]),
        fused(DType::I64, [2, 9000, 8], &[Abs, Sign, Not], &whole),
        fused(DType::I8, [3, 5, 1], &[Abs, Neg], &whole),
    ]
}

fn products() -> Vec<Kernel> {
    let dtype = DType::BF16;
    let plain = [[1, 64, 4096], [70, 30, 9], [2048, 2048, 64]].map(|[m, n, k]| {
        let addend = Some(Addend { c: dense(dtype, &[m, n]), alpha: 0, beta: 0 });
        let (a, b) = (dense(dtype, &[m, k]), dense(dtype, &[k, n]));
        Kernel::MatMul(MatMul {
            batch: [][..].into(),
            m,
            n,
            k,
            dtype: a.dtype,
            a,
            b,
            addend,
            out: 2,
        })
    });
    let quantized = Mode::ALL.map(|mode| {
        let scales = dense(if mode == Mode::Affine { dtype } else { DType::U8 }, &[5, 8]);
        let biases = (mode == Mode::Affine).then(|| scales.clone());
        Kernel::GatherMatMul(GatherMatMul {
            batch: 2,
            m: 1,
            n: 8,
            k: 64,
            x: dense(dtype, &[2, 1, 64]),
            weights: dense(DType::U32, &[5, 8]),
            transposed: true,
            packing: Some(Packing { format: mode.default_format(), scales, biases }),
            expert_indices: Some(index(&[2])),
            out: 2,
        })
    });
    let convolutions = [Role::Input, Role::Weights, Role::Output].map(|result| {
        let axes = [Axis::UNIT, Axis::UNIT, Axis { input: 9, output: 7, taps: 3, ..Axis::UNIT }];
        let convolution =
            Convolution { result, batch: 2, groups: 2, channels: 3, features: 8, rank: 1, axes };
        Kernel::Convolve(Box::new(Convolve { convolution, dtype, operands: [1, 2], out: 3 }))
    });
    [&plain[..], &quantized, &convolutions].concat()
}

fn attention(length: usize, has_backward: bool) -> Kernel {
    let shape = [2, 4, length, 192];
    let of = |dtype| dense(dtype, &shape);
    let [q, k, v, out, cotangent] = [DType::F32; 5].map(of);
    Kernel::Attention(Box::new(Attention {
        scoring: Scoring {
            scale: 0,
            window_right: 0,
            window_left: 8,
            has_mask: true,
            has_sinks: true,
            has_mask_gradient: false,
        },
        lengths: Lengths::of(&shape, &shape, &shape),
        used_keys: 2,
        q,
        k,
        v,
        mask: Some(of(DType::Bool)),
        sinks: Some(of(DType::F32)),
        out,
        backward: has_backward.then(|| Backward {
            mask_gradient: None,
            cotangent,
            gradients: [DType::F32; 4].map(of),
        }),
    }))
}

fn others() -> [Kernel; 8] {
    let (dtype, source, out) = (DType::F32, 1, 2);
    let extent = Extent { outer: 2, reduced: 100, inner: 3 };
    [
        attention(1, false),
        attention(64, false),
        attention(64, true),
        Kernel::Gather(Gather {
            index_shape: [7][..].into(),
            slice: [3][..].into(),
            source: dense(DType::U8, &[7, 3]),
            indices: vec![index(&[7]); 9],
            out,
        }),
        Kernel::Scatter(Scatter {
            op: ScatterOp::Add,
            picks: None,
            sort: None,
            batch: 2,
            count: 1000,
            places: 5,
            slice: 3,
            indices: vec![index(&[2, 1000])],
            updates: dense(DType::F16, &[2, 1000, 3]),
            target: out,
        }),
        Kernel::Scan(Scan {
            op: ScanOp::LogAddExp,
            dtype,
            extent,
            reverse: true,
            inclusive: true,
            source,
            out,
        }),
        Kernel::Sort(Sort { dtype, rows: 2, length: 1000, indices: false, source, out }),
        Kernel::Search(weir_ir::kernel::Search {
            dtype,
            rows: 2,
            length: 1000,
            count: 7,
            right: true,
            sorted: source,
            values: source,
            out,
        }),
    ]
}

fn to_metal(source: &Source) -> String {
    let text = source.text();
    let module = naga::front::wgsl::parse_str(&text)
        .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&text)));
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    let info = info.unwrap_or_else(|error| panic!("{}", error.emit_to_string(&text)));
    let options = naga::back::msl::Options { lang_version: (2, 4), ..Default::default() };
    naga::back::msl::write_string(&module, &info, &options, &Default::default()).unwrap().0
}

#[test]
fn every_kind_of_shader_fits_its_bindings_and_translates_to_metal() {
    for abilities in
        [SMALL, Abilities { bindings: 28, immediate_bytes: 128, subgroup: 32, ..SMALL }]
    {
        let mut lowering = Lowering::new(abilities);
        for kernel in [&fused_kernels()[..], &products(), &others()].concat() {
            lowering.kernel(kernel).unwrap();
        }
        for dispatch in lowering.dispatches {
            assert!(dispatch.shader.source.bindings() <= abilities.bindings);
            assert!(to_metal(&dispatch.shader.source).contains("kernel void main"));
        }
    }
}

#[test]
fn a_lost_device_gives_errors() {
    let Ok(adapter) = Adapter::find(true) else {
        return eprintln!("skipped: there is no Vulkan or Metal adapter");
    };
    let device = adapter.device().unwrap();
    let (page, mut bytes) = (device.info().page, [0; 3]);
    let start = device.reserve(page).unwrap();
    // SAFETY: the reservation is mapped as a whole, and is this test's alone.
    unsafe {
        device.map(start, page).unwrap();
        device.upload(start, &[1, 2, 3, 4, 5]).unwrap();
        device.download(start + 2, &mut bytes).unwrap();
        assert_eq!(bytes, [3, 4, 5]);
        device.shared.context.device.destroy();
        assert!(matches!(device.download(start, &mut bytes), Err(Error::Device(_))));
    }
    assert!(matches!(device.wait(u64::MAX, Duration::from_secs(60)), Err(Error::Device(_))));
}
