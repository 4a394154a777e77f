//! Direct convolution; see `convolution/direct.cu`.

use crate::kernels::{File, type_name};
use crate::lower::arguments::Arguments;
use crate::lower::{Grid, Lowering};
use weir_ir::convolution::{Convolution, Convolve, Role};
use weir_ir::kernel::{Access, Arg};
use weir_ir::shape::contiguous_strides;
use weir_ir::{DType, Shape, Strides};

/// The sums that fill a device, and the fewest places that are worth a sum of their own.
const ENOUGH_SUMS: usize = 1 << 20;
const FEWEST_PLACES: usize = 32;
/// The images or channels that share each load of a thread's features.
const REUSE: usize = 4;
/// A result with fewer elements needs all the threads that it can get.
const MANY_RESULTS: usize = 1 << 20;

/// Whether a group is too small to fill the tiles of cuDNN's float32 engines.
pub(super) fn outruns_library(kernel: &Convolve) -> bool {
    let kernel = &Convolve { convolution: kernel.convolution.at_typical_batch(), ..*kernel };
    let Direct { channels, features, lanes, reuse, .. } = Direct::new(kernel);
    let is_small = channels.is_multiple_of(4) && channels * features <= 1024;
    let is_narrow = features <= 16 && kernel.convolution.result != Role::Weights;
    kernel.dtype == DType::F32 && reuse > 1 && lanes >= 4 && (is_small || is_narrow)
}

/// A convolution as the direct kernels see it. Its source is the output for an input's gradient,
/// and otherwise the input. Channels are the source's, and features are the other array's.
struct Direct<'a> {
    kernel: &'a Convolve,
    source: Role,
    channels: usize,
    features: usize,
    is_depthwise: bool,
    /// The features of a thread.
    lanes: usize,
    /// The images of a thread or, for the weights' gradient, its channels.
    reuse: usize,
}

impl Direct<'_> {
    fn new(kernel: &Convolve) -> Direct<'_> {
        let Convolution { result, batch, groups, channels, features, .. } = kernel.convolution;
        let (source, channels, features) = match result {
            Role::Input => (Role::Output, features, channels),
            _ => (Role::Input, channels, features),
        };
        let is_depthwise = channels * features == 1;
        let neighbours = if is_depthwise { groups } else { features };
        let reuses = match result {
            Role::Weights => channels.is_multiple_of(REUSE),
            _ => batch >= REUSE && kernel.convolution.elements(result) >= MANY_RESULTS,
        };
        let reuse = if reuses { REUSE } else { 1 };
        let bytes = if reuses && !is_depthwise { 32 } else { 16 };
        let lanes = (1 << neighbours.trailing_zeros().min(3)).min(bytes / kernel.dtype.size());
        Direct { kernel, source, channels, features, is_depthwise, lanes, reuse }
    }

    /// Taps, channels, groups and features, and their strides in the weights as they are stored.
    fn weights(&self) -> (Shape, Strides) {
        let convolution = &self.kernel.convolution;
        let (taps, groups) = (convolution.places(Role::Weights), convolution.groups);
        let stored =
            contiguous_strides(&[groups, convolution.features, taps, convolution.channels]);
        let order = if self.source == Role::Input { [2, 3, 0, 1] } else { [2, 1, 0, 3] };
        let dims = Shape::from([taps, self.channels, groups, self.features]);
        (dims, order.map(|axis| stored[axis]).into())
    }

    /// The start of the kernels' template arguments.
    fn types(&self) -> String {
        let convolution = &self.kernel.convolution;
        let extents = convolution.axes.map(|axis| {
            let reach = axis.output * axis.stride + axis.taps * axis.dilation;
            let widest = convolution.groups * self.channels.max(self.features);
            (axis.input + reach + axis.padding.unsigned_abs()).saturating_mul(widest)
        });
        let sizes = [Role::Input, Role::Weights, Role::Output].map(|it| convolution.elements(it));
        let index =
            if extents.iter().chain(&sizes).all(|&it| it < 1 << 29) { "i32" } else { "i64" };
        format!("{}, {index}, {}, {}", type_name(self.kernel.dtype), self.lanes, self.is_depthwise)
    }

    /// The grid for `elements` results, and the arguments up to the result's address.
    fn launch(&self, factors: Arg, out: Arg, elements: usize) -> (Grid, Arguments) {
        let (Convolution { groups, axes, .. }, threads) =
            (self.kernel.convolution, elements / self.lanes);
        let mut arguments = Arguments::default();
        arguments.arg(self.kernel.address(self.source)).arg(factors);
        for axis in axes {
            let (places, source_length, tap_step, source_step) = match self.source {
                Role::Input => (axis.output, axis.input, 1, axis.dilation as isize),
                _ => {
                    let (taps, outputs) = axis.period();
                    (axis.input, axis.output, taps, -(outputs as isize))
                }
            };
            arguments.divisor(places).divisor(axis.taps).divisor(axis.stride);
            arguments.size(source_length).size(axis.dilation).stride(axis.padding);
            arguments.size(tap_step).stride(source_step);
        }
        arguments.divisor(groups * self.features / self.lanes);
        arguments.divisor(self.channels).divisor(self.features);
        arguments.size(groups * self.channels).size(threads).arg(out);
        (Grid::line(threads), arguments)
    }
}

impl Lowering<'_> {
    pub(super) fn convolve_directly(&mut self, kernel: &Convolve) {
        match kernel.convolution.result {
            Role::Weights => self.direct_weight_gradient(&Direct::new(kernel)),
            _ => self.direct_convolution(&Direct::new(kernel)),
        }
    }

    fn direct_convolution(&mut self, direct: &Direct) {
        let &Convolve { ref convolution, dtype, out, .. } = direct.kernel;
        let (address, (dims, strides)) = (direct.kernel.address(Role::Weights), direct.weights());
        let weights = self.temporary(convolution.elements(Role::Weights) * dtype.size());
        self.copy(&dims, Access { address, dtype, strides }, weights);
        let Convolution { batch, result, .. } = *convolution;
        let [image, source] = [result, direct.source].map(|it| convolution.elements(it) / batch);
        let (grid, mut arguments) =
            direct.launch(weights, out, batch.div_ceil(direct.reuse) * image);
        arguments.size(batch).size(image).size(source);
        let run = if direct.channels.is_multiple_of(4) && dtype.size() <= 4 { 4 } else { 1 };
        let (types, backward) = (direct.types(), result == Role::Input);
        let instance = format!("direct_convolution<{types}, {backward}, {}, {run}>", direct.reuse);
        self.template(File::DirectConvolution, instance, grid, arguments);
    }

    fn direct_weight_gradient(&mut self, direct: &Direct) {
        let &Convolve { ref convolution, dtype, .. } = direct.kernel;
        let (weights, wide) = (convolution.elements(Role::Weights), dtype.accumulator());
        let places = convolution.batch * convolution.places(Role::Output);
        let each = weights / direct.reuse;
        // Split-K: the sum over the output's places is cut until there are enough threads.
        let split_places = places.div_ceil(ENOUGH_SUMS.div_ceil(each)).max(FEWEST_PLACES);
        let splits = places.div_ceil(split_places);
        let sums = self.temporary(splits * weights * wide.size());
        let outputs = direct.kernel.address(Role::Output);
        let (grid, mut arguments) = direct.launch(outputs, sums, splits * each);
        arguments.size(places).size(split_places).divisor(direct.channels / direct.reuse);
        let instance = format!("direct_weight_gradient<{}, {}>", direct.types(), direct.reuse);
        self.template(File::DirectConvolution, instance, grid, arguments);
        let (dims, stored) = direct.weights();
        self.sum_splits(direct.kernel, sums, splits, &dims, &stored);
    }
}
