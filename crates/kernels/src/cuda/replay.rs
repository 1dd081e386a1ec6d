//! Replays a pass of many small operations as CUDA graphs, since launching them would take the host
//! longer than the GPU takes to run them.
//!
//! A graph's addresses are fixed, so it has memory of its own, into which each run's inputs are
//! copied. A pass is replayed only if it is, to the last shape and setting, one that has run before,
//! and if no backward pass still needs that memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::arena::Arena;
use super::buffer::Buffer;
use super::engine::Cuda;
use super::ffi::graph::Graph;
use super::locks::{PerGpu, lock};
use crate::base::error::Result;
use crate::base::geometry::volume;
use crate::base::tuning::Tuning;
use crate::ops::operation::Operation;
use crate::program::executor::{Outcome, Slots};
use crate::program::graph::Program;
use crate::program::tape::Tape;

/// Runs before a pass is captured. They choose and compile its kernels, which a capture can't.
const PLAIN_RUNS: u32 = 2;
const MAX_KNOWN: usize = 256;
/// No pass is captured while the others hold this much.
const MAX_HELD_BYTES: usize = 2 << 30;

/// A program, which of its leaves want a gradient, and how its kernels were chosen.
type Key = (Program, Vec<bool>, Tuning);

static REPLAYS: PerGpu<HashMap<Key, History>> = PerGpu::new();

#[derive(Default)]
struct History {
    runs: u32,
    replay: Option<Arc<Mutex<Replay>>>,
}

struct Replay {
    forward: Captured,
    tape: Tape<Cuda>,
    /// By which outputs have a gradient. `None` has run once, uncaptured.
    backward: HashMap<Vec<bool>, Option<Captured>>,
    arena: Arena,
}

struct Captured {
    graph: Graph,
    inputs: Vec<Buffer>,
    outputs: Slots<Buffer>,
}

fn is_worth_replaying(program: &Program) -> bool {
    const LEAST_NODES: usize = 16;
    /// An operation on more elements than this outlasts its launch.
    const MOST_ELEMENTS: usize = 2 << 20;
    let nodes = &program.nodes;
    nodes.len() >= LEAST_NODES
        && nodes.iter().map(|node| volume(&node.dims)).sum::<usize>() <= MOST_ELEMENTS * nodes.len()
        && nodes.iter().all(|node| node.op.properties().is_replayable)
}

impl Captured {
    /// Records `work` on inputs like these. Nothing runs yet.
    fn new(
        engine: &mut Cuda,
        arena: &Arena,
        like: &[Buffer],
        work: impl FnOnce(&mut Cuda, Vec<Buffer>) -> Result<Slots<Buffer>>,
    ) -> Result<Self> {
        let gpu = engine.scope.gpu;
        let inputs = like
            .iter()
            .map(|like| arena.allocate(like.len, like.dtype))
            .collect::<Result<Vec<_>>>()?;
        engine.scope.arena = Some(arena.clone());
        let captured = Graph::capture(&gpu.stream, || work(engine, inputs.clone()));
        engine.scope.arena = None;
        arena.await_memory()?;
        captured.map(|(graph, outputs)| Self { graph, inputs, outputs })
    }

    fn run(&self, engine: &mut Cuda, inputs: &[Buffer]) -> Result<Slots<Buffer>> {
        let copies = inputs.iter().zip(&self.inputs);
        engine.scope.copy_all(copies.map(|(input, own)| (&input.memory, &own.memory)))?;
        self.graph.launch(&engine.scope.gpu.stream)?;
        Ok(self.outputs.clone())
    }
}

impl Replay {
    fn new(
        engine: &mut Cuda,
        program: Program,
        leaves: &[Buffer],
        tracked: &[bool],
    ) -> Result<Self> {
        let arena = Arena::new(engine.scope.gpu);
        let mut recorded = None;
        let forward = Captured::new(engine, &arena, leaves, |engine, leaves| {
            let (outputs, tape) = Tape::forward(engine, program, leaves, tracked)?;
            recorded = Some(tape);
            Ok(outputs.into_iter().map(Some).collect())
        })?;
        let tape = recorded.expect("the capture ran the pass");
        Ok(Self { forward, tape, backward: HashMap::new(), arena })
    }

    fn backward(&mut self, engine: &mut Cuda, gradients: Slots<Buffer>) -> Result<Slots<Buffer>> {
        let pattern: Vec<_> = gradients.iter().map(Option::is_some).collect();
        let Some(captured) = self.backward.get_mut(&pattern) else {
            let result = self.tape.clone().backward(engine, gradients)?;
            self.backward.insert(pattern, None);
            return Ok(result);
        };
        let present: Vec<_> = gradients.into_iter().flatten().collect();
        let captured = match captured {
            Some(captured) => captured,
            none => none.insert(Captured::new(engine, &self.arena, &present, |engine, inputs| {
                let mut inputs = inputs.into_iter();
                let gradients =
                    pattern.iter().map(|&present| present.then(|| inputs.next())?).collect();
                self.tape.clone().backward(engine, gradients)
            })?),
        };
        captured.run(engine, &present)
    }
}

impl Cuda {
    /// The pass's outputs and its backward pass, unless it is to run the usual way. The outputs are
    /// overwritten by the next replay.
    pub(super) fn replay(
        &mut self,
        program: &Program,
        leaves: &[Buffer],
        tracked: &[bool],
    ) -> Result<Option<Outcome<Self>>> {
        let tuning = Tuning::current();
        if !tuning.graphs || !is_worth_replaying(program) {
            return Ok(None);
        }
        let mut known = REPLAYS.lock(self.scope.gpu.index);
        let key = (program.clone(), tracked.to_vec(), tuning);
        if known.len() >= MAX_KNOWN {
            known.retain(|_, history| history.replay.is_some());
        }
        let history = known.entry(key.clone()).or_default();
        history.runs = history.runs.saturating_add(1);
        let replay = match &history.replay {
            Some(replay) if Arc::strong_count(replay) == 1 => Arc::clone(replay),
            None if history.runs == PLAIN_RUNS + 1 => {
                let replays = known.values().filter_map(|history| history.replay.as_ref());
                if replays.map(|replay| lock(replay).arena.bytes()).sum::<usize>() > MAX_HELD_BYTES
                {
                    return Ok(None);
                }
                let captured = Replay::new(self, program.clone(), leaves, tracked);
                let Ok(replay) =
                    captured.inspect_err(|error| tracing::debug!(%error, "a capture failed"))
                else {
                    return Ok(None);
                };
                tracing::debug!(
                    nodes = program.nodes.len(),
                    bytes = replay.arena.bytes(),
                    "captured a pass"
                );
                let history = known.entry(key).or_default();
                Arc::clone(history.replay.insert(Arc::new(Mutex::new(replay))))
            }
            _ => return Ok(None),
        };
        let outputs = lock(&replay).forward.run(self, leaves)?.into_iter().flatten().collect();
        Ok(Some((
            outputs,
            Box::new(move |engine, gradients| lock(&replay).backward(engine, gradients)),
        )))
    }
}
