//! Builds a [`Graph`] from the archive's nodes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use nilas_core::{Error, Result, ensure};

use super::aliases::{Aliases, TensorId};
use super::origin::Origin;
use super::{Action, Argument, Findings, Graph, Mode, Node, Output};
use crate::archive::schema::{
    self, Argument as Given, ExportedProgram, InputSpec, OutputSpec, TensorMeta,
};
use crate::inputs::{Inputs, output_names};
use crate::operations::{Body, Item, Operation, View, is_listed};
use crate::state::{Catalog, Role};
use crate::value::{Kind, Number};

/// These only restate what was true when the graph was traced, or would wait for the device.
const SKIPPED: &str = "_assert_tensor_metadata _assert_async sym_constrain_range sym_constrain_range_for_size promote_types result_type";
/// An operation writes its result to the argument of this name.
const OUT: &str = "out";
const DROPOUTS: &str = "dropout feature_dropout alpha_dropout feature_alpha_dropout";
const PRODUCTS: &str = "matmul mm bmm mv einsum linear addmm baddbmm";

/// What a name in the archive stands for.
#[derive(Clone)]
enum Binding {
    Tensor(TensorId),
    Other(Argument),
}

/// A graph or one of its subgraphs, each of which has its own names.
struct Scope<'a> {
    graph: &'a schema::Graph,
    names: HashMap<&'a str, Binding>,
    mode: Mode,
}

#[derive(Default)]
struct Builder {
    aliases: Aliases,
    findings: Findings,
}

/// `catalog` has the tensors of this program's archive.
pub fn build(program: &ExportedProgram, catalog: &mut Catalog) -> Result<Graph> {
    let schema::GraphModule { graph, signature, .. } = &program.graph_module;
    let (inputs, mut builder) = (Inputs::of(program)?, Builder::default());
    builder.aliases.slots = inputs.list.len();
    let mut scope = Scope { graph, names: HashMap::new(), mode: Mode::default() };
    let (mut input_slots, mut state, mut buffers) = (0.., BTreeMap::new(), HashMap::new());
    for (spec, given) in signature.input_specs.iter().zip(&graph.inputs) {
        let Given::Tensor(tensor) = given else {
            ensure!(
                matches!(spec, InputSpec::ConstantInput {} | InputSpec::UserInput {}),
                "it takes a script object"
            );
            continue;
        };
        let (name, role) = match spec {
            InputSpec::UserInput {} | InputSpec::ConstantInput {} => {
                let id = builder
                    .aliases
                    .add_base(Argument::Slot(input_slots.next().unwrap_or_default()));
                scope.names.insert(&tensor.name, Binding::Tensor(id));
                continue;
            }
            InputSpec::Parameter { parameter_name } => (parameter_name, Role::Parameter),
            InputSpec::Buffer { buffer_name, persistent } => {
                (buffer_name, Role::Buffer { is_persistent: *persistent })
            }
            InputSpec::TensorConstant { tensor_constant_name } => {
                (tensor_constant_name, Role::Constant)
            }
            InputSpec::Unsupported {} => return Err(Error::invalid("it takes a script object")),
        };
        let number = catalog.number(name, role)?;
        let id = *state
            .entry(number)
            .or_insert_with(|| builder.aliases.add_base(Argument::State(number)));
        buffers.insert(name, id);
        scope.names.insert(&tensor.name, Binding::Tensor(id));
    }
    builder.add_nodes(&mut scope)?;

    let (mut outputs, mut names) = (Vec::new(), output_names(&program.graph_module)?.into_iter());
    for (spec, given) in signature.output_specs.iter().zip(&graph.outputs) {
        let value = builder
            .argument(&scope, given)?
            .ok_or_else(|| Error::invalid("it returns an object"))?;
        match spec {
            OutputSpec::UserOutput {} => {
                let name = names.next().ok_or_else(|| Error::invalid("an output has no name"))?;
                outputs.extend(matches!(given, Given::Tensor(_)).then_some((name, value)));
            }
            OutputSpec::BufferMutation { buffer_name } => {
                let id = buffers.get(buffer_name).ok_or_else(|| undefined(buffer_name))?;
                builder.aliases.write(*id, value)?;
            }
            OutputSpec::UserInputMutation {} => {}
            OutputSpec::Unsupported {} => {
                return Err(Error::invalid("its forward pass changes a parameter"));
            }
        }
    }
    let mut updates = Vec::new();
    for (number, id) in state {
        if builder.aliases.was_written(id) {
            catalog.note_updated(number)?;
            updates.push((number, builder.aliases.read(id)?));
        }
    }
    let Builder { aliases: Aliases { nodes, slots, .. }, findings } = builder;
    let mut graph = Graph { inputs, nodes, slots, outputs, updates, findings };
    graph.prune();
    graph.note_inputs_of_scalars();
    keep_tables_exact(&mut graph, catalog);
    Ok(graph)
}

impl Builder {
    fn add_nodes<'a>(&mut self, scope: &mut Scope<'a>) -> Result<()> {
        for node in &scope.graph.nodes {
            let given = |place: usize| node.inputs.get(place).map(|input| &input.arg);
            let mode = scope.mode;
            match (node.target.strip_prefix("torch.ops.higher_order."), given(0), given(2)) {
                (Some("wrap_with_set_grad_enabled"), Some(Given::Bool(is_enabled)), _) => {
                    self.inline(scope, node, 1, Mode { no_grad: !is_enabled, ..mode })?;
                }
                (Some("wrap_with_autocast"), _, Some(Given::Bool(is_enabled))) => {
                    self.inline(scope, node, 4, Mode { full_precision: !is_enabled, ..mode })?;
                }
                _ => self.add_node(scope, node)?,
            }
        }
        Ok(())
    }

    /// Adds the body of a `with` block, which is the argument at `place`. Its own arguments follow it.
    fn inline<'a>(
        &mut self,
        outer: &mut Scope<'a>,
        node: &'a schema::Node,
        place: usize,
        mode: Mode,
    ) -> Result<()> {
        let Some(Given::Graph(body)) = node.inputs.get(place).map(|input| &input.arg) else {
            return Err(Error::invalid(format!("{} has no body", node.target)));
        };
        let mut inner = Scope { graph: &body.graph, names: HashMap::new(), mode };
        for (own, given) in body.graph.inputs.iter().zip(&node.inputs[place + 1..]) {
            let binding = self.binding(outer, &given.arg)?;
            inner.names.extend(name_of(own).map(|name| (name, binding)));
        }
        self.add_nodes(&mut inner)?;
        for (own, result) in leaves(&node.outputs).into_iter().zip(&body.graph.outputs) {
            let binding = self.binding(&inner, result)?;
            outer.names.extend(own.map(|name| (name, binding)));
        }
        Ok(())
    }

    fn binding(&mut self, scope: &Scope, given: &Given) -> Result<Binding> {
        match name_of(given) {
            Some(name) => scope.names.get(name).cloned().ok_or_else(|| undefined(name)),
            None => Ok(Binding::Other(
                self.argument(scope, given)?.unwrap_or_else(|| literal(Item::None)),
            )),
        }
    }

    fn add_node<'a>(&mut self, scope: &mut Scope<'a>, given: &'a schema::Node) -> Result<()> {
        let (name, is_in_place) = operation_name(&given.target);
        if is_listed(&name, SKIPPED) {
            return Ok(());
        }
        let origin = Arc::new(Origin::of(&given.metadata));
        self.note_mode(&name, given, &origin);
        let (names, first) = (leaves(&given.outputs), scope.tensor(given.inputs.first()));
        let metas: Vec<_> =
            names.iter().map(|name| scope.graph.tensor_values.get((*name)?)).collect();
        let first_meta = given
            .inputs
            .first()
            .and_then(|input| scope.graph.tensor_values.get(name_of(&input.arg)?));
        let pair = first_meta.zip(metas.first().copied().flatten());
        if let (Some(id), [Some(own)]) = (first, &names[..])
            && returns_its_argument(&name, given, pair)
        {
            scope.names.insert(own, Binding::Tensor(id));
            return Ok(());
        }

        let operation = Operation::find(&name);
        let mut problem = operation.is_none().then(String::new);
        let mut arguments = Vec::new();
        for schema::NamedArgument { name, arg } in &given.inputs {
            let argument = self.argument(scope, arg)?;
            let is_taken = name == OUT || operation.is_some_and(|operation| operation.takes(name));
            if argument.is_none() || !(is_taken || matches!(arg, Given::None(_))) {
                problem.get_or_insert_with(|| format!(" with the argument {name}"));
            }
            arguments.extend(argument.map(|argument| (Arc::from(&name[..]), argument)));
        }
        if metas.iter().flatten().any(|meta| meta.dtype.kind().is_none()) {
            problem.get_or_insert_with(|| {
                " for complex numbers, or another type that Nilas lacks".into()
            });
        }
        if let Some(problem) = problem {
            let name = format!("{}{problem}", given.target.trim_start_matches("torch.ops."));
            self.findings.unsupported.entry(name).or_default().push(origin.line.clone());
        }
        // Without this argument, the function that isn't in place takes its tensor as the probabilities.
        if name == "bernoulli" && is_in_place && arguments.len() == 1 {
            arguments.push(("p".into(), literal(Item::Number(Number::Float(0.5)))));
        }

        let updated = updated_statistics(scope, &name, given);
        let expected =
            |meta: &TensorMeta| (meta.dtype, meta.sizes.iter().map(schema::Size::fixed).collect());
        let all_metas = metas.iter().copied().chain(updated.iter().map(|_| None));
        let outputs: Vec<_> = all_metas
            .map(|meta| Output {
                slot: Some(self.aliases.new_slot()),
                expected: meta.map(expected),
            })
            .collect();
        let values: Vec<_> =
            outputs.iter().filter_map(|output| output.slot.map(Argument::Slot)).collect();
        let body = operation.map_or(Body::Check(|_| {}), |operation| operation.body);
        let node = Node {
            action: Action::Call(body),
            name: name.as_str().into(),
            arguments,
            outputs,
            frees: Vec::new(),
            mode: scope.mode,
            origin,
        };
        self.aliases.push(node.clone())?;

        let is_view = matches!(body, Body::Views(_));
        let out = scope.tensor(given.inputs.iter().find(|input| input.name == OUT));
        if let (false, Some(id), Some(value)) =
            (is_view, out.or(first.filter(|_| is_in_place)), values.first())
        {
            // Under `no_grad`, a write changes the values and leaves the tensor's history alone.
            let target = if scope.mode.no_grad { self.detached(id, &node)? } else { id };
            self.aliases.write(target, value.clone())?;
            scope.names.extend(names.into_iter().flatten().map(|own| (own, Binding::Tensor(id))));
            return Ok(());
        }
        for (id, value) in updated.into_iter().zip(&values[names.len()..]) {
            self.aliases.write(id, value.clone())?;
        }
        let parent =
            first.filter(|_| is_view && !copies(&name, pair) && !node.arguments.is_empty());
        let node = Arc::new(node);
        for (result, (own, value)) in names.into_iter().zip(values).enumerate() {
            let binding = match (metas[result], parent) {
                (None, _) => Binding::Other(value),
                (_, None) => Binding::Tensor(self.aliases.add_base(value)),
                (_, Some(parent)) => {
                    Binding::Tensor(self.aliases.add_view(value, parent, node.clone(), result)?)
                }
            };
            scope.names.extend(own.map(|own| (own, binding)));
        }
        Ok(())
    }

    /// A view of the tensor through which no gradient flows.
    fn detached(&mut self, id: TensorId, like: &Node) -> Result<TensorId> {
        let value = self.aliases.read(id)?;
        let node = Node {
            action: Action::Call(Body::Views(|_| vec![View::Detach])),
            arguments: vec![("self".into(), value.clone())],
            mode: Mode::default(),
            ..like.clone()
        };
        self.aliases.add_view(value, id, Arc::new(node), 0)
    }

    /// Gives `None` for a kind of argument that no translation takes.
    fn argument(&mut self, scope: &Scope, given: &Given) -> Result<Option<Argument>> {
        let number = |number| Item::Number(number);
        let item = match given {
            Given::None(_) | Given::Ignored(_) => Item::None,
            Given::Int(value) => number(Number::Int(*value)),
            Given::Float(value) => number(Number::Float(value.value())),
            Given::Bool(value) => number(Number::Bool(*value)),
            Given::Text(text) => Item::Text(text[..].into()),
            Given::Ints(all) => Item::List(all.iter().map(|&value| number(value.into())).collect()),
            Given::Bools(all) => {
                Item::List(all.iter().map(|&value| number(value.into())).collect())
            }
            Given::Floats(all) => {
                Item::List(all.iter().map(|value| number(value.value().into())).collect())
            }
            Given::Tensor(schema::Named { name }) | Given::Name(name) => {
                return self.read(scope, name).map(Some);
            }
            Given::Tensors(all) => {
                let items = all
                    .iter()
                    .map(|tensor| self.read(scope, &tensor.name))
                    .collect::<Result<_>>()?;
                return Ok(Some(Argument::List(items)));
            }
            Given::Wrapped(inner) => return self.argument(scope, inner),
            Given::List(all) => {
                let items: Result<Option<_>> =
                    all.iter().map(|item| self.argument(scope, item)).collect();
                return Ok(items?.map(Argument::List));
            }
            Given::Graph(_) | Given::Unsupported(_) => return Ok(None),
        };
        Ok(Some(literal(item)))
    }

    fn read(&mut self, scope: &Scope, name: &str) -> Result<Argument> {
        match scope.names.get(name).ok_or_else(|| undefined(name))? {
            Binding::Tensor(id) => self.aliases.read(*id),
            Binding::Other(argument) => Ok(argument.clone()),
        }
    }

    fn note_mode(&mut self, name: &str, node: &schema::Node, origin: &Origin) {
        let has_rate = ["p", "dropout", "dropout_p"].iter().any(|name| is_positive(node, name));
        let has_statistics = matches!(find(node, "running_mean"), Some(Given::Tensor(_)));
        let is_training = match flag(node, "train")
            .or(flag(node, "training"))
            .or(flag(node, "use_input_stats"))
        {
            _ if name == "bernoulli" => true,
            _ if name == "scaled_dot_product_attention" && has_rate => true,
            Some(is_training) if has_rate || has_statistics => is_training,
            None if has_statistics => false,
            _ => return,
        };
        let Findings { in_training_mode, in_evaluation_mode, .. } = &mut self.findings;
        let finding = if is_training { in_training_mode } else { in_evaluation_mode };
        finding.get_or_insert_with(|| format!("{name} at {}", origin.line));
    }
}

impl Scope<'_> {
    fn tensor(&self, input: Option<&schema::NamedArgument>) -> Option<TensorId> {
        match self.names.get(name_of(&input?.arg)?)? {
            Binding::Tensor(id) => Some(*id),
            Binding::Other(_) => None,
        }
    }
}

/// The name of an operation's functional form, and whether this form writes to its first argument.
fn operation_name(target: &str) -> (String, bool) {
    if target == "torch.ops.aten.where.default" {
        return ("nonzero_numpy".into(), false);
    }
    let Some(name) = target.strip_prefix("torch.ops.aten.").and_then(|rest| rest.split('.').next())
    else {
        return (target.into(), false);
    };
    match (name.strip_prefix("__i"), name.strip_suffix('_')) {
        (Some(operator), _) => (format!("__{operator}"), true),
        (_, Some(stem)) if !stem.ends_with('_') => (stem.into(), true),
        _ => (name.into(), false),
    }
}

type Metas<'a> = Option<(&'a TensorMeta, &'a TensorMeta)>;

/// Some operations give their own argument back if they have nothing to do.
fn returns_its_argument(name: &str, node: &schema::Node, argument_and_result: Metas) -> bool {
    if is_listed(name, DROPOUTS) {
        return flag(node, "train") == Some(false)
            || matches!(find(node, "p"), Some(Given::Float(_)) if !is_positive(node, "p"));
    }
    let is_same = |(a, b): (&TensorMeta, &TensorMeta)| a.dtype == b.dtype && a.strides == b.strides;
    is_listed(name, "to type_as contiguous")
        && flag(node, "copy") != Some(true)
        && argument_and_result.is_some_and(is_same)
}

/// A view keeps the order of the elements in memory, so a reshape that has made them contiguous has copied them.
fn copies(name: &str, argument_and_result: Metas) -> bool {
    let has_reordered =
        |(a, b): (&TensorMeta, &TensorMeta)| !a.is_contiguous() && b.is_contiguous();
    is_listed(name, "reshape reshape_as flatten ravel")
        && argument_and_result.is_some_and(has_reordered)
}

/// The norms that write to their running statistics don't have names that end in an underscore.
fn updated_statistics(scope: &Scope, name: &str, node: &schema::Node) -> Vec<TensorId> {
    let is_training = flag(node, "training").or(flag(node, "use_input_stats")) == Some(true);
    let updates = is_training && is_listed(name, "batch_norm instance_norm");
    let statistics = node
        .inputs
        .iter()
        .filter(|input| updates && is_listed(&input.name, "running_mean running_var"));
    statistics.filter_map(|input| scope.tensor(Some(input))).collect()
}

/// Runs each product that no weight and no float input feeds in full precision. Such a product makes a
/// table, as of rotary angles, and half precision would round its positions. Libraries guard it only
/// while autocast is on, so the guard is missing from a graph that was traced without.
fn keep_tables_exact(graph: &mut Graph, catalog: &Catalog) {
    let mut is_activation = vec![false; graph.slots];
    for (slot, input) in graph.inputs.list.iter().enumerate() {
        is_activation[slot] = input.kind() == Kind::Float;
    }
    for node in &mut graph.nodes {
        let reads_weight = node
            .read_state()
            .iter()
            .any(|&(_, number)| catalog.entries[number].role == Role::Parameter);
        let reads_activation = reads_weight || node.read_slots().any(|slot| is_activation[slot]);
        let gives_number = matches!(node.action, Action::Call(Body::Number(_)));
        node.written_slots()
            .for_each(|slot| is_activation[slot] = reads_activation && !gives_number);
        node.mode.full_precision |= !reads_activation && is_listed(&node.name, PRODUCTS);
    }
}

fn find<'a>(node: &'a schema::Node, name: &str) -> Option<&'a Given> {
    node.inputs.iter().find(|input| input.name == name).map(|input| &input.arg)
}

fn flag(node: &schema::Node, name: &str) -> Option<bool> {
    if let Given::Bool(value) = find(node, name)? { Some(*value) } else { None }
}

fn is_positive(node: &schema::Node, name: &str) -> bool {
    match find(node, name) {
        Some(Given::Float(value)) => value.value() > 0.0,
        Some(Given::Int(value)) => *value > 0,
        _ => false,
    }
}

fn name_of(given: &Given) -> Option<&str> {
    match given {
        Given::Tensor(schema::Named { name }) | Given::Name(name) => Some(name),
        Given::Wrapped(inner) => name_of(inner),
        _ => None,
    }
}

/// The name of each of a node's results, with those of a list one by one.
fn leaves(outputs: &[Given]) -> Vec<Option<&str>> {
    let mut names = Vec::new();
    for output in outputs {
        match output {
            Given::Tensors(all) => names.extend(all.iter().map(|tensor| Some(&tensor.name[..]))),
            _ => names.push(name_of(output)),
        }
    }
    names
}

fn literal(item: Item) -> Argument {
    Argument::Literal(Arc::new(item))
}

fn undefined(name: &str) -> Error {
    Error::invalid(format!("its graph reads {name:?}, which nothing defines"))
}
