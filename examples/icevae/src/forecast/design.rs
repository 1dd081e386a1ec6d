//! `forecaster.json`: a forecaster's shape, and what it was trained on.

use std::path::Path;

use nilas_models::{Date, Step};
use nilas_trainer::core::{Error, Result, ensure, files};
use serde::{Deserialize, Serialize};

const FILE: &str = "forecaster.json";
const FORMAT_VERSION: u64 = 1;
/// A day's climatology is a mean over this many days around it.
pub const DAYS_OF_CLIMATOLOGY: i64 = 5;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Design {
    pub input_length: usize,
    pub pred_length: usize,
    /// With 0, the regression corrects persistence, and otherwise climatology.
    pub climatology_years: usize,
    /// The channels and the residual blocks of the regression.
    pub width: usize,
    pub blocks: usize,
    pub denoiser_width: usize,
}

/// Root mean squares, by which what the networks take and give is brought near 1.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scales {
    /// Of the error of persistence, or of climatology.
    pub error: f32,
    pub latent: f32,
    /// Of a latent's change from the last known date.
    pub change: f32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Card {
    format_version: u64,
    pub design: Design,
    pub scales: Scales,
    /// The place of the variable that is forecast.
    pub channel: usize,
    pub trained_on: [Date; 2],
    pub held_out: Vec<[Date; 2]>,
}

impl Design {
    pub fn check(&self, step: Step) -> Result<()> {
        // A later month's climatology would include dates that are yet to come.
        let farthest = if step == Step::Month { 12 } else { 64 };
        for (name, value, least, most) in [
            ("input_length", self.input_length, 1, 64),
            ("pred_length", self.pred_length, 1, farthest),
            ("climatology_years", self.climatology_years, 0, 100),
            ("width", self.width, 1, 1024),
            ("blocks", self.blocks, 0, 32),
            ("denoiser_width", self.denoiser_width, 1, 1024),
        ] {
            ensure!(
                (least..=most).contains(&value),
                "{name} must be from {least} to {most}, not {value}"
            );
        }
        Ok(())
    }
}

impl Card {
    pub fn new(
        design: Design,
        scales: Scales,
        channel: usize,
        trained_on: [Date; 2],
        held_out: Vec<[Date; 2]>,
    ) -> Self {
        Self { format_version: FORMAT_VERSION, design, scales, channel, trained_on, held_out }
    }

    pub fn was_trained_on(&self, date: Date) -> bool {
        let holds = |[first, last]: &[Date; 2]| (*first..=*last).contains(&date);
        holds(&self.trained_on) && !self.held_out.iter().any(holds)
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        files::write(&folder.join(FILE), (serde_json::to_string_pretty(self)? + "\n").as_bytes())
    }

    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        ensure!(
            path.exists(),
            "{} has no {FILE}; icevae train-forecaster writes it in forecaster/ under --out",
            folder.display()
        );
        let read = |text: String| {
            let stored: serde_json::Value = serde_json::from_str(&text)?;
            let version = &stored["format_version"];
            ensure!(
                version == FORMAT_VERSION,
                "its format is version {version}, and this Nilas reads {FORMAT_VERSION}"
            );
            let card: Self = serde_json::from_value(stored)?;
            let Scales { error, latent, change } = card.scales;
            ensure!(
                [error, latent, change].iter().all(|scale| scale.is_normal() && *scale > 0.0),
                "its scales must be above 0"
            );
            Ok(card)
        };
        read(files::read_text(&path)?).map_err(|cause: Error| Error::reading(&path, cause))
    }
}
