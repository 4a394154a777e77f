//! What all products share: their shaders, and the cutting of long sums.
//!
//! The caller's shader defines `locate(batch)`, which is called first, and `left(line, at)` and
//! `right(line, at)`, which give four neighbours of a line, with zeros outside the matrix.

use super::Lowering;
use crate::shader::{Region, Shader, Team};
use crate::source::THREADS;
use weir_ir::kernel::{Access, Level, Op};
use weir_ir::rewrite::Builder;
use weir_ir::shape::contiguous_strides;
use weir_ir::{DType, ReduceOp, Result};

/// Fewer workgroups than this leave a large device idle.
const ENOUGH_GROUPS: usize = 256;
/// Fewer than this leave much of it idle in their last wave. That is worth long parts of a sum.
const EVEN_GROUPS: usize = 1024;
const LONG_CHUNK: usize = 1024;
/// For accuracy, a part of a sum has no more steps than this, or four times as many where threads
/// share it or the result is large.
const LONGEST_CHUNK: usize = 1 << 12;

pub struct Product {
    pub batches: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// For each operand, whether its lines run along the sum.
    pub along_sum: [bool; 2],
    /// Over `[batches, m, n]`. The last stride is 1.
    pub out: Access,
    /// Whether the shader defines `finish(sums, is_first_part, row, column)`.
    pub has_finish: bool,
    /// For weights that are packed along the sum, how many fill whole words and share their factors.
    pub packed_run: Option<usize>,
}

/// Whether tiles would be mostly empty. The left operand's lines must then run along the sum.
pub fn is_thin(m: usize, n: usize) -> bool {
    m <= 16 || n <= 4
}

impl Shader {
    /// Defines `side(line, at)` for a matrix of `lines` by `length`, the last two dimensions of
    /// `access`. The matrix starts at `SIDE_base`, which `locate` sets.
    pub fn matrix(&mut self, side: &str, access: &Access, dims: &[usize]) {
        let (&[lines, length], &[line_step, step]) = (
            dims.last_chunk().expect("it is a matrix"),
            access.strides.last_chunk().expect("it is a matrix"),
        );
        let lines = self.number(format!("{side}_lines"), lines);
        let length = self.number(format!("{side}_length"), length);
        let line_step = self.number(format!("{side}_line_step"), line_step);
        let step = if step == 1 { "1".into() } else { self.number(format!("{side}_step"), step) };
        self.float_input(side, Region::in_quads(access, dims), &step);
        self.line(format!("var<private> {side}_base: i32;"));
        self.function(
            format!("{side}(line: i32, at: i32) -> vec4f"),
            format!("{side}_quad({side}_base + line * {line_step} + at * {step}, select(0, {length} - at, line < {lines}))"),
        );
    }
}

impl Lowering {
    pub(super) fn product(&mut self, op: &str, mut shader: Shader, product: Product) -> Result<()> {
        let Product { batches, m, n, k, along_sum, ref out, has_finish, .. } = product;
        shader.numbers([("batches", batches), ("m", m), ("n", n), ("k", k)]);
        shader.constant("LEFT_ALONG_SUM", along_sum[0]);
        shader.constant("RIGHT_ALONG_SUM", along_sum[1]);
        let (workgroups, chunk) = match is_thin(m, n) && along_sum[0] {
            true => self.thin(&mut shader, &product),
            false => tiles(&mut shader, batches, [m, n, k]),
        };
        shader.number("chunk", chunk);
        let dims = [k.div_ceil(chunk), batches, m, n];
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
        let value = if has_finish { "finish(sums, part == 0, row, column)" } else { "sums" };
        shader.line(format!(
            "fn put(part: i32, batch: i32, row: i32, column: i32, sums: vec4f) {{
                let at = dot(vec3i(part, batch, row), vec3i({})) + column;
                if row < p.m {{ out_put(at, p.n - column, {value}); }}
            }}",
            steps.join(", ")
        ));
        self.dispatch(op, shader, workgroups)?;
        if dims[0] == 1 {
            return Ok(());
        }
        let mut builder = Builder::new(dims.as_slice().into(), 0..1);
        let part = builder.load(sums, Level::Element);
        let total = builder.push(Op::Reduce(ReduceOp::Sum, part), DType::F32, Level::Row);
        let total = builder.cast(total, out.dtype);
        builder.store(total, whole.address, whole.strides, Level::Row);
        self.fused(builder.0)
    }

    /// Returns the workgroups, and the steps in a part of the sum.
    fn thin(&self, shader: &mut Shader, product: &Product) -> (usize, usize) {
        let &Product { batches, m, n, k, along_sum: [_, along_sum], packed_run, .. } = product;
        let rows = if m == 1 { 1 } else { 4 };
        shader.constant("ROWS", rows);
        let teams = batches * m.div_ceil(rows) * n.div_ceil(4);
        let (turn, terms) = match packed_run {
            Some(run) => {
                shader.constant("RUN", run);
                (run, include_str!("../wgsl/thin_packed.wgsl"))
            }
            None => (8, include_str!("../wgsl/thin_quads.wgsl")),
        };
        // A larger team than it takes to fill the device only has more to combine.
        let filling = (2 * ENOUGH_GROUPS * THREADS).div_ceil(teams).next_power_of_two();
        let most = if along_sum { filling.clamp(32, THREADS) } else { 32 };
        let team =
            Team::new(k.div_ceil(turn).next_power_of_two().min(most), along_sum, &self.abilities);
        shader.constant("TEAM", team.size);
        shader.team_sum(team);
        shader.source.templates.extend([terms, include_str!("../wgsl/thin.wgsl")]);
        let unit = 32 * team.size;
        let chunk = chunk(k, teams.div_ceil(team.in_workgroup()), unit, 4 * LONGEST_CHUNK);
        ((teams * k.div_ceil(chunk)).div_ceil(team.in_workgroup()), chunk)
    }
}

fn tiles(shader: &mut Shader, batches: usize, [m, n, k]: [usize; 3]) -> (usize, usize) {
    let is_large =
        m.min(n) > 64 && batches * m.div_ceil(128) * n.div_ceil(128) * k.div_ceil(2048) >= 128;
    let edge = if is_large { 128 } else { 64 };
    let (down, across) = (m.div_ceil(edge), n.div_ceil(edge));
    shader.constant("QUADS", edge / 64);
    shader.numbers([("down", down), ("across", across)]);
    shader.source.templates.push(include_str!("../wgsl/tiles.wgsl"));
    let tiles = batches * down * across;
    let longest = if is_large { 4 * LONGEST_CHUNK } else { LONGEST_CHUNK };
    let even = k.div_ceil((EVEN_GROUPS / tiles).min(k / LONG_CHUNK).max(1));
    let chunk = chunk(k, tiles, 128, longest.min(even));
    (tiles * k.div_ceil(chunk), chunk)
}

/// The steps in a part of a sum, a multiple of `unit`, given the workgroups that each part takes.
fn chunk(k: usize, workgroups: usize, unit: usize, longest: usize) -> usize {
    let parts = if k <= 4 * unit { 1 } else { (ENOUGH_GROUPS / workgroups).max(1) };
    k.div_ceil(parts).min(longest).next_multiple_of(unit)
}
