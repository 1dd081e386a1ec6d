//! Runs a graph's nodes with Burn's operations.

use std::cell::Cell;
use std::sync::Arc;

use burn::backend::Dispatch;
use burn::backend::ops::IntTensorOps;
use nilas_core::internal::with_plain_errors;
use nilas_core::{Error, Result};
use nilas_precision::full_precision;

use super::recompute::{Blocks, run_block};
use super::{Action, Argument, Graph, Node, Output};
use crate::operations::{Body, Call, Item};
use crate::state::State;
use crate::value::{Kind, Value, require};

/// The intermediate values, by their slots.
pub(super) type Slots = std::collections::HashMap<usize, Item, foldhash::fast::FixedState>;

/// Gives the outputs with their names, and updates the buffers.
pub fn run(
    graph: &Arc<Graph>,
    blocks: &Blocks,
    state: &State,
    inputs: Vec<Value>,
) -> Result<Vec<(String, Value)>> {
    graph.inputs.check(&inputs)?;
    let inputs = inputs.into_iter().map(|input| Item::Tensor(input.in_standard_type()));
    let (mut slots, mut done): (Slots, _) = ((0..).zip(inputs).collect(), 0);
    for block in blocks.iter() {
        run_nodes(&graph.nodes[done..block.nodes.start], state, &mut slots)?;
        run_block(graph, block, state, &mut slots)?;
        done = block.nodes.end;
    }
    run_nodes(&graph.nodes[done..], state, &mut slots)?;
    with_plain_errors(|| {
        let tensor = |argument| match resolve(argument, state, &slots) {
            Item::Tensor(value) => Ok(value),
            _ => Err(Error::invalid("one of the graph's results isn't a tensor")),
        };
        // An output may be a buffer as it was, so all are read before any is written.
        let mut results = graph.results().map(tensor).collect::<Result<Vec<_>>>()?.into_iter();
        let names = graph.outputs.iter().map(|(name, _)| name.clone());
        let outputs = names.zip(&mut results).collect();
        graph
            .updates
            .iter()
            .zip(results)
            .for_each(|((number, _), value)| state.update(*number, value));
        Ok(outputs)
    })
}

pub(super) fn run_nodes(nodes: &[Node], state: &State, slots: &mut Slots) -> Result<()> {
    let current = Cell::new(None);
    let outcome = with_plain_errors(|| {
        for alike in nodes.chunk_by(|a, b| a.mode.full_precision == b.mode.full_precision) {
            let mut run_all = || {
                for node in alike {
                    current.set(Some(node));
                    run_node(node, state, slots);
                }
            };
            if alike[0].mode.full_precision { full_precision(run_all) } else { run_all() }
        }
        Ok(())
    });
    outcome.map_err(|error| match current.get() {
        Some(node) => error.context(format!("{} at {}", node.name, node.origin.line)),
        None => error,
    })
}

fn run_node(node: &Node, state: &State, slots: &mut Slots) {
    let arguments = node.arguments.iter().map(|(name, argument)| {
        let item = resolve(argument, state, slots);
        (&**name, if node.mode.no_grad { detached(item) } else { item })
    });
    let expected_kind = |output: &Output| output.expected.as_ref()?.0.kind();
    let kind = node.outputs.first().and_then(expected_kind).unwrap_or(Kind::Float);
    let call = Call { arguments: arguments.collect(), kind, device: state.device() };
    for slot in &node.frees {
        slots.remove(slot);
    }
    let mut results = match node.action {
        Action::Call(Body::Tensor(body)) => vec![Item::Tensor(body(&call))],
        Action::Call(Body::Tensors(body)) => body(&call).into_iter().map(Item::Tensor).collect(),
        Action::Call(Body::Number(body)) => vec![Item::Number(body(&call))],
        Action::Call(Body::Check(body)) => return body(&call),
        Action::Call(Body::Views(body)) => {
            let views = body(&call);
            let (count, expected) = (views.len(), node.outputs.len());
            require!(
                count == expected,
                "it gives {count} parts, and gave {expected} when it was exported"
            );
            let read = |(view, output): (&crate::operations::View, &Output)| {
                output.slot.map_or(Item::None, |_| Item::Tensor(view.read(call.input())))
            };
            views.iter().zip(&node.outputs).map(read).collect()
        }
        Action::WriteView(body, result) => {
            vec![Item::Tensor(body(&call)[result].write(call.input(), call.tensor("written")))]
        }
    }
    .into_iter();
    drop(call);
    for (place, output) in node.outputs.iter().enumerate() {
        let result = results.next();
        let Some(slot) = output.slot else { continue };
        require!(result.is_some(), "Nilas doesn't give its result number {}", place + 1);
        slots.extend(result.map(|result| (slot, conform(result, node, output))));
    }
}

fn resolve(argument: &Argument, state: &State, slots: &Slots) -> Item {
    match argument {
        Argument::Literal(item) => Item::clone(item),
        Argument::Slot(slot) => slots.get(slot).cloned().unwrap_or_default(),
        Argument::State(number) => Item::Tensor(state.read(*number)),
        Argument::List(items) => {
            Item::List(items.iter().map(|item| resolve(item, state, slots)).collect())
        }
    }
}

fn detached(item: Item) -> Item {
    match item {
        Item::Tensor(value) => Item::Tensor(value.detach()),
        Item::List(items) => Item::List(items.into_iter().map(detached).collect()),
        other => other,
    }
}

/// Gives a result the type that PyTorch's has, and checks that it has the same shape.
fn conform(result: Item, node: &Node, output: &Output) -> Item {
    let (Item::Tensor(value), Some((dtype, lens))) = (&result, &output.expected) else {
        return result;
    };
    let shape = value.shape();
    let agrees = |(len, own): (&Option<usize>, &usize)| len.is_none_or(|len| len == *own);
    require!(
        lens.len() == shape.len() && lens.iter().zip(shape).all(agrees),
        "its result has the shape {shape:?}, which isn't the one that PyTorch recorded"
    );
    let Item::Tensor(mut value) = result else { return result };
    value = value.cast(dtype.kind().unwrap_or(Kind::Float));
    // Every integer is held as an `i64`, so a narrower one has to be wrapped around by hand.
    if let Some((least, count)) = dtype.narrow_range()
        && !matches!(node.action, Action::Call(Body::Views(_)))
    {
        value = (value - least).map(|own| Dispatch::bitwise_and_scalar(own, (count - 1).into()))
            + least;
    }
    Item::Tensor(value)
}
