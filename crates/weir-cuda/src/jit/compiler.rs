//! Compiles CUDA text with NVRTC: to machine code, or to PTX for a card that it does not know.

use crate::driver::api::{Nvrtc, output};
use crate::driver::library::NVRTC;
use crate::driver::toolkit::Target;
use std::ffi::{CStr, CString, c_char, c_int};
use std::path::Path;
use std::ptr::null;
use weir_gpu::compiling::thread;
use weir_ir::{Error, Result};

pub struct Compiler {
    nvrtc: Nvrtc,
    options: Vec<CString>,
    makes_ptx: bool,
    /// Everything but the text that the machine code depends on.
    pub identity: String,
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::Invalid("[gpu] A kernel's text has a zero byte.".into()))
}

impl Compiler {
    pub fn new(target: &Target) -> Result<Compiler> {
        let &Target { nvrtc: ref path, capability, is_ptx } = target;
        let nvrtc = Nvrtc::new(NVRTC.open(path)?)?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: it writes the two numbers.
        unsafe { nvrtc.nvrtcVersion(&mut major, &mut minor) }?;
        // `wgmma` needs the features that are particular to Hopper.
        let only = if capability == 90 { "a" } else { "" };
        let kind = if is_ptx { "compute" } else { "sm" };
        let architecture = format!("--gpu-architecture={kind}_{capability}{only}");
        let mut options = vec![&architecture, "--std=c++17", "--fmad=false", "-default-device"];
        // These leave out declarations that no kernel uses, and a cache that doubles weir's own.
        let newer = [((12, 4), "--minimal"), ((12, 9), "--no-cache")];
        options.extend(newer.iter().filter(|new| (major, minor) >= new.0).map(|new| new.1));
        let identity = format!("NVRTC {major}.{minor} {}", options.join(" "));
        let options = options.into_iter().map(c_string).collect::<Result<_>>()?;
        Ok(Compiler { nvrtc, options, makes_ptx: is_ptx, identity })
    }

    /// For users' kernels, which expect CUDA's usual arithmetic, declarations and headers.
    pub fn for_users(target: &Target) -> Result<Compiler> {
        let mut compiler = Compiler::new(target)?;
        let left_out = ["--fmad=false", "--minimal"];
        compiler.options.retain(|option| !left_out.contains(&&*option.to_string_lossy()));
        for option in left_out {
            compiler.identity = compiler.identity.replace(&format!(" {option}"), "");
        }
        for option in include_options(&target.nvrtc) {
            compiler.options.push(c_string(&option)?);
            compiler.identity += &format!(" {option}");
        }
        Ok(compiler)
    }

    /// NVRTC's first use takes 40 MiB and a fifth of a second. With a warm disk cache, that would
    /// fall on some late step of a loop. This pays for it while `work` waits for the driver.
    pub fn warm_up_during<T>(&self, work: impl FnOnce() -> T) -> T {
        std::thread::scope(|scope| {
            let warm_up = || self.compile("extern \"C\" __global__ void nothing() {}");
            // A failure here comes again, and is reported, with the first real kernel.
            let _ = thread().spawn_scoped(scope, warm_up);
            work()
        })
    }

    pub fn compile(&self, text: &str) -> Result<Vec<u8>> {
        Ok(self.run(text, None)?.0)
    }

    /// What ptxas says of a kernel's registers and memory.
    #[cfg(test)]
    pub fn report(&self, text: &str) -> Result<String> {
        Ok(self.run(text, Some(c"--ptxas-options=-v"))?.1)
    }

    /// The code and the log.
    pub fn run(&self, text: &str, option: Option<&CStr>) -> Result<(Vec<u8>, String)> {
        let (nvrtc, text) = (&self.nvrtc, c_string(text)?);
        let options = self.options.iter().map(CString::as_c_str).chain(option);
        let options: Vec<*const c_char> = options.map(CStr::as_ptr).collect();
        let name = c"kernel.cu".as_ptr();
        // SAFETY: the strings outlive the program, which is destroyed once, after its last use.
        // Each buffer has the size that NVRTC asked for.
        unsafe {
            let mut program = output(|out| {
                nvrtc.nvrtcCreateProgram(out, text.as_ptr(), name, 0, null(), null())
            })?;
            let fetch = |size: unsafe fn(_, _, _) -> _,
                         get: unsafe fn(_, _, _) -> Result<(), _>| {
                let mut bytes = vec![0u8; output(|bytes| size(nvrtc, program, bytes))?];
                get(nvrtc, program, bytes.as_mut_ptr().cast()).map(|()| bytes)
            };
            let image = nvrtc
                .nvrtcCompileProgram(program, options.len() as c_int, options.as_ptr())
                .and_then(|()| match self.makes_ptx {
                    true => fetch(Nvrtc::nvrtcGetPTXSize, Nvrtc::nvrtcGetPTX),
                    false => fetch(Nvrtc::nvrtcGetCUBINSize, Nvrtc::nvrtcGetCUBIN),
                });
            let log = fetch(Nvrtc::nvrtcGetProgramLogSize, Nvrtc::nvrtcGetProgramLog);
            let log = String::from_utf8_lossy(&log.unwrap_or_default()).replace('\0', "");
            nvrtc.nvrtcDestroyProgram(&mut program)?;
            let (failed, identity) = ("[gpu] A kernel could not be compiled", &self.identity);
            Ok((image.map_err(|_| Error::Device(format!("{failed} by {identity}:\n{log}")))?, log))
        }
    }
}

/// The options that find CUDA's headers, in the toolkit or the pip packages that NVRTC is from.
fn include_options(nvrtc: &Path) -> Vec<String> {
    let folders = ["include", "include/cccl", "../cuda_runtime/include", "../cuda_cccl/include"];
    let folders =
        nvrtc.ancestors().nth(2).into_iter().flat_map(|root| folders.map(|f| root.join(f)));
    folders
        .filter(|folder| folder.is_dir())
        .map(|folder| format!("-I{}", folder.display()))
        .collect()
}
