//! Accumulates gradients and applies them.

use burn::module::Module;
use burn::tensor::{DType, Device, Gradients, Tensor, TensorData};
use nilas_kernels::{AdamWRates, AdamWStep, Layout, Moments, Readback, adamw};
use serde_json::{Map, Value};

use super::{Optimization, Rates};
use crate::{Error, Result, Weights, ensure};

pub(crate) struct Updater {
    optimization: Optimization,
    max_norm: f32,
    device: Device,
    paths: Vec<String>,
    layout: Layout,
    /// Absent only while an update has them.
    moments: Option<Moments>,
    /// The updates applied to each parameter.
    steps: Vec<u64>,
    /// Each micro-batch's gradient times its number of samples.
    sum: Option<Tensor<1>>,
    /// The parameters that have a gradient in `sum`.
    used: Vec<bool>,
    /// The latest update's norms, and the parameters that it was for.
    in_flight: Option<(Readback, Vec<bool>)>,
}

impl Updater {
    /// Takes the parameters that are trainable now. Any that are frozen later get no updates.
    pub fn new(
        task: &impl Module,
        mut optimization: Optimization,
        planned_steps: Option<u64>,
        max_norm: Option<f64>,
        device: &Device,
    ) -> Result<Self> {
        optimization.optimizer.check()?;
        if let Some(schedule) = &mut optimization.schedule {
            schedule.prepare(planned_steps)?;
        }
        let weights = Weights::of(task).trainable();
        ensure!(weights.iter().len() > 0, "the task has no trainable parameter");
        for (path, tensor) in weights.iter() {
            ensure!(
                tensor.dtype() == DType::F32,
                "{path} is {:?}, and trained weights must be f32",
                tensor.dtype()
            );
        }
        let (layout, count) = (weights.layout(), weights.iter().len());
        Ok(Self {
            optimization,
            max_norm: max_norm.map_or(f32::INFINITY, |norm| norm as f32),
            device: device.clone().without_autodiff(),
            paths: weights.iter().map(|(path, _)| path.to_owned()).collect(),
            moments: Some(Moments { first: layout.zeros(device), second: layout.zeros(device) }),
            layout,
            steps: vec![0; count],
            sum: None,
            used: vec![false; count],
            in_flight: None,
        })
    }

    pub fn accumulate(
        &mut self,
        task: &impl Module,
        mut gradients: Gradients,
        samples: usize,
    ) -> Result<()> {
        let weights = Weights::of(task).select(&self.paths)?;
        let parts: Vec<_> =
            weights.iter().map(|(_, weight)| weight.take_gradient(&mut gradients)).collect();
        self.used.iter_mut().zip(&parts).for_each(|(used, part)| *used |= part.is_some());
        self.sum =
            Some(self.layout.accumulate(self.sum.take(), parts, samples as f32, &self.device)?);
        Ok(())
    }

    /// The positions of the parameters that have no gradient.
    pub fn unused(&self) -> Vec<usize> {
        (0..self.used.len()).filter(|&index| !self.used[index]).collect()
    }

    /// The accumulated gradient, which is zero if there was no batch.
    pub fn take_sum(&mut self) -> Tensor<1> {
        self.used.fill(false);
        self.sum.take().unwrap_or_else(|| self.layout.zeros(&self.device))
    }

    pub fn rates(&self, applied: u64) -> Result<Rates> {
        let Optimization { optimizer, schedule } = &self.optimization;
        let rates =
            schedule.as_ref().map_or(Rates::new(optimizer.lr), |schedule| schedule.rates(applied));
        let momentum = rates.momentum.unwrap_or(optimizer.betas.0);
        ensure!(
            (0.0..f64::INFINITY).contains(&rates.lr) && (0.0..1.0).contains(&momentum),
            "the schedule gave the learning rate {} and the momentum {momentum}",
            rates.lr
        );
        Ok(Rates { momentum: Some(momentum), ..rates })
    }

    /// Queues an update by `gradient · unscale`. [`verdict`](Self::verdict) must follow before the next.
    pub fn update(
        &mut self,
        task: &mut impl Module,
        gradient: Tensor<1>,
        unscale: f32,
        rates: Rates,
        unused: &[usize],
    ) -> Result<()> {
        let optimizer = self.optimization.optimizer;
        let mut used = vec![true; self.paths.len()];
        unused.iter().for_each(|&index| used[index] = false);
        let betas = (rates.momentum.unwrap_or(optimizer.betas.0), optimizer.betas.1);
        let coefficients = |done: u64| {
            AdamWRates::new(rates.lr, betas, optimizer.eps, optimizer.weight_decay, done + 1)
        };
        let mut step = AdamWStep::new(
            self.steps
                .iter()
                .zip(&used)
                .map(|(&done, used)| used.then(|| coefficients(done)))
                .collect(),
        );
        (step.unscale, step.max_norm) = (unscale, self.max_norm);

        let weights = Weights::of(task).select(&self.paths)?;
        let moments =
            self.moments.take().ok_or_else(|| Error::failed("an earlier update failed"))?;
        let update = adamw(&self.layout, weights.tensors(), gradient, moments, &step)?;
        weights.replace(task, update.weights);
        self.moments = Some(update.moments);
        self.in_flight = Some((update.squared_norms, used));
        Ok(())
    }

    /// Waits for the update in flight, if there is one. It was skipped if this is the path of a
    /// parameter whose gradient wasn't finite.
    pub fn verdict(&mut self) -> Result<Option<std::result::Result<(), String>>> {
        let Some((norms, used)) = self.in_flight.take() else { return Ok(None) };
        let norms = norms.wait()?;
        let (total, norms) = (norms[self.paths.len()], &norms[..self.paths.len()]);
        if total.is_finite() {
            self.steps.iter_mut().zip(used).for_each(|(steps, used)| *steps += u64::from(used));
            return Ok(Some(Ok(())));
        }
        // Finite norms can still overflow in their sum; the largest is then to blame.
        let largest = || (0..norms.len()).max_by(|&a, &b| norms[a].total_cmp(&norms[b]));
        let culprit = norms.iter().position(|norm| !norm.is_finite()).or_else(largest).unwrap_or(0);
        Ok(Some(Err(self.paths[culprit].clone())))
    }

    /// Each parameter's number of updates, and its moments on the host.
    pub fn state(&self) -> Result<(Value, Vec<(String, TensorData)>)> {
        let steps: Map<_, _> =
            self.paths.iter().cloned().zip(self.steps.iter().map(|&steps| steps.into())).collect();
        let mut tensors = Vec::new();
        for (name, flat) in self
            .moments
            .iter()
            .flat_map(|moments| [("exp_avg", &moments.first), ("exp_avg_sq", &moments.second)])
        {
            for (path, part) in self.paths.iter().zip(self.layout.split(flat.clone())?) {
                tensors.push((format!("optimizer.{name}.{path}"), part.into_data()?));
            }
        }
        Ok((serde_json::json!({ "steps": steps }), tensors))
    }
}
