//! The micro-kernel, for host ops that work on slices.

use super::engine::Engine;
use super::micro::Strip;
use crate::block::Block;
use weir_ir::DType;

/// How many elements must follow the last row of a right factor, for its last vector.
pub const SPARE: usize = 8;

/// `out += a @ b` on this thread, for `[rows, depth, columns]`. Each matrix comes with the distance
/// between its rows, and `a` also with that between its columns.
///
/// # Panics
/// If a slice is too short, or the rows of `out` overlap.
pub fn add_product(
    (out, out_pitch): (&mut [f64], usize),
    (a, [row_stride, column_stride]): (&[f64], [usize; 2]),
    (b, b_pitch): (&[f64], usize),
    [rows, depth, columns]: [usize; 3],
) {
    if rows == 0 || depth == 0 || columns == 0 {
        return;
    }
    let last = |count: usize, stride: usize| (count - 1) as u128 * stride as u128;
    assert!(columns <= out_pitch && last(rows, out_pitch) + columns as u128 <= out.len() as u128);
    assert!(last(rows, row_stride) + last(depth, column_stride) < a.len() as u128);
    assert!(last(depth, b_pitch) + (columns + SPARE) as u128 <= b.len() as u128);
    let engine = Engine::new(DType::F64).expect("float64 has products");
    let start = |slice: &[f64]| slice.as_ptr().cast_mut().cast();
    let strip = Strip {
        rows,
        columns,
        depth,
        a: Block::new(start(a), row_stride as isize, column_stride as isize),
        b: engine.in_rows(Block::rows(start(b), b_pitch)),
        out: Block::rows(out.as_mut_ptr().cast(), out_pitch),
        accumulate: true,
        ahead: None,
    };
    // SAFETY: the slices hold the matrices, and only `out` is written.
    unsafe { engine.multiply_rows(strip) };
}
