//! Makes a program's graphs, and keeps them for its next run.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use burn::tensor::{DType, Shape};
use lru::LruCache;
use nilas_compile::Graph;
use nilas_compile::graph::{Builder, Op};

use super::engine::{Buffer, Lowering};
use crate::base::error::Result;
use crate::base::geometry::{check_len, volume};
use crate::program::graph::Program;
use crate::program::tape::Tape;

const MOST_PROGRAMS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// One direction of a pass.
#[derive(Clone, Debug)]
pub struct Subgraph {
    /// What it computes.
    pub graph: Arc<Graph>,
    /// Of the graph.
    pub hash: u64,
}

/// All that a forward graph depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    /// With its seeds numbered.
    pub program: Program,
    pub leaves: Vec<(Shape, DType)>,
    pub tracked: Vec<bool>,
    pub fuses_addends: bool,
}

pub(crate) struct Forward {
    /// From the leaves to the program's outputs, and then to what the backward pass needs.
    pub subgraph: Subgraph,
    key: Key,
    tape: Tape<Lowering>,
    saved: Vec<Buffer>,
    /// By the type of each output's gradient, if it has one.
    backward: Mutex<HashMap<Vec<Option<DType>>, Backward>>,
}

#[derive(Clone)]
pub(crate) struct Backward {
    /// From what was saved, and then the gradients that there are, to those of some leaves.
    pub subgraph: Subgraph,
    pub leaves: Vec<usize>,
}

impl Lowering {
    fn new(key: &Key) -> Self {
        Self { builder: Builder::default(), fuses_addends: key.fuses_addends }
    }

    fn input(&mut self, number: usize, shape: &[usize], dtype: DType) -> Buffer {
        Buffer { id: self.builder.add(Op::Input(number), &[], shape, dtype), dtype }
    }

    fn finish(self, outputs: &[Buffer]) -> Subgraph {
        let graph =
            self.builder.finish(outputs.iter().map(|output| (output.id, output.dtype)).collect());
        let mut hasher = DefaultHasher::new();
        graph.hash(&mut hasher);
        Subgraph { graph: Arc::new(graph), hash: hasher.finish() }
    }
}

impl Forward {
    pub fn of(key: Key) -> Result<Arc<Self>> {
        static KNOWN: LazyLock<Mutex<LruCache<Key, Arc<Forward>>>> =
            LazyLock::new(|| Mutex::new(LruCache::new(MOST_PROGRAMS)));
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        known.try_get_or_insert_ref(&key, || Self::new(key.clone()).map(Arc::new)).cloned()
    }

    fn new(key: Key) -> Result<Self> {
        let program = &key.program;
        program.nodes.iter().try_for_each(|node| check_len(volume(&node.dims)))?;
        let mut engine = Lowering::new(&key);
        let leaves = key.leaves.iter().enumerate();
        let leaves =
            leaves.map(|(number, (shape, dtype))| engine.input(number, shape, *dtype)).collect();
        let (mut outputs, mut tape) =
            Tape::forward(&mut engine, program.clone(), leaves, &key.tracked)?;
        for (output, &node) in outputs.iter_mut().zip(&program.outputs) {
            output.id = engine.shaped(output, &program.nodes[node].dims);
        }
        let mut saved = Vec::new();
        for buffer in tape.saved_mut() {
            if !saved.contains(buffer) {
                saved.push(*buffer);
            }
        }
        let subgraph = engine.finish(&[outputs, saved.clone()].concat());
        Ok(Self { subgraph, key, tape, saved, backward: Mutex::default() })
    }

    pub fn backward(&self, dtypes: Vec<Option<DType>>) -> Result<Backward> {
        let mut known = self.backward.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(backward) = known.get(&dtypes) {
            return Ok(backward.clone());
        }
        let mut engine = Lowering::new(&self.key);
        let kinds: Vec<_> = self.subgraph.graph.output_kinds().collect();
        let (of_outputs, of_saved) = kinds.split_at(dtypes.len());
        let mut tape = self.tape.clone();
        for buffer in tape.saved_mut() {
            let number = self
                .saved
                .iter()
                .position(|saved| saved == buffer)
                .expect("all of them are listed");
            *buffer = engine.input(number, of_saved[number].0, buffer.dtype);
        }
        let mut numbers = self.saved.len()..;
        let gradient = |(&dtype, &(shape, _)): (&Option<DType>, &(&[usize], DType))| {
            let dtype = dtype?;
            Some(engine.input(numbers.next()?, shape, dtype))
        };
        let gradients = dtypes.iter().zip(of_outputs).map(gradient).collect();
        let of_leaves = tape.backward(&mut engine, gradients)?.into_iter().enumerate();
        let shaped = |(leaf, gradient): (usize, Option<Buffer>)| {
            Some((
                leaf,
                Buffer { id: engine.shaped(&gradient?, &self.key.leaves[leaf].0), ..gradient? },
            ))
        };
        let (leaves, outputs): (_, Vec<_>) = of_leaves.filter_map(shaped).unzip();
        Ok(known
            .entry(dtypes)
            .or_insert(Backward { subgraph: engine.finish(&outputs), leaves })
            .clone())
    }
}
