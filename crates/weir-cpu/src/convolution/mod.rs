//! Convolutions, as implicit GEMMs or by Winograd's method.
//!
//! An implicit GEMM builds its im2col matrix a few rows at a time and never whole, as in Chetlur et
//! al., "cuDNN: Efficient Primitives for Deep Learning". [`implicit_gemm`] computes the output
//! (fprop) and the input's gradient (dgrad), and [`wgrad`] the weights' gradient. These are the
//! *direct* method. [`winograd`] is faster for 3 x 3 filters.
//!
//! The order in which an output or an input's gradient is summed follows from one image's geometry,
//! and never from the batch or the processor.
//!
//! | Term | Meaning |
//! | --- | --- |
//! | channels, features | One group's input channels, and its output channels |
//! | tap | A spatial position in the filter |
//! | place | A spatial position in one image of the batch |
//! | patch | The elements that the filter covers at one place: a row of the im2col matrix |
//! | source, destination | What is read and written: input and output, or for dgrad the reverse |

mod depthwise;
mod implicit_gemm;
mod loops;
mod phase;
mod wgrad;
mod winograd;

use crate::fused::Epilogue;
use crate::launch::{Prepared, undefined};
use crate::matmul::blas::Blas;
use crate::pool;
use loops::Loops;
use phase::Phase;
use weir_ir::Result;
use weir_ir::convolution::{Convolution, Convolve, Role};
use winograd::Transforms;

/// It has an epilogue only if it [`can_take_epilogue`].
pub fn prepare(kernel: Convolve, epilogue: Option<Epilogue>) -> Result<Box<dyn Prepared>> {
    let (blas, loops) = Blas::new(kernel.dtype)
        .zip(Loops::new(kernel.dtype))
        .ok_or_else(|| undefined("Convolve", kernel.dtype))?;
    let workers = pool::workers_for(kernel.convolution.multiply_adds() / blas.lanes);
    if let Some(epilogue) = epilogue {
        let direct = implicit_gemm::ImplicitGemm::new(kernel, blas, loops, workers);
        return Ok(Box::new(direct.with_epilogue(epilogue)));
    }
    let transforms =
        Transforms::new(kernel.dtype).filter(|_| winograd::pays(&kernel.convolution, &blas));
    Ok(match (kernel.convolution.result, transforms) {
        (Role::Weights, None) => Box::new(wgrad::Wgrad::new(kernel, blas, loops, workers)),
        (Role::Weights, Some(transforms)) => {
            let direct = wgrad::Wgrad::new(kernel.clone(), blas, loops, workers);
            Box::new(winograd::WinogradWgrad::new(kernel, blas, transforms, direct))
        }
        (_, None) => Box::new(implicit_gemm::ImplicitGemm::new(kernel, blas, loops, workers)),
        (_, Some(transforms)) => {
            let convolution = Convolution { batch: 1, ..kernel.convolution };
            let image = Convolve { convolution, operands: [0, 1], out: 2, ..kernel };
            let [direct, direct_image] = [kernel.clone(), image].map(|kernel| {
                Box::new(implicit_gemm::ImplicitGemm::new(kernel, blas, loops, workers)) as _
            });
            Box::new(winograd::Winograd::new(
                kernel,
                blas,
                transforms,
                direct,
                direct_image,
                workers,
            ))
        }
    })
}

/// Whether each element of the result is finished just once, by [`implicit_gemm`]. Winograd's method
/// may do an image again, by when an epilogue could have overwritten what it loads.
pub fn can_take_epilogue(&Convolve { ref convolution, dtype, .. }: &Convolve) -> bool {
    let reaches_all = || {
        let reached = Phase::backward(convolution).iter().map(Phase::place_count).sum::<usize>();
        reached == convolution.batch * convolution.places(Role::Input)
    };
    Blas::new(dtype).is_some_and(|blas| !winograd::pays(convolution, &blas))
        && (convolution.result == Role::Output || reaches_all())
}

/// The lanes that count where a choice decides the order of summation: those of the widest vectors,
/// on every processor.
fn virtual_lanes(blas: &Blas) -> usize {
    64 / blas.size
}

/// Whether each channel is a group of its own, so that vectors run across the groups.
fn is_depthwise(convolution: &Convolution) -> bool {
    convolution.groups > 1 && convolution.channels == 1 && convolution.features == 1
}

/// The size of the fewest even parts of `length` that are no longer than `most`, in whole `unit`s.
fn even_part(length: usize, most: usize, unit: usize) -> usize {
    length.div_ceil(length.div_ceil(most)).next_multiple_of(unit)
}

/// The elements from one gathered row to the next. There is room for a last whole vector, and the
/// rows fall in different cache sets.
fn pitch(kc: usize) -> usize {
    ((kc.div_ceil(16) + 1) | 1) * 16
}
