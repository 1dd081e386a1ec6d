//! `nilas-precision` in a hand-written Burn loop: `f16` products over `f32` weights. An argument
//! such as `bf16-mixed` chooses another precision.

use burn::nn::LinearConfig;
use burn::optim::AdamConfig;
use burn::tensor::{Device, Distribution, Tensor};
use nilas_precision::{LossScaler, PrecisionMode, Result, autocast, loss, prepare};

fn main() -> Result<()> {
    let device = Device::flex().autodiff();
    let mode: PrecisionMode = std::env::args().nth(1).as_deref().unwrap_or("16-mixed").parse()?;
    device.seed(1);
    let mut model = LinearConfig::new(8, 1).init(&device);
    // On a CPU, this rounds the weights and their gradients. A GPU needs only `autocast`.
    prepare(&mut model, mode)?;
    let mut optimizer = AdamConfig::new().init();
    let mut scaler = LossScaler::new();
    for step in 1..=300 {
        let x = Tensor::<2>::random([64, 8], Distribution::Normal(0.0, 1.0), &device);
        let output = autocast(mode.compute_dtype(), || model.forward(x.clone()));
        let loss = loss::mse(output, x.sum_dim(1));
        if let Some(gradients) = scaler.backward(&model, loss.clone())? {
            model = optimizer.step(0.03, model, gradients);
        }
        if step % 100 == 0 {
            println!("step {step}: scale={} loss={}", scaler.scale(), loss.into_scalar::<f32>());
        }
    }
    Ok(())
}
