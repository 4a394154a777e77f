//! The threads that compile a plan's kernels.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A compiler takes about 8 MiB on each thread. The few new kernels of a loop's late step would
/// otherwise take that much on every core, to save a tenth of a second.
const KERNELS_PER_THREAD: usize = 3;

/// A thread with a stack that is deep enough for a compiler.
pub fn thread() -> std::thread::Builder {
    std::thread::Builder::new().stack_size(16 << 20)
}

/// Maps `kernels` on as many cores as they are worth, and keeps their order.
pub fn in_parallel<T: Sync, R: Send + Sync>(
    kernels: &[T],
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    on_cores(cores, kernels, work)
}

fn on_cores<T: Sync, R: Send + Sync>(
    cores: usize,
    kernels: &[T],
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let results: Vec<OnceLock<R>> = kernels.iter().map(|_| OnceLock::new()).collect();
    let next = AtomicUsize::new(0);
    let drain = || {
        let claims = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        for index in claims.take_while(|&index| index < kernels.len()) {
            results[index].get_or_init(|| work(&kernels[index]));
        }
    };
    let worth = kernels.len().div_ceil(KERNELS_PER_THREAD).max(2).min(kernels.len());
    std::thread::scope(|scope| {
        for _ in 1..cores.min(worth) {
            // If the system refuses a thread, the others do its share.
            let _ = thread().spawn_scoped(scope, drain);
        }
        drain();
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;
    use std::time::Duration;

    #[test]
    fn a_few_kernels_take_a_few_threads_and_keep_their_order() {
        let kernels = Vec::from_iter(0..9);
        let results = on_cores(64, &kernels, |&kernel| {
            // Long enough for every thread that there is to get a kernel.
            std::thread::sleep(Duration::from_millis(10));
            (kernel, std::thread::current().id())
        });
        let (order, threads): (Vec<_>, HashSet<_>) = results.into_iter().unzip();
        assert_eq!(order, kernels);
        assert!(threads.len() <= 3, "{} threads", threads.len());
    }
}
