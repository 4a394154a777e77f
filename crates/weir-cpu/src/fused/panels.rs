//! A cache-blocked transpose, for loads that are strided along the last axis.
//!
//! A tile would take one element from each cache line that it touches. So a worker first transposes
//! a *panel*, some rows by some columns, into its own memory, and then runs the tiles that lie in
//! it. Tiles hold the same elements either way, so the layout has no effect on a reduction's order.

use super::graph::MemoryStream;
use super::grid::{Grid, Sweep, TILE};
use crate::block::{self, Block};
use crate::launch::aligned;
use crate::layout::Tile;
use weir_ir::shape::element_count;

/// A worker's panels should stay in L2, but long runs in memory matter more.
const GOOD_BYTES: usize = 256 << 10;
const GOOD_RUN_BYTES: usize = 512;
const MAX_BYTES: usize = 1 << 20;
/// Fewer rows would leave most of each cache line unused.
const MIN_ROWS: usize = 16;
/// The width of a panel whose edges do not fall on those of tiles. It overlaps the next by a tile.
const LOOSE_COLUMNS: usize = 4 * TILE;
/// Between rows, to put them in different cache sets.
const PADDING: usize = 16;

/// The index space as planes of `rows` by `columns`, where rows are [`Grid::crossing`].
pub struct TransposedPanels {
    rows: usize,
    columns: usize,
    /// From one panel to the next.
    height: usize,
    width: usize,
    /// The columns that a panel holds, and the elements from one of its rows to the next.
    held: usize,
    pitch: usize,
    /// Of one panel for each stream that needs them.
    pub bytes: usize,
}

/// A panel's first row, counted through all planes, and its first column.
pub type Corner = (usize, usize);

impl TransposedPanels {
    /// Also gives each stream that crosses memory its place among a worker's panels.
    pub fn new(
        dims: &[usize],
        grid: &Grid,
        streams: &mut [MemoryStream],
        passes: usize,
        workers: usize,
    ) -> Option<TransposedPanels> {
        let axis = grid.crossing?;
        let (rows, columns) = (dims[axis], element_count(&dims[axis + 1..]));
        let sizes = || streams.iter().filter(|it| it.crossing.is_some()).map(|it| it.size);
        let (narrowest, size) = (sizes().min()?, sizes().sum::<usize>());

        let (extent, strips) = (grid.extent, grid.sweep == Sweep::Strips);
        let any_order = !strips || extent.inner == 1 && passes <= 1;
        let is_row = strips && extent.inner == 1 && extent.reduced == columns;
        let (width, held, padded) = if grid.columns == columns {
            (grid.tile_columns, grid.tile_columns, grid.tile_rows == 1)
        } else if is_row && any_order {
            (TILE, TILE, true)
        } else if any_order && 2 * MIN_ROWS * columns * size > MAX_BYTES {
            (LOOSE_COLUMNS, LOOSE_COLUMNS + TILE, true)
        } else if extent.inner > grid.tile_columns && columns < extent.reduced * extent.inner {
            // Every strip would fill the same panels again.
            return None;
        } else {
            // Rows can be padded only if no tile crosses from one to the next.
            let are_whole_tiles = [columns, extent.reduced].iter().all(|it| it % TILE == 0);
            (columns, columns, is_row || strips && extent.inner == 1 && are_whole_tiles)
        };
        let pitch = held + if padded { PADDING } else { 0 };

        let row_bytes = pitch * size;
        let tallest = (GOOD_BYTES / row_bytes)
            .max(GOOD_RUN_BYTES / narrowest)
            .min(MAX_BYTES / row_bytes)
            .min(extent.elements() / (2 * workers * held))
            .max(MIN_ROWS);
        let height = rows.div_ceil(rows.div_ceil(tallest)).next_multiple_of(MIN_ROWS).min(rows);
        if height * row_bytes > 4 * MAX_BYTES {
            return None;
        }
        let mut bytes = 0;
        for stream in streams {
            if let Some(crossing) = &mut stream.crossing {
                crossing.panel = bytes;
                bytes += aligned(height * pitch * stream.size);
            }
        }
        Some(TransposedPanels { rows, columns, height, width, held, pitch, bytes })
    }

    /// Whether a panel holds only a part of each of its rows.
    pub fn is_narrow(&self) -> bool {
        self.width < self.columns
    }

    /// The tile that is likely to run after this one.
    #[inline]
    pub fn after(&self, tile: Tile) -> Tile {
        let step = if self.is_narrow() { self.columns } else { tile.length };
        Tile { start: tile.start + step, ..tile }
    }

    /// The panel that an element belongs to, and its row and column in it.
    #[inline]
    fn locate(&self, index: usize) -> (Corner, usize, usize) {
        let (row, column) = (index / self.columns, index % self.columns);
        let (down, across) = (row % self.rows % self.height, column % self.width);
        ((row - down, column - across), down, across)
    }

    fn shape(&self, (row, column): Corner) -> (usize, usize) {
        (self.height.min(self.rows - row % self.rows), self.held.min(self.columns - column))
    }

    /// The panel that holds all of a tile, if one does, and the element at which it starts there.
    #[inline]
    pub fn find(&self, tile: Tile) -> Option<(Corner, usize)> {
        let (corner, down, across) = self.locate(tile.start);
        let (height, held) = self.shape(corner);
        let rows_adjoin = self.pitch == self.columns && held == self.columns;
        let room = if rows_adjoin { (height - down) * held } else { held };
        (across + tile.length <= room).then_some((corner, down * self.pitch + across))
    }

    /// Groups the items `0..count` by the panel that each one's first element belongs to.
    pub fn group(&self, count: usize, first: impl Fn(usize) -> usize) -> Vec<Box<[usize]>> {
        let mut all: Vec<_> = (0..count).map(|item| (self.locate(first(item)).0, item)).collect();
        all.sort_unstable_by_key(|&((row, column), item)| (row / self.rows, column, item));
        let groups = all.chunk_by(|a, b| a.0 == b.0);
        groups.map(|group| group.iter().map(|&(_, item)| item).collect()).collect()
    }

    /// Copies a stream's part of a panel from its `memory`. Its rows are `stride` apart there.
    ///
    /// # Safety
    /// The stream can be read, and `to` is its place among the worker's own panels.
    pub unsafe fn fill(
        &self,
        to: *mut u8,
        (stream, memory, stride): (&MemoryStream, *mut u8, isize),
        corner: Corner,
    ) {
        /// Columns that are copied together, so that their cache lines stay at hand.
        const INTERLEAVE: usize = 16;
        let ((height, held), size) = (self.shape(corner), stream.size);
        let (to, distinct) = (Block::rows(to, self.pitch), if stride == 0 { 1 } else { height });
        let top = Tile::run(corner.0 * self.columns + corner.1, held);
        stream.layout.runs(top, |columns, offset, step| {
            let from = Block::new(memory.wrapping_offset(offset * size as isize), stride, step);
            let (to, count) = (to.at(0, columns.start, size), columns.len());
            let part = if stride == 1 { count } else { INTERLEAVE };
            for at in (0..count).step_by(part) {
                let (to, from) = (to.at(0, at, size), from.at(0, at, size));
                // SAFETY: the caller's promise, and these rows lie in one plane.
                unsafe { block::copy(size, to, from, distinct, part.min(count - at)) };
            }
        });
        if distinct < height {
            let first = Block::rows(to.start, 0);
            // SAFETY: the other rows are the panel's too.
            unsafe { block::copy(size, to.at(1, 0, size), first, height - 1, held) };
        }
    }
}
