//! What shaders on cooperative matrices share, and the GEMM among them.

use super::gemm::Gemm;
use super::{Derived, Lowering};
use crate::abilities::{Language, Matrices};
use crate::shader::{Region, Shader};
use crate::source::{THREADS, wgsl};
use std::ops::Range;
use weir_ir::kernel::{Access, Level, Op};
use weir_ir::rewrite::Builder;
use weir_ir::shape::{contiguous_strides, element_count};
use weir_ir::{BinaryOp, DType, ReduceOp, Result, Shape, Strides};

/// About how many of these workgroups a large device runs at a time.
const WAVE: usize = 128;
/// Staging a row or a column of a tile takes as long as multiplying for this many results.
const STAGING_COST: usize = 96;
/// A workgroup's start and end take as long as this many steps of K.
const FIXED_STEPS: usize = 384;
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
    tile: [usize; 2],
    tile_k: usize,
    threads: usize,
}

impl Tiling {
    /// All have the same bits.
    fn all(matrices: Matrices) -> impl Iterator<Item = Tiling> {
        let shapes = [
            ([2, 4], [4, 4], 32),
            ([4, 2], [4, 4], 32),
            ([2, 4], [4, 2], 64),
            ([2, 2], [4, 2], 32),
            ([2, 4], [2, 4], 32),
            ([2, 2], [4, 4], 32),
            ([2, 2], [2, 2], 64),
        ];
        shapes.into_iter().map(move |(subgroups, sums, tile_k): ([usize; 2], [usize; 2], usize)| {
            let tile = [0, 1].map(|dim| subgroups[dim] * sums[dim] * matrices.size);
            let threads = subgroups[0] * subgroups[1] * matrices.lanes[1];
            // Each thread stages whole octets of both operands.
            let tile_k = tile_k.max(8 * threads / tile[0].min(tile[1]));
            Tiling { subgroups, sums, tile, tile_k, threads }
        })
    }

    fn workgroup_bytes(self, Matrices { size, .. }: Matrices, k_major: [bool; 2]) -> usize {
        let Tiling { subgroups, tile, tile_k, .. } = self;
        // Stored rows are padded by 8, and each line has a word of its own.
        let side = |dim: usize| {
            let stored_rows = if k_major[dim] { tile[dim] } else { tile_k };
            2 * (tile[dim] * tile_k + 8 * stored_rows) + 4 * tile[dim]
        };
        side(0) + side(1) + 4 * subgroups[0] * subgroups[1] * size * (size + 4) + 16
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
        let count =
            |tiling: Tiling| batches * m.div_ceil(tiling.tile[0]) * n.div_ceil(tiling.tile[1]);
        // Only a weight's gradient may be split by the number of its tiles.
        let k_chunks = Vec::from_iter((1..=(k / SHORTEST_SPLIT).clamp(1, WAVE)).map(|splits| {
            if k_major[0] { gemm.longest_split() } else { k.div_ceil(splits).next_multiple_of(256) }
        }));
        let time = |&(tiling, k_chunk): &(Tiling, usize)| {
            let ([height, width], waves) =
                (tiling.tile, (count(tiling) * k.div_ceil(k_chunk)).div_ceil(WAVE));
            waves.saturating_mul(
                (k_chunk + FIXED_STEPS) * (height * width + STAGING_COST * (height + width)),
            )
        };
        let fitting = Tiling::all(matrices).filter(|tiling| {
            tiling.threads <= THREADS
                && tiling.workgroup_bytes(matrices, k_major) <= self.abilities.workgroup_bytes
        });
        let choices = fitting.flat_map(|tiling| k_chunks.iter().map(move |&chunk| (tiling, chunk)));
        let (tiling, k_chunk) = choices.min_by_key(time).expect("the last tiling fits any adapter");

        let Tiling { subgroups, tile: [height, width], tile_k, threads, .. } = tiling;
        shader.use_matrices(matrices, subgroups[0] * subgroups[1]);
        let octets = |edge: usize| edge * tile_k / (8 * threads);
        let constants = [
            ("TILE_M", height),
            ("TILE_N", width),
            ("TILE_K", tile_k),
            ("DOWN", tiling.sums[0]),
            ("ACROSS", tiling.sums[1]),
            ("PASSES", (matrices.size.pow(2) / 4).div_ceil(matrices.lanes[0])),
            ("DEEP", tile_k / matrices.size),
            ("LEFT_OCTETS", octets(height)),
            ("RIGHT_OCTETS", octets(width)),
        ];
        constants.into_iter().for_each(|(name, value)| shader.constant(name, value));
        // What lies past the rows and the columns reaches no result that is stored.
        shader.constant("IS_PADDED", gemm.has_padding || !k.is_multiple_of(tile_k));
        shader.constant("SCALED", gemm.out.dtype == DType::BF16);
        shader.numbers([("down", m.div_ceil(height)), ("across", n.div_ceil(width))]);
        shader.source.templates.extend([wgsl!("tiles"), wgsl!("gemm_matrices")]);
        (count(tiling) * k.div_ceil(k_chunk), k_chunk)
    }
}
