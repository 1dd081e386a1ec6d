//! Weights that are read only when they are used.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use burn::module::{Module, ModuleMapper, Param, ParamId, Parameter};
use burn::tensor::{Bool, Int, Tensor, TensorData};

use super::loan::map_in_place;
use crate::api::weights::{PathTracker, in_place_of};
use crate::base::notice::short_list;
use crate::base::panic::raise;
use crate::files::tensor_reader::TensorReader;
use crate::{Error, Result};

/// Gives `module` the weights of a safetensors file that has them under their paths, as
/// [`Checkpoint::join`](crate::Checkpoint::join) writes them.
///
/// A parameter that hasn't been used yet reads its tensor at its first use. So a trainer that shards
/// parameters has only one whole at a time. The names and sizes are checked now, and after an error
/// nothing has changed. A matrix that is transposed is found only at its first use.
pub fn load_lazily(module: &mut impl Module, path: impl AsRef<Path>) -> Result<()> {
    let file = Arc::new(TensorReader::open(path.as_ref())?);
    for loads in [false, true] {
        let mut loader = Loader {
            file: &file,
            loads,
            path: PathTracker::default(),
            names: HashMap::new(),
            problems: Vec::new(),
        };
        map_in_place(module, &mut loader);
        let spare = file.names().filter(|name| !loader.names.values().any(|known| known == name));
        let spare: Vec<_> = spare.map(|name| format!("the model has no {name}")).collect();
        loader.problems.extend(spare);
        if !loader.problems.is_empty() {
            return Err(Error::reading(path.as_ref(), short_list(&loader.problems, "; ")));
        }
    }
    Ok(())
}

struct Loader<'a> {
    file: &'a Arc<TensorReader>,
    /// Otherwise it only checks.
    loads: bool,
    path: PathTracker,
    /// A tied parameter has its first path.
    names: HashMap<ParamId, String>,
    problems: Vec<String>,
}

impl Loader<'_> {
    /// What reads a parameter's values for its true shape, if it is to be loaded.
    fn reader<T: Parameter>(
        &mut self,
        param: &Param<T>,
    ) -> Option<impl Fn(&[usize]) -> TensorData + Send + Sync + use<T>> {
        let name =
            self.names.entry(param.id).or_insert_with(|| self.path.current().to_owned()).clone();
        let misfit = |name: &str, found: &[usize], shape: &[usize]| {
            format!("its {name} has the shape {found:?}, not {shape:?}")
        };
        let shape = param.lazy_shape();
        // A lazy `Linear` of column layout tells the shape that it is yet to transpose.
        let may_fit = |found: &[usize]| {
            found == &shape[..] || (!param.is_initialized() && found.iter().rev().eq(shape.iter()))
        };
        match self.file.shape(&name) {
            None => self.problems.push(format!("it lacks {name}")),
            Some(found) if !may_fit(found) => self.problems.push(misfit(&name, found, &shape)),
            Some(_) => {}
        }
        let file = Arc::clone(self.file);
        self.loads.then_some(move |shape: &[usize]| {
            let data = file.read(&name).unwrap_or_else(|error| raise(error));
            if &data.shape()[..] != shape {
                raise(Error::reading(file.path(), misfit(&name, data.shape(), shape)));
            }
            data
        })
    }
}

impl ModuleMapper for Loader<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.path.enter(name, container);
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        self.path.exit(name, container);
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(read) = self.reader(&param) else { return param };
        param.init_mapper(move |old| {
            let data = read(&old.dims()).convert_dtype(old.dtype());
            in_place_of(
                &old,
                Tensor::from_data(data, (&old.device().without_autodiff(), old.dtype())),
            )
        })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        let Some(read) = self.reader(&param) else { return param };
        param.init_mapper(move |old| {
            Tensor::from_data(read(&old.dims()), (&old.device(), old.dtype()))
        })
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        let Some(read) = self.reader(&param) else { return param };
        param.init_mapper(move |old| {
            Tensor::from_data(read(&old.dims()), (&old.device(), old.dtype()))
        })
    }
}
