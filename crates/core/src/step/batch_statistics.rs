//! Batch statistics over all ranks, for `sync_batchnorm`.
//!
//! Ranks needn't reach the same layers, or any. In each round every rank says what it waits for, and
//! those that wait for the earliest thing get it. A rank that is done takes part until all are.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use burn::module::{Module, ParamId};
use burn::tensor::{DType, Device, Tensor, TensorData};
use nilas_kernels::AnyTensor;
use nilas_kernels::autodiff::with_backward;
use nilas_kernels::device::Readback;
use serde::{Deserialize, Serialize};

use crate::{Ranks, Result, Weights};

/// What a rank says in a round. `Other` is what it wants once no layer waits.
#[derive(Serialize, Deserialize)]
enum Request<O> {
    Layer(Turn, Vec<f64>),
    Other(O),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Turn {
    /// The micro-batch's place among this rank's.
    batch: usize,
    backward: bool,
    /// Forward, the layer's place in the model. Backward, the forward round's number, inverted.
    order: u64,
}

/// The rounds of one fit.
#[derive(Clone)]
pub(crate) struct Rounds {
    ranks: Ranks,
    layers: Arc<HashMap<ParamId, u64>>,
    count: Arc<AtomicU64>,
    /// The weight of the current micro-batch, which a step may set after its forward pass.
    weight: Arc<AtomicUsize>,
}

/// A micro-batch whose layers pool their statistics.
#[derive(Clone)]
struct Pooled {
    rounds: Rounds,
    batch: usize,
}

thread_local! {
    static CURRENT: RefCell<Option<Pooled>> = const { RefCell::new(None) };
}

/// Ends the pooling when it is dropped.
pub(crate) struct Pooling(());

impl Drop for Pooling {
    fn drop(&mut self) {
        CURRENT.take();
    }
}

impl Rounds {
    pub fn new(ranks: &Ranks) -> Self {
        Self {
            ranks: ranks.clone(),
            layers: Arc::default(),
            count: Arc::default(),
            weight: Arc::default(),
        }
    }

    pub fn learn_layers(&mut self, task: &impl Module) {
        self.layers = Arc::new(Weights::listed(task).ids().zip(0..).collect());
    }

    pub fn set_weight(&self, weight: usize) {
        self.weight.store(weight, Relaxed);
    }

    pub fn begin_batch(&self, batch: usize) -> Pooling {
        CURRENT.set(Some(Pooled { rounds: self.clone(), batch }));
        Pooling(())
    }

    /// Every rank's `wish`, once none waits in a layer.
    pub fn gather<O: Serialize + serde::de::DeserializeOwned + Clone>(
        &self,
        wish: O,
    ) -> Result<Vec<O>> {
        let other = |request| match request {
            Request::Other(wish) => Some(wish),
            Request::Layer(..) => None,
        };
        loop {
            if let Some(all) =
                self.round(Request::Other(wish.clone()))?.into_iter().map(other).collect()
            {
                return Ok(all);
            }
        }
    }

    fn round<O: Serialize + serde::de::DeserializeOwned>(
        &self,
        own: Request<O>,
    ) -> Result<Vec<Request<O>>> {
        self.count.fetch_add(1, Relaxed);
        self.ranks.gather("batch statistics or manual steps", own)
    }

    /// The values of the ranks that have this `turn`.
    fn pool(&self, turn: Turn, values: &[f64]) -> Result<Vec<Vec<f64>>> {
        loop {
            let all = self.round(Request::<Ignored>::Layer(turn, values.to_vec()))?;
            let layer = |request| match request {
                Request::Layer(turn, values) => Some((turn, values)),
                Request::Other(_) => None,
            };
            let waiting: Vec<_> = all.into_iter().filter_map(layer).collect();
            if waiting.iter().all(|(other, _)| *other >= turn) {
                let alike = waiting
                    .into_iter()
                    .filter(|(other, theirs)| *other == turn && theirs.len() == values.len());
                return Ok(alike.map(|(_, values)| values).collect());
            }
        }
    }
}

/// Any wish of another rank's.
#[derive(Serialize)]
struct Ignored;

impl<'de> Deserialize<'de> for Ignored {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> std::result::Result<Self, D::Error> {
        serde::de::IgnoredAny::deserialize(input).map(|_| Self)
    }
}

/// Whether the step under way is to pool batch statistics over the ranks.
pub fn pools_statistics() -> bool {
    CURRENT.with_borrow(Option::is_some)
}

/// From the mean and the biased variance of this rank's `count` values in each channel, to those of
/// all ranks' values, and their number. Gradients flow back to all of them. `layer` is one of the
/// layer's parameters, which matters only if the ranks may reach different layers.
///
/// It changes nothing unless the step [pools statistics](pools_statistics). It waits for the device.
pub fn pool_statistics(
    layer: ParamId,
    count: usize,
    moments: [Tensor<1>; 2],
) -> Result<([Tensor<1>; 2], usize)> {
    let Some(Pooled { rounds, batch }) = CURRENT.with_borrow(Clone::clone) else {
        return Ok((moments, count));
    };
    let [channels] = moments[0].dims();
    let dtype = moments[0].dtype();
    let device = moments[0].device().without_autodiff();
    let mut own = Readback::start(moments.to_vec())?.wait()?;
    own.push(count as f64);
    let order = rounds.layers.get(&layer).copied().unwrap_or(u64::MAX);
    let all = rounds.pool(Turn { batch, backward: false, order }, &own)?;
    let total: f64 = all.iter().map(|part| part[2 * channels]).sum();
    let average = |term: &dyn Fn(&[f64]) -> f64| {
        all.iter().map(|part| part[2 * channels] * term(part)).sum::<f64>() / total
    };
    let mean: Vec<_> = (0..channels).map(|at| average(&|part| part[at])).collect();
    let variance = (0..channels)
        .map(|at| average(&|part| part[channels + at] + (part[at] - mean[at]).powi(2)));
    let pooled =
        vec![tensor(mean.clone(), dtype, &device), tensor(variance.collect(), dtype, &device)];

    let turn = Turn { batch, backward: true, order: !rounds.count.load(Relaxed) };
    let differentiate = move |gradients: Vec<Option<AnyTensor>>| {
        let or_zeros = |gradient: Option<AnyTensor>| {
            gradient.unwrap_or_else(|| tensor(vec![0.0; channels], dtype, &device)).flatten()
        };
        // Each rank's gradient is later multiplied by its weight, so what it sends must be too.
        let weight = rounds.weight.load(Relaxed) as f64;
        let sent = Readback::start(gradients.into_iter().map(or_zeros).collect())?.wait()?;
        let sent: Vec<_> = sent.into_iter().map(|value| value * weight).collect();
        let all = rounds
            .pool(turn, &sent)
            .map_err(|error| nilas_kernels::Error::Device(error.to_string()))?;
        let share = count as f64 / total / weight;
        let sum = |at: usize| share * all.iter().map(|part| part[at]).sum::<f64>();
        let of_mean =
            (0..channels).map(|at| sum(at) + 2.0 * (own[at] - mean[at]) * sum(channels + at));
        let of_variance = (channels..2 * channels).map(sum);
        Ok([of_mean.collect(), of_variance.collect()]
            .map(|values| Some(tensor(values, dtype, &device)))
            .into())
    };
    let mut pooled = with_backward(moments.map(AnyTensor::from).into(), pooled, differentiate)?;
    Ok(([pooled.remove(0).into_tensor()?, pooled.remove(0).into_tensor()?], total as usize))
}

fn tensor(values: Vec<f64>, dtype: DType, device: &Device) -> AnyTensor {
    let shape = [values.len()];
    Tensor::<1>::from_data(TensorData::new(values, shape).convert_dtype(dtype), (device, dtype))
        .into()
}
