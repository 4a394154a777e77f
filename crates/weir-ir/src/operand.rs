//! How kernels refer to memory.

use crate::{DType, Strides};

/// A byte address on a device. On the CPU it is a pointer.
pub type Address = u64;

/// A kernel argument: an index into the launch's table of 64-bit values.
pub type Arg = u32;

/// The argument that holds the address of the launch's first fault slot.
pub const FAULTS_ARG: Arg = 0;

/// Strided memory. The kernel that holds it says which dimensions the strides are for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    /// The argument with the address of the element whose coordinates are all 0.
    pub address: Arg,
    pub dtype: DType,
    pub strides: Strides,
}

/// An array of indices into one axis. Negative ones count from the end.
///
/// One outside `-length..length` reads zeros or writes nothing. The first such, in the order of the
/// picks, is written as an `i64` to the launch's slot number `fault`. A GPU looks only a bounded way
/// back for an earlier one, so among very many picks it may write a later one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Index {
    /// Any integer dtype, with one stride for each axis of the kernel's `index_shape`.
    pub values: Access,
    pub length: usize,
    /// The stride of the indexed axis.
    pub stride: isize,
    /// All of a kernel's indices have one, or none has. Those of a gathered matmul have.
    pub fault: Option<u32>,
}
