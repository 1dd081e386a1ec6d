//! Results that could be wrong with no sign of it.

use burn::module::{Module, Param};
use burn::nn::{
    BatchNormConfig, Embedding, EmbeddingConfig, Linear, LinearConfig, LinearLayout, RmsNormConfig,
};
use burn::tensor::{Device, Distribution, Int, Tensor};
use nilas_core::*;
use nilas_data::{DataLoader, WeightedSampler, from_fn};
use nilas_precision::{PrecisionMode, autocast, nn, prepare};
use nilas_tests::{Need, Place, Result, Suite, program, run};

use super::experiment::attempt;
use super::walker::{Walker, numbers, saving, scalar, sgd};
use crate::support::{all_weights, assert_close, device, quiet, values, variable};
use crate::toy::{Notes, watch};

pub fn register(suite: &mut Suite) {
    suite.on_each_device(a_frequent_token_gets_its_whole_gradient);
    suite.on_each_device(a_table_that_is_tied_or_read_twice_gets_every_term);
    suite.on_each_device(any_lookup_of_a_parameter_is_summed_in_f32);
    suite.on_each_device(the_trainer_sums_a_lookup_in_f32);
    suite.test(a_batch_can_count_for_its_tokens);
    suite.program(weigh_tokens);
    suite.test(a_checkpoint_is_ranked_by_its_own_score);
    suite.test(a_schedule_sees_each_validation);
    suite.test(a_file_of_weights_has_the_average_that_earned_its_score);
    suite.on_each_device(a_skipped_update_leaves_buffers_alone);
    suite.on_each_device(the_tuned_rms_norm_keeps_its_epsilon);
    suite.test_with(&[Need::Gpu], ranks_that_clip_by_norm_keep_the_same_weights);
    suite.test(a_layer_loads_through_its_own_mappers);
    suite.test(a_sampler_outlasts_the_setting_of_shuffle);
    suite.test(draws_after_a_recomputed_block_are_fresh);
    suite.test_with(&[Need::Gpu], a_gpus_run_with_every_feature_resumes);
}

const HALF_MODES: [PrecisionMode; 3] =
    [PrecisionMode::F16Mixed, PrecisionMode::Bf16Mixed, PrecisionMode::Bf16True];

/// The gradient of a table of ones, with two rows and one column.
fn table_gradient(
    place: Place,
    mode: PrecisionMode,
    loss: impl Fn(&Embedding, Tensor<2, Int>) -> Tensor<1>,
) -> Result<Vec<f32>> {
    let device = device(place)?;
    let mut table = EmbeddingConfig::new(2, 1).init(&device);
    table.weight = Param::from_tensor(Tensor::ones([2, 1], &device));
    prepare(&mut table, mode)?;
    let loss = autocast(mode.compute_dtype(), || loss(&table, Tensor::zeros([4, 1024], &device)));
    let mut gradients = loss.backward();
    let weights = Weights::of(&table);
    Ok(values(weights.iter().next().unwrap().1.take_gradient(&mut gradients).unwrap()))
}

fn a_frequent_token_gets_its_whole_gradient(place: Place) -> Result<()> {
    for mode in HALF_MODES {
        let gradient = table_gradient(place, mode, |table, tokens| table.forward(tokens).mean())?;
        assert_eq!(gradient, [1.0, 0.0], "in {mode}");
    }
    Ok(())
}

fn a_table_that_is_tied_or_read_twice_gets_every_term(place: Place) -> Result<()> {
    for mode in HALF_MODES {
        let residual = table_gradient(place, mode, |table, tokens| {
            let embedded = table.forward(tokens.clone());
            (embedded.clone() + embedded * 2.0 + table.forward(tokens)).mean()
        })?;
        assert_eq!(residual, [4.0, 0.0], "in {mode}");
        for is_read_once in [true, false] {
            let tied = table_gradient(place, mode, |table, tokens| {
                let weight = table.weight.val();
                let embedded = burn::tensor::module::embedding(weight.clone(), tokens);
                let weight = if is_read_once { weight } else { table.weight.val() };
                let pooled = embedded.mean().reshape([1, 1]);
                pooled.matmul(weight.transpose()).mean()
            })?;
            assert_eq!(tied, [1.5, 0.5], "in {mode}");
        }
    }
    Ok(())
}

fn any_lookup_of_a_parameter_is_summed_in_f32(place: Place) -> Result<()> {
    let device = device(place)?;
    type Lookup = fn(Tensor<2>, Tensor<2, Int>) -> Tensor<2>;
    let lookups: [Lookup; 3] = [
        |table, tokens| table.select(0, tokens.flatten(0, 1)),
        |table, tokens| table.gather(0, tokens.reshape([4096, 1]).repeat_dim(1, 2)),
        |table, tokens| burn::tensor::module::embedding(table, tokens).flatten(0, 1),
    ];
    for (mode, lookup) in HALF_MODES.into_iter().flat_map(|mode| lookups.map(|each| (mode, each))) {
        let mut table = Param::from_tensor(Tensor::<2>::ones([2, 2], &device));
        prepare(&mut table, mode)?;
        let weights = Weights::of(&table);
        let gradient = nilas_kernels::compile::step(&device, || -> Result<_> {
            let rows = || lookup(table.val(), Tensor::zeros([4, 1024], &device));
            let loss = autocast(mode.compute_dtype(), rows).mean();
            let mut gradients = loss.backward();
            Ok(weights.iter().next().unwrap().1.take_gradient(&mut gradients).unwrap())
        })??;
        assert_eq!(values(gradient), [0.5, 0.5, 0.0, 0.0], "in {mode}");
    }
    Ok(())
}

fn the_trainer_sums_a_lookup_in_f32(place: Place) -> Result<()> {
    for mode in HALF_MODES {
        let mut builder = quiet(place, 1).precision(mode).max_steps(1);
        if mode == PrecisionMode::F16Mixed {
            builder = builder.loss_scaler(nilas_precision::LossScaler::new().init_scale(8.0));
        }
        let mut trainer = builder.build()?;
        let mut task = Table { rows: Param::from_tensor(Tensor::ones([2, 1], trainer.device())) };
        trainer.fit(&mut task, &mut DataLoader::new(vec![0_i64; 4096]).batch_size(4096), ())?;
        assert_eq!(all_weights(&task), [0.75, 1.0], "in {mode}");
    }
    Ok(())
}

#[derive(Module, Debug)]
struct Table {
    rows: Param<Tensor<2>>,
}

impl Task for Table {
    type Batch = Tensor<1, Int>;

    fn training_step(
        &mut self,
        tokens: Self::Batch,
        _: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        Ok(self.rows.val().select(0, tokens).mean())
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok(sgd(0.25))
    }
}

/// Its loss is the mean of a batch's tokens times its weight, so its gradient is that mean.
#[derive(Module, Debug)]
struct Tokens {
    weight: Param<Tensor<1>>,
}

impl Task for Tokens {
    type Batch = (f32, usize);

    fn training_step(
        &mut self,
        (value, count): Self::Batch,
        context: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        context.set_batch_weight(count);
        context.log("mean", value).on_epoch(true);
        Ok(self.weight.val() * value)
    }

    fn validation_step(
        &mut self,
        (value, count): Self::Batch,
        context: &mut Context,
    ) -> nilas_core::Result<()> {
        context.log("val_mean", value);
        context.set_batch_weight(count);
        Ok(())
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok(sgd(1.0))
    }
}

fn weigh_tokens() -> Result<()> {
    let ranks = variable("RANKS", 1);
    let mut trainer = quiet(Place::Cpu, ranks)
        .max_epochs(1)
        .log_every_n_steps(1)
        .accumulate_grad_batches(4 / ranks)
        .build()?;
    let mut task = Tokens { weight: scalar(0.0, trainer.device()) };
    let batches = || FixedBatches::new([((1.0, 1), 1), ((5.0, 9), 1), ((f32::NAN, 0), 1)]);
    let metrics = trainer.fit(&mut task, &mut batches(), &mut batches())?.metrics;
    let means = ["mean_step", "mean_epoch", "val_mean"].map(|name| metrics[name] as f32);
    assert_close("the logged means", &means, &[4.6; 3], 1e-6);
    assert_close("the weight", &all_weights(&task), &[-4.6], 1e-6);
    Ok(())
}

fn a_batch_can_count_for_its_tokens() -> Result<()> {
    for ranks in ["1", "2"] {
        run(program(weigh_tokens).env("RANKS", ranks))?.succeeded();
    }
    Ok(())
}

fn a_checkpoint_is_ranked_by_its_own_score() -> Result<()> {
    // "first" is logged before the update, so it is highest at step 2 of those that are saved.
    for (monitor, mode, every, step, score) in [
        ("distance", Mode::Min, 2, 4, 0.0),
        ("distance", Mode::Min, 1, 4, 0.0),
        ("first", Mode::Max, 2, 2, -1.0),
    ] {
        let best = ModelCheckpoint::new().monitor(monitor).mode(mode).every_n_train_steps(every);
        let mut trainer = saving(&format!("{monitor}-{every}"))
            .max_epochs(1)
            .val_check_interval(2)
            .callback(best)
            .build()?;
        let report =
            trainer.fit(&mut Walker::new(trainer.device()), &mut numbers(8), &mut numbers(1))?;
        let best = Checkpoint::read(report.best_model_path.unwrap())?;
        assert_eq!(
            (best.progress().global_step, report.best_model_score),
            (step, Some(score)),
            "{monitor}"
        );
    }
    Ok(())
}

fn a_schedule_sees_each_validation() -> Result<()> {
    let (watcher, rates) =
        watch("on_before_optimizer_step", |context, _| context.rates().unwrap().lr);
    let mut trainer =
        quiet(Place::Cpu, 1).max_epochs(1).val_check_interval(2).callback(watcher).build()?;
    let optimization = || sgd(1.0).schedule(Plateau::new("distance").patience(0).factor(0.5));
    trainer.fit(
        &mut Walker { optimization, ..Walker::new(trainer.device()) },
        &mut numbers(10),
        &mut numbers(1),
    )?;
    assert_eq!(rates.take(), [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.5, 0.5, 0.25, 0.25]);
    Ok(())
}

fn a_file_of_weights_has_the_average_that_earned_its_score() -> Result<()> {
    let best = ModelCheckpoint::new().monitor("distance").save_weights_only(true);
    let mut trainer =
        saving("run").max_epochs(8).callback(WeightAveraging::ema(0.5)).callback(best).build()?;
    let report =
        trainer.fit(&mut Walker::new(trainer.device()), &mut numbers(1), &mut numbers(1))?;
    let mut loaded = Walker::new(trainer.device());
    Checkpoint::read(report.best_model_path.unwrap())?.load_averaged_weights(&mut loaded)?;
    assert_eq!(Some(f64::from(loaded.weights()[0] + 4.0).abs()), report.best_model_score);
    Ok(())
}

#[derive(Module, Debug)]
struct Normed {
    linear: Linear,
    norm: nn::BatchNorm,
    /// Whether it steps by hand, at every second batch.
    is_manual: bool,
}

impl Task for Normed {
    type Batch = Tensor<2>;

    fn training_step(
        &mut self,
        batch: Tensor<2>,
        context: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        let loss = self.norm.forward(self.linear.forward(batch)).tanh().mean();
        if self.is_manual {
            context.backward(self, "only", &loss)?;
            if context.batch_idx() % 2 == 1 {
                context.step(self, "only")?;
            }
        }
        Ok(loss)
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        let optimization = Optimization::new(AdamW::new(0.01));
        Ok(if self.is_manual {
            Optimization::manual([("only", optimization)])
        } else {
            optimization
        })
    }
}

fn a_skipped_update_leaves_buffers_alone(place: Place) -> Result<()> {
    let fit = |factors: &[f32], is_manual| -> Result<Vec<f32>> {
        let scaler = nilas_precision::LossScaler::new().init_scale(2.0);
        let mut trainer = quiet(place, 1)
            .precision(PrecisionMode::F16Mixed)
            .loss_scaler(scaler)
            .max_epochs(1)
            .build()?;
        let device = trainer.device();
        let mut rng = Seed(1).rng();
        let linear =
            Linear { weight: Param::from_tensor(rng.normal_tensor([3, 3], device)), bias: None };
        let mut task =
            Normed { linear, norm: BatchNormConfig::new(3).init(device).into(), is_manual };
        let batch: Tensor<2> = rng.normal_tensor([8, 3], device);
        let batches = factors.iter().map(|&factor| (batch.clone() * factor, 8));
        trainer.fit(&mut task, &mut FixedBatches::new(batches), ())?;
        Ok(all_weights(&task))
    };
    let expected = fit(&[1.0, 2.0], false)?;
    for factors in [[1.0, f32::NAN, 2.0], [1.0, 2.0, f32::INFINITY]] {
        assert_close("the weights and statistics", &fit(&factors, false)?, &expected, 1e-3);
    }
    assert_close(
        "those after manual steps",
        &fit(&[f32::NAN, 3.0, 1.0, 2.0], true)?,
        &fit(&[1.0, 2.0], true)?,
        1e-3,
    );
    Ok(())
}

fn the_tuned_rms_norm_keeps_its_epsilon(place: Place) -> Result<()> {
    let device = device(place)?;
    let stock = RmsNormConfig::new(24).with_epsilon(1e-5).init(&device);
    let tuned = nn::RmsNorm::from(stock.clone());
    assert_close(
        "the norm",
        &values(tuned.forward(Tensor::<2>::full([1, 24], 0.002, &device))),
        &[0.534_522_5; 24],
        1e-5,
    );
    let mut rng = Seed(1).rng();
    let input = (rng.normal_tensor::<2>([5, 24], &device) * 0.002).detach().require_grad();
    let probe: Tensor<2> = rng.normal_tensor([5, 24], &device);
    let gradient =
        |output: Tensor<2>| values(input.grad(&(output * probe.clone()).sum().backward()).unwrap());
    let expected = gradient(stock.forward(input.clone()));
    assert_close("the gradient", &gradient(tuned.forward(input.clone())), &expected, 1e-4);
    let twin = nilas_kernels::plain(|| gradient(tuned.forward(input.clone())));
    assert_close("the twin's gradient", &twin, &expected, 1e-4);
    Ok(())
}

/// Large enough that Burn's `sum` takes many blocks, which add in any order.
#[derive(Module, Debug)]
struct Wide {
    layers: [Linear; 2],
    #[module(skip)]
    optimization: fn() -> Optimization,
}

impl Task for Wide {
    type Batch = Tensor<2>;

    fn training_step(
        &mut self,
        batch: Tensor<2>,
        _: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        let output = self.layers[1].forward(self.layers[0].forward(batch.clone()).tanh());
        Ok(nilas_precision::loss::mse(output, batch))
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok((self.optimization)())
    }
}

fn ranks_that_clip_by_norm_keep_the_same_weights() -> Result<()> {
    let adamw: fn() -> Optimization = || Optimization::new(AdamW::new(1e-3));
    for (precision, optimization) in
        [(PrecisionMode::Bf16True, adamw), (PrecisionMode::F32, || sgd(0.5))]
    {
        let mut trainer = quiet(Place::Gpu, 2)
            .precision(precision)
            .gradient_clip_val(0.01)
            .max_steps(150)
            .build()?;
        let layers = [(512, 2048), (2048, 512)]
            .map(|(from, to)| LinearConfig::new(from, to).init(trainer.device()));
        let samples =
            from_fn(4800, |_, rng| Ok(ndarray::Array1::from_shape_simple_fn(512, || rng.normal())));
        let report = trainer.fit(
            &mut Wide { layers, optimization },
            &mut DataLoader::new(samples).batch_size(16),
            (),
        )?;
        assert!(report.agreed_checksum.is_some() && report.progress.applied_updates == 150);
    }
    Ok(())
}

fn a_layer_loads_through_its_own_mappers() -> Result<()> {
    let device = Device::flex();
    for (inputs, outputs) in [(3, 3), (2, 3)] {
        let new = || {
            LinearConfig::new(inputs, outputs)
                .with_layout(LinearLayout::Col)
                .with_bias(false)
                .init(&device)
        };
        // As PyTorch stores it: a row for each output.
        let stored = Tensor::<1, Int>::arange(0..(inputs * outputs) as i64, &device)
            .float()
            .reshape([outputs, inputs]);
        let mut layer = new();
        Weights::load(&mut layer, [("weight".to_owned(), stored.to_data())].into())?;
        let input: Tensor<2> = Seed(1).rng().normal_tensor([4, inputs], &device);
        let expected = values(input.clone().matmul(stored.clone().transpose()));
        assert_close("the output", &values(layer.forward(input)), &expected, 1e-6);
        assert_eq!(Weights::of(&layer).to_data()?, [("weight".to_owned(), stored.to_data())]);
    }
    Ok(())
}

fn a_sampler_outlasts_the_setting_of_shuffle() -> Result<()> {
    let only_2 = || WeightedSampler::new([0.0, 0.0, 1.0, 0.0], 4);
    for mut loader in [
        numbers(4).sampler(only_2()).shuffle(false),
        numbers(4).sampler(only_2()).shuffle(true),
        numbers(4).shuffle(true).sampler(only_2()),
    ] {
        let mut trainer = quiet(Place::Cpu, 1).max_epochs(1).build()?;
        let mut task = Walker::new(trainer.device());
        trainer.fit(&mut task, &mut loader, ())?;
        assert_eq!(task.seen, [2.0; 4]);
    }
    Ok(())
}

fn draws_after_a_recomputed_block_are_fresh() -> Result<()> {
    let device = Device::flex().autodiff();
    let block = LinearConfig::new(4, 4).init(&device);
    let draw = || values(Tensor::<1>::random([4], Distribution::Default, &device));
    let draws = Notes::default();
    for _ in 0..3 {
        let noisy = |block: &Linear, x: Tensor<2>| {
            block.forward(x.clone() * x.random_like(Distribution::Default))
        };
        let output = recompute(&block, Tensor::ones([1, 4], &device), noisy)?;
        draws.borrow_mut().push(draw());
        nilas_precision::backward(&output.sum())?;
        draws.borrow_mut().push(draw());
    }
    let mut draws = draws.take();
    draws.sort_by(|a, b| a.partial_cmp(b).unwrap());
    draws.dedup();
    assert_eq!(draws.len(), 6);
    Ok(())
}

fn a_gpus_run_with_every_feature_resumes() -> Result<()> {
    let spec =
        "gpu=true ranks=2 norm=true average=0.5 thaw=true counter=true noisy=true .precision=16";
    let parts = |outcome: nilas_tests::Outcome| -> Result<(Vec<f32>, String)> {
        let text = outcome.succeeded().stdout;
        let (weights, rest) = text.split_at(text.find(']').unwrap() + 1);
        Ok((serde_json::from_str(weights)?, rest.split(' ').nth(1).unwrap().to_owned()))
    };
    let (expected, _) = parts(attempt("unbroken", spec)?)?;
    attempt("run", &format!("{spec} fault=on_validation_batch_end:12:15"))?
        .failed(143, &["step 12"]);
    let (weights, count) = parts(attempt("run", spec)?)?;
    assert_close("the weights", &weights, &expected, 1e-3);
    assert_eq!(count, "Some(18)");
    Ok(())
}
