//! Hashes of batches, by which a run knows its data again.

use std::any::Any;

use burn::tensor::{Int, Tensor, TensorData};
use xxhash_rust::xxh3::Xxh3;

/// Adds a tensor's shape and values to `hash`, alike for every element type and so for every device.
fn hash_data(hash: &mut Xxh3, data: &TensorData) {
    for len in data.shape().iter() {
        hash.update(&(*len as u64).to_le_bytes());
    }
    let values: Vec<_> = data.iter::<f64>().flat_map(f64::to_le_bytes).collect();
    hash.update(&values);
}

trait Part: 'static {
    fn data(&self) -> TensorData;
}

impl<const D: usize> Part for Tensor<D> {
    fn data(&self) -> TensorData {
        self.to_data()
    }
}

impl<const D: usize> Part for Tensor<D, Int> {
    fn data(&self) -> TensorData {
        self.to_data()
    }
}

macro_rules! number_parts {
    ($($number:ty),*) => {$(
        impl Part for $number {
            fn data(&self) -> TensorData {
                TensorData::new(vec![*self as f64], [1])
            }
        }
    )*};
}
number_parts!(f32, f64, i32, i64, u64, usize);

/// Returns the first result of `$find::<$known, Part>($batch)` over all kinds of part.
macro_rules! try_each_part {
    ($find:ident, $batch:ident $(, $known:ty)?) => {
        None.or_else(|| $find::<$($known,)? Tensor<1>>($batch))
            .or_else(|| $find::<$($known,)? Tensor<2>>($batch))
            .or_else(|| $find::<$($known,)? Tensor<3>>($batch))
            .or_else(|| $find::<$($known,)? Tensor<4>>($batch))
            .or_else(|| $find::<$($known,)? Tensor<5>>($batch))
            .or_else(|| $find::<$($known,)? Tensor<1, Int>>($batch))
            .or_else(|| $find::<$($known,)? Tensor<2, Int>>($batch))
            .or_else(|| $find::<$($known,)? Tensor<3, Int>>($batch))
            .or_else(|| $find::<$($known,)? f32>($batch))
            .or_else(|| $find::<$($known,)? f64>($batch))
            .or_else(|| $find::<$($known,)? i32>($batch))
            .or_else(|| $find::<$($known,)? i64>($batch))
            .or_else(|| $find::<$($known,)? u64>($batch))
            .or_else(|| $find::<$($known,)? usize>($batch))
    };
}

fn pair<A: Part, B: Part>(batch: &dyn Any) -> Option<Vec<TensorData>> {
    batch.downcast_ref().map(|(first, second): &(A, B)| vec![first.data(), second.data()])
}

fn starting_with<A: Part>(batch: &dyn Any) -> Option<Vec<TensorData>> {
    let alone = batch.downcast_ref().map(|part: &A| vec![part.data()]);
    alone.or_else(|| try_each_part!(pair, batch, A))
}

/// The hash of a batch that is a tensor, a number or a pair of those. Any other is opaque.
pub(crate) fn hash_batch(batch: &dyn Any) -> Option<u64> {
    let mut hash = Xxh3::new();
    for data in try_each_part!(starting_with, batch)? {
        hash_data(&mut hash, &data);
    }
    Some(hash.digest())
}
