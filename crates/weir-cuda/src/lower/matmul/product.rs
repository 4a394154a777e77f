//! A product as weir's own kernels take it; see `product.cuh`.

use super::matrix_strides;
use crate::kernels::{File, type_name};
use crate::lower::arguments::Arguments;
use crate::lower::{Grid, Lowering, MAX_BLOCK};
use weir_ir::kernel::{Addend, Arg, FAULTS_ARG, Index, MatMul};
use weir_ir::quantized::{Format, GatherMatMul};
use weir_ir::{DType, Error, Result};

/// `x @ weights` for each item of a batch. The rows of `x` are contiguous.
#[derive(Clone)]
pub(super) struct Product {
    pub dtype: DType,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// Each dimension's length, and its strides in `x`, the weights and the addend. Fastest first.
    pub batch: Vec<(usize, [isize; 3])>,
    pub x: Arg,
    pub x_stride: isize,
    /// The weights, and if they are quantized their scales and biases. Each has a stride for its
    /// matrices and one for their rows.
    pub stacks: Vec<(Arg, [isize; 2])>,
    /// That of dense weights. See [`MatMul::b`].
    pub weights_dtype: DType,
    pub format: Option<Format>,
    /// Whether the weights are stored as `[n, k]`.
    pub is_k_major: bool,
    pub expert_indices: Option<Index>,
    pub addend: Option<Addend>,
    /// With split-K, the length of a part. `out` then takes `[batch, m, parts, n]` in float32.
    pub part: Option<usize>,
    pub out: Arg,
}

/// The part of the result that a block or a team takes.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub rows: usize,
    pub columns: usize,
    /// Whether it takes the rows of several items that have one expert.
    pub is_grouped: bool,
}

impl Product {
    pub fn dense(
        &MatMul { ref batch, m, n, k, ref a, ref b, ref addend, out, .. }: &MatMul,
    ) -> Product {
        let [b_k, b_n] = matrix_strides(b);
        let c = addend.as_ref().map_or(a, |addend| &addend.c);
        let dims = batch.iter().enumerate().rev().filter(|&(_, &length)| length > 1);
        Product {
            dtype: a.dtype,
            m,
            n,
            k,
            batch: dims
                .map(|(dim, &length)| (length, [a, b, c].map(|it| it.strides[dim])))
                .collect(),
            x: a.address,
            x_stride: matrix_strides(a)[0],
            stacks: vec![(b.address, [1, if b_n == 1 { b_k } else { b_n }])],
            weights_dtype: b.dtype,
            format: None,
            is_k_major: b_n != 1,
            expert_indices: None,
            addend: addend.clone(),
            part: None,
            out,
        }
    }

    pub fn gathered(kernel: &GatherMatMul) -> Product {
        let &GatherMatMul { batch, m, n, k, ref x, ref packing, out, .. } = kernel;
        let groups =
            packing.iter().flat_map(|it| [&it.scales, it.biases.as_ref().unwrap_or(&it.scales)]);
        let stacks = [&kernel.weights].into_iter().chain(groups);
        let items = kernel.expert_indices.as_ref().map(|_| (batch, [(m * k) as isize, 0, 0]));
        Product {
            dtype: x.dtype,
            m,
            n,
            k,
            batch: items.into_iter().collect(),
            x: x.address,
            x_stride: k as isize,
            stacks: stacks.map(|it| (it.address, [it.strides[0], it.strides[1]])).collect(),
            weights_dtype: x.dtype,
            format: packing.as_ref().map(|packing| packing.format),
            is_k_major: kernel.transposed,
            expert_indices: kernel.expert_indices.clone(),
            addend: None,
            part: None,
            out,
        }
    }

    /// Each part of K counts as one.
    pub fn items(&self) -> usize {
        let parts = self.part.map_or(1, |part| self.k.div_ceil(part));
        parts * self.batch.iter().map(|&(length, _)| length).product::<usize>()
    }

    /// How many neighbouring items are likely to have one expert. Large batches come sorted.
    pub fn items_per_expert(&self) -> usize {
        self.expert_indices.as_ref().map_or(1, |indices| self.items().div_ceil(indices.length))
    }

    /// Whether the two can be one launch.
    pub fn is_sibling_of(&self, other: &Product) -> bool {
        let kind = |it: &Product| {
            let lengths: Vec<usize> = it.batch.iter().map(|&(length, _)| length).collect();
            (
                it.dtype,
                [it.m, it.k],
                lengths,
                it.format,
                it.is_k_major,
                it.addend.is_some(),
                it.part,
            )
        };
        kind(self) == kind(other) && self.expert_indices == other.expert_indices
    }

    /// The type of its weights in `weights.cuh`.
    pub fn weights_type(&self) -> String {
        let element = type_name(self.dtype);
        match self.format {
            None => format!("Dense<{element}, {}>", type_name(self.weights_dtype)),
            Some(Format { mode, bits, group_size }) => {
                format!("Quantized<{element}, {mode:?}, {bits}, {group_size}>")
            }
        }
    }

    pub fn write_weights(&self, arguments: &mut Arguments) {
        for &(address, [matrix_stride, row_stride]) in &self.stacks {
            arguments.arg(address).stride(matrix_stride).stride(row_stride);
        }
    }

    /// The arguments of `Routing`, and its type.
    fn routing(&self) -> (Arguments, &'static str) {
        let mut arguments = Arguments::default();
        let Some(Index { values, length, fault, .. }) = &self.expert_indices else {
            return (arguments, "void");
        };
        arguments.arg(values.address).stride(values.strides[0]).size(*length);
        arguments.arg(FAULTS_ARG).size(fault.unwrap_or(0) as usize);
        (arguments, type_name(values.dtype))
    }

    fn write_sibling(&self, tile: Tile, arguments: &mut Arguments) {
        arguments.size(self.n.div_ceil(tile.columns));
        self.write_weights(arguments);
        arguments.size(self.n).arg(self.x).stride(self.x_stride).arg(self.out);
        if let Some(Addend { c, alpha, beta }) = &self.addend {
            let [down, across] = matrix_strides(c);
            arguments.arg(c.address).stride(down).stride(across);
            arguments.size(*alpha as usize).size(*beta as usize);
        }
        for &(length, [of_x, of_weights, of_c]) in &self.batch {
            arguments.divisor(length).stride(of_x).stride(of_weights).stride(of_c);
        }
    }
}

impl Lowering<'_> {
    /// The `Product` type of `product.cuh`, its arguments, and the most tiles that it can have. If
    /// the tiles are grouped, this launches the kernel that finds them.
    pub(super) fn describe(
        &mut self,
        siblings: &[Product],
        tile: Tile,
    ) -> Result<(String, Arguments, usize)> {
        let product @ &Product { m, k, is_k_major, .. } = &siblings[0];
        let (items, tiles_in_item) = (product.items(), m.div_ceil(tile.rows));
        let across: usize = siblings.iter().map(|it| it.n.div_ceil(tile.columns)).sum();
        let tiles = items * tiles_in_item * across;
        if i32::try_from(tiles).is_err() {
            return Err(Error::Unsupported(format!(
                "[matmul] The GPU takes fewer than 2^31 tiles in a product, but got {tiles}."
            )));
        }

        let (mut arguments, index_type) = product.routing();
        arguments.size(m).size(k).size(items * tiles_in_item).size(across);
        if let Some(part) = product.part {
            arguments.size(part).size(k.div_ceil(part));
        }
        if tile.is_grouped {
            let (table, (mut of_cut, _)) = (self.temporary(4 * (items + 2)), product.routing());
            of_cut.arg(table).size(items).size(tile.rows / m);
            let threads = [items.next_power_of_two().clamp(32, MAX_BLOCK), 1];
            let (instance, blocks) = (format!("cut_into_groups<{index_type}>"), [1, 1]);
            self.template(File::GemmFma, instance, Grid { blocks, threads }, of_cut);
            arguments.arg(table);
        }
        arguments.divisor(tiles_in_item);
        siblings.iter().for_each(|sibling| sibling.write_sibling(tile, &mut arguments));

        let epilogue = match (product.part, &product.addend) {
            (Some(_), _) => "Partial",
            (_, Some(_)) => "Addend",
            _ => "Plain",
        };
        let (weights, rank, count) = (product.weights_type(), product.batch.len(), siblings.len());
        let is_grouped = tile.is_grouped;
        let kind = format!(
            "Product<{weights}, {is_k_major}, {index_type}, {is_grouped}, {rank}, {epilogue}, {count}>"
        );
        Ok((kind, arguments, tiles))
    }
}
