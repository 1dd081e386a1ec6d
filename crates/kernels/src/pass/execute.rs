//! Runs a program on an engine, from Burn's tensors to Burn's tensors.

use burn::tensor::{Device, Shape};

use crate::autodiff::grad_hooks::{self, Wanted};
use crate::autodiff::with_backward;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::base::geometry::volume;
use crate::ops::operation::Operation;
use crate::program::executor::{Differentiate, Executor, Slots};
use crate::program::graph::Program;
use crate::program::tape::Tape;

enum Backward<E: Executor> {
    Tape(Tape<E>),
    /// The engine's own, which can't pause.
    Shortcut(Differentiate<E>),
}

pub(super) fn run<E: Executor>(program: Program, leaves: Vec<AnyTensor>) -> Result<Vec<AnyTensor>> {
    let device = leaves[0].device().without_autodiff();
    let tracked: Vec<_> = leaves.iter().map(|leaf| leaf.0.is_tracked()).collect();
    let output_shapes: Vec<_> =
        program.outputs.iter().map(|&id| program.nodes[id].dims.into()).collect();

    let mut engine = E::open(&device)?;
    let buffers =
        engine.import(leaves.iter().cloned().map(AnyTensor::without_autodiff).collect())?;
    let (outputs, mut backward) = match engine.shortcut(&program, &buffers, &tracked)? {
        Some((outputs, backward)) => (outputs, Backward::Shortcut(backward)),
        None => {
            let (outputs, tape) = Tape::forward(&mut engine, program, buffers, &tracked)?;
            (outputs, Backward::Tape(tape))
        }
    };
    let outputs = engine.export(outputs.into_iter().zip(output_shapes).collect())?;
    drop(engine);

    let shapes: Vec<_> = leaves.iter().map(AnyTensor::shape).collect();
    let nodes: Vec<_> = leaves.iter().map(grad_hooks::node_of).collect();
    with_backward(leaves, outputs, move |gradients| {
        backward.run(&device, gradients, &shapes, &Wanted::of(&nodes))
    })
}

impl<E: Executor> Backward<E> {
    /// The engine is dropped before the tape, or this function, gives Burn's memory back.
    fn run(
        &mut self,
        device: &Device,
        gradients: Slots<AnyTensor>,
        shapes: &[Shape],
        wanted: &Wanted,
    ) -> Result<Slots<AnyTensor>> {
        let export = |mut engine: E, buffers: Slots<E::Buffer>| {
            let shaped = |(buffer, shape): (Option<_>, &Shape)| Some((buffer?, shape.clone()));
            let shaped = buffers.into_iter().zip(shapes).map(shaped).collect();
            let mut tensors = on_present(shaped, |buffers| engine.export(buffers))?;
            drop(engine);
            wanted.deliver(&mut tensors);
            Ok::<_, crate::base::error::Error>(tensors)
        };
        let pause = |engine, ready| {
            export(engine, ready)?;
            grad_hooks::send();
            E::open(device)
        };
        let mut engine = E::open(device)?;
        let gradients = on_present(gradients, |tensors| engine.import(tensors))?;
        let of_leaves = match self {
            Self::Shortcut(backward) => {
                if grad_hooks::held().is_some_and(|held| held > 0) {
                    engine = pause(engine, Vec::new())?;
                }
                backward(&mut engine, gradients.clone())?
            }
            Self::Tape(tape) => {
                let mut unwound = tape.begin_backward(&mut engine, gradients.clone())?;
                if let Some(last) = best_pause(tape.program(), wanted) {
                    tape.unwind(&mut engine, &mut unwound, last)?;
                    let leaves = unwound.gradients.of_leaves.iter_mut().enumerate();
                    let ready = leaves.map(|(leaf, slot)| slot.take_if(|_| wanted.has(leaf)));
                    engine = pause(engine, ready.collect())?;
                }
                tape.unwind(&mut engine, &mut unwound, 0)?;
                unwound.gradients.of_leaves
            }
        };
        export(engine, of_leaves)
    }
}

/// The last node to differentiate before gradients are sent, if a pause is of any use. It has the
/// largest product of the values that are ready and the work that is left.
fn best_pause(program: &Program, wanted: &Wanted) -> Option<usize> {
    let nodes = &program.nodes;
    let work = |id: usize| {
        volume(&nodes[id].dims) as f64 * nodes[id].op.properties().work_per_value as f64
    };
    let mut ready = grad_hooks::held()? as f64;
    let mut left: f64 = (0..nodes.len()).map(work).sum();
    let mut best = (ready * left, nodes.len());
    for (id, node) in nodes.iter().enumerate().rev() {
        left -= work(id);
        if node.op.leaf_index().is_some_and(|leaf| wanted.has(leaf)) {
            ready += volume(&node.dims) as f64;
        }
        if ready * left > best.0 {
            best = (ready * left, id);
        }
    }
    (best.0 > 0.0).then_some(best.1)
}

/// Maps the items that are there, all in one call.
fn on_present<A, B>(
    items: Slots<A>,
    map: impl FnOnce(Vec<A>) -> Result<Vec<B>>,
) -> Result<Slots<B>> {
    let present: Vec<_> = items.iter().map(Option::is_some).collect();
    let items: Vec<_> = items.into_iter().flatten().collect();
    let mut mapped = if items.is_empty() { Vec::new() } else { map(items)? }.into_iter();
    Ok(present.into_iter().map(|present| present.then(|| mapped.next())?).collect())
}
