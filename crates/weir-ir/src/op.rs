//! Operations on elements, with the meaning that every back end gives them.
//!
//! Each op rounds to its dtype; the 16-bit floats compute in `f32` and round once. No two ops
//! contract into an FMA. Integers wrap. Complex numbers are ordered by real part, then imaginary.

use crate::DType;

/// An op on one element. "Float" ops take the four real floats; "inexact" ones complex too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    // Every dtype but bool.
    /// Complex gives `F32`.
    Abs,
    Neg,
    /// -1, 0 or 1, and 0 for NaN. Complex gives `z / |z|`, or 0.
    Sign,
    /// Logical on bool, bitwise on integers.
    Not,
    // Float.
    Floor,
    Ceil,
    /// Ties go to even.
    Round,
    Trunc,
    Expm1,
    Erf,
    ErfInv,
    /// The standard normal distribution function. Its error is small beside 1, but in `f32` not
    /// beside a value that is far in the lower tail.
    NormalCdf,
    /// Its derivative.
    NormalPdf,
    Sigmoid,
    // Inexact.
    Sqrt,
    Rsqrt,
    Exp,
    Log,
    Log2,
    Log10,
    Log1p,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,
    // Complex.
    Conj,
    Real,
    Imag,
}

impl UnaryOp {
    pub fn result(self, input: DType) -> DType {
        match (self, input) {
            (UnaryOp::Abs | UnaryOp::Real | UnaryOp::Imag, DType::C64) => DType::F32,
            _ => input,
        }
    }
}

/// An op on two elements of one dtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    // Every dtype but bool.
    Add,
    Sub,
    Mul,
    /// A negative integer exponent gives 0.
    Pow,
    /// NaN if either is; the second on a tie.
    Max,
    /// NaN if either is; the second on a tie.
    Min,
    /// Inexact.
    Div,
    /// Inexact: `Mul`, but a first operand of zero stays zero, whatever the second is.
    XMulY,
    /// Inexact: `Div`, but a first operand of zero stays zero, whatever the second is.
    XDivY,
    /// Integers: rounds down, and gives 0 for a zero divisor.
    FloorDiv,
    /// Integers and floats: has the divisor's sign. An integer zero divisor gives the dividend.
    Rem,
    // Float.
    Atan2,
    LogAddExp,
    // Every dtype; the result is bool.
    Eq,
    Ne,
    Lt,
    Le,
    // Bool and integers.
    And,
    Or,
    Xor,
    // Integers. A count outside the width shifts every bit out.
    Shl,
    Shr,
    /// Two `F32` parts give a `C64`.
    Complex,
}

impl BinaryOp {
    pub fn result(self, input: DType) -> DType {
        match self {
            BinaryOp::Eq | BinaryOp::Ne | BinaryOp::Lt | BinaryOp::Le => DType::Bool,
            BinaryOp::Complex => DType::C64,
            _ => input,
        }
    }
}

/// A reduction. It keeps its dtype, and is never given a 16-bit float. Bool is given only `Max`
/// (any) and `Min` (all). `Max` and `Min` give NaN if any element is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceOp {
    Sum,
    Prod,
    Max,
    Min,
}

/// A running reduction, never given bool or a 16-bit float.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScanOp {
    Sum,
    Prod,
    Max,
    Min,
    /// Real floats only.
    LogAddExp,
}

/// How a scatter combines an update with what is there. Bool is given `Assign`, `Max` and `Min`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScatterOp {
    /// The last update to a place wins.
    Assign,
    Add,
    Mul,
    Max,
    Min,
}

/// Threefry-2x32 with 20 rounds (Salmon et al., 2011). The key's high half is its first word.
#[inline(always)]
pub fn threefry(key: u64, counter: [u32; 2]) -> [u32; 2] {
    const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    let (first, second) = ((key >> 32) as u32, key as u32);
    let keys = [first, second, first ^ second ^ 0x1BD1_1BDA];
    let (mut x, mut y) = (counter[0].wrapping_add(first), counter[1].wrapping_add(second));
    for group in 0..5 {
        for rotation in ROTATIONS[group % 2] {
            x = x.wrapping_add(y);
            y = y.rotate_left(rotation) ^ x;
        }
        x = x.wrapping_add(keys[(group + 1) % 3]);
        y = y.wrapping_add(keys[(group + 2) % 3]).wrapping_add(group as u32 + 1);
    }
    [x, y]
}

/// Word `index` of a draw of `count` words. Word `i` of the first half shares a block with word
/// `i` of the second; an odd count pairs its middle word with counter 0.
#[inline(always)]
pub fn random_word(key: u64, index: u32, count: u32) -> u32 {
    let half = count - count / 2;
    let in_first_half = index < half;
    let low = if in_first_half { index } else { index - half };
    let high = low.wrapping_add(half);
    let [x, y] = threefry(key, [low, if high < count { high } else { 0 }]);
    if in_first_half { x } else { y }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threefry_gives_the_published_answers() {
        assert_eq!(threefry(0, [0, 0]), [0x6b20_0159, 0x99ba_4efe]);
        assert_eq!(threefry(u64::MAX, [u32::MAX; 2]), [0x1cb9_96fc, 0xbb00_2be7]);
    }
}
