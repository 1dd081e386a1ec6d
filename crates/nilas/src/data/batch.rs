//! Joins samples of any rank into a batch, and uploads it.

use std::hash::{Hash, Hasher};

use ndarray::{ArrayD, ArrayViewD, Axis, Ix1, Ix2, Ix3, Ix4, Ix5, Ix6};
use nilas_datasets::Mixup;
use nilas_pytorch::Value;
use nilas_trainer::core::ensure;
use nilas_trainer::data::{Collate, HostBatch, Staged, Uploader, pad_sequence};
use nilas_trainer::prelude::{Error, Result, Rng};

pub struct Sample {
    /// The model's inputs, and then the target.
    pub parts: Vec<Part>,
    /// It comes with the place of the pictures. A batch is mixed with its first sample's generator.
    pub mixup: Option<(Mixup, usize, Rng)>,
}

/// The samples' parts. A batch that is mixed also has the partners' targets, and each picture's own share.
pub struct Batch(Vec<Part>);

pub enum Part {
    Floats(ArrayD<f32>),
    /// Sequences of integers are padded to the batch's longest, and at least to `least_len`.
    Ints {
        values: ArrayD<i64>,
        /// It is `None` for tokens if their padding token isn't known.
        padding: Option<i64>,
        least_len: usize,
        is_boolean: bool,
    },
}

impl Collate for Sample {
    type Host = Batch;

    fn collate(samples: Vec<Self>) -> Result<Batch> {
        let column =
            |place: usize| Vec::from_iter(samples.iter().map(|sample| &sample.parts[place]));
        let count = samples[0].parts.len();
        let mut parts =
            (0..count).map(|place| Part::join(&column(place))).collect::<Result<Vec<_>>>()?;
        if let Some((mixup, place, mut rng)) = samples[0].mixup.clone()
            && let Part::Floats(values) = &mut parts[place]
        {
            let mut pictures = std::mem::take(values)
                .into_dimensionality()
                .map_err(|_| Error::invalid("only pictures can be mixed"))?;
            let share = mixup.mix(&mut pictures, &mut rng);
            *values = pictures.into_dyn();
            let mut partners = column(count - 1);
            partners.rotate_right(1);
            parts.extend([Part::join(&partners)?, Part::Floats(ArrayD::from_elem(vec![1], share))]);
        }
        Ok(Batch(parts))
    }
}

impl Part {
    fn join(parts: &[&Self]) -> Result<Self> {
        let (mut floats, mut integers) = (Vec::new(), Vec::new());
        for part in parts {
            match part {
                Self::Floats(values) => floats.push(values.view()),
                Self::Ints { values, .. } => integers.push(values.view()),
            }
        }
        let Self::Ints { padding, least_len, is_boolean, .. } = *parts[0] else {
            return stack(&floats).map(Self::Floats);
        };
        let values = if integers.iter().all(|own| own.ndim() == 1) {
            let is_even = integers.iter().all(|own| own.len() == integers[0].len().max(least_len));
            ensure!(
                is_even || padding.is_some(),
                "the texts differ in length, and their padding token isn't known. Set text.pad_token_id"
            );
            let shortest_allowed = ArrayD::zeros(vec![least_len]);
            integers.push(shortest_allowed.view());
            let mut padded = pad_sequence(&integers, padding.unwrap_or(0))?;
            padded.remove_index(Axis(0), parts.len());
            padded
        } else {
            stack(&integers)?
        };
        Ok(Self::Ints { values, padding, least_len, is_boolean })
    }

    fn upload(self, uploader: &Uploader) -> Result<Staged<Value>> {
        // A replayed step must be given the very tensors that were uploaded, so each needs its rank now.
        macro_rules! with_its_rank {
            ($values:expr) => {
                with_its_rank!($values, 1 Ix1, 2 Ix2, 3 Ix3, 4 Ix4, 5 Ix5, 6 Ix6)
            };
            ($values:expr, $($rank:literal $dimension:ty),*) => {
                match $values.ndim() {
                    $($rank => Ok($values.into_dimensionality::<$dimension>().map_err(Error::failed)?.upload(uploader)?.map(Value::from)),)*
                    rank => Err(Error::invalid(format!("a batch may have 6 axes, and this one has {rank}"))),
                }
            };
        }
        match self {
            Self::Floats(values) => with_its_rank!(values),
            Self::Ints { values, is_boolean: false, .. } => with_its_rank!(values),
            Self::Ints { values, .. } => {
                let values = values.mapv(|own| own != 0);
                with_its_rank!(values)
            }
        }
    }
}

fn stack<T: Copy>(samples: &[ArrayViewD<T>]) -> Result<ArrayD<T>> {
    let first = samples[0].shape();
    ndarray::stack(Axis(0), samples).map_err(|_| {
        let other =
            samples.iter().map(|own| own.shape()).find(|own| *own != first).unwrap_or_default();
        Error::invalid(format!(
            "samples have the shapes {first:?} and {other:?}, and only lists of integers are padded"
        ))
    })
}

impl HostBatch for Batch {
    type Batch = Vec<Value>;

    fn upload(self, uploader: &Uploader) -> Result<Staged<Vec<Value>>> {
        let parts =
            self.0.into_iter().map(|part| Ok(part.upload(uploader)?.map(|value| vec![value])));
        let join = |a: Staged<Vec<Value>>, b| a.zip(b).map(|(a, b)| [a, b].concat());
        parts
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .reduce(join)
            .ok_or_else(|| Error::invalid("the batch is empty"))
    }

    fn hash_values(&self, mut state: &mut dyn Hasher) {
        for part in &self.0 {
            match part {
                Part::Floats(values) => values.mapv(f32::to_bits).hash(&mut state),
                Part::Ints { values, .. } => values.hash(&mut state),
            }
        }
    }
}
