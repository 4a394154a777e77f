//! Arrays for machine learning, with level memory and the same bits every time.
//!
//! Ops record work and return at once. The work runs when a value is read, or when enough of it
//! has gathered, so a loop needs no call to [`eval`].
//!
//! ```
//! use weir::Array;
//!
//! let x = Array::from_slice(&[1.0f32, 2.0, 3.0], &[3])?;
//! let slopes = weir::grad(|x| (&x[0] * &x[0] + &x[0])?.sum(None, false), &[x])?;
//! assert_eq!(slopes[0].to_string(), "array([3, 5, 7], dtype=float32)");
//! # Ok::<(), weir::Error>(())
//! ```
//!
//! | To | See |
//! | --- | --- |
//! | Compute | The methods of [`Array`], and [`ops`], [`linalg`], [`fft`] and [`fast`], under MLX's names |
//! | Write arithmetic | [`ops::Operand`]: operators give a [`Result`], and take one |
//! | Differentiate, batch, compile and loop | [`transforms`] |
//! | Give a function a derivative of your own | [`transforms::CustomFunction`] |
//! | Train a network | `examples/fit.rs` fits a curve, and `examples/text.rs` a language model |
//!
//! Add the crate to a project with `cargo add weir --git URL`, and build with `--release`.
//!
//! # Cargo features
//!
//! `cuda` runs on NVIDIA's GPUs, and `wgpu` on others through Vulkan or Metal. Both are on by
//! default. With `--no-default-features` only the CPU's back end is built, and without
//! the feature `factorizations`, which most of [`linalg`] needs.

#![warn(clippy::disallowed_methods)]

mod array;
mod composite;
pub mod device;
mod display;
pub mod distributed;
pub mod fast;
pub mod fft;
pub mod files;
mod host;
pub mod linalg;
pub mod memory;
mod methods;
pub mod ops;
mod primitive;
mod primitives;
pub mod quantization;
pub mod random;
pub mod transforms;
#[doc(hidden)]
pub mod update;

pub use array::{Array, async_eval, eval};
pub use device::{Device, synchronize};
pub use host::Element;
pub use transforms::{grad, jvp, scan, value_and_grad, vjp, vmap, while_loop};
pub use weir_ir::{DType, Error, Kind, Result, Scalar};

/// What the language bindings and the project's tests need. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::composite::composite;
    pub use crate::display::{six_digits, to_text};
    pub use crate::update;
    pub use weir_ir::{invalid, shape};
    pub use weir_runtime::{
        Export, Heap, HostHooks, HostView, Layouts, set_host_hooks, shut_down, testing,
    };
    pub use weir_runtime::{Holder, memory_holders, profile, sites, start_profile, stop_profile};
    pub use weir_runtime::{Stretch, Variable};
}
