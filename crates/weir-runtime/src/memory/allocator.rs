//! Best fit with split and merge, over reserved addresses whose pages come and go.
//!
//! A freed block can be handed out again at once, because a device runs its commands in order. Its
//! pages are moved or unmapped only when the queue is empty. So on a device with a queue, all but
//! freeing happens under the engine's lock.

use super::headroom::Headroom;
use crate::config::testing;
use crate::device::{Device, wait_until_idle};
use parking_lot::Mutex;
use std::ops::Range;
use std::sync::OnceLock;
use weir_ir::backend::{Address, Backend};
use weir_ir::{Error, Result};
use weir_plan::FreeRanges;

/// Smaller blocks have pages of their own, so that one that lives long splits no large range.
const SMALL_BYTES: usize = 256 << 10;
/// Every block's size and address are multiples of this.
const QUANTUM: usize = 256;
const MIN_RESERVATION: usize = 1 << 30;
/// Buffers go back only whole, so on a device that has them, blocks from this size up are a third
/// pool. The other two share buffers of one and of four times this size.
const HUGE_BYTES: usize = 4 << 20;

static ALLOCATORS: [OnceLock<Allocator>; 2] = [const { OnceLock::new() }; 2];

pub(crate) struct Allocator {
    device: Device,
    pub backend: &'static dyn Backend,
    page: usize,
    largest_buffer: Option<usize>,
    pub state: Mutex<AllocatorState>,
}

#[derive(Default)]
pub(crate) struct AllocatorState {
    /// Free ranges with pages behind them, for small, large and huge blocks.
    warm: [FreeRanges; 3],
    /// Reserved ranges with no pages.
    cold: FreeRanges,
    reservations: Vec<Range<usize>>,
    /// The most that was in use in the janitor's current period, and in the one before.
    recent_peaks: [usize; 2],
    pub used: usize,
    pub mapped: usize,
    pub peak: usize,
    /// Freed bytes that queued commands may still use. `None` while the queue is empty.
    pub in_flight: Option<usize>,
    pub limit: usize,
    pub cache_limit: usize,
    pub cap: Option<usize>,
    headroom: Headroom,
}

/// Memory that returns to its allocator when dropped.
pub(crate) struct Block {
    address: Address,
    size: usize,
    owner: Option<&'static Allocator>,
}

impl Block {
    /// Memory that is not weir's.
    pub fn borrowed(address: Address) -> Block {
        Block { address, size: 0, owner: None }
    }

    /// No memory, at an address that is aligned and not null.
    pub fn empty() -> Block {
        Block::borrowed(QUANTUM as Address)
    }

    pub fn address(&self) -> Address {
        self.address
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(owner) = self.owner {
            owner.free(self.address as usize, self.size);
        }
    }
}

impl Allocator {
    /// Opens the device, unless it is open.
    pub fn of(device: Device) -> Result<&'static Allocator> {
        let backend = device.backend()?;
        Ok(ALLOCATORS[device as usize].get_or_init(|| Allocator::new(device, backend)))
    }

    pub fn if_open(device: Device) -> Option<&'static Allocator> {
        device.backend_if_open().and(ALLOCATORS[device as usize].get())
    }

    fn new(device: Device, backend: &'static dyn Backend) -> Allocator {
        let info = backend.info();
        let state = AllocatorState {
            limit: info.memory / 8 * 7,
            cache_limit: info.memory / 2,
            ..AllocatorState::default()
        };
        let (page, largest_buffer) = (info.page, info.largest_buffer);
        Allocator { device, backend, page, largest_buffer, state: Mutex::new(state) }
    }

    fn pool_for(&self, size: usize) -> usize {
        let is_huge = self.largest_buffer.is_some() && size >= HUGE_BYTES;
        usize::from(size >= SMALL_BYTES) + usize::from(is_huge)
    }

    fn ceiling(&self, state: &AllocatorState) -> usize {
        let memory = self.backend.info().memory;
        let all = if self.device == Device::Cpu { memory - memory / 16 } else { memory };
        state.cap.unwrap_or(all)
    }

    /// A cap above the machine's size is a request to swap.
    fn may_swap(&self, state: &AllocatorState) -> bool {
        state.cap.is_some_and(|cap| cap > self.backend.info().memory)
    }

    /// What plans and cached pages should stay within.
    fn soft_ceiling(&self, state: &AllocatorState) -> usize {
        let attainable = state.headroom.attainable.filter(|_| !self.may_swap(state));
        state.limit.min(self.ceiling(state)).min(attainable.unwrap_or(usize::MAX))
    }

    pub fn allocate(&'static self, bytes: usize) -> Result<Block> {
        if bytes == 0 {
            return Ok(Block::empty());
        }
        let size = bytes.next_multiple_of(QUANTUM);
        let state = &mut *self.state.lock();
        if size > self.ceiling(state).saturating_sub(state.used) || testing::refuses_allocation() {
            self.release(state, usize::MAX, None)?;
            let cause = match state.cap {
                Some(cap) => format!("the cap is {}", readable(cap)),
                None => format!("there is {} in all", readable(self.backend.info().memory)),
            };
            return Err(self.refusal(bytes, &cause));
        }
        if let Some(largest) = self.largest_buffer.filter(|&largest| size > largest) {
            let cause = format!("its max_buffer_size is {}", readable(largest));
            return Err(self.refusal(bytes, &cause));
        }
        let address = loop {
            if let Some(address) = state.warm[self.pool_for(size)].take_best_fit(size) {
                break address as Address;
            }
            match self.grow(state, size) {
                Err(Error::OutOfMemory(_)) if self.cached(state) > 0 => {
                    _ = self.release(state, usize::MAX, None)?
                }
                Err(Error::OutOfMemory(_)) => {
                    let cause = match state.headroom.attainable {
                        Some(all) if all < state.mapped + size + self.page => {
                            format!("other memory in use leaves weir {} in all", readable(all))
                        }
                        _ => "the system gave no more".into(),
                    };
                    return Err(self.refusal(bytes, &cause));
                }
                outcome => outcome?,
            }
        };
        state.used += size;
        state.peak = state.peak.max(state.used);
        state.recent_peaks[0] = state.recent_peaks[0].max(state.used);
        state.in_flight = state.in_flight.map(|bytes| bytes.saturating_sub(size));
        if testing::poisons_memory() {
            // SAFETY: the range is mapped, and nobody else has it.
            let _ = unsafe { self.backend.upload(address, &vec![0xFF; size]) };
        }
        Ok(Block { address, size, owner: Some(self) })
    }

    fn refusal(&self, bytes: usize, cause: &str) -> Error {
        let (device, asked) = (self.device, readable(bytes));
        Error::OutOfMemory(format!(
            "Out of {device} memory: {asked} ({bytes} bytes) was asked for, and {cause}."
        ))
    }

    /// Obeys the limits, and returns how much a plan may take within them.
    pub fn budget(&self) -> Result<usize> {
        let state = &mut *self.state.lock();
        self.obey_limits(state)?;
        let free = self.soft_ceiling(state).saturating_sub(state.used);
        // The rest is for the unused ends of blocks and pages.
        Ok(free - free / 32)
    }

    fn free(&self, start: usize, size: usize) {
        let is_queued = self.backend.info().queued;
        if !is_queued && testing::poisons_memory() {
            // SAFETY: the range is mapped, and is still this block's.
            let _ = unsafe { self.backend.upload(start as Address, &vec![0xFF; size]) };
        }
        let state = &mut *self.state.lock();
        state.warm[self.pool_for(size)].insert(start..start + size);
        state.used -= size;
        state.in_flight = state.in_flight.map(|bytes| bytes + size);
        if !is_queued {
            // Only a queue can fail.
            let _ = self.obey_limits(state);
        }
    }

    /// Adds a free range of at least `size`. Free pages move there before the total grows much
    /// past what was lately in use, or an array that grows would be held three times over.
    fn grow(&self, state: &mut AllocatorState, size: usize) -> Result<()> {
        let needed = size.next_multiple_of(self.page);
        let needed = self.largest_buffer.map_or(needed, |largest| {
            needed.max([HUGE_BYTES, 4 * HUGE_BYTES, 0][self.pool_for(size)]).min(largest)
        });
        let peak = state.recent_peaks.into_iter().fold(state.used + size, usize::max);
        let budget = (peak + peak / 16 + 3 * self.page).min(self.soft_ceiling(state));
        let (start, needed) = match self.extend(state, size, budget) {
            Some(more) => (more.start, more.len()),
            None => match state.cold.take_best_fit(needed) {
                Some(start) => (start, needed),
                None => (self.reserve(state, needed)?, needed),
            },
        };
        let excess = (state.mapped + needed).saturating_sub(budget);
        let moved = self.release(state, excess, Some(start..start + needed))?;
        let rest = start + moved..start + needed;
        let mut outcome = Ok(());
        if !rest.is_empty() {
            let is_admitted = self.may_swap(state)
                || state.headroom.admits(
                    self.backend,
                    (&state.reservations, state.mapped),
                    rest.len(),
                );
            outcome = match is_admitted {
                // SAFETY: the range came from the cold set, and nothing was moved this far.
                true => unsafe { self.backend.map(rest.start as Address, rest.len()) },
                false => Err(Error::OutOfMemory(String::new())),
            };
        }
        let end = if outcome.is_ok() { rest.end } else { rest.start };
        state.mapped += end - rest.start;
        state.warm[self.pool_for(size)].insert(start..end);
        state.cold.insert(end..rest.end);
        self.unreserve_unused(state);
        outcome
    }

    /// Takes the addresses that bring a free range to `size`, if their pages are within the budget.
    /// Moving pages would wait for the queue, as often as a batch is longer than all before it.
    fn extend(
        &self,
        state: &mut AllocatorState,
        size: usize,
        budget: usize,
    ) -> Option<Range<usize>> {
        if !self.backend.info().queued || self.largest_buffer.is_some() {
            return None;
        }
        let room = budget.saturating_sub(state.mapped) / self.page * self.page;
        let mut ranges = state.warm[self.pool_for(size)].at_least(size.saturating_sub(room));
        ranges.find_map(|free| {
            let more = free.end..(free.start + size).next_multiple_of(self.page);
            state.cold.take(more.clone()).then_some(more)
        })
    }

    /// Reserves more addresses, and takes the first `needed` of them.
    fn reserve(&self, state: &mut AllocatorState, needed: usize) -> Result<usize> {
        // The last page is never used, so that ranges of two reservations never merge.
        let reserve = |length| Ok((self.backend.reserve(length + self.page)? as usize, length));
        let roomy: Result<_> = match self.largest_buffer {
            Some(_) => reserve(needed),
            None => reserve((4 * needed).max(MIN_RESERVATION)),
        };
        let (start, length) = roomy.or_else(|_| reserve(needed))?;
        state.reservations.push(start..start + length);
        state.cold.insert(start + needed..start + length);
        Ok(start)
    }

    fn free_pages<'a>(
        &self,
        state: &'a AllocatorState,
    ) -> impl Iterator<Item = (usize, Range<usize>)> + use<'a> {
        let (page, has_pages) = (self.page, self.largest_buffer.is_none());
        let ranges = (0..state.warm.len())
            .flat_map(move |pool| state.warm[pool].at_least(page).map(move |range| (pool, range)));
        ranges
            .map(move |(pool, range)| {
                (pool, range.start.next_multiple_of(page)..range.end / page * page)
            })
            .filter(|(_, pages)| !pages.is_empty())
            .filter(move |(_, pages)| has_pages || state.reservations.contains(pages))
    }

    /// The bytes that could go back to the system now.
    pub fn cached(&self, state: &AllocatorState) -> usize {
        self.free_pages(state).map(|(_, pages)| pages.len()).sum()
    }

    /// Gives up `bytes` of free pages, or all there are. As many as can go to the start of the cold
    /// range `to`; this returns how many bytes did.
    pub fn release(
        &self,
        state: &mut AllocatorState,
        bytes: usize,
        to: Option<Range<usize>>,
    ) -> Result<usize> {
        let free_pages: Vec<_> = self.free_pages(state).collect();
        if bytes == 0 || free_pages.is_empty() {
            return Ok(0);
        }
        wait_until_idle(self.backend)?;
        let mut left = bytes.min(state.mapped).next_multiple_of(self.page);
        let to = to.unwrap_or_default();
        let mut moved = 0;
        for (pool, pages) in free_pages {
            let is_whole = self.largest_buffer.is_some() && left > 0;
            let taken = if is_whole { pages } else { pages.end - pages.len().min(left)..pages.end };
            left = left.saturating_sub(taken.len());
            state.warm[pool].take(taken.clone());
            let mut fitting = taken.len().min(to.len() - moved);
            let (from, target) = (taken.start as Address, (to.start + moved) as Address);
            // SAFETY: the pages are free, and the queue is empty. The target has none yet.
            if fitting > 0 && !unsafe { self.backend.relocate(from, target, fitting) } {
                fitting = 0;
            }
            moved += fitting;
            if fitting < taken.len() {
                // SAFETY: as above.
                unsafe { self.backend.unmap(from + fitting as Address, taken.len() - fitting) };
                state.mapped -= taken.len() - fitting;
            }
            state.cold.insert(taken);
        }
        self.unreserve_unused(state);
        Ok(moved)
    }

    fn unreserve_unused(&self, state: &mut AllocatorState) {
        let AllocatorState { reservations, cold, .. } = state;
        for unused in reservations.extract_if(.., |whole| cold.take(whole.clone())) {
            // SAFETY: all of it was cold.
            unsafe { self.backend.unreserve(unused.start as Address, unused.len() + self.page) };
        }
    }

    /// Gives back what the cache limit and the memory limit do not allow.
    pub fn obey_limits(&self, state: &mut AllocatorState) -> Result<()> {
        let past_limit = state.mapped.saturating_sub(self.soft_ceiling(state));
        if past_limit > 0 || state.mapped - state.used > state.cache_limit {
            let excess = self.cached(state).saturating_sub(state.cache_limit).max(past_limit);
            self.release(state, excess, None)?;
        }
        Ok(())
    }

    /// Ends one of the janitor's periods, and gives back what was not needed in the last two.
    pub fn release_idle(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        let [latest, earlier] = state.recent_peaks;
        let peak = latest.max(earlier);
        state.recent_peaks = [state.used, latest];
        // A loop that is running needs some room for the gaps between its blocks.
        let kept = if peak > state.used { peak + peak / 8 + 3 * self.page } else { 0 };
        self.release(state, state.mapped.saturating_sub(kept), None)?;
        state.headroom.refresh(self.backend, state.mapped);
        self.obey_limits(state)
    }
}

pub(crate) fn readable(bytes: usize) -> String {
    in_units(bytes, f64::round)
}

/// Rounded up, for a size that a user may set as a limit.
pub(crate) fn readable_at_least(bytes: usize) -> String {
    in_units(bytes, f64::ceil)
}

fn in_units(bytes: usize, round: fn(f64) -> f64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let unit = ["bytes", "KiB", "MiB", "GiB", "TiB"][power as usize];
    let digits = usize::from(power > 0);
    let tenths = round(bytes as f64 * 10.0 / 1024f64.powi(power as i32));
    format!("{:.digits$} {unit}", tenths / 10.0)
}

#[cfg(test)]
mod tests;
