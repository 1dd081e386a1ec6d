//! Chooses the types of a mixed-precision graph.
//!
//! The importer has given each product its half type, and left the nodes around them [`UNDECIDED`].
//! This pass makes each of those half or `f32`, and rounds the products' other operands. Kernels
//! compute in `f32` either way, so a node's type matters only if the node is stored.

mod coordinates;
mod kinds;

use burn_std::DType;

use self::kinds::{Kind, broadcast_source, is_narrowed_input, is_normalized};
use super::unrolling::MOST_TERMS;
use crate::calls::scan::Scan;
use crate::graph::{Binary, Builder, Graph, Id, Node, Op, Reduction, UNDECIDED, Unary, is_half};

/// What the users of a node, and of its views, need of it.
#[derive(Clone, Copy, Default)]
struct Demand {
    /// The half type in which a product takes it, or in which it crosses a graph break.
    rounded: Option<DType>,
    /// Whether anything needs it unrounded. A sum doesn't count, since a bias's gradient may be
    /// summed from the rounded values, as it is in PyTorch.
    is_exact_needed: bool,
}

pub(crate) fn choose_types(graph: &Graph) -> Graph {
    let dtypes = graph.nodes.iter().map(|node| node.dtype);
    if !dtypes.chain(graph.outputs.iter().map(|output| output.1)).any(|dtype| dtype == UNDECIDED) {
        return graph.clone();
    }
    let of_products = demands(graph, &[]);
    let operand_types: Vec<_> = of_products.iter().map(|demand| demand.rounded).collect();
    let kinds = kinds::find(graph, &operand_types);
    let leads_to_product = graph.leads_to_half_product();
    let narrow_types = narrow_output_types(graph, &kinds);
    let demands = demands(graph, &narrow_types);

    let mut builder = Builder::with_capacity(2 * graph.nodes.len());
    let mut new_ids = Vec::with_capacity(graph.nodes.len());
    // For each node, the one that has its value in the half type that is demanded.
    let mut rounded = Vec::with_capacity(graph.nodes.len());
    for (id, node) in graph.nodes.iter().enumerate() {
        let demand = demands[id];
        let dtype = match (kinds[id], demand.rounded) {
            _ if node.dtype != UNDECIDED => node.dtype,
            // What leads to no product is a result, a loss or a parameter's gradient.
            (Kind::Half(dtype), _) if leads_to_product[id] || adds_bias(graph, node) => dtype,
            (Kind::Wide, Some(dtype)) if !demand.is_exact_needed => dtype,
            _ => DType::F32,
        };
        let new = if is_short_product(graph, node) {
            retyped(&mut builder, graph, id, DType::F32, &rounded, &kinds)
        } else if node.half_product().is_some() {
            builder.copy(node, &rounded)
        } else if is_narrowed_input(graph, node) {
            new_ids[node.inputs[0]]
        } else {
            retyped(&mut builder, graph, id, dtype, &new_ids, &kinds)
        };
        new_ids.push(new);
        rounded.push(match demand.rounded {
            Some(_) if node.op.is_view() && demands[node.inputs[0]].rounded.is_some() => {
                builder.copy(node, &rounded)
            }
            Some(dtype) if builder[new].dtype != dtype && node.constant().is_none() => {
                builder.cast(new, dtype)
            }
            _ => new,
        });
    }

    let mut outputs = Vec::new();
    for (&(id, dtype), narrow_type) in graph.outputs.iter().zip(narrow_types) {
        let own = builder[builder.base(new_ids[id])].dtype;
        outputs.push(match narrow_type {
            _ if dtype != UNDECIDED => (new_ids[id], dtype),
            _ if is_half(own) => (new_ids[id], own),
            Some(_) => (rounded[id], builder[rounded[id]].dtype),
            None => (new_ids[id], DType::F32),
        });
    }
    builder.finish(outputs)
}

/// Whether it is a product so short that it will be written out, as a rotary embedding's is. It then
/// fuses with its neighbours, so rounding its result would gain nothing.
fn is_short_product(graph: &Graph, node: &Node) -> bool {
    node.op.is_matmul()
        && node.half_product().is_some()
        && graph[node.inputs[0]].shape.last() <= Some(&MOST_TERMS)
}

/// Whether the node adds a bias to a product. The library can do that if both have one type.
fn adds_bias(graph: &Graph, node: &Node) -> bool {
    node.op == Op::Binary(Binary::Add)
        && graph[graph.base(node.inputs[0])].half_product().is_some()
        && graph[node.inputs[1]].op == Op::Expand
}

/// Adds a copy of the node that has this type.
fn retyped(
    builder: &mut Builder,
    graph: &Graph,
    id: Id,
    dtype: DType,
    new_ids: &[Id],
    kinds: &[Kind],
) -> Id {
    let node = &graph[id];
    let mut inputs: Vec<_> = node.inputs.iter().map(|&input| new_ids[input]).collect();
    match node.op {
        ref op if op.is_view() => builder.copy(node, new_ids),
        Op::Cast if is_half(node.dtype) => builder.copy(node, new_ids),
        // One side may be a stored, and so rounded, copy of the other, as in a max pool or an argmax.
        Op::Binary(Binary::Equal) => {
            let half = inputs.iter().map(|&x| builder[x].dtype).find(|&dtype| is_half(dtype));
            let may_round = |&x: &Id| {
                let base = &graph[graph.base(x)];
                let is_extreme = matches!(base.op, Op::Reduce(Reduction::Max | Reduction::Min, _))
                    || base.op.as_fused().is_some_and(Scan::is_extreme);
                let source = if is_extreme { base.inputs[0] } else { x };
                matches!(kinds[source], Kind::Half(_) | Kind::Neutral)
            };
            let has_zero = inputs.iter().any(|&x| builder[x].constant() == Some(0.0));
            if let Some(half) = half
                && node.inputs.iter().all(may_round)
                && !has_zero
            {
                inputs = inputs.into_iter().map(|x| builder.cast(x, half)).collect();
            }
            builder.pointwise(node.op.clone(), &inputs, dtype)
        }
        // The builder has more ways to simplify a quotient in a half type.
        Op::Binary(Binary::Div) => builder.pointwise(node.op.clone(), &inputs, dtype),
        Op::Overlay(_) => {
            if let Some(padding) = builder[inputs[0]].constant() {
                inputs[0] = builder.constant(padding, &node.shape, dtype);
            }
            builder.add(node.op.clone(), &inputs, &node.shape, dtype)
        }
        _ => builder.add(node.op.clone(), &inputs, &node.shape, dtype),
    }
}

/// Each demand passes through views, so that a product and its gradients share one rounded copy.
fn demands(graph: &Graph, narrow_types: &[Option<DType>]) -> Vec<Demand> {
    let mut demands = vec![Demand::default(); graph.nodes.len()];
    for (&(id, dtype), &narrow_type) in graph.outputs.iter().zip(narrow_types) {
        demands[id].rounded = demands[id].rounded.or(narrow_type);
        demands[id].is_exact_needed |= dtype != UNDECIDED;
    }
    // A large tensor isn't rounded whole for the sake of a few of its rows.
    let mut viewed_len = vec![0; graph.nodes.len()];
    for node in graph.nodes.iter().filter(|node| node.op.is_view()) {
        viewed_len[node.inputs[0]] += node.len();
    }
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        for &input in &node.inputs {
            let is_mostly_viewed = 2 * viewed_len[input] >= graph[input].len();
            let mut own = Demand::default();
            match (&node.op, node.half_product()) {
                // The view has the axes along which the rounded copy can be laid out.
                (op, _) if op.is_view() && is_short_product(graph, &graph[input]) => {}
                (op, _) if op.is_view() && is_mostly_viewed => own = demands[id],
                (Op::Reduce(Reduction::Sum, _), _) => {}
                (_, Some(dtype)) => own.rounded = Some(dtype),
                (_, None) => own.is_exact_needed = true,
            }
            let all = &mut demands[input];
            // Nested scopes may want one value in both half types. The layout then adds a copy.
            all.rounded = all.rounded.or(own.rounded);
            all.is_exact_needed |= own.is_exact_needed;
        }
    }
    demands
}

/// For each output, a half type if the output is an `f32` value that may be rounded to cross a graph
/// break. Those are masks, and the values that a norm or a softmax saves for its gradient.
fn narrow_output_types(graph: &Graph, kinds: &[Kind]) -> Vec<Option<DType>> {
    let half = graph.nodes.iter().find_map(Node::half_product);
    let is_statistic = |id: Id| kinds[id] == Kind::Wide && broadcast_source(graph, id).is_some();
    let may_round = |id: Id| match graph[id].op {
        _ if graph[id].dtype != UNDECIDED => false,
        Op::Cast => kinds[id] == Kind::Neutral,
        // A stream with its mean taken away may still be too large for `f16`.
        Op::Binary(Binary::Sub) => {
            let has_range = half == Some(DType::BF16) || matches!(kinds[id], Kind::Half(_));
            has_range && is_statistic(graph[id].inputs[1])
        }
        Op::Unary(Unary::Exp) => {
            graph.shifted_exponential(id).is_some_and(|[_, shift]| kinds[shift] == Kind::Wide)
        }
        _ => is_normalized(graph, id, kinds),
    };
    let narrow_type = |&(id, dtype): &(Id, DType)| {
        half.filter(|_| dtype == UNDECIDED && may_round(graph.base(id)))
    };
    graph.outputs.iter().map(narrow_type).collect()
}

#[cfg(test)]
mod tests {
    use burn_std::DType::{BF16, F32};

    use super::*;
    use crate::snapshots::{check, graph};

    /// The hidden layer is half. The batch and the weight are rounded only for the products, and the
    /// residual stream, the mask's constant and the loss stay `f32`.
    #[test]
    fn only_activations_and_factors_are_rounded() {
        const SHAPE: &[usize] = &[16, 16];
        let inputs = [(F32, SHAPE), (F32, SHAPE), (F32, &[1, 16][..]), (Builder::BOOL, SHAPE)];
        let before = graph(inputs, |b, [batch, weight, bias, mask]| {
            let layer = |b: &mut Builder, x| b.add(Op::Matmul(BF16), &[x, weight], SHAPE, BF16);
            let hidden = layer(b, batch);
            let hidden = b.binary(Binary::Add, hidden, bias, UNDECIDED);
            let hidden = b.unary(Unary::Sigmoid, hidden, UNDECIDED);
            let update = layer(b, hidden);
            let stream = b.binary(Binary::Add, batch, update, UNDECIDED);
            let logits = layer(b, stream);
            let fill = b.constant_for(-1e9, logits);
            let logits = b.choose(mask, fill, logits, UNDECIDED);
            let error = b.binary(Binary::Sub, logits, stream, UNDECIDED);
            vec![b.reduce(Reduction::Sum, error, &[0, 1])]
        });
        check("autocast", &before);
    }

    /// Returns the type of the value that `build` makes from a product's result and a row of channels.
    /// Both a product and a logarithm then read that value.
    fn type_of(build: fn(&mut Builder, Id, Id) -> Id) -> DType {
        const SHAPE: &[usize] = &[16, 16];
        let before = graph([(F32, SHAPE), (F32, &[1, 16][..])], |b, [x, channels]| {
            let product = b.add(Op::Matmul(BF16), &[x, x], SHAPE, BF16);
            let value = build(b, product, channels);
            let logarithm = b.unary(Unary::Log, value, F32);
            vec![logarithm, b.add(Op::Matmul(BF16), &[value, x], SHAPE, BF16)]
        });
        let after = choose_types(&before);
        after[after[after.outputs[0].0].inputs[0]].dtype
    }

    /// The logarithm of a probability that was rounded to `f16` may be infinite.
    #[test]
    fn a_softmax_stays_f32_for_its_other_users() {
        let softmax = type_of(|b, logits, _| {
            let powers = b.unary(Unary::Exp, logits, UNDECIDED);
            let sum = b.reduce(Reduction::Sum, powers, &[1]);
            b.binary(Binary::Div, powers, sum, UNDECIDED)
        });
        assert_eq!(softmax, F32);
    }

    #[test]
    fn a_bias_leaves_a_value_half_but_the_mean_of_the_targets_does_not() {
        let with_bias = type_of(|b, x, bias| b.binary(Binary::Add, x, bias, UNDECIDED));
        let with_norm = type_of(|b, x, channels| {
            let squares = b.binary(Binary::Mul, x, x, UNDECIDED);
            let sum = b.reduce(Reduction::Sum, squares, &[1]);
            let root = b.unary(Unary::Call("sqrtf"), sum, UNDECIDED);
            let normalized = b.binary(Binary::Div, x, root, UNDECIDED);
            let scaled = b.binary(Binary::Mul, normalized, channels, UNDECIDED);
            b.binary(Binary::Add, scaled, channels, UNDECIDED)
        });
        let [shifted, scaled_and_shifted] = [
            type_of(|b, x, mean| {
                let x = b.binary(Binary::Add, x, mean, UNDECIDED);
                b.binary(Binary::Add, x, mean, UNDECIDED)
            }),
            type_of(|b, x, mean| {
                let x = b.binary(Binary::Mul, x, mean, UNDECIDED);
                b.binary(Binary::Add, x, mean, UNDECIDED)
            }),
        ];
        assert_eq!([with_bias, with_norm, shifted, scaled_and_shifted], [BF16, BF16, F32, F32]);
    }

    /// Otherwise an argmax could compare stored values with the maximum of unrounded ones, and miss.
    #[test]
    fn a_value_and_its_maximum_are_rounded_alike_before_they_are_compared() {
        const SHAPE: &[usize] = &[16, 16];
        let after = choose_types(&graph([(F32, SHAPE)], |b, [x]| {
            let product = b.add(Op::Matmul(BF16), &[x, x], SHAPE, BF16);
            let hidden = b.unary(Unary::Sigmoid, product, UNDECIDED);
            let largest = b.reduce(Reduction::Max, hidden, &[0]);
            let is_largest = b.binary(Binary::Equal, hidden, largest, Builder::BOOL);
            vec![is_largest, b.add(Op::Matmul(BF16), &[hidden, x], SHAPE, BF16)]
        }));
        for &side in &after[after.outputs[0].0].inputs {
            let side = &after[after.base(side)];
            assert_eq!((&side.op, side.dtype), (&Op::Cast, BF16));
        }
    }
}
