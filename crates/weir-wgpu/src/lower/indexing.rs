//! Gather and scatter.

use super::Lowering;
use crate::ops::{self, bits_type};
use crate::shader::{Region, Shader};
use crate::source::wgsl;
use weir_ir::kernel::{FAULTS_ARG, Gather, Index, Scatter, Sort};
use weir_ir::shape::{contiguous_strides, element_count};
use weir_ir::{BinaryOp, DType, Result, ScatterOp, Shape};

/// How many earlier positions a thread with a bad index searches for another. Some drivers end a shader's
/// loops after 65,535 iterations.
const FAULT_LOOK_BACK: i32 = 1 << 15;

const UNIT: &str = "fn run(group: i32, thread: i32) {
    let unit = group * THREADS + thread;
    if unit >= p.units { return; }";

impl Shader {
    /// Defines `index0(at, position)` and so on, for the index at an offset and its flat position.
    /// Each gives a place on its axis, or reports a fault and gives -1.
    pub fn indices(&mut self, indices: &[Index], index_shape: &[usize]) {
        if let Some(last) = indices.iter().filter_map(|index| index.fault).max() {
            self.output("faults", Region::dense(FAULTS_ARG, DType::I64, last as usize + 1));
        }
        for (id, index) in indices.iter().enumerate() {
            let (name, dtype) = (format!("indices{id}"), index.values.dtype);
            self.input(&name, Region::strided(&index.values, index_shape));
            let length = self.number(format!("length{id}"), index.length);
            let wraps = if dtype == DType::U64 { "false" } else { "is_negative(index)" };
            let load = ops::cast(dtype, DType::I64, &format!("{name}_get(at)"));
            // Each looks back only as far as the last bad one, so the first alone reports.
            let report = index.fault.map_or(String::new(), |slot| {
                let slot = self.number(format!("slot{id}"), slot);
                let long = index_shape.iter().enumerate().filter(|(_, length)| **length > 1);
                let lengths: Vec<_> =
                    long.map(|(dim, &length)| (dim, self.number(format!("index_shape{id}_{dim}"), length))).collect();
                let coordinates = Shader::coordinates("earlier", &lengths);
                let offset = self.offset(&format!("earlier{id}"), index_shape, &index.values.strides);
                format!(
                    "for (var earlier = position - 1; earlier >= max(position - {FAULT_LOOK_BACK}, 0); earlier--) {{
                        {coordinates}
                        if place{id}({offset}) < 0 {{ return -1; }}
                    }}
                    faults_set({slot}, {load});"
                )
            });
            self.line(format!(
                "fn place{id}(at: i32) -> i32 {{
                    let index = {load};
                    let place = select(index, add_u64(index, vec2u(u32({length}), 0u)), {wraps});
                    return select(-1, i32(place.x), place.y == 0u && place.x < u32({length}));
                }}
                fn index{id}(at: i32, position: i32) -> i32 {{
                    let place = place{id}(at);
                    if place >= 0 {{ return place; }}
                    {report}
                    return -1;
                }}"
            ));
        }
    }

    /// Declares `chosen`, the offset that the indices choose at the coordinates of a position, and
    /// whether it `exists`.
    fn choose(&mut self, indices: &[Index], index_shape: &[usize]) -> String {
        self.indices(indices, index_shape);
        let mut text = String::from("var chosen = 0;\nvar exists = true;\n");
        let position = self.offset("position", index_shape, &contiguous_strides(index_shape));
        for (id, index) in indices.iter().enumerate() {
            let at = self.offset(&format!("indices{id}"), index_shape, &index.values.strides);
            let stride = self.number(format!("stride{id}"), index.stride);
            text += &format!(
                "{{ let i = index{id}({at}, {position}); chosen += i * {stride}; exists &= i >= 0; }}\n"
            );
        }
        text
    }
}

impl Lowering {
    /// Leaves bindings for the faults, two arrays and the workspace.
    fn within_index_bindings(
        &mut self,
        indices: &[Index],
        index_shape: &[usize],
    ) -> Result<Vec<Index>> {
        let mut indices = indices.to_vec();
        let mut extra = indices.iter_mut().skip(self.abilities.bindings - 4);
        extra.try_for_each(|index| self.spill(&mut index.values, index_shape))?;
        Ok(indices)
    }

    pub(super) fn gather(&mut self, gather: &Gather) -> Result<()> {
        let indices = self.within_index_bindings(&gather.indices, &gather.index_shape)?;
        let mut dims: Shape = gather.index_shape.iter().chain(&gather.slice).copied().collect();
        let (dtype, count) = (gather.source.dtype, element_count(&dims));
        let mut source = Region::in_quads(&gather.source, &dims);
        source.has_quads &= !gather.slice.is_empty() && indices.iter().all(|it| it.stride % 4 == 0);
        indices.iter().for_each(|index| source.extend(index.length.max(1), index.stride));
        let (has_quads, mut strides) = (source.has_quads, gather.source.strides.clone());
        if let (true, Some(length), Some(stride)) = (has_quads, dims.last_mut(), strides.last_mut())
        {
            (*length, *stride) = (*length / 4, 4);
        }
        let mut shader = Shader::default();
        shader.input("source", source);
        shader.output("out", Region { has_quads, ..Region::dense(gather.out, dtype, count) });
        let coordinates = shader.split("unit", &dims);
        let choice = shader.choose(&indices, &gather.index_shape);
        let offset = shader.offset("source", &dims, &strides);
        let (ty, four, at) =
            if has_quads { ("vec4u", "4", "4 * unit") } else { (bits_type(dtype), "", "unit") };
        shader.line(format!(
            "{UNIT}\n{coordinates}{choice}
                var value = {ty}();
                if exists {{ value = source_get{four}(chosen + {offset}); }}
                out_set{four}({at}, value);
            }}"
        ));
        self.dispatch_units("gather", shader, element_count(&dims))
    }

    /// Sorts the updates by place, so that one thread combines those of each; see `scatter.wgsl`.
    pub(super) fn scatter(&mut self, scatter: &Scatter) -> Result<()> {
        let &Scatter { batch, count, places, slice, .. } = scatter;
        let (index_shape, entries) = ([batch, count], batch * count);
        let indices = self.within_index_bindings(&scatter.indices, &index_shape)?;
        let order = scatter.sort.map_or_else(|| self.temporary(4 * entries), |it| it.positions);
        let [keys, order] =
            [self.temporary(4 * entries), order].map(|it| Region::dense(it, DType::U32, entries));
        let mut shader = Shader::default();
        shader.output("places", keys.clone());
        shader.number("places", places);
        let (coordinates, choice) =
            (shader.split("unit", &index_shape), shader.choose(&indices, &index_shape));
        shader.line(format!("{UNIT}\n{coordinates}{choice}places_set(unit, u32(select(p.places, chosen, exists)));\n}}"));
        self.dispatch_units("scatter", shader, entries)?;
        if count > 1 && !scatter.sort.is_some_and(|sort| sort.is_done) {
            let (source, out) = (keys.address, order.address);
            self.sort(&Sort {
                dtype: DType::U32,
                rows: batch,
                length: count,
                indices: true,
                source,
                out,
            })?;
        }

        let dtype = scatter.updates.dtype;
        let chunk = (count.isqrt().next_power_of_two() / 4).max(32);
        let (wide, chunks) = (dtype.accumulator(), batch * (count / chunk) * slice);
        let updates = Region::in_quads(&scatter.updates, &[batch, count, slice]);
        let has_quads = updates.has_quads && wide.size() <= 4;
        let (lanes, four, ty) =
            if has_quads { (4, "4", "vec4u") } else { (1, "", bits_type(wide)) };
        let totals =
            Region::dense(self.temporary(chunks.max(4) * wide.size()), wide, chunks.max(4));
        let out = Region::dense(scatter.target, dtype, batch * places * slice);
        let by_place = places < count && count > chunk;
        let bounds = if by_place { batch * (places + 1) } else { 1 };
        let starts = Region::dense(self.temporary(4 * bounds), DType::U32, bounds);
        let combined = match scatter.op {
            ScatterOp::Assign => "b".into(),
            ScatterOp::Add => ops::binary(BinaryOp::Add, wide, "a", "b"),
            ScatterOp::Mul => ops::binary(BinaryOp::Mul, wide, "a", "b"),
            ScatterOp::Max => ops::binary(BinaryOp::Max, wide, "a", "b"),
            ScatterOp::Min => ops::binary(BinaryOp::Min, wide, "a", "b"),
        };
        // An assignment keeps every bit of its update.
        let kept = if scatter.op == ScatterOp::Assign { dtype } else { wide };
        let steps = [
            ("STARTS", if by_place { places + 1 } else { 0 }, 1),
            ("TOTALS", count / chunk, slice / lanes),
            ("", if by_place { places } else { count }, slice / lanes),
        ];
        for (step, each, vectors) in steps {
            let units = batch * each * vectors;
            if units == 0 {
                continue;
            }
            let mut shader = Shader::default();
            shader.source.templates.push(wgsl!("scatter"));
            ["STARTS", "TOTALS"].into_iter().for_each(|name| shader.constant(name, name == step));
            shader.constant("BY_PLACE", by_place);
            shader.constant("LANES", lanes);
            shader.constant("AT_ONCE", if count > 1024 { 8 } else { 1 });
            shader.numbers([
                ("count", count),
                ("places", places),
                ("slice", slice),
                ("chunk", chunk),
                ("each", each),
            ]);
            for (dim, &stride) in scatter.updates.strides.iter().enumerate() {
                shader.number(format!("updates{dim}"), stride);
            }
            shader.input("places", keys.clone());
            shader.input("order", order.clone());
            shader.output("starts", starts.clone());
            shader.line(format!("alias Total = {ty};"));
            for (name, region) in [("updates", &updates), ("totals", &totals), ("out", &out)] {
                shader.bind(name, Region { has_quads, ..region.clone() }, name != "updates");
                shader.function(
                    format!("load_{name}(at: i32) -> Total"),
                    format!("{name}_get{four}(at)"),
                );
            }
            for name in ["totals", "out"] {
                shader.line(format!(
                    "fn store_{name}(at: i32, v: Total) {{ {name}_set{four}(at, v); }}"
                ));
            }
            let update = if count > 1 { "i32(order_get(batch * p.count + entry))" } else { "0" };
            shader.function("update_at(batch: i32, entry: i32) -> i32", update);
            let functions = [
                ("widen", &["x"][..], &ops::cast(dtype, kept, "x")),
                ("narrow", &["x"], &ops::cast(kept, dtype, "x")),
                ("combine", &["a", "b"], &combined),
            ];
            for (name, arguments, value) in functions {
                let list = |suffix: &str| {
                    Vec::from_iter(arguments.iter().map(|it| format!("{it}{suffix}"))).join(", ")
                };
                let scalar = bits_type(wide);
                shader.function(
                    format!("{name}_lane({}) -> {scalar}", list(&format!(": {scalar}"))),
                    value,
                );
                let picks = if has_quads { &[".x", ".y", ".z", ".w"][..] } else { &[""] };
                let calls =
                    Vec::from_iter(picks.iter().map(|lane| format!("{name}_lane({})", list(lane))));
                shader.function(
                    format!("{name}({}) -> Total", list(": Total")),
                    format!("Total({})", calls.join(", ")),
                );
            }
            self.dispatch_units("scatter", shader, units)?;
        }
        Ok(())
    }
}
