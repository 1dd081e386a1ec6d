//! Compiles our kernels on first use, for one element type and size each.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use burn::tensor::FloatDType;

use super::ffi::driver::{self, Argument, Function, Module};
use super::hopper::{Tiling, multiply_source};
use super::{Stretch, cache};
use crate::error::Result;

/// In a block of most of our kernels.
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
        row: Row,
    },
    Spot {
        dtype: FloatDType,
    },
    Sweep {
        dtype: FloatDType,
        tiling: Tiling,
    },
    Correlate {
        dtype: FloatDType,
        tiling: Tiling,
    },
    Update,
}

#[derive(Clone, Copy)]
pub(super) struct Launch {
    pub blocks: usize,
    pub threads: usize,
    /// The same at each launch of one kernel.
    pub shared_bytes: usize,
}

/// Elements that one thread loads at once, where `count` must divide evenly.
pub(super) fn pack_width(count: usize) -> usize {
    if count.is_multiple_of(8) { 8 } else { 1 }
}

/// How a pixel's channels are spread over threads.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Row {
    pub channels: usize,
    width: usize,
}

impl Row {
    pub fn new(channels: usize) -> Self {
        Self { channels, width: pack_width(channels) }
    }

    /// In smaller packs, for a kernel that keeps several values of each channel.
    pub fn lean(channels: usize) -> Self {
        Self { channels, width: pack_width(channels).min(4) }
    }

    /// Threads that share a pixel: a power of two that divides its packs, unless that would leave
    /// each more than fits its registers.
    pub fn lanes(self) -> usize {
        let packs = self.channels / self.width;
        (1 << packs.trailing_zeros()).max(packs.div_ceil(4).next_power_of_two()).min(32)
    }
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
        self.launch_as(
            source,
            name,
            Launch { blocks, threads: THREADS, shared_bytes: 0 },
            arguments,
        )
    }

    pub(super) fn launch_as(
        &mut self,
        source: Source,
        name: &'static str,
        launch: Launch,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let [blocks, threads, shared_bytes] =
            [launch.blocks, launch.threads, launch.shared_bytes].map(|count| count as u32);
        let Kernels { modules, functions } = &mut self.state.kernels;
        let function = match functions.entry((source, name)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(slot) => {
                let module = match modules.entry(source) {
                    Entry::Occupied(known) => *known.get(),
                    Entry::Vacant(slot) => *slot.insert(compile(source, &self.gpu.description)?),
                };
                *slot.insert(module.function(name, shared_bytes)?)
            }
        };
        if blocks == 0 {
            return Ok(());
        }
        function.launch(&self.gpu.stream, [blocks, threads, shared_bytes], arguments)
    }
}

fn compile(source: Source, gpu: &crate::gpu::Description) -> Result<Module> {
    let (text, dtype, mut defines) = match source {
        Source::Elementwise { dtype, width } => {
            (include_str!("source/elementwise.cu"), dtype, vec![("WIDTH", width)])
        }
        Source::Rows { dtype, row } => {
            let defines =
                vec![("CHANNELS", row.channels), ("WIDTH", row.width), ("LANES", row.lanes())];
            (include_str!("source/rows.cu"), dtype, defines)
        }
        Source::Spot { dtype } => (include_str!("source/spot.cu"), dtype, vec![("WIDTH", 1)]),
        Source::Sweep { dtype, tiling: Tiling { channels, pixels: [rows, columns] } } => {
            let defines = vec![
                ("WIDTH", 8),
                ("COLUMNS", channels),
                ("TILE_ROWS", rows),
                ("TILE_COLUMNS", columns),
            ];
            (include_str!("source/sweep.cu"), dtype, defines)
        }
        Source::Correlate { dtype, tiling } => (
            include_str!("source/correlate.cu"),
            dtype,
            vec![("WIDTH", 8), ("COLUMNS", tiling.channels)],
        ),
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
    let (mut whole, (major, minor)) = (include_str!("source/common.cu").to_owned(), gpu.capability);
    let mut architecture = format!("--gpu-architecture=compute_{major}{minor}");
    if let Source::Sweep { tiling, .. } | Source::Correlate { tiling, .. } = source {
        whole += include_str!("source/hopper.cu");
        for columns in BTreeSet::from([32, 64, tiling.channels]) {
            whole += &multiply_source(columns, element);
        }
        architecture += "a";
    }
    options.push(architecture);
    whole += text;
    let key = format!("{}{options:?}{whole}", driver::compiler_version());
    let ptx = match cache::read(&key) {
        Some(ptx) => ptx,
        None => driver::compile(&whole, options).inspect(|ptx| cache::write(&key, ptx))?,
    };
    Module::load(ptx)
}
