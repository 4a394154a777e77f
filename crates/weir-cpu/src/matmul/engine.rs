//! The loops of a product for one dtype, behind one untyped interface.

use super::{micro, pack, thin};
use crate::block::Block;
use crate::elementwise::{self, Loop};
use crate::number::Number;
use crate::reduce::Reducer;
use crate::simd::{Portable, Vector, Widen, vectorized, with_vectors};
use half::{bf16, f16};
use num_complex::Complex32;
use weir_ir::{DType, ReduceOp, Scalar};

/// Operands are *stored* in the dtype, and are packed, multiplied and summed in its accumulator.
#[derive(Clone, Copy)]
pub struct Engine {
    pub dtype: DType,
    /// Bytes in a stored element, and in an accumulated one.
    pub stored_size: usize,
    pub size: usize,
    pub lanes: usize,
    /// Columns in a panel of the right operand.
    pub panel_width: usize,
    /// Casts to and from the accumulator, where it differs from the dtype.
    pub widen: Option<Loop>,
    pub narrow: Option<Loop>,
    pub sum: Reducer,
    pub multiply: unsafe fn(&micro::Strip),
    pub pack_rows: unsafe fn(pack::Panels, Block, usize, usize),
    pub dots: unsafe fn(&thin::Slab),
    pub scaled_rows: unsafe fn(&thin::Slab),
    blend: unsafe fn(Block, Block, [u64; 2], usize, usize),
}

impl Engine {
    pub fn new(dtype: DType) -> Option<Engine> {
        #[cfg(target_arch = "x86_64")]
        if dtype == DType::C64 && crate::simd::Isa::current() >= crate::simd::Isa::Avx2 {
            return Engine::of::<Complex32, crate::simd::x86::C32x4>(dtype);
        }
        with_vectors!(|Single, Double| match dtype {
            DType::F16 => Engine::of::<f16, Single>(dtype),
            DType::BF16 => Engine::of::<bf16, Single>(dtype),
            DType::F32 => Engine::of::<f32, Single>(dtype),
            DType::F64 => Engine::of::<f64, Double>(dtype),
            DType::C64 => Engine::of::<Complex32, Portable<Complex32, 2>>(dtype),
            _ => None,
        })
    }

    fn of<T: Widen<V>, V: Vector>(dtype: DType) -> Option<Engine> {
        let wide = dtype.accumulator();
        Some(Engine {
            dtype,
            stored_size: dtype.size(),
            size: wide.size(),
            lanes: V::LANES,
            panel_width: micro::panel_vectors::<V>() * V::LANES,
            widen: elementwise::cast(dtype, wide).filter(|_| wide != dtype),
            narrow: elementwise::cast(wide, dtype).filter(|_| wide != dtype),
            sum: Reducer::new(ReduceOp::Sum, wide)?,
            multiply: micro::multiply::<V>,
            pack_rows: pack::pack_rows::<T, V>,
            dots: thin::dots::<T, V>,
            scaled_rows: thin::scaled_rows::<T, V>,
            blend: blend::<V::Element>,
        })
    }

    /// Multiplies a strip that may have any number of rows.
    ///
    /// # Safety
    /// As for [`micro::multiply`].
    #[inline]
    pub unsafe fn multiply_rows(&self, mut strip: micro::Strip) {
        let mut left = strip.rows;
        while left > 0 {
            // Fewer than four rows would leave the multipliers waiting.
            let leaves_few = (micro::ROWS + 1..micro::ROWS + 4).contains(&left);
            strip.rows = if leaves_few { 4 } else { left.min(micro::ROWS) };
            // SAFETY: the caller's promise.
            unsafe { (self.multiply)(&strip) };
            strip.a = strip.a.at(strip.rows, 0, self.size);
            strip.out = strip.out.at(strip.rows, 0, self.size);
            left -= strip.rows;
        }
    }

    /// A factor for [`Engine::blend`].
    pub fn factor(&self, value: f64) -> u64 {
        Scalar::Float(value).to_bits(self.dtype.accumulator())
    }

    /// `sums = factors[0] * sums + factors[1] * addend`.
    ///
    /// # Safety
    /// Both blocks are valid, hold accumulated elements and have contiguous rows.
    pub unsafe fn blend(
        &self,
        sums: Block,
        addend: Block,
        factors: [u64; 2],
        rows: usize,
        columns: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe { (self.blend)(sums, addend, factors, rows, columns) }
    }
}

unsafe fn blend<T: Number>(
    sums: Block,
    addend: Block,
    factors: [u64; 2],
    rows: usize,
    columns: usize,
) {
    // SAFETY: a word holds an element in its low bytes.
    let [alpha, beta] = factors.map(|word| unsafe { (&raw const word).cast::<T>().read() });
    vectorized(
        #[inline(always)]
        move || {
            for row in 0..rows {
                let (sums, addend) = (sums.element::<T>(row, 0), addend.element::<T>(row, 0));
                for column in 0..columns {
                    // SAFETY: the promise made to `Engine::blend`.
                    unsafe {
                        let sum = sums.add(column);
                        *sum = alpha.times(*sum).plus(beta.times(*addend.add(column)));
                    }
                }
            }
        },
    );
}
