//! Convolutions with one channel and one filter in each group; see `depthwise.wgsl`.

use super::Lowering;
use crate::shader::{Region, Shader};
use crate::source::wgsl;
use weir_ir::convolution::{Convolution, Convolve, Role};
use weir_ir::kernel::{Access, Level, Op};
use weir_ir::rewrite::Builder;
use weir_ir::shape::contiguous_strides;
use weir_ir::{DType, ReduceOp, Result};

/// The most taps in a run.
const LONGEST_RUN: usize = 8;
/// The places that share a window.
const STRIP: usize = 8;
/// So many threads fill a large device.
const MANY_THREADS: usize = 1 << 18;

impl Lowering {
    pub(super) fn convolve_depthwise(&mut self, convolve: &Convolve) -> Result<()> {
        let of = &convolve.convolution;
        let &Convolution { result, batch, groups, axes: [.., last], .. } = of;
        // The input's gradient is a convolution of the spread output with the mirrored taps.
        let is_backward = result == Role::Input;
        let (image, placed) =
            if is_backward { (Role::Output, Role::Input) } else { (Role::Input, Role::Output) };
        let mut shader = Shader::default();
        shader.source.templates.push(wgsl!("depthwise"));
        for (index, axis) in of.axes.iter().enumerate() {
            let reach = ((axis.taps - 1) * axis.dilation) as isize;
            let (step, spread, padding) = match is_backward {
                true => (1, axis.stride, reach - axis.padding),
                false => (axis.stride, 1, axis.padding),
            };
            shader.number(format!("places{index}"), of.lengths(placed)[index]);
            shader.number(format!("lengths{index}"), of.lengths(image)[index]);
            shader.number(format!("taps{index}"), axis.taps);
            shader.number(format!("step{index}"), step);
            shader.number(format!("spread{index}"), spread);
            shader.number(format!("dilation{index}"), axis.dilation);
            shader.number(format!("padding{index}"), padding);
        }
        // Neighbouring places share a window only if they lie as far apart as the taps do.
        let shares = last.dilation == if is_backward { 1 } else { last.stride };
        let width = if shares { STRIP } else { 1 };
        let runs = last.taps.div_ceil(LONGEST_RUN);
        let run = last.taps.div_ceil(runs);
        shader.constant("WIDTH", width);
        shader.constant("RUN", run);
        shader.constant("WINDOW", width + run - 1);
        shader.constant("WHOLE_RUNS", runs * run == last.taps);
        shader.constant("SPREADS", is_backward && of.axes.iter().any(|axis| axis.stride > 1));
        let [first_places, middle_places, last_places] = of.lengths(placed);
        let across = last_places.div_ceil(width);
        let (strips, quads) = (batch * first_places * middle_places * across, groups.div_ceil(4));
        shader.numbers([("groups", groups), ("across", across), ("strips", strips)]);

        let region = |address, dtype, count| Region {
            has_quads: groups.is_multiple_of(4),
            ..Region::dense(address, dtype, count)
        };
        let whole = |role| region(convolve.address(role), convolve.dtype, of.elements(role));
        shader.float_input("image", whole(image), "1");
        let (address, taps) = (convolve.address(Role::Weights), of.places(Role::Weights));
        let strides = [1, taps as isize][..].into();
        let mut weights = Access { address, dtype: convolve.dtype, strides };
        if result != Role::Weights {
            if is_backward {
                self.advance(&mut weights, taps as isize - 1);
                weights.strides[0] = -1;
            }
            self.spill(&mut weights, &[taps, groups])?;
            shader.source.templates.push(wgsl!("depthwise_image"));
            shader.float_input("other", region(weights.address, weights.dtype, taps * groups), "1");
            shader.float_output("out", whole(placed));
            return self.dispatch_units("conv", shader, strips * quads);
        }

        // The upper bound keeps a thread's sums short, and so accurate.
        let threads = quads * runs * (taps / last.taps);
        let chunk = (strips.saturating_mul(threads) / MANY_THREADS).clamp(8, 256);
        let dims = [strips.div_ceil(chunk), taps, groups];
        let count = dims.iter().product::<usize>();
        let (address, strides) = (self.temporary(4 * count), contiguous_strides(&dims));
        shader.source.templates.push(wgsl!("depthwise_weights"));
        shader.number("chunk", chunk);
        shader.float_input("other", whole(Role::Output), "1");
        shader.float_output("out", region(address, DType::F32, count));
        self.dispatch_units("conv", shader, dims[0] * threads)?;

        let mut builder = Builder::new(dims[..].into(), 0..1);
        let part = builder.load(Access { address, dtype: DType::F32, strides }, Level::Element);
        let total = builder.push(Op::Reduce(ReduceOp::Sum, part), DType::F32, Level::Row);
        let total = builder.cast(total, weights.dtype);
        weights.strides.insert(0, 0);
        builder.store(total, weights.address, weights.strides, Level::Row);
        self.fused(builder.0)
    }
}
