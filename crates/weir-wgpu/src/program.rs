//! A plan's dispatches, and their encoding.

use crate::blocks::{BATCH_BYTES, Blocks};
use crate::context::Context;
use crate::lower::{ALIGNMENT, Derived, FIRST_DERIVED, Lowering};
use crate::mirror::Mirror;
use crate::pipelines::{Pipeline, Pipelines};
use crate::queue::{Queue, SLOT_BYTES};
use crate::shader::{Parameter, Region};
use parking_lot::Mutex;
use std::ops::Range;
use std::sync::Arc;
use weir_ir::Result;
use weir_ir::backend::{Address, Program};
use weir_ir::kernel::{Arg, FAULTS_ARG, Kernel};

/// The dispatches in a range's first submission. Each further one has twice as many, so the device
/// starts early and then has work while more is encoded.
const FIRST_BATCH: usize = 32;

/// What programs need of their device.
pub struct Shared {
    pub context: Context,
    pub blocks: Mutex<Blocks>,
    pub pipelines: Mutex<Pipelines>,
    /// It is locked after `blocks`.
    pub mirror: Mutex<Mirror>,
    pub queue: Queue,
    /// The address of the first fault slot.
    pub faults: Address,
}

pub struct Commands {
    shared: Arc<Shared>,
    commands: Vec<Command>,
    /// Each kernel's first command, and then their number.
    starts: Vec<usize>,
    derived: Vec<Derived>,
    workspace_bytes: usize,
}

struct Command {
    pipeline: Arc<Pipeline>,
    /// The last variant that was needed because some of the views were not aligned.
    unaligned: Option<Arc<Pipeline>>,
    parameters: Vec<Parameter>,
    regions: Vec<Region>,
    grid: [u32; 2],
}

/// The arguments of one launch.
struct Table<'a> {
    args: &'a [u64],
    derived: &'a [Derived],
    workspace: Address,
}

impl Table<'_> {
    fn get(&self, arg: Arg) -> u64 {
        match arg.checked_sub(FIRST_DERIVED).map(|index| self.derived[index as usize]) {
            None => self.args[arg as usize],
            Some(Derived::Constant(bits)) => bits,
            Some(Derived::Workspace(offset)) => self.workspace + offset as Address,
            Some(Derived::Moved(arg, bytes)) => self.get(arg).wrapping_add_signed(bytes as i64),
        }
    }

    fn addresses(&self, region: &Region) -> Range<Address> {
        let (address, size) = (self.get(region.address), region.dtype.size() as i64);
        let at = |element: isize| address.wrapping_add_signed(element as i64 * size);
        at(region.elements.start)..at(region.elements.end)
    }
}

fn cover<T: Ord + Copy>(all: &mut Option<Range<T>>, more: Range<T>) {
    let old = all.take().unwrap_or(more.clone());
    *all = Some(old.start.min(more.start)..old.end.max(more.end));
}

impl Command {
    fn pipeline(&mut self, shared: &Shared, table: &Table) -> Result<&Pipeline> {
        let views = || self.pipeline.source.views.iter().zip(&self.regions);
        let alignments = || {
            views().map(|(view, region)| {
                let vector = region.vector_bytes() as Address;
                view.is_aligned
                    && (!view.has_quads || table.get(region.address).is_multiple_of(vector))
            })
        };
        let suits = |pipeline: &Pipeline| {
            pipeline.source.views.iter().map(|view| view.is_aligned).eq(alignments())
        };
        if suits(&self.pipeline) {
            return Ok(&self.pipeline);
        }
        let variant = match self.unaligned.take().filter(|variant| suits(variant)) {
            Some(variant) => variant,
            None => {
                let mut source = self.pipeline.source.clone();
                source
                    .views
                    .iter_mut()
                    .zip(alignments())
                    .for_each(|(view, is)| view.is_aligned = is);
                shared.pipelines.lock().get(&shared.context, &[&source])?.remove(0)
            }
        };
        Ok(self.unaligned.insert(variant))
    }
}

/// Encodes and submits commands from the first on, until their parameters fill a batch. Returns how
/// many it took.
fn submit(
    shared: &Shared,
    commands: &mut [Command],
    table: &Table,
    ends_launch: bool,
) -> Result<usize> {
    let (context, blocks) = (&shared.context, &mut *shared.blocks.lock());
    let (mirror, count) = (&mut *shared.mirror.lock(), commands.len());
    let mut encoder = context.device.create_command_encoder(&Default::default());
    let mut pass = encoder.begin_compute_pass(&Default::default());
    let (mut numbers, mut slots, mut taken) = (Vec::<u32>::new(), None, 0);
    let (mut spans, mut starts) = (Vec::new(), Vec::new());
    for command in commands {
        let offset = 4 * numbers.len();
        if offset > BATCH_BYTES {
            break;
        }
        let views = || command.pipeline.source.views.iter().zip(&command.regions);
        spans.clear();
        spans.resize(command.pipeline.source.bindings(), None);
        for (view, region) in views() {
            let addresses = table.addresses(region);
            if region.address == FAULTS_ARG {
                let slot = |address| (address - shared.faults) as usize / SLOT_BYTES;
                cover(&mut slots, slot(addresses.start)..slot(addresses.end));
            } else if view.is_written {
                mirror.write(addresses.clone());
            }
            cover(&mut spans[view.binding], addresses);
        }
        starts.clear();
        starts.extend(spans.iter().flatten().map(|span| Blocks::window(context, span)));

        numbers.extend(command.parameters.iter().map(|parameter| match *parameter {
            Parameter::Number(number) => number as u32,
            Parameter::Bits(arg, shift) => (table.get(arg) >> shift) as u32,
        }));
        numbers.extend(views().map(|(view, region)| {
            ((table.get(region.address) - starts[view.binding]) / region.dtype.size() as u64) as u32
        }));
        let [width, height] = command.grid;
        let pipeline = command.pipeline(shared, table)?;
        pass.set_pipeline(&pipeline.compiled);
        pass.set_bind_group(0, &blocks.group(context, &pipeline.layout, &starts), &[offset as u32]);
        if pipeline.source.has_immediates {
            pass.set_immediates(0, bytemuck::cast_slice(&numbers[offset / 4..]));
            numbers.truncate(offset / 4);
        }
        numbers.resize(numbers.len().next_multiple_of(ALIGNMENT / 4), 0);
        pass.dispatch_workgroups(width, height, 1);
        taken += 1;
    }
    drop(pass);
    if ends_launch && taken == count {
        mirror.end_launch(context, blocks, &mut encoder)?;
    }
    if !numbers.is_empty() {
        context.queue.write_buffer(&blocks.parameters, 0, bytemuck::cast_slice(&numbers));
    }
    shared.queue.submit(context, encoder, slots).map(|_| taken)
}

impl Commands {
    /// `overlaps` is as for [`weir_ir::backend::Backend::prepare_concurrent`], or empty.
    pub fn new(shared: Arc<Shared>, kernels: Vec<Kernel>, overlaps: &[bool]) -> Result<Commands> {
        let (mut lowering, mut starts) = (Lowering::new(shared.context.abilities), vec![0]);
        let mut kernels = kernels.into_iter();
        while kernels.len() > 0 {
            // All of a concurrent kernel group runs with its first kernel.
            let count = 1 + overlaps.iter().skip(starts.len()).take_while(|it| **it).count();
            lowering.concurrent_kernels(kernels.by_ref().take(count))?;
            starts.resize(starts.len() + count, lowering.dispatches.len());
        }
        let Lowering { mut dispatches, derived, workspace_bytes, .. } = lowering;
        for dispatch in &mut dispatches {
            shared.pipelines.lock().limit_variants(&mut dispatch.shader.source);
        }
        let sources: Vec<_> = dispatches.iter().map(|dispatch| &dispatch.shader.source).collect();
        let pipelines = shared.pipelines.lock().get(&shared.context, &sources)?;
        let commands = dispatches.into_iter().zip(pipelines).map(|(dispatch, pipeline)| {
            let (parameters, regions) = (dispatch.shader.parameters, dispatch.shader.regions);
            Command { pipeline, unaligned: None, parameters, regions, grid: dispatch.grid }
        });
        Ok(Commands { shared, commands: commands.collect(), starts, derived, workspace_bytes })
    }
}

impl Program for Commands {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    fn footprint(&self) -> usize {
        let each =
            self.commands.iter().map(|it| size_of_val(&*it.parameters) + size_of_val(&*it.regions));
        each.sum::<usize>() + size_of_val(&*self.commands) + size_of_val(&*self.derived)
    }

    unsafe fn launch(
        &mut self,
        kernels: Range<usize>,
        args: &[u64],
        workspace: Address,
    ) -> Result<()> {
        let table = Table { args, derived: &self.derived, workspace };
        let (mut next, end) = (self.starts[kernels.start], self.starts[kernels.end]);
        let mut batch = FIRST_BATCH;
        while next < end {
            let commands = &mut self.commands[next..end.min(next + batch)];
            let ends_launch = next + batch >= end;
            next += self
                .shared
                .context
                .guard(|| submit(&self.shared, commands, &table, ends_launch))?;
            batch = (2 * batch).min(end);
        }
        Ok(())
    }
}
