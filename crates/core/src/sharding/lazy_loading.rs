//! Weights that are read only when they are used.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId, Parameter};
use burn::tensor::{Bool, Int, Shape, Tensor, TensorData};

use super::gathered::map_in_place;
use crate::api::weights::{
    Convention, FieldTracker, FileLayout, in_place_of, note_loaded, transposed,
};
use crate::base::notice::short_list;
use crate::base::panic::raise;
use crate::files::tensor_reader::TensorReader;
use crate::{Error, Result};

/// Gives `module` the weights of a safetensors file that has them under their paths, as
/// [`Checkpoint::join`](crate::Checkpoint::join) writes them. A file that says it has PyTorch's
/// layout, as an export does, is converted.
///
/// A parameter that hasn't been used yet reads its tensor at its first use. So a trainer that shards
/// parameters has only one whole at a time. The names and sizes are checked now, and after an error
/// nothing has changed. A matrix whose axes are swapped is found only at its first use.
pub fn load_lazily(module: &mut impl Module, path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    let file = Arc::new(TensorReader::open(path)?);
    let layout = FileLayout::read(path, Convention::Nilas)?;
    let mut lister = Lister { layout: &layout, fields: FieldTracker::default(), slots: Vec::new() };
    module.visit(&mut lister);
    let sources = find_sources(&file, &layout, lister.slots);
    let sources = sources.map_err(|cause| Error::reading(path, cause))?;
    note_loaded(sources.keys().copied());
    map_in_place(module, &mut Loader { file, sources });
    Ok(())
}

/// A place where the module holds a tensor. A tied parameter has several.
#[derive(Clone)]
struct Slot {
    id: ParamId,
    /// The tensor's name in the file.
    name: String,
    counter: Option<String>,
    shape: Shape,
    is_lazy: bool,
    is_linear: bool,
    is_transposed: bool,
    /// An adapter's weights may be missing, since PyTorch's files hold models without adapters.
    is_optional: bool,
}

impl Slot {
    /// Compares the shape in the file with one that the module holds.
    fn check_shape(&self, found: &[usize], held: &[usize]) -> std::result::Result<(), String> {
        let mut wanted = held.to_vec();
        if self.is_transposed {
            wanted.reverse();
        }
        if found == wanted {
            return Ok(());
        }
        Err(format!("its {} has the shape {found:?}, not {wanted:?}", self.name))
    }
}

/// Chooses the tensor that each parameter reads, or lists every mismatch.
fn find_sources(
    file: &TensorReader,
    layout: &FileLayout,
    slots: Vec<Slot>,
) -> Result<HashMap<ParamId, Slot>> {
    let mut sources = HashMap::new();
    let mut problems = Vec::new();
    for slot in &slots {
        let Some(found) = file.shape(&slot.name) else { continue };
        // A lazy `Linear` with column layout reports its shape before the transposition.
        let swapped: Vec<_> = slot.shape.iter().rev().copied().collect();
        if !(slot.is_lazy && slot.check_shape(found, &swapped).is_ok()) {
            problems.extend(slot.check_shape(found, &slot.shape).err());
        }
        sources.entry(slot.id).or_insert_with(|| slot.clone());
    }
    let missing = slots.iter().filter(|slot| !sources.contains_key(&slot.id) && !slot.is_optional);
    problems.extend(missing.map(|slot| format!("it lacks {}", slot.name)));
    let known: BTreeSet<_> =
        slots.iter().flat_map(|slot| slot.counter.iter().chain([&slot.name])).collect();
    let spare = file.names().filter(|name| !known.contains(name));
    problems.extend(spare.map(|name| format!("the model has no {name}")));
    if !problems.is_empty() {
        return Err(Error::invalid(short_list(&problems, "; ")));
    }
    let linears = sources.values().filter(|slot| slot.is_linear);
    layout.check_is_certain(linears.map(|slot| slot.shape.as_slice()))?;
    Ok(sources)
}

struct Lister<'a> {
    layout: &'a FileLayout,
    fields: FieldTracker,
    slots: Vec<Slot>,
}

impl Lister<'_> {
    fn add<T: Parameter>(&mut self, param: &Param<T>) {
        let FileLayout { convention, untransposed, .. } = self.layout;
        let name = self.fields.name(*convention);
        let is_pytorch = *convention == Convention::PyTorch;
        let is_exempt = untransposed.as_ref().is_some_and(|names| names.contains(&name));
        let shape = param.lazy_shape();
        let is_linear = self.fields.is_linear_weight() && shape.num_dims() == 2;
        self.slots.push(Slot {
            id: param.id,
            name,
            counter: self.fields.counter(*convention),
            shape,
            is_lazy: !param.is_initialized(),
            is_linear,
            is_transposed: is_pytorch && is_linear && !is_exempt,
            is_optional: is_pytorch && self.fields.is_in_adapter(),
        });
    }
}

impl ModuleVisitor for Lister<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.fields.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.fields.exit();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.add(param);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param);
    }
}

struct Loader {
    file: Arc<TensorReader>,
    sources: HashMap<ParamId, Slot>,
}

impl Loader {
    /// Returns a function that reads a parameter's values, given its true shape.
    fn reader(&self, id: ParamId) -> Option<impl Fn(&[usize]) -> TensorData + Send + Sync + use<>> {
        let slot = self.sources.get(&id)?.clone();
        let file = Arc::clone(&self.file);
        Some(move |shape: &[usize]| {
            let data = file.read(&slot.name).unwrap_or_else(|error| raise(error));
            if let Err(problem) = slot.check_shape(data.shape(), shape) {
                raise(Error::reading(file.path(), problem));
            }
            if slot.is_transposed { transposed(data) } else { data }
        })
    }
}

impl ModuleMapper for Loader {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(read) = self.reader(param.id) else { return param };
        param.init_mapper(move |old| {
            let data = read(&old.dims()).convert_dtype(old.dtype());
            in_place_of(
                &old,
                Tensor::from_data(data, (&old.device().without_autodiff(), old.dtype())),
            )
        })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        let Some(read) = self.reader(param.id) else { return param };
        param.init_mapper(move |old| {
            Tensor::from_data(read(&old.dims()), (&old.device(), old.dtype()))
        })
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        let Some(read) = self.reader(param.id) else { return param };
        param.init_mapper(move |old| {
            Tensor::from_data(read(&old.dims()), (&old.device(), old.dtype()))
        })
    }
}
