//! Random batches of pictures and of tokens.

use ndarray::{Array1, Array3};
use nilas_trainer::data::from_fn;
use nilas_trainer::prelude::*;

use super::task::{Pictures, Tokens, on_gpu};

const CLASSES: usize = 1000;

/// A loader with the batches of one benchmark.
pub struct Data<B> {
    pub loader: Loader<B>,
    pub pace: Pace,
}

/// The number of steps in the warm-up, and in each of the five timed laps.
#[derive(Clone, Copy)]
pub struct Pace {
    pub warm_up: usize,
    pub lap: usize,
}

impl Pace {
    const USUAL: Self = Self { warm_up: 12, lap: 4 };

    pub fn steps(self) -> usize {
        self.warm_up + 5 * self.lap
    }
}

fn workers() -> usize {
    if on_gpu() { 8 } else { 0 }
}

pub fn pictures(sizes: [usize; 3]) -> Data<Pictures> {
    picture_batches(sizes, Pace::USUAL)
}

/// A step that keeps changing has this long to get the kernels that it needs.
pub fn pictures_with_a_long_warm_up(sizes: [usize; 3]) -> Data<Pictures> {
    picture_batches(sizes, Pace { warm_up: 50, lap: 10 })
}

fn picture_batches([batch, channels, side]: [usize; 3], pace: Pace) -> Data<Pictures> {
    let mut rng = Seed(0).rng();
    let pool: [_; 4] = std::array::from_fn(|_| {
        Array3::from_shape_simple_fn([channels, side, side], || rng.normal())
    });
    let sample =
        move |index: usize, _: &mut Rng| Ok((pool[index % 4].clone(), (index % CLASSES) as i64));
    let loader = DataLoader::new(from_fn(batch * pace.steps(), sample)).batch_size(batch);
    let loader = loader.num_workers(workers()).pin_memory(on_gpu());
    Data { loader: Box::new(loader), pace }
}

pub fn tokens([batch, length]: [usize; 2], vocabulary: usize) -> Data<Tokens> {
    token_batches([batch, vocabulary], Pace::USUAL, Box::new(move |_| length))
}

/// Each batch has a new length, from 64 to 1,024.
pub fn tokens_of_many_lengths(batch: usize, vocabulary: usize) -> Data<Tokens> {
    let pace = Pace { warm_up: 200, lap: 20 };
    token_batches([batch, vocabulary], pace, Box::new(|step| 64 + step * 367 % 961))
}

fn token_batches(
    [batch, vocabulary]: [usize; 2],
    pace: Pace,
    length_at: Box<dyn Fn(usize) -> usize + Send + Sync>,
) -> Data<Tokens> {
    let sample = move |index: usize, rng: &mut Rng| {
        let mut draw = || {
            Array1::from_shape_simple_fn(length_at(index / batch), || rng.below(vocabulary) as i64)
        };
        Ok((draw(), draw()))
    };
    let loader = DataLoader::new(from_fn(batch * pace.steps(), sample)).batch_size(batch);
    let loader = loader.num_workers(workers()).pin_memory(on_gpu());
    Data { loader: Box::new(loader), pace }
}
