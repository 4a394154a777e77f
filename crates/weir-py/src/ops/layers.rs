//! The activations and norms that `weir.nn` takes from the engine.

use crate::array::ArrayArg;
use crate::error::{Error, Result};
use weir::fast::{Groups, channel_norm};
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
    /// A batch, instance or group norm, and each channel's mean, scaled variance and scale.
    fn _channel_norm(
        x: ArrayArg, weight: Option<ArrayArg>, bias: Option<ArrayArg>, eps: f64, axes: usize,
        channels: usize, interleaved: bool
    ) [x, weight, bias, eps, axes, channels = 1, interleaved = false] = {
        let affine = match (weight.as_deref(), bias.as_deref()) {
            (Some(weight), Some(bias)) => Some([weight, bias]),
            (None, None) => None,
            _ => return Err(Error::type_("[norm] Takes a weight and a bias, or neither.")),
        };
        channel_norm(&x, affine, Groups { axes, channels, interleaved }, eps).map(Vec::from)
    };
}
