//! Open water that is stored as if it were missing, as in NOAA's OISST.

use std::sync::Arc;

use nilas_core::internal::warn;
use nilas_core::{Error, Result, ensure};

use super::Series;
use super::formats::{POLE_HOLE, ZERO_FILL};
use super::options::FillMeans;

/// The names, and the standard name, of a variable that is valid on exactly the ocean.
const SEA_SURFACE_TEMPERATURE: [&str; 4] =
    ["sst", "analysed_sst", "tos", "sea_surface_temperature"];
/// Fewer cells than this along the edge of the ice tell nothing.
const FEWEST_EDGE_CELLS: usize = 8;

/// How the concentration's files store open water.
#[derive(Clone, Default)]
pub(super) enum Water {
    /// Open water is stored as the number 0.
    #[default]
    Valid,
    /// As 0, which the files also declare as their fill value. Land has another flag.
    ZeroFill,
    /// With the same flag as land. It holds the cells that are ocean.
    Flagged(Arc<[bool]>),
    /// The same, but only on the days that have next to no zeros. A product may change its convention
    /// from one version to the next, and on its other days a flagged cell wasn't observed.
    FlaggedOnSomeDays(Arc<[bool]>),
}

fn is(cell: f32, flag: f32) -> bool {
    cell.to_bits() == flag.to_bits()
}

fn count(cells: &[f32], test: impl Fn(f32) -> bool) -> usize {
    cells.iter().filter(|cell| test(**cell)).count()
}

/// Whether a day has more zeros than rounding the thinnest ice would give.
fn has_open_water(cells: &[f32]) -> bool {
    10 * count(cells, |cell| cell == 0.0) >= count(cells, |cell| !cell.is_nan())
}

/// The flagged cells of one day that may be ocean.
struct Gaps {
    len: usize,
    /// An outage cuts through ice of any concentration, while ice thins out towards open water.
    ice_thins_out: bool,
}

impl Gaps {
    /// `None` if the day has too many zeros beside them for them to be its open water.
    fn of(cells: &[f32], ocean: &[bool], width: usize) -> Option<Self> {
        let is_gap = |place: usize| {
            ocean.get(place) == Some(&true) && cells[place].is_nan() && !is(cells[place], POLE_HOLE)
        };
        let borders_a_gap = |place: &usize| {
            let column = place % width;
            (column > 0 && is_gap(place - 1))
                || (column + 1 < width && is_gap(place + 1))
                || (*place >= width && is_gap(place - width))
                || is_gap(place + width)
        };
        let valid = Vec::from_iter((0..cells.len()).filter(|place| !cells[*place].is_nan()));
        let edge = Vec::from_iter(valid.iter().copied().filter(borders_a_gap));
        let mean = |places: &[usize]| {
            places.iter().map(|place| f64::from(cells[*place])).sum::<f64>() / places.len() as f64
        };
        let len = (0..cells.len()).filter(|place| is_gap(*place)).count();
        let ice_thins_out = edge.len() >= FEWEST_EDGE_CELLS && mean(&edge) < 0.75 * mean(&valid);
        let is_candidate = !has_open_water(cells) && len > 4 * count(cells, |cell| cell == 0.0);
        is_candidate.then_some(Self { len, ice_thins_out })
    }
}

impl Water {
    /// Sets a day's open water to 0. A day that is nothing but fill stays blank, since it is far
    /// more often an outage than a sea without any ice.
    pub fn restore(&self, cells: &mut [f32]) {
        match self {
            Self::ZeroFill if !cells.iter().all(|cell| is(*cell, ZERO_FILL)) => {
                cells.iter_mut().filter(|cell| is(**cell, ZERO_FILL)).for_each(|cell| *cell = 0.0);
            }
            Self::FlaggedOnSomeDays(_) if has_open_water(cells) => {}
            Self::Flagged(ocean) | Self::FlaggedOnSomeDays(ocean)
                if !cells.iter().all(|cell| cell.is_nan()) =>
            {
                for (cell, is_ocean) in cells.iter_mut().zip(ocean.iter()) {
                    if *is_ocean && cell.is_nan() && !is(*cell, POLE_HOLE) {
                        *cell = 0.0;
                    }
                }
            }
            _ => {}
        }
    }
}

impl Series {
    /// Finds how open water is stored, from a few days. `given` is the user's setting, and
    /// `remembered` is the one that a model was trained with.
    pub(super) fn find_water(
        &self,
        given: Option<FillMeans>,
        remembered: Option<FillMeans>,
    ) -> Result<Water> {
        let Some(channel) = self.concentration() else {
            ensure!(
                given != Some(FillMeans::Water),
                "fill_means is water, but no variable is ice concentration; name it with --concentration"
            );
            return Ok(Water::Valid);
        };
        if given == Some(FillMeans::Missing) {
            return Ok(Water::Valid);
        }
        let width = self.grid[1];
        let mut ever_valid = vec![false; self.grid[0] * width];
        let (mut has_zero_fill, mut has_zeros) = (false, false);
        let [mut days, mut days_with_water] = [0; 2];
        for cells in self.sampled_days(channel) {
            days += 1;
            days_with_water += usize::from(has_open_water(&cells));
            has_zeros |= cells.contains(&0.0);
            let is_land = |cell: f32| cell.is_nan() && !is(cell, ZERO_FILL) && !is(cell, POLE_HOLE);
            has_zero_fill |= cells.iter().any(|cell| is(*cell, ZERO_FILL))
                && 100 * count(&cells, is_land) >= cells.len();
            ever_valid.iter_mut().zip(&cells).for_each(|(ever, cell)| *ever |= !cell.is_nan());
        }
        if days > 0 && days_with_water == days && given.is_none() {
            return Ok(Water::Valid);
        }
        let is_mixed = days_with_water > 0 && given.is_none();

        let setting = given.or(remembered);
        let ocean = match &self.land {
            Some(land) => Some(land.iter().map(|is_land| !is_land).collect()),
            // The days with zeros show the whole ocean.
            None if is_mixed => Some(ever_valid.clone()),
            None => self.ocean_by_temperature(channel, &ever_valid),
        };
        // Counts the sampled days that pass a test, which sees their gaps among `cells`, and how many
        // cells those are.
        let days_like_water = |cells: &[bool], looks_like_water: &dyn Fn(Gaps, usize) -> bool| {
            let all = cells.iter().filter(|is_ocean| **is_ocean).count();
            let gaps = self.sampled_days(channel).filter_map(|day| Gaps::of(&day, cells, width));
            gaps.map(|gaps| usize::from(looks_like_water(gaps, all))).sum::<usize>()
        };
        let flags_look_like_water = || match &ocean {
            // Only cells that other days observe count, and one such day may be an outage.
            _ if is_mixed => {
                days_like_water(&ever_valid, &|gaps, all| gaps.ice_thins_out && 10 * gaps.len > all)
                    >= 2
            }
            Some(ocean) => {
                2 * days_like_water(ocean, &|gaps, all| gaps.ice_thins_out || 4 * gaps.len > all)
                    > days
            }
            None => {
                let moving_edge = days_like_water(&ever_valid, &|gaps, _| gaps.ice_thins_out);
                // In a short record the edge stands still, and any flagged cell may be water.
                let still_edge = || {
                    let anywhere = vec![true; ever_valid.len()];
                    days_like_water(&anywhere, &|gaps, all| {
                        gaps.ice_thins_out && 3 * gaps.len > all
                    })
                };
                2 * moving_edge > days || (!has_zeros && 2 * still_edge() > days)
            }
        };
        let is_flagged = has_zero_fill
            || (setting == Some(FillMeans::Water) && !is_mixed)
            || flags_look_like_water();
        let name = &self.variables[channel].name;
        match (setting, ocean) {
            _ if !is_flagged => Ok(Water::Valid),
            (Some(FillMeans::Missing), _) => {
                warn(format!(
                    "{name} seems to store open water as fill, and the model was trained to take fill for land; --fill_means water reads it as water"
                ));
                Ok(Water::Valid)
            }
            _ if has_zero_fill => Ok(Water::ZeroFill),
            (_, Some(ocean)) if is_mixed => Ok(Water::FlaggedOnSomeDays(ocean.into())),
            (_, Some(ocean)) => Ok(Water::Flagged(ocean.into())),
            (Some(FillMeans::Water), None) => {
                Ok(Water::Flagged(vec![true; ever_valid.len()].into()))
            }
            (None, None) => Err(Error::invalid(format!(
                "{name} has no open water, and is flagged wherever its ice ends, so its ocean can't be told from its land. \
                 Give a --land_mask, and the flagged cells outside it are read as open water. If it has no land, give \
                 --fill_means water, and if those cells really weren't observed, --fill_means missing"
            ))),
        }
    }

    /// The cells where the concentration's own files have ice or a sea-surface temperature.
    fn ocean_by_temperature(&self, channel: usize, ever_valid: &[bool]) -> Option<Vec<bool>> {
        let source = &self.sources[channel];
        let mut cells = vec![0.0; ever_valid.len()];
        SEA_SURFACE_TEMPERATURE.into_iter().find_map(|name| {
            let mut ocean = ever_valid.to_vec();
            for date in source.sampled_dates() {
                source.read_other_variable(name, date, &mut cells).ok()?;
                ocean.iter_mut().zip(&cells).for_each(|(ocean, cell)| *ocean |= !cell.is_nan());
            }
            Some(ocean)
        })
    }
}
