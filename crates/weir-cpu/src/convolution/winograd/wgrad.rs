//! Wgrad by Winograd's method: in each plane, the output's transposed gradient times the input.
//!
//! A task is some features by some channels, accumulated in planes over one split of the tiles.

use super::transforms::{TilePlanes, Transforms, WeightPlanes};
use super::{HEIGHT, Images, PLANE, PLANES, WIDTH, plane, tile_count, widest};
use crate::block::Block;
use crate::convolution::{even_part, pitch, wgrad};
use crate::launch::{Launch, Needs, Prepared, aligned};
use crate::matmul::blas::Blas;
use crate::matmul::micro_kernel::MicroPanelGemm;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use weir_ir::convolution::{Convolution, Convolve, Role};

pub struct WinogradWgrad {
    kernel: Convolve,
    blas: Blas,
    transforms: Transforms,
    /// It also holds the sums of the splits, and adds them up.
    direct: wgrad::Wgrad,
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

impl WinogradWgrad {
    pub fn new(
        kernel: Convolve,
        blas: Blas,
        transforms: Transforms,
        direct: wgrad::Wgrad,
    ) -> WinogradWgrad {
        let Convolution { groups, channels, features, .. } = kernel.convolution;
        let columns = even_part(channels, widest(&blas), blas.nr);
        let (others, workers) =
            (direct.splits * groups * channels.div_ceil(columns), direct.needs().workers);
        let mut down = features.div_ceil(WIDTH);
        while others * down < 4 * workers && others * down % workers != 0 && features / down > 24 {
            down += 1;
        }
        let rows = features.div_ceil(down).next_multiple_of(8);

        let bytes = |elements: usize| aligned(elements * blas.size);
        let stride = pitch(rows * columns);
        let inputs_at = bytes(PLANES * stride);
        let outputs_at = inputs_at + bytes(PLANES * PLANE);
        let private = outputs_at + bytes(PLANES * PLANE);
        let needs = Needs { workers, private, shared: 0 }.or(direct.needs());
        WinogradWgrad {
            kernel,
            blas,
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

    /// Sums a block over one split of the tiles, and tells whether the sums are finite.
    ///
    /// # Safety
    /// As for [`Prepared::run`], and `scratch` is the worker's own.
    unsafe fn compute(
        &self,
        launch: &Launch,
        [split, group, feature, channel]: [usize; 4],
        scratch: *mut u8,
    ) -> bool {
        let WinogradWgrad { ref kernel, ref blas, ref transforms, stride, .. } = *self;
        let (Convolution { channels, features, .. }, size) = (kernel.convolution, blas.size);
        let rows = self.rows.min(features - feature);
        let columns = self.columns.min(channels - channel);
        let tiles = |role, first, channels, at| {
            let (start, roles) = (launch.address(kernel.address(role)), [role, Role::Output]);
            let images = Images::new(&kernel.convolution, roles, start, first, blas.stored_size);
            TilePlanes { images, tiles: 0..0, channels, planes: scratch.wrapping_add(at) }
        };
        let inputs = tiles(Role::Input, group * channels + channel, columns, self.inputs_at);
        let outputs = tiles(Role::Output, group * features + feature, rows, self.outputs_at);
        let count = tile_count(&kernel.convolution, Role::Output);
        let [start, end] = [split, split + 1].map(|split| count * split / self.direct.splits);
        let together = even_part(end - start, HEIGHT, 1);
        let sums = Block::rows(scratch, self.columns);
        // SAFETY: the caller's promise; tasks write separate blocks.
        unsafe {
            for first in (start..end).step_by(together) {
                let tiles = first..end.min(first + together);
                (transforms.of_source)(&TilePlanes { tiles: tiles.clone(), ..inputs });
                (transforms.of_destination)(&TilePlanes { tiles: tiles.clone(), ..outputs });
                for index in 0..PLANES {
                    let out = sums.at(0, index * stride, size);
                    blas.multiply_rows(MicroPanelGemm {
                        rows,
                        columns: columns.next_multiple_of(blas.lanes),
                        kc: tiles.len(),
                        a: plane(outputs.planes, index, size).transposed(),
                        b: blas.in_rows(plane(inputs.planes, index, size)),
                        out,
                        addend: (first > start).then_some(out),
                        prefetchers: &[],
                    });
                }
            }
            let to = self.direct.sums(launch, group, split).at(feature, channel, size);
            (transforms.to_taps)(WeightPlanes { first: sums, stride, rows, columns }, to, channels)
        }
    }
}

impl Prepared for WinogradWgrad {
    fn needs(&self) -> Needs {
        self.needs
    }

    unsafe fn run(&self, launch: &Launch) {
        let Convolution { groups, channels, features, .. } = self.kernel.convolution;
        let (down, across) = (features.div_ceil(self.rows), channels.div_ceil(self.columns));
        let spoiled = AtomicBool::new(false);
        launch.share(self.direct.splits * groups * down * across, |scratch, tasks| {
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
                false => self.direct.add_splits(launch),
            }
        }
    }
}
