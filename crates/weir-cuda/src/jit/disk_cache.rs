//! Compiled kernels on disk, shared between processes. Any failure here only costs a compilation.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::SystemTime;
use weir_ir::{Result, invalid};
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

const SUFFIX: &str = ".kernel";
const DEFAULT_BYTES: u64 = 256 << 20;
/// Listing a full cache takes tens of milliseconds. So a trim leaves one part in this many of the
/// bound free, and the next one waits until the process has written that much.
const FREE_FRACTION: u64 = 32;

/// A file is a checksum of its key and its code, and then the code.
pub struct DiskCache {
    dir: PathBuf,
    bound: u64,
    /// The bytes that can be written before a trim is due.
    room: AtomicI64,
}

/// Names a kernel by all that its code depends on.
#[derive(Clone, Copy)]
pub struct Key(u128);

impl Key {
    pub fn new(compiler: &str, text: &str) -> Key {
        Key(xxh3_128([compiler, text].join("\n").as_bytes()))
    }

    fn checksum(self, image: &[u8]) -> [u8; 16] {
        xxh3_128_with_seed(image, self.0 as u64).to_le_bytes()
    }
}

impl DiskCache {
    /// The cache that `WEIR_CACHE_DIR` and `WEIR_KERNEL_CACHE_BYTES` describe. There is none if
    /// the bound is 0, or if there is no home to put it in.
    pub fn from_environment() -> Result<Option<DiskCache>> {
        let get = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let bound = get("WEIR_KERNEL_CACHE_BYTES").map_or(Ok(DEFAULT_BYTES), |text| {
            text.to_string_lossy().parse().map_err(|_| {
                invalid!("[gpu] WEIR_KERNEL_CACHE_BYTES must be a number of bytes, not {text:?}.")
            })
        })?;
        let user_cache = get("XDG_CACHE_HOME").map(PathBuf::from);
        let user_cache = user_cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let root = get("WEIR_CACHE_DIR").map(PathBuf::from).or(user_cache.map(|d| d.join("weir")));
        Ok(root.filter(|_| bound > 0).map(|root| DiskCache::new(root.join("kernels"), bound)))
    }

    fn new(dir: PathBuf, bound: u64) -> DiskCache {
        DiskCache { dir, bound, room: AtomicI64::new(0) }
    }

    fn path(&self, key: Key) -> PathBuf {
        self.dir.join(format!("{:032x}{SUFFIX}", key.0))
    }

    pub fn read(&self, key: Key) -> Option<Vec<u8>> {
        let (file, mut checksum, mut image) = (File::open(self.path(key)).ok()?, [0; 16], vec![]);
        (&file).read_exact(&mut checksum).ok()?;
        (&file).take(self.bound).read_to_end(&mut image).ok()?;
        // The time of the last use decides what `trim` removes.
        let _ = file.set_modified(SystemTime::now());
        (checksum == key.checksum(&image)).then_some(image)
    }

    pub fn write(&self, key: Key, image: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.dir)?;
        // With the suffix, `trim` also removes what a killed process leaves.
        let mut file = tempfile::Builder::new().suffix(SUFFIX).tempfile_in(&self.dir)?;
        let bytes = [&key.checksum(image), image].concat();
        self.room.fetch_sub(bytes.len() as i64, Relaxed);
        file.write_all(&bytes)?;
        file.persist(self.path(key))?;
        Ok(())
    }

    /// If the bound may have been passed, removes the kernels that were used longest ago.
    pub fn trim(&self) -> io::Result<()> {
        if self.room.load(Relaxed) >= 0 {
            return Ok(());
        }
        let free = self.bound / FREE_FRACTION;
        self.room.store(free as i64, Relaxed);
        let entries = fs::read_dir(&self.dir)?.flatten();
        let kernels = entries.filter(|entry| entry.file_name().to_string_lossy().ends_with(SUFFIX));
        let mut files: Vec<_> = kernels
            .filter_map(|entry| {
                let metadata = entry.metadata().ok()?;
                Some((metadata.modified().ok()?, metadata.len(), entry.path()))
            })
            .collect();
        files.sort_unstable();
        let mut kept = 0;
        for (_, bytes, path) in files.into_iter().rev() {
            kept += bytes;
            if kept > self.bound - free {
                // Another process may have removed it first.
                let _ = fs::remove_file(path);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_files_are_ignored() {
        let dir = tempfile::tempdir().unwrap();
        let cache = DiskCache::new(dir.path().join("kernels"), 1000);
        let (key, other) = (Key::new("compiler", "text"), Key::new("newer compiler", "text"));
        cache.write(key, b"machine code").unwrap();
        assert_eq!(cache.read(key).unwrap(), b"machine code");

        let whole = fs::read(cache.path(key)).unwrap();
        fs::write(cache.path(other), &whole).unwrap();
        assert_eq!(cache.read(other), None);
        for length in 0..whole.len() {
            fs::write(cache.path(key), &whole[..length]).unwrap();
            assert_eq!(cache.read(key), None);
        }
    }

    #[test]
    fn trimming_keeps_recent_kernels_and_foreign_files() {
        let dir = tempfile::tempdir().unwrap();
        let cache = DiskCache::new(dir.path().into(), 250);
        fs::write(dir.path().join("notes.txt"), [0; 1000]).unwrap();
        let keys = ["a", "b", "c"].map(|text| Key::new("compiler", text));
        for (age, &key) in keys.iter().enumerate() {
            cache.write(key, &[7; 100]).unwrap();
            let time = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(age as u64);
            File::open(cache.path(key)).unwrap().set_modified(time).unwrap();
        }
        cache.read(keys[0]).unwrap();
        cache.trim().unwrap();
        assert_eq!(keys.map(|key| cache.read(key).is_some()), [true, false, true]);
        assert!(dir.path().join("notes.txt").exists());
    }

    #[test]
    fn a_full_cache_keeps_its_bound_and_is_seldom_trimmed() {
        let (dir, bound) = (tempfile::tempdir().unwrap(), 32_000);
        let cache = DiskCache::new(dir.path().into(), bound);
        let sizes = || fs::read_dir(&dir).unwrap().map(|e| e.unwrap().metadata().unwrap().len());
        let mut removals = 0;
        for number in 0..420 {
            cache.write(Key::new("compiler", &number.to_string()), &[7; 84]).unwrap();
            let written = sizes().count();
            cache.trim().unwrap();
            removals += usize::from(sizes().count() < written);
            assert!(sizes().sum::<u64>() <= bound);
        }
        // The last hundred kernels met a full cache, and a trim makes room for ten.
        assert!((9..=11).contains(&removals), "{removals}");
    }
}
