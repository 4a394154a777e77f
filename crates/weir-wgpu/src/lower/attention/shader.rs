//! Puts a shader of attention together; see `attention.wgsl`.

use crate::ops::{narrow, widen};
use crate::shader::{Parameter, Region, Shader};
use crate::source::wgsl;
use weir_ir::DType;
use weir_ir::attention::{Attention, Backward, Lengths};
use weir_ir::kernel::Access;

/// An array with features for each row, or for each key.
#[derive(Clone, Copy)]
pub struct Features<'a> {
    pub name: &'static str,
    pub access: &'a Access,
    pub of_keys: bool,
    pub width: usize,
}

impl Features<'_> {
    fn dims(self, n: Lengths) -> [usize; 4] {
        match self.of_keys {
            true => [n.batch, n.kv_heads, n.keys, self.width],
            false => [n.batch, n.heads, n.queries, self.width],
        }
    }
}

/// One kernel of attention, and what its earlier dispatches have left for the later ones.
pub struct Job<'a> {
    pub attention: &'a Attention,
    pub q: Features<'a>,
    pub k: Features<'a>,
    pub v: Features<'a>,
    pub out: Features<'a>,
    /// What `attention_used.wgsl` wrote.
    pub used: Option<Region>,
    /// What `attention_ranges.wgsl` wrote, and the chunks of a head.
    pub ranges: Option<(Region, usize)>,
}

impl<'a> Job<'a> {
    pub fn new(attention: &'a Attention) -> Self {
        let n = attention.lengths;
        let of = |name, access, of_keys, width| Features { name, access, of_keys, width };
        Job {
            attention,
            q: of("q", &attention.q, false, n.head_dim),
            k: of("k", &attention.k, true, n.head_dim),
            v: of("v", &attention.v, true, n.value_dim),
            out: of("out", &attention.out, false, n.value_dim),
            used: None,
            ranges: None,
        }
    }

    pub fn cotangent(&self, backward: &'a Backward) -> Features<'a> {
        Features { name: "cotangent", access: &backward.cotangent, ..self.out }
    }

    /// Those of q, k and v.
    pub fn gradients(&self, backward: &'a Backward) -> [Features<'a>; 3] {
        let operands = [("of_q", self.q), ("of_k", self.k), ("of_v", self.v)];
        [0, 1, 2].map(|index| {
            let (name, operand) = operands[index];
            Features { name, access: &backward.gradients[index], ..operand }
        })
    }
}

/// A shader of attention, while it is being put together.
pub struct Pass<'a> {
    job: &'a Job<'a>,
    pub shader: Shader,
    pub workgroups: usize,
    /// Whether operands are read in octets.
    pub in_octets: bool,
}

impl<'a> Pass<'a> {
    /// Each workgroup has `owned` rows, or keys.
    pub fn new(job: &'a Job<'a>, owned: usize, owns_keys: bool) -> Self {
        let Attention { scoring, lengths: n, used_keys, .. } = *job.attention;
        let mut shader = Shader::default();
        shader.source.templates.push(wgsl!("attention"));
        shader.constant("OWNED", owned);
        shader.constant("OWNS_KEYS", owns_keys);
        shader.numbers([
            ("rows", n.rows()),
            ("queries", n.queries),
            ("gqa_ratio", n.gqa_ratio()),
            ("kv_heads", n.kv_heads),
            ("all_heads", n.batch * n.kv_heads),
            ("head_dim", n.head_dim),
            ("value_dim", n.value_dim),
            ("window_right", scoring.window_right.min(1 << 30)),
            ("window_left", scoring.window_left.min(1 << 30)),
        ]);
        shader.parameter("keys", Parameter::Bits(used_keys, 0));
        shader.real("scale", scoring.scale);
        let count = if owns_keys { n.keys } else { n.rows() };
        let workgroups = n.batch * n.kv_heads * count.div_ceil(owned);
        let mut pass = Pass { job, shader, workgroups, in_octets: false };
        pass.mask();
        pass
    }

    pub fn template(&mut self, text: &'static str) {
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
    pub fn read(&mut self, features: Features) {
        let Features { name, access, of_keys, width } = features;
        if self.shader.source.views.iter().all(|view| view.name != name) {
            self.item_offset(name, access, of_keys);
            let region = if self.in_octets { Region::in_octets } else { Region::in_quads };
            let region = region(access, &features.dims(self.job.attention.lengths));
            self.shader.float_input(name, region, "1");
            let quad = format!("{name}_quad(offset + at, {width} - at)");
            self.shader.function(format!("{name}_features(offset: i32, at: i32) -> vec4f"), quad);
        }
    }

    /// Defines `put(item, at, sums)`, under the given name.
    pub fn write(&mut self, put: &str, result: Features) {
        let Features { name, access, of_keys, width } = result;
        let region = Region::in_quads(access, &result.dims(self.job.attention.lengths));
        self.shader.float_output(name, region);
        self.item_offset(name, access, of_keys);
        self.shader.line(format!(
            "fn {put}(item: i32, at: i32, sums: vec4f) {{ {name}_put({name}_offset(item) + at, {width} - at, sums); }}"
        ));
    }

    /// Defines `masked(value, row, key)`, and `mask_lets_through(key)` for any row.
    fn mask(&mut self) {
        let Attention { lengths: n, ref mask, .. } = *self.job.attention;
        self.shader.constant("HAS_MASK", mask.is_some());
        let masked = mask.as_ref().map_or("value".into(), |mask| {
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
        let lets_through = match &self.job.used {
            Some(used) => {
                self.shader.input("used", used.clone());
                "used_get(key_number(key)) != 0u"
            }
            None => "bitcast<u32>(masked(0, 0, key)) != HIDDEN_BITS",
        };
        self.shader.function("mask_lets_through(key: i32) -> bool", lets_through);
    }

    /// Defines `is_too_wide()`, which is `otherwise` where no ranges were measured. On matrices, only
    /// the result and the gradient of q keep hidden NaNs out, so all else `needs_finite` operands.
    pub fn verdict(&mut self, otherwise: bool, needs_finite: bool) {
        let Some((ranges, chunks)) = &self.job.ranges else {
            self.shader.constant("exponents", "vec4i()");
            return self.shader.function("is_too_wide() -> bool", otherwise);
        };
        // The gradients of the scores are products of several operands, and must fit float16 too.
        let has_backward = self.job.attention.backward.is_some();
        self.shader
            .constant("WIDEST", if has_backward { "vec4i(12, 12, 12, 24)" } else { "vec4i(20)" });
        self.shader.constant("NEEDS_FINITE", needs_finite);
        self.shader.input("ranges", ranges.clone());
        self.shader.number("chunks", *chunks);
        self.shader.source.uses_subgroups = true;
        self.template(wgsl!("attention_verdict"));
    }

    /// Binds an array with one element for each row.
    fn of_rows(&mut self, name: &str, access: &Access, is_written: bool) {
        let n = self.job.attention.lengths;
        self.shader.bind(name, Region::strided(access, &[n.batch, n.heads, n.queries]), is_written);
        self.item_offset(name, access, false);
    }

    pub fn sinks(&mut self) {
        let sink = self.job.attention.sinks.as_ref().map_or("HIDDEN".into(), |sinks| {
            self.of_rows("sinks", sinks, false);
            format!("add_bias(0, {})", widen(sinks.dtype, "sinks_get(sinks_offset(row))"))
        });
        self.shader.function("sink(row: i32) -> f32", sink);
    }

    /// Adds `attention_totals.wgsl`.
    pub fn write_totals(&mut self, backward: &'a Backward, totals: &Region) {
        let of_sinks = &backward.gradients[3];
        self.template(wgsl!("attention_totals"));
        self.read(self.job.out);
        self.read(self.job.cotangent(backward));
        self.of_rows("of_sinks", of_sinks, true);
        self.shader.output("totals", totals.clone());
        self.shader.line(format!(
            "fn put_sink_gradient(row: i32, value: f32) {{ of_sinks_set(of_sinks_offset(row), {}); }}",
            narrow(of_sinks.dtype, "value")
        ));
    }
}
