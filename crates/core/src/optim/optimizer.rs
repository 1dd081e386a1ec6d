//! One parameter group's optimizer, whichever trait it implements.

use std::sync::Arc;

use burn::optim::DynOptimizer;
use nilas_kernels::device::UpdateFunction;
use serde_json::{Value, json};

use super::probe;
use crate::{Result, StepValues, UpdateRule, ensure};

/// A rule for updating weights, with its learning rate. Every [`UpdateRule`] converts into one.
#[derive(Clone)]
pub struct Optimizer {
    pub(crate) kind: Kind,
    /// The name of its type, for messages.
    pub(crate) name: &'static str,
    pub(crate) lr: f64,
    pub(crate) momentum: Option<f64>,
    pub(crate) weight_decay: f64,
}

#[derive(Clone)]
pub(crate) enum Kind {
    Rule(Arc<dyn UpdateRule>),
    Burn(Arc<dyn DynOptimizer>),
}

fn name_of<T>() -> &'static str {
    let path = std::any::type_name::<T>().split('<').next().unwrap_or_default();
    path.rsplit("::").next().unwrap_or_default()
}

impl<R: UpdateRule> From<R> for Optimizer {
    fn from(rule: R) -> Self {
        Self {
            name: name_of::<R>(),
            lr: rule.lr(),
            momentum: rule.momentum(),
            weight_decay: rule.weight_decay(),
            kind: Kind::Rule(Arc::new(rule)),
        }
    }
}

impl Optimizer {
    /// Takes any of Burn's optimizers: `Optimizer::burn(RmsPropConfig::new().build(), 0.01)`.
    ///
    /// Unlike an [`UpdateRule`], these aren't compiled, and update one tensor at a time.
    pub fn burn(optimizer: impl burn::optim::Optimizer, lr: f64) -> Self {
        let kind = Kind::Burn(Arc::new(optimizer));
        Self { kind, name: "an optimizer", lr, momentum: None, weight_decay: 0.0 }
    }

    pub(crate) fn is_burns(&self) -> bool {
        matches!(self.kind, Kind::Burn(_))
    }

    pub(crate) fn without_decay(&self) -> Self {
        Self { weight_decay: 0.0, ..self.clone() }
    }

    pub(crate) fn values(&self) -> StepValues {
        let mut values = StepValues::default();
        values.lr = self.lr;
        values.momentum = self.momentum.unwrap_or(0.0);
        values.weight_decay = self.weight_decay;
        values
    }

    pub(crate) fn check(&self) -> Result<()> {
        let name = self.name;
        for (what, value) in [("learning rate", self.lr), ("weight decay", self.weight_decay)] {
            ensure!(
                (0.0..f64::INFINITY).contains(&value),
                "{name}'s {what} must be 0 or more, not {value}"
            );
        }
        if let Kind::Rule(rule) = &self.kind {
            rule.check()?;
        }
        let momentum = self.values().momentum;
        ensure!(
            (0.0..1.0).contains(&momentum),
            "{name}'s momentum must be at least 0 and below 1, not {momentum}"
        );
        Ok(())
    }

    /// Returns the settings that can be read. Burn's optimizers show none but the rate.
    pub(crate) fn settings(&self) -> Value {
        let Kind::Rule(rule) = &self.kind else {
            return json!({ "kind": "one of Burn's", "lr": self.lr });
        };
        let mut settings = match rule.settings() {
            Some(settings @ Value::Object(_)) => settings,
            Some(other) => json!({ "kind": other }),
            None => json!({ "kind": "one of the program's" }),
        };
        settings["lr"] = self.lr.into();
        settings["weight_decay"] = self.weight_decay.into();
        settings
    }

    /// Returns what it makes of a small matrix, if it doesn't show its settings.
    pub(crate) fn behaviour(&self) -> Option<Vec<f32>> {
        match &self.kind {
            Kind::Burn(optimizer) => probe::probe_optimizer(optimizer.as_ref()),
            Kind::Rule(rule) if rule.settings().is_some() => None,
            Kind::Rule(_) => probe::probe_function(self.function(false, None)?, self.values()),
        }
    }

    /// Returns its tensor code, whose state names are yet to be found. Burn's optimizers have none.
    pub(crate) fn function(
        &self,
        has_schedule: bool,
        max_value: Option<f64>,
    ) -> Option<UpdateFunction> {
        let Kind::Rule(rule) = self.kind.clone() else { return None };
        Some(UpdateFunction {
            is_elementwise: rule.is_elementwise(),
            code: Arc::new(move |weight, gradient, context| rule.update(weight, gradient, context)),
            has_momentum: self.momentum.is_some() || has_schedule,
            state_names: Vec::new(),
            max_value,
        })
    }
}
