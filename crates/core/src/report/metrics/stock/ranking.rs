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
/// a training epoch, since checkpoints hold them, and 16 million in an evaluation. If the number
/// of batches is known, a run that would pass a limit is refused at its second batch.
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
        let odds: Vec<f64> = samples.iter().flat_map(|(_, logits)| log_odds(logits)).collect();
        let of_class = |column: usize| {
            let rows = samples.iter().zip(odds.chunks_exact(self.class_count));
            area(rows.map(|((class, _), odds)| (odds[column], *class == column as f64)).collect())
        };
        Ok(Score::One((0..self.class_count).map(of_class).sum::<f64>() / self.class_count as f64))
    }

    fn is_joined(&self) -> bool {
        true
    }
}

/// `ln(p / (1 - p))` for each probability of the logits' softmax. It ranks samples as `p` does, but
/// it doesn't round to a tie when `p` is near 0 or 1, as it is for a confident model.
fn log_odds(logits: &[f64]) -> Vec<f64> {
    if logits.iter().any(|logit| logit.is_nan()) {
        return vec![f64::NAN; logits.len()];
    }
    // Sums are taken in sorted order, so that the same probabilities in other columns still tie.
    let mut sorted = logits.to_vec();
    sorted.sort_by(f64::total_cmp);
    let (best, second) = (sorted[sorted.len() - 1], sorted[sorted.len() - 2]);
    let sum_below = |top: f64, logits: &[f64]| -> f64 {
        logits.iter().map(|&logit| if logit == top { 1.0 } else { (logit - top).exp() }).sum()
    };
    let total = sum_below(best, &sorted);
    // Subtracting the best class's term from the total would cancel all the others' digits.
    let of_best = best - second - sum_below(second, &sorted[..sorted.len() - 1]).ln();
    let of_other = |logit: f64| logit - best - (total - (logit - best).exp()).ln();
    logits.iter().map(|&logit| if logit == best { of_best } else { of_other(logit) }).collect()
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
