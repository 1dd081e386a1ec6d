//! Checkpoints and folders that are damaged, foreign or full.

use std::process::Command;
use std::time::Duration;

use nilas_core::{Checkpoint, Seed, files};
use nilas_tests::{Result, Running, Suite, assert_fails, run, wait_until};
use serde_json::Value;

use crate::logs::file_names;
use crate::resumable::command;
use crate::resume::results;

pub fn register(suite: &mut Suite) {
    suite.test(a_damaged_checkpoint_gives_way_to_the_one_before_and_never_to_a_fresh_start);
    suite.test(any_flipped_bit_or_cut_is_an_error);
    suite.test(forged_manifests_and_headers_never_panic);
    suite.test(a_full_disk_or_a_bad_folder_is_one_error_and_loses_nothing);
    suite.test(another_model_dataset_or_job_is_refused_and_nothing_is_written);
}

/// Stops a run at step 7, and returns its checkpoints to resume from, the newest last.
fn stopped(folder: &str) -> Result<Vec<String>> {
    run(command(folder, "").env("FAULTS", "6:0:15"))?.failed(143, &["step 7"]);
    let names = file_names(&format!("{folder}/checkpoints/resume"))?.into_iter();
    Ok(names
        .filter(|name| name.ends_with(".ckpt"))
        .map(|name| format!("{folder}/checkpoints/resume/{name}"))
        .collect())
}

/// As a new file, since others may be links to the old one.
fn change(path: &str, change: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
    let mut bytes = std::fs::read(path)?;
    change(&mut bytes);
    Ok(files::write(path.as_ref(), &bytes)?)
}

fn a_damaged_checkpoint_gives_way_to_the_one_before_and_never_to_a_fresh_start() -> Result<()> {
    let expected = results("unbroken", run(&mut command("unbroken", ""))?)?;
    let damages: [fn(&mut Vec<u8>); 3] = [
        |bytes| *bytes.last_mut().unwrap() ^= 1,
        |bytes| bytes.truncate(bytes.len() - 5),
        Vec::clear,
    ];
    for (folder, damage) in ["flipped", "cut", "empty"].into_iter().zip(damages) {
        change(&stopped(folder)?[1], damage)?;
        std::fs::create_dir(format!("{folder}/checkpoints/.partial-killed"))?;
        let outcome = run(&mut command(folder, ""))?;
        assert!(outcome.stderr.contains("warning: can't read"), "{outcome}");
        assert_eq!(results(folder, outcome)?, expected);
    }
    let paths = stopped("lost")?;
    let rows = std::fs::read("lost/metrics.csv")?;
    paths.iter().try_for_each(|path| change(path, damages[0]))?;
    run(&mut command("lost", ""))?.failed(2, &["no checkpoint", "is whole", &paths[0], &paths[1]]);
    std::fs::remove_dir_all("lost/checkpoints")?;
    run(&mut command("lost", ""))?.failed(2, &["no checkpoint"]);
    assert_eq!(std::fs::read("lost/metrics.csv")?, rows);
    Ok(())
}

fn any_flipped_bit_or_cut_is_an_error() -> Result<()> {
    let whole = std::fs::read(&stopped("run")?[1])?;
    let mut rng = Seed(1).rng();
    for case in 0..1500 {
        let mut bytes = whole.clone();
        let at = if case < 64 { case / 8 } else { rng.below(whole.len()) };
        match case % 5 {
            0 if case >= 64 => bytes.truncate(at),
            _ => bytes[at] ^= 1 << (case % 8),
        }
        std::fs::write("damaged.ckpt", bytes)?;
        assert_fails(Checkpoint::read("damaged.ckpt"), &["damaged.ckpt"]);
    }
    Ok(())
}

fn pointers(value: &Value, path: String, all: &mut Vec<String>) {
    match value {
        Value::Object(parts) => parts.iter().for_each(|(key, part)| {
            pointers(part, format!("{path}/{}", key.replace('/', "~1")), all)
        }),
        Value::Array(parts) => parts
            .iter()
            .take(2)
            .zip(0..)
            .for_each(|(part, index)| pointers(part, format!("{path}/{index}"), all)),
        _ => {}
    }
    all.push(path);
}

/// Their checksums are right, so only the checks of their meaning stand in the way.
fn forged_manifests_and_headers_never_panic() -> Result<()> {
    let file = files::read_tensors(stopped("run")?[1].as_ref())?;
    let tensors: Vec<_> = file.tensors.into_iter().collect();
    let mut rng = Seed(1).rng();
    let manifest: Value = serde_json::from_str(&file.metadata["nilas"])?;
    let mut places = Vec::new();
    pointers(&manifest, String::new(), &mut places);
    places.retain(|place| !place.starts_with("/checksums/") && !place.contains("/scalars/first"));
    let wild = serde_json::json!([
        0,
        -1,
        u64::MAX,
        u32::MAX,
        1e300,
        "../../../outside.ckpt",
        null,
        [],
        {}
    ]);
    std::fs::write("outside.ckpt", "")?;
    for case in 0..250 {
        let mut forged = manifest.clone();
        let place = &places[rng.below(places.len())];
        *forged.pointer_mut(place).unwrap() = wild[case % 9].clone();
        let text = forged.to_string();
        let checksum = format!("{:016x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()));
        files::write_tensors(
            "forged.ckpt".as_ref(),
            &tensors,
            &[("nilas", &text), ("nilas_checksum", &checksum)],
        )?;
        let outcome =
            run(&mut command(&format!("{case}"), "resume = 'forged.ckpt'\nmax_steps = 9"))?;
        assert!(
            outcome.status <= 2 && !outcome.stderr.contains("panicked"),
            "{place} as {}: {outcome}",
            wild[case % 9]
        );
    }
    assert!(std::fs::exists("outside.ckpt")?);

    for (shape, end) in [
        ("[1099511627776]", 1u64 << 42),
        ("[0,1152921504606846976]", 0),
        ("[4294967296,4294967296]", 0),
    ] {
        let header =
            format!(r#"{{"x":{{"dtype":"F32","shape":{shape},"data_offsets":[0,{end}]}}}}"#);
        std::fs::write(
            "huge.ckpt",
            [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat(),
        )?;
        assert_fails(Checkpoint::read("huge.ckpt"), &["huge.ckpt"]);
    }
    assert_fails(Checkpoint::read("/dev/zero"), &["isn't a file"]);
    Ok(())
}

fn a_full_disk_or_a_bad_folder_is_one_error_and_loses_nothing() -> Result<()> {
    let two_ranks = |folder, settings| {
        let mut command = command(folder, settings);
        command.env("RANKS", "2").env("SAMPLES", "60");
        command
    };
    let expected = results("unbroken", run(&mut two_ranks("unbroken", ""))?)?;
    run(two_ranks("run", "").env("FAULTS", "2:0:15"))?.failed(143, &["step 3"]);
    // The logs fit this limit on a file's size, and a checkpoint doesn't.
    let inner = two_ranks("run", "");
    let mut limited = Command::new("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 20; exec \"$0\""]).arg(inner.get_program());
    limited.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    run(&mut limited)?.failed(1, &["can't write", ".ckpt", "too large"]);
    assert_eq!(results("run", run(&mut two_ranks("run", ""))?)?, expected);

    std::fs::write("file", "")?;
    let outcome = run(&mut two_ranks("other", "checkpoint_dir = 'file/inside'"))?
        .failed(2, &["can't write in file/inside"]);
    assert_eq!(
        outcome.stderr.matches('<').count(),
        // Rank 0 hashes that batch of 3, and each rank tries it at two positions.
        5 * 3,
        "more than the first batch was read: {outcome}"
    );
    Ok(())
}

fn another_model_dataset_or_job_is_refused_and_nothing_is_written() -> Result<()> {
    stopped("run")?;
    let contents = || {
        run(Command::new("sh").args(["-c", "find run -type f | sort | xargs cksum"]))
            .map(|listing| listing.stdout)
    };
    let before = contents()?;
    run(command("run", "").env("WIDTH", "7"))?
        .failed(2, &["another run", "first.bias was [6] and is now [7]"]);
    run(command("run", "").env("SAMPLES", "31"))?
        .failed(2, &["training data was 30 samples", "is now 31"]);
    run(&mut command("run", "resume = 'never'"))?.failed(2, &["holds a run", "never"]);
    assert_eq!(contents()?, before);

    let _first = Running::start(command("run", "").env("FAULTS", "8:0:19"))?;
    assert!(wait_until(Duration::from_secs(60), || std::fs::exists("run.8:0:19").unwrap()));
    run(&mut command("run", ""))?.failed(2, &["another job is using run"]);
    Ok(())
}
