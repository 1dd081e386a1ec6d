use burn::module::{Module, ModuleVisitor};
use nilas_core::{Error, Result};

use crate::nn::SYNCHRONIZED;

/// Fails if the model has one of Burn's own `BatchNorm` layers, which can't pool its statistics
/// over the ranks.
pub fn check_sync_batchnorm<M: Module>(model: &M) -> Result<()> {
    let mut finder = Finder::default();
    model.visit(&mut finder);
    let Some(path) = finder.stock_batch_norm else { return Ok(()) };
    Err(Error::invalid(format!(
        "the layer {path} is Burn's BatchNorm, which sync_batchnorm can't reach; make its type \
         nilas_precision::nn::BatchNorm, and add .into() after its init"
    )))
}

#[derive(Default)]
struct Finder {
    path: Vec<String>,
    /// How many of Nilas's wrappers the visit is inside.
    wrappers: usize,
    /// The path of the first one.
    stock_batch_norm: Option<String>,
}

impl ModuleVisitor for Finder {
    fn enter_module(&mut self, name: &str, container: &str) {
        if container == SYNCHRONIZED.0 {
            self.wrappers += 1;
        } else if container == SYNCHRONIZED.1 {
            self.wrappers -= 1;
        } else if self.wrappers == 0 && (container, name) == ("Struct:BatchNorm", "running_mean") {
            self.stock_batch_norm.get_or_insert_with(|| self.path.join("."));
        }
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }
}
