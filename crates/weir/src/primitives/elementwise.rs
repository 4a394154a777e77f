//! Primitives that work on each element alone. Their inputs broadcast.

use super::{Cotangents, Linear, adjoint, align_batches, bind_all, each_wanted, sum_over_tangents};
use crate::ops::{self, broadcast_pair, keep, negative, select, widen, xdivy, xmuly};
use crate::primitive::{Primitive, Saved, bind};
use crate::{Array, DType, Result, Scalar};
use std::f64::consts::{FRAC_2_SQRT_PI, LOG2_E, LOG10_E};
use weir_ir::{BinaryOp, Prim, Shape, UnaryOp, invalid};

/// Records `prim` at the shape that the inputs broadcast to.
fn record(name: &str, prim: Prim, inputs: &[&Array], dtype: DType) -> Result<Array> {
    let mut shape = Shape::from_slice(inputs[0].shape_to_broadcast());
    for input in &inputs[1..] {
        let other = input.shape_to_broadcast();
        if !other.is_empty() && other != &shape[..] {
            shape = broadcast_pair(name, &shape, other)?;
        }
    }
    Array::record(prim, &[], inputs, shape, dtype)
}

/// `(unit, sum)` with `a² + b² = unit² * sum`. Neither overflows or vanishes where the squares do.
fn sum_of_squares(a: &Array, b: &Array) -> Result<(Array, Array)> {
    let unit = ops::power_of_two_near(&ops::maximum(&ops::abs(a)?, &ops::abs(b)?)?)?;
    let sum = (ops::square(&(a / &unit)?)? + ops::square(&(b / &unit)?)?)?;
    Ok((unit, sum))
}

/// The weight of `own` in the softmax of the two. Equal infinities share it evenly.
fn softmax_of_pair(own: &Array, other: &Array) -> Result<Array> {
    let (own, other) = (widen(own)?, widen(other)?);
    let has_gap = ops::logical_or(&ops::not_equal(&own, &other)?, &ops::isfinite(&own)?)?;
    ops::sigmoid(&keep(&has_gap, &(own - other)?)?)
}

/// `a * b`, which is zero if either is. In a second derivative, both are tangents or cotangents.
fn product_of_tangents(a: &Array, b: &Array) -> Result<Array> {
    let is_harmless = ops::logical_or(b, &ops::isfinite(a)?)?;
    xmuly(&keep(&is_harmless, a)?, b)
}

/// The op, and its input's dtype.
#[derive(Clone, Copy)]
pub(crate) struct Unary(pub UnaryOp, pub DType);

impl Unary {
    /// The op of an array in that array's dtype.
    pub fn of(op: UnaryOp, x: &Array) -> Result<Array> {
        bind(Unary(op, x.dtype()), &[x])
    }

    /// `t` times the derivative at `input`, where the result is `y`.
    fn scale(self, input: &Array, y: &Array, t: &Array) -> Result<Array> {
        use UnaryOp::*;
        let x = || widen(input);
        let one_plus_square = || sum_of_squares(&x()?, &Array::scalar(1, y.dtype().accumulator()));
        // The root of a product could overflow, and takes the wrong branch for some complex
        // numbers.
        let over_roots = |a: Array, b: Array| xmuly(&xmuly(t, &ops::rsqrt(&a)?)?, &ops::rsqrt(&b)?);
        match self.0 {
            // Unlike `sign`, this direction has a derivative of its own.
            Abs if input.dtype() == DType::C64 => {
                xmuly(t, &xdivy(&ops::conjugate(input)?, &ops::abs(input)?)?)
            }
            Abs => t * ops::sign(input)?,
            Neg => -t,
            Expm1 => xmuly(t, &ops::exp(&x()?)?),
            Erf => xmuly(t, &(ops::exp(&(-ops::square(&x()?)?)?)? * FRAC_2_SQRT_PI)?),
            ErfInv => xmuly(t, &(ops::exp(&ops::square(&ops::erfinv(&x()?)?)?)? / FRAC_2_SQRT_PI)?),
            NormalCdf => xmuly(t, &Unary::of(NormalPdf, &x()?)?),
            NormalPdf => xmuly(t, &xmuly(&Unary::of(NormalPdf, &x()?)?, &(-x()?)?)?),
            // In float32 this is within 2^-23 of the slope, and spares training an exponential.
            Tanh if self.saves_output() => xmuly(t, &(1.0 - ops::square(y)?)?),
            // `y * (1 - y)` and `1 - y²` lose every digit as `y` rounds to 1.
            Sigmoid => xmuly(t, &(ops::sigmoid(&x()?)? * ops::sigmoid(&(-x()?)?)?)?),
            Tanh => xdivy(t, &ops::square(&ops::cosh(&x()?)?)?),
            Sqrt => xdivy(t, &(y + y)?),
            Rsqrt => [y; 3].into_iter().try_fold((widen(t)? * -0.5)?, |t, y| xmuly(&t, y)),
            Exp => xmuly(t, y),
            Log => xdivy(t, input),
            Log2 => xdivy(&(widen(t)? * LOG2_E)?, input),
            Log10 => xdivy(&(widen(t)? * LOG10_E)?, input),
            Log1p => xdivy(t, &(1.0 + x()?)?),
            Sin => xmuly(t, &ops::cos(&x()?)?),
            Cos => negative(&xmuly(t, &ops::sin(&x()?)?)?),
            Tan => xmuly(t, &(1.0 + ops::square(&widen(y)?)?)?),
            Asin => over_roots((1.0 - x()?)?, (1.0 + x()?)?),
            Acos => negative(&over_roots((1.0 - x()?)?, (1.0 + x()?)?)?),
            Atan => {
                let (unit, sum) = one_plus_square()?;
                [&sum, &unit, &unit].into_iter().try_fold(t.clone(), |t, part| xdivy(&t, part))
            }
            Sinh => xmuly(t, &ops::cosh(&x()?)?),
            Cosh => xmuly(t, &ops::sinh(&x()?)?),
            Asinh => {
                let (unit, sum) = one_plus_square()?;
                xdivy(&xdivy(t, &ops::sqrt(&sum)?)?, &unit)
            }
            Acosh => over_roots((x()? - 1.0)?, (x()? + 1.0)?),
            Atanh => xdivy(&xdivy(t, &(1.0 - x()?)?)?, &(1.0 + x()?)?),
            Conj => ops::conjugate(t),
            Real => Ok(t.clone()),
            Imag => t * Array::scalar(Scalar::Complex(0.0, -1.0), DType::C64),
            Sign | Not | Floor | Ceil | Round | Trunc => ops::zeros_like(t),
        }
    }
}

impl Primitive for Unary {
    fn takes_integers(&self) -> bool {
        true
    }

    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        record("", Prim::Unary(self.0), inputs, self.0.result(inputs[0].dtype()))
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        let scale = |t: &Array| self.scale(&saved.inputs[0], saved.output, t);
        each_wanted(wanted, |_| adjoint(cotangent, scale))
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        sum_over_tangents(tangents, |_, t| self.scale(&saved.inputs[0], saved.output, t))
    }

    fn batch(&self, inputs: &[Array], _batched: &[bool]) -> Result<Array> {
        bind_all(*self, inputs)
    }

    fn saves_input(&self, _index: usize, _wanted: &[bool]) -> bool {
        use UnaryOp::*;
        !self.saves_output() && !matches!(self.0, Neg | Conj | Real | Imag)
    }

    fn saves_output(&self) -> bool {
        use UnaryOp::*;
        matches!((self.0, self.1), (Sqrt | Rsqrt | Exp | Tan, _) | (Tanh, DType::F32 | DType::C64))
    }

    fn is_differentiable(&self) -> bool {
        use UnaryOp::*;
        !matches!(self.0, Sign | Not | Floor | Ceil | Round | Trunc)
    }
}

/// Both inputs have one dtype. The name is for errors.
#[derive(Clone, Copy)]
pub(crate) struct Binary(pub BinaryOp, pub &'static str);

impl Binary {
    /// `t` times the derivative by input number `index`.
    fn scale(self, inputs: &[Array], index: usize, t: &Array) -> Result<Array> {
        use BinaryOp::*;
        let (a, b) = (&inputs[0], &inputs[1]);
        let (own, other) = (&inputs[index], &inputs[1 - index]);
        match (self.0, index) {
            (Add, _) | (Sub | Rem | Complex, 0) => Ok(t.clone()),
            (Sub, _) => -t,
            (Mul, _) | (XMulY, 0) => xmuly(t, other),
            (XMulY, _) => product_of_tangents(a, t),
            (Div | XDivY, 0) => xdivy(t, b),
            (Div, _) => negative(&xdivy(&xmuly(t, &(widen(a)? / b)?)?, b)?),
            (XDivY, _) => negative(&xdivy(&product_of_tangents(&xdivy(&widen(a)?, b)?, t)?, b)?),
            (Pow, 0) => {
                let b = widen(b)?;
                xmuly(t, &xmuly(&b, &ops::power(a, &(&b - 1i64)?)?)?)
            }
            (Pow, _) if !t.dtype().is_inexact() => Err(invalid!(
                "[power] The derivative by an integer exponent is no integer. Cast it to a float."
            )),
            (Pow, _) => {
                // As in PyTorch, the slope of `0 ** b` is 0 at `b = 0` too.
                let a = ops::astype(a, ops::inexact(a.dtype()).accumulator())?;
                let has_slope = ops::logical_or(&a, b)?;
                xmuly(t, &xmuly(&ops::power(&a, b)?, &keep(&has_slope, &ops::log(&a)?)?)?)
            }
            (Max, 0) => keep(&ops::less(b, a)?, t),
            (Max, _) => keep(&ops::less_equal(a, b)?, t),
            (Min, 0) => keep(&ops::less(a, b)?, t),
            (Min, _) => keep(&ops::less_equal(b, a)?, t),
            (Rem, _) => negative(&xmuly(t, &ops::floor_divide(&widen(a)?, b)?)?),
            (Atan2, _) => {
                let (unit, sum) = sum_of_squares(&widen(a)?, &widen(b)?)?;
                let slope = xdivy(&(ops::finite_or_zero(other)? / &unit)?, &sum)?;
                let scaled = xdivy(&xmuly(t, &slope)?, &unit)?;
                if index == 0 { Ok(scaled) } else { -scaled }
            }
            (LogAddExp, _) => xmuly(t, &softmax_of_pair(own, other)?),
            (Shl, 0) => t * ops::left_shift(&Array::scalar(1, b.dtype()), b)?,
            (Complex, _) => t * Array::scalar(Scalar::Complex(0.0, 1.0), DType::C64),
            (FloorDiv | Eq | Ne | Lt | Le | And | Or | Xor | Shl | Shr, _) => ops::zeros_like(t),
        }
    }
}

impl Primitive for Binary {
    fn takes_integers(&self) -> bool {
        true
    }

    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        record(self.1, Prim::Binary(self.0), inputs, self.0.result(inputs[0].dtype()))
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        each_wanted(wanted, |index| adjoint(cotangent, |t| self.scale(saved.inputs, index, t)))
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        sum_over_tangents(tangents, |index, t| self.scale(saved.inputs, index, t))
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        bind_all(*self, &align_batches(inputs, batched)?)
    }

    fn saves_input(&self, index: usize, wanted: &[bool]) -> bool {
        match self.0 {
            BinaryOp::Add | BinaryOp::Sub | BinaryOp::Complex => false,
            BinaryOp::Mul | BinaryOp::XMulY => wanted[1 - index],
            BinaryOp::Div | BinaryOp::XDivY => index == 1 || wanted[1],
            BinaryOp::Rem => wanted[1],
            _ => true,
        }
    }
}

/// Inputs: a bool condition, the value where it holds, the value elsewhere.
#[derive(Clone, Copy)]
pub(crate) struct Select;

impl Primitive for Select {
    fn takes_integers(&self) -> bool {
        true
    }

    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        record("where", Prim::Select, inputs, inputs[1].dtype())
    }

    fn vjp(&self, saved: &Saved, cotangent: &Array, wanted: &[bool]) -> Cotangents {
        let (condition, zero) = (&saved.inputs[0], Array::scalar(0, cotangent.dtype()));
        each_wanted(wanted, |index| match index {
            1 => select(condition, cotangent, &zero),
            _ => select(condition, &zero, cotangent),
        })
    }

    fn jvp(&self, saved: &Saved, tangents: &[Option<Array>]) -> Result<Option<Array>> {
        let zero = Array::scalar(0, saved.output.dtype());
        let [holds, fails] = [1, 2].map(|index| tangents[index].as_ref().unwrap_or(&zero));
        select(&saved.inputs[0], holds, fails).map(Some)
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        bind_all(Select, &align_batches(inputs, batched)?)
    }

    fn saves_input(&self, index: usize, _wanted: &[bool]) -> bool {
        index == 0
    }
}

/// The same numbers in a new node.
#[derive(Clone, Copy)]
pub(crate) enum Convert {
    /// To its own dtype, it makes a contiguous copy.
    Cast(DType),
    Alias,
    /// An alias that is given to a function with custom rules.
    CustomArgument,
}

impl Linear for Convert {
    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        match *self {
            Convert::Cast(dtype) => record("", Prim::Cast, inputs, dtype),
            Convert::Alias | Convert::CustomArgument => {
                record("", Prim::Reshape, inputs, inputs[0].dtype())
            }
        }
    }

    fn transpose(&self, _inputs: &[Array], cotangent: &Array, _wanted: &[bool]) -> Cotangents {
        Ok(vec![Some(cotangent.clone())])
    }

    fn batch(&self, inputs: &[Array], _batched: &[bool]) -> Result<Array> {
        bind(*self, &[&inputs[0]])
    }
}

/// The primitives that no derivative passes through.
#[derive(Clone, Copy)]
pub(crate) enum Opaque {
    StopGradient,
    Bitcast(DType),
    /// Bytes as bools, which remember them for [`Opaque::BoolsAsBytes`].
    BytesAsBools,
    BoolsAsBytes,
    /// See [`Prim::RandomWord`].
    RandomWord,
}

impl Primitive for Opaque {
    fn lower(&self, inputs: &[&Array]) -> Result<Array> {
        match *self {
            Opaque::StopGradient => Ok(inputs[0].clone()),
            Opaque::Bitcast(dtype) => record("", Prim::Bitcast, inputs, dtype),
            Opaque::BytesAsBools => {
                let bools = record("", Prim::Cast, inputs, DType::Bool)?;
                bools.0.viewed_bytes().get_or_init(|| inputs[0].0.clone());
                Ok(bools)
            }
            Opaque::BoolsAsBytes => match inputs[0].0.viewed_bytes().get() {
                Some(bytes) => record("", Prim::Reshape, &[&Array(bytes.clone())], DType::U8),
                None => record("", Prim::Cast, inputs, DType::U8),
            },
            Opaque::RandomWord => record("random", Prim::RandomWord, inputs, DType::U32),
        }
    }

    fn vjp(&self, _saved: &Saved, _cotangent: &Array, wanted: &[bool]) -> Cotangents {
        Ok(vec![None; wanted.len()])
    }

    fn jvp(&self, _saved: &Saved, _tangents: &[Option<Array>]) -> Result<Option<Array>> {
        Ok(None)
    }

    fn batch(&self, inputs: &[Array], batched: &[bool]) -> Result<Array> {
        bind_all(*self, &align_batches(inputs, batched)?)
    }

    fn saves_input(&self, _index: usize, _wanted: &[bool]) -> bool {
        false
    }

    fn is_differentiable(&self) -> bool {
        false
    }
}
