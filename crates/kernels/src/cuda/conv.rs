//! Chooses how to compute each convolution: by one of cuDNN's engines, or by our own kernels.

use std::collections::HashMap;

use burn::tensor::FloatDType;

use super::audition::Audition;
use super::buffer::bytes;
use super::cudnn_plans::{Plan, Planner};
use super::ffi::cudnn::Cudnn;
use super::ffi::{Address, driver};
use super::gpu::Gpu;
use super::hopper::Tiling;
use super::{Stretch, cache};
use crate::Tuning;
use crate::error::Result;
use crate::pass::geometry::{ConvShape, volume};

/// Which of a convolution's three tensors is computed from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Direction {
    Forward,
    InputGradient,
    FilterGradient,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub direction: Direction,
    pub shape: ConvShape,
    pub dtype: FloatDType,
    pub tuning: Tuning,
}

/// What is to be added to the result. Either may be null.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Addends {
    pub bias: Address,
    pub residual: Address,
}

enum Way {
    Cudnn(Plan),
    Hopper(Tiling),
}

pub(super) struct Convolutions {
    planner: Planner,
    ways: HashMap<Problem, Way>,
}

impl Convolutions {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { planner: Planner::new(gpu)?, ways: HashMap::new() })
    }

    /// `buffers` are the input, the filter and the output, or their gradients. Returns whether the
    /// addends were added.
    pub fn run(
        &mut self,
        stretch: &mut Stretch,
        problem: Problem,
        buffers: [Address; 3],
        addends: Addends,
    ) -> Result<bool> {
        if !self.ways.contains_key(&problem) {
            let way = self.recall_or_choose(stretch, problem)?;
            self.ways.insert(problem, way);
        }
        match &self.ways[&problem] {
            Way::Cudnn(plan) => self.planner.execute(stretch, plan, buffers).map(|()| false),
            Way::Hopper(tiling) => {
                stretch.convolve_on_hopper(problem, *tiling, buffers, addends).map(|()| true)
            }
        }
    }

    fn recall_or_choose(&self, stretch: &mut Stretch, problem: Problem) -> Result<Way> {
        let (gpu, tilings) = (stretch.gpu, stretch.tilings(problem));
        let versions = (env!("CARGO_PKG_VERSION"), Cudnn::version()?, driver::version()?);
        let key = format!(
            "{versions:?}{:?}{}{problem:?}{tilings:?}",
            gpu.description, gpu.multiprocessors
        );
        let recalled =
            cache::read(&key).and_then(|entry| {
                match entry
                    .split(' ')
                    .map(|word| word.parse().ok())
                    .collect::<Option<Vec<usize>>>()?[..]
                {
                    [place] => tilings.get(place).copied().map(Way::Hopper),
                    [round, place] => self.planner.recall(problem, [round, place]).map(Way::Cudnn),
                    _ => None,
                }
            });
        recalled.map_or_else(
            || {
                let way = self.choose(stretch, problem)?;
                cache::write(
                    &key,
                    &match &way {
                        Way::Hopper(chosen) => tilings
                            .iter()
                            .take_while(|tiling| *tiling != chosen)
                            .count()
                            .to_string(),
                        Way::Cudnn(Plan { origin: [round, place], .. }) => {
                            format!("{round} {place}")
                        }
                    },
                );
                Ok(way)
            },
            Ok,
        )
    }

    /// Without timing, our kernels are taken wherever they apply.
    fn choose(&self, stretch: &mut Stretch, problem: Problem) -> Result<Way> {
        /// Of the pass that adds the bias after cuDNN, which reads and writes the output.
        const BYTES_A_MILLISECOND: f32 = 2.5e9;
        const LAUNCH_MILLISECONDS: f32 = 0.003;
        let (audition, mut best) = (Audition::new(stretch, problem)?, None::<(f32, Tiling)>);
        for tiling in stretch.tilings(problem) {
            let run = |stretch: &mut Stretch, buffers| {
                stretch.convolve_on_hopper(problem, tiling, buffers, Addends::default())
            };
            match audition.hear(stretch, run)? {
                None => {
                    let message = format!(
                        "Nilas's own kernel gave a wrong result with {tiling:?} for {problem:?}"
                    );
                    return Err(crate::Error::Device(message));
                }
                Some(_) if !problem.tuning.times() => return Ok(Way::Hopper(tiling)),
                Some(milliseconds) => {
                    tracing::debug!(?problem, milliseconds, ?tiling, "timed our own kernel");
                    best =
                        best.filter(|best| best.0 <= milliseconds).or(Some((milliseconds, tiling)));
                }
            }
        }
        let (mut milliseconds, plan) = self.planner.fastest(stretch, problem, &audition)?;
        if problem.direction == Direction::Forward {
            milliseconds += LAUNCH_MILLISECONDS
                + 2.0 * bytes(volume(&problem.shape.output), problem.dtype) as f32
                    / BYTES_A_MILLISECOND;
        }
        Ok(best
            .filter(|best| best.0 < milliseconds)
            .map_or(Way::Cudnn(plan), |best| Way::Hopper(best.1)))
    }
}
