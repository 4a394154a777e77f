//! Kernel fusion: gathers elementwise ops and reductions into groups, each of which becomes one
//! kernel.
//!
//! Fusion is greedy, and goes on while the graph is lowered. A group runs over a flat range of
//! elements, so reshapes cost nothing. An op joins the open groups of its operands where it can.
//! Loading a member from memory closes its group. So an open group depends on closed ones alone,
//! and any two can merge without making a cycle.
//!
//! The rules are in [`rules`] and [`rematerialize`]. No rule may change a result: each op rounds to
//! its dtype, fused or not.

mod builder;
mod emit;
mod epilogue;
mod group;
mod in_place;
mod joined_gradients;
mod loop_order;
mod prologue;
mod rematerialize;
mod rules;

pub(crate) use builder::Builder;
pub(crate) use epilogue::attach_epilogues;
pub(crate) use group::FusedOp;
pub(crate) use joined_gradients::write_gradients_joined;
pub(crate) use prologue::fold_casts_of_weights;
