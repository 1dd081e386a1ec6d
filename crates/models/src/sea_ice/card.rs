//! `data.json`, which lies beside a model and says how its data was prepared.

use std::path::{Path, PathBuf};

use nilas_core::internal::warn;
use nilas_core::{Error, Result, ensure, files};
use serde::{Deserialize, Serialize};

use super::formats::check_grid;
use super::geometry::Geometry;
use super::{Clips, DataOptions, Date, Series, Step, Variable};

const FILE: &str = "data.json";
const FORMAT_VERSION: u64 = 2;
/// The rows and the columns of a card's sketch of the land.
const SKETCH_SIDE: usize = 16;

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
    #[serde(default)]
    step: Step,
    #[serde(default)]
    geometry: Geometry,
    /// A line for each row of a coarse grid, with `#` for land. It tells data without coordinates apart.
    #[serde(default)]
    land: Vec<String>,
    /// True of every card of version 1.
    #[serde(default = "is_of_version_1")]
    old_reading: bool,
}

fn is_of_version_1() -> bool {
    true
}

/// Empty if the series has no land.
fn sketch(series: &Series) -> Result<Vec<String>> {
    let land = series.as_stored().land()?;
    if !land.iter().any(|is_land| *is_land) {
        return Ok(Vec::new());
    }
    let mark = |place: [usize; 2]| {
        let centre =
            [0, 1].map(|axis| (2 * place[axis] + 1) * series.grid[axis] / (2 * SKETCH_SIDE));
        if land[centre] { '#' } else { '.' }
    };
    Ok((0..SKETCH_SIDE)
        .map(|row| (0..SKETCH_SIDE).map(|column| mark([row, column])).collect())
        .collect())
}

impl DataCard {
    /// The card of a model that is trained on these clips.
    pub fn new(training: &Clips, options: &DataOptions) -> Self {
        let series @ Series { variables, dates, grid, block, .. } = training.series();
        Self {
            format_version: FORMAT_VERSION,
            variables: variables.to_vec(),
            chosen: options.variables.clone(),
            grid: *grid,
            block: *block,
            days: training.days(),
            trained_on: [dates[0], dates[dates.len() - 1]],
            step: series.step,
            geometry: Geometry::clone(&series.geometry),
            land: sketch(series).unwrap_or_else(|error| {
                warn(format!("the model's card has no sketch of the land, so other data's land won't be checked: {error}"));
                Vec::new()
            }),
            old_reading: series.averages_flags,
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
                version.as_u64().is_some_and(|version| (1..=FORMAT_VERSION).contains(&version)),
                "its format is version {version}, and this Nilas reads 1 to {FORMAT_VERSION}"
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
    /// Data of another grid, place, step or kind is an error, unless the options allow `other_data`.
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
        if !options.other_data
            && !paths.is_empty()
            && let Some(difference) = self.difference(&series)?
        {
            // Generated data is nowhere in particular.
            ensure!(
                self.variables.iter().all(|variable| variable.name == super::synthetic::NAME)
                    && series.concentration().is_some(),
                "the data isn't like what the model was trained on: {difference}. To use it anyway, give --other_data"
            );
            warn(format!(
                "the model was trained on generated data, and this differs: {difference}"
            ));
        }
        // The model knows its coasts as they were averaged then.
        if self.old_reading {
            series.averages_flags = true;
            if series.turn.contains(&true) {
                warn(
                    "the data is turned upright, and the model saw its files as they are stored; if those were stored like these, give --old_reading",
                );
            }
        }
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

    fn difference(&self, series: &Series) -> Result<Option<String>> {
        let stated = self.stated_difference(series);
        // Where both have coordinates, those tell more than the land, and no day need be read.
        if stated.is_some()
            || self.land.is_empty()
            || (self.geometry.is_known() && series.geometry.is_known())
        {
            return Ok(stated);
        }
        let (own, other) = (self.land.concat(), sketch(series)?.concat());
        let differing = own.chars().zip(other.chars()).filter(|(own, other)| own != other).count();
        Ok((differing > SKETCH_SIDE * SKETCH_SIDE / 4)
            .then(|| "its land lies elsewhere, as when rows run the other way".into()))
    }

    /// In what the files say of themselves.
    fn stated_difference(&self, series: &Series) -> Option<String> {
        let size = [0, 1].map(|axis| self.grid[axis].div_ceil(self.block[axis]));
        if ![self.grid, size].contains(&series.grid) {
            let ([rows, columns], [own_rows, own_columns]) = (series.grid, self.grid);
            return Some(format!(
                "it has {rows} × {columns} cells, and not {own_rows} × {own_columns}"
            ));
        }
        if (series.step == Step::Month) != (self.step == Step::Month) {
            return Some(format!(
                "its step is a {}, and not a {}",
                series.step.unit(),
                self.step.unit()
            ));
        }
        for (trained, given) in self.variables.iter().zip(series.variables()) {
            let kind = |variable: &Variable| match (variable.full_cover, &variable.units) {
                (Some(_), _) => Some("ice concentration".to_owned()),
                (None, units) => {
                    units.as_ref().map(|units| format!("in {}", units.replace(['*', '^'], "")))
                }
            };
            let is_same = match (kind(trained), kind(given)) {
                (Some(trained), Some(given)) => trained == given,
                // A file with ranges beside it needn't say that it is concentration.
                _ => {
                    given.full_cover.is_none()
                        && (trained.full_cover.is_none() || given.range.is_some())
                }
            };
            if !is_same {
                let [trained_kind, given_kind] = [trained, given]
                    .map(|variable| kind(variable).unwrap_or("something else".into()));
                return Some(format!(
                    "{} is {given_kind}, and {} was {trained_kind}",
                    given.name, trained.name
                ));
            }
        }
        let geometry =
            self.geometry.coarsened(if series.grid == self.grid { [1, 1] } else { self.block });
        geometry.difference(&series.geometry)
    }
}
