//! Small patterns that the builder and the passes match. Each looks at operations and constants only.

use super::{Binary, Graph, Id, Op, Reduction, Unary};

/// `max(value, floor)`.
pub(crate) struct Floored {
    pub value: Id,
    pub floor: f64,
    /// The comparison with the floor, if it is spelled as a mask. Autodiff then uses that again.
    pub is_below: Option<Id>,
}

impl Graph {
    /// For each node, whether it is read exactly once, by another node.
    pub(crate) fn has_one_use(&self) -> Vec<bool> {
        let mut uses = vec![0; self.nodes.len()];
        for &input in self.nodes.iter().flat_map(|node| &node.inputs) {
            uses[input] += 1;
        }
        uses.into_iter()
            .zip(self.is_output())
            .map(|(uses, is_output)| uses == 1 && !is_output)
            .collect()
    }

    /// The operand of this function.
    pub(crate) fn operand(&self, id: Id, function: Unary) -> Option<Id> {
        (self[id].op == Op::Unary(function)).then(|| self[id].inputs[0])
    }

    /// The operands of this function.
    pub(crate) fn operands(&self, id: Id, function: Binary) -> Option<[Id; 2]> {
        (self[id].op == Op::Binary(function)).then(|| [0, 1].map(|side| self[id].inputs[side]))
    }

    /// The other operand of a commutative function, if one is `known` or a broadcast of it.
    pub(crate) fn other_operand(&self, id: Id, function: Binary, known: Id) -> Option<Id> {
        match self.operands(id, function)? {
            [a, b] if self.unexpanded(b) == known => Some(a),
            [a, b] if self.unexpanded(a) == known => Some(b),
            _ => None,
        }
    }

    /// The first operand, if the second is this constant in `f32`.
    pub(crate) fn beside_constant(&self, id: Id, function: Binary, constant: f64) -> Option<Id> {
        let [x, other] = self.operands(id, function)?;
        (self[other].constant()? as f32 == constant as f32).then_some(x)
    }

    /// The `x` of `x · x`.
    pub(crate) fn squared(&self, id: Id) -> Option<Id> {
        let [a, b] = self.operands(id, Binary::Mul)?;
        (a == b).then_some(a)
    }

    /// The dividend and the divisor without its broadcast, of `a / b` or of `a · (1 / b)`.
    pub(crate) fn quotient(&self, id: Id) -> Option<[Id; 2]> {
        if let Some([a, b]) = self.operands(id, Binary::Div) {
            return Some([a, self.unexpanded(b)]);
        }
        let [a, inverse] = self.operands(id, Binary::Mul)?;
        Some([a, self.operand(self.unexpanded(inverse), Unary::Recip)?])
    }

    /// The operand of this reduction along exactly these axes.
    pub(crate) fn reduced(&self, id: Id, reduction: Reduction, axes: &[usize]) -> Option<Id> {
        let Op::Reduce(own, own_axes) = &self[id].op else { return None };
        (*own == reduction && own_axes == axes).then(|| self[id].inputs[0])
    }

    /// The mask and the value of `mask_fill(value, mask, 0)`.
    pub(crate) fn zeroed(&self, id: Id) -> Option<[Id; 2]> {
        let (Op::Where, &[mask, fill, value]) = (&self[id].op, &self[id].inputs[..]) else {
            return None;
        };
        (self[fill].constant()? == 0.0).then_some([mask, value])
    }

    /// The value under a cast from one float type to another, or else `id`.
    pub(crate) fn unrounded(&self, id: Id) -> Id {
        match (&self[id].op, &self[id].inputs[..]) {
            (Op::Cast, &[x]) if self[id].dtype.is_float() && self[x].dtype.is_float() => x,
            _ => id,
        }
    }

    /// Matches `clamp_min`, which Burn spells as a comparison and a mask under autodiff.
    pub(crate) fn floored(&self, id: Id) -> Option<Floored> {
        if let Some([value, floor]) = self.operands(id, Binary::Max) {
            return Some(Floored { value, floor: self[floor].constant()?, is_below: None });
        }
        let (Op::Where, &[is_below, floor, value]) = (&self[id].op, &self[id].inputs[..]) else {
            return None;
        };
        let floor = self[floor].constant()?;
        let [tested, bound] = self.operands(is_below, Binary::Less)?;
        let bound = self[self.unrounded(self.unexpanded(bound))].constant()?;
        let is_clamp = bound == floor && (tested == value || self.unrounded(tested) == value);
        is_clamp.then_some(Floored { value, floor, is_below: Some(is_below) })
    }

    /// The `x` and the shift, without its broadcast, of `exp(x − shift)`.
    pub(crate) fn shifted_exponential(&self, id: Id) -> Option<[Id; 2]> {
        let [x, shift] = self.operands(self.operand(id, Unary::Exp)?, Binary::Sub)?;
        Some([x, self.unexpanded(shift)])
    }
}
