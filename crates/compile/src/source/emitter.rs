//! The text of a generated kernel as it grows: its parameters, and each statement in the outermost
//! loop that it can be in.

use std::fmt::Write;

use crate::HashMap;
use burn_std::DType;

use super::geometry::Geometry;
use super::{Parameter, computed_type, literal, stored_type};
use crate::graph::{Class, Id};
use crate::index::{Atom, Digit, Index};
use crate::plan::Argument;

/// The numbers of a kernel's loop variables. Later ones stand for gathered positions.
pub(super) const BLOCK: usize = 0;
pub(super) const ROW: usize = 1;
pub(super) const PACK: usize = 2;
pub(super) const LANE: usize = 3;

/// What a value differs with.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Varies {
    pub row: bool,
    pub column: bool,
    /// Within a thread's pack.
    pub lane: bool,
}

/// A C++ expression. If it varies by lane, it is that of lane `e`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Value {
    pub text: String,
    pub varies: Varies,
}

impl Value {
    pub fn fixed(text: String) -> Self {
        Self { text, varies: Varies::default() }
    }

    /// An expression of these operands.
    pub fn of<'a>(text: String, operands: impl IntoIterator<Item = &'a Value>) -> Self {
        let either = |all: Varies, Value { varies, .. }: &Value| Varies {
            row: all.row || varies.row,
            column: all.column || varies.column,
            lane: all.lane || varies.lane,
        };
        Self { text, varies: operands.into_iter().fold(Varies::default(), either) }
    }
}

impl std::fmt::Display for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

/// Aligned neighbours in memory, among which are the elements of all of a thread's lanes.
pub(super) struct Pack {
    pub start: Index,
    pub count: i64,
    /// Where lane `e` has its own, as a constant expression.
    pub place: String,
}

pub(super) struct Emitter {
    pub geometry: Geometry,
    has_dynamic_sizes: bool,
    pub parameters: Vec<String>,
    pub operands: Vec<Parameter>,
    pointers: HashMap<Id, String>,
    variables: Vec<Value>,
    /// The expressions that have a name.
    named: HashMap<String, Value>,
    names: usize,
    /// Statements before the loop over rows, in it, and in the current loop along a row.
    pub before_rows: String,
    pub for_row: String,
    pub for_pack: String,
    /// What the thread will read in its next row, where that is known before the current one.
    pub next_reads: Vec<String>,
}

impl Emitter {
    pub fn new(geometry: Geometry, has_dynamic_sizes: bool) -> Self {
        let variable = |text: &str, [row, column, lane]: [bool; 3]| Value {
            text: text.into(),
            varies: Varies { row, column, lane },
        };
        Self {
            geometry,
            has_dynamic_sizes,
            parameters: Vec::new(),
            operands: Vec::new(),
            pointers: HashMap::default(),
            variables: vec![
                variable("block", [false; 3]),
                variable("row", [true, false, false]),
                variable("pack", [false, true, false]),
                variable("e", [false, true, true]),
            ],
            named: HashMap::default(),
            names: 0,
            before_rows: String::new(),
            for_row: String::new(),
            for_pack: String::new(),
            next_reads: Vec::new(),
        }
    }

    pub fn parameter(&mut self, kind: &str, operand: Parameter) -> String {
        let name = format!("p{}", self.parameters.len());
        self.parameters.push(format!("{kind} {name}"));
        self.operands.push(operand);
        name
    }

    /// A node is either read or written by a kernel, never both.
    pub fn pointer(&mut self, id: Id, dtype: DType, is_written: bool) -> String {
        if let Some(name) = self.pointers.get(&id) {
            return name.clone();
        }
        let kind = format!(
            "{}{}* __restrict__",
            if is_written { "" } else { "const " },
            stored_type(dtype)
        );
        let name = self.parameter(&kind, Parameter::Node(id, 0));
        self.pointers.insert(id, name.clone());
        name
    }

    /// For nodes in one memory. Two pointers to it would break the promise of `__restrict__`.
    pub fn share_pointer(&mut self, [written, read]: [Id; 2], dtype: DType) {
        let name = self.pointer(written, dtype, true);
        self.pointers.insert(read, name);
    }

    /// An `int` that comes from the shapes.
    pub fn size(&mut self, value: i64) -> String {
        match self.has_dynamic_sizes && !matches!(value, -1..=1) {
            true => self.parameter("int", Parameter::Value(Argument::Int(value as i32))),
            false => format!("({value})"),
        }
    }

    /// A constant, which may come from the shapes too.
    pub fn constant(&mut self, value: f64, dtype: DType) -> String {
        let is_argument = self.has_dynamic_sizes && ![0.0, 1.0].contains(&value.abs());
        match Class::of(dtype) {
            Some(Class::Float) if is_argument && value.is_finite() => {
                self.parameter("float", Parameter::Value(Argument::Float(value as f32)))
            }
            Some(Class::Integer(_)) if is_argument && value.abs() <= i32::MAX.into() => {
                format!("(({}){})", computed_type(dtype), self.size(value as i64))
            }
            _ => literal(value, dtype),
        }
    }

    pub fn fresh_name(&mut self) -> String {
        self.names += 1;
        format!("v{}", self.names)
    }

    pub fn statement(&mut self, varies: Varies, text: &str) {
        let section = match varies {
            Varies { column: true, .. } if self.geometry.loops => &mut self.for_pack,
            Varies { row: true, .. } => &mut self.for_row,
            _ => &mut self.before_rows,
        };
        let _ = writeln!(section, "{text}");
    }

    /// Computes an expression once.
    pub fn name(&mut self, kind: &str, value: Value) -> Value {
        self.define(format!("{kind} {value}"), value.varies, |name| match value.varies.lane {
            true => format!("{kind} {name}[LANES]; EACH(e, LANES) {name}[e] = {value};"),
            false => format!("{kind} {name} = {value};"),
        })
    }

    /// The variable that `key` stands for. If it is new, `declare` gives its statement.
    pub fn define(
        &mut self,
        key: String,
        varies: Varies,
        declare: impl FnOnce(&str) -> String,
    ) -> Value {
        if let Some(known) = self.named.get(&key) {
            return known.clone();
        }
        let name = self.fresh_name();
        self.statement(varies, &declare(&name));
        let value = Value { text: if varies.lane { name + "[e]" } else { name }, varies };
        self.named.insert(key, value.clone());
        value
    }

    /// Takes the statements of a loop along a row, whose variables then go out of scope.
    pub fn end_pack_loop(&mut self) -> String {
        self.named.retain(|_, value| !value.varies.column);
        std::mem::take(&mut self.for_pack)
    }

    /// An index that is this `int`, which is below `extent` wherever it is used.
    pub fn variable(&mut self, value: Value, extent: usize) -> Index {
        let number = self.variables.iter().position(|known| *known == value).unwrap_or_else(|| {
            self.variables.push(value);
            self.variables.len() - 1
        });
        Index::variable(number, extent)
    }

    /// As an `int`.
    pub fn index(&mut self, index: &Index) -> Value {
        let atoms: Vec<_> = index.terms.iter().map(|(atom, _)| self.atom(atom)).collect();
        let mut text = self.size(index.constant);
        for (atom, (_, factor)) in atoms.iter().zip(&index.terms) {
            let _ = write!(text, " + {atom} * {}", self.size(*factor));
        }
        Value::of(format!("({text})"), &atoms)
    }

    fn atom(&mut self, atom: &Atom) -> Value {
        let (operand, divisor, modulus) = match atom {
            Atom::Digit(Digit { variable, unit, base }) => {
                let is_first = unit * base == variable.extent;
                (self.variables[variable.number].clone(), *unit, (!is_first).then_some(*base))
            }
            Atom::Quotient(index, divisor) => (self.index(index), *divisor, None),
            Atom::Remainder(index, modulus) => (self.index(index), 1, Some(*modulus)),
        };
        if divisor == 1 && modulus.is_none() {
            return operand;
        }
        let key = format!("{atom:?}");
        if let Some(known) = self.named.get(&key) {
            return known.clone();
        }
        let mut text = format!("(unsigned){operand} / {}", self.size(divisor));
        if let Some(modulus) = modulus {
            let _ = write!(text, " % {}", self.size(modulus));
        }
        let value = self.name("int", Value::of(text, [&operand]));
        self.named.insert(key, value.clone());
        value
    }

    /// Notes a read at `start`, if each row has its own at an even distance.
    pub fn note_read(&mut self, pointer: &str, start: &Index) {
        let is_whole = |atom: &Atom| matches!(atom, Atom::Digit(digit) if digit.base == digit.variable.extent && digit.variable.number < LANE);
        let is_row =
            |atom: &Atom| matches!(atom, Atom::Digit(digit) if digit.variable.number == ROW);
        let pitch = start.terms.iter().find(|(atom, _)| is_row(atom)).map(|term| term.1);
        if let Some(pitch) = pitch
            && start.terms.iter().all(|(atom, _)| is_whole(atom))
            && !(self.has_dynamic_sizes || self.geometry.loops)
        {
            let next = self.index(&start.clone().shifted(pitch * self.geometry.down as i64));
            let address = format!("{pointer} + {next}");
            if !self.next_reads.contains(&address) {
                self.next_reads.push(address);
            }
        }
    }

    /// The pack that holds `address` for every lane, if there is one within `len` elements. The lanes
    /// may skip or repeat elements, as they do for interleaved pairs.
    pub fn pack_around(&self, address: &Index, len: i64) -> Option<Pack> {
        let mut start = Index::default().shifted(address.constant);
        let mut places = Vec::new();
        let mut reach = 0;
        for (atom, factor) in &address.terms {
            match atom {
                Atom::Digit(Digit { variable, unit, base })
                    if variable.number == LANE && *factor > 0 =>
                {
                    places.push(format!("e / {unit} % {base} * {factor}"));
                    reach += (base - 1) * factor;
                }
                _ => start.terms.push((atom.clone(), *factor)),
            }
        }
        let count = (reach as u64 + 1).next_power_of_two() as i64;
        let offset = address.constant.rem_euclid(count);
        let ends_inside =
            offset + reach + 1 == count || (offset + reach < count && len % count == 0);
        let is_small = (2..=2 * self.geometry.lanes as i64).contains(&count);
        let is_aligned = start.terms.iter().all(|(_, step)| step % count == 0);
        (ends_inside && is_small && is_aligned && !self.varies_by_lane(&start)).then(|| Pack {
            start: start.shifted(-offset),
            count,
            place: format!("{offset} + {}", places.join(" + ")),
        })
    }

    fn varies_by_lane(&self, index: &Index) -> bool {
        index.digits().iter().any(|digit| self.variables[digit.variable.number].varies.lane)
    }

    /// The index in a thread's first lane, if it rises by one from lane to lane and starts at a
    /// multiple of their number.
    pub fn pack_start(&self, index: &Index) -> Option<Index> {
        let lanes = self.geometry.lanes as i64;
        let start = index.plus(&Index::variable(LANE, self.geometry.lanes).times(-1));
        let is_aligned = start
            .terms
            .iter()
            .map(|term| term.1)
            .chain([start.constant])
            .all(|step| step % lanes == 0);
        (lanes > 1 && is_aligned && !self.varies_by_lane(&start)).then_some(start)
    }
}
