//! The text of a shader: its bindings, its own code, and the functions that this calls.

use crate::ops::bits_type;
use foldhash::{HashMap, HashSet};
use std::sync::LazyLock;
use weir_ir::DType;

/// The threads in a workgroup: WebGPU's default limit.
pub const THREADS: usize = weir_gpu::Grid::BLOCK;

/// Appends a line to a string.
macro_rules! emit {
    ($text:expr, $($format:tt)*) => {{
        let line = format!($($format)*);
        $text.extend([line.as_str(), "\n"]);
    }};
}
pub(crate) use emit;

/// The text of a template in `wgsl/`.
macro_rules! wgsl {
    ($name:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/wgsl/", $name, ".wgsl"))
    };
}
pub(crate) use wgsl;

/// All that a shader's text depends on. Its code defines `run(group, thread)`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Source {
    pub directives: &'static str,
    /// The threads in a workgroup, if not 0 for [`THREADS`].
    pub threads: usize,
    pub code: String,
    pub templates: Vec<&'static str>,
    /// The fields of `p`, each an `i32`. After them comes each view's first element in its binding.
    pub parameters: Vec<String>,
    /// Parameters whose values are written into the code, so that a compiler can fold them.
    pub literals: Vec<(String, i64)>,
    /// The same for those that may change from step to step, and are then read from `p` after all.
    pub optional_literals: Vec<(String, i64)>,
    /// Whether `p` comes with the command, and not from a buffer.
    pub has_immediates: bool,
    pub uses_subgroups: bool,
    pub views: Vec<View>,
}

/// How a shader sees an operand: through `NAME_get(at)` and `NAME_set(at, bits)`, or for quads
/// through `NAME_get4` and `NAME_set4`, where `at` is a multiple of 4. `NAME_get8` gives an octet,
/// two elements to a word.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    pub name: String,
    pub dtype: DType,
    pub is_written: bool,
    pub has_quads: bool,
    pub has_octets: bool,
    /// Whether its address lets a quad move as one vector.
    pub is_aligned: bool,
    pub binding: usize,
}

impl View {
    /// Whether the alignment of its address can change the shader.
    pub fn wants_alignment(&self) -> bool {
        self.has_quads && self.is_aligned
    }

    fn write_vector_access(&self, text: &mut String) -> &'static str {
        let View { name, binding, .. } = self;
        if self.has_octets {
            emit!(
                text,
                "fn {name}_get8(at: i32) -> vec4u {{ return memory{binding}[u32(p.{name}_start + at) / 8u]; }}
                fn {name}_get4(at: i32) -> vec4u {{
                    let octet = {name}_get8(at);
                    return split_words(select(octet.xy, octet.zw, (at & 4) != 0));
                }}"
            );
            return "vec4u";
        }
        let place = format!("memory{binding}[u32(p.{name}_start + at) / 4u]");
        let (element, unpacked, packed) = match self.dtype.size() {
            1 => (
                "u32",
                "(vec4u(v) >> vec4u(0, 8, 16, 24)) & vec4u(255u)",
                "v.x | (v.y << 8u) | (v.z << 16u) | (v.w << 24u)",
            ),
            2 => ("vec2u", "split_words(v)", "join_words(v)"),
            _ => ("vec4u", "v", "v"),
        };
        emit!(text, "fn {name}_get4(at: i32) -> vec4u {{ let v = {place}; return {unpacked}; }}");
        if self.is_written {
            emit!(text, "fn {name}_set4(at: i32, v: vec4u) {{ {place} = {packed}; }}");
        }
        element
    }

    /// Other threads may write the rest of a small element's word, so such stores are atomic.
    fn write_scalar_access(&self, text: &mut String, is_shared: bool) -> &'static str {
        let View { name, binding, .. } = self;
        let (size, bits) = (self.dtype.size(), bits_type(self.dtype));
        let is_atomic = is_shared || self.is_written && size < 4;
        let read = |index: &str| match is_atomic {
            true => format!("atomicLoad(&memory{binding}[{index}])"),
            false => format!("memory{binding}[{index}]"),
        };
        let write = |index: &str, value: &str| match is_atomic {
            true => format!("atomicStore(&memory{binding}[{index}], {value});"),
            false => format!("memory{binding}[{index}] = {value};"),
        };
        let (get, set) = if size < 4 {
            let (each, width, mask) = (4 / size, 8 * size, (1 << (8 * size)) - 1);
            let (word, shift) = (format!("i / {each}u"), format!("(i % {each}u * {width}u)"));
            let get = format!("({} >> {shift}) & {mask}u", read(&word));
            let set = format!("atomicXor(&memory{binding}[{word}], (({get}) ^ v) << {shift});");
            (get, set)
        } else if size == 8 && is_atomic {
            let get = format!("vec2u({}, {})", read("2u * i"), read("2u * i + 1u"));
            (get, write("2u * i", "v.x") + &write("2u * i + 1u", "v.y"))
        } else {
            (read("i"), write("i", "v"))
        };
        let index = format!("let i = u32(p.{name}_start + at);");
        emit!(text, "fn {name}_get(at: i32) -> {bits} {{ {index} return {get}; }}");
        if self.is_written {
            emit!(text, "fn {name}_set(at: i32, v: {bits}) {{ {index} {set} }}");
        }
        if self.has_quads {
            let gets = [0, 1, 2, 3].map(|lane| format!("{name}_get(at + {lane})")).join(", ");
            emit!(text, "fn {name}_get4(at: i32) -> vec4u {{ return vec4u({gets}); }}");
        }
        if self.has_octets {
            let halves = format!("join_words({name}_get4(at)), join_words({name}_get4(at + 4))");
            emit!(text, "fn {name}_get8(at: i32) -> vec4u {{ return vec4u({halves}); }}");
        }
        if self.has_quads && self.is_written {
            let sets = [0, 1, 2, 3].map(|lane| format!("{name}_set(at + {lane}, v[{lane}]);"));
            emit!(text, "fn {name}_set4(at: i32, v: vec4u) {{ {} }}", sets.concat());
        }
        if is_atomic { "atomic<u32>" } else { bits }
    }
}

impl Source {
    pub fn bindings(&self) -> usize {
        self.views.iter().map(|view| view.binding + 1).max().unwrap_or(0)
    }

    pub fn threads(&self) -> usize {
        if self.threads == 0 { THREADS } else { self.threads }
    }

    /// Its own code, and that of its templates.
    pub fn body(&self) -> String {
        let code = self.code.clone() + &unrolled(&self.templates.concat(), &self.code);
        let mut pieces = code.split("p.");
        let mut text = String::from(pieces.next().unwrap_or_default());
        for piece in pieces {
            let field = names(piece).next().filter(|_| !text.ends_with(is_in_name));
            let mut literals = self.literals.iter().chain(&self.optional_literals);
            match literals.find(|(name, _)| field == Some(name)) {
                Some((name, value)) => {
                    text.extend([&format!("i32({value})"), &piece[name.len()..]])
                }
                None => text.extend(["p.", piece]),
            }
        }
        text
    }

    /// To wgpu every binding is writable, since it refuses a buffer that is bound in two ways at once.
    /// It does not see the shaders for Vulkan, so only those can say otherwise.
    pub fn text(&self, is_vulkan: bool) -> String {
        let mut text = String::from(self.directives);
        let starts = self.views.iter().map(|view| format!("{}_start", view.name));
        let fields = self.parameters.iter().cloned().chain(starts).map(|name| name + ": i32, ");
        emit!(text, "struct Parameters {{ {}}}", String::from_iter(fields));
        text += match self.has_immediates {
            true => "var<immediate> p: Parameters;\n",
            false => "@group(0) @binding(0) var<uniform> p: Parameters;\n",
        };
        for binding in 0..self.bindings() {
            let views: Vec<_> = self.views.iter().filter(|view| view.binding == binding).collect();
            let mut element = "";
            for view in &views {
                element = match view.wants_alignment() {
                    true => view.write_vector_access(&mut text),
                    false => view.write_scalar_access(&mut text, views.len() > 1),
                };
            }
            let place = format!("@group(0) @binding({})", binding + 1);
            // A constant's loads take fewer instructions, but a driver puts them off until their use.
            // That gains only beside matrices, which hide the wait.
            let is_constant = is_vulkan
                && !self.directives.is_empty()
                && matches!(views[..], [view] if !view.is_written);
            let mode = if is_constant { "read" } else { "read_write" };
            emit!(text, "{place} var<storage, {mode}> memory{binding}: array<{element}>;");
        }
        emit!(text, "const THREADS = {};", self.threads());
        emit!(text, "{}\n{}", self.body(), entry_point(self.uses_subgroups));
        with_library(text)
    }
}

/// Workgroups are numbered through two dimensions, since one may be too short for them.
///
/// Vulkan does not relate a thread's local index to its lane. So where lanes exchange values, threads
/// are numbered by subgroup and lane. Every subgroup is full, as its size divides [`THREADS`].
fn entry_point(uses_subgroups: bool) -> String {
    let (builtins, numbering) = match uses_subgroups {
        true => (
            "@builtin(subgroup_id) own_subgroup: u32, @builtin(subgroup_size) size: u32, \
             @builtin(subgroup_invocation_id) own_lane: u32",
            "subgroup = i32(own_subgroup); lanes = i32(size); lane = i32(own_lane);
            let thread = subgroup * lanes + lane;",
        ),
        false => ("@builtin(local_invocation_index) thread: u32", ""),
    };
    format!(
        "var<private> subgroup: i32;\nvar<private> lanes: i32;\nvar<private> lane: i32;
        @compute @workgroup_size(THREADS)
        fn main(@builtin(workgroup_id) id: vec3u, {builtins}) {{
            {numbering}
            let group = i32(id.y) * p.grid_width + i32(id.x);
            if group < p.workgroups {{ run(group, i32(thread)); }}
        }}"
    )
}

/// Writes out each `UNROLL i < COUNT { .. }` of a template, which WGSL has no way to ask for. Constant
/// indices keep arrays in registers, and a driver lets a load from before overlap with such steps, and
/// not with a loop. The count is a number, or one of the constants in `code`.
fn unrolled(template: &str, code: &str) -> String {
    let Some((before, piece)) = template.split_once("UNROLL ") else { return template.into() };
    let mut depth = 0;
    let end = piece.find(|letter| {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        letter == '}' && depth == 0
    });
    let (statement, rest) = piece.split_at(end.expect("its braces match") + 1);
    let (head, body) = statement.split_once(" {").expect("it has a body");
    let (name, count) = head.split_once(" < ").expect("it has a count");
    let constant = code.split_once(&format!("const {count} = ")).and_then(|it| names(it.1).next());
    let (mut text, body) = (String::from(before), unrolled(body, code));
    for step in 0..constant.unwrap_or(count).parse::<usize>().expect("the count is a number") {
        emit!(text, "{{ const {name} = {step};{body}");
    }
    text + &unrolled(rest, code)
}

pub fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

pub fn names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter| !is_in_name(letter))
}

/// Appends the library's functions that the text reaches. Translating all would take much longer.
fn with_library(mut text: String) -> String {
    static LIBRARY: LazyLock<HashMap<&str, &str>> = LazyLock::new(|| {
        let files = [
            include_str!("wgsl/real.wgsl"),
            include_str!("wgsl/integer.wgsl"),
            include_str!("wgsl/complex.wgsl"),
            include_str!("wgsl/double.wgsl"),
        ];
        let functions = files.into_iter().flat_map(|file| file.split("\nfn ").skip(1));
        functions.filter_map(|function| Some((names(function).next()?, function))).collect()
    });
    let (mut seen, mut done) = (HashSet::default(), 0);
    while done < text.len() {
        let called = names(&text[done..]).filter_map(|name| LIBRARY.get_key_value(name));
        let new: Vec<_> = called.filter(|(name, _)| seen.insert(**name)).collect();
        done = text.len();
        text.extend(new.into_iter().flat_map(|(_, function)| ["fn ", function, "\n"]));
    }
    text
}
