//! The operations between two points at which Burn empties its queue: a whole step, unless something
//! breaks it. Burn keeps one for each sequence of operations, whatever their sizes and scalars.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use burn::tensor::Device;
use burn_cubecl::fusion::{CubeFusionHandle, FallbackOperation, FusedOperation};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_fusion::stream::{Context, ScalarId};
use burn_ir::{BackendIr, OperationIr, ScalarIr, TensorHandle, TensorId};
use nilas_compile::plan::{Fallback, Plan};
use nilas_compile::{Binding, Ending, Origin, take_parameters};

use super::executor::{Execution, Operand, start};
use super::fallback::run_with_burn;
use super::joined::Joined;
use super::outline::{Operations, Outline, Sizes};
use super::program::hash_of;
use super::queue::follow_break;
use super::recomputation::{next_key, run_or_repeat};
use super::report::notes;
use super::state::{Fetched, OpenStep, Run, Traced, open_step};
use super::unfinished::Unfinished;
use super::variants::{Variant, Variants};
use crate::base::error::{Error, Result, ensure};
use crate::base::notice::warn;
use crate::base::tuning::Tuning;
use crate::cuda::bridge::{LEASE, RESUME, STAGES, gpu_of, reshaped};
use crate::cuda::known::Known;
use crate::cuda::locks::lock;

/// Gives the operation at a place, for Burn to run.
type Runners<'a> = &'a dyn Fn(usize) -> Box<dyn FallbackOperation>;

pub(super) struct Segment {
    gpu: Option<usize>,
    operations: Arc<Operations>,
    /// The parameters of the operations' distributions.
    parameters: Vec<ScalarIr>,
    variants: Arc<Mutex<Variants>>,
}

impl FusedOperation for Segment {
    const NAME: &'static str = "nilas";
    type State = (Vec<OperationIr>, Vec<ScalarIr>);

    fn num_ops_fused(&self) -> usize {
        self.operations.list.len()
    }

    fn run(&mut self, context: &mut Context<CubeFusionHandle>, runners: Runners) {
        let open = self.gpu.and_then(|gpu| {
            let mut step = open_step(gpu);
            let step = step.as_mut()?;
            step.carried.narrowed.reveal(&mut context.handles);
            Some((gpu, step.device.clone(), step.number, step.is_ending))
        });
        let Some((gpu, device, number, is_ending)) = open else {
            return (0..self.operations.list.len()).for_each(|place| runners(place).run(context));
        };
        // With nothing to compute, Burn is likely here for the memory of a narrowed tensor.
        let is_empty = self.operations.list.len() == 1 && self.ends_with(RESUME);
        let outcome = match is_empty {
            true => Ok(()),
            false => self.run_compiled((gpu, &device, number), context, runners),
        };
        let hides = open_step(gpu).as_ref().is_some_and(|step| !step.carried.narrowed.is_empty());
        let goes_on = !is_ending && follow_break(gpu, hides);
        // Whatever another thread does from here on comes after the hiding.
        let is_alone = |step: &mut OpenStep| step.carried.is_alone(gpu, context);
        if !(goes_on && open_step(gpu).as_mut().is_some_and(is_alone)) || is_empty {
            widen_all(gpu, context);
        }
        if let Err(error) = outcome {
            if let Some(step) = &mut *open_step(gpu) {
                step.failure.get_or_insert(error.clone());
            }
            // Only so can Burn be told that the results aren't there. It skips the panic hook.
            std::panic::resume_unwind(Box::new(error.to_string()));
        }
    }

    fn to_state(&self) -> Self::State {
        (self.operations.list.clone(), self.parameters.clone())
    }

    fn from_state(device: &CubeDevice, (operations, parameters): Self::State) -> Self {
        Self { parameters, ..Self::new(gpu_of(device), operations) }
    }
}

impl Segment {
    pub fn new(gpu: Option<usize>, mut list: Vec<OperationIr>) -> Self {
        let parameters = take_parameters(&mut list);
        let (operations, variants) =
            Variants::of(gpu, Operations { list, parameters: parameters.len() });
        Self { gpu, operations, parameters, variants }
    }

    fn run_compiled(
        &self,
        step @ (gpu, device, _): (usize, &Device, u64),
        context: &mut Context<CubeFusionHandle>,
        runners: Runners,
    ) -> Result<()> {
        let scalars: Vec<_> = (0..context.scalars.len() as u64)
            .map(|value| context.scalars[&ScalarId { value }])
            .chain(self.parameters.iter().copied())
            .collect();
        let sizes = self.sizes(gpu, context);
        if let Some(step) = open_step(gpu).as_mut().filter(|step| step.only_traces) {
            ensure!(step.is_ending, "its update reads a tensor, or waits for the device");
            step.traced = Some(self.traced(context, &sizes, &scalars));
            return Ok(());
        }
        let variant = lock(&self.variants).get(step, &sizes, &scalars)?;
        let records = self.note(gpu, &variant);
        let Some(program) = &variant.program else {
            widen_all(gpu, context);
            for (place, description) in self.operations.list.iter().enumerate() {
                run_or_repeat(gpu, context, (description, &*runners(place)))?;
            }
            carry_on(gpu, &variant.outline, context);
            return Ok(());
        };

        let mut inputs = Vec::new();
        let mut fetched = Vec::new();
        let known = Known::latest(gpu).filter(|_| variant.outline.fallbacks.is_empty());
        for origin in &variant.outline.inputs {
            let (input, record) = match *origin {
                Origin::Tensor(id) => {
                    let tensor = tensor(context, id)?;
                    let record = records.then(|| {
                        Fetched::Tensor(context.tensors[&id].id, Box::new(tensor.clone()))
                    });
                    let lease = known.as_ref().and_then(|known| known.get(context.tensors[&id].id));
                    (lease.map_or(Operand::Tensor(tensor), Operand::Leased), record)
                }
                Origin::Key => {
                    let (key, number) = next_key(gpu)?;
                    (Operand::Tensor(key), Some(Fetched::Key(number)))
                }
                Origin::Operation(place) => {
                    run_or_repeat(gpu, context, (&self.operations.list[place], &*runners(place)))?;
                    (Operand::Nothing, Some(Fetched::Nothing))
                }
            };
            inputs.push(input);
            fetched.extend(record);
        }
        let ids: Vec<_> = variant.outline.outputs.iter().map(|id| context.tensors[id].id).collect();
        let mut execution = Execution::new(program, device, inputs, &scalars)?;
        let joined =
            joined(gpu, &program.plan, &ids).filter(|_| variant.outline.fallbacks.is_empty());
        let joined = joined.map(|joined| execution.join(&joined)).transpose()?;
        let mut fall_back = |step: &Fallback, inputs| {
            let place = variant.outline.fallbacks[step.number];
            run_fallback(context, (&self.operations.list[place], &*runners(place)), step, inputs)
        };
        let outputs = start(&mut execution, &mut fall_back)?;
        let unfinished = if self.ends_with(STAGES) {
            Some(Unfinished::new(
                execution,
                ids.iter().copied().zip(program.plan.ready_after.clone()),
            ))
        } else {
            execution.finish().map(|()| None)?
        };
        for (&id, output) in variant.outline.outputs.iter().zip(outputs) {
            register(context, id, output);
        }
        let run = records.then(|| Run {
            program: program.clone(),
            operations_hash: *variant
                .operations_hash
                .get_or_init(|| self.operations_hash(&sizes, scalars.len())),
            inputs: fetched,
            made: self.made_without_inputs(context),
            scalars,
            outputs: ids,
        });
        if let Some(step) = &mut *open_step(gpu) {
            step.unfinished = unfinished;
            step.joined = joined;
            if let Some(runs) = &mut step.runs {
                runs.extend(run);
            }
        }
        carry_on(gpu, &variant.outline, context);
        Ok(())
    }

    fn traced(
        &self,
        context: &Context<CubeFusionHandle>,
        sizes: &Sizes,
        scalars: &[ScalarIr],
    ) -> Traced {
        let constants = scalars.iter().copied().map(Binding::Constant).collect();
        let (outline, graph) = Outline::new(&self.operations, sizes, constants);
        let tensor = |origin: &Origin| match origin {
            Origin::Tensor(id) => Some(context.tensors[id].id),
            Origin::Key | Origin::Operation(_) => None,
        };
        Traced {
            graph,
            inputs: outline.inputs.iter().map(tensor).collect(),
            outputs: outline.outputs.iter().map(|id| context.tensors[id].id).collect(),
            fallback: outline.fallback_names.first().cloned(),
        }
    }

    fn sizes(&self, gpu: usize, context: &Context<CubeFusionHandle>) -> Sizes {
        let step = open_step(gpu);
        let step = step.as_ref().expect("only an open step is compiled");
        let ending = match (step.is_ending, self.ends_with(LEASE)) {
            (true, _) => Ending::Step,
            (false, true) => Ending::Lease,
            (false, false) => Ending::Read,
        };
        let lens = (0..context.shapes_relative2global.len())
            .map(|id| context.shapes_relative2global[&id])
            .collect();
        let autocast = step.carried.for_segment(context);
        Sizes { lens, ranges: context.ranges.clone(), tuning: Tuning::current(), autocast, ending }
    }

    /// The hash of the graph in which no scalar is a constant. A program's own graph won't do, since
    /// the same step has another one once some scalar has been seen to change.
    fn operations_hash(&self, sizes: &Sizes, scalars: usize) -> u128 {
        hash_of(
            &Outline::new(&self.operations, sizes, (0..scalars).map(Binding::Argument).collect()).1,
        )
    }

    fn made_without_inputs(&self, context: &Context<CubeFusionHandle>) -> HashSet<TensorId> {
        let makers =
            self.operations.list.iter().filter(|operation| operation.inputs().next().is_none());
        let made = makers.flat_map(OperationIr::outputs);
        made.filter_map(|tensor| Some(context.tensors.get(&tensor.id)?.id)).collect()
    }

    fn ends_with(&self, name: &str) -> bool {
        matches!(self.operations.list.last(), Some(OperationIr::Custom(last)) if last.id == name)
    }

    /// Adds the run to the report. Returns whether the step is being recorded.
    fn note(&self, gpu: usize, variant: &Variant) -> bool {
        let Some(step) = &mut *open_step(gpu) else { return false };
        let report = &mut notes(gpu).report;
        if !step.is_ending && !step.is_implicit {
            let cause = match self.ends_with(LEASE) {
                true => "an update or a collective took tensors",
                false => "a tensor was read, or the device was waited for or seeded",
            };
            *report.breaks.entry(cause.into()).or_default() += 1;
            step.obstacle.get_or_insert(cause.into());
        }
        for name in &variant.outline.fallback_names {
            *report.fallbacks.entry(name.clone()).or_default() += 1;
            step.obstacle.get_or_insert_with(|| format!("Burn has to run {name}"));
        }
        step.runs.is_some()
    }
}

/// Where the `outputs` go in one tensor, if the step's end asks for that and they include all its parts.
fn joined(gpu: usize, plan: &Plan, outputs: &[TensorId]) -> Option<Joined> {
    let (parts, layout) = open_step(gpu).as_mut().filter(|step| step.is_ending)?.to_join.take()?;
    let places: HashMap<_, _> = outputs.iter().zip(0..).collect();
    let places = parts.iter().map(|id| places.get(id).copied()).collect::<Option<Vec<_>>>()?;
    Joined::new(plan, &places, &layout)
}

fn widen_all(gpu: usize, context: &mut Context<CubeFusionHandle>) {
    let narrowed = open_step(gpu).as_mut().map(|step| std::mem::take(&mut step.carried.narrowed));
    narrowed.unwrap_or_default().widen(&mut context.handles);
}

/// Hands on to the step's next segment what this one has done, or ends an implicit step.
fn carry_on(gpu: usize, outline: &Outline, context: &Context<CubeFusionHandle>) {
    let mut slot = open_step(gpu);
    let Some(step) = &mut *slot else { return };
    // Nothing follows an explicit step's last segment, but for the widening of its narrowed tensors.
    if step.is_implicit || !step.is_ending || !step.carried.narrowed.is_empty() {
        step.carried.update(outline, context, step.is_implicit);
    }
    if !step.is_implicit {
        return;
    }
    if !step.carried.is_unfinished() && step.draws.passes.is_empty() {
        *slot = None;
    }
    drop(slot);
    // No session will end this step and give its warning.
    let warning = notes(gpu).warning.take();
    warning.into_iter().for_each(warn);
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

/// Lends Burn the operands under their own names, and takes the results.
fn run_fallback(
    context: &mut Context<CubeFusionHandle>,
    (description, operation): (&OperationIr, &dyn FallbackOperation),
    step: &Fallback,
    inputs: Vec<CubeTensor>,
) -> Result<Vec<CubeTensor>> {
    let mut lent = Vec::new();
    for (operand, tensor) in description.inputs().zip(inputs) {
        match context.handles.get_handle_ref(&context.tensors[&operand.id].id) {
            Some(handle) if handle.dtype == tensor.dtype => continue,
            // A narrowed tensor is replaced by its widened copy.
            Some(_) => {}
            None => lent.push(operand.id),
        }
        register(context, operand.id, tensor);
    }
    run_with_burn(context, description, operation)?;
    let outputs: Vec<_> = description.outputs().map(|output| output.id).collect();
    let results = step.results.iter().map(|&(place, _)| tensor(context, outputs[place])).collect();
    for id in lent.iter().chain(&outputs) {
        context.handles.remove_handle(context.tensors[id].id);
    }
    results
}
