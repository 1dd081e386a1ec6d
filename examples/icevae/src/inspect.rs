//! `icevae inspect`: a dataset's dates, gaps and ranges, and a picture.

use std::path::PathBuf;

use clap::Args;
use nilas_models::{DataOptions, Date, Series, Step};
use nilas_trainer::core::{Result, files};
use serde::Serialize;

use crate::evaluate::extent;
use crate::figure::{self, Row, Scale, short};
use crate::print;

/// How much of a dataset is read by default: cells, and grids.
const BUDGET: [usize; 2] = [1 << 27, 2400];
const GAPS_SHOWN: usize = 10;
const COLUMNS_SHOWN: usize = 8;

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct Flags {
    /// A file, a folder or a list of paths. Several are several channels.
    #[arg(required = true, value_name = "PATH")]
    data: Vec<PathBuf>,
    /// Prints one line of JSON.
    #[arg(long)]
    json: bool,
    /// Takes the figures from every day, which also reports any damaged file. By default, those of a
    /// large dataset come from a sample.
    #[arg(long)]
    all: bool,
    /// Where the maps go; without --json, inspect.png by default.
    #[arg(long, value_name = "FILE.png")]
    picture: Option<PathBuf>,
    /// Each cell's area, such as psn25area_v3.dat, for the ice extent; by default, from the projection.
    #[arg(long, value_name = "FILE")]
    cell_areas: Option<PathBuf>,
    #[command(flatten)]
    options: DataOptions,
}

#[derive(Serialize)]
struct Summary {
    shape: [usize; 2],
    /// These two are the first variable's.
    valid_count: u64,
    valid_mean: f64,
    days: usize,
    days_read: usize,
    first_date: Option<Date>,
    last_date: Option<Date>,
    missing_days: i64,
    gaps: Vec<Gap>,
    variables: Vec<Statistics>,
    step: Step,
    /// The least and the most, with the pole hole, as NSIDC counts it.
    extent_km2: Option<[f64; 2]>,
    /// The same without it.
    valid_extent_km2: Option<[f64; 2]>,
}

#[derive(Serialize)]
struct Gap {
    first: Date,
    last: Date,
    variables: Vec<String>,
}

/// In the stored units.
#[derive(Serialize)]
struct Statistics {
    name: String,
    full_cover: Option<f32>,
    valid_count: u64,
    valid_mean: f64,
    min: f32,
    max: f32,
}

pub fn inspect(flags: &Flags) -> Result<()> {
    let series = Series::open_with(&flags.data, &flags.options)?;
    let summary = summarize(&series, flags)?;
    match flags.json {
        true => print(serde_json::to_string(&summary)?),
        false => describe(&summary),
    }
    if let Some(path) = flags.picture.clone().or((!flags.json).then(|| "inspect.png".into())) {
        files::write(&path, draw(&series, &summary)?.png())?;
        tracing::info!("the maps are in {}", path.display());
    }
    Ok(())
}

fn summarize(series: &Series, flags: &Flags) -> Result<Summary> {
    let dates = series.dates();
    let shape = series.size();
    let channels = series.channels();
    let is_one_file = flags.data.len() == 1
        && flags.data[0].extension().is_some_and(|ending| {
            ["nc", "npy"].iter().any(|known| ending.eq_ignore_ascii_case(known))
        });
    let most = (BUDGET[0] / (shape[0] * shape[1])).min(BUDGET[1]) / channels;
    let days_read =
        if flags.all || is_one_file { dates.len() } else { dates.len().min(most.max(3)) };
    let areas = series.cell_areas(flags.cell_areas.as_deref())?;
    let mut variables = Vec::new();
    let mut extents = [None; 2];
    for (channel, variable) in series.variables().iter().enumerate() {
        let mut valid_count = 0;
        let mut sum = 0.0;
        let mut min = f32::NAN;
        let mut max = f32::NAN;
        for index in 0..days_read {
            let cells = series.stored(index * dates.len() / days_read, channel)?;
            for &cell in cells.iter().filter(|cell| !cell.is_nan()) {
                valid_count += 1;
                sum += f64::from(cell);
                min = cell.min(min);
                max = cell.max(max);
            }
            if let Some((areas, full)) = areas.as_ref().zip(variable.full_cover) {
                let valid = extent(&(cells / full), areas);
                let hole = series.pole_hole(index * dates.len() / days_read)?;
                let whole = valid + extent(&hole.mapv(f32::from), areas);
                for (range, area) in extents.iter_mut().zip([whole, valid]) {
                    let [least, most]: [f64; 2] = range.unwrap_or([area; 2]);
                    *range = Some([least.min(area), most.max(area)]);
                }
            }
        }
        let name = variable.name.clone();
        let full_cover = variable.full_cover;
        variables.push(Statistics {
            name,
            full_cover,
            valid_count,
            valid_mean: sum / valid_count as f64,
            min,
            max,
        });
    }
    let first = dates[0];
    let last = dates[dates.len() - 1];
    let gap = |(days, names): (std::ops::RangeInclusive<Date>, Vec<&str>)| Gap {
        first: *days.start(),
        last: *days.end(),
        variables: names.into_iter().map(str::to_owned).collect(),
    };
    Ok(Summary {
        shape,
        valid_count: variables[0].valid_count,
        valid_mean: variables[0].valid_mean,
        days: dates.len(),
        days_read,
        first_date: series.has_real_dates().then_some(first),
        last_date: series.has_real_dates().then_some(last),
        missing_days: series.missing_steps(),
        gaps: series.gaps().into_iter().map(gap).collect(),
        variables,
        step: series.step(),
        extent_km2: extents[0],
        valid_extent_km2: extents[1],
    })
}

fn describe(summary @ Summary { shape: [rows, columns], days, days_read, gaps, .. }: &Summary) {
    let span = summary
        .first_date
        .zip(summary.last_date)
        .map_or("with no dates".into(), |(first, last)| format!("from {first} to {last}"));
    let unit = summary.step.unit();
    print(format!(
        "{days} {unit}{} of {rows} rows × {columns} columns, {span}",
        if *days == 1 { "" } else { "s" }
    ));
    print(match gaps.len() {
        0 => format!("No {unit} is missing."),
        count => format!(
            "{} missing: {}. Gaps: {count}. A {unit} is missing if it is absent or blank, or an outage took much of it. No clip spans a gap; --interpolate fills short ones.",
            if summary.step == Step::Month { "Months" } else { "Days" },
            summary.missing_days
        ),
    });
    if summary.step == Step::Day360 {
        print(
            "Its years have 360 days, so the dates in February and March are up to a day off its own.",
        );
    }
    for Gap { first, last, variables } in gaps.iter().take(GAPS_SHOWN) {
        let days = if first == last { first.to_string() } else { format!("{first} to {last}") };
        print(format!("  {days}: {}", variables.join(", ")));
    }
    if gaps.len() > GAPS_SHOWN {
        print(format!("  and {} more, which --json lists", gaps.len() - GAPS_SHOWN));
    }
    if days_read < days {
        print(format!("The figures are of {days_read} days; --all uses every one."));
    }
    for Statistics { name, full_cover, valid_count, valid_mean, min, max } in &summary.variables {
        let share = 100.0 * *valid_count as f64 / (days_read * rows * columns) as f64;
        let kind = full_cover
            .map(|full| format!(" (ice concentration, full at {full})"))
            .unwrap_or_default();
        let [min, max, mean] = [f64::from(*min), f64::from(*max), *valid_mean].map(short);
        print(format!("{name}{kind}: {min} to {max}, mean {mean}; {share:.1}% of cells are valid"));
    }
    if let Some([least, most]) = summary.extent_km2 {
        print(format!(
            "The ice extent is from {:.4} to {:.4} million km².",
            least / 1e6,
            most / 1e6
        ));
    }
}

/// Each variable on a few days, from the first on.
fn draw(series: &Series, summary: &Summary) -> Result<nilas_trainer::core::Image> {
    let variables = &series.variables()[..series.channels().min(COLUMNS_SHOWN)];
    let count = series.dates().len();
    let scales = variables
        .iter()
        .zip(&summary.variables)
        .map(|(variable, found)| Scale::of(&variable.name, variable, [found.min, found.max]));
    let row = |number: usize| {
        let index = number * count / count.min(3);
        let map = |(channel, variable): (usize, &nilas_models::Variable)| {
            Ok(series.stored(index, channel)? / variable.full_cover.unwrap_or(1.0))
        };
        let caption = if series.has_real_dates() {
            series.dates()[index].to_string()
        } else {
            format!("Day {}", index + 1)
        };
        Ok(Row { caption, maps: variables.iter().enumerate().map(map).collect::<Result<_>>()? })
    };
    figure::draw(&Vec::from_iter(scales), &(0..count.min(3)).map(row).collect::<Result<Vec<_>>>()?)
}
