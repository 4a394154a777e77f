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
        let [keys, order] =
            [(); 2].map(|()| Region::dense(self.temporary(4 * entries), DType::U32, entries));
        let mut shader = Shader::default();
        shader.output("places", keys.clone());
        shader.number("places", places);
        let (coordinates, choice) =
            (shader.split("unit", &index_shape), shader.choose(&indices, &index_shape));
        shader.line(format!("{UNIT}\n{coordinates}{choice}places_set(unit, u32(select(p.places, chosen, exists)));\n}}"));
        self.dispatch_units("scatter", shader, entries)?;
        if count > 1 {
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

        let (dtype, chunk) = (scatter.updates.dtype, count.isqrt().next_power_of_two().max(32));
        let (wide, chunks) = (dtype.accumulator(), batch * (count / chunk) * slice);
        let totals =
            Region::dense(self.temporary(chunks.max(1) * wide.size()), wide, chunks.max(1));
        let combined = match scatter.op {
            ScatterOp::Assign => "b".into(),
            ScatterOp::Add => ops::binary(BinaryOp::Add, wide, "a", "b"),
            ScatterOp::Mul => ops::binary(BinaryOp::Mul, wide, "a", "b"),
            ScatterOp::Max => ops::binary(BinaryOp::Max, wide, "a", "b"),
            ScatterOp::Min => ops::binary(BinaryOp::Min, wide, "a", "b"),
        };
        // An assignment keeps every bit of its update.
        let kept = if scatter.op == ScatterOp::Assign { dtype } else { wide };
        for (finds_totals, units) in [(true, chunks), (false, entries * slice)] {
            if units == 0 {
                continue;
            }
            let mut shader = Shader::default();
            shader.source.templates.push(wgsl!("scatter"));
            shader.constant("TOTALS", finds_totals);
            shader.numbers([
                ("count", count),
                ("places", places),
                ("slice", slice),
                ("chunk", chunk),
            ]);
            for (dim, &stride) in scatter.updates.strides.iter().enumerate() {
                shader.number(format!("updates{dim}"), stride);
            }
            shader.input("places", keys.clone());
            shader.input("order", order.clone());
            shader.input("updates", Region::strided(&scatter.updates, &[batch, count, slice]));
            shader.output("totals", totals.clone());
            shader.output("out", Region::dense(scatter.target, dtype, batch * places * slice));
            shader.line(format!("alias Total = {};", bits_type(wide)));
            let update = if count > 1 { "i32(order_get(batch * p.count + entry))" } else { "0" };
            shader.function("update_at(batch: i32, entry: i32) -> i32", update);
            shader.function("widen(x: Total) -> Total", ops::cast(dtype, kept, "x"));
            shader.function("narrow(x: Total) -> Total", ops::cast(kept, dtype, "x"));
            shader.function("combine(a: Total, b: Total) -> Total", &combined);
            self.dispatch_units("scatter", shader, units)?;
        }
        Ok(())
    }
}
