//! A program's parameters, buffers and constants, as a Burn module whose paths are PyTorch's names.

mod catalog;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param, RunningState};
use burn::tensor::{DType, Device, Tensor, TensorData};
use nilas_core::{Error, Result};

use crate::archive::Archive;
use crate::value::{Kind, Value, require};
pub use catalog::{Catalog, Layer, Role};

#[derive(Clone, Debug)]
pub struct State {
    /// Each is under its number in the catalog.
    tensors: BTreeMap<usize, (Arc<Description>, Held)>,
    /// It has no autodiff.
    device: Device,
}

#[derive(Debug)]
pub struct Description {
    pub names: Vec<String>,
    pub role: Role,
    /// The shape that it has in PyTorch.
    pub shape: Vec<usize>,
    kind: Kind,
    layer: Layer,
}

#[derive(Clone, Debug)]
enum Held {
    Rank1(Param<Tensor<1>>),
    Rank2(Param<Tensor<2>>),
    Rank3(Param<Tensor<3>>),
    Rank4(Param<Tensor<4>>),
    Rank5(Param<Tensor<5>>),
    Rank6(Param<Tensor<6>>),
    /// A buffer that the graph changes. It is flat, and holds floats, since Burn has no other running state.
    Running(RunningState<Tensor<1>>),
    /// It never changes, so checkpoints needn't keep it.
    Fixed(Value),
}

/// Replaces the module that is held with the result of `$body`.
macro_rules! map_held {
    ($held:expr, $module:ident => $body:expr) => {
        match $held {
            Held::Rank1($module) => Held::Rank1($body),
            Held::Rank2($module) => Held::Rank2($body),
            Held::Rank3($module) => Held::Rank3($body),
            Held::Rank4($module) => Held::Rank4($body),
            Held::Rank5($module) => Held::Rank5($body),
            Held::Rank6($module) => Held::Rank6($body),
            Held::Running($module) => Held::Running($body),
            Held::Fixed(value) => Held::Fixed(Value::clone(&value)),
        }
    };
}

/// Evaluates `$body` for a parameter, and the other arms for the rest.
macro_rules! match_held {
    ($held:expr, $param:ident => $body:expr, $($pattern:pat => $other:expr),*) => {
        match $held {
            Held::Rank1($param) => $body,
            Held::Rank2($param) => $body,
            Held::Rank3($param) => $body,
            Held::Rank4($param) => $body,
            Held::Rank5($param) => $body,
            Held::Rank6($param) => $body,
            $($pattern => $other),*
        }
    };
}

impl State {
    pub fn load(catalog: &Catalog, archive: &mut Archive, device: &Device) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        // Views of one storage are read one after another, so that the storage is read once.
        let mut entries: Vec<_> = catalog.entries.iter().enumerate().collect();
        entries.sort_by_cached_key(|(_, entry)| entry.stored.place());
        for (number, entry) in entries {
            let (layer, name) = (entry.layer.unwrap_or(Layer::Other), &entry.names[0]);
            let data = archive
                .load(&entry.stored, layer == Layer::Linear)
                .map_err(|error| error.context(name))?;
            let kind = Kind::of(data.dtype());
            let held = match entry.role {
                _ if data.num_elements() == 0 => Held::Fixed(Value::from_data(data, device)),
                Role::Parameter if kind == Kind::Float => {
                    parameter(data, entry.is_trainable(), device)
                        .map_err(|error| error.context(name))?
                }
                _ if entry.is_updated => {
                    let flat = as_floats(Value::from_data(data, device), name).cast(DType::F32);
                    Held::Running(RunningState::new(Tensor::from_data(
                        flat.into_data(),
                        (device, DType::F32),
                    )))
                }
                _ => Held::Fixed(Value::from_data(data, device)),
            };
            let description = Description {
                names: entry.names.clone(),
                role: entry.role,
                shape: entry.shape(),
                kind,
                layer,
            };
            tensors.insert(number, (Arc::new(description), held));
        }
        Ok(Self { tensors, device: device.clone().without_autodiff() })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// A linear layer's weight comes transposed.
    pub fn read(&self, number: usize) -> Value {
        let (description, held) = &self.tensors[&number];
        let value = match_held!(held, param => Value::from(param.val()),
            Held::Running(state) => from_floats(state.value_sync(), description),
            Held::Fixed(value) => value.clone()
        );
        let mut shape = description.shape.clone();
        if description.layer == Layer::Linear {
            shape.reverse();
        }
        require!(
            value.shape() == shape || (shape.is_empty() && value.len() == 1),
            "{} has the shape {:?} in place of {shape:?}. If it is sharded, call this within with_whole_model",
            description.names[0],
            value.shape()
        );
        value.reshape(&shape).in_standard_type().cast(description.kind)
    }

    pub fn update(&self, number: usize, value: Value) {
        if let (description, Held::Running(state)) = &self.tensors[&number] {
            let value = value.detach().cast(description.kind);
            state.update(as_floats(value, &description.names[0]).cast(state.value().dtype()));
        }
    }

    pub fn descriptions(&self) -> impl Iterator<Item = (usize, &Description)> {
        self.tensors.iter().map(|(number, (description, _))| (*number, &**description))
    }

    /// Gives a tensor of this entry's held shape, such as its gradient, PyTorch's layout.
    pub fn in_pytorchs_layout(&self, number: usize, value: Value) -> Value {
        let description = &self.tensors[&number].0;
        let value = if description.layer == Layer::Linear { value.transpose(0, 1) } else { value };
        value.reshape(&description.shape)
    }

    /// It is `None` unless the entry is a parameter that is trained.
    pub fn gradient(&self, number: usize, gradients: &burn::tensor::Gradients) -> Option<Value> {
        match_held!(&self.tensors[&number].1,
            param => param.is_require_grad().then(|| {
                let weight = param.base();
                weight.grad(gradients).unwrap_or_else(|| weight.without_autodiff().zeros_like()).into()
            }),
            _ => None
        )
    }

    pub fn set_trainable(
        &mut self,
        is_chosen: impl Fn(&str) -> bool,
        requires_grad: bool,
    ) -> usize {
        let mut count = 0;
        for (description, held) in self.tensors.values_mut() {
            if description.role == Role::Parameter
                && description.names.iter().any(|name| is_chosen(name))
            {
                match_held!(held, param => *param = param.clone().set_require_grad(requires_grad), _ => {});
                count += 1;
            }
        }
        count
    }

    pub fn subset(&self, numbers: &BTreeSet<usize>) -> Self {
        let tensors =
            numbers.iter().map(|number| (*number, self.tensors[number].clone())).collect();
        Self { tensors, device: self.device.clone() }
    }

    fn map_each(mut self, mut change: impl FnMut(&Description, Held) -> Held) -> Self {
        let tensors = std::mem::take(&mut self.tensors).into_iter();
        let change = |(number, (description, held)): (usize, (Arc<Description>, Held))| {
            let held = change(&description, held);
            (number, (description, held))
        };
        Self { tensors: tensors.map(change).collect(), ..self }
    }

    fn with_fixed_on(self, device: &Device) -> Self {
        let device = device.clone().without_autodiff();
        let moved = self.map_each(|_, held| match held {
            Held::Fixed(value) => Held::Fixed(value.moved_to(&device)),
            other => other,
        });
        Self { device, ..moved }
    }
}

/// An `f32` counts exactly only up to this, which a count of tokens soon passes.
const EXACT: i64 = 1 << f32::MANTISSA_DIGITS;

/// Such a buffer is held as its quotients by [`EXACT`], followed by its remainders. BatchNorm's count of steps
/// stays below that, and a model has too many of those to spend kernels on them.
fn is_split(kind: Kind, name: &str) -> bool {
    kind == Kind::Int && !name.ends_with("num_batches_tracked")
}

fn as_floats(buffer: Value, name: &str) -> Tensor<1> {
    let mut flat = buffer.flatten();
    if is_split(flat.kind(), name) {
        let quotients = flat.clone().quotient(EXACT);
        flat = Value::cat(vec![quotients.clone(), flat - quotients * EXACT], 0);
    }
    flat.float().ranked()
}

fn from_floats(flat: Tensor<1>, description: &Description) -> Value {
    let mut flat = Value::from(flat);
    if is_split(description.kind, &description.names[0]) {
        let (len, both) = (flat.len() / 2, flat.cast(Kind::Int));
        flat = both.clone().narrow(0, 0, len) * EXACT + both.narrow(0, len, len);
    }
    flat.reshape(&description.shape)
}

fn parameter(data: TensorData, is_trainable: bool, device: &Device) -> Result<Held> {
    fn of_rank<const D: usize>(
        data: TensorData,
        is_trainable: bool,
        device: &Device,
    ) -> Param<Tensor<D>> {
        let (bytes, shape, dtype) = data.into_parts();
        let dims: [_; D] =
            std::array::from_fn(|axis| shape.as_slice().get(axis).copied().unwrap_or(1));
        let tensor = Tensor::from_data(TensorData::from_bytes(bytes, dims, dtype), (device, dtype));
        Param::from_tensor(tensor).set_require_grad(is_trainable)
    }
    Ok(match data.rank() {
        0 | 1 => Held::Rank1(of_rank(data, is_trainable, device)),
        2 => Held::Rank2(of_rank(data, is_trainable, device)),
        3 => Held::Rank3(of_rank(data, is_trainable, device)),
        4 => Held::Rank4(of_rank(data, is_trainable, device)),
        5 => Held::Rank5(of_rank(data, is_trainable, device)),
        6 => Held::Rank6(of_rank(data, is_trainable, device)),
        rank => {
            return Err(Error::invalid(format!("it has {rank} axes, and a parameter may have 6")));
        }
    })
}

impl Description {
    /// Each part of its path, with the kind of module that has that part as a field.
    fn fields(&self) -> Vec<(&str, &'static str)> {
        let mut fields: Vec<_> =
            self.names[0].split('.').map(|part| (part, "Struct:Imported")).collect();
        let last = fields.len() - 1;
        fields[last].1 = match self.layer {
            Layer::Linear => "Struct:Linear",
            Layer::Convolution => "Struct:Conv2d",
            Layer::Embedding => "Struct:Embedding",
            Layer::Other => "Struct:Imported",
        };
        fields
    }
}

impl Module for State {
    fn collect_devices(&self, mut devices: Devices) -> Devices {
        for (_, held) in self.tensors.values() {
            devices = match_held!(held, param => param.collect_devices(devices), _ => devices);
        }
        devices
    }

    fn fork(self, device: &Device) -> Self {
        self.map_each(|_, held| map_held!(held, module => module.fork(device)))
            .with_fixed_on(device)
    }

    fn to_device(self, device: &Device) -> Self {
        self.map_each(|_, held| map_held!(held, module => module.to_device(device)))
            .with_fixed_on(device)
    }

    fn train(self) -> Self {
        self.map_each(|_, held| map_held!(held, module => module.train()))
    }

    fn valid(&self) -> Self {
        self.clone().map_each(|_, held| map_held!(held, module => module.valid()))
    }

    fn materialize(self) -> Self {
        self.map_each(|_, held| map_held!(held, module => module.materialize()))
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        for (description, held) in
            self.tensors.values().filter(|(_, held)| !matches!(held, Held::Fixed(_)))
        {
            let fields = description.fields();
            fields.iter().for_each(|(name, container)| visitor.enter_module(name, container));
            match_held!(held, param => param.visit(visitor), Held::Running(state) => state.visit(visitor), _ => {});
            fields.iter().rev().for_each(|(name, container)| visitor.exit_module(name, container));
        }
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        self.map_each(|description, held| {
            if let Held::Fixed(_) = held {
                return held;
            }
            let fields = description.fields();
            fields.iter().for_each(|(name, container)| mapper.enter_module(name, container));
            let held = map_held!(held, module => Module::map(module, mapper));
            fields.iter().rev().for_each(|(name, container)| mapper.exit_module(name, container));
            held
        })
    }
}
