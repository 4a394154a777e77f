//! Loops that do two cheap `f32` ops in a row. Such an op costs less than storing its result, so a
//! pair takes about as long as one. Each still rounds.

use super::Loop;
use crate::number::Number;
use crate::simd::vectorized;
use weir_ir::BinaryOp;

/// An op on the value so far and one more operand.
#[derive(Clone, Copy)]
pub struct Link {
    pub op: BinaryOp,
    /// Whether the operand comes first.
    pub swapped: bool,
    /// Whether the operand is one element that stands for all.
    pub scalar: bool,
}

const ADD: u8 = 0;
const MULTIPLY: u8 = 1;
const SUBTRACT: u8 = 2;
const SUBTRACT_FROM: u8 = 3;
const LARGER: u8 = 4;
const SMALLER: u8 = 5;
/// These two take the operand first, which decides a tie between the zeros.
const RAISE: u8 = 6;
const LOWER: u8 = 7;

/// The loop for `second(first(a, b), c)`, if there is one.
pub fn pair(first: Link, second: Link) -> Option<Loop> {
    fn after<const FIRST: u8, const SCALAR: bool>(second: Link) -> Option<Loop> {
        Some(match (second.op, second.swapped, second.scalar) {
            (BinaryOp::Add, _, false) => run::<FIRST, SCALAR, ADD, false>,
            (BinaryOp::Add, _, true) => run::<FIRST, SCALAR, ADD, true>,
            (BinaryOp::Mul, _, false) => run::<FIRST, SCALAR, MULTIPLY, false>,
            (BinaryOp::Mul, _, true) => run::<FIRST, SCALAR, MULTIPLY, true>,
            (BinaryOp::Sub, false, false) => run::<FIRST, SCALAR, SUBTRACT, false>,
            (BinaryOp::Sub, true, false) => run::<FIRST, SCALAR, SUBTRACT_FROM, false>,
            (BinaryOp::Sub, true, true) => run::<FIRST, SCALAR, SUBTRACT_FROM, true>,
            (BinaryOp::Max, false, true) => run::<FIRST, SCALAR, LARGER, true>,
            _ => return None,
        })
    }
    match (first.op, first.swapped, first.scalar) {
        (BinaryOp::Add, _, false) => after::<ADD, false>(second),
        (BinaryOp::Add, _, true) => after::<ADD, true>(second),
        (BinaryOp::Mul, _, false) => after::<MULTIPLY, false>(second),
        (BinaryOp::Mul, _, true) => after::<MULTIPLY, true>(second),
        (BinaryOp::Sub, false, false) => after::<SUBTRACT, false>(second),
        (BinaryOp::Sub, true, true) => after::<SUBTRACT_FROM, true>(second),
        (BinaryOp::Max, swapped, true) => match (second.op, second.swapped, second.scalar) {
            (BinaryOp::Min, false, true) if !swapped => Some(run::<LARGER, true, SMALLER, true>),
            (BinaryOp::Min, true, true) if swapped => Some(run::<RAISE, true, LOWER, true>),
            _ => None,
        },
        _ => None,
    }
}

#[inline(always)]
fn apply<const OP: u8>(value: f32, operand: f32) -> f32 {
    match OP {
        ADD => value + operand,
        MULTIPLY => value * operand,
        SUBTRACT => value - operand,
        SUBTRACT_FROM => operand - value,
        LARGER => value.larger(operand),
        SMALLER => value.smaller(operand),
        RAISE => operand.larger(value),
        _ => operand.smaller(value),
    }
}

unsafe fn run<const FIRST: u8, const B_SCALAR: bool, const SECOND: u8, const C_SCALAR: bool>(
    out: *mut u8,
    a: *const u8,
    b: *const u8,
    c: *const u8,
    count: usize,
) {
    let (out, [a, b, c]) = (out.cast::<f32>(), [a, b, c].map(<*const u8>::cast::<f32>));
    vectorized(
        #[inline(always)]
        // SAFETY: the contract of `Loop`.
        move || unsafe {
            let (first_b, first_c) = (*b, *c);
            for index in 0..count {
                let b = if B_SCALAR { first_b } else { *b.add(index) };
                let c = if C_SCALAR { first_c } else { *c.add(index) };
                *out.add(index) = apply::<SECOND>(apply::<FIRST>(*a.add(index), b), c);
            }
        },
    );
}
