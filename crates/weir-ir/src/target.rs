//! What a device can do, for those who record and plan its work.

use crate::kernel::WithEpilogue;

/// A device's abilities. Each back end fills it in from what its driver reports, so nothing above
/// the back ends asks which one is in use, or for a card's name.
#[derive(Clone, Debug)]
pub struct Target {
    /// Whether its memory is the host's, so that plain Rust reads an array without a transfer.
    pub is_host: bool,
    /// Whether it has arithmetic on float64.
    pub float64: bool,
    /// Whether it runs [`crate::linalg::LinalgOp::Fft`].
    pub fft_kernels: bool,
    /// Whether it runs the other ops of [`crate::kernel::Kernel::Linalg`].
    pub factorizations: bool,
    /// Whether it runs [`crate::kernel::Kernel::Custom`].
    pub custom_kernels: bool,
    /// Whether it gains by [`crate::backend::Backend::prepare_concurrent`].
    pub concurrent_kernels: bool,
    /// Whether a long sort takes one pass for each byte of its keys, even one that all share.
    pub sort_pass_per_byte: bool,
    /// Whether its scatters take [`crate::kernel::Scatter::picks`].
    pub gather_in_scatter: bool,
    /// Whether they take [`crate::kernel::Scatter::sort`].
    pub shared_scatter_sort: bool,
    /// The arrays that one kernel reaches in place. Any more are copied for it.
    pub bindings: usize,
    /// Whether it runs such a kernel, and gains by it.
    pub takes_epilogue: Option<fn(&WithEpilogue) -> bool>,
    /// The most rows of a float32 matmul that widens 16-bit weights as it reads them.
    pub widening_matmul_rows: usize,
    /// Without it, products are never tiled.
    pub row_tiling: Option<RowTiling>,
    /// Whether it gives [`crate::attention::Backward::mask_gradient`].
    pub attention_mask_gradient: bool,
    /// Whether attention's gradients may be parts of one array.
    pub joined_attention_gradients: bool,
    /// The largest `head_dim` and `value_dim` that its attention kernel takes.
    pub max_attention_head_dim: usize,
    /// The most keys, and the most [`crate::attention::Lengths::rows`], that it takes.
    pub max_attention_length: usize,
}

/// Which wide products, such as logits, are computed a few rows at a time. It bears on the order in
/// which their weights' gradients are summed, so it never follows from the free memory.
#[derive(Clone, Copy, Debug)]
pub struct RowTiling {
    /// The size of the smallest such product.
    pub min_bytes: usize,
    /// The most rows in a tile, unless so few would make it tiny: a multiple of 512.
    pub rows: usize,
}

impl RowTiling {
    /// A product is wide if its rows are this many times as long as its left operand's. An MLP's
    /// are not.
    pub const MIN_ASPECT: usize = 6;
}
