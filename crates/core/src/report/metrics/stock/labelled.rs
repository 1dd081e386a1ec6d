//! A classifier's logits with the true classes, and the checks that all its metrics share.

use burn::tensor::{Bool, DType, FloatDType, IndexingUpdateOp, Int, IntDType, Tensor};

use crate::{Result, ensure};

pub(super) const IGNORED: i64 = -100;

/// A batch's counts are `f32`, which has every whole number up to this.
const MAX_SAMPLES: usize = 1 << 24;

/// `tensor` apart from its graph, in `f32` or wider.
pub(super) fn widened<const D: usize>(tensor: &Tensor<D>) -> Tensor<D> {
    let tensor = tensor.clone().without_autodiff();
    if tensor.dtype() == DType::F64 { tensor } else { tensor.cast(FloatDType::F32) }
}

/// Marks the samples of class `ignored`, so that every metric leaves them out, as torchmetrics's
/// `ignore_index` does. It can be one of the logits' classes, or any other value.
///
/// ```
/// # use burn::tensor::{Int, Tensor};
/// use nilas_core::metrics::{accuracy, ignore_index};
///
/// # fn step(context: &mut nilas_core::Context, logits: Tensor<2>, classes: Tensor<1, Int>)
/// # -> nilas_core::Result<()> {
/// context.log("val_accuracy", accuracy(&logits, &ignore_index(&classes, 255))?);
/// # Ok(()) }
/// ```
pub fn ignore_index(classes: &Tensor<1, Int>, ignored: i64) -> Tensor<1, Int> {
    let classes = signed(classes);
    if classes.dtype() == DType::I32 && i32::try_from(ignored).is_err() {
        return classes;
    }
    classes.clone().mask_fill(classes.equal_elem(ignored), IGNORED)
}

/// `classes` in a type that can hold [`IGNORED`] and the index of a confusion matrix's cell. Masks
/// for segmentation often come as bytes.
fn signed(classes: &Tensor<1, Int>) -> Tensor<1, Int> {
    let classes = classes.clone().without_autodiff();
    match classes.dtype() {
        DType::I32 | DType::I64 => classes,
        DType::U32 | DType::U64 => classes.cast(IntDType::I64),
        _ => classes.cast(IntDType::I32),
    }
}

pub(super) struct Labelled {
    /// With a column for each class, and so at least two.
    pub logits: Tensor<2>,
    /// A column, as they were given.
    pub given: Tensor<2, Int>,
    /// A column of classes that are all safe as indices.
    pub classes: Tensor<2, Int>,
    pub is_ignored: Tensor<2, Bool>,
}

impl Labelled {
    pub fn new(logits: &Tensor<2>, classes: &Tensor<1, Int>) -> Result<Self> {
        let ([rows, columns], [samples]) = (logits.dims(), classes.dims());
        ensure!(rows == samples, "a metric got {rows} rows of logits and {samples} classes");
        ensure!(
            rows > 0 && columns > 0,
            "a metric got no logits: their shape is [{rows}, {columns}]"
        );
        ensure!(rows <= MAX_SAMPLES, "a metric got {rows} samples at once; it takes {MAX_SAMPLES}");
        let mut logits = widened(logits);
        if columns == 1 {
            logits = Tensor::cat(vec![logits.zeros_like(), logits], 1);
        }
        let given: Tensor<2, Int> = signed(classes).unsqueeze_dim(1);
        let classes = given.clone().clamp(0, columns.max(2) as i64 - 1);
        Ok(Self { logits, is_ignored: given.clone().equal_elem(IGNORED), given, classes })
    }

    pub fn class_count(&self) -> usize {
        self.logits.dims()[1]
    }

    /// `0, 1, 2, ..` in each row, in the shape of the logits.
    pub fn columns(&self) -> Tensor<2, Int> {
        let options = (&self.logits.device(), self.classes.dtype());
        let row = Tensor::<1, Int>::arange(0..self.class_count() as i64, options);
        row.unsqueeze::<2>().expand(self.logits.dims())
    }

    /// A column. Burn's `argmax` doesn't say which of equal values it takes.
    pub fn predicted(&self) -> Tensor<2, Int> {
        let best = self.logits.clone().max_dim(1).expand(self.logits.dims());
        let last = self.class_count() as i64 - 1;
        self.columns().mask_fill(self.logits.clone().not_equal(best), last).min_dim(1)
    }

    /// The sum of a column over the samples that count.
    pub fn total(&self, column: Tensor<2>) -> Tensor<1> {
        column.cast(self.logits.dtype()).mask_fill(self.is_ignored.clone(), 0.0).sum()
    }

    /// How many samples count.
    pub fn count(&self) -> Tensor<1> {
        self.total(self.classes.ones_like().float())
    }

    /// How many of the samples that count, and aren't `left_out`, fall in each of the bins.
    pub fn histogram(
        &self,
        bin: Tensor<2, Int>,
        bins: usize,
        left_out: Option<Tensor<2, Bool>>,
    ) -> Tensor<1> {
        let dtype = self.logits.dtype();
        let mut ones = self.is_ignored.clone().bool_not().float().cast(dtype);
        if let Some(left_out) = left_out {
            ones = ones.mask_fill(left_out, 0.0);
        }
        let empty = Tensor::<1>::zeros([bins], (&self.logits.device(), dtype));
        empty.select_assign(0, bin.flatten(0, 1), ones.flatten(0, 1), IndexingUpdateOp::Add)
    }

    /// `statistics`, after the counts that [`checked`] reads.
    pub fn with_checks(&self, statistics: impl IntoIterator<Item = Tensor<1>>) -> Tensor<1> {
        let unknown = self.total(self.given.clone().not_equal(self.classes.clone()).float());
        let undefined = self.total(self.logits.clone().is_nan().any_dim(1).float());
        Tensor::cat([unknown, undefined].into_iter().chain(statistics).collect(), 0)
    }
}

/// The statistics that [`Labelled::with_checks`] was given. They are all NaN if a logit was.
pub(super) fn checked(statistics: &[f64], class_count: usize) -> Result<Vec<f64>> {
    let (unknown, undefined) = (statistics[0], statistics[1]);
    check_classes(unknown as u64, class_count)?;
    Ok(statistics[2..]
        .iter()
        .map(|value| if undefined > 0.0 { f64::NAN } else { *value })
        .collect())
}

pub(super) fn check_classes(unknown: u64, class_count: usize) -> Result<()> {
    ensure!(
        unknown == 0,
        "the class of {unknown} of the samples is neither {IGNORED} nor one of the logits' 0 to {}; \
         to leave out another value, pass the classes through metrics::ignore_index",
        class_count - 1
    );
    Ok(())
}
