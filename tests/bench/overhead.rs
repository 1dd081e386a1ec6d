//! Times the trainer against a hand-written loop, on a model so small that the loop is what shows.
//! With the argument `resume`, `all-reduce`, `overlap` or `sea-ice`, times that instead.
//! Prints one line of JSON.

mod overlap;
mod sea_ice;

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use burn::nn::{Linear, LinearConfig};
use burn::optim::{GradientsParams, SgdConfig};
use burn::prelude::*;
use nilas_core::FixedBatches;
use nilas_trainer::prelude::*;

const STEPS: usize = 5000;
const ROUNDS: usize = 9;

#[derive(Module, Debug)]
struct Small {
    layers: [Linear; 2],
}

impl Small {
    fn new(device: &Device) -> Self {
        Self { layers: [8, 8].map(|width| LinearConfig::new(width, width).init(device)) }
    }

    fn loss(&self, x: Tensor<2>) -> Tensor<1> {
        (self.layers[1].forward(self.layers[0].forward(x.clone()).tanh()) - x).square().mean()
    }
}

impl Task for Small {
    type Batch = Tensor<2>;

    fn training_step(&mut self, x: Tensor<2>, context: &mut Context) -> Result<Tensor<1>> {
        let loss = self.loss(x);
        context.log("loss", &loss);
        Ok(loss)
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        Ok(Optimization::new(Optimizer::burn(SgdConfig::new().build(), 0.01)))
    }
}

fn microseconds_a_step(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64() * 1e6 / STEPS as f64)
}

/// Ends the run with an error when it starts the step of this number.
struct Halt(u64);

impl<T> Callback<T> for Halt {
    fn on_train_batch_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        match self.0 - context.progress().global_step {
            0 => return Err(Error::failed("halted")),
            1 => context.request_checkpoint(context.log_dir().join("halt.ckpt")),
            _ => {}
        }
        Ok(())
    }
}

/// Notes when a batch last started.
struct Arrival(Rc<Cell<Instant>>);

impl<T> Callback<T> for Arrival {
    fn on_train_batch_start(&mut self, _: &mut Context, _: &mut T) -> Result<()> {
        self.0.set(Instant::now());
        Ok(())
    }
}

/// From the start of a fit with the default loggers to its batch at `step`. The first call for a
/// folder trains up to there, and later ones resume.
fn milliseconds_to_reach(step: u64, folder: &Path) -> Result<f64> {
    let arrival = Rc::new(Cell::new(Instant::now()));
    let mut trainer = Trainer::builder()
        .accelerator(Accelerator::Cpu)
        .max_epochs(1)
        .log_dir(LogDir::exactly(folder.join(step.to_string())))
        .enable_progress_bar(false)
        .enable_model_summary(false)
        .callback(Arrival(Rc::clone(&arrival)))
        .callback(Halt(step))
        .build()?;
    let samples = nilas_data::from_fn(2_000_000, |_, rng| Ok([rng.normal(); 8]));
    let mut data = DataLoader::new(samples).shuffle(true).num_workers(1);
    let mut task = Small::new(trainer.device());
    let start = Instant::now();
    match trainer.fit(&mut task, &mut data, ()) {
        Err(error) if !error.to_string().ends_with("halted") => Err(error),
        _ => Ok((arrival.get() - start).as_secs_f64() * 1e3),
    }
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// Of 100 MB between two ranks, as `peers/bench_gloo.py` does.
fn time_all_reduce() -> Result<()> {
    const ROUNDS: i32 = 21;
    let group = nilas_distributed::Job::cpu(2).launch()?;
    let mut values = Tensor::<1>::ones([25_000_000], group.device());
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        group.barrier()?;
        let start = Instant::now();
        values = group.all_reduce(values)?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    assert_eq!(values.min().into_scalar::<f32>(), 2f32.powi(ROUNDS));
    if group.rank() == 0 {
        println!(r#"{{"all_reduce_ms": {:.1}}}"#, median(times));
    }
    Ok(())
}

fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("all-reduce") => time_all_reduce(),
        Some("overlap") => overlap::time(),
        Some("resume") => time_resuming(),
        Some("sea-ice") => sea_ice::time(),
        _ => time_a_step(),
    }
}

fn time_resuming() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut times = [Vec::new(), Vec::new()];
    // By turns, so that the machine's changes of pace fall on both.
    for _ in 0..5 * ROUNDS {
        for (step, times) in [10, 1_000_000].into_iter().zip(&mut times) {
            times.push(milliseconds_to_reach(step, folder.path())?);
        }
    }
    let [early, late] = times.map(median);
    println!(r#"{{"at_ten_ms": {early:.1}, "at_a_million_ms": {late:.1}}}"#);
    Ok(())
}

fn time_a_step() -> Result<()> {
    let mut trainer =
        Trainer::builder().accelerator(Accelerator::Cpu).max_epochs(1).barebones(true).build()?;
    let device = trainer.device().clone();
    let x = Seed(0).rng().normal_tensor([8, 8], &device);
    let mut times = [Vec::new(), Vec::new()];
    let new = || Small::new(&device);
    let mut batches = FixedBatches::new(vec![(x.clone(), 8); STEPS]);
    for _ in 0..ROUNDS {
        times[0].push(microseconds_a_step(|| trainer.fit(&mut new(), &mut batches, ()).map(drop))?);
        times[1].push(microseconds_a_step(|| {
            let mut model = new();
            let mut optimizer = SgdConfig::new().init();
            for _ in 0..STEPS {
                let loss = model.loss(x.clone());
                let gradients = GradientsParams::from_grads(loss.backward(), &model);
                model = optimizer.step(0.01, model, gradients);
                std::hint::black_box(loss.into_scalar::<f32>());
            }
            Ok(())
        })?);
    }
    let [trainer, by_hand] = times.map(median);
    println!(r#"{{"trainer_us": {trainer:.1}, "by_hand_us": {by_hand:.1}}}"#);
    Ok(())
}
