//! Which run a command goes on with.

use std::path::Path;

use nilas_models::{Series, npy};
use nilas_tests::{Result, Suite, run};

use crate::{icevae, weights};

pub fn register(suite: &mut Suite) {
    suite.test(data_with_any_day_changed_is_another_run);
    suite.test(two_rates_can_share_a_checkpoint_folder);
}

const TRAIN: &str =
    "train --task tiny --accelerator cpu --set coarsen=1 --data data --limit_val_batches 0";

/// 54 days, of which those that are `changed` have half the ice.
fn write_days(changed: std::ops::Range<usize>) -> Result<()> {
    let series = Series::synthetic().resize([16, 12])?;
    for (index, date) in series.dates().iter().enumerate().take(54) {
        let factor = if changed.contains(&index) { 0.5 } else { 1.0 };
        let ice = series.stored(index, 0)?.mapv(|cell| cell.max(0.0) * factor);
        npy::write(Path::new(&format!("data/sic_{date}.npy")), &[16, 12], |file| {
            file.put(0, ice.as_slice().unwrap())
        })?;
    }
    Ok(())
}

fn data_with_any_day_changed_is_another_run() -> Result<()> {
    write_days(0..0)?;
    run(&mut icevae(&format!("{TRAIN} --max_steps 2 --out run")))?.succeeded();
    let longer = format!("{TRAIN} --max_steps 4 --out run");
    for changed in [1..53, 20..21] {
        write_days(changed)?;
        run(&mut icevae(&longer))?.failed(2, &["another run", "training data"]);
    }
    // Files that are written again with the same values are the same data.
    write_days(0..0)?;
    let outcome = run(&mut icevae(&longer))?.succeeded();
    assert!(outcome.stderr.contains("Resuming at step 2 "), "{outcome}");
    Ok(())
}

fn two_rates_can_share_a_checkpoint_folder() -> Result<()> {
    write_days(0..0)?;
    for (out, rate, folder) in
        [("first", 0.01, "shared"), ("second", 0.001, "shared"), ("alone", 0.001, "own")]
    {
        let settings =
            format!("--max_steps 2 --set learning_rate={rate} --out {out} --ckpt_dir {folder}");
        run(&mut icevae(&format!("{TRAIN} {settings}")))?.succeeded();
    }
    assert!(weights("second")? == weights("alone")? && weights("second")? != weights("first")?);
    Ok(())
}
