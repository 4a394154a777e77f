//! Attention on cooperative matrices; see `attention_matrices.wgsl`.

use super::OP;
use super::shader::{Features, Job, Pass};
use crate::abilities::Matrices;
use crate::lower::Lowering;
use crate::shader::{Region, Team};
use crate::source::{THREADS, wgsl};
use weir_ir::attention::{Attention, Backward};
use weir_ir::{DType, Result};

/// As in the shader.
const BLOCK: usize = 32;
/// Wider rows would not leave a subgroup's matrices in registers.
const WIDEST: usize = 128;
/// The items that a workgroup measures.
const CHUNK: usize = 128;
/// The most that these shaders bind.
const BINDINGS: usize = 12;

impl Lowering {
    pub(super) fn attention_matrices(&self, attention: &Attention) -> Option<Matrices> {
        let width = attention.lengths.head_dim.max(attention.lengths.value_dim);
        self.matrices_for(attention.q.dtype).filter(|matrices| {
            width <= WIDEST
                && matrices.lanes[0] >= matrices.size
                && self.abilities.bindings >= BINDINGS
        })
    }

    /// Runs `attention_ranges.wgsl`.
    pub(super) fn measure_ranges(&mut self, job: &Job) -> Result<(Region, usize)> {
        let n = job.attention.lengths;
        let chunks = n.rows().max(n.keys).div_ceil(CHUNK);
        let workgroups = n.batch * n.kv_heads * chunks;
        let ranges = Region::dense(self.temporary(48 * workgroups), DType::U32, 12 * workgroups);
        let ranges = Region { has_quads: true, ..ranges };

        let mut pass = Pass::new(job, CHUNK, false);
        pass.template(wgsl!("attention_ranges"));
        let cotangent = job.attention.backward.as_ref().map(|backward| job.cotangent(backward));
        let operands = Vec::from_iter([job.q, job.k, job.v].into_iter().chain(cotangent));
        operands.iter().for_each(|&operand| pass.read(operand));
        let cases = operands.iter().enumerate().map(|(index, Features { name, .. })| {
            format!(
                "if operand == {index} {{ return {name}_features({name}_offset(item), at); }}\n"
            )
        });
        let shader = &mut pass.shader;
        shader.line("fn operand_quad(operand: i32, item: i32, at: i32) -> vec4f {");
        shader.line(String::from_iter(cases) + "return vec4f(); }");
        let lanes = n.head_dim.max(n.value_dim).div_ceil(4).next_power_of_two().max(8);
        shader.constant("LANES", lanes);
        shader.constant("OPERANDS", operands.len());
        for (name, size, are_neighbours) in
            [("lane_max", lanes, true), ("team_max", THREADS / lanes, false)]
        {
            let team = Team::new(size, are_neighbours, &self.abilities);
            shader.team_fold((name, "vec4u"), team, |a, b| format!("max({a}, {b})"));
        }
        shader.number("chunks", chunks);
        shader.output("ranges", ranges.clone());
        self.dispatch(OP, pass.shader, workgroups)?;
        Ok((ranges, chunks))
    }

    fn on_matrices<'a>(&self, job: &'a Job, matrices: Matrices, owns_keys: bool) -> Pass<'a> {
        let (n, size) = (job.attention.lengths, matrices.size);
        let [first, second] = [n.head_dim, n.value_dim].map(|width| width.next_multiple_of(BLOCK));
        let bytes = |subgroups: usize| {
            2 * BLOCK * (first + second + 16) + subgroups * size * (6 * BLOCK + 32) + 12 * BLOCK + 8
        };
        let fits = |subgroups| {
            bytes(subgroups) <= self.abilities.workgroup_bytes
                && subgroups * matrices.lanes[1] <= THREADS
        };
        // Wide items cost more to stage, so more subgroups share them.
        let subgroups = if first + second > WIDEST && fits(8) { 8 } else { 4 };
        let mut pass = Pass::new(job, subgroups * size, owns_keys);
        pass.in_octets = true;
        pass.shader.use_matrices(matrices, subgroups);
        pass.template(wgsl!("attention_matrices"));
        pass.verdict(false, owns_keys);

        let cotangent = job.attention.backward.as_ref().map(|backward| job.cotangent(backward));
        for (which, of_rows, of_keys) in
            [("first", Some(job.q), job.k), ("second", cotangent, job.v)]
        {
            let [of_rows, of_keys] = [of_rows, Some(of_keys)].map(|features| {
                features.map_or("vec4u()".into(), |features @ Features { name, width, .. }| {
                    pass.read(features);
                    format!("{name}_eight({name}_offset(item) + at, {width} - at)")
                })
            });
            pass.shader.line(format!(
                "fn {which}_octet(of_keys: bool, item: i32, at: i32) -> vec4u {{
                    if of_keys {{ return {of_keys}; }}
                    return {of_rows};
                }}"
            ));
        }
        let shader = &mut pass.shader;
        let halves = match job.ranges {
            Some(_) => format!("scaled_halves(widen_octet_{}(octet), factors)", job.q.access.dtype),
            None => "octet".into(),
        };
        shader.function("to_halves(octet: vec4u, factors: mat2x4f) -> vec4u", halves);
        let (sharers, threads) = ((matrices.lanes[0] / size).min(BLOCK / 8), shader.source.threads);
        shader.constant("OCTETS", BLOCK / sharers / 8);
        shader.constant("SHARERS", sharers);
        shader.constant("QUADS", BLOCK / sharers / 4);
        shader.constant("BLOCK_STEPS", BLOCK / size);
        for (which, width) in [("FIRST", first), ("SECOND", second)] {
            shader.constant(&format!("{which}_STEPS"), width / size);
            shader.constant(&format!("{which}_BLOCKS"), width / BLOCK);
            shader.constant(&format!("{which}_OCTETS"), (BLOCK * width / 8).div_ceil(threads));
        }
        pass
    }

    /// Makes the result, or with `totals` those and the gradient of q.
    pub(super) fn rows_on_matrices(
        &mut self,
        job: &Job,
        matrices: Matrices,
        totals: Option<(&Backward, &Region)>,
    ) -> Result<()> {
        let mut pass = self.on_matrices(job, matrices, false);
        pass.template(wgsl!("attention_matrices_rows"));
        pass.sinks();
        let result = totals.map_or(job.out, |(backward, _)| job.gradients(backward)[0]);
        pass.write("put", result);
        pass.shader.constant("RESULT_BLOCKS", result.width.div_ceil(BLOCK));
        pass.shader.constant("BACKWARD", totals.is_some());
        let exponent = if job.q.access.dtype == DType::F16 { "0x7c007c00u" } else { "0x7f807f80u" };
        pass.shader.constant("EXPONENT_BITS", exponent);
        let mixed = if totals.is_some() { job.k.name } else { job.v.name };
        let quad = format!("{mixed}_features({mixed}_offset(key), at)");
        pass.shader.function("mixed_quad(key: i32, at: i32) -> vec4f", quad);
        match totals {
            Some((backward, totals)) => pass.write_totals(backward, totals),
            None => pass.shader.line(
                "fn delta_and_top(row: i32, first: i32, step: i32) -> vec2f { return vec2f(); }
                fn put_totals(row: i32, whole: vec2f, delta: f32) {}",
            ),
        }
        self.dispatch(OP, pass.shader, pass.workgroups)
    }

    /// Makes the gradients of k and v: in one dispatch, if the sums of both fit in registers.
    pub(super) fn keys_on_matrices(
        &mut self,
        job: &Job,
        matrices: Matrices,
        (backward, totals): (&Backward, &Region),
    ) -> Result<()> {
        let [_, of_k, of_v] = job.gradients(backward);
        let are_narrow = of_k.width + of_v.width <= WIDEST;
        let parts = if are_narrow { &[[true, true]][..] } else { &[[true, false], [false, true]] };
        for &[makes_k, makes_v] in parts {
            let mut pass = self.on_matrices(job, matrices, true);
            pass.template(wgsl!("attention_matrices_keys"));
            pass.write("put_k", of_k);
            pass.write("put_v", of_v);
            pass.shader.constant("OF_K", makes_k);
            pass.shader.constant("OF_V", makes_v);
            pass.shader.input("totals", totals.clone());
            self.dispatch(OP, pass.shader, pass.workgroups)?;
        }
        Ok(())
    }
}
