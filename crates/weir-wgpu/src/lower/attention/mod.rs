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
        if attention.backward.is_none() && attention.lengths.rows() <= TILE / 4 {
            return self.decode(&job);
        }
        job.used = self.find_used_keys(&job)?;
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
        let mut pass = Pass::new(job, 1, false);
        pass.template(wgsl!("attention_decode"));
        [job.q, job.k, job.v].into_iter().for_each(|features| pass.read(features));
        pass.write("put", job.out);
        pass.sinks();
        let lanes = job.q.width.max(job.out.width).div_ceil(4).next_power_of_two();
        let within = Team::new(lanes, true, &self.abilities);
        let across = Team::new(THREADS / lanes, false, &self.abilities);
        let shader = &mut pass.shader;
        shader.constant("LANES", lanes);
        shader.team_fold(("lane_sum", "vec4f"), within, |a, b| format!("{a} + {b}"));
        shader.team_fold(("team_join", "vec2f"), across, |a, b| format!("join({a}, {b})"));
        shader.team_sum(across);
        self.dispatch(OP, pass.shader, pass.workgroups)
    }

    /// Starts a shader that scores `pairs` of rows' and keys' features.
    fn in_tiles<'a>(&self, job: &'a Job, pairs: &[[Features; 2]], owns_keys: bool) -> Pass<'a> {
        let mut pass = Pass::new(job, TILE, owns_keys);
        pass.template(wgsl!("attention_scores"));
        pass.verdict(true);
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
        pass.sinks();
        pass.write_totals(backward, &totals);
        self.dispatch(OP, pass.shader, pass.workgroups)?;

        let [of_q, of_k, of_v] = job.gradients(backward);
        for (pairs, mixed, result) in
            [(&pairs[..], k, of_q), (&pairs[..], q, of_k), (&pairs[..1], cotangent, of_v)]
        {
            let mut pass = self.in_tiles(job, pairs, result.of_keys);
            pass.template(wgsl!("attention_gradient"));
            pass.mix(mixed, result);
            pass.shader.constant("BY_GRADIENTS", pairs.len() == 2);
            pass.shader.input("totals", totals.clone());
            self.dispatch(OP, pass.shader, pass.workgroups)?;
        }
        Ok(())
    }
}
