//! Encodes a kernel's tensor maps for a launch's addresses.
//!
//! An array that is not aligned for TMA gets a copy in the staging memory; see `realign.rs`.

use crate::driver::api::output;
use crate::driver::context::{Current, Stream};
use crate::exec::realign::staging_bytes;
use crate::lower::arguments::{Arguments, BoundMap, Table};
use crate::lower::tensor_map::{Im2col, TensorMap};
use cudarc::driver::sys::{
    CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapL2promotion,
    CUtensorMapSwizzle,
};
use weir_ir::backend::Address;
use weir_ir::{DType, Result};

/// Returns whether any map differs from the last launch's.
pub fn bind(driver: &Current, arguments: &mut Arguments, table: Table) -> Result<bool> {
    let (mut staging, mut changed) = (table.staging, false);
    for (bound, words) in arguments.maps_mut() {
        let address = table.get(bound.map.address);
        let bytes = staging_bytes(bound.array, address);
        let mapped = if bytes > 0 { staging } else { address };
        staging += bytes as Address;
        if [bound.address, bound.mapped] != [address, mapped] {
            words.copy_from_slice(&encode(driver, &bound.map, mapped)?);
            (bound.address, bound.mapped, changed) = (address, mapped, true);
        }
    }
    Ok(changed)
}

fn encode(driver: &Current, map: &TensorMap, address: Address) -> Result<[u64; TensorMap::WORDS]> {
    let size = map.dtype.size();
    let (mut lengths, mut strides, mut tile) = ([0; 5], [0; 5], [0; 5]);
    for (index, axis) in map.axes.iter().enumerate() {
        (lengths[index], strides[index]) = (axis.length as u64, (axis.stride * size) as u64);
        tile[index] = axis.tile as u32;
    }
    // Only a copy that adds to the array cares for more than the size.
    let dtype = match map.dtype {
        DType::F32 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        DType::F16 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        DType::BF16 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        other => unreachable!("no kernel maps {other:?}"),
    };
    let swizzle = match map.axes[0].tile * size {
        32 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_32B,
        64 => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B,
        _ => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
    };
    let (rank, lengths, strides) = (map.axes.len() as u32, lengths.as_ptr(), strides[1..].as_ptr());
    let interleave = CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
    let promotion = CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    let fill = CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
    // SAFETY: each list has an entry for each axis, and the strides leave out the first. The call
    // writes through its first argument, and does not touch the array.
    let encoded = unsafe {
        output(|out| match map.im2col {
            None => driver.cuTensorMapEncodeTiled(
                out,
                dtype,
                rank,
                address as _,
                lengths,
                strides,
                tile.as_ptr(),
                [1; 5].as_ptr(),
                interleave,
                swizzle,
                promotion,
                fill,
            ),
            Some(Im2col { pixels, corners: [lower, upper], strides: [across, down] }) => driver
                .cuTensorMapEncodeIm2col(
                    out,
                    dtype,
                    rank,
                    address as _,
                    lengths,
                    strides,
                    lower.as_ptr(),
                    upper.as_ptr(),
                    tile[0],
                    pixels as u32,
                    [1, across, down, 1].as_ptr(),
                    interleave,
                    swizzle,
                    promotion,
                    fill,
                ),
        })
    };
    Ok(encoded?.opaque)
}

/// Queues a kernel by `launch`, between the copies of its arrays that are not aligned.
///
/// # Safety
/// The maps are bound, to addresses that are mapped.
pub unsafe fn with_copies(
    driver: &Current,
    maps: &[BoundMap],
    stream: Stream,
    launch: impl FnOnce() -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller's promise. Each copy has a part of the staging memory to itself.
    let copy = |to, from, bytes| unsafe { driver.cuMemcpyAsync(to, from, bytes, stream.0) };
    let copied = maps.iter().filter(|bound| bound.is_copied());
    // A result is copied too, for the sake of what lies between its elements.
    copied.clone().try_for_each(|it| copy(it.mapped, it.address, it.array.bytes))?;
    launch()?;
    let mut results = copied.filter(|bound| bound.map.is_written);
    Ok(results.try_for_each(|it| copy(it.address, it.mapped, it.array.bytes))?)
}
