//! What a library that joins processes must offer.

use crate::operand::Address;
use crate::{DType, Error, Result};
use std::sync::Arc;
use std::time::Duration;

/// How the members' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    Sum,
    Max,
    Min,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    Reduce(Combine),
    /// The target holds every member's source, in the order of their ranks.
    Gather,
    /// The source holds a part for each member, whose target is the sum of its parts.
    SumScatter,
    /// To the member of this rank. There is no target.
    Send(usize),
    /// From the member of this rank. There is no source.
    Receive(usize),
}

/// Contiguous memory on a communicator's device.
pub struct Buffers {
    pub source: Address,
    pub target: Address,
    /// Keeps both from being used for anything else.
    pub owner: Box<dyn Send>,
}

/// One member's share in a collective.
#[derive(Clone, Copy)]
pub struct Message {
    pub collective: Collective,
    /// One that the communicator [`Communicator::combines`], or else an unsigned integer to move.
    pub dtype: DType,
    /// The elements that one member gives to another. Only a send or a receive may have none.
    pub count: usize,
}

/// A collective that is under way apart from any device's queue.
pub trait Arrival: Send + Sync {
    /// Waits up to `timeout`, and returns whether the target is complete.
    fn wait(&self, timeout: Duration) -> Result<bool>;
}

/// This process's end of a group. All members start the same collectives in the same order.
pub trait Communicator: Send + Sync {
    /// Whether it can sum and compare this dtype. All can those of 32 and 64 bits that are real.
    fn combines(&self, dtype: DType) -> bool;

    /// Refuses a message that is past the library's limits.
    fn check(&self, _message: Message) -> Result<()> {
        Ok(())
    }

    /// Waits up to `timeout`, and returns whether few enough collectives are under way for another.
    fn has_room(&self, _timeout: Duration) -> Result<bool> {
        Ok(true)
    }

    /// Starts a collective. Without an arrival, it is in the device's queue.
    ///
    /// It need not notice that the members' messages differ: the runtime compares them.
    ///
    /// # Safety
    /// The message has passed `check`, the buffers have the sizes that it implies, and nothing else
    /// uses the target.
    unsafe fn start(&self, message: Message, buffers: Buffers) -> Result<Option<Arc<dyn Arrival>>>;

    /// Learns that the members are out of step, so that what is under way may never end.
    fn abandon(&self, cause: &Error);

    /// The group of `members`, in which this process has `rank`. Every member of this group is
    /// about to call it too, and those of one new group give the same members.
    fn split(&self, members: &[usize], rank: usize) -> Result<Arc<dyn Communicator>>;
}

/// What the members of a new group of GPUs find each other by.
pub type MeetingPlace = [u8; 128];
