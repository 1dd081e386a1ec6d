//! Finds attention among the primitives, and replaces it and its gradients by fused operations.
//!
//! Every node between the matrix products must be a known part of attention or of its gradient. The
//! scaling, the masks, the bias and the dropout are matched here, and the rest in [`Softmax`].

use std::collections::BTreeSet;

use crate::HashMap;
use burn_std::DType;

use super::layout::address;
use super::softmax::Softmax;
use crate::Options;
use crate::calls::attention::{Attention, AttentionGradient, Coefficient, attention_fits};
use crate::graph::{Binary, Builder, Graph, Id, Number, Numbers, Op, Stride, is_half};

/// The nodes of one attention in the old graph.
struct Match {
    settings: Attention,
    products: Id,
    output: Id,
    masks: BTreeSet<Id>,
    bias: Option<Id>,
    key: Option<Id>,
    /// The gradient of the output, if there is a backward pass.
    gradient: Option<Id>,
}

/// Which of its results a node is.
#[derive(Clone, Copy)]
enum Role {
    Output,
    Queries,
    /// The keys' gradient, transposed.
    Keys,
    Values,
    /// The scores' gradient, from which a bias's is summed. It is written only if something reads it.
    Scores,
}

pub(crate) fn raise_attention(graph: &Graph, options: Options) -> Graph {
    let finder = Finder { graph, users: graph.users(), is_output: graph.is_output(), options };
    let mut matches = Vec::new();
    let mut roles = HashMap::default();
    for (found, own) in (0..graph.nodes.len()).filter_map(|id| finder.find(id)) {
        // If the scores are a sum of two products, each finds the other as its bias.
        if roles.contains_key(&found.output) {
            continue;
        }
        roles.extend(own.into_iter().map(|(id, role)| (id, (matches.len(), role))));
        matches.push(found);
    }
    graph.rewrite(|builder, id, new_ids| {
        let &(index, role) = roles.get(&id)?;
        let result = matches[index].build(graph, builder, new_ids, role);
        Some(builder.reshape(result, &graph[id].shape))
    })
}

impl Match {
    fn build(&self, graph: &Graph, builder: &mut Builder, new_ids: &[Id], role: Role) -> Id {
        let [q, transposed_k] = [0, 1].map(|side| new_ids[graph[self.products].inputs[side]]);
        let k = builder.transpose(transposed_k);
        let v = new_ids[graph[self.output].inputs[1]];
        let either = |a, b| builder.binary(Binary::Or, a, b, Builder::BOOL);
        let mask = self.masks.iter().map(|&mask| new_ids[mask]).reduce(either);
        let bias = self.bias.map(|bias| new_ids[bias]);
        let mut inputs = vec![q, k, v];
        for extra in mask.into_iter().chain(bias) {
            inputs.push(match builder[extra].constant() {
                Some(value) => builder.constant_for(value, extra),
                None => builder.unexpanded(extra),
            });
        }
        inputs.iter_mut().for_each(|input| *input = builder.unsqueeze(*input, 4));
        [inputs[1], inputs[2]] = without_repeated_heads(builder, [inputs[1], inputs[2]]);
        inputs.extend(self.key.map(|key| new_ids[key]));

        let dtype = self.settings.dtype;
        // Each head of queries has its own gradient of the keys and values, even if it shares them.
        let like = |builder: &Builder, input: Id| {
            let [queries, own] = [inputs[0], input].map(|id| &builder[id].shape);
            [own[0], own[2], queries[1], own[3]]
        };
        let forward = builder.add(Op::fused(self.settings), &inputs, &[], dtype);
        let shape = like(builder, inputs[0]);
        let output = builder.add(Op::Result(0), &[forward], &shape, dtype);
        let index = match role {
            Role::Output => return builder.swap(output, 1, 2),
            Role::Queries => 0,
            Role::Keys => 1,
            Role::Values => 2,
            Role::Scores => 3,
        };
        let statistics =
            builder.add(Op::Result(1), &[forward], &[shape[0], shape[2], shape[1], 2], DType::F32);
        let gradient = new_ids[self.gradient.expect("a gradient was matched")];
        let all = [&inputs[..], &[output, statistics, builder.unsqueeze(gradient, 4)]].concat();
        let backward = builder.add(Op::fused(AttentionGradient(self.settings)), &all, &[], dtype);
        if let Role::Scores = role {
            let shape = [shape[0], shape[2], shape[1], builder[inputs[1]].shape[2]];
            return builder.add(Op::Result(index), &[backward], &shape, dtype);
        }
        let result =
            builder.add(Op::Result(index), &[backward], &like(builder, inputs[index]), dtype);
        let result = builder.swap(result, 1, 2);
        if matches!(role, Role::Keys) { builder.transpose(result) } else { result }
    }
}

/// Grouped-query attention repeats each head of its keys and values for several heads of queries.
/// This gives views of the distinct heads, so that no repeated copy is stored.
fn without_repeated_heads(builder: &mut Builder, keys_and_values: [Id; 2]) -> [Id; 2] {
    const HEADS: usize = 1;
    let repeats = keys_and_values.map(|x| {
        let digits = address(builder, x).1.digits().into_iter();
        digits.filter(|digit| digit.variable.number == HEADS).map(|digit| digit.unit).collect()
    });
    let [of_keys, of_values]: [Vec<i64>; 2] = repeats;
    let &[times] = &of_keys[..] else { return keys_and_values };
    if of_values != of_keys {
        return keys_and_values;
    }
    keys_and_values.map(|x| {
        let (mut strides, mut shape) = ([Stride::WHOLE; 4], builder.shape(x));
        strides[HEADS].step = times as isize;
        shape[HEADS] /= times as usize;
        builder.window(x, &strides, &shape)
    })
}

/// How the scores follow from the products of the queries and the keys.
struct Scores {
    id: Id,
    scale: f64,
    masks: BTreeSet<Id>,
    fill: Option<f64>,
    bias: Option<Id>,
}

/// Constant factors, masks that give 0, and a dropout. Each multiplies a value by something, so their
/// order doesn't matter, and the gradient goes through the very same ones.
struct Factors {
    /// What they are applied to.
    operand: Id,
    constant: f64,
    /// The number of a further factor that changes from step to step.
    scalar: Option<usize>,
    masks: BTreeSet<Id>,
    /// The draws, and the bound below which they keep a value.
    dropout: Option<(Id, Coefficient)>,
}

impl Factors {
    /// All that `id` ends with. Roundings to the attention's `dtype` may come between them.
    fn under(graph: &Graph, id: Id, dtype: DType) -> Self {
        let mut found = Self::none(id);
        while let Some(operand) = found.take_one(graph, dtype) {
            found.operand = operand;
        }
        found
    }

    /// These leave the `operand` as it is.
    fn none(operand: Id) -> Self {
        Self { operand, constant: 1.0, scalar: None, masks: BTreeSet::new(), dropout: None }
    }

    fn take_one(&mut self, graph: &Graph, dtype: DType) -> Option<Id> {
        let id = self.operand;
        if graph[id].dtype == dtype && graph.unrounded(id) != id {
            return Some(graph.unrounded(id));
        }
        if let Some([mask, x]) = graph.zeroed(id) {
            self.masks.insert(mask);
            return Some(x);
        }
        if let Some([x, divisor]) = graph.operands(id, Binary::Div) {
            self.constant /= graph[divisor].constant()?;
            return Some(x);
        }
        let [a, b] = graph.operands(id, Binary::Mul)?;
        for [x, factor] in [[a, b], [b, a]] {
            if let Some(constant) = graph[factor].constant() {
                self.constant *= constant;
                return Some(x);
            }
            if let (None, &Op::Scalar(number)) = (self.scalar, &graph[graph.base(factor)].op) {
                self.scalar = Some(number);
                return Some(x);
            }
            if self.dropout.is_none()
                && let Some(dropout) = bernoulli(graph, factor)
            {
                self.dropout = Some(dropout);
                return Some(x);
            }
        }
        None
    }

    /// Whether both multiply by the same, whatever their operands are.
    fn are_like(&self, other: &Self) -> bool {
        // Autodiff rounds the inverse of a divisor to `f32`.
        let is_same_constant =
            (self.constant / other.constant - 1.0).abs() <= 2.0 * f64::from(f32::EPSILON);
        is_same_constant
            && (self.scalar, &self.masks, self.dropout)
                == (other.scalar, &other.masks, other.dropout)
    }

    /// What the kernels multiply the kept weights by, if they can.
    fn gain(&self) -> Option<Coefficient> {
        match (self.scalar, self.dropout) {
            _ if !self.masks.is_empty() || !is_moderate(self.constant) => None,
            (None, _) => Some(Coefficient::Constant(Number::new(self.constant))),
            // A scalar's size can't be checked, so it is taken only as the gain of a changing rate.
            (Some(number), Some((_, Coefficient::Scalar(_)))) if self.constant == 1.0 => {
                Some(Coefficient::Scalar(number))
            }
            _ => None,
        }
    }
}

/// The draws and the bound of `float(uniform < bound)`.
fn bernoulli(graph: &Graph, id: Id) -> Option<(Id, Coefficient)> {
    let id = graph.unrounded(id);
    let (Op::Cast, &[is_kept]) = (&graph[id].op, &graph[id].inputs[..]) else { return None };
    let [draws, bound] = graph.operands(is_kept, Binary::Less)?;
    match (&graph[draws].op, &graph[graph.base(bound)].op) {
        (Op::Uniform, &Op::Constant(bound)) => Some((draws, Coefficient::Constant(bound))),
        (Op::Uniform, &Op::Scalar(number)) => Some((draws, Coefficient::Scalar(number))),
        _ => None,
    }
}

/// Whether the kernels can apply this scale or gain early or late, and stay in `f32`'s range.
fn is_moderate(factor: f64) -> bool {
    (1e-6..=1e6).contains(&factor)
}

/// All that depends on some nodes, short of a matrix product.
#[derive(Default)]
struct Reach {
    inside: BTreeSet<Id>,
    /// The products that read any of it.
    products: BTreeSet<Id>,
    /// Whether an output or another call needs any of it.
    is_needed_elsewhere: bool,
}

struct Finder<'a> {
    graph: &'a Graph,
    users: Vec<Numbers>,
    is_output: Vec<bool>,
    options: Options,
}

impl Finder<'_> {
    /// The attention whose queries and keys meet in `products`.
    fn find(&self, products: Id) -> Option<(Match, Vec<(Id, Role)>)> {
        let graph = self.graph;
        let node = &graph[products];
        let dtype = node.dtype;
        let has_its_type = |id: Id| graph[id].op == Op::Matmul(dtype) && graph[id].dtype == dtype;
        let has_tensor_cores = is_half(dtype) || (dtype == DType::F32 && self.options.tf32);
        if !has_its_type(products) || !has_tensor_cores || !(3..=4).contains(&node.shape.len()) {
            return None;
        }
        let scores = self.read_scores(products)?;
        let everything = self.reach(&[products], None)?;
        // Every other product is of the backward pass, and so comes later.
        let output = *everything.products.first()?;
        let [weights, values] = graph[output].inputs[..] else { return None };
        let [queries, keys] = node.inputs[..] else { return None };
        let width = *graph[queries].shape.last()?;
        if graph[weights].shape != node.shape
            || graph[values].shape.last() != Some(&width)
            || !attention_fits(width, dtype, self.options.attention_shared_bytes?)
        {
            return None;
        }
        let of_softmax = Factors::under(graph, weights, dtype);
        let softmax = Softmax::find(graph, of_softmax.operand)?;
        let (gain, dropout) = (of_softmax.gain()?, of_softmax.dropout);
        let is_below_floor =
            scores.fill.is_some_and(|fill| fill.is_finite() && fill < softmax.floor);
        if softmax.scores != scores.id || is_below_floor {
            return None;
        }

        let of_weights = self.weights_gradient(values, &node.shape, output);
        let mut later = everything.inside.iter().rev().copied();
        let of_scores = later.find(|&id| softmax.gradient_of_weights(id).is_some());
        let starts = Vec::from_iter([products].into_iter().chain(of_weights));
        let up_to_scores = self.reach(&starts, of_scores)?;
        if up_to_scores.is_needed_elsewhere || !of_weights.is_none_or(has_its_type) {
            return None;
        }
        let mut gradient = of_weights.map(|id| graph[id].inputs[0]);
        let mut roles = Vec::new();
        for &product in &up_to_scores.products {
            let [left, right] = graph[product].inputs[..] else { return None };
            if up_to_scores.inside.contains(&right) || !has_its_type(product) {
                return None;
            }
            roles.push(match product == output {
                true => (product, Role::Output),
                false if self.is_transpose(left, weights) => (product, Role::Values),
                false => return None,
            });
            if product != output && *gradient.get_or_insert(right) != right {
                return None;
            }
        }
        if let Some(of_scores) = of_scores {
            let inner = Factors::under(graph, softmax.gradient_of_weights(of_scores)?, dtype);
            if !inner.are_like(&of_softmax) || inner.operand != of_weights? {
                return None;
            }
            let expected = Factors {
                constant: scores.scale,
                masks: scores.masks.clone(),
                ..Factors::none(of_scores)
            };
            let is_of_products = |id: Id| {
                let outer = Factors::under(graph, id, dtype);
                outer.operand == of_scores && outer.are_like(&expected)
            };
            let mut beyond = self.reach(&[of_scores], None)?;
            for product in beyond.products {
                let [left, right] = graph[product].inputs[..] else { return None };
                if !has_its_type(product) {
                    beyond.is_needed_elsewhere = true;
                } else if is_of_products(left) && self.is_transpose(right, keys) {
                    roles.push((product, Role::Queries));
                } else if is_of_products(right) && self.is_transpose(left, queries) {
                    roles.push((product, Role::Keys));
                } else {
                    beyond.is_needed_elsewhere = true;
                }
            }
            // Only a bias's gradient is worth storing a value for each score.
            if beyond.is_needed_elsewhere && scores.bias.is_none() {
                return None;
            }
            roles.push((of_scores, Role::Scores));
        }
        // Each replacement is built from nodes that come before it.
        let needs = |role| match role {
            Role::Output => Some(values),
            _ => gradient.map(|gradient| gradient.max(values)),
        };
        if !roles.iter().all(|&(id, role)| needs(role).is_some_and(|latest| latest < id))
            || gradient.is_some_and(|gradient| graph[gradient].shape != graph[output].shape)
        {
            return None;
        }

        let Scores { scale, masks, fill, bias, .. } = scores;
        let settings = Attention {
            dtype,
            scale: Number::new(scale),
            fill: fill.map(Number::new),
            has_bias: bias.is_some(),
            keep: dropout.map(|(_, keep)| keep),
            gain,
            empty: Number::new(softmax.empty),
        };
        let key = dropout.map(|(uniform, _)| graph[uniform].inputs[0]);
        Some((Match { settings, products, output, masks, bias, key, gradient }, roles))
    }

    /// Follows the products through their scaling, masks and bias, up to the softmax.
    fn read_scores(&self, products: Id) -> Option<Scores> {
        let graph = self.graph;
        let mut found =
            Scores { id: products, scale: 1.0, masks: BTreeSet::new(), fill: None, bias: None };
        let mut scores = products;
        while let [next] = self.users[scores][..] {
            let inputs = &graph[next].inputs;
            let other = *inputs.iter().rfind(|&&input| input != scores)?;
            let is_bare = found.masks.is_empty() && found.bias.is_none();
            match &graph[next].op {
                Op::Binary(Binary::Mul) if is_bare => found.scale *= graph[other].constant()?,
                Op::Binary(Binary::Div) if is_bare && inputs[0] == scores => {
                    found.scale /= graph[other].constant()?;
                }
                Op::Binary(Binary::Add) if found.bias.is_none() => found.bias = Some(other),
                Op::Where if inputs[2] == scores => {
                    let fill = graph[inputs[1]].constant()?;
                    let is_in_order = found.bias.is_none() || fill == f64::NEG_INFINITY;
                    if *found.fill.get_or_insert(fill) != fill || !is_in_order || fill > 0.0 {
                        return None;
                    }
                    found.masks.insert(inputs[0]);
                }
                _ => return None,
            }
            scores = next;
        }
        let keeps_shape = graph[scores].shape == graph[products].shape;
        (keeps_shape && is_moderate(found.scale)).then_some(Scores { id: scores, ..found })
    }

    /// What depends on `starts`, other than through `end`. `None` if that is too much to be attention.
    fn reach(&self, starts: &[Id], end: Option<Id>) -> Option<Reach> {
        /// This is far more than any softmax and its gradient have.
        const MOST_NODES: usize = 256;
        let mut found = Reach { inside: starts.iter().copied().collect(), ..Reach::default() };
        let mut pending = starts.to_vec();
        while let Some(id) = pending.pop() {
            if found.inside.len() > MOST_NODES {
                return None;
            }
            found.is_needed_elsewhere |= self.is_output[id];
            for &user in &self.users[id] {
                match &self.graph[user].op {
                    Op::Matmul(_) => drop(found.products.insert(user)),
                    op if !op.is_inline() && !matches!(op, Op::Reduce(..)) => {
                        found.is_needed_elsewhere = true;
                    }
                    _ if found.inside.insert(user) && Some(user) != end => pending.push(user),
                    _ => {}
                }
            }
        }
        Some(found)
    }

    /// The product of something with the transposed values, after the output.
    fn weights_gradient(&self, values: Id, shape: &[usize], output: Id) -> Option<Id> {
        (output + 1..self.graph.nodes.len()).find(|&id| {
            let node = &self.graph[id];
            node.op.is_matmul()
                && *node.shape == *shape
                && self.is_transpose(node.inputs[1], values)
        })
    }

    fn is_transpose(&self, a: Id, b: Id) -> bool {
        let permuted = |id: Id| {
            let id = self.graph.unexpanded(id);
            match &self.graph[id].op {
                Op::Permute(axes) => (self.graph[id].inputs[0], axes.clone()),
                _ => (id, (0..self.graph[id].shape.len()).collect()),
            }
        };
        let (base, mut axes) = permuted(a);
        let rank = axes.len();
        axes.swap(rank - 2, rank - 1);
        let mut shape = self.graph[a].shape.clone();
        shape.swap(rank - 2, rank - 1);
        (base, axes) == permuted(b) && shape == self.graph[b].shape
    }
}
