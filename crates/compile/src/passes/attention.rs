//! Finds attention among the primitives, and replaces it and its gradients by fused operations.
//!
//! The scaling, the masks and the bias are read off the graph. The softmax, the dropout and the
//! backward pass can be spelled in many ways, so they are recognized by what they compute.

use std::collections::BTreeSet;

use crate::HashMap;
use burn_std::DType;

use super::row_probe::{Candidate, probe};
use crate::Options;
use crate::graph::{Attention, Binary, Builder, Graph, Id, Number, Op, is_half};
use crate::source::attention_fits;

/// The nodes of one attention in the old graph.
struct Match {
    settings: Attention,
    products: Id,
    output: Id,
    masks: Vec<Id>,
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
}

pub(crate) fn raise_attention(graph: &Graph, options: Options) -> Graph {
    let finder = Finder { graph, users: graph.users(), is_output: graph.is_output(), options };
    let mut matches = Vec::new();
    let mut roles = HashMap::default();
    for (found, own) in (0..graph.nodes.len()).filter_map(|id| finder.find(id)) {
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
        inputs.extend(self.key.map(|key| new_ids[key]));

        let dtype = self.settings.dtype;
        let like =
            |builder: &Builder, input: Id| [0, 2, 1, 3].map(|axis| builder[input].shape[axis]);
        let forward = builder.add(Op::Attention(self.settings), &inputs, &[], dtype);
        let shape = like(builder, inputs[0]);
        let output = builder.add(Op::Result(0), &[forward], &shape, dtype);
        let index = match role {
            Role::Output => return builder.swap(output, 1, 2),
            Role::Queries => 0,
            Role::Keys => 1,
            Role::Values => 2,
        };
        let statistics =
            builder.add(Op::Result(1), &[forward], &[shape[0], shape[2], shape[1], 2], DType::F32);
        let gradient = new_ids[self.gradient.expect("a gradient was matched")];
        inputs.extend([output, statistics, builder.unsqueeze(gradient, 4)]);
        let backward = builder.add(Op::AttentionGradient(self.settings), &inputs, &[], dtype);
        let result =
            builder.add(Op::Result(index), &[backward], &like(builder, inputs[index]), dtype);
        let result = builder.swap(result, 1, 2);
        if matches!(role, Role::Keys) { builder.transpose(result) } else { result }
    }
}

struct Finder<'a> {
    graph: &'a Graph,
    users: Vec<Vec<Id>>,
    is_output: Vec<bool>,
    options: Options,
}

impl Finder<'_> {
    /// The attention whose queries and keys meet in `products`.
    fn find(&self, products: Id) -> Option<(Match, Vec<(Id, Role)>)> {
        let graph = self.graph;
        let node = &graph[products];
        if !node.op.is_matmul() || !is_half(node.dtype) || !(3..=4).contains(&node.shape.len()) {
            return None;
        }
        let mut candidate = self.read_scores(products)?;
        let (_, exits) = self.reach(&[products])?;
        // Every other product is of the backward pass, and so comes later.
        let output = *exits.first()?;
        let [weights, values] = graph[output].inputs[..] else { return None };
        let [queries, keys] = node.inputs[..] else { return None };
        let width = *graph[queries].shape.last()?;
        if graph[weights].shape != node.shape
            || graph[values].shape.last() != Some(&width)
            || !attention_fits(width, self.options.attention_shared_bytes?)
        {
            return None;
        }
        candidate.weights = weights;

        let of_weights = self.weights_gradient(values, &node.shape, output);
        let (inside, exits) =
            self.reach(&Vec::from_iter([products].into_iter().chain(of_weights)))?;
        let mut gradient = of_weights.map(|id| graph[id].inputs[0]);
        let mut of_products = None;
        let mut roles = Vec::new();
        for exit in exits {
            let [left, right] = graph[exit].inputs[..] else { return None };
            let (role, slot, value) = match [left, right].map(|side| inside.contains(&side)) {
                [true, false] if exit == output => {
                    roles.push((exit, Role::Output));
                    continue;
                }
                [true, false] if self.is_transpose(left, weights) => {
                    (Role::Values, &mut gradient, right)
                }
                [true, false] if self.is_transpose(right, keys) => {
                    (Role::Queries, &mut of_products, left)
                }
                [false, true] if self.is_transpose(left, queries) => {
                    (Role::Keys, &mut of_products, right)
                }
                _ => return None,
            };
            if *slot.get_or_insert(value) != value {
                return None;
            }
            roles.push((exit, role));
        }
        candidate.backward = match of_products {
            Some(of_products) => Some([of_weights?, of_products]),
            None => None,
        };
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

        let measured = probe(graph, &candidate)?;
        let settings = Attention {
            dtype: node.dtype,
            scale: Number::new(candidate.scale),
            fill: candidate.fill.map(Number::new),
            has_bias: candidate.bias.is_some(),
            keep: measured.dropout.map(|(_, keep)| Number::new(keep)),
            gain: Number::new(measured.gain),
            empty: Number::new(measured.empty),
        };
        let key = measured.dropout.map(|(uniform, _)| graph[uniform].inputs[0]);
        let Candidate { masks, bias, .. } = candidate;
        Some((Match { settings, products, output, masks, bias, key, gradient }, roles))
    }

    /// Follows the products through their scaling, masks and bias, up to the softmax.
    fn read_scores(&self, products: Id) -> Option<Candidate> {
        let graph = self.graph;
        let mut found = Candidate { products, scale: 1.0, ..Candidate::default() };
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
                    found.masks.push(inputs[0]);
                }
                _ => return None,
            }
            scores = next;
        }
        let keeps_shape = graph[scores].shape == graph[products].shape;
        (keeps_shape && found.scale > 0.0 && found.scale.is_finite()).then_some(found)
    }

    /// All that depends on `starts` short of a matrix product, and those products. `None` if any of
    /// it is needed elsewhere.
    fn reach(&self, starts: &[Id]) -> Option<(BTreeSet<Id>, BTreeSet<Id>)> {
        /// Far above any softmax and its gradient.
        const MOST_NODES: usize = 128;
        let mut inside = BTreeSet::from_iter(starts.iter().copied());
        let mut exits = BTreeSet::new();
        let mut pending = starts.to_vec();
        while let Some(id) = pending.pop() {
            if self.is_output[id] || inside.len() > MOST_NODES {
                return None;
            }
            for &user in &self.users[id] {
                match &self.graph[user].op {
                    Op::Matmul(_) => drop(exits.insert(user)),
                    op if !op.is_inline() && !matches!(op, Op::Reduce(..)) => return None,
                    _ if inside.insert(user) => pending.push(user),
                    _ => {}
                }
            }
        }
        Some((inside, exits))
    }

    /// The product of something with the transposed values, after the output.
    fn weights_gradient(&self, values: Id, shape: &[usize], output: Id) -> Option<Id> {
        (output + 1..self.graph.nodes.len()).find(|&id| {
            let node = &self.graph[id];
            node.op.is_matmul() && node.shape == shape && self.is_transpose(node.inputs[1], values)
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
        (base, axes) == permuted(b)
    }
}
