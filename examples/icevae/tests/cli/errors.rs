//! Mistakes and missing pieces, each of which gives one clear error.

use nilas_tests::{Need, Result, Suite, run};

use crate::icevae;
use crate::runs::write_npy;

pub fn register(suite: &mut Suite) {
    suite.test(bad_usage_is_one_error_and_writes_nothing);
    suite.test(missing_or_truncated_data_is_one_error_on_any_ranks);
    suite.test(bad_clips_are_errors);
    suite.test(a_missing_gpu_is_one_error);
    suite.test_with(&[Need::Gpu], each_missing_library_is_one_error);
}

fn bad_usage_is_one_error_and_writes_nothing() -> Result<()> {
    std::fs::write("broken.toml", "dim = = 3")?;
    std::fs::write("unknown.toml", "dimm = 3")?;
    let cases: &[(&str, &[&str])] = &[
        ("--frobnicate", &["--frobnicate"]),
        ("--task nope", &["nope", "25km_525", "nsidc", "demo", "tiny"]),
        ("--task absent.toml", &["absent.toml"]),
        ("--task broken.toml", &["broken.toml", "line 1"]),
        ("--task unknown.toml", &["unknown.toml", "no setting dimm", " dim,", " batch_size,"]),
        ("--set dim", &["KEY=VALUE"]),
        ("--set dim=many", &["dim", "many"]),
        ("--set dim=0", &["dim must be"]),
        ("--set kl_weight=nan", &["kl_weight"]),
        ("--set in_channels=6", &["in_channels is 6", "has 1"]),
        ("--set start_time=2015-13-01", &["start_time", "2015-13-01"]),
        ("--set start_time=2030-01-01", &["no days"]),
        ("--set input_length=999", &["999 days in a row"]),
        ("--size 448", &["size", "448*304"]),
        ("--size 0x0", &["0 × 0"]),
        ("--precision 8", &["\"8\"", "16-mixed"]),
        ("--batch_size 0", &["batch_size"]),
        ("--accumulate_grad_batches 0", &["accumulate_grad_batches"]),
        ("--limit_train_batches 0", &["limit_train_batches"]),
        ("--limit_val_batches 1.5", &["limit_val_batches"]),
        ("--devices 0", &["devices"]),
        ("--engine nccl --devices 2", &["nccl", "CPU"]),
        ("--gpus 0", &["accelerator is cpu"]),
    ];
    for (arguments, words) in cases {
        run(&mut icevae(&format!("train --accelerator cpu {arguments}")))?.failed(2, words);
        assert!(!std::fs::exists("runs")?, "{arguments}");
    }
    Ok(())
}

fn missing_or_truncated_data_is_one_error_on_any_ranks() -> Result<()> {
    let train = || run(&mut icevae("train --task tiny --devices 3 --accelerator cpu --data ice"));
    train()?.failed(2, &["ice", "No such file"]);
    std::fs::create_dir("ice")?;
    train()?.failed(2, &["ice", "no daily"]);
    std::fs::write("ice/nt_20150101_f17_nrt_n.bin", format!("00255\0  304\0  448\0{:999}", ""))?;
    train()?.failed(2, &["nt_20150101_f17_nrt_n.bin", "truncated"]);
    Ok(())
}

fn bad_clips_are_errors() -> Result<()> {
    run(&mut icevae(
        "train --task tiny --accelerator cpu --max_steps 1 --limit_val_batches 0 --out run",
    ))?
    .succeeded();
    let reconstruct = || {
        run(&mut icevae(
            "reconstruct --accelerator cpu --model run/model --input in.npy --output out.npy",
        ))
    };
    reconstruct()?.failed(2, &["in.npy"]);
    write_npy("in.npy", &[4, 4], &[0.0; 16])?;
    reconstruct()?.failed(2, &["in.npy", "[4, 4]", "batch, channels"]);
    write_npy("in.npy", &[1, 2, 1, 8, 8], &[0.0; 128])?;
    reconstruct()?.failed(2, &["[batch, 1,", "[1, 2, 1, 8, 8]"]);
    std::fs::File::options().write(true).open("in.npy")?.set_len(300)?;
    reconstruct()?.failed(2, &["in.npy", "truncated"]);
    assert!(!std::fs::exists("out.npy")?);
    Ok(())
}

fn a_missing_gpu_is_one_error() -> Result<()> {
    for arguments in ["--gpus 0,2,6", "--accelerator cuda"] {
        run(icevae(&format!("train {arguments}")).env("CUDA_VISIBLE_DEVICES", ""))?
            .failed(1, &["no GPU"]);
    }
    Ok(())
}

fn each_missing_library_is_one_error() -> Result<()> {
    let train = || icevae("train --task tiny --gpus 0,0 --max_steps 1");
    for (library, words) in
        [("cuda", "NVIDIA driver"), ("nvrtc", "NVRTC"), ("cudnn", "cuDNN"), ("nccl", "NCCL")]
    {
        // The loader stops at the first file of a name, even one that it can't load.
        std::fs::create_dir(library)?;
        for version in ["", ".1", ".2", ".9", ".10", ".11", ".12", ".13"] {
            std::fs::write(format!("{library}/lib{library}.so{version}"), "")?;
        }
        let path = format!("{library}:{}", std::env::var("LD_LIBRARY_PATH").unwrap_or_default());
        let mut command = train();
        command.env("LD_LIBRARY_PATH", path);
        // Or a Python environment would supply the library.
        match library {
            "cuda" | "nvrtc" => command.env_remove("VIRTUAL_ENV").env_remove("CONDA_PREFIX"),
            _ => command.env(
                format!("NILAS_{}_LIBRARY", library.to_uppercase()),
                format!("lib{library}.so"),
            ),
        };
        run(&mut command)?.failed(1, &[words]);
    }
    run(train().env("CUDA_PATH", "."))?.failed(1, &["CUDA headers", "CUDA_PATH"]);
    run(train().env("CUDA_VISIBLE_DEVICES", ""))?.failed(1, &["no GPU is visible"]);
    run(&mut icevae("train --task tiny --gpus 0,99"))?.failed(2, &["no GPU 99"]);
    Ok(())
}
