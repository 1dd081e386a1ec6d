//! A dataset: its channels, its days, and the grid and scale at which it is seen.

use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use nilas_core::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::cache::Cache;
use super::formats::check_grid;
use super::geometry::{Geometry, Turn};
use super::index::NOMINAL_START;
use super::missing::{Coverage, Days};
use super::source::{Source, spread};
use super::water::Water;
use super::{Date, Step, synthetic};

/// How many days are read to find a variable's range.
const DAYS_FOR_RANGE: usize = 366;

/// Daily or monthly fields on one grid, in the order of their dates. A day is read when it is asked for.
///
/// ```
/// use nilas_models::{Date, Series};
///
/// let series = Series::synthetic().coarsen(8)?;
/// let training = series.between(.."2016-01-01".parse::<Date>()?);
/// assert_eq!((training.dates().len(), training.size()), (365, [56, 38]));
/// assert_eq!(training.day(0)?.values.shape(), [1, 56, 38]);
/// # Ok::<(), nilas_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Series {
    /// One for each channel, and none for generated data.
    pub(super) sources: Arc<[Source]>,
    pub(super) variables: Arc<[Variable]>,
    pub(super) days: Arc<Days>,
    pub(super) coverage: Arc<Coverage>,
    /// As it is stored.
    pub(super) grid: [usize; 2],
    pub(super) size: [usize; 2],
    /// The stored rows and columns that are averaged into one cell.
    pub(super) block: [usize; 2],
    /// The land mask, on the stored grid.
    pub(super) land: Option<Arc<[bool]>>,
    pub(super) water: Water,
    pub(super) step: Step,
    /// Of the stored grid.
    pub(super) geometry: Arc<Geometry>,
    /// How the files were turned.
    pub(super) turn: Turn,
    /// See [`Reading`](super::reading::Reading).
    pub(super) is_first_release: bool,
    pub(super) cache: Arc<Cache>,
}

/// What a channel holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Variable {
    /// That of the NetCDF variable, or else of the folder, list or file.
    pub name: String,
    /// The stored values that become 0 and 1. With none, the model sees them as they are.
    pub range: Option<[f32; 2]>,
    /// If it is ice concentration, the stored value of full cover. Any beyond 0 and this is a flag.
    pub full_cover: Option<f32>,
    /// As its file gives them.
    #[serde(default)]
    pub units: Option<String>,
}

impl Variable {
    /// From a value as the model sees it to the variable's own units, which for concentration are a fraction.
    pub fn unscale(&self, value: f32) -> f32 {
        let [low, high] = self.range.unwrap_or([0.0, 1.0]);
        (low + value * (high - low)) / self.full_cover.unwrap_or(1.0)
    }
}

impl Series {
    pub(super) fn new(
        sources: Vec<Source>,
        variables: Vec<Variable>,
        dates: Vec<Date>,
        grid: [usize; 2],
    ) -> Self {
        let cache = Arc::new(Cache::new(variables.len(), grid));
        Self {
            sources: sources.into(),
            variables: variables.into(),
            days: Arc::new(Days::new(dates)),
            coverage: Arc::default(),
            grid,
            size: grid,
            block: [1, 1],
            land: None,
            water: Water::Valid,
            step: Step::Day,
            geometry: Arc::default(),
            turn: Turn::default(),
            is_first_release: false,
            cache,
        }
    }

    /// For a series that is now seen in another way.
    pub(super) fn with_new_cache(self) -> Self {
        Self { cache: Arc::new(Cache::new(self.channels(), self.size)), ..self }
    }

    /// Generated concentration for 2015 and 2016 on 448 × 304 cells. It is the same every time.
    pub fn synthetic() -> Self {
        let ice = Variable {
            name: synthetic::NAME.into(),
            range: Some([0.0, 1.0]),
            full_cover: Some(1.0),
            units: None,
        };
        Self::new(Vec::new(), vec![ice], synthetic::dates().collect(), synthetic::GRID)
    }

    /// What lies between neighbouring dates. Where other methods speak of days, they mean these.
    pub fn step(&self) -> Step {
        self.step
    }

    /// False for a file that gives no dates, whose days are counted from 0001-01-01.
    pub fn has_real_dates(&self) -> bool {
        self.sources.iter().all(|source| source.index.dates().next() != Some(NOMINAL_START))
    }

    /// The number of variables.
    pub fn channels(&self) -> usize {
        self.variables.len()
    }

    /// What each channel holds.
    pub fn variables(&self) -> &[Variable] {
        &self.variables
    }

    /// The channel that is ice concentration.
    pub fn concentration(&self) -> Option<usize> {
        self.variables.iter().position(|variable| variable.full_cover.is_some())
    }

    /// Rows and columns.
    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// The same on the grid that is stored, with no blocks averaged.
    pub fn as_stored(&self) -> Self {
        Self { size: self.grid, block: [1, 1], ..self.clone() }.with_new_cache()
    }

    /// Averages blocks down to `size`, which must be a whole fraction of the present one.
    /// Generated data takes any size.
    pub fn resize(&self, size: [usize; 2]) -> Result<Self> {
        check_grid(size)?;
        ensure!(
            self.sources.is_empty() || [0, 1].iter().all(|&a| self.size[a].is_multiple_of(size[a])),
            "the size {} × {} is no whole fraction of the data's {} rows × {} columns",
            size[0],
            size[1],
            self.size[0],
            self.size[1]
        );
        let block = [0, 1].map(|axis| self.block[axis] * (self.size[axis] / size[axis]).max(1));
        Ok(Self { size, block, ..self.clone() }.with_new_cache())
    }

    /// Averages blocks of `factor` × `factor` cells. Those at the far edges may be smaller.
    pub fn coarsen(&self, factor: usize) -> Result<Self> {
        let most = self.size[0].max(self.size[1]);
        ensure!((1..=most).contains(&factor), "coarsen must be from 1 to {most}, not {factor}");
        let size = self.size.map(|side| side.div_ceil(factor));
        Ok(Self { size, block: self.block.map(|side| side * factor), ..self.clone() }
            .with_new_cache())
    }

    /// The days in a range of dates.
    pub fn between(&self, range: impl RangeBounds<Date>) -> Self {
        self.only(|date| range.contains(&date))
    }

    /// The days that `keep` accepts.
    pub fn only(&self, keep: impl Fn(Date) -> bool) -> Self {
        let listed = self.days.listed.iter().copied().filter(|date| keep(*date)).collect();
        Self { days: Arc::new(Days::new(listed)), ..self.clone() }
    }

    /// Gives each variable that has no range that of its values in `training`, on up to 366 days
    /// that are spread over it.
    pub fn scaled_by(&self, training: &Self) -> Result<Self> {
        ensure!(training.channels() == self.channels(), "the two series have different channels");
        let mut variables = self.variables.to_vec();
        let mut cells = vec![0.0; training.grid[0] * training.grid[1]];
        for (channel, variable) in
            variables.iter_mut().enumerate().filter(|(_, variable)| variable.range.is_none())
        {
            let [mut low, mut high] = [f32::MAX, f32::MIN];
            for date in spread(training.dates(), DAYS_FOR_RANGE) {
                training.read_stored(date, channel, &mut cells)?;
                // Both pass over NaN.
                (low, high) = cells
                    .iter()
                    .fold((low, high), |(low, high), &cell| (low.min(cell), high.max(cell)));
            }
            ensure!(
                low <= high && (high - low).is_finite(),
                "{} has no usable value on the training days",
                variable.name
            );
            variable.range =
                Some([low, if (high - low).is_normal() { high } else { low + low.abs().max(1.0) }]);
        }
        Ok(Self { variables: variables.into(), ..self.clone() }.with_new_cache())
    }

    /// The stretches of days that have no gap, as ranges of indices.
    pub fn unbroken_runs(&self) -> impl Iterator<Item = Range<usize>> {
        let runs = self.dates().chunk_by(|earlier, later| self.step.between(*earlier, *later) == 1);
        runs.scan(0, |end, run| {
            *end += run.len();
            Some(*end - run.len()..*end)
        })
    }
}

impl std::fmt::Debug for Series {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Series")
            .field("variables", &self.variables)
            .field("listed_days", &self.days.listed.len())
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
