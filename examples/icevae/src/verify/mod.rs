//! `icevae verify`: how good a forecaster's ensembles are, beside forecasts that take no model.

mod baselines;
mod regions;
mod report;
mod scores;

use std::path::PathBuf;

use baselines::Baselines;
use clap::Args;
use ndarray::{Array2, ArrayView3, Axis, s};
use nilas_models::{DataOptions, Date, Ensemble};
use nilas_trainer::Accelerator;
use nilas_trainer::core::{Error, Result, ensure, files};
use rayon::prelude::*;
use regions::Regions;
use scores::{Scores, Sums};

use crate::data::DateRange;
use crate::evaluate::{caution, describe_areas};
use crate::figure::short;
use crate::forecast::{EnsembleFlags, Forecaster, Record};
use crate::print;

/// Each with its key. The last two need earlier years.
const METHODS: [(&str, &str); 4] = [
    ("forecast", "Forecast"),
    ("persistence", "Persistence"),
    ("damped_anomaly_persistence", "Damped anomaly persistence"),
    ("climatology", "Climatology"),
];

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct Flags {
    /// The folder that `icevae train-forecaster` wrote.
    #[arg(long, value_name = "DIR")]
    forecaster: PathBuf,
    /// Any data that train takes. Without dates, those that the forecaster wasn't trained on are scored.
    #[arg(long, value_name = "PATH")]
    data: Vec<PathBuf>,
    /// The folder for the results; by default, verification/ beside the forecaster's.
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Starts a forecast from every N-th date.
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    every: u16,
    /// Each cell's area: psn25area_v3.dat, or a grid in km². By default, it comes from the projection.
    #[arg(long, value_name = "FILE")]
    cell_areas: Option<PathBuf>,
    /// A grid with each cell's region as a whole number, and 0 for none.
    #[arg(long, value_name = "FILE")]
    regions: Option<PathBuf>,
    /// auto, cpu or cuda.
    #[arg(long, default_value = "auto")]
    accelerator: Accelerator,
    #[command(flatten)]
    ensemble: EnsembleFlags,
    #[command(flatten)]
    dates: DateRange,
    #[command(flatten)]
    options: DataOptions,
}

/// One forecast to score. Dates are places in the record.
struct Case {
    start: usize,
    /// The leads that are scored, counted from 0, each with its date.
    truths: Vec<(usize, usize)>,
}

/// The forecast that the report shows, at one lead.
struct Example {
    caption: String,
    truth: Array2<f32>,
    ensemble: Ensemble,
    lead: usize,
}

struct Verification<'a> {
    record: &'a Record,
    regions: Regions,
    methods: &'static [(&'static str, &'static str)],
    /// The first and the last date that is scored.
    span: [Date; 2],
    members: u16,
    /// What a reader should know of the method.
    notes: Vec<String>,
    /// Whether areas are in km², and not in cells.
    has_areas: bool,
    /// The forecasts that were scored at each lead.
    counts: Vec<usize>,
    /// By lead, then region and method. The last region holds the cells that are in no other.
    sums: Vec<Array2<Sums>>,
    /// For each cell, over all leads: of the forecast, and of persistence.
    of_cells: Array2<[Sums; 2]>,
    example: Option<Example>,
}

/// With the number of starts that the data lacks something for.
fn cases(flags: &Flags, forecaster: &Forecaster) -> Result<(Vec<Case>, usize)> {
    let record = &forecaster.windows.record;
    let scored = match flags.dates.is_open() {
        true => record.series.only(|date| !forecaster.card.was_trained_on(date)),
        false => flags.dates.select(&record.series)?,
    };
    ensure!(
        !scored.dates().is_empty(),
        "the forecaster was trained on all of this data; to score it anyway, give --start_time"
    );
    // An interpolated field is no observation to score against.
    let scored = scored.only(|date| !record.series.is_interpolated(date));
    let case = |(start, date): (usize, &Date)| {
        let truth = |lead: usize| {
            let date = record.after(*date, lead + 1).ok()?;
            scored
                .dates()
                .binary_search(&date)
                .ok()
                .and(record.index(date))
                .map(|index| (lead, index))
        };
        let truths: Vec<_> = (0..forecaster.card.design.pred_length).filter_map(truth).collect();
        (!truths.is_empty()).then_some(Case { start, truths })
    };
    let wanted = record.series.dates().iter().enumerate().filter_map(case);
    let (cases, lacking): (Vec<_>, Vec<_>) =
        wanted.partition(|case| forecaster.windows.check(case.start).is_ok());
    if cases.is_empty() {
        let cause = lacking.last().and_then(|case| forecaster.windows.check(case.start).err());
        let cause = cause.unwrap_or_else(|| Error::invalid("the data has no date before them"));
        return Err(cause.context("no forecast reaches the dates to score"));
    }
    Ok((cases.into_iter().step_by(flags.every.into()).collect(), lacking.len()))
}

pub fn verify(flags: &Flags) -> Result<()> {
    let forecaster =
        Forecaster::open(&flags.forecaster, &flags.data, &flags.options, flags.accelerator)?;
    let record = &forecaster.windows.record;
    let (series, leads) = (&record.series, forecaster.card.design.pred_length);
    let (dates, unit) = (series.dates(), series.step().unit());
    let (mut cases, lacking) = cases(flags, &forecaster)?;
    let regions = Regions::new(series, flags.regions.as_deref())?;
    let areas = series.cell_areas(flags.cell_areas.as_deref())?;
    let beside = || flags.forecaster.parent().unwrap_or(&flags.forecaster).join("verification");
    let out = flags.out.clone().unwrap_or_else(beside);
    files::check_writable(&out)?;
    let baselines = Baselines::new(record, &mut cases, leads)?;

    let mut scored: Vec<_> =
        cases.iter().flat_map(|case| &case.truths).map(|(_, index)| dates[*index]).collect();
    scored.sort_unstable();
    scored.dedup();
    let mut notes = vec![
        "All methods are scored on the cells that are valid on both the last known date and the forecast one. A single field's CRPS is its absolute error.".to_owned(),
        "The spread is scaled so that it equals the RMSE where the truth is like one more member.".to_owned(),
    ];
    notes.extend(baselines.notes.iter().cloned());
    notes.push(regions.note.clone());
    let [first, last] = forecaster.data_card.trained_on();
    for (model, count) in [
        ("forecaster", scored.iter().filter(|date| forecaster.card.was_trained_on(**date)).count()),
        ("autoencoder", scored.iter().filter(|date| (first..=last).contains(date)).count()),
    ] {
        if count > 0 {
            caution(
                &mut notes,
                format!(
                    "{count} of these {unit}s lie in the {model}'s training period, which flatters the forecast."
                ),
            );
        }
    }
    if lacking > 0 {
        caution(
            &mut notes,
            format!(
                "{lacking} start dates are left out, since they are interpolated or the data lacks {unit}s before them."
            ),
        );
    }
    notes.extend(flags.data.is_empty().then(|| "The data is synthetic.".into()));
    notes.extend(record.variable().full_cover.map(|_| {
        let measured = describe_areas(flags.cell_areas.as_deref(), areas.is_some());
        format!("The Brier score and the ice-edge error are at 15%, {measured}. The ice edge is that of the ensemble's mean.")
    }));
    let methods = &METHODS[..1 + baselines.count()];
    let mut verification = Verification {
        record,
        methods,
        span: [scored[0], scored[scored.len() - 1]],
        members: flags.ensemble.members,
        notes,
        has_areas: areas.is_some(),
        counts: vec![0; leads],
        sums: vec![Array2::default([regions.names.len() + 1, methods.len()]); leads],
        of_cells: Array2::default(series.size()),
        example: None,
        regions,
    };
    let areas = areas.unwrap_or_else(|| Array2::ones(series.size()));
    for (number, case) in cases.iter().enumerate() {
        let ensemble = forecaster.ensemble(case.start, &flags.ensemble)?;
        for (place, &(lead, index)) in case.truths.iter().enumerate() {
            let truth = record.field(index)?.mapv_into(|value| record.variable().unscale(value));
            let others = baselines.forecasts(case.start, lead, index)?;
            verification.add(
                lead,
                ensemble.members().index_axis(Axis(0), lead),
                &others,
                &truth,
                &areas,
            );
            if number == cases.len() / 2 && place == case.truths.len() - 1 {
                let caption = format!("{}, forecast from {}", dates[index], dates[case.start]);
                verification.example =
                    Some(Example { caption, truth, ensemble: ensemble.clone(), lead });
            }
        }
        if (number + 1) % 100 == 0 {
            tracing::info!("scored {} of {} forecasts", number + 1, cases.len());
        }
    }
    report::write(&verification, &out)?;

    print(format!(
        "{} forecasts of {} to {}; RMSE and CRPS:",
        cases.len(),
        verification.span[0],
        verification.span[1]
    ));
    for (method, (_, name)) in methods.iter().enumerate() {
        let both = |lead| {
            let Scores { rmse, crps, .. } = verification.scores(lead, None, method);
            format!("{} and {} at lead {}", short(rmse), short(crps), lead + 1)
        };
        print(format!("{name}: {}", Vec::from_iter(verification.leads().map(both)).join(", ")));
    }
    print(format!("The report is {}.", out.join("report.html").display()));
    Ok(())
}

impl Verification<'_> {
    /// `members` are `[rows, columns, members]`, and `others` start with persistence.
    fn add(
        &mut self,
        lead: usize,
        members: ArrayView3<f32>,
        others: &[Array2<f32>],
        truth: &Array2<f32>,
        areas: &Array2<f32>,
    ) {
        let (shape, regions) = (self.sums[lead].raw_dim(), &self.regions.cells);
        let rows: Vec<_> = self.of_cells.rows_mut().into_iter().enumerate().collect();
        let score_row = |(row, mut of_cells): (usize, ndarray::ArrayViewMut1<[Sums; 2]>)| {
            let mut sums = Array2::<Sums>::default(shape);
            for (column, of_cell) in of_cells.iter_mut().enumerate() {
                let cell = [row, column];
                if truth[cell].is_nan() || others[0][cell].is_nan() {
                    continue;
                }
                let score = |members: &mut [f32]| Sums::of(members, truth[cell], areas[cell]);
                let own = score(&mut members.slice(s![row, column, ..]).to_vec());
                let others = others.iter().map(|field| score(&mut [field[cell]]));
                for (method, found) in std::iter::once(own).chain(others).enumerate() {
                    sums[[regions[cell], method]] += found;
                    if let Some(total) = of_cell.get_mut(method) {
                        *total += found;
                    }
                }
            }
            sums
        };
        // The rows are added in their order, so that the result doesn't depend on the threads.
        for sums in rows.into_par_iter().map(score_row).collect::<Vec<_>>() {
            self.sums[lead] += &sums;
        }
        self.counts[lead] += 1;
    }

    /// Those that were scored.
    fn leads(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.counts.len()).filter(|lead| self.counts[*lead] > 0)
    }

    /// In a region, or everywhere.
    fn scores(&self, lead: usize, region: Option<usize>, method: usize) -> Scores {
        let mut total = Sums::default();
        for (place, sums) in self.sums[lead].column(method).iter().enumerate() {
            if region.is_none_or(|region| region == place) {
                total += *sums;
            }
        }
        total.scores(self.counts[lead], self.record.variable().full_cover.is_some())
    }
}
