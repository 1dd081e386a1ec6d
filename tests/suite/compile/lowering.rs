//! A pass's graphs, on the emulator, against its twin.

use burn::tensor::{Device, FloatDType, Tensor};
use burn_ir::ScalarIr;
use nilas_core::Seed;
use nilas_kernels::lowering::{Subgraph, Target};
use nilas_kernels::{AnyTensor, ConvGeometry, Pass, Value, backward, plain};
use nilas_tests::{Place, Result, Suite};

use super::emulator::emulate_graph;
use crate::support::{assert_close, rounding, values};

pub fn register(suite: &mut Suite) {
    suite.test(the_layers_of_a_pass_match_their_twins_as_graphs);
    suite.test(so_do_its_views_along_axes_of_any_length);
}

type Recipe<'a> = &'a dyn for<'p> Fn(&[Value<'p>], &[Tensor<5>]) -> Vec<Value<'p>>;

fn run(
    subgraph: &Subgraph,
    inputs: Vec<AnyTensor>,
    scalars: &[i64],
) -> nilas_kernels::Result<Vec<AnyTensor>> {
    let inputs = inputs.into_iter().map(|input| input.into_data().unwrap()).collect();
    let scalars: Vec<_> = scalars.iter().copied().map(ScalarIr::Int).collect();
    let outputs = emulate_graph(&subgraph.graph, inputs, &scalars).unwrap();
    outputs.into_iter().map(|data| AnyTensor::from_data(data, &Device::flex())).collect()
}

/// The outputs, then the gradient of each input and weight. Without a `target`, they are the twin's.
fn evaluate(
    pass: Pass,
    [inputs, weights]: [&[[usize; 5]]; 2],
    recipe: Recipe,
    target: Option<Target>,
) -> Result<Vec<Vec<f32>>> {
    let device = Device::flex().autodiff();
    let mut rng = Seed(1).rng();
    let leaves: Vec<_> = inputs
        .iter()
        .chain(weights)
        .map(|&dims| rng.normal_tensor(dims, &device).require_grad())
        .collect();
    let (inputs, weights) = leaves.split_at(inputs.len());
    let outputs =
        recipe(&inputs.iter().map(|input| pass.input(input.clone())).collect::<Vec<_>>(), weights);
    let outputs = match target {
        Some(target) => pass.run_lowered(&outputs, target)?,
        None => plain(|| pass.run_all(&outputs))?,
    };
    let term = |output: &Tensor<5>| {
        (output.clone().cast(FloatDType::F32) * rng.normal_tensor(output.dims(), &device)).sum()
    };
    let gradients = backward(&Tensor::cat(outputs.iter().map(term).collect(), 0).sum())?;
    let of_leaves = leaves.iter().map(|leaf| leaf.grad(&gradients).expect("a gradient"));
    Ok(outputs.into_iter().chain(of_leaves).map(values).collect())
}

fn assert_match(found: &[Vec<f32>], expected: &[Vec<f32>], dtype: FloatDType) {
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert_close(
            &format!("result {index} in {dtype:?}"),
            found,
            expected,
            4.0 * rounding(Place::Cpu, dtype),
        );
    }
}

fn the_layers_of_a_pass_match_their_twins_as_graphs() -> Result<()> {
    let inputs = [[2, 3, 5, 4, 8], [1, 2, 3, 5, 3 * 7]];
    let weights = [
        [1, 1, 1, 1, 8],
        [8, 8, 3, 3, 3],
        [1, 1, 1, 1, 8],
        [5, 8, 1, 3, 3],
        [1, 1, 1, 1, 5],
        [6, 21, 2, 2, 3],
    ];
    let recipe: Recipe = &|x, weights| {
        let [gamma, cube, bias, plane, few, uneven] = <[_; 6]>::try_from(weights.to_vec()).unwrap();
        let normed = x[0].norm_silu(gamma.clone()).dropout(0.2, u64::MAX - 5);
        let sum =
            normed.conv(cube * 0.1, Some(bias.flatten(0, 4)), ConvGeometry::causal([3; 3])) + x[0];
        let large = sum.rms_norm(gamma, 1e-3).upsample();
        vec![
            large.conv(plane, Some(few.flatten(0, 4)), ConvGeometry::causal([1, 3, 3])),
            large.dropout(0.5, 3),
            x[1].attention(),
            x[1].conv(uneven, None, ConvGeometry::new([1, 2, 2], [(1, 0), (0, 1), (2, 1)])),
        ]
    };
    for (dtype, fuses_addends) in
        [(FloatDType::F32, true), (FloatDType::BF16, false), (FloatDType::F16, true)]
    {
        let at = |recompute, target| {
            evaluate(Pass::new(dtype).recompute(recompute), [&inputs, &weights], recipe, target)
        };
        let target = Some(Target { run, fuses_addends });
        let found = at(false, target)?;
        assert_match(&found, &at(false, None)?, dtype);
        assert!(
            dtype != FloatDType::F16 || found == at(true, target)?,
            "recomputation changed a bit"
        );
    }
    Ok(())
}

fn so_do_its_views_along_axes_of_any_length() -> Result<()> {
    let inputs = [[2, 3, 4, 5, 6], [1, 4, 1, 3, 1], [1; 5], [3, 1, 2, 1, 8]];
    let recipe: Recipe = &|inputs, _| {
        let mut outputs = Vec::new();
        for &x in inputs {
            for (axis, len) in x.dims().into_iter().enumerate() {
                outputs.push(x.narrow(axis, len / 2, 1).concat(x, axis).narrow(axis, len % 2, len));
            }
            outputs.extend([x.permute([3, 0, 4, 2, 1]), x.upsample()]);
        }
        outputs
    };
    let at = |target| evaluate(Pass::new(FloatDType::F32), [&inputs, &[]], recipe, target);
    assert_match(&at(Some(Target { run, fuses_addends: false }))?, &at(None)?, FloatDType::F32);
    Ok(())
}
