//! Packing: copies of operands into the layout and dtype that the micro-kernel reads, and of
//! results back. See [`super::gemm`].

use super::blas::Blas;
use super::micro_kernel::panel_vectors;
use crate::block::{self, Block};
use crate::fused::Site;
use crate::simd::{Vector, Widen, prefetch};
use std::ptr::null;

/// A block of `b`, as micro-panels of NR columns. Strides count elements.
#[derive(Clone, Copy)]
pub struct PackedB {
    pub start: *mut u8,
    pub panel_stride: usize,
    pub row_stride: isize,
}

impl PackedB {
    #[inline(always)]
    pub fn panel(self, index: usize, size: usize) -> Block {
        Block::new(self.start.wrapping_add(index * self.panel_stride * size), self.row_stride, 1)
    }
}

impl Blas {
    /// Bytes that [`Blas::pack`] writes.
    pub fn packed_bytes(&self, kc: usize, columns: usize) -> usize {
        (kc + 1) * columns.next_multiple_of(self.nr) * self.size
    }

    /// The micro-panels that [`Blas::pack`] leaves at `start`.
    pub fn packed(&self, start: *mut u8, kc: usize) -> PackedB {
        // The spare row keeps micro-panels from falling in the same cache sets.
        let panel_stride = (kc + 1) * self.nr;
        PackedB { start, panel_stride, row_stride: self.nr as isize }
    }

    /// The micro-panels of a block that needs no packing: accumulated elements, in contiguous rows
    /// of whole vectors.
    pub fn unpacked(&self, b: Block, columns: usize) -> Option<PackedB> {
        (self.widen.is_none() && b.column_stride == 1 && columns.is_multiple_of(self.lanes))
            .then(|| self.in_rows(b))
    }

    /// [`Blas::unpacked`], for a block that is known to qualify.
    pub fn in_rows(&self, b: Block) -> PackedB {
        PackedB { start: b.start, panel_stride: self.nr, row_stride: b.row_stride }
    }

    /// Packs a stored block, padding its last vector with zeros.
    ///
    /// # Safety
    /// Both are valid, and `staging` has room for one micro-panel.
    pub unsafe fn pack(
        &self,
        to: PackedB,
        from: Block,
        kc: usize,
        columns: usize,
        staging: *mut u8,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            if from.column_stride == 1 {
                return (self.pack_rows)(to, from, kc, columns);
            }
            for (index, column) in (0..columns).step_by(self.nr).enumerate() {
                let (panel, width) = (to.panel(index, self.size), self.nr.min(columns - column));
                if width < self.nr {
                    panel.start.write_bytes(0, kc * self.nr * self.size);
                }
                self.load(panel, from.at(0, column, self.stored_size), kc, width, staging);
            }
        }
    }

    /// Copies a stored block with any strides to contiguous rows of accumulated elements.
    ///
    /// # Safety
    /// Both are valid. For a 16-bit dtype, `staging` has room for as many accumulated elements.
    pub unsafe fn load(
        &self,
        to: Block,
        from: Block,
        rows: usize,
        columns: usize,
        staging: *mut u8,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(widen) = self.widen else {
                return block::copy(self.size, to, from, rows, columns);
            };
            if from.column_stride == 1 {
                for row in 0..rows {
                    let source = from.at(row, 0, self.stored_size).start;
                    widen(to.at(row, 0, self.size).start, source, null(), null(), columns);
                }
            } else if from.row_stride == 1 {
                // Only wide elements are transposed in vectors.
                let transposed = Block::rows(staging, rows);
                self.load(transposed, from.transposed(), columns, rows, staging);
                block::copy(self.size, to, transposed.transposed(), rows, columns);
            } else {
                let gathered = Block::rows(staging, columns);
                block::copy(self.stored_size, gathered, from, rows, columns);
                self.load(to, gathered, rows, columns, staging);
            }
        }
    }

    /// Stores finished sums unless they are in place, and gives them to the epilogue if there is one.
    /// Then `out` is written only if the product is kept.
    ///
    /// # Safety
    /// As for [`Blas::store`] and [`Site::apply`].
    #[inline]
    pub unsafe fn deliver(
        &self,
        (out, site): (Block, Option<Site>),
        sums: Block,
        [rows, columns]: [usize; 2],
        staging: *mut u8,
    ) {
        let product = match site {
            Some(site) if !site.keeps_product() => {
                self.narrow.map_or(sums, |_| Block::rows(staging, columns))
            }
            _ => out,
        };
        // SAFETY: the caller's promise. Contiguous rows need no staging.
        unsafe {
            if sums != product {
                self.store(product, sums, rows, columns, staging);
            }
            if let Some(site) = site {
                site.apply(product, rows, columns);
            }
        }
    }

    /// Copies contiguous rows of accumulated elements to a stored block with any strides.
    ///
    /// # Safety
    /// As for [`Blas::load`].
    pub unsafe fn store(
        &self,
        to: Block,
        from: Block,
        rows: usize,
        columns: usize,
        staging: *mut u8,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(narrow) = self.narrow else {
                return block::copy(self.size, to, from, rows, columns);
            };
            let narrowed = if to.column_stride == 1 { to } else { Block::rows(staging, columns) };
            for row in 0..rows {
                let out = narrowed.at(row, 0, self.stored_size).start;
                narrow(out, from.at(row, 0, self.size).start, null(), null(), columns);
            }
            if to.column_stride != 1 {
                block::copy(self.stored_size, to, narrowed, rows, columns);
            }
        }
    }
}

/// [`Blas::pack`] for a block with contiguous rows, which it reads in order.
pub unsafe fn pack_rows<T: Widen<V>, V: Vector>(
    to: PackedB,
    from: Block,
    kc: usize,
    columns: usize,
) {
    // Short rows pass quickly, so the prefetch runs more of them ahead.
    let ahead = (4096 / (columns * size_of::<T>()).max(1)).clamp(4, 16) as isize * from.row_stride;
    V::enabled(
        #[inline(always)]
        move || {
            let width = panel_vectors::<V>() * V::LANES;
            for row in 0..kc {
                let mut source = from.element::<T>(row, 0);
                let mut out = to.panel(0, size_of::<V::Element>()).element::<V::Element>(row, 0);
                // SAFETY: the promise made to `Blas::pack`.
                unsafe {
                    for _ in 0..columns / width {
                        for lane in (0..panel_vectors::<V>()).map(|vector| vector * V::LANES) {
                            prefetch(source.add(lane).wrapping_offset(ahead));
                            T::widen(source.add(lane)).store(out.add(lane));
                        }
                        (source, out) = (source.add(width), out.wrapping_add(to.panel_stride));
                    }
                    for lane in (0..columns % width).step_by(V::LANES) {
                        let lanes = V::LANES.min(columns % width - lane);
                        prefetch(source.add(lane).wrapping_offset(ahead));
                        T::widen_first(source.add(lane), lanes).store(out.add(lane));
                    }
                }
            }
        },
    );
}
