//! Attaches LoRA adapters to the layers that the user names.

use std::any::Any;
use std::collections::{BTreeSet, HashMap, HashSet};

use burn::module::{LoraAdapter, Module, ModuleVisitor, Param, ParamId, Reparameterizer};
use burn::tensor::{DType, Device, Distribution, Tensor};

use super::layout::{Convention, FieldTracker};
use crate::base::notice::short_list;
use crate::{Error, Result, ensure};

/// Says which layers get LoRA adapters and which train in full, as PEFT's `LoraConfig` does.
///
/// A name matches a module whose path equals it or ends with it after a dot. So `q_proj` and
/// `attn.q_proj` both match `layers.3.attn.q_proj`.
///
/// ```
/// use burn::nn::{Linear, LinearConfig};
/// use burn::prelude::*;
///
/// #[derive(Module, Debug)]
/// struct Classifier {
///     hidden: Linear,
///     head: Linear,
/// }
///
/// let layer = |outputs| LinearConfig::new(16, outputs).init(&Device::flex());
/// let mut model = Classifier { hidden: layer(16), head: layer(3) };
/// let lora = nilas_core::LoraConfig::new(4, 8.0);
/// lora.target_modules(["hidden"]).modules_to_save(["head"]).apply(&mut model)?;
/// assert!(model.hidden.weight.adapter().is_some());
/// # Ok::<(), nilas_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LoraConfig {
    rank: usize,
    alpha: f64,
    target_modules: Vec<String>,
    modules_to_save: Vec<String>,
}

impl LoraConfig {
    /// Each adapter adds `alpha / rank` times a product of that rank to its weight.
    pub fn new(rank: usize, alpha: f64) -> Self {
        Self { rank, alpha, target_modules: Vec::new(), modules_to_save: Vec::new() }
    }

    /// Names the layers that get adapters. Each must hold a matrix, as a `Linear` or an `Embedding` does.
    pub fn target_modules(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { target_modules: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Names the modules that train in full and get no adapters, such as a new head.
    pub fn modules_to_save(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { modules_to_save: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Attaches the adapters, and freezes every other parameter outside `modules_to_save`.
    ///
    /// A weight that is tied to others shares one adapter with them. Lazy weights stay lazy. It is an
    /// error if a name matches nothing, and the model is then unchanged.
    pub fn apply(&self, model: &mut impl Module) -> Result<()> {
        let Self { rank, alpha, .. } = *self;
        ensure!((1..=1 << 16).contains(&rank), "LoRA's rank must be from 1 to 65,536, not {rank}");
        ensure!(alpha.is_finite() && alpha > 0.0, "LoRA's alpha must be above 0, not {alpha}");
        let places = list_places(model);
        if let Some(place) = places.iter().find(|place| place.is_in_adapter) {
            return Err(Error::invalid(format!(
                "the model already has the adapter {}; merge it with materialize() first",
                place.path
            )));
        }
        let saved = self.saved_parameters(&places)?;
        let targets = self.target_parameters(&places, &saved)?;
        // Burn would keep the reparameterization that a weight has, and silently drop the adapter.
        let is_taken = |place: &&Place| place.is_reparameterized && targets.contains_key(&place.id);
        if let Some(place) = places.iter().find(is_taken) {
            return Err(Error::invalid(format!(
                "{} already has a reparameterization, and Burn allows only one. If that is mixed \
                 precision's, attach LoRA before prepare, before the fit, or in the setup hook",
                place.path
            )));
        }
        let attacher = Attacher { config: self, saved, targets, adapters: HashMap::new() };
        replace_with::replace_with_or_abort(model, |model| {
            model.apply_reparameterization(attacher)
        });
        Ok(())
    }

    fn saved_parameters(&self, places: &[Place]) -> Result<HashSet<ParamId>> {
        let mut saved = HashSet::new();
        for name in &self.modules_to_save {
            let inside: Vec<_> = places.iter().filter(|place| place.is_inside(name)).collect();
            ensure!(
                !inside.is_empty(),
                "LoRA's modules_to_save has {name:?}, and the model has no such module with parameters"
            );
            saved.extend(inside.iter().map(|place| place.id));
        }
        Ok(saved)
    }

    /// Returns each parameter that gets an adapter, and whether it is an embedding table.
    fn target_parameters(
        &self,
        places: &[Place],
        saved: &HashSet<ParamId>,
    ) -> Result<HashMap<ParamId, bool>> {
        let matrices = places.iter().filter(|place| place.axes == 2);
        let names: BTreeSet<_> =
            matrices.filter_map(|place| place.layer().rsplit('.').next()).collect();
        let choices = short_list(&Vec::from_iter(names), ", ");
        ensure!(!self.target_modules.is_empty(), "LoRA needs target_modules, such as {choices}");
        let mut targets = HashMap::new();
        for name in &self.target_modules {
            let is_named = |path: &str| format!(".{path}").ends_with(&format!(".{name}"));
            let named =
                places.iter().filter(|place| is_named(place.layer()) || is_named(&place.path));
            let named: Vec<_> = named.collect();
            if let Some(place) = named.iter().find(|place| place.axes > 2) {
                return Err(Error::invalid(format!(
                    "LoRA's target {name:?} matches {}, which has {} axes, and only matrices can be \
                     adapted; to train that layer, list it in modules_to_save",
                    place.path, place.axes
                )));
            }
            let matrices: Vec<_> = named.into_iter().filter(|place| place.axes == 2).collect();
            ensure!(
                !matrices.is_empty(),
                "LoRA's target {name:?} matches no layer that holds a matrix; the model has {choices}"
            );
            let adapted: Vec<_> =
                matrices.iter().filter(|place| !saved.contains(&place.id)).collect();
            ensure!(
                !adapted.is_empty(),
                "LoRA's target {name:?} matches only weights that modules_to_save trains in full"
            );
            targets.extend(adapted.iter().map(|place| (place.id, place.is_table)));
        }
        Ok(targets)
    }
}

/// One place of a float parameter in a model. Tied parameters have several.
struct Place {
    id: ParamId,
    path: String,
    axes: usize,
    is_table: bool,
    is_in_adapter: bool,
    is_reparameterized: bool,
}

impl Place {
    /// The path of the module that holds the parameter.
    fn layer(&self) -> &str {
        self.path.rsplit_once('.').map_or(&self.path, |(layer, _)| layer)
    }

    fn is_inside(&self, module: &str) -> bool {
        format!(".{}.", self.path).contains(&format!(".{module}."))
    }
}

/// Lists the places in the order of a visit, in which an adapter's factors follow their weight.
fn list_places(model: &impl Module) -> Vec<Place> {
    #[derive(Default)]
    struct Lister {
        fields: FieldTracker,
        is_in_embedding: bool,
        places: Vec<Place>,
    }
    impl ModuleVisitor for Lister {
        fn enter_module(&mut self, name: &str, container: &str) {
            self.fields.enter(name, container);
            self.is_in_embedding = container == "Struct:Embedding";
            if let ("Reparameterization", Some(owner)) = (container, self.places.last_mut()) {
                owner.is_reparameterized = true;
            }
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.fields.exit();
        }

        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.places.push(Place {
                id: param.id,
                path: self.fields.name(Convention::Nilas),
                axes: D,
                is_table: self.is_in_embedding,
                is_in_adapter: self.fields.is_in_adapter(),
                is_reparameterized: false,
            });
        }
    }
    let mut lister = Lister::default();
    model.visit(&mut lister);
    lister.places
}

/// The path of each weight that has an adapter, with that of the adapter's first factor.
pub(crate) fn adapter_paths(model: &impl Module) -> Vec<(String, String)> {
    let places = list_places(model);
    let groups = places.chunk_by(|_, next| next.is_in_adapter);
    groups.filter_map(|group| Some((group[0].path.clone(), group.get(1)?.path.clone()))).collect()
}

/// Fails if tied weights have different adapters, as Burn's `apply_lora` gives them. They would
/// train apart, and no model that ties them could load the result.
pub fn check_tied_adapters(model: &impl Module) -> Result<()> {
    let places = list_places(model);
    let mut firsts = HashMap::new();
    for group in places.chunk_by(|_, next| next.is_in_adapter) {
        let weight = &group[0];
        let factors: Vec<_> = group[1..].iter().map(|factor| factor.id).collect();
        let (path, first) = firsts.entry(weight.id).or_insert((&weight.path, factors.clone()));
        ensure!(
            *first == factors,
            "{path} and {} are one tied weight, and don't have the same LoRA adapter; use Nilas's \
             LoraConfig, which gives them one",
            weight.path
        );
    }
    Ok(())
}

struct Attacher<'a> {
    config: &'a LoraConfig,
    saved: HashSet<ParamId>,
    targets: HashMap<ParamId, bool>,
    /// The adapters made so far, which tied weights share.
    adapters: HashMap<ParamId, LoraAdapter>,
}

impl Reparameterizer for Attacher<'_> {
    type Reparam = LoraAdapter;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<LoraAdapter>) {
        let is_trainable = self.saved.contains(&param.id);
        let param = param.set_require_grad(is_trainable);
        let matrix = (&param as &dyn Any).downcast_ref::<Param<Tensor<2>>>();
        let adapter = matrix.zip(self.targets.get(&param.id)).map(|(matrix, &is_table)| {
            let new = || new_adapter(self.config, matrix, is_table);
            self.adapters.entry(matrix.id).or_insert_with(new).clone()
        });
        (param, adapter)
    }
}

/// The factors are lazy, so that the trainer draws them from the run's seed. They start as PEFT's do.
fn new_adapter(config: &LoraConfig, weight: &Param<Tensor<2>>, is_table: bool) -> LoraAdapter {
    let rank = config.rank;
    // The first factor has the weight's rows, and the second its columns.
    let factor = |axis: usize| {
        let dims_for = move |weight: [usize; 2]| [[weight[0], rank], [rank, weight[1]]][axis];
        let base = weight.clone();
        let initialize = move |device: &Device, is_trainable: bool| {
            // Only the weight's value has its true shape: a lazy `Linear` may yet transpose it.
            let base = base.base();
            let dims = dims_for(base.dims());
            let bound = (base.dims()[0] as f64).sqrt().recip();
            let values = match (is_table, axis) {
                (false, 0) => Tensor::random(dims, Distribution::Uniform(-bound, bound), device),
                (true, 1) => Tensor::random(dims, Distribution::Normal(0.0, 1.0), device),
                _ => Tensor::zeros(dims, device),
            };
            let dtype = if base.dtype().is_float() { base.dtype() } else { DType::F32 };
            Tensor::<2>::cast(values, dtype).detach().set_require_grad(is_trainable)
        };
        let shape = dims_for(weight.lazy_shape().dims()).into();
        Param::uninitialized(ParamId::new(), initialize, weight.lazy_device(), true, shape)
    };
    LoraAdapter { a: factor(0), b: factor(1), scale: config.alpha / rank as f64 }
}
