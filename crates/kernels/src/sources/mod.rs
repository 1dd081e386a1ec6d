//! The text of each kernel, and NVRTC's options for it. Tests compile these with no GPU.

use std::collections::BTreeSet;

use burn::tensor::FloatDType;
use nilas_compile::{INTRINSICS, PRELUDE};

/// In a block of most of our kernels.
pub const THREADS: usize = 256;

/// What NVRTC is given.
pub struct Unit {
    /// CUDA C++.
    pub text: String,
    /// The first names the architecture.
    pub options: Vec<String>,
}

/// A file of handwritten kernels, for one element type and size. `Padding` moves `width` channels at
/// once. The two with a `tiling` need compute capability 9.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)] // Each is named after its file.
pub enum Source {
    Addends { dtype: FloatDType },
    Padding { dtype: FloatDType, width: usize },
    Spot { dtype: FloatDType },
    FpropDgrad { dtype: FloatDType, tiling: Tiling },
    Wgrad { dtype: FloatDType, tiling: Tiling },
    MultiTensor,
}

/// How a block of a Hopper convolution cuts the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// The channels of the result that it sums at once.
    pub channels: usize,
    /// The rows and columns of pixels.
    pub pixels: [usize; 2],
}

fn architecture((major, minor): (u32, u32)) -> String {
    // Only this target has Hopper's own matrix instructions.
    let own = if major == 9 { "a" } else { "" };
    format!("--gpu-architecture=sm_{major}{minor}{own}")
}

impl Unit {
    /// Of one of a plan's sources.
    pub fn generated(source: &str, capability: (u32, u32)) -> Self {
        Self {
            text: [INTRINSICS, PRELUDE, source].concat(),
            // Without contraction, a value that two kernels compute has the same bits in both.
            options: vec![architecture(capability), "--fmad=false".into(), "--std=c++17".into()],
        }
    }
}

/// The source of the kernel that runs an optimizer's `elementwise` function over many parameters. Its
/// last parameters are a flat tensor for each of the `slots` of state, and then the `scalars`.
pub fn elementwise_update(elementwise: &str, slots: usize, scalars: usize) -> String {
    let list = |count, item: fn(usize) -> String| (0..count).map(item).collect::<String>();
    format!(
        "#define THREADS {THREADS}\n#define PARAMETERS {}{}\n#define STATES {}\n#define SCALARS {}\n{}{elementwise}{}",
        list(slots, |n| format!(", float* state{n}")),
        list(scalars, |n| format!(", float scalar{n}")),
        list(slots, |n| format!("state{n}, ")),
        list(scalars, |n| format!("scalar{n}, ")),
        include_str!("table.cu"),
        include_str!("elementwise_update.cu"),
    )
}

impl Source {
    /// Of its elements.
    pub fn dtype(self) -> FloatDType {
        match self {
            Self::Addends { dtype }
            | Self::Padding { dtype, .. }
            | Self::Spot { dtype }
            | Self::FpropDgrad { dtype, .. }
            | Self::Wgrad { dtype, .. } => dtype,
            Self::MultiTensor => FloatDType::F32,
        }
    }

    /// Whether its kernels wait for those before them, and so may be launched early.
    pub fn waits_by_itself(self) -> bool {
        matches!(self, Self::FpropDgrad { .. } | Self::Wgrad { .. })
    }

    /// For a GPU of this compute capability.
    pub fn unit(self, capability: (u32, u32)) -> Unit {
        let (body, width, tiling) = match self {
            Self::Addends { .. } => (include_str!("addends.cu"), 8, None),
            Self::Padding { width, .. } => (include_str!("padding.cu"), width, None),
            Self::Spot { .. } => (include_str!("spot.cu"), 1, None),
            Self::FpropDgrad { tiling, .. } => (include_str!("fprop_dgrad.cu"), 8, Some(tiling)),
            Self::Wgrad { tiling, .. } => (include_str!("wgrad.cu"), 8, Some(tiling)),
            Self::MultiTensor => {
                (concat!(include_str!("table.cu"), include_str!("multi_tensor.cu")), 4, None)
            }
        };
        let element = match self.dtype() {
            FloatDType::F16 => "f16",
            FloatDType::BF16 => "bf16",
            _ => "float",
        };
        let mut options = vec![
            architecture(capability),
            format!("-DELEMENT={element}"),
            format!("-DWIDTH={width}"),
            format!("-DTHREADS={THREADS}"),
        ];
        let mut text = [INTRINSICS, include_str!("common.cu")].concat();
        if let Some(Tiling { channels, pixels: [rows, columns] }) = tiling {
            options.push(format!("-DCOLUMNS={channels}"));
            if matches!(self, Self::FpropDgrad { .. }) {
                options
                    .extend([format!("-DTILE_ROWS={rows}"), format!("-DTILE_COLUMNS={columns}")]);
            }
            text += include_str!("hopper.cu");
            for columns in BTreeSet::from([32, 64, channels]) {
                text += &multiply_source(columns, element);
            }
        }
        Unit { text: text + body, options }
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
