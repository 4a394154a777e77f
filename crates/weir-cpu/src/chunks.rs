//! The pool's threads, for host ops that work on slices.

use crate::pool;
use std::convert::Infallible;
use std::slice;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

/// Has threads call `work` on each chunk of `length` elements, with its number. One thread would
/// take about `cycles` for all of them. Calls from within `work` stay on its thread.
pub fn share_chunks<T: Send>(
    all: &mut [T],
    length: usize,
    cycles: usize,
    work: impl Fn(usize, &mut [T]) + Sync,
) {
    let Ok(()) = try_share_chunks::<_, Infallible>(all, length, cycles, |index, chunk| {
        work(index, chunk);
        Ok(())
    });
}

/// Like [`share_chunks`]. The error is that of the first chunk that has one.
pub fn try_share_chunks<T: Send, E: Send>(
    all: &mut [T],
    length: usize,
    cycles: usize,
    work: impl Fn(usize, &mut [T]) -> Result<(), E> + Sync,
) -> Result<(), E> {
    if all.is_empty() {
        return Ok(());
    }
    let (total, start) = (all.len(), AtomicPtr::new(all.as_mut_ptr()));
    let (count, workers) = (total.div_ceil(length), pool::workers_for(cycles));
    let run = count.div_ceil(16 * workers);
    let first_error = Mutex::new(None);
    pool::share(workers, count.div_ceil(run), &|_, tasks| {
        for task in tasks {
            for index in task * run..count.min((task + 1) * run) {
                let at = index * length;
                // SAFETY: the chunk is part of `all`, and only this task has it.
                let chunk = unsafe {
                    slice::from_raw_parts_mut(start.load(Relaxed).add(at), length.min(total - at))
                };
                if let Err(error) = work(index, chunk) {
                    let mut first = first_error.lock().unwrap_or_else(PoisonError::into_inner);
                    if first.as_ref().is_none_or(|&(other, _)| index < other) {
                        *first = Some((index, error));
                    }
                    break;
                }
            }
        }
    });
    let first_error = first_error.into_inner().unwrap_or_else(PoisonError::into_inner);
    first_error.map_or(Ok(()), |(_, error)| Err(error))
}
