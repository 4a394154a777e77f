//! Attention and its gradients. See `attention.wgsl`.
//!
//! In plain tiles the result takes one dispatch, and the gradients four: one finds each row's totals,
//! and one more makes each gradient. Where cooperative matrices take the operands, those dispatches
//! are left only the heads that are too wide for float16.

mod matrices;
mod shader;

use super::Lowering;
use crate::shader::{Region, Team};
use crate::source::{THREADS, wgsl};
use shader::{Features, Job, Pass};
use weir_ir::attention::{Attention, Backward};
use weir_ir::{DType, Result};

const OP: &str = "scaled_dot_product_attention";
/// The rows or keys along a tile's edge.
const TILE: usize = 64;
/// The features of a result that one workgroup makes.
const SLICE: usize = 128;
/// With more keys than this, decoding shares them out among workgroups.
const MOST_UNSPLIT_KEYS: usize = 768;

impl Pass<'_> {
    /// Adds `attention_mix.wgsl`, which sums the features of `mixed` into `result`.
    fn mix(&mut self, mixed: Features, result: Features) {
        self.template(wgsl!("attention_mix"));
        self.read(mixed);
        self.write("put", result);
        let Features { name, width, .. } = mixed;
        self.workgroups *= width.div_ceil(SLICE);
        let shader = &mut self.shader;
        shader.constant("SLICES", width.div_ceil(SLICE));
        shader.constant("MIXED_WIDTH", width);
        shader.function("mixed_offset(item: i32) -> i32", format!("{name}_offset(item)"));
        let features = format!("{name}_features(offset, at)");
        shader.function("mixed_features(offset: i32, at: i32) -> vec4f", features);
    }
}

impl Lowering {
    pub(super) fn attention(&mut self, attention: &Attention) -> Result<()> {
        let mut job = Job::new(attention);
        job.used = self.find_used_keys(&job)?;
        if attention.backward.is_none() && attention.lengths.rows() <= TILE / 4 {
            return self.decode(&job);
        }
        let matrices = self.attention_matrices(attention);
        let needs_scales = attention.q.dtype == DType::BF16 || attention.backward.is_some();
        if matrices.is_some() && needs_scales {
            job.ranges = Some(self.measure_ranges(&job)?);
        }
        if let Some(backward) = &attention.backward {
            return self.attention_gradients(&job, backward);
        }
        if let Some(matrices) = matrices {
            self.rows_on_matrices(&job, matrices, None)?;
            if !needs_scales {
                return Ok(());
            }
        }
        let mut pass = self.in_tiles(&job, &[[job.q, job.k]], false);
        pass.template(wgsl!("attention_forward"));
        pass.verdict(true, false);
        pass.mix(job.v, job.out);
        pass.sinks();
        self.dispatch(OP, pass.shader, pass.workgroups)
    }

    /// Runs `attention_used.wgsl`, unless all the rows of a KV head have one mask.
    fn find_used_keys(&mut self, job: &Job) -> Result<Option<Region>> {
        const KEYS: usize = 32;
        let n = job.attention.lengths;
        let differs = |strides: &[isize]| {
            (n.gqa_ratio() > 1 && strides[1] != 0) || (n.queries > 1 && strides[2] != 0)
        };
        if !job.attention.mask.as_ref().is_some_and(|mask| differs(&mask.strides)) {
            return Ok(None);
        }
        let count = n.batch * n.kv_heads * n.keys;
        let used = Region::dense(self.temporary(4 * count), DType::U32, count);
        let mut pass = Pass::new(job, KEYS, true);
        pass.template(wgsl!("attention_used"));
        let team = Team::new(THREADS / KEYS, false, &self.abilities);
        pass.shader.team_fold(("team_max", "u32"), team, |a, b| format!("max({a}, {b})"));
        pass.shader.output("used", used.clone());
        self.dispatch(OP, pass.shader, pass.workgroups)?;
        Ok(Some(used))
    }

    fn decode(&mut self, job: &Job) -> Result<()> {
        let n = job.attention.lengths;
        let (rows, slices) = (n.batch * n.heads * n.queries, n.value_dim.div_ceil(64));
        // Each block stores a row's sums, and a quad for its totals.
        let splits = n.keys.div_ceil(THREADS);
        let count = rows * 4 * splits * (64 * slices + 4);
        let is_split = n.keys > MOST_UNSPLIT_KEYS
            && rows < 512
            && self.fits(&Region::dense(0, DType::F32, count));
        let blocks = is_split.then(|| {
            let region = Region::dense(self.temporary(4 * count), DType::F32, count);
            Region { has_quads: true, ..region }
        });
        let start = |template| {
            let mut pass = Pass::new(job, 1, false);
            pass.template(template);
            pass.write("put", job.out);
            pass.sinks();
            pass.shader.constant("SLICES", slices);
            pass.shader.number("splits", splits);
            let start = "(row_number(row) * 4 * p.splits + block) * (64 * SLICES + 4)";
            pass.shader.function("block_start(row: i32, block: i32) -> i32", start);
            pass
        };

        let mut pass = start(wgsl!("attention_decode"));
        pass.read(job.q);
        pass.read(job.v);
        pass.in_octets = true;
        pass.read(job.k);
        let (shader, octets) = (&mut pass.shader, n.head_dim.div_ceil(8));
        let at_once = octets.min(32 / job.k.access.dtype.size());
        shader.constant("HEAD_OCTETS", octets.next_multiple_of(at_once));
        shader.constant("OCTETS_AT_ONCE", at_once);
        shader.constant("WHOLE_OCTETS", n.head_dim.is_multiple_of(8 * at_once));
        shader.constant("IS_SPLIT", is_split);
        shader.workgroup_bytes += 7 << 10;
        let team = Team::new(TILE, true, &self.abilities);
        shader.team_fold(("team_max", "f32"), team, |a, b| format!("max({a}, {b})"));
        shader.line("fn put_block(row: i32, block: i32, at: i32, sums: vec4f, totals: vec2f) {");
        let Some(blocks) = blocks else {
            shader.line("}");
            return self.dispatch(OP, pass.shader, pass.workgroups);
        };
        shader.line(
            "blocks_set4(block_start(row, block) + at, bitcast<vec4u>(sums));
            if at == 0 { blocks_set4(block_start(row, block) + 64 * SLICES, bitcast<vec4u>(totals.xyxy)); } }",
        );
        shader.output("blocks", blocks.clone());
        self.dispatch(OP, pass.shader, pass.workgroups * splits)?;

        let mut pass = start(wgsl!("attention_merge"));
        pass.shader.input("blocks", blocks);
        pass.shader.source.threads = 64;
        self.dispatch(OP, pass.shader, pass.workgroups)
    }

    /// Starts a shader that scores `pairs` of rows' and keys' features.
    fn in_tiles<'a>(&self, job: &'a Job, pairs: &[[Features; 2]], owns_keys: bool) -> Pass<'a> {
        let mut pass = Pass::new(job, TILE, owns_keys);
        pass.template(wgsl!("attention_scores"));
        pass.shader.exchange("vec4f");
        pass.shader.workgroup_bytes += 33 * THREADS;
        pairs.iter().flatten().for_each(|&features| pass.read(features));
        let (shader, team) = (&mut pass.shader, Team::new(TILE / 4, true, &self.abilities));
        shader.team_fold(("team_max", "vec4f"), team, |a, b| format!("max({a}, {b})"));
        shader.team_sum(team);
        for (role, side) in [("own", usize::from(owns_keys)), ("other", usize::from(!owns_keys))] {
            let (first, second) = (pairs[0][side].name, pairs[pairs.len() - 1][side].name);
            let mut either = |signature: &str, call: &str| {
                shader.line(format!(
                    "fn {role}_{signature} {{ if second {{ return {second}_{call}; }} return {first}_{call}; }}"
                ))
            };
            either("offset(second: bool, item: i32) -> i32", "offset(item)");
            either("quad(second: bool, offset: i32, at: i32) -> vec4f", "features(offset, at)");
        }
        pass
    }

    fn attention_gradients(&mut self, job: &Job, backward: &Backward) -> Result<()> {
        let (&Job { q, k, v, .. }, cotangent) = (job, job.cotangent(backward));
        let n = job.attention.lengths;
        let count = 4 * n.batch * n.heads * n.queries;
        let totals = Region::dense(self.temporary(4 * count), DType::F32, count);
        let (totals, pairs) = (Region { has_quads: true, ..totals }, [[q, k], [cotangent, v]]);
        if let Some(matrices) = self.attention_matrices(job.attention) {
            self.rows_on_matrices(job, matrices, Some((backward, &totals)))?;
            self.keys_on_matrices(job, matrices, (backward, &totals))?;
        }

        let mut pass = self.in_tiles(job, &pairs[..1], false);
        pass.template(wgsl!("attention_statistics"));
        pass.verdict(true, true);
        pass.sinks();
        pass.write_totals(backward, &totals);
        self.dispatch(OP, pass.shader, pass.workgroups)?;

        let [of_q, of_k, of_v] = job.gradients(backward);
        for (pairs, mixed, result) in
            [(&pairs[..], k, of_q), (&pairs[..], q, of_k), (&pairs[..1], cotangent, of_v)]
        {
            let mut pass = self.in_tiles(job, pairs, result.of_keys);
            pass.template(wgsl!("attention_gradient"));
            pass.verdict(true, result.of_keys);
            pass.mix(mixed, result);
            pass.shader.constant("BY_GRADIENTS", pairs.len() == 2);
            pass.shader.input("totals", totals.clone());
            self.dispatch(OP, pass.shader, pass.workgroups)?;
        }
        Ok(())
    }
}
