use std::process::ExitCode;

use nilas_cli::{Cli, Loaders};
use nilas_tests::{Outcome, Result, Suite, program, run};
use nilas_trainer::prelude::{Checkpoint, Stage};
use serde::{Deserialize, Serialize};

use crate::training::{Descent, batches, builder};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Decay {
    Step { every: u32 },
    Cosine { floor: f32 },
}

#[derive(Debug, Serialize, Deserialize)]
struct Settings {
    lr: f32,
    title: String,
    note: Option<String>,
    limit: Option<u32>,
    files: Vec<String>,
    widths: Vec<u32>,
    decay: Decay,
    #[serde(default, skip_serializing)]
    token: String,
}

impl Default for Settings {
    fn default() -> Self {
        let (title, token) = ("first".into(), String::new());
        Self {
            lr: 0.001,
            title,
            note: None,
            limit: Some(3),
            files: Vec::new(),
            widths: vec![1],
            decay: Decay::Step { every: 2 },
            token,
        }
    }
}

fn main() -> Result<()> {
    let code = nilas_cli::main(|cli: Cli<Settings>| {
        println!("{:?}, with a token of {} bytes", cli.settings, cli.settings.token.len());
        if cli.stage == Stage::Predict {
            return Ok(());
        }
        let mut trainer = cli.trainer(builder().max_epochs(9))?;
        let mut task = Descent::new(1, trainer.device());
        cli.run(&mut trainer, &mut task, &mut Loaders::new().train(batches()).validation(batches()))
    });
    std::process::exit(i32::from(code != ExitCode::SUCCESS))
}

fn cli(line: &str) -> Result<Outcome> {
    run(program(main).args(line.split(' ')))
}

fn values_need_no_quotes_and_take_their_settings_types() -> Result<()> {
    for (setting, expected) in [
        ("lr=3e-4", "lr: 0.0003"),
        ("lr=1", "lr: 1.0"),
        ("title=1.10", r#"title: "1.10""#),
        ("title=a=b,c", r#"title: "a=b,c""#),
        ("title=none", r#"title: "none""#),
        ("title='quoted'", r#"title: "quoted""#),
        ("note=2024", r#"note: Some("2024")"#),
        ("limit=None", "limit: None"),
        ("files=a.txt", r#"files: ["a.txt"]"#),
        ("files=a.txt,b.txt", r#"files: ["a.txt", "b.txt"]"#),
        ("widths=2,3", "widths: [2, 3]"),
        ("widths=4", "widths: [4]"),
        ("decay.cosine.floor=0.5", "Cosine { floor: 0.5 }"),
        ("token=abc", r#"token: "abc""#),
    ] {
        let shown = cli(&format!("predict --set {setting}"))?.succeeded().stdout;
        assert!(shown.contains(expected), "{setting} gave {shown}");
    }
    Ok(())
}

fn files_layer_and_a_printed_config_reads_back() -> Result<()> {
    std::fs::write(
        "a.toml",
        "\u{feff}lr = 0.5\r\ntitle = “curly”\r\n[trainer]\r\nmax_epochs = 2\r\n",
    )?;
    std::fs::write("b.toml", "lr = 0.25\nlimit = 'none'\n[decay.cosine]\nfloor = 0.1")?;
    let line =
        "predict --config a.toml --config b.toml --set widths=7 --set trainer.max_time=01:00:00";
    let shown = cli(line)?.succeeded().stdout;
    assert!(shown.contains(r#"lr: 0.25, title: "curly", note: None, limit: None"#), "{shown}");
    let printed = cli(&format!("{line} --print-config"))?.succeeded().stdout;
    assert!(printed.contains("floor = 0.1\n") && printed.contains("max_epochs = 2"), "{printed}");
    std::fs::write("printed.toml", printed)?;
    assert_eq!(cli("predict --config printed.toml")?.succeeded().stdout, shown);
    Ok(())
}

fn a_mistake_is_one_error_that_names_it() -> Result<()> {
    std::fs::write("bad.toml", "[trainer]\nmax_epoch = 2")?;
    for (arguments, words) in [
        ("--set lrr=1", &["no setting lrr", "lr,"][..]),
        ("--set decay.step.evry=1", &["decay.step.evry"]),
        ("--set lr=fast --set title=x", &["the setting lr", "fast"]),
        ("--set lr=nan", &["the setting lr"]),
        ("--set lr", &["KEY=VALUE"]),
        ("--set trainer.precision=8", &["precision", "8"]),
        ("--config bad.toml", &["bad.toml", "max_epoch"]),
        ("--config absent.toml", &["absent.toml"]),
        ("--ckpt_path bad.toml", &["bad.toml"]),
    ] {
        cli(&format!("fit {arguments}"))?.failed(1, words);
    }
    cli("test")?.failed(1, &["no data to test on"]);
    Ok(())
}

fn settings_become_hyperparameters_and_come_back_with_a_checkpoint() -> Result<()> {
    let fitted = cli("fit --set title=mine --set token=hunter2 --set trainer.max_epochs=2")?
        .succeeded()
        .stdout;
    let path = "lightning_logs/version_0/checkpoints/epoch=1-step=8.ckpt";
    assert_eq!(Checkpoint::read(path)?.hyperparameters()["title"], "mine");
    let listed = std::fs::read_to_string("lightning_logs/version_0/hparams.yaml")?;
    assert!(listed.contains("mine") && !listed.contains("hunter2"), "{listed}");
    let validated = cli(&format!("validate --ckpt_path {path}"))?.succeeded().stdout;
    let loss = validated.lines().find(|line| line.starts_with("val_loss = ")).expect("a metric");
    assert!(validated.contains(r#"title: "mine""#) && fitted.contains(loss), "{fitted}{validated}");
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.program(main);
    suite.test(values_need_no_quotes_and_take_their_settings_types);
    suite.test(files_layer_and_a_printed_config_reads_back);
    suite.test(a_mistake_is_one_error_that_names_it);
    suite.test(settings_become_hyperparameters_and_come_back_with_a_checkpoint);
}
