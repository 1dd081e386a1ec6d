//! Learns a sine. `peers/quickstart_lightning.py` is its twin.

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use nilas_trainer::{data::from_fn, prelude::*};

#[derive(Module, Debug)]
struct Sine {
    layers: [Linear; 2],
}

impl Task for Sine {
    type Batch = (Tensor<2>, Tensor<2>);

    fn training_step(&mut self, (x, y): Self::Batch, context: &mut Context) -> Result<Tensor<1>> {
        let loss = loss::mse(self.layers[1].forward(self.layers[0].forward(x).tanh()), y);
        context.log("loss", &loss).prog_bar(true);
        Ok(loss)
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        Ok(Optimization::new(AdamW::new(0.01)))
    }
}

fn main() -> Result<()> {
    let mut trainer = Trainer::builder().max_epochs(10).environment()?.build()?;
    let layers = [(1, 32), (32, 1)].map(|(i, o)| LinearConfig::new(i, o).init(trainer.device()));
    let points = from_fn(2048, |_, rng| Ok(rng.normal()).map(|x| ([x], [x.sin()])));
    trainer.fit(&mut Sine { layers }, &mut DataLoader::new(points).batch_size(32), ()).map(drop)
}
