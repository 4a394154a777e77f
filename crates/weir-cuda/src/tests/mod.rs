//! Seeded cases for every kind of kernel. They are compiled by NVRTC, which needs no GPU. The tests
//! that compare them with the CPU back end are ignored unless `--ignored` is given, as
//! `make test-rust` does where there is a GPU.

mod architectures;
mod attention_cases;
mod case;
mod convolution_cases;
mod device;
mod epilogue_cases;
mod fused_cases;
mod gather_matmul_cases;
mod other_cases;

use crate::driver::abilities::Abilities;
use crate::driver::library::{MAJOR_VERSIONS, NVRTC, Search};
use crate::driver::toolkit::Target;
use crate::exec::device::Device;
use crate::jit::compiler::Compiler;
use crate::kernels::Source;
use crate::lower::{Gemm, Libraries, LibraryCall, Lowering};
use case::{Arena, Case, Outcome};
use foldhash::{HashMap, HashSet};
use parking_lot::{Mutex, MutexGuard};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use weir_gpu::compiling::in_parallel;
use weir_ir::backend::Backend;
use weir_ir::kernel::{Access, Kernel, MatMul};
use weir_ir::{Result, Scalar};

const EXACT: (f64, f64) = (0.0, 0.0);

type Recipe = Box<dyn Fn(bool, bool) -> Case + Sync>;

/// Each recipe builds its case, with or without gaps, and with or without values.
struct Suite(Vec<Recipe>);

impl Suite {
    fn new(family: fn(&mut Suite)) -> Suite {
        let mut suite = Suite(Vec::new());
        family(&mut suite);
        suite
    }

    fn add(&mut self, name: String, build: impl Fn(&mut Case) + Sync + 'static) {
        let seed = self.0.len() as u64;
        self.0.push(Box::new(move |gaps, is_filled| {
            let mut case = Case::new(format!("{name} (seed {seed})"), seed, gaps);
            case.is_filled = is_filled;
            build(&mut case);
            case
        }));
    }

    /// The cases as such a card gets them.
    fn for_card(self, abilities: Abilities) -> Suite {
        let adapt = |recipe: Recipe| -> Recipe {
            Box::new(move |gaps, is_filled| {
                let mut case = recipe(gaps, is_filled);
                case.unfuse_epilogues(|it| runs_whole(it, abilities));
                case
            })
        };
        Suite(self.0.into_iter().map(adapt).collect())
    }

    fn kernels(&self, gaps: bool, is_filled: bool) -> Vec<Kernel> {
        in_parallel(&self.0, |recipe| recipe(gaps, is_filled).kernels).concat()
    }
}

/// Only Hopper fuses epilogues into large products of 16-bit floats.
fn runs_whole(kernel: &Kernel, abilities: Abilities) -> bool {
    let Kernel::WithEpilogue(it) = kernel else { return true };
    abilities.has_wgmma() || it.epilogue.values[0].dtype == weir_ir::DType::F32
}

/// Where the `python3` on the path keeps NVIDIA's packages.
fn library_dirs() -> Vec<PathBuf> {
    let script = "import sysconfig; print(sysconfig.get_path('purelib'), end='/nvidia')";
    let output = std::process::Command::new("python3").args(["-c", script]).output();
    Vec::from_iter(output.map(|output| String::from_utf8_lossy(&output.stdout).as_ref().into()))
}

/// Machine code for an architecture, by the newest NVRTC here.
fn target(capability: u32) -> Target {
    let search = Search::new(&library_dirs());
    let nvrtc = MAJOR_VERSIONS.iter().find_map(|&major| search.copies(&NVRTC, major).next());
    Target { nvrtc: nvrtc.expect("the tests need NVRTC"), capability, is_ptx: false }
}

/// The GPU, for one test at a time.
fn gpu() -> MutexGuard<'static, Device> {
    static DEVICE: OnceLock<Mutex<Device>> = OnceLock::new();
    DEVICE.get_or_init(|| Mutex::new(Device::open(&library_dirs()).unwrap())).lock()
}

/// What kernels are compiled for where there is no GPU.
const HOPPER: Abilities = Abilities {
    capability: 90,
    multiprocessors: 132,
    shared_bytes: 227 << 10,
    shared_bytes_per_multiprocessor: 228 << 10,
    threads_per_multiprocessor: 2048,
    l2_bytes: 50 << 20,
    float64_slowdown: 2,
};

struct NoLibraries;

impl Libraries for NoLibraries {
    fn gemm(&self, _: &Gemm) -> Result<Option<Arc<dyn LibraryCall>>> {
        Ok(None)
    }
}

fn sources(abilities: Abilities, kernels: Vec<Kernel>) -> Vec<Source> {
    let mut lowering = Lowering::new(abilities, &NoLibraries);
    kernels.into_iter().try_for_each(|kernel| lowering.kernel(kernel)).unwrap();
    let mut seen = HashSet::default();
    lowering.sources().into_iter().filter(|&source| seen.insert(source)).cloned().collect()
}

/// Compiles the first `each` sources of every name.
fn check_compiles(family: fn(&mut Suite), each: usize) {
    let mut counts = HashMap::default();
    let mut sample = sources(HOPPER, Suite::new(family).kernels(false, false));
    sample
        .retain(|source| *counts.entry(source.name()).and_modify(|n| *n += 1).or_insert(1) <= each);
    let compiler = Compiler::new(&target(90)).unwrap();
    let sample = compiler.warm_up_during(|| sample);
    let failures =
        in_parallel(&sample, |source| Some(compiler.compile(&source.text()).err()?.to_string()));
    let failures: Vec<String> = failures.into_iter().flatten().collect();
    assert!(!sample.is_empty() && failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs NVRTC")]
fn factorizations_compile() {
    check_compiles(other_cases::factorizations, usize::MAX);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs NVRTC")]
fn long_rows_of_whole_vectors_compile() {
    check_compiles(fused_cases::long_rows, usize::MAX);
}

#[test]
fn a_growing_axis_needs_no_new_code() {
    let code = |length: usize| {
        let mut case = Case::new(String::new(), 0, false);
        fused_cases::stages(&mut case, [&[9], &[length], &[]], weir_ir::DType::BF16);
        sources(HOPPER, case.kernels)
    };
    let first = code(2);
    assert!((3..=4096).step_by(61).all(|length| code(length) == first));
}

#[test]
fn bf16x6_is_chosen_by_what_the_driver_reports() {
    let kernel = |abilities, side: usize| {
        let dtype = weir_ir::DType::F32;
        let a = Access { address: 1, dtype, strides: [side as isize, 1][..].into() };
        let (batch, b, addend) = (Default::default(), a.clone(), None);
        let matmul =
            MatMul { batch, m: side, n: side, k: side, dtype: a.dtype, a, b, addend, out: 2 };
        sources(abilities, vec![Kernel::MatMul(matmul)])[0].name()
    };
    assert_eq!(kernel(HOPPER, 4096), "weir_gemm_bf16x6");
    assert_eq!(kernel(Abilities { float64_slowdown: 64, ..HOPPER }, 4096), "weir_gemm_fma");
    assert_eq!(kernel(Abilities::of(100), 4096), "weir_gemm_fma");
    // 16 tiles leave most of a large device idle, and fill a smaller one.
    assert_eq!(kernel(HOPPER, 256), "weir_gemm_bf16x6_small");
    assert_eq!(kernel(Abilities { multiprocessors: 40, ..HOPPER }, 256), "weir_gemm_bf16x6");
}

/// The outputs in which `got` is not as `expected`.
fn differences(case: &Case, got: &Outcome, expected: &Outcome) -> Vec<String> {
    let mut found = Vec::new();
    if got.faults != expected.faults {
        found.push(format!("faults are {:?}, not {:?}", got.faults, expected.faults));
    }
    if got.wrote_elsewhere {
        found.push("it wrote outside its outputs".into());
    }
    for ((output, got), expected) in case.outputs.iter().zip(&got.outputs).zip(&expected.outputs) {
        let mut wrong = (0..got.len()).filter(|&i| !output.accepts(got[i], expected[i]));
        if let Some(first) = wrong.next() {
            let [got, expected] =
                [got, expected].map(|b| Scalar::from_bits(b[first], output.dtype));
            let (label, others) = (&output.label, wrong.count());
            found.push(format!("{label}[{first}] is {got:?}, not {expected:?}, and {others} more"));
        }
    }
    found
}

/// Results must match the CPU's, and their bits must not depend on gaps or alignment.
fn check_results(family: fn(&mut Suite)) {
    let gpu = gpu();
    let cpu = weir_cpu::open().unwrap();
    let suite = Suite::new(family).for_card(gpu.context.gpu.abilities);
    // One program of all the kernels compiles them in parallel, and keeps them loaded. If one
    // fails, its case says so.
    let _all = gpu.prepare([suite.kernels(false, true), suite.kernels(true, true)].concat());
    let (on_gpu, on_cpu) = (Arena::new(&*gpu, Arena::BYTES), Arena::new(&*cpu, Arena::BYTES));
    let mut failures = Vec::new();
    for recipe in &suite.0 {
        let (case, with_gaps) = (recipe(false, true), recipe(true, true));
        let found = match (case.run(&on_gpu), with_gaps.run(&on_gpu)) {
            (Ok(got), Ok(again)) => {
                let mut found = differences(&case, &got, &case.run(&on_cpu).unwrap());
                found.extend((again != got).then(|| "the bits change with the layout".into()));
                found
            }
            (Err(error), _) | (_, Err(error)) => vec![error.to_string()],
        };
        failures.extend(found.into_iter().map(|what| format!("{}: {what}", case.name)));
    }
    assert!(failures.is_empty(), "{} failures:\n{}", failures.len(), failures.join("\n"));
}

macro_rules! families {
    ($($cases:ident::$family:ident, compiling $each:expr;)*) => {
        const FAMILIES: &[fn(&mut Suite)] = &[$($cases::$family,)* other_cases::factorizations];
        $(mod $family {
            #[test]
            #[cfg_attr(not(target_os = "linux"), ignore = "needs NVRTC")]
            fn compile() {
                super::check_compiles(super::$cases::$family, $each);
            }

            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn match_the_cpu() {
                super::check_results(super::$cases::$family);
            }
        })*
    };
}

families! {
    attention_cases::attention, compiling 4;
    convolution_cases::convolutions, compiling 1;
    epilogue_cases::epilogues, compiling 5;
    epilogue_cases::prologues, compiling 2;
    fused_cases::ops, compiling usize::MAX;
    fused_cases::elementwise, compiling 4;
    fused_cases::plain_reductions, compiling 2;
    fused_cases::staged_reductions, compiling 2;
    gather_matmul_cases::gathered_products, compiling 1;
    other_cases::products, compiling 1;
    other_cases::indexing, compiling 2;
    other_cases::scans_and_sorts, compiling 2;
}
