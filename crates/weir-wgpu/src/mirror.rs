//! Copies of small results, made as soon as they are.
//!
//! wgpu has one queue, so a copy to the host waits for all that is queued. A program that reads a token
//! while the next is computed would then leave the device idle. So while small arrays are being read,
//! each launch ends by copying the last few that it wrote.

use crate::blocks::Blocks;
use crate::context::Context;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use weir_ir::Result;
use weir_ir::backend::Address;
use wgpu::{Buffer, BufferUsages, CommandEncoder, MapMode};

const SMALL_BYTES: u64 = 256;
/// With the rest of the words at both ends.
const PLACE_BYTES: u64 = SMALL_BYTES + 8;
const MOST_RESULTS: usize = 4;
const MOST_COPIES: usize = 8;
/// How many launches are copied after a read.
const LAUNCHES_PER_READ: usize = 16;

#[derive(Default)]
pub struct Mirror {
    copies: VecDeque<Copy>,
    /// The last small results that no copy has.
    written: VecDeque<Range<Address>>,
    launches_left: usize,
}

/// What one launch copied.
struct Copy {
    buffer: Buffer,
    is_mapped: Arc<AtomicBool>,
    /// What each of the buffer's places holds. The range is empty once that has been written again.
    results: Vec<Range<Address>>,
}

impl Mirror {
    /// Notes that a command, which is about to be queued, may write these addresses.
    pub fn write(&mut self, addresses: Range<Address>) {
        self.forget(&addresses);
        if self.launches_left > 0 && addresses.end - addresses.start <= SMALL_BYTES {
            self.written.truncate(MOST_RESULTS - 1);
            self.written.push_front(addresses);
        }
    }

    /// Drops what is known of these addresses.
    pub fn forget(&mut self, addresses: &Range<Address>) {
        let overlaps = |it: &Range<Address>| it.start < addresses.end && addresses.start < it.end;
        self.written.retain(|it| !overlaps(it));
        let results = self.copies.iter_mut().flat_map(|copy| &mut copy.results);
        results.filter(|it| overlaps(it)).for_each(|it| *it = 0..0);
    }

    /// Appends the copies to a launch's last commands.
    pub fn end_launch(
        &mut self,
        context: &Context,
        blocks: &Blocks,
        encoder: &mut CommandEncoder,
    ) -> Result<()> {
        let results = Vec::from_iter(self.written.drain(..));
        self.launches_left = self.launches_left.saturating_sub(1);
        let buffer = if results.is_empty() {
            return Ok(());
        } else if self.copies.len() < MOST_COPIES {
            context.buffer(MOST_RESULTS * PLACE_BYTES as usize, BufferUsages::MAP_READ)?
        } else if self.copies[0].is_mapped.load(Ordering::Acquire) {
            let oldest = self.copies.pop_front().expect("it was just read");
            oldest.buffer.unmap();
            oldest.buffer
        } else {
            return Ok(());
        };
        for (place, result) in (0..).zip(&results) {
            let words = result.start / 4 * 4..result.end.next_multiple_of(4);
            let (source, offset) = blocks.locate(words.start);
            let bytes = words.end - words.start;
            encoder.copy_buffer_to_buffer(source, offset, &buffer, place * PLACE_BYTES, bytes);
        }
        let is_mapped = Arc::new(AtomicBool::new(false));
        let flag = is_mapped.clone();
        let note = move |outcome: std::result::Result<_, _>| {
            flag.store(outcome.is_ok(), Ordering::Release)
        };
        encoder.map_buffer_on_submit(&buffer, MapMode::Read, .., note);
        self.copies.push_back(Copy { buffer, is_mapped, results });
        Ok(())
    }

    /// Fills `bytes`, if a copy has them.
    pub fn read(&mut self, from: Address, bytes: &mut [u8]) -> bool {
        if bytes.len() as u64 <= SMALL_BYTES {
            self.launches_left = LAUNCHES_PER_READ;
        }
        let holds = |it: &Range<Address>| it.start <= from && from + bytes.len() as u64 <= it.end;
        let found = self.copies.iter().find_map(|copy| {
            let place = copy.results.iter().position(holds)?;
            let at =
                place * PLACE_BYTES as usize + (from - copy.results[place].start / 4 * 4) as usize;
            let is_mapped = copy.is_mapped.load(Ordering::Acquire);
            Some((is_mapped.then(|| copy.buffer.get_mapped_range(..))?.ok()?, at))
        });
        found.map(|(mapped, at)| bytes.copy_from_slice(&mapped[at..at + bytes.len()])).is_some()
    }
}
