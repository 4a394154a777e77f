//! Products and convolutions with a fused epilogue: elementwise ops that take each part of the result
//! while it is still in a cache or in shared memory.

use super::{Access, Arg, Fused, Kernel, Level, MatMul, Op};
use crate::DType;
use crate::convolution::Role;
use crate::rewrite::Builder;
use crate::shape::element_count;

/// It gives the bits of `producer` followed by `epilogue`.
///
/// The producer's `out` has no memory, and is never written. If the product is needed as it is, the
/// epilogue stores it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WithEpilogue {
    /// One that has a [`Kernel::result_matrix`].
    pub producer: Kernel,
    /// It has no reduction, and its `dims` are that matrix's. Value 0 is a load that stands for the
    /// matrix. A store may overwrite another load, as in any [`Fused`], but no operand of the producer.
    pub epilogue: Fused,
}

impl WithEpilogue {
    /// With the epilogue that only stores the result, if the kernel could take one.
    pub fn plain(producer: Kernel) -> Option<WithEpilogue> {
        let matrix = producer.result_matrix()?;
        let mut builder = Builder::new(matrix.dims[..].into(), 2..2);
        let product = builder.load(matrix.access(), Level::Element);
        builder.store(product, matrix.address, matrix.access().strides, Level::Element);
        Some(WithEpilogue { producer, epilogue: builder.0 })
    }

    /// What the epilogue loads, besides the product.
    pub fn loads(&self) -> impl Iterator<Item = &Access> {
        self.epilogue.values[1..].iter().filter_map(|value| match &value.op {
            Op::Load(from) => Some(from),
            _ => None,
        })
    }
}

/// A contiguous result, as rows of its last axis.
#[derive(Clone, Copy)]
pub struct ResultMatrix {
    pub address: Arg,
    pub dtype: DType,
    pub dims: [usize; 2],
}

impl ResultMatrix {
    pub fn access(self) -> Access {
        let strides = [self.dims[1] as isize, 1][..].into();
        Access { address: self.address, dtype: self.dtype, strides }
    }
}

impl Kernel {
    /// The result of a kernel that could take an epilogue.
    pub fn result_matrix(&self) -> Option<ResultMatrix> {
        let (address, dtype, dims) = match self {
            &Kernel::MatMul(MatMul { ref batch, m, n, dtype, out, .. }) => {
                (out, dtype, [element_count(batch) * m, n])
            }
            Kernel::GatherMatMul(it) => (it.out, it.x.dtype, [it.batch * it.m, it.n]),
            Kernel::Convolve(it) if it.convolution.result != Role::Weights => {
                let shape = it.convolution.shape(it.convolution.result);
                let (&columns, rows) = shape.split_last()?;
                (it.out, it.dtype, [element_count(rows), columns])
            }
            _ => return None,
        };
        Some(ResultMatrix { address, dtype, dims })
    }
}
