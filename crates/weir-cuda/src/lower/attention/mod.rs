//! Attention and its gradients: the choice between FlashAttention and split-KV (flash-decoding), and
//! of their tiles. See `kernels/attention/`.

mod pipelined;

use super::{Action, Command, Grid, Lowering};
use crate::driver::abilities::Abilities;
use crate::kernels::{Body, File, Source, type_name};
use crate::lower::arguments::Arguments;
use weir_ir::DType;
use weir_ir::attention::{Attention, Backward, FAR, Lengths};
use weir_ir::kernel::{Access, Arg};
use weir_ir::shape::contiguous_strides;

/// The bytes of a `RowStatistics`, and of a `Span`.
const RECORD_BYTES: usize = 16;
/// Left for the static shared memory of a block's reductions.
const STATIC_SHARED_BYTES: usize = 1024;
/// Up to this many keys, every warp can look through a pair's one row of the mask in less time than
/// a launch takes.
const MAX_KEYS_IN_PASSING: usize = 2048;
/// Up to this many keys, a warp finds the spans of 32 rows of a mask.
const MAX_KEYS_OF_SHORT_SPANS: usize = 128;
/// The warps of a block of split-KV, and of float64.
const WARPS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum AttentionPass {
    Forward,
    Dq,
    Dkv,
}

/// All that tiles are chosen by. The forward pass's sums follow from this, so it has no length.
#[derive(Clone, Copy)]
struct Widths {
    dtype: DType,
    /// The kernels' `D` and `E`.
    dims: [usize; 2],
    gpu: Abilities,
}

/// The templates' `WARPS` and `N`.
#[derive(Clone, Copy)]
struct Tiling {
    warps: usize,
    /// The keys, or for `Dkv` the queries, in each tile that streams through shared memory.
    streamed: usize,
}

impl Widths {
    fn of(it: &Attention, gpu: Abilities) -> Widths {
        let dims = [it.lengths.head_dim, it.lengths.value_dim].map(|dim| dim.next_multiple_of(16));
        Widths { dtype: it.q.dtype, dims, gpu }
    }

    fn uses_tensor_cores(self) -> bool {
        self.dtype != DType::F32 && self.gpu.has_bfloat16_mma()
    }

    fn uses_wgmma(self) -> bool {
        self.gpu.has_wgmma()
            && self.uses_tensor_cores()
            && (self.dims[0] | self.dims[1]).is_multiple_of(64)
    }

    /// Whether a thread has registers for large tiles, and for the sums of both dk and dv.
    fn is_narrow(self) -> bool {
        self.dims[0] + self.dims[1] <= 256
    }

    /// Whether a tile is so little work that blocks mostly wait for memory, unless many run at once.
    fn is_slim(self) -> bool {
        self.uses_tensor_cores() && self.dims[0] + self.dims[1] <= 64
    }

    /// How many threads of FlashAttention a multiprocessor is to hold, which bounds their registers.
    fn resident_threads(self) -> u32 {
        if self.is_slim() { 512 } else { 256 }
    }

    /// Whether each launch for the keys finds dk, and dv.
    fn dk_and_dv(self) -> &'static [[bool; 2]] {
        if self.is_narrow() { &[[true, true]] } else { &[[true, false], [false, true]] }
    }

    /// The keys in a tile of the forward pass.
    fn forward_keys(self) -> usize {
        match self.uses_wgmma() {
            true if self.is_narrow() => 128,
            true => 64,
            false => self.tiling(AttentionPass::Forward).streamed,
        }
    }

    /// The keys in a segment. A block of split-KV takes a few microseconds over one.
    fn segment(self) -> usize {
        if self.uses_tensor_cores() { 512 } else { 128 }
    }

    /// The bytes of a key and of a value in a tile.
    fn row_bytes(self) -> [usize; 2] {
        self.dims.map(|dim| dim * self.dtype.size() + 16)
    }

    fn fits(self, shared_bytes: usize) -> bool {
        shared_bytes + STATIC_SHARED_BYTES <= self.gpu.shared_bytes
    }

    /// The largest that leaves a thread's sums in registers, and fits in shared memory.
    fn tiling(self, pass: AttentionPass) -> Tiling {
        let spares_registers = self.is_slim() && pass != AttentionPass::Forward;
        let is_long = self.dtype != DType::F32 && self.is_narrow() && !spares_registers;
        let streamed = if is_long { 64 } else { 32 };
        let mut tiling = Tiling { warps: 4, streamed };
        let narrowest = if self.uses_tensor_cores() { 16 } else { 8 };
        while !self.fits(self.shared_bytes(pass, tiling))
            && tiling.warps * tiling.streamed > narrowest
        {
            match tiling.streamed > 16 || tiling.warps == 1 {
                true => tiling.streamed /= 2,
                false => tiling.warps /= 2,
            }
        }
        tiling
    }

    fn shared_bytes(self, pass: AttentionPass, Tiling { warps, streamed }: Tiling) -> usize {
        let [key, value] = self.row_bytes();
        let buffers = if self.gpu.has_bfloat16_mma() { 2 } else { 1 };
        let (kept, each) = match pass {
            AttentionPass::Forward => (key, 2 * (key + value)),
            AttentionPass::Dq => (key + value, buffers * (key + value)),
            AttentionPass::Dkv => (key + value, buffers * (key + value + RECORD_BYTES)),
        };
        16 * warps * kept + streamed * each
    }
}

/// What the constructor of `Heads` reads.
fn add_heads(arguments: &mut Arguments, access: &Access, width: usize) {
    arguments.arg(access.address);
    access.strides.iter().for_each(|&stride| _ = arguments.stride(stride));
    let steps = access.strides[..3].iter().fold(width as isize, |all, stride| all | stride);
    arguments.size(steps as usize % 16 * access.dtype.size());
}

/// The same for contiguous memory of weir's own, which is broadcast where its length is 1.
fn add_records(arguments: &mut Arguments, records: Option<(Arg, [usize; 4])>) {
    let Some((address, shape)) = records else {
        return (0..6).for_each(|_| _ = arguments.size(0));
    };
    let mut strides = contiguous_strides(&shape);
    strides.iter_mut().zip(shape).filter(|it| it.1 == 1).for_each(|it| *it.0 = 0);
    add_heads(arguments, &Access { address, dtype: DType::U8, strides }, 0);
}

/// What the constructor of `Gradients` reads.
fn add_gradients(
    arguments: &mut Arguments,
    it: &Attention,
    backward: &Backward,
    [statistics, alarm]: [Arg; 2],
) {
    let Lengths { batch, heads, queries, value_dim, .. } = it.lengths;
    for access in [&backward.cotangent].into_iter().chain(&backward.gradients) {
        add_heads(arguments, access, value_dim);
    }
    add_records(arguments, Some((statistics, [batch, heads, queries, 1])));
    arguments.arg(alarm);
}

/// What the launches for one attention share.
struct AttentionCall<'a> {
    it: &'a Attention,
    widths: Widths,
    common: Arguments,
    /// How many pairs have keys and values that stay in L2 together.
    l2_pairs: usize,
}

impl AttentionCall<'_> {
    /// A pair is a batch item and a KV head.
    fn pairs(&self) -> usize {
        self.it.lengths.batch * self.it.lengths.kv_heads
    }

    /// A grid with `blocks` for each pair, and all that the constructor of `Attention` reads.
    fn grid(&self, blocks: usize, warps: usize) -> (Grid, Arguments) {
        self.grid_in_groups(blocks, warps, self.l2_pairs)
    }

    /// Likewise, for one that takes the pairs in even groups of at most `group`.
    fn grid_in_groups(&self, blocks: usize, warps: usize, group: usize) -> (Grid, Arguments) {
        let (pairs, mut arguments) = (self.pairs(), self.common.clone());
        arguments.size(blocks).size(pairs.div_ceil(pairs.div_ceil(group)));
        (Grid { blocks: [pairs * blocks, 1], threads: [32 * warps, 1] }, arguments)
    }

    /// The templates' `T` and `MASK`.
    fn types(&self) -> String {
        let mask = match &self.it.mask {
            None => "None",
            Some(mask) if mask.dtype == DType::Bool => "Bools",
            Some(_) => "Numbers",
        };
        format!("{}, Mask::{mask}", type_name(self.widths.dtype))
    }

    fn instance(&self, name: &str, rest: std::fmt::Arguments) -> String {
        let [d, e] = self.widths.dims;
        format!("{name}<{}, {d}, {e}, {rest}>", self.types())
    }
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, it: &Attention) {
        let (lengths, widths) = (it.lengths, Widths::of(it, self.abilities));
        let pair_bytes = lengths.keys * (lengths.head_dim + lengths.value_dim) * it.q.dtype.size();
        let l2_pairs = (self.l2_share() / pair_bytes).max(1);
        let call = &AttentionCall { it, widths, common: self.attention_arguments(it), l2_pairs };
        // Split-KV is for rows too few to fill a block, or the device. It changes no bits.
        let few_rows = if call.pairs() < self.abilities.multiprocessors { 64 } else { 32 };
        match &it.backward {
            Some(backward) => self.attention_gradients(call, backward),
            None if widths.dtype == DType::F64 => {
                let (grid, mut arguments) = call.grid(lengths.rows(), WARPS);
                arguments.size(it.scoring.scale as usize);
                let instance = call.instance("attention_by_rows", format_args!("{WARPS}"));
                self.template(File::Attention, instance, grid, arguments);
            }
            None if lengths.rows() <= few_rows => self.split_kv(call),
            None if widths.uses_wgmma() => self.pipelined_attention(call),
            None => self.flash_attention(call),
        }
    }

    /// What the constructor of `Attention` reads, but for `blocks` and `l2_pairs`.
    fn attention_arguments(&mut self, it: &Attention) -> Arguments {
        let (Attention { scoring, lengths, .. }, mut arguments) = (it, Arguments::default());
        let [sinks, mask] = [&it.sinks, &it.mask].map(|access| access.as_ref().unwrap_or(&it.q));
        for access in [&it.q, &it.k] {
            add_heads(&mut arguments, access, lengths.head_dim);
        }
        for access in [&it.v, &it.out, sinks, mask] {
            add_heads(&mut arguments, access, lengths.value_dim);
        }
        for records in it.mask.as_ref().map_or([None; 2], |mask| self.survey_mask(it, mask)) {
            add_records(&mut arguments, records);
        }
        let pairs = lengths.batch * lengths.kv_heads;
        arguments.flag(it.sinks.is_some()).arg(it.used_keys).size(lengths.queries);
        arguments.size(lengths.head_dim).size(lengths.value_dim);
        arguments.size(scoring.window_right.min(1 << 30)).size(scoring.window_left.min(1 << 30));
        arguments.size((f64::from_bits(scoring.scale) as f32).to_bits() as usize);
        arguments.size(pairs).size(lengths.kv_heads).divisor(lengths.gqa_ratio());
        arguments
    }

    /// Launches those of the kernels in `masks.cu` that a mask needs. Gives `spans` and `used`.
    fn survey_mask(&mut self, it: &Attention, mask: &Access) -> [Option<(Arg, [usize; 4])>; 2] {
        let Lengths { batch, heads, queries, keys, .. } = it.lengths;
        let own = |axis: usize, length| if mask.strides[axis] == 0 { 1 } else { length };
        let (batch, heads, queries) = (own(0, batch), own(1, heads), own(2, queries));
        let kv_heads = own(1, it.lengths.kv_heads);
        let (count, rows) = (batch * heads * queries, heads / kv_heads * queries);
        if rows == 1 && keys <= MAX_KEYS_IN_PASSING {
            return [None; 2];
        }
        let (spans, mut arguments) = (self.temporary(count * RECORD_BYTES), Arguments::default());
        add_heads(&mut arguments, mask, 0);
        arguments.arg(spans).arg(it.used_keys).size(queries).size(heads);
        let element = type_name(mask.dtype);
        if keys <= MAX_KEYS_OF_SHORT_SPANS {
            let (instance, mut arguments) =
                (format!("find_short_spans<{element}>"), arguments.clone());
            arguments.size(count);
            self.template(File::Attention, instance, Grid::line(count), arguments);
        } else {
            let threads =
                (keys * mask.dtype.size() / 64).next_power_of_two().clamp(32, Grid::BLOCK);
            let grid = Grid { blocks: [count, 1], threads: [threads, 1] };
            self.template(
                File::Attention,
                format!("find_spans<{element}>"),
                grid,
                arguments.clone(),
            );
        }
        let used = (rows > 1).then(|| {
            let used = self.temporary(batch * kv_heads * keys);
            let threads = rows.max(keys).next_power_of_two().clamp(32, Grid::BLOCK);
            let blocks = rows.max(keys).div_ceil(threads);
            arguments.arg(used).size(keys).size(rows).divisor(blocks);
            let grid = Grid { blocks: [batch * kv_heads * blocks, 1], threads: [threads, 1] };
            self.template(File::Attention, format!("share_origins<{element}>"), grid, arguments);
            (used, [batch, kv_heads, 1, keys])
        });
        [Some((spans, [batch, heads, queries, 1])), used]
    }

    /// The bytes of keys and values that blocks may work on at one time, so that they stay in L2.
    fn l2_share(&self) -> usize {
        self.abilities.l2_bytes / 3
    }

    fn flash_attention(&mut self, call @ &AttentionCall { it, widths, .. }: &AttentionCall) {
        let tiling @ Tiling { warps, streamed } = widths.tiling(AttentionPass::Forward);
        let (grid, arguments) = call.grid(it.lengths.rows().div_ceil(16 * warps), warps);
        let rest = format_args!("{streamed}, {}, {warps}", widths.segment());
        let body = Body::Template(File::Attention, call.instance("flash_attention", rest));
        let bytes = widths.shared_bytes(AttentionPass::Forward, tiling);
        self.launch_bounded((body, widths.resident_threads(), bytes), grid, arguments);
    }

    fn split_kv(&mut self, call @ &AttentionCall { it, widths, .. }: &AttentionCall) {
        let (rows, segment) = (it.lengths.rows(), widths.segment());
        let (live, segments) = (rows.div_ceil(8).min(2), it.lengths.keys.div_ceil(segment));
        let partials = call.pairs() * rows * segments * (widths.dims[1] + 4);
        let partials = (segments > 1).then(|| self.temporary(4 * partials));
        let (tile, [key, value]) = (widths.forward_keys(), widths.row_bytes());
        let bytes = |stages: usize| stages * tile * (key + value) + 16 * key + 16 * tile * 4;
        let stages = if widths.fits(2 * bytes(2)) { 2 } else { 1 };
        let rest = format_args!("{tile}, {segment}, {WARPS}, {stages}, {live}");
        let instance = call.instance("split_kv_attention", rest);
        let body = Body::Persistent { file: File::Attention, instance, resident: 3 };

        let launches = [rows.div_ceil(8 * live) * segments, rows.div_ceil(WARPS)];
        let running = (call.pairs() * segments).min(2 * self.abilities.multiprocessors);
        let ahead = (self.l2_share() / running / (key + value)).min(segment);
        for (number, blocks) in launches.into_iter().enumerate().take(segments) {
            let (grid, mut arguments) = call.grid(blocks, WARPS);
            match partials {
                Some(partials) => arguments.arg(partials),
                None => arguments.size(0),
            };
            arguments.size(segments).size(ahead).flag(number == 1);
            self.launch_bounded((body.clone(), 32 * WARPS as u32, bytes(stages)), grid, arguments);
        }
    }

    fn attention_gradients(
        &mut self,
        call @ &AttentionCall { it, widths, .. }: &AttentionCall,
        backward: &Backward,
    ) {
        let Lengths { batch, heads, queries, .. } = it.lengths;
        let records =
            [batch * heads * queries * RECORD_BYTES, 4].map(|bytes| self.temporary(bytes));
        if widths.uses_wgmma() && backward.mask_gradient.is_none() {
            self.pipelined_gradients(call, backward, records);
        } else {
            self.flash_attention_gradients(call, backward, records);
        }
        if it.mask.is_some() || it.scoring.window_left.min(it.scoring.window_right) < FAR {
            let blocks = 2 * self.abilities.multiprocessors;
            let (mut grid, mut arguments) =
                call.grid(blocks.div_ceil(call.pairs()), Grid::BLOCK / 32);
            grid.blocks[0] = blocks;
            add_gradients(&mut arguments, it, backward, records);
            let instance = format!("mend_attention_gradients<{}>", call.types());
            self.template(File::Attention, instance, grid, arguments);
        }
    }

    fn flash_attention_gradients(
        &mut self,
        call @ &AttentionCall { it, widths, .. }: &AttentionCall,
        backward: &Backward,
        records: [Arg; 2],
    ) {
        let Lengths { batch, heads, queries, keys, .. } = it.lengths;
        // The kernel skips the tiles that no query sees.
        if let Some(to) = &backward.mask_gradient {
            self.fill_with_zeros(to.address, batch * heads * queries * keys, to.dtype);
        }
        let mut launch = |pass, name, kept: usize, results: &str| {
            let tiling @ Tiling { warps, streamed } = widths.tiling(pass);
            let (grid, mut arguments) = call.grid(kept.div_ceil(16 * warps), warps);
            add_gradients(&mut arguments, it, backward, records);
            backward.mask_gradient.iter().for_each(|to| _ = arguments.arg(to.address));
            let instance = call.instance(name, format_args!("{streamed}, {warps}{results}"));
            let (body, bytes) =
                (Body::Template(File::Attention, instance), widths.shared_bytes(pass, tiling));
            self.launch_bounded((body, widths.resident_threads(), bytes), grid, arguments);
        };
        launch(AttentionPass::Dq, "flash_attention_dq", it.lengths.rows(), "");
        for [dk, dv] in widths.dk_and_dv() {
            let d_mask = *dk && backward.mask_gradient.is_some();
            launch(
                AttentionPass::Dkv,
                "flash_attention_dkv",
                keys,
                &format!(", {dk}, {dv}, {d_mask}"),
            );
        }
    }

    /// Launches a body that is compiled for so many threads, with so many bytes of shared memory.
    fn launch_bounded(&mut self, kernel: (Body, u32, usize), grid: Grid, mut arguments: Arguments) {
        let ((body, threads, bytes), alignment) = (kernel, arguments.pad());
        let args = arguments.values().len();
        let source = Source { body, args, alignment, threads, shared_bytes: bytes as u32 };
        self.commands.push(Command { action: Action::Launch(source, grid), arguments });
    }
}
