//! The kernel that writes a matrix in FP8, for `passes::fp8`.

use burn_std::DType;

use super::matmul::copy_for;
use super::{Call, Need, Operand};
use crate::graph::{Fp8, Graph, Id, Node};
use crate::plan::{Argument, Lowering};
use crate::source::{Invocation, Parameter, with_defines};

/// The names under which a product finds the scale, and the matrix in both orientations.
pub(super) const SCALE: &str = "FP8 scale";
pub(super) const COPIES: [&str; 2] = ["FP8 copy", "transposed FP8 copy"];

/// As `quantize.cu` has them.
const THREADS: usize = 256;
const TILE: usize = 128;

/// Only matrix products read the result, and they treat it as a matrix of their own type.
#[derive(Debug)]
pub(crate) struct Quantize(pub Fp8);

impl Call for Quantize {
    fn operands(&self, _: &Graph, node: &Node) -> Vec<Operand> {
        vec![
            Operand("matrix", Need::Dense, node.dtype),
            Operand("largest", Need::Dense, DType::F32),
        ]
    }

    fn lower(&self, lowering: &mut Lowering, id: Id) {
        let graph = lowering.graph;
        // A copy that no product reads isn't written.
        let mut wanted = [false; 2];
        let mut views = vec![id];
        while let Some(view) = views.pop() {
            for &user in &lowering.users[view] {
                if graph[user].op.is_view() {
                    views.push(user);
                } else {
                    let sides = (0..2).filter(|&side| graph[user].inputs[side] == view);
                    sides.for_each(|side| wanted[copy_for(graph, user, side)] = true);
                }
            }
        }
        let scale = lowering.temporary(1, DType::F32);
        let copies = wanted.map(|is_wanted| {
            lowering.temporary(usize::from(is_wanted) * graph[id].len(), DType::U8)
        });
        lowering.launch(invocation(graph, id, self.0, wanted), &[scale, copies[0], copies[1]]);
        let named = [(SCALE, scale), (COPIES[0], copies[0]), (COPIES[1], copies[1])];
        lowering.companions.extend(named.map(|(name, buffer)| ((name, id), buffer)));
    }
}

/// The temporaries are the scale and the two copies.
fn invocation(graph: &Graph, id: Id, format: Fp8, wanted: [bool; 2]) -> Invocation {
    let node = &graph[id];
    let [rows, columns] = [node.shape[0], node.shape[1]];
    let name = match format {
        Fp8::E4M3 => "e4m3",
        Fp8::E5M2 => "e5m2",
    };
    let inputs = node.inputs.iter().map(|&input| Parameter::Node(input, 0));
    let copies = [0, 1].map(|copy| match wanted[copy] {
        true => Parameter::Temporary(1 + copy),
        false => Parameter::Value(Argument::Null),
    });
    let sizes = [rows, columns].map(Parameter::int);
    Invocation {
        label: format!("quantize {rows}×{columns} to {name}"),
        source: with_defines(&[("FORMAT", name.into())], include_str!("quantize.cu")),
        blocks: rows.div_ceil(TILE) * columns.div_ceil(TILE),
        threads: THREADS,
        shared_bytes: 0,
        operands: inputs.chain([Parameter::Temporary(0)]).chain(copies).chain(sizes).collect(),
    }
}
