//! Attention in one dispatch, and its gradients in four: one finds each row's total weight, and one
//! more makes each gradient. See `attention.wgsl`.

use super::Lowering;
use crate::ops::{narrow, widen};
use crate::shader::{Parameter, Region, Shader, Team};
use crate::source::{THREADS, wgsl};
use weir_ir::attention::{Attention, Backward, Lengths};
use weir_ir::kernel::Access;
use weir_ir::{DType, Result};

const OP: &str = "scaled_dot_product_attention";
/// The rows or keys along a tile's edge.
const TILE: usize = 64;
/// The features of a result that one workgroup makes.
const SLICE: usize = 128;

/// An array with features for each row, or for each key.
#[derive(Clone, Copy)]
struct Features<'a> {
    name: &'static str,
    access: &'a Access,
    of_keys: bool,
    width: usize,
}

impl Features<'_> {
    fn region(self, n: Lengths) -> Region {
        let (heads, positions) =
            if self.of_keys { (n.kv_heads, n.keys) } else { (n.heads, n.queries) };
        Region::in_quads(self.access, &[n.batch, heads, positions, self.width])
    }
}

/// A shader of attention, while it is being put together.
struct AttentionShader<'a> {
    attention: &'a Attention,
    shader: Shader,
    workgroups: usize,
}

impl<'a> AttentionShader<'a> {
    /// Each workgroup has `owned` rows, or keys.
    fn new(attention: &'a Attention, owned: usize, owns_keys: bool) -> Self {
        let Attention { scoring, lengths: n, .. } = *attention;
        let mut shader = Shader::default();
        shader.source.templates.push(wgsl!("attention"));
        shader.constant("OWNED", owned);
        shader.constant("OWNS_KEYS", owns_keys);
        shader.numbers([
            ("rows", n.rows()),
            ("queries", n.queries),
            ("gqa_ratio", n.gqa_ratio()),
            ("kv_heads", n.kv_heads),
            ("head_dim", n.head_dim),
            ("value_dim", n.value_dim),
            ("window_right", scoring.window_right.min(1 << 30)),
            ("window_left", scoring.window_left.min(1 << 30)),
        ]);
        shader.parameter("keys", Parameter::Bits(attention.used_keys, 0));
        shader.real("scale", scoring.scale);
        let count = if owns_keys { n.keys } else { n.rows() };
        let workgroups = n.batch * n.kv_heads * count.div_ceil(owned);
        let mut pass = AttentionShader { attention, shader, workgroups };
        pass.mask();
        pass
    }

    fn template(&mut self, text: &'static str) {
        self.shader.source.templates.push(text);
    }

    /// Defines `NAME_offset(item)`, where the item is a row or a key.
    fn item_offset(&mut self, name: &str, access: &Access, of_keys: bool) {
        let strides =
            [0, 1, 2].map(|dim| self.shader.number(format!("{name}_{dim}"), access.strides[dim]));
        let kind = if of_keys { "key" } else { "row" };
        let offset = format!("{kind}_offset(item, vec3i({}))", strides.join(", "));
        self.shader.function(format!("{name}_offset(item: i32) -> i32"), offset);
    }

    /// Defines `NAME_features(offset, at)` as well, unless that is done. It gives zeros past the
    /// width.
    fn read(&mut self, features: Features) {
        let Features { name, access, of_keys, width } = features;
        if self.shader.source.views.iter().all(|view| view.name != name) {
            self.item_offset(name, access, of_keys);
            self.shader.float_input(name, features.region(self.attention.lengths), "1");
            let quad = format!("{name}_quad(offset + at, {width} - at)");
            self.shader.function(format!("{name}_features(offset: i32, at: i32) -> vec4f"), quad);
        }
    }

    /// Defines `put(item, at, sums)`.
    fn write(&mut self, result: Features) {
        self.shader.float_output("result", result.region(self.attention.lengths));
        self.item_offset("result", result.access, result.of_keys);
        self.shader.line(format!(
            "fn put(item: i32, at: i32, sums: vec4f) {{ result_put(result_offset(item) + at, {} - at, sums); }}",
            result.width
        ));
    }

    fn mask(&mut self) {
        let n = self.attention.lengths;
        let masked = self.attention.mask.as_ref().map_or("value".into(), |mask| {
            let region = Region::strided(mask, &[n.batch, n.heads, n.queries, n.keys]);
            self.shader.input("mask", region);
            self.item_offset("mask", mask, false);
            let step = self.shader.number("mask_3", mask.strides[3]);
            let bits = format!("mask_get(mask_offset(row) + key * {step})");
            match mask.dtype {
                DType::Bool => format!("select(HIDDEN, value, {bits} != 0u)"),
                dtype => format!("add_bias(value, {})", widen(dtype, &bits)),
            }
        });
        self.shader.function("masked(value: f32, row: i32, key: i32) -> f32", masked);
    }

    /// Binds an array with one element for each row.
    fn of_rows(&mut self, name: &str, access: &Access, is_written: bool) {
        let n = self.attention.lengths;
        self.shader.bind(name, Region::strided(access, &[n.batch, n.heads, n.queries]), is_written);
        self.item_offset(name, access, false);
    }

    fn sinks(&mut self) {
        let sink = self.attention.sinks.as_ref().map_or("HIDDEN".into(), |sinks| {
            self.of_rows("sinks", sinks, false);
            format!("add_bias(0, {})", widen(sinks.dtype, "sinks_get(sinks_offset(row))"))
        });
        self.shader.function("sink(row: i32) -> f32", sink);
    }

    /// Adds `attention_mix.wgsl`, which sums the features of `mixed` into `result`.
    fn mix(&mut self, mixed: Features, result: Features) {
        self.template(wgsl!("attention_mix"));
        self.read(mixed);
        self.write(result);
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
        let n = attention.lengths;
        let of = |name, access, of_keys, width| Features { name, access, of_keys, width };
        let (q, k) =
            (of("q", &attention.q, false, n.head_dim), of("k", &attention.k, true, n.head_dim));
        let v = of("v", &attention.v, true, n.value_dim);
        let out = of("out", &attention.out, false, n.value_dim);
        if let Some(backward) = &attention.backward {
            return self.attention_gradients(attention, backward, [q, k, v, out]);
        }
        let mut pass = if n.rows() <= TILE / 4 {
            self.decoding(attention, [q, k, v], out)
        } else {
            let mut pass = self.in_tiles(attention, &[[q, k]], false);
            pass.template(wgsl!("attention_forward"));
            pass.mix(v, out);
            pass
        };
        pass.sinks();
        self.dispatch(OP, pass.shader, pass.workgroups)
    }

    fn decoding<'a>(
        &self,
        attention: &'a Attention,
        operands: [Features; 3],
        out: Features,
    ) -> AttentionShader<'a> {
        let mut pass = AttentionShader::new(attention, 1, false);
        pass.template(wgsl!("attention_decode"));
        operands.into_iter().for_each(|features| pass.read(features));
        pass.write(out);
        let lanes = attention.lengths.head_dim.max(out.width).div_ceil(4).next_power_of_two();
        let within = Team::new(lanes, true, &self.abilities);
        let across = Team::new(THREADS / lanes, false, &self.abilities);
        let shader = &mut pass.shader;
        shader.constant("LANES", lanes);
        shader.team_fold(("lane_sum", "vec4f"), within, |a, b| format!("{a} + {b}"));
        shader.team_fold(("team_join", "vec2f"), across, |a, b| format!("join({a}, {b})"));
        shader.team_sum(across);
        pass
    }

    /// Starts a shader that scores `pairs` of rows' and keys' features.
    fn in_tiles<'a>(
        &self,
        attention: &'a Attention,
        pairs: &[[Features; 2]],
        owns_keys: bool,
    ) -> AttentionShader<'a> {
        let mut pass = AttentionShader::new(attention, TILE, owns_keys);
        pass.template(wgsl!("attention_scores"));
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

    fn attention_gradients(
        &mut self,
        attention: &Attention,
        backward: &Backward,
        [q, k, v, out]: [Features; 4],
    ) -> Result<()> {
        let cotangent = Features { name: "cotangent", access: &backward.cotangent, ..out };
        let [of_q, of_k, of_v, of_sinks] = &backward.gradients;
        let n = attention.lengths;
        let count = 4 * n.batch * n.heads * n.queries;
        let totals = Region::dense(self.temporary(4 * count), DType::F32, count);
        let (totals, pairs) = (Region { has_quads: true, ..totals }, [[q, k], [cotangent, v]]);

        let mut pass = self.in_tiles(attention, &pairs[..1], false);
        pass.template(wgsl!("attention_statistics"));
        pass.read(out);
        pass.read(cotangent);
        pass.sinks();
        pass.of_rows("of_sinks", of_sinks, true);
        pass.shader.output("totals", totals.clone());
        pass.shader.line(format!(
            "fn put_sink_gradient(row: i32, value: f32) {{ of_sinks_set(of_sinks_offset(row), {}); }}",
            narrow(of_sinks.dtype, "value")
        ));
        self.dispatch(OP, pass.shader, pass.workgroups)?;

        for (pairs, mixed, result) in [
            (&pairs[..], k, Features { access: of_q, ..q }),
            (&pairs[..], q, Features { access: of_k, ..k }),
            (&pairs[..1], cotangent, Features { access: of_v, ..v }),
        ] {
            let mut pass = self.in_tiles(attention, pairs, result.of_keys);
            pass.template(wgsl!("attention_gradient"));
            pass.mix(mixed, result);
            pass.shader.constant("BY_GRADIENTS", pairs.len() == 2);
            pass.shader.input("totals", totals.clone());
            self.dispatch(OP, pass.shader, pass.workgroups)?;
        }
        Ok(())
    }
}
