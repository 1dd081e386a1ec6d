//! `data.json`, which lies beside a model and says how its data was prepared.

use std::path::{Path, PathBuf};

use nilas_core::internal::warn;
use nilas_core::{Error, Result, ensure, files};
use serde::{Deserialize, Serialize};

use super::formats::check_grid;
use super::geometry::Geometry;
use super::reading::Reading;
use super::{Clips, DataOptions, Date, FillMeans, Series, Step, Variable};

const FILE: &str = "data.json";
const FORMAT_VERSION: u64 = 3;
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
    /// Whether the model saw its data as the first release read it.
    #[serde(default)]
    old_reading: bool,
    /// The land mask on the stored grid, as the lengths of its alternating runs of ocean and land.
    #[serde(default)]
    land_mask: Option<String>,
    #[serde(default)]
    fill_means: Option<FillMeans>,
    #[serde(default)]
    min_coverage: Option<f32>,
}

/// Brings the card of an earlier release up to date, so that it names the reading that it implied.
fn migrate(stored: &mut serde_json::Value, version: u64) {
    if version < 2 {
        stored["old_reading"] = true.into();
    }
    if version < 3 {
        stored["fill_means"] = "missing".into();
    }
    stored["format_version"] = FORMAT_VERSION.into();
}

fn run_lengths(land: &[bool]) -> String {
    let no_ocean = land.first().filter(|is_land| **is_land).map(|_| 0);
    let lengths = no_ocean.into_iter().chain(land.chunk_by(|a, b| a == b).map(<[bool]>::len));
    Vec::from_iter(lengths.map(|len| len.to_string())).join(" ")
}

/// `None` unless the text is run lengths that add up to `cells`.
fn from_run_lengths(text: &str, cells: usize) -> Option<Vec<bool>> {
    let mut land = Vec::new();
    for (run, len) in text.split(' ').enumerate() {
        let end = land.len().checked_add(len.parse().ok()?).filter(|end| *end <= cells)?;
        land.resize(end, run % 2 == 1);
    }
    Some(land).filter(|land| land.len() == cells)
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
        let series @ Series { variables, grid, block, .. } = training.series();
        let dates = series.dates();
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
            old_reading: series.is_first_release,
            land_mask: series.land.as_deref().map(run_lengths),
            fill_means: options.fill_means,
            min_coverage: options.min_coverage,
        }
    }

    /// The card of a second model, which is trained on top of this one on `series`. It also
    /// remembers the settings that were given only for that training.
    #[doc(hidden)]
    pub fn with_settings_of(mut self, series: &Series, options: &DataOptions) -> Result<Self> {
        self.fill_means = options.fill_means.or(self.fill_means);
        self.min_coverage = options.min_coverage.or(self.min_coverage);
        if series.grid == self.grid && options.grid.is_some() {
            self.geometry = Geometry::clone(&series.geometry);
        }
        if series.grid == self.grid && options.land_mask.is_some() {
            self.land_mask = series.land.as_deref().map(run_lengths);
            self.land = sketch(series)?;
        }
        Ok(self)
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
            let mut stored: serde_json::Value = serde_json::from_str(&text)?;
            let written = &stored["format_version"];
            let version = written.as_u64().unwrap_or(0);
            ensure!(
                (1..=FORMAT_VERSION).contains(&version),
                "its format is version {written}, and this Nilas reads 1 to {FORMAT_VERSION}"
            );
            migrate(&mut stored, version);
            let card: Self = serde_json::from_value(stored)?;
            check_grid(card.block)?;
            check_grid(card.grid)?;
            ensure!(
                card.land_mask.is_none() || card.stored_land_mask().is_some(),
                "its land mask doesn't fit its grid"
            );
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

    fn stored_land_mask(&self) -> Option<Vec<bool>> {
        from_run_lengths(self.land_mask.as_ref()?, self.grid[0] * self.grid[1])
    }

    /// The model's grid and land say nothing of `other_data`, which may lie anywhere.
    fn reading(&self, is_other_data: bool) -> Reading {
        let mut reading = Reading {
            fill_means: self.fill_means,
            min_coverage: self.min_coverage,
            is_first_release: self.old_reading,
            ..Reading::default()
        };
        if !is_other_data {
            reading.geometries = vec![self.geometry.clone(), self.geometry.coarsened(self.block)];
            reading.land_mask = self.stored_land_mask().map(|land| (self.grid, land));
        }
        reading
    }

    /// Opens data, or with no path generates it, with the ranges, the blocks, the projection and the
    /// land mask of the training data. Data of another grid, place, step or kind is an error, unless
    /// the options allow `other_data`.
    pub fn open(&self, paths: &[PathBuf], options: &DataOptions) -> Result<Series> {
        let reading = self.reading(options.other_data);
        let open = |options: &DataOptions| Series::open_as(paths, options, &reading);
        let mut series = match paths.is_empty() {
            true => Series { is_first_release: self.old_reading, ..Series::synthetic() },
            false if options.variables.is_empty() && !self.chosen.is_empty() => {
                open(&DataOptions { variables: self.chosen.clone(), ..options.clone() })
                    .or_else(|_| open(options))?
            }
            false => open(options)?,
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
        // Version 1 didn't record which way its rows ran.
        if !self.geometry.is_known() && series.geometry.turn_upright().contains(&true) {
            warn(
                "the model is of the first release, so the data is left as it is stored and isn't turned upright; it must be stored as the training data was",
            );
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
        let has_coordinates = series
            .sources
            .iter()
            .any(|source| source.regrid.is_none() && source.index.header.geometry.is_known());
        // Where both have coordinates, those tell more than the land, and no day need be read.
        if stated.is_some() || self.land.is_empty() || (self.geometry.is_known() && has_coordinates)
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
        // The first release took months for days.
        if (series.step == Step::Month) != (self.step == Step::Month) && !self.old_reading {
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
