//! How IceVAE is trained.

use burn::module::Module;
use burn::tensor::Tensor;
use nilas_core::{AdamW, Context, OneCycle, Optimization, Result, Task, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{IceVae, Posterior};

/// A healthy run has left the constant behind by then, and a long one shouldn't go on unwarned.
const COLLAPSE_CHECK_EPOCH: u64 = 2;
const SQUARED_ERROR_STEPS: u64 = 200;

/// The settings of the loss and the optimizer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Training {
    /// The peak of the one-cycle schedule; 1e-4 by default.
    pub learning_rate: f64,
    /// AdamW's decay; 0.01 by default.
    pub weight_decay: f64,
    /// The weight of the KL term. That term is a sum over the batch, so a good weight is about
    /// 0.001 divided by the number of values in a batch. The default of 1e-9 suits nine days of the
    /// 25 km grid. The first report's 1e-5 collapses the posterior there.
    pub kl_weight: f64,
    /// Whether the error leaves flagged cells out, such as land. The clips must then have
    /// [masks](crate::Clips::with_masks).
    pub ocean_mask: bool,
}

impl Default for Training {
    fn default() -> Self {
        Self { learning_rate: 1e-4, weight_decay: 0.01, kl_weight: 1e-9, ocean_mask: false }
    }
}

impl Training {
    /// Checks that the settings can be trained with.
    pub fn check(&self) -> Result<()> {
        let rate = self.learning_rate;
        ensure!(rate > 0.0 && rate.is_finite(), "learning_rate must be above 0, not {rate}");
        for (name, value) in [("weight_decay", self.weight_decay), ("kl_weight", self.kl_weight)] {
            ensure!((0.0..f64::INFINITY).contains(&value), "{name} must be 0 or more, not {value}");
        }
        Ok(())
    }
}

/// The terms of IceVAE's loss, in `f32`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Losses {
    /// `l1_loss + kl_weight · kl_loss`.
    pub loss: Tensor<1>,
    /// The mean absolute error.
    pub l1_loss: Tensor<1>,
    /// The posterior's divergence from the standard normal, summed over the batch.
    pub kl_loss: Tensor<1>,
}

impl Losses {
    /// The losses of a reconstruction of `clip`, which must have its shape.
    pub fn new(
        clip: Tensor<5>,
        recon: Tensor<5>,
        posterior: &Posterior,
        kl_weight: f64,
    ) -> Result<Self> {
        Ok(Self::of_error(mean_absolute_error(clip, recon, None)?, posterior, kl_weight))
    }

    fn of_error(l1_loss: Tensor<1>, posterior: &Posterior, kl_weight: f64) -> Self {
        let mu = posterior.mu.clone();
        let log_var = posterior.log_var.clone();
        let kl_loss = (mu.square() + log_var.clone().exp() - log_var - 1.0).sum() * 0.5;
        Self { loss: l1_loss.clone() + kl_loss.clone() * kl_weight, l1_loss, kl_loss }
    }
}

/// Over the cells that `mask` has, if there is one.
fn mean(values: Tensor<5>, mask: Option<&Tensor<5>>) -> Tensor<1> {
    match mask {
        Some(mask) => (values * mask.clone()).sum() / mask.clone().sum().clamp_min(1.0),
        None => values.mean(),
    }
}

fn mean_absolute_error(
    clip: Tensor<5>,
    recon: Tensor<5>,
    mask: Option<&Tensor<5>>,
) -> Result<Tensor<1>> {
    let truth = clip.dims();
    let found = recon.dims();
    ensure!(truth == found, "a clip of the shape {truth:?} was reconstructed as {found:?}");
    Ok(mean((recon - clip).abs(), mask))
}

/// The error of predicting one value for each channel: 0 or its mean, whichever is better.
fn constant_error(clip: Tensor<5>, mask: Option<&Tensor<5>>) -> Tensor<1> {
    let of_channel = |channel| {
        let values = clip.clone().narrow(1, channel, 1);
        let mask = mask.map(|mask| mask.clone().narrow(1, channel, 1));
        let around_mean = values.clone() - mean(values.clone(), mask.as_ref()).reshape([1; 5]);
        mean(values.abs(), mask.as_ref()).min_pair(mean(around_mean.abs(), mask.as_ref()))
    };
    Tensor::cat((0..clip.dims()[1]).map(of_channel).collect(), 0).mean()
}

/// Trains an [`IceVae`] on batches of clips, with AdamW under a one-cycle schedule.
///
/// It logs `loss`, `l1_loss`, `kl_loss` and `val_l1_loss`, the error with `z = mu`.
#[derive(Module, Debug)]
pub struct IceVaeTask {
    /// The model.
    pub model: IceVae,
    #[module(skip)]
    training: Training,
    #[module(skip)]
    extra_hyperparameters: Value,
    squared_error_steps: u64,
    has_device_noise: bool,
}

impl IceVaeTask {
    /// A task for a model that has as many channels out as in.
    pub fn new(model: IceVae, training: Training) -> Result<Self> {
        training.check()?;
        let inputs = model.config().in_channels;
        let outputs = model.config().out_channels;
        ensure!(inputs == outputs, "in_channels is {inputs}, so out_channels can't be {outputs}");
        Ok(Self {
            model,
            training,
            extra_hyperparameters: Value::Null,
            squared_error_steps: SQUARED_ERROR_STEPS,
            has_device_noise: false,
        })
    }

    /// Adds the entries of a JSON object to what logs and checkpoints record.
    pub fn with_hyperparameters(self, extra_hyperparameters: Value) -> Self {
        Self { extra_hyperparameters, ..self }
    }

    /// Has the first `steps` minimize the root of the mean squared error, and not the absolute error.
    /// The default is 200.
    ///
    /// Most cells have no ice, so predicting none is a local minimum of the absolute error: a first
    /// faint likeness of the ice costs more on the open water than it gains. A model can stay there.
    pub fn with_squared_error_steps(self, steps: u64) -> Self {
        Self { squared_error_steps: steps, ..self }
    }

    /// Has the device draw the latent's noise, which lets a step be replayed unless it has dropout or
    /// squared-error steps. A CPU and a GPU then draw different noise from one seed.
    #[doc(hidden)]
    pub fn with_device_noise(self, has_device_noise: bool) -> Self {
        Self { has_device_noise, ..self }
    }

    /// The clip, and its mask if the loss takes one.
    fn split(&self, batch: Tensor<5>) -> Result<(Tensor<5>, Option<Tensor<5>>)> {
        if !self.training.ocean_mask {
            return Ok((batch, None));
        }
        let channels = self.model.config().in_channels;
        let given = batch.dims()[1];
        ensure!(
            given == 2 * channels,
            "ocean_mask needs clips with masks: {} channels, not {given}",
            2 * channels
        );
        Ok((batch.clone().narrow(1, 0, channels), Some(batch.narrow(1, channels, channels))))
    }

    fn warn_of_collapse(&self, context: &Context) {
        let metric = |name| context.metrics().get(name).copied();
        if let (Some(error), Some(constant)) = (metric("val_l1_loss"), metric("val_constant_l1"))
            && error > 0.95 * constant
            && context.rank() == 0
        {
            nilas_core::internal::warn(format!(
                "the model does no better than a constant (val_l1_loss is {error:.4}, and a \
                 constant scores {constant:.4}); where most cells have no ice, start with some \
                 squared_error_steps or set ocean_mask; or lower kl_weight ({:e}), which collapses the \
                 posterior when it is too high",
                self.training.kl_weight
            ));
        }
    }
}

impl Task for IceVaeTask {
    type Batch = Tensor<5>;

    fn training_step(&mut self, batch: Tensor<5>, context: &mut Context) -> Result<Tensor<1>> {
        let (clip, mask) = self.split(batch)?;
        let needs_seed = !self.has_device_noise || self.model.config().dropout > 0.0;
        let output = self.model.forward_with(clip.clone(), needs_seed.then(|| context.seed()))?;
        let error = mean_absolute_error(clip.clone(), output.recon.clone(), mask.as_ref())?;
        let mut losses = Losses::of_error(error, &output.posterior, self.training.kl_weight);
        if self.squared_error_steps > 0 && context.progress().global_step < self.squared_error_steps
        {
            // The root has no gradient at 0.
            let root = (mean((output.recon - clip).square(), mask.as_ref()) + 1e-12).sqrt();
            losses.loss = root + losses.kl_loss.clone() * self.training.kl_weight;
        }
        context.log("loss", &losses.loss).prog_bar(true);
        context.log("l1_loss", losses.l1_loss);
        context.log("kl_loss", losses.kl_loss);
        Ok(losses.loss)
    }

    fn validation_step(&mut self, batch: Tensor<5>, context: &mut Context) -> Result<()> {
        let (clip, mask) = self.split(batch)?;
        let recon = self.model.reconstruct(clip.clone())?;
        context
            .log("val_l1_loss", mean_absolute_error(clip.clone(), recon, mask.as_ref())?)
            .prog_bar(true);
        context.log("val_constant_l1", constant_error(clip, mask.as_ref())).logger(false);
        Ok(())
    }

    fn autocast_batches(&self) -> bool {
        false
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        let Training { learning_rate, weight_decay, .. } = self.training;
        let optimizer = AdamW::new(learning_rate).weight_decay(weight_decay);
        Ok(Optimization::new(optimizer).schedule(OneCycle::new(learning_rate)))
    }

    fn hyperparameters(&self) -> Value {
        let own = [serde_json::to_value(self.model.config()), serde_json::to_value(&self.training)];
        let parts =
            [self.extra_hyperparameters.clone()].into_iter().chain(own.into_iter().flatten());
        Value::Object(parts.filter_map(|part| part.as_object().cloned()).flatten().collect())
    }

    fn on_train_epoch_end(&mut self, context: &mut Context) -> Result<()> {
        if context.progress().epoch == COLLAPSE_CHECK_EPOCH
            && context.planned_epochs() != Some(COLLAPSE_CHECK_EPOCH + 1)
        {
            self.warn_of_collapse(context);
        }
        Ok(())
    }

    fn on_train_end(&mut self, context: &mut Context) -> Result<()> {
        self.warn_of_collapse(context);
        Ok(())
    }
}
