//! `nilas-data` in a hand-written Burn loop: shuffled batches from worker threads.

use burn::nn::LinearConfig;
use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::Device;
use nilas_data::{DataLoader, Result, from_fn};

fn main() -> Result<()> {
    let points = from_fn(1000, |index, rng| {
        let x = index as f32 / 500.0 - 1.0;
        Ok(([x], [3.0 * x + 0.01 * rng.normal()]))
    });
    let mut loader = DataLoader::new(points).batch_size(20).shuffle(true).num_workers(2);

    let device = Device::flex().autodiff();
    let mut model = LinearConfig::new(1, 1).init(&device);
    let mut optimizer = SgdConfig::new().init();
    for epoch in 0..4 {
        let mut total = 0.0;
        for batch in loader.iter(epoch, &device)? {
            let (x, y) = batch?;
            let loss = (model.forward(x) - y).square().mean();
            let gradients = GradientsParams::from_grads(loss.backward(), &model);
            model = optimizer.step(0.1, model, gradients);
            total += loss.into_scalar::<f32>();
        }
        println!("epoch {epoch}: loss={}", total / 50.0);
    }
    Ok(())
}
