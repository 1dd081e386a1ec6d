//! From samples to a batch on the host. This runs on a worker.

use ndarray::{
    Array, Array1, Array2, ArrayView, Axis, Dimension, Ix0, Ix1, Ix2, Ix3, Ix4, Ix5, RemoveAxis,
};
use nilas_core::{Error, Result, ensure};

use crate::HostBatch;

/// A sample that can be joined with others.
///
/// Arrays, `ndarray`'s or Rust's, stack along a new first axis, numbers make a row, [`Padded`] sequences are padded,
/// strings make a list, and tuples go part by part. Implement it for a type of your own to get
/// PyTorch's `collate_fn`.
pub trait Collate: Sized + Send + 'static {
    /// A batch on the host.
    type Host: HostBatch;

    /// There is at least one sample.
    fn collate(samples: Vec<Self>) -> Result<Self::Host>;
}

fn stack<A: Clone, D: Dimension>(mut samples: Vec<Array<A, D>>) -> Result<Array<A, D::Larger>> {
    if samples.len() == 1 {
        return Ok(samples.remove(0).insert_axis(Axis(0)));
    }
    let first = samples.first().ok_or_else(|| Error::invalid("there is no sample to stack"))?;
    let mut dims = first.raw_dim().insert_axis(Axis(0));
    dims[0] = samples.len();
    let mut values = Vec::with_capacity(dims.size());
    for sample in &samples {
        ensure!(
            sample.shape() == first.shape(),
            "samples of the shapes {:?} and {:?} can't be stacked; wrap sequences in Padded",
            first.shape(),
            sample.shape()
        );
        match sample.as_slice() {
            Some(dense) => values.extend_from_slice(dense),
            None => values.extend(sample.iter().cloned()),
        }
    }
    Array::from_shape_vec(dims, values).map_err(Error::failed)
}

/// Stacks sequences that differ in the length of their first axis, with `padding` after the short
/// ones: PyTorch's `pad_sequence` with `batch_first`.
///
/// ```
/// use ndarray::{arr2, aview1};
///
/// let padded = nilas_data::pad_sequence(&[aview1(&[1, 2]), aview1(&[3])], 0)?;
/// assert_eq!(padded, arr2(&[[1, 2], [3, 0]]));
/// # Ok::<(), nilas_data::Error>(())
/// ```
pub fn pad_sequence<A: Clone, D: RemoveAxis>(
    sequences: &[ArrayView<A, D>],
    padding: A,
) -> Result<Array<A, D::Larger>> {
    let longest = sequences.iter().max_by_key(|sequence| sequence.shape().first().copied());
    let longest = longest.filter(|longest| longest.ndim() > 0);
    let longest = longest.ok_or_else(|| Error::invalid("there is no sequence to pad"))?;
    let mut dims = longest.raw_dim().insert_axis(Axis(0));
    dims[0] = sequences.len();
    let mut values = Vec::with_capacity(dims.size());
    for (index, sequence) in sequences.iter().enumerate() {
        ensure!(
            sequence.shape().get(1..) == longest.shape().get(1..),
            "sequences of the shapes {:?} and {:?} differ beyond their first axis",
            longest.shape(),
            sequence.shape()
        );
        match sequence.as_slice() {
            Some(dense) => values.extend_from_slice(dense),
            None => values.extend(sequence.iter().cloned()),
        }
        values.resize((index + 1) * longest.len(), padding.clone());
    }
    Array::from_shape_vec(dims, values).map_err(Error::failed)
}

/// A sequence along an array's first axis. A batch of them is a pair: the sequences, padded with
/// zeros to the longest, and their lengths.
#[derive(Clone, Debug)]
pub struct Padded<S>(pub S);

/// As [`Padded`], with a value to pad with, such as a loss's ignored index.
#[derive(Clone, Debug)]
pub struct PaddedWith<S, A>(pub S, pub A);

/// Padded sequences, and their lengths.
type WithLengths<S> = (S, Array1<i64>);

fn pad<A: Clone, D: RemoveAxis>(
    sequences: &[ArrayView<A, D>],
    padding: A,
) -> Result<WithLengths<Array<A, D::Larger>>> {
    let lengths = sequences.iter().map(|view| view.len_of(Axis(0)) as i64).collect();
    Ok((pad_sequence(sequences, padding)?, lengths))
}

macro_rules! collate_elements {
    ($($element:ty),*) => {$(
        impl Collate for $element {
            type Host = Array1<Self>;

            fn collate(samples: Vec<Self>) -> Result<Self::Host> {
                Ok(samples.into())
            }
        }

        impl<const N: usize> Collate for [$element; N] {
            type Host = Array2<$element>;

            fn collate(samples: Vec<Self>) -> Result<Self::Host> {
                Ok(samples.into())
            }
        }

        collate_elements!(@stack $element: Ix0 Ix1 Ix2 Ix3 Ix4 Ix5);
        collate_elements!(@pad $element: Ix1 Ix2 Ix3 Ix4 Ix5);
    )*};
    (@stack $element:ty: $($dimension:ty)*) => {$(
        impl Collate for Array<$element, $dimension> {
            type Host = Array<$element, <$dimension as Dimension>::Larger>;

            fn collate(samples: Vec<Self>) -> Result<Self::Host> {
                stack(samples)
            }
        }
    )*};
    (@pad $element:ty: $($dimension:ty)*) => {$(
        impl Collate for Padded<Array<$element, $dimension>> {
            type Host = (Array<$element, <$dimension as Dimension>::Larger>, Array1<i64>);

            fn collate(samples: Vec<Self>) -> Result<Self::Host> {
                let views: Vec<_> = samples.iter().map(|sample| sample.0.view()).collect();
                pad(&views, Default::default())
            }
        }

        impl Collate for PaddedWith<Array<$element, $dimension>, $element> {
            type Host = (Array<$element, <$dimension as Dimension>::Larger>, Array1<i64>);

            fn collate(samples: Vec<Self>) -> Result<Self::Host> {
                let padding = samples.first().map(|sample| sample.1).unwrap_or_default();
                // NaN is a padding like any other.
                let is_same = |other: $element| other.to_string() == padding.to_string();
                ensure!(
                    samples.iter().all(|sample| is_same(sample.1)),
                    "the samples of a batch ask for different padding"
                );
                let views: Vec<_> = samples.iter().map(|sample| sample.0.view()).collect();
                pad(&views, padding)
            }
        }
    )*};
}
collate_elements!(f32, f64, i32, i64, u8, u32, bool);

impl Collate for String {
    type Host = Vec<String>;

    fn collate(samples: Vec<Self>) -> Result<Vec<String>> {
        Ok(samples)
    }
}

macro_rules! collate_tuples {
    ($(($($part:ident $index:tt),*))*) => {$(
        impl<$($part: Collate),*> Collate for ($($part,)*) {
            type Host = ($($part::Host,)*);

            fn collate(samples: Vec<Self>) -> Result<Self::Host> {
                let parts: ($(Vec<$part>,)*) = samples.into_iter().collect();
                Ok(($($part::collate(parts.$index)?,)*))
            }
        }
    )*};
}
collate_tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4));
