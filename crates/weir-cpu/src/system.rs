//! What the back end asks of the operating system.

use libc::c_void;
use std::num::NonZero;
use std::path::Path;
use std::{fs, io, ptr, thread};
use weir_ir::backend::Address;
use weir_ir::{Error, Result};

/// The unit of mapping: one huge page.
pub const PAGE: usize = 2 << 20;

const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE;

fn refusal(what: &str, bytes: usize) -> Error {
    let cause = io::Error::last_os_error();
    Error::OutOfMemory(format!("the system refused {bytes} bytes of {what}: {cause}"))
}

/// Reserves addresses that start on a page and cannot be touched yet.
pub fn reserve(bytes: usize) -> Result<Address> {
    let padded = bytes.saturating_add(PAGE);
    // SAFETY: a new mapping at an address of the system's choice disturbs nothing.
    let start = unsafe { libc::mmap(ptr::null_mut(), padded, libc::PROT_NONE, ANONYMOUS, -1, 0) };
    if start == libc::MAP_FAILED {
        return Err(refusal("address space", bytes));
    }
    let before = start.align_offset(PAGE);
    // SAFETY: both ends belong to the mapping just made.
    unsafe {
        libc::munmap(start, before);
        libc::munmap(start.add(before + bytes), PAGE - before);
    }
    Ok(start as Address + before as Address)
}

/// # Safety
/// The range is a reservation that nothing uses.
pub unsafe fn unreserve(start: Address, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe { libc::munmap(start as *mut c_void, bytes) };
}

/// Makes a range usable. This is the step that counts against `RLIMIT_DATA`.
///
/// # Safety
/// The range is reserved, and nothing uses it.
pub unsafe fn map(start: Address, bytes: usize) -> Result<()> {
    let pages = start as *mut c_void;
    // SAFETY: the caller's promise.
    unsafe {
        if libc::mprotect(pages, bytes, libc::PROT_READ | libc::PROT_WRITE) != 0 {
            let error = refusal("memory", bytes);
            libc::mprotect(pages, bytes, libc::PROT_NONE);
            return Err(error);
        }
        #[cfg(target_os = "linux")]
        libc::madvise(pages, bytes, libc::MADV_HUGEPAGE);
    }
    Ok(())
}

/// Frees a range's memory and keeps its addresses.
///
/// # Safety
/// The range is reserved, and nothing uses it.
pub unsafe fn unmap(start: Address, bytes: usize) {
    let flags = ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the caller's promise.
    unsafe { libc::mmap(start as *mut c_void, bytes, libc::PROT_NONE, flags, -1, 0) };
}

/// Moves pages without faulting them in again, and tells whether it did.
///
/// # Safety
/// Both ranges are reserved, only `from` is mapped, and nothing uses either.
#[cfg(target_os = "linux")]
pub unsafe fn relocate(from: Address, to: Address, bytes: usize) -> bool {
    // The source stays mapped meanwhile, or another thread's `mmap` could land in the hole.
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
    // SAFETY: the caller's promise.
    unsafe {
        let result = libc::mremap(from as *mut c_void, bytes, bytes, flags, to as *mut c_void);
        let moved = result != libc::MAP_FAILED;
        // A move that fails may already have dropped the target's reservation.
        unmap(if moved { from } else { to }, bytes);
        moved
    }
}

/// Bytes of physical memory, or the lowest limit among this process's cgroups.
pub fn memory() -> usize {
    // SAFETY: `sysconf` only reads.
    let [pages, size] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE]
        .map(|name| unsafe { libc::sysconf(name) as usize });
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    groups.lines().filter_map(cgroup_limit).fold(pages.saturating_mul(size), usize::min)
}

/// The memory limit that a line of `/proc/self/cgroup` leads to.
fn cgroup_limit(line: &str) -> Option<usize> {
    let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
    let (root, file) = match controllers {
        "" => ("/sys/fs/cgroup", "memory.max"),
        "memory" => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
        _ => return None,
    };
    let read = |group: &Path| fs::read_to_string(Path::new(root).join(group).join(file)).ok();
    let groups = Path::new(group.trim_start_matches('/')).ancestors();
    groups.filter_map(|group| read(group)?.trim().parse().ok()).min()
}

/// How many cores the affinity mask and the cgroup's quota allow.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

/// The processor's name, where the system tells it.
pub fn processor_name() -> Option<String> {
    let text = fs::read_to_string("/proc/cpuinfo").ok()?;
    let line = text.lines().find(|line| line.starts_with("model name"))?;
    Some(line.split_once(':')?.1.trim().to_owned())
}

/// Gives the free parts of the C library's heap back. Only glibc's keeps them.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
