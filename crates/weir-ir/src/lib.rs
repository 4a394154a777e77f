//! The vocabulary that weir's stages share: what is recorded ([`Prim`]), what is launched
//! ([`kernel`]), and what a device must offer ([`backend`]).

pub mod attention;
pub mod backend;
pub mod collective;
pub mod convolution;
pub mod custom;
mod describe;
mod dtype;
mod error;
mod fused;
pub mod kernel;
pub mod launcher;
pub mod linalg;
mod op;
mod operand;
mod prim;
pub mod quantized;
pub mod rewrite;
mod scalar;
pub mod shape;
mod target;

pub use dtype::{DType, Kind};
pub use error::{Error, Fault, Lookup, Result};
pub use op::{BinaryOp, ReduceOp, ScanOp, ScatterOp, UnaryOp, random_word, threefry};
pub use prim::{Guard, Prim};
pub use scalar::Scalar;
pub use shape::{Shape, Strides};
pub use target::{RowTiling, Target};
