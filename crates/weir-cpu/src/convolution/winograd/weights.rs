//! The weights' gradient: in each plane, the transposed output times the input.
//!
//! A task is some features by some channels, summed in planes over one part of the tiles.

use super::transforms::{Tiles, Transforms, Weights};
use super::{HEIGHT, Images, PLANE, PLANES, WIDTH, plane, tile_count, widest};
use crate::block::Block;
use crate::convolution::{even_part, pitch, weights as direct};
use crate::launch::{Launch, Needs, Prepared, aligned};
use crate::matmul::engine::Engine;
use crate::matmul::micro::Strip;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use weir_ir::convolution::{Convolution, Convolve, Role};

pub struct Gradient {
    kernel: Convolve,
    engine: Engine,
    transforms: Transforms,
    /// It also holds the sums of the parts, and adds them up.
    direct: direct::Gradient,
    /// The features and the channels of a task.
    rows: usize,
    columns: usize,
    /// The elements from one plane of sums to the next.
    stride: usize,
    /// Where a worker's buffers start. Its sums come first.
    inputs_at: usize,
    outputs_at: usize,
    needs: Needs,
}

impl Gradient {
    pub fn new(
        kernel: Convolve,
        engine: Engine,
        transforms: Transforms,
        direct: direct::Gradient,
    ) -> Gradient {
        let Convolution { groups, channels, features, .. } = kernel.convolution;
        let columns = even_part(channels, widest(&engine), engine.panel_width);
        let (others, workers) =
            (direct.parts * groups * channels.div_ceil(columns), direct.needs().workers);
        let mut down = features.div_ceil(WIDTH);
        while others * down < 4 * workers && others * down % workers != 0 && features / down > 24 {
            down += 1;
        }
        let rows = features.div_ceil(down).next_multiple_of(8);

        let bytes = |elements: usize| aligned(elements * engine.size);
        let stride = pitch(rows * columns);
        let inputs_at = bytes(PLANES * stride);
        let outputs_at = inputs_at + bytes(PLANES * PLANE);
        let private = outputs_at + bytes(PLANES * PLANE);
        let needs = Needs { workers, private, shared: 0 }.or(direct.needs());
        Gradient {
            kernel,
            engine,
            transforms,
            direct,
            rows,
            columns,
            stride,
            inputs_at,
            outputs_at,
            needs,
        }
    }

    /// Sums a block over one part of the tiles, and tells whether the sums are finite.
    ///
    /// # Safety
    /// As for [`Prepared::run`], and `scratch` is the worker's own.
    unsafe fn compute(
        &self,
        launch: &Launch,
        [part, group, feature, channel]: [usize; 4],
        scratch: *mut u8,
    ) -> bool {
        let Gradient { ref kernel, ref engine, ref transforms, stride, .. } = *self;
        let (Convolution { channels, features, .. }, size) = (kernel.convolution, engine.size);
        let rows = self.rows.min(features - feature);
        let columns = self.columns.min(channels - channel);
        let tiles = |role, first, channels, at| {
            let (start, roles) = (launch.address(kernel.address(role)), [role, Role::Output]);
            let images = Images::new(&kernel.convolution, roles, start, first, engine.stored_size);
            Tiles { images, tiles: 0..0, channels, planes: scratch.wrapping_add(at) }
        };
        let inputs = tiles(Role::Input, group * channels + channel, columns, self.inputs_at);
        let outputs = tiles(Role::Output, group * features + feature, rows, self.outputs_at);
        let count = tile_count(&kernel.convolution, Role::Output);
        let [start, end] = [part, part + 1].map(|part| count * part / self.direct.parts);
        let together = even_part(end - start, HEIGHT, 1);
        let sums = Block::rows(scratch, self.columns);
        // SAFETY: the caller's promise; tasks write separate blocks.
        unsafe {
            for first in (start..end).step_by(together) {
                let tiles = first..end.min(first + together);
                (transforms.of_source)(&Tiles { tiles: tiles.clone(), ..inputs });
                (transforms.of_destination)(&Tiles { tiles: tiles.clone(), ..outputs });
                for index in 0..PLANES {
                    engine.multiply_rows(Strip {
                        rows,
                        columns: columns.next_multiple_of(engine.lanes),
                        depth: tiles.len(),
                        a: plane(outputs.planes, index, size).transposed(),
                        b: engine.in_rows(plane(inputs.planes, index, size)),
                        out: sums.at(0, index * stride, size),
                        accumulate: first > start,
                        ahead: None,
                    });
                }
            }
            let to = self.direct.sums(launch, group, part).at(feature, channel, size);
            (transforms.to_taps)(Weights { first: sums, stride, rows, columns }, to, channels)
        }
    }
}

impl Prepared for Gradient {
    fn needs(&self) -> Needs {
        self.needs
    }

    unsafe fn run(&self, launch: &Launch) {
        let Convolution { groups, channels, features, .. } = self.kernel.convolution;
        let (down, across) = (features.div_ceil(self.rows), channels.div_ceil(self.columns));
        let spoiled = AtomicBool::new(false);
        launch.share(self.direct.parts * groups * down * across, |scratch, tasks| {
            for index in tasks {
                let (matrix, row) = (index / across / down, index / across % down * self.rows);
                let task = [matrix / groups, matrix % groups, row, index % across * self.columns];
                // SAFETY: the caller's promise.
                if !unsafe { self.compute(launch, task, scratch) } {
                    spoiled.store(true, Relaxed);
                }
            }
        });
        // SAFETY: the caller's promise; the workspace meets the direct method's needs too.
        unsafe {
            match spoiled.into_inner() {
                true => self.direct.run(launch),
                false => self.direct.add_parts(launch),
            }
        }
    }
}
