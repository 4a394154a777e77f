//! The micro-kernel of [`super`]: a tile of sums stays in registers, and takes one step at a time.

use super::rows::{CHUNK, PackedRows};
use crate::block::Block;
use crate::number::Number;
use crate::prefetch::BlockPrefetcher;
use crate::simd::{Vector, prefetch, unrolled};
use std::marker::PhantomData;
use std::ops::Range;

/// The columns that are packed together.
pub const PANEL: usize = 32;
/// The most vectors across a tile.
pub const MAX_WIDTH: usize = 8;

/// An instruction that adds one step's products to a vector of sums.
pub trait Unit {
    type V: Vector;
    /// The steps that a vector of weights holds. There are at most four.
    const STEPS: usize = 1;

    /// As [`Vector::enabled`].
    fn enabled<R>(body: impl FnOnce() -> R) -> R;
    fn step(x: Self::V, w: Self::V, sums: Self::V) -> Self::V;

    /// One of the steps that a vector of weights holds.
    #[inline(always)]
    fn decode(w: Self::V, _step: usize) -> Self::V {
        w
    }
}

type Element<U> = <<U as Unit>::V as Vector>::Element;

pub struct Fma<V>(PhantomData<V>);

impl<V: Vector> Unit for Fma<V> {
    type V = V;

    #[inline(always)]
    fn enabled<R>(body: impl FnOnce() -> R) -> R {
        V::enabled(body)
    }

    #[inline(always)]
    fn step(x: V, w: V, sums: V) -> V {
        x.mul_add(w, sums)
    }
}

/// All rows of a task times a piece of the weights. Blocks of sums have room for padded rows and
/// whole panels.
pub struct TileArgs<'a> {
    pub rows: usize,
    pub columns: usize,
    pub steps: usize,
    pub x: PackedRows,
    /// A row for each step, or for each word of codes.
    pub w: Block,
    /// The bits of a code.
    pub bits: usize,
    pub out: Destination,
    /// It takes a turn for each chunk, tile of rows and panel.
    pub prefetcher: &'a BlockPrefetcher,
}

/// Everything in the arguments must be valid.
pub type Multiply = unsafe fn(&TileArgs);

#[derive(Clone, Copy)]
pub enum Destination {
    /// One chain, from zero or from `start`, that is added to `to` or written there.
    Run {
        start: Option<Block>,
        to: Block,
        adds: bool,
    },
    Groups(Groups),
}

/// A chain from zero for each group of codes, which is scaled and added to the totals.
#[derive(Clone, Copy)]
pub struct Groups {
    pub steps: usize,
    /// Panels with a row for each group.
    pub scales: *const f32,
    pub biases: Option<*mut f32>,
    pub totals: Block,
    /// Room for the sums that AMX stores.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub staging: *mut u8,
}

impl Groups {
    /// A vector of one group's scales, and of its biases.
    #[inline(always)]
    pub unsafe fn factors<V: Vector>(&self, group: usize, column: usize) -> (V, Option<V>) {
        let at = group * PANEL + column;
        // SAFETY: the contract of `Multiply`.
        unsafe {
            let scales = V::load(self.scales.add(at).cast());
            match self.biases {
                Some(biases) => (scales, Some(V::load(biases.add(at).cast()))),
                None => (scales, None),
            }
        }
    }
}

/// Adds a group to some totals, given the sums of its codes and where the sum of its `x` is.
#[inline(always)]
pub unsafe fn add_group<V: Vector>(
    totals: V,
    (scales, biases): (V, Option<V>),
    of_codes: V,
    of_x: *const f32,
) -> V {
    let totals = of_codes.mul_add(scales, totals);
    match biases {
        // SAFETY: the contract of `Multiply`.
        Some(biases) => V::splat(unsafe { *of_x.cast() }).mul_add(biases, totals),
        None => totals,
    }
}

/// The most rows in a tile, whose sums then take three quarters of the registers.
pub const fn tile_rows<V: Vector>() -> usize {
    if V::REGISTERS == 32 { 12 } else { 6 }
}

/// The vectors across a tile. A short tile is wide, so that enough chains hide their latency.
const fn width<V: Vector>(rows: usize) -> usize {
    let room = if rows == 1 {
        MAX_WIDTH
    } else if 4 * rows <= V::REGISTERS * 3 / 4 {
        4
    } else {
        2
    };
    if room < PANEL / V::LANES { room } else { PANEL / V::LANES }
}

pub unsafe fn multiply<U: Unit>(args: &TileArgs) {
    let most = tile_rows::<U::V>();
    for index in 0..args.rows.div_ceil(most) {
        let tiles = match most.min(args.rows - index * most) {
            1 => tiles::<U, 1>,
            2 => tiles::<U, 2>,
            3 | 4 => tiles::<U, 4>,
            rows if const { U::V::REGISTERS == 32 } && rows > 6 => match rows {
                7 | 8 => tiles::<U, 8>,
                9 | 10 => tiles::<U, 10>,
                _ => tiles::<U, 12>,
            },
            _ => tiles::<U, 6>,
        };
        // SAFETY: the contract of `Multiply`.
        unsafe { tiles(args, index) };
    }
}

/// All the columns for one tile of `R` rows.
#[expect(clippy::needless_range_loop, reason = "plain loops are unrolled into registers")]
unsafe fn tiles<U: Unit, const R: usize>(args: &TileArgs, index: usize) {
    U::enabled(
        #[inline(always)]
        move || {
            let TileArgs { columns, steps, w, out, prefetcher, .. } = *args;
            let (lanes, width) = (U::V::LANES, const { width::<U::V>(R) });
            let (x, first_row) = (args.x.tile(index), index * tile_rows::<U::V>());
            let (zero, is_tallest) = (U::V::splat(Number::ZERO), R == tile_rows::<U::V>());
            let (chain, to) = match out {
                Destination::Run { to, .. } => (steps, to),
                Destination::Groups(groups) => (groups.steps, groups.totals),
            };
            for column in (0..columns.div_ceil(width * lanes)).map(|tile| tile * width * lanes) {
                let corner = |sums: Block| sums.element::<Element<U>>(first_row, column);
                let (mut right, mut step) = (w.element::<Element<U>>(0, column), 0);
                let (to, pitch, mut group) = (corner(to), to.row_stride as usize, 0);
                for row in 0..R * usize::from(is_tallest) {
                    prefetch(to.wrapping_add(row * pitch));
                    prefetch(to.wrapping_add(row * pitch + width * lanes - 1));
                }
                // SAFETY: the contract of `Multiply`.
                unsafe {
                    while step < steps {
                        let (mut sums, end) = ([[zero; MAX_WIDTH]; R], step + chain);
                        if let Destination::Run { start: Some(start), .. } = out {
                            for row in 0..R {
                                for vector in 0..width {
                                    let at = row * pitch + vector * lanes;
                                    sums[row][vector] = U::V::load(corner(start).add(at));
                                }
                            }
                        }
                        while step < end {
                            let count = CHUNK.min(end - step);
                            prefetcher.step();
                            add_steps::<U, R>(
                                &mut sums,
                                &x,
                                step..step + count,
                                (right, w.row_stride),
                            );
                            right =
                                right.wrapping_offset((count / U::STEPS) as isize * w.row_stride);
                            step += count;
                        }
                        // Spelled out, so that each way of writing has no further branch.
                        match out {
                            Destination::Groups(groups) if size_of::<Element<U>>() == 4 => {
                                let of_x = x.sums.wrapping_add(group * x.height);
                                let place = (to, pitch, group, column);
                                match groups.biases {
                                    Some(_) => write_group(&sums, width, &groups, place, of_x),
                                    None => {
                                        let groups = Groups { biases: None, ..groups };
                                        write_group(&sums, width, &groups, place, of_x);
                                    }
                                }
                            }
                            Destination::Run { adds: true, .. } => {
                                write(&sums, width, to, pitch, true)
                            }
                            _ => write(&sums, width, to, pitch, false),
                        }
                        group += 1;
                    }
                }
            }
        },
    );
}

/// Adds some steps of one chunk.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain loops are unrolled into registers")]
unsafe fn add_steps<U: Unit, const R: usize>(
    sums: &mut [[U::V; MAX_WIDTH]; R],
    x: &PackedRows,
    steps: Range<usize>,
    (mut right, stride): (*const Element<U>, isize),
) {
    let (left, width) = (x.step::<Element<U>>(steps.start), const { width::<U::V>(R) });
    for row in 0..R * usize::from(R == tile_rows::<U::V>()) {
        prefetch(left.wrapping_add(row * CHUNK).wrapping_byte_add(x.tile_bytes));
    }
    for offset in (0..steps.len() / U::STEPS).map(|index| index * U::STEPS) {
        // SAFETY: the contract of `Multiply`.
        unsafe {
            unrolled!(step in [0 1 2 3] below U::STEPS => {
                let mut across = [U::V::splat(Number::ZERO); MAX_WIDTH];
                for vector in 0..width {
                    across[vector] = U::decode(U::V::load(right.add(vector * U::V::LANES)), step);
                }
                for row in 0..R {
                    let factor = U::V::splat(*left.add(row * CHUNK + offset + step));
                    for vector in 0..width {
                        sums[row][vector] = U::step(factor, across[vector], sums[row][vector]);
                    }
                }
            });
        }
        right = right.wrapping_offset(stride);
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain loops are unrolled into registers")]
unsafe fn write<V: Vector, const R: usize>(
    sums: &[[V; MAX_WIDTH]; R],
    width: usize,
    to: *mut V::Element,
    pitch: usize,
    adds: bool,
) {
    for row in 0..R {
        for vector in 0..width {
            // SAFETY: the contract of `Multiply`.
            unsafe {
                let (sum, to) = (sums[row][vector], to.add(row * pitch + vector * V::LANES));
                (if adds { V::load(to).add(sum) } else { sum }).store(to);
            }
        }
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "plain loops are unrolled into registers")]
unsafe fn write_group<V: Vector, const R: usize>(
    sums: &[[V; MAX_WIDTH]; R],
    width: usize,
    groups: &Groups,
    (to, pitch, group, column): (*mut V::Element, usize, usize, usize),
    of_x: *const f32,
) {
    for vector in 0..width {
        // SAFETY: the contract of `Multiply`.
        unsafe {
            let factors = groups.factors(group, column + vector * V::LANES);
            for row in 0..R {
                let to = to.add(row * pitch + vector * V::LANES);
                add_group(V::load(to), factors, sums[row][vector], of_x.add(row)).store(to);
            }
        }
    }
}
