//! Convolution and its gradients, each as an implicit GEMM for each group; see `convolution.wgsl`.

use super::Lowering;
use super::gemm::{Gemm, Method};
use super::phases::gains_from_phases;
use crate::shader::{Region, Shader};
use crate::source::wgsl;
use weir_ir::Result;
use weir_ir::convolution::{Convolution, Convolve, Role};
use weir_ir::kernel::Access;
use weir_ir::shape::contiguous_strides;

/// With this many multiply-adds on matrices, a geometry is worth a shader of its own. Finding a
/// patch's pixel by divisions at run time takes a quarter of the time.
const MIN_SPECIALIZED_WORK: usize = 1 << 28;

impl Lowering {
    pub(super) fn convolve(&mut self, convolve: &Convolve) -> Result<()> {
        let of = &convolve.convolution;
        if gains_from_phases(of) {
            return self.convolve_in_phases(convolve);
        }
        if of.channels == 1 && of.features == 1 && of.groups > 1 {
            return self.convolve_depthwise(convolve);
        }
        let &Convolution { result, batch, groups, channels, features, .. } = of;
        let is_backward = result == Role::Input;
        let (image, placed, depth) = match is_backward {
            true => (Role::Output, Role::Input, features),
            false => (Role::Input, Role::Output, channels),
        };
        let (patch_rows, taps) = (batch * of.places(placed), of.places(Role::Weights));
        let mut shader = Shader::default();
        shader.source.templates.push(wgsl!("convolution"));
        shader.constant("BACKWARD", is_backward);
        shader.constant("RANK", of.rank);
        shader.constant("DIVIDES", is_backward && of.axes.iter().any(|axis| axis.stride > 1));
        shader.constant("WHOLE_QUADS", depth % 4 == 0);
        shader.numbers([
            ("patch_rows", patch_rows),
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
        let [m, n, k] = match result {
            Role::Output => [patch_rows, features, taps * channels],
            Role::Input => [patch_rows, channels, taps * features],
            Role::Weights => [features, taps * channels, patch_rows],
        };
        // The weights alone choose the order, so that the batch does not.
        let is_thin = n <= 4 || (result == Role::Weights && m <= 4);
        let method = match self.matrices_for(convolve.dtype) {
            Some(matrices) if !is_thin => Method::Matrices(matrices),
            _ if is_thin && result != Role::Weights => Method::Gemv,
            _ => Method::OneChain,
        };
        let in_octets = matches!(method, Method::Matrices(_));
        let mut read = |name: &str, role: Role, run: usize| {
            let region = Region::dense(convolve.address(role), convolve.dtype, of.elements(role));
            let (has_quads, has_octets) =
                (run.is_multiple_of(4), in_octets && run.is_multiple_of(8));
            shader.float_input(name, Region { has_quads, has_octets, ..region }, "1");
        };
        read("image", image, depth);
        let (place, k_major) = match result {
            Role::Output => {
                read("other", Role::Weights, taps * channels);
                let place = [
                    "(channel_group * p.n + stored_row) * p.k + at",
                    "select(0, p.k - at, stored_row < p.n)",
                ];
                (place, [true, true])
            }
            Role::Input => {
                read("other", Role::Weights, channels);
                let place = [
                    "(channel_group * p.k + divide(stored_row, p.features).y * p.taps + divide(stored_row, p.features).x) * p.n + at",
                    "select(0, p.n - at, stored_row < p.k)",
                ];
                (place, [true, false])
            }
            Role::Weights => {
                read("other", Role::Output, features);
                let place = [
                    "(stored_row * p.batches + channel_group) * p.m + at",
                    "select(0, p.m - at, stored_row < p.k)",
                ];
                (place, [false, false])
            }
        };
        let [patches, other] =
            if result == Role::Weights { ["right", "left"] } else { ["left", "right"] };
        shader.loaders(other, "other", place, in_octets);
        let arguments = "stored_row: i32, at: i32";
        shader.function(format!("{patches}({arguments}) -> vec4f"), "patches(stored_row, at)");
        let pair = "mat2x4f(patches(stored_row, at), patches(stored_row, at + 4))";
        shader.function(format!("{patches}_pair({arguments}) -> mat2x4f"), pair);
        if in_octets {
            shader.constant("WHOLE_OCTETS", depth % 8 == 0);
            shader.source.templates.push(wgsl!("convolution_octets"));
            let signature = format!("{patches}_octet({arguments}) -> Octet");
            shader.function(signature, "patch_octet(stored_row, at)");
            self.convolution_ranges(&mut shader, convolve)?;
            if of.multiply_adds() >= MIN_SPECIALIZED_WORK {
                shader.source.literals = shader.values_of(&[
                    "depth", "taps", "channels", "features", "stride", "dilation", "padding",
                ]);
                shader.source.literals.push(("batches".into(), groups as i64));
                shader.source.optional_literals = shader.values_of(&["places", "lengths"]);
            }
        }
        let strides = if result == Role::Weights { [m * n, n, 1] } else { [n, groups * n, 1] };
        let strides = strides.iter().map(|&stride| stride as isize).collect();
        let out = Access { address: convolve.out, dtype: convolve.dtype, strides };
        let gemm = Gemm {
            method,
            batches: groups,
            m,
            n,
            k,
            k_major,
            out,
            has_epilogue: false,
            has_padding: true,
            packed_run: None,
        };
        self.gemm("conv", shader, gemm)
    }

    /// Defines `left_range` and `right_range`. A patch takes the range of its whole image, or in the
    /// weights' gradient that of its channel, which spares reading each pixel for every tap.
    fn convolution_ranges(&mut self, shader: &mut Shader, convolve: &Convolve) -> Result<()> {
        let of = &convolve.convolution;
        let &Convolution { batch, groups, channels, features, .. } = of;
        let image = "line / (p.places0 * p.places1 * p.places2)";
        // An operand as `[outer, reduced, inner]`, and the index of a line's range.
        let sides = match of.result {
            Role::Output => [
                (Role::Input, batch, 1, image),
                (Role::Weights, groups * features, 1, "channel_group * p.n + line"),
            ],
            Role::Input => [
                (Role::Output, batch, 1, image),
                (Role::Weights, groups, channels, "channel_group * p.n + line"),
            ],
            Role::Weights => [
                (Role::Output, 1, groups * features, "channel_group * p.m + line"),
                (Role::Input, 1, groups * channels, "channel_group * p.depth + line % p.depth"),
            ],
        };
        let mut starts = Vec::new();
        for (side, (role, outer, inner, index)) in ["left", "right"].into_iter().zip(sides) {
            starts.push(self.dispatches.len());
            let dims = [outer, of.elements(role) / (outer * inner), inner];
            let (address, strides) = (convolve.address(role), contiguous_strides(&dims));
            let access = Access { address, dtype: convolve.dtype, strides };
            self.line_ranges(shader, side, (&access, &dims), 1..2)?;
            let signature = format!("{side}_range(line: i32) -> vec2u");
            shader.function(signature, format!("{side}_range_at({index})"));
        }
        self.merge_sequences(starts[0], starts[1])
    }
}
