//! Gives a module stored weights.

use std::collections::{HashMap, HashSet};

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::{Bool, Int, Shape, Tensor, TensorData};
use nilas_kernels::AnyTensor;

use super::discrete::Discrete;
use super::listing::Weights;
use super::origin::note_loaded;
use super::paths::PathTracker;
use super::replacing::Replacements;
use crate::base::notice::{short_list, warn};
use crate::base::panic::guarded;
use crate::{Error, Result, ensure};

/// The form that stored tensors are in.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// As each layer saves them: a `Linear` of `LinearLayout::Col` transposes its weight.
    Saved,
    /// As the module holds them. Checkpoints use it, since a save mapper may lose bits.
    Held,
}

impl Weights {
    /// Gives `module` the stored values, through each layer's load mapper. Paths and shapes must
    /// match exactly; types are converted. After an error the module is unchanged.
    ///
    /// An integer or Boolean parameter that isn't stored keeps its value, with a warning.
    pub fn load(module: &mut impl Module, stored: HashMap<String, TensorData>) -> Result<()> {
        Self::give(Form::Saved, module, stored).map(note_loaded)
    }

    /// Returns the ids of the float parameters that got values.
    pub(crate) fn give(
        form: Form,
        module: &mut impl Module,
        stored: HashMap<String, TensorData>,
    ) -> Result<Vec<ParamId>> {
        // A pending update of running statistics would otherwise overwrite what is loaded.
        Self::of(module);
        let mut loader = Loader {
            form,
            stored,
            path: PathTracker::default(),
            seen: HashSet::new(),
            floats: Vec::new(),
            discrete: Vec::new(),
            absent: Vec::new(),
            outcome: Ok(()),
        };
        module.visit(&mut loader);
        loader.outcome?;
        if let Some(path) = loader.stored.keys().min() {
            return Err(Error::invalid(format!(
                "the stored weights have {path}, and the model doesn't"
            )));
        }
        // Format 1 of checkpoints has floats only.
        if !loader.absent.is_empty() {
            let paths = short_list(&loader.absent, ", ");
            warn(format!("the stored weights lack {paths}, which the model keeps as it is"));
        }
        let ids = loader.floats.iter().map(|(id, _)| *id).collect();
        Replacements::floats(loader.floats).and_discrete(loader.discrete).apply(module);
        Ok(ids)
    }
}

/// Gives `module` all its weights, each laid out as the module holds it. Those of `from_file` count
/// as loaded. The others, such as a new head's, are the module's own and may be a random draw.
pub fn load_held(
    module: &mut impl Module,
    weights: HashMap<String, TensorData>,
    from_file: impl IntoIterator<Item = ParamId>,
) -> Result<()> {
    Weights::give(Form::Held, module, weights)?;
    note_loaded(from_file);
    Ok(())
}

struct Loader {
    form: Form,
    stored: HashMap<String, TensorData>,
    path: PathTracker,
    seen: HashSet<ParamId>,
    floats: Vec<(ParamId, AnyTensor)>,
    discrete: Vec<(ParamId, Discrete)>,
    absent: Vec<String>,
    outcome: Result<()>,
}

/// `$tensor` after the load mapper of `$param`, if the form calls for it and the shapes then agree.
macro_rules! mapped {
    ($loader:ident, $param:ident, $data:ident, $tensor:expr) => {{
        let stored = $data.shape().clone();
        let tensor = match stored.num_dims() == D {
            true => $tensor,
            false => None,
        };
        let tensor = match $loader.form {
            Form::Held => tensor,
            Form::Saved => {
                tensor.map(|tensor| $param.clone().transform_for_load(tensor, $param.id).val())
            }
        };
        tensor.filter(|tensor| tensor.shape() == $param.shape()).ok_or_else(|| {
            let expected = match $loader.form {
                Form::Held => $param.shape(),
                Form::Saved => $param.transform_for_save().shape(),
            };
            shapes_differ($loader.path.current(), &expected, &stored)
        })
    }};
}

fn shapes_differ(path: &str, expected: &Shape, stored: &Shape) -> Error {
    Error::invalid(format!(
        "{path} has the shape {:?} in the model and {:?} in the stored weights",
        expected.as_slice(),
        stored.as_slice()
    ))
}

impl Loader {
    /// Has `load` take the stored values of the parameter `id`, unless it is tied to an earlier one.
    fn visit(
        &mut self,
        id: ParamId,
        load: impl FnOnce(&mut Self, Option<TensorData>) -> Result<()>,
    ) {
        if self.outcome.is_ok() && self.seen.insert(id) {
            let data = self.stored.remove(self.path.current());
            self.outcome = guarded(|| load(self, data));
        }
    }

    fn like(&self, current: impl Into<Discrete>, data: &TensorData) -> Result<Discrete> {
        current.into().like(data).map_err(|error| error.context(self.path.current()))
    }
}

impl ModuleVisitor for Loader {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.path.enter(name, container);
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        self.path.exit(name, container);
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.visit(param.id, |loader, data| {
            let path = loader.path.current();
            let data = data.ok_or_else(|| {
                Error::invalid(format!("the model has {path}, and the stored weights don't"))
            })?;
            ensure!(
                data.dtype().is_float(),
                "{path} holds floats in the model, and none where it is stored"
            );
            let upload = |data: TensorData| {
                AnyTensor::from_data(data.convert_dtype(param.dtype()), &param.device())?
                    .into_tensor::<D>()
            };
            let tensor = mapped!(loader, param, data, Some(upload(data)?))?;
            loader.floats.push((param.id, tensor.into()));
            Ok(())
        });
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.visit(param.id, |loader, data| {
            let Some(data) = data else {
                loader.absent.push(loader.path.current().to_owned());
                return Ok(());
            };
            let tensor =
                mapped!(loader, param, data, loader.like(param.val(), &data)?.into_int::<D>())?;
            loader.discrete.push((param.id, tensor.into()));
            Ok(())
        });
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.visit(param.id, |loader, data| {
            let Some(data) = data else {
                loader.absent.push(loader.path.current().to_owned());
                return Ok(());
            };
            let tensor =
                mapped!(loader, param, data, loader.like(param.val(), &data)?.into_bool::<D>())?;
            loader.discrete.push((param.id, tensor.into()));
            Ok(())
        });
    }
}
