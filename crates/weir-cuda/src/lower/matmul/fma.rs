//! Products on the FMA units; see `gemm_fma.cu`.

use super::float32;
use super::product::{Product, Tile};
use crate::kernels::{Body, File};
use crate::lower::{Grid, Lowering, epilogue};
use weir_ir::Result;
use weir_ir::kernel::Fused;

/// The terms that one thread of a GEMV sums.
const RUN: usize = 32;

impl Lowering<'_> {
    pub(super) fn product_by_fma(&mut self, product: &Product) -> Result<()> {
        let (&Product { m, n, k, .. }, alone) = (product, std::slice::from_ref(product));
        if m * product.items_per_expert() > 12 && n > 16 {
            return self.gemm_fma(product, None);
        }
        let rows = if m == 1 { 1 } else { 4 };
        let columns = if product.is_k_major || product.format.is_none() { 4 } else { 8 };
        let (kind, arguments, tiles) =
            self.describe(alone, Tile { rows, columns, is_grouped: false })?;
        let width = match k.div_ceil(RUN) {
            ..=2 => 1,
            3..=16 => 8,
            _ => 32,
        };
        let instance = format!("gemv_fma<{kind}, {rows}, {columns}, {width}>");
        self.template(File::GemmFma, instance, Grid::line(tiles * width), arguments);
        Ok(())
    }

    pub(super) fn gemm_fma(&mut self, product: &Product, epilogue: Option<Fused>) -> Result<()> {
        let (&Product { m, n, .. }, gpu) = (product, self.abilities);
        let shared_rows = m * product.items_per_expert();
        let large_tiles = (product.items() * m).div_ceil(128) * n.div_ceil(64);
        let rows = if shared_rows > 96 && large_tiles >= gpu.multiprocessors { 128 } else { 32 };
        let tile = Tile { rows, columns: 64, is_grouped: shared_rows > m && 2 * m <= rows };
        let (kind, mut arguments, tiles) = self.describe(std::slice::from_ref(product), tile)?;
        let blocks = if tile.is_grouped { tiles.min(16 * gpu.multiprocessors) } else { tiles };
        let instance = format!("gemm_fma<{kind}, {rows}, {}>", float32::epilogue_type(&epilogue));
        let body =
            epilogue::attach(Body::Template(File::GemmFma, instance), epilogue, &mut arguments);
        self.launch(body, Grid::line(blocks * Grid::BLOCK), arguments);
        Ok(())
    }
}
