//! What the Python tests cannot reach: the translation to Metal, and the loss of a device.

use crate::Adapter;
use crate::abilities::{Abilities, Language, Matrices};
use crate::lower::Lowering;
use crate::source::{Source, THREADS};
use crate::spirv;
use foldhash::HashSet;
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
    workgroup_bytes: 16 << 10,
    matrices: None,
};

/// How many of the kernels below run on cooperative matrices, where there are any.
const ON_MATRICES: usize = 13;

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
        let has_experts = mode != Mode::Mxfp8;
        let [batch, m] = if has_experts { [2, 1] } else { [1, 70] };
        let scales = dense(if mode == Mode::Affine { dtype } else { DType::U8 }, &[5, 8]);
        let biases = (mode == Mode::Affine).then(|| scales.clone());
        Kernel::GatherMatMul(GatherMatMul {
            batch,
            m,
            n: 8,
            k: 64,
            x: dense(dtype, &[batch, m, 64]),
            weights: dense(DType::U32, &[5, 8]),
            transposed: true,
            packing: Some(Packing { format: mode.default_format(), scales, biases }),
            expert_indices: has_experts.then(|| index(&[2])),
            out: 2,
        })
    });
    let convolutions = [Role::Input, Role::Weights, Role::Output].map(|result| {
        let axes = [Axis::UNIT, Axis::UNIT, Axis { input: 39, output: 37, taps: 3, ..Axis::UNIT }];
        // A plain one, a depthwise one, and one that is compiled for its geometry.
        [[2, 6, 24], [2, 1, 1], [4096, 32, 32]].map(|[batch, channels, features]| {
            let convolution =
                Convolution { result, batch, groups: 2, channels, features, rank: 1, axes };
            Kernel::Convolve(Box::new(Convolve { convolution, dtype, operands: [1, 2], out: 3 }))
        })
    });
    [&plain[..], &quantized, &convolutions.concat()].concat()
}

fn attention(dtype: DType, [length, keys, width]: [usize; 3], has_backward: bool) -> Kernel {
    let shape = [2, 4, length, width];
    let of = |dtype| dense(dtype, &[2, 4, keys, width]);
    let [q, k, v, out, cotangent] = [dtype; 5].map(of);
    Kernel::Attention(Box::new(Attention {
        scoring: Scoring {
            scale: 0,
            window_right: 0,
            window_left: 8,
            has_mask: true,
            has_sinks: true,
            has_mask_gradient: false,
        },
        lengths: Lengths { keys, ..Lengths::of(&shape, &shape, &shape) },
        used_keys: 2,
        q,
        k,
        v,
        mask: Some(of(DType::Bool)),
        sinks: Some(of(dtype)),
        out,
        backward: has_backward.then(|| Backward {
            mask_gradient: None,
            cotangent,
            gradients: [dtype; 4].map(of),
        }),
    }))
}

fn others() -> [Kernel; 12] {
    let (dtype, source, out) = (DType::F32, 1, 2);
    let extent = Extent { outer: 2, reduced: 100, inner: 3 };
    [
        attention(dtype, [4, 64, 256], false),
        attention(DType::BF16, [4, 5000, 64], false),
        attention(dtype, [64, 64, 192], false),
        attention(dtype, [64, 64, 192], true),
        attention(DType::BF16, [64, 64, 128], false),
        attention(DType::F16, [64, 64, 40], false),
        attention(DType::BF16, [64, 64, 64], true),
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
    let (module, info) = spirv::parse(&source.text(false)).unwrap();
    let options = naga::back::msl::Options { lang_version: (2, 4), ..Default::default() };
    naga::back::msl::write_string(&module, &info, &options, &Default::default()).unwrap().0
}

fn workgroup_bytes(source: &Source) -> usize {
    let (module, _) = spirv::parse(&source.text(false)).unwrap();
    let variables = module.global_variables.iter().map(|(_, variable)| variable);
    let shared = variables.filter(|variable| variable.space == naga::AddressSpace::WorkGroup);
    shared.map(|variable| module.types[variable.ty].inner.size(module.to_ctx()) as usize).sum()
}

/// The shaders of every kind of kernel, after a check that they are within the adapter's limits.
fn every_kind_of_shader(abilities: Abilities) -> Vec<Source> {
    let mut lowering = Lowering::new(abilities);
    for kernel in [&fused_kernels()[..], &products(), &others()].concat() {
        lowering.concurrent_kernels([kernel].into_iter()).unwrap();
    }
    let small = [products().remove(0), fused(DType::F32, [1, 64, 1], &[], &[])];
    let before = lowering.dispatches.len();
    lowering.concurrent_kernels(small.into_iter()).unwrap();
    assert_eq!(lowering.dispatches.len(), before + 1, "small kernels are merged");

    let sources = Vec::from_iter(lowering.dispatches.into_iter().map(|it| it.shader.source));
    for source in &sources {
        assert!(source.bindings() <= abilities.bindings && source.threads() <= THREADS);
        assert!(workgroup_bytes(source) <= abilities.workgroup_bytes, "{}", source.code);
    }
    sources
}

fn with_matrices(size: usize, lanes: [usize; 2], language: Language, kib: usize) -> Abilities {
    let (matrices, workgroup_bytes) = (Some(Matrices { size, lanes, language }), kib << 10);
    Abilities {
        bindings: 28,
        immediate_bytes: 128,
        subgroup: 32,
        workgroup_bytes,
        matrices,
        ..SMALL
    }
}

#[test]
fn every_kind_of_shader_translates_to_metal() {
    for abilities in [SMALL, with_matrices(8, [32, 32], Language::Metal, 32)] {
        let texts = Vec::from_iter(every_kind_of_shader(abilities).iter().map(to_metal));
        assert!(texts.iter().all(|text| text.contains("kernel void main")));
        let on_matrices =
            texts.iter().filter(|text| text.contains("simdgroup_multiply_accumulate"));
        assert_eq!(on_matrices.count(), if abilities.matrices.is_some() { ON_MATRICES } else { 0 });
    }
}

#[test]
fn matrices_of_float16_are_loaded_from_vectors_of_16_bytes_on_vulkan() {
    const VARIABLE: u32 = 59;
    const ACCESS_CHAIN: u32 = 65;
    const STORE: u32 = 62;
    const MATRIX_LOAD: u32 = 4457;
    for (lanes, kib) in [([32, 32], 48), ([32, 64], 32)] {
        let sources = every_kind_of_shader(with_matrices(16, lanes, Language::SpirV, kib));
        let on_matrices = Vec::from_iter(sources.iter().filter(|it| !it.directives.is_empty()));
        assert_eq!(on_matrices.len(), ON_MATRICES);
        for source in on_matrices {
            let words = spirv::translate(&source.text(true), true).unwrap();
            let all = |opcode| {
                spirv::instructions(&words).filter(move |it| it.0 == opcode).map(|it| it.1)
            };
            let array_of = |pointer| all(ACCESS_CHAIN).find(|it| it[1] == pointer).map(|it| it[2]);
            let loaded = HashSet::from_iter(all(MATRIX_LOAD).filter_map(|it| array_of(it[2])));
            // Only stores to workgroup memory have operands after their object.
            let stores = all(STORE).filter(|it| it.len() > 2);
            let written = HashSet::from_iter(stores.filter_map(|it| array_of(it[0])));
            assert!(loaded.len() == 2 && loaded.is_subset(&written));
            assert!(loaded.iter().all(|&array| all(VARIABLE).any(|it| it[1] == array)));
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
