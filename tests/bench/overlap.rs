//! Times `full` as one of several ranks on a network that takes no time, and notes when its gradients leave.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use nilas_core::{FixedBatches, Runner, gpu};
use nilas_models::{IceVaeConfig, IceVaeTask, Training};
use nilas_trainer::prelude::*;

const WARM_UP: u64 = 12;
const TIMED: u64 = 30;

/// Times some steps, and then has the departures of one more noted.
struct Clock {
    start: Instant,
    notes: Arc<AtomicBool>,
}

impl<T> Callback<T> for Clock {
    fn changes_task(&self) -> bool {
        false
    }

    fn on_step_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        let step = context.progress().global_step;
        if step == WARM_UP || step == WARM_UP + TIMED {
            gpu::wait(context.device())?;
            let lap = std::mem::replace(&mut self.start, Instant::now()).elapsed();
            if step > WARM_UP {
                print!(r#"{{"step_ms": {:.1}, "#, lap.as_secs_f64() * 1e3 / TIMED as f64);
                self.notes.store(true, Relaxed);
            }
        }
        Ok(())
    }
}

pub fn time() -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    let notes = Arc::new(AtomicBool::new(false));
    let departures = Arc::new(Mutex::new(Vec::new()));
    let mut runner = Runner::new(&device);
    runner.callbacks.push(Box::new(Clock { start: Instant::now(), notes: Arc::clone(&notes) }));
    let noted = Arc::clone(&departures);
    runner.ranks = nilas_tests::mirrored(move |values| {
        if notes.load(Relaxed) {
            gpu::wait(&values[0].device())?;
            let bytes: usize = values.iter().map(|part| part.dims()[0] * part.dtype().size()).sum();
            noted.lock().unwrap().push((bytes as f64 / 1e6, Instant::now()));
        }
        Ok(())
    });
    let mode = PrecisionMode::F16Mixed;
    runner.precision = mode.build();
    runner.options.max_epochs = Some(1);

    let mut config = IceVaeConfig::default();
    config.in_channels = 6;
    config.out_channels = 6;
    config.dim = 96;
    config.z_dim = 16;
    config.num_res_blocks = 2;
    let mut task = IceVaeTask::new(config.init(Seed(0), &device)?, Training::default())?
        .with_squared_error_steps(0);
    let clip = Seed(0).rng().normal_tensor([1, 6, 9, 448, 304], &device) * 0.1 + 0.5;
    let batches = vec![(clip, 1); 2 * (WARM_UP + TIMED + 1) as usize];
    runner.fit(&mut task, &mut FixedBatches::new(batches), ())?;

    let departures = departures.lock().unwrap();
    let last = departures.iter().map(|(_, when)| *when).max().unwrap_or_else(Instant::now);
    let row = |(megabytes, when): &(f64, Instant)| [*megabytes, (last - *when).as_secs_f64() * 1e3];
    let rows: Vec<_> = departures.iter().map(row).collect();
    println!(r#""megabytes_and_ms_before_the_last": {rows:.1?}}}"#);
    Ok(())
}
