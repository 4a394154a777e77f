//! CUDA source: the identity of a kernel's code, from which its text follows.

mod epilogue;
mod fused;

pub use fused::{ANY_STRIDE, FusedSource};

use std::ffi::CStr;
use std::sync::Arc;
use weir_ir::DType;
use weir_ir::custom::{Code, Text};
use weir_ir::kernel::Fused;

/// Names one compiled function. It holds no size or stride, so one function serves many launches.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    pub body: Body,
    /// How many 64-bit arguments it takes, before the flags of its `DependentLaunch`.
    pub args: usize,
    /// Their alignment in bytes. With the flags, they fill a multiple of it.
    pub alignment: usize,
    /// The most threads that a block may have.
    pub threads: u32,
    /// The size of a block's `extern __shared__` array.
    pub shared_bytes: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Body {
    Fused(FusedSource),
    /// An instance, such as `scan_rows<f32, fold::Sum, 8>`, of a function template in a file.
    Template(File, String),
    /// Likewise, compiled so that a multiprocessor holds `resident` blocks. It is also given the flags
    /// of its `DependentLaunch`, and makes that itself, after what need not wait.
    Persistent {
        file: File,
        instance: String,
        resident: u32,
    },
    /// A GEMM's template, whose instance names the `FusedEpilogue` that `epilogue.rs` renders.
    WithEpilogue {
        gemm: Box<Body>,
        epilogue: Fused,
    },
    /// A user's function, which has parameters of its own.
    Custom(Arc<Code>),
}

impl Body {
    pub fn without_epilogue(&self) -> &Body {
        if let Body::WithEpilogue { gemm, .. } = self { gemm } else { self }
    }

    fn name(&self) -> &str {
        match self {
            Body::Custom(code) => &code.name,
            Body::Fused(fused) => fused.name(),
            Body::WithEpilogue { gemm, .. } => gemm.name(),
            Body::Template(_, instance) | Body::Persistent { instance, .. } => {
                instance.split('<').next().unwrap_or_default()
            }
        }
    }
}

/// A file of kernel templates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum File {
    Attention,
    DepthwiseConvolution,
    DirectConvolution,
    Factors,
    Indexing,
    GemmBf16x6,
    GemmFma,
    GemmMma,
    GemmWgmma,
    Scan,
    Sort,
    ThinConvolution,
}

const PRELUDE: &str = concat!(
    include_str!("types.cuh"),
    include_str!("ops.cuh"),
    include_str!("complex.cuh"),
    include_str!("access.cuh"),
    include_str!("dependent_launch.cuh"),
);

/// A file of `matmul/`, after the headers that they share.
macro_rules! product_file {
    ($($name:literal),*) => {
        concat!(
            include_str!("mma.cuh"),
            include_str!("matmul/weights.cuh"),
            include_str!("matmul/product.cuh"),
            include_str!("matmul/epilogue.cuh"),
            $(include_str!($name)),*
        )
    };
}

impl File {
    fn text(self) -> &'static str {
        match self {
            File::Attention => concat!(
                include_str!("mma.cuh"),
                include_str!("tma.cuh"),
                include_str!("attention/tiles.cuh"),
                include_str!("attention/wgmma.cuh"),
                include_str!("attention/scores.cuh"),
                include_str!("attention/hidden_values.cuh"),
                include_str!("attention/masks.cu"),
                include_str!("attention/forward.cu"),
                include_str!("attention/backward.cu"),
                include_str!("attention/mend.cu"),
                include_str!("attention/pipeline.cuh"),
                include_str!("attention/pipelined.cu"),
                include_str!("attention/float64.cu"),
            ),
            File::DepthwiseConvolution => {
                concat!(include_str!("mma.cuh"), include_str!("convolution/depthwise.cu"))
            }
            File::DirectConvolution => concat!(
                include_str!("convolution/divisor.cuh"),
                include_str!("convolution/direct.cu")
            ),
            File::Factors => concat!(include_str!("matrix.cuh"), include_str!("factors.cu")),
            File::Indexing => include_str!("indexing.cu"),
            File::GemmBf16x6 => product_file!("matmul/gemm_bf16x6.cu"),
            File::GemmFma => product_file!("matmul/gemm_fma.cu"),
            File::GemmMma => product_file!("matmul/gemm_mma.cu"),
            File::GemmWgmma => product_file!("tma.cuh", "matmul/gemm_wgmma.cu"),
            File::Scan => include_str!("scan.cu"),
            File::Sort => include_str!("sort.cu"),
            File::ThinConvolution => concat!(
                include_str!("mma.cuh"),
                include_str!("convolution/divisor.cuh"),
                include_str!("convolution/thin.cu")
            ),
        }
    }
}

impl Source {
    /// The function's name, which profilers show.
    pub fn name(&self) -> String {
        let prefix = if matches!(self.body, Body::Custom(_)) { "" } else { "weir_" };
        format!("{prefix}{}", self.body.name())
    }

    /// The machine code, if it needs no compiling.
    pub fn image(&self) -> Option<&[u8]> {
        let Body::Custom(code) = &self.body else { return None };
        if let Text::Compiled(image) = &code.text { Some(image) } else { None }
    }

    /// An option for NVRTC, besides those of its compiler.
    pub fn option(&self) -> Option<&'static CStr> {
        let Body::Custom(code) = &self.body else { return None };
        matches!(code.text, Text::Translated { allows_fma: false, .. }).then_some(c"--fmad=false")
    }

    pub fn text(&self) -> String {
        let after_waiting = |body| format!("const DependentLaunch launch(flags);\n{body}");
        let definitions = match &self.body {
            Body::WithEpilogue { epilogue, .. } => epilogue::definition(epilogue),
            _ => String::new(),
        };
        let (templates, bounds, body) = match self.body.without_epilogue() {
            Body::Custom(code) => {
                return match &code.text {
                    Text::Source(text) => with_prelude(text),
                    Text::Translated { text, .. } => format!("{}{text}", weir_msl::PRELUDE),
                    Text::Compiled(_) => String::new(),
                };
            }
            Body::Fused(fused) => ("", String::new(), after_waiting(fused.statements())),
            Body::Template(file, instance) => {
                (file.text(), String::new(), after_waiting(format!("{instance}(Args{{args}});\n")))
            }
            Body::Persistent { file, instance, resident } => (
                file.text(),
                format!(", {resident}"),
                format!("{instance}(Args{{args}}, flags);\n"),
            ),
            Body::WithEpilogue { .. } => unreachable!("a GEMM has one epilogue"),
        };
        let (name, Source { args, alignment, threads, .. }) = (self.name(), self);
        format!(
            "constexpr int THREADS = {threads};\n{PRELUDE}{templates}{definitions}\n\
             struct alignas({alignment}) Arguments {{ u64 args[{args}], launch_flags; }};\n\
             extern \"C\" __global__ void __launch_bounds__(THREADS{bounds})\n\
             {name}(const __grid_constant__ Arguments arguments) {{\n\
             const u64 *args = arguments.args, flags = arguments.launch_flags;\n\
             {body}}}\n"
        )
    }
}

/// A dtype's name in `types.cuh`.
pub fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::U8 => "u8",
        DType::U16 => "u16",
        DType::U32 => "u32",
        DType::U64 => "u64",
        DType::I8 => "i8",
        DType::I16 => "i16",
        DType::I32 => "i32",
        DType::I64 => "i64",
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::F32 => "f32",
        DType::F64 => "f64",
        DType::C64 => "c64",
    }
}

/// The user's text, after the declarations that it may use. Headers are slow to compile, so those
/// that it does not seem to need are left out.
fn with_prelude(text: &str) -> String {
    let mentions = |words: &[&str]| u8::from(words.iter().any(|word| text.contains(word)));
    let halves = mentions(&["half", "float16"]);
    let groups = mentions(&["cooperative_groups", "cg::"]);
    let prelude = include_str!("custom.cuh");
    format!("#define WEIR_HALVES {halves}\n#define WEIR_GROUPS {groups}\n{prelude}{text}")
}
