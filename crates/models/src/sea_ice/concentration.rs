//! Which channel is ice concentration, and whether it is a fraction or in percent.

use std::collections::BTreeSet;

use nilas_core::{Error, Result, ensure};

use super::DataOptions;
use super::formats::Quantity;
use super::names::{suggests_concentration, suggests_other_quantity};
use super::series::Variable;
use super::source::{Source, spread};

/// A handful of values beyond the scale are flags, such as 2.54 or 254 for land.
const MOST_FLAGS: usize = 8;

/// The Sea Ice Index's flags: the pole hole, the coast, land and missing.
const INDEX_FLAGS: [f32; 4] = [2510.0, 2530.0, 2540.0, 2550.0];

/// Whether the name of a channel, or of its files, is that of another quantity.
pub fn is_named_otherwise(source: &Source, name: &str) -> bool {
    let file = source.index.first_file().file_name().unwrap_or_default().to_string_lossy();
    !matches!(source.index.header.quantity, Quantity::Concentration(_))
        && suggests_other_quantity(&format!("{name} {file}"))
}

pub fn find(
    variables: &[Variable],
    sources: &[Source],
    options: &DataOptions,
) -> Result<Option<usize>> {
    let quantities = || sources.iter().map(|source| source.index.header.quantity);
    let is_named = |channel: &usize| {
        let Source { index, .. } = &sources[*channel];
        let file = index.first_file().file_name().unwrap_or_default().to_string_lossy();
        matches!(index.header.quantity, Quantity::Unknown | Quantity::Unscaled)
            && index.layers == 1
            && (suggests_concentration(&variables[*channel].name) || suggests_concentration(&file))
    };
    Ok(match options.concentration.as_deref() {
        Some(none) if none.eq_ignore_ascii_case("none") => None,
        Some(name) => Some(
            variables
                .iter()
                .position(|variable| variable.name.eq_ignore_ascii_case(name))
                .ok_or_else(|| {
                    let names: Vec<_> =
                        variables.iter().map(|variable| variable.name.as_str()).collect();
                    Error::invalid(format!(
                        "concentration is {name}, and the variables are {}",
                        names.join(", ")
                    ))
                })?,
        ),
        None if quantities().eq([Quantity::Unknown]) || quantities().eq([Quantity::Unscaled]) => {
            Some(0)
        }
        None => quantities()
            .position(|quantity| matches!(quantity, Quantity::Concentration(_)))
            .or((0..sources.len()).find(is_named)),
    })
}

/// The stored value of full cover: what the file says, or else 1, 100 or 1000 by its values.
pub fn full_cover(source: &Source, name: &str) -> Result<f32> {
    match source.index.header.quantity {
        Quantity::Concentration(Some(100.0)) => {
            let Sample { highest, .. } = Sample::of(source)?;
            ensure!(
                !(0.5..=1.001).contains(&highest),
                "{name} claims to be in percent, but its values end at {highest}; give its --full_cover, 1 or 100"
            );
            Ok(100.0)
        }
        Quantity::Concentration(Some(full)) => Ok(full),
        Quantity::Unscaled => Err(Error::invalid(format!(
            "{name} doesn't say what its whole numbers mean; give its --full_cover"
        ))),
        _ => {
            let sample = Sample::of(source)?;
            if sample.is_in_thousandths() {
                return Ok(1000.0);
            }
            let Sample { below_one, above_one, beyond, reaches_percents, .. } = sample;
            // Beside a greater variety of fractions, a 9 or a 99 is a flag too.
            let is_percent = reaches_percents && above_one.len() >= below_one.len();
            ensure!(
                beyond.len() <= MOST_FLAGS && (is_percent || above_one.len() <= MOST_FLAGS),
                "{name} is taken for ice concentration, but is neither a fraction nor in percent; give its --full_cover, or --concentration none"
            );
            Ok(if is_percent { 100.0 } else { 1.0 })
        }
    }
}

/// What a few days hold. The sets have distinct values, up to one more than flags could explain.
#[derive(Default)]
struct Sample {
    below_one: BTreeSet<u32>,
    above_one: BTreeSet<u32>,
    beyond: BTreeSet<u32>,
    /// Whether a value is above the flags of a fraction, which end at 2.55, and at most 100.
    reaches_percents: bool,
    highest: f32,
    /// The highest value that isn't one of the Sea Ice Index's flags.
    highest_unflagged: f32,
}

impl Sample {
    fn of(Source { index, layer, .. }: &Source) -> Result<Self> {
        let mut sample = Self::default();
        let mut cells = vec![0.0; index.header.grid.iter().product()];
        let dates = Vec::from_iter(index.dates());
        // Days that are blank or have no ice tell nothing of the scale, so more are read after them.
        for (number, date) in spread(&dates, 5).chain(spread(&dates, 366)).enumerate() {
            if number >= 5 && (sample.reaches_percents || !sample.below_one.is_empty()) {
                break;
            }
            index.read(date, *layer, &mut cells)?;
            cells.iter().filter(|cell| !cell.is_nan()).for_each(|&cell| sample.add(cell));
        }
        Ok(sample)
    }

    /// Whether it holds the Sea Ice Index's numbers, as its GeoTIFFs do when converted to floats.
    fn is_in_thousandths(&self) -> bool {
        INDEX_FLAGS.contains(&self.highest)
            && self.below_one.is_empty()
            && (255.5..=1000.0).contains(&self.highest_unflagged)
    }

    fn add(&mut self, cell: f32) {
        self.highest = self.highest.max(cell);
        if !INDEX_FLAGS.contains(&cell) {
            self.highest_unflagged = self.highest_unflagged.max(cell);
        }
        self.reaches_percents |= (2.6..=100.1).contains(&cell);
        let seen = match cell {
            -0.1..=0.0 | 1.0..=1.001 => return,
            0.0..1.0 => &mut self.below_one,
            1.0..=100.1 => &mut self.above_one,
            _ => &mut self.beyond,
        };
        seen.extend((seen.len() <= MOST_FLAGS).then_some(cell.to_bits()));
    }
}
