//! What a task's `training_step` returned for a fixed batch and fixed weights. It tells two runs apart
//! whose settings are equal, but whose code or hidden inputs are not.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LossProbe {
    /// A hash of all that may change the losses although the task is the same, such as the device.
    pub conditions: u64,
    /// The relative difference that rounding may cause under those conditions.
    pub tolerance: f64,
    /// The losses and the batch's weight, by the position in the run that the step was told.
    pub results: BTreeMap<String, Vec<f64>>,
}

impl LossProbe {
    /// Whether both were taken under equal conditions, and their results differ.
    pub fn differs_from(&self, saved: &Self) -> bool {
        /// Terms may cancel, so a loss below this has the rounding error of a larger one.
        const SMALL: f64 = 1e-3;
        let is_near = |(now, was): (&f64, &f64)| {
            (now - was).abs() <= self.tolerance * now.abs().max(was.abs()).max(SMALL)
        };
        let differs = |(position, now): (&String, &Vec<f64>)| {
            let Some(was) = saved.results.get(position) else { return false };
            now.len() != was.len() || !now.iter().zip(was).all(is_near)
        };
        self.conditions == saved.conditions && self.results.iter().any(differs)
    }
}
