//! The benchmark program trains each of its workloads, at their sizes for a CPU.

use nilas_tests::{Result, Suite, binary, run};
use serde_json::Value;

pub fn register(suite: &mut Suite) {
    suite.test(every_zoo_model_trains_in_f32_and_in_both_mixed_modes);
    suite.test(the_zoos_variants_change_only_what_they_name);
    suite.test(the_zoo_refuses_an_unknown_workload);
}

const MODELS: [&str; 23] = [
    "gpt",
    "encoder",
    "resnet",
    "unet",
    "tabular",
    "lora",
    "graph",
    "long",
    "dlrm",
    "swin",
    "unet3d",
    "lstm",
    "moe",
    "deeplab",
    "ssm",
    "detector",
    "fno",
    "llama",
    "convnext",
    "gpt-tuned",
    "encoder-tuned",
    "resnet-tuned",
    "unet-tuned",
];

fn zoo() -> std::process::Command {
    let mut command = binary(env!("CARGO_BIN_EXE_zoo"));
    command.env("CUDA_VISIBLE_DEVICES", "");
    command
}

/// Each workload's loss in its second step.
fn losses(workloads: &[&str], precision: &str) -> Result<Vec<f64>> {
    let settings = ["max_steps = 2".into(), format!("precision = {precision:?}")];
    let outcome = run(zoo().args(workloads).args(settings))?.succeeded();
    let mut losses = Vec::new();
    for line in outcome.stdout.lines() {
        losses.push(serde_json::from_str::<Value>(line)?["loss"].as_f64().unwrap_or(f64::NAN));
    }
    assert_eq!(losses.len(), workloads.len(), "{outcome}");
    Ok(losses)
}

fn every_zoo_model_trains_in_f32_and_in_both_mixed_modes() -> Result<()> {
    let exact = losses(&MODELS, "32-true")?;
    for precision in ["16-mixed", "bf16-mixed"] {
        for ((model, exact), mixed) in MODELS.iter().zip(&exact).zip(losses(&MODELS, precision)?) {
            let error = (mixed / exact - 1.0).abs();
            assert!(
                error < 0.02,
                "{model} has a loss of {mixed} in {precision}, and {exact} in f32"
            );
        }
    }
    Ok(())
}

fn the_zoos_variants_change_only_what_they_name() -> Result<()> {
    let same = losses(&["gpt", "gpt+f32+read", "gpt+recompute"], "32-true")?;
    assert!(same.iter().all(|loss| (loss - same[0]).abs() < 1e-5), "{same:?}");
    let others = losses(&["gpt+sgd", "gpt+muon", "gpt+burn-sgd"], "32-true")?;
    assert!(others.iter().all(|&loss| loss.is_finite() && loss != same[0]), "{others:?}");
    Ok(())
}

fn the_zoo_refuses_an_unknown_workload() -> Result<()> {
    for (workload, cause) in [
        ("gtp", "there is no model \"gtp\""),
        ("gpt+lamb", "there is no variant +lamb"),
        ("resnet+muon", "only gpt has the variant +muon"),
    ] {
        let outcome = run(zoo().arg(workload))?;
        assert!(outcome.status != 0 && outcome.stderr.contains(cause), "{outcome}");
    }
    Ok(())
}
