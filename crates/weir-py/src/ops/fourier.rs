//! `weir.core.fft`.

use super::count;
use super::shape::padding;
use crate::args::{Error, Ints, Result, ShapeArg};
use crate::array::{ArrayArg, ArrayLike};
use weir::fft::{Framing, Norm};
use weir::{Array, DType, ops};

type Transform = fn(&Array, Option<&[usize]>, Option<&[isize]>, Norm) -> weir::Result<Array>;

fn scaling(norm: &str) -> Result<Norm> {
    match norm {
        "backward" => Ok(Norm::Backward),
        "ortho" => Ok(Norm::Ortho),
        "forward" => Ok(Norm::Forward),
        _ => Err(Error::value(format!(
            "[fft] The norm is 'backward', 'ortho' or 'forward', not '{norm}'."
        ))),
    }
}

fn along(
    transform: Transform,
    a: &Array,
    n: Option<isize>,
    axis: isize,
    norm: &str,
) -> Result<Array> {
    let lengths = n.map(|n| count("fft", "n", n)).transpose()?;
    Ok(transform(a, lengths.as_ref().map(std::slice::from_ref), Some(&[axis]), scaling(norm)?)?)
}

fn last_two() -> Option<Ints> {
    Some(Ints([-2, -1].into_iter().collect()))
}

/// A frame's length, its hop and its window, with the defaults filled in.
fn frame(
    name: &str,
    n_fft: isize,
    hop_length: Option<isize>,
    win_length: Option<isize>,
    window: Option<ArrayArg>,
) -> Result<(usize, usize, Array)> {
    let window = match window {
        Some(window) => window.0,
        None => ops::ones(&[count(name, "win_length", win_length.unwrap_or(n_fft))?], DType::F32)?,
    };
    let length = count(name, "n_fft", n_fft)?;
    Ok((length, count(name, "hop_length", hop_length.unwrap_or(n_fft / 4))?, window))
}

functions! {
    /// The Fourier transform of an axis, which is first cut or padded to length `n`.
    fn fft(a: ArrayArg, n: Option<isize>, axis: isize, norm: &str)
        [a, n = None, axis = -1, norm = "backward"] = along(weir::fft::fftn, &a, n, axis, norm);
    /// Like `fft` on several axes, by default the last two, where the signal has the shape `s`.
    fn fft2(a: ArrayArg, s: Option<ShapeArg>, axes: Option<Ints>, norm: &str)
        [a, s = None, axes = last_two(), norm = "backward"] =
        weir::fft::fftn(&a, s.as_deref(), axes.as_deref(), scaling(norm)?);
    /// Like `fft` on several axes, by default all, where the signal has the shape `s`.
    fn fftn(a: ArrayArg, s: Option<ShapeArg>, axes: Option<Ints>, norm: &str)
        [a, s = None, axes = None, norm = "backward"] =
        weir::fft::fftn(&a, s.as_deref(), axes.as_deref(), scaling(norm)?);
    /// Undoes `fft`.
    fn ifft(a: ArrayArg, n: Option<isize>, axis: isize, norm: &str)
        [a, n = None, axis = -1, norm = "backward"] = along(weir::fft::ifftn, &a, n, axis, norm);
    /// Like `ifft` on several axes, by default the last two, where the signal has the shape `s`.
    fn ifft2(a: ArrayArg, s: Option<ShapeArg>, axes: Option<Ints>, norm: &str)
        [a, s = None, axes = last_two(), norm = "backward"] =
        weir::fft::ifftn(&a, s.as_deref(), axes.as_deref(), scaling(norm)?);
    /// Like `ifft` on several axes, by default all, where the signal has the shape `s`.
    fn ifftn(a: ArrayArg, s: Option<ShapeArg>, axes: Option<Ints>, norm: &str)
        [a, s = None, axes = None, norm = "backward"] =
        weir::fft::ifftn(&a, s.as_deref(), axes.as_deref(), scaling(norm)?);
    /// Like `fft` for a real signal, without the negative frequencies.
    fn rfft(a: ArrayArg, n: Option<isize>, axis: isize, norm: &str)
        [a, n = None, axis = -1, norm = "backward"] = along(weir::fft::rfftn, &a, n, axis, norm);
    /// Like `rfft` on several axes, by default the last two, where the signal has the shape `s`.
    fn rfft2(a: ArrayArg, s: Option<ShapeArg>, axes: Option<Ints>, norm: &str)
        [a, s = None, axes = last_two(), norm = "backward"] =
        weir::fft::rfftn(&a, s.as_deref(), axes.as_deref(), scaling(norm)?);
    /// Like `rfft` on several axes, by default all, where the signal has the shape `s`.
    fn rfftn(a: ArrayArg, s: Option<ShapeArg>, axes: Option<Ints>, norm: &str)
        [a, s = None, axes = None, norm = "backward"] =
        weir::fft::rfftn(&a, s.as_deref(), axes.as_deref(), scaling(norm)?);
    /// Undoes `rfft`. The signal's length `n` is even by default.
    fn irfft(a: ArrayArg, n: Option<isize>, axis: isize, norm: &str)
        [a, n = None, axis = -1, norm = "backward"] = along(weir::fft::irfftn, &a, n, axis, norm);
    /// Like `irfft` on several axes, by default the last two, where the signal has the shape `s`.
    fn irfft2(a: ArrayArg, s: Option<ShapeArg>, axes: Option<Ints>, norm: &str)
        [a, s = None, axes = last_two(), norm = "backward"] =
        weir::fft::irfftn(&a, s.as_deref(), axes.as_deref(), scaling(norm)?);
    /// Like `irfft` on several axes, by default all, where the signal has the shape `s`.
    fn irfftn(a: ArrayArg, s: Option<ShapeArg>, axes: Option<Ints>, norm: &str)
        [a, s = None, axes = None, norm = "backward"] =
        weir::fft::irfftn(&a, s.as_deref(), axes.as_deref(), scaling(norm)?);
    /// The frequency of each element that `fft` gives for `n` samples that lie `d` apart.
    fn fftfreq(n: isize, d: f64) [n, d = 1.0] = weir::fft::fftfreq(count("fftfreq", "n", n)?, d);
    /// Like `fftfreq`, for `rfft`.
    fn rfftfreq(n: isize, d: f64) [n, d = 1.0] = weir::fft::rfftfreq(count("rfftfreq", "n", n)?, d);
    /// Rolls frequency 0 to the middle of the axes, by default all.
    fn fftshift(a: ArrayArg, axes: Option<Ints>) [a, axes = None] = weir::fft::fftshift(&a, axes.as_deref());
    /// Undoes `fftshift`.
    fn ifftshift(a: ArrayArg, axes: Option<Ints>) [a, axes = None] = weir::fft::ifftshift(&a, axes.as_deref());
    /// The spectra of frames of the last axis, as `[..., frequencies, frames]`. By default the hop
    /// is a quarter of a frame, the window is flat, and a real signal gives one side only.
    fn stft(
        x: ArrayArg, n_fft: isize, hop_length: Option<isize>, win_length: Option<isize>,
        window: Option<ArrayArg>, center: bool, pad_mode: &str, norm: &str, onesided: Option<bool>
    ) [
        x, n_fft = 2048, hop_length = None, win_length = None, window = None, center = true,
        pad_mode = "reflect", norm = "backward", onesided = None
    ] = {
        let (length, hop, window) = frame("stft", n_fft, hop_length, win_length, window)?;
        let onesided = onesided.unwrap_or(x.dtype() != DType::C64);
        let framing = Framing { length, hop, window, center, onesided, norm: scaling(norm)? };
        weir::fft::stft(&x, &framing, &padding(pad_mode, ArrayLike::Scalar(0.into()), x.dtype())?)
    };
    /// Undoes `stft` for a real signal, and cuts or pads it to `length` if that is given.
    fn istft(
        stft_matrix: ArrayArg, n_fft: Option<isize>, hop_length: Option<isize>,
        win_length: Option<isize>, window: Option<ArrayArg>, center: bool, norm: &str,
        onesided: Option<bool>, length: Option<isize>
    ) [
        stft_matrix, n_fft = None, hop_length = None, win_length = None, window = None,
        center = true, norm = "backward", onesided = None, length = None
    ] = {
        let samples = length.map(|length| count("istft", "length", length)).transpose()?;
        let bins = stft_matrix.shape().iter().nth_back(1).map_or(1, |&bins| bins as isize);
        let onesided = onesided.unwrap_or(true);
        let n_fft = n_fft.unwrap_or(if onesided { 2 * (bins - 1) } else { bins });
        let (length, hop, window) = frame("istft", n_fft, hop_length, win_length, window)?;
        let framing = Framing { length, hop, window, center, onesided, norm: scaling(norm)? };
        weir::fft::istft(&stft_matrix, &framing, samples)
    };
}
