//! FlashAttention on Hopper: how its kernels share out shared memory. See `kernels/attention/pipeline.cuh`.

use super::{AttentionCall, RECORD_BYTES, Widths, add_gradients};
use crate::kernels::{Body, File};
use crate::lower::Lowering;
use crate::lower::arguments::Arguments;
use crate::lower::tensor_map::{Axis, TensorMap};
use weir_ir::DType;
use weir_ir::attention::{Backward, Lengths};
use weir_ir::kernel::{Access, Arg};

/// The queries or keys that a job keeps.
const KEPT_ROWS: usize = 128;
/// Two warpgroups of consumers, and one of loaders.
const WARPS: usize = 12;
/// With fewer slots than this, the loaders are barely a tile ahead.
const ENOUGH_SLOTS: usize = 4;
/// More would only take from the L1 cache.
const MAX_SLOTS: usize = 8;

/// One kernel's buffers.
#[derive(Clone, Copy)]
struct Pipeline {
    /// The rows of a streamed tile.
    streamed: usize,
    jobs: usize,
    slots: usize,
    bytes: usize,
}

impl Pipeline {
    /// For kept rows of `kept` elements, with `other` bytes besides and `records` for each streamed row.
    fn new(widths: Widths, kept: usize, streamed: usize, other: usize, records: usize) -> Pipeline {
        let size = widths.dtype.size();
        let slot = streamed * widths.dims[0].max(widths.dims[1]) * size;
        let bytes = |jobs: usize, slots: usize| {
            let records = slots.div_ceil(2) * streamed * records * RECORD_BYTES;
            jobs * KEPT_ROWS * kept * size + slots * slot + records + other
        };
        let jobs = if widths.fits(bytes(2, MAX_SLOTS)) { 2 } else { 1 };
        let slots = (1..=MAX_SLOTS).filter(|&slots| widths.fits(bytes(jobs, slots))).count();
        Pipeline { streamed, jobs, slots, bytes: bytes(jobs, slots) }
    }
}

/// The map of an array over `[batch, heads, positions, width]`, if TMA takes its strides.
fn tensor_map(access: &Access, shape: [usize; 4], rows: usize) -> Option<TensorMap> {
    let (dtype, mut axes) = (access.dtype, vec![Axis { length: shape[3], stride: 1, tile: 64 }]);
    for (axis, tile) in [(2, rows), (1, 1), (0, 1)] {
        // The kernel gives 0 as the coordinate on an axis of heads or batch items that is broadcast.
        let is_single = shape[axis] == 1 || axis < 2 && access.strides[axis] == 0;
        let (length, stride) =
            if is_single { (1, 64) } else { (shape[axis], access.strides[axis]) };
        if !TensorMap::takes_stride(stride, dtype) {
            return None;
        }
        axes.push(Axis { length, stride: stride as usize, tile });
    }
    Some(TensorMap { address: access.address, dtype, axes, is_written: false, im2col: None })
}

impl Lowering<'_> {
    pub(super) fn pipelined_attention(&mut self, call: &AttentionCall) {
        let AttentionCall { it, widths, .. } = *call;
        let (streamed, [d, e]) = (widths.forward_keys(), widths.dims);
        // As many columns of the stash go to shared memory as leave room for enough slots.
        let with_stash = |columns| Pipeline::new(widths, d, streamed, KEPT_ROWS * columns * 4, 0);
        let fits = |&columns: &usize| with_stash(columns).slots >= ENOUGH_SLOTS;
        let stashed = (0..=e).rev().step_by(8).find(fits).unwrap_or(0);
        let pipeline = with_stash(stashed);
        let (Pipeline { jobs, slots, .. }, segment) = (pipeline, widths.segment());
        let rest = format_args!("{streamed}, {segment}, {jobs}, {slots}, {stashed}");
        let instance = call.instance("pipelined_attention", rest);
        let taken = self.job_counters(call, &[it.lengths.rows()]);
        self.launch_pipeline(call, instance, &pipeline, None, taken, |_| {});
    }

    pub(super) fn pipelined_gradients(
        &mut self,
        call: &AttentionCall,
        backward: &Backward,
        records: [Arg; 2],
    ) {
        let AttentionCall { it, widths, .. } = *call;
        let [d, e] = widths.dims;
        let gradients = |arguments: &mut Arguments| add_gradients(arguments, it, backward, records);
        let taken = self.job_counters(call, &[it.lengths.rows(), it.lengths.keys]);

        // Two products of 128 columns leave no registers for wide heads, or for a mask.
        let streamed = if d.max(e) <= 128 && it.mask.is_none() { 128 } else { 64 };
        let pipeline @ Pipeline { jobs, slots, .. } = Pipeline::new(widths, d + e, streamed, 0, 0);
        let rest = format_args!("{streamed}, {jobs}, {slots}");
        let instance = call.instance("pipelined_attention_dq", rest);
        self.launch_pipeline(call, instance, &pipeline, None, taken, gradients);

        for (number, &[dk, dv]) in widths.dk_and_dv().iter().enumerate() {
            let pipeline @ Pipeline { streamed, jobs, slots, .. } =
                Pipeline::new(widths, d + usize::from(dk) * e, 64, 0, 1);
            let rest = format_args!("{streamed}, {jobs}, {slots}, {dk}, {dv}");
            let instance = call.instance("pipelined_attention_dkv", rest);
            let taken = taken.map(|(counters, _)| (counters, 1 + number));
            let cotangent = Some(&backward.cotangent);
            self.launch_pipeline(call, instance, &pipeline, cotangent, taken, gradients);
        }
    }

    /// Counters for up to three launches, which keep so many rows of each pair, and the first one's
    /// index. There are none if each job has a block of its own.
    fn job_counters(&mut self, call: &AttentionCall, kept: &[usize]) -> Option<(Arg, usize)> {
        let jobs = |rows: &usize| call.pairs() * rows.div_ceil(KEPT_ROWS);
        let has_more = kept.iter().any(|rows| jobs(rows) > self.abilities.multiprocessors);
        has_more.then(|| (self.zeros(3, DType::U32), 0))
    }

    /// Keys and values stream past the queries; or queries and the `cotangent` do, past the keys.
    fn launch_pipeline(
        &mut self,
        call: &AttentionCall,
        instance: String,
        pipeline: &Pipeline,
        cotangent: Option<&Access>,
        taken: Option<(Arg, usize)>,
        finish: impl Fn(&mut Arguments),
    ) {
        let (it, lengths @ Lengths { keys, .. }) = (call.it, call.it.lengths);
        let [q_shape, k_shape, v_shape, _] = lengths.gradients();
        let (streams, kept) = match cotangent {
            None => ([(&it.k, k_shape), (&it.v, v_shape)], lengths.rows()),
            Some(cotangent) => ([(&it.q, q_shape), (cotangent, lengths.result_shape())], keys),
        };
        let maps = streams.map(|(access, shape)| tensor_map(access, shape, pipeline.streamed));
        let (mut arguments, has_maps) = (Arguments::default(), maps.iter().all(Option::is_some));
        for map in maps {
            match map.filter(|_| has_maps) {
                Some(map) => _ = arguments.tensor_map(map),
                None => (0..TensorMap::WORDS).for_each(|_| _ = arguments.size(0)),
            }
        }
        // Only within a group of pairs do long jobs come first, so each block should get several of it.
        let jobs = kept.div_ceil(KEPT_ROWS);
        let group = call.l2_pairs.max((4 * self.abilities.multiprocessors).div_ceil(jobs));
        let (mut grid, common) = call.grid_in_groups(jobs, WARPS, group);
        grid.blocks[0] = grid.blocks[0].min(self.abilities.multiprocessors);
        arguments.append(&common).flag(has_maps);
        match taken {
            Some((counters, index)) => arguments.arg(counters).size(index),
            None => arguments.size(0).size(0),
        };
        finish(&mut arguments);
        let body = Body::Persistent { file: File::Attention, instance, resident: 1 };
        self.launch_bounded((body, 32 * WARPS as u32, pipeline.bytes), grid, arguments);
    }
}
