//! Compiles our kernels on first use, for one element type and size each.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::cache;
use super::ffi::launch::{self, Code, Function, Module};
use super::imitation::Imitation;
use super::toolkit;
use crate::base::description::Description;
use crate::base::error::Result;
use crate::sources::{Source, Unit};

#[derive(Default)]
pub(super) struct Kernels {
    modules: HashMap<Source, Module>,
    functions: HashMap<(Source, &'static str), Function>,
}

impl Kernels {
    /// `shared_bytes` is the same at each call for one kernel.
    pub fn get(
        &mut self,
        source: Source,
        name: &'static str,
        shared_bytes: u32,
        gpu: &Description,
    ) -> Result<Function> {
        if let Some(function) = self.functions.get(&(source, name)) {
            return Ok(*function);
        }
        let module = match self.modules.entry(source) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(slot) => {
                gpu.require(source.dtype())?;
                *slot.insert(Module::load(&compiled(source.unit(gpu.capability))?)?)
            }
        };
        let function = module.function(name, shared_bytes)?;
        self.functions.insert((source, name), function);
        Ok(function)
    }
}

/// From the cache, or else from NVRTC.
pub(super) fn compiled(Unit { text, mut options }: Unit) -> Result<Vec<u8>> {
    // A GPU runs an older one's code only as PTX.
    let kind = if Imitation::OlderGpu.is_on() { Code::Ptx } else { Code::Machine };
    if kind == Code::Ptx {
        options[0] = options[0].replace("sm_", "compute_");
    }
    let version = toolkit::get().compiler.as_ref().map_err(Clone::clone)?.version;
    let key = format!("{version:?}{options:?}{text}");
    match cache::read(&key) {
        Some(code) => Ok(code),
        None => launch::compile(&text, &options, kind).inspect(|code| cache::write(&key, code)),
    }
}
