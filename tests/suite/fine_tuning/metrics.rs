use std::ops::Range;
use std::rc::Rc;

use burn::module::Param;
use burn::prelude::*;
use burn::tensor::IntDType;
use nilas_core::metrics::{self, Average, Metric, Score};
use nilas_core::{
    AdamW, Context, Error, FixedBatches, MetricValue, Metrics, Optimization, Resume, Seed, Task,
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
    /// Every fifth sample gets this class, as a byte, and is to be left out.
    #[module(skip)]
    ignored: Option<u8>,
}

impl Scored {
    fn new(device: &Device) -> Self {
        Self {
            unused: Param::from_tensor(Tensor::ones([1], device)),
            fails_at: None,
            ignored: None,
        }
    }
}

fn log_all(
    rows: Range<usize>,
    ignored: Option<u8>,
    context: &mut Context,
) -> nilas_core::Result<()> {
    let device = context.device().clone();
    let (logits, classes): (Vec<_>, Vec<_>) = rows.clone().map(sample).unzip();
    let logits =
        Tensor::<2>::from_data(TensorData::new(logits.concat(), [rows.len(), CLASSES]), &device);
    let classes = Tensor::<1, Int>::from_ints(&classes[..], &device);
    let (two_logits, two_classes) = (logits.clone().narrow(1, 0, 2), classes.clone().clamp(0, 1));
    let target = classes.clone().float();
    let [classes, two_classes] = [classes, two_classes].map(|classes| {
        let Some(ignored) = ignored else { return classes };
        let indices = Tensor::<1, Int>::arange(rows.start as i64..rows.end as i64, &device);
        let marked = classes.mask_fill(indices.remainder_scalar(5).equal_elem(0), ignored);
        metrics::ignore_index(&marked.cast(IntDType::U8), ignored.into())
    });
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
            metrics::rmse(&logits.clone().narrow(1, 0, 1).flatten::<1>(0, 1), &target)?,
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
        log_all(rows, self.ignored, context).map(|()| self.unused.val().sum())
    }

    fn validation_step(
        &mut self,
        rows: Range<usize>,
        context: &mut Context,
    ) -> nilas_core::Result<()> {
        log_all(rows, self.ignored, context)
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

fn validated(place: Place, ranks: usize, ignored: Option<u8>) -> Result<(usize, Metrics)> {
    let mut trainer = quiet(place, ranks).build()?;
    let mut task = Scored { ignored, ..Scored::new(trainer.device()) };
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

fn match_torchmetrics(ranks: usize, ignored: Option<u8>) -> Result<()> {
    const SCRIPT: &str = "
import functools, json, sys, torch
import torchmetrics.functional as F
from torchmetrics.functional import classification as C, text
logits, classes = map(torch.tensor, zip(*json.loads(sys.argv[1])))
two, binary = logits[:, :2], classes.clamp(0, 1)
target, ignored = classes.float(), json.loads(sys.argv[2])
if ignored is not None:
    classes[::5] = binary[::5] = ignored
class Ignoring:
    def __init__(self, module):
        self.module = module
    def __getattr__(self, name):
        return functools.partial(getattr(self.module, name), ignore_index=ignored)
C, text = Ignoring(C), Ignoring(text)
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
    'rmse': F.mean_squared_error(logits[:, 0], target, squared=False),
    'last': len(classes),
}
for i, row in enumerate(C.multiclass_confusion_matrix(logits, classes, 5)):
    found |= {f'confusion/{i}/{j}': count for j, count in enumerate(row)}
for name, score in [('precision', C.multiclass_precision), ('recall', C.multiclass_recall), ('f1', C.multiclass_f1_score)]:
    found |= {f'{name}_{average}': score(logits, classes, 5, average=average) for average in ['micro', 'macro', 'weighted']}
    found |= {f'{name}_none/{i}': value for i, value in enumerate(score(logits, classes, 5, average='none'))}
print(json.dumps({name: float(value) for name, value in found.items()}))";
    let (rank, found) = validated(Place::Cpu, ranks, ignored)?;
    if rank == 0 {
        let samples = json!(Vec::from_iter((0..SAMPLES).map(sample))).to_string();
        let expected: Metrics =
            serde_json::from_str(&python(SCRIPT, &[&samples, &json!(ignored).to_string()])?)?;
        assert_eq!(Vec::from_iter(found.keys()), Vec::from_iter(expected.keys()));
        assert_has(&found, &expected);
    }
    Ok(())
}

fn match_torchmetrics_on_one_rank() -> Result<()> {
    match_torchmetrics(1, None)
}

fn match_torchmetrics_on_three_uneven_ranks() -> Result<()> {
    match_torchmetrics(3, None)
}

fn match_torchmetrics_with_an_ignored_class() -> Result<()> {
    match_torchmetrics(1, Some(255))?;
    match_torchmetrics(1, Some(0))
}

type Logits = (Vec<Vec<f32>>, Vec<i64>);

/// Logs the AUROC of every `each`th batch.
#[derive(Module, Debug)]
struct Ranked {
    unused: Param<Tensor<1>>,
    each: usize,
}

impl Ranked {
    fn new(each: usize, device: &Device) -> Self {
        Self { unused: Param::from_tensor(Tensor::ones([1], device)), each }
    }
}

impl Task for Ranked {
    type Batch = Rc<Logits>;

    fn training_step(
        &mut self,
        batch: Rc<Logits>,
        context: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        self.validation_step(batch, context).map(|()| self.unused.val().sum())
    }

    fn validation_step(
        &mut self,
        batch: Rc<Logits>,
        context: &mut Context,
    ) -> nilas_core::Result<()> {
        let (rows, classes) = &*batch;
        if context.batch_idx().is_multiple_of(self.each) {
            let logits = TensorData::new(rows.concat(), [rows.len(), rows[0].len()]);
            let logits = Tensor::from_data(logits, context.device());
            let classes = Tensor::from_ints(&classes[..], context.device());
            context.log("auroc", metrics::auroc(&logits, &classes)?).on_step(false).on_epoch(true);
        }
        Ok(())
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok(Optimization::new(AdamW::new(0.1)))
    }
}

fn auroc_ranks_the_samples_of_a_confident_model() -> Result<()> {
    // Class 1 has the higher margin in 14 of the 15 pairs.
    let classes = vec![0, 0, 0, 0, 1, 0, 1, 1];
    let rows: [fn(f32) -> Vec<f32>; 6] = [
        |margin| vec![margin],
        |margin| vec![0.0, margin],
        |margin| vec![-margin * 100.0, margin * 100.0],
        |margin| vec![100.0 - margin, 0.0],
        |margin| vec![0.0, margin, -1.0],
        |margin| vec![0.0, margin, f32::NEG_INFINITY],
    ];
    for row in rows {
        let logits: Vec<_> = (40..48).map(|margin| row(margin as f32)).collect();
        // A third class has no samples, and so scores 0.
        let expected = 14.0 / 15.0 * if logits[0].len() == 3 { 2.0 / 3.0 } else { 1.0 };
        let mut trainer = quiet(Place::Cpu, 1).build()?;
        let mut task = Ranked::new(1, trainer.device());
        let mut data = FixedBatches::new([(Rc::new((logits, classes.clone())), 8)]);
        assert_has(
            &trainer.validate(&mut task, &mut data)?,
            &[("auroc".to_owned(), expected)].into(),
        );
    }
    Ok(())
}

fn auroc_of_too_many_samples_is_refused_at_the_start() -> Result<()> {
    // A batch has 21,500 values, so a training epoch can keep 93 batches and an evaluation 744.
    let batch = Rc::new((vec![vec![0.0; 99]; 215], vec![0; 215]));
    let data = |batches: usize| FixedBatches::new(vec![(Rc::clone(&batch), 215); batches]);
    let fit = |each, max_steps: u64, batches, validation_batches| {
        let builder = quiet(Place::Cpu, 1).enable_checkpointing(true).resume(Resume::Never);
        let root = format!("{each}-{max_steps}-{batches}-{validation_batches}");
        let mut trainer = builder.default_root_dir(root).max_steps(max_steps).build()?;
        let mut task = Ranked::new(each, trainer.device());
        trainer.fit(&mut task, &mut data(batches), &mut data(validation_batches))
    };
    let message = fit(1, 200, 200, 1).expect_err("a refusal").to_string();
    assert!(
        message.contains("step 1:") && message.contains("2000000 in a training epoch"),
        "{message}"
    );
    assert!(!message.contains("started again") && message.contains("every n-th"), "{message}");
    assert_fails(fit(1, 2, 2, 800), &["sanity check", "\"auroc\"", "16000000 in an evaluation"]);
    // These stay within the limit.
    fit(1, 3, 200, 1)?;
    fit(100, 200, 200, 1)?;
    Ok(())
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
    assert_has(&report.metrics, &validated(Place::Cpu, 1, None)?.1);
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Python], match_torchmetrics_on_one_rank);
    suite.test_with(&[Need::Python], match_torchmetrics_on_three_uneven_ranks);
    suite.test_with(&[Need::Python], match_torchmetrics_with_an_ignored_class);
    suite.test(auroc_ranks_the_samples_of_a_confident_model);
    suite.test(auroc_of_too_many_samples_is_refused_at_the_start);
    suite.on_each_device(reset_by_epoch_and_survive_a_resume);
}
