//! Layers of settings over enums, aliases, paths and numbers that don't fit.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;

use nilas_cli::{Cli, Loaders};
use nilas_tests::{Outcome, Result, Suite, program, run};
use nilas_trainer::prelude::Stage;
use serde::{Deserialize, Serialize};

use crate::training::{Descent, batches, builder};

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Optimizer {
    Sgd { lr: f32, momentum: f32 },
    Adam { lr: f32, beta: f32, name: String },
    Frozen,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
enum Schedule {
    Step { every: u32 },
    Cosine { floor: f32 },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", content = "with", rename_all = "snake_case")]
enum Noise {
    Normal { deviation: f32 },
    Uniform { width: f32 },
    Off,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged)]
enum Source {
    Folder { folder: PathBuf },
    Generated { samples: u32 },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Loss {
    Huber {
        scale: f32,
    },
    Focal {
        #[serde(default = "two")]
        scale: f32,
    },
}

fn two() -> f32 {
    2.0
}

#[derive(Debug, Serialize, Deserialize)]
struct Corpus {
    path: PathBuf,
    #[serde(default)]
    filter: String,
    column: Option<String>,
    weight: Option<f32>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(default)]
struct Settings {
    loss: Loss,
    corpora: Vec<Corpus>,
    layers: BTreeSet<u32>,
    optimizer: Optimizer,
    schedule: Schedule,
    noise: Noise,
    source: Source,
    #[serde(alias = "use_ema")]
    ema: bool,
    steps: u64,
    clip: Option<f32>,
    rates: Vec<f32>,
    out: Option<PathBuf>,
    inputs: Vec<PathBuf>,
    prompt: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    unset_at_first: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    set_at_first: Option<u32>,
    #[serde(skip_serializing)]
    workers: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            loss: Loss::Huber { scale: 0.5 },
            corpora: Vec::new(),
            layers: BTreeSet::new(),
            optimizer: Optimizer::Sgd { lr: 0.1, momentum: 0.9 },
            schedule: Schedule::Step { every: 2 },
            noise: Noise::Normal { deviation: 1.0 },
            source: Source::Generated { samples: 8 },
            ema: false,
            steps: 1,
            clip: None,
            rates: Vec::new(),
            out: None,
            inputs: Vec::new(),
            prompt: String::new(),
            unset_at_first: None,
            set_at_first: Some(3),
            workers: 4,
        }
    }
}

fn main() -> Result<()> {
    let code = nilas_cli::main(|cli: Cli<Settings>| {
        println!("{:?}", cli.settings);
        if cli.stage == Stage::Predict {
            return Ok(());
        }
        let mut trainer = cli.trainer(builder().max_epochs(1))?;
        let mut task = Descent::new(1, trainer.device());
        cli.run(&mut trainer, &mut task, &mut Loaders::new().train(batches()))
    });
    std::process::exit(i32::from(code != ExitCode::SUCCESS))
}

fn cli(line: &str) -> Result<Outcome> {
    let home = std::env::current_dir()?.join("home");
    run(program(main).args(line.split(' ')).env("HOME", home))
}

#[track_caller]
fn assert_gives(arguments: &str, expected: &[&str]) -> Result<()> {
    let shown = cli(&format!("predict {arguments}"))?.succeeded().stdout;
    assert!(expected.iter().all(|text| shown.contains(text)), "{arguments} gave {shown}");
    Ok(())
}

fn a_later_layer_picks_another_variant_of_any_kind_of_enum() -> Result<()> {
    let first = "[optimizer]\nbeta = 0.5\nkind = 'adam'\nlr = 0.25\nname = 'a'\n\
                 [schedule]\nkind = 'cosine'\nfloor = 0.5\n\
                 [noise]\nkind = 'uniform'\nwith.width = 2\n\
                 [source]\nfolder = 'pictures'";
    let second = "[optimizer]\nkind = 'sgd'\nmomentum = 0.5\n\
                  [schedule]\nevery = 7\nkind = 'step'\n\
                  [noise]\nkind = 'off'\n\
                  [source]\nsamples = 9";
    std::fs::write("a.toml", first)?;
    std::fs::write("b.toml", second)?;
    assert_gives(
        "-c a.toml",
        &[
            r#"Adam { lr: 0.25, beta: 0.5, name: "a" }"#,
            "Cosine { floor: 0.5 }",
            "Uniform { width: 2.0 }",
            r#"Folder { folder: "pictures" }"#,
        ],
    )?;
    // A field that both variants have keeps its value, as under LightningCLI.
    assert_gives(
        "-c a.toml -c b.toml",
        &["Sgd { lr: 0.25, momentum: 0.5 }", "Step { every: 7 }", "Off", "{ samples: 9 }"],
    )?;
    assert_gives("-c a.toml -s optimizer.kind=frozen", &["Frozen"])?;
    assert_gives(
        "-s optimizer.name=1.10 -s schedule.kind=cosine -s optimizer.kind=adam \
         -s schedule.floor=1 -s optimizer.beta=0",
        &[r#"Adam { lr: 0.1, beta: 0.0, name: "1.10" }"#, "Cosine { floor: 1.0 }"],
    )
}

fn another_variant_has_its_own_defaults() -> Result<()> {
    assert_gives("-s loss.kind=focal", &["Focal { scale: 2.0 }"])?;
    assert_gives("-s loss.kind=huber", &["Huber { scale: 0.5 }"])?;
    assert_gives("-s loss.scale=0.5 -s loss.kind=focal", &["Focal { scale: 0.5 }"])?;
    assert_gives("-s loss.kind=focal -s loss.scale=3", &["Focal { scale: 3.0 }"])
}

fn the_tables_in_a_list_are_read_as_any_others() -> Result<()> {
    let home = std::env::current_dir()?.join("home");
    std::fs::write(
        "a.toml",
        "[[corpora]]\npath = '~/a'\nfilter = 'none'\n[[corpora]]\npath = 'b'",
    )?;
    let first = format!("path: {:?}, filter: \"none\", column: None, weight: None", home.join("a"));
    assert_gives("-c a.toml", &[&first])?;
    std::fs::write("printed.toml", cli("fit -c a.toml --print_config")?.succeeded().stdout)?;
    assert_gives("-c printed.toml", &[&first])?;
    assert_gives("-c a.toml -s corpora.1.weight=2", &[&first, "weight: Some(2.0)"])?;
    cli("predict -c a.toml -s corpora.2.weight=2")?.failed(1, &["corpora.2.weight"]);
    std::fs::write("typo.toml", "[[corpora]]\npath = 'a'\nwieght = 2")?;
    cli("predict -c typo.toml")?.failed(1, &["typo.toml", "no setting corpora.0.wieght"]);
    Ok(())
}

fn a_number_after_a_time_counts_batches() -> Result<()> {
    std::fs::write("a.toml", "[trainer]\nval_check_interval = '00:00:10:00'")?;
    std::fs::write("b.toml", "[trainer]\nval_check_interval = '2'")?;
    for later in ["-s trainer.val_check_interval=2", "-c b.toml"] {
        let printed = cli(&format!("fit -c a.toml {later} --print_config"))?.succeeded().stdout;
        assert!(printed.contains("val_check_interval = 2\n"), "{printed}");
    }
    Ok(())
}

fn a_field_of_another_variant_is_refused() -> Result<()> {
    for (arguments, words) in [
        ("-s optimizer.beta=0.5", &["no setting optimizer.beta", "optimizer.momentum"][..]),
        ("-s optimizer.momentum=0.5 -s optimizer.kind=frozen", &["no setting optimizer.momentum"]),
        ("-s schedule.every=3 -s schedule.floor=0 -s schedule.kind=cosine", &["schedule.every"]),
        ("-s optimizer.kind=adam", &["optimizer.kind", "missing field"]),
        ("-s optimizer.kind=lion", &["lion", "`adam`"]),
    ] {
        cli(&format!("predict {arguments}"))?.failed(1, words);
    }
    Ok(())
}

fn a_number_that_its_type_cannot_hold_is_refused() -> Result<()> {
    for setting in ["optimizer.lr=1e39", "optimizer.lr=1e-50", "clip=-1e39", "rates=1,1e39"] {
        let key = setting.split('=').next().unwrap();
        cli(&format!("predict -s {setting}"))?.failed(1, &[key, "out of range"]);
    }
    cli("predict -s steps=1.5")?.failed(1, &["steps", "1.5"]);
    // A set holds its numbers in another order, which loses none of them.
    assert_gives("-s layers=3,0", &["layers: {0, 3}"])
}

fn python_spellings_and_aliases_are_accepted() -> Result<()> {
    std::fs::write("a.toml", "Use_Nothing = 1")?;
    cli("predict -c a.toml")?.failed(1, &["a.toml", "no setting Use_Nothing"]);
    std::fs::write("b.toml", "EMA = 'True'\nsteps = 1e4\nclip = '0.5'")?;
    assert_gives("-c b.toml", &["ema: true, steps: 10000, clip: Some(0.5)", "workers: 4"])?;
    assert_gives("-s ema=True -s steps=1e4 -s workers=2", &["true, steps: 10000", "workers: 2"])?;
    assert_gives(
        "-s optimizer.lr=.25 -s clip=2. -s steps=010",
        &["lr: 0.25", "10, clip: Some(2.0)"],
    )?;
    assert_gives("-s rates=(0.9,.5)", &["rates: [0.9, 0.5]"])?;
    assert_gives("-s steps=18446744073709551615", &["steps: 18446744073709551615"])?;
    assert_gives("-s use_ema=TRUE -s prompt=True", &["ema: true", r#"prompt: "True""#])
}

fn a_tilde_in_a_path_is_the_home_folder() -> Result<()> {
    let home = std::env::current_dir()?.join("home");
    std::fs::create_dir(&home)?;
    let text = "out = '~/out'\ninputs = ['~/a', 'b']\nprompt = '~/text'\nsource.folder = '~/c'";
    std::fs::write(home.join("a.toml"), text)?;
    let at_home = |name| format!("{:?}", home.join(name));
    assert_gives(
        "--config=~/a.toml",
        &[&at_home("out"), &format!("[{}, \"b\"]", at_home("a")), &at_home("c"), "\"~/text\""],
    )?;
    cli("fit -s trainer.default_root_dir=~/runs -s trainer.checkpoint_dir=~/kept")?.succeeded();
    assert!(home.join("runs/lightning_logs").is_dir() && home.join("kept").is_dir());
    assert!(!std::fs::exists("~")?);
    Ok(())
}

fn settings_that_serializing_omits_come_back() -> Result<()> {
    let given = "-s unset_at_first=5 -s set_at_first=none -s noise.kind=off";
    let expected = ["unset_at_first: Some(5), set_at_first: None", "noise: Off"];
    cli(&format!("fit {given}"))?.succeeded();
    assert_gives(
        "--ckpt_path lightning_logs/version_0/checkpoints/epoch=0-step=4.ckpt",
        &expected,
    )?;
    let printed = cli(&format!("fit {given} --print_config"))?.succeeded().stdout;
    std::fs::write("printed.toml", printed)?;
    assert_gives("-c printed.toml", &expected)
}

fn a_named_run_continues_from_its_own_checkpoint_again_and_again() -> Result<()> {
    let fit = |epochs: u32, from: &str| {
        cli(&format!("fit -s trainer.run_dir=mine -s trainer.max_epochs={epochs}{from}"))
    };
    fit(1, "")?.succeeded();
    assert!(fit(2, "")?.succeeded().stderr.contains("Resuming at step 4 "));
    let newest = std::fs::read_dir("mine/checkpoints/resume")?.flatten().map(|entry| entry.path());
    let newest = newest.filter(|path| path.extension().is_some_and(|own| own == "ckpt")).max();
    let from = format!(" -s steps=2 --ckpt_path {}", newest.expect("a checkpoint").display());
    assert!(fit(6, &from)?.succeeded().stderr.contains("Resuming at step 8 "));
    // The run has saved many checkpoints since, and must have kept the one that its command names.
    assert!(fit(7, &from)?.succeeded().stderr.contains("Resuming at step 24 "));
    Ok(())
}

fn a_url_that_lost_its_password_must_be_given_again() -> Result<()> {
    let given = "-s prompt=https://bob:hunter2@localhost/";
    cli(&format!("fit {given}"))?.succeeded();
    let stored = "--ckpt_path lightning_logs/version_0/checkpoints/epoch=0-step=4.ckpt";
    cli(&format!("predict {stored}"))?.failed(1, &["the setting prompt", "give it again"]);
    assert_gives(&format!("{stored} {given}"), &["bob:hunter2@"])
}

pub fn register(suite: &mut Suite) {
    suite.program(main);
    suite.test(a_named_run_continues_from_its_own_checkpoint_again_and_again);
    suite.test(a_later_layer_picks_another_variant_of_any_kind_of_enum);
    suite.test(another_variant_has_its_own_defaults);
    suite.test(the_tables_in_a_list_are_read_as_any_others);
    suite.test(a_number_after_a_time_counts_batches);
    suite.test(a_field_of_another_variant_is_refused);
    suite.test(a_number_that_its_type_cannot_hold_is_refused);
    suite.test(python_spellings_and_aliases_are_accepted);
    suite.test(a_tilde_in_a_path_is_the_home_folder);
    suite.test(settings_that_serializing_omits_come_back);
    suite.test(a_url_that_lost_its_password_must_be_given_again);
}
