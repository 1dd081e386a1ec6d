//! Runs a plan on the CPU: its own kernels as C++, and its library calls by Burn.

use std::collections::HashMap;

use burn::prelude::*;
use burn::tensor::module::conv3d;
use burn::tensor::ops::ConvOptions;
use burn::tensor::{DType, TensorData};
use burn_ir::{IrVisitorMut, OperationIr, ScalarIr};
use nilas_compile::plan::{Argument, BufferId, Convolve, Launch, Matmul, Place, Plan, Step};
use nilas_compile::{Ending, Graph, Options, Origin, ScalarHistory, Trace, take_parameters};
use nilas_core::Seed;
use nilas_tests::Result;

use super::case::{Case, Values, data_of, numbers};
use super::fp8::fp8_value;
use super::host_kernels::HostKernels;

pub struct Compiled {
    pub case: Case,
    pub trace: Trace,
    pub plan: Plan,
    /// What each `ScalarIr::UInt` in the operations stands for.
    pub scalars: Vec<ScalarIr>,
}

struct Memory<'a> {
    plan: &'a Plan,
    /// The arena, then every other buffer. What nothing has written reads as NaN.
    bytes: Vec<u8>,
    starts: Vec<usize>,
}

impl Compiled {
    pub fn new(case: Case, options: Options) -> Result<Self> {
        let trace = Trace::new(&case.operations);
        let plan = nilas_compile::compile(&trace.graph, options)?;
        Ok(Self { case, trace, plan, scalars: Vec::new() })
    }

    /// Makes each scalar an argument of its kernel, as one that changes from step to step is.
    pub fn with_scalar_arguments(case: Case, options: Options) -> Result<Self> {
        let mut operations = case.operations.clone();
        let scalars = replace_scalars(&mut operations, |place| ScalarIr::UInt(place as u64));
        let trace = Trace::new(&operations);
        let plan = nilas_compile::compile(&trace.graph, options)?;
        Ok(Self { case, trace, plan, scalars })
    }

    /// Compiles it as a GPU does after an `earlier` step that had other scalars or rates.
    pub fn after(earlier: &Case, case: Case, options: Options) -> Result<Self> {
        let [before, scalars] = [earlier, &case].map(|case| {
            let mut operations = case.operations.clone();
            let scalars = replace_scalars(&mut operations, |_| ScalarIr::Int(0));
            [scalars, take_parameters(&mut operations)].concat()
        });
        let mut history = ScalarHistory::default();
        let first = history.bind(&before, []);
        let bindings = history.bind(&scalars, [&first[..]]);
        let resolve = |place: usize| bindings[place].resolve(place);
        let mut operations = case.operations.clone();
        let own = replace_scalars(&mut operations, resolve).len();
        let parameters: Vec<_> = (own..scalars.len()).map(resolve).collect();
        let trace = Trace::of_part(&operations, &parameters, Default::default(), Ending::Step);
        let plan = nilas_compile::compile(&trace.graph, options)?;
        Ok(Self { case, trace, plan, scalars })
    }

    /// The `n`-th key is the same in every run.
    pub fn emulate(&self, kernels: &HostKernels) -> Result<Values> {
        let mut memory = Memory::new(&self.plan);
        let mut values = self.case.inputs.clone();
        let mut keys = Seed(0).rng();
        for (number, origin) in self.trace.inputs.iter().enumerate() {
            let data = match origin {
                Origin::Tensor(id) => values[id].clone(),
                Origin::Key => TensorData::from([(); 2].map(|()| keys.below(1 << 31) as i32)),
                Origin::Operation(place) => {
                    values.extend(
                        Case {
                            operations: vec![self.case.operations[*place].clone()],
                            inputs: Values::new(),
                        }
                        .on_flex()?,
                    );
                    continue;
                }
            };
            memory.write_input(number, data);
        }
        for step in &self.plan.steps {
            match step {
                Step::Launch(_) | Step::Matmul(_) | Step::Convolve(_) => {
                    memory.run(kernels, step, &self.scalars)?
                }
                Step::Fallback(step) => {
                    let operation: &OperationIr =
                        &self.case.operations[self.trace.fallbacks[step.number]];
                    let operands = operation.inputs().zip(&step.inputs);
                    let inputs = operands
                        .map(|(tensor, &buffer)| (tensor.id, memory.read(buffer, &tensor.shape)))
                        .collect();
                    let results = Case { operations: vec![operation.clone()], inputs }.on_flex()?;
                    let ids: Vec<_> = operation.outputs().map(|tensor| tensor.id).collect();
                    step.results.iter().for_each(|&(place, buffer)| {
                        memory.write(buffer, results[&ids[place]].clone())
                    });
                }
            }
        }
        let shapes: HashMap<_, _> =
            self.case.outputs().into_iter().map(|tensor| (tensor.id, tensor.shape)).collect();
        let outputs = self.trace.outputs.iter().zip(&self.plan.outputs);
        values.extend(outputs.map(|(id, &buffer)| (*id, memory.read(buffer, &shapes[id]))));
        Ok(values)
    }
}

/// Replaces each scalar with what `new` gives for its place, and returns the old ones.
fn replace_scalars(
    operations: &mut [OperationIr],
    new: impl Fn(usize) -> ScalarIr,
) -> Vec<ScalarIr> {
    struct Replacer<F>(Vec<ScalarIr>, F);
    impl<F: Fn(usize) -> ScalarIr> IrVisitorMut for Replacer<F> {
        fn visit_scalar_mut(&mut self, scalar: &mut ScalarIr) {
            self.0.push(std::mem::replace(scalar, self.1(self.0.len())));
        }
    }
    let mut replacer = Replacer(Vec::new(), new);
    operations.iter_mut().for_each(|operation| operation.visit_mut(&mut replacer));
    replacer.0
}

/// The outputs of a graph that leaves nothing to Burn.
pub fn emulate_graph(
    graph: &Graph,
    inputs: Vec<TensorData>,
    scalars: &[ScalarIr],
) -> Result<Vec<TensorData>> {
    emulate_plan(graph, &nilas_compile::compile(graph, Options::default())?, inputs, scalars)
}

pub fn emulate_plan(
    graph: &Graph,
    plan: &Plan,
    inputs: Vec<TensorData>,
    scalars: &[ScalarIr],
) -> Result<Vec<TensorData>> {
    let kernels = HostKernels::of([plan])?;
    let mut memory = Memory::new(plan);
    inputs.into_iter().enumerate().for_each(|(number, data)| memory.write_input(number, data));
    plan.steps.iter().try_for_each(|step| memory.run(&kernels, step, scalars))?;
    Ok(plan
        .outputs
        .iter()
        .zip(graph.output_kinds())
        .map(|(&buffer, (shape, _))| memory.read(buffer, shape))
        .collect())
}

impl<'a> Memory<'a> {
    fn new(plan: &'a Plan) -> Self {
        const ALIGNMENT: usize = 256;
        let mut end = plan.arena_bytes;
        let mut starts = Vec::new();
        for buffer in &plan.buffers {
            starts.push(match buffer.place {
                Place::Arena(start) | Place::Within(_, start) => start,
                _ => {
                    let next = end + (buffer.bytes() + 1).next_multiple_of(ALIGNMENT);
                    std::mem::replace(&mut end, next)
                }
            });
        }
        for (id, buffer) in plan.buffers.iter().enumerate() {
            if let Place::Within(host, _) = buffer.place {
                starts[id] += starts[host];
            }
        }
        let bytes = vec![u8::MAX; end + ALIGNMENT];
        starts.iter_mut().for_each(|start| *start += bytes.as_ptr().align_offset(ALIGNMENT));
        Self { plan, bytes, starts }
    }

    fn range(&self, buffer: BufferId) -> std::ops::Range<usize> {
        self.starts[buffer]..self.starts[buffer] + self.plan.buffers[buffer].bytes()
    }

    fn write(&mut self, buffer: BufferId, data: TensorData) {
        let (range, dtype) = (self.range(buffer), self.plan.buffers[buffer].dtype);
        let data = match data.dtype() == dtype {
            true => data,
            false => data_of(numbers(&data), &[data.num_elements()], dtype),
        };
        self.bytes[range].copy_from_slice(data.as_bytes());
    }

    fn write_input(&mut self, number: usize, data: TensorData) {
        if let Some(buffer) =
            self.plan.buffers.iter().position(|buffer| buffer.place == Place::Input(number))
        {
            self.write(buffer, data);
        }
    }

    fn run(&mut self, kernels: &HostKernels, step: &Step, scalars: &[ScalarIr]) -> Result<()> {
        match step {
            Step::Launch(launch) => self.launch(kernels, launch, scalars)?,
            Step::Matmul(step) => self.multiply(step),
            Step::Convolve(step) => self.convolve(step),
            Step::Fallback(_) => anyhow::bail!("only Burn can run a fallback"),
        }
        Ok(())
    }

    fn read(&self, buffer: BufferId, shape: &[usize]) -> TensorData {
        let dtype = self.plan.buffers[buffer].dtype;
        if shape.contains(&0) {
            return data_of(Vec::new(), shape, dtype);
        }
        TensorData::from_bytes_vec(self.bytes[self.range(buffer)].to_vec(), shape.to_vec(), dtype)
    }

    fn numbers(&self, buffer: BufferId) -> Vec<f64> {
        numbers(&self.read(buffer, &[self.plan.buffers[buffer].len]))
    }

    fn launch(
        &mut self,
        kernels: &HostKernels,
        launch: &Launch,
        scalars: &[ScalarIr],
    ) -> Result<()> {
        let first = self.bytes.as_mut_ptr().expose_provenance();
        let word = |argument: &Argument| match *argument {
            Argument::Memory(buffer, offset) => {
                (first + self.starts[buffer] + offset * self.plan.buffers[buffer].dtype.size())
                    as u64
            }
            Argument::Null => 0,
            Argument::Int(value) => value as u64,
            Argument::Float(value) => value.to_bits().into(),
            Argument::FloatScalar(place) => scalars[place].elem::<f32>().to_bits().into(),
            Argument::IntegerScalar(place) => {
                nilas_compile::plan::integer_bits(scalars[place]) as u64
            }
        };
        let arguments: Vec<_> = launch.arguments.iter().map(word).collect();
        kernels.launch(
            &self.plan.sources[launch.source],
            [launch.blocks, launch.threads],
            &arguments,
        )
    }

    fn multiply(&mut self, Matmul { product, factors, scales, bias, result }: &Matmul) {
        let values = [0, 1].map(|side| {
            let values = self.numbers(factors[side]);
            let Some((formats, scales)) = product.fp8.zip(*scales) else { return values };
            let scale = self.numbers(scales[side])[0];
            values.into_iter().map(|byte| scale * fp8_value(formats[side], byte as u8)).collect()
        });
        let at = |side: usize, matrix: usize, row: usize, column: usize| {
            let layout = product.factors[side];
            let [outer, inner] = if layout.is_transposed { [column, row] } else { [row, column] };
            values[side][layout.offset + matrix * layout.stride + outer * layout.pitch + inner]
        };
        let bias = bias.map_or(vec![0.0; product.columns], |bias| self.numbers(bias));
        let element = |place: usize| {
            let matrix = place / product.columns / product.rows;
            let [row, column] = [place / product.columns % product.rows, place % product.columns];
            bias[column]
                + (0..product.depth)
                    .map(|k| at(0, matrix, row, k) * at(1, matrix, k, column))
                    .sum::<f64>()
        };
        let len = self.plan.buffers[*result].len;
        self.write(*result, TensorData::new((0..len).map(element).collect(), [len]));
    }

    /// A gradient is that of Burn's own convolution.
    fn convolve(&mut self, step: &Convolve) {
        let device = Device::flex().autodiff();
        let place = step.direction.place();
        let [x, filter, y] = std::array::from_fn(|operand| {
            let tensor = match operand == place {
                true => Tensor::<5>::zeros(step.shapes[operand], &device),
                false => Tensor::from_data(
                    self.read(step.operands[operand], &step.shapes[operand]),
                    (&device, DType::F32),
                ),
            };
            tensor.permute([0, 4, 1, 2, 3]).detach().require_grad()
        });
        let settings = step.convolution;
        let padded = x.clone().pad(settings.padding, burn::tensor::ops::PadMode::Constant(0.0));
        let output = conv3d(
            padded,
            filter.clone(),
            None,
            ConvOptions::new(settings.stride, [0; 3], settings.dilation, settings.groups),
        );
        let result = match [x, filter].get(place) {
            Some(operand) => operand.grad(&(output * y).sum().backward()).expect("it is tracked"),
            None => output,
        };
        let mut result = result.permute([0, 2, 3, 4, 1]).without_autodiff();
        for (addend, shape) in
            [(step.bias, [1, 1, 1, 1, step.shapes[2][4]]), (step.residual, step.shapes[2])]
        {
            if let Some(addend) = addend {
                result = result.clone()
                    + Tensor::from_data(self.read(addend, &shape), (&result.device(), DType::F32));
            }
        }
        self.write(step.operands[place], result.into_data());
    }
}
