//! Compiles our kernels on first use, for one element type and size each.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use burn::tensor::FloatDType;

use super::cache;
use super::ffi::launch::{self, Function, Module};
use crate::base::description::Description;
use crate::base::error::Result;

/// In a block of most of our kernels.
pub(super) const THREADS: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Source {
    Addends { dtype: FloatDType },
    Spot { dtype: FloatDType },
    FpropDgrad { dtype: FloatDType, tiling: Tiling },
    Wgrad { dtype: FloatDType, tiling: Tiling },
    Update,
}

#[derive(Clone, Copy)]
pub(super) struct Launch {
    pub blocks: usize,
    pub threads: usize,
    /// The same at each launch of one kernel.
    pub shared_bytes: usize,
}

/// How a block of a Hopper convolution cuts the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    /// The channels of the result that it sums at once.
    pub channels: usize,
    /// The rows and columns of pixels.
    pub pixels: [usize; 2],
}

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
            Entry::Vacant(slot) => *slot.insert(compile(source, gpu)?),
        };
        let function = module.function(name, shared_bytes)?;
        self.functions.insert((source, name), function);
        Ok(function)
    }
}

fn compile(source: Source, gpu: &Description) -> Result<Module> {
    let (text, dtype, mut defines) = match source {
        Source::Addends { dtype } => (include_str!("source/addends.cu"), dtype, vec![("WIDTH", 8)]),
        Source::Spot { dtype } => (include_str!("source/spot.cu"), dtype, vec![("WIDTH", 1)]),
        Source::FpropDgrad { dtype, tiling: Tiling { channels, pixels: [rows, columns] } } => {
            let defines = vec![
                ("WIDTH", 8),
                ("COLUMNS", channels),
                ("TILE_ROWS", rows),
                ("TILE_COLUMNS", columns),
            ];
            (include_str!("source/fprop_dgrad.cu"), dtype, defines)
        }
        Source::Wgrad { dtype, tiling } => (
            include_str!("source/wgrad.cu"),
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
    let mut whole = include_str!("source/common.cu").to_owned();
    let (major, minor) = gpu.capability;
    let mut architecture = format!("--gpu-architecture=sm_{major}{minor}");
    if let Source::FpropDgrad { tiling, .. } | Source::Wgrad { tiling, .. } = source {
        whole += include_str!("source/hopper.cu");
        for columns in BTreeSet::from([32, 64, tiling.channels]) {
            whole += &multiply_source(columns, element);
        }
        architecture += "a";
    }
    options.push(architecture);
    whole += text;
    Module::load(&machine_code(&whole, &options)?)
}

/// From the cache, or else from NVRTC.
pub(super) fn machine_code(source: &str, options: &[String]) -> Result<Vec<u8>> {
    let key = format!("{}{options:?}{source}", launch::compiler_version());
    match cache::read(&key) {
        Some(code) => Ok(code),
        None => launch::compile(source, options).inspect(|code| cache::write(&key, code)),
    }
}

/// The function that adds a product of 64 × `columns` × 16 to a warp group's sums. The instruction
/// names each register, so no template can write it.
fn multiply_source(columns: usize, element: &str) -> String {
    let list =
        |item: fn(usize) -> String| (0..columns / 2).map(item).collect::<Vec<_>>().join(", ");
    let names = list(|i| format!("%{i}"));
    let sums = list(|i| format!("\"+f\"(sums[{i}])"));
    let [left, right, transposed] = [0, 1, 2].map(|place| columns / 2 + place);
    format!(
        r#"template <int TRANSPOSED> INLINE void multiply(float (&sums)[{left}], u64 left, u64 right) {{
    asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{element}.{element} {{{names}}}, %{left}, %{right}, 1, 1, 1, %{transposed}, %{transposed};"
                 : {sums} : "l"(left), "l"(right), "n"(TRANSPOSED));
}}
"#
    )
}
