//! Pretrains a Llama-style model on the bytes of text files, with a document on each line:
//! `pretrain-llm fit --set data=corpus --set trainer.devices=4`. The same command resumes it, and
//! `--config billion.toml` makes the model large.

mod model;

use burn::prelude::*;
use model::{Llama, Sizes};
use nilas_cli::{Cli, Loaders};
use nilas_trainer::core::{Cosine, DeviceStatsMonitor, Warmup, ensure};
use nilas_trainer::data::{ShardLoader, TextLines};
use nilas_trainer::prelude::*;

const END_OF_TEXT: u32 = 256;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
struct Settings {
    data: Vec<String>,
    model: Sizes,
    batch_size: usize,
    lr: f64,
    warmup_steps: u64,
    recompute: bool,
    /// Of one device, for the share of it that is used. The default is an H100's in bf16.
    peak_tflops: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            data: vec!["data".into()],
            model: Sizes {
                vocabulary: 272,
                length: 256,
                width: 256,
                depth: 4,
                heads: 4,
                key_heads: 2,
                inner: 704,
            },
            batch_size: 8,
            lr: 1e-3,
            warmup_steps: 50,
            recompute: true,
            peak_tflops: 989.0,
        }
    }
}

#[derive(Module, Debug)]
struct Pretraining {
    llama: Llama,
    #[module(skip)]
    settings: Settings,
    /// When the last step ended, and the samples by then.
    #[module(skip)]
    last_step: Option<(std::time::Instant, u64)>,
}

impl Task for Pretraining {
    type Batch = Tensor<2, Int>;

    fn training_step(&mut self, tokens: Self::Batch, context: &mut Context) -> Result<Tensor<1>> {
        let logits =
            self.llama.forward(tokens.clone().slice(s![.., ..-1]), self.settings.recompute)?;
        let loss = loss::cross_entropy(logits, tokens.slice(s![.., 1..]).flatten(0, 1));
        context.log("loss", &loss).prog_bar(true);
        Ok(loss)
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        let optimizer = AdamW::new(self.settings.lr).betas(0.9, 0.95).weight_decay(0.1);
        Ok(Optimization::new(optimizer)
            .schedule(Warmup::new(self.settings.warmup_steps).then(Cosine::new())))
    }

    fn on_step_end(&mut self, context: &mut Context) -> Result<()> {
        let Settings { ref model, peak_tflops, .. } = self.settings;
        let (now, samples) = (std::time::Instant::now(), context.progress().samples);
        if let Some((then, earlier)) = self.last_step.replace((now, samples)) {
            let rate =
                ((samples - earlier) * model.length as u64) as f64 / (now - then).as_secs_f64();
            let peak = peak_tflops * 1e12 * context.world_size() as f64;
            context.log("tokens_per_sec", rate).prog_bar(true);
            context.log("mfu", rate * model.flops_per_token() / peak).prog_bar(true);
        }
        Ok(())
    }
}

fn main() -> std::process::ExitCode {
    nilas_cli::main(|cli: Cli<Settings>| {
        let settings = cli.settings.clone();
        settings.model.check()?;
        ensure!(
            settings.model.vocabulary > END_OF_TEXT as usize,
            "model.vocabulary must be above 256"
        );
        let tokenize =
            |line: String| Ok(line.bytes().map(u32::from).chain([END_OF_TEXT]).collect());
        let stream = ShardLoader::packed(
            TextLines::open(&settings.data)?,
            settings.model.length + 1,
            tokenize,
        );
        let mut data = Loaders::new().train(stream.batch_size(settings.batch_size).shuffle(10_000));

        let defaults = Trainer::builder()
            .precision(PrecisionMode::Bf16Mixed)
            .shard_parameters(true)
            .gradient_clip_val(1.0)
            .max_steps(1000)
            .callback(DeviceStatsMonitor::new());
        let mut trainer = cli.trainer(defaults)?;
        let mut task = Pretraining {
            llama: Llama::new(&settings.model, trainer.device()),
            settings,
            last_step: None,
        };
        cli.run(&mut trainer, &mut task, &mut data)
    })
}
