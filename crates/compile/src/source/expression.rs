//! Writes the statements that compute a node at a position.

use crate::HashMap;
use burn_std::DType;

use super::emitter::{Emitter, Pack, Value, Varies};
use super::{Parameter, computed_type, converted, stored_type};
use crate::graph::{Binary, Graph, Id, Op, Unary, is_half};
use crate::index::{Index, flatten, overlaid, through_view};
use crate::plan::Argument;

/// Where it is false, a position may lie outside its tensor, and nothing is read.
type Guard = Option<Value>;

pub(super) struct Evaluator<'a> {
    pub graph: &'a Graph,
    pub emitter: Emitter,
    /// The kernel's own stores and reductions, each with its value in this thread once that is known.
    pub members: HashMap<Id, Option<Value>>,
    /// The thread's element's number.
    pub element: Index,
    pub is_stored: &'a [bool],
    pub known: HashMap<(Id, Vec<Index>, Guard), Value>,
}

impl Evaluator<'_> {
    /// The value of one of the kernel's stores, as it is read back if it is written at all.
    pub fn store_value(&mut self, id: Id, flat: &Index) -> Value {
        let node = &self.graph[id];
        let value = self.value(node.inputs[0], crate::index::unflatten(flat, &node.shape), &None);
        if self.is_stored[id] { self.rounded(value, node.dtype) } else { value }
    }

    fn rounded(&mut self, value: Value, dtype: DType) -> Value {
        if !is_half(dtype) {
            return value;
        }
        self.emitter
            .name("float", Value::of(format!("rounded<{}>({value})", stored_type(dtype)), [&value]))
    }

    pub fn value(&mut self, id: Id, position: Vec<Index>, guard: &Guard) -> Value {
        let graph = self.graph;
        let node = &graph[id];
        if node.op.is_view() {
            return self.value(node.inputs[0], through_view(graph, node, &position), guard);
        }
        match self.members.get(&id) {
            Some(Some(value)) => return value.clone(),
            Some(None) => return self.store_value(id, &self.element.clone()),
            None => {}
        }
        let key = (id, position, guard.clone());
        if let Some(value) = self.known.get(&key) {
            return value.clone();
        }
        let value = self.compute(id, &key.1, guard);
        self.known.insert(key, value.clone());
        value
    }

    /// The factors of a node that is a product of floats, so that a sum can take it in without rounding.
    /// Only the graph decides that, so a value has the same bits in every kernel. A difference never
    /// does: what should cancel, as a score and the highest score do, then wouldn't.
    pub fn factors(&mut self, mut id: Id, position: &[Index], guard: &Guard) -> Option<[Value; 2]> {
        let graph = self.graph;
        let product = &graph[graph.base(id)];
        if product.op != Op::Binary(Binary::Mul) || !product.dtype.is_float() {
            return None;
        }
        let mut position = position.to_vec();
        while graph[id].op.is_view() {
            position = through_view(graph, &graph[id], &position);
            id = graph[id].inputs[0];
        }
        Some([0, 1].map(|side| self.value(product.inputs[side], position.clone(), guard)))
    }

    fn compute(&mut self, id: Id, position: &[Index], guard: &Guard) -> Value {
        let graph = self.graph;
        let node = &graph[id];
        let kind = computed_type(node.dtype);
        if node.op == Op::Binary(Binary::Add) {
            for [product, other] in
                [[0, 1], [1, 0]].map(|sides| sides.map(|side| node.inputs[side]))
            {
                if let Some([a, b]) = self.factors(product, position, guard) {
                    let c = self.value(other, position.to_vec(), guard);
                    return self
                        .emitter
                        .name(kind, Value::of(format!("fmaf({a}, {b}, {c})"), [&a, &b, &c]));
                }
            }
        }
        let mut input = |place: usize| self.value(node.inputs[place], position.to_vec(), guard);
        let value = match &node.op {
            Op::Constant(number) => {
                return Value::fixed(self.emitter.constant(number.get(), node.dtype));
            }
            Op::Scalar(number) => {
                let name = match node.dtype.is_float() {
                    true => self
                        .emitter
                        .parameter("float", Parameter::Value(Argument::FloatScalar(*number))),
                    false => self
                        .emitter
                        .parameter("long long", Parameter::Value(Argument::IntegerScalar(*number))),
                };
                Value::fixed(name)
            }
            Op::Iota(axis) => self.emitter.index(&position[*axis]),
            Op::Uniform => {
                let key = [0, 1]
                    .map(|at| self.load(node.inputs[0], &Index::default().shifted(at), &None));
                let place = self.emitter.index(&flatten(position, &node.shape));
                Value::of(format!("uniform({}, {}, {place})", key[0], key[1]), [&place])
            }
            Op::Unary(function) => {
                let x = input(0);
                Value::of(unary(*function, &x), [&x])
            }
            // Integers wrap around, as on the CPU. C++ promises that only for unsigned ones.
            Op::Binary(function @ (Binary::Add | Binary::Sub | Binary::Mul))
                if node.dtype.is_int() =>
            {
                let bits = if node.dtype.size() == 8 { "unsigned long long" } else { "unsigned" };
                let [a, b] = [0, 1].map(input).map(|x| Value::of(format!("({bits}){x}"), [&x]));
                Value::of(binary(*function, &a, &b), [&a, &b])
            }
            Op::Binary(function) => {
                let [a, b] = [0, 1].map(input);
                Value::of(binary(*function, &a, &b), [&a, &b])
            }
            Op::Where => {
                let all = [0, 1, 2].map(input);
                Value::of(format!("{} ? {} : {}", all[0], all[1], all[2]), &all)
            }
            Op::Cast => {
                let x = input(0);
                let text = converted(&x.text, graph[node.inputs[0]].dtype, node.dtype);
                let value = self.emitter.name(kind, Value::of(text, [&x]));
                return self.rounded(value, node.dtype);
            }
            Op::Overlay(starts) => {
                return self.overlay(id, overlaid(position, starts), position, guard);
            }
            Op::Gather(axis) => {
                let at = input(1);
                let len = graph[node.inputs[0]].shape[*axis];
                let bound = self.emitter.size(len as i64);
                let is_inside = self
                    .emitter
                    .name("bool", Value::of(format!("{at} >= 0 && {at} < {bound}"), [&at]));
                let at = self
                    .emitter
                    .name("int", Value::of(format!("{is_inside} ? (int){at} : 0"), [&at]));
                let mut position = position.to_vec();
                position[*axis] = self.emitter.variable(at, len);
                let found = self.value(node.inputs[0], position, guard);
                // An index out of range shows as a loss that isn't finite.
                let missing = self
                    .emitter
                    .constant(if node.dtype.is_float() { f64::NAN } else { 0.0 }, node.dtype);
                Value::of(format!("{is_inside} ? {found} : {missing}"), [&is_inside, &found])
            }
            _ => return self.load(id, &flatten(position, &node.shape), guard),
        };
        self.emitter.name(kind, value)
    }

    fn overlay(&mut self, id: Id, inner: Vec<Index>, position: &[Index], guard: &Guard) -> Value {
        let node = &self.graph[id];
        let [base, patch] = [node.inputs[0], node.inputs[1]];
        let mut tests = Vec::new();
        for (index, &len) in inner.iter().zip(&self.graph[patch].shape) {
            let (low, high) = index.range();
            if low < 0 || high >= len as i64 {
                // If no pack straddles an edge, one test serves all its lanes.
                let start = self
                    .emitter
                    .pack_start(index)
                    .filter(|_| len % self.emitter.geometry.lanes == 0);
                let at = self.emitter.index(start.as_ref().unwrap_or(index));
                tests.push(Value::of(
                    format!("(unsigned){at} < (unsigned){}", self.emitter.size(len as i64)),
                    [&at],
                ));
            }
        }
        if tests.is_empty() {
            return self.value(patch, inner, guard);
        }
        let mut all = |tests: &[Value]| {
            let text = tests.iter().map(|test| &test.text[..]).collect::<Vec<_>>().join(" && ");
            self.emitter.name("bool", Value::of(text, tests))
        };
        let is_inside = all(&tests);
        let inner_guard = match guard {
            Some(outer) => all(&[outer.clone(), is_inside.clone()]),
            None => is_inside.clone(),
        };
        let patch = self.value(patch, inner, &Some(inner_guard));
        let base = self.value(base, position.to_vec(), guard);
        let value =
            Value::of(format!("{is_inside} ? {patch} : {base}"), [&is_inside, &patch, &base]);
        self.emitter.name(computed_type(node.dtype), value)
    }

    fn load(&mut self, id: Id, address: &Index, guard: &Guard) -> Value {
        let dtype = self.graph[id].dtype;
        let kind = computed_type(dtype);
        let emitter = &mut self.emitter;
        let pointer = emitter.pointer(id, dtype, false);
        // An address that is valid everywhere needs no guard.
        let (low, high) = address.range();
        let len = self.graph[id].len() as i64;
        let is_safe = low >= 0 && high < len && address.is_linear();
        let guard = guard.clone().filter(|_| !is_safe).unwrap_or(Value::fixed("true".into()));
        match emitter.pack_around(address, len).filter(|_| !guard.varies.lane) {
            Some(Pack { start, count, place }) => {
                if is_safe {
                    emitter.note_read(&pointer, &start);
                }
                let start = emitter.index(&start);
                let call = Value::of(format!("{pointer} + {start}, {guard}"), [&start, &guard]);
                let varies = Varies { column: true, ..call.varies };
                let pack = emitter.define(format!("{count} {call}"), varies, |name| {
                    format!("{kind} {name}[{count}]; load({name}, {call});")
                });
                Value { text: format!("{pack}[{place}]"), varies: Varies { lane: true, ..varies } }
            }
            None => {
                if is_safe {
                    emitter.note_read(&pointer, address);
                }
                let at = emitter.index(address);
                emitter.name(
                    kind,
                    Value::of(
                        format!("{guard} ? ({kind})widen({pointer}[{at}]) : ({kind})0"),
                        [&at, &guard],
                    ),
                )
            }
        }
    }
}

pub(super) fn unary(function: Unary, x: &Value) -> String {
    let name = match function {
        Unary::Again | Unary::Anchor => "",
        Unary::Neg => "-",
        Unary::Not => "!",
        Unary::Recip => "1.0f / ",
        Unary::Abs => "absolute",
        Unary::Sign => "sign",
        Unary::Exp => "__expf",
        Unary::Log => "logf",
        Unary::Sigmoid => "sigmoid",
        Unary::IsNan => "is_nan",
        Unary::IsInf => "is_infinite",
        Unary::Call(name) => name,
    };
    format!("{name}({x})")
}

pub(super) fn binary(function: Binary, a: &Value, b: &Value) -> String {
    let symbol = match function {
        Binary::Add => "+",
        Binary::Sub => "-",
        Binary::Mul => "*",
        Binary::Equal => "==",
        Binary::Less => "<",
        Binary::LessOrEqual => "<=",
        Binary::And => "&",
        Binary::Or => "|",
        Binary::Xor => "^",
        Binary::Div => return format!("quotient({a}, {b})"),
        Binary::Rem => return format!("modulo({a}, {b})"),
        Binary::Max => return format!("Max()({a}, {b})"),
        Binary::Min => return format!("Min()({a}, {b})"),
        Binary::Call(name) => return format!("{name}({a}, {b})"),
    };
    format!("{a} {symbol} {b}")
}
