//! The operations between two points at which Burn empties its queue: a whole step, unless something
//! breaks it. Burn keeps one for each sequence of operations, whatever their sizes and scalars.

use burn::tensor::Device;
use burn_cubecl::CubeDevice;
use burn_cubecl::fusion::{CubeFusionHandle, FusedOperation};
use burn_fusion::stream::{Context, ScalarId};
use burn_ir::{OperationIr, ScalarIr};
use nilas_compile::{Binding, Ending, Origin, take_parameters};

use super::families::changing_runs;
use super::outline::{Operations, Outline, Sizes};
use super::part_run::{PartRun, Runners, widen_all};
use super::parts::Span;
use super::queue::follow_break;
use super::report::notes;
use super::sequence::Sequence;
use super::state::{OpenStep, Traced, open_step};
use super::variants::{Part, Variants};
use crate::base::error::{Result, ensure};
use crate::base::notice::warn;
use crate::base::tuning::Tuning;
use crate::cuda::bridge::{LEASE, RESUME, gpu_of};
use crate::cuda::locks::lock;

pub(super) struct Segment {
    gpu: Option<usize>,
    whole: Part,
    /// The parameters of the operations' distributions.
    parameters: Vec<ScalarIr>,
}

impl FusedOperation for Segment {
    const NAME: &'static str = "nilas";
    type State = (Vec<OperationIr>, Vec<ScalarIr>);

    fn num_ops_fused(&self) -> usize {
        self.whole.span.operations.list.len()
    }

    fn run(&mut self, context: &mut Context<CubeFusionHandle>, runners: Runners) {
        let open = self.gpu.and_then(|gpu| {
            let mut step = open_step(gpu);
            let step = step.as_mut()?;
            step.carried.narrowed.reveal(&mut context.handles);
            Some((gpu, step.device.clone(), step.number, step.is_ending))
        });
        let Some((gpu, device, number, is_ending)) = open else {
            return (0..self.whole.span.operations.list.len())
                .for_each(|place| runners(place).run(context));
        };
        // With nothing to compute, Burn is likely here for the memory of a narrowed tensor.
        let is_empty = self.whole.span.operations.list.len() == 1
            && self.whole.span.operations.end_with(RESUME);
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
        (self.whole.span.operations.list.clone(), self.parameters.clone())
    }

    fn from_state(device: &CubeDevice, (operations, parameters): Self::State) -> Self {
        Self { parameters, ..Self::new(gpu_of(device), operations) }
    }
}

impl Segment {
    pub fn new(gpu: Option<usize>, mut list: Vec<OperationIr>) -> Self {
        let parameters = take_parameters(&mut list);
        let (operations, variants) =
            Variants::of(gpu, Operations { list, parameters: parameters.len() }, &parameters);
        Self { gpu, whole: Part::whole(operations, variants), parameters }
    }

    fn run_compiled(
        &self,
        step @ (gpu, ..): (usize, &Device, u64),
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
        let parts = self.parts(step, &sizes, &scalars).unwrap_or_else(|| vec![self.whole.clone()]);
        self.note_break(gpu);
        let variant = PartRun { step, context, runners }.run_all(Sequence {
            parts: &parts,
            sizes: &sizes,
            scalars: &scalars,
        })?;
        carry_on(gpu, &variant.outline, context);
        Ok(())
    }

    /// The parts to run in place of the whole, if planning them is faster.
    fn parts(
        &self,
        (gpu, _, step): (usize, &Device, u64),
        sizes: &Sizes,
        scalars: &[ScalarIr],
    ) -> Option<Vec<Part>> {
        /// So many segments before it tell that a backward pass has many independent sizes.
        const MANY_CHANGING_RUNS: usize = 8;
        // A recording holds one graph. And a cut may change how a result is rounded, which must not
        // depend on the steps that came before.
        let records = open_step(gpu).as_ref().is_some_and(|step| step.runs.is_some());
        let mut variants = lock(&self.whole.variants);
        if records || sizes.tuning.deterministic || variants.has(sizes) {
            return None;
        }
        let has_many_sizes = changing_runs(gpu, step) >= MANY_CHANGING_RUNS;
        let chunks = has_many_sizes
            .then(|| Span::chunks_of_backward_pass(&self.whole.span.operations).map(Part::of_each));
        chunks.flatten().or_else(|| variants.parts(gpu, sizes, scalars))
    }

    fn traced(
        &self,
        context: &Context<CubeFusionHandle>,
        sizes: &Sizes,
        scalars: &[ScalarIr],
    ) -> Traced {
        let constants = scalars.iter().copied().map(Binding::Constant).collect();
        let (outline, graph) = Outline::new(&self.whole.span.operations, sizes, constants);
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
        let ending = match (step.is_ending, self.whole.span.operations.end_with(LEASE)) {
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

    fn note_break(&self, gpu: usize) {
        let mut step = open_step(gpu);
        let Some(step) = step.as_mut().filter(|step| !step.is_ending && !step.is_implicit) else {
            return;
        };
        let cause = match self.whole.span.operations.end_with(LEASE) {
            true => "an update or a collective took tensors",
            false => "a tensor was read, or the device was waited for or seeded",
        };
        *notes(gpu).report.breaks.entry(cause.into()).or_default() += 1;
        step.obstacle.get_or_insert(cause.into());
    }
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
