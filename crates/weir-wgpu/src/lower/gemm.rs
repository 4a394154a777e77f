//! The GEMM and GEMV shaders that matmuls and convolutions share, and their split-K.
//!
//! The caller's shader defines `locate(batch)`, which is called first, and `left(stored_row, at)` and
//! `right(stored_row, at)`, which give four neighbours in memory, with zeros outside the matrix.
//!
//! In plain arithmetic, K is cut into *runs*, which are dealt out in turn to *chains*. A chain is summed
//! by FMAs from zero, and the chains are added in order. A GEMV has a thread for each chain, and a GEMM
//! takes them one after another. Their number follows from the weights' shape, so both have the same bits.

use super::Lowering;
use crate::abilities::Matrices;
use crate::shader::{Region, Shader};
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
/// For accuracy, a single chain has no more steps than this, or four times as many where the result
/// is large.
const LONGEST_CHAIN: usize = 1 << 12;
/// The terms in a run of dense weights, and the steps that a GEMM stages.
const RUN: usize = 16;

#[derive(Clone, Copy)]
pub enum Method {
    /// The left operand must be K-major. The shader also defines `SIDE_pair(stored_row, at)`, which
    /// gives two quads, with anything outside the matrix.
    Gemv,
    /// With the bits of the GEMV, if the left operand is K-major.
    Tiles,
    /// With one chain, which is faster.
    OneChain,
    /// The shader also defines `SIDE_octet(stored_row, at)`, and `SIDE_range(line)` for a row of the
    /// left operand and a column of the right one.
    Matrices(Matrices),
}

pub struct Gemm {
    pub method: Method,
    pub batches: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// For each operand, whether it has unit stride along K. Where the left one has not, as in a
    /// weight's gradient, the order of the sums may follow from all the sizes.
    pub k_major: [bool; 2],
    /// Over `[batches, m, n]`. The last stride is 1.
    pub out: Access,
    /// Whether the shader defines `epilogue(sums, is_first_split, row, column)`.
    pub has_epilogue: bool,
    /// Whether an operand has octets within its bounds that do not exist.
    pub has_padding: bool,
    /// For weights that are packed along K, how many fill whole words and share their factors.
    pub packed_run: Option<usize>,
}

impl Gemm {
    /// The steps of K in a split, by the weights' shape alone. K is split only where it is very long
    /// for their width, so the partial sums take at most an eighth of the left operand's memory.
    pub fn longest_split(&self) -> usize {
        let &Gemm { n, k, .. } = self;
        if k >= 128 * n.max(64) { (16 * n).next_multiple_of(2048) } else { k }
    }

    /// The terms in a run, and the chains in a split.
    fn runs_and_chains(&self) -> (usize, usize) {
        let run = self.packed_run.unwrap_or(RUN);
        // Where the weights' rows lie along N, neighbouring threads take neighbouring columns.
        let most = if self.k_major[1] { 128 } else { 32 };
        (run, 1 << (self.longest_split() / (2 * RUN)).clamp(1, most).ilog2())
    }
}

/// Whether tiles would be half empty or more.
pub fn is_gemv(m: usize, n: usize) -> bool {
    m <= 32 || n <= 4
}

impl Shader {
    /// Defines `side(stored_row, at)` for a matrix of `stored_rows` by `length`, the last two dimensions of
    /// `access`. The matrix starts at `SIDE_base`, which `locate` sets. `method` says how it will be read.
    pub fn matrix(&mut self, side: &str, access: &Access, dims: &[usize], method: Method) {
        let (&[stored_rows, length], &[line_step, step]) = (
            dims.last_chunk().expect("it is a matrix"),
            access.strides.last_chunk().expect("it is a matrix"),
        );
        let stored_rows = self.number(format!("{side}_lines"), stored_rows);
        let length = self.number(format!("{side}_length"), length);
        let line_step = self.number(format!("{side}_line_step"), line_step);
        let step = if step == 1 { "1".into() } else { self.number(format!("{side}_step"), step) };
        let in_octets = matches!(method, Method::Gemv | Method::Matrices(_));
        let region = if in_octets { Region::in_octets } else { Region::in_quads };
        self.float_input(side, region(access, dims), &step);
        self.line(format!("var<private> {side}_base: i32;"));
        let position = format!("{side}_base + stored_row * {line_step} + at * {step}");
        let count = format!("select(0, {length} - at, stored_row < {stored_rows})");
        self.loaders(side, side, [&position, &count], matches!(method, Method::Matrices(_)));
    }

    /// Defines `side(stored_row, at)`, `SIDE_pair` and perhaps `SIDE_octet`, from a [`Shader::float_input`] and the
    /// expressions for its position and count.
    pub fn loaders(
        &mut self,
        side: &str,
        input: &str,
        [position, count]: [&str; 2],
        in_octets: bool,
    ) {
        let place = format!("{position}, {count}");
        let arguments = "stored_row: i32, at: i32";
        self.function(format!("{side}({arguments}) -> vec4f"), format!("{input}_quad({place})"));
        let signature = format!("{side}_pair({arguments}) -> mat2x4f");
        self.function(signature, format!("{input}_loose_two({place})"));
        if in_octets {
            let signature = format!("{side}_octet({arguments}) -> Octet");
            self.function(signature, format!("Octet({input}_eight({place}), {count} > 0)"));
        }
    }
}

impl Lowering {
    pub(super) fn gemm(&mut self, op: &str, mut shader: Shader, gemm: Gemm) -> Result<()> {
        let Gemm { batches, m, n, k, k_major, ref out, has_epilogue, .. } = gemm;
        shader.numbers([("batches", batches), ("m", m), ("n", n), ("k", k)]);
        shader.constant("LEFT_K_MAJOR", k_major[0]);
        shader.constant("RIGHT_K_MAJOR", k_major[1]);
        let (workgroups, k_chunk) = match gemm.method {
            Method::Matrices(matrices) => self.matrix_tiles(&mut shader, &gemm, matrices),
            Method::Gemv => gemv(&mut shader, &gemm),
            Method::Tiles | Method::OneChain => tiled(&mut shader, &gemm),
        };
        shader.number("k_chunk", k_chunk);
        // With the splits after the rows, the order in which they are added ignores the rows.
        let dims = [batches, m, k.div_ceil(k_chunk), n];
        let mut whole = out.clone();
        whole.strides.insert(2, 0);
        let sums = match dims[2] {
            1 => whole.clone(),
            _ => {
                let address = self.temporary(4 * dims.iter().product::<usize>());
                Access { address, dtype: DType::F32, strides: contiguous_strides(&dims) }
            }
        };
        let at = shader.offset("out", &dims[..3], &sums.strides);
        shader.float_output("out", Region::in_quads(&sums, &dims));
        let value = if has_epilogue { "epilogue(sums, c2 == 0, c1, column)" } else { "sums" };
        shader.line(format!(
            "fn put(c2: i32, c0: i32, c1: i32, column: i32, sums: vec4f) {{
                if c1 < p.m {{ out_put({at} + column, p.n - column, {value}); }}
            }}"
        ));
        self.dispatch(op, shader, workgroups)?;
        if dims[2] == 1 {
            return Ok(());
        }
        let mut builder = Builder::new(dims.as_slice().into(), 2..3);
        let split = builder.load(sums, Level::Element);
        let total = builder.push(Op::Reduce(ReduceOp::Sum, split), DType::F32, Level::Row);
        let total = builder.cast(total, out.dtype);
        builder.store(total, whole.address, whole.strides, Level::Row);
        self.fused(builder.0)
    }
}

/// Returns the workgroups, and the steps of K in a split.
fn gemv(shader: &mut Shader, gemm: &Gemm) -> (usize, usize) {
    let (&Gemm { batches, m, n, k, .. }, (run, chains)) = (gemm, gemm.runs_and_chains());
    let (rows, k_chunk) = (if m == 1 { 1 } else { 4 }, gemm.longest_split());
    let parts = batches * k.div_ceil(k_chunk);
    shader.constant("ROWS", rows);
    shader.constant("RUN", run);
    shader.constant("CHAINS", chains);
    shader.constant("AT_ONCE", chains.min(16));
    shader.constant("WHOLE_RUNS", k % run == 0);
    shader.constant("HAS_BATCHES", parts > 1);
    let step =
        if gemm.packed_run.is_some() { wgsl!("gemv_quantized") } else { wgsl!("gemv_dense") };
    shader.source.templates.extend([step, wgsl!("gemv")]);
    shader.workgroup_bytes += 20 * THREADS;
    ((parts * m.div_ceil(rows) * n.div_ceil(4)).div_ceil(THREADS / chains), k_chunk)
}

/// Likewise.
fn tiled(shader: &mut Shader, gemm: &Gemm) -> (usize, usize) {
    let &Gemm { method, batches, m, n, k, k_major, .. } = gemm;
    let splits = if k_major[0] { 1 } else { k.div_ceil(2048) };
    let is_large = m.min(n) > 64 && batches * m.div_ceil(128) * n.div_ceil(128) * splits >= 128;
    let edge = if is_large { 128 } else { 64 };
    let (down, across) = (m.div_ceil(edge), n.div_ceil(edge));
    let tile_count = batches * down * across;
    let ((run, chains), k_chunk) = match (method, k_major[0]) {
        (Method::Tiles, true) => (gemm.runs_and_chains(), gemm.longest_split()),
        (_, true) => ((RUN, 1), gemm.longest_split().min(4 * LONGEST_CHAIN)),
        (_, false) => {
            let longest = if is_large { 4 * LONGEST_CHAIN } else { LONGEST_CHAIN };
            let even = (EVEN_GROUPS / tile_count).min(k / LONG_SPLIT);
            let filling = if k <= 512 { 1 } else { ENOUGH_GROUPS / tile_count };
            ((RUN, 1), k.div_ceil(even.max(filling).max(1)).min(longest).next_multiple_of(128))
        }
    };
    shader.constant("QUADS", edge / 64);
    shader.constant("RUN", run);
    shader.constant("HAS_CHAINS", chains > 1);
    shader.numbers([("down", down), ("across", across), ("chains", chains)]);
    shader.source.templates.extend([wgsl!("tiles"), wgsl!("gemm")]);
    shader.workgroup_bytes += 128 * edge;
    (tile_count * k.div_ceil(k_chunk), k_chunk)
}
