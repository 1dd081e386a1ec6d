//! Every way of loading a checkpoint gives the model that earned it its score.

use std::collections::HashMap;
use std::process::ExitCode;

use burn::module::Param;
use burn::nn::{Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use nilas_cli::{Cli, Loaders};
use nilas_pretrained::{Names, Pretrained, export};
use nilas_tests::{Result, Suite, assert_fails, program, run};
use nilas_trainer::core::{FixedBatches, Stateful, WeightAveraging, Weights, load_lazily};
use nilas_trainer::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Settings {
    /// The weight that `setup` loads.
    pretrained: Option<f32>,
    averaging: bool,
    weights_only: bool,
    /// The metric that ranks the checkpoints.
    monitor: Option<String>,
    /// The width of the trained layer, which is sharded from 32 on.
    width: Option<usize>,
}

#[derive(Clone, Debug, Default)]
struct Counter(u64);

impl Stateful for Counter {
    fn state(&self) -> Result<Value, Error> {
        Ok(self.0.into())
    }

    fn restore(&mut self, state: Value) -> Result<(), Error> {
        self.0 = serde_json::from_value(state)?;
        Ok(())
    }
}

/// Each step lowers `weight` by 1.
#[derive(Module, Debug)]
struct Slope {
    weight: Param<Tensor<1>>,
    random: Linear,
    square: Linear,
    #[module(skip)]
    settings: Settings,
    #[module(skip)]
    batches: Counter,
    bytes_read: u64,
}

impl Slope {
    fn new(settings: &Settings, device: &Device) -> Self {
        let width = settings.width.unwrap_or(3);
        Self {
            weight: Param::from_tensor(Tensor::zeros([1], device)),
            random: LinearConfig::new(2, 2).init(device).freeze(),
            square: LinearConfig::new(width, width).init(device),
            settings: settings.clone(),
            batches: Counter(0),
            bytes_read: 0,
        }
    }

    fn of_width(width: usize) -> Self {
        Self::new(&Settings { width: Some(width), ..Settings::default() }, &Device::flex())
    }

    fn weight(&self) -> f32 {
        self.weight.val().into_scalar()
    }

    fn checksum(&self) -> Result<u64> {
        Ok(Weights::of(self).checksum()?)
    }

    /// It changes if the layer is transposed.
    fn first_row(&self) -> Tensor<1> {
        self.square.weight.val().narrow(0, 0, 1).square().sum()
    }
}

/// How many bytes this process has read from files.
fn bytes_read() -> Result<u64, Error> {
    let counters = std::fs::read_to_string("/proc/self/io")?;
    let count = counters.lines().find_map(|line| line.strip_prefix("rchar: "));
    count.unwrap_or_default().parse().map_err(Error::failed)
}

impl Task for Slope {
    type Batch = ();

    fn training_step(&mut self, (): (), _: &mut Context) -> Result<Tensor<1>, Error> {
        self.batches.0 += 1;
        Ok(self.weight.val() + self.first_row() * 0.1)
    }

    fn validation_step(&mut self, (): (), context: &mut Context) -> Result<(), Error> {
        let progress = *context.progress();
        context.log("weight", self.weight.val());
        context.log("distance", (self.weight.val() + 4.0).abs());
        context.log("random", self.random.weight.val().sum());
        context.log("first_row", self.first_row());
        context.log("pretrained", f64::from(self.settings.pretrained.unwrap_or(0.0)));
        context.log("batches", self.batches.0 as f64);
        context.log("position", (100 * progress.epoch + progress.global_step) as f64);
        Ok(())
    }

    fn test_step(&mut self, (): (), context: &mut Context) -> Result<(), Error> {
        self.validation_step((), context)
    }

    /// It reports another `pretrained` than the setting of that name.
    fn hyperparameters(&self) -> Value {
        serde_json::json!({ "pretrained": self.settings.pretrained.map(|value| 2.0 * value) })
    }

    fn stateful(&mut self) -> Option<&mut dyn Stateful> {
        Some(&mut self.batches)
    }

    fn configure_optimizers(&self) -> Result<Optimization, Error> {
        Ok(match self.settings.width {
            Some(_) => Optimization::new(AdamW::new(0.01)),
            None => Optimization::new(Optimizer::burn(SgdConfig::new().build(), 1.0)),
        })
    }

    fn setup(&mut self, _: &mut Context) -> Result<(), Error> {
        if let Some(value) = self.settings.pretrained {
            let stored = HashMap::from([(String::new(), TensorData::from([value]))]);
            Weights::load(&mut self.weight, stored)?;
        }
        self.bytes_read = bytes_read()?;
        Ok(())
    }

    fn on_test_start(&mut self, context: &mut Context) -> Result<(), Error> {
        context.log("bytes_loaded", (bytes_read()? - self.bytes_read) as f64);
        Ok(())
    }
}

impl Predict for Slope {
    type Prediction = f32;

    fn predict_step(&mut self, (): (), _: &mut Context) -> Result<f32, Error> {
        Ok(self.weight())
    }
}

/// Fits for four epochs of two steps, and exports the best checkpoint's model.
fn main() -> Result<()> {
    let code = nilas_cli::main(|cli: Cli<Settings>| {
        let settings = &cli.settings;
        let mut saver = ModelCheckpoint::new().dirpath(".").filename("best");
        if let Some(metric) = &settings.monitor {
            saver = saver.monitor(metric);
        }
        let mut builder = Trainer::builder().accelerator(Accelerator::Cpu).max_epochs(4);
        builder = builder.enable_progress_bar(false).enable_model_summary(false);
        if settings.averaging {
            builder = builder.callback(WeightAveraging::ema(0.9));
        }
        let mut trainer =
            cli.trainer(builder.callback(saver.save_weights_only(settings.weights_only)))?;
        let mut task = Slope::new(settings, trainer.device());
        let batches = || FixedBatches::new([((), 1), ((), 1)]);
        let data = Loaders::new().train(batches()).validation(batches());
        let mut data = data.test(batches()).predict(batches());
        match cli.stage {
            Stage::Fit => {
                let best = cli.fit(&mut trainer, &mut task, &mut data)?.best_model_path;
                trainer.load_checkpoint(&mut task, best.expect("a checkpoint"))?;
                trainer.with_whole_model(&task, |task| {
                    export(task, &Names::new(), "export.safetensors")
                })
            }
            Stage::Predict => {
                println!("weight = {}", cli.predict(&mut trainer, &mut task, &mut data)?[0]);
                Ok(())
            }
            _ => cli.run(&mut trainer, &mut task, &mut data),
        }
    });
    std::process::exit(i32::from(code != ExitCode::SUCCESS))
}

/// Runs the program, and returns the numbers that it prints.
fn metrics(line: &str) -> Result<HashMap<String, f32>> {
    let printed = run(program(main).args(line.split(' ')))?.succeeded().stdout;
    let pairs = printed.lines().filter_map(|line| line.split_once(" = "));
    Ok(pairs.filter_map(|(name, value)| Some((name.to_owned(), value.parse().ok()?))).collect())
}

fn opened(path: &str, width: usize) -> Result<Slope> {
    let mut model = Slope::of_width(width);
    Pretrained::open(path)?.load(&mut model, &Names::new())?;
    Ok(model)
}

fn a_checkpoint_replaces_the_weights_that_setup_loads() -> Result<()> {
    assert_eq!(metrics("fit --set pretrained=10")?["weight"], 2.0);
    for command in ["validate", "test", "predict"] {
        assert_eq!(
            metrics(&format!("{command} --ckpt_path best.ckpt"))?["weight"],
            2.0,
            "{command}"
        );
    }
    Ok(())
}

fn a_setting_comes_back_although_the_task_has_a_hyperparameter_of_its_name() -> Result<()> {
    metrics("fit --set pretrained=10")?;
    assert_eq!(Checkpoint::read("best.ckpt")?.hyperparameters()["pretrained"], 20.0);
    assert_eq!(metrics("validate --ckpt_path best.ckpt")?["pretrained"], 10.0);
    Ok(())
}

fn every_loader_gives_the_average_that_was_scored() -> Result<()> {
    let scored = metrics("fit --set averaging=true")?["weight"];
    assert!((scored + 3.3047).abs() < 1e-4, "{scored}");
    assert_eq!(metrics("validate --ckpt_path best.ckpt")?["weight"], scored);
    metrics("join --ckpt_path best.ckpt --output joined.safetensors")?;
    for path in ["best.ckpt", "joined.safetensors", "export.safetensors"] {
        assert_eq!(opened(path, 3)?.weight(), scored, "{path}");
    }
    let checkpoint = Checkpoint::read("best.ckpt")?;
    let mut model =
        checkpoint.load(|settings: Settings| Ok(Slope::new(&settings, &Device::flex())))?;
    assert_eq!(model.weight(), scored);
    checkpoint.load_unaveraged_weights(&mut model)?;
    assert_eq!(model.weight(), -8.0);
    Ok(())
}

fn the_best_checkpoint_is_exported_and_brings_its_state_and_step_back() -> Result<()> {
    for weights_only in [false, true] {
        let fitted =
            metrics(&format!("fit --set monitor=distance --set weights_only={weights_only}"))?;
        assert_eq!([fitted["weight"], fitted["best_model_score"]], [-8.0, 0.0]);
        assert_eq!(opened("export.safetensors", 3)?.weight(), -4.0);
        let found = metrics("validate --ckpt_path best.ckpt")?;
        assert_eq!([found["weight"], found["batches"], found["position"]], [-4.0, 4.0, 104.0]);
        std::fs::remove_file("best.ckpt")?;
    }
    Ok(())
}

fn a_frozen_layer_that_the_trainer_drew_comes_back() -> Result<()> {
    let scored =
        metrics("fit --set trainer.save_frozen_weights=false --set trainer.seed=5")?["random"];
    assert_eq!(metrics("validate --ckpt_path best.ckpt")?["random"], scored);
    assert_eq!(opened("best.ckpt", 3)?.random.weight.val().sum().into_scalar::<f32>(), scored);
    Ok(())
}

fn left_out_weights_must_be_in_the_model_that_opens_a_checkpoint() -> Result<()> {
    let start = Slope::of_width(3);
    export(&start, &Names::new(), "start.safetensors")?;
    let builder = Trainer::builder().accelerator(Accelerator::Cpu).enable_progress_bar(false);
    let mut trainer = builder.save_frozen_weights(false).max_epochs(1).build()?;
    let mut task = Slope::new(&Settings::default(), trainer.device());
    load_lazily(&mut task, "start.safetensors")?;
    let mut batches = FixedBatches::new([((), 1)]);
    let path = trainer.fit(&mut task, &mut batches, ())?.best_model_path.expect("a checkpoint");

    let checkpoint = Pretrained::open(&path)?;
    let outcome = checkpoint.load(&mut Slope::of_width(3), &Names::new());
    assert_fails(outcome, &["leaves out frozen weights", "random.weight"]);
    let mut model = opened("start.safetensors", 3)?;
    checkpoint.load(&mut model, &Names::new())?;
    assert_eq!(model.checksum()?, task.checksum()?);

    assert_fails(trainer.with_checkpoint(path).fit(&mut task, &mut batches, ()), &["set resume"]);
    Ok(())
}

fn a_sharded_fit_exports_and_each_rank_loads_only_its_shard() -> Result<()> {
    const SHARDED: &str = "--set trainer.devices=2 --set trainer.shard_parameters=true";
    let scored =
        metrics(&format!("fit --set width=301 --set averaging=true {SHARDED}"))?["first_row"];
    let exported = opened("export.safetensors", 301)?;
    assert_eq!(exported.checksum()?, opened("best.ckpt", 301)?.checksum()?);
    assert_eq!(exported.first_row().into_scalar::<f32>(), scored);

    // The checkpoint also has the weights that were averaged, and AdamW's two moments.
    let found = metrics(&format!("test --ckpt_path best.ckpt {SHARDED}"))?;
    assert_eq!(found["first_row"], scored);
    let share = found["bytes_loaded"] / (4.0 * 301.0 * 301.0);
    assert!((0.5..0.65).contains(&share), "a rank read {share} of the weights");
    assert_eq!(metrics("test --ckpt_path best.ckpt")?["first_row"], scored);

    std::fs::remove_file("best.ckpt")?;
    let scored = metrics("fit --set width=40")?["first_row"];
    assert_eq!(metrics(&format!("test --ckpt_path best.ckpt {SHARDED}"))?["first_row"], scored);
    Ok(())
}

fn square_layers_load_alike_from_joined_and_exported_files() -> Result<()> {
    metrics("fit")?;
    Checkpoint::join("best.ckpt", "joined.safetensors")?;
    let trained = opened("best.ckpt", 3)?;
    export(&trained, &Names::new().untransposed("square"), "mixed.safetensors")?;
    for path in ["joined.safetensors", "export.safetensors", "mixed.safetensors"] {
        assert_eq!(opened(path, 3)?.checksum()?, trained.checksum()?, "{path}");
        let mut lazy = Slope::of_width(3);
        load_lazily(&mut lazy, path)?;
        assert_eq!(lazy.checksum()?, trained.checksum()?, "{path}");
    }

    // An earlier release's `join` wrote the same tensors, and no record of their layout.
    let tensors = Weights::of(&trained).to_data()?;
    nilas_trainer::core::files::write_tensors("earlier.safetensors".as_ref(), &tensors, &[])?;
    let mut lazy = Slope::of_width(3);
    load_lazily(&mut lazy, "earlier.safetensors")?;
    assert_eq!(lazy.checksum()?, trained.checksum()?);
    assert_fails(opened("earlier.safetensors", 3), &["earlier.safetensors", "join that again"]);
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.program(main);
    suite.test(a_checkpoint_replaces_the_weights_that_setup_loads);
    suite.test(a_setting_comes_back_although_the_task_has_a_hyperparameter_of_its_name);
    suite.test(every_loader_gives_the_average_that_was_scored);
    suite.test(the_best_checkpoint_is_exported_and_brings_its_state_and_step_back);
    suite.test(a_frozen_layer_that_the_trainer_drew_comes_back);
    suite.test(left_out_weights_must_be_in_the_model_that_opens_a_checkpoint);
    suite.test(a_sharded_fit_exports_and_each_rank_loads_only_its_shard);
    suite.test(square_layers_load_alike_from_joined_and_exported_files);
}
