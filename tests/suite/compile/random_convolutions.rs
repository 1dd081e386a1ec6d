//! Draws a convolution with both its gradients. Few channels, odd ones and depthwise groups each take
//! another way through the compiler.

use std::array::from_fn;
use std::collections::HashMap;

use burn::tensor::DType;
use burn_ir::{ModuleOperationIr as Layer, *};
use nilas_core::Seed;

use super::case::{Case, data_of, readable};

/// As [`random_graphs::draw`](super::random_graphs::draw).
pub fn draw(seed: u64) -> (Case, HashMap<TensorId, f64>) {
    let mut rng = Seed(seed).rng();
    let mut pick = |choices: &[usize]| choices[rng.below(choices.len())];
    let [groups, inputs, outputs] = match pick(&[0, 0, 1, 1, 2]) {
        0 => [pick(&[1, 3, 6, 80]), 1, 1],
        1 => [1, pick(&[2, 3, 5, 8]), pick(&[3, 8])],
        _ => [2, pick(&[1, 4]), pick(&[2, 4])],
    };
    let axes = pick(&[1, 2, 2, 3]);
    let taps: [_; 3] = from_fn(|_| pick(&[1, 2, 3, if axes < 3 { 7 } else { 3 }]));
    let stride: [_; 3] = from_fn(|_| pick(&[1, 1, 2, 3]));
    let dilation: [_; 3] = from_fn(|_| pick(&[1, 1, 1, 2]));
    let padding: [_; 3] = from_fn(|axis| pick(&[0, taps[axis] / 2, taps[axis] - 1]));
    let lens: [_; 3] = from_fn(|axis| {
        (taps[axis] - 1) * dilation[axis] + pick(&[1, 6, if axes < 3 { 37 } else { 9 }])
    });
    let batch = pick(&[1, 3]);

    let mut case = Case::default();
    let mut ids = (0..).map(TensorId::new);
    let mut id = || ids.next().expect("there is no last");
    let mut input = |shape: Vec<usize>, id| {
        let values = (0..shape.iter().product()).map(|_| rng.below(7) as f64 - 3.0).collect();
        case.inputs.insert(id, data_of(values, &shape, DType::F32));
        readable(&TensorIr::uninit(id, shape.into(), DType::F32))
    };
    let x = input([&[batch, groups * inputs], &lens[..axes]].concat(), id());
    let filter = input([&[groups * outputs, inputs], &taps[..axes]].concat(), id());
    macro_rules! all_three {
        ($options:ident, $padding:expr, $($variant:ident $operation:ident),*) => {
            all_three!(@of $options {
                stride: from_fn(|axis| stride[axis]),
                padding: from_fn($padding),
                dilation: from_fn(|axis| dilation[axis]),
                groups,
            }, $($variant $operation),*)
        };
        (@of $options:expr, $forward:ident $of_forward:ident, $($variant:ident $operation:ident),*) => {{
            let forward = $of_forward::create(x.clone(), filter.clone(), None, $options, &mut id);
            let slopes = input(forward.out.shape.to_vec(), id());
            [
                Layer::$forward(forward),
                $(Layer::$variant($operation::create(x.clone(), filter.clone(), slopes.clone(), $options, &mut id))),*
            ]
        }};
    }
    let both_sides = |axis: usize| (padding[axis], padding[axis]);
    let layers = match axes {
        1 => all_three!(Conv1dOptionsIr, both_sides, Conv1d Conv1dOpIr,
            Conv1dXBackward Conv1dXBackwardOpIr, Conv1dWeightBackward Conv1dWeightBackwardOpIr),
        2 => all_three!(Conv2dOptionsIr, both_sides, Conv2d Conv2dOpIr,
            Conv2dXBackward Conv2dXBackwardOpIr, Conv2dWeightBackward Conv2dWeightBackwardOpIr),
        _ => all_three!(Conv3dOptionsIr, |axis| padding[axis], Conv3d Conv3dOpIr,
            Conv3dXBackward Conv3dXBackwardOpIr, Conv3dWeightBackward Conv3dWeightBackwardOpIr),
    };
    case.operations = layers.map(OperationIr::Module).into();
    // The results are whole numbers, but a library may go through a transform, which rounds.
    let errors = case.outputs().into_iter().map(|tensor| (tensor.id, 0.05)).collect();
    (case, errors)
}
