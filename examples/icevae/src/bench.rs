//! `icevae bench`: times the training step as `peers/bench_lightning.py` does.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use burn::module::Module;
use clap::{Args, ValueEnum};
use ndarray::Array4;
use nilas_models::{IceVaeConfig, IceVaeTask, Training};
use nilas_trainer::TrainerBuilder;
use nilas_trainer::core::{Profiler, gpu};
use nilas_trainer::prelude::*;
use serde::Serialize;

const WARM_UP_STEPS: u64 = 12;

#[derive(Args)]
pub struct Flags {
    /// The model and the batch.
    workload: Workload,
    /// By default 32 on a CPU, and 16-mixed on a GPU.
    #[arg(long)]
    precision: Option<PrecisionMode>,
    /// The steps that are timed, after twelve of warm-up.
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    steps: u64,
    /// auto, cpu or cuda.
    #[arg(long, default_value = "auto")]
    accelerator: Accelerator,
    /// Computes some activations twice, which saves memory.
    #[arg(long)]
    recompute: bool,
    /// auto, replay or off.
    #[arg(long, default_value = "auto")]
    compile: Compile,
    /// Prints each kernel's time, which slows the steps down.
    #[arg(long)]
    profile: bool,
    /// Saves a checkpoint in this new folder during the run, and reports how long that held it up.
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// Prints one line of JSON, with the keys of peers/bench_lightning.py.
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Workload {
    /// 127 million parameters, on 1 × 6 × 9 × 448 × 304.
    Full,
    /// 14 million parameters, on 4 × 6 × 5 × 64 × 64.
    Small,
    /// 2.5 million parameters, on 2 × 6 × 5 × 64 × 64.
    Cpu,
}

impl Workload {
    /// The model, the batch size, and a clip's shape.
    fn parts(self) -> (IceVaeConfig, usize, [usize; 4]) {
        let (sizes, batch_size, clip) = match self {
            Self::Full => ((96, 16, 2), 1, [6, 9, 448, 304]),
            Self::Small => ((32, 8, 2), 4, [6, 5, 64, 64]),
            Self::Cpu => ((16, 4, 1), 2, [6, 5, 64, 64]),
        };
        let mut config = IceVaeConfig::default();
        config.in_channels = clip[0];
        config.out_channels = clip[0];
        (config.dim, config.z_dim, config.num_res_blocks) = sizes;
        (config, batch_size, clip)
    }
}

#[derive(Serialize)]
struct Figures {
    workload: Workload,
    peer: &'static str,
    precision: String,
    device: String,
    parameters: usize,
    step_ms: f64,
    min_ms: f64,
    max_ms: f64,
    warm_up_s: f64,
    peak_gib: Option<f64>,
    reserved_gib: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    checkpoint_s: Option<f64>,
}

/// A few random clips, over and over.
struct Repeated {
    clips: [Array4<f32>; 4],
    len: usize,
}

impl Dataset for Repeated {
    type Sample = Array4<f32>;

    fn len(&self) -> usize {
        self.len
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<Array4<f32>> {
        Ok(self.clips[index % self.clips.len()].clone())
    }
}

/// Waits for the device only every `lap` steps, so that it doesn't stall the queue that it measures.
struct Clock {
    launch: Instant,
    lap: u64,
    checkpoint: Option<PathBuf>,
    marks: Rc<RefCell<Vec<Instant>>>,
}

impl<T> Callback<T> for Clock {
    fn changes_task(&self) -> bool {
        false
    }

    fn on_step_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        let step = context.progress().global_step;
        let device = context.device();
        let ends_lap = step.checked_sub(WARM_UP_STEPS).is_some_and(|n| n.is_multiple_of(self.lap));
        if step == 1 || ends_lap {
            gpu::wait(device)?;
        }
        if step == 1 || step == WARM_UP_STEPS {
            tracing::info!("step {step} ended {:.1?} after the start", self.launch.elapsed());
        }
        if step == WARM_UP_STEPS {
            gpu::reset_memory_peak(device)?;
        }
        if ends_lap {
            self.marks.borrow_mut().push(Instant::now());
        }
        if let Some(folder) = self.checkpoint.take_if(|_| step > WARM_UP_STEPS + self.lap) {
            context.request_checkpoint(folder.join("bench.ckpt"));
        }
        Ok(())
    }
}

pub fn bench(flags: &Flags) -> Result<()> {
    let (config, batch_size, shape) = flags.workload.parts();
    let steps = WARM_UP_STEPS + flags.steps;
    let lap = (flags.steps / 5).max(1);
    let marks = Rc::default();
    let builder = Trainer::builder()
        .accelerator(flags.accelerator)
        .devices(1)
        .max_steps(steps)
        .compile(flags.compile)
        .callback(Clock {
            launch: Instant::now(),
            lap,
            checkpoint: flags.checkpoint.clone(),
            marks: Rc::clone(&marks),
        })
        .enable_logging(false)
        .enable_checkpointing(false)
        .enable_progress_bar(false)
        .enable_model_summary(false);
    let builder = flags
        .checkpoint
        .iter()
        .fold(builder, |builder, folder| builder.default_root_dir(folder).resume(Resume::Never));
    let profiler = flags.profile.then(Profiler::new);
    let builder = profiler.iter().cloned().fold(builder, TrainerBuilder::callback);
    let on_gpu = builder.uses_gpus()?;
    let precision = flags.precision.unwrap_or(crate::train::usual_precision(on_gpu));
    let mut trainer = builder.precision(precision).build()?;

    let mut rng = Seed(0).rng();
    let clips = std::array::from_fn(|_| Array4::from_shape_simple_fn(shape, || rng.uniform()));
    let mut loader = DataLoader::new(Repeated { clips, len: steps as usize * batch_size })
        .batch_size(batch_size)
        .num_workers(if on_gpu { 2 } else { 0 })
        .pin_memory(on_gpu);
    let mut task = IceVaeTask::new(
        config.init(Seed(0), trainer.device())?.recompute(flags.recompute),
        Training::default(),
    )?
    // The peers minimize the absolute error from the first step.
    .with_squared_error_steps(0)
    .with_device_noise(flags.compile == Compile::Replay);
    let start = Instant::now();
    trainer.fit(&mut task, &mut loader, ())?;

    if let Some(profiler) = profiler {
        crate::print(format!("{:#}", profiler.profile()));
    }
    let marks = marks.borrow();
    let memory = gpu::memory(trainer.device())?;
    let lap_ms = |pair: &[Instant]| (pair[1] - pair[0]).as_secs_f64() * 1e3 / lap as f64;
    let mut laps: Vec<_> = marks.windows(2).map(lap_ms).collect();
    laps.sort_by(f64::total_cmp);
    let round = |value: f64| (value * 100.0).round() / 100.0;
    let gibibytes = |bytes: u64| round(bytes as f64 / f64::from(1 << 30));
    let figures = Figures {
        workload: flags.workload,
        peer: "nilas",
        precision: precision.to_string(),
        device: if on_gpu { gpu::describe(0)?.name } else { "cpu".into() },
        parameters: task.num_params(),
        step_ms: round((laps[(laps.len() - 1) / 2] + laps[laps.len() / 2]) / 2.0),
        min_ms: round(laps[0]),
        max_ms: round(laps[laps.len() - 1]),
        warm_up_s: round((marks[0] - start).as_secs_f64()),
        peak_gib: memory.map(|memory| gibibytes(memory.peak)),
        reserved_gib: memory.map(|memory| gibibytes(memory.reserved)),
        // All that any lap took beyond the quickest, so that the writing's own toll counts too.
        checkpoint_s: flags
            .checkpoint
            .as_ref()
            .map(|_| round(laps.iter().map(|ms| ms - laps[0]).sum::<f64>() * lap as f64 / 1e3)),
    };
    crate::print(if flags.json { serde_json::to_string(&figures)? } else { figures.sentence() });
    Ok(())
}

impl Figures {
    fn sentence(&self) -> String {
        let Self { step_ms, min_ms, max_ms, precision, device, warm_up_s, .. } = self;
        let held =
            self.checkpoint_s.map_or(String::new(), |time| format!("; a checkpoint cost {time} s"));
        let memory = self.peak_gib.map_or(String::new(), |peak| format!(", at most {peak} GiB"));
        format!(
            "{step_ms} ms a step ({min_ms} to {max_ms}) in {precision} on {device}{memory}, after \
             {warm_up_s} s of warm-up{held}"
        )
    }
}
