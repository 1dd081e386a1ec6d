//! Turns settings into an optimizer, a schedule, callbacks, and the choice of what is trained.

use nilas_pytorch::Program;
use nilas_trainer::TrainerBuilder;
use nilas_trainer::core::{LoraConfig, Plateau, ensure};
use nilas_trainer::prelude::*;

use crate::settings::{Direction, OptimizerName, ScheduleName, Settings};

pub fn optimization(settings: &Settings) -> Result<Optimization> {
    let mut optimization = Optimization::new(optimizer(settings)?);
    if !settings.decay_biases_and_norms {
        optimization = optimization.no_decay_on_biases_and_norms();
    }
    let warmup = Warmup::new(settings.warmup_steps);
    Ok(match (settings.schedule, settings.warmup_steps) {
        (ScheduleName::Constant, 0) => optimization,
        (ScheduleName::Constant, _) => optimization.schedule(warmup),
        (ScheduleName::Cosine, 0) => optimization.schedule(Cosine::new()),
        (ScheduleName::Cosine, _) => optimization.schedule(warmup.then(Cosine::new())),
        (ScheduleName::OneCycle, 0) => optimization.schedule(OneCycle::new(settings.lr)),
        (ScheduleName::Plateau, 0) => {
            optimization.schedule(Plateau::new(&settings.monitor).mode(mode(settings)?))
        }
        _ => {
            return Err(Error::invalid(
                "warmup_steps goes only with the constant and cosine schedules",
            ));
        }
    })
}

/// What isn't set has PyTorch's default.
fn optimizer(settings: &Settings) -> Result<Optimizer> {
    let Settings { optimizer, lr, weight_decay, momentum, betas, eps, .. } = *settings;
    let is_sgd = optimizer == OptimizerName::Sgd;
    ensure!(
        is_sgd || momentum.is_none(),
        "momentum is a setting of sgd. The other optimizers have betas"
    );
    ensure!(!is_sgd || betas.is_none(), "sgd has momentum, and no betas");
    let is_adam = matches!(optimizer, OptimizerName::Adam | OptimizerName::AdamW);
    ensure!(is_adam || eps.is_none(), "eps is a setting of adam and adamw");
    let ([beta1, beta2], eps) =
        (betas.unwrap_or([0.9, if is_adam { 0.999 } else { 0.99 }]), eps.unwrap_or(1e-8));
    let decay = weight_decay.unwrap_or(if optimizer == OptimizerName::AdamW { 0.01 } else { 0.0 });
    Ok(match optimizer {
        OptimizerName::AdamW => {
            AdamW::new(lr).betas(beta1, beta2).eps(eps).weight_decay(decay).into()
        }
        OptimizerName::Adam => {
            Adam::new(lr).betas(beta1, beta2).eps(eps).weight_decay(decay).into()
        }
        OptimizerName::Lion => Lion::new(lr).betas(beta1, beta2).weight_decay(decay).into(),
        OptimizerName::Sgd => {
            Sgd::new(lr).momentum(momentum.unwrap_or(0.0)).weight_decay(decay).into()
        }
    })
}

/// Guessing for a scalar that the model returns could keep its worst checkpoint as the best.
fn mode(settings: &Settings) -> Result<Mode> {
    let monitor = &settings.monitor;
    let metric =
        settings.metrics.iter().find(|metric| *monitor == format!("val_{}", metric.name()));
    match (settings.mode, metric) {
        (Some(Direction::Min), _) => Ok(Mode::Min),
        (Some(Direction::Max), _) => Ok(Mode::Max),
        (None, Some(metric)) => Ok(if metric.is_for_classes() { Mode::Max } else { Mode::Min }),
        (None, None) if monitor.ends_with("loss") => Ok(Mode::Min),
        (None, None) => Err(Error::invalid(format!(
            "monitor is {monitor}, which isn't val_ followed by one of metrics. If it is a scalar that the model returns, set mode to min or max"
        ))),
    }
}

pub fn with_callbacks<T: Task>(
    builder: TrainerBuilder<T>,
    settings: &Settings,
    validates: bool,
) -> Result<TrainerBuilder<T>> {
    if !validates {
        let monitors = settings.monitor != Settings::default().monitor
            || settings.schedule == ScheduleName::Plateau;
        ensure!(
            !monitors && settings.patience.is_none(),
            "monitor, patience and the plateau schedule need --val_data"
        );
        return Ok(builder);
    }
    let (monitor, mode) = (&settings.monitor, mode(settings)?);
    let builder = builder.callback(
        ModelCheckpoint::new().monitor(monitor).mode(mode).save_top_k(settings.save_top_k),
    );
    Ok(match settings.patience {
        Some(patience) => {
            builder.callback(EarlyStopping::new(monitor).mode(mode).patience(patience))
        }
        None => builder,
    })
}

/// Applies `freeze`, `unfreeze`, `lora` and `recompute`.
pub fn adapt(mut program: Program, settings: &Settings) -> Result<Program> {
    for (patterns, is_trained) in [(&settings.freeze, false), (&settings.unfreeze, true)] {
        for pattern in patterns {
            let is_under = |name: &str| starts_with(name, pattern);
            ensure!(
                program.set_trainable(is_under, is_trained) > 0,
                "no parameter's name starts with {pattern}; nilas inspect lists them"
            );
        }
    }
    let lora = &settings.lora;
    if !lora.target_modules.is_empty() || !lora.modules_to_save.is_empty() {
        ensure!(
            settings.freeze.is_empty() && settings.unfreeze.is_empty(),
            "LoRA freezes all but lora.modules_to_save, so it doesn't go with freeze or unfreeze"
        );
        let config = LoraConfig::new(lora.rank, lora.alpha).target_modules(&lora.target_modules);
        config.modules_to_save(&lora.modules_to_save).apply(&mut program)?;
        // LoRA knows a tied weight by only one of its names.
        let is_saved = |name: &str| {
            lora.modules_to_save
                .iter()
                .any(|module| format!(".{name}").contains(&format!(".{module}.")))
        };
        program.set_trainable(is_saved, true);
    }
    program.recompute(&settings.recompute)?;
    Ok(program)
}

/// Whether a name lies under a path, in which `*` stands for any one part.
fn starts_with(name: &str, path: &str) -> bool {
    let mut parts = name.split('.');
    path.split('.').all(|wanted| parts.next().is_some_and(|part| wanted == part || wanted == "*"))
}
