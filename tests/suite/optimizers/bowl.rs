//! A task whose gradients need no matrix product, so that they are the same on every device.

use burn::module::{Module, Param};
use burn::tensor::{Device, Tensor};
use nilas_core::{AnyTensor, Context, Optimization, Rng, Seed, Task, Weights};
use nilas_data::{DataLoader, from_fn};
use nilas_tests::Result;
use nilas_trainer::{Loader, TrainerBuilder};

use crate::support::{assert_close, values};

/// Each value is pulled towards a target that moves with the batch's number.
#[derive(Module, Debug)]
pub struct Bowl {
    /// Two have one shape, one is tall, and the last is large enough to be sharded and cut into chunks.
    pub matrices: Vec<Param<Tensor<2>>>,
    pub filter: Param<Tensor<4>>,
    pub vectors: Vec<Param<Tensor<1>>>,
    /// It has a gradient only in every third batch.
    pub rare: Param<Tensor<2>>,
    /// Whether `rare` always has one. The step then reads no value, and can be replayed.
    pub is_steady: bool,
    #[module(skip)]
    pub optimization: fn() -> Optimization,
}

/// A batch with this number has a finite loss, whose gradient overflows.
pub const OVERFLOWING: f32 = -3.0;

/// The two directions that the targets of the parameter at this place move in.
pub fn directions(place: usize, len: usize) -> [Vec<f32>; 2] {
    let mut rng = Seed(5).derive("directions", place as u64).rng();
    [(); 2].map(|()| (0..len).map(|_| rng.normal()).collect())
}

impl Bowl {
    pub fn new(optimization: fn() -> Optimization, device: &Device) -> Self {
        fn draw<const D: usize>(dims: [usize; D], device: &Device) -> Param<Tensor<D>> {
            let seed = Seed(4).derive("weights", dims.iter().product::<usize>() as u64);
            Param::from_tensor(seed.rng().normal_tensor(dims, device))
        }
        Self {
            matrices: [[8, 16], [8, 16], [10, 6], [41, 611]].map(|dims| draw(dims, device)).into(),
            filter: draw([16, 3, 2, 2], device),
            vectors: vec![draw([7], device)],
            rare: draw([8, 16], device),
            is_steady: false,
            optimization,
        }
    }

    /// Adds more parameters than one launch on a GPU takes.
    pub fn with_many_vectors(mut self, device: &Device) -> Self {
        let vector = |len| Param::from_tensor(Seed(6).rng().normal_tensor([len], device));
        self.vectors.extend((1..100).map(vector));
        self
    }

    pub fn values(&self) -> Vec<Vec<f32>> {
        Weights::of(self).iter().map(|(_, weight)| values(weight.clone())).collect()
    }
}

impl Task for Bowl {
    type Batch = Tensor<1>;

    fn training_step(
        &mut self,
        batch: Tensor<1>,
        _: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        let number = if self.is_steady { 0.0 } else { values(batch.clone())[0] };
        let mut weights: Vec<AnyTensor> = self.matrices.iter().map(|x| x.val().into()).collect();
        weights.push(self.filter.val().into());
        weights.extend(self.vectors.iter().map(|x| x.val().into()));
        if number % 3.0 == 0.0 {
            weights.push(self.rare.val().into());
        }
        let mut loss = batch.zeros_like();
        for (place, weight) in weights.into_iter().map(AnyTensor::flatten).enumerate() {
            let [first, second] = directions(place, weight.dims()[0])
                .map(|all| Tensor::<1>::from_data(&all[..], (&batch.device(), batch.dtype())));
            let target = first * batch.clone().cos() + second * (batch.clone() * 0.7).sin();
            loss = loss + (weight - target).square().sum() * 0.5;
        }
        Ok(if number == OVERFLOWING { loss * 1e30 } else { loss })
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok((self.optimization)())
    }
}

pub fn batches(numbers: impl IntoIterator<Item = f32>) -> Loader<Tensor<1>> {
    let numbers: Vec<_> = numbers.into_iter().collect();
    let dataset = from_fn(numbers.len(), move |index: usize, _: &mut Rng| Ok(numbers[index]));
    Box::new(DataLoader::new(dataset).batch_size(1))
}

pub fn counting(count: usize) -> Loader<Tensor<1>> {
    batches((0..count).map(|number| number as f32))
}

/// Returns each parameter's values after one epoch.
pub fn train(
    builder: TrainerBuilder<Bowl>,
    task: impl FnOnce(&Device) -> Bowl,
    mut batches: Loader<Tensor<1>>,
) -> Result<Vec<Vec<f32>>> {
    let mut trainer = builder.max_epochs(1).build()?;
    let mut task = task(trainer.device());
    trainer.fit(&mut task, &mut *batches, ())?;
    Ok(task.values())
}

/// Compares how far each parameter has moved from `start`.
#[track_caller]
pub fn assert_moved_alike(
    what: &str,
    start: &Bowl,
    [found, expected]: [&[Vec<f32>]; 2],
    limit: f64,
) {
    let start = start.values();
    assert_eq!([found.len(), expected.len()], [start.len(); 2]);
    for (place, start) in start.iter().enumerate() {
        let [found, expected] = [found, expected].map(|all| {
            all[place].iter().zip(start).map(|(new, old)| new - old).collect::<Vec<_>>()
        });
        assert!(expected.iter().any(|change| change.abs() > 1e-3), "{what}: {place} stood still");
        assert_close(&format!("{what}: parameter {place}"), &found, &expected, limit);
    }
}
