//! How a kernel's index space is cut into tiles. The extent alone decides a reduction's order.

use crate::layout::Tile;
use std::ops::Range;
use weir_ir::kernel::{Access, Extent, Fused, Level, Op, Value};
use weir_ir::shape::element_count;

/// The most elements in a usual tile: a few registers of this size fit L1. A long row
/// is reduced in chunks of this size, whatever its tiles.
pub const TILE: usize = 1024;

/// The most steps in which a column is summed one after another. Past that, sums are pairwise.
pub const RUN: usize = 32;

/// The fewest tiles in a [`Grid::period`].
const MIN_PERIOD: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sweep {
    /// Each tile stands alone: there is no reduction, or it holds whole rows of it.
    Tiles,
    /// The reduction runs down the grid's rows. A *strip* is the tiles above one another, and each
    /// *group* of its tiles gives partial results of its own.
    Strips,
}

/// The index space, seen as `[planes, rows, columns]`.
pub struct Grid {
    pub sweep: Sweep,
    pub extent: Extent,
    planes: usize,
    rows: usize,
    pub columns: usize,
    pub tile_rows: usize,
    pub tile_columns: usize,
    /// With one tile after another, these are the dimensions whose coordinates change.
    pub moving: Range<usize>,
    /// Where earlier dimensions change too but seldom, the elements from one change to the next. A
    /// value for each image and channel is then laid out once for an image, and not for every tile.
    pub period: Option<usize>,
    /// The dimension along which a transposed load is contiguous, or nearly so.
    pub crossing: Option<usize>,
    /// Whether the reduced axes were moved last, because they are contiguous in memory. The sums
    /// keep the order that they had as columns.
    pub transposed: bool,
}

/// Where a tile is, and what it holds.
#[derive(Clone, Copy)]
pub struct TileView {
    pub elements: Tile,
    /// The reduction's rows that it touches.
    pub rows: Tile,
    /// Its elements as an extent: those rows, and how much of each.
    pub shape: Extent,
    /// The reduced coordinate that it starts at.
    pub along: usize,
}

impl Grid {
    /// It may reorder the kernel's dimensions.
    pub fn new(kernel: &mut Fused) -> Grid {
        let transposed = has_contiguous_columns(kernel);
        if transposed {
            let (start, count, rank) =
                (kernel.reduced.start, kernel.reduced.len(), kernel.dims.len());
            rotate(kernel, start..rank, count);
            kernel.reduced = rank - count..rank;
        }
        let extent = kernel.extent();
        let Extent { outer, reduced, inner } = extent;
        let rank = kernel.dims.len();
        let reduces = kernel.values.iter().any(|value| matches!(value.op, Op::Reduce(..)));
        let mut crossing = crossing_axis(kernel);
        if let Some(axis) = crossing.filter(|_| !reduces) {
            rotate(kernel, axis..rank - 1, 1);
            crossing = Some(rank - 2);
        }
        let needs_panels = |&axis: &usize| {
            let columns = element_count(&kernel.dims[axis + 1..]);
            columns >= 8 && kernel.dims[axis] * columns > TILE
        };
        let crossing = crossing.filter(needs_panels);
        let scale = if crossing.is_none() { tile_scale(kernel) } else { 1 };
        let grid = |sweep, [planes, rows, columns]: [usize; 3], moving| {
            // The height of a strip's tiles sets the order in which columns are summed. A row that
            // is cut makes tiles of one row however wide they are, so there the width is free.
            let (tile_rows, tile_columns) = if columns > TILE {
                let widest = if crossing.is_some() { TILE / 2 } else { scale * TILE };
                (1, columns.div_ceil(columns.div_ceil(widest)).next_multiple_of(64).min(columns))
            } else if sweep == Sweep::Strips && columns > 1 {
                (rows.min(TILE / columns), columns)
            } else {
                (rows.min(scale * TILE / columns), columns)
            };
            Grid {
                sweep,
                extent,
                planes,
                rows,
                columns,
                tile_rows,
                tile_columns,
                moving,
                period: None,
                crossing,
                transposed,
            }
        };
        if reduces {
            return if reduced * inner <= TILE && (inner == 1 || reduced <= 2 * RUN) {
                grid(Sweep::Tiles, [1, outer, reduced * inner], 0..kernel.reduced.start)
            } else {
                grid(Sweep::Strips, [outer, reduced, inner], 0..rank)
            };
        }
        let fits = |&start: &usize| element_count(&kernel.dims[start..]) <= TILE;
        let start = (0..rank).find(fits);
        let columns = element_count(&kernel.dims[start.unwrap_or(rank.saturating_sub(1))..]);
        let grid =
            grid(Sweep::Tiles, [1, extent.elements() / columns, columns], 0..start.unwrap_or(rank));
        match start {
            Some(start @ 2..)
                if crossing.is_none() && kernel.dims[start - 1] >= MIN_PERIOD * grid.tile_rows =>
            {
                let period = Some(kernel.dims[start - 1] * columns);
                Grid { moving: start - 1..start, period, ..grid }
            }
            _ => grid,
        }
    }

    /// For an epilogue's matrix, whose tiles its producer chooses. None is larger than the first.
    pub fn of_blocks() -> Grid {
        Grid {
            sweep: Sweep::Tiles,
            extent: Extent { outer: 2 * TILE, reduced: 1, inner: 1 },
            planes: 1,
            rows: 2,
            columns: TILE,
            tile_rows: 1,
            tile_columns: TILE,
            moving: 0..1,
            period: None,
            crossing: None,
            transposed: false,
        }
    }

    fn across(&self) -> usize {
        self.columns.div_ceil(self.tile_columns)
    }

    fn down(&self) -> usize {
        self.rows.div_ceil(self.tile_rows)
    }

    pub fn tiles(&self) -> usize {
        self.strips() * self.down()
    }

    pub fn strips(&self) -> usize {
        self.planes * self.across()
    }

    fn group_tiles(&self) -> usize {
        if self.columns == 1 { 1 } else { RUN }
    }

    /// How many groups a strip has.
    pub fn groups(&self) -> usize {
        self.down().div_ceil(self.group_tiles())
    }

    /// The elements of a long row that give one partial result.
    fn chunk(&self) -> usize {
        if self.transposed { RUN } else { TILE }
    }

    /// How many partial results a strip has: one for each group, or for each chunk of a long row.
    pub fn partials(&self) -> usize {
        if self.columns == 1 { self.rows.div_ceil(self.chunk()) } else { self.groups() }
    }

    /// How many of those come before a group's.
    pub fn partials_before(&self, group: usize) -> usize {
        if self.columns == 1 { group * self.tile_rows / self.chunk() } else { group }
    }

    /// The tiles of a group, counted down its strip.
    pub fn group(&self, group: usize) -> Range<usize> {
        group * self.group_tiles()..self.down().min((group + 1) * self.group_tiles())
    }

    /// Whether a tile sees only one of the reduction's rows, whose values are then scalars.
    pub fn rows_are_scalars(&self) -> bool {
        self.first().rows.length == 1
    }

    /// Whether each tile finds just one element in a load, which is then a scalar to it.
    pub fn sees_one_element(&self, load: &Access) -> bool {
        self.sweep == Sweep::Tiles && self.columns > TILE && load.strides.last() == Some(&0)
    }

    /// The first tile. No other is larger.
    pub fn first(&self) -> TileView {
        self.place(0, 0, 0)
    }

    /// Tiles that stand alone are numbered across, then down.
    #[inline]
    pub fn tile(&self, tile: usize) -> TileView {
        match self.columns == self.tile_columns {
            true => self.place(0, tile, 0),
            false => self.place(0, tile / self.across(), tile % self.across()),
        }
    }

    #[inline]
    pub fn in_strip(&self, strip: usize, down: usize) -> TileView {
        match self.columns == self.tile_columns {
            true => self.place(strip, down, 0),
            false => self.place(strip / self.across(), down, strip % self.across()),
        }
    }

    #[inline]
    fn place(&self, plane: usize, down: usize, across: usize) -> TileView {
        let (row, column) = (down * self.tile_rows, across * self.tile_columns);
        let rows = self.tile_rows.min(self.rows - row);
        let columns = self.tile_columns.min(self.columns - column);
        let start = (plane * self.rows + row) * self.columns + column;
        let (first_row, shape, along) = match self.sweep {
            Sweep::Tiles => (row * self.extent.inner, Extent { outer: rows, ..self.extent }, 0),
            Sweep::Strips => {
                let shape = Extent { outer: 1, reduced: rows, inner: columns };
                (plane * self.columns + column, shape, row)
            }
        };
        let elements = Tile::run(start, rows * columns);
        TileView { elements, rows: Tile::run(first_row, shape.rows()), shape, along }
    }
}

/// How many times longer a kernel's tiles are than usual. If it is large and needs few registers,
/// long ones pay: they take fewer steps, and run further in memory.
fn tile_scale(kernel: &Fused) -> usize {
    let registers = |value: &Value| match value.op {
        Op::Reduce(..) => 1,
        _ if value.level < Level::Element => 0,
        Op::Coordinate(_) => 0,
        Op::Load(_) => 1,
        // A 16-bit float is also widened and narrowed.
        _ if value.dtype.accumulator() != value.dtype => 3,
        _ => 1,
    };
    match kernel.values.iter().map(registers).sum::<usize>() {
        _ if kernel.extent().elements() < 1 << 18 => 1,
        0..=3 => 4,
        4..=5 => 2,
        _ => 1,
    }
}

/// Whether a load is transposed: its stride along `axis` is smaller than along the last one.
pub fn crosses(strides: &[isize], axis: usize) -> bool {
    strides.last().is_some_and(|last| last.abs() > 1 && strides[axis].abs() < last.abs())
}

/// The dimension along which a load that crosses memory takes its shortest steps. One that only
/// repeats the load comes last.
fn crossing_axis(kernel: &Fused) -> Option<usize> {
    let loads = kernel.values.iter().filter_map(|value| match &value.op {
        Op::Load(access) if value.level == Level::Element => Some(&access.strides),
        _ => None,
    });
    let candidates = loads.flat_map(|strides| {
        let axes = (0..strides.len()).rev().filter(|&axis| crosses(strides, axis));
        axes.map(|axis| (axis, strides[axis].unsigned_abs()))
    });
    let (axis, _) = candidates.min_by_key(|&(_, stride)| (stride == 0, stride))?;
    Some(axis)
}

/// Whether a kernel only reduces long columns that are contiguous in memory, and has so many that
/// its tiles would be one row high.
fn has_contiguous_columns(kernel: &Fused) -> bool {
    let Extent { reduced, inner, .. } = kernel.extent();
    let runs_down = |value: &Value| match &value.op {
        Op::Load(access) => access.strides[kernel.reduced.end - 1].abs() <= 1,
        _ => true,
    };
    reduced > TILE
        && inner > TILE / 2
        && kernel.values.iter().all(runs_down)
        && kernel.stores.iter().all(|store| store.level == Level::Row)
}

/// Moves the first `count` of some dimensions behind the others.
fn rotate(kernel: &mut Fused, moved: Range<usize>, count: usize) {
    let Fused { dims, values, stores, .. } = kernel;
    let loads = values.iter_mut().filter_map(|value| match &mut value.op {
        Op::Load(access) => Some(&mut access.strides),
        Op::Coordinate(strides) => Some(strides),
        _ => None,
    });
    dims[moved.clone()].rotate_left(count);
    for strides in loads.chain(stores.iter_mut().map(|store| &mut store.to.strides)) {
        strides[moved.clone()].rotate_left(count);
    }
}
