//! A generator learns to draw points on a ring, against a discriminator. Each has an optimizer,
//! which the training step drives itself. Arguments are trainer settings in TOML, such as
//! `'precision = "bf16-mixed"'`.

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::leaky_relu;
use nilas_trainer::core::AnyTensor;
use nilas_trainer::data::from_fn;
use nilas_trainer::prelude::*;

const NOISE: usize = 4;

#[derive(Module, Debug)]
struct Gan {
    generator: [Linear; 3],
    discriminator: [Linear; 3],
}

fn forward([first, second, last]: &[Linear; 3], x: Tensor<2>) -> Tensor<2> {
    last.forward(leaky_relu(second.forward(leaky_relu(first.forward(x), 0.2)), 0.2))
}

impl Gan {
    fn draw(&self, count: usize, seed: Seed, device: &Device) -> Tensor<2> {
        forward(&self.generator, seed.rng().normal_tensor([count, NOISE], device))
    }

    /// How far the discriminator is from giving `points` this chance of being real.
    fn surprise(&self, points: Tensor<2>, real: f32) -> Tensor<1> {
        let logits = forward(&self.discriminator, points);
        loss::binary_cross_entropy_with_logits(logits.clone(), logits.full_like(real))
    }
}

impl Task for Gan {
    type Batch = Tensor<2>;

    fn training_step(&mut self, real: Tensor<2>, context: &mut Context) -> Result<Tensor<1>> {
        let fake = self.draw(context.batch_size(), context.seed(), context.device());

        let d_loss = self.surprise(real, 1.0) + self.surprise(fake.clone().detach(), 0.0);
        context.backward(self, "discriminator", &d_loss)?;
        context.step(self, "discriminator")?;

        let g_loss = self.surprise(fake, 1.0);
        context.backward(self, "generator", &g_loss)?;
        context.step(self, "generator")?;

        context.log("d_loss", d_loss).prog_bar(true);
        context.log("g_loss", &g_loss).prog_bar(true);
        Ok(g_loss)
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        Ok(Optimization::manual(["generator", "discriminator"].map(|name| {
            let adam =
                Optimization::new(AdamW::new(2e-3).betas(0.5, 0.999)).schedule(Cosine::new());
            (name, adam.only(move |path| path.starts_with(name)))
        })))
    }

    fn on_train_epoch_end(&mut self, context: &mut Context) -> Result<()> {
        const SIDE: usize = 96;
        let points = self.valid().draw(2000, Seed(0), &context.device().clone().without_autodiff());
        let off_ring = (points.clone().square().sum_dim(1).sqrt() - 1.0).abs().mean();
        context.log("off_ring", off_ring).prog_bar(true);
        let mut pixels = [0.0; SIDE * SIDE];
        for point in AnyTensor::from(points).into_vec()?.chunks(2) {
            let [x, y] = [0, 1]
                .map(|axis| (((point[axis] / 3.0 + 0.5) * SIDE as f32) as usize).min(SIDE - 1));
            pixels[y * SIDE + x] += 0.4;
        }
        context.log_image("samples", Image::grey(SIDE, &pixels)?);
        Ok(())
    }
}

fn main() -> Result<()> {
    let settings = std::env::args().skip(1).collect::<Vec<_>>().join("\n");
    let builder = Trainer::builder().max_epochs(10).log_every_n_steps(10);
    let mut trainer = builder.toml(&settings)?.build()?;
    let network = |inputs, outputs| {
        [(inputs, 32), (32, 32), (32, outputs)]
            .map(|(i, o)| LinearConfig::new(i, o).init(trainer.device()))
    };
    let mut gan = Gan { generator: network(NOISE, 2), discriminator: network(2, 1) };
    let ring = from_fn(128 * 300, |_, rng| {
        let angle = std::f32::consts::TAU * rng.uniform();
        let radius = 1.0 + 0.03 * rng.normal();
        Ok([radius * angle.cos(), radius * angle.sin()])
    });
    trainer.fit(&mut gan, &mut DataLoader::new(ring).batch_size(128), ()).map(drop)
}
