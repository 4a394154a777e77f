//! Convolution and its gradients, each as a product for each group; see `convolution.wgsl`.

use super::Lowering;
use super::phases::gains_from_phases;
use super::product::Product;
use crate::shader::{Region, Shader};
use weir_ir::Result;
use weir_ir::convolution::{Convolution, Convolve, Role};
use weir_ir::kernel::Access;

impl Lowering {
    pub(super) fn convolve(&mut self, convolve: &Convolve) -> Result<()> {
        let of = &convolve.convolution;
        if gains_from_phases(of) {
            return self.convolve_in_phases(convolve);
        }
        let &Convolution { result, batch, groups, channels, features, .. } = of;
        let is_backward = result == Role::Input;
        let (image, placed, depth) = match is_backward {
            true => (Role::Output, Role::Input, features),
            false => (Role::Input, Role::Output, channels),
        };
        let (lines, taps) = (batch * of.places(placed), of.places(Role::Weights));
        let mut shader = Shader::default();
        shader.source.templates.push(include_str!("../wgsl/convolution.wgsl"));
        shader.constant("BACKWARD", is_backward);
        shader.constant("RANK", of.rank);
        shader.constant("DIVIDES", is_backward && of.axes.iter().any(|axis| axis.stride > 1));
        shader.constant("WHOLE_QUADS", depth % 4 == 0);
        shader.numbers([
            ("lines", lines),
            ("depth", depth),
            ("taps", taps),
            ("channels", channels),
            ("features", features),
        ]);
        for (index, axis) in of.axes.iter().enumerate() {
            shader.number(format!("places{index}"), of.lengths(placed)[index]);
            shader.number(format!("lengths{index}"), of.lengths(image)[index]);
            shader.number(format!("taps{index}"), axis.taps);
            shader.number(format!("stride{index}"), axis.stride);
            shader.number(format!("dilation{index}"), axis.dilation);
            shader.number(format!("padding{index}"), axis.padding);
        }
        let mut read = |name: &str, role: Role, run: usize| {
            let region = Region::dense(convolve.address(role), convolve.dtype, of.elements(role));
            shader.float_input(name, Region { has_quads: run.is_multiple_of(4), ..region }, "1");
        };
        read("image", image, depth);

        let patches = "patches(line, at)";
        let (left, right, [m, n, k], along_sum) = match result {
            Role::Output => {
                read("weights", Role::Weights, taps * channels);
                let weights = "weights_quad((channel_group * p.n + line) * p.k + at, select(0, p.k - at, line < p.n))";
                (patches, weights, [lines, features, taps * channels], [true, true])
            }
            Role::Input => {
                read("weights", Role::Weights, channels);
                let weights = "weights_quad(
                    (channel_group * p.k + divide(line, p.features).y * p.taps + divide(line, p.features).x) * p.n + at,
                    select(0, p.n - at, line < p.k))";
                (patches, weights, [lines, channels, taps * features], [true, false])
            }
            Role::Weights => {
                read("outputs", Role::Output, features);
                let outputs = "outputs_quad((line * p.batches + channel_group) * p.m + at, select(0, p.m - at, line < p.k))";
                (outputs, patches, [features, taps * channels, lines], [false, false])
            }
        };
        shader.function("left(line: i32, at: i32) -> vec4f", left);
        shader.function("right(line: i32, at: i32) -> vec4f", right);
        let strides = if result == Role::Weights { [m * n, n, 1] } else { [n, groups * n, 1] };
        let strides = strides.iter().map(|&stride| stride as isize).collect();
        let out = Access { address: convolve.out, dtype: convolve.dtype, strides };
        let product = Product {
            batches: groups,
            m,
            n,
            k,
            along_sum,
            out,
            has_finish: false,
            packed_run: None,
        };
        self.product("conv", shader, product)
    }
}
