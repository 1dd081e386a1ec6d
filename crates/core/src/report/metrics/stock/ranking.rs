//! Metrics of the order of all samples.

use burn::tensor::{Int, Tensor};

use super::labelled::{IGNORED, Labelled, check_classes};
use crate::Result;
use crate::report::metrics::logged::MetricValue;
use crate::report::metrics::metric::{Metric, Score};

/// The area under the ROC curve: of class 1 if the logits are one column, and otherwise the mean
/// of each class's against the rest. As in torchmetrics, a class with no samples, or with all of
/// them, scores 0.
///
/// It keeps every sample's logits and class. All ranks together can keep 2 million such values in
/// a training epoch, since checkpoints hold them, and 16 million in an evaluation.
pub fn auroc(logits: &Tensor<2>, classes: &Tensor<1, Int>) -> Result<MetricValue> {
    let batch = Labelled::new(logits, classes)?;
    let metric = Auroc { class_count: batch.class_count(), is_binary: logits.dims()[1] == 1 };
    let classes = batch.given.float().cast(batch.logits.dtype());
    Ok(MetricValue::of(metric, Tensor::cat(vec![classes, batch.logits], 1).flatten(0, 1)))
}

#[derive(Debug)]
struct Auroc {
    class_count: usize,
    is_binary: bool,
}

impl Metric for Auroc {
    fn compute(&self, statistics: &[f64]) -> Result<Score> {
        let samples: Vec<(f64, &[f64])> = statistics
            .chunks_exact(1 + self.class_count)
            .map(|row| (row[0], &row[1..]))
            .filter(|(class, _)| *class != IGNORED as f64)
            .collect();
        let known = 0.0..self.class_count as f64;
        let unknown = samples.iter().filter(|(class, _)| !known.contains(class)).count();
        check_classes(unknown as u64, self.class_count)?;
        if self.is_binary {
            let scored = samples.iter().map(|(class, logits)| (logits[1], *class == 1.0));
            return Ok(Score::One(area(scored.collect())));
        }
        let normalizers: Vec<_> = samples.iter().map(|(_, logits)| normalizer(logits)).collect();
        let of_class = |column: usize| {
            let scored =
                samples.iter().zip(&normalizers).map(|((class, logits), (max, log_sum))| {
                    (logits[column] - max - log_sum, *class == column as f64)
                });
            area(scored.collect())
        };
        Ok(Score::One((0..self.class_count).map(of_class).sum::<f64>() / self.class_count as f64))
    }

    fn is_joined(&self) -> bool {
        true
    }
}

/// The two terms of a softmax's logarithm. The sum is in sorted order, so that the same
/// probabilities in other columns still tie.
fn normalizer(logits: &[f64]) -> (f64, f64) {
    let max = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let mut terms: Vec<f64> = logits.iter().map(|logit| (logit - max).exp()).collect();
    terms.sort_by(f64::total_cmp);
    (max, terms.iter().sum::<f64>().ln())
}

/// The chance that a positive sample scores above a negative one, where a tie counts half.
fn area(mut samples: Vec<(f64, bool)>) -> f64 {
    if samples.iter().any(|(score, _)| score.is_nan()) {
        return f64::NAN;
    }
    samples.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut wins, mut positives, mut negatives) = (0.0, 0.0, 0.0);
    for tied in samples.chunk_by(|a, b| a.0 == b.0) {
        let tied_positives = tied.iter().filter(|(_, is_positive)| *is_positive).count() as f64;
        let tied_negatives = tied.len() as f64 - tied_positives;
        wins += tied_positives * (negatives + tied_negatives / 2.0);
        positives += tied_positives;
        negatives += tied_negatives;
    }
    if positives * negatives == 0.0 { 0.0 } else { wins / (positives * negatives) }
}
