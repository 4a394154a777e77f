//! Kernels with their memory, and a way to run them on any back end.

use std::sync::atomic::Ordering;
use std::time::Duration;
use weir_ir::backend::{Address, Backend, Program};
use weir_ir::kernel::{Access, Arg, Kernel, ResultMatrix};
use weir_ir::shape::{contiguous_strides, element_count};
use weir_ir::{DType, Kind, Scalar, Strides};

/// What memory holds where nothing should be written.
const GUARD: u8 = 0xa5;
const FAULT_COUNT: usize = 4;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.bits() as usize % bound
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// From -1 to 1.
    pub fn unit(&mut self) -> f64 {
        self.bits() as i64 as f64 / i64::MAX as f64
    }
}

#[derive(Clone, Copy)]
pub enum Fill {
    /// Floats from -1 to 1, and any integers.
    Plain,
    /// Plain, but for a few infinities, NaNs and subnormals.
    Spiked,
    /// Near 1, so that long products stay in range.
    Factors,
    /// Many ties, zeros of both signs, infinities and NaNs.
    Extreme,
    /// Integers in this range.
    Between(i64, i64),
}

impl Fill {
    fn draw(self, dtype: DType, random: &mut Random) -> u64 {
        const EDGES: [f64; 9] = [0.0, -0.0, 1.0, -1.0, 2.5, 3e9, -1e20, f64::INFINITY, f64::NAN];
        const SPIKES: [f64; 4] = [f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 1e-40];
        let mut real = || match self {
            Fill::Factors => 1.0 + random.unit() / 1024.0,
            Fill::Spiked if random.below(20_000) == 0 => random.pick(&SPIKES),
            Fill::Extreme if random.below(4) == 0 => random.pick(&EDGES),
            Fill::Extreme => random.unit() * random.pick(&[0.01, 1.0, 5.0, 300.0]),
            _ => random.unit(),
        };
        let value = match (self, dtype.kind()) {
            (Fill::Between(low, high), _) => {
                (low + random.below((high - low) as usize) as i64).into()
            }
            (Fill::Factors, Kind::Complex) => Scalar::Complex(real(), real() - 1.0),
            (_, Kind::Float | Kind::Complex) => Scalar::Complex(real(), real()),
            (_, Kind::Bool) => Scalar::Bool(random.below(2) == 0),
            (Fill::Extreme, _) => {
                let (any, small) = (random.bits() as i64, random.below(80) as i64 - 8);
                random.pick(&[any, small, small % 3, 1 << (8 * dtype.size() - 1)]).into()
            }
            _ => (random.bits() | u64::from(matches!(self, Fill::Factors))).into(),
        };
        value.to_bits(dtype)
    }
}

pub struct Output {
    pub label: String,
    pub dtype: DType,
    bytes: std::ops::Range<usize>,
    /// The error allowed, in units of the dtype's precision, of this plus the expected value.
    pub tolerance: (f64, f64),
}

/// Kernels and their memory. With `gaps`, the same numbers lie at odd addresses and strides.
pub struct Case {
    pub name: String,
    pub random: Random,
    pub kernels: Vec<Kernel>,
    pub outputs: Vec<Output>,
    /// Whether its arrays get values. That is most of the work of making a case.
    pub is_filled: bool,
    gaps: bool,
    memory: Vec<u8>,
    /// Each is a number, or an offset into `memory` if marked.
    args: Vec<(u64, bool)>,
}

/// The elements of each output, and the fault slots.
#[derive(PartialEq)]
pub struct Outcome {
    pub outputs: Vec<Vec<u64>>,
    pub faults: Vec<i64>,
    pub wrote_elsewhere: bool,
}

impl Case {
    pub fn new(name: String, seed: u64, gaps: bool) -> Case {
        let (kernels, outputs, memory) = Default::default();
        let (random, args) = (Random(seed), vec![(0, false)]);
        Case { name, random, kernels, outputs, is_filled: true, gaps, memory, args }
    }

    pub fn scalar(&mut self, bits: u64) -> Arg {
        self.args.push((bits, false));
        self.args.len() as Arg - 1
    }

    pub fn set_scalar(&mut self, arg: Arg, bits: u64) {
        self.args[arg as usize].0 = bits;
    }

    fn allocate(&mut self, count: usize, dtype: DType) -> (Arg, usize) {
        let start = self.memory.len().next_multiple_of(256) + usize::from(self.gaps) * dtype.size();
        self.memory.resize(start + count * dtype.size() + 64, GUARD);
        self.args.push((start as u64, true));
        (self.args.len() as Arg - 1, start)
    }

    fn strided(&mut self, dims: &[usize], strides: Strides, dtype: DType, fill: Fill) -> Access {
        let span =
            dims.iter().zip(&strides).map(|(&length, &stride)| (length - 1) * stride as usize);
        let (address, start) = self.allocate(span.sum::<usize>() + 1, dtype);
        for mut number in 0..if self.is_filled { element_count(dims) } else { 0 } {
            let mut offset = start;
            for (&length, &stride) in dims.iter().zip(&strides).rev() {
                offset += number % length * stride as usize * dtype.size();
                number /= length;
            }
            let bytes = fill.draw(dtype, &mut self.random).to_le_bytes();
            self.memory[offset..][..dtype.size()].copy_from_slice(&bytes[..dtype.size()]);
        }
        Access { address, dtype, strides }
    }

    pub fn contiguous(&mut self, dims: &[usize], dtype: DType, fill: Fill) -> Access {
        self.strided(dims, contiguous_strides(dims), dtype, fill)
    }

    /// Dimensions of length 1 get stride 0, so that they broadcast.
    pub fn input(&mut self, dims: &[usize], dtype: DType, fill: Fill) -> Access {
        let gap = if self.gaps { self.args.len() % 2 * 7 + 1 } else { 0 };
        let padded: Vec<usize> = dims.iter().map(|&n| if n > 1 { n + gap } else { 1 }).collect();
        let strides = contiguous_strides(&padded).into_iter().zip(dims);
        self.strided(dims, strides.map(|(s, &n)| if n > 1 { s } else { 0 }).collect(), dtype, fill)
    }

    /// Walks `access` backwards along one dimension.
    pub fn reverse(&mut self, access: &mut Access, dim: usize, length: usize) {
        let step = access.strides[dim] as usize * access.dtype.size();
        self.args[access.address as usize].0 += (step * (length - 1)) as u64;
        access.strides[dim] *= -1;
    }

    /// Contiguous memory whose elements are compared.
    pub fn output(
        &mut self,
        label: &str,
        dims: &[usize],
        dtype: DType,
        tolerance: (f64, f64),
    ) -> Access {
        let access = self.contiguous(dims, dtype, Fill::Plain);
        let start = self.args[access.address as usize].0 as usize;
        let bytes = start..start + element_count(dims) * dtype.size();
        self.outputs.push(Output { label: label.into(), dtype, bytes, tolerance });
        access
    }

    /// Makes each epilogue that does not `stay` a kernel of its own, as the planner would.
    pub fn unfuse_epilogues(&mut self, stay: impl Fn(&Kernel) -> bool) {
        for kernel in std::mem::take(&mut self.kernels) {
            let it = match kernel {
                Kernel::WithEpilogue(it) if !stay(&kernel) => it,
                _ => {
                    self.kernels.push(kernel);
                    continue;
                }
            };
            let ResultMatrix { address, dtype, dims } = it.producer.result_matrix().unwrap();
            let memory = self.output("product", &dims, dtype, (1.0, 0.1)).address;
            self.args[address as usize] = self.args[memory as usize];
            self.kernels.extend([it.producer, Kernel::Fused(it.epilogue)]);
        }
    }

    pub fn run(&self, arena: &Arena) -> weir_ir::Result<Outcome> {
        self.run_with(arena, &mut *arena.backend.prepare(self.kernels.clone())?, 0)
    }

    /// Runs with the memory `shift` bytes into the arena.
    pub fn run_with(
        &self,
        arena: &Arena,
        program: &mut dyn Program,
        shift: u64,
    ) -> weir_ir::Result<Outcome> {
        let (backend, base) = (arena.backend, arena.start + shift);
        let workspace = arena.start + Arena::BYTES as u64 / 2;
        assert!(shift as usize + self.memory.len() < Arena::BYTES / 2);
        let mut args: Vec<u64> =
            self.args.iter().map(|&(n, at)| n + u64::from(at) * base).collect();
        let slots;
        (slots, args[0]) = backend.fault_slots();
        assert!(program.workspace_bytes() + program.staging_bytes(&args) < Arena::BYTES / 2);
        let mut after = vec![0; self.memory.len()];
        // SAFETY: the memory and the workspace are in the arena, and the download follows a wait.
        unsafe {
            backend.upload(base, &self.memory)?;
            program.launch(0..self.kernels.len(), &args, workspace)?;
            arena.finish()?;
            backend.download(base, &mut after)?;
        }
        let outputs = self.outputs.iter().map(|Output { bytes, dtype, .. }| {
            let little_endian = |bytes: &[u8]| bytes.iter().rfold(0, |n, &b| n << 8 | u64::from(b));
            let elements = after[bytes.clone()].chunks(dtype.size()).map(little_endian).collect();
            after[bytes.clone()].copy_from_slice(&self.memory[bytes.clone()]);
            elements
        });
        let outputs = outputs.collect();
        let faults = slots[..FAULT_COUNT].iter().map(|slot| slot.swap(0, Ordering::Relaxed));
        Ok(Outcome { outputs, faults: faults.collect(), wrote_elsewhere: after != self.memory })
    }
}

impl Output {
    pub fn accepts(&self, got: u64, expected: u64) -> bool {
        let precision = match self.dtype {
            DType::F16 => 1e-3,
            DType::BF16 => 8e-3,
            DType::F64 => f64::EPSILON,
            _ => f32::EPSILON.into(),
        };
        let parts = |bits| match Scalar::from_bits(bits, self.dtype) {
            Scalar::Complex(re, im) => (re, im),
            real => (real.to_f64(), 0.0),
        };
        if got == expected || !self.dtype.is_inexact() {
            return got == expected;
        }
        let (a, b) = (parts(got), parts(expected));
        let (units, floor) = self.tolerance;
        let allowed = units * precision * (floor + b.0.hypot(b.1));
        let same = |a: f64, b: f64| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        same(a.0, b.0) && same(a.1, b.1)
            || units > 0.0 && allowed.is_finite() && (a.0 - b.0).hypot(a.1 - b.1) <= allowed
    }
}

/// Mapped memory on a device.
pub struct Arena<'a> {
    pub backend: &'a dyn Backend,
    pub start: Address,
    bytes: usize,
}

impl<'a> Arena<'a> {
    pub const BYTES: usize = 512 << 20;

    pub fn new(backend: &'a dyn Backend, bytes: usize) -> Arena<'a> {
        let start = backend.reserve(bytes).unwrap();
        // SAFETY: the range was just reserved.
        unsafe { backend.map(start, bytes) }.unwrap();
        Arena { backend, start, bytes }
    }

    pub fn finish(&self) -> weir_ir::Result<()> {
        let fence = self.backend.fence()?;
        assert!(self.backend.wait(fence, Duration::from_secs(60))? >= fence, "the queue is stuck");
        Ok(())
    }
}

impl Drop for Arena<'_> {
    fn drop(&mut self) {
        // SAFETY: every run waits for the queue.
        unsafe {
            self.backend.unmap(self.start, self.bytes);
            self.backend.unreserve(self.start, self.bytes);
        }
    }
}
