//! What shaders on cooperative matrices share, and the GEMM among them.

use super::gemm::Gemm;
use super::{Derived, Lowering};
use crate::abilities::{Language, Matrices};
use crate::shader::{Region, Shader};
use crate::source::wgsl;
use std::ops::Range;
use weir_ir::kernel::{Access, Level, Op};
use weir_ir::rewrite::Builder;
use weir_ir::shape::{contiguous_strides, element_count};
use weir_ir::{BinaryOp, DType, ReduceOp, Result, Shape, Strides};

/// Fewer tiles than this leave part of a large device idle.
const ENOUGH_TILES: usize = 128;
/// How many workgroups a weight's gradient is split into, if each split stays long.
const SPLIT_GROUPS: usize = 528;
const SHORTEST_SPLIT: usize = 512;

impl Shader {
    /// Gives it the functions of `matrices_vulkan.wgsl` and `scaling.wgsl`, and enough threads for so
    /// many subgroups. Where subgroups turn out smaller there are more, and `multiplies()` is false
    /// in the others.
    pub fn use_matrices(&mut self, matrices: Matrices, subgroups: usize) {
        let Matrices { size, lanes: [fewest, most], language } = matrices;
        self.source.threads = subgroups * most;
        self.source.uses_subgroups = true;
        self.workgroup_bytes = 48 << 10;
        self.constant("SIZE", size);
        self.constant("SUBGROUPS", subgroups);
        self.constant("FEWEST_LANES", fewest);
        self.constant("IS_ONE_SIZE", fewest == most);
        self.function("multiplies() -> bool", "IS_ONE_SIZE || subgroup < SUBGROUPS");
        let functions = match language {
            Language::SpirV => wgsl!("matrices_vulkan"),
            Language::Metal => wgsl!("matrices_metal"),
            Language::Emulated => wgsl!("matrices_emulated"),
        };
        self.source.templates.extend([functions, wgsl!("scaling")]);
        if language != Language::Emulated {
            // naga wants control flow that is uniform in the workgroup. A subgroup's is enough.
            self.source.directives = "enable f16;\nenable wgpu_cooperative_matrix;\n\
                                      diagnostic(off, derivative_uniformity);\n";
            for (name, of) in [("Left", "f16, A"), ("Right", "f16, B"), ("Sums", "f32, C")] {
                self.line(format!("alias {name} = coop_mat{size}x{size}<{of}>;"));
            }
        }
    }
}

/// A workgroup's share of a GEMM. Each pair is down and across.
#[derive(Clone, Copy)]
struct Tiling {
    subgroups: [usize; 2],
    /// The matrices of sums in a subgroup.
    sums: [usize; 2],
    tile_k: usize,
    stages: usize,
    /// How many tiles of K are on their way from memory.
    sets: usize,
}

impl Tiling {
    fn tile(self, matrices: Matrices) -> [usize; 2] {
        [0, 1].map(|dim| self.subgroups[dim] * self.sums[dim] * matrices.size)
    }
}

impl Lowering {
    /// The adapter's matrices, if they take this dtype.
    pub(super) fn matrices_for(&self, dtype: DType) -> Option<Matrices> {
        self.abilities.matrices.filter(|_| matches!(dtype, DType::F16 | DType::BF16))
    }

    /// For bfloat16, finds the range of magnitudes in each line of an operand: the elements that
    /// differ only in `reduced`. Defines `SIDE_range_at(index)`, and returns the strides of that index.
    pub(super) fn line_ranges(
        &mut self,
        shader: &mut Shader,
        side: &str,
        (access, dims): (&Access, &[usize]),
        reduced: Range<usize>,
    ) -> Result<Strides> {
        let signature = format!("{side}_range_at(index: i32) -> vec2u");
        if access.dtype != DType::BF16 {
            shader.function(signature, "vec2u()");
            return Ok(dims.iter().map(|_| 0).collect());
        }
        let steps = dims.iter().zip(&access.strides);
        let dims: Shape =
            steps.map(|(&length, &step)| if step == 0 { 1 } else { length }).collect();
        let mut lines = dims.clone();
        lines[reduced.clone()].fill(1);
        let (count, mut strides) = (element_count(&lines), contiguous_strides(&lines));
        strides.iter_mut().zip(&lines).for_each(|(step, &length)| *step *= isize::from(length > 1));

        let mut builder = Builder::new(dims, reduced);
        let [zero, one, unsigned, infinity] = [0, 1, 0x7fff, 0x7f80].map(|bits| {
            let constant = Op::Scalar(self.derive(Derived::Constant(bits)));
            builder.push(constant, DType::U32, Level::Uniform)
        });
        let bits = builder.load(Access { dtype: DType::U16, ..access.clone() }, Level::Element);
        let bits = builder.cast(bits, DType::U32);
        let mut push = |op, dtype| builder.push(op, dtype, Level::Element);
        let size = push(Op::Binary(BinaryOp::And, bits, unsigned), DType::U32);
        let is_finite = push(Op::Binary(BinaryOp::Lt, size, infinity), DType::Bool);
        let finite = push(Op::Select(is_finite, size, zero), DType::U32);
        // Zero wraps around, and so is never the least.
        let less = push(Op::Binary(BinaryOp::Sub, size, one), DType::U32);
        let address = self.temporary(8 * count);
        let second = self.derive(Derived::Moved(address, 4 * count as isize));
        for (op, value, to) in [(ReduceOp::Max, finite, address), (ReduceOp::Min, less, second)] {
            let extreme = builder.push(Op::Reduce(op, value), DType::U32, Level::Row);
            builder.store(extreme, to, strides.clone(), Level::Row);
        }
        self.fused(builder.0)?;

        let name = format!("{side}_ranges");
        shader.input(&name, Region::dense(address, DType::U32, 2 * count));
        let count = shader.number(format!("{name}_count"), count);
        shader
            .function(signature, format!("vec2u({name}_get(index), {name}_get({count} + index))"));
        Ok(strides)
    }

    /// Returns the workgroups, and the steps of K in a split.
    pub(super) fn matrix_tiles(
        &self,
        shader: &mut Shader,
        gemm: &Gemm,
        matrices: Matrices,
    ) -> (usize, usize) {
        let &Gemm { batches, m, n, k, k_major, .. } = gemm;
        // Only a weight's gradient may be split by the number of its tiles.
        let most_splits = if k_major[0] { 1 } else { (k / SHORTEST_SPLIT).max(1) };
        let tiling_of = |sums| Tiling { subgroups: [2, 2], sums, tile_k: 32, stages: 2, sets: 1 };
        let count = |tiling: Tiling| {
            let [height, width] = tiling.tile(matrices);
            batches * m.div_ceil(height) * n.div_ceil(width)
        };
        let fitting = |length: usize| if length > 4 * matrices.size { 4 } else { 2 };
        let mut tiling = tiling_of([fitting(m), fitting(n)]);
        if count(tiling) * most_splits < ENOUGH_TILES {
            tiling = tiling_of([2, 2]);
        }
        shader.use_matrices(matrices, tiling.subgroups[0] * tiling.subgroups[1]);
        let [height, width] = tiling.tile(matrices);
        // Each thread stages whole octets of both operands.
        let tile_k = tiling.tile_k.max(8 * shader.source.threads / height.min(width));
        let octets = |edge: usize| edge * tile_k / (8 * shader.source.threads);
        let stage_bytes = 2 * (height + width) * (tile_k + 8);
        let other_bytes = 4
            * (height
                + width
                + shader.source.threads / matrices.lanes[1] * matrices.size * (matrices.size + 4));
        let has_room = 2 * stage_bytes + other_bytes <= self.abilities.workgroup_bytes;
        let constants = [
            ("TILE_M", height),
            ("TILE_N", width),
            ("TILE_K", tile_k),
            ("DOWN", tiling.sums[0]),
            ("ACROSS", tiling.sums[1]),
            ("DEEP", tile_k / matrices.size),
            ("STAGES", if has_room { tiling.stages } else { 1 }),
            ("SETS", tiling.sets),
            ("LEFT_OCTETS", octets(height)),
            ("RIGHT_OCTETS", octets(width)),
        ];
        constants.into_iter().for_each(|(name, value)| shader.constant(name, value));
        // What lies past the rows and the columns reaches no result that is stored.
        shader.constant("IS_PADDED", gemm.has_padding || k % (tiling.sets * tile_k) != 0);
        shader.constant("SCALED", gemm.out.dtype == DType::BF16);
        shader.numbers([("down", m.div_ceil(height)), ("across", n.div_ceil(width))]);
        shader.source.templates.extend([wgsl!("tiles"), wgsl!("gemm_matrices")]);
        let splits = (SPLIT_GROUPS / count(tiling)).clamp(1, most_splits);
        let k_chunk = match k_major[0] {
            true => gemm.longest_split(),
            false => k.div_ceil(splits).next_multiple_of(tiling.sets * tile_k),
        };
        (count(tiling) * k.div_ceil(k_chunk), k_chunk)
    }
}
