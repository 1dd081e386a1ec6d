//! Groups, freezing, clipping, schedules, manual steps and recomputation.

mod bowl;
mod rules;
mod trial;

use burn::module::{Module, Param};
use burn::nn::{
    BatchNorm, BatchNormConfig, Dropout, DropoutConfig, LayerNorm, LayerNormConfig, Linear,
    LinearConfig,
};
use burn::optim::SgdConfig;
use burn::tensor::{Device, Tensor};
use nilas_core::{
    AdamW, ClipAlgorithm, Context, Cosine, FixedBatches, Interval, OneCycle, Optimization,
    Optimizer, Plateau, Resume, Runner, Schedule, Seed, Task, Warmup, Weights, recompute,
};
use nilas_precision::PrecisionMode;
use nilas_tests::{Need, Place, Result, Suite, assert_fails, python};

use crate::support::{all_weights, assert_close, device, quiet, values};
use crate::toy::{Batch, RATE, Toy, loader, script, watch};

pub fn register(suite: &mut Suite) {
    rules::register(suite);
    trial::register(suite);
    suite.on_each_device(clipped_adamw_is_the_same_in_f32_and_f64);
    suite.test(groups_have_their_own_rates_and_must_select_something);
    suite.test(frozen_parameters_stay_until_they_are_unfrozen);
    suite.test(a_tied_parameter_gets_both_gradients_after_validation);
    suite.test_with(&[Need::Python], schedules_match_pytorch);
    suite.test_with(&[Need::Python], each_groups_schedule_matches_pytorch);
    suite.test(a_group_follows_its_schedule_when_the_main_rate_is_zero);
    suite.test(groups_rates_survive_a_resume);
    suite.test(a_checkpoint_that_has_only_the_main_rate_resumes);
    suite.test(biases_and_norms_are_exempt_from_decay_in_every_group);
    suite.test(selectors_see_whole_shapes_under_sharding);
    suite.test(a_plateau_lowers_the_rate_and_epochs_can_be_the_ticks);
    suite.on_each_device(manual_steps_agree_when_ranks_ask_for_different_ones);
    suite.on_each_device(recomputation_gives_the_same_gradients_and_statistics);
}

fn sgd(lr: f64) -> Optimizer {
    Optimizer::burn(SgdConfig::new().build(), lr)
}

fn clipped_adamw_is_the_same_in_f32_and_f64(place: Place) -> Result<()> {
    let mut results = Vec::new();
    for algorithm in [ClipAlgorithm::Norm, ClipAlgorithm::Value] {
        let [narrow, wide] =
            [PrecisionMode::F32, PrecisionMode::F64].map(|precision| -> Result<_> {
                let builder =
                    quiet(place, 2).precision(precision).max_epochs(3).gradient_clip_val(0.1);
                let mut trainer = builder.gradient_clip_algorithm(algorithm).build()?;
                let mut task = Toy::new(trainer.device());
                trainer.fit(&mut task, &mut loader(22, 3), ())?;
                Ok(all_weights(&task))
            });
        results.push(narrow?);
        assert_close(
            "the weights",
            &wide?,
            &results[results.len() - 1],
            if place == Place::Cpu { 1e-5 } else { 3e-3 },
        );
    }
    assert!(results[0].iter().zip(&results[1]).any(|(a, b)| (a - b).abs() > 0.01));
    Ok(())
}

fn groups_have_their_own_rates_and_must_select_something() -> Result<()> {
    let moves = |optimization: fn() -> Optimization| -> Result<[Vec<f32>; 2]> {
        let mut trainer = quiet(Place::Cpu, 1).max_steps(1).build()?;
        let first = Toy::new(trainer.device());
        let mut task = first.clone().optimized_by(optimization);
        trainer.fit(&mut task, &mut loader(4, 4), ())?;
        Ok([task.hidden.val() - first.hidden.val(), task.out.val() - first.out.val()].map(values))
    };
    let [hidden, out] = moves(|| Optimization::new(sgd(0.1)))?;
    let grouped = moves(|| {
        Optimization::new(sgd(0.2)).group(|path| path == "out", sgd(0.6)).schedule(|_| 0.5)
    })?;
    assert_close("the main group", &grouped[0], &hidden, 1e-4);
    assert_close("the other", &grouped[1], &out.iter().map(|x| 3.0 * x).collect::<Vec<_>>(), 1e-4);
    let [still, moved] =
        moves(|| Optimization::new(AdamW::new(0.1).weight_decay(0.0)).only(|path| path == "out"))?;
    assert!(still.iter().all(|x| *x == 0.0) && moved.iter().all(|x| (x.abs() - 0.1).abs() < 1e-4));
    assert_fails(
        moves(|| Optimization::new(sgd(0.1)).group(|path| path == "ot", sgd(0.1))),
        &["group 1", "\"out\""],
    );
    Ok(())
}

fn frozen_parameters_stay_until_they_are_unfrozen() -> Result<()> {
    let thaw = script(|hook, context, task: &mut Toy| {
        if hook == "on_train_epoch_start" && context.progress().epoch == 2 {
            task.hidden = task.hidden.clone().unfreeze();
        }
    });
    let (watcher, seen) = watch("on_train_epoch_end", |_, task: &mut Toy| {
        [task.hidden.val(), task.out.val()].map(values)
    });
    let mut trainer =
        quiet(Place::Cpu, 2).max_epochs(3).callback(thaw).callback(watcher).build()?;
    let mut task = Toy::new(trainer.device());
    let first = values(task.hidden.val());
    task.hidden = task.hidden.freeze();
    trainer.fit(&mut task, &mut loader(4, 2), &mut loader(2, 2))?;
    let seen = seen.take();
    assert!(seen[1][0] == first && seen[2][0] != first && seen[1][1] != seen[0][1]);

    // The last update of `out` used the moments of the earlier ones, as it would with no thaw.
    let mut trainer = quiet(Place::Cpu, 2).max_epochs(3).build()?;
    let mut frozen = Toy::new(trainer.device());
    frozen.hidden = frozen.hidden.freeze();
    trainer.fit(&mut frozen, &mut loader(4, 2), ())?;
    assert_eq!(values(frozen.out.val()), seen[2][1]);
    Ok(())
}

fn a_tied_parameter_gets_both_gradients_after_validation() -> Result<()> {
    #[derive(Module, Debug)]
    struct Tied {
        twins: [Param<Tensor<1>>; 2],
    }
    impl Task for Tied {
        type Batch = ();
        fn training_step(&mut self, (): (), _: &mut Context) -> nilas_core::Result<Tensor<1>> {
            Ok(self.twins[0].val() + self.twins[1].val() * 2.0)
        }
        fn validation_step(&mut self, (): (), _: &mut Context) -> nilas_core::Result<()> {
            Ok(())
        }
        fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
            Ok(Optimization::new(sgd(1.0)))
        }
    }
    let mut trainer = quiet(Place::Cpu, 1).max_epochs(2).build()?;
    let weight = Param::from_tensor(Tensor::zeros([1], trainer.device()));
    let mut task = Tied { twins: [weight.clone(), weight] };
    let data = || FixedBatches::new([((), 1)]);
    trainer.fit(&mut task, &mut data(), &mut data())?;
    assert_eq!(task.twins.map(|weight| values(weight.val())[0]), [-6.0; 2]);
    Ok(())
}

const SCORES: [f64; 14] = [5.0, 4.0, 4.0, 4.5, 3.9999, 4.0, 4.0, 4.0, 4.0, 3.0, 3.5, 3.5, 3.5, 3.5];

fn schedules_match_pytorch() -> Result<()> {
    let printed =
        python(include_str!("../python/test_schedules.py"), &[&serde_json::to_string(&SCORES)?])?;
    let expected: [Vec<f32>; 3] = serde_json::from_str(&printed)?;
    let schedules: [Box<dyn Schedule>; 3] = [
        Box::new(Cosine::new().eta_min(0.01)),
        Box::new(Warmup::new(4).then(Cosine::new())),
        Box::new(Plateau::new("score").factor(0.5).patience(1).cooldown(1).min_lr(0.02)),
    ];
    for (mut schedule, expected) in schedules.into_iter().zip(expected) {
        schedule.prepare(Some(SCORES.len() as u64))?;
        let tick = |(tick, score)| {
            let lr = schedule.rates(tick, 0.1).lr;
            schedule.observe(&[("score".to_owned(), score)].into());
            lr as f32
        };
        assert_close(
            "the rates",
            &(0..).zip(SCORES).map(tick).collect::<Vec<_>>(),
            &expected,
            1e-6,
        );
    }
    Ok(())
}

fn each_groups_schedule_matches_pytorch() -> Result<()> {
    const RATES: [[f64; 3]; 2] = [[0.1, 0.004, 0.5], [0.0, 0.03, 0.1]];
    let arguments = [serde_json::to_string(&SCORES)?, serde_json::to_string(&RATES)?];
    let script = include_str!("../python/test_group_schedules.py");
    let expected: Vec<Vec<Vec<f32>>> =
        serde_json::from_str(&python(script, &[&arguments[0], &arguments[1]])?)?;
    for (case, lrs) in RATES.iter().enumerate() {
        let schedules: [Box<dyn Schedule>; 5] = [
            Box::new(Cosine::new().eta_min(0.01)),
            Box::new(Warmup::new(4).then(Cosine::new().eta_min(0.01))),
            Box::new(Plateau::new("score").factor(0.5).patience(1).cooldown(1).min_lr(0.02)),
            Box::new(OneCycle::new(0.1)),
            Box::new(|tick: u64| 1.0 / (tick + 1) as f64),
        ];
        for (index, mut schedule) in schedules.into_iter().enumerate() {
            schedule.prepare(Some(SCORES.len() as u64))?;
            let mut found = Vec::new();
            for (tick, score) in (0..).zip(SCORES) {
                found.extend(schedule.group_rates(tick, lrs).iter().map(|rates| rates.lr as f32));
                schedule.observe(&[("score".to_owned(), score)].into());
            }
            assert_close(
                &format!("schedule {index} of {lrs:?}"),
                &found,
                &expected[case][index],
                1e-6,
            );
        }
    }
    Ok(())
}

/// Every value's gradient is `slope`.
#[derive(Module, Debug)]
struct Slope {
    body: Linear,
    norm: LayerNorm,
    head: Linear,
    slope: f32,
    #[module(skip)]
    optimization: fn() -> Optimization,
}

impl Slope {
    /// All its values are 1.
    fn new(slope: f32, optimization: fn() -> Optimization, device: &Device) -> Self {
        let ones = burn::nn::Initializer::Ones;
        let linear =
            |outputs| LinearConfig::new(64, outputs).with_initializer(ones.clone()).init(device);
        let mut norm = LayerNormConfig::new(4).init(device);
        norm.beta = Some(Param::from_tensor(Tensor::ones([4], device)));
        Self { body: linear(64), norm, head: linear(32), slope, optimization }
    }

    /// The mean of the body's weight and bias, the norm's, and the head's.
    fn means(&self) -> Vec<f32> {
        let mean =
            |all: Vec<f32>| all.iter().map(|&x| f64::from(x)).sum::<f64>() / all.len() as f64;
        Weights::of(self).iter().map(|(_, weight)| mean(values(weight.clone())) as f32).collect()
    }
}

impl Task for Slope {
    type Batch = ();

    fn training_step(&mut self, (): (), _: &mut Context) -> nilas_core::Result<Tensor<1>> {
        let vectors = [&self.body.bias, &self.head.bias, &self.norm.beta].into_iter().flatten();
        let total = self.body.weight.val().sum() + self.head.weight.val().sum();
        Ok(vectors.chain([&self.norm.gamma]).fold(total, |total, x| total + x.val().sum())
            * self.slope)
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok((self.optimization)())
    }
}

fn means_after(steps: u64, slope: f32, optimization: fn() -> Optimization) -> Result<Vec<f32>> {
    let mut trainer = quiet(Place::Cpu, 1).max_steps(steps).build()?;
    let mut task = Slope::new(slope, optimization, trainer.device());
    trainer.fit(&mut task, &mut FixedBatches::new([((), 1)]), ())?;
    Ok(task.means())
}

fn only_the_head() -> Optimization {
    Optimization::new(sgd(0.0)).group(|path| path.starts_with("head."), sgd(1.0))
}

fn a_group_follows_its_schedule_when_the_main_rate_is_zero() -> Result<()> {
    let check = |optimization: fn() -> Optimization, distance: f32| -> Result<()> {
        let means = means_after(4, -1.0, optimization)?;
        assert_eq!(means[..4], [1.0; 4]);
        assert_close("the head", &means[4..], &[1.0 + distance; 2], 1e-5);
        Ok(())
    };
    check(|| only_the_head().schedule(Cosine::new()), 2.5)?;
    check(|| only_the_head().schedule(Warmup::new(2)), 3.5)?;
    check(|| only_the_head().schedule(|_| 0.5), 2.0)?;
    // Its rates are 0.04, 1, about 0.5 and about 0.
    check(|| only_the_head().schedule(OneCycle::new(1.0).pct_start(0.5)), 1.54)
}

fn groups_rates_survive_a_resume() -> Result<()> {
    // Resuming at the last step trains nothing, so the rates at the end are the restored ones.
    let fit = |root: &str, resume: Resume| -> Result<_> {
        let (watcher, rates) = watch("on_fit_end", |context, _| context.all_rates());
        let builder = quiet(Place::Cpu, 1).enable_checkpointing(true).max_steps(4);
        let mut trainer =
            builder.default_root_dir(root).resume(resume).callback(watcher).build()?;
        let optimization = || only_the_head().schedule(Cosine::new().eta_min(0.1));
        let mut task = Slope::new(1.0, optimization, trainer.device());
        let report = trainer.fit(&mut task, &mut FixedBatches::new([((), 1)]), ())?;
        let lrs: Vec<_> = rates.take()[0][0].1.iter().map(|rates| rates.lr as f32).collect();
        assert_close("the last rates", &lrs, &[0.085355, 0.231802], 1e-5);
        Ok(report)
    };
    let checkpoint = fit("first", Resume::Never)?.best_model_path.expect("a checkpoint");
    assert!(fit("second", Resume::From(checkpoint))?.resumed_from.is_some());
    Ok(())
}

/// The stored run made 4 steps, before checkpoints kept each group's rate.
fn a_checkpoint_that_has_only_the_main_rate_resumes() -> Result<()> {
    std::fs::write("stored.ckpt", include_bytes!("../formats/2/groups-step-4.ckpt"))?;
    for (steps, factor) in [(4, 0.146447), (6, 0.066987)] {
        let (watcher, rates) = watch("on_fit_end", |context, _| context.all_rates());
        let builder = quiet(Place::Cpu, 1).enable_checkpointing(true).callback(watcher);
        let builder = builder.default_root_dir(steps.to_string()).max_steps(steps);
        let mut trainer = builder.resume(Resume::From("stored.ckpt".into())).build()?;
        let mut task = Toy::new(trainer.device()).optimized_by(|| {
            let grouped =
                Optimization::new(AdamW::new(0.1)).group(|path| path == "out", AdamW::new(0.3));
            grouped.schedule(Cosine::new())
        });
        assert!(trainer.fit(&mut task, &mut loader(4, 2), ())?.resumed_from.is_some());
        let lrs: Vec<_> = rates.take()[0][0].1.iter().map(|rates| rates.lr as f32).collect();
        assert_close("the last rates", &lrs, &[0.1 * factor, 0.3 * factor], 1e-5);
    }
    Ok(())
}

fn biases_and_norms_are_exempt_from_decay_in_every_group() -> Result<()> {
    fn decaying() -> Optimization {
        Optimization::new(AdamW::new(0.1).weight_decay(1.0))
            .no_decay_on_biases_and_norms()
            .group(|path| path.starts_with("head."), AdamW::new(0.2).weight_decay(1.0))
    }
    // Without a gradient only the decay acts. With one, AdamW's first update is as long as the rate.
    assert_close("decay", &means_after(1, 0.0, decaying)?, &[0.9, 1.0, 1.0, 1.0, 0.8, 1.0], 1e-6);
    assert_close("both", &means_after(1, 1.0, decaying)?, &[0.8, 0.9, 0.9, 0.9, 0.6, 0.8], 1e-6);
    assert_fails(
        means_after(1, 0.0, || Optimization::new(sgd(0.1)).no_decay_on_biases_and_norms()),
        &["body.bias", "group_by"],
    );
    Ok(())
}

fn selectors_see_whole_shapes_under_sharding() -> Result<()> {
    let optimization = || {
        let adamw = |lr| AdamW::new(lr).weight_decay(0.0);
        Optimization::new(adamw(0.1))
            .only_by(|_, shape| shape != [4])
            .group_by(|_, shape| shape == [64, 32], adamw(0.5))
    };
    let (watcher, means) = watch("on_train_end", |context, task: &mut Slope| {
        context.with_whole_weights(task, Slope::means).unwrap()
    });
    let builder = quiet(Place::Cpu, 2).shard_parameters(true).max_steps(1).callback(watcher);
    let mut trainer = builder.build()?;
    let mut task = Slope::new(1.0, optimization, trainer.device());
    trainer.fit(&mut task, &mut FixedBatches::new([((), 1); 2]), ())?;
    assert_close("the weights", &means.take()[0], &[0.9, 0.9, 1.0, 1.0, 0.5, 0.9], 1e-6);
    Ok(())
}

fn a_plateau_lowers_the_rate_and_epochs_can_be_the_ticks() -> Result<()> {
    let rates = |optimization: fn() -> Optimization| -> Result<Vec<f64>> {
        let (watcher, rates) =
            watch("on_step_end", |context, _| context.rates().unwrap().lr / RATE);
        let mut trainer = quiet(Place::Cpu, 1).max_epochs(4).callback(watcher).build()?;
        trainer.fit(
            &mut Toy::new(trainer.device()).optimized_by(optimization),
            &mut loader(4, 2),
            &mut loader(2, 2),
        )?;
        Ok(rates.take())
    };
    let plateau = || {
        Optimization::new(AdamW::new(RATE))
            .schedule(Plateau::new("val_count").patience(0).factor(0.5))
    };
    assert_eq!(rates(plateau)?, [1.0, 1.0, 1.0, 1.0, 0.5, 0.5, 0.25, 0.25]);
    let halving = || {
        Optimization::new(sgd(RATE))
            .schedule(|epoch| 0.5f64.powi(epoch as i32))
            .interval(Interval::Epoch)
    };
    assert_eq!(rates(halving)?, [1.0, 1.0, 0.5, 0.5, 0.25, 0.25, 0.125, 0.125]);
    Ok(())
}

/// Each weight falls by the mean index of the samples that its optimizer saw.
#[derive(Module, Debug)]
struct Pair {
    even: Param<Tensor<1>>,
    odd: Param<Tensor<1>>,
}

impl Task for Pair {
    type Batch = Batch;

    fn training_step(
        &mut self,
        (.., indices): Batch,
        context: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        let index = values(indices)[0];
        let (name, weight) =
            if index % 2.0 == 0.0 { ("even", &self.even) } else { ("odd", &self.odd) };
        let loss = nilas_precision::widen(weight.val()) * index;
        context.backward(self, name, &loss)?;
        assert_fails(context.step(self, "third"), &["\"third\"", "\"even\", \"odd\""]);
        context.step(self, name)?;
        Ok(loss)
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        let own =
            |name: &'static str| (name, Optimization::new(sgd(1.0)).only(move |path| path == name));
        Ok(Optimization::manual(["even", "odd"].map(own)))
    }
}

fn manual_steps_agree_when_ranks_ask_for_different_ones(place: Place) -> Result<()> {
    let scaler = nilas_precision::LossScaler::new().init_scale(8.0).growth_interval(1);
    let mut trainer = quiet(place, 3)
        .precision(PrecisionMode::F16Mixed)
        .loss_scaler(scaler)
        .max_epochs(1)
        .build()?;
    let zero = || Param::from_tensor(Tensor::zeros([1], trainer.device()));
    let mut task = Pair { even: zero(), odd: zero() };
    // The steps hold 0 1 2, then 3 4 5, then 6 alone.
    let progress = trainer.fit(&mut task, &mut loader(7, 1), ())?.progress;
    assert_eq!(
        (all_weights(&task), progress.applied_updates),
        (vec![-1.0 - 4.0 - 6.0, -1.0 - 4.0], 5)
    );

    let mut runner = Runner::new(trainer.device());
    runner.options.accumulate_grad_batches = 2;
    assert_fails(runner.fit(&mut task, &mut loader(7, 1), ()), &["accumulate_grad_batches"]);
    Ok(())
}

#[derive(Module, Debug)]
struct Block {
    linear: Linear,
    norm: BatchNorm,
    dropout: Dropout,
}

impl Block {
    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.dropout.forward(self.norm.forward(self.linear.forward(x)).tanh())
    }
}

fn recomputation_gives_the_same_gradients_and_statistics(place: Place) -> Result<()> {
    let device = device(place)?;
    let block = |dropout| {
        device.seed(1);
        let linear = LinearConfig::new(6, 6).with_bias(false).init(&device);
        let norm = BatchNormConfig::new(6).init(&device);
        let block = Block { linear, norm, dropout: DropoutConfig::new(dropout).init() };
        Weights::of(&block);
        block
    };
    let input = || Seed(2).rng().normal_tensor([9, 6], &device).require_grad();
    let [kept, recomputed] = [false, true].map(|again| -> Result<Vec<f32>> {
        let block = block(0.0);
        let input = input();
        let step =
            |x| if again { recompute(&block, x, Block::forward) } else { Ok(block.forward(x)) };
        let output = step(step(input.clone())?)?;
        let mut gradients = nilas_kernels::backward(&(output.clone() * input.clone()).sum())?;
        let leaves = Weights::of(&block).trainable();
        let leaves = leaves.iter().map(|(_, leaf)| leaf.clone()).chain([input.into()]);
        let gradients: Vec<_> =
            leaves.flat_map(|leaf| values(leaf.take_gradient(&mut gradients).unwrap())).collect();
        Ok([values(output), gradients, all_weights(&block)].concat())
    });
    assert_close("outputs, gradients and statistics", &recomputed?, &kept?, 1e-4);

    let input = input();
    let output =
        recompute(&block(0.5), input.clone(), |block: &Block, x| block.dropout.forward(x))?;
    let gradient = values(input.grad(&output.clone().sum().backward()).unwrap());
    let dropped = |all: Vec<f32>| all.into_iter().map(|x| x == 0.0).collect::<Vec<_>>();
    assert!(
        gradient.contains(&0.0) && dropped(gradient) == dropped(values(output)),
        "the masks differ"
    );
    Ok(())
}
