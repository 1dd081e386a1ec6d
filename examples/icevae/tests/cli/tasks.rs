//! The built-in tasks learn with their defaults, on one variable and on six.

use std::path::Path;

use nilas_models::{Series, npy};
use nilas_tests::{Need, Result, Suite, run};

use crate::{column, icevae};

pub fn register(suite: &mut Suite) {
    suite.test(the_default_kl_weight_follows_the_size_of_a_batch);
    suite.test(the_full_tasks_loss_learns_on_a_small_model);
    suite.test(a_task_keeps_its_epochs_without_a_limit_on_steps);
    suite.test(tiny_learns_six_variables);
    suite.test_with(&[Need::WholeGpu], the_full_task_learns_one_variable);
}

/// The full task with a model that a CPU trains quickly.
const SMALL: &str = "train --task 25km_525 --accelerator cpu --num_workers 0 --set dim=8 --set z_dim=8 \
    --set dim_mult=1,2,2 --set temporal_downsample=false,true --set num_res_blocks=1 --set input_length=5";

fn the_default_kl_weight_follows_the_size_of_a_batch() -> Result<()> {
    for (number, (arguments, expected)) in [
        ("--size 28x19", 1e-3 / (5.0 * 28.0 * 19.0)),
        ("--size 56x38 --batch_size 3", 1e-3 / (3.0 * 5.0 * 56.0 * 38.0)),
        ("--size 56x38 --set kl_weight=1e-5 --set squared_error_steps=0", 1e-5),
    ]
    .into_iter()
    .enumerate()
    {
        let brief =
            format!("--max_steps 1 --log_every_n_steps 1 --limit_val_batches 0 --out {number}");
        run(&mut icevae(&format!("{SMALL} {arguments} {brief}")))?.succeeded();
        let listed = std::fs::read_to_string(format!("{number}/hparams.yaml"))?;
        let weight = listed.lines().find_map(|line| line.strip_prefix("kl_weight: "));
        let weight: f64 = weight.expect("a KL weight").parse()?;
        assert!((weight / expected - 1.0).abs() < 1e-9, "{arguments} gave {weight}");
    }
    // The last run has the first report's loss.
    let [loss, error, divergence] = ["loss", "l1_loss", "kl_loss"].map(|name| column("2", name));
    assert!((error?[0] + 1e-5 * divergence?[0] - loss?[0]).abs() < 1e-6);
    Ok(())
}

fn a_task_keeps_its_epochs_without_a_limit_on_steps() -> Result<()> {
    std::fs::write("brief.toml", "base = 'tiny'\nmax_steps = 3")?;
    let brief = "--accelerator cpu --size 14x10 --limit_train_batches 1 --limit_val_batches 0";
    for (task, steps) in [
        ("brief.toml", 3),
        ("brief.toml --set max_steps=none", 2),
        ("tiny --set max_steps=none", 2),
    ] {
        let outcome = run(&mut icevae(&format!("train {brief} --task {task}")))?.succeeded();
        assert!(outcome.stdout.contains(&format!("and {steps} steps")), "{task}: {outcome}");
    }
    Ok(())
}

/// Trains, and asserts that the validation error ends below `limit`.
fn assert_learns(arguments: &str, limit: f64) -> Result<()> {
    let outcome = run(&mut icevae(&format!("{arguments} --out run")))?.succeeded();
    let errors = column("run", "val_l1_loss")?;
    println!("{errors:?}");
    assert!(errors.last().is_some_and(|error| *error < limit), "{errors:?}: {outcome}");
    assert!(!outcome.stderr.contains("no better than a constant"), "{outcome}");
    Ok(())
}

fn the_full_tasks_loss_learns_on_a_small_model() -> Result<()> {
    assert_learns(&format!("{SMALL} --size 28x19 --set learning_rate=3e-3 --max_steps 300"), 0.06)
}

fn tiny_learns_six_variables() -> Result<()> {
    write_six_variables([32, 24], 200)?;
    let data = "--data data --variable sic,siu,siv,u10,v10,t2m --set coarsen=1";
    // The best constant for each variable scores 0.28.
    assert_learns(&format!("train --task tiny --accelerator cpu {data} --max_steps 400"), 0.2)
}

fn the_full_task_learns_one_variable() -> Result<()> {
    assert_learns("train --task 25km_525 --size 448*304 --devices 1 --max_steps 300", 0.04)
}

/// Writes concentration, ice drift, wind and air temperature, each as a folder of daily files.
fn write_six_variables(size: [usize; 2], days: usize) -> Result<()> {
    let series = Series::synthetic().resize(size)?;
    for (index, date) in series.dates().iter().enumerate().take(days) {
        let ice = series.stored(index, 0)?;
        for name in ["sic", "siu", "siv", "u10", "v10", "t2m"] {
            let value = |((row, column), &cover): ((usize, usize), &f32)| {
                let [y, x] = [row as f32 / size[0] as f32, column as f32 / size[1] as f32];
                let east = 8.0 * (7.0 * y + 3.0 * x + 0.3 * index as f32).sin();
                let north = 8.0 * (6.0 * x - 2.0 * y - 0.2 * index as f32).cos();
                match name {
                    "sic" => cover,
                    "siu" => 0.02 * east * cover,
                    "siv" => 0.02 * north * cover,
                    "u10" => east,
                    "v10" => north,
                    _ => 278.0 - 30.0 * cover.max(0.0) + 0.5 * north,
                }
            };
            let cells: Vec<f32> = ice.indexed_iter().map(value).collect();
            let path = format!("data/{name}/{date}.npy");
            npy::write(Path::new(&path), &size, |file| file.put(0, &cells))?;
        }
    }
    Ok(())
}
