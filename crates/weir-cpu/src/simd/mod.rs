//! The choice of vector instructions.
//!
//! Most loops are plain Rust, compiled once for each instruction set by [`vectorized`]. A loop's
//! vector body and its scalar tail then come from one expression, and give the same bits. Loops
//! that the compiler cannot vectorize are written over [`Vector`].

#[cfg(target_arch = "x86_64")]
pub mod amx;
#[cfg(target_arch = "x86_64")]
pub mod amx_model;
mod fused;
#[cfg(target_arch = "aarch64")]
pub mod neon;
mod vector;
mod words;
#[cfg(target_arch = "x86_64")]
pub mod x86;
#[cfg(target_arch = "x86_64")]
mod x86_words;

pub use fused::Fused;
#[cfg(target_arch = "aarch64")]
use std::arch::asm;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU8, compiler_fence};
pub use vector::{Portable, Vector, Widen};
use weir_ir::{Result, invalid};
pub use words::{MAX_LANES, Square, Words};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Isa {
    /// What every processor of the architecture has: SSE2, or NEON.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// The instructions that multiply `bf16`s, beside AVX-512.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bf16Unit {
    None,
    /// `vdpbf16ps`, which gives the bits of fused multiply-adds.
    Dot,
    Amx,
    /// AMX in software, for tests.
    AmxModel,
}

static CHOSEN: AtomicU8 = AtomicU8::new(Isa::Baseline as u8);
static CHOSEN_UNIT: AtomicU8 = AtomicU8::new(Bf16Unit::None as u8);

impl Bf16Unit {
    pub fn current() -> Bf16Unit {
        [Bf16Unit::None, Bf16Unit::Dot, Bf16Unit::Amx, Bf16Unit::AmxModel]
            [usize::from(CHOSEN_UNIT.load(Relaxed))]
    }
}

/// Puts the best instructions that the processor has to use, or those that `WEIR_SIMD` names, and
/// returns their name.
pub fn choose() -> Result<&'static str> {
    let asked = std::env::var("WEIR_SIMD").unwrap_or_default().to_ascii_lowercase();
    let baseline = if cfg!(target_arch = "aarch64") { "neon" } else { "portable" };
    let sets = std::iter::once((baseline, Isa::Baseline, Bf16Unit::None));
    #[cfg(target_arch = "x86_64")]
    let sets = sets.chain(x86::detect(&asked));
    let sets: Vec<_> = sets.collect();
    let Some(&(name, isa, unit)) = sets.iter().rfind(|set| asked.is_empty() || asked == set.0)
    else {
        let names: Vec<&str> = sets.iter().map(|set| set.0).collect();
        let names = names.join(", ");
        return Err(invalid!("WEIR_SIMD is {asked:?}, but this processor offers: {names}"));
    };
    CHOSEN.store(isa as u8, Relaxed);
    CHOSEN_UNIT.store(unit as u8, Relaxed);
    Ok(name)
}

impl Isa {
    #[inline(always)]
    pub fn current() -> Isa {
        match CHOSEN.load(Relaxed) {
            #[cfg(target_arch = "x86_64")]
            1 => Isa::Avx2,
            #[cfg(target_arch = "x86_64")]
            2 => Isa::Avx512,
            _ => Isa::Baseline,
        }
    }
}

/// Runs `body`, which must be marked `#[inline(always)]`, as compiled for the instructions in use.
#[inline(always)]
pub fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    match Isa::current() {
        // SAFETY: a set is chosen only if the processor has it.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => unsafe { x86::with_avx512(body) },
        // SAFETY: as above.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => unsafe { x86::with_avx2(body) },
        Isa::Baseline => with_baseline(body),
    }
}

/// Goes in a loop whose body is vectors already. The optimizer would otherwise make it a call of
/// `memcpy` or `memset` or, with AVX-512, vectorize across its iterations by gathers and scatters.
#[inline(always)]
pub fn keep_loop() {
    compiler_fence(Release);
}

/// Out of line, so that the dispatch in front of it saves no registers.
#[inline(never)]
fn with_baseline<R>(body: impl FnOnce() -> R) -> R {
    body()
}

/// Evaluates an expression with type names for the `f32` and `f64` vectors in use.
macro_rules! with_vectors {
    (|$single:ident| $body:expr) => {
        $crate::simd::with_vectors!(|$single, Double| {
            let _ = size_of::<Double>();
            $body
        })
    };
    (|$single:ident, $double:ident| $body:expr) => {
        match $crate::simd::Isa::current() {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512 => {
                use $crate::simd::x86::{F32x16 as $single, F64x8 as $double};
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2 => {
                use $crate::simd::x86::{F32x8 as $single, F64x4 as $double};
                $body
            }
            $crate::simd::Isa::Baseline => {
                #[cfg(target_arch = "aarch64")]
                use $crate::simd::neon::{F32x4 as $single, F64x2 as $double};
                #[cfg(not(target_arch = "aarch64"))]
                type $single = $crate::simd::Portable<f32, 4>;
                #[cfg(not(target_arch = "aarch64"))]
                type $double = $crate::simd::Portable<f64, 2>;
                $body
            }
        }
    };
}
pub(crate) use with_vectors;

/// Repeats a block for each of the listed indices that is below a constant. The optimizer would
/// leave so long a body in a loop, and the arrays that it indexes in memory.
macro_rules! unrolled {
    ($index:ident in [$($value:literal)*] below $count:expr => $body:block) => {$(
        if const { $value < $count } {
            let $index: usize = $value;
            $body
        }
    )*};
}
pub(crate) use unrolled;

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Like [`prefetch`], but into L2.
#[inline(always)]
pub fn prefetch_far(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Prefetches `bytes` from any address on. A line that only the last few of them reach may be left out.
#[inline(always)]
pub fn prefetch_bytes(start: *const u8, bytes: usize) {
    (0..bytes).step_by(64).for_each(|at| prefetch(start.wrapping_add(at).cast_mut()));
}

/// Prefetches the memory of a value.
#[inline(always)]
pub fn prefetch_value<T: ?Sized>(value: &T) {
    prefetch_bytes(std::ptr::from_ref(value).cast(), size_of_val(value));
}
