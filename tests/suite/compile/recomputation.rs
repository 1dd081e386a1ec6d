//! The memory that a pass takes when its forward and backward graphs are one plan, as in a compiled step.

use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Device, FloatDType, Tensor};
use burn_ir::{CustomOpIr, OperationIr, TensorId, TensorIr, TensorStatus};
use nilas_compile::{Graph, Options, Trace, compile};
use nilas_kernels::lowering::{Subgraph, Target};
use nilas_kernels::{AnyTensor, ConvGeometry, Pass, backward};
use nilas_tests::{Result, Suite};

use super::case::data_of;

pub fn register(suite: &mut Suite) {
    suite.test(a_recomputed_norm_takes_memory_only_while_it_is_read);
}

const LAYERS: usize = 8;
const CHANNELS: usize = 96;
/// Too large for the kernels that small values share.
const ACTIVATION: [usize; 5] = [1, 3, 64, 64, CHANNELS];

/// Each graph that has run, with the shape and the type of its inputs.
type Run = (Arc<Graph>, Vec<(Vec<usize>, DType)>);
static RUNS: Mutex<Vec<Run>> = Mutex::new(Vec::new());

/// Notes the graph, and gives zeros for its outputs.
fn record(
    subgraph: &Subgraph,
    inputs: Vec<AnyTensor>,
    _: &[i64],
) -> nilas_kernels::Result<Vec<AnyTensor>> {
    let kinds = inputs.iter().map(|input| (input.shape().to_vec(), input.dtype())).collect();
    RUNS.lock().unwrap().push((subgraph.graph.clone(), kinds));
    let zeros = |(shape, dtype): (&[usize], DType)| {
        let data = data_of(vec![0.0; shape.iter().product()], shape, dtype);
        AnyTensor::from_data(data, &Device::flex())
    };
    subgraph.graph.output_kinds().map(zeros).collect()
}

/// The forward and the backward run of a stack of norms and convolutions.
fn runs(recompute: bool) -> Result<[Run; 2]> {
    let device = Device::flex().autodiff();
    let leaf = |dims: [usize; 5]| Tensor::<5>::ones(dims, &device).require_grad();
    let pass = Pass::new(FloatDType::F16).recompute(recompute);
    let output = (0..LAYERS).fold(pass.input(leaf(ACTIVATION)), |x, _| {
        let filter = leaf([CHANNELS, CHANNELS, 1, 3, 3]);
        x.norm_silu(leaf([1, 1, 1, 1, CHANNELS])).conv(
            filter,
            None,
            ConvGeometry::causal([1, 3, 3]),
        )
    });
    let outputs = pass.run_lowered(&[output], Target { run: record, fuses_addends: true })?;
    backward(&outputs[0].clone().cast(FloatDType::F32).sum())?;
    Ok(std::mem::take(&mut *RUNS.lock().unwrap()).try_into().expect("a run in each direction"))
}

/// The two runs as Burn would queue them, where the second takes what the first saved.
fn step([(forward, leaves), (backward, saved_and_gradient)]: [Run; 2]) -> Graph {
    let mut ids = (0..).map(TensorId::new);
    let mut tensor = |(shape, dtype): (&[usize], DType)| {
        TensorIr::uninit(ids.next().expect("there is no last"), shape.into(), dtype)
    };
    let leaves: Vec<_> = leaves.iter().map(|(shape, dtype)| tensor((shape, *dtype))).collect();
    let results: Vec<_> = forward.output_kinds().map(&mut tensor).collect();
    let (shape, dtype) = saved_and_gradient.last().expect("the output has a gradient");
    let operands = [&results[1..], &[tensor((shape, *dtype))]].concat();
    let gradients = backward.output_kinds().map(&mut tensor).collect();
    let operation = |id: &str, inputs: Vec<TensorIr>, outputs| {
        let last_read = |tensor| TensorIr { status: TensorStatus::ReadWrite, ..tensor };
        let inputs = inputs.into_iter().map(last_read).collect();
        OperationIr::Custom(CustomOpIr { id: id.into(), inputs, outputs, scalars: Vec::new() })
    };
    let operations =
        [operation("forward", leaves, results), operation("backward", operands, gradients)];
    let graph_of = |operation: &CustomOpIr| {
        Some(if operation.id == "forward" { forward.clone() } else { backward.clone() })
    };
    Trace::with_subgraphs(&operations, graph_of).graph
}

fn a_recomputed_norm_takes_memory_only_while_it_is_read() -> Result<()> {
    let activations_held = |recompute| -> Result<usize> {
        let plan = compile(&step(runs(recompute)?), Options::default())?;
        Ok(plan.arena_bytes / (ACTIVATION.iter().product::<usize>() * DType::F16.size()))
    };
    let [stored, recomputed] = [activations_held(false)?, activations_held(true)?];
    println!("{stored} activations, and {recomputed} with recomputation");
    // Each layer keeps its norm's input and output, or else only the input. A norm's backward
    // pass has two gradients besides.
    assert!(stored >= 2 * LAYERS - 1, "{stored} activations without recomputation");
    assert!(recomputed <= LAYERS + 2, "{recomputed} activations with recomputation");
    Ok(())
}
