use burn::tensor::activation::log_softmax;
use burn::tensor::{Device, Int, Tensor, TensorData};
use nilas_core::{Result, ensure};
use nilas_kernels::cpu;

use crate::cast::cast_to;
use crate::nn::or_stock;
use crate::widen;

/// A batch's weight is a whole number, and the largest class weight counts for this much in it.
const LARGEST_CLASS_WEIGHT: f64 = (1 << 16) as f64;

/// Cross-entropy with the options of PyTorch's `CrossEntropyLoss`.
///
/// The loss is a mean over the samples that count, and their number differs from batch to batch.
/// Give [`batch_weight`](Self::batch_weight) to `Context::set_batch_weight`, and accumulated
/// batches and ranks together have the gradient of one large batch.
///
/// ```
/// use burn::tensor::{Device, Int, Tensor};
/// use nilas_precision::loss::CrossEntropy;
///
/// let device = Device::flex();
/// let criterion = CrossEntropy::new().label_smoothing(0.1);
/// let classes = Tensor::<1, Int>::from_ints([1, -100, 0], &device);
/// assert_eq!(criterion.batch_weight(&classes)?, 2);
/// let loss = criterion.forward(Tensor::zeros([3, 2], &device), classes)?;
/// assert!((loss.into_scalar::<f32>() - 2f32.ln()).abs() < 1e-6);
/// # Ok::<(), nilas_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct CrossEntropy {
    ignore_index: i64,
    label_smoothing: f64,
    class_weights: Option<Vec<f32>>,
}

impl Default for CrossEntropy {
    fn default() -> Self {
        Self::new()
    }
}

impl CrossEntropy {
    /// Ignores class -100, without smoothing or weights.
    pub fn new() -> Self {
        Self { ignore_index: -100, label_smoothing: 0.0, class_weights: None }
    }

    /// Leaves out the samples of this class, in place of those of -100.
    pub fn ignore_index(self, ignore_index: i64) -> Self {
        Self { ignore_index, ..self }
    }

    /// Spreads this share of each target evenly over all classes.
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }

    /// Has each class's samples count for this much.
    pub fn class_weights(self, weights: impl Into<Vec<f32>>) -> Self {
        Self { class_weights: Some(weights.into()), ..self }
    }

    /// The loss of `[batch, classes]` logits. It is 0 if no sample counts, where PyTorch's is NaN.
    /// A class that the logits don't have is an error on a CPU. It makes the loss NaN on a GPU, which
    /// isn't waited for.
    pub fn forward(&self, logits: Tensor<2>, classes: Tensor<1, Int>) -> Result<Tensor<1>> {
        self.check()?;
        let ([rows, columns], [samples]) = (logits.dims(), classes.dims());
        ensure!(rows == samples, "cross-entropy got {rows} rows of logits and {samples} classes");
        let weights = self.class_weights.as_ref().map_or(columns, Vec::len);
        ensure!(weights == columns, "there are {weights} class weights for {columns} classes");
        if classes.device() == Device::flex() {
            for class in classes.to_data().iter::<i64>() {
                ensure!(
                    class == self.ignore_index || (0..columns as i64).contains(&class),
                    "class {class} is out of range for logits of {columns} classes"
                );
            }
        }
        let logits = widen(logits);
        let is_plain = self.class_weights.is_none() && self.label_smoothing == 0.0;
        let tuned = is_plain.then(|| cpu::cross_entropy(&logits, &classes, self.ignore_index));
        Ok(or_stock(tuned.flatten(), || self.compose(logits, classes)))
    }

    /// The number of samples that count, or with class weights a multiple of their total weight.
    /// It reads `classes`, and so waits for their device.
    pub fn batch_weight(&self, classes: &Tensor<1, Int>) -> Result<usize> {
        self.check()?;
        let classes = classes.to_data();
        let counted = classes.iter::<i64>().filter(|class| *class != self.ignore_index);
        let Some(weights) = &self.class_weights else { return Ok(counted.count()) };
        let mut total = 0.0;
        for class in counted {
            let known = 0..weights.len() as i64;
            ensure!(known.contains(&class), "class {class} has no weight; {known:?} have");
            total += f64::from(weights[class as usize]);
        }
        let largest = f64::from(weights.iter().copied().fold(0.0, f32::max));
        Ok((total / largest * LARGEST_CLASS_WEIGHT).ceil() as usize)
    }

    fn check(&self) -> Result<()> {
        let (smoothing, ignored) = (self.label_smoothing, self.ignore_index);
        ensure!((0.0..=1.0).contains(&smoothing), "label_smoothing is {smoothing}; use 0 to 1");
        ensure!(i32::try_from(ignored).is_ok(), "ignore_index {ignored} doesn't fit in 32 bits");
        if let Some(weights) = &self.class_weights {
            for (class, weight) in weights.iter().enumerate() {
                ensure!(weight.is_finite() && *weight >= 0.0, "class {class} has weight {weight}");
            }
            ensure!(weights.iter().any(|weight| *weight > 0.0), "no class has a weight above 0");
        }
        Ok(())
    }

    /// Computes the loss with Burn's operations.
    fn compose(&self, logits: Tensor<2>, classes: Tensor<1, Int>) -> Tensor<1> {
        let [_, columns] = logits.dims();
        let log_probabilities = log_softmax(logits, 1);
        let dtype = log_probabilities.dtype();
        let classes: Tensor<2, Int> = classes.unsqueeze_dim(1);
        let is_ignored = classes.clone().equal_elem(self.ignore_index);
        // A GPU doesn't check an index, and would read whatever lies beside the row.
        let known = classes.clone().clamp(0, columns as i64 - 1);
        let is_unknown = classes.not_equal(known.clone());
        let counted = cast_to(is_ignored.clone().bool_not().float(), dtype);

        let mut losses = -log_probabilities.clone().gather(1, known.clone());
        let mut weights = counted.clone();
        let mut of_all_classes = log_probabilities;
        if let Some(table) = &self.class_weights {
            let table = TensorData::new(table.clone(), [columns]);
            let table = Tensor::<1>::from_data(table, (&known.device(), dtype));
            let own: Tensor<2> = table.clone().select(0, known.flatten(0, 1)).unsqueeze_dim(1);
            (losses, weights) = (losses * own.clone(), weights * own);
            of_all_classes = of_all_classes * table.unsqueeze();
        }
        if self.label_smoothing > 0.0 {
            losses = losses * (1.0 - self.label_smoothing)
                - of_all_classes.mean_dim(1) * self.label_smoothing;
        }
        // As a factor, the NaN reaches the gradient too, and the step isn't taken.
        let factors = counted.mask_fill(is_unknown, f32::NAN).mask_fill(is_ignored.clone(), 0.0);
        let total = (losses.mask_fill(is_ignored, 0.0) * factors).sum();
        let weight = weights.sum();
        total / weight.clone().mask_fill(weight.equal_elem(0.0), 1.0)
    }
}
