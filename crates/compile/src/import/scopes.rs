//! Follows autocast's scopes through a trace, and gives each product its type.
//!
//! A product in the forward pass takes the type of its scope. Burn's backward pass runs in no scope of
//! its own, so a product there takes the type of the forward product that it is a gradient of. It is
//! recognized by its operands: the gradients of `A · B` are `G · Bᵀ` and `Aᵀ · G`.

use std::borrow::Cow;
use std::collections::BTreeMap;

use burn_ir::{
    BaseOperationIr as Base, FloatOperationIr, IrVisitorMut, ModuleOperationIr as Layer,
    OperationIr, TensorId, TensorIr,
};
use burn_std::DType;

use crate::HashMap;
use crate::graph::is_half;

const ENTRIES: [(&str, DType); 3] = [
    ("nilas_autocast_f16", DType::F16),
    ("nilas_autocast_bf16", DType::BF16),
    ("nilas_autocast_f32", DType::F32),
];

/// The name of the custom operation that ends the innermost scope.
pub const SCOPE_EXIT: &str = "nilas_autocast_end";

/// The name of the custom operation that begins a scope whose `f32` products compute in this type.
pub fn scope_entry(products: DType) -> &'static str {
    let products = if is_half(products) { products } else { DType::F32 };
    ENTRIES.iter().find(|entry| entry.1 == products).expect("each type has a name").0
}

/// What autocast knows at one point of a step. It is handed on across graph breaks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct AutocastState {
    /// The open scopes, from the outermost.
    scopes: Vec<Scope>,
    /// Whether a backward pass has begun outside all scopes.
    is_backward_outside: bool,
    /// Whether any scope so far had a half type.
    is_mixed: bool,
    /// How each tensor has been used in products.
    pub factors: BTreeMap<TensorId, Vec<Factor>>,
    /// The tensors that are `f32` to Burn, but whose memory holds this half type.
    pub narrowed: BTreeMap<TensorId, DType>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Scope {
    products: DType,
    /// Whether a backward pass may have begun in it.
    is_backward: bool,
}

/// One use of a tensor in a product of this type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Factor {
    role: Role,
    dtype: DType,
}

/// A gradient uses a tensor on the same side as the forward product did, but transposed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Role {
    side: Side,
    is_transposed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Side {
    Left,
    Right,
    Convolution,
}

/// How to import one operation.
#[derive(Clone, Copy)]
pub(super) struct Precision {
    /// The half type of its result, if it is a product that autocast narrows.
    product: Option<DType>,
    /// Whether the autocast pass may choose the types of its other results.
    pub is_mixed: bool,
}

/// For each view, the tensor under it, and whether the view swaps that tensor's last two axes.
#[derive(Default)]
struct Views(HashMap<TensorId, (TensorId, bool)>);

impl AutocastState {
    /// Forgets the open scopes and the latest backward pass, as a new step begins.
    pub fn leave_scopes(&mut self) {
        self.is_backward_outside = false;
        self.scopes.clear();
    }

    /// Whether the step has used mixed precision so far.
    pub fn is_mixed(&self) -> bool {
        self.is_mixed
    }

    /// Whether no scope is open.
    pub fn is_outside_scopes(&self) -> bool {
        self.scopes.is_empty()
    }

    /// A copy that knows of no tensor.
    pub fn without_tensors(&self) -> Self {
        let Self { ref scopes, is_backward_outside, is_mixed, .. } = *self;
        Self { scopes: scopes.clone(), is_backward_outside, is_mixed, ..Self::default() }
    }

    /// Moves on to the end of the operations. It gives `None` for each that is a scope's marker.
    pub(super) fn follow(&mut self, operations: &[OperationIr]) -> Vec<Option<Precision>> {
        let mut views = Views::default();
        let mut found: Vec<Option<Precision>> = Vec::with_capacity(operations.len());
        // The latest product's place, its left operand, and the types of its forward products.
        let mut previous: Option<(usize, TensorId, Vec<DType>)> = None;
        for (place, operation) in operations.iter().enumerate() {
            if self.follow_marker(operation) {
                found.push(None);
                continue;
            }
            views.add(operation);
            let outside = Scope { products: DType::F32, is_backward: self.is_backward_outside };
            let scope = self.scopes.last().copied().unwrap_or(outside);
            let is_mixed = is_half(scope.products)
                || (self.is_mixed && self.scopes.is_empty() && scope.is_backward);
            let Some(operands) = views.operands(operation) else {
                found.push(Some(Precision { product: None, is_mixed }));
                continue;
            };

            let mut types = Vec::new();
            if scope.is_backward {
                for (tensor, role) in &operands {
                    types = common(types, &self.forward_types(tensor, *role));
                }
            }
            // The two gradients of a matrix product follow each other and share `G`. Together they
            // tell which product is meant, if one of its factors was also used in another scope.
            if let Some((earlier, gradient, earlier_types)) = previous.take()
                && scope.is_backward
                && operands.get(1).is_some_and(|right| right.0 == gradient)
            {
                let agreed = common(earlier_types.clone(), &types);
                found[earlier] = Some(Precision { product: half_type(&agreed, scope), is_mixed });
                types = common(types, &earlier_types);
            }
            let product = half_type(&types, scope);
            found.push(Some(Precision { product, is_mixed }));

            if types.is_empty() || !self.scopes.is_empty() {
                for &(tensor, role) in &operands {
                    self.add_factor(tensor, Factor { role, dtype: product.unwrap_or(DType::F32) });
                }
            }
            if scope.is_backward && operands.first().is_some_and(|left| left.1.side == Side::Left) {
                previous = Some((place, operands[0].0, types));
            }
        }

        // After a graph break, each view is a tensor of its own.
        for (&view, &(base, is_swapped)) in &views.0 {
            for mut factor in self.factors.get(&base).cloned().unwrap_or_default() {
                factor.role.is_transposed ^= is_swapped && factor.role.side != Side::Convolution;
                self.add_factor(view, factor);
            }
        }
        found
    }

    /// Returns whether the operation is a scope's marker.
    fn follow_marker(&mut self, operation: &OperationIr) -> bool {
        match operation {
            OperationIr::Custom(custom) if custom.id == SCOPE_EXIT => {
                self.scopes.pop();
                return true;
            }
            OperationIr::Custom(custom) => {
                if let Some(&(_, products)) = ENTRIES.iter().find(|entry| entry.0 == custom.id) {
                    self.scopes.push(Scope { products, is_backward: false });
                    self.is_mixed |= is_half(products);
                    return true;
                }
            }
            // Burn begins each backward pass with ones in the shape of the loss. Other ones, as of an
            // identity matrix, must not let a product in `full_precision` pass for a gradient.
            OperationIr::BaseFloat(Base::Ones(ones)) => match self.scopes.last_mut() {
                Some(scope) => {
                    scope.is_backward |=
                        is_half(scope.products) || ones.out.shape.num_elements() == 1;
                }
                None => self.is_backward_outside = true,
            },
            _ => {}
        }
        false
    }

    fn add_factor(&mut self, tensor: TensorId, factor: Factor) {
        let known = self.factors.entry(tensor).or_default();
        if !known.contains(&factor) {
            known.push(factor);
        }
    }

    /// The types of the products whose gradient would use `tensor` in this role.
    fn forward_types(&self, tensor: &TensorId, role: Role) -> Vec<DType> {
        let forward = Role { is_transposed: !role.is_transposed, ..role };
        let factors = self.factors.get(tensor).into_iter().flatten();
        factors.filter(|factor| factor.role == forward).map(|factor| factor.dtype).collect()
    }
}

/// Keeps those of the `own` types that the `others` confirm. An empty list means that nothing is known.
fn common(mut own: Vec<DType>, others: &[DType]) -> Vec<DType> {
    if own.is_empty() {
        return others.to_vec();
    }
    if own.iter().any(|dtype| others.contains(dtype)) {
        own.retain(|dtype| others.contains(dtype));
    }
    own
}

/// A gradient stays `f32` if it may belong to forward products of several types.
fn half_type(forward_types: &[DType], scope: Scope) -> Option<DType> {
    let dtype = match *forward_types {
        [] => scope.products,
        [only] => only,
        _ => DType::F32,
    };
    Some(dtype).filter(|&dtype| is_half(dtype))
}

impl Views {
    fn base(&self, tensor: TensorId) -> (TensorId, bool) {
        self.0.get(&tensor).copied().unwrap_or((tensor, false))
    }

    fn add(&mut self, operation: &OperationIr) {
        let OperationIr::BaseFloat(operation) = operation else { return };
        let (input, view, swaps) = match operation {
            Base::Reshape(op) | Base::Expand(op) => (&op.input, &op.out, false),
            Base::Slice(op) => (&op.tensor, &op.out, false),
            Base::SwapDims(op) => {
                let swaps = op.dim1 != op.dim2 && op.dim1.min(op.dim2) + 2 == op.out.shape.len();
                (&op.input, &op.out, swaps)
            }
            _ => return,
        };
        let (base, is_swapped) = self.base(input.id);
        self.0.insert(view.id, (base, is_swapped != swaps));
    }

    /// The tensors under a product's operands, with their roles. `None` unless it is an `f32` product.
    fn operands(&self, operation: &OperationIr) -> Option<Vec<(TensorId, Role)>> {
        if operation.outputs().next()?.dtype != DType::F32 {
            return None;
        }
        let is_transposed = match operation {
            OperationIr::Float(_, FloatOperationIr::Matmul(op)) => {
                let sides = [(&op.lhs, Side::Left), (&op.rhs, Side::Right)];
                return Some(Vec::from(sides.map(|(tensor, side)| {
                    let (base, is_transposed) = self.base(tensor.id);
                    (base, Role { side, is_transposed })
                })));
            }
            // Under autodiff, attention comes as matrix products, so this one has no gradient.
            OperationIr::Module(Layer::Attention(_)) => return Some(Vec::new()),
            OperationIr::Module(layer) => is_transposed_convolution(layer)?,
            _ => return None,
        };
        let role = Role { side: Side::Convolution, is_transposed };
        Some(operation.inputs().map(|tensor| (self.base(tensor.id).0, role)).collect())
    }
}

/// A convolution's gradients count as transposed convolutions, and the other way round. A linear layer
/// counts as a convolution. It gives `None` for any other layer.
fn is_transposed_convolution(layer: &Layer) -> Option<bool> {
    match layer {
        Layer::Conv1d(_)
        | Layer::Conv2d(_)
        | Layer::Conv3d(_)
        | Layer::DeformableConv2d(_)
        | Layer::Linear(_)
        | Layer::ConvTranspose1dWeightBackward(_)
        | Layer::ConvTranspose2dWeightBackward(_)
        | Layer::ConvTranspose3dWeightBackward(_) => Some(false),
        Layer::ConvTranspose1d(_)
        | Layer::ConvTranspose2d(_)
        | Layer::ConvTranspose3d(_)
        | Layer::DeformableConv2dBackward(_)
        | Layer::LinearXBackward(_)
        | Layer::LinearWeightBackward(_)
        | Layer::Conv1dXBackward(_)
        | Layer::Conv2dXBackward(_)
        | Layer::Conv3dXBackward(_)
        | Layer::Conv1dWeightBackward(_)
        | Layer::Conv2dWeightBackward(_)
        | Layer::Conv3dWeightBackward(_) => Some(true),
        _ => None,
    }
}

impl Precision {
    /// The operation, with a half type for its result if it is a product that autocast narrows.
    pub fn apply(self, operation: &OperationIr) -> Cow<'_, OperationIr> {
        struct Retype(TensorId, DType);
        impl IrVisitorMut for Retype {
            fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
                if tensor.id == self.0 {
                    tensor.dtype = self.1;
                }
            }
        }
        let mut operation = Cow::Borrowed(operation);
        let result = operation.outputs().next().map(|tensor| tensor.id);
        if let (Some(result), Some(dtype)) = (result, self.product) {
            operation.to_mut().visit_mut(&mut Retype(result, dtype));
        }
        operation
    }
}
