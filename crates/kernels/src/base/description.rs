//! What a GPU reports about itself.

use burn::tensor::FloatDType;

use super::error::{Result, ensure};

/// What a GPU is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// The product name.
    pub name: String,
    /// The major and minor compute capability.
    pub capability: (u32, u32),
}

impl Description {
    /// Describes a GPU by its name and compute capability.
    pub fn new(name: impl Into<String>, capability: (u32, u32)) -> Self {
        let name = name.into();
        Self { name, capability }
    }

    /// Checks that the GPU can compute in `dtype`.
    pub fn require(&self, dtype: FloatDType) -> Result<()> {
        match dtype {
            FloatDType::BF16 => self.require_capability("bf16", (8, 0), "16-mixed"),
            FloatDType::F16 => self.require_capability("f16", (5, 3), "32-true"),
            _ => Ok(()),
        }
    }

    /// Checks that the GPU can multiply matrices in FP8.
    #[doc(hidden)]
    pub fn require_fp8(&self) -> Result<()> {
        self.require_capability("FP8", (8, 9), "bf16-mixed")
    }

    fn require_capability(&self, type_name: &str, needed: (u32, u32), remedy: &str) -> Result<()> {
        let name = &self.name;
        let (major, minor) = self.capability;
        ensure!(
            self.capability >= needed,
            "{name} (compute capability {major}.{minor}) has no {type_name} arithmetic, which \
             needs {}.{}; use the precision {remedy}",
            needed.0,
            needed.1
        );
        Ok(())
    }
}

/// Device memory in bytes, over Burn's pools and ours.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Memory {
    /// Held by live tensors and buffers.
    pub in_use: u64,
    /// The most that was in use. Burn's share is sampled where tuned operations end: for a few
    /// steps, and then whenever our own share reaches a new high.
    pub peak: u64,
    /// Taken from the driver, in use or not.
    pub reserved: u64,
}
