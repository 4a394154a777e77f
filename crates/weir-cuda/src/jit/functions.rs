//! The kernels that are loaded on the device.

use crate::driver::api::output;
use crate::driver::context::{Context, Handle};
use crate::jit::compiler::Compiler;
use crate::jit::disk_cache::{DiskCache, Key};
use crate::kernels::Source;
use cudarc::driver::sys::{CUfunction, CUfunction_attribute, CUmodule};
use foldhash::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use weir_gpu::compiling::in_parallel;
use weir_ir::{Error, Result};

/// The most machine code that is kept loaded, apart from what programs still use.
const MEMORY_BOUND: usize = 64 << 20;

pub static LOADED_COUNT: AtomicUsize = AtomicUsize::new(0);

pub struct Function {
    pub context: Context,
    module: Handle<CUmodule>,
    pub handle: Handle<CUfunction>,
    pub shared_bytes: u32,
    bytes: usize,
}

impl Function {
    fn load(context: Context, source: &Source, image: &[u8]) -> Result<Function> {
        let (driver, name) = (context.enter()?, source.name() + "\0");
        // SAFETY: the image is NVRTC's or vouched for, the name ends in a zero, and the calls write
        // through their first argument.
        unsafe {
            let module = output(|out| driver.cuModuleLoadData(out, image.as_ptr().cast()))?;
            let handle =
                output(|out| driver.cuModuleGetFunction(out, module, name.as_ptr().cast()))
                    .inspect_err(|_| _ = driver.cuModuleUnload(module))?;
            LOADED_COUNT.fetch_add(1, Ordering::Relaxed);
            let (module, handle) = (Handle(module), Handle(handle));
            let shared_bytes = source.shared_bytes;
            let function = Function { context, module, handle, shared_bytes, bytes: image.len() };
            let fixed = CUfunction_attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
            let fixed = output(|out| driver.cuFuncGetAttribute(out, fixed, handle.0))?;
            let (bytes, most) =
                (fixed as usize + shared_bytes as usize, context.gpu.abilities.shared_bytes);
            // The driver would not name the cause, and knows nothing of `WEIR_CUDA_ARCH`.
            if bytes > most {
                let name = source.name();
                return Err(Error::Device(format!(
                    "[gpu] {name} needs {bytes} bytes of shared memory, and this GPU has {most}."
                )));
            }
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            driver.cuFuncSetAttribute(function.handle.0, limit, shared_bytes as i32)?;
            Ok(function)
        }
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        if let Ok(driver) = self.context.enter() {
            // SAFETY: no program holds the function, and the queue has finished with it.
            let _ = unsafe {
                let finished = driver.cuStreamSynchronize(self.context.queue.0);
                finished.and_then(|()| driver.cuModuleUnload(self.module.0))
            };
        }
    }
}

struct Entry {
    function: Arc<Function>,
    last_request: u64,
}

pub struct Functions {
    context: Context,
    compiler: Compiler,
    disk: Option<DiskCache>,
    loaded: HashMap<Source, Entry>,
    requests: u64,
}

impl Functions {
    pub fn new(context: Context, compiler: Compiler) -> Result<Functions> {
        let disk = DiskCache::from_environment()?;
        Ok(Functions { context, compiler, disk, loaded: HashMap::default(), requests: 0 })
    }

    /// The function for each source.
    pub fn get(&mut self, sources: &[&Source]) -> Result<Vec<Arc<Function>>> {
        self.requests += 1;
        if let Some(functions) = self.lookup(sources) {
            return Ok(functions);
        }
        let missing = sources.iter().copied().filter(|source| !self.loaded.contains_key(source));
        self.load(&Vec::from_iter(missing.collect::<HashSet<_>>()))?;
        let functions = self.lookup(sources).expect("all were just loaded");
        self.evict();
        Ok(functions)
    }

    fn lookup(&mut self, sources: &[&Source]) -> Option<Vec<Arc<Function>>> {
        let found = sources.iter().map(|&source| {
            let entry = self.loaded.get_mut(source)?;
            entry.last_request = self.requests;
            Some(entry.function.clone())
        });
        found.collect()
    }

    fn load(&mut self, sources: &[&Source]) -> Result<()> {
        let mut new = Vec::new();
        for &source in sources {
            match self.stored_image(source) {
                Some(image) => self.insert(source, &image)?,
                None => new.push(source),
            }
        }
        let images = in_parallel(&new, |source| self.compile(source));
        if let Some(disk) = &self.disk {
            let _ = disk.trim();
        }
        new.into_iter().zip(images).try_for_each(|(source, image)| self.insert(source, &image?))
    }

    fn insert(&mut self, source: &Source, image: &[u8]) -> Result<()> {
        let function = Arc::new(Function::load(self.context, source, image)?);
        self.loaded.insert(source.clone(), Entry { function, last_request: self.requests });
        Ok(())
    }

    fn key(&self, source: &Source, text: &str) -> Key {
        Key::new(&format!("{} {:?}", self.compiler.identity, source.option()), text)
    }

    /// The machine code, if it needs no compiling.
    fn stored_image(&self, source: &Source) -> Option<Vec<u8>> {
        match source.image() {
            Some(image) => Some(image.to_vec()),
            None => self.disk.as_ref()?.read(self.key(source, &source.text())),
        }
    }

    fn compile(&self, source: &Source) -> Result<Vec<u8>> {
        let text = source.text();
        let image = self.compiler.run(&text, source.option())?.0;
        if let Some(disk) = &self.disk {
            let _ = disk.write(self.key(source, &text), &image);
        }
        Ok(image)
    }

    /// Unloading waits for the queue, so it frees half of the bound at a time.
    fn evict(&mut self) {
        let is_idle = |entry: &Entry| Arc::strong_count(&entry.function) == 1;
        let idle = self.loaded.values().filter(|entry| is_idle(entry));
        let mut idle: Vec<_> =
            idle.map(|entry| (entry.last_request, entry.function.bytes)).collect();
        if idle.iter().map(|&(_, bytes)| bytes).sum::<usize>() <= MEMORY_BOUND {
            return;
        }
        idle.sort_unstable();
        let mut kept = 0;
        let newest_to_go = idle.iter().rev().find_map(|&(request, bytes)| {
            kept += bytes;
            (kept > MEMORY_BOUND / 2).then_some(request)
        });
        self.loaded.retain(|_, entry| !is_idle(entry) || Some(entry.last_request) > newest_to_go);
    }
}
