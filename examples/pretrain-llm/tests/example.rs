//! The program as a user starts it.

use std::process::{Command, ExitCode};

use nilas_tests::{Result, Suite, binary, run};

fn main() -> ExitCode {
    let mut suite = Suite::default();
    suite.test(two_ranks_learn_a_text_and_their_parts_join);
    suite.main()
}

fn pretrain(arguments: &str) -> Command {
    let mut command = binary(env!("CARGO_BIN_EXE_pretrain-llm"));
    command.args(arguments.split(' '));
    command
}

fn two_ranks_learn_a_text_and_their_parts_join() -> Result<()> {
    std::fs::create_dir("data")?;
    std::fs::write("data/text.txt", "The ice grows in winter and melts in summer.\n".repeat(2000))?;
    let settings = "batch_size = 4\nlr = 0.01\nwarmup_steps = 5\n[model]\nlength = 24\nwidth = 48\ndepth = 2\ninner = 64\n\
        [trainer]\naccelerator = \"cpu\"\ndevices = 2\nmax_steps = 60\nlog_every_n_steps = 10\ncheckpoint_dir = \"run\"";
    std::fs::write("small.toml", settings)?;
    let printed = run(&mut pretrain("fit --config small.toml"))?.succeeded().stdout;
    let metric = |name: &str| {
        let value = printed
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(" = ")?.parse::<f64>().ok());
        value.unwrap_or_else(|| panic!("no {name} in {printed}"))
    };
    // The printed loss is the mean of all steps.
    let table = std::fs::read_to_string("lightning_logs/version_0/metrics.csv")?;
    let column = table.split(',').position(|name| name == "loss").expect("a column of losses");
    let mut losses =
        table.lines().filter_map(|row| row.split(',').nth(column)?.parse::<f64>().ok());
    assert!(losses.next_back().is_some_and(|last| last < 0.5), "{table}");
    // 2 blocks of 6 × 48 × (96 + 48 + 192 + 24) operations, and the head's 6 × 48 × 272.
    let flops_per_token = metric("mfu") * 2.0 * 989e12 / metric("tokens_per_sec");
    assert!((flops_per_token / 285_696.0 - 1.0).abs() < 1e-3, "{flops_per_token}");

    let files = std::fs::read_dir("run")?.flatten().map(|entry| entry.path());
    let checkpoint = files
        .into_iter()
        .find(|path| path.extension().is_some_and(|own| own == "ckpt"))
        .expect("a checkpoint");
    run(pretrain("join --output llama.safetensors --ckpt_path").arg(checkpoint))?.succeeded();
    let joined = nilas_trainer::core::files::read_tensors("llama.safetensors".as_ref())?;
    assert_eq!(joined.tensors["llama.blocks.1.gate.weight"].shape().as_slice(), [48, 64]);

    run(&mut pretrain("fit --set model.heads=3"))?.failed(2, &["width must be a multiple"]);
    Ok(())
}
