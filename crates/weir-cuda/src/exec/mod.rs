//! Execution: the device as a back end, and programs that queue commands or replay CUDA graphs.

pub mod command;
pub mod custom;
pub mod device;
pub mod graph;
pub mod program;
mod realign;
mod tensor_map;
