//! The invariants of `docs/architecture.md` that concern ranks and the step.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::Tensor;
use nilas_core::{
    BatchSource, Checkpoint, FitReport, FixedBatches, OneCycle, Optimization, Optimizer, Reduction,
    Rng, Runner, Seed, Share,
};
use nilas_data::{DataLoader, Dataset};
use nilas_distributed::Job;
use nilas_precision::{LossScaler, PrecisionMode};
use nilas_tests::{Place, Result, Suite, program, run};

use crate::support::{all_weights, assert_close, quiet, values};
use crate::toy::{Points, RATE, Toy, loader, script};

pub fn register(suite: &mut Suite) {
    suite.test(ranks_are_executed_afresh_and_workers_are_lasting_threads);
    suite.on_each_device(three_ranks_give_what_one_gives_with_thrice_the_accumulation);
    suite.test(a_step_unscales_then_clips_then_updates_by_sample_count);
    suite.on_each_device(ranks_may_log_stop_and_save_differently);
    suite.test(validation_counts_each_sample_once);
    suite.program(validate_21_samples);
}

fn ranks_are_executed_afresh_and_workers_are_lasting_threads() -> Result<()> {
    struct Witness(Arc<Mutex<HashSet<(u32, std::thread::ThreadId)>>>);
    impl Dataset for Witness {
        type Sample = f32;
        fn len(&self) -> usize {
            12
        }
        fn get(&self, _: usize, _: &mut Rng) -> nilas_core::Result<f32> {
            self.0.lock().unwrap().insert((std::process::id(), std::thread::current().id()));
            Ok(0.0)
        }
    }
    // A forked rank would inherit the launcher's value.
    let before_launch = std::process::id();
    let group = Job::cpu(2).launch()?;
    assert_eq!(before_launch, std::process::id());
    let ids = group.all_gather_object(before_launch)?;
    assert_ne!(ids[0], ids[1]);

    let seen = Arc::new(Mutex::default());
    let mut loader = DataLoader::new(Witness(Arc::clone(&seen))).num_workers(3);
    for epoch in 0..20 {
        assert_eq!(loader.batches(&Share::new(Seed(0), epoch, group.device()))?.count(), 12);
    }
    let seen = seen.lock().unwrap();
    assert!((1..=3).contains(&seen.len()), "{seen:?}");
    let own = std::thread::current().id();
    assert!(seen.iter().all(|&(process, thread)| process == before_launch && thread != own));
    Ok(())
}

fn three_ranks_give_what_one_gives_with_thrice_the_accumulation(place: Place) -> Result<()> {
    let mut trainer =
        quiet(place, 3).seed(Seed(9)).max_epochs(3).accumulate_grad_batches(2).build()?;
    let device = trainer.device().clone();
    let new = || Toy { noise: 0.3, schedule: Some(OneCycle::new(RATE)), ..Toy::new(&device) };
    // Eight batches, the last short: in each epoch's second update, one rank has none.
    let data = |workers| loader(30, 4).shuffle(true).num_workers(workers);
    let mut together = new();
    let mut alone = new();
    // Rank 0's weights are the ones that count.
    together.out = together.out.map(|out| (out + trainer.rank() as f32).detach().require_grad());
    let report = trainer.fit(&mut together, &mut data(2), ())?;

    let mut runner = Runner::new(&device);
    let options = &mut runner.options;
    options.seed = Seed(9);
    options.max_epochs = Some(3);
    options.accumulate_grad_batches = 6;
    let expected = runner.fit(&mut alone, &mut data(0), ())?;
    assert!(report.agreed_checksum.is_some());
    for progress in [report.progress, expected.progress] {
        assert_eq!((progress.applied_updates, progress.samples), (6, 90));
    }
    assert_ne!(all_weights(&alone), all_weights(&new()));
    assert_close("the weights", &all_weights(&together), &all_weights(&alone), 1e-5);
    assert!((report.metrics["loss"] - expected.metrics["loss"]).abs() < 1e-5);
    Ok(())
}

/// With SGD, since Adam's updates hardly depend on the gradient's scale. Only an update that isn't
/// clipped shows a wrong unscaling.
fn a_step_unscales_then_clips_then_updates_by_sample_count() -> Result<()> {
    const MAX_NORM: f32 = 4.5;
    let mut trainer = quiet(Place::Cpu, 1)
        .precision(PrecisionMode::F16Mixed)
        .loss_scaler(LossScaler::new().init_scale(256.0))
        .max_epochs(2)
        .accumulate_grad_batches(4)
        .gradient_clip_val(f64::from(MAX_NORM))
        .build()?;
    let device = trainer.device().clone();
    let (inputs, targets, _) =
        loader(55, 55).batches(&Share::new(Seed(0), 0, &device))?.next().unwrap()?.data.unwrap();
    let part = |start, len| {
        let targets = targets.clone().narrow(0, start, len);
        (inputs.clone().narrow(0, start, len), targets.clone(), targets)
    };
    // Ten batches of 1 to 10 samples make updates of 10, 26 and 19.
    let batches = (1..=10).map(|len| (part(len * (len - 1) / 2, len), len));
    let mut task = Toy::new(&device)
        .optimized_by(|| Optimization::new(Optimizer::burn(SgdConfig::new().build(), 0.05)));
    let report = trainer.fit(&mut task, &mut FixedBatches::new(batches), ())?;
    assert_eq!(report.progress.applied_updates, 6);

    let mut expected = Toy::new(&device);
    let mut norms = Vec::new();
    let mut optimizer = SgdConfig::new().init();
    for (start, len) in [(0, 10), (10, 26), (36, 19)].repeat(2) {
        let (inputs, targets, _) = part(start, len);
        let gradients = expected.loss(inputs, targets).backward();
        let parts = [&expected.hidden, &expected.out]
            .map(|weight| (weight.id, weight.grad(&gradients).unwrap()));
        let norm = parts
            .iter()
            .flat_map(|(_, part)| values(part.clone()))
            .map(|x| x * x)
            .sum::<f32>()
            .sqrt();
        let mut clipped = GradientsParams::new();
        for (id, part) in parts {
            clipped.register::<2>(id, part * (MAX_NORM / norm).min(1.0));
        }
        expected = optimizer.step(0.05, expected, clipped);
        norms.push(norm);
    }
    assert!(norms.iter().any(|&norm| norm > 1.3 * MAX_NORM), "nothing was clipped: {norms:?}");
    assert!(norms.iter().any(|&norm| norm < 0.8 * MAX_NORM), "all was clipped: {norms:?}");
    let moved = |task: &Toy| -> Vec<f32> {
        all_weights(task)
            .iter()
            .zip(all_weights(&Toy::new(&device)))
            .map(|(now, first)| now - first)
            .collect()
    };
    assert_close("the updates", &moved(&task), &moved(&expected), 1e-2);
    Ok(())
}

fn ranks_may_log_stop_and_save_differently(place: Place) -> Result<()> {
    let unruly = script(|hook, context, _: &mut Toy| {
        let rank = context.rank();
        let step = context.progress().global_step;
        if hook == "on_train_batch_end" {
            let mut entries = [("low", 1.0 + rank as f64), ("high", 10.0 + rank as f64)];
            entries.rotate_left(rank % 2);
            for (name, value) in entries {
                context.log(name, value);
            }
            context.log(&format!("only_{rank}"), Tensor::full([1], rank as f32, context.device()));
            context.log("top", rank).reduce_fx(Reduction::Max);
            match (rank, step) {
                (1, 2) => context.request_checkpoint("asked.ckpt"),
                (2, 5) => context.request_stop("rank 2 has had enough"),
                _ => {}
            }
        }
    });
    let mut trainer =
        quiet(place, 3).max_epochs(9).log_every_n_steps(1).callback(unruly).build()?;
    let FitReport { progress, metrics, stop_reason, .. } =
        trainer.fit(&mut Toy::new(trainer.device()), &mut loader(18, 2), ())?;
    assert_eq!((progress.global_step, stop_reason.as_deref()), (5, Some("rank 2 has had enough")));
    let found = ["low", "high", "only_0", "only_1", "only_2", "top"].map(|name| metrics[name]);
    assert_eq!(found, [2.0, 11.0, 0.0, 1.0, 2.0, 2.0]);
    assert_eq!(Checkpoint::read("asked.ckpt")?.progress().global_step, 2);
    Ok(())
}

fn validate_21_samples() -> Result<()> {
    let mut trainer = quiet(Place::Cpu, std::env::var("RANKS")?.parse()?).max_epochs(1).build()?;
    let mut validation = DataLoader::new(Points(21)).batch_size(2);
    let report =
        trainer.fit(&mut Toy::new(trainer.device()), &mut loader(4, 4), &mut validation)?;
    assert_eq!((report.metrics["val_count"], report.metrics["val_index"]), (21.0, 10.0));
    if trainer.rank() == 0 {
        print!("{}", report.metrics["val_loss"]);
    }
    Ok(())
}

fn validation_counts_each_sample_once() -> Result<()> {
    let loss = |ranks| -> Result<f64> {
        Ok(run(program(validate_21_samples).env("RANKS", ranks))?.succeeded().stdout.parse()?)
    };
    let alone = loss("1")?;
    for ranks in ["2", "4", "32"] {
        assert!((loss(ranks)? - alone).abs() < 1e-12, "on {ranks} ranks");
    }
    Ok(())
}
