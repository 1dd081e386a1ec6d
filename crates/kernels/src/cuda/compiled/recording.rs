//! A step that can be run again on other inputs, without its code.

use std::collections::HashMap;
use std::sync::Arc;

use burn::backend::Cube;
use burn::tensor::{Device, Shape, Tensor};
use burn_cubecl::ops::into_data_sync;
use burn_cubecl::tensor::CubeTensor;

use burn_ir::{ScalarIr, TensorId};

use super::executor::{draw_key, no_fallback, start};
use super::handle::Handle;
use super::outline::is_same;
use super::program::Program;
use super::report::notes;
use super::state::{Fetched, OpenStep, Run};
use super::unfinished::Unfinished;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::cuda::bridge::{self, reshaped};

pub(crate) struct Recording {
    program: Arc<Program>,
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
    Key,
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
        if run
            .program
            .plan
            .steps
            .iter()
            .any(|step| matches!(step, nilas_compile::plan::Step::Fallback(_)))
        {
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
            Fetched::Key => Source::Key,
            Fetched::Nothing => Source::Nothing,
        };
        let sources = run.inputs.into_iter().map(source).collect();
        Ok(Self {
            program: run.program,
            device: step.device,
            sources,
            scalars: run.scalars,
            results,
        })
    }

    /// How a later trace differs from this one.
    pub fn difference(&self, later: &Self) -> Option<&'static str> {
        let has_same_scalars = self.scalars.len() == later.scalars.len()
            && self.scalars.iter().zip(&later.scalars).all(|(&a, &b)| is_same(a, b));
        if self.scalars.len() == later.scalars.len() && !has_same_scalars {
            return Some("a number in it differs from step to step");
        }
        if !has_same_scalars
            || self.program.graph_hash != later.program.graph_hash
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
            (Source::Key, Source::Key) | (Source::Nothing, Source::Nothing) => true,
            _ => false,
        };
        let are_alike = self.sources.len() == later.sources.len()
            && self.sources.iter().zip(&later.sources).all(is_alike);
        (!are_alike).then_some(
            "it reads a tensor that changes, and that is neither a weight nor the loader's batch",
        )
    }

    pub fn replay(&self, inputs: &[Handle]) -> Result<(Vec<Option<AnyTensor>>, Unfinished)> {
        let gpu = self.program.gpu.index;
        let given = bridge::resolve(inputs.iter().map(|input| input.0.clone()).collect())?;
        let fetch = |source: &Source| match source {
            Source::Given(place) => Some(given[*place].clone()),
            Source::Unlisted(_, tensor) => Some(CubeTensor::clone(tensor)),
            Source::Key => Some(draw_key(gpu)),
            Source::Nothing => None,
        };

        let (outputs, execution) = start(
            &self.program,
            &self.device,
            self.sources.iter().map(fetch).collect(),
            &self.scalars,
            &mut no_fallback,
        )?;
        notes(gpu).report.steps += 1;
        notes(gpu).report.replays += 1;

        let results = self.publish(&given, &outputs);
        let ready_after = self.results.iter().flatten().zip(results.iter().flatten()).filter_map(
            |((target, _), result)| {
                let Target::Output(place) = *target else { return None };
                Some((Handle::of(&result.0)?.0.id, self.program.plan.ready_after[place]))
            },
        );
        let unfinished = Unfinished::new(execution, ready_after);
        Ok((results, unfinished))
    }

    fn publish(&self, given: &[CubeTensor], outputs: &[CubeTensor]) -> Vec<Option<AnyTensor>> {
        let tensor = |(target, shape): &(Target, Shape)| match *target {
            Target::Output(place) => reshaped(outputs[place].clone(), shape),
            Target::Given(place) => given[place].clone(),
        };
        let mut published =
            bridge::publish(self.results.iter().flatten().map(tensor).collect()).into_iter();
        let next = |result: &Option<_>| result.as_ref().and_then(|_| published.next());
        self.results
            .iter()
            .map(next)
            .map(|tensor| Some(AnyTensor(Tensor::from_primitive::<Cube>(tensor?))))
            .collect()
    }
}
