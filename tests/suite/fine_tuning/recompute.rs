use burn::nn::{Dropout, DropoutConfig, Linear, LinearConfig};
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

/// The input is all ones, so the output and the gradient are both the product of the masks.
fn nested_blocks_repeat_their_dropout_masks(place: Place) -> Result<()> {
    let device = device(place)?;
    let dropout = DropoutConfig::new(0.2).init();
    let x = Tensor::<1>::ones([512], &device).require_grad();
    let outer = |dropout: &Dropout, x: Tensor<1>| {
        let inner = recompute(dropout, dropout.forward(x), Dropout::forward).unwrap();
        dropout.forward(inner)
    };
    let output = recompute(&dropout, recompute(&dropout, x.clone(), outer)?, outer)?;
    let gradient = values(x.grad(&output.clone().sum().backward()).expect("a gradient"));
    assert_close("the gradient", &gradient, &values(output), 1e-6);
    // Six independent masks keep 26% of the values, and five would keep 33%.
    let kept = gradient.iter().filter(|&&value| value != 0.0).count();
    assert!((100..165).contains(&kept), "{kept} values were kept");
    Ok(())
}

/// A perceptual loss's network is such a block.
fn a_block_in_evaluation_mode_stays_in_it() -> Result<()> {
    let device = device(Place::Cpu)?;
    let block = (LinearConfig::new(8, 8).init(&device), DropoutConfig::new(0.5).init()).valid();
    let forward = |(layer, dropout): &(Linear, Dropout), x| dropout.forward(layer.forward(x));
    let x = Seed(1).rng().normal_tensor([4, 8], &device).require_grad();
    let gradient = |output: Tensor<2>| values(x.grad(&output.square().sum().backward()).unwrap());
    let expected = gradient(forward(&block, x.clone()));
    assert_eq!(gradient(recompute(&block, x.clone(), forward)?), expected);
    Ok(())
}

fn a_tied_weight_and_its_frozen_clone_get_the_right_gradient() -> Result<()> {
    let device = device(Place::Cpu)?;
    let layer = LinearConfig::new(4, 4).init(&device);
    layer.forward(Tensor::<2>::ones([1, 4], &device));
    let mut frozen = layer.clone().no_grad();
    frozen.weight = frozen.weight.map(|weight| weight * 0.5);
    let block = vec![layer.clone(), frozen, layer.clone()];
    #[allow(clippy::ptr_arg)] // The block is the vector.
    fn forward(layers: &Vec<Linear>, x: Tensor<2>) -> Tensor<2> {
        layers.iter().fold(x, |x, layer| layer.forward(x).tanh())
    }
    let x = Seed(1).rng().normal_tensor([3, 4], &device);
    let gradient = |output: Tensor<2>| values(layer.weight.grad(&output.sum().backward()).unwrap());
    let expected = gradient(forward(&block, x.clone()));
    assert_close("the gradient", &gradient(recompute(&block, x, forward)?), &expected, 1e-6);
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.on_each_device(several_inputs_and_outputs_get_their_gradients);
    suite.on_each_device(nested_blocks_repeat_their_dropout_masks);
    suite.test(a_block_in_evaluation_mode_stays_in_it);
    suite.test(a_tied_weight_and_its_frozen_clone_get_the_right_gradient);
    suite.test(a_captured_tensor_that_needs_a_gradient_is_refused);
}
