//! `nilas-distributed` in a hand-written Burn loop: three processes that average their gradients.

use burn::nn::LinearConfig;
use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::{Distribution, Tensor};
use nilas_distributed::{Job, Result};

fn main() -> Result<()> {
    let group = Job::cpu(3).launch()?;
    // From here on, the program runs once for each rank, with data of its own.
    let device = group.device().clone().autodiff();
    device.seed(group.rank() as u64);
    let mut model = LinearConfig::new(8, 1).init(&device);
    let mut optimizer = SgdConfig::new().init();
    group.broadcast_module(&mut model, 0)?;
    for step in 1..=100 {
        let x = Tensor::<2>::random([32, 8], Distribution::Normal(0.0, 1.0), &device);
        let loss = (model.forward(x.clone()) - x.sum_dim(1)).square().mean();
        let own = GradientsParams::from_grads(loss.backward(), &model);
        let mean = group.average_gradients(&model, own)?;
        model = optimizer.step(0.05, model, mean);
        if step % 50 == 0 && group.rank() == 0 {
            println!("step {step}: loss={}", loss.into_scalar::<f32>());
        }
    }
    Ok(())
}
