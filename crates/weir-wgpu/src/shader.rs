//! Builds one dispatch: a shader that has no sizes in it, and the numbers and memory that it takes.

use crate::abilities::Abilities;
use crate::ops::narrow;
use crate::source::{Source, THREADS, View, emit, names};
use foldhash::HashSet;
use std::fmt::Display;
use std::ops::Range;
use weir_ir::DType;
use weir_ir::kernel::{Access, Arg};

/// The elements that a shader may reach from an address.
#[derive(Clone, Debug)]
pub struct Region {
    pub address: Arg,
    pub dtype: DType,
    pub elements: Range<isize>,
    /// Whether it consists of whole quads: four neighbours, at a multiple of 4 from the address.
    pub has_quads: bool,
    /// Whether it is read in octets, which are two such quads of a 16-bit dtype.
    pub has_octets: bool,
}

impl Region {
    pub fn dense(address: Arg, dtype: DType, count: usize) -> Region {
        Region { address, dtype, elements: 0..count as isize, has_quads: false, has_octets: false }
    }

    pub fn strided(access: &Access, dims: &[usize]) -> Region {
        let mut region = Region::dense(access.address, access.dtype, 1);
        dims.iter()
            .zip(&access.strides)
            .for_each(|(&length, &stride)| region.extend(length, stride));
        region
    }

    /// As [`Region::strided`], in quads along the last dimension if the strides allow.
    pub fn in_quads(access: &Access, dims: &[usize]) -> Region {
        let has_quads = access.dtype.size() <= 4 && has_vectors(access, dims, 4);
        Region { has_quads, ..Region::strided(access, dims) }
    }

    /// As [`Region::in_quads`], or in octets if the dtype and the strides allow.
    pub fn in_octets(access: &Access, dims: &[usize]) -> Region {
        let has_octets = access.dtype.size() == 2 && has_vectors(access, dims, 8);
        Region { has_octets, ..Region::in_quads(access, dims) }
    }

    /// What its address must be a multiple of, for its vectors to move whole.
    pub fn vector_bytes(&self) -> usize {
        self.dtype.size() * if self.has_octets { 8 } else { 4 }
    }

    pub fn extend(&mut self, length: usize, stride: isize) {
        let reach = (length as isize - 1) * stride;
        self.elements = self.elements.start + reach.min(0)..self.elements.end + reach.max(0);
    }

    pub fn bytes(&self) -> usize {
        self.elements.len() * self.dtype.size()
    }
}

fn has_vectors(access: &Access, dims: &[usize], width: usize) -> bool {
    let mut steps = dims.iter().zip(&access.strides).rev();
    steps.next().is_some_and(|(length, &stride)| length % width == 0 && stride == 1)
        && steps.all(|(&length, stride)| length == 1 || stride % width as isize == 0)
}

#[derive(Clone, Copy, Debug)]
pub enum Parameter {
    Number(i64),
    /// The 32 bits of an argument from this one up.
    Bits(Arg, u32),
}

#[derive(Default)]
pub struct Shader {
    pub source: Source,
    pub parameters: Vec<Parameter>,
    /// One for each of the source's views.
    pub regions: Vec<Region>,
    /// At least as much as its workgroup memory takes.
    pub workgroup_bytes: usize,
}

impl Shader {
    pub fn line(&mut self, code: impl Display) {
        emit!(self.source.code, "{code}");
    }

    pub fn constant(&mut self, name: &str, value: impl Display) {
        emit!(self.source.code, "const {name} = {value};");
    }

    /// Defines a function that returns one expression.
    pub fn function(&mut self, signature: impl Display, value: impl Display) {
        emit!(self.source.code, "fn {signature} {{ return {value}; }}");
    }

    /// Returns the expression that reads it.
    pub fn parameter(&mut self, name: impl Display, value: Parameter) -> String {
        self.source.parameters.push(name.to_string());
        self.parameters.push(value);
        format!("p.{name}")
    }

    pub fn has_parameter(&self, name: &str) -> bool {
        self.source.parameters.iter().any(|it| it == name)
    }

    /// Drops the parameters that the code does not read. A command can carry only so many.
    pub fn drop_unread_parameters(&mut self) {
        let Source { code, templates, parameters, .. } = &mut self.source;
        let texts = templates.iter().copied().chain([code.as_str()]);
        let fields = texts.flat_map(|text| text.split("p.").skip(1));
        let read = HashSet::from_iter(fields.filter_map(|rest| names(rest).next()));
        let mut is_read = parameters.iter().map(|name| read.contains(name.as_str()));
        self.parameters.retain(|_| is_read.next() == Some(true));
        parameters.retain(|name| read.contains(name.as_str()));
    }

    pub fn number(&mut self, name: impl Display, value: impl TryInto<i64>) -> String {
        self.parameter(name, Parameter::Number(value.try_into().unwrap_or(i64::MAX)))
    }

    pub fn numbers<const N: usize>(&mut self, numbers: [(&str, usize); N]) {
        for (name, value) in numbers {
            self.number(name, value);
        }
    }

    /// The numbers so far that have one of these names, perhaps with an axis after it.
    pub fn values_of(&self, names: &[&str]) -> Vec<(String, i64)> {
        let all = self.source.parameters.iter().zip(&self.parameters);
        let named =
            all.filter(|(name, _)| names.contains(&name.trim_end_matches(char::is_numeric)));
        Vec::from_iter(named.filter_map(|(name, parameter)| match *parameter {
            Parameter::Number(value) => Some((name.clone(), value)),
            Parameter::Bits(..) => None,
        }))
    }

    /// Passes the bits of an `f64` as an `f32`.
    pub fn real(&mut self, name: &str, bits: u64) -> String {
        let bits = (f64::from_bits(bits) as f32).to_bits() as i32;
        format!("bitcast<f32>({})", self.number(name, bits))
    }

    /// Declares the coordinates `c0`, `c1` and so on of a flat index, for the given dimensions and
    /// their lengths.
    pub fn coordinates(index: &str, lengths: &[(usize, String)]) -> String {
        let (mut text, mut rest) = (String::new(), format!("u32({index})"));
        for (position, (dim, length)) in lengths.iter().enumerate().rev() {
            match position {
                0 => emit!(text, "let c{dim} = i32({rest});"),
                _ => emit!(text, "let c{dim} = i32({rest} % u32({length}));"),
            }
            rest = format!("{rest} / u32({length})");
        }
        text
    }

    /// Passes the lengths of all `dims`, and declares their [`Shader::coordinates`].
    pub fn split(&mut self, index: &str, dims: &[usize]) -> String {
        let lengths = dims.iter().enumerate().filter(|(_, length)| **length > 1);
        let lengths: Vec<_> =
            lengths.map(|(dim, &length)| (dim, self.number(format!("dim{dim}"), length))).collect();
        Shader::coordinates(index, &lengths)
    }

    /// The offset at the coordinates that [`Shader::split`] declares.
    pub fn offset(&mut self, name: &str, dims: &[usize], strides: &[isize]) -> String {
        let steps = (0..dims.len()).filter(|&dim| dims[dim] > 1 && strides[dim] != 0);
        steps.fold("0".into(), |sum, dim| {
            format!("{sum} + c{dim} * {}", self.number(format!("{name}_{dim}"), strides[dim]))
        })
    }

    pub fn bind(&mut self, name: &str, region: Region, is_written: bool) {
        let Region { dtype, has_quads, has_octets, .. } = region;
        let (name, binding) = (name.into(), self.regions.len());
        self.source.views.push(View {
            name,
            dtype,
            is_written,
            has_quads,
            has_octets,
            is_aligned: true,
            binding,
        });
        self.regions.push(region);
    }

    pub fn input(&mut self, name: &str, region: Region) {
        self.bind(name, region, false);
    }

    pub fn output(&mut self, name: &str, region: Region) {
        self.bind(name, region, true);
    }

    /// Defines functions of `(at, count)` that load floats which lie `step` apart, the first `count` of
    /// which exist. None has a branch, since a driver does not overlap loads that are in different ones.
    ///
    /// - `NAME_quad` gives four, with zeros for those that do not exist.
    /// - `NAME_loose` gives four and `NAME_loose_two` eight, with anything for those.
    /// - `NAME_eight`, for a 16-bit dtype, gives an octet's bits: anything if none exists, and else
    ///   zeros for those that do not.
    pub fn float_input(&mut self, name: &str, region: Region, step: &str) {
        let Region { dtype, has_quads, has_octets, .. } = region;
        let mut define = |function: &str, result: &str, value: &str| {
            self.function(format!("{name}_{function}(at: i32, count: i32) -> {result}"), value);
        };
        let lanes = [0, 1, 2, 3]
            .map(|lane| format!("{name}_get(select(0, at + {lane} * {step}, count > {lane}))"));
        let bits = match has_quads {
            true => format!("{name}_get4(select(0, at, count > 0))"),
            false => format!("vec4u({})", lanes.join(", ")),
        };
        define("bits", "vec4u", &bits);
        define("loose", "vec4f", &format!("widen_quad_{dtype}({name}_bits(at, count))"));
        let count = if has_quads { "select(0, 4, count > 0)" } else { "count" };
        define("quad", "vec4f", &format!("trimmed({name}_loose(at, count), {count})"));
        let halves = ["at, count".to_string(), format!("at + 4 * {step}, count - 4")];
        if has_octets {
            define("eight", "vec4u", &format!("{name}_get8(select(0, at, count > 0))"));
            define(
                "loose_two",
                "mat2x4f",
                &format!("widen_octet_{dtype}({name}_eight(at, count))"),
            );
        } else {
            let [low, high] = &halves;
            define(
                "loose_two",
                "mat2x4f",
                &format!("mat2x4f({name}_loose({low}), {name}_loose({high}))"),
            );
            if dtype.size() == 2 {
                let words = format!(
                    "select(vec4u(), {name}_bits(at, count), vec4i({count}) > vec4i(0, 1, 2, 3))"
                );
                define("words", "vec2u", &format!("join_words({words})"));
                define(
                    "eight",
                    "vec4u",
                    &format!("vec4u({name}_words({low}), {name}_words({high}))"),
                );
            }
        }
        self.input(name, region);
    }

    /// Defines `NAME_put(at, count, values)`, which stores the first `count` of four neighbours.
    pub fn float_output(&mut self, name: &str, region: Region) {
        let lanes = [0, 1, 2, 3].map(|lane| narrow(region.dtype, &format!("v[{lane}]")));
        self.line(format!("fn {name}_put(at: i32, count: i32, v: vec4f) {{"));
        self.line(format!("let bits = vec4u({});", lanes.join(", ")));
        self.line(match region.has_quads {
            true => format!("if count > 0 {{ {name}_set4(at, bits); }} }}"),
            false => format!(
                "for (var i = 0; i < min(count, 4); i++) {{ {name}_set(at + i, bits[i]); }} }}"
            ),
        });
        self.output(name, region);
    }

    /// Declares `exchange_TY`, an element for each thread. Whatever uses it ends with a barrier.
    pub fn exchange(&mut self, ty: &str) {
        let exchange = format!("var<workgroup> exchange_{ty}: array<{ty}, THREADS>;");
        if !self.source.code.contains(&exchange) {
            self.line(exchange);
            self.workgroup_bytes += THREADS * if ty.starts_with("vec4") { 16 } else { 8 };
        }
    }

    /// Defines `NAME(value, thread)`, which every thread must call. It gives each the combination of
    /// its team's values.
    pub fn team_fold(
        &mut self,
        (name, ty): (&str, &str),
        team: Team,
        combine: impl Fn(&str, &str) -> String,
    ) {
        let (mut step, end) = (team.spacing, team.spacing * team.size);
        if end > team.subgroup.max(step) {
            self.exchange(ty);
        }
        self.source.uses_subgroups |= step < end.min(team.subgroup);
        let text = &mut self.source.code;
        emit!(text, "fn {name}(value: {ty}, thread: i32) -> {ty} {{\nvar v = value;");
        while step < end.min(team.subgroup) {
            emit!(text, "{{ let w = subgroupShuffleXor(v, {step}u); v = {}; }}", combine("v", "w"));
            step *= 2;
        }
        while step < end {
            let count = (end / step).min(8);
            let member = |i: usize| {
                format!("exchange_{ty}[(thread & ~{}) + {}]", (count - 1) * step, i * step)
            };
            emit!(text, "exchange_{ty}[thread] = v;\nworkgroupBarrier();\nv = {};", member(0));
            for i in 1..count {
                emit!(text, "{{ let w = {}; v = {}; }}", member(i), combine("v", "w"));
            }
            emit!(text, "workgroupBarrier();");
            step *= count;
        }
        emit!(text, "return v;\n}}");
    }

    pub fn team_sum(&mut self, team: Team) {
        self.team_fold(("team_sum", "vec4f"), team, |a, b| format!("{a} + {b}"));
    }
}

/// Threads of a workgroup that share a reduction. All three numbers are powers of two.
#[derive(Clone, Copy, Debug)]
pub struct Team {
    pub size: usize,
    /// How far apart its threads are.
    spacing: usize,
    subgroup: usize,
}

impl Team {
    /// Its threads are neighbours, or else are interleaved with those of the other teams.
    pub fn new(size: usize, are_neighbours: bool, abilities: &Abilities) -> Team {
        let spacing = if are_neighbours { 1 } else { THREADS / size };
        Team { size, spacing, subgroup: abilities.subgroup }
    }
}
