//! Gives the second pass of a recomputed block the random draws of its first.
//!
//! Seeding Burn's generator would break the graph, so the first pass logs its draws and the second
//! reads the log. This happens while a graph's inputs are fetched, which is in the order of the
//! step's code. So it makes no difference where the graph breaks.

use std::sync::{Arc, Mutex};

use burn_cubecl::fusion::CubeFusionHandle;
use burn_cubecl::tensor::CubeTensor;

use crate::base::error::{Error, Result};
use crate::cuda::locks::lock;

/// The draws of one block's first pass.
pub(super) type Log = Arc<Mutex<Vec<Draw>>>;

#[derive(Clone, Debug)]
pub(super) enum Draw {
    /// The key from which generated kernels compute a random tensor, and its number in the step.
    Key(CubeTensor, usize),
    /// A random tensor that Burn has made, such as one in `f64`.
    Tensor(CubeFusionHandle),
}

#[derive(Clone, Debug)]
pub(super) enum Pass {
    First(Log),
    /// It has repeated so many of the draws.
    Second(Log, usize),
}

/// The state of one step.
#[derive(Default)]
pub(super) struct Draws {
    /// The passes that are under way, outermost first.
    pub passes: Vec<Pass>,
    keys_drawn: usize,
}

impl Draws {
    pub fn number_new_key(&mut self) -> usize {
        self.keys_drawn += 1;
        self.keys_drawn
    }

    /// The draw to repeat, if a second pass is under way.
    pub fn repeat(&mut self) -> Result<Option<Draw>> {
        for pass in self.passes.iter_mut().rev() {
            if let Pass::Second(log, repeated) = pass {
                *repeated += 1;
                return lock(log).get(*repeated - 1).cloned().map(Some).ok_or_else(unrepeatable);
            }
        }
        Ok(None)
    }

    /// Adds the draw to the log of each first pass that makes it. Those outside a second pass don't.
    pub fn log(&self, draw: &Draw) {
        for pass in self.passes.iter().rev() {
            let Pass::First(log) = pass else { break };
            lock(log).push(draw.clone());
        }
    }
}

pub(super) fn unrepeatable() -> Error {
    Error::Invalid(
        "the backward pass can't repeat the random numbers of a recomputed block: the block must do \
         the same each time, and either both of its passes are compiled or neither is"
            .into(),
    )
}
