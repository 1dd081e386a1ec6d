//! Reassociates the products of a weight that has a low-rank update, `x · (W + s · A · B)`, as LoRA makes.
//!
//! Autodiff forms the whole weight's gradient `xᵀ · g`, only to multiply it by `Bᵀ` and by `Aᵀ`. Here the
//! thin factors are multiplied first, as in `xᵀ · (g · Bᵀ)`. The forward pass and the input's gradient
//! become `x · W + (x · A) · B` where that is cheaper than the sum. A matrix that anything but a product
//! needs is left alone, since it has to be formed anyway.
//!
//! The thin products are new values, whose range differs from that of the old ones. So `f16` is left out.

use burn_std::DType;

use super::fp8::under_views;
use super::sums::sum_of_products;
use crate::graph::{Binary, Builder, Graph, Id, Op, Reduction};

pub(crate) fn reassociate_low_rank(graph: &Graph) -> Graph {
    let partners = partner_lens(graph);
    graph.rewrite(|builder, id, new_ids| {
        let node = &graph[id];
        let dtype = single_product(graph, id).filter(|&dtype| dtype != DType::F16)?;
        let result = [0, 1].into_iter().find_map(|side| {
            let operand = Scaled::of(graph, node.inputs[side]);
            let partners = partners[operand.matrix]?;
            let operand = operand.moved(new_ids);
            let other = as_matrix(builder, new_ids[node.inputs[1 - side]]);
            let mut product = Product { builder, dtype, side, other };
            product.of_gradient(operand, partners).or_else(|| product.of_sum(operand, partners))
        })?;
        Some(builder.reshape(result, &node.shape))
    })
}

/// The type of the factors, if the node is a product of two matrices without a batch.
fn single_product(graph: &Graph, id: Id) -> Option<DType> {
    let Op::Matmul(dtype) = graph[id].op else { return None };
    graph[id].shape.iter().rev().skip(2).all(|&len| len == 1).then_some(dtype)
}

/// For each matrix that only products read, the sum of the outer lengths of their other factors.
fn partner_lens(graph: &Graph) -> Vec<Option<usize>> {
    let mut lens: Vec<_> =
        graph.is_output().iter().map(|&is_kept| (!is_kept).then_some(0)).collect();
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        for (side, &input) in node.inputs.iter().enumerate() {
            let own = if single_product(graph, id).is_some() {
                Some(node.shape[node.shape.len() - 1 - side])
            } else if Scaled::of(graph, id).matrix == Scaled::of(graph, input).matrix {
                lens[id]
            } else {
                None
            };
            lens[input] = lens[input].zip(own).map(|(all, own)| all + own);
        }
    }
    lens
}

/// A matrix under any transposes and axes of length 1, and under at most one product with a number.
#[derive(Clone, Copy)]
struct Scaled {
    matrix: Id,
    is_transposed: bool,
    /// The number, and the type of its product.
    scale: Option<(Id, DType)>,
}

impl Scaled {
    fn of(graph: &Graph, id: Id) -> Self {
        let outer = under_views(graph, id);
        let is_number = |id: Id| graph[id].constant().is_some() || graph[id].len() == 1;
        let parts = graph.operands(outer.matrix, Binary::Mul).and_then(|[a, b]| {
            let orders = [[a, b], [b, a]].map(|[x, scale]| [x, graph.unexpanded(scale)]);
            orders.into_iter().find(|&[_, scale]| is_number(scale))
        });
        let Some([x, scale]) = parts else {
            return Self { matrix: outer.matrix, is_transposed: outer.is_transposed, scale: None };
        };
        let inner = under_views(graph, x);
        Self {
            matrix: inner.matrix,
            is_transposed: outer.is_transposed != inner.is_transposed,
            scale: Some((scale, graph[outer.matrix].dtype)),
        }
    }

    /// The same in the rewritten graph.
    fn moved(self, new_ids: &[Id]) -> Self {
        let scale = self.scale.map(|(scale, dtype)| (new_ids[scale], dtype));
        Self { matrix: new_ids[self.matrix], scale, ..self }
    }

    /// The two factors, if the matrix is a product of this type or a sum of such products over a batch.
    fn factors(self, builder: &mut Builder, dtype: DType) -> Option<[Id; 2]> {
        let mut product = self.matrix;
        if let Op::Reduce(Reduction::Sum, _) = builder[product].op {
            let sum = builder[product].clone();
            product = sum_of_products(builder, sum.inputs[0], &sum.shape)?;
            product = builder.base(product);
        }
        (single_product(builder, product)? == dtype).then_some(())?;
        Some([0, 1].map(|side| as_matrix(builder, builder[product].inputs[side])))
    }
}

/// Gives a matrix two axes. Its transposes are then all views of one node, so equal products are shared.
fn as_matrix(builder: &mut Builder, x: Id) -> Id {
    let shape = builder.shape(x);
    let [rows, columns] = [shape[shape.len() - 2], shape[shape.len() - 1]];
    let plain = under_views(builder, x);
    let lens = if plain.is_transposed { [columns, rows] } else { [rows, columns] };
    let matrix = builder.reshape(plain.matrix, &lens);
    if plain.is_transposed { builder.transpose(matrix) } else { matrix }
}

fn is_transposed(graph: &Graph, matrix: Id) -> bool {
    matches!(graph[matrix].op, Op::Permute(_))
}

/// A product that may be rewritten, of one factor on this `side` and of the `other`.
struct Product<'a> {
    builder: &'a mut Builder,
    dtype: DType,
    side: usize,
    other: Id,
}

impl Product<'_> {
    /// Rewrites it if the factor is a weight's gradient, and if that halves the multiplications.
    fn of_gradient(&mut self, gradient: Scaled, partners: usize) -> Option<Id> {
        let factors = gradient.factors(self.builder, self.dtype)?;
        let [rows, tokens, columns] = self.lens(factors);
        let before = rows * columns * (tokens + partners);
        let after = (rows + columns) * tokens * partners;
        let is_worth_it = is_transposed(self.builder, factors[0]) && 2 * after <= before;
        is_worth_it.then(|| self.thin_first(factors, gradient))
    }

    /// Rewrites it if the factor is the sum of a weight and a low-rank update.
    fn of_sum(&mut self, sum: Scaled, tokens: usize) -> Option<Id> {
        /// The thin products may add this share to the multiplications, if that spares a copy.
        const MOST_ADDED: usize = 8;
        let [a, b] =
            self.builder.operands(sum.matrix, Binary::Add).filter(|_| sum.scale.is_none())?;
        [[a, b], [b, a]].into_iter().find_map(|[weight, update]| {
            let mut update = Scaled::of(self.builder, update);
            let factors = update.factors(self.builder, self.dtype)?;
            let [rows, rank, columns] = self.lens(factors);
            // The sum is a second copy of the weight, which stays in memory until the backward pass. But
            // a weight that has to be rounded is copied anyway, and then the sum comes almost for free.
            let stored = &self.builder[self.builder.base(weight)];
            let spares_copy = matches!(stored.op, Op::Input(_)) && stored.dtype == self.dtype;
            let is_worth_it = match spares_copy {
                true => MOST_ADDED * rank * (rows + columns) <= rows * columns,
                false => tokens * (rows + columns) < rows * columns,
            };
            if !is_worth_it {
                return None;
            }
            let lens = if update.is_transposed { [columns, rows] } else { [rows, columns] };
            let mut weight = self.builder.reshape(weight, &lens);
            weight = as_matrix(self.builder, weight);
            if sum.is_transposed {
                weight = self.builder.transpose(weight);
                update.is_transposed ^= true;
            }
            let terms = [self.beside(weight, self.other), self.thin_first(factors, update)];
            let dtype = self.builder[sum.matrix].dtype;
            let result = self.builder.binary(Binary::Add, terms[0], terms[1], dtype);
            // The product was rounded. Its users must still agree on its value, as `argmax` needs.
            Some(self.builder.cast(result, dtype))
        })
    }

    fn lens(&self, [left, right]: [Id; 2]) -> [usize; 3] {
        [self.builder[left].shape[0], self.builder[left].shape[1], self.builder[right].shape[1]]
    }

    /// Multiplies the other factor by the nearer of a matrix's two `factors`, and then by the farther.
    fn thin_first(&mut self, mut factors: [Id; 2], of: Scaled) -> Id {
        if of.is_transposed {
            factors = [1, 0].map(|side| self.builder.transpose(factors[side]));
        }
        let mut pair = [factors[1 - self.side], self.other];
        // The scale goes on the smaller matrix, where it joins the rounding of a parameter.
        let smaller = usize::from(self.builder[pair[1]].len() < self.builder[pair[0]].len());
        if let Some(scale) = of.scale {
            pair[smaller] = self.scaled(pair[smaller], scale);
        }
        let thin = self.beside(pair[0], pair[1]);
        self.beside(factors[self.side], thin)
    }

    fn scaled(&mut self, matrix: Id, (scale, dtype): (Id, DType)) -> Id {
        if is_transposed(self.builder, matrix) {
            let scaled = self.scaled(self.builder[matrix].inputs[0], (scale, dtype));
            return self.builder.transpose(scaled);
        }
        let scale = self.builder.reshape(scale, &[1, 1]);
        self.builder.binary(Binary::Mul, matrix, scale, dtype)
    }

    /// The product with `own` on this product's side.
    fn beside(&mut self, own: Id, other: Id) -> Id {
        let factors = if self.side == 0 { [own, other] } else { [other, own] };
        self.multiply(factors)
    }

    fn multiply(&mut self, factors: [Id; 2]) -> Id {
        // The gradient needs `Aᵀ · xᵀ`, which the forward pass may have as `x · A`.
        if factors.iter().all(|&factor| is_transposed(self.builder, factor)) {
            let plain = [1, 0].map(|side| self.builder.transpose(factors[side]));
            let product = self.multiply(plain);
            return self.builder.transpose(product);
        }
        let [rows, _, columns] = self.lens(factors);
        self.builder.add(Op::Matmul(self.dtype), &factors, &[rows, columns], self.dtype)
    }
}

#[test]
fn neither_the_updated_weight_nor_its_gradient_is_formed() {
    use burn_std::DType::BF16;

    let shapes: [&[usize]; 5] = [&[128, 64], &[64, 96], &[64, 4], &[4, 96], &[128, 96]];
    let before = crate::snapshots::graph(shapes.map(|shape| (BF16, shape)), |b, inputs| {
        let [x, weight, down, up, dy] = inputs;
        let multiply = |b: &mut Builder, left: Id, right: Id| {
            b.add(Op::Matmul(BF16), &[left, right], &[b[left].shape[0], b[right].shape[1]], BF16)
        };
        let update = multiply(b, down, up);
        let update = b.with_constant(Binary::Mul, update, 2.0, BF16);
        let sum = b.binary(Binary::Add, weight, update, BF16);
        let [x_t, sum_t, down_t, up_t] = [x, sum, down, up].map(|matrix| b.transpose(matrix));
        let of_sum = multiply(b, x_t, dy);
        let of_update = b.with_constant(Binary::Mul, of_sum, 2.0, BF16);
        let products = [[x, sum], [dy, sum_t], [of_update, up_t], [down_t, of_update]];
        products.map(|[left, right]| multiply(b, left, right)).into()
    });
    crate::snapshots::check("low_rank", &before);
}
