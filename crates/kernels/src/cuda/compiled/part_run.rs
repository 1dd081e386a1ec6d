//! Runs the operations of a segment, or of a part of one. It takes their inputs from Burn, and gives
//! Burn their results.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use burn::tensor::Device;
use burn_cubecl::CubeBackend;
use burn_cubecl::fusion::{CubeFusionHandle, FallbackOperation};
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::stream::Context;
use burn_ir::{BackendIr, OperationIr, ScalarIr, TensorHandle, TensorId};
use nilas_compile::plan::{Fallback, Plan};
use nilas_compile::{AutocastState, Binding, Origin};

use super::executor::{Execution, Operand};
use super::fallback::run_with_burn;
use super::joined::Joined;
use super::outline::{Operations, Outline, Sizes};
use super::recomputation::{next_key, run_or_repeat};
use super::report::notes;
use super::sequence::Sequence;
use super::state::{Fetched, Run, open_step};
use super::unfinished::Unfinished;
use super::variants::{Part, Variant};
use crate::base::error::{Error, Result};
use crate::cuda::bridge::{STAGES, reshaped};
use crate::cuda::known::Known;
use crate::cuda::locks::lock;

/// Gives the operation at a place in the segment, for Burn to run.
pub(super) type Runners<'a> = &'a dyn Fn(usize) -> Box<dyn FallbackOperation>;

pub(super) struct PartRun<'a> {
    /// The GPU, its device and the step's number.
    pub step: (usize, &'a Device, u64),
    pub context: &'a mut Context<CubeFusionHandle>,
    pub runners: Runners<'a>,
}

impl PartRun<'_> {
    /// Runs the parts of a segment in their order, and returns the last one's variant.
    pub fn run_all(&mut self, sequence: Sequence) -> Result<Arc<Variant>> {
        std::thread::scope(|scope| {
            let mut planned = sequence.plan_in_background(scope, self.step);
            let (mut autocast, mut last) = (None, None);
            for (number, part) in sequence.parts.iter().enumerate() {
                let start = Instant::now();
                let (sizes, scalars) = sequence.settings(number, autocast.take());
                let lookup = match planned.next().filter(|(expected, _)| *expected == sizes) {
                    Some((_, lookup)) => lookup,
                    None => lock(&part.variants).look_up(self.step, &sizes, scalars)?,
                };
                let variant =
                    last.insert(lock(&part.variants).complete(self.step, &sizes, lookup)?);
                notes(self.step.0).report.compile_time += start.elapsed();
                let is_last = number + 1 == sequence.parts.len();
                self.run(part, variant, &sizes, scalars, is_last)?;
                autocast = (!is_last).then(|| self.autocast_after(&variant.outline));
            }
            Ok(last.expect("a segment has a part"))
        })
    }

    /// Burn has widened any narrowed tensors that it has computed with.
    fn autocast_after(&self, outline: &Outline) -> AutocastState {
        let Context { tensors, handles, .. } = &*self.context;
        let mut autocast = outline.autocast.clone();
        autocast.narrowed.retain(|id, dtype| {
            handles.get_handle_ref(&tensors[id].id).is_none_or(|handle| handle.dtype == *dtype)
        });
        autocast
    }

    fn run(
        &mut self,
        part: &Part,
        variant: &Variant,
        sizes: &Sizes,
        scalars: &[ScalarIr],
        is_last: bool,
    ) -> Result<()> {
        let (gpu, device, _) = self.step;
        let (outline, list) = (&variant.outline, &part.span.operations.list);
        let records = note_fallbacks(gpu, outline);
        let Some(program) = &variant.program else {
            widen_all(gpu, self.context);
            return (0..list.len()).try_for_each(|place| self.run_with_burn(part, place));
        };

        let (inputs, fetched) = self.fetch_inputs(part, outline, records)?;
        let (context, runners) = (&mut *self.context, self.runners);
        let ids: Vec<_> = outline.outputs.iter().map(|id| context.tensors[id].id).collect();
        let mut execution = Execution::new(program, device, inputs, scalars)?;
        let may_join = is_last && outline.fallbacks.is_empty();
        let joined = may_join.then(|| joined(gpu, &program.plan, &ids)).flatten();
        let joined = joined.map(|joined| execution.join(&joined)).transpose()?;
        let outputs = execution.start(&mut |step, inputs| {
            let place = outline.fallbacks[step.number];
            run_fallback(context, (&list[place], &*runners(part.span.start + place)), step, inputs)
        })?;
        let unfinished = if part.span.operations.end_with(STAGES) {
            let ready_after = ids.iter().copied().zip(program.plan.ready_after.clone());
            Some(Unfinished::new(execution, ready_after))
        } else {
            execution.finish().map(|()| None)?
        };
        for (&id, output) in outline.outputs.iter().zip(outputs) {
            register(context, id, output);
        }
        let hash = || operations_hash(&part.span.operations, sizes, scalars.len());
        let run = records.then(|| Run {
            program: program.clone(),
            operations_hash: *variant.operations_hash.get_or_init(hash),
            inputs: fetched,
            made: made_without_inputs(list, context),
            scalars: scalars.to_vec(),
            outputs: ids,
        });
        if let Some(step) = &mut *open_step(gpu) {
            step.unfinished = unfinished;
            step.joined = joined;
            if let Some(runs) = &mut step.runs {
                runs.extend(run);
            }
        }
        Ok(())
    }

    fn run_with_burn(&mut self, part: &Part, place: usize) -> Result<()> {
        let runner = (self.runners)(part.span.start + place);
        run_or_repeat(self.step.0, self.context, (&part.span.operations.list[place], &*runner))
    }

    /// The graph's inputs, and where each came from if the step `records` that.
    fn fetch_inputs(
        &mut self,
        part: &Part,
        outline: &Outline,
        records: bool,
    ) -> Result<(Vec<Operand>, Vec<Fetched>)> {
        let gpu = self.step.0;
        let (mut inputs, mut fetched) = (Vec::new(), Vec::new());
        let known = Known::latest(gpu).filter(|_| outline.fallbacks.is_empty());
        for origin in &outline.inputs {
            inputs.push(match *origin {
                Origin::Tensor(id) => {
                    let global = self.context.tensors[&id].id;
                    if records {
                        fetched.push(Fetched::Tensor(global, Box::new(tensor(self.context, id)?)));
                    }
                    match known.as_ref().and_then(|known| known.get(global)) {
                        Some(lease) => Operand::Leased(lease),
                        None => Operand::Tensor(tensor(self.context, id)?),
                    }
                }
                Origin::Key => {
                    let (key, number) = next_key(gpu)?;
                    fetched.extend(records.then_some(Fetched::Key(number)));
                    Operand::Tensor(key)
                }
                Origin::Operation(place) => {
                    self.run_with_burn(part, place)?;
                    fetched.extend(records.then_some(Fetched::Nothing));
                    Operand::Nothing
                }
            });
        }
        // Without Burn's own reference, the execution can tell whether it alone has their memory.
        for &number in &outline.consumed_inputs {
            if let Origin::Tensor(id) = outline.inputs[number] {
                self.context.handles.remove_handle(self.context.tensors[&id].id);
            }
        }
        Ok((inputs, fetched))
    }
}

/// Adds the operations that Burn runs to the report. Returns whether the step is being recorded.
fn note_fallbacks(gpu: usize, outline: &Outline) -> bool {
    let Some(step) = &mut *open_step(gpu) else { return false };
    for name in &outline.fallback_names {
        *notes(gpu).report.fallbacks.entry(name.clone()).or_default() += 1;
        step.obstacle.get_or_insert_with(|| format!("Burn has to run {name}"));
    }
    step.runs.is_some()
}

/// The hash of the graph in which no scalar is a constant. A program's own graph won't do, since the
/// same step has another one once some scalar has been seen to change.
fn operations_hash(operations: &Operations, sizes: &Sizes, scalars: usize) -> u128 {
    Outline::new(operations, sizes, (0..scalars).map(Binding::Argument).collect()).1.exact_hash()
}

fn made_without_inputs(
    operations: &[OperationIr],
    context: &Context<CubeFusionHandle>,
) -> HashSet<TensorId> {
    let makers = operations.iter().filter(|operation| operation.inputs().next().is_none());
    let made = makers.flat_map(OperationIr::outputs);
    made.filter_map(|tensor| Some(context.tensors.get(&tensor.id)?.id)).collect()
}

/// Where the `outputs` go in one tensor, if the step's end asks for that and they include all its parts.
fn joined(gpu: usize, plan: &Plan, outputs: &[TensorId]) -> Option<Joined> {
    let (parts, layout) = open_step(gpu).as_mut().filter(|step| step.is_ending)?.to_join.take()?;
    let places: HashMap<_, _> = outputs.iter().zip(0..).collect();
    let places = parts.iter().map(|id| places.get(id).copied()).collect::<Option<Vec<_>>>()?;
    Joined::new(plan, &places, &layout)
}

pub(super) fn widen_all(gpu: usize, context: &mut Context<CubeFusionHandle>) {
    let narrowed = open_step(gpu).as_mut().map(|step| std::mem::take(&mut step.carried.narrowed));
    narrowed.unwrap_or_default().widen(&mut context.handles);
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
