//! Fprop and dgrad by Winograd's method.
//!
//! A task is some tiles by some features. Its worker transforms a block of weights that fits L2,
//! and runs the tiles past it, so no array is ever transformed whole.

use super::transforms::{TilePlanes, Transforms, WeightPlanes};
use super::{HEIGHT, Images, PLANE, PLANES, WIDTH, plane, tile_count, widest};
use crate::block::Block;
use crate::convolution::{even_part, pitch};
use crate::launch::{Launch, Needs, Prepared, aligned};
use crate::matmul::blas::Blas;
use crate::matmul::micro_kernel::{MR, MicroPanelGemm};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use weir_ir::convolution::{Convolution, Convolve, Role};

/// The tiles that are transformed together. Their planes share L2 with the weights.
const MC: usize = 4 * MR;
const _: () = assert!(MC <= HEIGHT);
/// The tiles of a task that transforms its weights anew, and must be tall to be worth it.
const MAX_ROWS: usize = 16 * MC;

pub struct Winograd {
    kernel: Convolve,
    blas: Blas,
    transforms: Transforms,
    /// The direct method, for weights with a zero.
    direct: Box<dyn Prepared>,
    /// The direct method for one image, whose arguments are its operands and its result.
    direct_image: Box<dyn Prepared>,
    source: Role,
    /// A group's share of the source's last axis, and of the destination's.
    channels: usize,
    features: usize,
    /// The channels of a block of weights.
    kc: usize,
    /// The tiles and the features of a task.
    rows: usize,
    columns: usize,
    /// The elements from one plane of weights to the next.
    stride: usize,
    /// Where a worker's buffers start. Its weights come first.
    sources_at: usize,
    products_at: usize,
    sums_at: usize,
    needs: Needs,
}

/// A block of weights: its group, and its first channel and feature.
type WeightBlock = [usize; 3];

impl Winograd {
    pub fn new(
        kernel: Convolve,
        blas: Blas,
        transforms: Transforms,
        direct: Box<dyn Prepared>,
        direct_image: Box<dyn Prepared>,
        workers: usize,
    ) -> Winograd {
        let Convolution { result, groups, channels, features, .. } = kernel.convolution;
        let (source, channels, features) = match result {
            Role::Output => (Role::Input, channels, features),
            _ => (Role::Output, features, channels),
        };
        let tiles = tile_count(&kernel.convolution, result);
        let kc = even_part(channels, WIDTH, 16).min(channels);
        let mut columns = even_part(features, widest(&blas), blas.nr);
        let tallest = if kc == channels { MC } else { MAX_ROWS };
        let mut down = tiles.div_ceil(tallest);
        loop {
            let tasks = groups * features.div_ceil(columns) * down;
            if tasks >= 4 * workers || tasks % workers == 0 {
                break;
            } else if tiles / down > 2 * MC {
                down += 1;
            } else if columns > blas.nr {
                columns = (columns / 2).next_multiple_of(blas.nr);
            } else {
                break;
            }
        }
        let rows = tiles.div_ceil(down).next_multiple_of(MR);

        let bytes = |elements: usize| aligned(elements * blas.size);
        let stride = pitch(blas.packed_bytes(kc, columns) / blas.size);
        let sources_at = bytes(PLANES * stride);
        let products_at = sources_at + bytes(PLANES * PLANE);
        let sums_at = products_at + bytes(PLANES * PLANE);
        let private = sums_at + blas.narrow.map_or(0, |_| bytes(4 * rows * columns));
        let needs =
            Needs { workers, private, shared: 0 }.or(direct.needs()).or(direct_image.needs());
        Winograd {
            kernel,
            blas,
            transforms,
            direct,
            direct_image,
            source,
            channels,
            features,
            kc,
            rows,
            columns,
            stride,
            sources_at,
            products_at,
            sums_at,
            needs,
        }
    }

    /// # Safety
    /// As for [`Prepared::run`].
    unsafe fn has_zero_weight(&self, launch: &Launch) -> bool {
        const RUN: usize = 1 << 16;
        let count = self.kernel.convolution.elements(Role::Weights);
        let found = AtomicBool::new(false);
        launch.share(count.div_ceil(RUN), |_, runs| {
            let weights = launch.address(self.kernel.address(Role::Weights));
            for first in runs.map(|run| run * RUN) {
                let run = first..count.min(first + RUN);
                // SAFETY: the caller's promise. The shifts drop the sign bit.
                let has_zero = unsafe {
                    match self.blas.stored_size {
                        2 => any(weights, run, |bits: u16| bits << 1 == 0),
                        4 => any(weights, run, |bits: u32| bits << 1 == 0),
                        _ => any(weights, run, |bits: u64| bits << 1 == 0),
                    }
                };
                found.fetch_or(has_zero, Relaxed);
            }
        });
        found.into_inner()
    }

    /// Leaves the planes of a block of weights at the start of `scratch`, packed.
    ///
    /// # Safety
    /// As for [`Prepared::run`], and `scratch` is the worker's own.
    unsafe fn pack(
        &self,
        launch: &Launch,
        [group, channel, feature]: WeightBlock,
        scratch: *mut u8,
    ) {
        let Winograd { ref kernel, ref blas, stride, .. } = *self;
        let (Convolution { result, channels, features, .. }, size) =
            (kernel.convolution, blas.stored_size);
        let kc = self.kc.min(self.channels - channel);
        let columns = self.columns.min(self.features - feature);
        let stored = Block::rows(launch.address(kernel.address(Role::Weights)), 9 * channels);
        let tap = |index: usize| match result {
            Role::Output => stored.at(group * features, index * channels, size).transposed(),
            _ => stored.at(group * features, (8 - index) * channels, size),
        };
        let staging = scratch.wrapping_add(self.sources_at);
        // SAFETY: the caller's promise; the planes of sources are free to stage in.
        unsafe {
            for index in 0..9 {
                let to = blas.packed(scratch.add(index * stride * blas.size), kc);
                blas.pack(to, tap(index).at(channel, feature, size), kc, columns, staging);
            }
            for (panel, column) in (0..columns).step_by(blas.nr).enumerate() {
                let first = blas.packed(scratch, kc).panel(panel, blas.size);
                let columns = blas.nr.min(columns - column);
                (self.transforms.of_taps)(WeightPlanes { first, stride, rows: kc, columns });
            }
        }
    }

    /// Computes some tiles of some features, and marks the images that may not be finite. `packed`
    /// is the block of weights that `scratch` holds.
    ///
    /// # Safety
    /// As for [`Winograd::pack`].
    unsafe fn compute(
        &self,
        launch: &Launch,
        (tiles, group, feature): (Range<usize>, usize, usize),
        (scratch, packed): (*mut u8, &mut Option<WeightBlock>),
        spoiled: &[AtomicBool],
    ) {
        let Winograd { ref kernel, ref blas, ref transforms, .. } = *self;
        let (result, size) = (kernel.convolution.result, blas.size);
        let images = |role, first| {
            let start = launch.address(kernel.address(role));
            Images::new(&kernel.convolution, [role, result], start, first, blas.stored_size)
        };
        let columns = self.columns.min(self.features - feature);
        let out = images(result, group * self.features + feature);
        let [sources, products, own_sums] =
            [self.sources_at, self.products_at, self.sums_at].map(|at| scratch.wrapping_add(at));
        let (sums, skipped) = match blas.narrow {
            Some(_) => (Images::of_tiles(own_sums, columns * size), tiles.start),
            None => (out, 0),
        };
        // SAFETY: the caller's promise; tasks write separate elements.
        unsafe {
            for channel in (0..self.channels).step_by(self.kc) {
                let corner = [group, channel, feature];
                if packed.replace(corner) != Some(corner) {
                    self.pack(launch, corner, scratch);
                }
                let kc = self.kc.min(self.channels - channel);
                let images = images(self.source, group * self.channels + channel);
                for first in tiles.clone().step_by(MC) {
                    let end = tiles.end.min(first + MC);
                    let of =
                        TilePlanes { images, tiles: first..end, channels: kc, planes: sources };
                    (transforms.of_source)(&of);
                    for index in 0..PLANES {
                        blas.multiply_rows(MicroPanelGemm {
                            rows: end - first,
                            columns: columns.next_multiple_of(blas.lanes),
                            kc,
                            a: plane(sources, index, size),
                            b: blas.packed(scratch.add(index * self.stride * size), kc),
                            out: plane(products, index, size),
                            addend: None,
                            prefetchers: &[],
                        });
                    }
                    let finish = |tiles: Range<usize>, accumulate| {
                        let planes = products.add((tiles.start - first) * WIDTH * size);
                        let tiles = tiles.start - skipped..tiles.end - skipped;
                        let to = TilePlanes { images: sums, tiles, channels: columns, planes };
                        (transforms.to_destination)(&to, accumulate)
                    };
                    let mut next = first;
                    while next < end {
                        let image = next / out.tiles_in_image();
                        let last = end.min((image + 1) * out.tiles_in_image());
                        if !finish(next..last, channel > 0) {
                            spoiled[image].store(true, Relaxed);
                        }
                        next = last;
                    }
                }
            }
            for tile in tiles.filter(|_| blas.narrow.is_some()) {
                let [to, from] = [(out, tile), (sums, tile - skipped)]
                    .map(|(images, tile)| images.places::<u8, 2>(tile, null_mut()));
                for (&to, &from) in to.as_flattened().iter().zip(from.as_flattened()) {
                    if !to.is_null() {
                        blas.store(Block::rows(to, 0), Block::rows(from, 0), 1, columns, sources);
                    }
                }
            }
        }
    }
}

/// Whether `holds` is true of some element. It has no early exit, so it is vectorized.
///
/// # Safety
/// The elements `run` from `start` can be read.
unsafe fn any<T: Copy>(start: *const u8, run: Range<usize>, holds: impl Fn(T) -> bool) -> bool {
    // SAFETY: the caller's promise.
    let read = |at: usize| unsafe { start.cast::<T>().add(at).read_unaligned() };
    run.fold(false, |found, at| found | holds(read(at)))
}

impl Prepared for Winograd {
    fn needs(&self) -> Needs {
        self.needs
    }

    fn footprint(&self) -> usize {
        size_of_val(self) + self.direct.footprint() + self.direct_image.footprint()
    }

    unsafe fn run(&self, launch: &Launch) {
        // SAFETY: the caller's promise; the workspace meets the direct method's needs too.
        unsafe {
            if self.has_zero_weight(launch) {
                return self.direct.run(&Launch { needs: self.direct.needs(), ..*launch });
            }
        }
        let Convolve { ref convolution, .. } = self.kernel;
        let Convolution { result, batch, groups, .. } = *convolution;
        let tiles = tile_count(convolution, result);
        let (down, across) = (tiles.div_ceil(self.rows), self.features.div_ceil(self.columns));
        let spoiled: Vec<_> = (0..batch).map(|_| AtomicBool::new(false)).collect();
        launch.share_runs(groups * across * down, |scratch, runs| {
            let mut packed = None;
            for index in runs.flatten() {
                let (first, block) = (index % down * self.rows, index / down);
                let task_tiles = first..tiles.min(first + self.rows);
                let task = (task_tiles, block / across, block % across * self.columns);
                // SAFETY: the caller's promise.
                unsafe { self.compute(launch, task, (scratch, &mut packed), &spoiled) };
            }
        });
        for image in (0..batch).filter(|&image| spoiled[image].load(Relaxed)) {
            let [first, second] = result.operands();
            let args = [first, second, result].map(|role| {
                let before = match role {
                    Role::Weights => 0,
                    _ => convolution.elements(role) / batch * image,
                };
                let start = launch.address(self.kernel.address(role));
                start.wrapping_add(before * self.blas.stored_size) as u64
            });
            let needs = self.direct_image.needs();
            // SAFETY: the caller's promise; the workspace meets these needs too.
            unsafe { self.direct_image.run(&Launch { args: &args, needs, ..*launch }) };
        }
    }
}
