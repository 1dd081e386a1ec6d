//! `data.json`, which lies beside a model and says how its data was prepared.

use std::path::{Path, PathBuf};

use nilas_core::{Error, Result, ensure, files};
use serde::{Deserialize, Serialize};

use super::formats::check_grid;
use super::{Clips, DataOptions, Date, Series, Variable};

const FILE: &str = "data.json";
const FORMAT_VERSION: u64 = 1;

/// How a model saw its training data, so that it is shown other data in the same way.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataCard {
    format_version: u64,
    variables: Vec<Variable>,
    /// The names that picked them out of the files.
    chosen: Vec<String>,
    grid: [usize; 2],
    block: [usize; 2],
    days: usize,
    trained_on: [Date; 2],
}

impl DataCard {
    /// The card of a model that is trained on these clips.
    pub fn new(training: &Clips, options: &DataOptions) -> Self {
        let Series { variables, dates, grid, block, .. } = training.series();
        Self {
            format_version: FORMAT_VERSION,
            variables: variables.to_vec(),
            chosen: options.variables.clone(),
            grid: *grid,
            block: *block,
            days: training.days(),
            trained_on: [dates[0], dates[dates.len() - 1]],
        }
    }

    /// The length of a training clip.
    pub fn days(&self) -> usize {
        self.days
    }

    /// The first and the last day of training.
    pub fn trained_on(&self) -> [Date; 2] {
        self.trained_on
    }

    /// Writes it in a model's folder.
    pub fn save(&self, model: &Path) -> Result<()> {
        files::write(&model.join(FILE), (serde_json::to_string_pretty(self)? + "\n").as_bytes())
    }

    /// `None` for a folder that has none, such as one that diffusers saved.
    pub fn load(model: &Path) -> Result<Option<Self>> {
        let path = model.join(FILE);
        let read = |text: String| {
            let stored: serde_json::Value = serde_json::from_str(&text)?;
            let version = &stored["format_version"];
            ensure!(
                version == FORMAT_VERSION,
                "its format is version {version}, and this Nilas reads {FORMAT_VERSION}"
            );
            let card: Self = serde_json::from_value(stored)?;
            check_grid(card.block)?;
            let is_sound = |variable: &Variable| {
                variable.range.is_none_or(|[low, high]| (high - low).is_normal())
                    && variable.full_cover.is_none_or(f32::is_normal)
            };
            ensure!(
                card.days > 0 && card.variables.iter().all(is_sound),
                "its days or ranges are impossible"
            );
            Ok(card)
        };
        path.exists()
            .then(|| {
                read(files::read_text(&path)?).map_err(|cause: Error| Error::reading(&path, cause))
            })
            .transpose()
    }

    /// Opens data, or with no path generates it, with the ranges and blocks of the training data.
    pub fn open(&self, paths: &[PathBuf], options: &DataOptions) -> Result<Series> {
        let as_trained = || {
            Series::open_with(
                paths,
                &DataOptions { variables: self.chosen.clone(), ..options.clone() },
            )
        };
        let mut series = match paths.is_empty() {
            true => Series::synthetic(),
            false if options.variables.is_empty() && !self.chosen.is_empty() => {
                as_trained().or_else(|_| Series::open_with(paths, options))?
            }
            false => Series::open_with(paths, options)?,
        };
        let [trained, given] = [&self.variables[..], series.variables()]
            .map(|all| all.iter().map(|variable| variable.name.as_str()).collect::<Vec<_>>());
        let is_shuffled = trained != given && trained.iter().all(|name| given.contains(name));
        ensure!(
            trained.len() == given.len() && !is_shuffled,
            "the model was trained on {}, and the data has {}; choose with --variable",
            trained.join(", "),
            given.join(", ")
        );
        let rescale = |(given, trained): (&Variable, &Variable)| {
            // One may be in percent, and the other a fraction.
            let factor =
                given.full_cover.zip(trained.full_cover).map_or(1.0, |(now, then)| now / then);
            Variable {
                range: trained.range.map(|range| range.map(|end| end * factor)),
                ..given.clone()
            }
        };
        series.variables = series.variables.iter().zip(&self.variables).map(rescale).collect();
        // Data on another grid may already have been coarsened.
        if series.grid == self.grid {
            series.block = self.block;
            series.size = [0, 1].map(|axis| self.grid[axis].div_ceil(self.block[axis]));
        }
        Ok(series.with_new_cache())
    }
}
