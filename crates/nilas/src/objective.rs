//! The loss and the metrics, from the model's outputs and the target.

use burn::tensor::{Int, Tensor};
use nilas_pytorch::{Kind, Value};
use nilas_trainer::core::metrics::{self, Average};
use nilas_trainer::core::{MetricValue, ensure};
use nilas_trainer::precision::loss::CrossEntropy;
use nilas_trainer::prelude::*;

use crate::settings::{Loss, Metric, Settings};

/// What the data's target is read as, or `None` if nothing needs one.
pub fn target_kind(settings: &Settings) -> Result<Option<Kind>> {
    let of_loss = settings.loss.map(|loss| loss == Loss::CrossEntropy);
    let mut are_classes =
        of_loss.into_iter().chain(settings.metrics.iter().map(|metric| metric.is_for_classes()));
    let first = are_classes.next();
    ensure!(
        are_classes.all(|other| Some(other) == first),
        "the loss and the metrics must all be for classes, as cross_entropy and accuracy are, or all for numbers"
    );
    ensure!(
        settings.label_smoothing == 0.0 || settings.loss == Some(Loss::CrossEntropy),
        "label_smoothing is a setting of the loss cross_entropy"
    );
    Ok(first.map(|are_classes| if are_classes { Kind::Int } else { Kind::Float }))
}

/// The model's outputs for one batch.
pub struct Outcome<'a> {
    pub settings: &'a Settings,
    pub outputs: Vec<(String, Value)>,
    pub target: Option<Value>,
    /// After mixup or CutMix, the partners' targets and the share that is left of each picture.
    pub mixed: Option<(Value, Value)>,
}

impl Outcome<'_> {
    /// The place of the output that is the loss. It is the one by that name, or else the first.
    fn own_loss(&self) -> Option<usize> {
        let named = self.outputs.iter().position(|(name, _)| name == "loss");
        let first = self.outputs.first().filter(|(_, value)| value.shape().is_empty()).map(|_| 0);
        named.or(first).filter(|_| self.settings.loss.is_none())
    }

    pub fn loss(&self) -> Result<Tensor<1>> {
        if let Some((partners, share)) = self.mixed.clone() {
            let share: Tensor<1> = share.into_tensor()?;
            let loss = |target| {
                Self { settings: self.settings, outputs: self.outputs.clone(), target, mixed: None }
                    .loss()
            };
            return Ok(
                loss(self.target.clone())? * share.clone() + loss(Some(partners))? * (1.0 - share)
            );
        }
        let Some(stock) = self.settings.loss else {
            let place = self.own_loss().ok_or_else(|| {
                Error::invalid(
                    "the model returns no loss: it has no output named loss, and its first isn't a scalar. \
                     Choose one with --set loss=cross_entropy, binary_cross_entropy_with_logits, mse or l1",
                )
            })?;
            let loss = &self.outputs[place].1;
            ensure!(
                len(loss) == 1,
                "the model's loss must be one value, and has the shape {:?}",
                loss.shape()
            );
            return loss.clone().reshape(&[1]).into_tensor();
        };
        let function = match stock {
            Loss::CrossEntropy => {
                let (logits, classes) = self.classes()?;
                return CrossEntropy::new()
                    .label_smoothing(self.settings.label_smoothing)
                    .forward(logits, classes);
            }
            Loss::BinaryCrossEntropyWithLogits => loss::binary_cross_entropy_with_logits,
            Loss::Mse => loss::mse,
            Loss::L1 => loss::l1,
        };
        let (output, target) = self.numbers()?;
        Ok(function(output, target))
    }

    /// The scalars that the model returns beside its loss.
    pub fn scalars(&self) -> impl Iterator<Item = Result<(&str, Tensor<1>)>> {
        let is_logged = |(place, (name, value)): &(usize, &(String, Value))| {
            value.shape().is_empty() && Some(*place) != self.own_loss() && name != "loss"
        };
        self.outputs.iter().enumerate().filter(is_logged).map(|(_, (name, value))| {
            let scalar = match value.kind() {
                Kind::Float => value.clone().into_tensor()?,
                Kind::Int => value.clone().into_tensor::<1, Int>()?.float(),
                Kind::Bool => value.clone().into_tensor::<1, burn::tensor::Bool>()?.float(),
            };
            Ok((name.as_str(), scalar))
        })
    }

    pub fn metric(&self, metric: Metric) -> Result<MetricValue> {
        if !metric.is_for_classes() {
            let (output, target) = self.numbers()?;
            return if metric == Metric::Rmse {
                metrics::rmse(&output, &target)
            } else {
                Ok(loss::l1(output, target).into())
            };
        }
        let (logits, classes) = &self.classes()?;
        match metric {
            Metric::Top5Accuracy => metrics::top_k_accuracy(logits, classes, 5),
            Metric::F1 => metrics::f1(logits, classes, Average::Macro),
            Metric::Precision => metrics::precision(logits, classes, Average::Macro),
            Metric::Recall => metrics::recall(logits, classes, Average::Macro),
            Metric::Auroc => metrics::auroc(logits, classes),
            _ => metrics::accuracy(logits, classes),
        }
    }

    fn pair(&self) -> Result<(Value, Value)> {
        let named = |wanted: &str| self.outputs.iter().find(|(name, _)| name == wanted);
        let found = match &self.settings.prediction {
            Some(name) => named(name),
            None => named("logits")
                .or_else(|| self.outputs.iter().find(|(_, value)| !value.shape().is_empty())),
        };
        let (_, output) = found.ok_or_else(|| {
            let names: Vec<_> = self.outputs.iter().map(|(name, _)| name).collect();
            Error::invalid(format!(
                "set prediction to the output to compare with the target, one of {names:?}"
            ))
        })?;
        Ok((
            output.clone(),
            self.target.clone().ok_or_else(|| Error::invalid("the batch has no target"))?,
        ))
    }

    /// Broadcasting `[batch, 1]` against `[batch]` would compare each output with every target.
    fn numbers(&self) -> Result<(Tensor<1>, Tensor<1>)> {
        let (output, target) = self.pair()?;
        let (own, wanted) = (output.shape(), target.shape());
        ensure!(
            without_ones(own) == without_ones(wanted),
            "the output has the shape {own:?}, and the target {wanted:?}"
        );
        let flat = |value: Value| value.clone().reshape(&[len(&value)]).into_tensor();
        Ok((flat(output)?, flat(target)?))
    }

    /// Gives a row of logits for each class in the target, which may have one for each pixel or token.
    fn classes(&self) -> Result<(Tensor<2>, Tensor<1, Int>)> {
        let (logits, classes) = self.pair()?;
        let (shape, given) = (logits.shape().to_vec(), self.settings.class_axis);
        let axis = usize::try_from(if given < 0 { given + shape.len() as i64 } else { given })
            .unwrap_or(0);
        ensure!(
            (1..shape.len()).contains(&axis),
            "class_axis is {given}, and the logits have the shape {shape:?}"
        );
        let (before, after) = (&shape[..axis], &shape[axis + 1..]);
        ensure!(
            without_ones(&[before, after].concat()) == without_ones(classes.shape()),
            "the logits have the shape {shape:?} and the target {:?}, which don't agree if class_axis is {given}",
            classes.shape()
        );
        ensure!(
            shape[axis] > 1,
            "the logits have one class. For one logit, use binary_cross_entropy_with_logits"
        );
        let grouped = [before.iter().product(), shape[axis], after.iter().product()];
        let logits: Tensor<3> = logits.reshape(&grouped).into_tensor()?;
        let rows = len(&classes);
        Ok((
            logits.swap_dims(1, 2).reshape([rows, shape[axis]]),
            classes.reshape(&[rows]).into_tensor()?,
        ))
    }
}

fn len(value: &Value) -> usize {
    value.shape().iter().product()
}

fn without_ones(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&len| len != 1).collect()
}
