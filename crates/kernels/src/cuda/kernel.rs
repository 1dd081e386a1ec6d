//! Compiles our kernels on first use, for one element type and size each.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use burn::tensor::FloatDType;

use super::Stretch;
use super::ffi::driver::{Argument, Function, Module};
use crate::error::Result;

/// In a block of any of our kernels.
pub(super) const THREADS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Source {
    /// A thread takes `width` neighbouring elements.
    Elementwise {
        dtype: FloatDType,
        width: usize,
    },
    Rows {
        dtype: FloatDType,
        channels: usize,
    },
    Spot {
        dtype: FloatDType,
    },
    Update,
}

/// Elements that one thread loads at once, where `count` must divide evenly.
pub(super) fn pack_width(count: usize) -> usize {
    if count.is_multiple_of(8) { 8 } else { 1 }
}

/// Threads that share a pixel: a power of two that divides its packs, unless that would leave
/// each more than fits its registers.
pub(super) fn lanes(channels: usize) -> usize {
    let packs = channels / pack_width(channels);
    (1 << packs.trailing_zeros()).max(packs.div_ceil(4).next_power_of_two()).min(32)
}

#[derive(Default)]
pub(super) struct Kernels {
    modules: HashMap<Source, Module>,
    functions: HashMap<(Source, &'static str), Function>,
}

impl Stretch {
    pub(super) fn launch(
        &mut self,
        source: Source,
        name: &'static str,
        blocks: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let Kernels { modules, functions } = &mut self.state.kernels;
        let function = match functions.entry((source, name)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(slot) => {
                let module = match modules.entry(source) {
                    Entry::Occupied(known) => *known.get(),
                    Entry::Vacant(slot) => *slot.insert(compile(source, &self.gpu.description)?),
                };
                *slot.insert(module.function(name)?)
            }
        };
        if blocks == 0 {
            return Ok(());
        }
        function.launch(&self.gpu.stream, blocks as u32, THREADS as u32, arguments)
    }
}

fn compile(source: Source, gpu: &crate::gpu::Description) -> Result<Module> {
    let (text, dtype, mut defines) = match source {
        Source::Elementwise { dtype, width } => {
            (include_str!("source/elementwise.cu"), dtype, vec![("WIDTH", width)])
        }
        Source::Rows { dtype, channels } => {
            let defines = vec![
                ("CHANNELS", channels),
                ("WIDTH", pack_width(channels)),
                ("LANES", lanes(channels)),
            ];
            (include_str!("source/rows.cu"), dtype, defines)
        }
        Source::Spot { dtype } => (include_str!("source/spot.cu"), dtype, vec![("WIDTH", 1)]),
        Source::Update => (include_str!("source/update.cu"), FloatDType::F32, vec![("WIDTH", 1)]),
    };
    gpu.require(dtype)?;
    defines.push(("THREADS", THREADS));
    let element = match dtype {
        FloatDType::F16 => "f16",
        FloatDType::BF16 => "bf16",
        _ => "float",
    };
    let mut options: Vec<_> =
        defines.iter().map(|(name, value)| format!("-D{name}={value}")).collect();
    options.push(format!("-DELEMENT={element}"));
    options.push(format!("--gpu-architecture=compute_{}{}", gpu.capability.0, gpu.capability.1));
    Module::compile(&[include_str!("source/common.cu"), text].concat(), options)
}
