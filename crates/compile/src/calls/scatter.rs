//! The kernels that combine values with a table at given indices, as the gradient of a gather does.

use burn_std::DType;

use super::sort::Sorting;
use super::{Call, Lines, Need, Operand, unrounded_type};
use crate::graph::{Graph, Id, Node, Op, Reduction};
use crate::passes::strided;
use crate::plan::{Argument, Lowering};
use crate::source::{Invocation, Parameter, literal, stored_type, with_defines};

const THREADS: usize = 256;
/// As `add_rows.cu` and `scatter.cu` have it.
const BLOCK_VALUES: usize = 4 * THREADS;
/// A block takes about a microsecond for each row that it adds. A padding token or a token type may
/// have thousands, so those are shared among blocks.
const MOST_ROWS_IN_TURN: i32 = 64;
const LEAST_FILLED: usize = 1 << 16;

/// The inputs are the table, the indices and the values. There is an index for each value, or one for
/// each position along the axis. A value whose index is out of range is dropped.
///
/// The table has the node's type, which is `f32` or an integer of at least 32 bits.
#[derive(Debug)]
pub(crate) struct Scatter {
    pub update: Reduction,
    pub axis: usize,
}

/// How the values that have equal indices are kept from racing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Method {
    /// A thread takes a whole line.
    Serial,
    /// A block takes one row, and searches the indices for equal ones.
    Rows,
    /// The updates are atomic, and have no fixed order.
    Atomic,
    /// The indices are sorted first, and a thread takes each run of equal ones.
    Sorted,
}

impl Call for Scatter {
    fn operands(&self, graph: &Graph, node: &Node) -> Vec<Operand> {
        let need = if self.takes_rows(graph, node) { Need::Rows } else { Need::Dense };
        // A small constant is stored by a kernel that runs anyway, which spares the launch that would fill it.
        let table = if node.len() >= LEAST_FILLED { Need::DenseOrConstant } else { Need::Dense };
        vec![
            Operand("table", table, node.dtype),
            Operand("indices", Need::Dense, graph[node.inputs[1]].dtype),
            Operand("values", need, unrounded_type(graph, node.inputs[2])),
        ]
    }

    /// It works in place, or on a copy if anything else needs the table as it was.
    fn lower(&self, lowering: &mut Lowering, id: Id) {
        let graph = lowering.graph;
        let [table, indices, values] = [0, 1, 2].map(|place| graph[id].inputs[place]);
        if may_overwrite_table(lowering, id) {
            lowering.overwrite(table, id);
        } else {
            lowering.launch(copy_table(graph, id), &[]);
        }

        let Lines { outer, len: rows, inner } = Lines::along(&graph[id].shape, self.axis);
        let count = graph[values].len() / (outer * inner);
        let lines = Lines { outer, len: count, inner };
        let shares_indices = graph[indices].len() == count;
        let method =
            self.method(graph[id].dtype, lines, shares_indices, lowering.options.deterministic);
        let mut defines = vec![
            ("INDEX", stored_type(graph[indices].dtype).into()),
            ("ELEMENT", stored_type(graph[values].dtype).into()),
        ];
        let view = strided(graph, values).expect("the values have been laid out");
        let pitch = if self.takes_rows(graph, &graph[id]) { view.strides[0] } else { inner };
        let mut operands = vec![
            Parameter::Node(id, 0),
            Parameter::Node(indices, 0),
            Parameter::Node(values, view.offset),
        ];
        let mut temporaries = Vec::new();
        let (source, blocks) = if method == Method::Rows {
            let group = if lowering.options.deterministic { i32::MAX } else { MOST_ROWS_IN_TURN };
            defines.push(("GROUP", group.to_string()));
            operands.extend([rows, inner, count, pitch].map(Parameter::int));
            (include_str!("add_rows.cu"), count * inner.div_ceil(BLOCK_VALUES))
        } else {
            let adds_floats = self.update == Reduction::Sum && graph[id].dtype.is_float();
            let has_packs =
                method == Method::Atomic && adds_floats && shares_indices && inner % 4 == 0;
            let lanes = if has_packs { 4 } else { 1 };
            defines.extend([
                ("LANES", lanes.to_string()),
                ("TABLE", stored_type(graph[id].dtype).into()),
                ("UPDATE", format!("Update::{:?}", self.update)),
                ("METHOD", format!("Method::{method:?}")),
                ("SHARES_INDICES", shares_indices.to_string()),
            ]);
            if method == Method::Sorted {
                let lines =
                    if shares_indices { Lines { outer: 1, inner: 1, ..lines } } else { lines };
                let order = lowering.temporary(graph[indices].len(), DType::I32);
                Sorting { lines, kept: count, descending: false }.launch(lowering, indices, order);
                temporaries.push(order);
                operands.push(Parameter::Temporary(0));
            } else {
                operands.push(Parameter::Value(Argument::Null));
            }
            operands.extend([outer, rows, count, inner, pitch].map(Parameter::int));
            let blocks = match method {
                Method::Serial => lines.count().div_ceil(THREADS),
                _ => graph[values].len().div_ceil(lanes * BLOCK_VALUES),
            };
            (include_str!("scatter.cu"), blocks)
        };
        let invocation = Invocation {
            label: format!("scatter {:?} of {lines} into {rows} rows", self.update),
            source: with_defines(&defines, source),
            blocks,
            threads: THREADS,
            shared_bytes: 0,
            operands,
        };
        lowering.launch(invocation, &temporaries);
    }
}

impl Scatter {
    /// Whether each index names a whole row. The values may then be a window of a wider matrix, as the
    /// gradient of a concatenation is, or one row that is repeated.
    fn takes_rows(&self, graph: &Graph, node: &Node) -> bool {
        let [indices, values] = [1, 2].map(|place| &graph[node.inputs[place]].shape);
        self.axis == 0 && indices.len() == 1 && values[1..] == node.shape[1..]
    }

    /// The `lines` are those of the values.
    fn method(
        &self,
        dtype: DType,
        lines: Lines,
        shares_indices: bool,
        deterministic: bool,
    ) -> Method {
        /// Each update of a line waits for the one before it.
        const MOST_SERIAL: usize = 32;
        // The search compares every pair of indices, which only wide rows make up for.
        let most_searched = match deterministic {
            true if lines.inner >= 32 => 1 << 15,
            _ => (32 * lines.inner).clamp(1 << 12, 1 << 15),
        };
        let adds_rows =
            self.update == Reduction::Sum && dtype.is_float() && shares_indices && lines.outer == 1;
        // No instruction multiplies atomically, and retrying takes quadratic time for equal indices.
        let needs_order = self.update == Reduction::Product || (deterministic && dtype.is_float());
        if adds_rows && lines.len <= most_searched {
            Method::Rows
        } else if lines.len <= MOST_SERIAL {
            Method::Serial
        } else if needs_order {
            Method::Sorted
        } else {
            Method::Atomic
        }
    }
}

/// Whether the table is the plan's own memory, and only this node reads it.
fn may_overwrite_table(lowering: &Lowering, id: Id) -> bool {
    let graph = lowering.graph;
    let table = graph[id].inputs[0];
    let base = graph.base(table);
    let has_one_user = |node: Id| {
        lowering.users[node].len() == 1 && graph.outputs.iter().all(|output| output.0 != node)
    };
    let mut views = std::iter::successors(Some(table), |&node| {
        graph[node].op.is_view().then(|| graph[node].inputs[0])
    });
    let op = &graph[base].op;
    (matches!(op, Op::Store | Op::AddRows) || op.as_fused::<Scatter>().is_some())
        && views.all(has_one_user)
        && graph[id].inputs[1..].iter().all(|&other| graph.base(other) != base)
}

/// Starts the result as a copy of the table, or fills it if the table is a constant.
fn copy_table(graph: &Graph, id: Id) -> Invocation {
    let (table, len) = (graph[id].inputs[0], graph[id].len());
    let constant = graph[table].constant();
    let mut defines = vec![("TABLE", stored_type(graph[id].dtype).into())];
    defines.extend(constant.map(|value| ("CONSTANT", literal(value, graph[id].dtype))));
    let from = constant.map_or(Parameter::Node(table, 0), |_| Parameter::Value(Argument::Null));
    Invocation {
        label: format!("{} {len}", if constant.is_some() { "fill" } else { "copy" }),
        source: with_defines(&defines, include_str!("copy_table.cu")),
        blocks: len.div_ceil(4 * THREADS),
        threads: THREADS,
        shared_bytes: 0,
        operands: vec![from, Parameter::Node(id, 0), Parameter::int(len)],
    }
}
