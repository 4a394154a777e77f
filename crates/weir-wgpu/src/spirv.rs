//! Translates a shader for Vulkan, and adds to naga's SPIR-V what WGSL cannot say.
//!
//! - Arithmetic is marked `NoContraction`, so a driver neither fuses nor reorders it, and a result's
//!   bits do not depend on the code around it.
//! - Matrices of float16 are loaded from an array of 16-byte vectors; see `matrices_vulkan.wgsl`.
//! - Arrays that are not in a buffer have no stride.
//! - A subgroup's barrier orders workgroup memory.
//! - Cooperative matrices need Vulkan's memory model. There, threads see each other's writes only
//!   through accesses that say so, and atomics need a capability.

use foldhash::HashSet;
use naga::back::spv;
use naga::valid::{Capabilities, ValidationFlags, Validator};
use weir_ir::{Error, Result};

// The numbers are from the SPIR-V specification, and from SPV_KHR_cooperative_matrix.
const HEADER_WORDS: usize = 5;
const ID_BOUND: usize = 3;

mod op {
    pub const NAME: u32 = 5;
    pub const EXT_INST: u32 = 12;
    pub const MEMORY_MODEL: u32 = 14;
    pub const CAPABILITY: u32 = 17;
    pub const TYPES: std::ops::RangeInclusive<u32> = 19..=39;
    pub const TYPE_INT: u32 = 21;
    pub const TYPE_ARRAY: u32 = 28;
    pub const TYPE_POINTER: u32 = 32;
    pub const CONSTANT: u32 = 43;
    pub const FUNCTION: u32 = 54;
    pub const VARIABLE: u32 = 59;
    pub const LOAD: u32 = 61;
    pub const STORE: u32 = 62;
    pub const ACCESS_CHAIN: u32 = 65;
    pub const DECORATE: u32 = 71;
    /// Sums, differences and products of floats, of their vectors and of their matrices.
    pub const ARITHMETIC: [u32; 9] = [129, 131, 133, 142, 143, 144, 145, 146, 148];
    pub const CONTROL_BARRIER: u32 = 224;
    pub const MATRIX_LOAD: u32 = 4457;
    pub const MATRIX_STORE: u32 = 4458;
}

const FMA: u32 = 50;
const ARRAY_STRIDE: u32 = 6;
const NO_CONTRACTION: u32 = 42;
const VULKAN_MODEL: u32 = 3;
const DEVICE_SCOPE_CAPABILITY: u32 = 5346;
const WORKGROUP_CLASS: u32 = 4;
const WORKGROUP_SCOPE: u32 = 2;
/// `AcquireRelease | WorkgroupMemory`.
const ORDERS_WORKGROUP_MEMORY: u32 = 0x108;
/// `NonPrivatePointer`, with `MakePointerAvailable` and with `MakePointerVisible`.
const SHARED_WRITE: u32 = 0x28;
const SHARED_READ: u32 = 0x30;

pub fn parse(text: &str) -> Result<(naga::Module, naga::valid::ModuleInfo)> {
    let refuse = |cause: String| Error::Device(format!("[gpu] A shader is not valid. {cause}"));
    let module =
        naga::front::wgsl::parse_str(text).map_err(|error| refuse(error.emit_to_string(text)))?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    Ok((module, info.map_err(|error| refuse(error.emit_to_string(text)))?))
}

/// There are no checks of indices, divisors or loops.
pub fn translate(text: &str, uses_subgroups: bool) -> Result<Vec<u32>> {
    let (module, info) = parse(text)?;
    let has_matrices = text.contains("coopLoad");
    let options = spv::Options {
        lang_version: if uses_subgroups { (1, 3) } else { (1, 0) },
        // This keeps the names.
        flags: if has_matrices { spv::WriterFlags::DEBUG } else { spv::WriterFlags::empty() },
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        use_storage_input_output_16: false,
        ..Default::default()
    };
    let words = spv::write_vec(&module, &info, &options, None);
    Ok(amend(&words.map_err(|error| Error::Device(format!("[gpu] {error}")))?))
}

/// Each instruction's opcode and operands.
pub fn instructions(module: &[u32]) -> impl Iterator<Item = (u32, &[u32])> {
    let mut rest = &module[HEADER_WORDS..];
    std::iter::from_fn(move || {
        let (instruction, after) = rest.split_at(*rest.first()? as usize >> 16);
        rest = after;
        Some((instruction[0] & 0xffff, &instruction[1..]))
    })
}

fn push(words: &mut Vec<u32>, opcode: u32, operands: &[u32], more: &[u32]) {
    words.push(((1 + operands.len() + more.len()) as u32) << 16 | opcode);
    words.extend(operands.iter().chain(more));
}

fn amend(module: &[u32]) -> Vec<u32> {
    let (mut decorations, mut constants) = (Vec::new(), Vec::new());
    let [scope, semantics] = [module[ID_BOUND], module[ID_BOUND] + 1];
    // Pointers to workgroup memory, and their types.
    let (mut shared, mut has_vulkan_model) = (HashSet::default(), false);
    // The two arrays of `matrices_vulkan.wgsl`, and the type of the pointers into the second.
    let (mut halves, mut octets, mut octet_pointer) = (0, 0, 0);
    let mut sized_arrays = HashSet::default();
    for (opcode, operands) in instructions(module) {
        match (opcode, operands) {
            (op::MEMORY_MODEL, &[_, model]) => has_vulkan_model = model == VULKAN_MODEL,
            (op::TYPE_INT, &[ty, 32, 0]) => {
                push(&mut constants, op::CONSTANT, &[ty, scope, WORKGROUP_SCOPE], &[]);
                push(&mut constants, op::CONSTANT, &[ty, semantics, ORDERS_WORKGROUP_MEMORY], &[]);
            }
            (op::TYPE_POINTER, &[ty, WORKGROUP_CLASS, _]) => _ = shared.insert(ty),
            (op::TYPE_ARRAY, &[ty, ..]) => _ = sized_arrays.insert(ty),
            (op::NAME, &[id, ref name @ ..]) => match bytemuck::cast_slice::<u32, u8>(name) {
                b"staged_halves\0\0\0" => halves = id,
                b"staged_octets\0\0\0" => octets = id,
                _ => {}
            },
            (op::VARIABLE | op::ACCESS_CHAIN, &[ty, id, base, ..]) if shared.contains(&ty) => {
                shared.insert(id);
                if opcode == op::ACCESS_CHAIN && base == octets {
                    octet_pointer = ty;
                }
            }
            (op::EXT_INST, &[_, id, _, FMA, ..]) => {
                push(&mut decorations, op::DECORATE, &[id, NO_CONTRACTION], &[]);
            }
            (_, &[_, id, ..]) if op::ARITHMETIC.contains(&opcode) => {
                push(&mut decorations, op::DECORATE, &[id, NO_CONTRACTION], &[]);
            }
            _ => {}
        }
    }

    let mut words = module[..HEADER_WORDS].to_vec();
    words[ID_BOUND] += 2;
    if has_vulkan_model {
        push(&mut words, op::CAPABILITY, &[DEVICE_SCOPE_CAPABILITY], &[]);
    }
    let is_shared = |pointer| has_vulkan_model && shared.contains(&pointer);
    for (opcode, operands) in instructions(module) {
        if op::TYPES.contains(&opcode) {
            words.append(&mut decorations);
        } else if opcode == op::FUNCTION {
            words.append(&mut constants);
        }
        let (operands, more) = match (opcode, operands) {
            (op::LOAD | op::MATRIX_LOAD, &[_, _, pointer, ..]) if is_shared(pointer) => {
                (operands, &[SHARED_READ, scope][..])
            }
            (op::STORE | op::MATRIX_STORE, &[pointer, ..]) if is_shared(pointer) => {
                (operands, &[SHARED_WRITE, scope][..])
            }
            (op::ACCESS_CHAIN, &[_, id, base, index]) if base == halves && has_vulkan_model => {
                push(&mut words, opcode, &[octet_pointer, id, octets, index], &[]);
                continue;
            }
            (op::DECORATE, &[ty, ARRAY_STRIDE, _]) if sized_arrays.contains(&ty) => continue,
            // No shader has a barrier for other memory.
            (op::CONTROL_BARRIER, _) => (&operands[..2], &[semantics][..]),
            _ => (operands, &[][..]),
        };
        push(&mut words, opcode, operands, more);
    }
    words
}
