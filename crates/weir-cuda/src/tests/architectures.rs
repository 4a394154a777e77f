//! Each kind of kernel, compiled for each architecture and checked against its limits.

use super::{FAMILIES, NoLibraries, Suite, runs_whole, target};
use crate::driver::abilities::{ARCHITECTURES, Abilities};
use crate::jit::compiler::Compiler;
use crate::kernels::{Body, Source};
use crate::lower::{Action, Grid, Lowering};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use weir_gpu::compiling::in_parallel;
use weir_ir::kernel::Kernel;

/// A multiprocessor's registers are in four banks, among which a block's warps are dealt out.
const REGISTERS_PER_BANK: usize = 16 << 10;
/// A thread gets its registers in multiples of this.
const REGISTER_UNIT: usize = 8;

/// The launches of all the cases, also on a tiny device, which they fill with the largest tiles.
fn launches(abilities: Abilities) -> Vec<(Source, Grid)> {
    static KERNELS: LazyLock<Vec<Kernel>> = LazyLock::new(|| {
        FAMILIES.iter().flat_map(|&family| Suite::new(family).kernels(false, false)).collect()
    });
    let commands = [abilities.multiprocessors, 2].into_iter().flat_map(|multiprocessors| {
        let mut lowering = Lowering::new(Abilities { multiprocessors, ..abilities }, &NoLibraries);
        KERNELS
            .iter()
            .filter(|it| runs_whole(it, abilities))
            .try_for_each(|kernel| lowering.kernel(kernel.clone()))
            .unwrap();
        lowering.commands
    });
    let launches = commands.filter_map(|command| match command.action {
        Action::Launch(source, grid) => Some((source, grid)),
        Action::Library(_) => None,
    });
    launches.collect()
}

fn label(source: &Source) -> String {
    match source.body.without_epilogue() {
        Body::Template(_, instance) | Body::Persistent { instance, .. } => instance.clone(),
        _ => source.name(),
    }
}

/// The number before these words, where they last stand in ptxas's report.
fn figure(report: &str, words: &str) -> Option<usize> {
    report.rsplit_once(words)?.0.split_whitespace().next_back()?.parse().ok()
}

#[test]
fn every_launch_is_within_each_architectures_limits() {
    let mut failures = BTreeSet::new();
    for (capability, _) in ARCHITECTURES {
        let abilities = Abilities::of(capability);
        for (source, grid) in launches(abilities) {
            let (threads, bytes) = (grid.threads.iter().product::<usize>(), source.shared_bytes);
            if threads > source.threads as usize || bytes as usize > abilities.shared_bytes {
                let name = label(&source);
                failures
                    .insert(format!("sm_{capability} {name}: {threads} threads, {bytes} bytes"));
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

/// Compiles the most demanding launch of each kind.
fn check(capability: u32) {
    let abilities = Abilities::of(capability);
    let (mut kinds, mut failures) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for (source, grid) in launches(abilities) {
        let (threads, bytes) = (grid.threads.iter().product::<usize>(), source.shared_bytes);
        // Kernels with tiles in shared memory take other instructions for 16-bit floats.
        let has_epilogue = matches!(source.body, Body::WithEpilogue { .. });
        let kind = (source.name(), has_epilogue, bytes > 0 && label(&source).contains("f16"));
        kinds.entry(kind).or_default().push((source, threads));
    }
    let demand = |(source, threads): &&(Source, usize)| (source.shared_bytes, *threads);
    let sample = Vec::from_iter(kinds.values().filter_map(|all| all.iter().max_by_key(demand)));

    let compiler = Compiler::new(&target(capability)).unwrap();
    let outcomes = in_parallel(&sample, |(source, threads)| {
        let (name, report) = (label(source), compiler.report(&source.text()));
        let report = report.map_err(|error| format!("{name}: {error}"))?;
        let registers = figure(&report, " registers").ok_or(format!("{name}: {report}"))?;
        let shared = figure(&report, "bytes smem").unwrap_or(0) + source.shared_bytes as usize;
        let spilled =
            report.lines().filter_map(|line| figure(line, "bytes spill stores")).sum::<usize>();
        let line = format!(
            "{name}: {threads} threads, {registers} registers, {shared} shared bytes, {spilled} spilled"
        );
        let in_bank = threads.div_ceil(4 * 32) * 32 * registers.next_multiple_of(REGISTER_UNIT);
        let fits = in_bank <= REGISTERS_PER_BANK && shared <= abilities.shared_bytes;
        if fits { Ok(line) } else { Err(line) }
    });
    for outcome in outcomes {
        outcome.map_or_else(|line| failures.push(line), |line| println!("sm_{capability} {line}"));
    }
    assert!(!sample.is_empty() && failures.is_empty(), "sm_{capability}:\n{}", failures.join("\n"));
}

macro_rules! architectures {
    ($($name:ident $capability:literal),*) => {$(
        #[test]
        #[cfg_attr(not(target_os = "linux"), ignore = "needs NVRTC")]
        fn $name() {
            check($capability);
        }
    )*};
}

architectures!(sm_75 75, sm_80 80, sm_86 86, sm_89 89, sm_90 90, sm_100 100, sm_120 120);
