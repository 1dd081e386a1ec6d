//! Metrics of a total and a count.

use burn::tensor::activation::log_softmax;
use burn::tensor::{Int, Tensor};

use super::counts::share;
use super::labelled::{Labelled, checked, widened};
use crate::report::metrics::logged::MetricValue;
use crate::report::metrics::metric::{Metric, Score};
use crate::{Result, ensure};

/// The share of samples whose class is predicted. For the mean of the classes' shares, take the
/// macro average of [`recall`](super::recall).
pub fn accuracy(logits: &Tensor<2>, classes: &Tensor<1, Int>) -> Result<MetricValue> {
    top_k_accuracy(logits, classes, 1)
}

/// The share of samples whose class has one of the `k` highest logits.
pub fn top_k_accuracy(
    logits: &Tensor<2>,
    classes: &Tensor<1, Int>,
    k: usize,
) -> Result<MetricValue> {
    let batch = Labelled::new(logits, classes)?;
    let (class_count, dims) = (batch.class_count(), batch.logits.dims());
    ensure!((1..=class_count).contains(&k), "top_k_accuracy got k = {k} for {class_count} classes");
    let own = batch.logits.clone().gather(1, batch.classes.clone()).expand(dims);
    let is_lower_class = batch.columns().lower(batch.classes.clone().expand(dims));
    let wins_the_tie = batch.logits.clone().equal(own.clone()).bool_and(is_lower_class);
    let ahead = batch.logits.clone().greater(own).bool_or(wins_the_tie).int().sum_dim(1);
    let right = batch.total(ahead.lower_elem(k as i64).float());
    Ok(MetricValue::of(Accuracy { k, class_count }, batch.with_checks([right, batch.count()])))
}

#[derive(Debug)]
struct Accuracy {
    #[expect(dead_code, reason = "it tells metrics apart, in their Debug text")]
    k: usize,
    class_count: usize,
}

impl Metric for Accuracy {
    fn compute(&self, statistics: &[f64]) -> Result<Score> {
        let totals = checked(statistics, self.class_count)?;
        Ok(Score::One(share(totals[0], totals[1])))
    }
}

/// `exp` of the mean cross-entropy of all tokens.
pub fn perplexity(logits: &Tensor<2>, classes: &Tensor<1, Int>) -> Result<MetricValue> {
    let batch = Labelled::new(logits, classes)?;
    let losses = -log_softmax(batch.logits.clone(), 1).gather(1, batch.classes.clone());
    let statistics = batch.with_checks([batch.total(losses), batch.count()]);
    Ok(MetricValue::of(Perplexity { class_count: batch.class_count() }, statistics))
}

#[derive(Debug)]
struct Perplexity {
    class_count: usize,
}

impl Metric for Perplexity {
    fn compute(&self, statistics: &[f64]) -> Result<Score> {
        let totals = checked(statistics, self.class_count)?;
        Ok(Score::One((totals[0] / totals[1]).exp()))
    }
}

/// The root of the mean squared error of all values.
pub fn rmse<const D: usize>(output: &Tensor<D>, target: &Tensor<D>) -> Result<MetricValue> {
    let (found, wanted) = (output.dims(), target.dims());
    ensure!(found == wanted, "rmse got an output of shape {found:?} and a target of {wanted:?}");
    let output = widened(output);
    let target = widened(target).cast(output.dtype());
    let total = (output - target).square().sum();
    let count = total.full_like(found.iter().product::<usize>() as f64);
    Ok(MetricValue::of(Rmse, Tensor::cat(vec![total, count], 0)))
}

#[derive(Debug)]
struct Rmse;

impl Metric for Rmse {
    fn compute(&self, statistics: &[f64]) -> Result<Score> {
        Ok(Score::One((statistics[0] / statistics[1]).sqrt()))
    }
}
