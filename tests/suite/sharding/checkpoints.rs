//! Checkpoints whose tensors the ranks write in parts.

use std::path::{Path, PathBuf};
use std::process::Command;

use burn::tensor::Device;
use nilas_core::{Checkpoint, Weights, files, load_lazily};
use nilas_tests::{Place, Result, Suite, assert_fails, run};

use super::job::{Ending, Model, job};
use crate::support::{all_weights, assert_close};

pub fn register(suite: &mut Suite) {
    suite.test(a_sharded_run_resumes_to_the_bit);
    suite.on_each_device(it_resumes_on_any_ranks_sharded_or_not);
    suite.test(a_damaged_part_costs_one_checkpoint);
    suite.test(parts_join_into_one_file_that_loads_lazily);
    suite.test(format_3_still_resumes);
}

fn saving(place: Place, ranks: usize, features: &str, root: &str) -> Command {
    let mut command = job(place, ranks, &format!("saving {features}"));
    command.env("ROOT", root);
    command
}

/// All under `folder` whose names have this start and end, in order.
fn found(folder: impl AsRef<Path>, [start, end]: [&str; 2]) -> Result<Vec<PathBuf>> {
    let mut all = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with(start) && name.ends_with(end) {
            all.push(path);
        } else if path.is_dir() {
            all.extend(found(path, [start, end])?);
        }
    }
    all.sort();
    Ok(all)
}

/// `start` makes the job for a folder, and `fault` is the variable that breaks it at a step.
pub fn assert_resumes_to_the_bit(start: impl Fn(&str) -> Command, fault: &str) -> Result<()> {
    let [whole, broken] = ["whole", "broken"].map(|name| format!("{fault}-{name}"));
    let expected = Ending::of(run(&mut start(&whole))?);
    for step in ["3", "8"] {
        assert_ne!(run(start(&broken).env(fault, step))?.status, 0);
    }
    let resumed = Ending::of(run(&mut start(&broken))?);
    assert!(resumed == Ending { has_resumed: true, ..expected }, "{:?}", resumed.metrics);
    // Two to resume from and the best one, and no parts of any other.
    assert_eq!(
        [found(&broken, ["", ".ckpt"])?.len(), found(&broken, ["parts-", ""])?.len()],
        [3, 3]
    );
    Ok(())
}

fn a_sharded_run_resumes_to_the_bit() -> Result<()> {
    assert_resumes_to_the_bit(
        |root| saving(Place::Cpu, 2, "shards averaging 16-mixed lora", root),
        "KILL_AT",
    )?;
    assert_resumes_to_the_bit(
        |root| saving(Place::Cpu, 3, "shards recompute detours clipping", root),
        "FAIL_AT",
    )
}

fn it_resumes_on_any_ranks_sharded_or_not(place: Place) -> Result<()> {
    let expected = Ending::of(run(saving(place, 2, "averaging", "whole").env("EPOCHS", "5"))?);
    let mut last = None;
    // Two batches make each update, whichever ranks take them.
    for (epochs, (ranks, features)) in
        (1..).zip([(2, "shards"), (3, "shards"), (1, ""), (4, "shards pairs"), (2, "shards")])
    {
        let mut command = saving(place, ranks, &format!("averaging {features}"), "moved");
        let ending = Ending::of(run(command.env("EPOCHS", epochs.to_string()))?);
        assert_eq!(ending.has_resumed, epochs > 1);
        last = Some(ending);
    }
    assert_close("the weights", &last.expect("five runs").flat(), &expected.flat(), 1e-5);
    Ok(())
}

fn a_damaged_part_costs_one_checkpoint() -> Result<()> {
    let expected = Ending::of(run(&mut saving(Place::Cpu, 2, "shards", "whole"))?).weights;
    type Damage = fn(&Path) -> std::io::Result<()>;
    let damages: [(&str, Damage); 3] = [
        ("flipped", |part| {
            let mut bytes = std::fs::read(part)?;
            *bytes.last_mut().expect("a tensor") ^= 1;
            std::fs::write(part, bytes)
        }),
        ("missing", |part| std::fs::remove_file(part)),
        ("swapped", |part| std::fs::copy(part.with_file_name("0.safetensors"), part).map(drop)),
    ];
    for (root, damage) in damages {
        run(saving(Place::Cpu, 2, "shards", root).env("FAIL_AT", "5"))?
            .failed(1, &["gives up", "saved at step 5"]);
        let newest = found(root, ["0", ".ckpt"])?.pop().expect("a checkpoint");
        let manifest: serde_json::Value =
            serde_json::from_str(&files::read_tensors(&newest)?.metadata["nilas"])?;
        damage(
            &newest
                .with_file_name(manifest["parts"]["folder"].as_str().expect("a folder"))
                .join("1.safetensors"),
        )?;
        assert_fails(Checkpoint::read(&newest), &["1.safetensors"]);
        let outcome = run(&mut saving(Place::Cpu, 2, "shards", root))?;
        assert!(outcome.stderr.contains("going on from the one before"), "{outcome}");
        assert!(Ending::of(outcome).weights == expected);
    }
    Ok(())
}

fn parts_join_into_one_file_that_loads_lazily() -> Result<()> {
    let trained = Ending::of(run(&mut saving(Place::Cpu, 3, "shards averaging", "run"))?);
    let newest = found("run", ["0", ".ckpt"])?.pop().expect("a checkpoint");
    let mut model = Model::new(&Device::flex());
    Checkpoint::read(&newest)?.load_averaged_weights(&mut model)?;
    assert!(all_weights(&model) == trained.flat());

    assert_fails(Checkpoint::join(&newest, &newest), &["would be lost"]);
    Checkpoint::join(&newest, "joined.safetensors")?;
    let loaded = Ending::of(run(job(Place::Cpu, 2, "shards loading").env("EPOCHS", "0"))?);
    assert!(loaded.weights == trained.weights);

    let mut other = (Model::new(&Device::flex()), burn::nn::Relu::new());
    let before = Weights::of(&other).checksum()?;
    assert_fails(
        load_lazily(&mut other, "joined.safetensors"),
        &["joined.safetensors", "lacks 0.words.weight"],
    );
    assert_eq!(Weights::of(&other).checksum()?, before);
    Ok(())
}

/// Its parts are those of two ranks, at step 5.
fn format_3_still_resumes() -> Result<()> {
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/formats/3/step-5.ckpt");
    let start = |root| {
        let mut command = saving(Place::Cpu, 2, "shards", root);
        command.env("DEPTH", "1");
        command
    };
    let resumed = Ending::of(run(start("resumed").env("FROM", stored))?);
    assert!(resumed.has_resumed);
    assert_close(
        "the weights",
        &resumed.flat(),
        &Ending::of(run(&mut start("whole"))?).flat(),
        1e-5,
    );
    Ok(())
}
