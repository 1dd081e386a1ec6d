//! The loggers, and the callbacks that monitor.

use nilas_core::{
    Callback, Checkpoint, CsvLogger, EarlyStopping, FitReport, HtmlReport, Image, JsonLinesLogger,
    LogDir, ModelCheckpoint, TensorBoardLogger,
};
use nilas_tests::{Need, Place, Result, Suite, python};

use crate::support::{all_weights, quiet};
use crate::toy::{Toy, loader, script};

pub fn register(suite: &mut Suite) {
    suite.test(metrics_and_checkpoints_are_laid_out_as_lightning_does);
    suite.test(early_stopping_counts_checks_without_improvement);
    suite.test(the_best_checkpoint_is_kept_and_nan_is_never_best);
    suite.test_with(&[Need::Python], tensorboard_reads_scalars_images_and_hyperparameters);
    suite.test(awkward_names_stay_text_and_inside_the_folder);
}

pub fn file_names(folder: &str) -> Result<Vec<String>> {
    let entries = std::fs::read_dir(folder)?.flatten();
    let mut names: Vec<_> =
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    Ok(names)
}

fn metrics_and_checkpoints_are_laid_out_as_lightning_does() -> Result<()> {
    for version in ["version_0", "version_1"] {
        let builder = quiet(Place::Cpu, 1).logger(CsvLogger::new(".")).enable_checkpointing(true);
        let mut trainer = builder.max_epochs(2).log_every_n_steps(4).build()?;
        let mut task = Toy::new(trainer.device());
        trainer.fit(&mut task, &mut loader(12, 2), &mut loader(5, 2))?;

        let folder = format!("lightning_logs/{version}");
        assert_eq!(
            file_names(&folder)?,
            [".lock", "checkpoints", "hparams.yaml", "metrics.csv", "run.json"]
        );
        let mut csv = csv::Reader::from_path(format!("{folder}/metrics.csv"))?;
        assert_eq!(
            csv.headers()?,
            vec!["epoch", "loss", "step", "val_count", "val_index", "val_loss"]
        );
        let row = |row: csv::StringRecord| {
            format!("{} {} {}", &row[0], &row[2], if row[1].is_empty() { "val" } else { "train" })
        };
        let rows: Vec<_> = csv.records().flatten().map(row).collect();
        assert_eq!(rows, ["0 3 train", "0 5 val", "1 7 train", "1 11 train", "1 11 val"]);

        assert_eq!(
            file_names(&format!("{folder}/checkpoints"))?,
            ["epoch=1-step=12.ckpt", "resume"]
        );
        let mut loaded = Toy::new(trainer.device());
        Checkpoint::read(format!("{folder}/checkpoints/epoch=1-step=12.ckpt"))?
            .load_weights(&mut loaded)?;
        assert_eq!(all_weights(&loaded), all_weights(&task));
    }
    Ok(())
}

/// One epoch for each of `scores`, which are logged as `score`.
pub fn fit_scores(
    scores: &'static [f64],
    callback: impl Callback<Toy> + 'static,
) -> Result<FitReport> {
    let scorer = script(move |hook, context, _: &mut Toy| {
        context.expect_metric("score");
        if hook == "on_train_epoch_end" {
            context.log("score", scores[context.progress().epoch as usize]);
        }
    });
    let mut trainer = quiet(Place::Cpu, 1)
        .max_epochs(scores.len() as u64)
        .callback(callback)
        .callback(scorer)
        .build()?;
    Ok(trainer.fit(&mut Toy::new(trainer.device()), &mut loader(2, 2), ())?)
}

fn early_stopping_counts_checks_without_improvement() -> Result<()> {
    let stopper = || EarlyStopping::new("score").patience(2);
    let scores = &[1.0, 0.8, 0.9, 0.75, 0.75, 0.76, 0.1, f64::NAN, 0.0];
    for (callback, epochs, reason) in [
        (stopper(), 6, "hasn't improved on 0.75"),
        (stopper().min_delta(0.1), 4, "hasn't improved on 0.8"),
        (stopper().patience(9), 8, "NaN"),
        (stopper().stopping_threshold(0.85), 2, "stopping threshold"),
        (stopper().mode(nilas_core::Mode::Max).divergence_threshold(0.85), 2, "divergence"),
    ] {
        let report = fit_scores(scores, callback)?;
        assert_eq!(report.progress.epoch, epochs, "{report:?}");
        assert!(
            report.stop_reason.as_ref().is_some_and(|found| found.contains(reason)),
            "{report:?}"
        );
    }
    Ok(())
}

fn the_best_checkpoint_is_kept_and_nan_is_never_best() -> Result<()> {
    let keeper = |folder| {
        ModelCheckpoint::new().dirpath(folder).monitor("score").filename("{epoch}-{score:.1f}")
    };
    fit_scores(&[f64::NAN, 0.5, f64::NAN, 0.4, 0.4], keeper("one"))?;
    assert_eq!(file_names("one")?, ["epoch=3-score=0.4.ckpt"]);
    fit_scores(&[0.3, 0.5, 0.2, 0.9], keeper("two").save_top_k(2).save_last(true))?;
    assert_eq!(
        file_names("two")?,
        ["epoch=0-score=0.3.ckpt", "epoch=2-score=0.2.ckpt", "last.ckpt"]
    );
    assert_eq!(Checkpoint::read("two/last.ckpt")?.progress().global_step, 4);
    Ok(())
}

/// Two epochs of three steps, with a metric of this name and a picture.
fn log_everywhere(name: &'static str, checkpoints: ModelCheckpoint) -> Result<()> {
    let logger = script(move |hook, context, _: &mut Toy| match hook {
        "on_step_end" => drop(context.log(name, context.progress().global_step / 2)),
        "on_train_epoch_end" => {
            context.log("broken", f64::NAN);
            context.log_image("picture", Image::grey(3, &[0.0, 0.5, 1.0]).unwrap());
        }
        _ => {}
    });
    let folder = LogDir::exactly("run");
    let builder = quiet(Place::Cpu, 1)
        .max_epochs(2)
        .log_every_n_steps(2)
        .callback(logger)
        .callback(checkpoints);
    let builder =
        builder.logger(CsvLogger::new(folder.clone())).logger(JsonLinesLogger::new(folder.clone()));
    let mut trainer = builder
        .logger(TensorBoardLogger::new(folder.clone()))
        .logger(HtmlReport::new(folder))
        .build()?;
    trainer.fit(
        &mut Toy { noise: 0.5, ..Toy::new(trainer.device()) },
        &mut loader(6, 2),
        &mut loader(2, 2),
    )?;
    Ok(())
}

fn tensorboard_reads_scalars_images_and_hyperparameters() -> Result<()> {
    log_everywhere("ramp", ModelCheckpoint::new())?;
    python(include_str!("../python/test_tensorboard_events.py"), &["run"]).map(drop)
}

fn awkward_names_stay_text_and_inside_the_folder() -> Result<()> {
    const NAME: &str = "=a,\"b\"/../../</script><i>";
    log_everywhere(NAME, ModelCheckpoint::new().monitor(NAME).filename(format!("{{{NAME}}}")))?;
    let mut csv = csv::Reader::from_path("run/metrics.csv")?;
    assert_eq!(&csv.headers()?[0], format!("'{NAME}"));
    assert_eq!(csv.records().collect::<csv::Result<Vec<_>>>()?.len(), 7);

    let rows = std::fs::read_to_string("run/metrics.jsonl")?;
    let rows: Vec<serde_json::Value> =
        rows.lines().map(serde_json::from_str).collect::<serde_json::Result<_>>()?;
    assert_eq!(
        (&rows[0][NAME], &rows[0]["step"], &rows[6]["broken"]),
        (&1.0.into(), &1.into(), &"NaN".into())
    );

    let page = std::fs::read_to_string("run/report.html")?;
    assert!(
        page.contains("&lt;/script&gt;&lt;i&gt;")
            && !page.contains("<i>")
            && page.matches("</script>").count() == 1
    );
    assert!(
        page.contains("2 not finite") && page.contains("data:image/png") && !page.contains("http")
    );
    assert_eq!(
        (file_names(".")?, file_names("run/checkpoints")?.len()),
        (vec!["run".to_owned()], 1)
    );
    Ok(())
}
