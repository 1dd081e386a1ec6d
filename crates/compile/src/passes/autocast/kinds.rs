//! Decides which values a half type can hold. The rules follow PyTorch's autocast, in which a product
//! gives a half tensor, and an operation on a half and an `f32` tensor gives an `f32` one.

use burn_std::DType;

use crate::graph::{Binary, Graph, Id, Node, Numbers, Op, Reduction, UNDECIDED, Unary};

/// A larger constant, such as a mask's -1e9, may overflow `f16` or drown the digits of its partner.
const LARGEST_NEUTRAL: f64 = 256.0;
/// A reduction of up to so many values is local, as the gradient of an upsampling is.
const MOST_LOCAL_TERMS: usize = 8;
/// The functions whose results are about as large as their arguments, or smaller.
const TAME_FUNCTIONS: [&str; 7] =
    ["tanhf", "erff", "sinf", "cosf", "sqrtf", "one_plus_erf", "slope_of_gelu"];

/// Where a value comes from, and so whether it may be rounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// A small constant or a mask, which takes on the kind of what it is combined with.
    Neutral,
    /// A weight, a batch, or anything else that went through no product.
    Exact,
    /// The same, if it may be beyond the range of `f16`.
    Large,
    /// An activation or a gradient that may be stored in this type.
    Half(DType),
    /// A value that went through a product, but needs the range or the digits of `f32`.
    Wide,
}

impl Kind {
    /// The kind of a value that is computed from two others.
    fn join(self, other: Self) -> Self {
        match (self, other) {
            (Self::Neutral, kind) | (kind, Self::Neutral) => kind,
            (Self::Exact, Self::Large) | (Self::Large, Self::Exact) => Self::Large,
            _ if self == other => self,
            _ => Self::Wide,
        }
    }

    fn widened(self) -> Self {
        self.join(Self::Exact)
    }

    fn of_constant(value: f64) -> Self {
        if value.is_finite() && value.abs() > LARGEST_NEUTRAL { Self::Large } else { Self::Neutral }
    }
}

/// The kind of each node. `operand_types` has the half type in which a product takes it, if one does.
pub(super) fn find(graph: &Graph, operand_types: &[Option<DType>]) -> Vec<Kind> {
    let users = graph.users();
    let is_prediction = predictions(graph, &users);
    let is_coordinate = super::coordinates::find(graph);
    let mut kinds = Vec::with_capacity(graph.nodes.len());
    for (id, node) in graph.nodes.iter().enumerate() {
        kinds.push(kind_of(graph, node, &kinds));
        // A norm ends a residual stream. If a product takes its output, a post-norm transformer's next
        // sum reads the same rounded copy, since no rounding error adds up across the norm.
        if let Some(dtype) = operand_types[id]
            && is_normalized(graph, id, &kinds)
        {
            kinds[id] = Kind::Half(dtype);
        }
        if is_coordinate[id] && matches!(kinds[id], Kind::Half(_)) {
            kinds[id] = Kind::Wide;
        }
        // A prediction's last addend looks like a bias, but it may be the mean of the targets.
        let has_offset = is_prediction[id] && node.op == Op::Binary(Binary::Add);
        if operand_types[id].is_none() && (has_offset || is_sum_of_gates(graph, node, &users[id])) {
            kinds[id] = kinds[id].widened();
        }
    }
    kinds
}

/// For each node, whether it is a final result, or is compared with values that came from no product.
fn predictions(graph: &Graph, users: &[Numbers]) -> Vec<bool> {
    let [mut is_prediction, mut has_product] = [(); 2].map(|()| vec![false; graph.nodes.len()]);
    for (id, node) in graph.nodes.iter().enumerate() {
        has_product[id] =
            node.half_product().is_some() || node.inputs.iter().any(|&x| has_product[x]);
        is_prediction[graph.base(id)] |= users[id].is_empty();
        if let Some([a, b]) = graph.operands(id, Binary::Sub) {
            is_prediction[graph.base(a)] |= !has_product[b];
            is_prediction[graph.base(b)] |= !has_product[a];
        }
    }
    // Predictions may be joined, masked or clamped on their way there.
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        if matches!(node.op, Op::Overlay(_) | Op::Where | Op::Binary(Binary::Max | Binary::Min)) {
            node.inputs.iter().for_each(|&x| is_prediction[graph.base(x)] |= is_prediction[id]);
        }
    }
    is_prediction
}

/// Whether it is a sum of two matrices that is only read in slices, as a recurrent cell's gates are.
/// In `f32` it needs no store of its own, and the cell's state doesn't gather rounding errors.
fn is_sum_of_gates(graph: &Graph, node: &Node, users: &[Id]) -> bool {
    node.op == Op::Binary(Binary::Add)
        && node.shape.len() == 2
        && node.inputs.iter().all(|&term| broadcast_source(graph, term).is_none())
        && users.len() > 1
        && users.iter().all(|&user| matches!(graph[user].op, Op::Window(_)))
}

/// Whether it is the wide output of a norm. Unlike a softmax's, or a rescaled batch, that is near 1.
pub(super) fn is_normalized(graph: &Graph, id: Id, kinds: &[Kind]) -> bool {
    let node = &graph[id];
    if kinds[id] != Kind::Wide || node.dtype != UNDECIDED || node.op.is_view() {
        return false;
    }
    match graph.operands(id, Binary::Add) {
        Some([x, bias]) => {
            broadcast_source(graph, bias).is_some_and(varies_by_channel) && ends_norm(graph, x)
        }
        None => ends_norm(graph, id),
    }
}

/// Whether it is a value divided by a broadcast root, with any gains after that.
fn ends_norm(graph: &Graph, id: Id) -> bool {
    let id = graph.base(id);
    if let Some([_, divisor]) = graph.quotient(id)
        && graph[divisor].len() < graph[id].len()
    {
        let divisor = graph.base(divisor);
        let root = graph.floored(divisor).map_or(divisor, |floored| graph.base(floored.value));
        return graph.operand(root, Unary::Call("sqrtf")).is_some();
    }
    graph.operands(id, Binary::Mul).is_some_and(|[x, gain]| {
        let is_gain = graph[gain].constant().is_some()
            || broadcast_source(graph, gain).is_some_and(varies_by_channel);
        is_gain && ends_norm(graph, x)
    })
}

/// Whether it is a product or the sum of two, as a recurrent layer's gate is.
fn is_product(graph: &Graph, id: Id) -> bool {
    let is_one = |id: Id| graph[graph.base(id)].half_product().is_some();
    is_one(id)
        || graph
            .operands(graph.base(id), Binary::Add)
            .is_some_and(|terms| terms.map(is_one) == [true; 2])
}

/// A bias or a gain does, unlike a table of positions or a target for each sample.
fn varies_by_channel(source: &Node) -> bool {
    source.shape[0] == 1 && source.shape.iter().filter(|&&len| len > 1).count() <= 1
}

/// Whether the node reads an activation that was narrowed at a graph break.
pub(super) fn is_narrowed_input(graph: &Graph, node: &Node) -> bool {
    node.op == Op::Cast && node.dtype == UNDECIDED && graph[node.inputs[0]].dtype.is_float()
}

fn kind_of(graph: &Graph, node: &Node, kinds: &[Kind]) -> Kind {
    if !node.dtype.is_float() {
        return if node.dtype.is_bool() { Kind::Neutral } else { Kind::Exact };
    }
    if let Some(dtype) = node.half_product() {
        return Kind::Half(dtype);
    }
    if is_narrowed_input(graph, node) {
        return Kind::Half(graph[node.inputs[0]].dtype);
    }
    let first = || kinds[node.inputs[0]];
    let kind = match &node.op {
        Op::Constant(value) => return Kind::of_constant(value.get()),
        Op::Scalar(_) => return Kind::Large,
        op if op.is_view() => return first(),
        Op::Reduce(Reduction::Product, _) => return first().widened(),
        Op::Reduce(..) => {
            let is_local = graph[node.inputs[0]].len() <= MOST_LOCAL_TERMS * node.len();
            return if is_local { first() } else { first().widened() };
        }
        Op::Gather(_) | Op::Cast => first(),
        Op::Unary(Unary::Exp | Unary::Log | Unary::Recip) => first().widened(),
        Op::Unary(Unary::Call(name)) if !TAME_FUNCTIONS.contains(name) => first().widened(),
        Op::Unary(_) => first(),
        Op::Binary(_) | Op::Where | Op::Overlay(_) => combined(graph, node, kinds),
        _ => node.inputs.iter().fold(Kind::Exact, |kind, &input| kind.join(kinds[input])),
    };
    // Outside autocast, and in `full_precision`, the user has asked for `f32`.
    if node.dtype == DType::F32 && kind != Kind::Neutral { kind.widened() } else { kind }
}

/// The kind of a pointwise operation on several values.
fn combined(graph: &Graph, node: &Node, kinds: &[Kind]) -> Kind {
    let mut main = Kind::Neutral;
    let mut side = Kind::Neutral;
    for (place, &input) in node.inputs.iter().enumerate() {
        let is_divisor = node.op == Op::Binary(Binary::Div) && place == 1;
        let kind = match graph[input].constant() {
            Some(divisor) if is_divisor => Kind::of_constant(divisor.recip()),
            None if is_divisor => kinds[input].widened(),
            _ => kinds[input],
        };
        match broadcast_source(graph, input) {
            Some(source) if is_scale_or_shift(graph, node, source, kind) => side = side.join(kind),
            _ => main = main.join(kind),
        }
    }
    let is_power = match node.op {
        Op::Binary(Binary::Mul) => node.inputs[0] == node.inputs[1],
        Op::Binary(Binary::Call(_) | Binary::Rem) => true,
        _ => false,
    };
    match main {
        _ if is_power => main.join(side).widened(),
        Kind::Half(_) => main,
        _ => main.join(side),
    }
}

/// The smaller node that `id` is a broadcast of.
pub(super) fn broadcast_source(graph: &Graph, mut id: Id) -> Option<&Node> {
    while graph[id].op.is_view() {
        if graph[id].op == Op::Expand {
            return Some(&graph[graph[id].inputs[0]]);
        }
        id = graph[id].inputs[0];
    }
    None
}

/// Whether a broadcast operand leaves a half value half. PyTorch has biases, gains and a norm's
/// statistics inside its layers, where they promote nothing. Here they are separate operations.
fn is_scale_or_shift(graph: &Graph, node: &Node, source: &Node, kind: Kind) -> bool {
    match (kind, &node.op) {
        (Kind::Large, _) => false,
        (_, Op::Binary(Binary::Mul | Binary::Div)) => true,
        // Any other addend is no layer's bias. It may be the mean of the targets, such as 1013.25.
        (Kind::Exact, Op::Binary(Binary::Add)) => {
            let takes_bias = |&x: &Id| is_product(graph, x) || ends_norm(graph, x);
            varies_by_channel(source) && node.inputs.iter().any(takes_bias)
        }
        (Kind::Exact, _) => varies_by_channel(source),
        // The logarithm of a softmax ends with such a shift.
        _ => source.op != Op::Unary(Unary::Log),
    }
}
