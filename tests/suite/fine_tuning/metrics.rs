use std::ops::Range;

use burn::module::Param;
use burn::prelude::*;
use nilas_core::metrics::{self, Average, Metric, Score};
use nilas_core::{
    AdamW, Context, Error, FixedBatches, MetricValue, Metrics, Optimization, Seed, Task,
};
use nilas_tests::{Need, Place, Result, Suite, assert_fails, python};
use serde_json::json;

use crate::support::quiet;

const SAMPLES: usize = 47;
const CLASSES: usize = 5;

/// Rows repeat, and some have two best classes. Class 3 is predicted and never true; 4 is neither.
fn sample(index: usize) -> ([f32; CLASSES], i64) {
    let mut rng = Seed(5).derive("sample", index as u64).rng();
    let mut logits = [if index.is_multiple_of(4) { 1.0 } else { 2.0 }, 1.0, 0.0, -0.5, -3.0];
    rng.shuffle(&mut logits[..4]);
    (logits, rng.below(3) as i64)
}

/// The greatest of the values.
#[derive(Debug)]
struct Greatest;

impl Metric for Greatest {
    fn compute(&self, values: &[f64]) -> nilas_core::Result<Score> {
        Ok(Score::One(values.iter().copied().fold(f64::MIN, f64::max)))
    }

    fn is_joined(&self) -> bool {
        true
    }
}

#[derive(Module, Debug)]
struct Scored {
    unused: Param<Tensor<1>>,
    #[module(skip)]
    fails_at: Option<u64>,
}

impl Scored {
    fn new(device: &Device) -> Self {
        Self { unused: Param::from_tensor(Tensor::ones([1], device)), fails_at: None }
    }
}

fn log_all(rows: Range<usize>, context: &mut Context) -> nilas_core::Result<()> {
    let device = context.device().clone();
    let (logits, classes): (Vec<_>, Vec<_>) = rows.clone().map(sample).unzip();
    let logits =
        Tensor::<2>::from_data(TensorData::new(logits.concat(), [rows.len(), CLASSES]), &device);
    let classes = Tensor::<1, Int>::from_ints(&classes[..], &device);
    let (two_logits, two_classes) = (logits.clone().narrow(1, 0, 2), classes.clone().clamp(0, 1));
    let mut all = vec![
        ("accuracy".to_owned(), metrics::accuracy(&logits, &classes)?),
        ("top2".into(), metrics::top_k_accuracy(&logits, &classes, 2)?),
        ("confusion".into(), metrics::confusion_matrix(&logits, &classes)?),
        ("auroc".into(), metrics::auroc(&logits, &classes)?),
        ("binary_auroc".into(), metrics::auroc(&two_logits, &two_classes)?),
        ("binary_f1".into(), metrics::f1(&two_logits, &two_classes, Average::Binary)?),
        ("perplexity".into(), metrics::perplexity(&logits, &classes)?),
        (
            "rmse".into(),
            metrics::rmse(
                &logits.clone().narrow(1, 0, 1).flatten::<1>(0, 1),
                &classes.clone().float(),
            )?,
        ),
        ("last".into(), MetricValue::of(Greatest, Tensor::from_floats([rows.end as f32], &device))),
    ];
    for (name, average) in [
        ("micro", Average::Micro),
        ("macro", Average::Macro),
        ("weighted", Average::Weighted),
        ("none", Average::PerClass),
    ] {
        all.push((format!("precision_{name}"), metrics::precision(&logits, &classes, average)?));
        all.push((format!("recall_{name}"), metrics::recall(&logits, &classes, average)?));
        all.push((format!("f1_{name}"), metrics::f1(&logits, &classes, average)?));
    }
    for (name, value) in all {
        context.log(&name, value).on_step(false).on_epoch(true);
    }
    Ok(())
}

impl Task for Scored {
    type Batch = Range<usize>;

    fn training_step(
        &mut self,
        rows: Range<usize>,
        context: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        if self.fails_at == Some(context.progress().global_step) {
            return Err(Error::failed("as planned"));
        }
        log_all(rows, context).map(|()| self.unused.val().sum())
    }

    fn validation_step(
        &mut self,
        rows: Range<usize>,
        context: &mut Context,
    ) -> nilas_core::Result<()> {
        log_all(rows, context)
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok(Optimization::new(AdamW::new(0.1)))
    }
}

/// Three ranks get three, two and two.
fn batches() -> FixedBatches<Range<usize>> {
    let rows = [0..1, 1..13, 13..16, 16..30, 30..32, 32..40, 40..SAMPLES];
    FixedBatches::new(rows.map(|rows| (rows.clone(), rows.len())))
}

fn validated(place: Place, ranks: usize) -> Result<(usize, Metrics)> {
    let mut trainer = quiet(place, ranks).build()?;
    let mut task = Scored::new(trainer.device());
    Ok((trainer.rank(), trainer.validate(&mut task, &mut batches())?))
}

#[track_caller]
fn assert_has(found: &Metrics, expected: &Metrics) {
    for (name, expected) in expected {
        let found = found.get(name).unwrap_or_else(|| panic!("{name} wasn't logged"));
        assert!(
            (found - expected).abs() < 1e-6 * expected.max(1.0),
            "{name} is {found}, not {expected}"
        );
    }
}

fn match_torchmetrics(ranks: usize) -> Result<()> {
    const SCRIPT: &str = "
import json, sys, torch
import torchmetrics.functional as F
from torchmetrics.functional import classification as C, text
logits, classes = map(torch.tensor, zip(*json.loads(sys.argv[1])))
two, binary = logits[:, :2], classes.clamp(0, 1)
# Rows with the same logits in another order must tie, and on some CPUs softmax rounds them apart.
powers = logits.double().exp()
probabilities = powers / powers.sort(1).values.sum(1, keepdim=True)
found = {
    'accuracy': C.multiclass_accuracy(logits, classes, 5, average='micro'),
    'top2': C.multiclass_accuracy(logits, classes, 5, average='micro', top_k=2),
    'auroc': C.multiclass_auroc(probabilities, classes, 5),
    'binary_auroc': C.binary_auroc(two[:, 1] - two[:, 0], binary),
    'binary_f1': C.binary_f1_score(two.argmax(1), binary),
    'perplexity': text.perplexity(logits[None], classes[None]),
    'rmse': F.mean_squared_error(logits[:, 0], classes.float(), squared=False),
    'last': len(classes),
}
for i, row in enumerate(C.multiclass_confusion_matrix(logits, classes, 5)):
    found |= {f'confusion/{i}/{j}': count for j, count in enumerate(row)}
for name, score in [('precision', C.multiclass_precision), ('recall', C.multiclass_recall), ('f1', C.multiclass_f1_score)]:
    found |= {f'{name}_{average}': score(logits, classes, 5, average=average) for average in ['micro', 'macro', 'weighted']}
    found |= {f'{name}_none/{i}': value for i, value in enumerate(score(logits, classes, 5, average='none'))}
print(json.dumps({name: float(value) for name, value in found.items()}))";
    let (rank, found) = validated(Place::Cpu, ranks)?;
    if rank == 0 {
        let samples = json!(Vec::from_iter((0..SAMPLES).map(sample))).to_string();
        let expected: Metrics = serde_json::from_str(&python(SCRIPT, &[&samples])?)?;
        assert_eq!(Vec::from_iter(found.keys()), Vec::from_iter(expected.keys()));
        assert_has(&found, &expected);
    }
    Ok(())
}

fn match_torchmetrics_on_one_rank() -> Result<()> {
    match_torchmetrics(1)
}

fn match_torchmetrics_on_three_uneven_ranks() -> Result<()> {
    match_torchmetrics(3)
}

fn reset_by_epoch_and_survive_a_resume(place: Place) -> Result<()> {
    let fit = |fails_at| {
        let mut trainer = quiet(place, 1).enable_checkpointing(true).max_epochs(2).build()?;
        let mut task = Scored { fails_at, ..Scored::new(trainer.device()) };
        trainer.fit(&mut task, &mut batches(), ())
    };
    assert_fails(fit(Some(10)), &["as planned"]);
    let report = fit(None)?;
    assert!(report.resumed_from.is_some());
    assert_has(&report.metrics, &validated(Place::Cpu, 1)?.1);
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Python], match_torchmetrics_on_one_rank);
    suite.test_with(&[Need::Python], match_torchmetrics_on_three_uneven_ranks);
    suite.on_each_device(reset_by_epoch_and_survive_a_resume);
}
