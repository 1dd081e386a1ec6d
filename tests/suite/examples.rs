//! Each example runs, and learns.

use std::process::Command;

use nilas_tests::{Outcome, Result, Suite, run};

pub fn register(suite: &mut Suite) {
    suite.test(the_quickstart_learns_and_is_no_longer_than_its_twin);
    suite.test(three_million_strings_train_for_ten_epochs_on_two_ranks);
    suite.test(the_classifier_learns_in_16_mixed);
    suite.test(the_gan_learns_its_ring);
    suite.test(each_crate_works_alone);
    suite.test(the_examples_run_in_each_precision);
    suite.test(latent_diffusion_runs_40_epochs_on_four_ranks);
}

/// Builds and runs an example, and returns the last value that it printed for `metric`.
fn last(example: &str, arguments: &[&str], metric: &str) -> Result<f64> {
    value(&outcome_of(example, arguments)?, metric)
}

fn outcome_of(example: &str, arguments: &[&str]) -> Result<Outcome> {
    Ok(run(build(example)?.args(arguments))?.succeeded())
}

fn build(example: &str) -> Result<Command> {
    let mut cargo = Command::new(env!("CARGO"));
    // The whole workspace, so that Burn's features are those that the tests were built with.
    cargo.current_dir(env!("CARGO_MANIFEST_DIR")).args([
        "build",
        "--workspace",
        "--message-format=json",
    ]);
    let built = run(cargo.args(["--bin", example]))?.succeeded().stdout;
    let messages =
        built.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let path =
        messages.filter_map(|message| Some(message["executable"].as_str()?.to_owned())).next_back();
    Ok(Command::new(path.expect("an executable")))
}

fn value(outcome: &Outcome, metric: &str) -> Result<f64> {
    let text = format!("{}{}", outcome.stdout, outcome.stderr).replace(" = ", "=");
    let value =
        text.split_whitespace().filter_map(|word| word.strip_prefix(metric)?.strip_prefix('='));
    Ok(value.into_iter().next_back().unwrap_or_else(|| panic!("no {metric}: {outcome}")).parse()?)
}

fn the_quickstart_learns_and_is_no_longer_than_its_twin() -> Result<()> {
    assert!(last("quickstart", &[], "loss")? < 0.02);
    assert!(std::fs::exists("lightning_logs/version_0/report.html")?);
    let ours = include_str!("../../examples/quickstart/src/main.rs");
    assert!(
        ours.lines().count() <= include_str!("../../peers/quickstart_lightning.py").lines().count()
    );
    Ok(())
}

fn three_million_strings_train_for_ten_epochs_on_two_ranks() -> Result<()> {
    assert!(last("sequences", &[], "val_accuracy")? > 0.9);
    assert!(std::fs::exists("lightning_logs/version_0/checkpoints/epoch=9-step=5770.ckpt")?);
    Ok(())
}

fn the_classifier_learns_in_16_mixed() -> Result<()> {
    assert!(last("classifier", &[], "test_accuracy")? > 0.95);
    Ok(())
}

fn the_gan_learns_its_ring() -> Result<()> {
    assert!(last("gan", &[], "off_ring")? < 0.1);
    Ok(())
}

fn each_crate_works_alone() -> Result<()> {
    for example in ["precision-alone", "data-alone", "distributed-alone"] {
        assert!(last(example, &[], "loss")? < 1e-3, "{example}");
    }
    Ok(())
}

/// The two fine-tuning examples need the Hub, so their own tests do this for them.
fn the_examples_run_in_each_precision() -> Result<()> {
    std::fs::write("text.txt", "The ice grows in winter and melts in summer.\n".repeat(100))?;
    let text = std::fs::canonicalize("text.txt")?;
    let icevae = "--accelerator cpu --max_steps 2";
    for precision in ["32-true", "16-mixed", "bf16-mixed"] {
        let settings = [&format!("precision='{precision}'"), "accelerator='cpu'", "max_steps=2"];
        let [plain, set, trainer] = ["", "--set ", "--set trainer."]
            .map(|prefix| settings.map(|setting| format!("{prefix}{setting}")).join(" "));
        let commands = [
            "quickstart".to_owned(),
            format!("precision-alone {precision}"),
            format!("classifier {plain}"),
            format!("gan {plain}"),
            format!("sequences --strings 10000 {set}"),
            format!(
                "pretrain-llm fit --set data={} --set model.length=8 --set model.width=16 \
                 --set model.depth=1 --set warmup_steps=1 {trainer}",
                text.display()
            ),
            format!(
                "icevae train --task tiny --set coarsen=16 --out vae --precision {precision} {icevae}"
            ),
            format!(
                "icevae train-forecaster --model vae/model --out forecaster --width 8 --blocks 1 \
                 --denoiser_width 8 --set precision={precision} --set limit_val_batches=1 {icevae}"
            ),
            format!(
                "latent-diffusion --model vae/model --out diffusion --width 8 --batch_size 2 \
                 --members 1 --sampling_steps 1 --set limit_val_batches=1 {set}"
            ),
        ];
        std::fs::create_dir(precision)?;
        for line in commands {
            let words: Vec<_> = line.split(' ').collect();
            let mut command = build(words[0])?;
            command.args(&words[1..]).current_dir(precision);
            if words[0] == "quickstart" {
                command.env("PL_TRAINER_PRECISION", precision).env("PL_TRAINER_ACCELERATOR", "cpu");
            }
            let outcome = run(&mut command)?.succeeded();
            let is_half = outcome.stderr.contains(&format!("{precision} computes in half"));
            assert!(
                is_half || precision == "32-true" || words[0] == "precision-alone",
                "{outcome}"
            );
            assert!(!format!("{outcome}").contains("NaN"), "{outcome}");
        }
    }
    Ok(())
}

fn latent_diffusion_runs_40_epochs_on_four_ranks() -> Result<()> {
    let words = |line: &'static str| Vec::from_iter(line.split(' '));
    outcome_of(
        "icevae",
        &words(
            "train --task tiny --accelerator cpu --set coarsen=16 --set learning_rate=5e-3 --max_steps 600 --out vae",
        ),
    )?;
    let outcome = outcome_of(
        "latent-diffusion",
        &words(
            "--model vae/model --out run --width 32 --batch_size 2 --members 2 --sampling_steps 4 --learning_rate 0.01 \
             --set accelerator='cpu' --set devices=4 --set precision=16 --set limit_train_batches=4 --set limit_val_batches=1",
        ),
    )?;
    assert_eq!(value(&outcome, "epochs")?, 40.0);
    let logged = |name: &str| -> Result<Vec<f64>> {
        let mut rows = csv::Reader::from_path("run/metrics.csv")?;
        let column = rows.headers()?.iter().position(|header| header == name).unwrap();
        Ok(rows.records().flatten().filter_map(|row| row[column].parse().ok()).collect())
    };
    let losses = logged("val_loss")?;
    assert!(losses.len() == 40 && losses[39] < 0.8 * losses[0], "{losses:?}");
    assert_ne!(logged("forecast_mae")?, logged("persistence_mae")?);
    let [forecast, persistence] =
        ["forecast_mae", "persistence_mae"].map(|name| value(&outcome, name).unwrap());
    // So small an autoencoder barely tells the days apart, which keeps the forecast near persistence.
    assert!(persistence > 0.0 && (forecast / persistence - 1.0).abs() < 0.2, "{outcome}");
    assert_eq!(
        nilas_models::npy::Reader::open("run/forecast.npy".as_ref())?.shape(),
        [4, 1, 28, 19]
    );
    Ok(())
}
