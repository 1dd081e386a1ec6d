use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use nilas_core::{Seed, recompute, recompute_many};
use nilas_tests::{Place, Result, Suite, assert_fails};

use crate::support::{assert_close, device, values};

type Inputs = (Tensor<3>, Tensor<2>, Option<Tensor<1>>);

fn block(layer: &Linear, (x, timestep, gain): Inputs) -> (Tensor<3>, Vec<Tensor<2>>) {
    let hidden = layer.forward(x + timestep.clone().unsqueeze_dim(1)).tanh();
    let skip = hidden.clone().sum_dim(1).squeeze_dim(1) * gain.expect("a gain").unsqueeze();
    (hidden, vec![skip, timestep.square()])
}

fn several_inputs_and_outputs_get_their_gradients(place: Place) -> Result<()> {
    let device = device(place)?;
    let [embed, layer] = [(); 2].map(|()| LinearConfig::new(4, 4).init(&device));
    let gradients = |recomputes: bool| -> Result<Vec<f32>> {
        let mut rng = Seed(1).rng();
        let x = rng.normal_tensor([2, 3, 4], &device).require_grad();
        let timestep = embed.forward(rng.normal_tensor([2, 4], &device));
        let inputs = (x.clone(), timestep.clone(), Some(rng.normal_tensor([4], &device)));
        let (hidden, skips) =
            if recomputes { recompute_many(&layer, inputs, block)? } else { block(&layer, inputs) };
        // The last output isn't used, and the timestep is used outside the block too.
        let loss = hidden.square().sum() + skips[0].clone().sin().sum() + timestep.sum();
        let all = loss.backward();
        let of_layers =
            [&embed, &layer].map(|layer| values(layer.weight.grad(&all).expect("a gradient")));
        Ok([of_layers.concat(), values(x.grad(&all).expect("a gradient"))].concat())
    };
    assert_close("the gradients", &gradients(true)?, &gradients(false)?, 1e-5);
    Ok(())
}

fn a_captured_tensor_that_needs_a_gradient_is_refused() -> Result<()> {
    let device = device(Place::Cpu)?;
    let layer = LinearConfig::new(4, 4).init(&device);
    let x = Tensor::<2>::ones([2, 4], &device);
    let timestep = layer.forward(x.clone());
    let outcome =
        recompute(&layer, x, move |layer: &Linear, x| layer.forward(x + timestep.clone()));
    assert_fails(outcome, &["captures", "recompute_many"]);
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.on_each_device(several_inputs_and_outputs_get_their_gradients);
    suite.test(a_captured_tensor_that_needs_a_gradient_is_refused);
}
