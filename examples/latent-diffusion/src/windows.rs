//! Clips with their masks, and the time of the year at which each starts.

use ndarray::Array4;
use nilas_models::{Clips, Date};
use nilas_trainer::prelude::*;

pub struct Windows(pub Clips);

/// In radians.
pub fn season(date: Date) -> f32 {
    std::f32::consts::TAU * date.day_of_year() as f32 / 365.25
}

impl Dataset for Windows {
    type Sample = (Array4<f32>, f32);

    fn len(&self) -> usize {
        self.0.len()
    }

    fn identity(&self) -> String {
        self.0.identity()
    }

    fn checksum(&self) -> Result<Option<u64>> {
        self.0.checksum()
    }

    fn get(&self, index: usize, rng: &mut Rng) -> Result<Self::Sample> {
        Ok((self.0.get(index, rng)?, season(self.0.series().dates()[self.0.starts()[index]])))
    }
}
