//! `nilas run`, with which a user checks that Nilas computes what PyTorch does.

use std::collections::HashMap;
use std::path::PathBuf;

use burn::module::Module;
use burn::tensor::{Device, Tensor, TensorData};
use clap::{Args, ValueEnum};
use nilas_pytorch::{Input, Kind, Program, Value};
use nilas_trainer::core::files::{read_tensors, write_tensors};
use nilas_trainer::core::internal::with_plain_errors;
use nilas_trainer::core::{Error, Result, Tuning, compile, gpu};

use crate::stages::check_output;

#[derive(Args)]
pub struct RunFlags {
    /// The .pt2 file
    program: PathBuf,
    /// A .safetensors file with a tensor for each of the model's inputs
    #[arg(long, value_name = "FILE")]
    inputs: PathBuf,
    /// The .safetensors file to write output.0, output.1 and so on to, and buffer.NAME for each buffer
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// Also writes gradient.NAME for each parameter, for the sum of the first output
    #[arg(long)]
    gradients: bool,
    /// Runs the graph for evaluation that nilas.export adds
    #[arg(long, conflicts_with = "gradients")]
    eval: bool,
    /// Where it computes. A GPU compiles the graph, and doesn't use TF32
    #[arg(long, default_value = "auto")]
    accelerator: Accelerator,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Accelerator {
    Auto,
    Cpu,
    Gpu,
}

pub fn run(flags: &RunFlags) -> Result<()> {
    check_output(&flags.output, &[&flags.program, &flags.inputs])?;
    let device = match flags.accelerator {
        Accelerator::Cpu => Device::flex(),
        Accelerator::Auto if !gpu::count().is_ok_and(|count| count > 0) => Device::flex(),
        _ => gpu::open(0)?,
    };
    let device = device.autodiff();
    let program = Program::open(&flags.program, &device)?;
    let program = if flags.eval { program.valid() } else { program };
    let given = read_tensors(&flags.inputs)?.tensors;
    let inputs = program.inputs().iter().map(|input| find(input, &given, &device));
    let inputs =
        inputs.collect::<Result<Vec<_>>>().map_err(|cause| Error::reading(&flags.inputs, cause))?;

    let mut tuning = Tuning::current();
    tuning.tf32 = false;
    tuning.install();
    let results = compile::step(&device, || {
        with_plain_errors(|| compute(&program, inputs, flags.gradients))
    })??;
    let tensors = results.into_iter().map(|(name, value)| Ok((name, value.into_data()?)));
    write_tensors(&flags.output, &tensors.collect::<Result<Vec<_>>>()?, &[])
}

fn find(input: &Input, given: &HashMap<String, TensorData>, device: &Device) -> Result<Value> {
    let data = input.names().find_map(|name| given.get(name)).ok_or_else(|| {
        let mut names: Vec<_> = given.keys().collect();
        names.sort();
        Error::invalid(format!("it lacks the input {}, and has {names:?}", input.name()))
    })?;
    Ok(Value::from_data(data.clone(), device))
}

fn compute(
    program: &Program,
    inputs: Vec<Value>,
    with_gradients: bool,
) -> Result<Vec<(String, Value)>> {
    let outputs = program.forward(inputs)?.into_iter().map(|(_, value)| value);
    let mut results: Vec<_> =
        outputs.enumerate().map(|(place, value)| (format!("output.{place}"), value)).collect();
    if with_gradients {
        let first = results
            .first()
            .map(|(_, value)| value.clone())
            .filter(|first| first.kind() == Kind::Float);
        let first = first.ok_or_else(|| {
            Error::invalid("the first output holds no floats, so it has no gradients")
        })?;
        let len = first.shape().iter().product();
        let total: Tensor<1> = first.reshape(&[len]).into_tensor::<1, burn::tensor::Float>()?.sum();
        // A backward pass needs a graph, which a result that no parameter feeds doesn't have.
        let root = Tensor::zeros([1], &total.device().autodiff()).require_grad() + total;
        let gradients = program.gradients(&nilas_trainer::precision::backward(&root)?);
        results
            .extend(gradients.into_iter().map(|(name, value)| (format!("gradient.{name}"), value)));
    }
    results.extend(
        program.buffers().into_iter().map(|(name, value)| (format!("buffer.{name}"), value)),
    );
    Ok(results)
}
