//! CUDA kernels that the user writes.

use crate::array::check_size;
use crate::primitive::{SavedTuple, TuplePrimitive, bind_tuple};
use crate::primitives::Cotangents;
use crate::{Array, DType, Error, Result, Scalar, device};
use std::sync::Arc;
use weir_ir::custom::{Call, Code, Output, Text};
use weir_ir::shape::{contiguous_strides, element_count};
use weir_ir::{Prim, Shape, invalid};

const OP: &str = "cuda_kernel";

/// CUDA's limits on the threads of a block, and on the blocks of a grid.
pub(super) const MAX_THREADS: [usize; 3] = [1024, 1024, 64];
pub(super) const MAX_BLOCKS: [usize; 3] = [i32::MAX as usize, 65535, 65535];

/// The body of a CUDA function, whose signature follows from each call.
#[derive(Clone, Debug, Default)]
pub struct CudaKernel {
    pub name: String,
    pub input_names: Vec<String>,
    pub output_names: Vec<String>,
    pub source: String,
    /// Goes before the function.
    pub header: String,
}

/// The value of a template parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Template {
    Type(DType),
    Int(i32),
    Bool(bool),
}

impl Template {
    /// The kind of the parameter, and its value, in C++.
    pub(super) fn spelled(self) -> (&'static str, String) {
        match self {
            Template::Type(dtype) => ("typename", type_name(dtype)),
            Template::Int(number) => ("int", number.to_string()),
            Template::Bool(flag) => ("bool", flag.to_string()),
        }
    }
}

/// What one run of a kernel reads and writes, and with how many threads.
#[derive(Clone, Debug, Default)]
pub struct CudaLaunch {
    /// The kernel sees each in row-major order.
    pub inputs: Vec<Array>,
    pub outputs: Vec<(Vec<usize>, DType)>,
    /// In threads. It is rounded up to whole blocks.
    pub grid: [usize; 3],
    /// The threads of a block, cut down to the grid.
    pub threadgroup: [usize; 3],
    /// The bytes of a block's `extern __shared__` array.
    pub shared_memory: u32,
    /// Without it, the outputs start with any contents.
    pub init_value: Option<f64>,
}

/// An input's shape, strides or number of axes, which the source has asked for by its name.
pub(super) struct Description {
    pub name: String,
    /// The type and the number of its elements. Without them it is an `int`.
    pub axes: Option<(&'static str, usize)>,
    pub bytes: Vec<u8>,
}

pub(super) fn type_name(dtype: DType) -> String {
    match dtype {
        DType::Bool => "bool".into(),
        DType::F32 => "float".into(),
        DType::F64 => "double".into(),
        _ => format!("{}_t", dtype.name()),
    }
}

fn check_identifier(op: &str, name: &str) -> Result<()> {
    let is_letter = |c: char| c.is_ascii_alphabetic() || c == '_';
    if name.starts_with(is_letter) && name.chars().all(|c| is_letter(c) || c.is_ascii_digit()) {
        return Ok(());
    }
    Err(invalid!("[{op}] {name:?} cannot be a name in C++."))
}

impl CudaKernel {
    /// The whole text that is compiled for a launch, but for weir's declarations.
    pub fn text(&self, template: &[(String, Template)], launch: &CudaLaunch) -> Result<String> {
        Ok(self.expand(template, launch)?.0)
    }

    /// The outputs. The kernel is compiled at once, unless it is in the cache.
    ///
    /// # Safety
    /// The kernel stays within its arrays, and writes only to its outputs.
    pub unsafe fn call(
        &self,
        template: &[(String, Template)],
        launch: &CudaLaunch,
    ) -> Result<Vec<Array>> {
        let (text, values) = self.expand(template, launch)?;
        launch.record_in_3d(OP, self.symbol(), Text::Source(text), values)
    }

    pub(super) fn symbol(&self) -> String {
        format!("custom_kernel_{}", self.name)
    }

    pub(super) fn check(
        &self,
        op: &str,
        template: &[(String, Template)],
        launch: &CudaLaunch,
    ) -> Result<()> {
        let counts = [
            ("inputs", self.input_names.len(), launch.inputs.len()),
            ("outputs", self.output_names.len(), launch.outputs.len()),
        ];
        if let Some((what, named, given)) = counts.iter().find(|count| count.1 != count.2) {
            return Err(invalid!("[{op}] {} has {named} {what}, but got {given}.", self.name));
        }
        let names = self.input_names.iter().chain(&self.output_names);
        let mut names = names.chain(template.iter().map(|(name, _)| name));
        check_identifier(op, &self.symbol())?;
        names.try_for_each(|name| check_identifier(op, name))
    }

    pub(super) fn descriptions(&self, op: &str, launch: &CudaLaunch) -> Result<Vec<Description>> {
        let mut descriptions = Vec::new();
        if !["_shape", "_strides", "_ndim"].iter().any(|suffix| self.source.contains(suffix)) {
            return Ok(descriptions);
        }
        for (name, input) in self.input_names.iter().zip(&launch.inputs) {
            let mut add = |suffix, axes, bytes: Result<Vec<u8>>| {
                let name = format!("{name}_{suffix}");
                if self.source.contains(&name) {
                    descriptions.push(Description { name, axes, bytes: bytes? });
                }
                Ok::<_, Error>(())
            };
            let shape = if input.ndim() == 0 { &[1] } else { input.shape() };
            let lengths: Result<Vec<i32>, _> = shape.iter().map(|&at| at.try_into()).collect();
            let too_long = |_| invalid!("[{op}] An axis is too long for {name}_shape.");
            let lengths = lengths.map(|all| bytemuck::cast_slice(&all).to_vec()).map_err(too_long);
            add("shape", Some(("int", shape.len())), lengths)?;
            let strides = bytemuck::cast_slice(&contiguous_strides(shape)).into();
            add("strides", Some(("int64_t", shape.len())), Ok(strides))?;
            add("ndim", None, Ok((input.ndim() as i32).to_ne_bytes().into()))?;
        }
        Ok(descriptions)
    }

    /// The text, and the bytes of the parameters that follow the pointers.
    fn expand(
        &self,
        template: &[(String, Template)],
        launch: &CudaLaunch,
    ) -> Result<(String, Vec<Vec<u8>>)> {
        self.check(OP, template, launch)?;
        let (mut declared, mut names, mut values) = (Vec::new(), Vec::new(), Vec::new());
        let mut add = |kind: String, name: &String| {
            declared.push(format!("{kind} {name}"));
            names.push(name.clone());
        };
        for (name, input) in self.input_names.iter().zip(&launch.inputs) {
            add(format!("const {}*", type_name(input.dtype())), name);
        }
        for (name, (_, dtype)) in self.output_names.iter().zip(&launch.outputs) {
            add(format!("{}*", type_name(*dtype)), name);
        }
        for Description { name, axes, bytes } in self.descriptions(OP, launch)? {
            let axes = axes.map(|(element, count)| format!("const WeirAxes<{element}, {count}>"));
            add(axes.unwrap_or("const int".into()), &name);
            values.push(bytes);
        }
        let choose = |(name, value): &(String, Template)| {
            let (kind, value) = value.spelled();
            (format!("{kind} {name}, "), value)
        };
        let (open, chosen): (String, Vec<_>) = template.iter().map(choose).unzip();
        let [declared, names, chosen] = [declared, names, chosen].map(|list| list.join(", "));
        let (symbol, CudaKernel { header, source, .. }) = (self.symbol(), self);
        let text = format!(
            "#line 1 \"header\"\n{header}\n\
             template <{open}typename = void>\n\
             __device__ __forceinline__ void {symbol}_body({declared}) {{\n\
             #line 1 \"source\"\n{source}\n}}\n\
             extern \"C\" __global__ void {symbol}({declared}) {{\n\
             {symbol}_body<{chosen}>({names});\n}}\n"
        );
        Ok((text, values))
    }
}

/// Runs the function `name` of PTX or a cubin. Its parameters are pointers to the inputs and to the
/// outputs, and then `scalars`, each given by its bytes.
///
/// # Safety
/// The image is sound, and the function has these parameters and is as [`CudaKernel::call`] asks.
pub unsafe fn precompiled_cuda_kernel(
    name: &str,
    image: &[u8],
    scalars: Vec<Vec<u8>>,
    launch: &CudaLaunch,
) -> Result<Vec<Array>> {
    let text = Text::Compiled([image, &[0]].concat());
    launch.record_in_3d("precompiled_cuda_kernel", name.into(), text, scalars)
}

impl CudaLaunch {
    fn blocks_and_threads(&self, op: &str) -> Result<([u32; 3], [u32; 3])> {
        let CudaLaunch { grid, threadgroup, .. } = self;
        let threads = [0, 1, 2].map(|axis| threadgroup[axis].min(grid[axis]).max(1));
        let blocks = [0, 1, 2].map(|axis| grid[axis].div_ceil(threads[axis]));
        let fits =
            |axis: usize| threads[axis] <= MAX_THREADS[axis] && blocks[axis] <= MAX_BLOCKS[axis];
        if threadgroup.contains(&0) || !(0..3).all(fits) || element_count(&threads) > MAX_THREADS[0]
        {
            return Err(invalid!(
                "[{op}] CUDA cannot run a grid of {grid:?} in threadgroups of {threadgroup:?}. A \
                 threadgroup has 1 to 1024 threads and is at most 64 deep, and a grid is at most \
                 65535 threadgroups high and deep."
            ));
        }
        Ok((blocks.map(|count| count as u32), threads.map(|count| count as u32)))
    }

    fn outputs(&self, op: &str) -> Result<Vec<Output>> {
        if self.outputs.is_empty() {
            return Err(invalid!("[{op}] A kernel needs an output."));
        }
        let output = |&(ref shape, dtype): &(Vec<usize>, DType)| {
            check_size(shape, dtype)?;
            let initial = self.init_value.map(|value| Scalar::Float(value).to_bits(dtype));
            Ok(Output { dtype, elements: element_count(shape), initial })
        };
        self.outputs.iter().map(output).collect()
    }

    /// The size of each input, and then of each output.
    pub(super) fn array_bytes(&self, op: &str) -> Result<Vec<usize>> {
        let inputs = self.inputs.iter().map(|input| (element_count(input.shape()), input.dtype()));
        let outputs = self.outputs(op)?.into_iter().map(|output| (output.elements, output.dtype));
        Ok(inputs.chain(outputs).map(|(elements, dtype)| elements * dtype.size()).collect())
    }

    fn record_in_3d(
        &self,
        op: &'static str,
        name: String,
        text: Text,
        values: Vec<Vec<u8>>,
    ) -> Result<Vec<Array>> {
        let code = Arc::new(Code { name, text, shared_bytes: self.shared_memory });
        self.record((op, ""), code, self.blocks_and_threads(op)?, values)
    }

    /// `advice` ends the errors that transforms raise later.
    pub(super) fn record(
        &self,
        (op, advice): (&'static str, &'static str),
        code: Arc<Code>,
        (blocks, threads): ([u32; 3], [u32; 3]),
        values: Vec<Vec<u8>>,
    ) -> Result<Vec<Array>> {
        let outputs = self.outputs(op)?;
        if !device::target_has(|target| target.custom_kernels) {
            return Err(Error::Device(format!("[{op}] This runs only on a CUDA GPU.")));
        }
        // A kernel that does not compile must fail here, and not the work that it would run with.
        weir_runtime::backend(device::current())?.load(&code)?;
        let mut input_bytes = self.array_bytes(op)?;
        input_bytes.truncate(self.inputs.len());
        let call = Arc::new(Call { code, blocks, threads, input_bytes, outputs, values });
        let results = self.outputs.iter().map(|(shape, dtype)| (shape[..].into(), *dtype));
        bind_tuple(Run { op, advice, call, results: results.collect() }, self.inputs.iter())
    }
}

struct Run {
    op: &'static str,
    advice: &'static str,
    call: Arc<Call>,
    results: Vec<(Shape, DType)>,
}

impl Run {
    fn no_rule<T>(&self, rule: &str) -> Result<T> {
        let Run { op, advice, .. } = self;
        Err(invalid!(
            "[{op}] A kernel has no {rule} rule. Give it one with custom_function.{advice}"
        ))
    }
}

impl TuplePrimitive for Run {
    fn lower(&self, inputs: &[&Array]) -> Result<Vec<Array>> {
        // The grid was chosen for these shapes, so a shapeless trace must not serve others.
        inputs.iter().for_each(|input| _ = input.shape());
        Array::record_tuple(Prim::Custom(self.call.clone()), &[], inputs, self.results.clone())
    }

    fn vjp(&self, _: &SavedTuple, _: &[Option<Array>]) -> Cotangents {
        self.no_rule("vjp")
    }

    fn jvp(&self, _: &SavedTuple, _: &[Option<Array>]) -> Result<Vec<Option<Array>>> {
        self.no_rule("jvp")
    }

    fn batch(&self, _: &[Array], _: &[bool]) -> Result<Vec<Array>> {
        self.no_rule("vmap")
    }

    fn saved_inputs(&self, wanted: &[bool]) -> Vec<bool> {
        vec![false; wanted.len()]
    }
}
