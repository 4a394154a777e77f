//! Loops for ops on one element.

use super::{Loop, elements, with_fallback};
use crate::math::{complex, double, single};
use crate::number::with_type;
use crate::simd::vectorized;
use num_complex::Complex32;
use weir_ir::{DType, Kind, UnaryOp};

pub fn unary(op: UnaryOp, dtype: DType) -> Option<Loop> {
    match dtype {
        DType::F32 => exact(op, dtype).or_else(|| for_f32(op)),
        DType::F64 => exact(op, dtype).or_else(|| for_f64(op)),
        DType::C64 => for_complex(op),
        _ => for_integer(op, dtype),
    }
}

fn for_integer(op: UnaryOp, dtype: DType) -> Option<Loop> {
    match op {
        UnaryOp::Not if dtype == DType::Bool => Some(elements!(|x: u8| x == 0)),
        UnaryOp::Not => with_type!(unsigned dtype, |T| elements!(|x: T| !x)),
        UnaryOp::Neg => with_type!(unsigned dtype, |T| elements!(|x: T| x.wrapping_neg())),
        UnaryOp::Abs => with_type!(integer dtype, |T| elements!(|x: T| x.abs_diff(0))),
        UnaryOp::Sign if dtype.kind() == Kind::Signed => {
            with_type!(unsigned dtype, |T| elements!(|x: T| x.cast_signed().signum()))
        }
        UnaryOp::Sign => with_type!(unsigned dtype, |T| elements!(|x: T| x.min(1))),
        _ => None,
    }
}

/// The ops that are instructions.
fn exact(op: UnaryOp, dtype: DType) -> Option<Loop> {
    with_type!(float dtype, |T| match op {
        UnaryOp::Abs => elements!(|x: T| x.abs()),
        UnaryOp::Neg => elements!(|x: T| -x),
        UnaryOp::Floor => elements!(|x: T| x.floor()),
        UnaryOp::Ceil => elements!(|x: T| x.ceil()),
        UnaryOp::Round => elements!(|x: T| x.round_ties_even()),
        UnaryOp::Trunc => elements!(|x: T| x.trunc()),
        UnaryOp::Sqrt => elements!(|x: T| x.sqrt()),
        UnaryOp::Rsqrt => elements!(|x: T| 1.0 / x.sqrt()),
        _ => return None,
    })
}

/// Zeros, subnormals and the like take most of a logarithm's time, so a tile without any has a
/// loop of its own. Both give the same bits.
macro_rules! logarithm {
    ($base:path) => {
        |out, a, b, c, count| {
            // SAFETY: the contract of `Loop`.
            let body = match unsafe { are_positive_and_normal(a.cast(), count) } {
                true => elements!(|x: f32| $base(single::split_log(x))),
                false => elements!(|x: f32| single::log_in($base, x)),
            };
            // SAFETY: as above.
            unsafe { body(out, a, b, c, count) }
        }
    };
}

unsafe fn are_positive_and_normal(values: *const f32, count: usize) -> bool {
    let above_least = |x: f32| x.to_bits().wrapping_sub(f32::MIN_POSITIVE.to_bits());
    vectorized(
        #[inline(always)]
        move || {
            let mut highest = 0;
            for index in 0..count {
                // SAFETY: the caller has `count` values.
                highest = highest.max(above_least(unsafe { values.add(index).read_unaligned() }));
            }
            highest <= above_least(f32::MAX)
        },
    )
}

/// In two loops: one chain of so many dependent ops would leave the processor's units waiting.
unsafe fn normal_cdf(out: *mut u8, a: *const u8, _: *const u8, _: *const u8, count: usize) {
    let (out, a) = (out.cast::<f32>(), a.cast::<f32>());
    vectorized(
        #[inline(always)]
        // SAFETY: the contract of `Loop`.
        move || unsafe {
            for index in 0..count {
                *out.add(index) = single::log_of_normal_tails(*a.add(index));
            }
            for index in 0..count {
                *out.add(index) = single::normal_cdf(*a.add(index), *out.add(index));
            }
        },
    );
}

fn for_f32(op: UnaryOp) -> Option<Loop> {
    Some(match op {
        UnaryOp::Sign => elements!(|x: f32| single::sign(x)),
        UnaryOp::Expm1 => elements!(|x: f32| single::expm1(x)),
        UnaryOp::Erf => elements!(|x: f32| single::erf(x)),
        UnaryOp::ErfInv => elements!(|x: f32| single::erfinv(x)),
        UnaryOp::NormalCdf => normal_cdf,
        UnaryOp::NormalPdf => elements!(|x: f32| single::normal_pdf(x)),
        UnaryOp::Sigmoid => elements!(|x: f32| single::sigmoid(x)),
        UnaryOp::Exp => elements!(|x: f32| single::exp(x)),
        UnaryOp::Log => logarithm!(single::base_e),
        UnaryOp::Log2 => logarithm!(single::base_2),
        UnaryOp::Log10 => logarithm!(single::base_10),
        UnaryOp::Log1p => elements!(|x: f32| single::log1p(x)),
        UnaryOp::Sin => with_fallback!(|x: f32| single::sin(x), libm::sin(x.into()) as f32),
        UnaryOp::Cos => with_fallback!(|x: f32| single::cos(x), libm::cos(x.into()) as f32),
        UnaryOp::Tan => with_fallback!(|x: f32| single::tan(x), libm::tan(x.into()) as f32),
        UnaryOp::Asin => elements!(|x: f32| single::asin(x)),
        UnaryOp::Acos => elements!(|x: f32| single::acos(x)),
        UnaryOp::Atan => elements!(|x: f32| single::atan(x)),
        UnaryOp::Sinh => elements!(|x: f32| single::sinh(x)),
        UnaryOp::Cosh => elements!(|x: f32| single::cosh(x)),
        UnaryOp::Tanh => elements!(|x: f32| single::tanh(x)),
        UnaryOp::Asinh => elements!(|x: f32| single::asinh(x)),
        UnaryOp::Acosh => elements!(|x: f32| single::acosh(x)),
        UnaryOp::Atanh => elements!(|x: f32| single::atanh(x)),
        _ => return None,
    })
}

fn for_f64(op: UnaryOp) -> Option<Loop> {
    Some(match op {
        UnaryOp::Sign => elements!(|x: f64| double::sign(x)),
        UnaryOp::Expm1 => elements!(|x: f64| double::expm1(x)),
        UnaryOp::Erf => elements!(plain |x: f64| libm::erf(x)),
        UnaryOp::ErfInv => elements!(|x: f64| double::erfinv(x)),
        UnaryOp::NormalCdf => {
            elements!(plain |x: f64| 0.5 * libm::erfc(-x * std::f64::consts::FRAC_1_SQRT_2))
        }
        UnaryOp::NormalPdf => {
            elements!(|x: f64| double::exp(x * x * -0.5) * crate::math::NORMAL_PEAK)
        }
        UnaryOp::Sigmoid => elements!(|x: f64| double::sigmoid(x)),
        UnaryOp::Exp => elements!(|x: f64| double::exp(x)),
        UnaryOp::Log => elements!(|x: f64| double::log(x)),
        UnaryOp::Log2 => elements!(|x: f64| double::log2(x)),
        UnaryOp::Log10 => elements!(|x: f64| double::log10(x)),
        UnaryOp::Log1p => elements!(|x: f64| double::log1p(x)),
        UnaryOp::Sin => with_fallback!(|x: f64| double::sin(x), libm::sin(x)),
        UnaryOp::Cos => with_fallback!(|x: f64| double::cos(x), libm::cos(x)),
        UnaryOp::Tan => with_fallback!(|x: f64| double::tan(x), libm::tan(x)),
        UnaryOp::Asin => elements!(plain |x: f64| libm::asin(x)),
        UnaryOp::Acos => elements!(plain |x: f64| libm::acos(x)),
        UnaryOp::Atan => elements!(plain |x: f64| libm::atan(x)),
        UnaryOp::Sinh => elements!(|x: f64| double::sinh(x)),
        UnaryOp::Cosh => elements!(|x: f64| double::cosh(x)),
        UnaryOp::Tanh => elements!(|x: f64| double::tanh(x)),
        UnaryOp::Asinh => elements!(|x: f64| double::asinh(x)),
        UnaryOp::Acosh => elements!(|x: f64| double::acosh(x)),
        UnaryOp::Atanh => elements!(|x: f64| double::atanh(x)),
        _ => return None,
    })
}

fn for_complex(op: UnaryOp) -> Option<Loop> {
    macro_rules! applied {
        ($($name:ident)*) => {
            match op {
                $(UnaryOp::$name => {
                    elements!(plain |z: Complex32| complex::apply(UnaryOp::$name, z))
                })*
                _ => return None,
            }
        };
    }
    Some(match op {
        UnaryOp::Abs => elements!(|z: Complex32| complex::abs(z)),
        UnaryOp::Neg => elements!(plain |z: Complex32| -z),
        UnaryOp::Conj => elements!(plain |z: Complex32| z.conj()),
        UnaryOp::Real => elements!(plain |z: Complex32| z.re),
        UnaryOp::Imag => elements!(plain |z: Complex32| z.im),
        _ => applied!(
            Sign Sqrt Rsqrt Exp Log Log2 Log10 Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh
            Asinh Acosh Atanh
        ),
    })
}
