//! Elementary functions. Those without branches or calls vectorize in any loop that uses them.
//!
//! None calls the system's math library, so all have the same bits everywhere.

pub mod complex;
pub mod double;
mod double_double;
pub mod single;

/// Defines `polynomial(x, coefficients)`, lowest power first, for one float type.
macro_rules! polynomial {
    ($float:ty) => {
        #[inline(always)]
        fn polynomial<const N: usize>(x: $float, coefficients: [$float; N]) -> $float {
            let mut sum = coefficients[N - 1];
            let mut power = N - 1;
            while power > 0 {
                power -= 1;
                sum = sum.mul_add(x, coefficients[power]);
            }
            sum
        }
    };
}
use polynomial;

/// The standard normal density at 0.
pub const NORMAL_PEAK: f64 =
    std::f64::consts::FRAC_2_SQRT_PI * std::f64::consts::FRAC_1_SQRT_2 / 2.0;

/// Defines the functions that read the same in either float type, from its `exp`, `split_exp` and
/// `log`.
macro_rules! common_functions {
    ($float:ty) => {
        #[inline(always)]
        pub fn sigmoid(x: $float) -> $float {
            let small = exp(-x.abs());
            (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
        }

        #[inline(always)]
        pub fn log_add_exp(a: $float, b: $float) -> $float {
            // Equal infinities have no difference.
            let gap = if a == b { 0.0 } else { (a - b).abs() };
            (if a > b { a } else { b }) + log1p(exp(-gap))
        }

        /// Gives the remainder of a truncating division by `b` the sign of `b`.
        #[inline(always)]
        pub fn floored_remainder(rest: $float, b: $float) -> $float {
            if rest != 0.0 && (rest < 0.0) != (b < 0.0) { rest + b } else { rest }
        }

        #[inline(always)]
        pub fn sign(x: $float) -> $float {
            (i32::from(x > 0.0) - i32::from(x < 0.0)) as $float
        }

        #[inline(always)]
        pub fn log1p(x: $float) -> $float {
            let sum = 1.0 + x;
            // What rounding took from the sum, times the slope there.
            let result = log(sum) + (x - (sum - 1.0)) / sum;
            let result = if sum == 0.0 { <$float>::NEG_INFINITY } else { result };
            if sum == 1.0 || x == <$float>::INFINITY { x } else { result }
        }

        #[inline(always)]
        pub fn tanh(x: $float) -> $float {
            let twice = (x + x).abs();
            let (scale, rest) = split_exp(if twice > 40.0 { 40.0 } else { twice }, 0.0);
            let grown = scale.mul_add(rest, scale - 1.0);
            (grown / (grown + 2.0)).copysign(x)
        }

        #[inline(always)]
        pub fn asinh(x: $float) -> $float {
            let (size, square) = (x.abs(), x * x);
            let near = size + square / (1.0 + (1.0 + square).sqrt());
            log1p_or_doubled(size > 1e9, size, near).copysign(x)
        }

        #[inline(always)]
        pub fn acosh(x: $float) -> $float {
            let above = x - 1.0;
            let result = log1p_or_doubled(x > 1e9, x, above + (above * (x + 1.0)).sqrt());
            if x < 1.0 { <$float>::NAN } else { result }
        }

        /// `log(2 * far)` if `is_far`, where a square could overflow; else `log1p(near)`.
        #[inline(always)]
        fn log1p_or_doubled(is_far: bool, far: $float, near: $float) -> $float {
            log1p(if is_far { far - 1.0 } else { near }) + if is_far { LN_2 } else { 0.0 }
        }

        #[inline(always)]
        pub fn atanh(x: $float) -> $float {
            let size = x.abs();
            (0.5 * log1p((size + size) / (1.0 - size))).copysign(x)
        }

        #[inline(always)]
        fn clamp(x: $float, low: $float, high: $float) -> $float {
            let x = if low > x { low } else { x };
            if high < x { high } else { x }
        }

        /// `result` for a positive finite `x`, and what every logarithm gives elsewhere.
        #[inline(always)]
        fn log_edges(x: $float, result: $float) -> $float {
            let result = if x < <$float>::INFINITY { result } else { x };
            let result = if x < 0.0 { <$float>::NAN } else { result };
            if x == 0.0 { <$float>::NEG_INFINITY } else { result }
        }
    };
}
use common_functions;
