//! The `icevae` command, as its users run it.

mod cases;
mod errors;
mod forecasts;
mod identity;
mod missing;
mod netcdf;
mod ranks;
mod results;
mod runs;
mod tasks;

use std::process::Command;

use nilas_tests::{Need, Result};

fn main() -> std::process::ExitCode {
    let mut suite = nilas_tests::Suite::default();
    cases::register(&mut suite);
    netcdf::register(&mut suite);
    errors::register(&mut suite);
    forecasts::register(&mut suite);
    identity::register(&mut suite);
    missing::register(&mut suite);
    ranks::register(&mut suite);
    results::register(&mut suite);
    runs::register(&mut suite);
    tasks::register(&mut suite);
    suite.main()
}

/// `icevae` with these words as its arguments. `REAL` stands for the real data.
fn icevae(arguments: &str) -> Command {
    let mut command = nilas_tests::binary(env!("CARGO_BIN_EXE_icevae"));
    for word in arguments.split_whitespace() {
        match word {
            "REAL" => command.arg(Need::Data.path().join("nsidc0081_daily_north")),
            _ => command.arg(word),
        };
    }
    command
}

/// The filled cells of a column of a run's `metrics.csv`.
fn column(out: &str, name: &str) -> Result<Vec<f64>> {
    let mut csv = csv::Reader::from_path(format!("{out}/metrics.csv"))?;
    let place = csv.headers()?.iter().position(|column| column == name).expect(name);
    Ok(csv.records().flatten().filter_map(|row| row[place].parse().ok()).collect())
}

fn weights(out: &str) -> Result<Vec<u8>> {
    Ok(std::fs::read(format!("{out}/model/diffusion_pytorch_model.safetensors"))?)
}

/// What `icevae inspect` says of the data.
fn inspected(arguments: &str) -> Result<serde_json::Value> {
    let outcome = nilas_tests::run(&mut icevae(&format!("inspect --json {arguments}")))?;
    Ok(serde_json::from_str(&outcome.succeeded().stdout)?)
}

/// Trains for one step, without validation.
fn train_briefly(arguments: &str) -> Result<nilas_tests::Outcome> {
    let brief = "train --task tiny --accelerator cpu --max_steps 1 --limit_val_batches 0";
    Ok(nilas_tests::run(&mut icevae(&format!("{brief} {arguments}")))?.succeeded())
}
