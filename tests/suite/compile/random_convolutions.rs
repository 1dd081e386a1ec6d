//! Draws a convolution with both its gradients. Few channels, odd ones and depthwise groups each take
//! another way through the compiler.

use std::array::from_fn;
use std::collections::HashMap;

use burn::tensor::DType;
use burn_ir::{ModuleOperationIr as Layer, *};
use nilas_core::{Rng, Seed};
use nilas_tests::{Place, Result, Suite};

use super::case::{Case, data_of, readable};
use super::emulator::Compiled;
use super::near_misses::Trial;
use super::properties::seeds;
use super::script::{Script, Value};
use super::traces::OPTIONS;

pub fn register(suite: &mut Suite) {
    suite.on_each_device(padded_and_upsampled_convolutions_give_burns_results);
}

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

fn padded_and_upsampled_convolutions_give_burns_results(place: Place) -> Result<()> {
    const PASSES: [&str; 3] = ["padding", "upsampling", "addends"];
    let mut trials = Vec::new();
    let mut rewritten = [0; 3];
    for seed in seeds(0..90)? {
        let dtype = [DType::F16, DType::BF16, DType::F16, DType::F32][seed as usize % 4];
        let script = Script::new(dtype, 1.0, None);
        write_layer(&script, Seed(seed).rng());
        let compiled = Compiled::new(script.finish(), OPTIONS)?;
        for (pass, count) in PASSES.iter().zip(&mut rewritten) {
            let plain = nilas_compile::compile_without(&compiled.trace.graph, OPTIONS, &[pass])?;
            *count += usize::from(plain.to_string() != compiled.plan.to_string());
        }
        trials.push(Trial::new(&format!("layer {seed}"), compiled.case));
    }
    println!("{PASSES:?} rewrote {rewritten:?} layers");
    assert!(rewritten.iter().all(|&count| count >= trials.len() / 10));
    Trial::check_all(place, trials)
}

/// Writes upsampling, padding, a convolution and a residual sum, with their gradients. Each setting
/// is most often one that the passes can rewrite, and otherwise a near miss.
fn write_layer(script: &Script, mut rng: Rng) {
    let mut pick = |choices: &[usize]| choices[rng.below(choices.len())];
    let axes = pick(&[2, 3]);
    // Ordinary layers have 3 × 3 taps and keep their size, as the kernels that take addends need.
    let is_ordinary = pick(&[0, 1]) == 1;
    let mut or_odd =
        |ordinary: usize, odd: &[usize]| if is_ordinary { ordinary } else { pick(odd) };
    let taps = [or_odd(3, &[1, 2, 3]), or_odd(3, &[1, 2, 3, 3, 5]), or_odd(3, &[2, 3, 3, 4])];
    let stride = from_fn(|_| or_odd(1, &[1, 1, 1, 1, 1, 1, 2]));
    let dilation = from_fn(|_| or_odd(1, &[1, 1, 1, 1, 1, 1, 1, 2]));
    let groups = or_odd(1, &[1, 1, 1, 1, 2, 8]);
    let inputs = if groups == 1 { or_odd(8, &[3, 8]) } else { 8 };
    let own_padding: [_; 3] = from_fn(|axis| or_odd(usize::from(axis == 1), &[0, 0, 1]));
    let mut padding = vec![(0, 0); 2];
    for [before, after] in &[[2, 0], [0, 0], [1, 1]][3 - axes..] {
        padding.push((or_odd(*before, &[0, 0, 1, 1, 2]), or_odd(*after, &[0, 0, 1, 1, 3])));
    }
    let mut shape = vec![pick(&[1, 2]), inputs];
    shape.extend((3 - axes..3).map(|axis| (taps[axis] - 1) * dilation[axis] + pick(&[1, 2])));

    let small = script.input(&shape);
    let mut factors = vec![1; axes + 2];
    if pick(&[0, 1, 1]) == 1 {
        factors[2..].fill_with(|| pick(&[1, 2, 2, 2, 2, 3]));
    }
    let split: Vec<_> =
        shape.iter().zip(&factors).flat_map(|(&len, &factor)| [len, factor]).collect();
    let single: Vec<_> = shape.iter().flat_map(|&len| [len, 1]).collect();
    let large: Vec<_> = split.chunks(2).map(|pair| pair[0] * pair[1]).collect();
    let mut x = small.reshape(&single).expand(&split).reshape(&large);

    let fill = pick(&[0, 0, 0, 0, 0, 1]) as f64;
    if pick(&[0, 1]) == 0 {
        x = x.pad(&padding, fill);
    } else {
        for (axis, &(before, after)) in padding.iter().enumerate() {
            let mut parts = vec![x];
            for (place, len) in [(1, after), (0, before)].into_iter().filter(|side| side.1 > 0) {
                let mut shape = x.shape();
                shape[axis] = len;
                parts.insert(place, x.full(&shape, fill));
            }
            x = Value::cat(&parts, axis);
        }
    }

    let filter = script.small_input(&[&[8, inputs / groups], &taps[3 - axes..]].concat());
    let bias = (pick(&[0, 1, 1]) == 1).then(|| script.small_input(&[8]));
    let options = Conv3dOptionsIr { stride, padding: own_padding, dilation, groups };
    let (y, backward) = x.convolve(filter, bias, options);
    (y + script.small_input(&y.shape())).keep();

    let [of_padded, of_filter] = backward(script.small_input(&y.shape()));
    of_filter.keep();
    // The wrong sums here are over tiles of the whole picture, and not over blocks of copies.
    let sums_tiles = pick(&[0, 0, 0, 0, 0, 1]) == 1;
    let split: Vec<_> = split
        .chunks(2)
        .flat_map(|pair| [pair[usize::from(sums_tiles)], pair[usize::from(!sums_tiles)]])
        .collect();
    let mut gradient = of_padded.unpad(&padding).reshape(&split);
    for axis in 2..axes + 2 {
        gradient = gradient.reduce(NumericOperationIr::SumDim, 2 * axis + usize::from(!sums_tiles));
    }
    gradient.keep();

    // Any of these may have a second use.
    if let Some(value) = [x, y, of_padded].get(pick(&[0, 1, 2, 3, 3, 3, 3, 3, 3, 3])) {
        value.keep();
    }
}
