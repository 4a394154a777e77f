//! The GEMM and GEMV loops for one dtype and instruction set, as a table of function pointers.

use super::{gemv, micro_kernel, pack};
use crate::block::Block;
use crate::elementwise::{self, Loop};
use crate::number::Number;
use crate::reduce::Reducer;
use crate::simd::{Bf16Unit, Portable, Square, Vector, Widen, vectorized, with_vectors};
use half::{bf16, f16};
use num_complex::Complex32;
use weir_ir::{DType, ReduceOp, Scalar};

/// Operands are *stored* in the dtype, and are packed, multiplied and summed in its accumulator.
#[derive(Clone, Copy)]
pub struct Blas {
    pub dtype: DType,
    /// Bytes in a stored element, and in an accumulated one.
    pub stored_size: usize,
    pub size: usize,
    /// Bytes in an element of a result or an addend, and in one of `b`.
    pub result_size: usize,
    pub weight_size: usize,
    pub lanes: usize,
    /// The columns in a micro-panel of `b`.
    pub nr: usize,
    /// Casts to and from the accumulator, where it differs from the dtype.
    pub widen: Option<Loop>,
    pub narrow: Option<Loop>,
    pub sum: Reducer,
    pub multiply: unsafe fn(&micro_kernel::MicroPanelGemm),
    pub pack_rows: unsafe fn(pack::PackedB, Block, usize, usize),
    /// Only for real dtypes.
    pub gemv_dot: Option<unsafe fn(&gemv::GemvArgs)>,
    pub gemv_axpy: unsafe fn(&gemv::GemvArgs),
    blend: unsafe fn(Block, Block, [u64; 2], usize, usize),
}

impl Blas {
    pub fn new(dtype: DType) -> Option<Blas> {
        #[cfg(target_arch = "x86_64")]
        if dtype == DType::C64 && crate::simd::Isa::current() >= crate::simd::Isa::Avx2 {
            return Blas::of::<Complex32, crate::simd::x86::C32x4>(dtype);
        }
        with_vectors!(|Single, Double| match dtype {
            DType::F16 => Blas::real::<f16, Single>(dtype),
            DType::BF16 => Blas::real::<bf16, Single>(dtype),
            DType::F32 => Blas::real::<f32, Single>(dtype),
            DType::F64 => Blas::real::<f64, Double>(dtype),
            DType::C64 => Blas::of::<Complex32, Portable<Complex32, 2>>(dtype),
            _ => None,
        })
    }

    fn real<T: gemv::Unpack<V>, V: Square>(dtype: DType) -> Option<Blas> {
        Some(Blas { gemv_dot: Some(gemv::gemv_dot::<T, V>), ..Blas::of::<T, V>(dtype)? })
    }

    fn of<T: Widen<V>, V: Vector>(dtype: DType) -> Option<Blas> {
        let wide = dtype.accumulator();
        Some(Blas {
            dtype,
            stored_size: dtype.size(),
            size: wide.size(),
            result_size: dtype.size(),
            weight_size: dtype.size(),
            lanes: V::LANES,
            nr: micro_kernel::panel_vectors::<V>() * V::LANES,
            widen: elementwise::cast(dtype, wide).filter(|_| wide != dtype),
            narrow: elementwise::cast(wide, dtype).filter(|_| wide != dtype),
            sum: Reducer::new(ReduceOp::Sum, wide)?,
            multiply: micro_kernel::multiply::<V>,
            pack_rows: pack::pack_rows::<T, V>,
            gemv_dot: None,
            gemv_axpy: gemv::gemv_axpy::<T, V>,
            blend: blend::<V::Element>,
        })
    }

    /// The same, for results and addends in the accumulator's dtype.
    pub fn unrounded(self) -> Blas {
        Blas { result_size: self.size, narrow: None, ..self }
    }

    /// The same, for a `b` in another dtype with this accumulator. Only its GEMV can be used.
    pub fn widening(self, weights: Blas) -> Blas {
        let Blas { weight_size, gemv_dot, gemv_axpy, .. } = weights;
        Blas { weight_size, gemv_dot, gemv_axpy, ..self }
    }

    /// Whether the dtype is multiplied two terms at a time, by `vdpbf16ps`.
    pub fn has_pairs(&self) -> bool {
        self.dtype == DType::BF16 && Bf16Unit::current() == Bf16Unit::Dot
    }

    /// Runs the micro-kernel on any number of rows.
    ///
    /// # Safety
    /// As for [`micro_kernel::multiply`].
    #[inline]
    pub unsafe fn multiply_rows(&self, mut call: micro_kernel::MicroPanelGemm) {
        let mut left = call.rows;
        while left > 0 {
            // Fewer than four rows would leave the multipliers waiting.
            let leaves_few = (micro_kernel::MR + 1..micro_kernel::MR + 4).contains(&left);
            call.rows = if leaves_few { 4 } else { left.min(micro_kernel::MR) };
            // SAFETY: the caller's promise.
            unsafe { (self.multiply)(&call) };
            call.a = call.a.at(call.rows, 0, self.size);
            call.out = call.out.at(call.rows, 0, self.size);
            if let Some(addend) = &mut call.addend {
                *addend = addend.at(call.rows, 0, self.size);
            }
            left -= call.rows;
        }
    }

    /// A factor for [`Blas::blend`].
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
    // SAFETY: a factor holds an element in its low bytes.
    let [alpha, beta] = factors.map(|word| unsafe { (&raw const word).cast::<T>().read() });
    vectorized(
        #[inline(always)]
        move || {
            for row in 0..rows {
                let (sums, addend) = (sums.element::<T>(row, 0), addend.element::<T>(row, 0));
                for column in 0..columns {
                    // SAFETY: the promise made to `Blas::blend`.
                    unsafe {
                        let sum = sums.add(column);
                        *sum = alpha.times(*sum).plus(beta.times(*addend.add(column)));
                    }
                }
            }
        },
    );
}
