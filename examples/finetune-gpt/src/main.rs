//! Fine-tunes DistilGPT2 with LoRA on text files, with a document on each line:
//! `finetune-gpt fit --set data=corpus --set trainer.devices=2`. The same command resumes it.

mod model;

use burn::prelude::*;
use nilas_cli::{Cli, Loaders};
use nilas_pretrained::{Names, Pretrained, export};
use nilas_trainer::core::{LoraConfig, ensure, metrics::perplexity};
use nilas_trainer::data::{ShardLoader, TextLines};
use nilas_trainer::prelude::*;

#[derive(serde::Serialize, serde::Deserialize)]
struct Settings {
    data: Vec<String>,
    length: usize,
    batch_size: usize,
    lr: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { data: vec!["data".into()], length: 256, batch_size: 8, lr: 5e-4 }
    }
}

#[derive(Module, Debug)]
struct LanguageModel {
    transformer: model::Gpt,
    lr: f64,
}

impl Task for LanguageModel {
    type Batch = Tensor<2, Int>;

    fn training_step(&mut self, tokens: Self::Batch, context: &mut Context) -> Result<Tensor<1>> {
        let logits = self.transformer.forward(tokens.clone().slice(s![.., ..-1]));
        let next = tokens.slice(s![.., 1..]).flatten(0, 1);
        context.log("perplexity", perplexity(&logits, &next)?).prog_bar(true);
        Ok(loss::cross_entropy(logits, next))
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        Ok(Optimization::new(AdamW::new(self.lr)))
    }
}

fn main() -> std::process::ExitCode {
    nilas_cli::main(|cli: Cli<Settings>| {
        let Settings { ref data, length, batch_size, lr } = cli.settings;
        ensure!((1..=model::POSITIONS).contains(&length), "length must be from 1 to 1024");
        let lines = TextLines::open(data)?;
        let weights = Pretrained::open("distilbert/distilgpt2")?;
        let tokenizer =
            tokenizers::from_file(weights.file("tokenizer.json")?).map_err(Error::invalid)?;
        let tokenize = move |line: String| {
            let encoded = tokenizer
                .encode(line.as_str(), &Default::default())
                .wait()
                .map_err(Error::invalid)?;
            Ok(encoded[0].ids().iter().copied().chain([model::END_OF_TEXT]).collect())
        };
        let stream = ShardLoader::packed(lines, length + 1, tokenize).batch_size(batch_size);

        let defaults = Trainer::builder().precision(PrecisionMode::Bf16Mixed).max_epochs(1);
        let mut trainer = cli.trainer(defaults.save_frozen_weights(false))?;
        let mut task = LanguageModel { transformer: model::Gpt::new(trainer.device()), lr };
        // The file also has each layer's causal mask.
        let names = Names::new().untransposed(r"\.c_").skip(r"\.attn\.bias$");
        weights.load(&mut task, &names)?;
        LoraConfig::new(8, 16.0).target_modules(["c_attn"]).apply(&mut task)?;

        cli.run(&mut trainer, &mut task, &mut Loaders::new().train(stream.shuffle(10_000)))?;
        if cli.stage == Stage::Fit {
            trainer
                .with_whole_model(&task, |task| export(task, &names, "distilgpt2.safetensors"))?;
        }
        Ok(())
    })
}
