//! Tells discs, rings and crosses apart with Burn's stock layers, in mixed precision. Arguments are
//! trainer settings in TOML, such as `'precision = "32"'`.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::relu;
use ndarray::Array3;
use nilas_trainer::core::LearningRateMonitor;
use nilas_trainer::data::from_fn;
use nilas_trainer::prelude::*;

const SIDE: usize = 16;
type Batch = (Tensor<4>, Tensor<1, Int>);

fn picture(kind: usize, rng: &mut Rng) -> Array3<f32> {
    let [row, column, radius] =
        [(6.0, 4.0), (6.0, 4.0), (3.5, 2.0)].map(|(least, more)| least + more * rng.uniform());
    Array3::from_shape_fn([1, SIDE, SIDE], |(_, y, x)| {
        let down = (y as f32 - row).abs();
        let across = (x as f32 - column).abs();
        let distance = down.hypot(across);
        let inked =
            distance < radius && [true, distance > radius - 1.5, down.min(across) < 1.0][kind];
        f32::from(inked) + 0.2 * rng.normal()
    })
}

struct Shapes;

impl Shapes {
    fn loader(first: u64, len: usize) -> DataLoader<impl Dataset<Sample = (Array3<f32>, i64)>> {
        let sample = move |index: usize, _: &mut Rng| {
            Ok((picture(index % 3, &mut Seed(first + index as u64).rng()), (index % 3) as i64))
        };
        DataLoader::new(from_fn(len, sample)).batch_size(32).num_workers(1)
    }
}

impl DataModule for Shapes {
    type Batch = Batch;

    fn train_dataloader(&mut self) -> Result<Loader<Batch>> {
        Ok(Box::new(Self::loader(0, 1500).shuffle(true)))
    }

    fn val_dataloaders(&mut self) -> Result<Vec<Loader<Batch>>> {
        Ok(vec![Box::new(Self::loader(10_000, 300))])
    }

    fn test_dataloaders(&mut self) -> Result<Vec<Loader<Batch>>> {
        Ok(vec![Box::new(Self::loader(20_000, 300))])
    }
}

#[derive(Module, Debug)]
struct Classifier {
    blocks: [(Conv2d, BatchNorm); 2],
    head: Linear,
}

impl Classifier {
    fn new(device: &Device) -> Self {
        let block = |channels: [usize; 2]| {
            let conv = Conv2dConfig::new(channels, [3, 3]).with_stride([2, 2]).init(device);
            (conv, BatchNormConfig::new(channels[1]).init(device))
        };
        Self {
            blocks: [[1, 12], [12, 24]].map(block),
            head: LinearConfig::new(24 * 9, 3).init(device),
        }
    }

    fn logits(&self, pictures: Tensor<4>) -> Tensor<2> {
        let features = self
            .blocks
            .iter()
            .fold(pictures, |x, (conv, norm)| relu(norm.forward(conv.forward(x))));
        self.head.forward(features.flatten(1, 3))
    }

    fn accuracy(&self, (pictures, kinds): Batch) -> Tensor<1> {
        self.logits(pictures).argmax(1).squeeze_dim(1).equal(kinds).float().mean()
    }
}

impl Task for Classifier {
    type Batch = Batch;

    fn training_step(
        &mut self,
        (pictures, kinds): Batch,
        context: &mut Context,
    ) -> Result<Tensor<1>> {
        let loss = loss::cross_entropy(self.logits(pictures), kinds);
        context.log("loss", &loss).prog_bar(true);
        Ok(loss)
    }

    fn validation_step(&mut self, batch: Batch, context: &mut Context) -> Result<()> {
        context.log("val_accuracy", self.accuracy(batch)).prog_bar(true);
        Ok(())
    }

    fn test_step(&mut self, batch: Batch, context: &mut Context) -> Result<()> {
        context.log("test_accuracy", self.accuracy(batch));
        Ok(())
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        Ok(Optimization::new(AdamW::new(0.01)).schedule(Warmup::new(20).then(Cosine::new())))
    }
}

fn main() -> Result<()> {
    nilas_trainer::print_diagnostics();
    let mut trainer = Trainer::builder()
        .precision(PrecisionMode::F16Mixed)
        .max_epochs(5)
        .log_every_n_steps(5)
        .callback(ModelCheckpoint::new().monitor("val_accuracy").mode(Mode::Max))
        .callback(LearningRateMonitor::new())
        .toml(&std::env::args().skip(1).collect::<Vec<_>>().join("\n"))?
        .build()?;
    let mut task = Classifier::new(trainer.device());
    if let Some(best) = trainer.fit_with(&mut task, &mut Shapes)?.best_model_path {
        trainer.load_checkpoint(&mut task, best)?;
    }
    trainer.test_with(&mut task, &mut Shapes).map(drop)
}
