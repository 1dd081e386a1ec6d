//! A step that can be run again on other inputs, without its code.

use std::collections::HashMap;
use std::sync::Arc;

use burn::backend::Cube;
use burn::tensor::{Device, Shape, Tensor};
use burn_cubecl::ops::into_data_sync;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::{ScalarIr, TensorId};
use nilas_compile::is_same_scalar;
use nilas_compile::plan::Step;

use super::executor::{Execution, Operand, draw_key};
use super::handle::Handle;
use super::joined::Joined;
use super::program::Program;
use super::report::notes;
use super::state::{Fetched, OpenStep, Run};
use super::unfinished::Unfinished;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::base::layout::Layout;
use crate::cuda::bridge::{self, reshaped};
use crate::cuda::known::Known;

/// The results that are tensors of their own, and the one that has any others.
type Replayed = (Vec<Option<AnyTensor>>, Option<Tensor<1>>);

pub(crate) struct Recording {
    program: Arc<Program>,
    operations_hash: u128,
    reads_held_tensor: bool,
    device: Device,
    sources: Vec<Source>,
    scalars: Vec<ScalarIr>,
    /// Each with its shape.
    results: Vec<Option<(Target, Shape)>>,
}

/// Where a replay gets one of the program's inputs.
enum Source {
    /// The caller's input at this place.
    Given(usize),
    /// It wasn't listed, so it is taken to be constant.
    Unlisted(TensorId, Box<CubeTensor>),
    /// Sources with the same number share one new key.
    Key(usize),
    Nothing,
}

#[derive(Clone, Copy, PartialEq)]
enum Target {
    Output(usize),
    Given(usize),
}

impl Recording {
    pub(super) fn new(
        step: OpenStep,
        inputs: &[Handle],
        results: &[Option<Handle>],
    ) -> std::result::Result<Self, String> {
        step.obstacle.map_or(Ok(()), Err)?;
        let [run] = <[Run; 1]>::try_from(step.runs.unwrap_or_default())
            .map_err(|_| "it isn't one graph")?;
        if run.program.plan.steps.iter().any(|step| matches!(step, Step::Fallback(_))) {
            return Err("it replaces weights".into());
        }
        let given: HashMap<_, _> =
            inputs.iter().enumerate().map(|(place, input)| (input.0.id, place)).collect();
        let computed: HashMap<_, _> =
            run.outputs.iter().enumerate().map(|(place, &id)| (id, place)).collect();
        let target = |result: &Handle| {
            let found = computed.get(&result.0.id).map(|&place| Target::Output(place));
            let found = found.or(given.get(&result.0.id).map(|&place| Target::Given(place)));
            found
                .map(|target| (target, result.0.shape.clone()))
                .ok_or("it gives a tensor that it hasn't computed")
        };
        let results = results
            .iter()
            .map(|result| result.as_ref().map(target).transpose())
            .collect::<std::result::Result<Vec<_>, _>>()?;
        let is_result =
            |place| results.iter().flatten().any(|(target, _)| *target == Target::Output(place));
        if !(0..run.outputs.len()).all(is_result) {
            return Err("it keeps a tensor for later".into());
        }
        let source = |fetched| match fetched {
            Fetched::Tensor(id, tensor) => {
                given.get(&id).map_or(Source::Unlisted(id, tensor), |&place| Source::Given(place))
            }
            Fetched::Key(number) => Source::Key(number),
            Fetched::Nothing => Source::Nothing,
        };
        let sources: Vec<_> = run.inputs.into_iter().map(source).collect();
        let is_held =
            |source: &Source| matches!(source, Source::Unlisted(id, _) if !run.made.contains(id));
        Ok(Self {
            program: run.program,
            operations_hash: run.operations_hash,
            reads_held_tensor: sources.iter().any(is_held),
            device: step.device,
            sources,
            scalars: run.scalars,
            results,
        })
    }

    /// How a later trace differs from this one.
    pub fn difference(&self, later: &Self) -> Option<&'static str> {
        let has_same_scalars = self.scalars.len() == later.scalars.len()
            && self.scalars.iter().zip(&later.scalars).all(|(&a, &b)| is_same_scalar(a, b));
        if self.scalars.len() == later.scalars.len() && !has_same_scalars {
            return Some("a number in it differs from step to step");
        }
        if !has_same_scalars
            || self.operations_hash != later.operations_hash
            || self.results != later.results
        {
            return Some("its operations differ from step to step");
        }
        let read = |tensor: &CubeTensor| into_data_sync(tensor.clone());
        let is_alike = |pair| match pair {
            (&Source::Given(a), &Source::Given(b)) => a == b,
            (&Source::Unlisted(a, ref old), &Source::Unlisted(b, ref new)) => {
                a == b || read(old).as_bytes() == read(new).as_bytes()
            }
            (Source::Key(a), Source::Key(b)) => a == b,
            (Source::Nothing, Source::Nothing) => true,
            _ => false,
        };
        let are_alike = self.sources.len() == later.sources.len()
            && self.sources.iter().zip(&later.sources).all(is_alike);
        (!are_alike).then_some(
            "it reads a tensor that changes, and that is neither a weight nor the loader's batch",
        )
    }

    /// Whether it reads a tensor that it is neither given nor makes.
    pub fn reads_held_tensor(&self) -> bool {
        self.reads_held_tensor
    }

    /// Where the last results go in a flat tensor, if they all can.
    fn joined(&self, layout: &Layout) -> Option<Joined> {
        let place = |result: &Option<(Target, Shape)>| match result {
            Some((Target::Output(place), _)) => Some(*place),
            _ => None,
        };
        let (others, last) =
            self.results.split_at(self.results.len().checked_sub(layout.ranges.len())?);
        let places = last.iter().map(place).collect::<Option<Vec<_>>>()?;
        if others.iter().filter_map(place).any(|other| places.contains(&other)) {
            return None;
        }
        Joined::new(&self.program.plan, &places, layout)
    }

    /// With a `layout` of the last results, it may give one flat tensor in their place.
    pub fn replay(
        &self,
        inputs: &[Handle],
        layout: Option<&Layout>,
    ) -> Result<(Replayed, Unfinished)> {
        let gpu = self.program.gpu.index;
        let (known, others) =
            Known::sort(gpu, inputs.iter().map(|input| input.0.clone()).collect());
        let mut others = bridge::resolve(others)?.into_iter();
        let found: Vec<_> =
            known.iter().map(|lease| lease.is_none().then(|| others.next())?).collect();
        let given = |place: usize| {
            let tensor = found[place].as_ref().or(known[place].as_ref().map(|lease| &lease.tensor));
            tensor.expect("an input is known or has been found").clone()
        };
        let mut keys = HashMap::new();
        let fetch = |source: &Source| match *source {
            Source::Given(place) => {
                known[place].clone().map_or_else(|| Operand::Tensor(given(place)), Operand::Leased)
            }
            Source::Unlisted(_, ref tensor) => Operand::Tensor(CubeTensor::clone(tensor)),
            Source::Key(number) => {
                Operand::Tensor(keys.entry(number).or_insert_with(|| draw_key(gpu)).clone())
            }
            Source::Nothing => Operand::Nothing,
        };

        let plan = &self.program.plan;
        let inputs = self.sources.iter().map(fetch).collect();
        let mut execution = Execution::new(&self.program, &self.device, inputs, &self.scalars)?;
        let joined = layout.and_then(|layout| Some((self.joined(layout)?, layout.ranges.len())));
        let flat = joined.as_ref().map(|(joined, _)| execution.join(joined)).transpose()?;
        execution.locate_until(plan.steps.len())?;
        notes(gpu).report.steps += 1;
        notes(gpu).report.replays += 1;

        let separate = &self.results[..self.results.len() - joined.map_or(0, |(_, count)| count)];
        let tensor = |(target, shape): &(Target, Shape)| match *target {
            Target::Output(place) => reshaped(execution.tensor(plan.outputs[place]), shape),
            Target::Given(place) => given(place),
        };
        let published =
            bridge::publish(separate.iter().flatten().map(tensor).chain(flat).collect());
        let ready_after =
            separate.iter().flatten().zip(&published).filter_map(|((target, _), result)| {
                let Target::Output(place) = *target else { return None };
                Some((result.id, plan.ready_after[place]))
            });
        let unfinished = Unfinished::new(execution, ready_after);

        let mut published = published.into_iter().map(Tensor::from_primitive::<Cube>);
        let next =
            |result: &Option<_>| result.as_ref().and_then(|_| published.next().map(AnyTensor));
        let results = separate.iter().map(next).collect();
        Ok(((results, published.next()), unfinished))
    }
}
