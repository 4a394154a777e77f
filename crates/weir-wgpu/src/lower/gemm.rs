//! The GEMM and GEMV shaders that matmuls and convolutions share, and their split-K.
//!
//! The caller's shader defines `locate(batch)`, which is called first, and `left(stored_row, at)` and
//! `right(stored_row, at)`, which give four neighbours in memory, with zeros outside the matrix.

use super::Lowering;
use crate::abilities::Matrices;
use crate::shader::{Region, Shader, Team};
use crate::source::{THREADS, wgsl};
use weir_ir::kernel::{Access, Level, Op};
use weir_ir::rewrite::Builder;
use weir_ir::shape::contiguous_strides;
use weir_ir::{DType, ReduceOp, Result};

/// Fewer workgroups than this leave a large device idle.
const ENOUGH_GROUPS: usize = 256;
/// Fewer than this leave much of it idle in their last wave. Split-K is then worth it, if
/// each split stays long.
const EVEN_GROUPS: usize = 1024;
const LONG_SPLIT: usize = 1024;
/// For accuracy, a split of K has no more steps than this, or four times as many where threads
/// share it or the result is large.
const LONGEST_SPLIT: usize = 1 << 12;

pub struct Gemm {
    pub batches: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// For each operand, whether it has unit stride along K.
    pub k_major: [bool; 2],
    /// Over `[batches, m, n]`. The last stride is 1.
    pub out: Access,
    /// Whether the shader defines `epilogue(sums, is_first_split, row, column)`.
    pub has_epilogue: bool,
    /// For weights that are packed along K, how many fill whole words and share their factors.
    pub packed_run: Option<usize>,
    /// With these, the shader also defines `SIDE_octet(stored_row, at)`, and `SIDE_range(line)` for a
    /// row of the left operand and a column of the right one.
    pub matrices: Option<Matrices>,
}

/// Whether tiles would be mostly empty. The left operand must then be K-major.
pub fn is_gemv(m: usize, n: usize) -> bool {
    m <= 16 || n <= 4
}

impl Shader {
    /// Defines `side(stored_row, at)` for a matrix of `stored_rows` by `length`, the last two dimensions of
    /// `access`. The matrix starts at `SIDE_base`, which `locate` sets.
    pub fn matrix(&mut self, side: &str, access: &Access, dims: &[usize], in_octets: bool) {
        let (&[stored_rows, length], &[line_step, step]) = (
            dims.last_chunk().expect("it is a matrix"),
            access.strides.last_chunk().expect("it is a matrix"),
        );
        let stored_rows = self.number(format!("{side}_lines"), stored_rows);
        let length = self.number(format!("{side}_length"), length);
        let line_step = self.number(format!("{side}_line_step"), line_step);
        let step = if step == 1 { "1".into() } else { self.number(format!("{side}_step"), step) };
        let region = if in_octets { Region::in_octets } else { Region::in_quads };
        self.float_input(side, region(access, dims), &step);
        self.line(format!("var<private> {side}_base: i32;"));
        let place = format!(
            "{side}_base + stored_row * {line_step} + at * {step}, select(0, {length} - at, stored_row < {stored_rows})"
        );
        self.loaders(side, side, &place, in_octets);
    }

    /// Defines `side(stored_row, at)`, and perhaps `SIDE_octet`, from a [`Shader::float_input`] and the
    /// expressions for its position and count.
    pub fn loaders(&mut self, side: &str, input: &str, place: &str, in_octets: bool) {
        let arguments = "stored_row: i32, at: i32";
        self.function(format!("{side}({arguments}) -> vec4f"), format!("{input}_quad({place})"));
        if in_octets {
            let signature = format!("{side}_octet({arguments}) -> vec4u");
            self.function(signature, format!("{input}_eight({place})"));
        }
    }
}

impl Lowering {
    pub(super) fn gemm(&mut self, op: &str, mut shader: Shader, gemm: Gemm) -> Result<()> {
        let Gemm { batches, m, n, k, k_major, ref out, has_epilogue, .. } = gemm;
        shader.numbers([("batches", batches), ("m", m), ("n", n), ("k", k)]);
        shader.constant("LEFT_K_MAJOR", k_major[0]);
        shader.constant("RIGHT_K_MAJOR", k_major[1]);
        let (workgroups, k_chunk) = match gemm.matrices {
            Some(matrices) => self.matrix_tiles(&mut shader, &gemm, matrices),
            None if is_gemv(m, n) && k_major[0] => self.gemv(&mut shader, &gemm),
            None => tiled(&mut shader, batches, [m, n, k]),
        };
        shader.number("k_chunk", k_chunk);
        let dims = [k.div_ceil(k_chunk), batches, m, n];
        let mut whole = out.clone();
        whole.strides.insert(0, 0);
        let sums = match dims[0] {
            1 => whole.clone(),
            _ => {
                let address = self.temporary(4 * dims.iter().product::<usize>());
                Access { address, dtype: DType::F32, strides: contiguous_strides(&dims) }
            }
        };
        let steps = [0, 1, 2].map(|dim| shader.number(format!("out_{dim}"), sums.strides[dim]));
        shader.float_output("out", Region::in_quads(&sums, &dims));
        let value = if has_epilogue { "epilogue(sums, split == 0, row, column)" } else { "sums" };
        shader.line(format!(
            "fn put(split: i32, batch: i32, row: i32, column: i32, sums: vec4f) {{
                let at = dot(vec3i(split, batch, row), vec3i({})) + column;
                if row < p.m {{ out_put(at, p.n - column, {value}); }}
            }}",
            steps.join(", ")
        ));
        self.dispatch(op, shader, workgroups)?;
        if dims[0] == 1 {
            return Ok(());
        }
        let mut builder = Builder::new(dims.as_slice().into(), 0..1);
        let split = builder.load(sums, Level::Element);
        let total = builder.push(Op::Reduce(ReduceOp::Sum, split), DType::F32, Level::Row);
        let total = builder.cast(total, out.dtype);
        builder.store(total, whole.address, whole.strides, Level::Row);
        self.fused(builder.0)
    }

    /// Returns the workgroups, and the steps of K in a split.
    fn gemv(&self, shader: &mut Shader, gemm: &Gemm) -> (usize, usize) {
        let &Gemm { batches, m, n, k, k_major: [_, k_major], packed_run, .. } = gemm;
        let rows = if m == 1 { 1 } else { 4 };
        shader.constant("ROWS", rows);
        let teams = batches * m.div_ceil(rows) * n.div_ceil(4);
        let (k_per_step, terms) = match packed_run {
            Some(run) => {
                shader.constant("RUN", run);
                (run, wgsl!("gemv_quantized"))
            }
            None => (8, wgsl!("gemv_dense")),
        };
        // A larger team than it takes to fill the device only has more to combine.
        let filling = (2 * ENOUGH_GROUPS * THREADS).div_ceil(teams).next_power_of_two();
        let most = if k_major { filling.clamp(32, THREADS) } else { 32 };
        let team = Team::new(
            k.div_ceil(k_per_step).next_power_of_two().min(most),
            k_major,
            &self.abilities,
        );
        shader.constant("TEAM", team.size);
        shader.team_sum(team);
        shader.source.templates.extend([terms, wgsl!("gemv")]);
        let unit = 32 * team.size;
        let k_chunk = split_k(k, teams.div_ceil(team.in_workgroup()), unit, 4 * LONGEST_SPLIT);
        ((teams * k.div_ceil(k_chunk)).div_ceil(team.in_workgroup()), k_chunk)
    }
}

fn tiled(shader: &mut Shader, batches: usize, [m, n, k]: [usize; 3]) -> (usize, usize) {
    let is_large =
        m.min(n) > 64 && batches * m.div_ceil(128) * n.div_ceil(128) * k.div_ceil(2048) >= 128;
    let edge = if is_large { 128 } else { 64 };
    let (down, across) = (m.div_ceil(edge), n.div_ceil(edge));
    shader.constant("QUADS", edge / 64);
    shader.numbers([("down", down), ("across", across)]);
    shader.source.templates.extend([wgsl!("tiles"), wgsl!("gemm")]);
    let tile_count = batches * down * across;
    let longest = if is_large { 4 * LONGEST_SPLIT } else { LONGEST_SPLIT };
    let even = k.div_ceil((EVEN_GROUPS / tile_count).min(k / LONG_SPLIT).max(1));
    let k_chunk = split_k(k, tile_count, 128, longest.min(even));
    (tile_count * k.div_ceil(k_chunk), k_chunk)
}

/// Chooses split-K: the steps of K in each split, a multiple of `unit`, given the workgroups that each
/// split takes. The splits' sums stay in float32, and a fused reduction adds them.
fn split_k(k: usize, workgroups: usize, unit: usize, longest: usize) -> usize {
    let splits = if k <= 4 * unit { 1 } else { (ENOUGH_GROUPS / workgroups).max(1) };
    k.div_ceil(splits).min(longest).next_multiple_of(unit)
}
