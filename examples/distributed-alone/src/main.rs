//! `nilas-distributed` in a hand-written Burn loop: three processes that average their gradients.

use burn::tensor::{Distribution, Tensor};
use nilas_distributed::{Job, Result};

fn main() -> Result<()> {
    let group = Job::cpu(3).launch()?;
    // From here on, the program runs once for each rank, with data of its own.
    let (device, normal) = (group.device().clone().autodiff(), Distribution::Normal(0.0, 1.0));
    device.seed(group.rank() as u64);
    let mut weights = group.broadcast(Tensor::<1>::random([8], normal, group.device()), 0)?;
    for step in 1..=100 {
        let (x, tracked) = (
            Tensor::<2>::random([32, 8], normal, &device),
            weights.clone().autodiff().require_grad(),
        );
        let loss =
            (x.clone().matmul(tracked.clone().unsqueeze_dim(1)) - x.sum_dim(1)).square().mean();
        let gradient = tracked.grad(&loss.backward()).unwrap_or_else(|| weights.zeros_like());
        weights = weights - group.all_reduce(gradient)? * (0.05 / group.world_size() as f64);
        if step % 50 == 0 && group.rank() == 0 {
            println!("step {step}: loss={}", loss.into_scalar::<f32>());
        }
    }
    Ok(())
}
