//! BatchNorm as one operation on the CPU, and with statistics that are pooled over the ranks.

use burn::nn::BatchNorm;
use burn::tensor::{DType, Tensor, TensorData};
use nilas_core::internal::{pool_statistics, pools_statistics, raise};
use nilas_kernels::cpu;

use super::functions::{any, or_stock};
use super::wrapper::Tuned;
use crate::cast;

impl Tuned<BatchNorm> {
    /// It gives the stock layer's result. Under `sync_batchnorm`, the batch is that of all ranks.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let input = cast(input);
        let trains = input.device().is_autodiff() && self.training.is_enabled();
        if trains && pools_statistics() {
            over_all_ranks(self, input)
        } else if trains && cpu::serves(&input) {
            on_cpu(self, input)
        } else {
            self.0.forward(input)
        }
    }
}

fn update_statistics(layer: &BatchNorm, latest: [Tensor<1>; 2]) {
    for (running, latest) in [&layer.running_mean, &layer.running_var].into_iter().zip(latest) {
        let earlier = running.value_sync().to_device(&latest.device()) * (1.0 - layer.momentum);
        running.update((earlier + latest.detach() * layer.momentum).detach());
    }
}

fn on_cpu<const D: usize>(layer: &BatchNorm, input: Tensor<D>) -> Tensor<D> {
    let device = input.device();
    let tuned =
        cpu::batch_norm(&any(&input), [&layer.gamma.val(), &layer.beta.val()], layer.epsilon);
    let finish = |(output, latest): (_, [TensorData; 2])| {
        update_statistics(
            layer,
            latest.map(|values| Tensor::from_data(values, (&device, DType::F32))),
        );
        output
    };
    or_stock(tuned.map(|outcome| outcome.map(finish)), || layer.forward(input))
}

fn over_all_ranks<const D: usize>(layer: &BatchNorm, input: Tensor<D>) -> Tensor<D> {
    let channels = input.clone().swap_dims(0, 1).flatten::<2>(1, D - 1);
    let mean = channels.clone().mean_dim(1);
    let [width, count] = channels.dims();
    let variance = (channels - mean.clone()).square().mean_dim(1);
    let pooled = pool_statistics(
        layer.gamma.id,
        count,
        [mean, variance].map(|moment| moment.reshape([width])),
    );
    let ([mean, variance], _) = pooled.unwrap_or_else(|error| raise(error));
    update_statistics(layer, [mean.clone(), variance.clone()]);
    let spread = |values: Tensor<1>| {
        values.reshape(std::array::from_fn::<_, D, _>(|axis| if axis == 1 { width } else { 1 }))
    };
    let gain = layer.gamma.val() / (variance + layer.epsilon).sqrt();
    (input - spread(mean)) * spread(gain) + spread(layer.beta.val())
}
