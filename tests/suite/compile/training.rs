//! A trainer's compiled and replayed steps on a GPU.

use burn::nn::{Dropout, DropoutConfig};
use burn::prelude::*;
use ndarray::{Array1, Array3};
use nilas_core::{Compile, OneCycle, Profiler, compile};
use nilas_data::from_fn;
use nilas_precision::LossScaler;
use nilas_tests::{Need, Place, Suite, assert_fails, program, run};
use nilas_trainer::TrainerBuilder;
use nilas_trainer::prelude::*;

use super::models::{Gpt, Model, Residual, WORDS};
use crate::support::{all_weights, assert_close, quiet, values, variable};

type Outcome<T = ()> = nilas_tests::Result<T>;

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Gpu], a_gpt_learns_alike_in_all_three_modes);
    suite.test_with(&[Need::Gpu], a_resnet_learns_alike_in_all_three_modes);
    suite.test_with(&[Need::Gpu], deterministic_steps_repeat_to_the_bit_and_so_do_their_replays);
    suite.test_with(&[Need::Gpu], replays_follow_the_loss_scale);
    suite.test_with(&[Need::Gpu], the_device_chooses_the_loss_scale_that_the_host_would);
    suite.test_with(&[Need::Gpu], a_step_that_reads_the_host_or_the_counters_is_not_replayed);
    suite.test_with(&[Need::Gpu], two_ranks_give_what_one_gives_with_twice_the_accumulation);
    suite.test_with(&[Need::Gpu], a_replayed_run_resumes);
    suite.test_with(&[Need::Gpu], a_failed_compile_warns_once_and_leaves_the_step_to_burn);
    suite.test_with(&[Need::Gpu], the_profiler_reports_only_training_steps);
    suite.program(print_what_a_run_changes);
    suite.program(print_the_loss_of_a_short_run);
    suite.test_with(&[Need::WholeGpu], a_step_too_large_for_the_gpu_is_a_clear_error);
}

const MODES: [Compile; 3] = [Compile::Off, Compile::Auto, Compile::Replay];

type Texts = (Tensor<2, Int>, Tensor<2, Int>);

#[derive(Module, Debug)]
struct Reader {
    gpt: Gpt,
    /// Makes the gradient large enough to be sent in several buckets.
    wide: Vec<burn::nn::Linear>,
}

impl Reader {
    fn new(wide_layers: usize, device: &Device) -> Self {
        let cpu = Device::flex().autodiff();
        cpu.seed(0);
        let layers = [[WORDS, 4096], [4096, WORDS]].into_iter().cycle().take(wide_layers);
        let wide =
            layers.map(|[from, to]| burn::nn::LinearConfig::new(from, to).init(&cpu)).collect();
        Self { gpt: Gpt::new(&cpu), wide }.fork(device)
    }

    fn loss(&self, (words, next): Texts) -> Tensor<1> {
        let logits = self.wide.iter().fold(self.gpt.logits(words), |x, layer| layer.forward(x));
        loss::cross_entropy(logits, next.flatten(0, 1))
    }
}

impl Task for Reader {
    type Batch = Texts;

    fn training_step(&mut self, batch: Texts, _: &mut Context) -> Result<Tensor<1>> {
        Ok(self.loss(batch))
    }

    fn validation_step(&mut self, batch: Texts, context: &mut Context) -> Result<()> {
        context.log("val_loss", self.loss(batch));
        Ok(())
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        Ok(Optimization::new(AdamW::new(if self.wide.is_empty() { 3e-3 } else { 1e-4 })))
    }
}

/// Each text has three words of its own, so only attention can predict them.
fn texts(count: usize) -> DataLoader<impl Dataset<Sample = (Array1<i64>, Array1<i64>)>> {
    let sample = |_, rng: &mut Rng| {
        let own = [(); 3].map(|()| rng.below(WORDS) as i64);
        let text: Vec<_> = (0..49).map(|_| own[rng.below(3)]).collect();
        Ok((Array1::from(text[..48].to_vec()), Array1::from(text[1..].to_vec())))
    };
    DataLoader::new(from_fn(count, sample)).batch_size(32)
}

type Pictures = (Tensor<4>, Tensor<1, Int>);
type Quirk = fn(Tensor<1>, &mut Context) -> Tensor<1>;

#[derive(Module, Debug)]
struct Viewer {
    dropout: Dropout,
    network: Residual,
    /// Changes the loss.
    #[module(skip)]
    quirk: Quirk,
}

impl Viewer {
    fn new(dropout: f64, device: &Device) -> Self {
        let cpu = Device::flex().autodiff();
        cpu.seed(0);
        let network = Residual::new(&cpu).fork(device);
        Self { dropout: DropoutConfig::new(dropout).init(), network, quirk: |loss, _| loss }
    }

    fn loss(&self, (pictures, kinds): Pictures) -> Tensor<1> {
        loss::cross_entropy(self.network.logits(self.dropout.forward(pictures)), kinds)
    }
}

impl Task for Viewer {
    type Batch = Pictures;

    fn training_step(&mut self, batch: Pictures, context: &mut Context) -> Result<Tensor<1>> {
        context.log("kind", batch.1.clone().float().mean()).on_epoch(true);
        let loss = (self.quirk)(self.loss(batch), context);
        context.log("loss", &loss);
        Ok(loss)
    }

    fn validation_step(&mut self, batch: Pictures, context: &mut Context) -> Result<()> {
        context.log("val_loss", self.loss(batch));
        Ok(())
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        Ok(Optimization::new(AdamW::new(1e-2)).schedule(OneCycle::new(1e-2)))
    }
}

/// Noisy stripes in one of four directions. One label in five is random.
fn stripes(count: usize) -> DataLoader<impl Dataset<Sample = (Array3<f32>, i64)>> {
    let sample = |_, rng: &mut Rng| {
        let kind = rng.below(4);
        let (sine, cosine) = (kind as f32 * std::f32::consts::FRAC_PI_4).sin_cos();
        let phase = 6.3 * rng.uniform();
        let picture = Array3::from_shape_fn([3, 16, 16], |(_, y, x)| {
            (x as f32 * cosine + y as f32 * sine + phase).sin() + rng.normal()
        });
        Ok((picture, if rng.below(5) == 0 { rng.below(4) } else { kind } as i64))
    };
    DataLoader::new(from_fn(count, sample)).batch_size(32)
}

fn trainer<T: Task>(mode: Compile) -> TrainerBuilder<T> {
    quiet(Place::Gpu, 1).compile(mode).precision(PrecisionMode::Bf16Mixed).num_sanity_val_steps(0)
}

/// `fit` gives the validation loss, which starts at about `ln(WORDS)`, or 3.2.
fn assert_learns_alike<T: Task>(
    most: f64,
    fit: impl Fn(&mut Trainer<T>) -> Result<f64>,
) -> Outcome {
    let mut losses = Vec::new();
    for mode in MODES {
        let mut trainer = trainer(mode).max_epochs(1).build()?;
        compile::start_report(trainer.device(), false);
        losses.push(fit(&mut trainer)?);
        let report = compile::report(trainer.device());
        assert_eq!(
            [report.steps > 0, report.replays > 100],
            [mode != Compile::Off, mode == Compile::Replay],
            "{report}"
        );
        assert!(report.breaks.is_empty() && report.fallbacks.is_empty(), "{report}");
    }
    println!("{losses:?}");
    assert!(
        losses.iter().all(|&loss| loss < most && (loss / losses[0] - 1.0).abs() < 0.03),
        "{losses:?}"
    );
    Ok(())
}

fn a_gpt_learns_alike_in_all_three_modes() -> Outcome {
    assert_learns_alike(1.6, |trainer| {
        let mut task = Reader::new(0, trainer.device());
        Ok(trainer.fit(&mut task, &mut texts(200 * 32), &mut texts(512))?.metrics["val_loss"])
    })
}

fn a_resnet_learns_alike_in_all_three_modes() -> Outcome {
    assert_learns_alike(0.8, |trainer| {
        let mut task = Viewer::new(0.0, trainer.device());
        Ok(trainer.fit(&mut task, &mut stripes(200 * 32), &mut stripes(512))?.metrics["val_loss"])
    })
}

fn the_profiler_reports_only_training_steps() -> Outcome {
    let counts = |validates: bool| -> Outcome<_> {
        let profiler = Profiler::new();
        let builder = trainer(Compile::Auto).num_sanity_val_steps(2).callback(profiler.clone());
        let mut trainer = builder.max_epochs(3).build()?;
        let mut task = Viewer::new(0.0, trainer.device());
        if validates {
            trainer.fit(&mut task, &mut stripes(4 * 32), &mut stripes(5 * 32))?;
        } else {
            trainer.fit(&mut task, &mut stripes(4 * 32), ())?;
        }
        let report = profiler.profile().compiled().clone();
        // A model this small is far from any limit of the hardware.
        for (name, (_, time)) in &report.kernels {
            let [moving, computing] = report.least_seconds[name];
            assert!(moving > 0.0 && moving.max(computing) <= time.as_secs_f64() + 1e-6, "{report}");
        }
        Ok((report.steps, report.kernels.values().map(|(calls, _)| calls).sum::<u64>()))
    };
    let (steps, calls) = counts(true)?;
    assert!(steps == 3 * 4 - 1 && calls > 0, "{steps} steps, {calls} calls");
    assert_eq!((steps, calls), counts(false)?);
    Ok(())
}

/// The weights and the logged values after two epochs whose last batches are short, and the replays.
fn short_run(builder: TrainerBuilder<Viewer>, quirk: Quirk) -> Outcome<(Vec<f32>, u64)> {
    let mut trainer = builder.deterministic(true).max_epochs(2).log_every_n_steps(1).build()?;
    compile::start_report(trainer.device(), false);
    let mut task = Viewer { quirk, ..Viewer::new(0.1, trainer.device()) };
    let metrics = trainer.fit(&mut task, &mut stripes(23 * 32 + 7), &mut stripes(64))?.metrics;
    let logged = ["loss", "kind_epoch", "val_loss"].map(|name| metrics[name] as f32);
    Ok(([all_weights(&task), logged.into()].concat(), compile::report(trainer.device()).replays))
}

const PLAIN: Quirk = |loss, _| loss;

fn deterministic_steps_repeat_to_the_bit_and_so_do_their_replays() -> Outcome {
    let at = |mode| short_run(trainer(mode).accumulate_grad_batches(2), PLAIN);
    let (expected, _) = at(Compile::Auto)?;
    assert_close("a second run", &at(Compile::Auto)?.0, &expected, 0.0);
    let (found, replays) = at(Compile::Replay)?;
    assert!(replays > 20, "{replays} replays");
    assert_close("a replayed run", &found, &expected, 0.0);
    Ok(())
}

fn replays_follow_the_loss_scale() -> Outcome {
    // It grows until it overflows, so some updates are skipped.
    let scaler = || LossScaler::new().init_scale(4096.0).growth_interval(2);
    let at = |mode| {
        short_run(trainer(mode).precision(PrecisionMode::F16Mixed).loss_scaler(scaler()), PLAIN)
    };
    let (found, replays) = at(Compile::Replay)?;
    assert!(replays > 20, "{replays} replays");
    assert_close("a replayed run", &found, &at(Compile::Auto)?.0, 1e-2);
    Ok(())
}

fn the_device_chooses_the_loss_scale_that_the_host_would() -> Outcome {
    /// It makes the host wait for each update.
    struct Listener;
    impl<T> Callback<T> for Listener {
        fn on_update_applied(&mut self, _: &mut Context, _: &mut T) -> Result<()> {
            Ok(())
        }
    }
    let fit = |builder: TrainerBuilder<Reader>| -> Outcome<_> {
        let scaler = LossScaler::new().init_scale(4096.0).growth_interval(2);
        let builder = builder.precision(PrecisionMode::F16Mixed).loss_scaler(scaler);
        let mut trainer = builder.deterministic(true).max_epochs(1).build()?;
        let mut task = Reader::new(0, trainer.device());
        let report = trainer.fit(&mut task, &mut texts(40 * 32), ())?;
        Ok((all_weights(&task), report.progress.skipped_updates))
    };
    let (expected, skipped) = fit(trainer(Compile::Auto).callback(Listener))?;
    assert!((3..20).contains(&skipped), "{skipped} were skipped");
    for mode in [Compile::Auto, Compile::Replay] {
        let (weights, own_skipped) = fit(trainer(mode))?;
        assert_eq!(own_skipped, skipped, "{mode:?}");
        assert_close(&format!("{mode:?}"), &weights, &expected, 0.0);
    }
    Ok(())
}

fn a_step_that_reads_the_host_or_the_counters_is_not_replayed() -> Outcome {
    let quirks: [Quirk; 2] = [
        |loss, _| loss.clone() * values(loss)[0].round().max(1.0),
        |loss, context| loss * if context.progress().epoch == 0 { 1.0 } else { 0.5 },
    ];
    for quirk in quirks {
        let (found, replays) = short_run(trainer(Compile::Replay), quirk)?;
        assert_eq!(replays, 0);
        assert_close("the run", &found, &short_run(trainer(Compile::Auto), quirk)?.0, 1e-2);
    }
    Ok(())
}

fn print_what_a_run_changes() -> Outcome {
    let ranks = variable("RANKS", 1);
    let mode = if variable("REPLAYS", false) { Compile::Replay } else { Compile::Auto };
    let builder =
        quiet(Place::Gpu, ranks).compile(mode).tf32(false).accumulate_grad_batches(4 / ranks);
    let mut trainer = builder.max_epochs(1).build()?;
    let mut task = Reader::new(6, trainer.device());
    let before = all_weights(&task);
    // In the last step, one rank has no batch.
    let report = trainer.fit(&mut task, &mut texts(41 * 32), ())?;
    assert!(ranks == 1 || report.agreed_checksum.is_some());
    let report = compile::report(trainer.device());
    assert!(
        report.breaks.is_empty() && (report.replays > 0) == (mode == Compile::Replay),
        "{report}"
    );
    if trainer.rank() == 0 {
        let changes: Vec<_> =
            all_weights(&task).iter().zip(before).map(|(after, before)| after - before).collect();
        println!("{}", serde_json::to_string(&changes)?);
    }
    Ok(())
}

fn two_ranks_give_what_one_gives_with_twice_the_accumulation() -> Outcome {
    let changes = |ranks: &str, replays: &str| -> Outcome<Vec<f32>> {
        let outcome =
            run(program(print_what_a_run_changes).envs([("RANKS", ranks), ("REPLAYS", replays)]))?;
        Ok(serde_json::from_str(&outcome.succeeded().stdout)?)
    };
    let expected = changes("1", "false")?;
    assert_close("compiled steps", &changes("2", "false")?, &expected, 1e-2);
    assert_close("replayed steps", &changes("2", "true")?, &expected, 1e-2);
    Ok(())
}

fn a_replayed_run_resumes() -> Outcome {
    let fit = |folder: &str, stops: bool| -> Outcome<(Vec<f32>, u64)> {
        let builder = trainer(Compile::Replay).enable_checkpointing(true).default_root_dir(folder);
        let mut trainer =
            builder.deterministic(true).max_steps(if stops { 11 } else { 30 }).build()?;
        let mut task = Reader::new(0, trainer.device());
        compile::start_report(trainer.device(), false);
        trainer.fit(&mut task, &mut texts(40 * 32), ())?;
        Ok((all_weights(&task), compile::report(trainer.device()).steps))
    };
    let (expected, _) = fit("unbroken", false)?;
    fit("resumed", true)?;
    let (found, steps) = fit("resumed", false)?;
    // Each fit first tries its step twice, to tell its run from others.
    assert_eq!(steps, 19 + 2);
    assert_close("the weights", &found, &expected, 0.0);
    Ok(())
}

fn print_the_loss_of_a_short_run() -> Outcome {
    let mut trainer = quiet(Place::Gpu, 1).max_epochs(1).build()?;
    let mut task = Reader::new(0, trainer.device());
    print!("{}", trainer.fit(&mut task, &mut texts(5 * 32), &mut texts(32))?.metrics["val_loss"]);
    Ok(())
}

fn a_failed_compile_warns_once_and_leaves_the_step_to_burn() -> Outcome {
    let compiled = run(&mut program(print_the_loss_of_a_short_run))?.succeeded();
    let failed =
        run(program(print_the_loss_of_a_short_run).env("NILAS_CUBLAS_LIBRARY", "missing.so"))?
            .succeeded();
    assert_eq!(
        [&compiled, &failed].map(|outcome| outcome.stderr.matches("can't be compiled").count()),
        [0, 1]
    );
    assert!(failed.stderr.contains("missing.so"), "{}", failed.stderr);
    assert_close("the loss", &[failed.stdout.parse()?], &[compiled.stdout.parse()?], 1e-2);
    Ok(())
}

fn a_step_too_large_for_the_gpu_is_a_clear_error() -> Outcome {
    // Each layer keeps 4 GiB for the backward pass.
    let greedy: Quirk = |loss, context| {
        let weight = loss.reshape([1, 1]).expand([64, 64]);
        let start = Tensor::<2>::ones([1 << 24, 64], context.device());
        (0..100).fold(start, |x, _| x.matmul(weight.clone()).tanh()).mean()
    };
    assert_fails(
        short_run(trainer(Compile::Auto).precision(PrecisionMode::F32), greedy),
        &["ran out of memory", "smaller batch"],
    );
    assert!(short_run(trainer(Compile::Auto), PLAIN)?.0.iter().all(|value| value.is_finite()));
    Ok(())
}
