//! Compiles plans' CUDA source with the host's C++ compiler, and launches it on the CPU.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fmt::Write;
use std::process::Command;

use libloading::Library;
use nilas_compile::PRELUDE;
use nilas_compile::plan::Plan;
use nilas_tests::{Result, run};

pub struct HostKernels {
    library: Library,
    numbers: HashMap<String, usize>,
}

impl HostKernels {
    pub fn of<'a>(plans: impl IntoIterator<Item = &'a Plan>) -> Result<Self> {
        let mut text = [include_str!("host_cuda.cpp"), PRELUDE].concat();
        let mut numbers = HashMap::new();
        for source in plans.into_iter().flat_map(|plan| &plan.sources) {
            let number = numbers.len();
            if *numbers.entry(source.to_string()).or_insert(number) != number {
                continue;
            }
            let has_barriers = source.contains("reduce_") || source.contains("sync");
            writeln!(text, "namespace k{number} {{\n{source}}}")?;
            writeln!(
                text,
                "extern \"C\" void run{number}(unsigned blocks, unsigned threads, const uint64_t* arguments) {{"
            )?;
            writeln!(
                text,
                "launch(k{number}::kernel, blocks, threads, arguments, {has_barriers}); }}"
            )?;
            for name in source
                .lines()
                .filter_map(|line| line.strip_prefix("#define ")?.split([' ', '(']).next())
            {
                writeln!(text, "#undef {name}")?;
            }
        }
        let folder = tempfile::tempdir()?;
        std::fs::write(folder.path().join("kernels.cpp"), text)?;
        let options = "-std=c++17 -w -shared -fPIC -fwrapv -fsanitize=alignment -fsanitize-undefined-trap-on-error kernels.cpp -o kernels.so";
        run(Command::new("c++").args(options.split(' ')).current_dir(folder.path()))?.succeeded();
        // SAFETY: it was built just now, and its initializers touch only its own variables.
        Ok(Self { library: unsafe { Library::new(folder.path().join("kernels.so")) }?, numbers })
    }

    /// Each argument is in the low bytes of its word.
    pub fn launch(
        &self,
        source: &str,
        [blocks, threads]: [usize; 2],
        arguments: &[u64],
    ) -> Result<()> {
        type Run = unsafe extern "C" fn(u32, u32, *const u64);
        // SAFETY: `of` wrote a function of this name and type. That the kernel keeps to its buffers
        // is under test, in a process of its own.
        unsafe {
            self.library.get::<Run>(format!("run{}", self.numbers[source]))?(
                blocks as u32,
                threads as u32,
                arguments.as_ptr(),
            )
        };
        Ok(())
    }
}
