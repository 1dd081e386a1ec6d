//! Commands that succeed.

use burn::tensor::{Device, Tensor, TensorData};
use nilas_models::IceVae;
use nilas_tests::npyz::{self, WriterBuilder};
use nilas_tests::{Need, Result, Suite, run};
use serde_json::Value;

use crate::{column, icevae, weights};

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Data], three_ranks_in_16_mixed_learn_the_real_data);
    suite.test_with(&[Need::Data], tiny_leaves_the_constant_behind);
    suite.test_with(&[Need::Gpu], two_ranks_learn_over_nccl);
    suite.test(workers_and_flag_spellings_change_nothing);
    suite.test(a_task_file_and_set_reach_every_setting);
    suite.test(a_collapsed_posterior_is_warned_of);
    suite.test(reconstruct_computes_what_the_library_does);
    suite.test(bench_prints_the_peers_keys);
}

fn assert_learns(arguments: &str, ranks: usize) -> Result<()> {
    let shared = "--precision 16-mixed --num_workers 2 --max_epochs 6 --out run";
    let outcome = run(&mut icevae(&format!("train --task tiny {arguments} {shared}")))?.succeeded();
    assert!(
        outcome.stdout.contains(&format!("All {ranks} ranks hold identical weights")),
        "{outcome}"
    );
    // A CPU says once that it computes a mixed mode in `f32`. No other warning may come.
    let on_cpu = usize::from(outcome.stderr.contains("in 16-mixed on the CPU"));
    assert_eq!(outcome.stderr.matches("This run computes in f32").count(), on_cpu, "{outcome}");
    assert_eq!(outcome.stderr.matches("WARN").count(), on_cpu, "{outcome}");
    let errors = column("run", "val_l1_loss")?;
    assert!(errors.len() == 6 && errors[5] < 0.8 * errors[0], "{errors:?}");
    for name in ["epoch", "step", "loss", "l1_loss", "kl_loss"] {
        assert!(!column("run", name)?.is_empty());
    }
    for file in ["hparams.yaml", "checkpoints/last.ckpt", "reconstruction.png", "model/config.json"]
    {
        assert!(std::fs::metadata(format!("run/{file}"))?.len() > 0);
    }
    Ok(())
}

fn three_ranks_in_16_mixed_learn_the_real_data() -> Result<()> {
    assert_learns("--data REAL --devices 3 --accelerator cpu", 3)
}

fn tiny_leaves_the_constant_behind() -> Result<()> {
    run(&mut icevae("train --task tiny --data REAL --accelerator cpu --max_steps 300 --out run"))?
        .succeeded();
    let errors = column("run", "val_l1_loss")?;
    assert!(errors.last().is_some_and(|error| *error < 0.06), "{errors:?}");
    Ok(())
}

fn two_ranks_learn_over_nccl() -> Result<()> {
    assert_learns("--gpus 0,0 --engine nccl --limit_train_batches 50", 2)
}

const BRIEF: &str = "train --task tiny --accelerator cpu --limit_val_batches 2";

fn workers_and_flag_spellings_change_nothing() -> Result<()> {
    let first =
        run(&mut icevae(&format!("{BRIEF} --max_steps 5 --size 56*38 --out a")))?.succeeded();
    assert!(first.stderr.contains("synthetic"), "{first}");
    run(&mut icevae(&format!("{BRIEF} --max-steps=5 --size 56x38 --num-workers 3 --out b")))?
        .succeeded();
    run(&mut icevae(&format!("{BRIEF} --max_steps 5 --seed 7 --out c")))?.succeeded();
    assert!(weights("a")? == weights("b")? && weights("a")? != weights("c")?);
    Ok(())
}

fn a_task_file_and_set_reach_every_setting() -> Result<()> {
    let text = "\u{feff}base = \"tiny\"\r\ndim = 6\r\ntemperal_downsample = [false, true]\r\n\
                start_time = 20150101\r\nend_time = 2015-01-20\r\nval_start_time = \"2016-12-01\"\r\n";
    std::fs::write("mine.toml", text)?;
    let arguments = "train --task mine.toml --accelerator cpu --max_epochs 1 --set z_dim=3 --set attn_scales=0.25";
    let outcome = run(&mut icevae(&format!("{arguments} --ckpt_dir kept")))?.succeeded();
    for words in ["16 training clips", "6 validation clips", "diffusers won't compute the same"] {
        assert!(outcome.stderr.contains(words), "{outcome}");
    }
    let model = IceVae::load("runs/mine/version_0/model", &Device::flex())?;
    let config = model.config();
    assert_eq!((config.dim, config.z_dim, config.compression()), (6, 3, [2, 4, 4]));
    assert!(std::fs::exists("kept/last.ckpt")?);
    Ok(())
}

fn a_collapsed_posterior_is_warned_of() -> Result<()> {
    let outcome =
        run(&mut icevae(&format!("{BRIEF} --max_steps 40 --set kl_weight=10")))?.succeeded();
    assert!(
        outcome.stderr.contains("no better than a constant")
            && outcome.stderr.contains("kl_weight"),
        "{outcome}"
    );
    assert!(!outcome.stderr.contains('\x1b'), "a log has a terminal's codes: {outcome}");
    Ok(())
}

pub fn write_npy(path: &str, shape: &[u64], values: &[f32]) -> Result<()> {
    let file = std::fs::File::create(path)?;
    let mut writer =
        npyz::WriteOptions::new().default_dtype().shape(shape).writer(file).begin_nd()?;
    writer.extend(values.iter().copied())?;
    Ok(writer.finish()?)
}

fn reconstruct_computes_what_the_library_does() -> Result<()> {
    run(&mut icevae(&format!("{BRIEF} --max_steps 1 --out run")))?.succeeded();
    let values: Vec<_> = (0..2 * 6 * 7 * 9).map(|index| (index as f32 * 0.37).sin()).collect();
    write_npy("clip.npy", &[2, 1, 6, 7, 9], &values)?;
    run(&mut icevae(
        "reconstruct --accelerator cpu --model run/model --input clip.npy --output out.npy",
    ))?
    .succeeded();

    let output = npyz::NpyFile::new(std::fs::File::open("out.npy")?)?;
    let device = Device::flex();
    assert_eq!(output.shape(), [2, 1, 6, 7, 9]);
    let clip = Tensor::from_data(TensorData::new(values, [2, 1, 6, 7, 9]), &device);
    let expected = IceVae::load("run/model", &device)?.reconstruct(clip)?.into_data();
    assert_eq!(output.into_vec::<f32>()?, expected.iter().collect::<Vec<f32>>());
    Ok(())
}

fn bench_prints_the_peers_keys() -> Result<()> {
    let outcome = run(&mut icevae("bench cpu --accelerator cpu --steps 2 --json"))?.succeeded();
    let figures: serde_json::Map<String, Value> = serde_json::from_str(&outcome.stdout)?;
    let mut keys: Vec<_> = figures.keys().map(String::as_str).collect();
    keys.sort();
    let expected = "device max_ms min_ms parameters peak_gib peer precision reserved_gib step_ms warm_up_s workload";
    assert_eq!(keys.join(" "), expected);
    assert_eq!(
        (&figures["parameters"], &figures["precision"]),
        (&2_517_114.into(), &"32-true".into())
    );
    Ok(())
}
