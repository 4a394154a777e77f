//! Fused kernels. `weir-gpu` schedules them; here they are first cut until each piece fits the
//! adapter's bindings.

mod render;

use super::{Derived, Lowering};
use crate::shader::Region;
use crate::source::THREADS;
use weir_gpu::{FusedLaunch, Launcher, Limits, copy_kernel};
use weir_ir::kernel::{Access, Arg, Fused, Level, Op, Store};
use weir_ir::rewrite::{self, pass_count};
use weir_ir::{BinaryOp, Error, Result};

/// Indices are 32-bit numbers, with room to step past the end.
const MOST_ELEMENTS: usize = 1 << 30;

fn loads(fused: &mut Fused) -> impl Iterator<Item = &mut Access> {
    fused.values.iter_mut().filter_map(|value| match &mut value.op {
        Op::Load(from) => Some(from),
        _ => None,
    })
}

fn accesses(fused: &Fused) -> impl Iterator<Item = &Access> {
    let loads = fused.values.iter().filter_map(|value| match &value.op {
        Op::Load(from) => Some(from),
        _ => None,
    });
    loads.chain(fused.stores.iter().map(|store| &store.to))
}

impl Launcher for Lowering {
    type Error = Error;

    fn limits(&self) -> Limits {
        Limits {
            min_block: THREADS,
            max_block: THREADS,
            masks_lanes: false,
            always_unrolls: false,
            orders_zeros: false,
            has_warps: false,
            // The workspace is one buffer, which several such copies may have to share.
            max_copy_bytes: self.abilities.binding_bytes / 8,
        }
    }

    fn workspace(&mut self, bytes: usize) -> Arg {
        self.temporary(bytes)
    }

    fn launch_fused(&mut self, mut launch: FusedLaunch) -> Result<()> {
        let copies_out = self.spill_extra_operands(&mut launch.nest.fused)?;
        let [x, y] = launch.grid.blocks;
        self.dispatch("elementwise", render::shader(&launch, &self.abilities), x * y)?;
        copies_out.into_iter().try_for_each(|copy| self.fused(copy))
    }

    fn reschedule(&mut self, fused: Fused) -> Result<()> {
        self.fused(fused)
    }
}

impl Lowering {
    pub(super) fn copy(&mut self, dims: &[usize], from: Access, to: Access) -> Result<()> {
        self.fused(copy_kernel(dims, from, to))
    }

    pub(super) fn fused(&mut self, mut fused: Fused) -> Result<()> {
        weir_gpu::normalize(&mut fused);
        let Some(dim) = self.dim_to_cut(&fused) else { return weir_gpu::schedule(self, fused) };
        let sees_whole_rows = fused.extent().allows_stages() && !fused.reduced.contains(&dim);
        if pass_count(&fused) > 1 && !sees_whole_rows {
            let kernels = rewrite::split_first_stage(&fused, |bytes| self.temporary(bytes));
            return kernels.into_iter().try_for_each(|kernel| self.fused(kernel));
        }
        self.in_halves(fused, dim)
    }

    /// The dimension that most needs cutting, if an operand or the index space is too large.
    fn dim_to_cut(&self, fused: &Fused) -> Option<usize> {
        let dims = &fused.dims;
        match accesses(fused).find(|access| !self.fits(&Region::strided(access, dims))) {
            Some(access) => (0..dims.len())
                .max_by_key(|&dim| (dims[dim] - 1) * access.strides[dim].unsigned_abs()),
            None if fused.extent().elements() <= MOST_ELEMENTS => None,
            None => {
                let is_kept =
                    |dim: usize| fused.extent().rows() >= 1 << 10 && !fused.reduced.contains(&dim);
                (0..dims.len()).max_by_key(|&dim| (is_kept(dim) && dims[dim] > 1, dims[dim]))
            }
        }
    }

    fn in_halves(&mut self, fused: Fused, dim: usize) -> Result<()> {
        let (length, cuts_rows) = (fused.dims[dim], fused.reduced.contains(&dim));
        let middle = if length > 8 { (length / 2).next_multiple_of(4) } else { length / 2 };
        let (first, second) = match cuts_rows {
            true => rewrite::split_reduction(fused, 2, |bytes| self.temporary(bytes)),
            false => (Some(fused), None),
        };
        if let Some(mut low) = first {
            let mut high = self.starting_at(&low, dim, middle);
            (low.dims[dim], high.dims[dim]) = (middle, length - middle);
            let inner = high.extent().inner as isize;
            for store in high.stores.iter_mut().filter(|it| cuts_rows && it.level == Level::Row) {
                self.advance(&mut store.to, inner);
            }
            self.fused(low)?;
            self.fused(high)?;
        }
        second.map_or(Ok(()), |second| self.fused(second))
    }

    /// The kernel with `start` added to the coordinate of one dimension.
    fn starting_at(&mut self, fused: &Fused, dim: usize, start: usize) -> Fused {
        let mut moved = rewrite::extract(fused, fused.stores.iter().cloned(), |builder, id| {
            let value = &fused.values[id];
            let Op::Coordinate(strides) = &value.op else { return None };
            let skipped = weir_ir::Scalar::from((strides[dim] * start as isize) as i64);
            let arg = self.derive(Derived::Constant(skipped.to_bits(value.dtype)));
            let skipped = builder.push(Op::Scalar(arg), value.dtype, Level::Uniform);
            let own = builder.push(value.op.clone(), value.dtype, value.level);
            Some(builder.push(Op::Binary(BinaryOp::Add, own, skipped), value.dtype, value.level))
        });
        let mut advance =
            |access: &mut Access| self.advance(access, access.strides[dim] * start as isize);
        loads(&mut moved).for_each(&mut advance);
        moved.stores.iter_mut().for_each(|store| advance(&mut store.to));
        moved
    }

    /// Moves the operands for which there is no binding to the workspace, the smallest first. Gives
    /// the kernels that copy the results among them back.
    fn spill_extra_operands(&mut self, fused: &mut Fused) -> Result<Vec<Fused>> {
        let mut copies_out = Vec::new();
        if accesses(fused).count() <= self.abilities.bindings {
            return Ok(copies_out);
        }
        let (dims, mut stores) = (fused.dims.clone(), std::mem::take(&mut fused.stores));
        let written = stores.iter_mut().map(|Store { to, .. }| (to, true));
        let mut operands: Vec<_> = loads(fused).map(|from| (from, false)).chain(written).collect();
        operands.retain(|(access, _)| self.workspace_offset(access.address).is_none());
        operands
            .sort_by_key(|(access, _)| std::cmp::Reverse(Region::strided(access, &dims).bytes()));
        for (access, is_written) in operands.into_iter().skip(self.abilities.bindings - 1) {
            if is_written {
                let (copy, shape) = self.stand_in(access, &dims);
                copies_out.push(copy_kernel(&shape, copy.clone(), std::mem::replace(access, copy)));
            } else {
                self.spill(access, &dims)?;
            }
        }
        fused.stores = stores;
        Ok(copies_out)
    }
}
