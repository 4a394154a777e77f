//! Random numbers, with the bits that MLX gives for the same key.
//!
//! A key is a uint32 array `[high, low]`. A draw without one takes the next key of its thread.

mod discrete;
mod keys;
mod real;

pub use discrete::{Draws, bernoulli, categorical, permutation, randint, shuffle};
pub(crate) use keys::Snapshot;
pub use keys::{key, seed, set_state, split, state};
pub use real::{gumbel, laplace, multivariate_normal, normal, truncated_normal, uniform};
