//! Makes the weights of Burn's stock layers follow autocast.

use std::collections::HashSet;
use std::sync::Once;

use burn::module::{
    LoraAdapter, Module, ModuleMapper, ModuleVisitor, Param, ParamId, Reparameterization,
    Reparameterizer,
};
use burn::tensor::{Device, FloatDType, Tensor};
use nilas_core::internal::{raise, warn};
use nilas_core::{Error, Result};
use nilas_kernels::autodiff::cast_embedding_table;
use nilas_kernels::compute_dtype;
use nilas_kernels::device::runs_ahead;

use crate::cast::{RELEASING, cast_to};
use crate::lora::{self, Adapters, AutocastLora};
use crate::nn::ADAPTED;
use crate::{PrecisionMode, cast};

/// Stock layers that hold or make `f32` tensors, each with a field that tells it from a namesake.
const NEEDS_ADAPTING: [(&str, &str); 6] = [
    ("BatchNorm", "running_mean"),
    ("Lstm", "input_gate"),
    ("Gru", "update_gate"),
    ("Rnn", "gate"),
    ("PositionalEncoding", "sinusoids"),
    ("RotaryEncoding", "freq_complex"),
];

/// The stock layers that hold parameters themselves. Only `Embedding` indexes its own.
const STOCK_LAYERS: [&str; 16] = [
    "Linear",
    "Embedding",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "DeformConv2d",
    "BatchNorm",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "RmsNorm",
    "PRelu",
    "LoraAdapter",
];

/// Readies a model for a precision: its parameters are then read in the type that autocast sets.
///
/// The mixed modes leave them `f32`. `bf16-true` and `64-true` convert them for good, except that
/// a `BatchNorm` stays `f32` under the former. LoRA adapters follow too. A layer that can't is an
/// error that names it.
pub fn prepare<M: Module>(model: &mut M, mode: PrecisionMode) -> Result<()> {
    if mode == PrecisionMode::F32 {
        return Ok(());
    }
    let mut inspector = Inspector::new(mode);
    model.visit(&mut inspector);
    if let Some(objection) = inspector.objection {
        return Err(Error::invalid(objection));
    }
    let mut ready = model.clone();
    if mode.converts_weights() {
        ready = ready.map(&mut Converter { dtype: mode.compute_dtype(), in_batch_norm: 0 });
    }
    let (plain, adapters) = detach(&ready);
    let mut add = AddAutocast { tables: inspector.embedding_tables, adapted: HashSet::new() };
    add.adapted.extend(adapters.keys().cloned());
    *model = lora::attach::<AutocastLora, M>(plain.apply_reparameterization(add), adapters);
    Ok(())
}

/// Fails if the model has one of Burn's own `BatchNorm` layers, which can't pool its statistics over ranks.
pub fn check_sync_batchnorm<M: Module>(model: &M) -> Result<()> {
    let mut inspector = Inspector::new(PrecisionMode::F32);
    model.visit(&mut inspector);
    inspector.stock_batch_norm.map_or(Ok(()), |path| {
        Err(Error::invalid(format!(
            "the layer {path} is Burn's BatchNorm, which sync_batchnorm can't reach; make its type \
         nilas_precision::nn::BatchNorm, and add .into() after its init"
        )))
    })
}

/// For a step that isn't compiled: warns, once, of a parameter whose lookups Burn would sum in half
/// precision. Nothing tells whether the model indexes it.
pub fn warn_of_own_parameters<M: Module>(
    model: &M,
    mode: PrecisionMode,
    compiled_on: Option<&Device>,
) {
    static WARNED: Once = Once::new();
    let is_half = matches!(mode.compute_dtype(), FloatDType::F16 | FloatDType::BF16);
    if !is_half || compiled_on.is_some_and(runs_ahead) {
        return;
    }
    let mut inspector = Inspector::new(mode);
    model.visit(&mut inspector);
    if let Some(path) = inspector.own_parameter {
        WARNED.call_once(|| {
            warn(format!(
                "{path} is in no stock layer. If the model indexes such a parameter with select, gather or \
                 embedding, do that inside full_precision: this step isn't compiled, so under {mode} Burn \
                 would lose much of the gradient of an index that is repeated"
            ));
        });
    }
}

/// Undoes what [`prepare`] attached for the same `mode`, and leaves LoRA adapters as they were.
pub fn release<M: Module>(model: &mut M, mode: PrecisionMode) {
    if mode != PrecisionMode::F32 {
        let (plain, adapters) = detach(model);
        *model = lora::attach::<LoraAdapter, M>(plain, adapters);
    }
}

fn detach<M: Module>(model: &M) -> (M, Adapters) {
    RELEASING.set(true);
    let parts = lora::detach(model);
    RELEASING.set(false);
    parts
}

#[derive(Module, Debug)]
struct Autocast {
    #[module(skip)]
    is_embedding_table: bool,
}

impl Reparameterization for Autocast {
    const NAME: &'static str = "autocast";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        let dtype = compute_dtype();
        if RELEASING.get() {
            base
        } else if self.is_embedding_table && matches!(dtype, FloatDType::F16 | FloatDType::BF16) {
            cast_embedding_table(base, dtype, warn_of_half_sum)
                .unwrap_or_else(|error| raise(error.into()))
        } else {
            cast(base)
        }
    }
}

fn warn_of_half_sum() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        warn(
            "an Embedding's gradient was summed in half precision, which loses much of a frequent \
             token's; call nilas_precision::backward(&loss) in place of loss.backward()",
        );
    });
}

struct AddAutocast {
    tables: HashSet<ParamId>,
    /// The paths that get a LoRA adapter, which casts too.
    adapted: HashSet<String>,
}

impl Reparameterizer for AddAutocast {
    type Reparam = Autocast;

    fn reparameterize<const D: usize>(
        &mut self,
        path: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Autocast>) {
        let is_embedding_table = self.tables.contains(&param.id);
        (param, (!self.adapted.contains(path)).then_some(Autocast { is_embedding_table }))
    }
}

struct Inspector {
    mode: PrecisionMode,
    path: Vec<String>,
    /// How many `Adapted` wrappers we are inside.
    adapted: usize,
    objection: Option<String>,
    /// The first one's path.
    stock_batch_norm: Option<String>,
    /// The path of the first trainable parameter that may be a table, and is in no stock layer.
    own_parameter: Option<String>,
    /// The innermost struct around each part of the path.
    layers: Vec<String>,
    is_in_embedding: bool,
    embedding_tables: HashSet<ParamId>,
}

impl Inspector {
    fn new(mode: PrecisionMode) -> Self {
        Self {
            mode,
            path: Vec::new(),
            adapted: 0,
            objection: None,
            stock_batch_norm: None,
            own_parameter: None,
            layers: Vec::new(),
            is_in_embedding: false,
            embedding_tables: HashSet::new(),
        }
    }
}

impl ModuleVisitor for Inspector {
    fn enter_module(&mut self, name: &str, container: &str) {
        let path = || self.path.join(".");
        let mode = self.mode;
        let layer = container.strip_prefix("Struct:").unwrap_or_default();
        if container == ADAPTED.0 {
            self.adapted += 1;
        } else if container == ADAPTED.1 {
            self.adapted -= 1;
        } else if container == "Reparameterization" && ![Autocast::NAME, lora::NAME].contains(&name)
        {
            self.objection.get_or_insert(format!(
                "{} has the reparameterization {name:?}, and Burn can't add the one that {mode} needs; \
                 merge it with materialize(), or use 32-true",
                path()
            ));
        } else if self.adapted == 0 && NEEDS_ADAPTING.contains(&(layer, name)) {
            if layer == "BatchNorm" {
                self.stock_batch_norm.get_or_insert_with(path);
            }
            self.objection.get_or_insert(format!(
                "the layer {} is Burn's {layer}, which can't compute in {mode}; make its type \
                 nilas_precision::nn::Adapted<{layer}>, and add .into() after its init",
                path()
            ));
        }
        self.is_in_embedding = (layer, name) == ("Embedding", "weight");
        let outer = self.layers.last().filter(|_| layer.is_empty());
        self.layers.push(outer.map_or(layer.to_owned(), String::clone));
        self.path.push(name.to_owned());
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if self.is_in_embedding {
            self.embedding_tables.insert(param.id);
        }
        let layer = self.layers.last().map_or("", String::as_str);
        // A filter, a bias or a gain is no table.
        let name = self.path.last().map_or("", String::as_str);
        let may_be_table = D < 4 && !["bias", "gamma", "beta"].contains(&name);
        if may_be_table && !STOCK_LAYERS.contains(&layer) && param.is_require_grad() {
            self.own_parameter.get_or_insert_with(|| self.path.join("."));
        }
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.is_in_embedding = false;
        self.layers.pop();
        self.path.pop();
    }
}

struct Converter {
    dtype: FloatDType,
    in_batch_norm: usize,
}

impl ModuleMapper for Converter {
    fn enter_module(&mut self, _: &str, container: &str) {
        self.in_batch_norm += usize::from(container == "Struct:BatchNorm");
    }

    fn exit_module(&mut self, _: &str, container: &str) {
        self.in_batch_norm -= usize::from(container == "Struct:BatchNorm");
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        // Converting tied parameters again would make them two nodes of the autodiff graph.
        let is_converted = param.dtype() == self.dtype.into();
        if is_converted || (self.in_batch_norm > 0 && self.dtype != FloatDType::F64) {
            return param;
        }
        param.map(|tensor| {
            let trainable = tensor.is_require_grad();
            cast_to(tensor, self.dtype).detach().set_require_grad(trainable)
        })
    }
}
