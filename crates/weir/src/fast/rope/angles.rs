//! RoPE's angles, without their whole turns.
//!
//! A float32 product of a position and a frequency is off by a hundredth of a radian at position
//! 100,000, and cannot tell neighbours apart past 2^24. So the turns are dropped first: in float64,
//! or in fixed point, where an integer product drops them by wrapping.

use crate::transforms::running;
use crate::{Array, DType, Device, Result, device, ops};
use std::cell::RefCell;
use std::f64::consts::TAU;

/// The units of a fixed-point angle in one turn.
const UNITS: f64 = (1u64 << 32) as f64;
/// A thread keeps this many tables of frequencies. A model has one or two.
const MAX_KNOWN: usize = 8;

/// The pairs, the base, the scale and the device.
type Key = (usize, f64, f64, Device);

thread_local! {
    static KNOWN: RefCell<Vec<(Key, [Array; 2])>> = const { RefCell::new(Vec::new()) };
}

/// The frequencies `scale / base ** (i / pairs)`, for [`in_fixed_point`].
pub(super) fn frequencies_of_base(pairs: usize, base: f64, scale: f64) -> Result<[Array; 2]> {
    let compute = || {
        let units = |pair| scale * libm::pow(base, -(pair as f64) / pairs as f64) * (UNITS / TAU);
        let split = |units: f64| {
            let whole = units.round();
            (whole.rem_euclid(UNITS) as u32, ((units - whole) * (TAU / UNITS)) as f32)
        };
        let (whole, rest): (Vec<_>, Vec<_>) = (0..pairs).map(units).map(split).unzip();
        Ok([Array::from_slice(&whole, &[pairs])?, Array::from_slice(&rest, &[pairs])?])
    };
    // A trace that took an older array would count it as captured, and be reused less.
    if running::is_tracing() {
        return compute();
    }
    let key = (pairs, base, scale, device::current());
    let known = KNOWN.with_borrow(|known| known.iter().find(|it| it.0 == key).cloned());
    if let Some((_, frequencies)) = known {
        return Ok(frequencies);
    }
    let frequencies = compute()?;
    KNOWN.with_borrow_mut(|known| {
        known.truncate(MAX_KNOWN - 1);
        known.insert(0, (key, frequencies.clone()));
    });
    Ok(frequencies)
}

/// The frequencies `scale / periods` for [`in_fixed_point`], on a device without float64. A quotient's
/// rounding error follows from its remainder, which is exact by Dekker's product.
pub(super) fn frequencies_of_periods(periods: &Array, scale: f64) -> Result<[Array; 2]> {
    let halves = |a: &Array| {
        let bits = ops::view(&ops::stop_gradient(a)?, DType::U32)?;
        let head = ops::bitwise_and(&bits, &Array::scalar(!0xfff_u32, DType::U32))?;
        let head = ops::view(&head, DType::F32)?;
        (a - &head).map(|tail| [head, tail])
    };
    let (periods, exact) = (ops::astype(periods, DType::F32)?, scale * (UNITS / TAU));
    let mut remainder = Array::scalar(exact, DType::F32);
    let units = (&remainder / &periods)?;
    let factors = halves(&periods)?;
    for half in halves(&units)? {
        remainder = factors.iter().try_fold(remainder, |left, other| left - (&half * other)?)?;
    }
    let error = ((remainder + (exact - f64::from(exact as f32)))? / &periods)?;
    let whole = ops::floor(&units)?;
    let rest = ((units - &whole)? + ops::keep(&ops::isfinite(&periods)?, &error)?)?;
    Ok([ops::astype(&ops::astype(&whole, DType::I64)?, DType::U32)?, (rest * (TAU / UNITS))?])
}

/// The float32 angles at the positions `steps + offset`. A frequency is a uint32 number of `whole`
/// units, and a `rest` in radians, which is too small for its rounding to matter.
pub(super) fn in_fixed_point(
    [steps, offset]: [&Array; 2],
    [whole, rest]: [&Array; 2],
) -> Result<Array> {
    let cast = ops::astype;
    let wrapped = (cast(steps, DType::U32)? + cast(offset, DType::U32)?)?;
    let positions = if offset.dtype().promote(DType::I32) == DType::I32 {
        let signed = cast(&wrapped, DType::I32)?;
        let overflows = ops::less(&signed, offset)?;
        ops::select(&overflows, &cast(&wrapped, DType::F32)?, &cast(&signed, DType::F32)?)?
    } else {
        cast(&(steps + cast(offset, DType::I64)?)?, DType::F32)?
    };
    let units = cast(&cast(&(wrapped * whole)?, DType::I32)?, DType::F32)?;
    (units * (TAU / UNITS))? + (positions * rest)?
}

/// The angles `(steps + offset) * scale / periods`, in `dtype`.
pub(super) fn in_float64(
    [steps, offset]: [&Array; 2],
    (periods, scale): (&Array, f64),
    dtype: DType,
) -> Result<Array> {
    let wide = |a: &Array| ops::astype(a, DType::F64);
    let turns = ((wide(steps)? + wide(offset)?)? * ((scale / TAU) / wide(periods)?)?)?;
    ops::astype(&((&turns - ops::round(&turns, 0)?)? * TAU)?, dtype)
}
