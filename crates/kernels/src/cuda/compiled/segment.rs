//! The operations between two points at which Burn empties its queue: a whole step, unless something
//! breaks it. Burn keeps one for each sequence of operations, whatever their sizes and scalars.

use std::num::NonZeroUsize;
use std::sync::Arc;

use burn::backend::TensorMetadata;
use burn::tensor::{Device, Shape};
use burn_cubecl::fusion::{CubeFusionHandle, FallbackOperation, FusedOperation};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_fusion::stream::{Context, ScalarId, StreamId};
use burn_ir::{BackendIr, IrVisitorMut, OperationIr, ScalarIr, TensorHandle, TensorId, TensorIr};
use burn_std::Slice;
use lru::LruCache;
use nilas_compile::plan::Fallback;
use nilas_compile::{Origin, Trace, operation_name};

use super::executor::{draw_key, execute};
use super::program::Program;
use super::state::{Fetched, Run, state};
use crate::base::error::{Error, Result};
use crate::base::tuning::Tuning;
use crate::cuda::bridge::{LEASE, is_bridge_operation};

type Operations<'a> = &'a dyn Fn(usize) -> Box<dyn FallbackOperation>;

const MOST_VARIANTS: NonZeroUsize = NonZeroUsize::new(32).unwrap();
/// Whole batches and an epoch's last one get kernels for their own sizes. Any others share theirs.
const FIXED_SIZES: usize = 2;

pub(super) struct Segment {
    gpu: Option<usize>,
    /// With Burn's placeholders for tensors, sizes, scalars and ranges.
    operations: Vec<OperationIr>,
    /// Which scalars have been seen to change from run to run. The others become constants.
    is_varying: Vec<bool>,
    variants: LruCache<Sizes, Arc<Variant>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Sizes {
    lens: Vec<usize>,
    ranges: Vec<Slice>,
    tuning: Tuning,
}

struct Variant {
    /// Each scalar that it has as a constant.
    constants: Vec<Option<ScalarIr>>,
    inputs: Vec<Origin>,
    outputs: Vec<TensorId>,
    fallbacks: Vec<usize>,
    /// Those of the operations that fall back, apart from our own.
    fallback_names: Vec<String>,
    /// `None` if compiling failed.
    program: Option<Arc<Program>>,
}

pub(super) fn gpu_of(device: &CubeDevice) -> Option<usize> {
    match device {
        CubeDevice::Cuda(cuda) => Some(cuda.index),
        _ => None,
    }
}

impl FusedOperation for Segment {
    const NAME: &'static str = "nilas";
    type State = Vec<OperationIr>;

    fn num_ops_fused(&self) -> usize {
        self.operations.len()
    }

    fn run(&mut self, context: &mut Context<CubeFusionHandle>, operations: Operations) {
        let open = self.gpu.and_then(|gpu| {
            let state = state(gpu);
            let step = state.step.as_ref().filter(|step| step.stream == StreamId::current())?;
            Some((gpu, step.device.clone()))
        });
        let Some((gpu, device)) = open else { return self.run_unfused(context, operations) };
        if let Err(error) = self.run_compiled(gpu, &device, context, operations) {
            if let Some(step) = &mut state(gpu).step {
                step.failure.get_or_insert(error.clone());
            }
            // Only so can Burn be told that the results aren't there. It skips the panic hook.
            std::panic::resume_unwind(Box::new(error.to_string()));
        }
    }

    fn to_state(&self) -> Self::State {
        self.operations.clone()
    }

    fn from_state(device: &CubeDevice, operations: Self::State) -> Self {
        Self::new(gpu_of(device), operations)
    }
}

impl Segment {
    pub fn new(gpu: Option<usize>, operations: Vec<OperationIr>) -> Self {
        Self { gpu, operations, is_varying: Vec::new(), variants: LruCache::new(MOST_VARIANTS) }
    }

    fn run_unfused(&self, context: &mut Context<CubeFusionHandle>, operations: Operations) {
        (0..self.operations.len()).for_each(|place| operations(place).run(context));
    }

    fn run_compiled(
        &mut self,
        gpu: usize,
        device: &Device,
        context: &mut Context<CubeFusionHandle>,
        operations: Operations,
    ) -> Result<()> {
        let scalars: Vec<_> = (0..context.scalars.len() as u64)
            .map(|value| context.scalars[&ScalarId { value }])
            .collect();
        let variant = self.variant(gpu, device, context, &scalars)?;
        let records = self.note(gpu, &variant);
        let Some(program) = &variant.program else {
            self.run_unfused(context, operations);
            return Ok(());
        };

        let mut inputs = Vec::new();
        let mut fetched = Vec::new();
        for origin in &variant.inputs {
            let (input, record) = match *origin {
                Origin::Tensor(id) => {
                    let tensor = tensor(context, id)?;
                    let record = records.then(|| {
                        Fetched::Tensor(context.tensors[&id].id, Box::new(tensor.clone()))
                    });
                    (Some(tensor), record)
                }
                Origin::Key => (Some(draw_key(gpu)), Some(Fetched::Key)),
                Origin::Operation(place) => {
                    operations(place).run(context);
                    (None, Some(Fetched::Nothing))
                }
            };
            inputs.push(input);
            fetched.extend(record);
        }
        let mut fall_back = |step: &Fallback, inputs| {
            let place = variant.fallbacks[step.number];
            run_fallback(context, (&self.operations[place], &*operations(place)), step, inputs)
        };
        let outputs = execute(program, device, inputs, &scalars, &mut fall_back)?;
        for (&id, output) in variant.outputs.iter().zip(outputs) {
            register(context, id, output);
        }
        if let Some(runs) = state(gpu).step.as_mut().and_then(|step| step.runs.as_mut()) {
            let outputs = variant.outputs.iter().map(|id| context.tensors[id].id).collect();
            runs.push(Run { program: program.clone(), inputs: fetched, scalars, outputs });
        }
        Ok(())
    }

    /// Adds the run to the report. Returns whether the step is being recorded.
    fn note(&self, gpu: usize, variant: &Variant) -> bool {
        let state = &mut *state(gpu);
        let Some(step) = &mut state.step else { return false };
        if !step.is_ending {
            let cause = match self.operations.last() {
                Some(OperationIr::Custom(last)) if last.id == LEASE => {
                    "a Pass, an update or a collective took tensors"
                }
                _ => "a tensor was read, or the device was waited for or seeded",
            };
            *state.report.breaks.entry(cause.into()).or_default() += 1;
            step.obstacle.get_or_insert(cause.into());
        }
        for name in &variant.fallback_names {
            *state.report.fallbacks.entry(name.clone()).or_default() += 1;
            step.obstacle.get_or_insert_with(|| format!("Burn has to run {name}"));
        }
        step.runs.is_some()
    }

    fn variant(
        &mut self,
        gpu: usize,
        device: &Device,
        context: &Context<CubeFusionHandle>,
        scalars: &[ScalarIr],
    ) -> Result<Arc<Variant>> {
        let lens = (0..context.shapes_relative2global.len())
            .map(|id| context.shapes_relative2global[&id])
            .collect();
        let sizes = Sizes { lens, ranges: context.ranges.clone(), tuning: Tuning::current() };
        self.is_varying.resize(scalars.len(), false);
        if let Some(known) = self.variants.get(&sizes) {
            let has_changed = |place: &usize| {
                known.constants[*place].is_some_and(|old| !is_same(old, scalars[*place]))
            };
            let changed: Vec<_> = (0..scalars.len()).filter(has_changed).collect();
            if changed.is_empty() {
                return Ok(known.clone());
            }
            changed.into_iter().for_each(|place| self.is_varying[place] = true);
            self.variants.pop(&sizes);
        }

        let constant = |(&scalar, &is_varying): (&ScalarIr, &bool)| (!is_varying).then_some(scalar);
        let constants: Vec<_> = scalars.iter().zip(&self.is_varying).map(constant).collect();
        let mut operations = self.operations.clone();
        let mut resolver = Resolver { sizes: &sizes, constants: &constants };
        operations.iter_mut().for_each(|operation| operation.visit_mut(&mut resolver));
        let Trace { graph, inputs, outputs, fallbacks } = Trace::new(&operations);
        let program = Program::of(gpu, device, graph, self.variants.len() >= FIXED_SIZES)?;
        let at_start = inputs.iter().filter_map(|origin| match origin {
            Origin::Operation(place) => Some(place),
            _ => None,
        });
        let foreign = at_start
            .chain(&fallbacks)
            .map(|&place| &operations[place])
            .filter(|operation| !is_bridge_operation(operation));
        let fallback_names = match program {
            Some(_) => foreign.map(operation_name).collect(),
            None => vec!["a graph that failed to compile".into()],
        };
        let variant =
            Arc::new(Variant { constants, inputs, outputs, fallbacks, fallback_names, program });
        self.variants.put(sizes, variant.clone());
        Ok(variant)
    }
}

/// Unlike `==`, it holds for two NaNs.
pub(super) fn is_same(a: ScalarIr, b: ScalarIr) -> bool {
    match (a, b) {
        (ScalarIr::Float(a), ScalarIr::Float(b)) => a.to_bits() == b.to_bits(),
        _ => a == b,
    }
}

/// Replaces Burn's placeholders, apart from those of tensors and of scalars that vary.
struct Resolver<'a> {
    sizes: &'a Sizes,
    constants: &'a [Option<ScalarIr>],
}

impl IrVisitorMut for Resolver<'_> {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        tensor.shape =
            tensor.shape.iter().map(|&id| self.sizes.lens[id]).collect::<Vec<_>>().into();
    }

    fn visit_scalar_mut(&mut self, scalar: &mut ScalarIr) {
        let ScalarIr::UInt(place) = *scalar else { return };
        *scalar = match self.constants[place as usize] {
            Some(ScalarIr::UInt(value)) => i64::try_from(value).map_or(*scalar, ScalarIr::Int),
            constant => constant.unwrap_or(*scalar),
        };
    }

    fn visit_range_mut(&mut self, range: &mut Slice) {
        *range = self.sizes.ranges[range.start as usize];
    }
}

fn tensor(context: &Context<CubeFusionHandle>, id: TensorId) -> Result<CubeTensor> {
    let global = &context.tensors[&id];
    let handle =
        context.handles.get_handle_ref(&global.id).cloned().ok_or_else(|| {
            match context.handles.error(&global.id) {
                Some(error) => Error::from_burn(error),
                None => Error::Device("Burn didn't compute a tensor".into()),
            }
        })?;
    Ok(CubeBackend::float_tensor(TensorHandle { handle, shape: global.shape.clone() }))
}

fn register(context: &mut Context<CubeFusionHandle>, id: TensorId, tensor: CubeTensor) {
    let global = &context.tensors[&id];
    context.handles.register_handle(global.id, reshaped(tensor, &global.shape).into());
}

pub(super) fn reshaped(tensor: CubeTensor, shape: &Shape) -> CubeTensor {
    if tensor.shape() == *shape {
        return tensor;
    }
    let CubeTensor { client, handle, device, dtype, .. } = into_contiguous(tensor);
    CubeTensor::new_contiguous(client, device, shape.clone(), handle, dtype)
}

/// Lends Burn the operands under their own names, and takes the results.
fn run_fallback(
    context: &mut Context<CubeFusionHandle>,
    (description, operation): (&OperationIr, &dyn FallbackOperation),
    step: &Fallback,
    inputs: Vec<CubeTensor>,
) -> Result<Vec<CubeTensor>> {
    let mut lent = Vec::new();
    for (operand, tensor) in description.inputs().zip(inputs) {
        if !context.handles.has_handle(&context.tensors[&operand.id].id) {
            register(context, operand.id, tensor);
            lent.push(operand.id);
        }
    }
    operation.run(context);
    let outputs: Vec<_> = description.outputs().map(|output| output.id).collect();
    let results = step.results.iter().map(|&(place, _)| tensor(context, outputs[place])).collect();
    for id in lent.iter().chain(&outputs) {
        context.handles.remove_handle(context.tensors[id].id);
    }
    results
}
