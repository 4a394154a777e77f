//! A receive is posted only once its message's length is known. MPI may abort the process if a
//! message is too long, whatever error handler it has.

use crate::api::{Handle, Mpi, Status};
use std::ffi::c_int;
use weir_ir::backend::Address;
use weir_ir::{DType, Error, Result};

pub const DATA_TAG: c_int = 0;

pub enum RequestStatus {
    /// A receive whose message has not come yet.
    Unmatched(Receive),
    /// MPI's request, and memory besides the buffers that it uses.
    Posted { handle: Handle, _scratch: Vec<u8> },
}

pub struct Receive {
    /// The communicator, and the sender's rank in it.
    pub source: (Handle, c_int),
    pub to: Address,
    pub count: c_int,
    pub kind: Handle,
    pub bytes: usize,
}

impl Receive {
    /// Starts to take the sender's next message, if it has come. One of another length is dropped:
    /// the runtime learns of that from the header before it, and fails the target.
    ///
    /// # Safety
    /// The target and the stage are kept until the request has completed.
    pub unsafe fn post(&self, mpi: &Mpi) -> Result<Option<RequestStatus>> {
        let Receive { source: (comm, peer), mut to, mut count, mut kind, bytes } = *self;
        let (mut has_come, mut status, mut length) = (0, Status::default(), 0);
        // SAFETY: they write through their last arguments.
        unsafe {
            mpi.MPI_Iprobe(peer, DATA_TAG, comm, &mut has_come, &mut status)?;
            if has_come == 0 {
                return Ok(None);
            }
            mpi.MPI_Get_elements_x(&status, mpi.data_type(DType::U8)?, &mut length)?;
        }
        let (length, mut scratch, mut handle) = (length as usize, Vec::new(), 0);
        if length != bytes {
            // A sender has fewer than 2^31 elements, of at most 8 bytes.
            let unit = if c_int::try_from(length).is_ok() { DType::U8 } else { DType::U64 };
            scratch.try_reserve_exact(length.next_multiple_of(unit.size())).map_err(|_| {
                Error::Device(format!("[recv] Rank {peer} sent {length} bytes, and not {bytes}."))
            })?;
            (to, kind) = (scratch.as_mut_ptr() as Address, mpi.data_type(unit)?);
            count = length.div_ceil(unit.size()) as c_int;
        }
        // SAFETY: the memory has room for the message, and the caller keeps it.
        unsafe { mpi.MPI_Irecv(to, count, kind, peer, DATA_TAG, comm, &mut handle)? };
        Ok(Some(RequestStatus::Posted { handle, _scratch: scratch }))
    }
}
