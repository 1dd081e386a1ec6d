//! A report on a machine's GPUs.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::tensor::module::conv3d;
use burn::tensor::ops::ConvOptions;
use burn::tensor::{Device, FloatDType, Tensor};

use crate::base::error::{Error, Result};
use crate::base::installation::Finding;
use crate::cuda::{self, Nccl};
use crate::{compile, gpu};

type Test = fn(&Device) -> Result<()>;

/// Checks the driver, each library and each GPU, on which it runs a small test of each library. Each
/// failure names its remedy.
pub fn doctor() -> Vec<Finding> {
    let mut findings = cuda::installed();
    for index in 0..gpu::count().unwrap_or(0) {
        let described = gpu::describe(index).map(|gpu| {
            format!("{}, compute capability {}.{}", gpu.name, gpu.capability.0, gpu.capability.1)
        });
        let device = described.clone().and_then(|_| gpu::open(index));
        findings.push(Finding::new(format!("GPU {index}"), device.clone().and(described)));
        let Ok(device) = device else { continue };
        let tests: [(&str, Test); 4] = [
            ("Burn's kernels", multiply),
            ("A compiled step", |device| compile::step(device, || multiply(device))?),
            ("A convolution", convolve),
            ("NCCL", gather),
        ];
        for (name, test) in tests {
            // Burn reports a kernel that it can't compile or launch by a panic.
            let outcome = catch_unwind(AssertUnwindSafe(|| test(&device)))
                .unwrap_or_else(|_| Err(Error::Device("Burn failed, as it has printed".into())));
            findings.push(Finding::new(
                format!("{name} on GPU {index}"),
                outcome.map(|()| "right".into()),
            ));
        }
    }
    findings
}

fn expect<const D: usize>(result: Tensor<D>, expected: f32) -> Result<()> {
    match result.into_data().iter::<f32>().find(|value| *value != expected) {
        None => Ok(()),
        Some(value) => Err(Error::Device(format!(
            "it gave {value} for {expected}; see whether nvidia-smi -q reports a fault of the GPU"
        ))),
    }
}

fn multiply(device: &Device) -> Result<()> {
    let ones = Tensor::<2>::ones([128, 128], device).cast(FloatDType::F16);
    expect(ones.clone().matmul(ones), 128.0)
}

fn convolve(device: &Device) -> Result<()> {
    let output = compile::step(device, || {
        let input = Tensor::ones([1, 8, 3, 8, 8], device);
        let filter = Tensor::ones([8, 8, 3, 3, 3], device);
        conv3d(input, filter, None, ConvOptions::new([1; 3], [0; 3], [1; 3], 1))
    })?;
    expect(output, 216.0)
}

fn gather(device: &Device) -> Result<()> {
    let mut nccl = Nccl::join(&Nccl::new_id()?, 0, 1, device)?;
    match nccl.all_gather(b"nilas", || Ok::<_, Error>(()))? == b"nilas" {
        true => Ok(()),
        false => Err(Error::Device(
            "it changed the bytes that it carried; set NCCL_DEBUG=INFO for more".into(),
        )),
    }
}
