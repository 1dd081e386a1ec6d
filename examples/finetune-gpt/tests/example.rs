//! Runs the example, and holds it to transformers.

#[path = "../src/model.rs"]
mod model;

use std::path::Path;
use std::time::Duration;

use burn::prelude::*;
use nilas_pretrained::{Names, Pretrained};
use nilas_tests::{Need, Result, Running, Suite, binary, python, run, wait_until};
use rustix::process::Signal;

const LOAD: &str = "
import json, sys, torch, transformers
net = transformers.AutoModelForCausalLM.from_pretrained('distilbert/distilgpt2').eval()
tokenizer = transformers.AutoTokenizer.from_pretrained('distilbert/distilgpt2')
tokens = torch.tensor([tokenizer.encode(sys.argv[1])])
";
const LINE: &str = "Nilas is thin, dark ice that bends on a swell; café №5.";

fn the_first_outputs_match_transformers() -> Result<()> {
    let script = format!(
        "{LOAD}print(json.dumps([tokens[0].tolist(), net(tokens).logits.flatten().tolist()]))"
    );
    let (tokens, expected): (Vec<u32>, Vec<f32>) =
        serde_json::from_str(&python(&script, &[LINE])?)?;
    let weights = Pretrained::open("distilbert/distilgpt2")?;
    let tokenizer = tokenizers::from_file(weights.file("tokenizer.json")?).expect("a tokenizer");
    assert_eq!(
        tokenizer.encode(LINE, &Default::default()).wait().expect("tokens")[0].ids(),
        tokens
    );

    let device = Device::flex();
    let mut net = model::Gpt::new(&device);
    weights.load(
        &mut net,
        &Names::new().prefix("transformer.").untransposed("c_").skip(r"\.attn\.bias$"),
    )?;
    let logits = net.forward(Tensor::<1, Int>::from_ints(&tokens[..], &device).unsqueeze());
    let found: Vec<f32> = logits.into_data().iter().collect();
    assert_eq!(found.len(), expected.len());
    let error = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
    println!("the largest difference is {error:?}");
    assert!(error < Some(1e-3));
    Ok(())
}

fn two_ranks_that_are_killed_resume_to_the_same_export() -> Result<()> {
    std::fs::write("corpus.txt", format!("{LINE}\n").repeat(200))?;
    let settings = "data = ['../corpus.txt']\nlength = 16\nbatch_size = 1\nlr = 0.01\n[trainer]\naccelerator = 'cpu'\ndevices = 2\nmax_steps = 6\nresume_interval = 0.001";
    std::fs::write("run.toml", settings)?;
    let fit = |folder: &str| {
        let mut command = binary(env!("CARGO_BIN_EXE_finetune-gpt"));
        command.args(["fit", "--config", "../run.toml"]).current_dir(folder);
        std::fs::create_dir_all(folder).map(|()| command)
    };
    run(&mut fit("whole")?)?.succeeded();

    let running = Running::start(&mut fit("killed")?)?;
    let resume = Path::new("killed/lightning_logs/version_0/checkpoints/resume");
    let is_checkpoint =
        |file: &std::fs::DirEntry| !file.file_name().as_encoded_bytes().starts_with(b".");
    let checkpoint = || resume.read_dir().ok()?.flatten().find(is_checkpoint);
    assert!(wait_until(Duration::from_secs(600), || checkpoint().is_some()));
    running.signal(Signal::KILL)?;
    assert_ne!(running.finish()?.status, 0);
    // The adapters and Adam's two moments, without the 328 MB that are frozen.
    assert!(checkpoint().expect("a checkpoint").metadata()?.len() < 2_000_000);
    let resumed = run(&mut fit("killed")?)?.succeeded().stderr;
    assert!(resumed.contains("resum"), "{resumed}");
    assert!(
        std::fs::read("killed/distilgpt2.safetensors")?
            == std::fs::read("whole/distilgpt2.safetensors")?
    );

    let judge = "
from safetensors.torch import load_file
before = net(tokens, labels=tokens).loss.item()
outcome = net.load_state_dict(load_file('killed/distilgpt2.safetensors'), strict=False)
assert (outcome.missing_keys, outcome.unexpected_keys) == (['lm_head.weight'], []), outcome
after = net(tokens, labels=tokens).loss.item()
assert after < 0.8 * before, (before, after)";
    python(&format!("{LOAD}{judge}"), &[LINE]).map(drop)
}

fn it_runs_in_each_precision() -> Result<()> {
    std::fs::write("corpus.txt", format!("{LINE}\n").repeat(20))?;
    for precision in ["32-true", "16-mixed", "bf16-mixed"] {
        let arguments = format!(
            "fit --set data=corpus.txt --set length=4 --set batch_size=1 --set trainer.max_steps=1 \
             --set trainer.accelerator=cpu --set trainer.precision={precision}"
        );
        run(binary(env!("CARGO_BIN_EXE_finetune-gpt")).args(arguments.split(' ')))?.succeeded();
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    assert!(include_str!("../src/main.rs").lines().count() < 100);
    let mut suite = Suite::default();
    suite.test_with(&[Need::Hub, Need::Python], the_first_outputs_match_transformers);
    suite
        .test_with(&[Need::Hub, Need::Python], two_ranks_that_are_killed_resume_to_the_same_export);
    suite.test_with(&[Need::Hub], it_runs_in_each_precision);
    suite.main()
}
