use burn::nn::{BatchNorm, Gru, PositionalEncoding, Rnn, RnnState, RotaryEncoding};
use burn::tensor::{DType, FloatDType, Tensor, TensorData};
use nilas_core::internal::{pool_statistics, pools_statistics, raise};
use nilas_kernels::layers;

use super::functions::or_stock;
use super::wrapper::transparent;
use crate::cast::cast_to;
use crate::{autocast, cast, full_precision, widen};

/// A stock layer that holds or makes `f32` tensors, made to work under autocast.
///
/// `BatchNorm`, `Lstm`, `BiLstm`, `Gru`, `Rnn`, `PositionalEncoding` and `RotaryEncoding` have their
/// usual `forward`. Any other runs through [`in_f32`](Self::in_f32).
#[derive(Clone, Debug)]
pub struct Adapted<M>(pub(super) M);

transparent!(Adapted, marks: true);

impl<M> Adapted<M> {
    /// Calls the stock layer in `f32`, and gives the result the compute type.
    pub fn in_f32<const I: usize, const O: usize>(
        &self,
        input: Tensor<I>,
        forward: impl FnOnce(&M, Tensor<I>) -> Tensor<O>,
    ) -> Tensor<O> {
        cast(autocast(FloatDType::F32, || forward(&self.0, cast(input))))
    }
}

fn single<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    cast_to(tensor, FloatDType::F32)
}

impl Adapted<BatchNorm> {
    /// As the stock layer's. Under `sync_batchnorm`, the batch is that of all ranks.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let trains = input.device().is_autodiff() && self.0.training.is_enabled();
        cast(full_precision(|| match (trains, widen(input)) {
            (true, input) if pools_statistics() => over_all_ranks(&self.0, input),
            (true, input) if layers::serves(&input) => on_cpu(&self.0, input),
            (_, input) => self.0.forward(input),
        }))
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
    let tuned = layers::batch_norm(&input, [&layer.gamma.val(), &layer.beta.val()], layer.epsilon);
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
    let [mean, variance] = pooled.unwrap_or_else(|error| raise(error));
    update_statistics(layer, [mean.clone(), variance.clone()]);
    let spread = |values: Tensor<1>| {
        values.reshape(std::array::from_fn::<_, D, _>(|axis| if axis == 1 { width } else { 1 }))
    };
    let gain = layer.gamma.val() / (variance + layer.epsilon).sqrt();
    (input - spread(mean)) * spread(gain) + spread(layer.beta.val())
}

impl Adapted<Gru> {
    /// As the stock layer's.
    pub fn forward(&self, input: Tensor<3>, state: Option<Tensor<2>>) -> Tensor<3> {
        self.in_f32(input, |gru, input| gru.forward(input, state.map(single)))
    }
}

impl Adapted<Rnn> {
    /// As the stock layer's. The state is `f32`.
    pub fn forward(
        &self,
        input: Tensor<3>,
        state: Option<RnnState<2>>,
    ) -> (Tensor<3>, RnnState<2>) {
        let state = state.map(|state| RnnState::new(single(state.hidden)));
        let (output, state) = autocast(FloatDType::F32, || self.0.forward(cast(input), state));
        (cast(output), state)
    }
}

impl Adapted<PositionalEncoding> {
    /// As the stock layer's.
    pub fn forward(&self, input: Tensor<3>) -> Tensor<3> {
        self.in_f32(input, PositionalEncoding::forward)
    }
}

impl Adapted<RotaryEncoding> {
    /// As the stock layer's.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.in_f32(input, RotaryEncoding::forward)
    }

    /// As the stock layer's.
    pub fn apply<const D: usize>(&self, input: Tensor<D>, start: usize) -> Tensor<D> {
        self.in_f32(input, |encoding, input| encoding.apply(input, start))
    }
}
