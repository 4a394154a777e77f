//! A slab allocator for small blocks, in front of the system's allocator.
//!
//! A step makes its nodes by the thousand, goes through them in that order several times, and frees
//! them all. A slab that has emptied hands out its blocks in the order of their addresses again, which
//! the processor prefetches. Free lists alone scatter them further with each step.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

/// Sizes are rounded up to a multiple of this, which is also their alignment.
const GRAIN: usize = 16;
const MAX_SIZE: usize = 512;
const SLAB_BYTES: usize = 16 << 10;
/// These take memory from their first use on. Once all are taken, the system serves.
const SLABS: usize = 1024;
/// Slabs are numbered from 1, so that a heap of zeros is empty and takes no room in the library.
const NONE: u16 = 0;

/// How far ahead of a slab's next block its memory is prefetched.
const PREFETCH_DISTANCE: usize = 2048;

/// The thread that keeps out, or 0. It has cache lines of its own, which stay shared.
#[repr(align(128))]
struct Outsider(AtomicUsize);

static OUTSIDER: Outsider = Outsider(AtomicUsize::new(0));

fn this_thread() -> usize {
    // SAFETY: it takes nothing, and cannot fail.
    unsafe { libc::pthread_self() as usize }
}

/// Runs `work` with the system's allocator alone, for one thread at a time. Two busy threads would
/// pass the slabs' lock between their cores at every block.
pub(crate) fn keep_out<T>(work: impl FnOnce() -> T) -> T {
    OUTSIDER.0.store(this_thread(), Relaxed);
    let result = work();
    OUTSIDER.0.store(0, Relaxed);
    result
}

#[inline]
fn keeps_out() -> bool {
    let outsider = OUTSIDER.0.load(Relaxed);
    outsider != 0 && outsider == this_thread()
}

/// For a program's `#[global_allocator]`.
#[repr(C, align(64))]
pub struct Heap {
    memory: UnsafeCell<MaybeUninit<[u8; SLABS * SLAB_BYTES]>>,
    /// Nobody waits for this lock: the system serves them. So a fork cannot make a child hang.
    is_in_use: AtomicBool,
    /// The blocks that were freed while another thread had the lock.
    put_off: AtomicPtr<u8>,
    slabs: UnsafeCell<Slabs>,
}

// SAFETY: only the holder of `is_in_use` touches the slabs, and each block has one owner.
unsafe impl Sync for Heap {}

struct Slabs {
    /// For each size, the first of a doubly linked list of the slabs that have room.
    with_room: [u16; MAX_SIZE / GRAIN + 1],
    /// The first of a list of those that have emptied, and how many have ever been used.
    empty: u16,
    count: u16,
    all: [Slab; SLABS + 1],
}

#[derive(Clone, Copy)]
struct Slab {
    /// Each freed block begins with the address of the next.
    freed: *mut u8,
    size: u16,
    /// In bytes: the blocks in use, and the start of what has not been handed out.
    used: u16,
    top: u16,
    previous: u16,
    next: u16,
}

impl Slab {
    fn is_full(&self) -> bool {
        usize::from(self.used + self.size) > SLAB_BYTES
    }
}

impl Slabs {
    fn link(&mut self, id: u16) {
        let slab = &mut self.all[usize::from(id)];
        let next = std::mem::replace(&mut self.with_room[usize::from(slab.size) / GRAIN], id);
        (slab.previous, slab.next) = (NONE, next);
        self.all[usize::from(next)].previous = id;
    }

    fn unlink(&mut self, id: u16) {
        let Slab { size, previous, next, .. } = self.all[usize::from(id)];
        self.all[usize::from(next)].previous = previous;
        match previous {
            NONE => self.with_room[usize::from(size) / GRAIN] = next,
            _ => self.all[usize::from(previous)].next = next,
        }
    }

    /// Gives an empty slab to blocks of this size.
    #[cold]
    fn open(&mut self, size: u16) -> Option<u16> {
        let mut id = self.empty;
        if id != NONE {
            self.empty = self.all[usize::from(id)].next;
        } else if usize::from(self.count) < SLABS {
            self.count += 1;
            id = self.count;
        } else {
            return None;
        }
        self.all[usize::from(id)] =
            Slab { freed: null_mut(), size, used: 0, top: 0, previous: NONE, next: NONE };
        self.link(id);
        Some(id)
    }

    #[inline]
    fn take(&mut self, memory: *mut u8, size: usize) -> Option<*mut u8> {
        let id = match self.with_room[size / GRAIN] {
            NONE => self.open(size as u16)?,
            id => id,
        };
        let slab = &mut self.all[usize::from(id)];
        let mut block = slab.freed;
        if block.is_null() {
            block = memory.wrapping_add(usize::from(id - 1) * SLAB_BYTES + usize::from(slab.top));
            slab.top += slab.size;
            weir_cpu::prefetch_bytes(block.wrapping_add(PREFETCH_DISTANCE), size);
        } else {
            // SAFETY: `give_back` wrote an address there.
            slab.freed = unsafe { *block.cast() };
        }
        slab.used += slab.size;
        if slab.is_full() {
            self.unlink(id);
        }
        Some(block)
    }

    /// # Safety
    /// The block is from [`Slabs::take`], and is no longer used.
    #[inline]
    unsafe fn give_back(&mut self, memory: *mut u8, block: *mut u8) {
        let id = ((block.addr() - memory.addr()) / SLAB_BYTES + 1) as u16;
        if self.all[usize::from(id)].is_full() {
            self.link(id);
        }
        let slab = &mut self.all[usize::from(id)];
        // SAFETY: a block has the size and the alignment of a grain.
        unsafe { *block.cast() = slab.freed };
        (slab.freed, slab.used) = (block, slab.used - slab.size);
        // A size keeps its last slab, or one block that comes and goes would open one each time.
        if slab.used == 0 && (slab.previous, slab.next) == (NONE, NONE) {
            (slab.freed, slab.top) = (null_mut(), 0);
        } else if slab.used == 0 {
            self.unlink(id);
            self.all[usize::from(id)].next = std::mem::replace(&mut self.empty, id);
        }
    }
}

fn is_small(layout: Layout) -> bool {
    layout.size() <= MAX_SIZE && layout.align() <= GRAIN
}

impl Heap {
    pub const fn empty() -> Heap {
        // SAFETY: zeros are valid in every field.
        unsafe { std::mem::zeroed() }
    }

    fn memory(&self) -> *mut u8 {
        self.memory.get().cast()
    }

    fn owns(&self, block: *mut u8) -> bool {
        block.addr().wrapping_sub(self.memory().addr()) < SLABS * SLAB_BYTES
    }

    fn with_slabs<T>(&self, edit: impl FnOnce(&mut Slabs) -> Option<T>) -> Option<T> {
        if self.is_in_use.swap(true, Acquire) {
            return None;
        }
        // SAFETY: this thread holds the lock.
        let slabs = unsafe { &mut *self.slabs.get() };
        if !self.put_off.load(Relaxed).is_null() {
            self.catch_up(slabs);
        }
        let outcome = edit(slabs);
        self.is_in_use.store(false, Release);
        outcome
    }

    #[cold]
    fn catch_up(&self, slabs: &mut Slabs) {
        let mut next = self.put_off.swap(null_mut(), Acquire);
        while !next.is_null() {
            // SAFETY: `dealloc` listed these blocks, and wrote an address in each.
            unsafe {
                let after = *next.cast();
                slabs.give_back(self.memory(), std::mem::replace(&mut next, after));
            }
        }
    }
}

// SAFETY: a block is a slab's if its address says so, and otherwise the system's for its layout.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let take =
            |slabs: &mut Slabs| slabs.take(self.memory(), layout.size().next_multiple_of(GRAIN));
        let own = if is_small(layout) && !keeps_out() { self.with_slabs(take) } else { None };
        // SAFETY: the size is not zero, as the caller promises.
        own.unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block is no longer used, and goes back to where it came from.
        unsafe {
            let give_back = |slabs: &mut Slabs| {
                slabs.give_back(self.memory(), block);
                Some(())
            };
            if !self.owns(block) {
                System.dealloc(block, layout);
            } else if self.with_slabs(give_back).is_none() {
                let _ = self.put_off.fetch_update(Release, Relaxed, |next| {
                    *block.cast() = next;
                    Some(block)
                });
            }
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches for the new size.
        unsafe {
            if !self.owns(block) {
                return System.realloc(block, layout, size);
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_keep_their_contents_and_all_come_back() {
        static OWN: Heap = Heap::empty();
        let churn = |mut seed: usize| {
            let mut held: Vec<(*mut u8, Layout, u8)> = Vec::new();
            // It first takes more than the slabs have, and then frees more than it takes.
            for step in 0.. {
                seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
                let (random, mark) = (seed >> 33, step as u8);
                // SAFETY: each block is used within its layout, and freed once.
                unsafe {
                    if random % 8 < if step < 80_000 { 7 } else { 2 } {
                        let layout = Layout::from_size_align(1 + random / 8 % 600, 8).unwrap();
                        held.push((OWN.alloc(layout), layout, mark));
                        held[held.len() - 1].0.write_bytes(mark, layout.size());
                    } else if !held.is_empty() {
                        let (block, layout, mark) = held.swap_remove(random / 8 % held.len());
                        let bytes = std::slice::from_raw_parts(block, layout.size());
                        assert!(bytes.iter().all(|&byte| byte == mark));
                        OWN.dealloc(block, layout);
                    } else if step > 80_000 {
                        return;
                    }
                }
            }
        };
        std::thread::scope(|scope| (1..4).for_each(|seed| _ = scope.spawn(move || churn(seed))));
        let is_empty = |slabs: &mut Slabs| Some(slabs.all.iter().all(|slab| slab.used == 0));
        assert_eq!(OWN.with_slabs(is_empty), Some(true));
    }
}
