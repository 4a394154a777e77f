//! Quantized and mixture-of-experts matmuls.

use super::Lowering;
use super::gemm::{Gemm, Method, is_gemv};
use crate::ops::widen;
use crate::shader::{Region, Shader};
use crate::source::wgsl;
use weir_ir::Result;
use weir_ir::kernel::{Access, MatMul};
use weir_ir::quantized::{Format, GatherMatMul, Mode, Packing};
use weir_ir::shape::contiguous_strides;

/// About the most that dequantized weights take of the workspace.
const PANEL_BYTES: usize = 128 << 20;

/// How many weights a thread decodes at a time. They fill whole words, and share their factors.
fn run_of(format: Format) -> usize {
    usize::from(format.group_size).min(32)
}

impl Lowering {
    pub(super) fn gather_matmul(&mut self, gemm: &GatherMatMul) -> Result<()> {
        let &GatherMatMul { batch, m, n, k, transposed, .. } = gemm;
        let dense = |address, dims: [usize; 3]| Access {
            address,
            dtype: gemm.x.dtype,
            strides: contiguous_strides(&dims),
        };
        if let Some(packing) = &gemm.packing
            && gemm.expert_indices.is_none()
            && self.matrices_for(gemm.x.dtype).is_some()
            && !is_gemv(m, n)
        {
            return self.dequantize_and_multiply(gemm, packing);
        }
        let method = if is_gemv(m, n) { Method::Gemv } else { Method::Tiles };
        let mut shader = Shader::default();
        shader.matrix("left", &dense(gemm.x.address, [batch, m, k]), &[batch, m, k], method);
        let (stored_rows, length) = gemm.weight_shape();
        let dims = [gemm.experts(), stored_rows, length];
        let mut locate = match &gemm.expert_indices {
            Some(expert_indices) => {
                let offset = format!(
                    "batch * {}",
                    shader.number("index_stride", expert_indices.values.strides[0])
                );
                shader.indices(std::slice::from_ref(expert_indices), &[batch]);
                format!("expert = index0({offset}, batch);")
            }
            None => "expert = 0;".into(),
        };
        match &gemm.packing {
            Some(packing) => shader.packed(&gemm.weights, packing, dims),
            None => {
                let mut weights = gemm.weights.clone();
                weights.strides.truncate(2);
                weights.strides.push(1);
                shader.matrix(
                    "right",
                    &weights,
                    &dims,
                    if transposed { method } else { Method::Tiles },
                );
                let step = shader.number("right_matrix_step", weights.strides[0]);
                locate += &format!("right_base = max(expert, 0) * {step};");
            }
        }
        shader.line("var<private> expert: i32;");
        shader.line(format!("fn locate(batch: i32) {{ left_base = batch * p.m * p.k; {locate} }}"));
        shader.function(
            "epilogue(sums: vec4f, is_first: bool, row: i32, column: i32) -> vec4f",
            "select(vec4f(), sums, expert >= 0)",
        );
        let (out, k_major) = (dense(gemm.out, [batch, m, n]), [true, transposed]);
        let op = if gemm.packing.is_some() { "quantized_matmul" } else { "gather_mm" };
        let packed_run = gemm.packing.as_ref().filter(|_| transposed);
        let packed_run = packed_run.map(|it| run_of(it.format));
        let gemm = Gemm {
            method,
            batches: batch,
            m,
            n,
            k,
            k_major,
            out,
            has_epilogue: true,
            has_padding: false,
            packed_run,
        };
        self.gemm(op, shader, gemm)
    }

    /// Many rows would each decode the weights again. So they are decoded once, into the workspace, a
    /// panel of columns at a time.
    fn dequantize_and_multiply(&mut self, gemm: &GatherMatMul, packing: &Packing) -> Result<()> {
        let (&GatherMatMul { m, n, k, transposed, .. }, dtype) = (gemm, gemm.x.dtype);
        let access = |address, strides: [usize; 2]| Access {
            address,
            dtype,
            strides: strides.iter().map(|&it| it as isize).collect(),
        };
        let panels =
            (k * n * dtype.size()).div_ceil(PANEL_BYTES.min(self.abilities.binding_bytes / 2));
        let widest = n.div_ceil(panels).next_multiple_of(256);
        for first in (0..n).step_by(widest) {
            self.start_kernel();
            let width = widest.min(n - first);
            let (corner, length) = if transposed { ([first, 0], k) } else { ([0, first], width) };
            let panel = self.temporary(k * width * dtype.size());
            let mut shader = Shader::default();
            let (stored_rows, whole_length) = gemm.weight_shape();
            shader.packed(&gemm.weights, packing, [1, stored_rows, whole_length]);
            shader.numbers([("first_row", corner[0]), ("first", corner[1]), ("quads", length / 4)]);
            let region = Region::dense(panel, dtype, k * width);
            shader.float_output("out", Region { has_quads: true, ..region });
            shader.line("const expert = 0;");
            shader.source.templates.push(wgsl!("dequantize"));
            self.dispatch_units("quantized_matmul", shader, k * width / 4)?;

            let mut out = access(gemm.out, [n, 1]);
            self.advance(&mut out, first as isize);
            let a = access(gemm.x.address, [k, 1]);
            let b = access(panel, if transposed { [1, k] } else { [width, 1] });
            let batch = Default::default();
            let product =
                MatMul { batch, m, n: width, k, a, b, addend: None, dtype, out: out.address };
            self.matmul_into(&product, out)?;
        }
        Ok(())
    }
}

impl Shader {
    /// Defines `right`, which decodes four weights of the `expert` matrix; see `quantized.wgsl`.
    fn packed(
        &mut self,
        packed_weights: &Access,
        packing: &Packing,
        [experts, stored_rows, length]: [usize; 3],
    ) {
        let Format { mode, bits, group_size } = packing.format;
        let groups = length / usize::from(group_size);
        let (run, words) = (run_of(packing.format), length * usize::from(bits) / 32);
        let run_words = run * usize::from(bits) / 32;
        let steps = [experts, stored_rows].into_iter().zip(&packed_weights.strides);
        let has_quads =
            run_words % 4 == 0 && { steps }.all(|(count, step)| count == 1 || step % 4 == 0);
        let mut read = |name: &str, access: &Access, width: usize| {
            let has_quads = has_quads && name == "packed_weights";
            let mut region = Region::strided(access, &[experts, stored_rows]);
            region.extend(width, 1);
            self.input(name, Region { has_quads, ..region });
            let start = self.offset(name, &[experts, 2], &access.strides);
            let (arguments, first) = ("c1: i32, at: u32", "let c0 = max(expert, 0);");
            self.line(format!(
                "fn {name}_place({arguments}) -> i32 {{ {first} return {start} + i32(at); }}"
            ));
            let bits = match has_quads {
                true => format!("{name}_get4({name}_place(c1, at & ~3u))[at & 3u]"),
                false => format!("{name}_get({name}_place(c1, at))"),
            };
            self.function(format!("{name}({arguments}) -> u32"), bits);
        };
        read("packed_weights", packed_weights, words);
        read("scales", &packing.scales, groups);
        if let Some(biases) = &packing.biases {
            read("biases", biases, groups);
        }
        let quad = if has_quads {
            "packed_weights_get4(packed_weights_place(stored_row, at))"
        } else {
            "vec4u()"
        };
        self.function("packed_quad(stored_row: i32, at: u32) -> vec4u", quad);
        let pair = "mat2x4f(right(stored_row, at), right(stored_row, at + 4))";
        self.function("right_pair(stored_row: i32, at: i32) -> mat2x4f", pair);
        self.constant("RUN_OCTETS", run / 8);
        self.constant("RUN_WORDS", run_words);
        self.constant("RUN_QUADS", if has_quads { run_words / 4 } else { 0 });
        let of_group = |name: &str| format!("{name}(stored_row, group)");
        let coded = |decode: &str, scale: &str| {
            let lanes = [0, 1, 2, 3].map(|lane| format!("decode_{decode}(codes_of(word)[{lane}])"));
            let factors = format!("decode_{scale}({}), 0", of_group("scales"));
            (factors, format!("vec4f({}) * of_group.x", lanes.join(", ")))
        };
        let (factors, weights) = match mode {
            Mode::Mxfp4 => coded("e2m1", "e8m0"),
            Mode::Mxfp8 => coded("e4m3", "e8m0"),
            Mode::Nvfp4 => coded("e2m1", "e4m3"),
            _ => {
                let factors =
                    ["scales", "biases"].map(|it| widen(packing.scales.dtype, &of_group(it)));
                (factors.join(", "), "fma(code_values(word), of_group.xxxx, of_group.yyyy)".into())
            }
        };
        self.function("factors(stored_row: i32, group: u32) -> vec2f", format!("vec2f({factors})"));
        self.function("unpack(word: u32, of_group: vec2f) -> vec4f", weights);
        self.numbers([("stored_rows", stored_rows), ("length", length)]);
        self.constant("BITS", format!("{bits}u"));
        self.constant("GROUP", format!("{group_size}u"));
        self.source.templates.push(wgsl!("quantized"));
    }
}
