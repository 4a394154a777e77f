//! Takes one partition through the plan, allocate and bind stages.

use super::partition::{Partition, Role};
use super::{Engine, janitor};
use crate::graph::census;
use crate::launch::{Launch, Provenance, Reservation, bug, result_views};
use crate::memory::Allocator;
use crate::plan_cache::{CachedPlan, Planned};
use crate::profile;
use std::sync::Arc;
use weir_ir::Result;
use weir_plan::{FaultSite, Location, NodeId};

impl Engine {
    /// Makes the partition's launch, and settles its live-out nodes. No kernel runs yet.
    ///
    /// `None` if it does not fit and there is something to evict.
    pub(super) fn dispatch(
        &mut self,
        partition: &Partition,
        planned: Option<Planned>,
    ) -> Result<Option<Arc<Launch>>> {
        let Partition { device, ref key, ref members, ref scalars, ref inputs, .. } = *partition;
        let allocator = Allocator::of(device)?;
        self.queues.retire(device)?;

        let (budget, site) = (allocator.budget()?, members.last().and_then(|last| last.node.site));
        // Evicting comes before a search for a leaner plan.
        let can_evict = self.evictable.has_any(device);
        let planned_budget = if can_evict { usize::MAX } else { budget };
        let plan = || match planned.filter(|(cached, _)| cached.suits(planned_budget)) {
            Some(planned) => Ok(planned),
            None => CachedPlan::new(partition.graph()?, device, planned_budget),
        };
        let (cached, program) = self.plans.get(key, device, planned_budget, site, plan)?;
        let plan = &cached.plan;

        let in_flight = |(node, bytes): (NodeId, usize)| {
            partition.holder(node, cached.origins[node as usize], bytes)
        };

        janitor::start();
        let workspace_bytes = program.workspace_bytes();
        if can_evict && plan.bytes().saturating_add(workspace_bytes) > budget {
            *cached.program.lock() = Some(program);
            return Ok(None);
        }
        let memory = match Reservation::new(device, plan, workspace_bytes, &mut self.queues) {
            Ok(memory) => memory,
            Err(error) => {
                *cached.program.lock() = Some(program);
                let bytes = plan.bytes().saturating_add(workspace_bytes);
                let results = plan.results.iter().filter_map(|result| match result.buffer {
                    Location::New(index) => Some((result.node, plan.new_buffers[index])),
                    _ => None,
                });
                let makes = results.chain(plan.temporaries.iter().copied()).map(in_flight);
                return Err(census::explain_refusal(error, device, bytes, makes));
            }
        };

        let new_buffers = memory.storages(device, plan);
        let line = |site: &FaultSite| partition.site(site.node, cached.origins[site.node as usize]);
        let (updates, lines) = (partition.updates.clone(), plan.faults.iter().map(line).collect());
        let (program, provenance) = ((cached.clone(), program), Provenance { updates, lines });
        let sources = (provenance, &(partition, &*cached) as _);
        let launch =
            Launch::new(device, program, memory, (inputs, scalars), sources, &mut self.queues)?;
        for (node, view) in result_views(&launch, plan, &new_buffers, inputs, scalars) {
            let member = &members[cached.origins[node as usize] as usize];
            if member.id != node {
                return Err(bug());
            }
            member.node.set_may_fail(plan.fault_flow.may_fail(node));
            member.node.settle(view, member.is_evictable);
            if member.is_evictable {
                self.evictable.add(device, &member.node);
            }
        }
        if can_evict {
            let read = members.iter().filter(|member| member.role == Role::Input);
            read.for_each(|checkpoint| checkpoint.node.drop_recipe());
        }
        let temporaries = || plan.temporaries.iter().copied().map(in_flight).collect();
        profile::sample_memory(census::take, &temporaries);
        Ok(Some(launch))
    }
}
