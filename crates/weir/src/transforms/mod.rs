//! Functions that take a function: derivatives, batching and compilation. They nest in any order.
//!
//! Each runs the function once while a tape notes its primitives, and then goes through the tape.

mod batch;
mod checkpoint;
mod compile;
mod cotangent;
mod custom;
mod derivatives;
pub(crate) mod tape;
mod trace;

pub use batch::vmap;
pub use checkpoint::{SharedFunction, checkpoint};
pub use compile::{Attachment, Compiled, is_compile_enabled, set_compile_enabled};
pub use custom::{CustomRules, with_rules};
pub use derivatives::{grad, jvp, value_and_grad, vjp};
pub use tape::is_recording as is_active;
pub(crate) use tape::note_shape_read;
