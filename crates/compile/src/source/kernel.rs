//! Writes a kernel for a group of stores and reductions.
//!
//! A block goes down its rows. For each it runs the members phase by phase, and reduces along the row
//! after each phase. Column reductions add up in registers, and leave one row for the block.

use std::fmt::Write;

use crate::HashMap;

use super::emitter::{BLOCK, Emitter, LANE, PACK, ROW, Value, Varies};
use super::expression::Evaluator;
use super::geometry::Geometry;
use super::{Invocation, computed_type};
use crate::graph::{Graph, Id, Op, Reduction};
use crate::index::{Index, unflatten};
use crate::plan::{Kernel, Kind};

const BY_ROW: Varies = Varies { row: true, column: false, lane: false };
const BY_PACK: Varies = Varies { row: true, column: true, lane: false };

/// `in_place` is a store, and the node whose memory it overwrites.
pub(super) fn write(
    graph: &Graph,
    kernel: &Kernel,
    is_stored: &[bool],
    in_place: Option<[Id; 2]>,
    has_dynamic_sizes: bool,
) -> Invocation {
    let geometry = Geometry::of(graph, kernel, has_dynamic_sizes);
    // With a variable for the block, what is the same for all its rows is computed once.
    let has_whole_blocks = geometry.rows.is_multiple_of(geometry.block_rows) && !has_dynamic_sizes;
    let row = match has_whole_blocks {
        true => Index::variable(BLOCK, geometry.rows / geometry.block_rows)
            .times(geometry.block_rows as i64)
            .plus(&Index::variable(ROW, geometry.block_rows)),
        false => Index::variable(ROW, geometry.rows),
    };
    let column = Index::variable(PACK, geometry.packs()).times(geometry.lanes as i64);
    let first_element = row.times(geometry.width as i64).plus(&column);
    let mut emitter = Emitter::new(geometry, has_dynamic_sizes);
    if let Some(nodes) = in_place {
        emitter.share_pointer(nodes, graph[nodes[0]].dtype);
    }
    let evaluator = Evaluator {
        graph,
        emitter,
        members: kernel.members.iter().map(|member| (member.node, None)).collect(),
        element: first_element.plus(&Index::variable(LANE, geometry.lanes)),
        is_stored,
        known: HashMap::default(),
    };
    let mut writer = Writer { evaluator, row, first_element, after_rows: String::new() };
    let phases = kernel.members.iter().map(|member| member.phase).max().unwrap_or(0);
    for phase in 0..=phases {
        let members = kernel.members.iter().filter(|member| member.phase == phase);
        writer.phase(members.map(|member| (member.node, member.kind)));
    }
    // Barriers keep rows from overlapping, and sums of both kinds leave no registers for that.
    let may_unroll =
        kernel.count(Kind::RowReduction) == 0 || (geometry.across <= 32 && kernel.chunk.is_none());
    let source = writer.source(has_whole_blocks, may_unroll);
    let emitter = writer.evaluator.emitter;
    let stores =
        kernel.members.iter().filter(|member| member.kind == Kind::Store && is_stored[member.node]);
    let label = format!(
        "fused {}×{}: {} stores, {} row and {} column reductions",
        geometry.rows,
        geometry.width,
        stores.count(),
        kernel.count(Kind::RowReduction),
        kernel.count(Kind::ColumnReduction)
    );
    let threads = geometry.across * geometry.down;
    Invocation {
        label,
        source,
        blocks: geometry.blocks(),
        threads,
        shared_bytes: 0,
        operands: emitter.operands,
    }
}

struct Writer<'a> {
    evaluator: Evaluator<'a>,
    row: Index,
    /// The number of the element in the thread's first lane.
    first_element: Index,
    after_rows: String,
}

impl Writer<'_> {
    fn emitter(&mut self) -> &mut Emitter {
        &mut self.evaluator.emitter
    }

    /// `None` if only this kernel needs the node.
    fn target(&mut self, id: Id) -> Option<String> {
        let dtype = self.evaluator.graph[id].dtype;
        self.evaluator.is_stored[id].then(|| self.emitter().pointer(id, dtype, true))
    }

    fn phase(&mut self, members: impl Iterator<Item = (Id, Kind)>) {
        let mut row_reductions = Vec::new();
        for (id, kind) in members {
            match kind {
                Kind::Store => self.store(id),
                Kind::RowStore => {
                    let value = self.evaluator.store_value(id, &self.row);
                    self.finish_row(id, value);
                }
                Kind::RowReduction => row_reductions.push((id, self.accumulate_row(id))),
                Kind::ColumnReduction => self.reduce_columns(id),
            }
        }
        if self.emitter().geometry.loops {
            self.evaluator.known.retain(|(_, _, guard), value| {
                !value.varies.column && guard.as_ref().is_none_or(|guard| !guard.varies.column)
            });
            let emitter = self.emitter();
            let body = emitter.end_pack_loop();
            emitter.statement(
                BY_ROW,
                &format!(
                    "UNROLL(4) for (int pack = across; pack < packs; pack += ACROSS) {{\n{body}}}"
                ),
            );
        }
        for (id, sum) in row_reductions {
            let (combine, _, kind) = self.reduction(id);
            if self.is_of_deviations(id) {
                let text = format!(
                    "__shared__ float of_means_{sum}[2][ACROSS * DOWN / 32];\n\
                     {sum} = recentered({sum}, {sum}_count, {sum}_mean, reduce_row<ACROSS>(\
                     {sum}_mean * ({sum}_count / (packs * LANES)), Sum(), of_means_{sum}[turn % 2]));"
                );
                self.emitter().statement(BY_ROW, &text);
            }
            let text = format!(
                "__shared__ {kind} of_warps_{sum}[2][ACROSS * DOWN / 32];\n\
                 {sum} = reduce_row<ACROSS>({sum}, {combine}, of_warps_{sum}[turn % 2]);"
            );
            self.emitter().statement(BY_ROW, &text);
            self.finish_row(id, Value { text: sum, varies: BY_ROW });
        }
    }

    fn store(&mut self, id: Id) {
        let Some(target) = self.target(id) else { return };
        let Evaluator { graph, element, .. } = &self.evaluator;
        let node = &graph[id];
        let position = unflatten(element, &node.shape);
        let kind = computed_type(node.dtype);
        let value = self.evaluator.value(node.inputs[0], position, &None);
        let emitter = &mut self.evaluator.emitter;
        let at = emitter.index(&self.first_element);
        let text = format!(
            "if (is_row && is_pack) {{ {kind} all[LANES]; EACH(e, LANES) all[e] = {value}; save({target} + {at}, all); }}"
        );
        emitter.statement(BY_PACK, &text);
    }

    fn finish_row(&mut self, id: Id, value: Value) {
        if let Some(target) = self.target(id) {
            let at = self.evaluator.emitter.index(&self.row);
            self.emitter().statement(
                BY_ROW,
                &format!("if (is_row && across == 0) narrow({target}[{at}], {value});"),
            );
        }
        self.evaluator.members.insert(id, Some(value));
    }

    /// A thread then keeps a count and a mean too, and recenters its result before that is summed.
    fn is_of_deviations(&self, id: Id) -> bool {
        matches!(self.evaluator.graph[id].op, Op::Reduce(Reduction::SquaredDeviations, _))
    }

    /// The thread's element of a reduction's operand.
    fn element_of_operand(&mut self, id: Id) -> Value {
        let graph = self.evaluator.graph;
        let operand = graph[id].inputs[0];
        let position = unflatten(&self.evaluator.element, &graph[operand].shape);
        self.evaluator.value(operand, position, &None)
    }

    /// Its functor, its identity and its type.
    fn reduction(&mut self, id: Id) -> (&'static str, String, &'static str) {
        let node = &self.evaluator.graph[id];
        let Op::Reduce(reduction, _) = node.op else { unreachable!("the member is a reduction") };
        let combine = match reduction {
            Reduction::Sum | Reduction::SquaredDeviations => "Sum()",
            Reduction::Product => "Product()",
            Reduction::Max => "Max()",
            Reduction::Min => "Min()",
        };
        let dtype = node.dtype;
        (combine, self.emitter().constant(reduction.identity(), dtype), computed_type(dtype))
    }

    /// What takes in the thread's element of a reduction's operand, given the result so far.
    fn update(&mut self, id: Id) -> impl Fn(&str) -> String + use<> {
        let (combine, ..) = self.reduction(id);
        let graph = self.evaluator.graph;
        let operand = graph[id].inputs[0];
        let position = unflatten(&self.evaluator.element, &graph[operand].shape);
        let is_sum = matches!(graph[id].op, Op::Reduce(Reduction::Sum, _));
        let term = match is_sum.then(|| self.evaluator.factors(operand, &position, &None)).flatten()
        {
            Some([a, b]) => format!("fmaf({a}, {b},"),
            None => format!("{combine}({},", self.element_of_operand(id)),
        };
        move |sum| format!("{sum} = {term} {sum});")
    }

    /// Returns the variable with the thread's part of the result.
    fn accumulate_row(&mut self, id: Id) -> String {
        if self.is_of_deviations(id) {
            return self.accumulate_row_deviations(id);
        }
        let (_, identity, kind) = self.reduction(id);
        let update = self.update(id);
        let emitter = self.emitter();
        let sum = emitter.fresh_name();
        emitter.statement(BY_ROW, &format!("{kind} {sum} = {identity};"));
        emitter.statement(BY_PACK, &format!("if (is_pack) EACH(e, LANES) {}", update(&sum)));
        sum
    }

    fn accumulate_row_deviations(&mut self, id: Id) -> String {
        let x = self.element_of_operand(id);
        let emitter = self.emitter();
        let sum = emitter.fresh_name();
        emitter.statement(BY_ROW, &format!("float {sum} = 0, {sum}_count = 0, {sum}_mean = 0;"));
        let update = format!("add_deviation({sum}_mean, {sum}, {x}, {sum}_count += 1);");
        emitter.statement(BY_PACK, &format!("if (is_pack) EACH(e, LANES) {update}"));
        sum
    }

    /// Returns the variable with the thread's part of each of its columns' results.
    fn accumulate_columns(&mut self, id: Id) -> String {
        if self.is_of_deviations(id) {
            return self.accumulate_column_deviations(id);
        }
        let (_, identity, kind) = self.reduction(id);
        let update = self.update(id);
        let emitter = self.emitter();
        let sum = emitter.fresh_name();
        emitter.statement(
            Varies::default(),
            &format!("{kind} {sum}[LANES]; EACH(e, LANES) {sum}[e] = {identity};"),
        );
        emitter.statement(
            BY_PACK,
            &format!("if (is_row) EACH(e, LANES) {}", update(&format!("{sum}[e]"))),
        );
        sum
    }

    fn accumulate_column_deviations(&mut self, id: Id) -> String {
        let x = self.element_of_operand(id);
        let emitter = self.emitter();
        let sum = emitter.fresh_name();
        emitter.statement(
            Varies::default(),
            &format!("float {sum}[LANES] = {{}}, {sum}_count = 0, {sum}_mean[LANES] = {{}};"),
        );
        let update = format!("add_deviation({sum}_mean[e], {sum}[e], {x}, {sum}_count);");
        emitter.statement(
            BY_PACK,
            &format!("if (is_row) {{ {sum}_count += 1; EACH(e, LANES) {update} }}"),
        );
        let _ = writeln!(
            self.after_rows,
            "recenter_columns<ACROSS, DOWN>({sum}, {sum}_count, {sum}_mean, block_rows);"
        );
        sum
    }

    fn reduce_columns(&mut self, id: Id) {
        let Some(target) = self.target(id) else { return };
        let (combine, ..) = self.reduction(id);
        let sum = self.accumulate_columns(id);
        let _ = writeln!(
            self.after_rows,
            "reduce_columns<ACROSS, DOWN>({sum}, {combine}, {target} + block * packs * LANES, tile * ACROSS * LANES, packs * LANES);"
        );
    }

    fn source(&mut self, has_whole_blocks: bool, may_unroll: bool) -> String {
        let emitter = &mut self.evaluator.emitter;
        let geometry @ Geometry { lanes, across, down, .. } = emitter.geometry;
        let sizes = [geometry.rows, geometry.packs(), geometry.tiles(), geometry.block_rows];
        let [rows, packs, tiles, block_rows] = sizes.map(|size| emitter.size(size as i64));
        let row = match has_whole_blocks {
            true => "const bool is_row = block_rows % DOWN == 0 || local < block_rows;\nconst int row = is_row ? local : 0;".into(),
            false => format!(
                "const bool is_row = local < block_rows && block * block_rows + local < {rows};\n\
                 const int row = is_row ? block * block_rows + local : 0;"
            ),
        };
        let pack = match geometry.loops {
            true => "const bool is_pack = true;",
            false => {
                "const bool is_pack = packs % ACROSS == 0 || tile * ACROSS + across < packs;\n\
                 const int pack = is_pack ? tile * ACROSS + across : 0;"
            }
        };
        let unroll = match emitter.for_row.lines().count() {
            _ if !may_unroll => 1,
            ..40 => 4,
            40..80 => 2,
            _ => 1,
        };
        // Rows that go one by one would otherwise each wait for the memory.
        let prefetches = match unroll == 1 && has_whole_blocks && geometry.block_rows > down {
            true => {
                let reads =
                    emitter.next_reads.iter().map(|address| format!("prefetch({address});"));
                format!("if (local + DOWN < block_rows) {{ {} }}\n", reads.collect::<String>())
            }
            false => String::new(),
        };
        let Emitter { before_rows, for_row, .. } = &*emitter;
        let parameters = emitter.parameters.join(", ");
        let after_rows = &self.after_rows;
        format!(
            "KERNEL({across} * {down}) kernel({parameters}) {{
BEGIN;
constexpr int LANES = {lanes}, ACROSS = {across}, DOWN = {down};
const int packs = {packs}, block_rows = {block_rows};
const int across = threadIdx.x % ACROSS, block = blockIdx.x / {tiles}, tile = blockIdx.x % {tiles};
{pack}
{before_rows}UNROLL({unroll}) for (int turn = 0; turn * DOWN < block_rows; turn++) {{
const int local = turn * DOWN + threadIdx.x / ACROSS;
{row}
{prefetches}{for_row}}}
{after_rows}}}
"
        )
    }
}
