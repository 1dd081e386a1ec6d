//! What several ranks train is what one would have.

use std::sync::{Arc, Mutex};

use burn::module::{Module, Param};
use burn::nn::{BatchNormConfig, Linear, LinearConfig};
use burn::optim::{AdamConfig, SgdConfig};
use burn::tensor::{Device, Tensor};
use nilas_core::*;
use nilas_data::{DataLoader, Dataset};
use nilas_distributed::Group;
use nilas_models::{IceVae, IceVaeConfig};
use nilas_precision::{loss, nn::BatchNorm};
use nilas_tests::{Place, Suite, assert_fails, run};

use super::on_cpus;
use crate::resumable;
use crate::support::{all_weights, assert_close, quiet, variable};
use crate::toy::{Batch, INPUTS, Points, Toy, script};

type Outcome = nilas_tests::Result<()>;

pub fn register(suite: &mut Suite) {
    suite.test(gradients_are_sent_once_and_only_by_the_last_micro_batch);
    suite.test(drifting_statistics_agree_and_the_saved_model_gives_the_logged_metric);
    suite.test(hooks_communicate_only_where_all_ranks_meet);
    suite.test(ranks_that_differ_fail_before_step_0);
    suite.program(differ);
    suite.test(a_sharded_optimizer_changes_no_bit_and_resumes_on_other_ranks);
}

/// The part of the conformance suite that trains.
pub fn conform(group: &Group) -> Outcome {
    overlapped_gradients_are_right(group)?;
    shards_change_nothing(group)?;
    unused_parameters_need_no_flag(group)?;
    pooled_statistics_are_the_joined_batchs(group)
}

/// Its samples are the same in any epoch and batch.
fn loader(len: usize, batch_size: usize) -> impl BatchSource<Batch = Batch> {
    let sample = |index| Points(0).get(index, &mut Seed(0).rng()).unwrap();
    DataLoader::new((0..len).map(sample).collect::<Vec<_>>()).batch_size(batch_size)
}

/// On all ranks, or on this one alone.
fn runner<T: Task>(group: &Group, together: bool) -> Runner<T> {
    let mut runner = Runner::new(group.device());
    runner.options.max_epochs = Some(2);
    if together {
        runner.ranks = Ranks::clone(group);
    }
    runner
}

fn sgd() -> Result<Optimization> {
    Ok(Optimization::new(Optimizer::burn(SgdConfig::new().build(), 0.05)))
}

#[derive(Module, Debug)]
struct Clips {
    model: IceVae,
    /// Whether the loss has a second path to one weight, whose term comes after its bucket has left.
    penalized: bool,
}

impl Clips {
    fn new(device: &Device, penalized: bool) -> Result<Self> {
        let mut config = IceVaeConfig::default();
        config.dim = 8;
        config.z_dim = 4;
        config.num_res_blocks = 1;
        Ok(Self { model: config.init(Seed(1), &device.clone().autodiff())?, penalized })
    }

    fn batches(count: u64, device: &Device) -> FixedBatches<Tensor<5>> {
        FixedBatches::new((0..count).map(|seed| {
            (Seed(seed).rng().normal_tensor([1, 1, 5, 16, 16], &device.clone().autodiff()), 1)
        }))
    }
}

impl Task for Clips {
    type Batch = Tensor<5>;

    fn training_step(&mut self, clip: Tensor<5>, context: &mut Context) -> Result<Tensor<1>> {
        let loss =
            loss::mse(self.model.forward(clip.clone(), context.seed())?.recon, clip.detach());
        let last = Weights::of(self).iter().last().map(|(_, weight)| weight.clone().flatten());
        Ok(last
            .into_iter()
            .filter(|_| self.penalized)
            .fold(loss, |loss, weight| loss + weight.sum()))
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        sgd()
    }
}

fn overlapped_gradients_are_right(group: &Group) -> Outcome {
    let ranks = group.world_size();
    let device = group.device();
    let start = all_weights(&Clips::new(device, true)?);
    let change = |together, in_bf16| -> Result<Vec<f32>> {
        let mut runner = runner(group, together);
        let mut task = Clips::new(device, true)?;
        runner.options.accumulate_grad_batches = if together { 2 } else { 2 * ranks };
        runner.options.bf16_gradients = in_bf16;
        runner.options.max_epochs = Some(1);
        // In the second update, only rank 0 has a batch.
        runner.fit(&mut task, &mut Clips::batches(2 * ranks as u64 + 1, device), ())?;
        Ok(all_weights(&task).iter().zip(&start).map(|(now, first)| now - first).collect())
    };
    let alone = change(false, false)?;
    let exact = change(true, false)?;
    let rounded = change(true, true)?;
    assert_close(
        "the updates",
        &exact,
        &alone,
        if variable("ON_GPU", false) { 1e-2 } else { 1e-4 },
    );
    assert_close("the updates in bf16", &rounded, &alone, 2e-2);
    assert_ne!(rounded, exact);
    Ok(())
}

fn shards_change_nothing(group: &Group) -> Outcome {
    let optimizers: [fn() -> Optimization; 2] = [
        || Optimization::new(AdamW::new(0.02)),
        || Optimization::new(Optimizer::burn(AdamConfig::new().build(), 0.02)),
    ];
    for optimization in optimizers {
        let [whole, sharded] = [false, true].map(|sharded| -> Result<_> {
            let mut runner = runner(group, true);
            runner.options.shard_optimizer = sharded;
            runner.options.gradient_clip_val = Some(0.1);
            let path = format!("state-{}-{sharded}.ckpt", group.world_size());
            let asked = path.clone();
            runner.callbacks.push(Box::new(script(move |hook, context, _: &mut Toy| {
                if hook == "on_train_end" {
                    context.request_checkpoint(&asked);
                }
            })));
            let mut task = Toy::new(&runner.device).optimized_by(optimization);
            runner.fit(&mut task, &mut loader(20, 2), ())?;
            let bytes = std::fs::read(path)?;
            let stored = safetensors::SafeTensors::deserialize(&bytes).map_err(Error::failed)?;
            let stored: std::collections::BTreeMap<_, _> =
                stored.iter().map(|(name, view)| (name.to_owned(), view.data().to_vec())).collect();
            Ok((all_weights(&task), stored))
        });
        let whole = whole?;
        assert!(whole.1.keys().filter(|name| name.starts_with("optimizer.")).count() >= 4);
        assert_eq!(sharded?, whole);
    }
    Ok(())
}

#[derive(Module, Debug)]
struct Picky {
    /// For every batch, for the first alone, and for none.
    weights: [Param<Tensor<1>>; 3],
}

impl Task for Picky {
    type Batch = usize;

    fn training_step(&mut self, number: usize, _: &mut Context) -> Result<Tensor<1>> {
        let loss = self.weights[0].val() * (1 + number) as f32;
        Ok(if number == 0 { loss + self.weights[1].val().square() } else { loss })
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        Ok(Optimization::new(AdamW::new(0.1).weight_decay(0.5)))
    }
}

/// Batch 1 is skipped, and the others have unequal sizes.
struct Gappy(usize);

impl BatchSource for Gappy {
    type Batch = usize;

    fn batch_count(&self) -> Option<usize> {
        Some(self.0)
    }

    fn batches(&mut self, share: &Share) -> Result<Batches<'_, usize>> {
        let batch = |number| {
            if number == 1 {
                nilas_core::Batch::empty()
            } else {
                nilas_core::Batch::new(number, 1 + number)
            }
        };
        Ok(Box::new(share.numbers(self.0).map(batch).map(Ok)))
    }
}

fn unused_parameters_need_no_flag(group: &Group) -> Outcome {
    let [alone, together] = [false, true].map(|together| -> Result<_> {
        let mut runner = runner(group, together);
        runner.options.accumulate_grad_batches = if together { 1 } else { group.world_size() };
        let mut task = Picky {
            weights: [(); 3].map(|()| Param::from_tensor(Tensor::ones([1], &runner.device))),
        };
        let progress = runner.fit(&mut task, &mut Gappy(2 * group.world_size()), ())?.progress;
        Ok((all_weights(&task), progress.samples))
    });
    let alone = alone?;
    let together = together?;
    assert_close("the weights", &together.0, &alone.0, 1e-6);
    assert_eq!((together.0[2], together.1), (1.0, alone.1));
    // Two updates, and no decay or momentum in the two that left it out.
    assert!((together.0[1] - 0.7075).abs() < 2e-3, "{together:?}");
    Ok(())
}

#[derive(Module, Debug)]
struct Normed {
    layers: [Linear; 3],
    norms: [BatchNorm; 2],
}

impl Normed {
    fn new(device: &Device) -> Self {
        let layer = |(index, dims): (u64, [usize; 2])| Linear {
            weight: Param::from_tensor(Seed(index).rng().normal_tensor(dims, device).detach()),
            bias: None,
        };
        Self {
            layers: [(0, [INPUTS, 5]), (1, [5, 5]), (2, [5, 1])].map(layer),
            norms: [(); 2].map(|()| BatchNormConfig::new(5).init(device).into()),
        }
    }

    fn loss(&self, (inputs, targets, _): Batch) -> Tensor<1> {
        let hidden = self
            .layers
            .iter()
            .zip(&self.norms)
            .fold(inputs, |x, (layer, norm)| norm.forward(layer.forward(x)).tanh());
        loss::mse(self.layers[2].forward(hidden).flatten(0, 1), targets)
    }
}

impl Task for Normed {
    type Batch = Batch;

    fn training_step(&mut self, batch: Batch, _: &mut Context) -> Result<Tensor<1>> {
        Ok(self.loss(batch))
    }

    fn validation_step(&mut self, batch: Batch, context: &mut Context) -> Result<()> {
        context.log("val_loss", self.loss(batch));
        Ok(())
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        sgd()
    }
}

fn pooled_statistics_are_the_joined_batchs(group: &Group) -> Outcome {
    // Each epoch's second update has a short batch, and on three ranks an idle one.
    let ranks = group.world_size();
    let [alone, pooled, apart] =
        [(false, false), (true, true), (true, false)].map(|(together, pools)| -> Result<_> {
            let mut runner = runner(group, together);
            runner.options.sync_batchnorm = pools;
            let mut task = Normed::new(&runner.device);
            runner.fit(
                &mut task,
                &mut loader(4 * ranks + 6, if together { 4 } else { 4 * ranks }),
                (),
            )?;
            Ok(all_weights(&task))
        });
    let alone = alone?;
    assert_close(
        "the weights and statistics",
        &pooled?,
        &alone,
        if variable("ON_GPU", false) { 3e-3 } else { 1e-5 },
    );
    assert!(apart?.iter().zip(&alone).any(|(apart, alone)| (apart - alone).abs() > 0.03));
    Ok(())
}

fn gradients_are_sent_once_and_only_by_the_last_micro_batch() -> Outcome {
    let device = Device::flex().autodiff();
    let events = Arc::new(Mutex::new(Vec::new()));
    // A clip's gradient is the last thing that a backward pass makes, and is noted as 0.
    let marked = |seed| -> Result<_> {
        let clip =
            Seed(seed).rng().normal_tensor([1, 1, 5, 32, 32], &device).detach().require_grad();
        let events = Arc::clone(&events);
        let note = move |gradients| {
            events.lock().unwrap().push(0);
            Ok(gradients)
        };
        let mut marked = nilas_kernels::autodiff::with_backward(
            vec![clip.clone().into()],
            vec![clip.without_autodiff().into()],
            note,
        )?;
        Ok((marked.remove(0).into_tensor()?, 1))
    };
    let mut runner = Runner::new(&device);
    let mut task = Clips::new(&device, false)?;
    let noted = Arc::clone(&events);
    runner.ranks = nilas_tests::mirrored(move |values| {
        noted.lock().unwrap().push(values.iter().map(|values| values.dims()[0]).sum());
        Ok(())
    });
    runner.options.max_epochs = Some(1);
    runner.options.accumulate_grad_batches = 3;
    runner.fit(
        &mut task,
        &mut FixedBatches::new((0..6).map(marked).collect::<Result<Vec<_>>>()?),
        (),
    )?;

    let events = events.lock().unwrap();
    let sent: Vec<usize> =
        events.split(|values| *values == 0).map(|between| between.iter().sum()).collect();
    let [0, 0, 0, last] = sent[..] else { panic!("{events:?}") };
    let parameters = task.num_params();
    assert!((parameters..parameters * 11 / 10).contains(&last), "{events:?} of {parameters}");
    Ok(())
}

fn drifting_statistics_agree_and_the_saved_model_gives_the_logged_metric() -> Outcome {
    let mut trainer = quiet(Place::Cpu, 3)
        .max_epochs(2)
        .callback(ModelCheckpoint::new().monitor("val_loss"))
        .build()?;
    let mut task = Normed::new(trainer.device());
    let report = trainer.fit(&mut task, &mut loader(36, 4), &mut loader(10, 2))?;
    let mut reloaded = Normed::new(trainer.device());
    Checkpoint::read(report.best_model_path.unwrap())?.load_weights(&mut reloaded)?;
    let alone = Runner::new(trainer.device()).validate(&mut reloaded, &mut loader(10, 2))?;
    assert!((alone["val_loss"] - report.best_model_score.unwrap()).abs() < 1e-9);

    // With no validation to make them agree, the end of the fit does.
    let mut runner = Runner::new(trainer.device());
    runner.ranks = trainer.ranks().clone();
    runner.options.max_epochs = Some(1);
    runner.fit(&mut task, &mut loader(36, 4), ())?;
    let all = trainer.ranks().all_gather_object(all_weights(&task))?;
    assert!(all[0] == all[1] && all[0] == all[2]);
    Ok(())
}

fn hooks_communicate_only_where_all_ranks_meet() -> Outcome {
    let chatty = script(|hook, context, _: &mut Toy| match context.ranks() {
        Ok(ranks) => assert_eq!(ranks.all_gather_object(hook.to_owned()).unwrap(), [hook; 3]),
        Err(error) => {
            assert!(
                ["batch", "backward", "applied"].iter().any(|word| hook.contains(word)),
                "{hook}"
            );
            assert!(error.to_string().contains(hook));
        }
    });
    let mut trainer = quiet(Place::Cpu, 3).max_epochs(2).callback(chatty).build()?;
    let report =
        trainer.fit(&mut Toy::new(trainer.device()), &mut loader(8, 2), &mut loader(4, 2))?;
    assert_eq!(report.progress.samples, 16);
    Ok(())
}

fn differ() -> Outcome {
    let is_odd =
        |what| variable("NILAS_RANK", 0) == 1 && variable("DIFFERENCE", String::new()) == what;
    let mut trainer = quiet(Place::Cpu, 2)
        .max_epochs(if is_odd("settings") { 3 } else { 2 })
        .callback(script(|hook, _, _: &mut Toy| assert_ne!(hook, "on_train_start")))
        .build()?;
    let mut task = Toy {
        noise: if is_odd("hyperparameters") { 0.5 } else { 0.0 },
        ..Toy::new(trainer.device())
    };
    if is_odd("model") {
        task.out = Param::from_tensor(Tensor::zeros([8, 2], trainer.device()));
    }
    trainer.fit(&mut task, &mut loader(if is_odd("data") { 19 } else { 20 }, 4), ())?;
    Ok(())
}

fn ranks_that_differ_fail_before_step_0() -> Outcome {
    for (difference, words) in [
        ("model", ["[8, 1]", "[8, 2]"]),
        ("settings", ["2 as max_epochs", "3 as max_epochs"]),
        ("hyperparameters", ["0.0 as noise", "0.5 as noise"]),
        ("data", ["20 samples", "19 samples"]),
    ] {
        run(on_cpus(differ, 2).env("DIFFERENCE", difference))?
            .failed(1, &["the ranks differ", words[0], words[1]]);
    }

    #[derive(Module, Debug)]
    struct Stock {
        layers: (Linear, burn::nn::BatchNorm),
    }
    let device = Device::flex();
    let stock = Stock {
        layers: (LinearConfig::new(1, 1).init(&device), BatchNormConfig::new(1).init(&device)),
    };
    assert_fails(
        nilas_precision::internal::check_sync_batchnorm(&stock),
        &["layers.1", "nn::BatchNorm"],
    );
    Ok(nilas_precision::internal::check_sync_batchnorm(&Normed::new(&device))?)
}

fn a_sharded_optimizer_changes_no_bit_and_resumes_on_other_ranks() -> Outcome {
    for burn in ["false", "true"] {
        let attempt = |folder: &str, ranks: usize, sharded: bool, faults: &str| {
            let settings = format!(
                "shard_optimizer = {sharded}\naccumulate_grad_batches = {}\nval_check_interval = 1.0",
                6 / ranks
            );
            let mut command = resumable::command(&format!("{folder}-{burn}"), &settings);
            run(command
                .envs([("PLAIN", "true"), ("SAMPLES", "72"), ("BURN", burn), ("FAULTS", faults)])
                .env("RANKS", ranks.to_string()))
        };
        let expected = attempt("whole", 3, false, "")?.succeeded().stdout;
        assert_eq!(attempt("same", 3, true, "5:1:15")?.status, 143);
        assert_eq!(attempt("same", 3, true, "")?.succeeded().stdout, expected);
        for (folder, ranks, sharded) in [("fewer", 2, true), ("alone", 1, false)] {
            assert_eq!(attempt(folder, 3, true, "5:1:15")?.status, 143);
            let resumed = attempt(folder, ranks, sharded, "")?.succeeded();
            assert!(resumed.stderr.contains("Resuming at step 6"), "{resumed}");
            let [found, expected] = [&resumed.stdout, &expected]
                .map(|text| serde_json::from_str::<Vec<f32>>(text).unwrap());
            assert_close(folder, &found, &expected, 1e-3);
        }
    }
    Ok(())
}
