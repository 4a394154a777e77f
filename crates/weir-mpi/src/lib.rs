//! Collectives on host memory, through Open MPI or MPICH.
//!
//! The library is that of the launcher, and is loaded at run time, so this builds anywhere. Every
//! call is of the kind that returns at once, so that waits can end for a signal or a lost rank.

mod api;
mod job;
mod library;
mod receive;

use api::Handle;
use job::Job;
use library::Flavor;
use receive::{DATA_TAG, Receive, RequestStatus};
use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;
use weir_ir::collective::{Arrival, Buffers, Collective, Combine, Communicator, Message};
use weir_ir::launcher::Launcher;
use weir_ir::{DType, Error, Result, invalid};

/// Whether either library can be loaded.
pub fn is_available() -> bool {
    let protocol = Launcher::find().map(|launcher| launcher.protocol);
    library::open(Flavor::speaking(protocol.as_ref())).is_ok()
}

/// A group, this process's rank in it, and its size.
type Membership = (Arc<dyn Communicator>, usize, usize);

/// The group of all that the launcher started.
pub fn world(launcher: &Launcher) -> Result<Membership> {
    let job = Job::get(launcher)?;
    let group = MpiGroup { job, comm: job.world, members: (0..job.size).collect() };
    Ok((Arc::new(group), job.rank, job.size))
}

struct MpiGroup {
    job: &'static Job,
    /// It lasts as long as the process, since freeing it is a collective too.
    comm: Handle,
    /// Each one's rank in the world.
    members: Vec<usize>,
}

struct Started(&'static Job, u64);

impl Arrival for Started {
    fn wait(&self, timeout: Duration) -> Result<bool> {
        self.0.wait_for(self.1, timeout)
    }
}

impl Communicator for MpiGroup {
    /// Some builds of Open MPI saturate sums of narrower integers.
    fn combines(&self, dtype: DType) -> bool {
        dtype.size() >= 4
    }

    fn check(&self, Message { count, .. }: Message) -> Result<()> {
        c_int::try_from(count).map(drop).map_err(|_| {
            invalid!("[distributed] MPI takes fewer than 2^31 elements at once, but got {count}.")
        })
    }

    fn has_room(&self, timeout: Duration) -> Result<bool> {
        self.job.wait_for_room(timeout)
    }

    unsafe fn start(&self, message: Message, buffers: Buffers) -> Result<Option<Arc<dyn Arrival>>> {
        let Message { collective, dtype, count } = message;
        let (mpi, comm, bytes) = (&self.job.mpi, self.comm, count * dtype.size());
        let count = count as c_int;
        let (from, to, kind) = (buffers.source, buffers.target, mpi.data_type(dtype)?);
        let peers = match collective {
            Collective::Send(peer) | Collective::Receive(peer) => &self.members[peer..=peer],
            _ => &self.members,
        };
        // SAFETY: the caller vouches for the buffers, which the job keeps until the request ends.
        let number = self.job.start(peers, (buffers, bytes), || unsafe {
            let mut handle = 0;
            let request = &mut handle;
            match collective {
                Collective::Reduce(combine) => mpi.MPI_Iallreduce(
                    from,
                    to,
                    count,
                    kind,
                    mpi.operation(combine)?,
                    comm,
                    request,
                ),
                Collective::SumScatter => {
                    let sum = mpi.operation(Combine::Sum)?;
                    mpi.MPI_Ireduce_scatter_block(from, to, count, kind, sum, comm, request)
                }
                Collective::Gather => {
                    mpi.MPI_Iallgather(from, count, kind, to, count, kind, comm, request)
                }
                Collective::Send(peer) => {
                    mpi.MPI_Isend(from, count, kind, peer as c_int, DATA_TAG, comm, request)
                }
                Collective::Receive(peer) => {
                    let source = (comm, peer as c_int);
                    return Ok(RequestStatus::Unmatched(Receive {
                        source,
                        to,
                        count,
                        kind,
                        bytes,
                    }));
                }
            }?;
            Ok(RequestStatus::Posted { handle, _scratch: Vec::new() })
        })?;
        Ok(Some(Arc::new(Started(self.job, number))))
    }

    fn abandon(&self, cause: &Error) {
        self.job.abandon(cause);
    }

    fn split(&self, members: &[usize], rank: usize) -> Result<Arc<dyn Communicator>> {
        let (job, color, mut comm) = (self.job, members[0] as c_int, 0);
        // SAFETY: it writes through its last argument.
        job.call(|| unsafe { job.mpi.MPI_Comm_split(self.comm, color, rank as c_int, &mut comm) })?;
        let members = members.iter().map(|&member| self.members[member]).collect();
        Ok(Arc::new(MpiGroup { job, comm, members }))
    }
}
