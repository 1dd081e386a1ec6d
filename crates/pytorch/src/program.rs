//! An exported model as a Burn module.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use burn::module::{
    Content, Devices, Flag, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
    ModuleVisitor, Param,
};
use burn::tensor::{Device, Gradients};
use nilas_core::files::write_tensors;
use nilas_core::internal::{Convention, FileLayout, with_plain_errors};
use nilas_core::{Error, Result, ensure};

use crate::archive::Archive;
use crate::description::Description;
use crate::graph::{self, Blocks, Graph};
use crate::inputs::Input;
use crate::state::{Role, State};
use crate::value::Value;

/// A PyTorch model that `nilas.export` or `torch.export.save` has written.
///
/// Its parameters have PyTorch's names as their paths, and those with `requires_grad=False` are frozen. It
/// runs the graph for training, except after `valid()` or `freeze()`.
#[derive(Clone)]
pub struct Program {
    state: State,
    is_training: Param<Flag>,
    exported: Arc<Graph>,
    evaluation: Option<Arc<Graph>>,
    /// The recomputed parts of `exported`.
    blocks: Blocks,
}

impl Program {
    /// Reads a `.pt2` file, and puts its weights on the device. If the model has operations that Nilas
    /// lacks, the error lists them all with their Python lines.
    pub fn open(path: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let path = path.as_ref();
        let open = || {
            let mut archive = Archive::open(path)?;
            let description = Description::of(&mut archive)?;
            let unsupported = description.unsupported();
            ensure!(
                unsupported.is_empty(),
                "it has operations that Nilas doesn't support:{unsupported}"
            );
            let Description { catalog, exported, evaluation } = description;
            Ok(Self {
                state: State::load(&catalog, &mut archive, device)?,
                is_training: Param::from_bool(true),
                exported: Arc::new(exported),
                evaluation: evaluation.map(Arc::new),
                blocks: Blocks::default(),
            })
        };
        with_plain_errors(open).map_err(|cause| Error::reading(path, cause))
    }

    /// The tensors that [`forward`](Self::forward) takes, in its order.
    pub fn inputs(&self) -> &[Input] {
        &self.evaluation.as_ref().unwrap_or(&self.exported).inputs.list
    }

    /// Gives each tensor that the model returns, with its key if it is in a dict or an output class, and
    /// otherwise with its position. In training it also updates the buffers, such as BatchNorm's.
    ///
    /// It is an error if the inputs have sizes for which the graph wasn't exported. So is evaluating a graph
    /// that was exported only in training mode, if it has dropout or running statistics.
    pub fn forward(&self, inputs: impl IntoIterator<Item = Value>) -> Result<Vec<(String, Value)>> {
        let inputs = inputs.into_iter().collect();
        if self.is_training.is_enabled() {
            return graph::run(&self.exported, &self.blocks, &self.state, inputs);
        }
        self.check_evaluation()?;
        graph::run(
            self.evaluation.as_ref().unwrap_or(&self.exported),
            &Blocks::default(),
            &self.state,
            inputs,
        )
    }

    /// Fails if the archive has no graph that is right for validation.
    pub fn check_evaluation(&self) -> Result<()> {
        match (&self.evaluation, &self.exported.findings.in_training_mode) {
            (None, Some(operation)) => Err(Error::invalid(format!(
                "the model was exported only in training mode, so evaluating it would still run {operation}. \
                 Export it with nilas.export, which saves both modes"
            ))),
            _ => Ok(()),
        }
    }

    /// Fails if the archive has no graph that is right for training, though such a model can be trained.
    pub fn check_training(&self) -> Result<()> {
        let findings = &self.exported.findings;
        match (&self.evaluation, &findings.in_training_mode, &findings.in_evaluation_mode) {
            (None, None, Some(operation)) => Err(Error::invalid(format!(
                "the model was exported in evaluation mode, so training leaves off {operation}. Export it \
                 with nilas.export, which saves both modes"
            ))),
            _ => Ok(()),
        }
    }

    /// Has the backward pass compute the activations of these modules again, as
    /// [`recompute`](nilas_core::recompute()) does. A `*` in a path stands for any one name, as in
    /// `model.layers.*`. It is an error if a path matches no module that the graph calls.
    pub fn recompute(&mut self, paths: &[impl AsRef<str>]) -> Result<()> {
        let matches = |pattern: &str, path: &str| {
            let is_same = |(wanted, name): (&str, &str)| wanted == name || wanted == "*";
            let lens = [pattern, path].map(|own| own.split('.').count());
            !path.is_empty()
                && lens[0] == lens[1]
                && pattern.split('.').zip(path.split('.')).all(is_same)
        };
        for pattern in paths.iter().map(AsRef::as_ref) {
            ensure!(
                !graph::find_blocks(&self.exported, |path| matches(pattern, path)).is_empty(),
                "the model calls no module {pattern:?}. For the blocks in a ModuleList, end the path in .*"
            );
        }
        let is_chosen = |path: &str| paths.iter().any(|pattern| matches(pattern.as_ref(), path));
        self.blocks = graph::find_blocks(&self.exported, is_chosen);
        Ok(())
    }

    /// Sets `requires_grad` for each parameter with a name that is chosen, and returns how many those are. Any
    /// of a tied parameter's names chooses it.
    pub fn set_trainable(
        &mut self,
        is_chosen: impl Fn(&str) -> bool,
        requires_grad: bool,
    ) -> usize {
        self.state.set_trainable(is_chosen, requires_grad)
    }

    /// The gradient of each parameter that is trained, with PyTorch's name and layout. A parameter that the
    /// loss doesn't depend on gets zeros.
    pub fn gradients(&self, gradients: &Gradients) -> Vec<(String, Value)> {
        self.named(|number, _| self.state.gradient(number, gradients))
    }

    /// Each buffer, as PyTorch's `named_buffers` gives them.
    pub fn buffers(&self) -> Vec<(String, Value)> {
        self.named(|number, role| {
            matches!(role, Role::Buffer { .. }).then(|| self.state.read(number))
        })
    }

    /// Writes the model's `state_dict` as safetensors, which the original model loads with `strict=True`.
    /// LoRA adapters are merged into their weights. The file is whole or absent.
    ///
    /// In a program that trains, call it inside the trainer's `with_whole_model`, which is right on any
    /// number of ranks, sharded or not.
    pub fn export(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        if path.extension().is_none_or(|extension| extension != "safetensors") {
            return Err(Error::writing(path, "an export's name must end in .safetensors"));
        }
        let tensors = with_plain_errors(|| {
            let merged = self.valid().materialize();
            let is_saved =
                |role| matches!(role, Role::Parameter | Role::Buffer { is_persistent: true });
            let values =
                merged.named(|number, role| is_saved(role).then(|| merged.state.read(number)));
            values
                .into_iter()
                .map(|(name, value)| Ok((name, value.into_data()?)))
                .collect::<Result<Vec<_>>>()
        })?;
        let record = FileLayout::metadata(Convention::PyTorch, BTreeSet::new())?;
        let metadata: Vec<_> = record.iter().map(|(key, value)| (*key, value.as_str())).collect();
        write_tensors(path, &tensors, &metadata)
    }

    /// A tied tensor comes under each of its names.
    fn named(&self, value_of: impl Fn(usize, Role) -> Option<Value>) -> Vec<(String, Value)> {
        let mut all = Vec::new();
        for (number, description) in self.state.descriptions() {
            if let Some(value) = value_of(number, description.role) {
                let value = self.state.in_pytorchs_layout(number, value);
                all.extend(description.names.iter().map(|name| (name.clone(), value.clone())));
            }
        }
        all
    }
}

impl Module for Program {
    fn collect_devices(&self, devices: Devices) -> Devices {
        self.state.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self { state: self.state.fork(device), ..self }
    }

    fn to_device(self, device: &Device) -> Self {
        Self { state: self.state.to_device(device), ..self }
    }

    fn train(self) -> Self {
        Self { state: self.state.train(), is_training: self.is_training.train(), ..self }
    }

    fn valid(&self) -> Self {
        Self { state: self.state.valid(), is_training: self.is_training.valid(), ..self.clone() }
    }

    fn materialize(self) -> Self {
        Self { state: self.state.materialize(), ..self }
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.state.visit(visitor);
        visitor.visit_flag(&self.is_training);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        Self {
            state: self.state.map(mapper),
            is_training: mapper.map_flag(self.is_training),
            ..self
        }
    }
}

/// A replayed step is recorded anew when this text changes, so it shows all that decides the operations.
impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Program")
            .field("operations", &self.exported.nodes.len())
            .field("is_training", &self.is_training.is_enabled())
            .field("recomputed", &Vec::from_iter(self.blocks.iter().map(|block| &block.nodes)))
            .finish_non_exhaustive()
    }
}

impl ModuleDisplayDefault for Program {
    fn content(&self, content: Content) -> Option<Content> {
        content.add_formatted(&format!("{self:?}")).optional()
    }

    fn num_params(&self) -> usize {
        Module::num_params(self)
    }
}

impl ModuleDisplay for Program {}
