//! Runs a program on the CPU engine, from Burn's tensors to Burn's tensors.

use burn::tensor::{Device, Shape};

use crate::autodiff::grad_hooks::{self, Wanted};
use crate::autodiff::with_backward;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::base::geometry::volume;
use crate::cpu::{Buffer, Cpu};
use crate::ops::operation::Operation;
use crate::program::graph::Program;
use crate::program::tape::Tape;

/// Gradients, of which `None` is one that nothing fed.
type Slots<T> = Vec<Option<T>>;

pub(super) fn run(program: Program, leaves: Vec<AnyTensor>) -> Result<Vec<AnyTensor>> {
    let device = leaves[0].device().without_autodiff();
    let tracked: Vec<_> = leaves.iter().map(|leaf| leaf.0.is_tracked()).collect();
    let output_shapes: Vec<_> =
        program.outputs.iter().map(|&id| program.nodes[id].dims.into()).collect();
    let buffers = leaves
        .iter()
        .map(|leaf| Buffer::of(leaf.clone().without_autodiff()))
        .collect::<Result<_>>()?;
    let (outputs, tape) = Tape::forward(&mut Cpu, program, buffers, &tracked)?;
    let outputs = outputs
        .into_iter()
        .zip(output_shapes)
        .map(|(output, shape)| output.into_tensor(shape, &device))
        .collect::<Result<_>>()?;

    let shapes: Vec<_> = leaves.iter().map(AnyTensor::shape).collect();
    let nodes: Vec<_> = leaves.iter().map(grad_hooks::node_of).collect();
    with_backward(leaves, outputs, move |gradients| {
        backward(tape, &device, gradients, &shapes, &Wanted::of(&nodes))
    })
}

fn backward(
    mut tape: Tape<Cpu>,
    device: &Device,
    gradients: Slots<AnyTensor>,
    shapes: &[Shape],
    wanted: &Wanted,
) -> Result<Slots<AnyTensor>> {
    let deliver = |buffers: Slots<Buffer>| -> Result<Slots<AnyTensor>> {
        let tensor = |(buffer, shape): (Option<Buffer>, &Shape)| {
            buffer.map(|buffer| buffer.into_tensor(shape.clone(), device)).transpose()
        };
        let mut tensors =
            buffers.into_iter().zip(shapes).map(tensor).collect::<Result<Vec<_>>>()?;
        wanted.deliver(&mut tensors);
        Ok(tensors)
    };
    let gradients = gradients
        .into_iter()
        .map(|gradient| gradient.map(Buffer::of).transpose())
        .collect::<Result<_>>()?;
    let mut unwound = tape.begin_backward(&mut Cpu, gradients)?;
    if let Some(last) = best_pause(tape.program(), wanted) {
        tape.unwind(&mut Cpu, &mut unwound, last)?;
        let leaves = unwound.gradients.of_leaves.iter_mut().enumerate();
        deliver(leaves.map(|(leaf, slot)| slot.take_if(|_| wanted.has(leaf))).collect())?;
        grad_hooks::send();
    }
    tape.unwind(&mut Cpu, &mut unwound, 0)?;
    deliver(unwound.gradients.of_leaves)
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
