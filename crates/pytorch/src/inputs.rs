//! The names of a graph's inputs and outputs, and the sizes that its inputs may have.

use std::collections::HashMap;
use std::fmt;

use nilas_core::{Error, Result, ensure};

use crate::archive::schema::{
    Argument, ExportedProgram, GraphModule, InputSpec, RangeConstraint, Size, Tree,
};
use crate::expression::Expression;
use crate::value::{Kind, Value};

/// One of the tensors that a [`Program`](crate::Program) takes.
#[derive(Clone, Debug)]
pub struct Input {
    /// The argument's name, followed by the keys that lead to the tensor if it is in a dict or list.
    keys: Vec<String>,
    name: String,
    /// PyTorch's own name for it in the graph.
    placeholder: String,
    kind: Kind,
    axes: Vec<Axis>,
    pub(crate) feeds_only_scalars: bool,
}

#[derive(Clone, Debug)]
struct Axis {
    example: usize,
    /// It is `None` if the length is always the example's.
    formula: Option<Expression>,
}

impl Input {
    /// The name of `forward`'s argument. A tensor in a dict or list has its key too, as in `batch_image`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The names that data may have for it, best first. A tensor in a dict also goes by its key alone.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        [&self.name, &self.placeholder].into_iter().chain(self.keys.last()).map(String::as_str)
    }

    /// What it holds.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Each axis's length, or `None` if that may vary.
    pub fn shape(&self) -> Vec<Option<usize>> {
        self.axes.iter().map(|axis| axis.formula.is_none().then_some(axis.example)).collect()
    }

    /// Whether only outputs with no axes depend on its values, as a loss does on the labels.
    pub fn feeds_only_scalars(&self) -> bool {
        self.feeds_only_scalars
    }

    /// The shape of the example that was exported.
    pub fn example_shape(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.example).collect()
    }
}

/// It reads as in `input_ids: integers [any, 128]`.
impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lens =
            self.shape().into_iter().map(|len| len.map_or("any".into(), |len| len.to_string()));
        write!(f, "{}: {} [{}]", self.name, self.kind, lens.collect::<Vec<_>>().join(", "))
    }
}

/// A graph's inputs, with the conditions under which the graph computes what the model does.
pub struct Inputs {
    pub list: Vec<Input>,
    ranges: HashMap<String, RangeConstraint>,
    /// Each guard's code, and what it means if that is known.
    guards: Vec<(String, Option<Expression>)>,
}

impl Inputs {
    pub fn of(program: &ExportedProgram) -> Result<Self> {
        let GraphModule { graph, signature, .. } = &program.graph_module;
        let mut paths = argument_paths(&program.graph_module)?.into_iter();
        let mut list = Vec::new();
        for (spec, argument) in signature.input_specs.iter().zip(&graph.inputs) {
            if !matches!(spec, InputSpec::UserInput {} | InputSpec::ConstantInput {}) {
                continue;
            }
            let keys = paths.next().ok_or_else(|| Error::invalid("an input has no name"))?;
            let Argument::Tensor(tensor) = argument else { continue };
            let name = keys.join("_");
            let unusable =
                || Error::invalid(format!("the input {name} has a type or shape that Nilas lacks"));
            let meta = graph.tensor_values.get(&tensor.name).ok_or_else(unusable)?;
            let kind = meta.dtype.kind().ok_or_else(unusable)?;
            let axes = meta.sizes.iter().map(axis).collect::<Option<_>>().ok_or_else(unusable)?;
            list.push(Input {
                keys,
                name,
                placeholder: tensor.name.clone(),
                kind,
                axes,
                feeds_only_scalars: false,
            });
        }
        // The other guards are about constants and memory layouts, neither of which can differ here.
        let is_about_sizes =
            |code: &&String| code.contains(".size()") && !code.contains(".stride()");
        let guards = program.guards_code.iter().filter(is_about_sizes);
        let guards = guards.map(|code| (code.clone(), Expression::parse(code))).collect();
        Ok(Self { list, ranges: program.range_constraints.clone(), guards })
    }

    /// Fails unless the graph is right for tensors of these kinds and shapes.
    pub fn check(&self, values: &[Value]) -> Result<()> {
        let names: Vec<_> = self.list.iter().map(Input::name).collect();
        let given = values.len();
        ensure!(given == names.len(), "the model takes the inputs {names:?}, and got {given}");
        for (input, value) in self.list.iter().zip(values) {
            let fits = |(own, len): (Option<usize>, &usize)| own.is_none_or(|own| own == *len);
            let (kind, shape) = (value.kind(), value.shape());
            ensure!(
                kind == input.kind
                    && shape.len() == input.axes.len()
                    && input.shape().into_iter().zip(shape).all(fits),
                "the model was exported with the input {input}, and got {kind} {shape:?}"
            );
            ensure!(!value.is_empty(), "the input {} has no elements: {shape:?}", input.name);
        }
        if self.list.iter().zip(values).all(|(input, value)| input.example_shape() == value.shape())
        {
            return Ok(());
        }
        let Some(condition) = self.broken_formula(values).or_else(|| self.broken_guard(values))
        else {
            return Ok(());
        };
        let shapes =
            names.iter().zip(values).map(|(name, value)| format!("{name} {:?}", value.shape()));
        Err(Error::invalid(format!(
            "the model was exported with the condition that {condition}, and got {}. Export it with \
             an example of such sizes",
            shapes.collect::<Vec<_>>().join(", ")
        )))
    }

    fn broken_formula(&self, values: &[Value]) -> Option<String> {
        let mut symbols: HashMap<&str, (f64, String)> = HashMap::new();
        for (input, value) in self.list.iter().zip(values) {
            for (number, (axis, &len)) in input.axes.iter().zip(value.shape()).enumerate() {
                let Some(formula) = &axis.formula else { continue };
                let (place, len) = (format!("axis {number} of {}", input.name), len as f64);
                let symbol = formula.first_symbol().unwrap_or_default();
                if !symbols.contains_key(symbol) {
                    let Some(solution) = solve(formula, len) else {
                        return Some(format!(
                            "{place} is a multiple of some number, as {} is",
                            axis.example
                        ));
                    };
                    if let Some(bound) = self.broken_bound(symbol, solution) {
                        return Some(format!("{place} is {bound}"));
                    }
                    symbols.insert(symbol, (solution, place.clone()));
                }
                let lookup = |leaf: &Expression| Some(symbols.get(leaf.first_symbol()?)?.0);
                if formula.evaluate(&lookup) != Some(len) {
                    return Some(format!("{place} matches {}", symbols[symbol].1));
                }
            }
        }
        None
    }

    fn broken_bound(&self, symbol: &str, value: f64) -> Option<String> {
        let range = self.ranges.get(symbol)?;
        // PyTorch traces for lengths from 2 on, and takes a graph to be right for a length of 1 too.
        let least = range.min_val.filter(|&least| least > 2 && value < least as f64);
        let most = range.max_val.filter(|&most| value > most as f64);
        least
            .map(|least| format!("at least {least}"))
            .or(most.map(|most| format!("at most {most}")))
    }

    /// A guard that can't be evaluated is known to hold only for the example's sizes.
    fn broken_guard(&self, values: &[Value]) -> Option<String> {
        let lookup = |leaf: &Expression| {
            let Expression::Length(name, axis) = leaf else { return None };
            let place = self.list.iter().position(|input| input.name == *name)?;
            Some(*values[place].shape().get(*axis)? as f64)
        };
        let holds = |guard: &Expression| guard.evaluate(&lookup).is_some_and(|value| value != 0.0);
        let (code, _) = self.guards.iter().find(|(_, guard)| !guard.as_ref().is_some_and(holds))?;
        Some(code.replace("L['", "").replace("'].size()", ".shape"))
    }
}

fn axis(size: &Size) -> Option<Axis> {
    let formula = match size {
        Size::Fixed(_) => None,
        Size::Symbolic { expr_str, .. } => {
            Expression::parse(expr_str).filter(|formula| formula.first_symbol().is_some())
        }
    };
    Some(Axis { example: size.example()?.try_into().ok()?, formula })
}

/// The whole number for which a formula gives `len`. PyTorch allows only linear ones for an input.
fn solve(formula: &Expression, len: f64) -> Option<f64> {
    let at = |value: f64| formula.evaluate(&|_| Some(value));
    Some((len - at(0.0)?) / (at(1.0)? - at(0.0)?)).filter(|solution| solution.fract() == 0.0)
}

/// The path to each leaf of `forward`'s arguments.
fn argument_paths(module: &GraphModule) -> Result<Vec<Vec<String>>> {
    let signature = module.module_call_graph.first().and_then(|call| call.signature.as_ref());
    let signature = signature.ok_or_else(|| Error::invalid("it doesn't describe its inputs"))?;
    let names = signature.forward_arg_names.as_deref().unwrap_or_default();
    let mut paths = leaf_paths(module, &signature.in_spec)?;
    // The tree is a pair: the positional arguments, and those given by keyword.
    for path in paths.iter_mut().filter(|path| path.len() >= 2) {
        if path.remove(0) == "0" {
            let name = path[0].parse().ok().and_then(|place: usize| names.get(place));
            path[0] = name.cloned().unwrap_or_else(|| format!("args_{}", path[0]));
        }
    }
    Ok(paths)
}

/// The name of each leaf of `forward`'s result: its key or field, or else its position.
pub fn output_names(module: &GraphModule) -> Result<Vec<String>> {
    let signature = module.module_call_graph.first().and_then(|call| call.signature.as_ref());
    let signature = signature.ok_or_else(|| Error::invalid("it doesn't describe its outputs"))?;
    let name = |path: Vec<String>| if path.is_empty() { "0".into() } else { path.join(".") };
    Ok(leaf_paths(module, &signature.out_spec)?.into_iter().map(name).collect())
}

fn leaf_paths(module: &GraphModule, spec: &str) -> Result<Vec<Vec<String>>> {
    const MOST_KEY_BYTES: usize = 200;
    const MOST_LEAVES: usize = 10_000;
    let (_, tree): (u64, Tree) = serde_json::from_str(spec)
        .map_err(|cause| Error::invalid(format!("its signature is damaged ({cause})")))?;
    let (mut paths, mut pending) = (Vec::new(), vec![(&tree, Vec::new())]);
    while let Some((tree, path)) = pending.pop() {
        let count = paths.len() + pending.len() + tree.children_spec.len();
        ensure!(count <= MOST_LEAVES, "it has more than {MOST_LEAVES} inputs or outputs");
        let keys = keys(module, tree);
        for (place, child) in tree.children_spec.iter().enumerate().rev() {
            let key = keys.get(place).filter(|key| key.len() <= MOST_KEY_BYTES);
            let key = key.cloned().unwrap_or_else(|| place.to_string());
            pending.push((child, [&path[..], &[key]].concat()));
        }
        if tree.r#type.is_none() {
            paths.push(path);
        }
    }
    Ok(paths)
}

/// A dict's context is the JSON of its keys, and a named tuple's is its type's name.
fn keys(module: &GraphModule, tree: &Tree) -> Vec<String> {
    let context = tree.context.as_str().unwrap_or_default();
    match module.treespec_namedtuple_fields.get(context) {
        Some(tuple) => tuple.field_names.clone(),
        None => serde_json::from_str(context).unwrap_or_default(),
    }
}
