//! The execution graph: its nodes, and the handles that a program holds on them.

pub(crate) mod census;
mod dot;
mod node;
mod subgraph;
mod update;
mod value;

pub use census::memory_holders;
pub use dot::to_dot;
pub use node::Loader;
pub(crate) use node::{Action, LOOKAHEAD, Node, NodeKind, NodeState, Tuple, TupleOp, Work};
pub(crate) use subgraph::{Body, BodyOp, BodyValue};
pub(crate) use update::Owner;
pub use update::Variable;
pub use value::Value;
