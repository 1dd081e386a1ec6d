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
        let (type_name, needed, remedy) = match dtype {
            FloatDType::BF16 => ("bf16", (8, 0), "16-mixed"),
            FloatDType::F16 => ("f16", (5, 3), "32-true"),
            _ => return Ok(()),
        };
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

    /// Checks that the GPU can multiply matrices in FP8.
    #[doc(hidden)]
    pub fn require_fp8(&self) -> Result<()> {
        let (major, minor) = self.capability;
        ensure!(
            self.capability >= (8, 9),
            "{} (compute capability {major}.{minor}) has no FP8 arithmetic, which needs 8.9; use the \
             precision bf16-mixed",
            self.name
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
