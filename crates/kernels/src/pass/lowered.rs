//! Runs a program as its graphs, from Burn's tensors to Burn's tensors.

use crate::autodiff::grad_hooks::{self, Wanted};
use crate::autodiff::with_backward;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::lowering::{Forward, Key, Target};
use crate::program::graph::Program;

pub(super) fn run(
    mut program: Program,
    leaves: Vec<AnyTensor>,
    target: Target,
) -> Result<Vec<AnyTensor>> {
    // The seeds are new at each step, so they are no part of the graphs.
    let mut scalars = Vec::new();
    for (number, seed) in program.nodes.iter_mut().filter_map(|node| node.op.seed_mut()).enumerate()
    {
        let seed = std::mem::replace(seed, number as u64) as i64;
        scalars.extend([seed >> 32, seed & i64::from(u32::MAX)]);
    }
    let count = program.outputs.len();
    let forward = Forward::of(Key {
        program,
        leaves: leaves.iter().map(|leaf| (leaf.shape(), leaf.dtype())).collect(),
        tracked: leaves.iter().map(|leaf| leaf.0.is_tracked()).collect(),
        fuses_addends: target.fuses_addends,
    })?;
    let inputs = leaves.iter().cloned().map(AnyTensor::without_autodiff).collect();
    let mut outputs = (target.run)(&forward.subgraph, inputs, &scalars)?;
    let mut saved = outputs.split_off(count);

    let nodes: Vec<_> = leaves.iter().map(grad_hooks::node_of).collect();
    with_backward(leaves, outputs, move |gradients| {
        if grad_hooks::held().is_some_and(|held| held > 0) {
            grad_hooks::send();
        }
        let backward = forward.backward(
            gradients.iter().map(|gradient| gradient.as_ref().map(AnyTensor::dtype)).collect(),
        )?;
        let mut of_leaves = vec![None; nodes.len()];
        if !backward.leaves.is_empty() {
            saved.extend(gradients.into_iter().flatten());
            for (leaf, gradient) in
                backward.leaves.into_iter().zip((target.run)(&backward.subgraph, saved, &scalars)?)
            {
                of_leaves[leaf] = Some(gradient);
            }
        }
        Wanted::of(&nodes).deliver(&mut of_leaves);
        Ok(of_leaves)
    })
}
