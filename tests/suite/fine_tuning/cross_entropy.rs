use burn::prelude::*;
use nilas_core::{Context, FixedBatches, Optimization, Optimizer, Seed, Task};
use nilas_precision::loss::{CrossEntropy, cross_entropy};
use nilas_tests::{Need, Place, Result, Suite, assert_fails, python};
use serde_json::json;

use crate::support::{assert_close, device, quiet, values};

const CLASSES: [i64; 9] = [0, 3, -100, 1, 1, -100, -100, 2, 0];
const WEIGHTS: [f32; 4] = [0.5, 2.0, 0.0, 1.25];

fn logits(device: &Device) -> Tensor<2> {
    (Seed(1).rng().normal_tensor([CLASSES.len(), 4], device) * 3.0).detach()
}

/// The loss, and then its gradient.
fn ours(place: Place, loss: &CrossEntropy) -> Result<Vec<f32>> {
    let device = device(place)?;
    let logits = logits(&device).require_grad();
    let value = loss.forward(logits.clone(), Tensor::from_ints(CLASSES, &device))?;
    let gradient = logits.grad(&value.backward()).expect("a gradient");
    Ok([values(value), values(gradient)].concat())
}

fn matches_pytorch_on(place: Place) -> Result<()> {
    const SCRIPT: &str = "
import json, sys, torch
logits, classes, cases = json.loads(sys.argv[1])
results = []
for smoothing, weights in cases:
    x = torch.tensor(logits, dtype=torch.float64).view(-1, 4).requires_grad_()
    weight = weights and torch.tensor(weights, dtype=torch.float64)
    loss = torch.nn.functional.cross_entropy(x, torch.tensor(classes), weight, label_smoothing=smoothing)
    loss.backward()
    results.append([loss.item(), *x.grad.flatten().tolist()])
print(json.dumps(results))";
    let cases = [(0.0, None), (0.2, None), (0.0, Some(WEIGHTS)), (0.2, Some(WEIGHTS))];
    let input = json!([values(logits(&device(place)?)), CLASSES, cases]).to_string();
    let expected: Vec<Vec<f32>> = serde_json::from_str(&python(SCRIPT, &[&input])?)?;
    assert_eq!(expected.len(), cases.len());
    for ((smoothing, weights), expected) in cases.into_iter().zip(expected) {
        let loss = CrossEntropy::new().label_smoothing(smoothing);
        let found = ours(place, &weights.into_iter().fold(loss, CrossEntropy::class_weights))?;
        assert_close("the loss", &found[..1], &expected[..1], 1e-6);
        assert_close("its gradient", &found[1..], &expected[1..], 1e-5);
    }
    Ok(())
}

fn matches_pytorch() -> Result<()> {
    matches_pytorch_on(Place::Cpu)
}

fn matches_pytorch_on_a_gpu() -> Result<()> {
    matches_pytorch_on(Place::Gpu)
}

fn odd_classes_and_settings_are_never_guessed_at(place: Place) -> Result<()> {
    let device = device(place)?;
    let loss = |classes: [i64; 2]| {
        values(cross_entropy(Tensor::ones([2, 4], &device), Tensor::from_ints(classes, &device)))[0]
    };
    assert_eq!(loss([-100, -100]), 0.0);
    assert!((loss([-100, 2]) - 4_f32.ln()).abs() < 1e-6);
    for class in [4, -1] {
        let (logits, classes) =
            (Tensor::ones([2, 4], &device), Tensor::from_ints([class, 0], &device));
        match place {
            Place::Cpu => {
                assert_fails(CrossEntropy::new().forward(logits, classes), &["out of range"])
            }
            Place::Gpu => assert!(loss([class, 0]).is_nan()),
        }
    }
    assert_fails(ours(place, &CrossEntropy::new().class_weights([1.0, 2.0])), &["2", "4"]);
    assert_fails(ours(place, &CrossEntropy::new().label_smoothing(1.5)), &["1.5"]);
    Ok(())
}

/// Its weights are the logits, so one step of plain descent shows their gradient.
#[derive(Module, Debug)]
struct Table {
    logits: burn::module::Param<Tensor<2>>,
}

fn weighted() -> CrossEntropy {
    CrossEntropy::new().class_weights(WEIGHTS)
}

impl Task for Table {
    type Batch = std::ops::Range<usize>;

    fn training_step(
        &mut self,
        rows: Self::Batch,
        context: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        let classes = Tensor::from_ints(&CLASSES[rows.clone()], context.device());
        context.set_batch_weight(weighted().batch_weight(&classes)?);
        weighted().forward(self.logits.val().slice([rows]), classes)
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok(Optimization::new(Optimizer::burn(burn::optim::SgdConfig::new().build(), 1.0)))
    }
}

fn tokens_weigh_alike_under_accumulation_and_ranks() -> Result<()> {
    let mut trainer = quiet(Place::Cpu, 2).accumulate_grad_batches(2).max_steps(1).build()?;
    let before = logits(trainer.device());
    let mut task = Table { logits: burn::module::Param::from_tensor(before.clone()) };
    // The third has only ignored classes.
    let mut batches =
        FixedBatches::new([0..1, 1..5, 5..7, 7..9].map(|rows| (rows.clone(), rows.len())));
    trainer.fit(&mut task, &mut batches, ())?;
    let step = values(before - task.logits.val());
    assert_close("the step", &step, &ours(Place::Cpu, &weighted())?[1..], 1e-5);
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Python], matches_pytorch);
    suite.test_with(&[Need::Python, Need::Gpu], matches_pytorch_on_a_gpu);
    suite.on_each_device(odd_classes_and_settings_are_never_guessed_at);
    suite.test(tokens_weigh_alike_under_accumulation_and_ranks);
}
