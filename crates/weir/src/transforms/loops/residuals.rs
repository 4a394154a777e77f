//! Chooses the residuals of a step: the fewest bytes from which its pullback can get all that it
//! reads, by elementwise ops and views alone. Those fuse into the pullback's own kernels.
//!
//! It is a minimum cut between what the pullback reads and what cannot be computed again. The
//! technique is known as min-cut recomputation, from PyTorch's AOTAutograd.

use super::body::Body;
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
