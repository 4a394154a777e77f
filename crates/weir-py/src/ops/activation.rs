//! The activations that `weir.nn` takes from the engine.

use crate::array::ArrayArg;
use crate::error::{Error, Result};
use weir::ops::{self, Activation};

fn named(name: &str) -> Result<Activation> {
    Ok(match name {
        "gelu" => Activation::Gelu,
        "gelu_approx" => Activation::GeluTanh,
        "gelu_fast_approx" => Activation::GeluSigmoid,
        "silu" => Activation::Silu,
        "mish" => Activation::Mish,
        "hardswish" => Activation::Hardswish,
        "softsign" => Activation::Softsign,
        _ => return Err(Error::value(format!("There is no activation '{name}'."))),
    })
}

functions! {
    /// Applies the function of this name in `weir.nn`.
    fn _activate(name: &str, x: ArrayArg) [name, x] = ops::activate(named(name)?, &x);
}
