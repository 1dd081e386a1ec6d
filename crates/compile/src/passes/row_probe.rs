//! Tells whether the nodes between attention's matrix products are a softmax, with or without
//! dropout, and its gradient. They are computed in `f64` on a few rows of random scores.

use crate::HashMap;

use crate::graph::{Binary, Class, Graph, Id, Op};

/// The sizes of the scores and of the gradient in each trial. A clamp or a threshold would show in one.
const MAGNITUDES: [[f64; 2]; 3] = [[1.0, 1e-6], [1e-3, 1.0], [60.0, 1e6]];
/// A constant may have been rounded to `f32` in one place and not in another.
const TOLERANCE: f64 = 1e-6;

#[derive(Default)]
pub(super) struct Candidate {
    pub products: Id,
    pub scale: f64,
    pub masks: Vec<Id>,
    pub fill: Option<f64>,
    pub bias: Option<Id>,
    pub weights: Id,
    /// The gradients of the weights and of the products.
    pub backward: Option<[Id; 2]>,
}

pub(super) struct Measured {
    /// The draws, and the bound below which they keep a weight.
    pub dropout: Option<(Id, f64)>,
    pub gain: f64,
    pub empty: f64,
}

/// `None` if the nodes compute anything else.
pub(super) fn probe(graph: &Graph, candidate: &Candidate) -> Option<Measured> {
    let len = *graph[candidate.products].shape.last()?;
    let mut row = Row {
        graph,
        shape: &graph[candidate.products].shape,
        values: HashMap::default(),
        dropout: None,
        state: 1,
    };

    // With equal scores and nothing dropped, the weights sum to the gain.
    row.begin(candidate, vec![0.0; len], 0.0, 0.0);
    let gain: f64 = row.value(candidate.weights, false)?.iter().sum();
    let mut empty = 0.0;
    if candidate.fill == Some(f64::NEG_INFINITY) || candidate.bias.is_some() {
        row.begin(candidate, vec![f64::NEG_INFINITY; len], 0.0, 0.0);
        let weights = row.value(candidate.weights, false)?;
        if weights.iter().all(|weight| weight.is_nan()) {
            empty = f64::NAN;
        } else if weights.iter().any(|&weight| weight != 0.0) {
            return None;
        }
    }
    for [size, gradient_size] in MAGNITUDES {
        let products = row.noise(len, size / candidate.scale);
        row.begin(candidate, products, 0.3, size);
        row.check(candidate, gain, gradient_size)?;
    }
    Some(Measured { dropout: row.dropout, gain, empty })
}

/// The values of nodes along one row of scores.
struct Row<'a> {
    graph: &'a Graph,
    shape: &'a [usize],
    values: HashMap<Id, Vec<f64>>,
    dropout: Option<(Id, f64)>,
    state: u64,
}

impl Row<'_> {
    /// Between `-size` and `size`, from Knuth's linear congruential generator.
    fn noise(&mut self, len: usize, size: f64) -> Vec<f64> {
        let draw = |_| {
            self.state =
                self.state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (self.state as i64) as f64 / i64::MAX as f64 * size
        };
        (0..len).map(draw).collect()
    }

    /// Starts afresh. About `share` of each mask is set, and never its first place.
    fn begin(&mut self, candidate: &Candidate, products: Vec<f64>, share: f64, bias_size: f64) {
        let len = products.len();
        self.values = HashMap::from_iter([(candidate.products, products)]);
        for &mask in &candidate.masks {
            let draws = self.noise(len, 1.0).into_iter().enumerate();
            self.values
                .insert(mask, draws.map(|(at, x)| f64::from(at > 0 && x.abs() < share)).collect());
        }
        if let Some(bias) = candidate.bias {
            let values = self.noise(len, bias_size);
            self.values.insert(bias, values);
        }
    }

    /// Compares the weights, and the products' gradient, with their definitions.
    fn check(&mut self, candidate: &Candidate, gain: f64, gradient_size: f64) -> Option<()> {
        let found = self.value(candidate.weights, true)?;
        let len = found.len();
        let given = |id: Id, at: usize| self.values[&id][at];
        let is_masked: Vec<_> =
            (0..len).map(|at| candidate.masks.iter().any(|&mask| given(mask, at) != 0.0)).collect();
        let score = |at: usize| {
            let own = candidate.fill.filter(|_| is_masked[at]);
            own.unwrap_or(given(candidate.products, at) * candidate.scale)
                + candidate.bias.map_or(0.0, |bias| given(bias, at))
        };
        let most = (0..len).map(score).fold(f64::MIN, f64::max);
        let sum: f64 = (0..len).map(|at| (score(at) - most).exp()).sum();
        let softmax: Vec<_> = (0..len).map(|at| (score(at) - most).exp() / sum).collect();
        let is_kept = |at| self.dropout.is_none_or(|(draws, bound)| given(draws, at) < bound);
        let gains: Vec<_> = (0..len).map(|at| if is_kept(at) { gain } else { 0.0 }).collect();
        let agrees =
            |at: usize| (found[at] - softmax[at] * gains[at]).abs() <= TOLERANCE * softmax[at];
        (0..len).all(agrees).then_some(())?;

        let Some([of_weights, of_products]) = candidate.backward else { return Some(()) };
        let incoming = self.noise(len, gradient_size);
        let mean: f64 = (0..len).map(|at| incoming[at] * gains[at] * softmax[at]).sum();
        let expected = |at: usize| match is_masked[at] {
            true => 0.0,
            false => candidate.scale * softmax[at] * (incoming[at] * gains[at] - mean),
        };
        let expected: Vec<_> = (0..len).map(expected).collect();
        self.values.insert(of_weights, incoming);
        let dropout = self.dropout;
        let found = self.value(of_products, true)?;
        let size = candidate.scale * gradient_size;
        let agrees =
            |at: usize| (found[at] - expected[at]).abs() <= TOLERANCE * size * (softmax[at] + 1e-6);
        (found.len() == len && dropout == self.dropout && (0..len).all(agrees)).then_some(())
    }

    /// `None` for a node that isn't a function of this row alone. Unless it `drops`, all draws are 0.
    fn value(&mut self, id: Id, drops: bool) -> Option<Vec<f64>> {
        if let Some(known) = self.values.get(&id) {
            return Some(known.clone());
        }
        let graph = self.graph;
        let node = &graph[id];
        let last = self.shape.len() - 1;
        let len = *node.shape.get(last).filter(|_| node.shape.len() == last + 1)?;
        let is_draw = |input: Id| graph[input].op == Op::Uniform;
        if node.inputs.iter().any(|&input| is_draw(input)) {
            let dropout = (node.inputs[0], graph[*node.inputs.get(1)?].constant()?);
            if node.op != Op::Binary(Binary::Less)
                || *self.dropout.get_or_insert(dropout) != dropout
            {
                return None;
            }
        }
        let inputs = node.inputs.iter().filter(|_| node.op != Op::Uniform);
        let inputs = inputs.map(|&input| self.value(input, drops)).collect::<Option<Vec<_>>>()?;
        let values = match &node.op {
            Op::Constant(number) => vec![number.get(); len],
            Op::Iota(axis) if *axis == last => (0..len).map(|at| at as f64).collect(),
            Op::Uniform if node.shape == self.shape => {
                self.noise(len, drops.into()).into_iter().map(f64::abs).collect()
            }
            Op::Expand => inputs[0].iter().copied().cycle().take(len).collect(),
            Op::Cast if Class::of(node.dtype) == Some(Class::Float) => inputs[0].clone(),
            Op::Unary(function) => {
                inputs[0].iter().map(|&x| function.apply(x)).collect::<Option<_>>()?
            }
            Op::Binary(function) => (0..len)
                .map(|at| function.apply(inputs[0][at], inputs[1][at]))
                .collect::<Option<_>>()?,
            Op::Where => {
                (0..len).map(|at| inputs[if inputs[0][at] != 0.0 { 1 } else { 2 }][at]).collect()
            }
            Op::Reduce(reduction, axes) if *axes == [last] => {
                let combine = |a, &b| reduction.combine().apply(a, b);
                vec![inputs[0].iter().try_fold(reduction.identity(), combine)?]
            }
            _ => return None,
        };
        self.values.insert(id, values.clone());
        Some(values)
    }
}
