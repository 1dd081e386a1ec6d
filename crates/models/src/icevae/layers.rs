//! The layers that hold weights, under PyTorch's names and axes.
//!
//! They give a pass the master weights (`base`), which it casts itself.

use burn::module::{Module, Param};
use burn::tensor::{DType, Device, Tensor, TensorData};
use nilas_core::{Rng, Seed};
use nilas_kernels::{ConvGeometry, Value};

use super::walk::Walk;

/// Makes layers. It draws on the host, so a seed gives the same weights on every device.
pub(super) struct Maker {
    /// `None` while it only counts.
    rng: Option<Rng>,
    device: Device,
    /// The values in the parameters so far.
    pub count: u64,
}

impl Maker {
    pub fn new(seed: Seed, device: &Device) -> Self {
        Self { rng: Some(seed.derive("icevae", 0).rng()), device: device.clone(), count: 0 }
    }

    /// One whose parameters hold a single value each, for finding a model's size.
    pub fn counting() -> Self {
        Self { rng: None, device: Device::flex(), count: 0 }
    }

    /// Starts as PyTorch's does: weight and bias uniform in ±1/√fan-in.
    pub fn conv<const D: usize>(&mut self, dims: [usize; D], geometry: ConvGeometry) -> Conv<D> {
        let bound = (dims[1..].iter().product::<usize>() as f32).sqrt().recip();
        Conv { weight: self.uniform(dims, bound), bias: self.uniform([dims[0]], bound), geometry }
    }

    pub fn causal(&mut self, inputs: usize, outputs: usize, kernel: [usize; 3]) -> Conv<5> {
        let [frames, rows, columns] = kernel;
        self.conv([outputs, inputs, frames, rows, columns], ConvGeometry::causal(kernel))
    }

    /// Takes each frame alone, and keeps its size.
    pub fn planar(&mut self, inputs: usize, outputs: usize, side: usize) -> Conv<4> {
        self.conv([outputs, inputs, side, side], ConvGeometry::causal([1, side, side]))
    }

    pub fn norm<const D: usize>(&mut self, channels: usize) -> Norm<D> {
        let dims: [usize; D] = std::array::from_fn(|axis| if axis == 0 { channels } else { 1 });
        Norm { gamma: self.parameter(dims, |_| 1.0) }
    }

    fn uniform<const D: usize>(&mut self, dims: [usize; D], bound: f32) -> Param<Tensor<D>> {
        self.parameter(dims, |rng| (2.0 * rng.uniform() - 1.0) * bound)
    }

    fn parameter<const D: usize>(
        &mut self,
        dims: [usize; D],
        value: impl Fn(&mut Rng) -> f32,
    ) -> Param<Tensor<D>> {
        let count = dims.iter().product();
        self.count += count as u64;
        let data = match &mut self.rng {
            Some(rng) => TensorData::new((0..count).map(|_: usize| value(rng)).collect(), dims),
            None => TensorData::new(vec![0f32], [1; D]),
        };
        Param::from_tensor(Tensor::from_data(data, (&self.device, DType::F32)))
    }
}

#[derive(Module, Debug)]
pub(super) struct Conv<const D: usize> {
    weight: Param<Tensor<D>>,
    bias: Param<Tensor<1>>,
    #[module(skip)]
    geometry: ConvGeometry,
}

impl<const D: usize> Conv<D> {
    pub fn forward<'p>(&self, x: Value<'p>) -> Value<'p> {
        x.conv(self.weight.base(), Some(self.bias.base()), self.geometry)
    }

    /// For a layer that sees earlier frames. Zeros stand for those before the series.
    pub fn causal<'p>(&self, x: Value<'p>, walk: &mut Walk<'p, '_>) -> Value<'p> {
        let mut geometry = self.geometry;
        let all = walk.with_past(x, geometry.padding[0].0);
        geometry.padding[0].0 -= all.dims()[1] - x.dims()[1];
        all.conv(self.weight.base(), Some(self.bias.base()), geometry)
    }
}

#[derive(Module, Debug)]
pub(super) struct Norm<const D: usize> {
    gamma: Param<Tensor<D>>,
}

impl<const D: usize> Norm<D> {
    pub fn forward<'p>(&self, x: Value<'p>) -> Value<'p> {
        x.norm(self.gamma.base())
    }

    pub fn with_silu<'p>(&self, x: Value<'p>) -> Value<'p> {
        x.norm_silu(self.gamma.base())
    }
}
