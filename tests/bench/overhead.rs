//! Times the trainer against a hand-written loop, on a model so small that the loop is what shows.
//! With the argument `resume`, times resuming instead. Prints one line of JSON.

use std::cell::Cell;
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

/// From the start of a fit with the default loggers to its first batch, when it resumes at `step`.
fn milliseconds_to_resume(step: u64) -> Result<f64> {
    struct Arrival(Rc<Cell<Instant>>);
    impl<T> Callback<T> for Arrival {
        fn on_train_batch_start(&mut self, _: &mut Context, _: &mut T) -> Result<()> {
            self.0.set(Instant::now());
            Ok(())
        }
    }
    let (folder, mut times) = (tempfile::tempdir()?, Vec::new());
    for _ in 0..ROUNDS {
        let arrival = Rc::new(Cell::new(Instant::now()));
        let builder = Trainer::builder()
            .accelerator(Accelerator::Cpu)
            .max_epochs(1)
            .log_dir(LogDir::exactly(folder.path()));
        let builder = builder.enable_progress_bar(false).enable_model_summary(false);
        let mut trainer =
            builder.callback(Arrival(Rc::clone(&arrival))).callback(Halt(step)).build()?;
        let mut data =
            DataLoader::new(nilas_data::from_fn(2_000_000, |_, rng| Ok([rng.normal(); 8])))
                .shuffle(true)
                .num_workers(1);
        let (mut task, start) = (Small::new(trainer.device()), Instant::now());
        trainer.fit(&mut task, &mut data, ()).map(drop).or_else(|error| {
            if error.to_string().ends_with("halted") { Ok(()) } else { Err(error) }
        })?;
        times.push((arrival.get() - start).as_secs_f64() * 1e3);
    }
    Ok(median(times))
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn main() -> Result<()> {
    if std::env::args().nth(1).as_deref() == Some("resume") {
        let (early, late) = (milliseconds_to_resume(10)?, milliseconds_to_resume(1_000_000)?);
        println!(r#"{{"at_ten_ms": {early:.1}, "at_a_million_ms": {late:.1}}}"#);
        return Ok(());
    }
    let mut trainer =
        Trainer::builder().accelerator(Accelerator::Cpu).max_epochs(1).barebones(true).build()?;
    let device = trainer.device().clone();
    let (x, mut times) = (Seed(0).rng().normal_tensor([8, 8], &device), [Vec::new(), Vec::new()]);
    let new = || Small::new(&device);
    let mut batches = FixedBatches::new(vec![(x.clone(), 8); STEPS]);
    for _ in 0..ROUNDS {
        times[0].push(microseconds_a_step(|| trainer.fit(&mut new(), &mut batches, ()).map(drop))?);
        times[1].push(microseconds_a_step(|| {
            let (mut model, mut optimizer) = (new(), SgdConfig::new().init());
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
