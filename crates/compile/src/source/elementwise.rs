//! Writes a graph of pointwise operations as a function of single values, for a handwritten kernel to call.

use super::emitter::Value;
use super::expression::{binary, unary};
use super::{computed_type, converted, literal, stored_type};
use crate::graph::{Graph, Op, is_half};

impl Graph {
    /// Returns the CUDA function `elementwise(inputs, scalars, outputs)`, whose parameters are arrays of
    /// floats. Returns `None` if an output depends on any position but its own.
    pub fn elementwise_source(&self) -> Option<String> {
        let mut body = String::new();
        for (id, node) in self.nodes.iter().enumerate() {
            let input = |place: usize| Value::fixed(format!("v{}", node.inputs[place]));
            let value = match &node.op {
                Op::Input(number) => format!("inputs[{number}]"),
                Op::Scalar(number) => format!("scalars[{number}]"),
                Op::Constant(number) => literal(number.get(), node.dtype),
                Op::Unary(function) => unary(*function, &input(0)),
                Op::Binary(function) => binary(*function, &input(0), &input(1)),
                Op::Where => format!("{} ? {} : {}", input(0), input(1), input(2)),
                Op::Cast if is_half(node.dtype) => {
                    format!("rounded<{}>({})", stored_type(node.dtype), input(0))
                }
                Op::Cast => converted(&input(0).text, self[node.inputs[0]].dtype, node.dtype),
                Op::Reshape => input(0).text,
                Op::Expand if self[node.inputs[0]].len() == 1 => input(0).text,
                _ => return None,
            };
            body += &format!("const {} v{id} = {value};\n", computed_type(node.dtype));
        }
        for (number, (id, _)) in self.outputs.iter().enumerate() {
            body += &format!("outputs[{number}] = v{id};\n");
        }
        let parameters = "const float* inputs, const float* scalars, float* outputs";
        Some(format!("INLINE void elementwise({parameters}) {{\n{body}}}\n"))
    }
}
