//! Chooses the residuals of a step: the fewest bytes from which its pullback can get all that it
//! reads, by elementwise ops and views alone. Those fuse into the pullback's own kernels.
//!
//! It is a minimum cut between what the pullback reads and what cannot be computed again. The
//! technique is known as min-cut recomputation, from PyTorch's AOTAutograd.

use super::body::Body;
use super::node::{Loop, Passes};
use crate::primitives::activation::Activation;
use crate::primitives::elementwise::{Binary, Convert, Opaque, Select, Unary};
use crate::primitives::view::Broadcast;
use crate::transforms::tape::{Op, Slot};
use std::collections::VecDeque;

fn is_slice(op: &Op) -> bool {
    matches!(op, Op::Primitive(view) if view.slice().is_some())
}

fn is_cheap(op: &Op) -> bool {
    is_slice(op)
        || matches!(op, Op::Primitive(view) if view.rearrangement().is_some())
        || op.downcast::<Broadcast>().is_some()
        || op.downcast::<Unary>().is_some()
        || op.downcast::<Binary>().is_some()
        || op.downcast::<Select>().is_some()
        || op.downcast::<Convert>().is_some()
        || op.downcast::<Opaque>().is_some()
        || op.downcast::<Activation>().is_some()
}

/// The slots to stack, so that `pullback` can be computed. The first `carried` slots are the carry,
/// the step's own ops end at the slot `forward_end`, and the `free` slots are at hand anyway.
pub(super) fn choose(
    body: &Body,
    (carried, forward_end): (usize, Slot),
    free: &[Slot],
    pullback: &[Slot],
) -> Vec<Slot> {
    let is_forward =
        |slot: Slot| slot < carried || slot < forward_end && body.producer(slot).is_some();
    let (is_read, _) = body.needed_for(pullback.iter().copied(), is_forward);
    // Each slot is two vertices, and saving it cuts the edge between them.
    let (wanted, made, sink) = (|slot| 2 * slot, |slot| 2 * slot + 1, 2 * body.slot_count());
    let mut network = Network::new(sink + 1);
    let slots = || (0..body.slot_count()).filter(|&slot| is_forward(slot) && !free.contains(&slot));
    for slot in slots() {
        let producer = body.producer(slot).map(|index| &body.entries[index]);
        // A slice is copied to its stack, while a whole value is computed there. So it loses a tie.
        let copy = usize::from(producer.is_some_and(|entry| is_slice(&entry.op)));
        network.connect(wanted(slot), made(slot), body.like(slot).nbytes().max(1) + copy);
        match producer {
            Some(entry) if is_cheap(&entry.op) => {
                for &input in entry.input_slots.iter().flatten() {
                    network.connect(made(slot), wanted(input), usize::MAX);
                }
            }
            _ => network.connect(made(slot), sink, usize::MAX),
        }
    }
    slots().filter(|&slot| is_read[slot]).for_each(|slot| network.saturate(wanted(slot), sink));
    slots()
        .filter(|&slot| network.is_cut_off[wanted(slot)] && !network.is_cut_off[made(slot)])
        .collect()
}

/// The rows that a gradient of the forward `scan` by the `wanted` inputs may read. The others can
/// be freed once it has run. `None` if its stacks may not be enough, so that it has to run again.
///
/// It goes by what each op's rule is allowed to read, so it holds whichever results get cotangents.
pub(super) fn rows_read(scan: &Loop, wanted: &[bool]) -> Option<Vec<bool>> {
    if !scan.has_residuals {
        return None;
    }
    let (mut active, always): (_, Passes) = (wanted.to_vec(), |_, _, _| true);
    scan.spread(&mut active, always);
    let is_active = scan.marked_slots(&active, always);
    let (mut is_read, mut is_stacked) =
        (vec![false; is_active.len()], vec![false; is_active.len()]);
    let stacked = scan.step.outputs[scan.carry.len()..].iter().flat_map(|it| it.0);
    stacked.for_each(|slot| is_stacked[slot] = true);

    for entry in scan.step.entries.iter().rev() {
        let inputs = || entry.input_slots.iter().flatten().copied();
        let wanted: Vec<bool> = inputs().map(|slot| is_active[slot]).collect();
        let lacks_residuals = entry.op.downcast::<Loop>().is_some_and(|it| !it.has_residuals);
        let (reads_inputs, reads_outputs) = match &entry.op {
            _ if !entry.checkpoints.is_empty() => return None,
            _ if !wanted.contains(&true) => (Vec::new(), false),
            Op::Primitive(op) => {
                let each = (0..wanted.len()).map(|index| op.saves_input(index, &wanted));
                (each.collect(), op.saves_output())
            }
            Op::Tuple(op) if !lacks_residuals => (op.saved_inputs(&wanted), op.saves_outputs()),
            Op::Tuple(_) | Op::Custom(_) => return None,
        };
        inputs().zip(reads_inputs).for_each(|(slot, reads)| is_read[slot] |= reads);
        if entry.output_slots().any(|slot| (reads_outputs || is_read[slot]) && !is_stacked[slot]) {
            if !is_cheap(&entry.op) {
                return None;
            }
            inputs().for_each(|slot| is_read[slot] = true);
        }
    }
    let [_, carry, rows] = scan.split(&scan.step.parameters);
    let has_carry = carry.iter().all(|&slot| is_stacked[slot] || !is_read[slot]);
    has_carry.then(|| rows.iter().map(|&slot| is_read[slot]).collect())
}

/// A flow network, solved by the method of Edmonds and Karp for one source after another.
struct Network {
    /// Each edge's end and its spare capacity. Edge `e ^ 1` is the reverse of edge `e`.
    edges: Vec<(usize, usize)>,
    leaving: Vec<Vec<usize>>,
    /// Whether a source reaches it, and it no longer reaches the sink. These vertices are the
    /// sources' side of the minimum cut that is nearest to them.
    is_cut_off: Vec<bool>,
}

impl Network {
    fn new(vertices: usize) -> Network {
        let (leaving, is_cut_off) = (vec![Vec::new(); vertices], vec![false; vertices]);
        Network { edges: Vec::new(), leaving, is_cut_off }
    }

    fn connect(&mut self, from: usize, to: usize, capacity: usize) {
        self.leaving[from].push(self.edges.len());
        self.leaving[to].push(self.edges.len() + 1);
        self.edges.extend([(to, capacity), (from, 0)]);
    }

    /// Sends all the flow that it can from `source`.
    fn saturate(&mut self, source: usize, sink: usize) {
        while !self.is_cut_off[source] {
            let mut arrivals = foldhash::HashMap::from_iter([(source, None)]);
            let mut waiting = VecDeque::from([source]);
            while let Some(vertex) = waiting.pop_front().filter(|_| !arrivals.contains_key(&sink)) {
                for &edge in &self.leaving[vertex] {
                    let (next, spare) = self.edges[edge];
                    if spare > 0 && !self.is_cut_off[next] && !arrivals.contains_key(&next) {
                        arrivals.insert(next, Some(edge));
                        waiting.push_back(next);
                    }
                }
            }
            let before = |edge: &usize| arrivals[&self.edges[edge ^ 1].0];
            let last = arrivals.get(&sink).copied().flatten();
            let path: Vec<usize> = std::iter::successors(last, before).collect();
            match path.iter().map(|&edge| self.edges[edge].1).min() {
                None => arrivals.keys().for_each(|&vertex| self.is_cut_off[vertex] = true),
                Some(flow) => path.iter().for_each(|&edge| {
                    self.edges[edge].1 -= flow;
                    self.edges[edge ^ 1].1 += flow;
                }),
            }
        }
    }
}
