//! A CUDA kernel that the user wrote.

use crate::DType;
use crate::operand::Arg;
use std::sync::Arc;

/// A function for the GPU to load.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Code {
    /// The function's symbol.
    pub name: String,
    pub text: Text,
    /// The size of a block's `extern __shared__` array.
    pub shared_bytes: u32,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub enum Text {
    Source(String),
    /// Translated from Metal's language.
    Translated {
        text: String,
        allows_fma: bool,
    },
    /// PTX or a cubin, then a zero.
    Compiled(Vec<u8>),
}

/// One launch. The function's parameters are a pointer to each input, which is row-major, then a
/// pointer to each output, then `values`. Every array is aligned to 16 bytes.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Call {
    pub code: Arc<Code>,
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    pub input_bytes: Vec<usize>,
    pub outputs: Vec<Output>,
    /// The bytes of each parameter that is passed by value.
    pub values: Vec<Vec<u8>>,
}

/// A row-major array that the kernel writes.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Output {
    pub dtype: DType,
    pub elements: usize,
    /// The bits of the element that it is filled with first.
    pub initial: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Custom {
    pub call: Arc<Call>,
    pub inputs: Vec<Arg>,
    pub outputs: Vec<Arg>,
}
