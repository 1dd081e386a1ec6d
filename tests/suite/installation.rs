//! Finding CUDA in Python environments, and checking its versions.

use std::fs;
use std::path::{Path, PathBuf};

use burn::tensor::Tensor;
use burn::tensor::module::conv3d;
use burn::tensor::ops::ConvOptions;
use nilas_core::Seed;
use nilas_core::gpu::Description;
use nilas_kernels::device::installation::{
    Compiler, Environments, Package, link_together, missing_header,
};
use nilas_kernels::{Tuning, backward, compile};
use nilas_tests::{Need, Place, Result, Suite, program, run};

use crate::support::{device, values};

pub fn register(suite: &mut Suite) {
    suite.test(libraries_are_found_among_wheels_and_condas_packages);
    suite.test(a_missing_header_names_its_wheel);
    suite.test(a_compiler_must_fit_the_driver_and_the_gpu);
    suite.test_with(&[Need::Gpu], the_doctor_finds_nothing_wrong);
    suite.program(take_small_steps);
    suite.test_with(&[Need::Gpu], a_gpu_without_memory_pools_is_refused);
    suite.test_with(&[Need::Gpu], a_failed_capture_costs_one_warning_and_no_bit);
}

const WHEELS: &str = "venv/lib/python3.12/site-packages/nvidia";

fn touch(path: impl AsRef<Path>) -> Result<PathBuf> {
    let path = std::path::absolute(path)?;
    fs::create_dir_all(path.parent().unwrap())?;
    fs::write(&path, "")?;
    Ok(path)
}

fn environments() -> Result<Environments> {
    Ok(Environments(vec![std::path::absolute("venv")?, std::path::absolute("conda")?]))
}

fn libraries_are_found_among_wheels_and_condas_packages() -> Result<()> {
    touch("conda/lib/libcudnn.so.9")?;
    let files = [
        touch(format!("{WHEELS}/cudnn/lib/libcudnn.so.9"))?,
        touch(format!("{WHEELS}/cu13/lib/libnvrtc.so.13"))?,
        touch(format!("{WHEELS}/cuda_nvrtc/lib/libnvrtc.so.12"))?,
        touch("conda/lib/libnccl.so.2")?,
        touch("conda/targets/x86_64-linux/lib/libcublasLt.so.13")?,
    ];
    for file in files {
        assert_eq!(
            environments()?.library(file.file_name().unwrap().to_str().unwrap()),
            Some(file)
        );
    }
    assert_eq!(environments()?.library("libcudnn.so.8"), None);
    Ok(())
}

fn a_missing_header_names_its_wheel() -> Result<()> {
    let installs = [
        (13, "nvidia-cuda-runtime", "cu13/include/cuda_runtime.h"),
        (13, "nvidia-cuda-crt", "cu13/include/crt/mma.h"),
        (13, "nvidia-cuda-cccl", "cu13/include/cccl/nv/target"),
        (12, "nvidia-cuda-runtime-cu12", "cuda_runtime/include/cuda_runtime.h"),
        (12, "nvidia-cuda-nvcc-cu12", "cuda_nvcc/include/crt/mma.h"),
        (12, "nvidia-cuda-cccl-cu12", "cuda_cccl/include/nv/target"),
    ];
    for (major, wheel, header) in installs {
        let missing = missing_header(&environments()?.headers(major));
        assert_eq!(missing.map(|(package, _)| package.wheel(major)).as_deref(), Some(wheel));
        touch(format!("{WHEELS}/{header}"))?;
    }
    assert_eq!(missing_header(&environments()?.headers(13)), None);
    for _ in 0..2 {
        link_together(&environments()?.headers(12), "linked/include".as_ref())?;
    }
    assert_eq!(missing_header(&["linked/include".into()]), None);
    assert_eq!(Package::Cudnn.wheel(13), "nvidia-cudnn-cu13");
    Ok(())
}

fn a_compiler_must_fit_the_driver_and_the_gpu() -> Result<()> {
    let nvrtc = |version, architectures: &[u32]| Compiler {
        path: "/old/libnvrtc.so".into(),
        version,
        architectures: architectures.into(),
    };
    let [v100, l40, b200] = [("V100", (7, 0)), ("L40", (8, 9)), ("B200", (10, 0))]
        .map(|(name, capability)| Description::new(name, capability));
    nvrtc((12, 4), &[70, 89]).check((13, 0), &l40)?;
    let caveat = |version, built_for| nvrtc(version, &[89]).caveat(built_for);
    assert!(
        caveat((12, 4), (13, 0)).is_some_and(|text| text.ends_with("CUDARC_CUDA_VERSION=12040"))
    );
    assert_eq!([caveat((12, 4), (12, 4)), caveat((12, 8), (13, 0))], [None, None]);
    for (compiler, driver, gpu, remedy) in [
        (nvrtc((12, 8), &[70, 89]), (12, 2), &l40, "nvidia-cuda-nvrtc-cu12==12.2.*"),
        (nvrtc((13, 0), &[75, 89, 100]), (13, 0), &v100, "install nvidia-cuda-nvrtc-cu12"),
        (nvrtc((12, 4), &[70, 89]), (13, 0), &b200, "a newer nvidia-cuda-nvrtc."),
    ] {
        let error = compiler.check(driver, gpu).unwrap_err().to_string();
        assert!(error.contains(remedy) && error.contains("/old/libnvrtc.so"), "{error}");
    }
    Ok(())
}

fn the_doctor_finds_nothing_wrong() -> Result<()> {
    let findings = nilas_core::doctor();
    assert!(
        findings.len() >= 11 && findings.iter().all(|finding| finding.outcome.is_ok()),
        "{findings:#?}"
    );
    Ok(())
}

/// Prints the weights after a few steps that are small enough to be captured.
fn take_small_steps() -> Result<()> {
    let mut tuning = Tuning::default();
    tuning.deterministic = true;
    tuning.install();
    let device = device(Place::Gpu)?;
    let mut rng = Seed(0).rng();
    let x = rng.normal_tensor([1, 8, 2, 4, 4], &device);
    let mut weight = rng.normal_tensor([8, 8, 1, 3, 3], &device) * 0.1;
    for _ in 0..6 {
        weight = weight.detach().require_grad();
        let gradients = compile::step(&device, || {
            let options = ConvOptions::new([1; 3], [0, 1, 1], [1; 3], 1);
            let y =
                (0..20).fold(x.clone(), |x, _| conv3d(x, weight.clone(), None, options.clone()));
            backward(&y.square().mean())
        })??;
        let gradient = weight.grad(&gradients).expect("a gradient");
        weight = weight - Tensor::from_inner(gradient) * 0.01;
    }
    println!("{:?}", values(weight));
    Ok(())
}

fn a_gpu_without_memory_pools_is_refused() -> Result<()> {
    run(program(take_small_steps).env("NILAS_IMITATE", "no-memory-pools"))?
        .failed(1, &["no memory pools", "whole GPU"]);
    run(program(take_small_steps).env("NILAS_IMITATE", "v100"))?
        .failed(1, &["NILAS_IMITATE", "older-gpu"]);
    Ok(())
}

fn a_failed_capture_costs_one_warning_and_no_bit() -> Result<()> {
    let imitating = |what| {
        Ok::<_, anyhow::Error>(
            run(program(take_small_steps).env("NILAS_IMITATE", what))?.succeeded(),
        )
    };
    let [captured, launched] = [imitating("")?, imitating("no-capture")?];
    let warnings = [&captured, &launched]
        .map(|outcome| outcome.stderr.matches("CUDA graph can't be made").count());
    assert_eq!(warnings, [0, 1], "{launched}");
    assert!(captured.stdout == launched.stdout && !captured.stdout.contains("NaN"));
    Ok(())
}
