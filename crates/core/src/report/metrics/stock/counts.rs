//! Metrics of the counts of predicted and true classes.

use burn::tensor::{Int, Tensor};

use super::labelled::{Labelled, checked};
use crate::report::metrics::logged::MetricValue;
use crate::report::metrics::metric::{Metric, Score};
use crate::{Result, ensure};

/// Each cell is a logged name, and a run can have 10,000.
const MAX_CONFUSED_CLASSES: usize = 100;

/// How the classes' scores become one. A score of 0/0 is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Average {
    /// The score of class 1, of two classes.
    Binary,
    /// The score of all classes' counts together.
    Micro,
    /// The mean of the classes that occur, as a true class or as a prediction.
    Macro,
    /// The mean of the classes, weighted by their numbers of samples.
    Weighted,
    /// They don't: each is logged as `name/class`.
    PerClass,
}

/// The share of a class's predictions that are right.
pub fn precision(
    logits: &Tensor<2>,
    classes: &Tensor<1, Int>,
    average: Average,
) -> Result<MetricValue> {
    class_score(Ratio::Precision, Labelled::new(logits, classes)?, average)
}

/// The share of a class's samples that are found.
pub fn recall(
    logits: &Tensor<2>,
    classes: &Tensor<1, Int>,
    average: Average,
) -> Result<MetricValue> {
    class_score(Ratio::Recall, Labelled::new(logits, classes)?, average)
}

/// The harmonic mean of a class's precision and recall.
pub fn f1(logits: &Tensor<2>, classes: &Tensor<1, Int>, average: Average) -> Result<MetricValue> {
    class_score(Ratio::F1, Labelled::new(logits, classes)?, average)
}

fn class_score(ratio: Ratio, batch: Labelled, average: Average) -> Result<MetricValue> {
    let class_count = batch.class_count();
    ensure!(
        average != Average::Binary || class_count == 2,
        "Average::Binary is for two classes, and the logits have {class_count}"
    );
    let predicted = batch.predicted();
    let is_wrong = predicted.clone().not_equal(batch.classes.clone());
    let statistics = batch.with_checks([
        batch.histogram(batch.classes.clone(), class_count, Some(is_wrong)),
        batch.histogram(predicted, class_count, None),
        batch.histogram(batch.classes.clone(), class_count, None),
    ]);
    Ok(MetricValue::of(ClassScore { ratio, average, class_count }, statistics))
}

#[derive(Clone, Copy, Debug)]
enum Ratio {
    Precision,
    Recall,
    F1,
}

impl Ratio {
    fn of(self, right: f64, predicted: f64, actual: f64) -> f64 {
        match self {
            Self::Precision => share(right, predicted),
            Self::Recall => share(right, actual),
            Self::F1 => share(2.0 * right, predicted + actual),
        }
    }
}

pub(super) fn share(part: f64, whole: f64) -> f64 {
    if whole == 0.0 { 0.0 } else { part / whole }
}

#[derive(Debug)]
struct ClassScore {
    ratio: Ratio,
    average: Average,
    class_count: usize,
}

impl Metric for ClassScore {
    fn compute(&self, statistics: &[f64]) -> Result<Score> {
        let counts = checked(statistics, self.class_count)?;
        let (right, rest) = counts.split_at(self.class_count);
        let (predicted, actual) = rest.split_at(self.class_count);
        let classes = || 0..self.class_count;
        let score = |class: usize| self.ratio.of(right[class], predicted[class], actual[class]);
        let mean = |weight: &dyn Fn(usize) -> f64| {
            let total = classes().map(|class| weight(class) * score(class)).sum();
            share(total, classes().map(weight).sum())
        };
        Ok(Score::One(match self.average {
            Average::Binary => score(1),
            Average::Micro => {
                self.ratio.of(right.iter().sum(), predicted.iter().sum(), actual.iter().sum())
            }
            Average::Macro => mean(&|class| f64::from(predicted[class] + actual[class] != 0.0)),
            Average::Weighted => mean(&|class| actual[class]),
            Average::PerClass => {
                let parts = classes().map(|class| (class.to_string(), score(class)));
                return Ok(Score::Parts(parts.collect()));
            }
        }))
    }
}

/// How many samples of class `i` are predicted as `j`, logged as `name/i/j`. It takes up to 100
/// classes.
pub fn confusion_matrix(logits: &Tensor<2>, classes: &Tensor<1, Int>) -> Result<MetricValue> {
    let batch = Labelled::new(logits, classes)?;
    let class_count = batch.class_count();
    ensure!(
        class_count <= MAX_CONFUSED_CLASSES,
        "a confusion matrix takes up to {MAX_CONFUSED_CLASSES} classes, not {class_count}"
    );
    let cell = batch.classes.clone() * class_count as i64 + batch.predicted();
    let statistics = batch.with_checks([batch.histogram(cell, class_count.pow(2), None)]);
    Ok(MetricValue::of(ConfusionMatrix { class_count }, statistics))
}

#[derive(Debug)]
struct ConfusionMatrix {
    class_count: usize,
}

impl Metric for ConfusionMatrix {
    fn compute(&self, statistics: &[f64]) -> Result<Score> {
        let name = |cell| format!("{}/{}", cell / self.class_count, cell % self.class_count);
        let cells = checked(statistics, self.class_count)?.into_iter().enumerate();
        Ok(Score::Parts(cells.map(|(cell, count)| (name(cell), count)).collect()))
    }
}
