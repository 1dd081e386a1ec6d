//! Runs a program on an engine, from Burn's tensors to Burn's tensors.

use burn::tensor::{Device, Shape};

use super::autodiff::with_backward;
use super::early::{self, Wanted};
use super::engine::{Differentiate, Engine, Slots};
use super::graph::Program;
use super::tape::Tape;
use crate::AnyTensor;
use crate::error::Result;

enum Backward<E: Engine> {
    Tape(Tape<E>),
    /// The engine's own, which can't pause.
    Shortcut(Differentiate<E>),
}

pub(super) fn run<E: Engine>(program: Program, leaves: Vec<AnyTensor>) -> Result<Vec<AnyTensor>> {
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
    let nodes: Vec<_> = leaves.iter().map(early::node_of).collect();
    with_backward(leaves, outputs, move |gradients| {
        backward.run(&device, gradients, &shapes, &Wanted::of(&nodes))
    })
}

impl<E: Engine> Backward<E> {
    /// Each stretch ends before the tape, or this function, gives Burn's memory back.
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
            Ok::<_, crate::Error>(tensors)
        };
        let pause = |engine, ready| {
            export(engine, ready)?;
            early::send();
            E::open(device)
        };
        let mut engine = E::open(device)?;
        let gradients = on_present(gradients, |tensors| engine.import(tensors))?;
        let of_leaves = match self {
            Self::Shortcut(backward) => {
                if early::holds_any() {
                    engine = pause(engine, Vec::new())?;
                }
                backward(&mut engine, gradients.clone())?
            }
            Self::Tape(tape) => {
                let mut unwound = tape.begin_backward(&mut engine, gradients.clone())?;
                if let Some(last) = wanted.best_pause(tape.program()) {
                    tape.unwind(&mut engine, &mut unwound, last)?;
                    let leaves = unwound.of_leaves.iter_mut().enumerate();
                    let ready = leaves.map(|(leaf, slot)| slot.take_if(|_| wanted.has(leaf)));
                    engine = pause(engine, ready.collect())?;
                }
                tape.unwind(&mut engine, &mut unwound, 0)?;
                unwound.of_leaves
            }
        };
        export(engine, of_leaves)
    }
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
