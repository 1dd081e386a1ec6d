//! From `accelerator`, `devices` and `gpus` to the ranks of a job.

use std::str::FromStr;

use burn::tensor::Device;
use nilas_core::{Error, Result, ensure, gpu};

/// What kind of device to train on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Accelerator {
    /// GPUs if the program was built for them and sees one, and otherwise the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// NVIDIA GPUs.
    Cuda,
}

impl Accelerator {
    /// The first device of this kind, without autodiff, for work outside a trainer.
    pub fn device(self) -> Result<Device> {
        let hardware = Hardware { accelerator: self, devices: Some(1), gpus: None };
        hardware.chosen_gpus()?.map_or(Ok(Device::flex()), |gpus| Ok(gpu::open(gpus[0])?))
    }
}

impl FromStr for Accelerator {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" | "gpu" => Ok(Self::Cuda),
            _ => Err(Error::invalid(format!(
                "there is no accelerator {name:?}; choose auto, cpu or cuda"
            ))),
        }
    }
}

nilas_core::deserialize_by_parsing!(Accelerator);

#[derive(Clone, Debug, Default)]
pub(crate) struct Hardware {
    pub accelerator: Accelerator,
    pub devices: Option<usize>,
    pub gpus: Option<Vec<usize>>,
}

impl Hardware {
    /// Each rank's GPU, or `None` for a job on the CPU.
    pub fn chosen_gpus(&self) -> Result<Option<Vec<usize>>> {
        if let Some(gpus) = &self.gpus {
            ensure!(
                self.accelerator != Accelerator::Cpu,
                "GPUs were named, but the accelerator is cpu"
            );
            let named = gpus.len();
            let devices = self.devices.unwrap_or(gpus.len());
            ensure!(named == devices, "{named} GPUs were named, but devices is {devices}");
            return Ok(Some(gpus.clone()));
        }
        let available = match self.accelerator {
            Accelerator::Cpu => return Ok(None),
            Accelerator::Cuda => gpu::count()?,
            Accelerator::Auto => match gpu::count() {
                Ok(count) => count,
                Err(_) => return Ok(None),
            },
        };
        // Under `--gpus-per-task=1`, each rank sees its own GPU alone.
        let has_own = available == 1 && nilas_distributed::is_rank_of_srun();
        let devices = self.devices.filter(|_| !has_own).unwrap_or(available);
        ensure!(
            devices <= available,
            "devices is {devices}, but the number of GPUs is {available}; ask for fewer, or set the accelerator to cpu"
        );
        Ok(Some((0..devices).collect()))
    }

    /// For the line that says where a run is.
    pub fn describe(&self, gpus: Option<&[usize]>) -> Result<String> {
        Ok(match gpus {
            Some(gpus @ [first, ..]) => format!("GPU {gpus:?}, {}", gpu::describe(*first)?.name),
            _ => match (self.accelerator == Accelerator::Auto).then(gpu::count) {
                Some(Err(reason)) => format!("the CPU ({reason})"),
                _ => "the CPU".to_owned(),
            },
        })
    }
}
