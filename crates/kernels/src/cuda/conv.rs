//! Chooses how to compute each convolution: by one of cuDNN's engines, in pieces, or by our own kernels.

use std::collections::HashMap;

use super::autotuner::Autotuner;
use super::buffer::{Buffer, bytes, pointer_or_null};
use super::cache;
use super::conv_pieces::Pieces;
use super::conv_problem::{Addends, Direction, Operands, Problem};
use super::cudnn_plans::{Plan, Planner};
use super::ffi::cudnn::Cudnn;
use super::ffi::driver;
use super::ffi::launch::Argument;
use super::gpu::Gpu;
use super::padding::Padding;
use super::scope::StreamScope;
use crate::base::error::{Error, Result};
use crate::base::geometry::volume;
use crate::sources::{Source, Tiling};

enum Algorithm {
    Cudnn(Box<Plan>),
    /// Each of them has its own algorithm.
    Pieces(Box<Pieces>),
    Hopper(Tiling),
}

/// What the cache has for [`Algorithm::Pieces`].
const PIECES: &str = "pieces";

pub(super) struct Convolutions {
    planner: Planner,
    algorithms: HashMap<Problem, Algorithm>,
}

impl Convolutions {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { planner: Planner::new(gpu)?, algorithms: HashMap::new() })
    }

    /// Chooses its algorithm, which for a while takes memory for all three operands.
    pub fn prepare(&mut self, scope: &mut StreamScope, problem: Problem) -> Result<()> {
        if !self.algorithms.contains_key(&problem) {
            let algorithm = self.recall_or_choose(scope, problem)?;
            self.algorithms.insert(problem, algorithm);
        }
        Ok(())
    }

    /// The `problem` must have been [prepared](Self::prepare).
    pub fn run(
        &self,
        scope: &mut StreamScope,
        problem: Problem,
        buffers: Operands,
        addends: Addends,
    ) -> Result<()> {
        match &self.algorithms[&problem] {
            Algorithm::Cudnn(plan) => self.planner.execute(scope, plan, buffers)?,
            Algorithm::Pieces(pieces) => self.run_pieces(scope, pieces, buffers)?,
            Algorithm::Hopper(tiling) => {
                return scope.convolve_on_hopper(problem, *tiling, buffers, addends);
            }
        }
        if problem.has_addends {
            add(scope, buffers[2], addends, problem.shape.outputs())?;
        }
        Ok(())
    }

    fn run_pieces(
        &self,
        scope: &mut StreamScope,
        pieces: &Pieces,
        buffers: Operands,
    ) -> Result<()> {
        pieces.run(scope, buffers, |scope, piece, buffers| {
            self.run(scope, piece, buffers, Addends::default())
        })
    }

    /// `None` if it has no pieces, or one of them has no algorithm.
    fn prepare_pieces(&mut self, scope: &mut StreamScope, problem: Problem) -> Option<Pieces> {
        let pieces = Pieces::of(problem)?;
        let prepared = pieces.problems().try_for_each(|piece| self.prepare(scope, piece));
        prepared.inspect_err(|error| tracing::debug!(%error, "a piece can't be run")).ok()?;
        Some(pieces)
    }

    fn recall_or_choose(&mut self, scope: &mut StreamScope, problem: Problem) -> Result<Algorithm> {
        let gpu = scope.gpu;
        let tilings = scope.tilings(problem);
        let versions = (env!("CARGO_PKG_VERSION"), Cudnn::version()?, driver::version()?);
        let key = format!(
            "{versions:?}{:?}{}{problem:?}{tilings:?}",
            gpu.description, gpu.multiprocessors
        );
        if let Some(entry) = cache::read_text(&key) {
            let numbers: Option<Vec<usize>> =
                entry.split(' ').map(|word| word.parse().ok()).collect();
            let recalled = match numbers.as_deref() {
                Some(&[place]) => tilings.get(place).copied().map(Algorithm::Hopper),
                Some(&[round, place, pads]) => {
                    let padding = Padding::of(problem).filter(|_| pads == 1);
                    let plan = self.planner.recall(problem, padding, [round, place]);
                    plan.map(|plan| Algorithm::Cudnn(plan.into()))
                }
                None if entry == PIECES => {
                    self.prepare_pieces(scope, problem).map(Box::new).map(Algorithm::Pieces)
                }
                _ => None,
            };
            if let Some(algorithm) = recalled {
                return Ok(algorithm);
            }
        }
        let algorithm = self.choose(scope, problem)?;
        let entry = match &algorithm {
            Algorithm::Hopper(chosen) => {
                tilings.iter().take_while(|tiling| *tiling != chosen).count().to_string()
            }
            Algorithm::Pieces(_) => PIECES.into(),
            Algorithm::Cudnn(plan) => {
                let Plan { origin: [round, place], padding, .. } = **plan;
                format!("{round} {place} {}", u8::from(padding.is_some()))
            }
        };
        cache::write(&key, entry.as_bytes());
        Ok(algorithm)
    }

    /// Without timing, our kernels are taken wherever they apply.
    fn choose(&mut self, scope: &mut StreamScope, problem: Problem) -> Result<Algorithm> {
        /// Of the pass that adds the bias after cuDNN, which reads and writes the output.
        const BYTES_A_MILLISECOND: f32 = 2.5e9;
        const LAUNCH_MILLISECONDS: f32 = 0.003;
        // Our kernels skip the padding by themselves.
        let tries_pieces = problem.tuning.times() && scope.tilings(problem).is_empty();
        let pieces = tries_pieces.then(|| self.prepare_pieces(scope, problem)).flatten();
        let autotuner = Autotuner::new(scope, problem)?;
        let mut best = None::<(f32, Tiling)>;
        for tiling in scope.tilings(problem) {
            let run = |scope: &mut StreamScope, buffers: Operands| {
                scope.convolve_on_hopper(problem, tiling, buffers, Addends::default())
            };
            match autotuner.time(scope, run)? {
                None => {
                    let message = format!(
                        "Nilas's own kernel gave a wrong result with {tiling:?} for {problem:?}"
                    );
                    return Err(Error::Device(message));
                }
                Some(_) if !problem.tuning.times() => return Ok(Algorithm::Hopper(tiling)),
                Some(milliseconds) => {
                    tracing::debug!(?problem, milliseconds, ?tiling, "timed our own kernel");
                    best =
                        best.filter(|best| best.0 <= milliseconds).or(Some((milliseconds, tiling)));
                }
            }
        }
        let (mut milliseconds, plan) = self.planner.fastest(scope, problem, &autotuner)?;
        if let Some(pieces) = pieces {
            let run = |scope: &mut StreamScope, buffers: Operands| {
                self.run_pieces(scope, &pieces, buffers)
            };
            let wrong = || Error::Device(format!("the pieces of {problem:?} gave a wrong result"));
            let in_pieces = autotuner.time(scope, run)?.ok_or_else(wrong)?;
            tracing::debug!(?problem, in_pieces, "timed the pieces");
            if in_pieces < milliseconds {
                return Ok(Algorithm::Pieces(pieces.into()));
            }
        }
        if problem.direction == Direction::Forward && problem.has_addends {
            milliseconds += LAUNCH_MILLISECONDS
                + 2.0 * bytes(volume(&problem.shape.output), problem.dtype) as f32
                    / BYTES_A_MILLISECOND;
        }
        Ok(best
            .filter(|best| best.0 < milliseconds)
            .map_or(Algorithm::Cudnn(plan.into()), |best| Algorithm::Hopper(best.1)))
    }
}

/// A convolution has addends only if its channels are a multiple of a pack's.
fn add(scope: &mut StreamScope, y: &Buffer, addends: Addends, channels: usize) -> Result<()> {
    const PACK: usize = 8;
    let [bias, residual] = [addends.bias, addends.residual].map(pointer_or_null);
    let arguments: [&dyn Argument; 4] =
        [&y.pointer(), &bias, &residual, &((channels / PACK) as u32)];
    scope.launch_each(Source::Addends { dtype: y.dtype }, "add_addends", y.len / PACK, &arguments)
}
